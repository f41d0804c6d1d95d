"""The second stage of `fuse`, on the hypotheses that each source has alone."""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.bvh import index_boxes
from mixnms.backends.numba.seeding import DISTANCE, LEADER, is_leader, select_leaders
from mixnms.backends.numba.simd.arena import (
    Arena,
    IntPointer,
    keep_alive,
    new_arena,
    new_block,
    new_indices,
    new_table,
)
from mixnms.backends.numba.simd.decorators import entry_point, inlined
from mixnms.backends.numba.simd.internals import wrap_outputs
from mixnms.backends.numba.simd.lanes import LANES, add_each, maximum, minimum, to_bitmask, where
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    clear,
    count_blocks,
    get,
    get_array_row,
    load,
    put,
    set_array_row,
    store,
    trailing_zeros,
)
from mixnms.backends.numba.sorting import compute_descending_key, sort_by_keys
from mixnms.backends.numba.spatial_sort import (
    GROUP,
    SCORE,
    FloatArray,
    IntArray,
    Layout,
    build_layout,
    list_nearby_blocks,
    new_layout,
)
from mixnms.backends.numba.variant import MOMENTS, RAW_FIELDS, float_dtype, shape
from mixnms.formulas import Value, Values, features, inputs, network, objects, votes

MATCHED = -1.0
"""Replaces the source of a hypothesis that has been matched."""
MATCH_SCORE, IOU = range(2)


class Hypotheses(NamedTuple):
    """The H hypotheses of all sources, in contiguous arrays."""

    boxes: FloatArray
    scores: FloatArray
    groups: IntArray
    stds: FloatArray
    sources: IntArray
    classes: IntArray
    """Columns of `SourceWeights.known_classes`."""
    min_scores: FloatArray
    max_scores: FloatArray
    """Among each one's candidates."""


class SourceWeights(NamedTuple):
    """Of S sources, in float64."""

    votes: FloatArray
    boxes: FloatArray
    """[S] in the score, and in the box."""
    known_classes: FloatArray
    """[S, C] 1 for each class that the source knows, else 0."""
    totals: FloatArray
    """[C] `votes @ known_classes`."""


class FuseOptions(NamedTuple):
    """Fields of `KernelConfig`, and the scorer's `demotion`."""

    object_iou_threshold: float
    object_shrink_factor: float
    overlap_odds_scale: float
    nested_ioa: float
    alternatives: bool
    demotion: float


class FusedBoxes(NamedTuple):
    """K fused boxes, each made of at most one hypothesis of each source."""

    boxes: FloatArray
    scores: FloatArray
    stds: FloatArray
    leaders: IntArray
    """[K] the highest-ranked hypothesis of each."""
    min_scores: FloatArray
    """[K] among its candidates."""
    is_unanimous: IntArray
    """[K] 1 if every source that votes on it has a match."""
    segment_ids: IntArray
    """[H] each hypothesis's fused box."""
    ious: FloatArray
    votes: FloatArray
    """[H] each hypothesis's IoU with its leader, and its score in the vote."""


class _MatchBuffers(NamedTuple):
    sources: Table
    """By slot: a hypothesis's source, or `MATCHED`."""
    block_values: Table
    """`MATCH_SCORE` and `IOU` in the current block."""
    best: Table
    best_slots: IntPointer
    """By source: those of its best match so far, and its slot. A `MATCH_SCORE` of 0 is none."""
    matched_sources: IntPointer
    moments: Table


@inlined
def _new_workspace(arena: Arena, size: int, source_count: int) -> tuple[Layout, _MatchBuffers]:
    buffers = _MatchBuffers(
        new_table(arena, count_blocks(size), 1, float_dtype),
        new_table(arena, 1, 2, float_dtype),
        new_table(arena, count_blocks(source_count), 2, float_dtype),
        new_indices(arena, source_count),
        new_indices(arena, source_count),
        new_table(arena, 1, MOMENTS, float_dtype),
    )
    return new_layout(arena, size), buffers


def _compare_block(leader: Values, block: Values, iou_threshold: Value) -> tuple[Values, Value]:
    """A block's match scores and IoUs, and a mask of the hypotheses that may match the leader."""
    (box, leader_metadata, source), (boxes, metadata, sources) = leader, block
    is_equal = box[0] == boxes[0]  # equal boxes match at any threshold, even without area
    for field in range(1, RAW_FIELDS):
        is_equal &= box[field] == boxes[field]
    iou = where(is_equal, 1.0, features.compute_iou_from_ioa(*shape.compute_ioa(box, boxes)))
    is_match = (sources[0] != MATCHED) & (sources[0] != source[0])
    is_match &= (metadata[GROUP] == leader_metadata[GROUP]) & (is_equal | (iou > iou_threshold))
    return (votes.compute_match_score(metadata[SCORE], iou), iou), to_bitmask(is_match)


