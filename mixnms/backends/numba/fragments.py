"""Complete the boxes that a tile's border cut, from the boxes of other tiles.

`docs/tiles.md` describes the steps, and `tests/support/tile_reference.py` is their definition.
"""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.links import Links, find_links, is_compatible, new_links
from mixnms.backends.numba.seeding import LEADER, is_leader, select_leaders
from mixnms.backends.numba.simd.arena import (
    Arena,
    IntPointer,
    keep_alive,
    new_arena,
    new_block,
    new_indices,
)
from mixnms.backends.numba.simd.decorators import entry_point, inlined, subroutine
from mixnms.backends.numba.simd.internals import wrap_outputs
from mixnms.backends.numba.simd.lanes import LANES, maximum, minimum
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    count_blocks,
    get,
    put,
    set_array_row,
)
from mixnms.backends.numba.spatial_sort import (
    RANK,
    SCORE,
    FloatArray,
    IntArray,
    Layout,
    build_layout,
    new_layout,
)
from mixnms.backends.numba.tiles import (
    BOX,
    IS_FRAGMENT,
    IS_UNLINKED,
    NEW_SCORE,
    TILE,
    Leaders,
    Record,
    Records,
    get_extent,
    get_record,
    get_view,
    index_leaders,
    index_tiles,
    new_leaders,
    new_tiles,
    rescore_block,
)
from mixnms.backends.numba.variant import RAW_FIELDS, float_dtype, shape
from mixnms.formulas import TINY, Value, Values, features, fragments, inputs, objects
from mixnms.kernel_config import compute_nms_limits

FOLLOWER_RADIUS, FOLLOWER_SHRINK_FACTOR = compute_nms_limits(fragments.FOLLOWER_IOU, 8)


class Objects(NamedTuple):
    """Disjoint sets of leaders. Every field has an entry for each leader."""

    ids: IntPointer
    next_members: IntPointer
    """A circular list for each object."""
    continued_sides: IntPointer
    """A mask of the sides that another tile of the object contains and extends beyond."""


@inlined
def _new_workspace(
    arena: Arena, size: int, tile_count: int, link_capacity: int
) -> tuple[Layout, Leaders, Links, Objects]:
    padded = size + LANES * tile_count
    ids, next_members = new_indices(arena, padded), new_indices(arena, padded)
    sets = Objects(ids, next_members, new_indices(arena, padded))
    leaders, links = new_leaders(arena, padded, tile_count), new_links(arena, link_capacity)
    return new_layout(arena, size), leaders, links, sets


@inlined
def _list_members(sets: Objects, index: int, members: IntPointer) -> int:
    """List the object of a leader, starting with that leader, and count its members."""
    members[0], count = index, 1
    while sets.next_members[members[count - 1]] != index:
        members[count], count = sets.next_members[members[count - 1]], count + 1
    return count


@inlined
def _join_objects(records: Records, sets: Objects, layout: Layout, index: int, other: int) -> None:
    """Unite the objects of two leaders, unless a pair of their members is incompatible."""
    members, others = layout.scratch, layout.second_scratch
    count, other_count = _list_members(sets, index, members), _list_members(sets, other, others)
    for i in range(count):
        for j in range(other_count):
            if not is_compatible(get_record(records, members[i]), get_record(records, others[j])):
                return
    for i in range(count):
        sets.ids[members[i]] = sets.ids[other]
        for j in range(other_count):
            for first, second in (members[i], others[j]), (others[j], members[i]):
                view, tile = get_view(get_record(records, first)), get_record(records, second)[TILE]
                sets.continued_sides[first] |= as_index(fragments.find_continued_sides(view, tile))
    next_members = sets.next_members
    next_members[index], next_members[other] = next_members[other], next_members[index]


@subroutine
def _project_boxes(boxes: Table, indices: IntPointer, count: int, axis: Values) -> Values:
    """The rectangle around some boxes, in the frame of an axis (cos, sin)."""
    span = shape.project_box(get(boxes, indices[0]), axis[0], axis[1])
    for i in range(1, count):
        span = fragments.enclose(span, shape.project_box(get(boxes, indices[i]), axis[0], axis[1]))
    return span


