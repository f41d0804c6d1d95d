"""`merge(tiles=)`: boxes from several tiles."""

from itertools import product

import numpy as np
import pytest
import shapely
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou

import mixnms
from tests.support.boxes import (
    CONFIDENT,
    assert_identical,
    get_confident_boxes,
    make_clusters,
    make_image,
)
from tests.support.scorers import make_biased_scorer
from tests.support.tile_reference import stitch_tiles
from tests.support.tiled_scenes import (
    OBJECT_TYPES,
    make_crowded_objects,
    make_disjoint_objects,
    make_polygon,
)

LEFT, RIGHT, FRAME = [0, 0, 100, 100], [80, 0, 180, 100], [0, 0, 180, 100]
TILE_A, TILE_B = [0, 0, 500, 500], [400, 0, 900, 500]


@pytest.fixture(params=[False, True], ids=["tiles", "tiles and frame"])
def with_frame(request):
    return request.param


def merge_rows(rows, tiles, scores=None, labels=None, **options):
    return mixnms.merge(*make_image(rows, scores, labels), tiles=torch.tensor(tiles), **options)


def make_line_fragments(start, stop, slope, side=640, step=512):
    """The boxes and tiles of a line that is 20 thick and starts at y = 100."""
    lefts = np.arange(0, stop, step)
    x1, x2 = np.maximum(lefts, start), np.minimum(lefts + side, stop)
    boxes = np.column_stack([x1, 100 + slope * (x1 - start), x2, 120 + slope * (x2 - start)])
    return boxes.tolist(), [[left, 0, left + side, side] for left in lefts.tolist()]


def compute_ious(boxes, others):
    return box_iou(torch.as_tensor(boxes).double(), torch.as_tensor(others).double()).numpy()


def merge_float32(boxes, scores, tiles, **options):
    return mixnms.merge(boxes.astype("f4"), scores.astype("f4"), tiles=tiles, **options)


