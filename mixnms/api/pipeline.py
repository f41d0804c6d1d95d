"""The call path: convert the inputs, run one backend, build the results."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from mixnms import arrays
from mixnms.backends import BackendOutput, InvalidRowsError
from mixnms.checks import check_fraction
from mixnms.class_table import OFFSETS, THRESHOLD
from mixnms.conversion.call_config import CallConfig
from mixnms.conversion.inputs import ImageInputs, InputSpec, UserInput, read_image, read_images
from mixnms.conversion.outputs import build_result, build_results, convert_indices
from mixnms.conversion.validation import run_validated
from mixnms.formulas import calibration
from mixnms.formulas.binding import SHAPES
from mixnms.result import Result


def merge_image(
    boxes: UserInput, scores: UserInput, labels: UserInput, config: CallConfig
) -> Result[Any]:
    batch, spec, backend = read_image(boxes, scores, labels, config)
    try:  # `run_validated` alone would be one more call, which costs 3% of a small image's time
        output = backend.merge(batch)
    except InvalidRowsError:
        output = None
    return build_result(output or run_validated(backend.merge, batch, config), spec)


def merge_images(images: list[ImageInputs], config: CallConfig) -> list[Result[Any]]:
    batch, spec, backend = read_images(images, config)
    return build_results(run_validated(backend.merge, batch, config), spec, batch.offsets)


def suppress_image(
    boxes: UserInput, scores: UserInput, labels: UserInput, iou_threshold: Any, config: CallConfig
) -> Any:
    if type(iou_threshold) is not float or not 0.0 <= iou_threshold <= 1.0:
        iou_threshold = iou_threshold.item() if arrays.is_tensor(iou_threshold) else iou_threshold
        check_fraction("iou_threshold", iou_threshold)
    batch, spec, backend = read_image(boxes, scores, labels, config)
    try:  # as in `merge_image`
        keep = backend.suppress(batch, float(iou_threshold))
    except InvalidRowsError:
        keep = None
    if keep is None:
        suppress = partial(backend.suppress, iou_threshold=float(iou_threshold))
        keep = run_validated(suppress, batch, config, any_scores=True)
    return convert_indices(keep, spec)


def filter_outputs(
    output: BackendOutput[ndarray], spec: InputSpec, config: CallConfig
) -> BackendOutput[ndarray]:
    """A backend's last step, for one image's raw outputs that were computed outside a backend.

    It calibrates them, sorts them again, and applies the score thresholds and `max_detections`.
    """
    kernel_config = config.get_kernel_config(spec.narrow_score_dtype)
    table, fitted = kernel_config.class_table, kernel_config.scorer.calibration
    if not (fitted or config.score_threshold) and len(output.keep) <= kernel_config.max_detections:
        return output
    class_values = table.get_values(output.labels, output.scores).T
    if fitted:
        shape, boxes = SHAPES[kernel_config.shape], tuple(output.boxes.T)
        shifts, scores, stds = calibration.calibrate_output(
            shape.get_sizes(boxes),
            output.scores,
            tuple(output.std.T),
            tuple(class_values[OFFSETS:]),
            fitted.list_parameters(),
        )
        shifted = np.stack(shape.shift_edges(boxes, shifts), 1)
        output = replace(output, boxes=shifted, scores=scores, std=np.stack(stds, 1))
    rows = arrays.argsort_descending(output.scores)
    rows = rows[(output.scores >= class_values[THRESHOLD])[rows]][: kernel_config.max_detections]
    assignment = arrays.invert_indices(rows, len(output.keep))[output.assignment]
    fields = output.boxes, output.scores, output.labels, output.keep
    boxes, scores, labels, keep = (field.take(rows, 0) for field in fields)
    std = output.std.take(rows, 0)
    return BackendOutput(boxes, scores, labels, keep, assignment, std, [len(rows)])
