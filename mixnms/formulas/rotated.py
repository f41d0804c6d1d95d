"""A rotated box as a 2D Gaussian with a full covariance.

A raw box is (cx, cy, w, h, cos, sin), rotated counter-clockwise in an image whose y points down.
A prepared box adds its inverse width and height.
"""

from __future__ import annotations

from mixnms.formulas import MAX_COORDINATE, TINY, Value, Values, xp
from mixnms.formulas.features import compute_iou_from_ioa
from mixnms.formulas.frame import (
    EDGE_MOMENTS,
    WEIGHT,
    compute_edge_moments,
    compute_mean_edges,
    compute_mean_square_sizes,
    is_within_max_coordinate,
    match_plane_moments,
)

RAW_FIELDS = 6
FIELDS = 8
COVARIANCE_XY, CENTRE_XY, MOMENTS = range(EDGE_MOMENTS, EDGE_MOMENTS + 3)
"""Two moments for the orientation follow those of an axis-aligned box."""
ANGLE_SEARCH_STEPS = 16
"""Halvings of the step in the search for the angle of a box around fragments."""
CHORDS = 4
TILE_SHRINK_FACTOR = 1.0
"""The centre of a rotated fragment may be outside its tile."""

SQUARENESS = 0.0025
"""Below about 5% between its sides, a hypothesis's axes are noise and it keeps its leader's."""


def is_valid(raw: Values) -> Value:
    """False for NaN too."""
    x, y, width, height, cos, _ = raw
    has_valid_centre = (
        is_within_max_coordinate(-x)
        & is_within_max_coordinate(x)
        & is_within_max_coordinate(-y)
        & is_within_max_coordinate(y)
    )
    has_valid_size = (
        (width >= 0.0)
        & is_within_max_coordinate(width)
        & (height >= 0.0)
        & is_within_max_coordinate(height)
    )
    return has_valid_centre & has_valid_size & (cos <= 2.0)


def prepare_box(raw: Values) -> Values:
    x, y, width, height, cos, sin = raw
    inverse_width, inverse_height = 1.0 / xp.maximum(width, TINY), 1.0 / xp.maximum(height, TINY)
    return x, y, width, height, cos, sin, inverse_width, inverse_height


def get_sizes(box: Values) -> Values:
    return box[2], box[3]


def _compute_abs(value: Value) -> Value:
    return xp.maximum(value, -value)


def project_box(box: Values, cos: Value, sin: Value) -> Values:
    """The rectangle around a box in the frame of an axis."""
    x, y = box[0] * cos - box[1] * sin, box[0] * sin + box[1] * cos
    along = _compute_abs(box[4] * cos + box[5] * sin)
    across = _compute_abs(box[5] * cos - box[4] * sin)
    half_width = 0.5 * (box[2] * along + box[3] * across)
    half_height = 0.5 * (box[2] * across + box[3] * along)
    return x - half_width, y - half_height, x + half_width, y + half_height


def compute_bounds(box: Values, shrink_factor: Value) -> Values:
    """The rectangle around the box scaled by `shrink_factor`, for the spatial index."""
    return project_box(
        (box[0], box[1], shrink_factor * box[2], shrink_factor * box[3], box[4], box[5]), 1.0, 0.0
    )


def transform_to_frame(box: Values, leader: Values) -> Values:
    """A box's centre (x, y) and 12 times its covariance (xx, yy, xy) in the leader's frame."""
    dx, dy = box[0] - leader[0], box[1] - leader[1]
    x = (dx * leader[4] - dy * leader[5]) * leader[6]
    y = (dx * leader[5] + dy * leader[4]) * leader[7]
    cos = box[4] * leader[4] + box[5] * leader[5]
    sin = box[5] * leader[4] - box[4] * leader[5]
    # A box without area would amplify the rounding error between equal angles.
    sin = xp.where(sin * sin < 1e-13, 0.0, sin)
    width, height = xp.maximum(box[2], TINY), xp.maximum(box[3], TINY)
    width_x, width_y = width * cos * leader[6], -(width * sin * leader[7])
    height_x, height_y = height * sin * leader[6], height * cos * leader[7]
    xx = width_x * width_x + height_x * height_x
    yy = width_y * width_y + height_y * height_y
    return x, y, xx, yy, width_x * width_y + height_x * height_y


def compute_distance(box: Values, other: Values) -> Value:
    """The mean of KL both ways, in which the logarithms cancel."""
    x, y, xx, yy, _ = transform_to_frame(box, other)
    u, v, uu, vv, _ = transform_to_frame(other, box)
    return xp.maximum(0.25 * (xx + yy + uu + vv - 4.0), 0.0) + 3.0 * (x * x + y * y + u * u + v * v)


