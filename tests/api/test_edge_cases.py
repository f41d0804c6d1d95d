"""Valid inputs on which other NMS libraries have failed."""

import pytest
import torch
from torch.testing import assert_close

import mixnms
from tests.support.boxes import (
    FORMATS,
    MERGERS,
    assert_identical,
    convert_format,
    get_confident_boxes,
    make_clusters,
    make_image,
)


def test_no_boxes(merger, dtype):
    result = merger(torch.zeros(0, 4, dtype=dtype), torch.zeros(0, dtype=dtype), make_image([])[2])
    assert_close((result.boxes, result.std), (torch.zeros(0, 4, dtype=dtype),) * 2)
    assert_close(result.scores, torch.zeros(0, dtype=dtype))
    assert_close((result.keep, result.labels), (torch.zeros(0, dtype=torch.int64),) * 2)


def test_no_boxes_to_suppress(suppressor):
    assert_close(
        suppressor(torch.zeros(0, 4), *make_image([])[1:]), torch.zeros(0, dtype=torch.int64)
    )


@pytest.mark.parametrize("box_format", FORMATS)
@pytest.mark.parametrize("alternatives", [True, False])
def test_no_boxes_in_any_format(backend, box_format, alternatives):
    boxes = convert_format(torch.zeros(0, 4), box_format)
    options = {"box_format": box_format, "alternatives": alternatives, "backend": backend}
    for name in "merge", "merge_batch", "merge_dense", "fuse":
        assert_close(MERGERS[name](boxes, *make_image([])[1:], **options).boxes, boxes)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    "empty", [make_clusters(0, 0), (torch.tensor([]),) * 3], ids=["typed", "untyped"]
)
def test_an_empty_image_in_a_batch(backend, index, empty):
    """Even a placeholder without shape or dtype gives a result that concatenates with the rest."""
    images = [make_clusters(0), make_clusters(1)]
    given = [*images[:index], empty, *images[index:]]
    results = mixnms.merge_batch(*zip(*given, strict=True), backend=backend)
    images.insert(index, make_clusters(0, 0))
    for image, result in zip(images, results, strict=True):
        assert_identical(result, mixnms.merge(*image, backend=backend))


def test_a_batch_of_no_images(backend):
    assert mixnms.merge_batch([], [], backend=backend) == []
    assert mixnms.merge_dense(torch.zeros(0, 5, 4), torch.zeros(0, 5, 2), backend=backend) == []


@pytest.mark.parametrize("step", [1, -1])
def test_an_empty_model_only_votes_against(backend, step):
    sources = [make_image([[0, 0, 10, 10]], [0.9], [3]), make_image([])][::step]
    result = mixnms.fuse(*zip(*sources, strict=True), backend=backend)
    assert result.boxes.tolist() == [[0, 0, 10, 10]]
    assert result.labels.tolist() == [3]
    assert 0 < result.scores < 0.9


@pytest.mark.parametrize("name", MERGERS)
def test_classes_do_not_collide_at_negative_coordinates(backend, name):
    image = make_image([[0, 0, 10, 10], [-11, -11, -1, -1]], labels=[0, 1])
    assert_close(get_confident_boxes(MERGERS[name](*image, backend=backend)), image[0])
    assert mixnms.batched_nms(*image, 0.5, backend=backend).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["merge", "merge_batch", "fuse", "tiles"])
@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([-1, 90, 2**40, 2**40 + 1, 0, 2**32, 2**63 - 1, -(2**63)]),
        torch.tensor([0.0, 79.0, -3.0]),
        torch.tensor([255, 0], dtype=torch.uint8),
        torch.tensor([True, False]),
    ],
    ids=["huge", "float", "uint8", "bool"],
)
def test_labels_are_kept_as_they_are(backend, name, labels):
    boxes, scores, _ = make_image([[0, 0, 10, 10]] * 2 * len(labels))
    image = boxes, scores, labels.repeat(2)
    result = MERGERS[name](*image, backend=backend)
    assert_close(result.labels[result.keep.argsort()], labels, rtol=0, atol=0)
    assert mixnms.batched_nms(*image, 0.5, backend=backend).tolist() == list(range(len(labels)))


@pytest.mark.parametrize("score", [1.0, 0.5])
def test_of_equal_scores_the_first_leads(get_kept_rows, score):
    assert get_kept_rows(
        *make_image([[1, 0, 101, 100], [0, 0, 100, 100], [0, 1, 100, 101]], [score] * 3)
    ) == [0]


@pytest.mark.parametrize("copies", [1, 1000])
def test_scores_of_one_stay_at_most_one(merger, copies):
    rows = [[1, 0, 101, 100], [0, 0, 100, 100], [0, 1, 100, 101]] * copies
    (score,) = merger(*make_image(rows, [1.0] * len(rows))).scores
    assert 0.9 < score <= 1


def test_scores_of_zero(backend):
    result = mixnms.merge(
        *make_image([[0, 0, 50, 50], [1, 0, 51, 50]], [0.0, -0.0]), backend=backend
    )
    assert (result.keep.tolist(), result.scores.tolist()) == ([0], [0])
    assert result.boxes.isfinite().all()


FLAT = [[5, 5, 5, 9], [5, 5, 9, 5], [5, 5, 5, 5], [0, 0, 0, 0], [0, 0, 0, 20], [0, 0, 1e-30, 1e-30]]


