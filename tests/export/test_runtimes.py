"""The exported graph on real candidates, in each runtime that the docs name."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from mixnms.export import Postprocess
from tests.export.graphs import (
    INPUT_NAMES,
    build_head,
    export_to_onnx,
    load_in_onnxruntime,
    load_in_openvino,
    match_merge_dense,
)
from tests.support.boxes import load_real_images, make_clusters

pytestmark = pytest.mark.slow

CLASSES = 91
DETECTORS = ["yolov8n", "yolox_nano", "yolov5n", "picodet_s"]


@cache
def export_graph(dynamo):
    """With the exporter's default settings, which include the newer one's optimiser."""
    return export_to_onnx(
        Postprocess(), build_head([make_clusters(0), make_clusters(1)], classes=CLASSES), dynamo
    )


@pytest.fixture(scope="module")
def heads(data_dir):
    def read_heads(name, count):
        images = load_real_images(data_dir / f"{name}.npz", count)
        # The files' boxes are clipped, and a head's reach below zero.
        return [build_head([(boxes - 200, *rest)], classes=CLASSES) for boxes, *rest in images]

    images = [head for name in DETECTORS for head in read_heads(f"coco/candidates/{name}", 25)]
    return images, [*read_heads("timing/shelves", 3), [0 * value for value in images[0]]]


@pytest.fixture(scope="module")
def node_directory(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("needs Node and npm")
    directory = tmp_path_factory.mktemp("web")
    install = [
        "npm",
        "install",
        "--no-audit",
        "--no-fund",
        "--prefix",
        directory,
        "onnxruntime-web@1",
    ]
    subprocess.run(install, check=True, capture_output=True)
    shutil.copy(Path(__file__).with_name("run_in_node.mjs"), directory)
    return directory


def run_in_node(directory, model, heads):
    (directory / "model.onnx").write_bytes(model)
    feeds = [[] for _ in heads]
    for index, head in enumerate(heads):
        for name, values in zip(INPUT_NAMES, head, strict=True):
            values.numpy().tofile(directory / f"{index}.{name}")
            feeds[index].append({"name": name, "file": f"{index}.{name}", "shape": values.shape})
    (directory / "feeds.json").write_text(json.dumps(feeds))
    subprocess.run(["node", "run_in_node.mjs"], cwd=directory, check=True)
    runs = json.loads((directory / "outputs.json").read_text())
    return [[np.float32(value["values"]).reshape(value["shape"]) for value in run] for run in runs]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    "runtime",
    ["onnxruntime", "openvino", pytest.param("onnxruntime-web", marks=pytest.mark.registry)],
)
def test_the_graph_equals_merge_dense(request, heads, runtime, dynamo):
    images, dense_and_empty = heads
    all_heads = images + dense_and_empty
    if runtime == "onnxruntime-web":
        outputs = run_in_node(
            request.getfixturevalue("node_directory"), export_graph(dynamo), all_heads
        )
    else:
        run = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino}[runtime](
            export_graph(dynamo)
        )
        outputs = [run(*head) for head in all_heads]
    equal = [all(match_merge_dense(*pair)) for pair in zip(outputs, all_heads, strict=True)]
    assert np.mean(equal[: len(images)]) >= 0.99
    assert all(equal[len(images) :])
