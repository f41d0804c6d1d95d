"""Handle the rows that a backend rejected: sanitize them, drop them, or report the cause.

Real detectors give a few inverted boxes, and scores a rounding step outside [0, 1]. Those are stray
rows. Many inverted boxes, or scores on another scale, are an error in the whole input, and raise
under either `on_invalid`.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from mixnms import arrays
from mixnms.backends import BackendOutput, Batch, InvalidRowsError
from mixnms.conversion.box_formats import BoxFormat
from mixnms.conversion.call_config import CallConfig
from mixnms.formulas import MAX_COORDINATE, inputs
from mixnms.formulas.binding import SHAPES

MAX_STRAY_FRACTION = 0.1
"""Of an image's boxes, those that may be inverted by more than 1% of their largest coordinate."""
MAX_DROPPED_STRAYS = 2
"""With `on_invalid="drop"`, this many are stray rows too, unless they are most of several."""

OutputT = TypeVar("OutputT")
RowNamer = Callable[[str, int], str]
"""From "boxes" or "scores" and a row of a batch, to that row's name in the caller's arguments."""

_NEGATIVE_SIZE_CAUSES = {
    "xyxy": 'has x2 < x1 or y2 < y1: if the boxes are xywh or cxcywh, pass box_format="xywh" or '
    '"cxcywh", or convert them to xyxy. If y points up, swap y1 and y2',
    "xyxyxyxy": "has sides that cross: the corners must go round the box in order",
}


def run_validated(
    step: Callable[[Batch[Any]], OutputT],
    batch: Batch[Any],
    config: CallConfig,
    name_row: RowNamer | None = None,
    any_scores: bool = False,
) -> OutputT:
    """Run a step that returns a `BackendOutput` or rows. After invalid rows, raise or run it again.

    `any_scores` allows scores on any scale, as NMS does.
    """
    try:
        return step(batch)
    except InvalidRowsError:
        pass
    name_row = name_row or partial(_name_batch_row, batch.offsets)
    batch, is_valid = _sanitize_rows(batch, config, name_row, any_scores)
    if is_valid.all():
        return step(batch)
    _log_dropped_rows()
    host_rows = is_valid.nonzero()[0]
    rows = arrays.convert_like(host_rows, batch.scores)
    offsets = batch.offsets and host_rows.searchsorted(batch.offsets).tolist()
    tiles = None if batch.tiles is None else batch.tiles[host_rows]
    output = step(Batch(batch.boxes[rows], batch.scores[rows], batch.labels[rows], offsets, tiles))
    if not isinstance(output, BackendOutput):
        return rows[output]
    assignment = arrays.fill_indices(len(is_valid), -1, rows)
    assignment[rows] = output.assignment
    output.keep, output.assignment = rows[output.keep], assignment
    return output


@cache
def _log_dropped_rows() -> None:
    logging.getLogger("mixnms").warning(
        "mixnms: dropped a box that is inverted or not finite. This is logged once; "
        'on_invalid="raise" names the row'
    )


def _name_batch_row(offsets: list[int] | None, name: str, row: int) -> str:
    if offsets is None:
        return f"{name}: row {row}"
    image = bisect_right(offsets, row) - 1
    return f"{name}_list[{image}]: row {row - offsets[image]}"