def _intersects_along_axes(box: Values, other: Values) -> Value:
    """Whether no side of `other` has all of `box` beyond it."""
    offset = box[0] - other[0], box[1] - other[1], box[2], box[3], box[4], box[5]
    left, top, right, bottom = project_box(offset, other[4], other[5])
    across = xp.maximum(left, -right) < 0.5 * other[2]
    return across & (xp.maximum(top, -bottom) < 0.5 * other[3])


def compute_ioa(box: Values, other: Values) -> Values:
    """The intersection as a fraction of `box`, and as a fraction of `other`.

    `other` is spread evenly over the axis-aligned box of its variances in the frame of `box`.
    That is exact at multiples of 90 degrees, and close in between. Disjoint boxes give zero.
    """
    x, y, xx, yy, _ = transform_to_frame(other, box)
    width, height = xp.sqrt(xp.minimum(xx, MAX_COORDINATE)), xp.sqrt(xp.minimum(yy, MAX_COORDINATE))
    across = xp.minimum(x + 0.5 * width, 0.5) - xp.maximum(x - 0.5 * width, -0.5)
    down = xp.minimum(y + 0.5 * height, 0.5) - xp.maximum(y - 0.5 * height, -0.5)
    covered = xp.maximum(across, 0.0) * xp.maximum(down, 0.0) / xp.maximum(width * height, TINY)
    area_ratio = xp.minimum(other[2] * other[3] * (box[6] * box[7]), MAX_COORDINATE)
    intersects = (box[2] * box[3] > 0.0) & (area_ratio > 0.0) & _intersects_along_axes(box, other)
    covered = xp.where(intersects, covered, 0.0)
    return xp.minimum(covered * area_ratio, 1.0), covered


def compute_negative_iou(box: Values, other: Values) -> Value:
    inside, contains = compute_ioa(box, other)
    return -compute_iou_from_ioa(inside, contains)


def compute_moments(box: Values, leader: Values, weight: Value) -> Values:
    """What a member adds to its hypothesis's moments."""
    x, y, xx, yy, xy = transform_to_frame(box, leader)
    width_change, height_change = 0.5 * (xp.sqrt(xx) - 1.0), 0.5 * (xp.sqrt(yy) - 1.0)
    edge_moments = compute_edge_moments(
        (x - width_change, y - height_change, x + width_change, y + height_change), weight
    )
    return edge_moments + (weight * xy, weight * x * y)  # noqa: RUF005 (Triton cannot unpack)


def compute_divergence(box: Values, leader: Values, moments: Values) -> Value:
    """KL from a box to the hypothesis with this leader and these moments."""
    x, y, xx, yy, xy = transform_to_frame(box, leader)
    u, v, uu, vv = match_plane_moments(moments)
    uv = (moments[COVARIANCE_XY] + 12.0 * moments[CENTRE_XY]) / (
        1.0 + moments[WEIGHT]
    ) - 12.0 * u * v
    dx, dy = x - u, y - v
    inverse_determinant = 1.0 / (uu * vv - uv * uv)
    trace = vv * xx + uu * yy - 2.0 * uv * xy
    mahalanobis = 12.0 * (vv * dx * dx + uu * dy * dy - 2.0 * uv * dx * dy)
    volume_ratio = (xx * yy - xy * xy) * inverse_determinant
    return 0.5 * ((trace + mahalanobis) * inverse_determinant - xp.log(volume_ratio) - 2.0)


def compute_rotation(width: Value, height: Value, moments: Values) -> Values:
    """Cosine and sine of the rotation from the leader's axes to those of the members' mean shape.

    The scatter of the centres is left out: it would rotate a nearly square box at random.
    """
    square_width, square_height = compute_mean_square_sizes(moments)
    scale = 1.0 / (width + height)
    across, down = width * scale, height * scale
    xx, yy = square_width * across * across, square_height * down * down
    xy = moments[COVARIANCE_XY] / (1.0 + moments[WEIGHT]) * across * down
    gap, total = xx - yy, xx + yy
    tan_double = -2.0 * xy * gap / (gap * gap + SQUARENESS * total * total)
    cos_double = 1.0 / xp.sqrt(1.0 + tan_double * tan_double)
    cos = xp.sqrt(0.5 + 0.5 * cos_double)
    return cos, 0.5 * tan_double * cos_double / cos


def shift_edges(box: Values, shifts: Values) -> Values:
    """The raw box with its edges moved along its own axes, by fractions of its size."""
    left, top, right, bottom = shifts
    dx, dy = 0.5 * (left + right) * box[2], 0.5 * (top + bottom) * box[3]
    return (
        box[0] + (dx * box[4] + dy * box[5]),
        box[1] + (dy * box[4] - dx * box[5]),
        box[2] * (1.0 + right - left),
        box[3] * (1.0 + bottom - top),
        box[4],
        box[5],
    )


