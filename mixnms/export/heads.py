"""The one decoder of raw detection heads, for `export`, `dump`, `compare` and Ultralytics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixnms import arrays

LAYOUTS = {
    "yolov8": "[batch, 4 + classes, anchors]",
    "yolov5": "[batch, anchors, 5 + classes] with objectness, also YOLOv6 and v7",
    "yolox": "the same on YOLOX's grid",
    "nms-free": "[batch, rows, 6] of xyxy, score and label",
}
TASKS = ("detect", "segment", "pose", "obb")
"""The Ultralytics tasks that have boxes."""
ANGLE_SCALE = -180 / math.pi
"""From Ultralytics' clockwise radians to the counter-clockwise degrees of cxcywhr."""
STRIDES = (8, 16, 32)


class HeadSpec(NamedTuple):
    """How to read a raw head. Columns after the class scores are extras."""

    layout: str
    """A key of `LAYOUTS`."""
    class_count: int | None
    """None means that there are no extras, or for "nms-free" that the labels give the count."""
    is_rotated: bool = False
    """If so, the last extra is the angle."""
    grid: Tensor | None = None
    """From `build_yolox_grid`, if the boxes are offsets from their cells."""

    @property
    def box_format(self) -> str:
        if self.is_rotated:
            return "cxcywhr"
        return "xyxy" if self.layout == "nms-free" else "cxcywh"

    @property
    def anchor_axis(self) -> int:
        return 2 if self.layout == "yolov8" else 1


class DecodedHead(NamedTuple):
    """Arrays or tensors, as the raw head was."""

    boxes: Any
    """[B, A, 4 or 5] in `HeadSpec.box_format`."""
    class_scores: Any
    """[B, A, C]"""
    extras: Any
    """[B, A, E] mask coefficients, keypoints, or the angle in radians."""


def decode_head(raw: Any, spec: HeadSpec) -> DecodedHead:
    """Split a raw head, given as an array or a tensor. Fields are views where possible."""
    xp, count = arrays.get_namespace(raw), spec.class_count
    rows = raw.swapaxes(1, 2) if spec.anchor_axis == 2 else raw
    boxes = rows[..., :4]
    if spec.layout == "nms-free":
        labels, extras = rows[..., 5:6].round(), rows[..., 6:]
        count = count or 1 + int(max(labels.ravel().tolist(), default=0))
        class_scores = rows[..., 4:5] * (labels == arrays.make_range(count, rows))
    else:
        start = 4 if spec.layout == "yolov8" else 5
        stop = start + count if count else rows.shape[2]
        class_scores, extras = rows[..., start:stop], rows[..., stop:]
        if start == 5:
            class_scores = rows[..., 4:5] * class_scores
    if spec.grid is not None:
        cells, strides = spec.grid[..., :2], spec.grid[..., 2:]
        boxes = xp.concatenate([boxes[..., :2] + cells, xp.exp(boxes[..., 2:])], axis=2) * strides
    if spec.is_rotated:
        boxes = xp.concatenate([boxes, extras[..., -1:] * ANGLE_SCALE], axis=2)
    return DecodedHead(boxes, class_scores, extras)


def is_nms_free(shape: Sequence[int | str], end2end: bool) -> bool:
    """Whether an Ultralytics head of this shape holds rows [B, A, 6 + E].

    `end2end` is the model's flag, which some releases leave out of an export's metadata.
    """
    return end2end or shape[-1] == 6


def build_yolox_grid(height: int, width: int, strides: Sequence[int] = STRIDES) -> Tensor:
    """[A, 3] each anchor's cell (x, y) and stride, for an input of this size."""
    levels = [
        torch.cartesian_prod(
            torch.tensor([stride]), torch.arange(height // stride), torch.arange(width // stride)
        )
        for stride in strides
    ]
    return torch.cat(levels).flip(1).float()
