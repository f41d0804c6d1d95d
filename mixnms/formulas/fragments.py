"""The rules that link fragments, the boxes that a tile's border cut, to the rest of their object.

Rectangles are xyxy, and *sides* are numbered in that order: left, top, right, bottom. Every length
is compared with another along the same axis, so no rule depends on units.
"""

from __future__ import annotations

from mixnms.formulas import MAX_COORDINATE, TINY, Value, Values, xp

View = tuple[Values, Values, Values]
EXTENT, TILE, CONTACTS = range(3)
"""The fields of a `View`. A box's extent is the rectangle around it."""

FAR, NEAR, TOUCHING = 0.0, 1.0, 2.0
"""The contact of a box's edge with its tile's border."""
NEAR_GAP = 0.03, 0.25
TOUCHING_GAP = 0.011, 0.1
"""The maximum gaps, as fractions of the tile's size and of the box's. Both must hold."""

FOLLOWER_IOU = 0.8
"""Above this IoU with a higher-ranked candidate of its tile, a candidate is completed with it."""
LINK_IOU = 0.6
"""Above this IoU within the intersection of their tiles, two boxes are linked."""
SLANT_TOLERANCE = 0.7
"""The fraction of the overlap that a convex object implies, which a slanted link needs."""
WHOLE_AREA = 0.7
"""A member that no border cuts is its object's box if it has this fraction of the area."""
MIN_SCORE_RATIO = 0.125
"""No member of an object scores less than this fraction of another's score."""


def intersect(first: Values, second: Values) -> Values:
    left, top = xp.maximum(first[0], second[0]), xp.maximum(first[1], second[1])
    return left, top, xp.minimum(first[2], second[2]), xp.minimum(first[3], second[3])


def enclose(first: Values, second: Values) -> Values:
    left, top = xp.minimum(first[0], second[0]), xp.minimum(first[1], second[1])
    return left, top, xp.maximum(first[2], second[2]), xp.maximum(first[3], second[3])


def get_length(rectangle: Values, side: int) -> Value:
    """From this side to the opposite one. `side ^ 1` gives the length of the side itself."""
    return rectangle[side | 2] - rectangle[side & 1]


def compute_area(rectangle: Values) -> Value:
    return xp.maximum(get_length(rectangle, 0), 0.0) * xp.maximum(get_length(rectangle, 1), 0.0)


def compute_iou_from_areas(area: Value, other_area: Value, intersection: Value) -> Value:
    return intersection / xp.maximum(area + other_area - intersection, TINY)


def is_intersecting(first: Values, second: Values) -> Value:
    """Touching counts."""
    along_x = (first[0] <= second[2]) & (second[0] <= first[2])
    return along_x & (first[1] <= second[3]) & (second[1] <= first[3])


def is_tile(tile: Values) -> Value:
    """False for NaN too."""
    lower = (tile[0] >= -MAX_COORDINATE) & (tile[1] >= -MAX_COORDINATE)
    upper = (tile[2] <= MAX_COORDINATE) & (tile[3] <= MAX_COORDINATE)
    return lower & upper & (tile[0] < tile[2]) & (tile[1] < tile[3])


def _compute_excess(rectangle: Values, tile: Values, side: int) -> Value:
    """How far a rectangle extends beyond a side of a tile."""
    return tile[side] - rectangle[side] if side < 2 else rectangle[side] - tile[side]


def _to_side_mask(conditions: list[Value]) -> Value:
    """A number whose bit i is the condition for side i."""
    return sum(xp.where(condition, 2.0**side, 0.0) for side, condition in enumerate(conditions))


def compute_max_gaps(extent: Values, tile: Values, fractions: Values = TOUCHING_GAP) -> Values:
    """Along x and y."""
    return tuple(
        xp.minimum(fractions[0] * get_length(tile, axis), fractions[1] * get_length(extent, axis))
        for axis in range(2)
    )


def compute_contacts(extent: Values, tile: Values) -> Values:
    near, touching = (compute_max_gaps(extent, tile, gap) for gap in (NEAR_GAP, TOUCHING_GAP))
    gaps = [-_compute_excess(extent, tile, side) for side in range(4)]
    return tuple(
        xp.where(gap <= touching[side & 1], TOUCHING, xp.where(gap <= near[side & 1], NEAR, FAR))
        for side, gap in enumerate(gaps)
    )


def is_near_border(contacts: Values) -> Value:
    return sum(contacts) > FAR


def find_cut_sides(view: View, rectangle: Values) -> Values:
    """For each side, whether the box is near a border that `rectangle` extends beyond."""
    _, tile, contacts = view
    return tuple((contacts[i] > FAR) & (_compute_excess(rectangle, tile, i) > 0) for i in range(4))


