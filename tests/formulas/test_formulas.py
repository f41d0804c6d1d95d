"""The closed forms, against `torch.distributions` and sampled moments."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, kl_divergence
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou

from mixnms import gaussians
from mixnms.conversion.box_formats import FORMATS
from mixnms.formulas import features
from mixnms.formulas.binding import GAUSSIANS, SHAPES
from mixnms.kernel_config import compute_radius_at_iou
from tests.support.boxes import convert_format, make_clusters
from tests.support.references import make_gaussian, match_moments

GAUSSIAN_NAMES = ["axis_aligned_2d", "axis_aligned_4d", "rotated"]


def make_cluster(gaussian_name, seed=0, count=12):
    boxes = make_clusters(seed, objects=1, each=count, jitter=0.15)[0].double()
    if gaussian_name != "rotated":
        return boxes
    boxes = convert_format(boxes * torch.tensor([3, 1, 3, 1]), "cxcywhr", degrees=50.0 * seed + 20)
    boxes[:, 4] += 8 * torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return boxes


def get_shape(gaussian_name):
    return SHAPES["rotated" if gaussian_name == "rotated" else "axis_aligned"]


def prepare_boxes(gaussian_name, boxes):
    raw = FORMATS["cxcywhr" if gaussian_name == "rotated" else "xyxy"].to_raw(boxes.numpy())
    return get_shape(gaussian_name).prepare_box(tuple(raw.T))


def build_component(gaussian_name, boxes):
    """Weights with 1 for the first box, which leads; that leader; and the members' moments."""
    weights = np.linspace(1, 0.1, len(boxes))
    members, leader = (
        prepare_boxes(gaussian_name, boxes[1:]),
        prepare_boxes(gaussian_name, boxes[:1]),
    )
    moments = get_shape(gaussian_name).compute_moments(members, leader, weights[1:])
    return torch.tensor(weights), leader, tuple(map(np.sum, moments))


def compute_divergences(gaussian_name, boxes, leader, moments):
    return torch.tensor(
        GAUSSIANS[gaussian_name].compute_divergence(
            prepare_boxes(gaussian_name, boxes), leader, moments
        )
    )


@pytest.mark.parametrize("dim", [1, 2, 4, 7])
def test_pairwise_kl(dim):
    random = torch.Generator().manual_seed(dim)
    means = torch.randn(3, 9, dim, generator=random, dtype=torch.float64)
    factors = torch.randn(3, 9, dim, 2 * dim, generator=random, dtype=torch.float64)
    covariances = factors @ factors.mT
    first = MultivariateNormal(means[:, :5, None], covariances[:, :5, None])
    second = MultivariateNormal(means[:, None, 3:], covariances[:, None, 3:])
    actual = gaussians.pairwise_kl(
        means[:, :5], covariances[:, :5], means[:, 3:], covariances[:, 3:]
    )
    assert_close(actual, kl_divergence(first, second))


def test_a_2d_gaussian_has_the_moments_of_points_in_its_box():
    points = torch.rand(400_000, 2, generator=torch.Generator().manual_seed(0))
    points = points * torch.tensor([6, 2]) + torch.tensor([1, 3])
    moments = gaussians.boxes_to_gaussians(torch.tensor([1.0, 3, 7, 5]))
    assert_close(moments, (points.mean(0), points.T.cov()), atol=0.02, rtol=0)


@pytest.mark.parametrize("dim", [2, 4])
def test_boxes_to_gaussians_and_back(dim):
    boxes = make_cluster("axis_aligned_2d")
    moments, expected = (
        gaussians.boxes_to_gaussians(boxes, dim),
        make_gaussian(f"axis_aligned_{dim}d", boxes),
    )
    assert_close(moments, (expected.mean, expected.covariance_matrix))
    assert_close(gaussians.gaussians_to_boxes(*moments), boxes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES)
def test_distance_is_the_mean_of_kl_both_ways(gaussian_name, seed):
    boxes = make_cluster(gaussian_name, seed)
    rows, others = (
        make_gaussian(gaussian_name, boxes[:, None]),
        make_gaussian(gaussian_name, boxes[None]),
    )
    fields = prepare_boxes(gaussian_name, boxes)
    actual = torch.tensor(
        GAUSSIANS[gaussian_name].compute_distance([field[:, None] for field in fields], fields)
    )
    assert_close(actual, (kl_divergence(rows, others) + kl_divergence(others, rows)) / 2)


