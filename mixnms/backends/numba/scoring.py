"""Features and scores, for a block of hypotheses at a time.

Each lane is one hypothesis, and its neighbours are visited one at a time. Their order depends on
the whole image, so they are summed in float64, where the order does not affect a float32 result.
"""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.bvh import enclose_block, index_boxes, list_items
from mixnms.backends.numba.reduction import HypothesisTables
from mixnms.backends.numba.seeding import DISTANCE, is_leader
from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_table
from mixnms.backends.numba.simd.decorators import inlined
from mixnms.backends.numba.simd.lanes import LANES, add_each, max_each, where
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    count_blocks,
    get,
    get_array_row,
    load,
    put,
    store,
    zeros,
)
from mixnms.backends.numba.spatial_sort import GROUP, SCORE, FloatArray, Layout, pad_last_block
from mixnms.backends.numba.variant import FIELDS, float_dtype, shape
from mixnms.formulas import Value, Values, features, frame, network, objects
from mixnms.formulas.features import COUNT, MASS, NEIGHBOUR_MAXIMA, NEIGHBOUR_SUMS, SUMMARY_FIELDS
from mixnms.formulas.network import UNIT_FIELDS
from mixnms.kernel_config import CROSS_CLASS_SHRINK_FACTOR

NEW_SCORE, IS_ALTERNATIVE_RETURNED = range(2)
"""Fields of `ScoreTables.results`."""


class ScoreTables(NamedTuple):
    """Each field has an entry for each hypothesis."""

    summaries: Table
    cross_class_mass: Table
    results: Table
    stds: Table
    features: Table
    """They are stored only for fitting."""
    representatives: IntPointer
    """Its own index, or its object's if it is an alternative that is not returned."""


class CrossClassTables(NamedTuple):
    """The hypotheses of all groups together, by position."""

    boxes: Table
    metadata: Table
    """With the mass for a score."""
    totals: Table


@inlined
def new_score_tables(arena: Arena, size: int, is_fitting: bool) -> ScoreTables:
    blocks = count_blocks(size)
    return ScoreTables(
        new_table(arena, blocks, SUMMARY_FIELDS, float_dtype),
        new_table(arena, blocks, 1, float_dtype),
        new_table(arena, blocks, 2, float_dtype),
        new_table(arena, blocks, 4, float_dtype),
        new_table(arena, blocks * is_fitting, COUNT, float_dtype),
        new_indices(arena, size),
    )


@inlined
def new_cross_class_tables(arena: Arena, size: int) -> CrossClassTables:
    blocks = count_blocks(size)
    boxes = new_table(arena, blocks, FIELDS, float_dtype)
    metadata = new_table(arena, blocks, 3, float_dtype)
    return CrossClassTables(boxes, metadata, new_table(arena, blocks, 1, float_dtype))


@inlined
def compute_summaries(hypotheses: HypothesisTables, scored: ScoreTables, count: int) -> None:
    for block in range(count_blocks(count)):
        scores = load(hypotheses.table.metadata, block)[SCORE]
        sums, maxima = load(hypotheses.member_sums, block), load(hypotheses.member_maxima, block)
        store(scored.summaries, block, features.compute_summary(scores, sums, maxima))
        store(scored.cross_class_mass, block, (0.0,))


@inlined
def sum_cross_class_mass(
    layout: Layout,
    hypotheses: HypothesisTables,
    scored: ScoreTables,
    cross_class: CrossClassTables,
    count: int,
    size: int,
) -> None:
    """Fill `scored.cross_class_mass` for `count` hypotheses of `size` candidates."""
    by_position, neighbours, tree = layout.scratch, layout.second_scratch, layout.tree
    position = 0
    for curve_index in range(size):
        slot = layout.slots_by_row[layout.rows_by_curve_index[curve_index]]
        by_position[position] = hypotheses.by_slot[slot]
        position += is_leader(layout.candidates, slot)
    boxes, metadata, totals = cross_class
    for position in range(count):
        rank, group, _ = get(hypotheses.table.metadata, by_position[position])
        put(boxes, position, get(hypotheses.table.boxes, by_position[position]))
        put(metadata, position, (rank, group, get(scored.summaries, by_position[position])[MASS]))
    pad_last_block(boxes, metadata, count)
    index_boxes(tree, boxes, count, CROSS_CLASS_SHRINK_FACTOR)

    for block in range(count_blocks(count)):
        rows, total = (load(boxes, block), load(metadata, block)), zeros(1, np.float64)
        bounds = enclose_block(load(tree.rectangles, block))
        for i in range(list_items(tree, bounds, 0, count - 1, neighbours)):
            other = get(boxes, neighbours[i]), get(metadata, neighbours[i])
            total = _add_cross_class_term(total, rows, other)
        store(totals, block, total)
    for position in range(count):
        put(scored.cross_class_mass, by_position[position], get(totals, position))


