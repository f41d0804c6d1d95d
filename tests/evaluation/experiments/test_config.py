import shutil
from pathlib import Path

import numpy as np
import pytest

import mixnms
from mixnms.evaluation import Candidates, Scheduler, compare, evaluate
from mixnms.evaluation.experiments.config import Config
from mixnms.evaluation.experiments.entries import DetectorEntry

SHIPPED = sorted((Path(__file__).parents[3] / "configs").glob("*.yaml"))
CLEAN = """\
annotations: truth.json
detectors:
  a: {files: a.npz, score_cut: 0.2}
methods:
  - use: mixnms
    options: {radius: 0.3}
resamples: 0
"""


def metrics_of(path):
    (row,) = compare(path).cells.values()
    return row["a"].metrics


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.2", "2e-1").replace("0.3", "3e-1").encode(),
        CLEAN.replace("a.npz", ".\\a.npz").encode(),
    ],
    ids=["byte-order mark", "utf-16", "crlf", "exponents", "backslash"],
)
def test_yaml_as_people_save_it(work_directory, content):
    (work_directory / "clean.yaml").write_text(CLEAN)
    (work_directory / "variant.yaml").write_bytes(content)
    assert metrics_of("variant.yaml") == metrics_of("clean.yaml")


def test_paths_start_from_the_config_and_variables_from_the_shell(work_directory, monkeypatch):
    (work_directory / "mes données").mkdir()
    (work_directory / "a.npz").rename(work_directory / "mes données/é 1.npz")
    monkeypatch.setenv("TRUTH", "truth.json")
    text = CLEAN.replace("a.npz", "é 1.npz").replace("truth.json", "$TRUTH")
    (work_directory / "mes données/c.yaml").write_text(text, encoding="utf-8")
    assert metrics_of("mes données/c.yaml").images == 24


def methods(*entries, use="nms"):
    return {"methods": [{"use": use, **entry} for entry in entries]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_detection": 5}, "max_detection"),
        ({"max_detections": 0}, ">= 1"),
        ({"annotations": "$NOT_SET_HERE/a.json"}, "NOT_SET_HERE is not set"),
        ({"detectors": {"a": "gone.npz"}}, "gone.npz does not exist"),
        ({"detectors": {"a": {"files": "a.npz", "cut": 0.1}}}, "unknown field `cut`"),
        (methods({"gird": {}}), "gird"),
        (methods({}, use="nsm"), "unknown method 'nsm'"),
        (methods({"grid": {"iou": [0.5]}}), "unknown field `iou`"),
        (methods({"options": {"iou_threshold": 50}}), "<= 1"),
        (methods({"grid": {"radious": [1]}}, use="mixnms"), "radious"),
        (methods({"options": {"dim": 3}}, use="mixnms"), "dim"),
        (methods({"options": {"dim": 2}, "grid": {"dim": [4]}}, use="mixnms"), "more than one"),
        (methods({"fit": "others"}, use="mixnms"), "two detectors"),
        (methods({"options": {"class_groups": [[1, 2]]}}, use="mixnms"), "2, which is no class"),
        (methods({"fit": "own"}), "no scorer to fit"),
        (methods({}, {}), "appears twice"),
        (methods({"grid": {key: list(range(100)) for key in "abcde"}}), "limit is 10,000"),
        (methods({"fit": "own"}, use="mixnms"), "no annotated image is left to fit on"),
        ({"test_images": "id % 1000 == 0"}, "no annotated image is among its test images"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(write_config, run_command, changes, cause):
    line = run_command("eval", write_config(**changes), fails=True)
    assert "config.yaml" in line
    assert cause in line


@pytest.mark.parametrize("text", [CLEAN + "resamples: 1\n", "methods: [\n", ""])
def test_broken_yaml_is_one_line(work_directory, run_command, text):
    (work_directory / "config.yaml").write_text(text)
    assert run_command("eval", "config.yaml", fails=True).startswith("mixnms: config.yaml: ")


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("id % 10 == 3", [103, 113, 123]),
        ("ids.txt", [101, 102]),
        ("names.txt", [104, 105]),
    ],
)
def test_the_user_gives_the_test_images(work_directory, write_config, split, expected):
    (work_directory / "ids.txt").write_bytes("102\r\n\r\n101\r\n".encode("utf-8-sig"))
    (work_directory / "names.txt").write_text("images/photo4.png\nimages/photo5.png\n")
    ground_truth = compare(write_config(test_images=split)).datasets["a"].ground_truth
    assert ground_truth.image_ids.tolist() == expected


def test_a_random_split_follows_the_seed(write_config):
    first, again, other = (
        compare(write_config(test_images=0.25, seed=seed))
        .datasets["a"]
        .ground_truth.image_ids.tolist()
        for seed in (1, 1, 2)
    )
    assert len(first) == 6
    assert first == again != other


def test_each_detector_is_left_out_of_its_own_fit(write_config):
    detectors = {"a": "a.npz", "b": "b.npz", "c": "c.npz"}
    shutil.copy("b.npz", "c.npz")
    config = write_config(detectors=detectors, **methods({"fit": "others"}, use="mixnms"))
    assert [run.fit_on for run in Config.load(config).runs] == [("b", "c"), ("a", "c"), ("a", "b")]


@pytest.mark.parametrize(("windows", "scores"), [("frame", [0.5]), ("tiles", [0.25, 0.75])])
def test_windows_choose_among_tiled_boxes(ground_truth, windows, scores):
    tiles = np.array([[0, 0, 60, 50], [0, 0, 100, 50], [40, 0, 100, 50]])
    boxes = [[45, 0, 55, 10]] * 3
    Candidates.from_images([boxes], [[0.25, 0.5, 0.75]], [[1] * 3], [100], tiles=[tiles]).save(
        "t.npz"
    )
    assert (
        DetectorEntry("t.npz", windows=windows).load(ground_truth).sources[0].scores.tolist()
        == scores
    )


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_never_score_the_default_scorer_on_its_fit_images(path, data_dir):
    config = Config.load(path)
    actual = [run for run in config.runs if hasattr(run.method, "options")]
    assert config.folds
    assert actual
    assert all(run.fit_on or run.method.options["scorer"] == "leader" for run in actual)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"score_threshold": 0.4}, None),
        ({"score_threshold": [0, 0.5, 0, 0.1, 0, 0, 0, 0.4]}, None),
        ({"score_threshold": {"person": 0.5, 7: 0.4}}, {"score_threshold": {1: 0.5, 7: 0.4}}),
        ({"class_groups": [["person", "dog", 3]]}, {"class_groups": [[1, 7, 3]]}),
        ({"nested": "merge"}, None),
    ],
)
def test_options_by_class_reach_merge(
    write_config, work_directory, candidates, ground_truth, written, meant
):
    grid = {name: [value] for name, value in written.items()}
    entries = [{}, {"name": "fixed", "options": written}, {"name": "grid", "grid": grid}]
    config = write_config(**methods(*entries, use="mixnms"))
    rows = compare(config, Scheduler(work_directory / "cache")).cells.values()
    plain, *changed = (row["a"].metrics.at_thresholds for row in rows)
    actual = [
        mixnms.merge(it.boxes, it.scores, it.labels, max_detections=100, **(meant or written))
        for it in candidates
    ]
    columns = ([getattr(it, name) for it in actual] for name in ("boxes", "scores", "labels"))
    expected = evaluate(
        Candidates.from_images(*columns, candidates.image_ids), ground_truth
    ).at_thresholds
    assert changed == [expected, expected]
    assert expected != plain