@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES[:2])
@pytest.mark.parametrize("shift", [0.5, 2.0, 7.0])
def test_an_iou_gives_the_radius_of_shifted_boxes(gaussian_name, shift):
    boxes = torch.tensor([[0, 0, 10, 30], [shift, 0, 10 + shift, 30]], dtype=torch.float64)
    expected = kl_divergence(
        make_gaussian(gaussian_name, boxes[0]), make_gaussian(gaussian_name, boxes[1])
    )
    assert compute_radius_at_iou(float(box_iou(boxes, boxes)[0, 1])) == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES)
def test_moment_matching_gives_the_moments_of_samples(gaussian_name):
    boxes = make_cluster(gaussian_name)
    weights, leader, moments = build_component(gaussian_name, boxes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        samples = MixtureSameFamily(
            Categorical(weights), make_gaussian(gaussian_name, boxes)
        ).sample((100_000,))
    # An axis-aligned component has a diagonal covariance.
    covariance = samples.T.cov() if gaussian_name == "rotated" else samples.var(0).diag_embed()
    sampled = MultivariateNormal(samples.mean(0), covariance)
    actual = compute_divergences(gaussian_name, boxes, leader, moments)
    assert_close(
        actual, kl_divergence(make_gaussian(gaussian_name, boxes), sampled), atol=0.01, rtol=0.03
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES)
def test_divergence_is_kl_to_the_matched_gaussian(gaussian_name, seed):
    boxes = make_cluster(gaussian_name, seed)
    weights, leader, moments = build_component(gaussian_name, boxes)
    expected = kl_divergence(
        make_gaussian(gaussian_name, boxes), match_moments(gaussian_name, boxes, weights)
    )
    assert_close(compute_divergences(gaussian_name, boxes, leader, moments), expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gaussian_name", GAUSSIAN_NAMES[:2])
def test_a_merged_box_is_the_mean_of_its_members(gaussian_name, seed):
    boxes = make_cluster(gaussian_name, seed)
    weights, leader, moments = build_component(gaussian_name, boxes)
    merged = torch.tensor(
        np.concatenate(GAUSSIANS[gaussian_name].compute_merged_box(leader, moments))
    )
    assert_close(merged, weights @ boxes / weights.sum())
    assert_close(
        make_gaussian(gaussian_name, merged).mean, match_moments(gaussian_name, boxes, weights).mean
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_merged_rotated_box_lies_along_its_members(seed):
    boxes = make_cluster("rotated", seed)
    boxes[:, :2] = boxes[0, :2].clone()  # scattered centres would rotate the reference
    weights, leader, moments = build_component("rotated", boxes)
    x, y, width, height, cos, sin = map(
        torch.tensor, GAUSSIANS["rotated"].compute_merged_box(leader, moments)
    )
    box = torch.cat([x, y, width, height, sin.atan2(cos).rad2deg()])
    actual, expected = make_gaussian("rotated", box), match_moments("rotated", boxes, weights)
    axes = [
        torch.linalg.eigh(each.covariance_matrix).eigenvectors[:, 1] for each in (actual, expected)
    ]
    assert (axes[0] @ axes[1]).abs().arccos().rad2deg() < 0.2
    # Its sizes are the members' means, a little below the Gaussian's root mean squares.
    assert kl_divergence(actual, expected) < 2e-3


def test_the_reference_rotates_boxes_as_torchvision_does():
    box = torch.tensor([3.0, 4, 8, 2, 25], dtype=torch.float64)
    corners = box_convert(box, "cxcywhr", "xyxyxyxy").view(4, 2)
    assert_close(make_gaussian("rotated", box).covariance_matrix, corners.T.cov(correction=0) / 3)


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.7])
def test_rescaling_both_ioas_maps_the_threshold_to_one_half(threshold):
    odds_scale, inside = (1 - threshold) / threshold, np.linspace(threshold, 1, 9)
    contains = 1 / (1 / threshold + 1 - 1 / inside)
    np.testing.assert_allclose(features.compute_iou_from_ioa(inside, contains), threshold)
    rescaled = (features.rescale_overlap(ioa, odds_scale) for ioa in (inside, contains))
    np.testing.assert_allclose(features.compute_iou_from_ioa(*rescaled), 0.5)