@inlined
def _enclose_boxes(boxes: Table, indices: IntPointer, count: int) -> Values:
    """The smallest raw box around some boxes. A rotated one starts from the first one's axis."""
    axis = shape.get_axis(get(boxes, indices[0]))
    span, slope = _project_boxes(boxes, indices, count, axis), 0.5
    for step in range(2 * shape.ANGLE_SEARCH_STEPS):
        rotated_axis = fragments.rotate_axis(axis, slope)
        rotated_span = _project_boxes(boxes, indices, count, rotated_axis)
        if fragments.compute_area(rotated_span) < fragments.compute_area(span):
            axis, span = rotated_axis, rotated_span
        slope *= -0.5 if step & 1 else -1.0
    return shape.unproject_box(span, axis[0], axis[1])


@inlined
def _complete_object(leaders: Leaders, members: IntPointer, count: int) -> int:
    """Give the fragments among several members their object's box. Returns its whole one or -1."""
    records, whole, score = leaders.records, -1, float_dtype(0)
    box = _enclose_boxes(records.boxes, members, count)
    for i in range(count):
        member = get_record(records, members[i])
        score += member[SCORE] / float_dtype(count)
        sizes, total_sizes = shape.get_sizes(member[BOX]), shape.get_sizes(box)
        is_better = whole < 0 or member[RANK] < get_record(records, whole)[RANK]
        if is_better and fragments.is_whole(get_view(member), sizes, get_extent(box), total_sizes):
            whole = members[i]
    if whole >= 0:
        box, score = get(records.boxes, whole), get_record(records, whole)[SCORE]
    for i in range(count):
        member = get_record(records, members[i])
        put(leaders.states, members[i], (member[SCORE], 0.0, 0.0))
        if members[i] != whole and fragments.is_cut(get_view(member), get_extent(box)):
            new_score = fragments.limit_fragment_score(member[SCORE], score)
            put(leaders.states, members[i], (new_score, 1.0))
            put(leaders.new_boxes, members[i], box)
    return whole


@inlined
def _promote_whole(states: Table, members: IntPointer, count: int) -> None:
    """Rank the first member above its fragments, so that `keep` selects the whole box's mask."""
    best_score = get(states, members[0])[NEW_SCORE]
    for i in range(count):
        state = get(states, members[i])
        best_score = maximum(best_score, state[NEW_SCORE] * state[IS_FRAGMENT])
    for i in range(count):
        state = get(states, members[i])
        if state[IS_FRAGMENT]:
            put(states, members[i], (minimum(state[NEW_SCORE], 0.999999 * best_score),))
    put(states, members[0], (best_score,))


@inlined
def _complete_leaders(
    layout: Layout, leaders: Leaders, links: Links, sets: Objects, size: int, count: int
) -> tuple[int, int]:
    """Link, join and complete the leaders of `size` rows, which fill `count` indices.

    Returns the link count, and the number of whole members, which it lists in `links.order`.
    """
    table, ranked, ranked_count = layout.candidates, layout.rows_by_curve_index, 0
    for rank in range(size):
        if is_leader(table, table.slots_by_rank[rank]):
            index = ranked[ranked_count] = leaders.indices_by_slot[table.slots_by_rank[rank]]
            sets.ids[index] = sets.next_members[index] = index
            sets.continued_sides[index], ranked_count = 0, ranked_count + 1
    link_count, whole_count = find_links(leaders, links, ranked, ranked_count, count), 0
    for i in range(link_count if link_count <= links.capacity else 0):
        end, other_end = links.ends[2 * links.order[i]], links.ends[2 * links.order[i] + 1]
        index, other = end >> 4, other_end >> 4
        sides = end & ~sets.continued_sides[index] | other_end & ~sets.continued_sides[other]
        if sides & 15 and sets.ids[index] != sets.ids[other]:
            _join_objects(leaders.records, sets, layout, index, other)
    for i in range(ranked_count):
        index, members = ranked[i], layout.scratch
        if sets.next_members[index] != index and get(leaders.states, index)[IS_UNLINKED]:
            whole = _complete_object(leaders, members, _list_members(sets, index, members))
            links.order[whole_count], whole_count = whole, whole_count + (whole >= 0)
    return link_count, whole_count


