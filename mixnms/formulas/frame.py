"""Moments and divergences in a leader's frame, in which the leader is the unit square.

KL divergence is invariant under affine maps, so no sum depends on the position or scale of the
boxes. A box is represented by the offsets of its left, top, right and bottom edges from the
leader's. All terms are zero for the leader, whose weight is 1: sums run over the other members
only, and a box without other members is returned bit for bit.
"""

from __future__ import annotations

from mixnms.formulas import MAX_COORDINATE, Value, Values, xp

WEIGHT, EDGES, SQUARED_EDGES, SQUARED_SIZES = 0, 1, 5, 9
"""The first index of each part of a hypothesis's moments."""
EDGE_MOMENTS = 11


def is_within_max_coordinate(value: Value) -> Value:
    """By subtraction, because Triton rounds a constant to float32 in a comparison."""
    return value - MAX_COORDINATE <= 0.0


def compute_edge_moments(edges: Values, weight: Value) -> Values:
    """A member's weight, then its weighted edges, squared edges and squared sizes (minus 1)."""
    left, top, right, bottom = edges
    width_change, height_change = right - left, bottom - top
    return (
        weight,
        weight * left,
        weight * top,
        weight * right,
        weight * bottom,
        weight * left * left,
        weight * top * top,
        weight * right * right,
        weight * bottom * bottom,
        weight * width_change * (width_change + 2.0),
        weight * height_change * (height_change + 2.0),
    )


def compute_mean_edges(moments: Values) -> Values:
    scale = 1.0 / (1.0 + moments[WEIGHT])
    return (
        moments[EDGES] * scale,
        moments[EDGES + 1] * scale,
        moments[EDGES + 2] * scale,
        moments[EDGES + 3] * scale,
    )


def compute_edge_variances(moments: Values) -> Values:
    """The weighted variance of each edge over the members."""
    scale = 1.0 / (1.0 + moments[WEIGHT])
    left, top, right, bottom = compute_mean_edges(moments)
    return (
        xp.maximum(moments[SQUARED_EDGES] * scale - left * left, 0.0),
        xp.maximum(moments[SQUARED_EDGES + 1] * scale - top * top, 0.0),
        xp.maximum(moments[SQUARED_EDGES + 2] * scale - right * right, 0.0),
        xp.maximum(moments[SQUARED_EDGES + 3] * scale - bottom * bottom, 0.0),
    )


def compute_mean_square_sizes(moments: Values) -> Values:
    scale = 1.0 / (1.0 + moments[WEIGHT])
    return 1.0 + moments[SQUARED_SIZES] * scale, 1.0 + moments[SQUARED_SIZES + 1] * scale


def match_axis_moments(low: Value, high: Value, edge_variance: Value, square_size: Value) -> Values:
    """Mean and squared size (12 variances) along one axis of the moment-matched 2D Gaussian."""
    size = 1.0 + high - low
    centre_variance = 0.5 * edge_variance - 0.25 * (square_size - size * size)
    return 0.5 * (low + high), square_size + 12.0 * centre_variance


def match_plane_moments(moments: Values) -> Values:
    """The centre's x and y, then the squared width and height, of the matched 2D Gaussian."""
    left, top, right, bottom = compute_mean_edges(moments)
    left_variance, top_variance, right_variance, bottom_variance = compute_edge_variances(moments)
    square_width, square_height = compute_mean_square_sizes(moments)
    x, xx = match_axis_moments(left, right, left_variance + right_variance, square_width)
    y, yy = match_axis_moments(top, bottom, top_variance + bottom_variance, square_height)
    return x, y, xx, yy


def compute_axis_divergence(offset: Value, variance: Value, other_variance: Value) -> Value:
    """KL(N(offset, variance) ‖ N(0, other_variance)) in one dimension."""
    precision = 1.0 / other_variance
    ratio = variance * precision
    return 0.5 * (ratio - xp.log(ratio) + offset * offset * precision - 1.0)
