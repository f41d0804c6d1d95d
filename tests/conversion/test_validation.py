"""Stray rows are sanitized or dropped, and an error in the whole input raises."""

import pytest
import torch
from torchvision.ops import box_convert, nms

import mixnms
from mixnms.conversion import validation
from tests.support.boxes import (
    assert_identical,
    convert_format,
    load_real_images,
    make_clusters,
    make_image,
)


def with_inverted_rows(boxes):
    boxes = boxes.clone()
    boxes[3], boxes[50] = boxes[3, [2, 1, 0, 3]], boxes[50, [2, 3, 0, 1]]
    return boxes


def test_a_few_inverted_boxes_change_nothing_else(merger):
    boxes, scores, labels = make_clusters(0)
    result = merger(with_inverted_rows(boxes), scores, labels)
    others = merger(with_inverted_rows(boxes), scores, labels, on_invalid="drop")
    flat = (result.keep == 3) | (result.keep == 50)
    assert flat.sum() == 2
    assert (result.boxes[:, 2:] >= result.boxes[:, :2]).all()
    assert torch.equal(result.boxes[~flat], others.boxes)


def test_nms_gives_torchvisions_indices_for_them(backend):
    boxes, scores, _ = make_clusters(0)
    boxes = with_inverted_rows(boxes)
    assert torch.equal(mixnms.nms(boxes, scores, 0.5, backend=backend), nms(boxes, scores, 0.5))


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_a_slightly_inverted_box_is_no_error_even_alone(merger, box_format):
    boxes, *rest = make_image([[694.3, 694.0, 694.25, 700.0]])
    assert len(merger(convert_format(boxes, box_format), *rest, box_format=box_format)) == 1


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_a_wrong_format_is_still_an_error(get_kept_rows, box_format):
    boxes, *rest = make_clusters(0)
    with pytest.raises(ValueError, match="box_format"):
        get_kept_rows(box_convert(boxes, "xyxy", box_format), *rest)


def test_a_large_batch_does_not_hide_one_image_in_a_wrong_format():
    images = make_clusters(0, objects=200), make_image([[50, 50, 20, 20]])
    with pytest.raises(ValueError, match=r"boxes_list\[1\]"):
        mixnms.merge_batch(*zip(*images, strict=True))


def test_a_real_face_detector(data_dir):
    inverted = 0
    for boxes, scores, labels in load_real_images(data_dir / "scenes/faces.npz", 100):
        inverted += bool((boxes[:, 2:] < boxes[:, :2]).any())
        assert mixnms.merge(boxes, scores, labels).boxes.isfinite().all()
        assert torch.equal(mixnms.nms(boxes, scores, 0.5), nms(boxes, scores, 0.5))
        with pytest.raises(ValueError, match="box_format"):
            mixnms.merge(box_convert(boxes, "xyxy", "xywh"), scores, labels)
    assert inverted > 10


@pytest.mark.parametrize("on_invalid", ["raise", "drop"])
def test_scores_a_rounding_step_outside_their_range(merger, on_invalid):
    rows = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
    result = merger(*make_image(rows, [1.004, 0.5, -0.004]), on_invalid=on_invalid)
    assert_identical(result, merger(*make_image(rows, [1.0, 0.5, 0.0])))


@pytest.mark.parametrize("on_invalid", ["raise", "drop"])
@pytest.mark.parametrize("origin", [0, 5_000_000])
@pytest.mark.parametrize(("width", "count"), [(20, 2), (400, 11)])
def test_an_upward_y_axis_raises_at_any_distance(get_kept_rows, on_invalid, origin, width, count):
    image = make_image(
        [[origin + x, origin + 20, origin + x + width, origin] for x in range(count)]
    )
    with pytest.raises(ValueError, match=r"row 0 .*swap y1 and y2"):
        get_kept_rows(*image, on_invalid=on_invalid)


def test_dropping_does_not_hide_a_wrong_format(get_kept_rows):
    boxes, *rest = make_clusters(0)
    with pytest.raises(ValueError, match="box_format"):
        get_kept_rows(box_convert(boxes, "xyxy", "xywh"), *rest, on_invalid="drop")


def test_dropping_is_logged_once(caplog):
    validation._log_dropped_rows.cache_clear()
    caplog.set_level("WARNING", "mixnms")  # OpenVINO's converter raises the root logger's level
    boxes, *rest = make_clusters(0)
    for _ in range(2):
        mixnms.merge(with_inverted_rows(boxes), *rest, on_invalid="drop")
    assert caplog.text.count("dropped a box") == 1
