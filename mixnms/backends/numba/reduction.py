"""From leaders to hypotheses: refit and regroup, and gather the members' terms.

Hypotheses are numbered by their leaders' slots, so they too are sorted by group and position.
Members are always added by rank, so that no sum depends on where other boxes lie.
"""

from typing import NamedTuple

from mixnms.backends.numba.seeding import DISTANCE, LEADER, NEXT_DISTANCE, NEXT_LEADER, is_leader
from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined
from mixnms.backends.numba.simd.lanes import add_each, max_each, minimum
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    clear,
    count_blocks,
    get,
    load,
    put,
    store,
    zeros,
)
from mixnms.backends.numba.spatial_sort import (
    SCORE,
    BoxTable,
    Layout,
    new_box_table,
    pad_last_block,
)
from mixnms.backends.numba.variant import MOMENTS, float_dtype, gaussian, shape
from mixnms.formulas import Value, Values, features
from mixnms.formulas.features import MEMBER_MAXIMA, MEMBER_SUMS


class HypothesisTables(NamedTuple):
    table: BoxTable
    """Its boxes are the leaders' until `reduce_hypotheses` has merged them."""
    moments: Table
    member_sums: Table
    member_maxima: Table
    leader_slots: IntPointer
    by_slot: IntPointer
    """Each candidate's hypothesis. A member's is known when `reduce_hypotheses` returns."""
    members: IntPointer
    """The slots of the candidates that do not lead, by rank."""


@inlined
def new_hypotheses(arena: Arena, count: int, size: int) -> HypothesisTables:
    blocks = count_blocks(count)
    return HypothesisTables(
        new_box_table(arena, count),
        new_table(arena, blocks, MOMENTS, float_dtype),
        new_table(arena, blocks, MEMBER_SUMS, float_dtype),
        new_table(arena, blocks, MEMBER_MAXIMA, float_dtype),
        new_indices(arena, count + 1),
        new_indices(arena, size + 1),
        new_indices(arena, size + 1),
    )


@inlined
def gather_leaders(
    candidates: BoxTable, hypotheses: HypothesisTables, size: int, group_count: int
) -> int:
    """Start a hypothesis for each leader among `size` candidates, and count them."""
    table, by_slot, count = hypotheses.table, hypotheses.by_slot, 0
    for slot in range(size):
        by_slot[slot], hypotheses.leader_slots[count] = count, slot
        count += is_leader(candidates, slot)
    by_slot[size], leaders = count, 0
    for rank in range(size):
        slot = hypotheses.members[rank - leaders] = candidates.slots_by_rank[rank]
        table.slots_by_rank[leaders] = by_slot[slot]
        leaders += is_leader(candidates, slot)
    for hypothesis in range(count):
        slot = hypotheses.leader_slots[hypothesis]
        put(table.boxes, hypothesis, get(candidates.boxes, slot))
        put(table.metadata, hypothesis, get(candidates.metadata, slot))
    pad_last_block(table.boxes, table.metadata, count)
    for group in range(group_count + 1):
        table.group_starts[group] = by_slot[candidates.group_starts[group]]
    return count


@inlined
def reduce_hypotheses(
    layout: Layout,
    hypotheses: HypothesisTables,
    count: int,
    member_count: int,
    radius: float,
    power: int,
    iterations: int,
) -> None:
    """Refit and regroup `count` hypotheses until nothing moves, and merge their boxes."""
    candidates, boxes = layout.candidates, hypotheses.table.boxes
    for block in range(count_blocks(count)):
        store(hypotheses.moments, block, zeros(MOMENTS, float_dtype))
        store(hypotheses.member_sums, block, zeros(MEMBER_SUMS, float_dtype))
        store(hypotheses.member_maxima, block, zeros(MEMBER_MAXIMA, float_dtype))
    pending, pending_count = hypotheses.members, member_count
    while pending_count:
        for i in range(pending_count):
            _add_member(candidates, hypotheses, pending[i], 1 / radius, power)
        if not iterations:
            break
        pending, iterations = layout.scratch, iterations - 1
        pending_count = _regroup_members(
            candidates, hypotheses, count, member_count, pending, layout.second_scratch
        )
    for block in range(count_blocks(count)):
        merged = gaussian.compute_merged_box(load(boxes, block), load(hypotheses.moments, block))
        store(boxes, block, shape.prepare_box(merged))


