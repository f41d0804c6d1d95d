"""The parameters of a call with every default resolved, in the form that backends read."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mixnms.class_table import ClassTable
from mixnms.formulas import features, objects
from mixnms.formulas.inputs import CORNERS
from mixnms.scorer import Scorer

MAX_BOXES = 2**24
"""In one call. Up to this, float32 represents every index exactly."""


def compute_radius_at_iou(iou: float) -> float:
    """The distance between two equal boxes that are shifted along one axis to this IoU."""
    return 6 * ((1 - iou) / (1 + iou)) ** 2


def compute_shrink_factor(radius: float) -> float:
    """Boxes within `radius` still intersect when both are shrunk to this fraction of their size.

    So do boxes whose IoU is above the one that has this radius. The margin is for rounding.
    """
    return min(1.0, 1.01 * math.sqrt(radius / 6) + 0.001)


def compute_nms_limits(iou_threshold: float, itemsize: int) -> tuple[float, float]:
    """The radius and shrink factor with which leader selection by negative IoU is NMS.

    torchvision compares a float32 IoU with a float64 threshold. Rounding it down is equivalent.
    """
    limit = np.float32(iou_threshold) if itemsize == 4 else np.float64(iou_threshold)
    if float(limit) > iou_threshold:
        limit = np.nextafter(limit, type(limit)(-1))
    return -float(limit), compute_shrink_factor(compute_radius_at_iou(iou_threshold))


CROSS_CLASS_SHRINK_FACTOR = compute_shrink_factor(compute_radius_at_iou(features.CROSS_CLASS_IOU))


@dataclass(frozen=True, eq=False)
class KernelConfig:
    """`Settings` documents the fields that it shares."""

    shape: str
    gaussian: str
    """With `shape`, keys of `formulas.binding.SHAPES` and `GAUSSIANS`."""
    radius: float
    weight_power: int
    iterations: int
    object_iou_threshold: float
    temperature: float | None
    scorer: Scorer
    alternatives: bool
    nested_ioa: float
    """For `objects.compute_grouping_distance`."""
    class_table: ClassTable
    box_encoding: tuple[float, float] = CORNERS
    """Of the inputs and outputs, as in `formulas.inputs`. Rotated boxes are always raw."""
    max_detections: int = MAX_BOXES

    @cached_property
    def shrink_factor(self) -> float:
        return compute_shrink_factor(self.radius)

    @cached_property
    def object_shrink_factor(self) -> float:
        """`shrink_factor` for grouping hypotheses into objects. A nested box may lie anywhere."""
        if self.nested_ioa != objects.NEVER_NESTED:
            return 1.0
        return compute_shrink_factor(compute_radius_at_iou(self.object_iou_threshold))

    @cached_property
    def overlap_odds_scale(self) -> float:
        """For `features.rescale_overlap`. It is 1 at the default `object_iou_threshold`."""
        threshold = min(max(self.object_iou_threshold, 0.001), 0.999)
        return (1 - threshold) / threshold

    @cached_property
    def weight_matrix(self) -> np.ndarray:
        """[hidden units, network.UNIT_FIELDS] float32."""
        return np.ascontiguousarray(np.array(self.scorer.network.list_columns(), np.float32).T)
