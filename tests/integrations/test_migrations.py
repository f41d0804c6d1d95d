"""Pickles written by earlier releases; `tests/pickles/generate.py` describes their contents."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close
from torchvision.models import detection

import mixnms
from mixnms.export import Postprocess
from tests.support.random_models import load_image_batch

DIRECTORY = Path(__file__).parents[1] / "pickles"
BOXES = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [3, 0, 13, 10], [20, 0, 30, 10]])
SCORES, LABELS = np.float32([0.9, 0.8, 0.7, 0.5]), np.array([1, 2, 1, 1])
ATTACH_OPTIONS = {"candidate_threshold": 0.02, "scorer": "leader", "class_agnostic": True}
SCORE_THRESHOLDS = {"0.1.0": None, "0.2.0": {2: 0.01}}
each_release = pytest.mark.parametrize("release", SCORE_THRESHOLDS)


def load_pickle(release, name, model=None):
    with (DIRECTORY / release / f"{name}.pickle").open("rb") as file:
        unpickler = type("Loader", (pickle.Unpickler,), {"persistent_load": lambda *_: model})
        return unpickler(file).load()


def load_attached_model(release, name, stock_model):
    """As in a pickle of a whole model, the model has no attributes until its state is loaded."""
    model = object.__new__(type(stock_model))
    state = load_pickle(release, name, model)
    vars(model).update(vars(copy.deepcopy(stock_model)))
    return model, state


def assert_same_merge(settings, expected_settings):
    actual = mixnms.merge(BOXES, SCORES, LABELS, settings=settings)
    expected = mixnms.merge(BOXES, SCORES, LABELS, settings=expected_settings)
    assert_array_equal(actual.boxes, expected.boxes)
    assert_array_equal(actual.scores, expected.scores)


def list_mixnms_names(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    return {name for code, name, _ in operations if code.name == "GLOBAL" and "mixnms" in name}


@each_release
def test_settings(release):
    settings = load_pickle(release, "settings")
    expected = mixnms.Settings(iou_threshold=0.6, class_agnostic=True)
    assert settings == expected
    assert_same_merge(settings, expected)
    assert list_mixnms_names(settings) == {"mixnms Settings"}


@each_release
def test_settings_with_a_scorer(release):
    settings = load_pickle(release, "settings_with_scorer")
    scorer = mixnms.Scorer.load(DIRECTORY / release / "scorer.json")
    assert settings.scorer == scorer
    assert_same_merge(settings, mixnms.Settings(scorer=scorer))


@each_release
@pytest.mark.parametrize("name", ["result", "result_tensors"])
def test_result(release, name):
    result = copy.deepcopy(load_pickle(release, name))
    assert len(result) == len(result.std) == 2
    assert_allclose(result.boxes, [[0, 0, 10, 10], [20, 0, 30, 10]])
    assert result.keep.tolist() == [0, 2]
    assert result.assignment.tolist() == [0, 0, 1]


@each_release
def test_attached_torchvision_model(release):
    torch.manual_seed(0)
    features = torch.nn.Conv2d(3, 8, 16, stride=16)
    features.out_channels = [8]
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.4, 0.6])
    stock = detection.ssd.SSD(features, anchors, (64, 64), num_classes=4, score_thresh=0.4).eval()
    model, state = load_attached_model(release, "torchvision", stock)
    vars(model).update(state)
    images, thresholds = list(load_image_batch(64)[:1]), SCORE_THRESHOLDS[release]
    expected = mixnms.attach(stock, score_threshold=thresholds, **ATTACH_OPTIONS)(images)
    assert len(expected[0]["boxes"])
    assert_close(model(images), expected)
    assert_close(pickle.loads(pickle.dumps(model))(images), expected)
    with pytest.raises(RuntimeError, match="detach"):
        model.__prepare_scriptable__()
    assert_close(mixnms.detach(model)(images), mixnms.detach(stock)(images))


def test_an_attached_torchvision_model_pickles_only_public_names():
    model = mixnms.attach(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None))
    assert list_mixnms_names(model) == {
        "mixnms.integrations.torchvision MergingPostprocessor",
        "mixnms.integrations.torchvision reject_scripting",
        "mixnms Settings",
    }


def test_attached_ultralytics_model(load_yolo):
    stock, images = load_yolo("yolov8n"), load_image_batch()[:1]
    model, (methods, callback) = load_attached_model("0.2.0", "ultralytics", stock)
    vars(model).update(methods)
    model.callbacks["on_predict_start"].insert(0, callback)
    mixnms.attach(stock, score_threshold=SCORE_THRESHOLDS["0.2.0"], **ATTACH_OPTIONS)
    clone = pickle.loads(pickle.dumps(model))
    (expected,) = stock(images, verbose=False)
    assert len(expected)
    for (actual,) in (model(images, verbose=False), clone(images, verbose=False)):
        assert_close((actual.boxes.data, actual.std), (expected.boxes.data, expected.std))
    assert not methods.keys() & vars(mixnms.detach(model)).keys()


def test_postprocess_modules():
    expected_modules = [
        Postprocess(score_threshold=[0.5, 0.3], max_detections=5, max_candidates=8, nested="merge"),
        Postprocess(box_format="cxcywhr", score_threshold={1: 0.3}, multi_label=False),
        Postprocess(box_format="xyxyxyxy", score_threshold=0.3, candidate_threshold=0.2),
    ]
    modules = load_pickle("0.2.0", "postprocess")
    for module, expected in zip(modules, expected_modules, strict=True):
        assert module.__getstate__() == expected.__getstate__()
    inputs = torch.from_numpy(BOXES[None]), torch.from_numpy(SCORES[None, :, None].repeat(2, 2))
    assert_close(modules[0](*inputs), expected_modules[0](*inputs))


def test_ultralytics_results():
    results = load_pickle("0.2.0", "ultralytics_results")
    assert results.numpy().std.shape == (0, 4)


def test_settings_load_in_a_new_process_without_importing_torch():
    program = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'torch' not in sys.modules"
    content = (DIRECTORY / "0.1.0" / "settings.pickle").read_bytes()
    subprocess.run([sys.executable, "-c", program], input=content, check=True)
