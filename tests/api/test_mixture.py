"""`reduce_mixture`, and what a `Mixture` tells about points."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, kl_divergence
from torch.testing import assert_close

from mixnms import reduce_mixture


def random_mixture(count, dim, spread=1.0):
    random = np.random.default_rng(0)
    factors = random.normal(size=(count, dim, 3 * dim)) / np.sqrt(3 * dim)
    means = spread * random.normal(size=(count, dim))
    parts = random.uniform(0.1, 1, count), means, factors @ factors.swapaxes(1, 2)
    return tuple(map(torch.tensor, parts))


def distribution(weights, means, covariances):
    return MixtureSameFamily(Categorical(weights), MultivariateNormal(means, covariances))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_one_component_has_the_moments_of_samples(dim):
    mixture = random_mixture(7, dim)
    samples, reduced = distribution(*mixture).sample((200_000,)), reduce_mixture(*mixture, 1)
    assert_close(reduced.weights[0], mixture[0].sum())
    assert_close(reduced.means[0], samples.mean(0), atol=0.02, rtol=0)
    assert_close(reduced.covariances[0], samples.T.cov().reshape(dim, dim), atol=0.03, rtol=0)


@pytest.mark.parametrize("temperature", [None, 1.0])
@pytest.mark.parametrize("dim", [1, 2, 5])
def test_a_known_mixture_is_recovered(dim, temperature):
    weights = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    _, means, covariances = random_mixture(3, dim)
    means = means + 12 * torch.arange(3)[:, None]
    # Half of each covariance is in the parts, and half in their scatter.
    source = Categorical(weights).sample((12_000,))
    parts = MultivariateNormal(means[source], covariances[source] / 2)
    equal = torch.full((12_000,), 1 / 12_000)
    reduced = reduce_mixture(
        equal, parts.sample(), parts.covariance_matrix, 3, temperature=temperature
    )
    assert torch.equal(reduced.assignment, source)
    assert_close(reduced.weights, weights, atol=0.02, rtol=0)
    assert_close(reduced.means, means, atol=0.06, rtol=0)
    assert_close(reduced.covariances, covariances, atol=0.06, rtol=0)


def test_the_objective_is_weighted_kl_and_never_rises():
    weights, means, covariances = mixture = random_mixture(300, 3, spread=2)
    rounds = [reduce_mixture(*mixture, 6, iterations=count) for count in range(12)]
    for reduced in rounds:
        own = reduced.means[reduced.assignment], reduced.covariances[reduced.assignment]
        divergences = kl_divergence(
            MultivariateNormal(means, covariances), MultivariateNormal(*own)
        )
        assert reduced.objective == pytest.approx(float(weights @ divergences))
    assert all(b.objective <= a.objective for a, b in pairwise(rounds))
    assert rounds[-1].objective < rounds[0].objective


def test_soft_weights_are_a_fixed_point_of_the_responsibilities():
    weights, means, covariances = mixture = random_mixture(60, 2, spread=2)
    reduced = reduce_mixture(*mixture, 3, temperature=0.5, iterations=2000)
    parts = MultivariateNormal(means[:, None], covariances[:, None])
    divergences = kl_divergence(parts, MultivariateNormal(reduced.means, reduced.covariances))
    responsibilities = (reduced.weights.log() - divergences / 0.5).softmax(1)
    assert_close(weights @ responsibilities, reduced.weights, atol=0, rtol=1e-4)


def test_enough_components_change_nothing_and_copies_vanish():
    weights, means, covariances = random_mixture(5, 2)
    reduced = reduce_mixture(weights.repeat(2), means.repeat(2, 1), covariances.repeat(2, 1, 1), 50)
    order = weights.argsort(descending=True)
    assert_close(reduced.weights, 2 * weights[order])
    assert_close((reduced.means, reduced.covariances), (means[order], covariances[order]))


@pytest.mark.parametrize("slight", [0.0, 1e-15])
def test_inputs_of_next_to_no_weight_get_a_component(slight):
    weights = torch.tensor([1.0, slight, 1.0])
    means, covariances = torch.tensor([[0.0], [1000.0], [900.0]]), torch.ones(3, 1, 1)
    for iterations in range(3):
        reduced = reduce_mixture(weights, means, covariances, 3, iterations=iterations)
        assert reduced.means[reduced.assignment[1]] >= 900


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_units_do_not_matter(scale):
    weights, means, covariances = mixture = random_mixture(80, 3, spread=3)
    scaled = reduce_mixture(weights * scale, means * scale, covariances * scale**2, 5)
    assert torch.equal(scaled.assignment, reduce_mixture(*mixture, 5).assignment)


def test_density_responsibilities_and_distances():
    reduced = reduce_mixture(*random_mixture(50, 3, spread=2), 4)
    points = torch.cat([torch.randn(20, 3), torch.full((1, 3), 500)]).double()
    reference = distribution(reduced.weights, reduced.means, reduced.covariances)
    assert_close(reduced.log_density(points), reference.log_prob(points))
    joint = reference.component_distribution.log_prob(points[:, None]) + reduced.weights.log()
    assert_close(reduced.responsibilities(points), joint.softmax(1))
    components = list(zip(reduced.means.numpy(), np.linalg.inv(reduced.covariances), strict=True))
    expected = [[mahalanobis(point, *each) for each in components] for point in points.numpy()]
    assert_close(reduced.mahalanobis(points), torch.tensor(expected))
    with pytest.raises(ValueError, match=r"\[P, 3\], got \[21, 2\]"):
        reduced.log_density(points[:, :2])


def test_arrays_give_arrays_of_their_dtype():
    mixture = [each.numpy().astype(np.float32) for each in random_mixture(20, 2)]
    reduced = reduce_mixture(*mixture, 3)
    for field in reduced.weights, reduced.covariances, reduced.log_density(mixture[1]):
        assert field.dtype == np.float32
    assert reduced.assignment.dtype == np.int64


@pytest.mark.parametrize(
    ("weights", "means", "covariances", "message"),
    [
        ([1], [[0, 0]], [[1, 1]], r"\[N, D, D\], got"),
        ([-1], [[0]], [[[1]]], "weights must be finite and at least 0, and row 0"),
        ([0], [[0]], [[[1]]], "at least one above 0"),
        ([1, 1], [[0], [np.nan]], [[[1]], [[1]]], "means must be finite, and row 1"),
        ([1], [[0]], [[[np.inf]]], "positive definite"),
        ([1], [[0, 0]], [[[1, 2], [2, 1]]], "positive definite"),
        ([1], [[0, 0]], [[[1, 0.5], [0, 1]]], "symmetric"),
        (np.ones(0), np.ones((0, 1)), np.ones((0, 1, 1)), "at least one above 0"),
        (np.ones(20_000), np.ones((20_000, 1)), np.ones((20_000, 1, 1)), "at most 100,000,000"),
    ],
)
def test_invalid_mixtures(weights, means, covariances, message):
    with pytest.raises(ValueError, match=message):
        reduce_mixture(weights, means, covariances, 10_000)
