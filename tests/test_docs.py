"""Runs the Python blocks of the README and of every page in docs/.

A page's blocks share one namespace and a temporary directory, which has those of `INPUTS` that the
page mentions. A comment on the line before a block changes what happens to it:

    <!-- needs MIXNMS_DATA -->     runs only when that variable is set
    <!-- not run: the reason -->   is only compiled
"""

import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from tests.support.random_models import IMAGE_PATH, cache_random_weights, save_random_yolo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FAST_PAGES = {"README.md", "api.md", "method.md", "tracking.md"}
BLOCK = re.compile(r"^(?:<!-- (?P<marker>[^\n]*) -->\n+)?```python\n(?P<code>.*?)^```", re.M | re.S)


def copy_images(name):
    shutil.copytree(IMAGE_PATH.parent, name, ignore=shutil.ignore_patterns("*.npz", "*.md"))


def copy_model(name):
    if directory := os.environ.get("MIXNMS_DATA"):
        shutil.copyfile(Path(directory, "models", name), name)


INPUTS = {
    "yolox_nano.onnx": copy_model,
    "yolov8n.pt": copy_model,
    "image.jpg": lambda name: shutil.copy(IMAGE_PATH, name),
    "photo.jpg": lambda name: shutil.copy(IMAGE_PATH, name),
    "images/": copy_images,
    "photos/": copy_images,
    "configs/": lambda name: shutil.copytree(ROOT / "configs", name),
    "yolo11n.pt": lambda name: save_random_yolo("yolo11n", name),
    "ssdlite320_mobilenet_v3_large": cache_random_weights,
}


def run_page(page):
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    for name, create_input in INPUTS.items():
        if any(name in block["code"] for block in blocks):
            create_input(name)
    module = sys.modules["docs_page"] = types.ModuleType("docs_page")
    for block in blocks:
        # The padding makes a traceback point to the page's own line.
        padding = "\n" * text.count("\n", 0, block.start("code"))
        code = compile(padding + block["code"], page, "exec")
        marker = block["marker"] or ""
        if marker == "needs MIXNMS_DATA" and not os.environ.get("MIXNMS_DATA"):
            pytest.skip("the rest of the page needs real data: set MIXNMS_DATA")
        if not marker.startswith("not run:"):
            exec(code, module.__dict__)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def list_page_cases():
    for page in PAGES:
        if code := "".join(match["code"] for match in BLOCK.finditer(page.read_text("utf-8"))):
            marks = [pytest.mark.slow] if page.name not in FAST_PAGES else []
            marks += [pytest.mark.registry] if "facebook/" in code else []  # from a model hub
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(list_page_cases()))
def test_examples_run(page):
    run_page(page)


def test_a_broken_example_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n<!-- not run: no reason -->\n```python\nx = 1\n```\n"
        "```python\n1 / x\n```\n"
    )
    with pytest.raises(ZeroDivisionError):
        run_page(page)
