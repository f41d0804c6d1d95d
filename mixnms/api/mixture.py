"""Reduce any Gaussian mixture to fewer components (Goldberger and Roweis, 2005)."""

import math
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy import ndarray

from mixnms import arrays
from mixnms.arrays import Array
from mixnms.checks import check_number
from mixnms.conversion.inputs import UserInput
from mixnms.gaussians import log_determinant, pairwise_kl, squared_mahalanobis

MAX_PAIRS = 10**8
"""Of inputs times components times dimensions, which are held in memory at once."""


@dataclass(frozen=True)
class Mixture(Generic[Array]):
    """K Gaussians in D dimensions, by descending weight, that approximate N.

    Attributes:
        weights: [K], with the sum of the input's weights.
        means: [K, D].
        covariances: [K, D, D].
        assignment: [N] each input's component; in the soft variant, its most responsible one.
        objective: The weighted sum of each input's KL divergence to that component.
    """

    weights: Array
    means: Array
    covariances: Array
    assignment: Array
    objective: float

    def mahalanobis(self, points: Array) -> Array:
        """[P, K] distances, in standard deviations, from points [P, D] to each component."""
        return _convert_output(np.sqrt(self._compute_squared_distances(points)), self.means)

    def log_density(self, points: Array) -> Array:
        """[P], of the mixture with its weights scaled to a sum of 1."""
        return _convert_output(np.logaddexp.reduce(self._compute_log_joint(points), 1), self.means)

    def responsibilities(self, points: Array) -> Array:
        """[P, K] the probability that each point came from value component."""
        return _convert_output(_compute_softmax(self._compute_log_joint(points)), self.means)

    def _compute_squared_distances(self, points: Array) -> ndarray:
        means, covariances, host_points = _to_float64(self.means, self.covariances, points)
        if host_points.ndim != 2 or host_points.shape[1] != means.shape[1]:
            raise ValueError(
                f"points must have shape [P, {means.shape[1]}], got {list(host_points.shape)}"
            )
        return squared_mahalanobis(host_points, means, covariances)

    def _compute_log_joint(self, points: Array) -> ndarray:
        weights, covariances = _to_float64(self.weights, self.covariances)
        log_volumes = log_determinant(covariances) + covariances.shape[1] * math.log(2 * math.pi)
        return (
            np.log(weights / weights.sum())
            - (self._compute_squared_distances(points) + log_volumes) / 2
        )


def reduce_mixture(
    weights: Array,
    means: Array,
    covariances: Array,
    n_components: int,
    *,
    temperature: float | None = None,
    iterations: int = 100,
) -> Mixture[Array]:
    """The mixture of `n_components` Gaussians that is closest to a larger one, by KL divergence.

    It seeds without randomness, then regroups and refits until nothing moves; that finds a local
    optimum. Components that end up empty vanish. The work is done on the CPU, in float64.

    Args:
        weights: [N], at least 0.
        means: [N, D].
        covariances: [N, D, D], symmetric and positive definite.
        n_components: The maximum number of components of the result.
        temperature: None assigns each input to one component. A number T divides it among them in
            proportion to weight * exp(-KL / T).
        iterations: The maximum number of rounds of regrouping.
    """
    check_number("n_components", n_components, "at least 1", lambda n: n >= 1, integer=True)
    check_number("iterations", iterations, "at least 0", lambda n: n >= 0, integer=True)
    if temperature is not None:
        check_number("temperature", temperature, "above 0", lambda t: 0 < t < math.inf)
    alpha, mu, sigma = _to_float64(weights, means, covariances)
    _check_mixture(alpha, mu, sigma, n_components)

    responsibilities = _assign_nearest(_select_seeds(alpha, mu, sigma, n_components))
    for remaining in range(iterations, -1, -1):
        responsibilities = responsibilities[:, alpha @ responsibilities > 1e-12 * alpha.sum()]
        beta, new_mu, new_sigma = _refit_components(alpha[:, None] * responsibilities, mu, sigma)
        divergences = pairwise_kl(mu, sigma, new_mu, new_sigma)
        if temperature is None:
            regrouped = _assign_nearest(divergences)
        else:
            regrouped = _compute_softmax(np.log(beta) - divergences / temperature)
        if not remaining or np.allclose(regrouped, responsibilities, atol=1e-8):
            break
        responsibilities = regrouped

    order = arrays.argsort_descending(beta)
    # An input of next to no weight may have lost its component in the last round.
    assignment = np.where(responsibilities.any(1, keepdims=True), responsibilities, -divergences)[
        :, order
    ].argmax(1)
    objective = float(alpha @ divergences[np.arange(len(alpha)), order[assignment]])
    reduced = (_convert_output(field[order], means) for field in (beta, new_mu, new_sigma))
    return Mixture(*reduced, arrays.convert_like(assignment, means), objective)  # type: ignore[call-arg]


