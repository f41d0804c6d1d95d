"""The whole box reduction, against a naive one and across backends."""

from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import mixnms
from tests.support.boxes import (
    BACKENDS,
    compute_agreement,
    convert_format,
    load_real_images,
    make_clusters,
    make_image,
)
from tests.support.references import Reduction, make_gaussian

GAUSSIAN_NAMES = {
    "axis_aligned_2d": {"dim": 2},
    "axis_aligned_4d": {"dim": 4},
    "rotated": {"box_format": "cxcywhr"},
}
OPTIONS = {"radius": 0.8, "weight_power": 1, "scorer": "leader"}


def pile(gaussian_name):
    """Boxes and a naive reduction of them. Many lie between two leaders."""
    boxes, scores, _ = make_clusters(1, objects=4, each=40, extent=40, sizes=(50, 60), jitter=0.12)
    scores, order = scores.sort(descending=True)
    boxes = convert_format(boxes[order], **GAUSSIAN_NAMES[gaussian_name])
    if gaussian_name == "rotated":
        boxes[:, 4] += 5 * torch.randn(len(boxes), generator=torch.Generator().manual_seed(0))
    return (
        boxes,
        scores,
        Reduction(gaussian_name, boxes, scores, OPTIONS["radius"], OPTIONS["weight_power"]),
    )


def assert_as_naive(result, naive):
    assert result.keep.tolist() == naive.leaders
    assert torch.equal(result.assignment, naive.responsibilities.argmax(1))
    actual, expected = (
        make_gaussian(naive.gaussian_name, result.boxes.double()),
        naive.components(naive.responsibilities),
    )
    assert_close(actual.mean, torch.stack([each.mean for each in expected]), atol=1e-3, rtol=0)
    if naive.gaussian_name != "rotated":
        weights = (naive.weights[:, None] * naive.responsibilities).T
        compute_mean_edges = weights @ naive.boxes / weights.sum(1, keepdim=True)
        assert_close(result.boxes.double(), compute_mean_edges, atol=1e-3, rtol=0)


@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES)
def test_each_round_is_the_naive_one_and_lowers_the_objective(backend, gaussian_name):
    boxes, scores, naive = pile(gaussian_name)
    objectives = []
    for iterations in range(5):
        options = {
            **OPTIONS,
            **GAUSSIAN_NAMES[gaussian_name],
            "iterations": iterations,
            "backend": backend,
        }
        result = mixnms.merge(boxes, scores, **options)
        assert_as_naive(result, naive)
        objectives.append(naive.objective(result.assignment))
        naive.regroup(None)
    assert all(later <= earlier for earlier, later in pairwise(objectives))
    assert objectives[-1] < objectives[0]


@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES)
@pytest.mark.parametrize("temperature", [0.02, 1.0])
def test_soft_reduction(gaussian_name, temperature):
    boxes, scores, naive = pile(gaussian_name)
    for iterations in range(3):
        options = {**OPTIONS, **GAUSSIAN_NAMES[gaussian_name], "iterations": iterations}
        assert_as_naive(mixnms.merge(boxes, scores, temperature=temperature, **options), naive)
        naive.regroup(temperature)


def test_a_cold_soft_reduction_is_the_hard_one():
    boxes, scores, _ = pile("axis_aligned_2d")
    soft = mixnms.merge(boxes, scores, temperature=1e-7, **OPTIONS)
    assert compute_agreement([soft], [mixnms.merge(boxes, scores, **OPTIONS)]) == 1


def test_classes_merge_only_when_asked(merger):
    image = make_image([[0, 0, 50, 50], [1, 0, 51, 50]], [0.5, 0.9], [1, 2])
    assert merger(*image).labels.tolist() == [2, 1]
    assert merger(*image, class_agnostic=True).labels.tolist() == [2]


def test_alternatives_can_be_left_out(merger):
    image = make_image([[0, 0, 100, 100], [32, 0, 132, 100], [300, 0, 400, 100]], [0.9, 0.6, 0.05])
    assert merger(*image, scorer="leader").keep.tolist() == [0, 1, 2]
    assert merger(*image, scorer="leader", alternatives=False).keep.tolist() == [0, 2]


def assert_backends_agree(images, **options):
    images = [(convert_format(boxes, **options), *rest) for boxes, *rest in images]
    lists = list(zip(*images, strict=True))
    expected = mixnms.merge_batch(*lists, backend="torch", **options)
    for backend in set(BACKENDS) - {"torch"}:
        assert (
            compute_agreement(mixnms.merge_batch(*lists, backend=backend, **options), expected)
            >= 0.999
        )


@pytest.mark.parametrize(
    ("file", "count"),
    [("coco/candidates/yolov8n", 40), ("coco/candidates/picodet_s", 20), ("timing/shelves", 8)],
)
def test_backends_agree_on_real_candidates(data_dir, gaussian, file, count):
    assert_backends_agree(load_real_images(data_dir / f"{file}.npz", count), **gaussian)


@pytest.mark.parametrize(
    "options",
    [
        {"class_agnostic": True},
        {"alternatives": False},
        {"nested": "merge"},
        {"iou_threshold": 0.3, "iterations": 9},
    ],
    ids=str,
)
def test_backends_agree_with_other_options(data_dir, options):
    assert_backends_agree(
        load_real_images(data_dir / "coco/candidates/yolox_nano.npz", 30), **options
    )


def test_backends_agree_on_a_large_image_of_thousandfold_sizes(gaussian):
    boxes, scores, labels = make_clusters(
        0, objects=6000, each=4, classes=2, extent=8000, sizes=(1, 1000)
    )
    boxes[0] = torch.tensor([1e9, 1e9, 2e9, 2e9])
    assert_backends_agree([(boxes, scores, labels)], **gaussian)
