"""The entry points for merging and for NMS."""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.outputs import (
    OutputArrays,
    OutputOptions,
    new_outputs,
    select_outputs,
    write_outputs,
)
from mixnms.backends.numba.reduction import (
    HypothesisTables,
    gather_leaders,
    new_hypotheses,
    reduce_hypotheses,
)
from mixnms.backends.numba.scoring import (
    CrossClassTables,
    ScoreTables,
    compute_summaries,
    new_cross_class_tables,
    new_score_tables,
    score_hypotheses,
    sum_cross_class_mass,
)
from mixnms.backends.numba.seeding import USE_METRIC, is_leader, select_leaders
from mixnms.backends.numba.simd.arena import Arena, keep_alive, new_arena, new_block
from mixnms.backends.numba.simd.decorators import entry_point, inlined
from mixnms.backends.numba.simd.internals import wrap_outputs
from mixnms.backends.numba.simd.lanes import ALL_LANES, to_bitmask
from mixnms.backends.numba.simd.storage import (
    count_blocks,
    fetch_add,
    get,
    load,
    set_array_row,
    unsigned,
)
from mixnms.backends.numba.spatial_sort import (
    SCORE,
    BoxTable,
    FloatArray,
    IntArray,
    Layout,
    build_layout,
    new_layout,
)
from mixnms.formulas import features, frame
from mixnms.formulas.inputs import CORNERS

NEXT_IMAGE, NEXT_OUTPUT = range(2)
"""Indices into `BatchJob.counters`."""


class MergeOptions(NamedTuple):
    """The fields of a `KernelConfig` that the kernel reads, and its network's constants."""

    radius: float
    shrink_factor: float
    weight_power: int
    iterations: int
    object_iou_threshold: float
    object_shrink_factor: float
    nested_ioa: float
    overlap_odds_scale: float
    weight_matrix: FloatArray
    constants: tuple[float, ...]
    outputs: OutputOptions


class BatchJob(NamedTuple):
    """A batch of M images. Each thread that shares it takes the next image when it is idle."""

    offsets: IntArray
    """[M + 1] where each image's rows start."""
    outputs: OutputArrays
    spans: IntArray
    """[M, 2] the start and count of each image's outputs, which are in the order of completion."""
    counters: IntArray
    features: FloatArray
    """Empty, or for fitting: a row for each output's features and edge variances."""


@inlined
def _new_workspace(
    arena: Arena, hypothesis_count: int, size: int, is_fitting: bool
) -> tuple[HypothesisTables, ScoreTables, CrossClassTables]:
    return (
        new_hypotheses(arena, hypothesis_count, size),
        new_score_tables(arena, hypothesis_count, is_fitting),
        new_cross_class_tables(arena, hypothesis_count),
    )


@inlined
def _find_max_image_size(offsets: IntArray) -> int:
    max_size = 0
    for image in range(len(offsets) - 1):
        size = offsets[image + 1] - offsets[image]
        max_size = size if size > max_size else max_size
    return max_size