@inlined
def _find_matches(layout: Layout, buffers: _MatchBuffers, slot: int, iou_threshold: float) -> int:
    """Find each other source's best match for a leader, and count the sources, its own first."""
    table = layout.candidates
    leader = get(table.boxes, slot), get(table.metadata, slot), get(buffers.sources, slot)
    source = buffers.matched_sources[0] = as_index(leader[2][0])
    buffers.best_slots[source], count = slot, 1
    put(buffers.best, source, (1.0, 1.0))
    for i in range(list_nearby_blocks(layout, slot, get(layout.tree.rectangles, slot))):
        block = layout.scratch[i]
        fields = load(table.boxes, block), load(table.metadata, block), load(buffers.sources, block)
        values, lanes = _compare_block(leader, fields, iou_threshold)
        store(buffers.block_values, 0, values)
        while lanes:
            lane, lanes = trailing_zeros(lanes), lanes & (lanes - 1)
            source = as_index(get(buffers.sources, block * LANES + lane)[0])
            best, match = get(buffers.best, source), get(buffers.block_values, lane)
            if best[MATCH_SCORE] == 0:
                buffers.matched_sources[count], count = source, count + 1
            if match[MATCH_SCORE] > best[MATCH_SCORE]:
                buffers.best_slots[source] = block * LANES + lane
                put(buffers.best, source, match)
    return count


def _add_member(moments: Values, std_sum: Value, member: Values, leader: Values) -> Values:
    """Update sums in which the leader weighs 1. `std_sum` is in multiples of the leader's std.

    The member and the leader each have a box, stds, and (source's weight, score, IoU).
    """
    variances = [
        votes.compute_edge_variance(shape.get_sizes(box), stds) for box, stds, _ in (member, leader)
    ]
    relative_std = votes.compute_std_ratio(*variances)
    factors, leader_factors = (*member[2], relative_std), (*leader[2], 1.0)
    weight = votes.compute_box_weight(*factors) / votes.compute_box_weight(*leader_factors)
    weight = minimum(weight, 1e6)
    terms = shape.compute_moments(member[0], leader[0], weight)
    return add_each(moments, terms), std_sum + weight * relative_std


def _compute_means(leader: Values, moments: Values, std_sum: Value) -> tuple[Values, Values]:
    """The box and stds. These do not fall with the number of sources, whose errors correlate."""
    stds = tuple(std * (std_sum / (1.0 + moments[0])) for std in leader[1])
    return shape.compute_merged_box(leader[0], moments), stds


@inlined
def _write_fused_box(
    layout: Layout,
    buffers: _MatchBuffers,
    hypotheses: Hypotheses,
    weights: SourceWeights,
    fused: FusedBoxes,
    index: int,
    match_count: int,
) -> None:
    """Write row `index` of `fused` from the result of `_find_matches`."""
    boxes, source = layout.candidates.boxes, buffers.matched_sources[0]
    row = fused.leaders[index] = layout.rows_by_slot[buffers.best_slots[source]]
    leader_score, column = hypotheses.scores[row], hypotheses.classes[row]
    box, stds = get(boxes, buffers.best_slots[source]), get_array_row(hypotheses.stds, row, 4)
    leader = box, stds, (weights.boxes[source], leader_score, 1.0)
    clear(buffers.moments, 0)
    moments, std_sum, min_score = get(buffers.moments, 0), float_dtype(1), float_dtype(1)
    vote_sum, matched_weight, total_weight = 0.0, 0.0, weights.totals[column]
    for i in range(match_count):
        source = buffers.matched_sources[i]
        slot, iou = buffers.best_slots[source], get(buffers.best, source)[IOU]
        row, weight = layout.rows_by_slot[slot], weights.votes[source]
        clear(buffers.best, source)
        put(buffers.sources, slot, (MATCHED,))
        score, min_score = hypotheses.scores[row], minimum(min_score, hypotheses.min_scores[row])
        vote = votes.restore_score(score, hypotheses.max_scores[row], leader_score)
        fused.segment_ids[row], fused.ious[row], fused.votes[row] = index, iou, vote
        vote_sum += weight * vote * votes.compute_agreement(iou)
        matched_weight += weight
        if not weights.known_classes[source, column]:  # it knows another class of the group
            total_weight += weight
        if i > 0:
            stds = get_array_row(hypotheses.stds, row, 4)
            member = get(boxes, slot), stds, (weights.boxes[source], score, iou)
            moments, std_sum = _add_member(moments, std_sum, member, leader)
    mean_box, stds = _compute_means(leader, moments, std_sum)
    set_array_row(fused.boxes, index, mean_box)
    set_array_row(fused.stds, index, stds)
    fused.is_unanimous[index] = matched_weight > total_weight * (1 - 1e-9)
    fused.scores[index] = vote_sum / maximum(total_weight, matched_weight)
    fused.min_scores[index] = min_score