def _add_cross_class_term(total: Values, rows: Values, other: Values) -> Values:
    """`rows` are a block's boxes and their metadata, and `other` is one box and its metadata."""
    (boxes, metadata), (other_box, other_metadata) = rows, other
    inside, contains = shape.compute_ioa(boxes, other_box)
    term = features.compute_cross_class_term(inside, contains, other_metadata[SCORE])
    return (total[0] + where(metadata[GROUP] != other_metadata[GROUP], term, 0.0),)


def _add_neighbour(
    totals: Values,
    rows: Values,
    other: Values,
    is_object: Value,
    summary: Values,
    odds_scale: Value,
) -> tuple[Values, Values]:
    """`totals` are the sums and the maxima. The rest is as in `_add_cross_class_term`."""
    (boxes, (rank, group, _)), (other_box, (other_rank, other_group, _)) = rows, other
    is_neighbour = (group == other_group) & (rank != other_rank)
    inside, contains = (
        where(is_neighbour, features.rescale_overlap(ioa, odds_scale), 0.0)
        for ioa in shape.compute_ioa(boxes, other_box)
    )
    terms = features.compute_neighbour_terms(
        inside, contains, other_rank < rank, is_object, summary
    )
    return add_each(totals[0], terms[0]), max_each(totals[1], terms[1])


@inlined
def score_hypotheses(
    layout: Layout,
    hypotheses: HypothesisTables,
    scored: ScoreTables,
    count: int,
    weight_matrix: FloatArray,
    constants: Values,
    odds_scale: float,
    is_fitting: bool,
) -> None:
    """Fill `scored.results` and `scored.stds`, once the hypotheses are grouped into objects."""
    table, tree, neighbours = hypotheses.table, layout.tree, layout.scratch
    index_boxes(tree, table.boxes, count, 1.0)
    for block in range(count_blocks(count)):
        rows = boxes, metadata = load(table.boxes, block), load(table.metadata, block)
        stop = block * LANES + LANES if block * LANES + LANES < count else count
        first = table.group_starts[as_index(get(table.metadata, block * LANES)[GROUP])] + 0
        last = table.group_starts[as_index(get(table.metadata, stop - 1)[GROUP]) + 1] - 1
        totals = zeros(NEIGHBOUR_SUMS, np.float64), zeros(NEIGHBOUR_MAXIMA, float_dtype)
        bounds = enclose_block(load(tree.rectangles, block))
        for i in range(list_items(tree, bounds, first, last, neighbours)):
            other = get(table.boxes, neighbours[i]), get(table.metadata, neighbours[i])
            is_object = is_leader(table, neighbours[i])
            summary = get(scored.summaries, neighbours[i])
            totals = _add_neighbour(totals, rows, other, is_object, summary, odds_scale)

        sums, maxima = totals
        moments = load(hypotheses.moments, block)
        feature_values = features.compute_features(
            metadata[SCORE],
            moments,
            load(hypotheses.member_sums, block),
            load(hypotheses.member_maxima, block),
            add_each(zeros(NEIGHBOUR_SUMS, float_dtype), sums),
            maxima,
            load(scored.cross_class_mass, block)[0],
        )
        if is_fitting:
            store(scored.features, block, feature_values)
        response = zeros(2, float_dtype)
        for unit in range(len(weight_matrix)):
            weights = get_array_row(weight_matrix, unit, UNIT_FIELDS)
            response = add_each(response, network.evaluate_hidden_unit(feature_values, weights))

        new_score = network.compute_score(metadata[SCORE], response[0], feature_values, constants)
        distance = load(table.nearest_leaders, block)[DISTANCE]
        summary = load(scored.summaries, block)
        is_returned = objects.is_alternative_returned(distance, new_score, summary, maxima)
        store(scored.results, block, (new_score, where(is_returned, 1.0, 0.0)))
        sizes, variances = shape.get_sizes(boxes), frame.compute_edge_variances(moments)
        stds = network.compute_edge_stds(sizes, response[1], variances, constants)
        store(scored.stds, block, stds)
