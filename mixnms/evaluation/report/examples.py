"""The images on which two methods differ most, with each one's errors marked."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torchvision.ops import box_iou

from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.experiments.runs import run_detection
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import compute_corners, compute_extents
from mixnms.evaluation.files.image_files import read_photo
from mixnms.evaluation.metrics.matching import (
    FALSE_POSITIVE,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    match_detections,
)

EXAMPLES = 2  # wins, and as many losses, for each detector
WIDTH = 600  # of a panel, in the page's pixels
ASPECT = 4 / 3
MIN_VIEW = 240  # image pixels across a panel, so that a small object keeps its context
MIN_MARK = 30  # pixels of the page across a typical marked error
LETTER_WIDTH, LINE_HEIGHT = 8, 18  # of a caption

MatchStatus = Literal["right", "false", "duplicate", "missed"]


@dataclass(frozen=True)
class BoxMark:
    """A detection, or a true object that was missed."""

    status: MatchStatus
    corners: np.ndarray  # [4, 2]
    label: int
    text: str
    only_here: bool = False  # an error that the other method does not make


@dataclass(frozen=True)
class Panel:
    method: str
    errors: int
    marks: list[BoxMark]  # in the panel's pixels
    captions: list[tuple[BoxMark, float, float]]  # with the x and y of their text


@dataclass(frozen=True)
class Example:
    name: str
    width: float
    height: float
    photo: str | None  # a data URL
    panels: list[Panel]


def find_examples(comparison: Comparison, detector: str, method: str, wins: bool) -> list[Example]:
    """Both methods run at their best setting for F1, since the pictures show a threshold."""
    dataset = comparison.datasets[detector]
    protocol = dataset.resolve_protocol(comparison.protocol)
    names = comparison.baseline, method
    runs, metrics = zip(
        *(comparison.cells[it][detector].find_best_for_f1() for it in names), strict=True
    )
    before, after = (np.array(it.image_errors) for it in metrics)
    margins = before - after if wins else after - before
    # Of equal margins, the image with fewer errors is easier to read.
    ranked = np.lexsort((before + after, -margins))
    examples = []
    for position in ranked[: min(EXAMPLES, (margins > 0).sum())]:
        image = dataset.select([dataset.ground_truth.image_ids[position]])
        detections = [run_detection(run, image, protocol.max_detections)[0] for run in runs]
        counted = [it.best_of_each_class(protocol.max_detections) for it in detections]
        first, second = (
            _build_marks(it.above(protocol.score_thresholds[0]), image.ground_truth)
            for it in counted
        )
        sides = [_flag_unique_errors(first, second), _flag_unique_errors(second, first)]
        examples.append(_build_example(image.ground_truth, names, sides))
    return examples


def _build_marks(detections: Candidates, ground_truth: Annotations) -> list[BoxMark]:
    """Matched at IoU 0.5. A box in a crowd region is neither right nor wrong, and is not drawn."""
    matches = match_detections(detections, ground_truth)
    names = {label: name or str(label) for label, name in ground_truth.class_names.items()}
    marks = []
    for row, corners in enumerate(compute_corners(detections.boxes)):
        verdict, label = matches.statuses[row, 0], int(detections.labels[row])
        if verdict in (TRUE_POSITIVE, FALSE_POSITIVE):
            error: MatchStatus = (
                "duplicate" if matches.best_iou[row] >= IOU_THRESHOLDS[0] else "false"
            )
            text = f"{names[label]} {detections.scores[row]:.2f}"
            marks.append(
                BoxMark("right" if verdict == TRUE_POSITIVE else error, corners, label, text)
            )
    missed = ~ground_truth.crowd & ~matches.matched_ground_truth
    for corners, label in zip(
        compute_corners(ground_truth.boxes[missed]), ground_truth.labels[missed], strict=True
    ):
        marks.append(BoxMark("missed", corners, int(label), names[label]))
    return marks


def _flag_unique_errors(marks: list[BoxMark], others: list[BoxMark]) -> list[BoxMark]:
    """`marks`, with `only_here` set on each error that has no counterpart among `others`."""
    ious = box_iou(*(torch.from_numpy(_compute_extents(side)) for side in (marks, others))).numpy()
    unpaired, contrasted = set(range(len(others))), []
    for mark, overlaps in zip(marks, ious, strict=True):
        # A missed object is the very same box on both sides.
        needed = 0.999 if mark.status == "missed" else IOU_THRESHOLDS[0]
        alike = [
            row
            for row in unpaired
            if (others[row].status, others[row].label) == (mark.status, mark.label)
            and overlaps[row] >= needed
        ]
        if alike:
            unpaired.remove(max(alike, key=overlaps.__getitem__))
        contrasted.append(replace(mark, only_here=mark.status != "right" and not alike))
    return contrasted


def _compute_extents(marks: list[BoxMark]) -> np.ndarray:
    corners = np.reshape([mark.corners for mark in marks], (-1, 4, 2)).astype(np.float64)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def _build_example(
    ground_truth: Annotations, methods: tuple[str, str], sides: list[list[BoxMark]]
) -> Example:
    name = ground_truth.file_names[0] or f"image {ground_truth.image_ids[0]}"
    marks = [mark for side in sides for mark in side]
    path = _find_image_path(ground_truth.photos, name)
    photo = None if path is None else read_photo(path)
    boxes = np.vstack([compute_extents(ground_truth.boxes).reshape(-1, 4), _compute_extents(marks)])
    image_size = np.array(photo.size) if photo else boxes[:, 2:].max(axis=0).clip(1)
    start, size = _compute_viewport(
        _compute_extents([mark for mark in marks if mark.only_here] or marks), image_size
    )
    scale = min(WIDTH / size[0], WIDTH / size[1])
    width, height = (size * scale).round().clip(1).astype(int).tolist()
    url = None
    if photo:
        buffer = io.BytesIO()
        crop = photo.resize((width, height), box=(*start, *(start + size)))
        crop.save(buffer, "JPEG", quality=88)
        url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    panels = []
    for method, side in zip(methods, sides, strict=True):
        side = [replace(mark, corners=(mark.corners - start) * scale) for mark in side]
        side.sort(key=lambda mark: mark.only_here)
        errors = sum(mark.status != "right" for mark in side)
        panels.append(Panel(method, errors, side, _place_captions(side, width, height)))
    return Example(name, width, height, url, panels)


def _compute_viewport(extents: np.ndarray, image_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The top left corner and the size of a part of the image that shows `extents`.

    If they lie so far apart that they would be tiny, it shows the largest group of them.
    """
    centres = (extents[:, :2] + extents[:, 2:]) / 2
    radius = np.median(extents[:, 2:] - extents[:, :2]) * WIDTH / MIN_MARK / 2
    near = (np.abs(centres[:, None] - centres) <= radius).all(axis=2)
    extents = extents[near[near.sum(axis=1).argmax()]]
    low, high = extents[:, :2].min(axis=0), extents[:, 2:].max(axis=0)
    width = max(MIN_VIEW, *(1.4 * (high - low) * [1, ASPECT]))
    size = np.minimum(np.ceil([width, width / ASPECT]), image_size)
    return np.floor(np.clip((low + high - size) / 2, 0, image_size - size)), size


def _place_captions(
    marks: list[BoxMark], width: int, height: int
) -> list[tuple[BoxMark, float, float]]:
    """Above each box that is `only_here`, kept inside the panel and moved down off the others."""
    placed: list[tuple[BoxMark, float, float]] = []
    spans: list[tuple[float, float, float]] = []
    for mark in (mark for mark in marks if mark.only_here):
        length = LETTER_WIDTH * len(f"{mark.status}: {mark.text}")
        (left, top), (right, bottom) = mark.corners.min(axis=0), mark.corners.max(axis=0)
        if right < 0 or bottom < 0 or left > width:
            continue
        x, y = max(min(left, width - length), 2), max(top - 6, LINE_HEIGHT)
        while any(
            x < end and start < x + length and abs(y - at) < LINE_HEIGHT for start, end, at in spans
        ):
            y += LINE_HEIGHT
        if y < height:
            spans.append((x, x + length, y))
            placed.append((mark, x, y))
    return placed


def _find_image_path(directory: Path | None, name: str) -> Path | None:
    """Names come from the annotations, and must not pull files from elsewhere into the page."""
    if directory is None or Path(name).is_absolute() or ".." in Path(name).parts:
        return None
    return directory / name if (directory / name).is_file() else None
