"""A packed R-tree with 64 children a node, which vector comparisons turn into a bit mask.

Its items are the rows of a table, in an order that keeps neighbours together. Level 0 holds their
rectangles (x1, y1, x2, y2). A *leaf*, on level 1, bounds one block of items. A *branch* is 64
leaves; most images have only one, and their searches never look higher.
"""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined, subroutine
from mixnms.backends.numba.simd.lanes import (
    LANES,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    to_bitmask,
)
from mixnms.backends.numba.simd.storage import (
    Table,
    count_blocks,
    get,
    load,
    put,
    store,
    trailing_zeros,
)
from mixnms.backends.numba.variant import float_dtype, shape
from mixnms.formulas import Value, Values, axis_aligned

LANE_BITS, FANOUT_BITS = LANES.bit_length() - 1, 6
FANOUT = 1 << FANOUT_BITS
BLOCKS_PER_NODE = FANOUT // LANES
MAX_LEVELS = 6
SCANNED_BRANCHES = 4
"""A search that spans no more tests them all."""


class BoundingVolumeHierarchy(NamedTuple):
    rectangles: Table
    level_starts: IntPointer
    """For each level from 1 up, its first block in `rectangles`; 0 above the top level."""
    branches: IntPointer
    """Those that the latest search has to visit."""
    axis: Table
    """One row (cos, sin): `index_boxes` takes the rectangles in the frame of this axis."""


@inlined
def new_hierarchy(arena: Arena, size: int) -> BoundingVolumeHierarchy:
    blocks = count_blocks(size) + (size >> 2 * LANE_BITS - 1) + MAX_LEVELS * BLOCKS_PER_NODE
    branches = new_indices(arena, (size >> LANE_BITS + FANOUT_BITS - 1) + MAX_LEVELS)
    rectangles, axis = new_table(arena, blocks, 4, float_dtype), new_table(arena, 1, 2, float_dtype)
    return BoundingVolumeHierarchy(rectangles, new_indices(arena, MAX_LEVELS + 1), branches, axis)


def compute_bounds_along(axis: Values, box: Values, shrink_factor: Value) -> Values:
    return axis_aligned.compute_bounds(shape.project_box(box, *axis), shrink_factor)


def enclose_block(rectangles: Values) -> Values:
    """The rectangle around a block's."""
    x1, y1, x2, y2 = rectangles
    return reduce_min(x1), reduce_min(y1), reduce_max(x2), reduce_max(y2)


def _compute_union(a: Values, b: Values) -> Values:
    return minimum(a[0], b[0]), minimum(a[1], b[1]), maximum(a[2], b[2]), maximum(a[3], b[3])


def _test_intersection(rectangle: Values, others: Values) -> Value:
    x1, y1, x2, y2 = rectangle
    return to_bitmask((others[0] <= x2) & (others[1] <= y2) & (others[2] >= x1) & (others[3] >= y1))


@subroutine
def index_boxes(
    tree: BoundingVolumeHierarchy, boxes: Table, count: int, shrink_factor: float
) -> None:
    """Build the tree over prepared boxes, each shrunk to `shrink_factor` times its size."""
    for block in range(count_blocks(count)):
        store(
            tree.rectangles,
            block,
            compute_bounds_along(get(tree.axis, 0), load(boxes, block), shrink_factor),
        )
    build_upper_levels(tree, count_blocks(count))


@inlined
def build_upper_levels(tree: BoundingVolumeHierarchy, leaves: int) -> None:
    """Build the upper levels over the first `leaves` blocks of `tree.rectangles`."""
    rectangles, below, start, nodes, blocks_per_node = tree.rectangles, 0, leaves, leaves, 1
    for level in range(1, MAX_LEVELS):
        tree.level_starts[level], tree.level_starts[level + 1] = start, 0
        for node in range(nodes):
            children = load(rectangles, below + node * blocks_per_node)
            for block in range(1, blocks_per_node):
                children = _compute_union(
                    children, load(rectangles, below + node * blocks_per_node + block)
                )
            put(rectangles, start * LANES + node, enclose_block(children))
        if nodes <= FANOUT:
            return
        parents = (nodes + FANOUT - 1) >> FANOUT_BITS
        for node in range(nodes, parents * FANOUT):
            put(rectangles, start * LANES + node, (np.inf, np.inf, -np.inf, -np.inf))
        below, start = start, start + parents * BLOCKS_PER_NODE
        nodes, blocks_per_node = parents, BLOCKS_PER_NODE


