"""The axis-aligned shape, for both 2D and 4D Gaussians.

A raw box is (x1, y1, x2, y2). A prepared box adds its inverse width and height.
"""

from __future__ import annotations

from mixnms.formulas import TINY, Value, Values, xp
from mixnms.formulas.frame import (
    EDGE_MOMENTS,
    compute_edge_moments,
    compute_mean_edges,
    is_within_max_coordinate,
)

RAW_FIELDS = 4
FIELDS = 6
MOMENTS = EDGE_MOMENTS
ANGLE_SEARCH_STEPS = 0

SAME_EDGE = 0.2
"""A fragment's edge within this fraction of its object's size is a view of the object's edge."""
TILE_SHRINK_FACTOR = 0.0
"""A box that is shrunk to this fraction of its size still intersects its tile."""


def is_valid(raw: Values) -> Value:
    """False for NaN too."""
    x1, y1, x2, y2 = raw
    ordered = (x1 <= x2) & (y1 <= y2)
    return (
        ordered
        & is_within_max_coordinate(-xp.minimum(x1, y1))
        & is_within_max_coordinate(xp.maximum(x2, y2))
    )


def prepare_box(raw: Values) -> Values:
    x1, y1, x2, y2 = raw
    return x1, y1, x2, y2, 1.0 / xp.maximum(x2 - x1, TINY), 1.0 / xp.maximum(y2 - y1, TINY)


def get_sizes(box: Values) -> Values:
    return box[2] - box[0], box[3] - box[1]


def compute_bounds(box: Values, shrink_factor: Value) -> Values:
    """The box scaled about its centre by `shrink_factor`, for the spatial index."""
    width, height = get_sizes(box)
    margin = 0.5 - 0.5 * shrink_factor
    along_x, along_y = margin * width, margin * height
    return box[0] + along_x, box[1] + along_y, box[2] - along_x, box[3] - along_y


def compute_intersection_sizes(box: Values, other: Values) -> Values:
    width = xp.minimum(box[2], other[2]) - xp.maximum(box[0], other[0])
    height = xp.minimum(box[3], other[3]) - xp.maximum(box[1], other[1])
    return xp.maximum(width, 0.0), xp.maximum(height, 0.0)


def compute_ioa(box: Values, other: Values) -> Values:
    """The intersection as a fraction of `box`, and as a fraction of `other`."""
    width, height = compute_intersection_sizes(box, other)
    intersection = width * height
    return intersection * (box[4] * box[5]), intersection * (other[4] * other[5])


def compute_negative_iou(box: Values, other: Values) -> Value:
    """The distance with which leader selection is NMS. It rounds as torchvision's IoU does."""
    width, height = compute_intersection_sizes(box, other)
    intersection = width * height
    area = (box[2] - box[0]) * (box[3] - box[1])
    other_area = (other[2] - other[0]) * (other[3] - other[1])
    return -divide_exactly(intersection, area + other_area - intersection)


def divide_exactly(dividend: Value, divisor: Value) -> Value:
    """A backend whose `/` does not round correctly binds its own function to this name."""
    return dividend / divisor


def compute_size_mismatch(box: Values, other: Values) -> Value:
    """r + 1/r - 2, summed over both axes, where r is the ratio of the variances."""
    width, height = get_sizes(box)
    other_width, other_height = get_sizes(other)
    along_x = width * other[4] - other_width * box[4]
    along_y = height * other[5] - other_height * box[5]
    return along_x * along_x + along_y * along_y


def sum_precisions(box: Values, other: Values) -> Values:
    """The sum of both boxes' inverse squared sizes, along each axis."""
    return box[4] * box[4] + other[4] * other[4], box[5] * box[5] + other[5] * other[5]


def compute_relative_edges(box: Values, leader: Values) -> Values:
    return (
        (box[0] - leader[0]) * leader[4],
        (box[1] - leader[1]) * leader[5],
        (box[2] - leader[2]) * leader[4],
        (box[3] - leader[3]) * leader[5],
    )


def shift_edges(box: Values, shifts: Values) -> Values:
    """The raw box with its left, top, right and bottom edge moved by fractions of its size."""
    width, height = get_sizes(box)
    left, top, right, bottom = shifts
    return (
        box[0] + left * width,
        box[1] + top * height,
        box[2] + right * width,
        box[3] + bottom * height,
    )


def compute_merged_box(leader: Values, moments: Values) -> Values:
    """The raw box of a hypothesis: its members' mean edges.

    The box of a 2D Gaussian also grows with the scatter of the centres, and could leave the image.
    """
    return shift_edges(leader, compute_mean_edges(moments))


def compute_moments(box: Values, leader: Values, weight: Value) -> Values:
    """What a member adds to its hypothesis's moments."""
    return compute_edge_moments(compute_relative_edges(box, leader), weight)


def get_axis(box: Values) -> Values:
    """The cosine and sine of a box's angle. This and the functions below join fragments."""
    return 1.0, 0.0


def project_box(box: Values, cos: Value, sin: Value) -> Values:
    """The rectangle around a box in the frame of an axis, which here is always the image's."""
    return box[0], box[1], box[2], box[3]


def unproject_box(rectangle: Values, cos: Value, sin: Value) -> Values:
    return rectangle


def pad_box(box: Values, padding: Values) -> Values:
    x, y = padding
    return box[0] - x, box[1] - y, box[2] + x, box[3] + y


def compute_area_within(box: Values, other: Values, rectangle: Values) -> Value:
    """The area that two boxes and a rectangle have in common."""
    left, top = xp.maximum(box[0], other[0]), xp.maximum(box[1], other[1])
    right, bottom = xp.minimum(box[2], other[2]), xp.minimum(box[3], other[3])
    width, height = compute_intersection_sizes((left, top, right, bottom), rectangle)
    return width * height


def complete_follower(box: Values, leader: Values, completed: Values, cuts: Values) -> Values:
    """The raw box of a fragment whose `leader`, cut at the sides `cuts`, became `completed`.

    It keeps the object's edges that it saw itself, as evidence, and takes the others.
    """
    sizes, edges = get_sizes(completed), []
    for side in range(4):
        shift = xp.maximum(completed[side] - leader[side], leader[side] - completed[side])
        is_seen = ~cuts[side] & (shift < SAME_EDGE * sizes[side & 1])
        edges.append(xp.where(is_seen, box[side], completed[side]))
    return edges[0], edges[1], xp.maximum(edges[0], edges[2]), xp.maximum(edges[1], edges[3])