@inlined
def _add_member(
    candidates: BoxTable, hypotheses: HypothesisTables, slot: int, inverse_radius: float, power: int
) -> None:
    table, moments, sums, maxima, _, by_slot, _ = hypotheses
    nearest_leaders = get(candidates.nearest_leaders, slot)
    hypothesis = by_slot[slot] = by_slot[as_index(nearest_leaders[LEADER])]
    member = get(candidates.boxes, slot), get(candidates.metadata, slot)[SCORE]
    leader = get(table.boxes, hypothesis), get(table.metadata, hypothesis)[SCORE]
    moment_terms, sum_terms, max_terms = _compute_member_terms(
        member, leader, nearest_leaders, inverse_radius, power
    )
    put(moments, hypothesis, add_each(get(moments, hypothesis), moment_terms))
    put(sums, hypothesis, add_each(get(sums, hypothesis), sum_terms))
    put(maxima, hypothesis, max_each(get(maxima, hypothesis), max_terms))


def _compute_member_terms(
    member: Values, leader: Values, nearest_leaders: Values, inverse_radius: Value, power: Value
) -> tuple[Values, Values, Values]:
    """`member` and `leader` are each a box and a score."""
    ratio = features.compute_score_ratio(member[1], leader[1])
    nearest = minimum(nearest_leaders[DISTANCE], nearest_leaders[NEXT_DISTANCE])
    weight = features.compute_member_weight(ratio, nearest * inverse_radius, power)
    terms = features.compute_member_terms(
        member[1], ratio, nearest_leaders[DISTANCE] * inverse_radius
    )
    return shape.compute_moments(member[0], leader[0], weight), *terms


@inlined
def _regroup_members(
    candidates: BoxTable,
    hypotheses: HypothesisTables,
    count: int,
    member_count: int,
    pending: IntPointer,
    changed: IntPointer,
) -> int:
    """Assign each member within the radius of two leaders to the nearer hypothesis.

    Hypotheses that changed are cleared. Their members are left in `pending`, and counted.
    """
    by_slot, boxes, moments = hypotheses.by_slot, hypotheses.table.boxes, hypotheses.moments
    for hypothesis in range(count):
        changed[hypothesis] = 0
    contested_count, moved = 0, False
    for member in range(member_count):
        slot = pending[contested_count] = hypotheses.members[member]
        contested_count += get(candidates.nearest_leaders, slot)[NEXT_LEADER] >= 0
    for i in range(contested_count):
        slot = pending[i]
        distance, leader, next_distance, next_leader = get(candidates.nearest_leaders, slot)
        box = get(candidates.boxes, slot)
        hypothesis = by_slot[slot]
        other = by_slot[as_index(next_leader)]
        divergence = gaussian.compute_divergence(
            box, get(boxes, hypothesis), get(moments, hypothesis)
        )
        if gaussian.compute_divergence(box, get(boxes, other), get(moments, other)) < divergence:
            put(candidates.nearest_leaders, slot, (next_distance, next_leader, distance, leader))
            changed[hypothesis], changed[other], moved = 1, 1, True
    if not moved:
        return 0
    for hypothesis in range(count):
        if changed[hypothesis]:
            clear(moments, hypothesis)
            clear(hypotheses.member_sums, hypothesis)
            clear(hypotheses.member_maxima, hypothesis)
    affected_count = 0
    for member in range(member_count):
        slot = pending[affected_count] = hypotheses.members[member]
        affected_count += changed[by_slot[slot]]
    return affected_count