@pytest.mark.parametrize("step", [500, 498, 400, 150])
def test_the_kernel_equals_the_reference(step, with_frame):
    for seed in range(2):
        _, boxes, _, tiles, indices = make_crowded_objects(seed, with_frame, step, 0.05, 2, 12)
        rng = np.random.default_rng(seed)
        scores = rng.uniform(0, 1, len(boxes)) ** np.where(indices < 0, 4, 1)
        labels, rows = indices % 2, rng.random(len(boxes)) < np.where(indices < 0, 0.3, 0.8)
        boxes, scores, labels, tiles = boxes[rows], scores[rows], labels[rows], tiles[rows]
        actual = mixnms.merge(boxes, scores, labels, tiles=tiles)
        expected = mixnms.merge(*stitch_tiles(boxes, scores, labels, tiles), labels)
        for name in "keep", "assignment", "boxes", "scores":
            assert_close(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("object_type", OBJECT_TYPES)
def test_each_disjoint_object_of_an_exact_detector_is_returned_once(object_type, with_frame):
    is_rotated = object_type == "rotated"
    to_polygon, box_format = (make_polygon, "cxcywhr") if is_rotated else (shapely.box, "xyxy")
    for seed in range(25):
        objects, *inputs, indices = make_disjoint_objects(seed, object_type, with_frame)
        result = merge_float32(*inputs, box_format=box_format)
        returned = indices[result.keep]
        assert sorted(returned) == list(range(len(objects))), seed
        assert (returned[result.assignment] == indices).all(), seed
        assert result.scores.min() > CONFIDENT, seed
        actual = [to_polygon(*box) for box in result.boxes]
        expected = [to_polygon(*box) for box in objects[returned]]
        errors = shapely.area(shapely.symmetric_difference(actual, expected))
        assert (errors < 0.01 * shapely.area(expected)).all(), seed


def test_crowded_objects_are_kept_and_false_boxes_do_not_move_them(with_frame):
    """No two objects overlap by more than IoU 0.3, so NMS at 0.5 keeps all without tiles."""
    for seed in range(40):
        objects, *inputs, indices = make_crowded_objects(seed, with_frame)
        result = merge_float32(*inputs)
        ious = compute_ious(objects, get_confident_boxes(result))
        assert ious.max(1).min() > 0.5 and len(set(ious.argmax(1))) == len(objects), seed
        clean = merge_float32(*(column[indices >= 0] for column in inputs))
        ious = compute_ious(clean.boxes[clean.scores > 0.5], get_confident_boxes(result))
        assert ious.max(1).min() > 0.9, seed


@pytest.mark.parametrize("scale", [(1 / 1300, 1 / 900), (1000, 0.1)], ids=str)
def test_the_units_of_either_axis_do_not_matter(scale, with_frame):
    for seed in range(5):
        _, boxes, scores, tiles, _ = make_crowded_objects(seed, with_frame, noise=0.05, copies=3)
        factors = np.tile(scale, 2)
        expected = mixnms.merge(boxes, scores, tiles=tiles)
        actual = mixnms.merge(boxes * factors, scores, tiles=tiles * factors)
        assert_close((actual.boxes / factors, actual.scores), (expected.boxes, expected.scores))


def test_distant_boxes_do_not_matter():
    """They reveal tiles that would otherwise be unknown: the frame, and one that is further out."""
    for seed in range(5):
        _, boxes, scores, tiles, _ = make_crowded_objects(seed, False, noise=0.05, copies=3)
        expected = merge_float32(boxes, scores, tiles)
        boxes = np.vstack([boxes, [1600, 10, 1650, 60], [1500, 300, 1550, 350]])
        tiles = np.vstack([tiles, [0, 0, 1700, 900], [1200, 0, 1700, 500]])
        actual = merge_float32(boxes, np.append(scores, [1, 1]), tiles)
        assert_close((actual.boxes[2:], actual.scores[2:]), (expected.boxes, expected.scores))


def test_a_small_box_in_the_frame_scores_alike_in_normalized_coordinates(backend):
    rows = np.array([[100, 100, 180, 180], [700, 50, 720, 70]])
    tiles, size = np.array([[0, 0, 400, 400], [0, 0, 1600, 400]]), np.array([1600, 400] * 2)
    for divisor in 1, size:
        result = merge_rows(rows / divisor, tiles / divisor, [0.3, 0.9], backend=backend)
        assert_close(result.scores, torch.tensor([0.9, 0.3]))


@pytest.mark.parametrize(
    ("false_box", "tile"),
    [
        ([400, 50, 880, 450], TILE_B),
        ([400, 100, 880, 300], TILE_B),
        ([300, 90, 690, 300], [0, 0, 900, 500]),
    ],
)
def test_a_weak_box_changes_a_confident_one_only_as_far_as_its_score(backend, false_box, tile):
    box = [300, 100, 499, 300]
    for score, weak_score in product([0.5, 0.8, 0.95], [0.002, 0.05, 0.1, 0.2]):
        scores = [score, weak_score]
        result = merge_rows([box, false_box], [TILE_A, tile], scores, backend=backend)
        assert (
            len(get_confident_boxes(result)) == 1 and result.scores[0] > score - weak_score - 0.02
        ), scores
        if weak_score < score / 8:
            assert_close(result.boxes[0], torch.tensor(box).float(), atol=0.5, rtol=0)


def test_fragments_that_disagree_along_the_border_are_not_joined(backend):
    rows = [[800, 418, 915, 622], [768, 617, 900, 823]]
    tiles = [[800, 400, 1300, 900], [400, 600, 900, 1100]]
    assert (
        get_confident_boxes(merge_rows(rows, tiles, [0.94, 0.83], backend=backend)).tolist() == rows
    )


def test_overlapping_objects_at_a_corner_of_four_tiles(backend):
    objects = np.array([[929, 364, 1128, 484], [928, 392, 1001, 536]])
    grid = np.array([[x, y, x + 500, y + 500] for x in (800, 1000) for y in (0, 400)])
    rows = objects[:, None].clip(np.tile(grid[:, :2], 2), np.tile(grid[:, 2:], 2)).reshape(8, 4)
    for seed in range(20):
        scores = np.random.default_rng(seed).uniform(0.5, 0.95, 8) if seed else [0.9] * 8
        result = merge_rows(rows, np.tile(grid, (2, 1)), scores, backend=backend)
        assert sorted(get_confident_boxes(result).tolist()) == sorted(objects.tolist()), seed


@pytest.mark.parametrize("frame_score", [0.4, 0.9])
def test_fragments_that_the_frame_shows_as_two_objects_are_not_joined(backend, frame_score):
    rows, tiles = [[60, 10, 100, 30], [100, 10, 140, 30]], [LEFT, [100, 0, 200, 100]]
    scores = [0.9, 0.89, frame_score, frame_score]
    result = merge_rows(rows * 2, tiles + [[0, 0, 200, 100]] * 2, scores, backend=backend)
    assert get_confident_boxes(result).tolist() == rows


def test_a_rotated_fragment_whose_centre_is_outside_its_tile(backend):
    rows = [[501, 429, 86, 29, -72], [507, 441, 113, 37, -72]]
    result = merge_rows(rows, [TILE_A, TILE_B], [0.8, 0.9], box_format="cxcywhr", backend=backend)
    assert_close(get_confident_boxes(result), torch.tensor(rows[1:]).float())


def test_tiles_that_overlap_almost_entirely():
    """Each fragment links to dozens of others, which exceeds the initial link capacity."""
    tiles = [[left, 0, left + 100, 100] for left in range(0, 200, 2)]
    rows = [[max(left, 20), 10, min(right, 280), 30] for left, _, right, _ in tiles]
    assert merge_rows(rows, tiles, [0.9] * 100).boxes.tolist() == [[20, 10, 280, 30]]


def test_thousands_of_objects_smaller_than_the_overlap():
    corners = torch.cartesian_prod(torch.arange(60.0), torch.arange(34.0)) * 57.3
    objects = torch.cat([corners, corners + 16], 1)
    origins = (
        torch.cartesian_prod(torch.arange(4.0), torch.arange(2.0))[:, None].repeat(1, 1, 2) * 992
    )
    fragments = objects.clamp(origins, origins + 1024)
    is_visible = (fragments[..., 2:] > fragments[..., :2]).all(-1)
    tiles = (origins + torch.tensor([0, 0, 1024, 1024])).expand_as(fragments)[is_visible]
    result = mixnms.merge(fragments[is_visible], torch.full((len(tiles),), 0.9), tiles=tiles)
    assert len(result) == len(objects) and result.scores.min() > 0.85
    assert torch.cdist(objects, result.boxes, p=1).min(1).values.max() < 0.01


def test_a_small_fragment_joins_its_whole_box(backend):
    rows = [[1012, 100, 1024, 132], [1012, 100, 1044, 132]]
    result = merge_rows(
        rows, [[0, 0, 1024, 1024], [820, 0, 1844, 1024]], [0.9, 0.9], backend=backend
    )
    assert result.boxes.tolist() == rows[1:]
    assert (result.keep.tolist(), result.assignment.tolist()) == ([1], [0, 0])


def test_small_neighbours_across_a_border_stay_apart(backend):
    rows = [[1000, 100, 1016, 116], [1032, 100, 1048, 116]]
    result = merge_rows(rows, [[0, 0, 1024, 1024], [1024, 0, 2048, 1024]], backend=backend)
    assert_close((result.boxes, result.scores), make_image(rows)[:2])


def test_objects_that_touch_at_a_border_are_told_apart_only_if_the_tiles_overlap():
    rows = [[60, 10, 100, 30], [100, 10, 140, 30]]
    assert merge_rows(rows, [LEFT, [100, 0, 200, 100]]).boxes.tolist() == [[60, 10, 140, 30]]
    assert merge_rows([*rows, [80, 10, 100, 30]], [LEFT, RIGHT, RIGHT]).boxes.tolist() == rows


def test_a_slanted_line_whose_fragments_agree_only_along_the_border(backend):
    rows, tiles = make_line_fragments(100, 1560, 0.05)
    result = merge_rows(rows[:3], tiles[:3], [0.55, 0.6, 0.5], backend=backend)
    assert get_confident_boxes(result).tolist() == [[100, 100, 1560, 193]]


@pytest.mark.parametrize("tile_count", [10, 1000])
def test_a_horizontal_line_through_many_tiles(backend, tile_count):
    rows, tiles = make_line_fragments(100, 512 * tile_count - 30, 0)
    result = merge_rows(rows, tiles, [0.9] * tile_count, backend=backend)
    assert result.boxes.tolist() == [[100, 100, 512 * tile_count - 30, 120]]


@pytest.mark.parametrize("overlap", [0, 128])
@pytest.mark.parametrize("slope", [0, 0.05, 0.2])
def test_a_line_with_many_noisy_candidates_on_each_fragment(overlap, slope):
    rows, tiles = (
        np.repeat(column, 10, 0) for column in make_line_fragments(100, 1800, slope, 512 + overlap)
    )
    for seed in range(10):
        rng = np.random.default_rng(seed)
        noisy = (rows + rng.normal(0, 0.7, rows.shape)).clip(
            tiles[:, [0, 1] * 2], tiles[:, [2, 3] * 2]
        )
        scores = rng.uniform(0.3, 0.9, len(rows))
        result = mixnms.merge(noisy.astype("f4"), scores.astype("f4"), tiles=tiles)
        np.testing.assert_allclose(
            get_confident_boxes(result), [[100, 100, 1800, 120 + 1700 * slope]], atol=3, rtol=0.03
        )


@pytest.mark.parametrize("box_format", ["cxcywhr", "xyxyxyxy"])
def test_rotated_fragments(backend, box_format):
    rows = torch.tensor([[70.0, 50, 60, 10, 10], [110, 43, 60, 10, 10]])
    rows = box_convert(rows, "cxcywhr", box_format).tolist()
    result = merge_rows(rows, [LEFT, RIGHT], box_format=box_format, backend=backend)
    expected = torch.tensor([[90, 46.5, 100.6, 10, 10]])
    assert_close(box_convert(result.boxes, box_format, "cxcywhr"), expected, atol=0.2, rtol=0)


def test_a_long_object_is_not_cut_down_to_an_end_that_was_seen_whole():
    rows, tiles = make_line_fragments(100, 1300, 0)
    rows[2][0] += 40
    assert merge_rows(rows, tiles).boxes[0].tolist() == [100, 100, 1300, 120]


def test_a_fragment_without_a_partner_is_kept():
    fragment, elsewhere = [60, 10, 100, 30], [150, 60, 170, 80]
    assert merge_rows([fragment], [LEFT], [0.5], image_size=(180, 100)).scores.tolist() == [0.5]
    for other in elsewhere, [95, 25, 130, 60]:
        assert get_confident_boxes(
            merge_rows([fragment, other], [LEFT, RIGHT], [0.8, 0.9])
        ).tolist() == [
            other,
            fragment,
        ]


def test_a_tile_votes_only_where_it_has_a_box():
    box, elsewhere, around = [84, 30, 96, 70], [150, 60, 170, 80], [84, 5, 175, 95]

    def get_score(other, tile, label):
        result = merge_rows([box, other], [LEFT, tile], [0.9, 0.8], [0, label])
        return result.scores[result.assignment[0]]

    assert get_score(elsewhere, RIGHT, 0) == pytest.approx(0.9)
    assert get_score(box, RIGHT, 0) > 0.85
    assert 0.25 < get_score(around, RIGHT, 1) < 0.7
    assert get_score(around, [0, 0, 10_000, 10_000], 1) > 0.89  # too coarse to see the box


def test_string_labels_and_calibration(backend):
    scorer = make_biased_scorer([0.1, 0, 0, 0, -1])
    boxes = np.array([[70, 0, 100, 20], [80, 0, 130, 20], [150, 60, 170, 80]], "f4")
    inputs = boxes, np.array([0.9, 0.8, 0.7], "f4"), ["car", "car", "bus"]
    plain = mixnms.merge(*inputs, tiles=[LEFT, RIGHT, RIGHT], backend=backend)
    result = mixnms.merge(*inputs, tiles=[LEFT, RIGHT, RIGHT], scorer=scorer, backend=backend)
    assert list(result.labels) == ["car", "bus"]
    np.testing.assert_allclose(result.boxes, [[76, 0, 130, 20], [152, 60, 170, 80]], atol=1e-3)
    assert_close(torch.tensor(result.scores).logit(), torch.tensor(plain.scores).logit() - 1)


def test_options_by_label():
    halves, other = [[70, 0, 100, 20], [80, 0, 130, 20]], [150, 60, 170, 80]
    image = [*halves, other], [LEFT, RIGHT, RIGHT], [0.9, 0.8, 0.5], [2, 7, 7]
    assert len(merge_rows(*image)) == 3
    grouped = merge_rows(*image, class_groups=[[2, 7]], score_threshold={7: 0.6})
    assert grouped.boxes.tolist() == [[70, 0, 130, 20]]
    assert grouped.assignment.tolist() == [0, 0, -1]


def test_a_part_nested_in_a_joined_object():
    image = [[20, 10, 100, 90], [80, 10, 160, 90], [30, 20, 50, 40]], [LEFT, RIGHT, LEFT]
    assert len(merge_rows(*image)) == 2
    assert merge_rows(*image, nested="merge").assignment.tolist() == [0, 0, 0]


def test_a_tile_that_extends_into_padding():
    rows, tiles = [[150, 10, 180, 30]] * 2, [[80, 0, 200, 120], FRAME]
    assert merge_rows(rows, tiles, image_size=(180, 100)).boxes.tolist() == rows[:1]


def test_one_tile_changes_nothing(backend):
    boxes, *rest = make_clusters(0)
    boxes = boxes.clamp(0, 300)
    tiles = torch.tensor([0, 0, 300, 300]).expand(len(boxes), 4)
    expected = mixnms.merge(boxes, *rest, backend=backend)
    assert_identical(mixnms.merge(boxes, *rest, tiles=tiles, backend=backend), expected)


def test_boxes_that_were_left_in_their_tiles_coordinates():
    tiles = torch.tensor([[0, 0, 200, 200], [200, 0, 400, 200]])
    with pytest.raises(ValueError, match=r"row 1 .*whole image's coordinates"):
        mixnms.merge(*make_image([LEFT, LEFT]), tiles=tiles)


def test_an_image_size_given_as_height_and_width():
    tiles = torch.tensor([[500, 0, 700, 200]])
    with pytest.raises(ValueError, match=r"\(width, height\)"):
        mixnms.merge(*make_image([[500, 0, 600, 100]]), tiles=tiles, image_size=(200, 700))