@entry_point
def match_hypotheses(
    hypotheses: Hypotheses, weights: SourceWeights, options: FuseOptions, fused: FusedBoxes
) -> int:
    """By descending score, each unmatched hypothesis takes its best match from each other source.

    There must be at least one. `fused` has a row for each; returns the number of rows written.
    """
    size, source_count, arena = len(hypotheses.scores), len(weights.votes), new_arena()
    _new_workspace(arena, size, source_count)
    memory = new_block(arena)
    layout, buffers = _new_workspace(arena, size, source_count)
    boxes, scores, groups = hypotheses[:3]
    build_layout(layout, boxes, scores, groups, 0, size, inputs.CORNERS)
    index_boxes(layout.tree, layout.candidates.boxes, size, options.object_shrink_factor)
    store(buffers.sources, count_blocks(size) - 1, (MATCHED,))
    for slot in range(size):
        put(buffers.sources, slot, (hypotheses.sources[layout.rows_by_slot[slot]],))
    for source in range(source_count):
        clear(buffers.best, source)
    count = 0
    for rank in range(size):
        slot = layout.candidates.slots_by_rank[rank]
        if get(buffers.sources, slot)[0] != MATCHED:
            match_count = _find_matches(layout, buffers, slot, options.object_iou_threshold)
            _write_fused_box(layout, buffers, hypotheses, weights, fused, count, match_count)
            count += 1
    keep_alive(memory)
    return count


def _demote_alternative(
    score: Value, distance: Value, min_score: Value, odds_scale: Value, demotion: Value
) -> Values:
    """Its new score, and whether it is returned. A scorer that demotes nothing removes nothing."""
    iou = features.rescale_overlap(minimum(-distance, 1.0), odds_scale)
    new_score = network.apply_ceiling(score, iou, demotion)
    maxima = (where(demotion > 0.0, 1.0 - min_score, 1.0),) * features.NEIGHBOUR_MAXIMA
    return new_score, objects.is_alternative_returned(distance, new_score, maxima, maxima)


@entry_point
def select_outputs(
    fused: FusedBoxes, groups: IntArray, options: FuseOptions
) -> tuple[IntArray, FloatArray, IntArray]:
    """Group at least one fused box into objects as `merge` does, and demote the alternatives.

    If every source has both an object and its alternative, each has demoted that already.

    Returns:
        The outputs' rows by descending score, all new scores, and each row's output index.
    """
    size, arena = len(groups), new_arena()
    new_layout(arena, size)
    memory = new_block(arena)
    layout = new_layout(arena, size)
    table, rows, representatives = layout.candidates, layout.scratch, layout.second_scratch
    build_layout(layout, fused.boxes, fused.scores, groups, 0, size, inputs.CORNERS)
    limits = -options.object_iou_threshold, options.object_shrink_factor, options.nested_ioa
    select_leaders(table, layout.tree, rows, size, *limits)
    new_scores, output_indices, count = np.empty(size, float_dtype), np.empty(size, np.int64), 0
    for row in range(size):
        slot, score = layout.slots_by_row[row], fused.scores[row]
        representatives[row] = row
        if not is_leader(table, slot):
            nearest, is_returned = get(table.nearest_leaders, slot), True
            object_row = layout.rows_by_slot[as_index(nearest[LEADER])]
            if not fused.is_unanimous[row] & fused.is_unanimous[object_row]:
                min_score = minimum(fused.min_scores[row], fused.min_scores[object_row])
                score, is_returned = _demote_alternative(
                    score,
                    nearest[DISTANCE],
                    min_score,
                    options.overlap_odds_scale,
                    options.demotion,
                )
            representatives[row] = row if is_returned and options.alternatives else object_row
        new_scores[row] = score
        rows[count], layout.sorter.keys[count] = row, compute_descending_key(score)
        count += representatives[row] == row
    sort_by_keys(layout.sorter, rows, count)
    output_rows = np.empty(count, np.int64)
    for index in range(count):
        output_rows[index], output_indices[rows[index]] = rows[index], index
    for row in range(size):
        output_indices[row] = output_indices[representatives[row]]
    keep_alive(memory)
    return wrap_outputs((output_rows, new_scores, output_indices))