def _select_seeds(weights: ndarray, means: ndarray, covariances: ndarray, count: int) -> ndarray:
    """[N, K] distances to seeds: the heaviest input, then repeatedly the one of highest cost."""
    seed, nearest, distances = weights.argmax(), np.full_like(weights, math.inf), []
    for _ in range(count):
        component = means[seed, None], covariances[seed, None]
        symmetric_kl = (
            pairwise_kl(means, covariances, *component)[:, 0]
            + pairwise_kl(*component, means, covariances)[0]
        )
        distances.append(symmetric_kl)
        nearest = np.minimum(nearest, symmetric_kl)
        costs = weights * nearest * (nearest > 1e-9)
        seed = costs.argmax()
        if costs[seed] <= 0:
            break
    return np.stack(distances, 1)


def _assign_nearest(divergences: ndarray) -> ndarray:
    return 1.0 * (np.arange(divergences.shape[1]) == divergences.argmin(1)[:, None])


def _compute_softmax(logits: ndarray) -> ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


def _refit_components(
    masses: ndarray, means: ndarray, covariances: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """Moment matching, where input i gives `masses[i, j]` of its weight to component j."""
    totals = masses.sum(0)
    responsibilities = (masses / totals).T
    new_means = responsibilities @ means
    offsets = means - new_means[:, None]
    scatter = (responsibilities[..., None] * offsets).swapaxes(1, 2) @ offsets
    return totals, new_means, np.tensordot(responsibilities, covariances, 1) + scatter


def _to_float64(*values: UserInput) -> list[ndarray]:
    if arrays.is_traced(values[-1]):
        from mixnms.api import tracing

        tracing.check_graph_type("reduce_mixture")
    if len(devices := {str(value.device) for value in values if arrays.is_tensor(value)}) > 1:
        raise ValueError(f"expected tensors on one device, got {' and '.join(sorted(devices))}")
    return [arrays.to_array(value).astype(np.float64) for value in values]


def _convert_output(values: ndarray, like: UserInput) -> UserInput:
    if not hasattr(like, "dtype"):
        return values
    dtype = arrays.get_float_dtype(like.dtype)
    narrowed = values if dtype.itemsize == 8 else values.astype(np.float32)  # MPS has no float64
    return arrays.cast_array(arrays.convert_like(narrowed, like), dtype)


def _check_mixture(weights: ndarray, means: ndarray, covariances: ndarray, components: int) -> None:
    shapes = [list(value.shape) for value in (weights, means, covariances)]
    if means.ndim != 2 or shapes != [shapes[1][:1], shapes[1], shapes[1] + shapes[1][1:]]:
        raise ValueError(f"expected the shapes [N], [N, D] and [N, D, D], got {shapes}")
    if (pairs := means.size * min(components, len(means))) > MAX_PAIRS:
        raise ValueError(f"N * n_components * D must be at most {MAX_PAIRS:,}, got {pairs:,}")
    finite = np.where(np.isfinite(covariances).all((1, 2), keepdims=True), covariances, 0.0)
    symmetric = abs(finite - finite.swapaxes(1, 2)).sum((1, 2)) <= 1e-4 * abs(finite).sum((1, 2))
    definite = (np.linalg.eigvalsh(finite) > 0).all(1)
    for name, is_valid, expected in (
        ("weights", np.isfinite(weights) & (weights >= 0), "finite and at least 0"),
        ("means", np.isfinite(means).all(1), "finite"),
        ("covariances", symmetric & definite, "symmetric and positive definite"),
    ):
        if not is_valid.all():
            raise ValueError(f"{name} must be {expected}, and row {is_valid.argmin()} is not")
    if not weights.sum() > 0:
        raise ValueError("weights must hold at least one above 0")
