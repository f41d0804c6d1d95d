"""The tiles of an image, the leaders in each, and their votes on a box."""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.bvh import (
    BoundingVolumeHierarchy,
    build_upper_levels,
    enclose_block,
    list_items,
    new_hierarchy,
)
from mixnms.backends.numba.seeding import is_leader
from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined
from mixnms.backends.numba.simd.lanes import LANES, maximum, where
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    count_blocks,
    float_bits,
    get,
    get_array_row,
    leading_zeros,
    load,
    put,
    store,
    zeros,
)
from mixnms.backends.numba.spatial_sort import GROUP, RANK, SCORE, FloatArray, IntArray, Layout
from mixnms.backends.numba.variant import RAW_FIELDS, float_dtype, shape
from mixnms.formulas import Value, Values, axis_aligned, fragments, votes

NO_VOTE = -1.0
_HASH_MULTIPLIER = 0x61C8864680B583EB
"""For Fibonacci hashing: 2**64 over the golden ratio squared."""

Record = Values
"""A leader, or a block of leaders: the metadata of a candidate, then these fields."""
TILE_INDEX, TILE, CONTACTS, BOX = range(SCORE + 1, SCORE + 5)
NEW_SCORE, IS_FRAGMENT, IS_UNLINKED = range(3)
"""Fields of `Leaders.states`."""


class Tiles(NamedTuple):
    rectangles: Table
    """The distinct tiles, clipped to the image."""
    indices_by_row: IntPointer
    hash_table: IntPointer
    leader_counts: IntPointer
    next_indices: IntPointer
    """By tile, for `index_leaders`."""


class Records(NamedTuple):
    boxes: Table
    """Raw."""
    fields: Table
    """The rest of each `Record`, flattened."""


class Leaders(NamedTuple):
    """The candidates that follow no other. A block holds those of one tile, in any group."""

    records: Records
    new_boxes: Table
    states: Table
    indices_by_slot: IntPointer
    tree: BoundingVolumeHierarchy
    hits: IntPointer
    """The result of the latest search."""
    votes: Table
    """A block for each tile: its best votes on the current block of leaders, or `NO_VOTE`; and
    1 where one of its higher-scoring boxes contains the leader's."""


@inlined
def new_tiles(arena: Arena, size: int) -> Tiles:
    rectangles = new_table(arena, count_blocks(size), 4, float_dtype)
    counts, next_indices = new_indices(arena, size), new_indices(arena, size)
    hash_table = new_indices(arena, 4 * size)
    return Tiles(rectangles, new_indices(arena, size), hash_table, counts, next_indices)


@inlined
def new_records(arena: Arena, blocks: int) -> Records:
    boxes = new_table(arena, blocks, RAW_FIELDS, float_dtype)
    return Records(boxes, new_table(arena, blocks, 12, float_dtype))


@inlined
def new_leaders(arena: Arena, size: int, tile_count: int) -> Leaders:
    return Leaders(
        new_records(arena, count_blocks(size)),
        new_table(arena, count_blocks(size), RAW_FIELDS, float_dtype),
        new_table(arena, count_blocks(size), 3, float_dtype),
        new_indices(arena, size),
        new_hierarchy(arena, size),
        new_indices(arena, size + 1),
        new_table(arena, tile_count, 2, float_dtype),
    )


def _split_record(box: Values, fields: Values) -> Record:
    return *fields[:TILE], fields[TILE:-4], fields[-4:], box


@inlined
def get_record(records: Records, index: int) -> Record:
    return _split_record(get(records.boxes, index), get(records.fields, index))


@inlined
def load_records(records: Records, block: int) -> Record:
    return _split_record(load(records.boxes, block), load(records.fields, block))


def _is_equal(tile: Values, other: Values) -> Value:
    left, top, right, bottom = (value == other[side] for side, value in enumerate(tile))
    return left & top & right & bottom


def _compute_digest(tile: Values) -> Value:
    """One number to hash. Adding zero turns -0.0 into 0.0."""
    return tile[0] + 0.618 * tile[1] + 0.271 * tile[2] + 0.141 * tile[3] + 0.0


