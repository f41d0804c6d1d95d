"""Find the pairs of leaders in different tiles that could be one object, by priority."""

from typing import NamedTuple

from mixnms.backends.numba.bvh import list_leaves
from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined, subroutine
from mixnms.backends.numba.simd.lanes import LANES, maximum, minimum, to_bitmask
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    get,
    load,
    put,
    store,
    trailing_zeros,
)
from mixnms.backends.numba.sorting import Sorter, compute_descending_key, new_sorter, sort_by_keys
from mixnms.backends.numba.spatial_sort import GROUP, RANK, SCORE
from mixnms.backends.numba.tiles import (
    BOX,
    CONTACTS,
    TILE,
    TILE_INDEX,
    Leaders,
    Record,
    Records,
    compute_iou_within,
    get_extent,
    get_record,
    get_view,
    load_records,
    new_records,
)
from mixnms.backends.numba.variant import float_dtype, shape
from mixnms.formulas import Value, Values, axis_aligned, fragments


class Links(NamedTuple):
    capacity: int
    """At least the number of rows."""
    ends: IntPointer
    """Two for each link: 16 times a leader's index, plus the mask of its linked sides."""
    order: IntPointer
    sorter: Sorter
    pending: IntPointer
    """Up to `LANES` pairs of leaders to test at once: all first ones, then all second ones."""
    pending_records: Records
    pending_links: Table


@inlined
def new_links(arena: Arena, capacity: int) -> Links:
    return Links(
        capacity,
        new_indices(arena, 2 * capacity),
        new_indices(arena, capacity),
        new_sorter(arena, capacity),
        new_indices(arena, 2 * LANES),
        new_records(arena, 2),
        new_table(arena, 1, 3, float_dtype),
    )


def is_compatible(leader: Record, other: Record) -> Value:
    """Whether two leaders may be in one object. Two of one tile are separate objects."""
    scores = leader[SCORE], other[SCORE]
    is_pair = (leader[GROUP] == other[GROUP]) & (leader[TILE_INDEX] != other[TILE_INDEX])
    return is_pair & (minimum(*scores) >= fragments.MIN_SCORE_RATIO * maximum(*scores))


def _filter_partners(leader: Record, bounds: Values, block: Record, block_bounds: Values) -> Value:
    """If each of two boxes is cut by the other's tile, the higher-ranked one tests the pair."""
    is_new = (block[RANK] > leader[RANK]) | ~fragments.is_cut(get_view(block), leader[TILE])
    is_partner = is_new & is_compatible(leader, block)
    return to_bitmask(is_partner & fragments.is_intersecting(bounds, block_bounds))


def _compute_link(leader: Record, other: Record) -> Values:
    """The priority, and a mask of the linked sides at each end."""
    view, other_view = get_view(leader), get_view(other)
    padding = fragments.compute_padding(view, other_view)
    boxes = shape.pad_box(leader[BOX], padding), shape.pad_box(other[BOX], padding)
    region = axis_aligned.pad_box(fragments.intersect(leader[TILE], other[TILE]), padding)
    iou, extents = compute_iou_within(*boxes, region), tuple(map(get_extent, boxes))
    sides, coverage = fragments.find_linked_sides(view, other_view, (*extents, region), iou)
    reverse = fragments.find_linked_sides(other_view, view, (*extents[::-1], region), iou)
    scores = leader[SCORE], other[SCORE]
    priority = fragments.compute_link_priority(iou, extents, scores, minimum(coverage, reverse[1]))
    return priority, sides, reverse[0]


@subroutine
def _test_pairs(records: Records, links: Links, pair_count: int, link_count: int) -> int:
    """Append the links among the pending pairs, within the capacity. Returns the link count."""
    pairs = links.pending_records
    for i in range(2 * LANES):
        index = links.pending[i if i % LANES < pair_count else 0]
        put(pairs.boxes, i, get(records.boxes, index))
        put(pairs.fields, i, get(records.fields, index))
    store(links.pending_links, 0, _compute_link(load_records(pairs, 0), load_records(pairs, 1)))
    for i in range(pair_count):
        priority, sides, other_sides = get(links.pending_links, i)
        if link_count < links.capacity:
            links.ends[2 * link_count] = links.pending[i] << 4 | as_index(sides)
            links.ends[2 * link_count + 1] = links.pending[LANES + i] << 4 | as_index(other_sides)
            # The priority in float32 precision, then a rank, so ties ignore the spatial sort.
            rank = as_index(get_record(pairs, LANES + i)[RANK])
            key = (compute_descending_key(priority) >> 29) * links.capacity + rank
            links.sorter.keys[link_count], links.order[link_count] = key, link_count
        link_count += sides + other_sides > 0
    return link_count


@inlined
def find_links(
    leaders: Leaders, links: Links, ranked: IntPointer, ranked_count: int, count: int
) -> int:
    """Count the links of the `ranked` leaders. If they fit the capacity, `links` has them."""
    records, tree, pair_count, link_count = leaders.records, leaders.tree, 0, 0
    for i in range(ranked_count):
        leader, bounds = get_record(records, ranked[i]), get(tree.rectangles, ranked[i])
        if not fragments.is_near_border(leader[CONTACTS]):
            continue
        for j in range(list_leaves(tree, bounds, 0, count - 1, leaders.hits)):
            block = leaders.hits[j]
            if not fragments.is_cut(get_view(leader), get_record(records, block * LANES)[TILE]):
                continue
            others = load_records(records, block)
            lanes = _filter_partners(leader, bounds, others, load(tree.rectangles, block))
            while lanes:
                links.pending[pair_count] = ranked[i]
                links.pending[LANES + pair_count] = block * LANES + trailing_zeros(lanes)
                lanes, pair_count = lanes & (lanes - 1), pair_count + 1
                if pair_count == LANES:
                    link_count, pair_count = _test_pairs(records, links, LANES, link_count), 0
    if pair_count:
        link_count = _test_pairs(records, links, pair_count, link_count)
    if link_count <= links.capacity:
        sort_by_keys(links.sorter, links.order, link_count)
    return link_count
