"""Rotated boxes."""

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert

import mixnms
from tests.support.boxes import (
    compute_agreement,
    convert_format,
    load_real_images,
    make_clusters,
    make_image,
    rotate_image_boxes,
)


def merge(boxes, *rest, **options):
    return mixnms.merge(boxes, *rest, box_format="cxcywhr", **options)


def tilted_crowd():
    boxes, scores, labels = make_clusters(0, objects=40)
    boxes = convert_format(boxes, "cxcywhr")
    boxes[:, 4] += 3 * torch.randn(len(boxes), generator=torch.Generator().manual_seed(0))
    return boxes, scores, labels


def corners(boxes):
    return box_convert(boxes, "cxcywhr", "xyxyxyxy")


@pytest.mark.parametrize("degrees", [17, 45, 90, 180, -133.3])
def test_a_rotated_image_gives_the_same_objects_rotated(backend, data_dir, degrees):
    results, expected = [], []
    for image in load_real_images(data_dir / "coco/candidates/yolov8n.npz", 20):
        # Flat boxes merge only if exactly on one line, and turning them rounds them off it.
        boxes, *rest = (each[(image[0][:, 2:] > image[0][:, :2]).all(1)] for each in image)
        level = convert_format(boxes, "cxcywhr", degrees=0)
        expected.append(merge(level, *rest, backend=backend))
        results.append(merge(rotate_image_boxes(level, degrees), *rest, backend=backend))
        results[-1].boxes = rotate_image_boxes(results[-1].boxes, -degrees)
    assert compute_agreement(results, expected) >= 0.999


def test_level_boxes_merge_as_axis_aligned_ones(backend):
    boxes, *rest = make_clusters(0, objects=40)
    options = {"dim": 2, "iterations": 0, "backend": backend}
    result = merge(convert_format(boxes, "cxcywhr", degrees=0), *rest, **options)
    assert (result.boxes[:, 4] == 0).all()
    result.boxes = box_convert(result.boxes[:, :4], "cxcywh", "xyxy")
    assert compute_agreement([result], [mixnms.merge(boxes, *rest, **options)]) == 1


@pytest.mark.parametrize("quarters", [1, 2, -1, 4, -7])
def test_other_names_for_the_same_boxes(backend, quarters):
    def renamed(boxes, rows):
        boxes = boxes.clone()
        boxes[rows, 4] += 90 * quarters
        if quarters % 2:
            boxes[rows, 2:4] = boxes[rows, 2:4].flip(1)
        return boxes

    boxes, *rest = tilted_crowd()
    rows = torch.arange(len(boxes)) % 2 == 0
    expected = merge(boxes, *rest, backend=backend)
    result = merge(renamed(boxes, rows), *rest, backend=backend)
    assert torch.equal(result.keep, expected.keep)
    assert_close(result.boxes, renamed(expected.boxes, rows[expected.keep]), atol=0.01, rtol=0)
    assert_close(result.scores, expected.scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("angles", "between"), [((179, -179), 180), ((-179, 179), -180), ((359, 1), 360), ((1, 179), 0)]
)
def test_angles_wrap_and_stay_near_the_leaders(backend, angles, between):
    image = make_image([[0, 0, 100, 20, angle] for angle in angles], [0.9, 0.9])
    (box,) = merge(*image, backend=backend).boxes
    assert box[4] == pytest.approx(between, abs=0.25)


@pytest.mark.parametrize("other", [0, 25, 65, 110])
def test_a_square_keeps_its_leaders_angle(backend, other):
    (box,) = merge(*make_image([[0, 0, 50, 50, 20], [1, 1, 50, 50, other]]), backend=backend).boxes
    assert box[4] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0], [3, 2, 1, 0], [0, 3, 2, 1]], ids=str)
def test_corners_in_any_order_give_the_same_boxes(backend, order):
    def reordered(boxes):
        return corners(boxes).view(-1, 4, 2)[:, order].flatten(1)

    boxes, *rest = tilted_crowd()
    expected = merge(boxes, *rest, backend=backend)
    result = mixnms.merge(reordered(boxes), *rest, box_format="xyxyxyxy", backend=backend)
    assert torch.equal(result.keep, expected.keep)
    assert_close(result.boxes, reordered(expected.boxes), atol=0.01, rtol=0)
    assert_close(result.scores, expected.scores, atol=1e-3, rtol=0)


def test_what_rotated_boxes_cannot_do():
    image = make_image([[0, 0, 10, 10, 0]])
    with pytest.raises(ValueError, match="rotated boxes are 2D"):
        merge(*image, dim=4)


@pytest.mark.parametrize("degrees", [0, 30, 135])
def test_thirty_thousand_long_parallel_lines_stay_apart(degrees):
    lines = torch.tensor([0.0, 0, 2000, 2, 0]).repeat(30_000, 1)
    lines[:, 1] = torch.randperm(30_000, generator=torch.Generator().manual_seed(0)) * 4
    boxes = rotate_image_boxes(torch.cat([lines, lines[:100]]), degrees)
    result = mixnms.merge(boxes, torch.full((30_100,), 0.9), box_format="cxcywhr")
    assert len(result) == 30_000
    assert torch.equal(result.assignment[30_000:], result.assignment[:100])
