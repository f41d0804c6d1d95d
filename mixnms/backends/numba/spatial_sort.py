"""Read one image's candidates, and sort them for the spatial index.

A box has a *row* in the image's input, a *rank* by descending score, a *curve key* on a
Hilbert curve, and a *slot* in the tables, which are sorted by group and then by curve key.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixnms.backends.numba.bvh import (
    BoundingVolumeHierarchy,
    enclose_block,
    list_leaves,
    new_hierarchy,
)
from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined, subroutine
from mixnms.backends.numba.simd.lanes import (
    ALL_LANES,
    LANES,
    maximum,
    minimum,
    reduce_max,
    to_bitmask,
    where,
)
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    count_blocks,
    get,
    get_array_row,
    load,
    put,
    store,
    unsigned,
    zeros,
)
from mixnms.backends.numba.sorting import Sorter, compute_descending_key, new_sorter, sort_by_keys
from mixnms.backends.numba.variant import FIELDS, RAW_FIELDS, float_dtype, shape
from mixnms.formulas import TINY, Value, Values, inputs

MAX_UNSORTED = 96
"""This few boxes fill too few blocks for the spatial sort to pay."""
LOW_LEVELS = 11
"""The steps of the curve that make up the low half of a curve key."""

RANK, GROUP, SCORE = range(3)
"""Fields of a table of metadata. Groups are numbered from 0, and -1 pads the last block."""

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.int64]


class BoxTable(NamedTuple):
    """The candidates of an image, or its hypotheses, by slot."""

    boxes: Table
    """Prepared."""
    metadata: Table
    nearest_leaders: Table
    """Filled by `seeding.select_leaders`."""
    group_starts: IntPointer
    slots_by_rank: IntPointer


class Layout(NamedTuple):
    candidates: BoxTable
    by_row: Table
    """Scratch memory for the curve keys."""
    rows_by_curve_index: IntPointer
    rows_by_slot: IntPointer
    slots_by_row: IntPointer
    tree: BoundingVolumeHierarchy
    sorter: Sorter
    scratch: IntPointer
    second_scratch: IntPointer
    """Two lists that hold nothing from one step to the next."""


@inlined
def new_box_table(arena: Arena, size: int) -> BoxTable:
    blocks = count_blocks(size)
    return BoxTable(
        new_table(arena, blocks, FIELDS, float_dtype),
        new_table(arena, blocks, 3, float_dtype),
        new_table(arena, blocks, 4, float_dtype),
        new_indices(arena, size + 1),
        new_indices(arena, size + 1),
    )


@inlined
def new_layout(arena: Arena, size: int) -> Layout:
    return Layout(
        new_box_table(arena, size),
        new_table(arena, count_blocks(size), RAW_FIELDS, float_dtype),
        new_indices(arena, size),
        new_indices(arena, size),
        new_indices(arena, size),
        new_hierarchy(arena, size),
        new_sorter(arena, size),
        new_indices(arena, size + 1),
        new_indices(arena, size + 1),
    )


@inlined
def build_layout(
    layout: Layout,
    boxes: FloatArray,
    scores: FloatArray,
    groups: IntArray,
    start: int,
    count: int,
    encoding: Values,
) -> int:
    """Fill the tables with `count` rows from `start` on, at least one.

    Axis-aligned boxes are in `encoding`. Returns the group count, or 0 for an invalid box or score.
    """
    table, keys, ranks = layout.candidates, layout.sorter.keys, layout.scratch
    rows_by_rank = layout.second_scratch
    for row in range(count):
        layout.rows_by_curve_index[row] = row
    put(layout.tree.axis, 0, (1.0, 0.0))
    if count > MAX_UNSORTED:
        if shape.ANGLE_SEARCH_STEPS:
            put(layout.tree.axis, 0, _find_main_axis(boxes, start, count))
        _sort_along_curve(layout, boxes, start, count, encoding)
    for index in range(count):
        row = layout.rows_by_slot[index] = layout.rows_by_curve_index[index]
        keys[index] = groups[unsigned(start + row)]
    sort_by_keys(layout.sorter, layout.rows_by_slot, count)
    for row in range(count):
        rows_by_rank[row], keys[row] = row, compute_descending_key(scores[unsigned(start + row)])
    sort_by_keys(layout.sorter, rows_by_rank, count)
    for rank in range(count):
        ranks[rows_by_rank[rank]] = rank

    group = table.group_starts[0] = 0
    previous = groups[unsigned(start + layout.rows_by_slot[0])]
    for slot in range(count):
        row = layout.rows_by_slot[slot]
        label = groups[unsigned(start + row)]
        table.group_starts[group + 1] = slot
        group, previous = group + (label != previous), label
        layout.slots_by_row[row] = table.slots_by_rank[ranks[row]] = slot
        put(table.boxes, slot, get_array_row(boxes, start + row, RAW_FIELDS))
        put(table.metadata, slot, (ranks[row], group, scores[unsigned(start + row)]))
    table.group_starts[group + 1] = count
    pad_last_block(table.boxes, table.metadata, count)

    valid = ALL_LANES
    for block in range(count_blocks(count)):
        box, valid_lanes = _prepare_block(
            load(table.boxes, block), load(table.metadata, block), encoding
        )
        store(table.boxes, block, box)
        valid &= valid_lanes
    return group + 1 if valid == ALL_LANES else 0


def _decode_fields(encoded: Values, encoding: Values) -> Values:
    return inputs.decode_box(encoded[:4], encoding) if RAW_FIELDS == 4 else encoded[:RAW_FIELDS]


def _prepare_block(encoded: Values, metadata: Values, encoding: Values) -> tuple[Values, Value]:
    raw = _decode_fields(encoded, encoding)
    return shape.prepare_box(raw), to_bitmask(
        shape.is_valid(raw) & (metadata[SCORE] == metadata[SCORE])
    )


@subroutine
def pad_last_block(boxes: Table, metadata: Table, count: int) -> None:
    """Fill up the last block with boxes of no group, where they widen no bounds."""
    last = get(boxes, count - 1)
    for slot in range(count, count_blocks(count) * LANES):
        put(boxes, slot, last)
        put(metadata, slot, (-1.0, -1.0, 0.0))


@inlined
def list_nearby_blocks(layout: Layout, slot: int, rectangle: Values) -> int:
    """List in `layout.scratch` the blocks in which a slot's group may intersect a rectangle.

    The rectangle is in the frame of the tree's axis.
    """
    table = layout.candidates
    group = as_index(get(table.metadata, slot)[GROUP])
    first, last = table.group_starts[group] + 0, table.group_starts[group + 1] - 1
    return list_leaves(layout.tree, rectangle, first, last, layout.scratch)


def _add_orientation(total: Values, raw: Values) -> Values:
    """Takes four times the box's angle, so that right angles make no difference."""
    (cos, sin), (width, height) = shape.get_axis(raw), shape.get_sizes(raw)
    for _ in range(2):
        cos, sin = cos * cos - sin * sin, 2.0 * cos * sin
    elongation = maximum(width - height, height - width)
    return total[0] + elongation * cos, total[1] + elongation * sin


