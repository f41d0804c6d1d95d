"""An axis-aligned box as a 4D Gaussian: mean (x1, y1, x2, y2), covariance diag(w², h², w², h²) / 6.

The factor gives a shift the same distance as in 2D, so one radius means the same in both.
"""

from __future__ import annotations

from mixnms.formulas import Value, Values, axis_aligned
from mixnms.formulas.frame import (
    compute_axis_divergence,
    compute_edge_variances,
    compute_mean_edges,
    compute_mean_square_sizes,
)


def compute_distance(box: Values, other: Values) -> Value:
    """The mean of KL both ways, in which the logarithms cancel."""
    left, top = box[0] - other[0], box[1] - other[1]
    right, bottom = box[2] - other[2], box[3] - other[3]
    xx, yy = axis_aligned.sum_precisions(box, other)
    shift = (left * left + right * right) * xx + (top * top + bottom * bottom) * yy
    return 0.5 * axis_aligned.compute_size_mismatch(box, other) + 1.5 * shift


def compute_divergence(box: Values, leader: Values, moments: Values) -> Value:
    """KL from a box to the hypothesis with this leader and these moments."""
    left, top, right, bottom = axis_aligned.compute_relative_edges(box, leader)
    mean, variance = compute_mean_edges(moments), compute_edge_variances(moments)
    square_width, square_height = compute_mean_square_sizes(moments)
    width, height = 1.0 + right - left, 1.0 + bottom - top
    xx, yy = width * width / 6.0, height * height / 6.0
    return (
        compute_axis_divergence(left - mean[0], xx, square_width / 6.0 + variance[0])
        + compute_axis_divergence(top - mean[1], yy, square_height / 6.0 + variance[1])
        + compute_axis_divergence(right - mean[2], xx, square_width / 6.0 + variance[2])
        + compute_axis_divergence(bottom - mean[3], yy, square_height / 6.0 + variance[3])
    )


compute_merged_box = axis_aligned.compute_merged_box