@inlined
def _make_range_mask(low: int, high: int) -> int:
    return (-1 << (low if low > 0 else 0)) & ~(-2 << (high if high < FANOUT else FANOUT - 1))


@inlined
def _find_children(
    tree: BoundingVolumeHierarchy, rectangle: Values, level: int, node: int, first: int, last: int
) -> int:
    """A mask of a node's children on `level` that intersect `rectangle` and the item range."""
    start, hits = tree.level_starts[level] + node * BLOCKS_PER_NODE, 0
    for block in range(BLOCKS_PER_NODE):
        hits |= _test_intersection(rectangle, load(tree.rectangles, start + block)) << block * LANES
    shift = LANE_BITS + FANOUT_BITS * (level - 1)
    return hits & _make_range_mask(
        (first >> shift) - node * FANOUT, (last >> shift) - node * FANOUT
    )


@subroutine
def _descend_levels(
    tree: BoundingVolumeHierarchy, rectangle: Values, first: int, last: int
) -> tuple[int, int]:
    begin, end, level, tree.branches[0] = 0, 1, 1, 0
    while tree.level_starts[level + 1]:
        level += 1
    while level > 1:
        parents = end
        for parent in range(begin, parents):
            node = tree.branches[parent]
            hits = _find_children(tree, rectangle, level, node, first, last)
            while hits:
                tree.branches[end] = node * FANOUT + trailing_zeros(hits)
                end, hits = end + 1, hits & (hits - 1)
        begin, level = parents, level - 1
    return begin, end


@inlined
def search_branches(
    tree: BoundingVolumeHierarchy, rectangle: Values, first: int, last: int
) -> tuple[int, int]:
    """The branches that may hold an item from `first` to `last` that intersects the rectangle.

    Returns a range for `find_leaves`: of indices in `tree.branches`, or of -1 - branch.
    """
    low, high = first >> LANE_BITS + FANOUT_BITS, last >> LANE_BITS + FANOUT_BITS
    if high - low < SCANNED_BRANCHES:
        return -1 - high, -low
    return _descend_levels(tree, rectangle, first, last)


@inlined
def find_leaves(
    tree: BoundingVolumeHierarchy, rectangle: Values, branch_index: int, first: int, last: int
) -> tuple[int, int]:
    """A branch's first leaf, and bits for those of its leaves that the search must visit."""
    branch = -1 - branch_index if branch_index < 0 else tree.branches[branch_index]
    return branch * FANOUT, _find_children(tree, rectangle, 1, branch, first, last)


@subroutine
def list_items(
    tree: BoundingVolumeHierarchy, rectangle: Values, first: int, last: int, items: IntPointer
) -> int:
    """List the items from `first` to `last` that intersect a rectangle, and count them.

    `items` needs capacity for one more than there can be.
    """
    begin, end = search_branches(tree, rectangle, first, last)
    count = 0
    for branch_index in range(begin, end):
        first_leaf, leaves = find_leaves(tree, rectangle, branch_index, first, last)
        while leaves:
            leaf, leaves = first_leaf + trailing_zeros(leaves), leaves & (leaves - 1)
            hits = _test_intersection(rectangle, load(tree.rectangles, leaf))
            hits &= _make_range_mask(first - leaf * LANES, last - leaf * LANES)
            for lane in range(LANES):  # without branches, which would be mispredicted
                items[count] = leaf * LANES + lane
                count += hits >> lane & 1
    return count


@subroutine
def list_leaves(
    tree: BoundingVolumeHierarchy, rectangle: Values, first: int, last: int, blocks: IntPointer
) -> int:
    """Like `list_items`, for the blocks that may hold such an item."""
    low, high = first >> LANE_BITS, last >> LANE_BITS
    if high - low < 2:  # faster than a search
        blocks[0], blocks[1] = low, high
        return high - low + 1
    begin, end = search_branches(tree, rectangle, first, last)
    count = 0
    for branch_index in range(begin, end):
        first_leaf, leaves = find_leaves(tree, rectangle, branch_index, first, last)
        while leaves:
            blocks[count] = first_leaf + trailing_zeros(leaves)
            count, leaves = count + 1, leaves & (leaves - 1)
    return count