def is_cut(view: View, rectangle: Values) -> Value:
    left, top, right, bottom = find_cut_sides(view, rectangle)
    return left | top | right | bottom


def compute_padding(view: View, other: View) -> Values:
    """How far to pad two boxes and the intersection of their tiles, along x and y.

    Tiles that only touch have no area in which to compare the boxes. Padding makes a thin strip,
    in which the boxes intersect if no more than a touching gap lies between them.
    """
    shared = intersect(view[TILE], other[TILE])
    gaps = map(xp.maximum, *(compute_max_gaps(extent, tile) for extent, tile, _ in (view, other)))
    return tuple(
        0.5 * xp.minimum(xp.maximum(gap - get_length(shared, axis), 0.0), gap)
        for axis, gap in enumerate(gaps)
    )


def _compute_coverage(view: View, other_tile: Values, side: int) -> Value:
    """The fraction of a side of a box that is in another tile. Below 1 at a tile's corner."""
    visible = intersect(view[EXTENT], view[TILE])
    covered = get_length(intersect(visible, other_tile), side ^ 1)
    return covered / xp.maximum(get_length(visible, side ^ 1), TINY)


def find_continued_sides(view: View, other_tile: Values) -> Value:
    """A mask of the sides that another tile contains and extends beyond."""
    cuts = find_cut_sides(view, other_tile)
    return _to_side_mask(
        [cuts[side] & (_compute_coverage(view, other_tile, side) > 0.99) for side in range(4)]
    )


def _is_slanted_pair(padded: Values, side: int) -> Value:
    """Whether two extents could be parts of one convex object that crosses `side`.

    They must share the first one's depth in `region`. A strip that holds a fraction of a convex
    object's width holds at least that fraction of its height, so they share that much of both.
    """
    extent, other, region = padded
    common = intersect(intersect(extent, other), region)
    depth, length = get_length(common, side), get_length(common, side ^ 1)
    is_pair = depth >= SLANT_TOLERANCE * get_length(intersect(extent, region), side)
    for part in extent, other:
        part_length = get_length(intersect(part, region), side ^ 1)
        is_pair &= length * get_length(part, side) >= SLANT_TOLERANCE * depth * part_length
    return is_pair


def find_linked_sides(view: View, other: View, padded: Values, iou: Value) -> Values:
    """A mask of the sides at which another box continues a box, and their minimum coverage.

    Args:
        padded: The two extents and the intersection of the tiles, after `compute_padding`.
        iou: Of the two boxes within that intersection.
    """
    cuts, links, coverage = find_cut_sides(view, other[TILE]), [], 1.0
    for side in range(4):
        crosses = _compute_excess(other[EXTENT], view[TILE], side) > 0.0
        crosses &= view[CONTACTS][side] == TOUCHING
        is_slanted = crosses & (iou > 0.0) & _is_slanted_pair(padded, side)
        links.append(cuts[side] & ((iou > LINK_IOU) | is_slanted))
        side_coverage = xp.where(links[side], _compute_coverage(view, other[TILE], side), 1.0)
        coverage = xp.minimum(coverage, side_coverage)
    return _to_side_mask(links), xp.maximum(coverage, 0.01)


def compute_link_priority(iou: Value, extents: Values, scores: Values, coverage: Value) -> Value:
    """iou⁶ · (score · score)² · coverage⁴ · √(IoU of the extents), which puts slivers last."""
    overlap = compute_iou_from_areas(*map(compute_area, (*extents, intersect(*extents))))
    root = iou * iou * iou * scores[0] * scores[1] * coverage * coverage
    return root * root * xp.sqrt(overlap)


def is_whole(view: View, sizes: Values, extent: Values, total: Values) -> Value:
    """Whether a member is its whole object. `extent` and the sizes `total` enclose all members."""
    return ~is_cut(view, extent) & (sizes[0] * sizes[1] >= WHOLE_AREA * (total[0] * total[1]))


def limit_fragment_score(score: Value, object_score: Value) -> Value:
    """A fragment's score falls by the fourth root of the ratio if its object's is lower."""
    return score * xp.sqrt(xp.sqrt(xp.minimum(object_score / xp.maximum(score, TINY), 1.0)))


def rotate_axis(axis: Values, slope: Value) -> Values:
    """An axis (cos, sin), rotated by the angle that has this slope."""
    scale = 1.0 / xp.sqrt(1.0 + slope * slope)
    return (axis[0] - slope * axis[1]) * scale, (axis[1] + slope * axis[0]) * scale