@inlined
def index_tiles(tiles: Tiles, rows: FloatArray, image: Values) -> tuple[int, bool]:
    """Fill `tiles`. Returns their count, or 0 for an invalid one, and whether any was clipped."""
    tile_count, index, is_clipped = 0, 0, False
    shift = leading_zeros(len(rows)) - 1
    mask = (1 << 64 - shift) - 1
    for bucket in range(mask + 1):
        tiles.hash_table[bucket] = -1
    for row in range(len(rows)):
        unclipped = get_array_row(rows, row, 4)
        if row and _is_equal(unclipped, get_array_row(rows, row - 1, 4)):
            tiles.indices_by_row[row] = index
            continue
        if not fragments.is_tile(unclipped):
            return 0, is_clipped
        tile = fragments.intersect(unclipped, image)
        is_clipped |= not _is_equal(tile, unclipped)
        bucket = float_bits(_compute_digest(tile)) * _HASH_MULTIPLIER >> shift & mask
        index = tiles.hash_table[bucket]
        while index >= 0 and not _is_equal(tile, get(tiles.rectangles, index)):
            bucket = bucket + 1 & mask
            index = tiles.hash_table[bucket]
        if index < 0:
            index = tiles.hash_table[bucket] = tile_count
            put(tiles.rectangles, index, tile)
            tiles.leader_counts[index], tiles.next_indices[index] = 0, -1
            tile_count += 1
        tiles.indices_by_row[row] = index
    return tile_count, is_clipped


def get_extent(box: Values) -> Values:
    return shape.project_box(box, 1.0, 0.0)


def get_view(record: Record) -> fragments.View:
    return get_extent(record[BOX]), record[TILE], record[CONTACTS]


def _describe_block(record: Record) -> tuple[Values, Values]:
    """A block's fields with their contacts, and bounds that intersect for any two linked boxes."""
    extent, tile, _ = get_view(record)
    bounds = axis_aligned.pad_box(extent, fragments.compute_max_gaps(extent, tile))
    empty = np.inf, np.inf, -np.inf, -np.inf
    bounds = tuple(where(record[RANK] < 0.0, *pair) for pair in zip(empty, bounds, strict=True))
    return (*record[:TILE], *tile, *fragments.compute_contacts(extent, tile)), bounds


