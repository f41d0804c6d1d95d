"""`object_iou_threshold`, the counterpart of NMS's threshold."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert, nms

import mixnms
from tests.support.boxes import (
    assert_identical,
    convert_format,
    get_confident_boxes,
    make_clusters,
    make_image,
)


def make_shifted_pair(iou):
    shift = 100 * (1 - iou) / (1 + iou)
    return make_image([[0, 0, 100, 200], [shift, 0, 100 + shift, 200]], [0.9, 0.88])


def make_concentric_pair(iou):
    margin = 50 * (1 - iou**0.5)
    return make_image([[0, 0, 100, 100], [margin, margin, 100 - margin, 100 - margin]], [0.9, 0.88])


@pytest.mark.parametrize("iou", [0.55, 0.6])
def test_overlapping_objects_both_stay_confident(merger, iou):
    assert len(get_confident_boxes(merger(*make_shifted_pair(iou)))) == 1
    result = merger(*make_shifted_pair(iou), object_iou_threshold=0.7)
    assert len(result) == 2 and result.scores.min() > 0.7


@pytest.mark.parametrize("make_pair", [make_shifted_pair, make_concentric_pair])
@pytest.mark.parametrize("threshold", [0.3, 0.45, 0.6, 0.7, 0.9])
def test_it_separates_objects_where_nms_does(backend, gaussian, make_pair, threshold):
    options = {"object_iou_threshold": threshold, "alternatives": False, "backend": backend}
    for iou, expected_count in (threshold - 0.02, 2), (threshold + 0.02, 1):
        boxes, *rest = make_pair(iou)
        result = mixnms.merge(convert_format(boxes, **gaussian), *rest, **options, **gaussian)
        assert len(get_confident_boxes(result)) == expected_count


@pytest.mark.parametrize(("threshold", "iou"), [(0.3, 0.46), (0.5, 0.66), (0.7, 0.82)])
def test_the_ceiling_follows_it(backend, threshold, iou):
    boxes = make_shifted_pair(iou)[0]
    image = make_image([*boxes.tolist(), boxes[0].tolist()], [0.99, 0.98, 0.001])
    result = mixnms.merge(*image, object_iou_threshold=threshold, radius=0.01, backend=backend)
    assert result.keep.tolist() == [0, 1] and result.scores[1] < 0.25


def test_the_default_is_one_half(merger):
    assert_identical(merger(*make_clusters(0), object_iou_threshold=0.5), merger(*make_clusters(0)))


@pytest.mark.parametrize("threshold", [0, 0.7, 1])
def test_backends_agree(threshold):
    actual, expected = (
        mixnms.merge(*make_clusters(0), object_iou_threshold=threshold, backend=backend)
        for backend in ("numba", "torch")
    )
    assert_close((actual.keep, actual.scores), (expected.keep, expected.scores), rtol=0, atol=1e-4)


def test_a_perfect_detector_loses_about_as_few_people_as_nms(data_dir):
    boxes_by_image = defaultdict(list)
    for annotation in json.loads((data_dir / "mot15/instances.json").read_text())["annotations"]:
        boxes_by_image[annotation["image_id"]].append(annotation["bbox"])
    random, lost_count, lost_by_nms = np.random.default_rng(0), 0, 0
    for rows in boxes_by_image.values():
        boxes = box_convert(torch.tensor(rows).float(), "xywh", "xyxy")
        scores = torch.tensor(random.uniform(0.7, 0.95, len(rows))).float()
        result = mixnms.merge(boxes, scores, object_iou_threshold=0.7, score_threshold=0.25)
        lost_count += len(rows) - len(result)
        lost_by_nms += len(rows) - len(nms(boxes, scores, 0.7))
    assert lost_by_nms > 50 and lost_count <= 100