@entry_point
def merge_boxes(
    boxes: FloatArray,
    scores: FloatArray,
    labels: IntArray,
    groups: IntArray,
    options: MergeOptions,
    job: BatchJob | None,
) -> OutputArrays | None:
    """Work on a job, or without one merge a single image. Returns None at an invalid row."""
    image_count, max_size, is_fitting = 1, len(scores), False
    if job is not None:
        image_count, max_size = len(job.spans), _find_max_image_size(job.offsets)
        is_fitting = len(job.features) > 0
    arena = new_arena()
    new_layout(arena, max_size)
    layout_memory, layout = new_block(arena), new_layout(arena, max_size)
    encoding = options.outputs.box_encoding

    image = 0 if job is None else fetch_add(job.counters, NEXT_IMAGE, 1)
    while True:
        start, size, first_output, group_count, count, output_count = 0, len(scores), 0, 0, 0, 0
        if job is not None:
            if image >= image_count:
                return wrap_outputs(job.outputs)
            start, size = job.offsets[image], job.offsets[image + 1] - job.offsets[image]
        if size:
            group_count = build_layout(layout, boxes, scores, groups, start, size, encoding)
            if not group_count or not _are_scores_valid(layout.candidates, size):
                return None
            limits = options.radius, options.shrink_factor, USE_METRIC
            count = select_leaders(layout.candidates, layout.tree, layout.scratch, size, *limits)
        arena[0] = 0
        _new_workspace(arena, count, size, is_fitting)
        workspace_memory = new_block(arena)
        hypotheses, scored, cross_class = _new_workspace(arena, count, size, is_fitting)
        tables = layout, hypotheses, scored
        if size:
            _build_hypotheses(layout, hypotheses, options, size, group_count)
            compute_summaries(hypotheses, scored, count)
            if group_count > 1:
                sum_cross_class_mass(*tables, cross_class, count, size)
            network = options.weight_matrix, options.constants, options.overlap_odds_scale
            score_hypotheses(*tables, count, *network, is_fitting)
            output_count = select_outputs(
                *tables, count, labels, start, options.outputs, is_fitting
            )

        if job is None:
            outputs = new_outputs(output_count, size)
        else:
            outputs, first_output = job.outputs, fetch_add(job.counters, NEXT_OUTPUT, output_count)
            set_array_row(job.spans, image, (first_output, output_count))
            for index in range(output_count * is_fitting):
                hypothesis = layout.scratch[index]
                variances = frame.compute_edge_variances(get(hypotheses.moments, hypothesis))
                row = get(scored.features, hypothesis) + variances
                set_array_row(job.features, first_output + index, row)
        spans = (start, size), (first_output, output_count)
        write_outputs(*tables, count, boxes, labels, encoding, *spans, outputs)
        keep_alive(layout_memory)
        keep_alive(workspace_memory)
        if job is None:
            return wrap_outputs(outputs)
        image = fetch_add(job.counters, NEXT_IMAGE, 1)


@inlined
def _are_scores_valid(table: BoxTable, count: int) -> bool:
    valid_mask = ALL_LANES
    for block in range(count_blocks(count)):
        valid_mask &= to_bitmask(features.is_score(load(table.metadata, block)[SCORE]))
    return valid_mask == ALL_LANES


@inlined
def _build_hypotheses(
    layout: Layout, hypotheses: HypothesisTables, options: MergeOptions, size: int, group_count: int
) -> None:
    """Reduce `size` candidates whose leaders are selected, and group the result into objects."""
    count = gather_leaders(layout.candidates, hypotheses, size, group_count)
    reduction = options.radius, options.weight_power, options.iterations
    reduce_hypotheses(layout, hypotheses, count, size - count, *reduction)
    limits = -options.object_iou_threshold, options.object_shrink_factor, options.nested_ioa
    select_leaders(hypotheses.table, layout.tree, layout.scratch, count, *limits)


@entry_point
def suppress_boxes(
    boxes: FloatArray, scores: FloatArray, groups: IntArray, radius: float, shrink_factor: float
) -> IntArray | None:
    """The rows that NMS keeps of one image, or None at an invalid row."""
    size, count, arena = len(scores), 0, new_arena()
    new_layout(arena, size)
    memory, layout, keep = new_block(arena), new_layout(arena, size), np.empty(size + 1, np.int64)
    if size:
        if not build_layout(layout, boxes, scores, groups, 0, size, CORNERS):
            return None
        limits = radius, shrink_factor, USE_METRIC
        select_leaders(layout.candidates, layout.tree, layout.scratch, size, *limits)
    for rank in range(size):
        slot = layout.candidates.slots_by_rank[rank]
        keep[unsigned(count)] = layout.rows_by_slot[slot]
        count += is_leader(layout.candidates, slot)
    keep_alive(memory)
    return wrap_outputs(keep[:count])
