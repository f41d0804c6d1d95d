"""Greedy leader selection: by rank, a box with no leader within the radius becomes a leader.

The same loop turns candidates into hypotheses, hypotheses into objects, and computes NMS.
"""

import numpy as np

from mixnms.backends.numba.bvh import (
    BoundingVolumeHierarchy,
    find_leaves,
    index_boxes,
    search_branches,
)
from mixnms.backends.numba.simd.arena import IntPointer
from mixnms.backends.numba.simd.decorators import inlined, subroutine
from mixnms.backends.numba.simd.lanes import where
from mixnms.backends.numba.simd.storage import (
    as_index,
    count_blocks,
    get,
    load,
    store,
    trailing_zeros,
)
from mixnms.backends.numba.spatial_sort import GROUP, RANK, BoxTable
from mixnms.backends.numba.variant import metric, shape
from mixnms.formulas import Value, Values, objects

RANK_CHUNK_SIZE = 24
"""Suppressed boxes are skipped in chunks of this many, without a branch to mispredict."""

DISTANCE, LEADER, NEXT_DISTANCE, NEXT_LEADER = range(4)
"""Fields of `BoxTable.nearest_leaders`: two distances and slots. A slot of -1 means none."""

USE_METRIC = 0.0
"""As a `nested_ioa`: the boxes are candidates, and `metric` is their distance."""


@inlined
def is_leader(table: BoxTable, slot: int) -> bool:
    return get(table.nearest_leaders, slot)[LEADER] < 0


@subroutine
def select_leaders(
    table: BoxTable,
    tree: BoundingVolumeHierarchy,
    pending: IntPointer,
    count: int,
    radius: float,
    shrink_factor: float,
    nested_ioa: float,
) -> int:
    """Fill `table.nearest_leaders`, and count the leaders. `pending` is a scratch list."""
    index_boxes(tree, table.boxes, count, shrink_factor)
    for block in range(count_blocks(count)):
        store(table.nearest_leaders, block, (radius, -1.0, radius, -1.0))
    rank = leaders = 0
    while rank < count:
        pending_count, stop = 0, rank + RANK_CHUNK_SIZE if rank + RANK_CHUNK_SIZE < count else count
        while rank < stop:
            slot = pending[pending_count] = table.slots_by_rank[rank]
            rank, pending_count = rank + 1, pending_count + is_leader(table, slot)
        for i in range(pending_count):
            if is_leader(table, pending[i]):
                _suppress_neighbours(table, tree, pending[i], nested_ioa)
                leaders += 1
    return leaders


@inlined
def _suppress_neighbours(
    table: BoxTable, tree: BoundingVolumeHierarchy, slot: int, nested_ioa: float
) -> None:
    """Update the nearest leaders of the lower-ranked boxes in a new leader's group."""
    box = get(table.boxes, slot)
    leader_metadata = get(table.metadata, slot)
    bounds = get(tree.rectangles, slot)
    group = as_index(leader_metadata[GROUP])
    first, last = table.group_starts[group] + 0, table.group_starts[group + 1] - 1
    begin, end = search_branches(tree, bounds, first, last)
    for branch_index in range(begin, end):
        first_leaf, leaves = find_leaves(tree, bounds, branch_index, first, last)
        while leaves:
            block, leaves = first_leaf + trailing_zeros(leaves), leaves & (leaves - 1)
            if nested_ioa == USE_METRIC:
                distance = metric(box, load(table.boxes, block))
            else:
                distance = _compute_grouping_distance(box, load(table.boxes, block), nested_ioa)
            nearest_leaders = _update_nearest(
                load(table.nearest_leaders, block),
                load(table.metadata, block),
                distance,
                leader_metadata,
                slot,
            )
            store(table.nearest_leaders, block, nearest_leaders)


def _compute_grouping_distance(leader: Values, boxes: Values, nested_ioa: Value) -> Value:
    inside, contains = shape.compute_ioa(boxes, leader)
    return objects.compute_grouping_distance(inside, contains, nested_ioa)


def _update_nearest(
    nearest_leaders: Values,
    metadata: Values,
    distance: Value,
    leader_metadata: Values,
    leader: Value,
) -> Values:
    """A block's nearest leaders, including a new one. The higher-ranked leader wins a tie."""
    nearest, first, next_nearest, second = nearest_leaders
    is_lower_ranked = (metadata[RANK] > leader_metadata[RANK]) & (
        metadata[GROUP] == leader_metadata[GROUP]
    )
    distance = where(is_lower_ranked, distance, np.inf)
    is_nearest, is_second = distance < nearest, distance < next_nearest
    return (
        where(is_nearest, distance, nearest),
        where(is_nearest, leader, first),
        where(is_nearest, nearest, where(is_second, distance, next_nearest)),
        where(is_nearest, first, where(is_second, leader, second)),
    )