@inlined
def _find_main_axis(boxes: FloatArray, start: int, count: int) -> Values:
    """The axis along or across which most long boxes lie. In its frame their bounds are tight."""
    total = float_dtype(0), float_dtype(0)
    for row in range(start, start + count):
        total = _add_orientation(total, get_array_row(boxes, row, RAW_FIELDS))
    angle = 0.25 * math.atan2(total[1], total[0])
    return math.cos(angle), math.sin(angle)


def _compute_centre_and_size(encoded: Values, encoding: Values, axis: Values) -> Values:
    """The centre is doubled."""
    x1, y1, x2, y2 = shape.project_box(_decode_fields(encoded, encoding), *axis)
    return x1 + x2, y1 + y2, x2 - x1, y2 - y1


def _extend_bounds(extent: Values, box: Values) -> Values:
    """An extent is the rectangle around some centres, then the sums of their boxes' sizes."""
    (x, y, width, height), (left, top, right, bottom, widths, heights) = box, extent
    corners = minimum(left, x), minimum(top, y), maximum(right, x), maximum(bottom, y)
    return *corners, widths + width, heights + height


def _compute_grid(extent: Values, cells: Value) -> Values:
    """The origin, and cells for a unit of x and of y. Cells have a typical box's shape."""
    left, top, right, bottom = enclose_block(extent[:4])
    width, height = reduce_max(extent[4]) + TINY, reduce_max(extent[5]) + TINY
    span = maximum(maximum((right - left) / width, (bottom - top) / height), TINY)
    return left, top, cells / span / width, cells / span / height


def _start_curve(box: Values, grid: Values) -> Values:
    """A box's x and y in cells, and two empty halves of its curve key."""
    x, y = (box[0] - grid[0]) * grid[2], (box[1] - grid[1]) * grid[3]
    zero = where(x < y, 0.0, 0.0)
    return x, y, zero, zero


def _advance_curve(state: Values, half: Value, starts_low: Value) -> Values:
    """Go into a quadrant of side `half`. A float32 holds the key of only 12 of these steps."""
    x, y, high, low = state
    high, low = where(starts_low, low, high), where(starts_low, 0.0, low)
    right, down = x >= half, y >= half
    x, y = where(right, x - half, x), where(down, y - half, y)
    rotated_x, rotated_y = where(right, half - y, y), where(right, half - x, x)
    quadrant = where(down, where(right, 2.0, 1.0), where(right, 3.0, 0.0))
    return where(down, x, rotated_x), where(down, y, rotated_y), high, 4.0 * low + quadrant


@inlined
def _sort_along_curve(
    layout: Layout, boxes: FloatArray, start: int, count: int, encoding: Values
) -> None:
    """Sort `rows_by_curve_index` along a Hilbert curve."""
    table, blocks, axis = layout.by_row, count_blocks(count), get(layout.tree.axis, 0)
    for row in range(blocks * LANES):
        put(table, row, get_array_row(boxes, start + (row if row < count else 0), RAW_FIELDS))
    x, y, _, _ = _compute_centre_and_size(load(table, 0), encoding, axis)
    extent = (x, y, x, y) + zeros(2, float_dtype)  # noqa: RUF005 (Numba cannot unpack)
    for block in range(blocks):
        extent = _extend_bounds(
            extent, _compute_centre_and_size(load(table, block), encoding, axis)
        )
    # In a large image cells are tiny, as one stray box may be far away.
    levels = 5 if count <= 1000 else 7 if count <= 4096 else 2 * LOW_LEVELS
    grid = _compute_grid(extent, 1 << levels)
    for block in range(blocks):
        state = _start_curve(_compute_centre_and_size(load(table, block), encoding, axis), grid)
        level = levels
        while level:
            state, level = _advance_curve(state, 1 << level - 1, level == LOW_LEVELS), level - 1
        store(table, block, state)
    for row in range(count):
        high, low = as_index(get(table, row)[2]), as_index(get(table, row)[3])
        layout.sorter.keys[row] = high << 2 * LOW_LEVELS | low
    sort_by_keys(layout.sorter, layout.rows_by_curve_index, count)
