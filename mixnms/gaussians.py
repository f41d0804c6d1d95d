"""Boxes as Gaussians and back, and the KL divergence between Gaussians, with full covariances.

These are for inspecting the mixture and for `reduce_mixture`. Merging uses closed forms of the
same quantities (`mixnms.formulas`), which the tests compare with these. All take tensors or arrays.
"""

import numpy as np

from mixnms.arrays import Array, convert_like, get_namespace
from mixnms.checks import check_choice


def boxes_to_gaussians(boxes: Array, dim: int = 2) -> tuple[Array, Array]:
    """Means [..., dim] and covariances [..., dim, dim] of xyxy boxes [..., 4].

    In 2D that is the centre, with the covariance of a uniform box, diag(w², h²) / 12. In 4D it is
    the box itself, with diag(w², h², w², h²) / 6.
    """
    check_choice("dim", dim, (2, 4))
    low, high = boxes[..., :2], boxes[..., 2:]
    squares, diagonal = (high - low) ** 2, convert_like(np.eye(dim, dtype=bool), boxes)
    if dim == 2:
        return (low + high) / 2, (squares / 12)[..., None] * diagonal
    return boxes * 1, (get_namespace(boxes).concatenate([squares] * 2, -1) / 6)[
        ..., None
    ] * diagonal


def gaussians_to_boxes(means: Array, covariances: Array) -> Array:
    """The xyxy boxes [..., 4] of 2D or 4D Gaussians."""
    check_choice("the means' last dimension", means.shape[-1], (2, 4))
    if means.shape[-1] == 4:
        return means * 1
    half = (3 * covariances.diagonal(0, -2, -1)) ** 0.5
    return get_namespace(means).concatenate([means - half, means + half], -1)


def log_determinant(covariances: Array) -> Array:
    return get_namespace(covariances).linalg.slogdet(covariances)[1]


def squared_mahalanobis(points: Array, means: Array, covariances: Array) -> Array:
    """[..., N, M] from points [..., N, D] to Gaussians with means [..., M, D]."""
    linalg = get_namespace(means).linalg
    offsets = points[..., None, :, :] - means[..., :, None, :]
    whitened = linalg.solve(linalg.cholesky(covariances), offsets.swapaxes(-1, -2))
    return (whitened**2).sum(-2).swapaxes(-1, -2)


def pairwise_kl(
    means: Array, covariances: Array, other_means: Array, other_covariances: Array
) -> Array:
    """[..., N, M]: KL from each of N Gaussians to each of M others."""
    xp = get_namespace(means)
    trace = xp.einsum("...nij,...mij->...nm", covariances, xp.linalg.inv(other_covariances))
    log_ratio = (
        log_determinant(other_covariances)[..., None, :]
        - log_determinant(covariances)[..., :, None]
    )
    mahalanobis = squared_mahalanobis(means, other_means, other_covariances)
    return 0.5 * (log_ratio + trace + mahalanobis - means.shape[-1])
