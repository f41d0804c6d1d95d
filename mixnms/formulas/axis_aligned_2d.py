"""An axis-aligned box as a 2D Gaussian: the centre, with covariance diag(w², h²) / 12."""

from __future__ import annotations

from mixnms.formulas import Value, Values, axis_aligned
from mixnms.formulas.frame import compute_axis_divergence, match_plane_moments


def compute_distance(box: Values, other: Values) -> Value:
    """The mean of KL both ways, in which the logarithms cancel."""
    x = (box[0] - other[0]) + (box[2] - other[2])
    y = (box[1] - other[1]) + (box[3] - other[3])
    xx, yy = axis_aligned.sum_precisions(box, other)
    return 0.25 * axis_aligned.compute_size_mismatch(box, other) + 0.75 * (x * x * xx + y * y * yy)


def compute_divergence(box: Values, leader: Values, moments: Values) -> Value:
    """KL from a box to the hypothesis with this leader and these moments."""
    left, top, right, bottom = axis_aligned.compute_relative_edges(box, leader)
    x, y, xx, yy = match_plane_moments(moments)
    width, height = 1.0 + right - left, 1.0 + bottom - top
    along_x = compute_axis_divergence(0.5 * (left + right) - x, width * width / 12.0, xx / 12.0)
    along_y = compute_axis_divergence(0.5 * (top + bottom) - y, height * height / 12.0, yy / 12.0)
    return along_x + along_y


compute_merged_box = axis_aligned.compute_merged_box