@pytest.mark.parametrize("flat", FLAT, ids=str)
def test_degenerate_boxes_leave_a_normal_one_untouched(merger, flat):
    result = merger(*make_image([flat, flat, [0, 0, 20, 20]], [0.9, 0.8, 0.7]))
    assert all(each.isfinite().all() for each in (result.boxes, result.scores, result.std))
    assert result.boxes[result.keep == 2].tolist() == [[0, 0, 20, 20]]
    assert_close(result.scores[result.keep == 2], torch.tensor([0.7]))


@pytest.mark.parametrize("box_format", FORMATS)
def test_degenerate_boxes_in_any_format(backend, box_format):
    boxes, scores, labels = make_image([*FLAT, *FLAT, [5, 5.1, 5, 9], [0, 0, 20, 20]])
    boxes = convert_format(boxes, box_format)
    result = mixnms.merge(boxes, scores, labels, box_format=box_format, backend=backend)
    assert all(each.isfinite().all() for each in (result.boxes, result.scores, result.std))
    assert torch.equal(result.boxes[result.keep == len(boxes) - 1], boxes[-1:])


def test_degenerate_boxes_suppress_nothing(suppressor):
    assert suppressor(*make_image([[5, 5, 5, 9], [5, 5, 5, 9], [0, 0, 20, 20]])).tolist() == [
        0,
        1,
        2,
    ]


def test_100_000_equal_boxes(get_kept_rows):
    boxes = torch.tensor([10.0, 10, 50, 50]).repeat(100_000, 1)
    assert get_kept_rows(boxes, torch.full((100_000,), 0.9), torch.zeros(100_000).long()) == [0]


@pytest.mark.slow
def test_100_000_disjoint_boxes(get_kept_rows):
    corners = torch.cartesian_prod(torch.arange(400.0), torch.arange(250.0)) * 12
    boxes = torch.cat([corners, corners + 10], 1)
    kept = get_kept_rows(boxes, torch.full((100_000,), 0.9), torch.zeros(100_000).long())
    assert kept == list(range(100_000))


@pytest.mark.parametrize(
    "objects",
    [[[0, 0, 70, 200], [30, 0, 100, 200]], [[0, 0, 300, 300], [130, 130, 170, 170]]],
    ids=["side by side at IoU 0.4", "small inside large"],
)
@pytest.mark.parametrize("step", [1, -1])
def test_two_close_objects_stay_two(merger, objects, step):
    objects = torch.tensor(objects[::step]).float()
    noise = torch.rand(20, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
    boxes = objects.repeat_interleave(10, 0) + noise
    result = merger(*make_image(boxes.tolist()))
    assert_close(get_confident_boxes(result), objects[result.keep[:2] // 10], atol=1, rtol=0)
    assert sorted((result.keep[:2] // 10).tolist()) == [0, 1]


@pytest.mark.parametrize(("weights", "scaled"), [((1, 1), (5, 5)), ((1, 3), (0.25, 0.75))])
def test_only_the_ratio_of_weights_matters(backend, weights, scaled):
    sources = list(zip(*[make_image([[0, 0, 10, 10]], [1.0])] * 2, strict=True))
    result = mixnms.fuse(*sources, weights, backend=backend)
    assert_identical(mixnms.fuse(*sources, scaled, backend=backend), result)
    assert result.boxes.tolist() == [[0, 0, 10, 10]]
    assert 0.9 < result.scores <= 1


MIRRORS = {
    "right": lambda boxes: boxes,
    "left": lambda boxes: torch.tensor([180, 0, 180, 0]) + boxes[:, [2, 1, 0, 3]] * _FLIP,
    "bottom": lambda boxes: boxes[:, [1, 0, 3, 2]],
    "top": lambda boxes: MIRRORS["left"](boxes)[:, [1, 0, 3, 2]],
}
_FLIP = torch.tensor([-1, 1, -1, 1])


@pytest.mark.parametrize("border", MIRRORS)
@pytest.mark.parametrize("scores", [[0.9, 0.8, 0.9], [0.8, 0.9, 0.9]], ids=["complete", "fragment"])
def test_a_fragment_joins_its_whole_box(backend, border, scores):
    boxes, scores, labels = make_image(
        [[90, 0, 130, 20], [90, 0, 100, 20], [130, 0, 170, 20]], scores
    )
    tiles = torch.tensor([[80, 0, 180, 100], [0, 0, 100, 100], [80, 0, 180, 100]])
    boxes, tiles = MIRRORS[border](boxes), MIRRORS[border](tiles)
    result = mixnms.merge(boxes, scores, labels, tiles=tiles, backend=backend)
    assert sorted(result.keep.tolist()) == [0, 2]
    assert_close(get_confident_boxes(result), boxes[result.keep], atol=0.5, rtol=0)


@pytest.mark.parametrize("name", ["merge", "merge_batch", "merge_dense", "fuse"])
def test_crossed_boxes_are_two_and_wrapped_angles_one(backend, name):
    def merge(angle):
        image = make_image([[50, 50, 100, 10, angle], [50, 50, 100, 10, -angle]], [0.9, 0.9])
        return get_confident_boxes(MERGERS[name](*image, box_format="cxcywhr", backend=backend))

    assert sorted(merge(45)[:, 4].tolist()) == [-45, 45]
    (vertical,) = merge(89)
    assert_close(vertical, torch.tensor([50.0, 50, 100, 10, 90]), atol=0.75, rtol=0)