@np.errstate(all="ignore")
def _sanitize_rows(
    batch: Batch[Any], config: CallConfig, name_row: RowNamer, any_scores: bool
) -> tuple[Batch[Any], ndarray]:
    """The sanitized batch, and a mask [N] of its valid rows."""
    boxes, scores = arrays.to_array(batch.boxes), arrays.to_array(batch.scores)
    box_format, drops = config.box_format, config.settings.on_invalid == "drop"
    is_valid_score = ~np.isnan(scores) if any_scores else np.isfinite(scores)
    if not any_scores:
        is_off_scale = is_valid_score & (abs(scores - 0.5) > 0.5 + inputs.SCORE_TOLERANCE)
        if is_off_scale.any():
            row = int(is_off_scale.argmax())
            raise ValueError(
                f"{name_row('scores', row)} is {scores[row]:g}, and scores must be in [0, 1]: "
                "apply a sigmoid to logits, or divide percentages by 100"
            )
        scores = np.where(is_valid_score, scores.clip(0, 1), scores)

    offsets = batch.offsets or [0, len(boxes)]
    if (is_wrong := find_format_errors(boxes, box_format, offsets, drops)).any():
        row = int(is_wrong.argmax())
        raise ValueError(f"{name_row('boxes', row)} {_explain_box(boxes[row], box_format)}")
    if not drops and box_format.name != "xyxyxyxy":
        boxes = clamp_negative_sizes(boxes, box_format, offsets)
    is_valid_box = SHAPES[box_format.shape].is_valid(tuple(box_format.to_raw(boxes).T))
    is_valid = is_valid_box & is_valid_score
    if not drops and not is_valid.all():
        row = int(is_valid.argmin())
        cause = f"{name_row('scores', row)} is {scores[row]}: the model may have overflowed"
        if not is_valid_box[row]:
            cause = f"{name_row('boxes', row)} {_explain_box(boxes[row], box_format)}"
        raise ValueError(f'{cause}. on_invalid="drop" leaves out such rows')
    boxes, scores = (arrays.convert_like(values, batch.scores) for values in (boxes, scores))
    return replace(batch, boxes=boxes, scores=scores), is_valid


def find_format_errors(
    boxes: ndarray, box_format: BoxFormat, offsets: list[int], drops: bool = False
) -> ndarray:
    """A mask [N] of the inverted boxes that are too many in their image to be stray rows."""
    raw = box_format.to_raw(boxes)
    width, height = SHAPES[box_format.shape].get_sizes(tuple(raw.T))
    inversion = np.where(np.isfinite(boxes).all(1), -np.minimum(width, height), 0.0)
    row_counts = np.diff(offsets)

    def select_if_more(mask: ndarray, max_counts: ndarray) -> ndarray:
        counts = np.diff(np.append(0, mask.cumsum())[offsets])
        return mask & (counts > max_counts).repeat(row_counts)

    max_strays = np.maximum(MAX_STRAY_FRACTION * row_counts, MAX_DROPPED_STRAYS * drops)
    # Far from the origin every inversion is small beside the coordinates, so an inverted majority
    # is measured by the boxes' own sizes, or by their number.
    is_severe = inversion > 0.25 * np.maximum(abs(width), abs(height))
    return (
        select_if_more(inversion > 0.01 * abs(raw[:, :4]).max(1), max_strays)
        | select_if_more(is_severe, np.maximum(row_counts / 2, drops))
        | select_if_more(inversion > 0, np.maximum(row_counts / 2, 10))
    )


def clamp_negative_sizes(boxes: ndarray, box_format: BoxFormat, offsets: list[int]) -> ndarray:
    """Set the negative sizes of stray rows to 0, so that those boxes overlap nothing."""
    has_size = float(box_format.name != "xyxy")
    is_stray = np.isfinite(boxes).all(1) & ~find_format_errors(boxes, box_format, offsets)
    clamped = boxes.copy()
    fields = inputs.clamp_negative_sizes(tuple(boxes[is_stray, :4].T), has_size)
    clamped[is_stray, :4] = np.stack(fields, 1)
    return clamped


def _explain_box(box: ndarray, box_format: BoxFormat) -> str:
    if not np.isfinite(box).all():
        cause = "is not finite: the model or its decoding may have overflowed"
    elif abs(box).max() > MAX_COORDINATE / 2:
        cause = f"exceeds {MAX_COORDINATE:g}: the model or its decoding may have overflowed"
    else:
        cause = _NEGATIVE_SIZE_CAUSES.get(box_format.name, "has a negative width or height")
    return f"({', '.join(f'{number:.7g}' for number in box.tolist())}) {cause}"
