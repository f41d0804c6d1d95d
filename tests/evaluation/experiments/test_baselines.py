import cv2
import numpy as np
import pytest
import torch
from ensemble_boxes import weighted_boxes_fusion
from torchvision.ops import box_iou

from mixnms.evaluation import Candidates, baselines
from mixnms.evaluation.baselines import ScoredBoxes, apply_nms
from mixnms.evaluation.experiments.entries import METHODS


def make_image(seed, count=120):
    """Whole-pixel boxes, as OpenCV needs, in clusters of two classes."""
    rng = np.random.default_rng(seed)
    corners = rng.choice([20, 45, 200], (count, 2)) + rng.integers(0, 12, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(50, 70, (count, 2))]).astype(np.float32)
    return ScoredBoxes(
        boxes, rng.uniform(0.05, 1, count).astype(np.float32), rng.integers(0, 2, count)
    )


def overlaps(image):
    same_class = image.labels[:, None] == image.labels
    return (
        box_iou(torch.from_numpy(image.boxes), torch.from_numpy(image.boxes)).numpy() * same_class
    )


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"nms_rescorer"}))
def test_an_image_without_boxes(name):
    (image,) = Candidates.from_images([[]], [[]], [[]])
    assert METHODS[name]().build_postprocessor(None)([image], 100).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"iou_threshold": 0.45}, cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR),
        ({"sigma": 0.5}, cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN),
    ],
)
def test_soft_nms_equals_opencv(options, method):
    image = make_image(0)
    actual = baselines.soft_nms(image, **options).select_best(None)
    for label in (0, 1):
        boxes, scores, _ = image.take(image.labels == label)
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(int).tolist()
        expected, rows = cv2.dnn.softNMSBoxes(xywh, scores, 0, 0.45, sigma=0.5, method=method)
        of_class = actual.take(actual.labels == label)
        np.testing.assert_allclose(of_class.scores, expected, rtol=1e-4)
        np.testing.assert_array_equal(of_class.boxes, boxes[rows])


def test_matrix_nms_equals_its_matrix_form():
    image = make_image(1).sort_by_class()
    upper = np.triu(overlaps(image), 1)
    decay = np.exp(-(upper**2 - upper.max(axis=0)[:, None] ** 2) / 0.5).min(axis=0)
    np.testing.assert_allclose(
        baselines.matrix_nms(image, 0.5).scores, image.scores * decay, rtol=1e-5
    )


def test_box_voting_equals_its_matrix_form():
    image = make_image(2)
    kept = baselines.compute_nms_indices(image, 0.5)
    votes = (overlaps(image)[kept] >= 0.71) * image.scores
    expected = votes @ image.boxes / votes.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        baselines.vote_boxes(image.take(kept), image, 0.71).boxes, expected, rtol=1e-5
    )


@pytest.mark.parametrize("conf_type", ["avg", "max"])
def test_wbf_equals_ensemble_boxes(conf_type):
    sources = [make_image(seed, 40) for seed in range(3)]
    boxes, scores, labels = zip(*sources, strict=True)
    expected = weighted_boxes_fusion(
        [part / 512 for part in boxes], scores, labels, iou_thr=0.71, conf_type=conf_type
    )
    actual = baselines.weighted_boxes_fusion(sources, 0.71, conf_type == "max").select_best(None)
    for column, expected_column in zip(
        actual._replace(boxes=actual.boxes / 512), expected, strict=True
    ):
        np.testing.assert_allclose(column, expected_column, atol=1e-5)


def test_nms_before_merging_keeps_to_each_window():
    left, right = [0, 0, 60, 50], [40, 0, 100, 50]
    candidates = Candidates.from_images(
        [[[45, 0, 55, 10]] * 3], [[0.7, 0.9, 0.8]], [[1, 1, 1]], tiles=[[left, left, right]]
    )
    assert apply_nms(candidates, 0.5).scores.tolist() == pytest.approx([0.9, 0.8])