@inlined
def index_leaders(leaders: Leaders, layout: Layout, tiles: Tiles, groups: IntArray) -> int:
    """Fill `leaders` from a layout that is sorted by group. Returns their count with padding."""
    table, records, group, count = layout.candidates, leaders.records, 0, 0
    group_indices, previous = layout.scratch, groups[layout.rows_by_slot[0]]
    for slot in range(len(groups)):
        row = layout.rows_by_slot[slot]
        group, previous = group + (groups[row] != previous), groups[row]
        group_indices[row] = group
        tiles.leader_counts[tiles.indices_by_row[row]] += is_leader(table, slot)
    for curve_index in range(len(groups)):
        row = layout.rows_by_curve_index[curve_index]
        slot, tile = layout.slots_by_row[row], tiles.indices_by_row[row]
        if not is_leader(table, slot):
            continue
        box, (rank, _, score) = get(table.boxes, slot)[:RAW_FIELDS], get(table.metadata, slot)
        rectangle = get(tiles.rectangles, tile)
        if tiles.next_indices[tile] < 0:
            tiles.next_indices[tile] = count
            count += count_blocks(tiles.leader_counts[tile]) * LANES
            store(records.boxes, count // LANES - 1, box)
            store(records.fields, count // LANES - 1, (-1.0, -1.0, 0.0, tile, *rectangle))
            store(leaders.votes, tile, (NO_VOTE, 0.0))
        index = leaders.indices_by_slot[slot] = tiles.next_indices[tile]
        tiles.next_indices[tile] += 1
        put(records.boxes, index, box)
        put(records.fields, index, (rank, group_indices[row], score, tile, *rectangle))
    for block in range(count_blocks(count)):
        record = load_records(records, block)
        block_fields, bounds = _describe_block(record)
        store(records.fields, block, block_fields)
        store(leaders.tree.rectangles, block, bounds)
        store(leaders.new_boxes, block, record[BOX])
        store(leaders.states, block, (record[SCORE], 0.0, 1.0))
    build_upper_levels(leaders.tree, count_blocks(count))
    return count


def compute_iou_within(box: Values, other: Values, rectangle: Values) -> Value:
    pairs = (box, box), (other, other), (box, other)
    areas = (shape.compute_area_within(*pair, rectangle) for pair in pairs)
    return fragments.compute_iou_from_areas(*areas)


def _add_voter(maxima: Values, block: Record, boxes: Values, voter: Record) -> Values:
    """Update a tile's best votes on a block's new `boxes`, the best overlapping scores, and
    whether each box lies in a higher-scoring one of its group."""
    iou, is_same = compute_iou_within(boxes, voter[BOX], voter[TILE]), voter[GROUP] == block[GROUP]
    vote = where(is_same, votes.compute_tile_vote(voter[SCORE], iou), 0.0)
    width, height = shape.get_sizes(boxes)
    intersection = shape.compute_area_within(boxes, voter[BOX], voter[TILE])
    is_inside = is_same & (intersection > votes.PART_IOA * width * height)
    is_part = where(is_inside & (voter[SCORE] > block[SCORE]), 1.0, 0.0)
    pairs = zip(maxima, (vote, is_part, voter[SCORE]), strict=True)
    return tuple(where(iou > 0.0, maximum(old, new), old) for old, new in pairs)


def _add_tile(
    totals: Values, block: Record, state: Values, extent: Values, voter: Values
) -> Values:
    """Update `totals` in the lanes on which a tile has a vote."""
    tile, (vote, is_part) = voter
    is_unconfirmed = (state[IS_FRAGMENT] * is_part > 0.0) & (vote < 0.5 * state[NEW_SCORE])
    is_unlinked = (state[IS_UNLINKED] > 0.0) | is_unconfirmed
    is_unlinked &= fragments.is_cut(get_view(block), tile)
    updated = votes.add_tile_vote(totals, extent, tile, state[NEW_SCORE] - vote, is_unlinked)
    return tuple(where(vote > NO_VOTE, *pair) for pair in zip(updated, totals, strict=True))


@inlined
def rescore_block(leaders: Leaders, tiles: Tiles, block: int, count: int) -> None:
    """Update a block's `NEW_SCORE` by the votes of the other tiles that have a box there."""
    record, boxes = load_records(leaders.records, block), load(leaders.new_boxes, block)
    state, hits, voter_count = load(leaders.states, block), leaders.hits, 0
    own_tile, extent = get_record(leaders.records, block * LANES)[TILE_INDEX], get_extent(boxes)
    max_loss = zeros(1, float_dtype)[0]
    for i in range(list_items(leaders.tree, enclose_block(extent), 0, count - 1, hits)):
        voter = get_record(leaders.records, hits[i])
        tile = as_index(voter[TILE_INDEX])
        if tile != own_tile:
            best, is_part = load(leaders.votes, tile)
            best, is_part, max_loss = _add_voter((best, is_part, max_loss), record, boxes, voter)
            store(leaders.votes, tile, (best, is_part))
            hits[voter_count] = tile  # overwrites only hits that have been read
            voter_count += voter_count == 0 or hits[voter_count - 1] != tile
    totals = own_totals = votes.start_tile_votes(extent, record[TILE])
    for i in range(voter_count):
        voter_values = get(tiles.rectangles, hits[i]), load(leaders.votes, hits[i])
        totals = _add_tile(totals, record, state, extent, voter_values)
        store(leaders.votes, hits[i], (NO_VOTE, 0.0))  # so a tile that is listed twice votes once
    score = votes.apply_tile_votes(state[NEW_SCORE], own_totals, totals)
    store(leaders.states, block, (votes.limit_score_loss(score, record[SCORE], max_loss),))