def _is_in_tile(box: Values, tile: Values) -> Value:
    return fragments.is_intersecting(shape.compute_bounds(box, shape.TILE_SHRINK_FACTOR), tile)


def _complete_follower(box: Values, leader: Record, new_box: Values) -> Values:
    cuts = fragments.find_cut_sides(get_view(leader), get_extent(new_box))
    return shape.complete_follower(box, leader[BOX], new_box, cuts)


def _scale_score(score: Value, leader_score: Value, new_score: Value) -> Value:
    return minimum(score * (maximum(new_score, TINY) / maximum(leader_score, TINY)), 1.0)


@entry_point
def complete_fragments(
    boxes: FloatArray,
    scores: FloatArray,
    groups: IntArray,
    tile_rows: FloatArray,
    image: Values,
    link_capacity: int,
) -> tuple[FloatArray, FloatArray, int, bool, int] | None:
    """Complete at least one row. Returns None if a row or a tile is invalid.

    Returns:
        New boxes and scores; the number of boxes outside their tiles; whether a tile extends
        beyond `image`; the link count. If that exceeds `link_capacity`, nothing was joined.
    """
    size, tile_arena, arena = len(scores), new_arena(), new_arena()
    new_tiles(tile_arena, size)
    tile_memory = new_block(tile_arena)
    tiles = new_tiles(tile_arena, size)
    tile_count, is_clipped = index_tiles(tiles, tile_rows, image)
    if not tile_count:
        return None
    _new_workspace(arena, size, tile_count, link_capacity)
    memory = new_block(arena)
    layout, leaders, links, sets = _new_workspace(arena, size, tile_count, link_capacity)
    table, keys = layout.candidates, np.empty(size, np.int64)
    for row in range(size):
        if not features.is_score(scores[row]):
            return None
        keys[row] = groups[row] * (tile_count | 1) + tiles.indices_by_row[row]  # odd: it may wrap
    if not build_layout(layout, boxes, scores, keys, 0, size, inputs.CORNERS):
        return None
    limits = FOLLOWER_RADIUS, FOLLOWER_SHRINK_FACTOR, objects.NEVER_NESTED
    select_leaders(table, layout.tree, layout.scratch, size, *limits)
    count = index_leaders(leaders, layout, tiles, groups)
    link_count, whole_count = _complete_leaders(layout, leaders, links, sets, size, count)
    for block in range(count_blocks(count)):
        rescore_block(leaders, tiles, block, count)
    for i in range(whole_count):
        member_count = _list_members(sets, links.order[i], layout.scratch)
        _promote_whole(leaders.states, layout.scratch, member_count)

    new_boxes, new_scores = np.empty((size, RAW_FIELDS), float_dtype), np.empty(size, float_dtype)
    outside_count = 0
    for slot in range(size):
        row, leader_slot = layout.rows_by_slot[slot], get(table.nearest_leaders, slot)[LEADER]
        index = leaders.indices_by_slot[slot if leader_slot < 0 else as_index(leader_slot)]
        box, state = get(table.boxes, slot)[:RAW_FIELDS], get(leaders.states, index)
        leader = get_record(leaders.records, index)
        outside_count += not _is_in_tile(box, leader[TILE])
        if state[IS_FRAGMENT]:
            new_box = get(leaders.new_boxes, index)
            box = new_box if leader_slot < 0 else _complete_follower(box, leader, new_box)
        set_array_row(new_boxes, row, box)
        new_scores[row] = _scale_score(scores[row], leader[SCORE], state[NEW_SCORE])
    keep_alive(tile_memory)
    keep_alive(memory)
    return wrap_outputs((new_boxes, new_scores, outside_count, is_clipped, link_count))
