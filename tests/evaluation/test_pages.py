"""The examples of the pages that need annotations, run on synthetic ones."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.fixture(autouse=True)
def named_files(work_directory):
    shutil.copy("truth.json", "instances.json")
    shutil.copy("a.npz", "yolov8n.npz")


@pytest.mark.parametrize(("page", "name"), [("evaluate.md", "shop"), ("ablate.md", "grid")])
def test_the_config_of_a_page_runs(run_command, page, name):
    Path(f"{name}.yaml").write_text(blocks(page, "yaml")[0])
    (line,) = (block for block in blocks(page, "sh") if f"{name}.yaml" in block)
    assert "mixnms" in run_command(*shlex.split(line.replace("--jobs 4", ""))[1:])
    for code in blocks(page, "python"):
        exec(code, {})


def test_compare_on_a_candidates_file(run_command):
    shutil.copy("a.npz", "candidates.npz")
    line = blocks("compare.md", "sh")[0].splitlines()[-1]
    assert "mixnms.merge(" in run_command(*shlex.split(line)[1:])


@pytest.mark.slow
def test_fitting_from_python(candidates):
    names = {key: [getattr(it, key) for it in candidates] for key in ("boxes", "scores", "labels")}
    names["image_ids"] = candidates.image_ids
    exec(blocks("fit.md", "python")[-1], names)
    assert names["result"].comparison.datasets["candidates"].ground_truth.image_ids.size == 24
