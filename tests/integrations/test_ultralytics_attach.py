"""The life cycle of an attached Ultralytics model, and the checks of `attach`."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch
import ultralytics
from torch.testing import assert_close
from ultralytics import RTDETR, YOLO, YOLOE, YOLOWorld
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator
from ultralytics.models.yolo.yoloe import YOLOEVPDetectPredictor

import mixnms
from mixnms.integrations.ultralytics import compatibility
from tests.integrations.yolo_support import (
    ARCHITECTURES,
    NO_MERGING,
    NO_SUPPRESSION,
    get_rows,
    is_merged,
    raise_on_warning,
    run_prediction,
)
from tests.support.random_models import IMAGE_PATH

pytestmark = raise_on_warning


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_call_merges_until_detach(load_yolo, architecture):
    model = load_yolo(architecture)

    def run_detection(**kwargs):
        return next(iter(run_prediction(model, max_det=20, **kwargs)))

    stock = run_detection()
    assert mixnms.attach(model, iou_threshold=0.3) is model
    merged = run_detection()
    assert is_merged(merged)
    assert not torch.equal(get_rows(merged), get_rows(stock))

    calls = [
        lambda: model(IMAGE_PATH, imgsz=128, max_det=20)[0],
        lambda: next(iter(list(run_prediction(model, max_det=20, stream=True)))),
        lambda: run_detection(device="cpu"),
        lambda: model.to("cpu") and run_detection(),
        lambda: (model.fuse() and None) or run_detection(),
        lambda: model.reset_callbacks() or setattr(model, "predictor", None) or run_detection(),
    ]
    for call in calls:
        assert_close(get_rows(call()), get_rows(merged), atol=0.01, rtol=0)

    mixnms.detach(mixnms.detach(model))
    assert not hasattr(run_detection(), "std")
    assert_close(get_rows(run_detection()), get_rows(stock), atol=0.01, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [YOLOWorld, YOLOE])
def test_open_vocabulary_models(model_class):
    torch.manual_seed(0)
    model = model_class("yolov8n-worldv2.yaml" if model_class is YOLOWorld else "yoloe-v8n.yaml")
    mixnms.attach(model.eval(), scorer="leader")
    limits = {"conf": 1e-9, "max_det": 5}
    if model_class is YOLOE:
        prompts = {"bboxes": np.array([[10, 10, 200, 200]]), "cls": np.array([0])}
        model.overrides["imgsz"] = 128
        visual = {"visual_prompts": prompts, "predictor": YOLOEVPDetectPredictor}
        assert len(run_prediction(model, **visual, **limits)[0].std) == 5
        assert isinstance(model.predictor, YOLOEVPDetectPredictor)
        model.set_classes(["cup", "spoon"], torch.randn(1, 2, 512))
    assert len(run_prediction(model, **limits)[0].std) == 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_attached_independently(load_yolo, duplicate):
    model = mixnms.attach(load_yolo("yolov8n"), score_threshold={0: 1.0})
    model_copy = duplicate(model)
    mixnms.detach(model)
    (result,) = run_prediction(model_copy)
    assert is_merged(result)
    assert 0 not in result.boxes.cls
    assert model.predictor is None
    assert not hasattr(run_prediction(model)[0], "std")
    assert not hasattr(run_prediction(mixnms.detach(model_copy))[0], "std")


def test_a_pickle_names_only_public_options(load_yolo):
    def get_strings(value):
        operations = pickletools.genops(pickle.dumps(value, protocol=4))
        return {argument for _, argument, _ in operations if isinstance(argument, str)}

    settings = mixnms.Settings(nested="merge")
    model = mixnms.attach(load_yolo("yolov8n"), settings=settings)
    expected = get_strings((load_yolo("yolov8n"), settings)) | {
        *("mixnms.integrations.ultralytics", "Attachment"),
        *("score_threshold", "candidate_threshold", "settings"),
        *("predict", "val", "train", "export", "functools", "partial", "builtins", "getattr"),
    }
    assert get_strings(model) - expected == set()


def test_a_second_attach_replaces_the_first_and_keeps_the_predictor(load_yolo):
    (expected,) = run_prediction(load_yolo("yolov8n"), **NO_SUPPRESSION)
    model = mixnms.attach(load_yolo("yolov8n"))
    run_prediction(model)
    predictor = model.predictor
    mixnms.attach(model, **NO_MERGING)
    (actual,) = predictor(IMAGE_PATH)
    assert model.predictor is predictor
    assert_close(actual.boxes.conf, expected.boxes.conf)


def test_an_override_is_kept_and_other_models_in_it_are_not_affected(load_yolo):
    stock_model = load_yolo("yolov8n")
    (expected,) = run_prediction(stock_model)

    class CascadePredictor(DetectionPredictor):
        def postprocess(self, *args):
            assert_close(run_prediction(stock_model)[0].boxes.data, expected.boxes.data)
            return [result[:1] for result in super().postprocess(*args)]

    (result,) = run_prediction(mixnms.attach(load_yolo("yolov8n")), predictor=CascadePredictor)
    assert is_merged(result)
    assert len(result) == 1


def test_an_override_that_bypasses_mixnms_is_an_error(load_yolo):
    class NmsPredictor(DetectionPredictor):
        def postprocess(self, *args):
            return DetectionPredictor.postprocess(self, *args)

    with pytest.raises(TypeError, match=r"NmsPredictor\.postprocess does not call super"):
        run_prediction(mixnms.attach(load_yolo("yolov8n")), predictor=NmsPredictor)


@pytest.mark.slow
def test_a_model_without_nms_is_an_error(load_yolo):
    with pytest.raises(ValueError, match="not 'classify'"):
        mixnms.attach(YOLO("yolov8n-cls.yaml"))
    with pytest.raises(TypeError, match="RT-DETR"):
        mixnms.attach(RTDETR("rtdetr-l.yaml"))
    with pytest.raises(TypeError, match=r"YOLO\(\.\.\.\) returns, got DetectionModel"):
        mixnms.attach(load_yolo("yolov8n").model)


def test_the_installed_ultralytics_has_every_name_that_mixnms_uses():
    assert compatibility.find_missing_names() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.delattr(DetectionPredictor, "construct_results"), "construct_results"),
        (
            lambda patch: patch.setattr(DetectionValidator, "postprocess", lambda self, preds: []),
            "non_max_suppression .* in .*DetectionValidator.postprocess",
        ),
        (lambda patch: patch.setattr(ultralytics, "__version__", "8.3.0"), "too old"),
    ],
)
def test_attach_fails_on_an_incompatible_release(load_yolo, monkeypatch, change, message):
    model = load_yolo("yolov8n")
    change(monkeypatch)
    pattern = f"Ultralytics {ultralytics.__version__} .*{message}.* tested with 8.3.154 to"
    with pytest.raises(RuntimeError, match=pattern):
        mixnms.attach(model)
    assert "predict" not in vars(model)