def compute_merged_box(leader: Values, moments: Values) -> Values:
    """The raw box of a hypothesis: its members' mean edges, rotated to their mean axes."""
    width, height = xp.maximum(leader[2], TINY), xp.maximum(leader[3], TINY)
    left, top, right, bottom = compute_mean_edges(moments)
    shifted = shift_edges(leader, (left, top, right, bottom))
    xx = (1.0 + right - left) * (1.0 + right - left)
    yy = (1.0 + bottom - top) * (1.0 + bottom - top)
    xy = moments[COVARIANCE_XY] / (1.0 + moments[WEIGHT])
    cos, sin = compute_rotation(width, height, moments)
    shear_x, shear_y = sin * height * leader[6], sin * width * leader[7]
    across = xx * cos * cos + yy * shear_x * shear_x - 2.0 * xy * cos * shear_x
    down = yy * cos * cos + xx * shear_y * shear_y + 2.0 * xy * cos * shear_y
    return (
        shifted[0],
        shifted[1],
        leader[2] * xp.sqrt(xp.maximum(across, 0.0)),
        leader[3] * xp.sqrt(xp.maximum(down, 0.0)),
        leader[4] * cos - leader[5] * sin,
        leader[5] * cos + leader[4] * sin,
    )


def get_axis(box: Values) -> Values:
    """The cosine and sine of a box's angle. This and the functions below join fragments."""
    return box[4], box[5]


def unproject_box(rectangle: Values, cos: Value, sin: Value) -> Values:
    """The raw box that is this rectangle in the frame of an axis."""
    x, y = 0.5 * (rectangle[0] + rectangle[2]), 0.5 * (rectangle[1] + rectangle[3])
    width, height = rectangle[2] - rectangle[0], rectangle[3] - rectangle[1]
    return x * cos + y * sin, y * cos - x * sin, width, height, cos, sin


def pad_box(box: Values, padding: Values) -> Values:
    """The raw box around `box` as it moves by up to `padding` along x and y."""
    cos, sin = _compute_abs(box[4]), _compute_abs(box[5])
    width = box[2] + 2.0 * (padding[0] * cos + padding[1] * sin)
    height = box[3] + 2.0 * (padding[0] * sin + padding[1] * cos)
    return box[0], box[1], width, height, box[4], box[5]


def _clip_to_slab(offset: Value, slope: Value, size: Value) -> Values:
    """The interval of t in which |offset + slope * t| is at most half of `size`."""
    middle = xp.where(slope < 0.0, offset, -offset)
    inverse_slope = 1.0 / xp.maximum(_compute_abs(slope), 1e-9)
    return (middle - 0.5 * size) * inverse_slope, (middle + 0.5 * size) * inverse_slope


def _compute_chord(box: Values, line: Value, horizontal: Value) -> Values:
    """A box's interval along the line y = `line` if `horizontal`, or else x = `line`."""
    offset = line - xp.where(horizontal, box[1], box[0])
    centre = xp.where(horizontal, box[0], box[1])
    cos, sin = xp.where(horizontal, -box[5], box[4]), xp.where(horizontal, -box[4], box[5])
    along = _clip_to_slab(offset * cos, -sin, box[2])
    across = _clip_to_slab(offset * sin, cos, box[3])
    return centre + xp.maximum(along[0], across[0]), centre + xp.minimum(along[1], across[1])


def compute_area_within(box: Values, other: Values, rectangle: Values) -> Value:
    """The area that two boxes and a rectangle have in common, summed over `CHORDS` lines.

    The lines run along the longer side of their common bounds, so none misses a thin box.
    """
    first, second = project_box(box, 1.0, 0.0), project_box(other, 1.0, 0.0)
    left = xp.maximum(xp.maximum(first[0], second[0]), rectangle[0])
    top = xp.maximum(xp.maximum(first[1], second[1]), rectangle[1])
    right = xp.minimum(xp.minimum(first[2], second[2]), rectangle[2])
    bottom = xp.minimum(xp.minimum(first[3], second[3]), rectangle[3])
    horizontal = right - left > bottom - top
    step = xp.maximum(xp.minimum(right - left, bottom - top), 0.0) * (1.0 / CHORDS)
    low, high = xp.where(horizontal, left, top), xp.where(horizontal, right, bottom)
    total = 0.0
    for number in range(CHORDS):
        line = xp.where(horizontal, top, left) + (number + 0.5) * step
        chord = _compute_chord(box, line, horizontal)
        other_chord = _compute_chord(other, line, horizontal)
        start = xp.maximum(xp.maximum(chord[0], other_chord[0]), low)
        stop = xp.minimum(xp.minimum(chord[1], other_chord[1]), high)
        total = total + xp.maximum(stop - start, 0.0)
    return total * step


def complete_follower(box: Values, leader: Values, completed: Values, cuts: Values) -> Values:
    """The raw box of a fragment whose `leader` became `completed`. It keeps its centre's offset."""
    return completed[0] + (box[0] - leader[0]), completed[1] + (box[1] - leader[1]), *completed[2:]
