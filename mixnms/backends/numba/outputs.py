"""The last steps of the merge kernel: calibrate, filter and sort the hypotheses, and write them."""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.reduction import HypothesisTables
from mixnms.backends.numba.scoring import IS_ALTERNATIVE_RETURNED, NEW_SCORE, ScoreTables
from mixnms.backends.numba.seeding import LEADER, is_leader
from mixnms.backends.numba.simd.decorators import allocating, inlined, subroutine
from mixnms.backends.numba.simd.storage import (
    Table,
    as_index,
    get,
    get_array_row,
    put,
    set_array_row,
    unsigned,
)
from mixnms.backends.numba.sorting import compute_descending_key, sort_by_keys
from mixnms.backends.numba.spatial_sort import FloatArray, IntArray, Layout
from mixnms.backends.numba.variant import RAW_FIELDS, float_dtype, shape
from mixnms.class_table import CLASS_FIELDS, OFFSETS, THRESHOLD
from mixnms.formulas import Value, Values, calibration, inputs
from mixnms.formulas.calibration import PARAMETERS

OutputArrays = tuple[FloatArray, FloatArray, IntArray, IntArray, IntArray, FloatArray]
"""The boxes, scores, labels, keep, assignment and std of a `BackendOutput`."""


class OutputOptions(NamedTuple):
    box_encoding: tuple[float, float]
    alternatives: bool
    max_detections: int
    class_labels: IntArray
    class_values: FloatArray
    """With `class_labels`, the arrays of a `ClassTable`."""
    calibration: FloatArray
    """One row of `Calibration.list_parameters`, or no row."""


@allocating
def new_outputs(capacity: int, row_count: int) -> OutputArrays:
    return (
        np.empty((capacity, RAW_FIELDS), float_dtype),
        np.empty(capacity, float_dtype),
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
        np.empty(row_count, np.int64),
        np.empty((capacity, 4), float_dtype),
    )


@inlined
def _find_class_row(listed_labels: IntArray, label: int) -> int:
    """`ClassTable.find_rows` for one label, by binary search without a branch to mispredict."""
    row, count = 0, len(listed_labels)
    while count > 1:
        half = count >> 1
        row, count = row + half * (listed_labels[unsigned(row + half)] <= label), count - half
    return row if listed_labels[unsigned(row)] == label else len(listed_labels)


def _calibrate_row(
    box: Values, score: Value, stds: Values, class_values: Values, parameters: Values
) -> tuple[Values, Values, Values]:
    shifts, score, stds = calibration.calibrate_output(
        shape.get_sizes(box), score, stds, class_values[OFFSETS:], parameters
    )
    return shape.shift_edges(box, shifts), (score,), stds


@subroutine
def _calibrate_hypothesis(
    boxes: Table, scored: ScoreTables, hypothesis: int, class_values: Values, parameters: FloatArray
) -> None:
    box, score, stds = _calibrate_row(
        get(boxes, hypothesis),
        get(scored.results, hypothesis)[NEW_SCORE],
        get(scored.stds, hypothesis),
        class_values,
        get_array_row(parameters, 0, PARAMETERS),
    )
    put(boxes, hypothesis, box)
    put(scored.results, hypothesis, score)
    put(scored.stds, hypothesis, stds)


@inlined
def select_outputs(
    layout: Layout,
    hypotheses: HypothesisTables,
    scored: ScoreTables,
    count: int,
    labels: IntArray,
    start: int,
    options: OutputOptions,
    selects_all: bool,
) -> int:
    """List the outputs among `count` hypotheses in `layout.scratch`, by descending score.

    The image's rows of `labels` begin at `start`. Returns the number of outputs.
    """
    table, output_count, class_row = hypotheses.table, 0, 0
    for rank in range(count):
        hypothesis = layout.scratch[output_count] = table.slots_by_rank[rank]
        if len(options.class_labels):
            row = start + layout.rows_by_slot[hypotheses.leader_slots[hypothesis]]
            class_row = _find_class_row(options.class_labels, labels[unsigned(row)])
        class_values = get_array_row(options.class_values, class_row, CLASS_FIELDS)
        if len(options.calibration):
            _calibrate_hypothesis(
                table.boxes, scored, hypothesis, class_values, options.calibration
            )
        result = get(scored.results, hypothesis)
        layout.sorter.keys[output_count] = compute_descending_key(result[NEW_SCORE])
        is_returned = options.alternatives & (result[IS_ALTERNATIVE_RETURNED] > 0)
        is_output = is_leader(table, hypothesis) | is_returned | selects_all
        nearest_object = as_index(get(table.nearest_leaders, hypothesis)[LEADER])
        scored.representatives[hypothesis] = hypothesis if is_output else nearest_object
        output_count += is_output & (result[NEW_SCORE] >= class_values[THRESHOLD])
    sort_by_keys(layout.sorter, layout.scratch, output_count)
    return output_count if output_count < options.max_detections else options.max_detections


def _get_raw_fields(box: Values) -> Values:
    return box[:RAW_FIELDS]


@inlined
def write_outputs(
    layout: Layout,
    hypotheses: HypothesisTables,
    scored: ScoreTables,
    count: int,
    input_boxes: FloatArray,
    input_labels: IntArray,
    encoding: Values,
    input_span: tuple[int, int],
    output_span: tuple[int, int],
    outputs: OutputArrays,
) -> None:
    """Write the hypotheses that `select_outputs` listed. A span is a first row and a row count."""
    boxes, scores, labels, keep, assignment, stds = outputs
    (start, size), (first_output, output_count) = input_span, output_span
    outputs_by_hypothesis = layout.second_scratch
    for hypothesis in range(count):
        outputs_by_hypothesis[hypothesis] = -1
    for index in range(output_count):
        hypothesis, output = layout.scratch[index], first_output + index
        leader = start + layout.rows_by_slot[hypotheses.leader_slots[hypothesis]]
        outputs_by_hypothesis[hypothesis] = index
        set_array_row(boxes, output, _get_raw_fields(get(hypotheses.table.boxes, hypothesis)))
        if encoding[1]:
            merged, encoded = get_array_row(boxes, output, 4), get_array_row(input_boxes, leader, 4)
            set_array_row(boxes, output, inputs.encode_box(merged, encoded, encoding))
        set_array_row(stds, output, get(scored.stds, hypothesis))
        scores[unsigned(output)] = get(scored.results, hypothesis)[NEW_SCORE]
        keep[unsigned(output)], labels[unsigned(output)] = leader, input_labels[unsigned(leader)]
    for row in range(size):
        hypothesis = hypotheses.by_slot[layout.slots_by_row[row]]
        assignment[unsigned(start + row)] = outputs_by_hypothesis[
            scored.representatives[hypothesis]
        ]
