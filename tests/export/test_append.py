"""`mixnms export`, on what Ultralytics and YOLOX really export."""

import ast
import shutil
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert
from typer.testing import CliRunner

import mixnms
from mixnms.cli import app
from mixnms.export import append_postprocess
from tests.export.graphs import load_in_onnxruntime
from tests.support.random_models import IMAGE_PATH, load_image_batch, save_random_yolo

pytestmark = pytest.mark.slow

TASKS = {
    "detect": "yolov8n",
    "segment": "yolov8n-seg",
    "pose": "yolov8n-pose",
    "obb": "yolov8n-obb",
}


def run_export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def raw_export(tmp_path_factory):
    """From a task and Ultralytics' export arguments to the ONNX file, beside its checkpoint."""
    from ultralytics import YOLO

    @cache
    def export_model(task, **arguments):
        weights = save_random_yolo(TASKS[task], tmp_path_factory.mktemp(task) / "model.pt")
        YOLO(weights).export(format="onnx", imgsz=128, simplify=False, **arguments)
        return weights.with_suffix(".onnx")

    return export_model


@pytest.mark.parametrize(
    ("task", "arguments"),
    [*((task, []) for task in TASKS), ("segment", ["--max-candidates", 336])],
)
def test_ultralytics_reads_the_merged_model(raw_export, tmp_path, task, arguments):
    from ultralytics import YOLO

    run_export(raw_export(task), "-o", tmp_path / "merged.onnx", *arguments)
    onnx.checker.check_model(tmp_path / "merged.onnx", full_check=True)
    (actual,) = YOLO(tmp_path / "merged.onnx", task=task).predict(IMAGE_PATH, imgsz=128)
    attached = YOLO(raw_export(task), task=task)
    mixnms.attach(attached)
    (expected,) = attached.predict(IMAGE_PATH, imgsz=128)
    assert len(expected) > 3 and actual.names == expected.names
    for field in "boxes", "obb", "keypoints", "masks":
        if getattr(expected, field) is not None:
            assert_close(
                getattr(actual, field).data, getattr(expected, field).data, atol=0.01, rtol=0
            )


def test_a_dynamic_export_takes_any_batch_and_size(raw_export):
    raw = onnx.load(raw_export("pose", dynamic=True))
    before = raw.SerializeToString()
    merged = append_postprocess(raw, max_detections=500)
    assert raw.SerializeToString() == before
    for images in load_image_batch(96)[:2], load_image_batch(160)[:1]:
        ((rows,), (head,)) = (
            load_in_onnxruntime(m.SerializeToString())(images) for m in (merged, raw)
        )
        boxes, scores, keypoints = torch.from_numpy(head).mT.tensor_split((4, 7), 2)
        options = {"candidate_threshold": 0.1, "score_threshold": 0.25, "multi_label": False}
        results = mixnms.merge_dense(boxes, scores, box_format="cxcywh", **options)
        for image_rows, result, points in zip(rows, results, keypoints, strict=True):
            corners = box_convert(result.boxes, "cxcywh", "xyxy")
            expected = np.column_stack([corners, result.scores, result.labels, points[result.keep]])
            assert len(expected) and image_rows.shape == (500, 6 + 51)
            assert np.allclose(image_rows[: len(expected)], expected, atol=0.01)
            assert not image_rows[len(expected) :].any()


def test_a_label_without_a_threshold_gets_the_default(raw_export, tmp_path):
    def get_scores_by_label(threshold):
        run_export(
            raw_export("detect"), "-o", tmp_path / "out.onnx", "--score-threshold", threshold
        )
        ((rows,),) = load_in_onnxruntime((tmp_path / "out.onnx").read_bytes())(
            load_image_batch()[:1]
        )
        return [rows[(rows[:, 5] == label) & (rows[:, 4] > 0), 4].tolist() for label in range(3)]

    default, by_label = get_scores_by_label(0.25), get_scores_by_label("{1: 1.0}")
    assert all(default) and by_label == [default[0], [], default[2]]
    with pytest.raises(ValueError, match="score_threshold"):
        get_scores_by_label("{cat: 0.5}")


def test_a_half_precision_export(raw_export):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    raw = onnx.load(raw_export("detect"))
    (expected,) = load_in_onnxruntime(append_postprocess(raw).SerializeToString())(
        load_image_batch()[:1]
    )
    half = append_postprocess(convert_float_to_float16(raw))
    (rows,) = load_in_onnxruntime(half.SerializeToString())(load_image_batch()[:1].half())
    assert rows.dtype == np.float16 and np.isfinite(rows).all()
    assert np.allclose(rows[0, :3, 4], expected[0, :3, 4], atol=0.03)


def test_an_nms_free_export_is_merged(tmp_path):
    """Ultralytics 8.4.0 exports YOLO26 only in this form, and without the `end2end` key."""
    from ultralytics import YOLO

    weights = save_random_yolo("yolo26n", tmp_path / "model.pt")
    raw = onnx.load(YOLO(weights).export(format="onnx", imgsz=128, simplify=False, nms=False))
    onnx.helper.set_model_props(
        raw, {e.key: e.value for e in raw.metadata_props if e.key != "end2end"}
    )
    images = load_image_batch()[:1]
    ((rows,),) = load_in_onnxruntime(raw.SerializeToString())(images)
    boxes, scores, labels = rows[rows[:, 4] > 0.1, :4], *rows[rows[:, 4] > 0.1, 4:].T
    expected = mixnms.merge(boxes, scores, labels, score_threshold=0.25)
    ((actual,),) = load_in_onnxruntime(append_postprocess(raw).SerializeToString())(images)
    assert len(expected) and (actual[:, 4] > 0).sum() == len(expected)
    assert np.allclose(
        actual[: len(expected), :5], np.c_[expected.boxes, expected.scores], atol=0.02
    )


def load_with_metadata(path, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {e.key: e.value for e in model.metadata_props} | metadata)
    return model


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"task": "classify"}, "its task is 'classify'"),
        ({"head": "RTDETRDecoder"}, "no NMS to replace"),
        (
            {"names": "{0: 'cat'}"},
            r"\[1, 7, 336\], and that is not the layout yolov8 with 1 classes",
        ),
        ({"names": "cat"}, "'names' is not a mapping"),
    ],
)
def test_other_ultralytics_models_are_rejected(raw_export, metadata, reason):
    with pytest.raises(ValueError, match=reason):
        append_postprocess(load_with_metadata(raw_export("detect"), **metadata))


def test_models_that_cannot_be_read_say_why(raw_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(raw_export("detect"), "raw.onnx")
    run_export("raw.onnx", "-o", "merged.onnx")
    assert ast.literal_eval(
        {e.key: e.value for e in onnx.load("merged.onnx").metadata_props}["args"]
    )["nms"]
    bare = onnx.load("raw.onnx")
    del bare.metadata_props[:]
    onnx.save(bare, "bare.onnx")
    (tmp_path / "empty.onnx").touch()
    reasons = {
        "merged.onnx": "already ends in mixnms",
        raw_export("detect", nms=True): "already ends in NMS",
        "bare.onnx": "no metadata that gives its layout",
        "empty.onnx": "not an ONNX model",
        raw_export("detect").with_suffix(".pt"): "not an ONNX model",
    }
    for path, reason in reasons.items():
        with pytest.raises(ValueError, match=f"^{path}: .*{reason}"):
            run_export(path, "-o", "out.onnx")
    with pytest.raises(ValueError, match="is also an input"):
        run_export("raw.onnx", "-o", "raw.onnx")
    assert not (tmp_path / "out.onnx").exists()
