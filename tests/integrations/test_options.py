"""The options of `merge`, on the same candidates through every integration."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import supervision as sv
import torch
from numpy.testing import assert_allclose
from sahi.models.base import DetectionModel
from sahi.prediction import ObjectPrediction
from torchvision.models import detection

import mixnms
from mixnms.integrations.sahi import get_sliced_prediction
from mixnms.integrations.supervision import merge_detections
from mixnms.scorer import Calibration, load_default_scorer
from tests.integrations.yolo_support import replace_output

SIDE = 256
CANDIDATES = np.float32(
    [
        [10, 10, 110, 210, 0.9, 1],  # a person
        [15, 15, 45, 105, 0.6, 1],  # a part of that person
        [130, 10, 230, 60, 0.8, 2],  # a vehicle, seen as a car
        [131, 10, 231, 61, 0.7, 3],  # and as a truck
        [130, 100, 170, 140, 0.05, 2],  # a low-scoring car
        [200, 100, 240, 140, 0.2, 3],  # a low-scoring truck
    ]
)


def run_ultralytics(load_yolo, candidates, max_detections=300, **options):
    scores = np.eye(4)[candidates[:, 5].astype(int)] * candidates[:, 4:5]
    head = np.column_stack([sv.xyxy_to_xywh(candidates[:, :4]), scores])
    head[:, :2] += head[:, 2:4] / 2
    head = torch.from_numpy(np.pad(head, [(0, 8 - len(head)), (0, 0)]).T[None]).float()
    model = mixnms.attach(replace_output(load_yolo("yolov8n"), head), **options)
    (result,) = model(torch.zeros(1, 3, SIDE, SIDE), max_det=max_detections, verbose=False)
    return result.boxes.data[:, :5].numpy()


def run_torchvision(load_yolo, candidates, max_detections=300, **options):
    features = torch.nn.Identity()
    features.out_channels = [1]
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]])
    model = detection.ssd.SSD(features, anchors, (SIDE, SIDE), num_classes=4)
    model.score_thresh, model.detections_per_img = 0.25, max_detections
    candidates = torch.from_numpy(candidates)
    table = torch.eye(4)[candidates[:, 5].long()] * candidates[:, 4:5]
    table[:, 0] = 1 - candidates[:, 4]
    head = {"cls_logits": table.log()[None], "bbox_regression": torch.zeros(1, len(table), 4)}
    mixnms.attach(model, **options)
    (output,) = model.postprocess_detections(head, [candidates[:, :4]], [(SIDE, SIDE)])
    return np.column_stack([output["boxes"], output["scores"]])


def run_sahi(load_yolo, candidates, **options):
    class ConstantModel(DetectionModel):
        load_model = perform_inference = lambda *_: None

        def _create_object_prediction_list_from_original_predictions(self, **_):
            rows = candidates[candidates[:, 4] > self.confidence_threshold].tolist()
            self._object_prediction_list_per_image = [
                [ObjectPrediction(row[:4], int(row[5]), score=row[4]) for row in rows]
            ]

    image, model = np.zeros((SIDE, SIDE, 3), np.uint8), ConstantModel(confidence_threshold=0.25)
    result = get_sliced_prediction(image, model, SIDE, SIDE, verbose=0, **options)
    assert model.confidence_threshold == 0.25
    return np.array([[*item.bbox.box, item.score.value] for item in result.object_prediction_list])


def run_supervision(load_yolo, candidates, score_threshold=0.25, mask=None, **options):
    if isinstance(score_threshold, dict):  # supervision has no threshold of its own
        score_threshold = dict.fromkeys(range(4), 0.25) | score_threshold
    labels = candidates[:, 5].astype(int)
    detections = sv.Detections(candidates[:, :4], mask, candidates[:, 4], labels)
    merged = merge_detections(
        detections, score_threshold=score_threshold, image_size=(SIDE, SIDE), **options
    )
    return np.column_stack([merged.xyxy, merged.confidence])


def run_supervision_with_masks(load_yolo, candidates, **options):
    mask = sv.xyxy_to_mask(candidates[:, :4], (SIDE, SIDE))
    return run_supervision(load_yolo, candidates, mask=mask, **options)


@pytest.fixture(
    params=[run_ultralytics, run_torchvision, run_sahi, run_supervision, run_supervision_with_masks]
)
def run_framework(request, load_yolo):
    """From rows of (xyxy, score, label) and options, to rows of (xyxy, score)."""
    return partial(request.param, load_yolo)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [0, 2, 3, 1]),
        ({"score_threshold": 0.15}, [0, 2, 3, 1, 5]),
        ({"score_threshold": {}}, [0, 2, 3, 1]),
        ({"score_threshold": {1: 0.7, 2: 0.01}}, [0, 2, 3, 4]),
        ({"score_threshold": [0.5, 0.95, 0.01, 0.75]}, [2, 4]),
        ({"score_threshold": {1: 0.95}, "max_detections": 2}, [2, 3]),
        ({"class_groups": [[2, 3]]}, [0, 2, 1]),
        ({"class_groups": [[2, 3]], "score_threshold": {2: 0.85}}, [0, 1]),
        ({"nested": "merge"}, [0, 2, 3]),
    ],
    ids=str,
)
def test_options(run_framework, options, rows):
    actual = run_framework(CANDIDATES, scorer="leader", **options)
    assert_allclose(actual[:, 4], CANDIDATES[rows, 4], atol=1e-4)


def test_object_iou_threshold_keeps_overlapping_objects(run_framework):
    people = np.float32([[0, 0, 100, 200, 0.9, 1], [29, 0, 129, 200, 0.88, 1]])  # IoU 0.55
    assert (run_framework(people)[:, 4] > 0.5).sum() == 1
    actual = run_framework(people, object_iou_threshold=0.7)
    assert_allclose(actual[:, :4], people[:, :4], atol=1e-3)
    assert actual[:, 4].min() > 0.8


def test_boxes_are_calibrated_by_label_and_clipped_to_the_image(run_framework):
    zeros = [0.0] * 5
    calibration = Calibration(
        bias=[-0.2, 0.0, 0.0, 0.0, 0.0],
        label_offsets={2: [0.0, 0.0, 0.5, 0.1, 0.0]},
        aspect_weights=zeros,
        aspect_squared_weights=zeros,
        logit_weights=zeros,
        aspect_mean=0.0,
        aspect_std=1.0,
        logit_mean=0.0,
        logit_std=1.0,
        std_scale=[1.0] * 4,
    )
    scorer = replace(load_default_scorer(2), calibration=calibration)
    actual = run_framework(CANDIDATES[[0, 2]], scorer=scorer)
    assert_allclose(actual[:, :4], [[0, 10, 110, 210], [110, 10, SIDE, 65]], atol=1e-3)


@pytest.mark.parametrize("options", [{"score_threshold": {1: 50}}, {"candidate_threshold": -1}])
def test_an_invalid_threshold_is_rejected_by_attach(load_yolo, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mixnms.attach(load_yolo("yolov8n"), **options)
