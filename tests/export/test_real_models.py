"""`mixnms export` and `mixnms compare` on real third-party models and 40 COCO images."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from torchvision.ops import box_convert
from typer.testing import CliRunner

import mixnms
from mixnms.cli import app
from mixnms.detectors import find_photos, read_photo
from mixnms.detectors.onnx import OnnxDetector
from tests.export.graphs import load_in_onnxruntime, load_in_opencv

pytestmark = pytest.mark.slow


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def decode_yolov8(head):
    return head[:4].T, head[4:84].T, head[84:].T


def decode_yolov5(head):
    return head[:, :4], head[:, 4:5] * head[:, 5:], head[:, :0]


def decode_yolox(head):
    cells = [(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)]
    grid = np.float32(cells)
    boxes = np.c_[head[:, :2] + grid[:, :2], np.exp(head[:, 2:4])] * grid[:, 2:]
    return boxes, *decode_yolov5(head)[1:]


DECODERS = {
    "yolov8n.pt": decode_yolov8,
    "yolov8n_seg_int8.onnx": decode_yolov8,
    "yolov5n_float16.onnx": decode_yolov5,
    "yolox_nano.onnx": decode_yolox,
}


def get_onnx_path(name, data_dir, directory):
    path = shutil.copyfile(data_dir / "models" / name, directory / name)
    if path.suffix == ".onnx":
        return path
    from ultralytics import YOLO

    return YOLO(path).export(format="onnx", imgsz=320, simplify=False)


def load_batches(path, data_dir, count=40):
    detector, paths = OnnxDetector(path), find_photos(data_dir / "coco/images")[:count]
    assert len(paths) == count
    return [detector.preprocess(read_photo(image_path))[0] for image_path in paths]


def sort_rows(rows):
    """Rounding may swap two rows of nearly equal score."""
    return rows[np.lexsort([rows[:, :4] @ [1.0, 1.1, 1.2, 1.3], rows[:, 5]])]


@pytest.mark.parametrize("name", DECODERS)
def test_the_exported_model_equals_merge_dense(name, data_dir, tmp_path):
    path = get_onnx_path(name, data_dir, tmp_path)
    run_command("export", path, "-o", tmp_path / "merged.onnx")
    merged = onnx.load(tmp_path / "merged.onnx")
    merged.graph.output.append(onnx.ValueInfoProto(name="mixnms/raw"))  # saves a forward pass
    run, row_count = load_in_onnxruntime(merged.SerializeToString()), 0
    for batch in load_batches(path, data_dir):
        (rows,), *_, (head,) = run(batch)
        boxes, scores, extras = DECODERS[name](head.astype(np.float32))
        options = {"candidate_threshold": 0.1, "score_threshold": 0.25, "multi_label": False}
        result = mixnms.merge_dense(boxes, scores, box_format="cxcywh", **options)
        corners = box_convert(torch.from_numpy(result.boxes), "cxcywh", "xyxy")
        expected = np.column_stack([corners, result.scores, result.labels, extras[result.keep]])
        actual, row_count = rows[: len(expected)], row_count + len(expected)
        assert not rows[len(expected) :].any()
        tolerances = {"atol": 1e-3, "rtol": 1e-3 if rows.dtype == np.float16 else 1e-5}
        np.testing.assert_allclose(sort_rows(actual), sort_rows(expected), **tolerances)
    assert row_count > 100


@pytest.mark.parametrize("name", ["yolov8n.pt", "yolox_nano.onnx"])
def test_the_fixed_graph_runs_in_opencv(name, data_dir, tmp_path):
    path = get_onnx_path(name, data_dir, tmp_path)
    run_command("export", path, "-o", tmp_path / "merged.onnx", "--max-candidates", 256, "--std")
    model = (tmp_path / "merged.onnx").read_bytes()
    run_opencv, run_onnxruntime = load_in_opencv(model), load_in_onnxruntime(model)
    for batch in load_batches(path, data_dir, 8):
        for actual, expected in zip(run_opencv(batch), run_onnxruntime(batch), strict=True):
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=0.02)


def test_export_names_a_model_that_is_not_onnx(data_dir, tmp_path):
    with pytest.raises(ValueError, match="tflite: it is not an ONNX model; export the detector"):
        run_command("export", data_dir / "models/yolov8n_int8.tflite", "-o", tmp_path / "m.onnx")


# tests/cli/test_compare.py runs the other two models.
@pytest.mark.parametrize("name", ["yolov8n.pt", "yolov8n_seg_int8.onnx", "yolov5n_float16.onnx"])
def test_compare_reaches_the_expected_ap(name, data_dir, tmp_path):
    data = data_dir / "coco/images", "--annotations", data_dir / "coco/instances.json"
    assert "mixnms against NMS" in run_command(
        "compare", data_dir / "models" / name, *data, "-o", tmp_path
    )
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert min(row["AP"] for row in results) > 25
