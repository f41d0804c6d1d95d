"""`export` of an attached model: only `nms=True` embeds mixnms."""

import onnx
import pytest
from torch.testing import assert_close
from ultralytics import YOLO

import mixnms
from tests.integrations.yolo_support import (
    ARCHITECTURES,
    UNSCALED_IMAGE,
    get_rows,
    needs_8_4,
    raise_on_warning,
    run_prediction,
)
from tests.support.random_models import load_image_batch

pytestmark = raise_on_warning


def export_onnx(model, **kwargs):
    return model.export(**{"format": "onnx", "imgsz": 128, "simplify": False, **kwargs})


@pytest.mark.slow
def test_a_plain_export_equals_the_stock_one(load_trained_yolo):
    expected = onnx.load(export_onnx(load_trained_yolo(), opset=12))
    model = mixnms.attach(load_trained_yolo())
    path = export_onnx(model, opset=12)
    actual = onnx.load(path)
    assert (actual.graph, actual.opset_import) == (expected.graph, expected.opset_import)

    (merged,) = run_prediction(model, UNSCALED_IMAGE, conf=0.05)
    assert merged.boxes.conf.min() < 0.25
    for dnn in False, True:
        exported = mixnms.attach(YOLO(path, task="detect"))
        (result,) = run_prediction(exported, UNSCALED_IMAGE, conf=0.05, dnn=dnn)
        assert_close(result.boxes.data, merged.boxes.data, atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kwargs", [{}, pytest.param({"max_candidates": 256}, marks=needs_8_4)], ids=str
)
def test_trained_weights_with_nms_true(load_trained_yolo, kwargs):
    model, image = mixnms.attach(load_trained_yolo()), load_image_batch(256)[2:]
    (expected,) = model(image)
    path = export_onnx(model, imgsz=256, nms=True, **kwargs)
    assert ("incomplete" in {output.name for output in onnx.load(path).graph.output}) == bool(
        kwargs
    )
    (actual,) = YOLO(path, task="detect")(image)
    assert len(actual) > 0
    assert_close(actual.boxes.data, expected.boxes.data, atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nms_true_embeds_the_options(load_yolo, architecture):
    model = mixnms.attach(load_yolo(architecture), score_threshold={0: 0.4}, nested="merge")
    limits = {"conf": 0.3, "max_det": 8, "agnostic_nms": True, "iou": 0.6}
    (expected,) = run_prediction(model, UNSCALED_IMAGE, **limits)
    path = export_onnx(model, opset=18, nms=True, **limits)
    graph = onnx.load(path)
    assert graph.opset_import[0].version == 18
    assert "NonMaxSuppression" not in {node.op_type for node in graph.graph.node}
    exported = YOLO(path, task=model.task)
    (actual,) = run_prediction(exported, UNSCALED_IMAGE)
    assert_close(get_rows(actual), get_rows(expected), atol=0.02, rtol=0)
    with pytest.warns(UserWarning, match="already ends in"):
        (actual,) = run_prediction(mixnms.attach(exported), UNSCALED_IMAGE)
    assert_close(get_rows(actual), get_rows(expected), atol=0.02, rtol=0)


@pytest.mark.slow
@needs_8_4
def test_yolo26_with_nms_true_whichever_head_is_the_default(load_yolo):
    model = mixnms.attach(load_yolo("yolo26n"))
    (expected,) = run_prediction(model, UNSCALED_IMAGE)
    exported = YOLO(export_onnx(model, nms=True), task="detect")
    (actual,) = run_prediction(exported, UNSCALED_IMAGE)
    assert len(actual) > 0
    assert_close(actual.boxes.conf[:5], expected.boxes.conf[:5], atol=0.01, rtol=0)


@pytest.mark.slow
def test_an_opset_that_the_graph_cannot_use_is_an_error(load_yolo):
    with pytest.raises(ValueError, match=r"cannot embed mixnms.*opset"):
        export_onnx(mixnms.attach(load_yolo("yolov8n")), nms=True, opset=11)


def test_invalid_export_arguments(load_yolo):
    model = mixnms.attach(load_yolo("yolov8n"))
    with pytest.raises(ValueError, match="only ONNX"):
        model.export(format="torchscript", nms=True)
    with pytest.raises(ValueError, match="needs nms=True"):
        model.export(format="onnx", max_candidates=100)


@pytest.mark.slow
def test_an_export_in_another_format_can_be_attached(load_yolo):
    model = mixnms.attach(load_yolo("yolov8n"))
    exported = mixnms.attach(YOLO(model.export(format="torchscript", imgsz=128), task="detect"))
    (expected,), (actual,) = (run_prediction(m, UNSCALED_IMAGE) for m in (model, exported))
    assert_close(actual.boxes.conf, expected.boxes.conf, atol=1e-3, rtol=0)
