"""The interface that `dump` requires of a detector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from PIL.Image import Image
from torch import Tensor

DetectorOutput = tuple[Tensor, Tensor, Tensor]
"""Boxes in the image's pixels ([N, 4] xyxy, or [N, 5] cxcywhr if rotated), scores and labels."""


class Detector(Protocol):
    """`dump` needs only `class_names` and the call. The attributes are for `mixnms compare`."""

    attachable: bool
    """Whether `mixnms.attach` takes the model."""
    nms_iou_threshold: float
    """Of the NMS that the model's framework applies by default."""
    multi_label: bool
    """Whether that framework's predictions give one box several classes."""

    @property
    def class_names(self) -> Mapping[int, str] | None:
        """Names by label, which match the classes to those of any annotations."""

    def __call__(self, image: Image, score_threshold: float, /) -> DetectorOutput:
        """Every (box, class) of an RGB image that scores above `score_threshold`, without NMS."""


def select_above_threshold(boxes: Tensor, class_scores: Tensor, threshold: float) -> DetectorOutput:
    """From boxes [A, 4] and scores [A, C] to one row for each (box, class) above `threshold`."""
    anchors, labels = torch.where(class_scores > threshold)
    return boxes[anchors], class_scores[anchors, labels], labels


def get_class_names(categories: Sequence[str]) -> dict[int, str]:
    """torchvision's categories by label, without the background and the gaps in COCO's ids."""
    return {label: name for label, name in enumerate(categories) if label and name != "N/A"}
