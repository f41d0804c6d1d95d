"""COCO's matching of detections to the ground truth, stored per detection for reuse."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.metrics.overlap import find_overlaps

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2


@dataclass(frozen=True, eq=False)
class DetectionMatches:
    """The match status of N detections.

    Attributes:
        statuses: int8 [N, 10], one of the three constants at each of `IOU_THRESHOLDS`.
        best_iou: [N], the highest IoU with an object of the same class, matched or not.
        best_object: [N], that object's row in the ground truth, or -1.
        matched_ground_truth: bool, whether each row of the ground truth is matched at IoU 0.5.
    """

    statuses: np.ndarray
    best_iou: np.ndarray
    best_object: np.ndarray
    matched_ground_truth: np.ndarray

    @property
    def true_positives(self) -> np.ndarray:
        """bool [N], at IoU 0.5, as is `false_positives`."""
        return self.statuses[:, 0] == TRUE_POSITIVE

    @property
    def false_positives(self) -> np.ndarray:
        return self.statuses[:, 0] == FALSE_POSITIVE


def match_detections(detections: Candidates, ground_truth: Annotations) -> DetectionMatches:
    """Match detections, sorted by descending score in each image, to the same images' objects.

    Both are axis-aligned, or both rotated.
    """
    rows, objects, ious = find_overlaps(detections, ground_truth)
    starts = np.searchsorted(rows, np.arange(len(detections.boxes) + 1))
    return DetectionMatches(*_match_greedily(starts, objects, ious, ground_truth.crowd))


@njit(cache=True, nogil=True)
def _match_greedily(
    starts: np.ndarray, objects: np.ndarray, ious: np.ndarray, crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Detection i overlaps `objects[starts[i]:starts[i + 1]]`, by the same rows of `ious`."""
    count = len(starts) - 1
    statuses = np.full((count, len(IOU_THRESHOLDS)), FALSE_POSITIVE, np.int8)
    best_iou, best_object = np.zeros(count), np.full(count, -1)
    matched = np.zeros((len(crowd), len(IOU_THRESHOLDS)), np.bool_)
    for i in range(count):
        in_crowd = 0.0
        for pair in range(starts[i], starts[i + 1]):
            if crowd[objects[pair]]:
                in_crowd = max(in_crowd, ious[pair])
            elif ious[pair] > best_iou[i]:
                best_iou[i], best_object[i] = ious[pair], objects[pair]
        for t, threshold in enumerate(IOU_THRESHOLDS):
            if max(best_iou[i], in_crowd) < threshold:
                break
            match, match_iou = -1, threshold
            for pair in range(starts[i], starts[i + 1]):
                j = objects[pair]
                if ious[pair] >= match_iou and not crowd[j] and not matched[j, t]:
                    match, match_iou = j, ious[pair]
            if match >= 0:
                matched[match, t] = True
                statuses[i, t] = TRUE_POSITIVE
            elif in_crowd >= threshold:
                statuses[i, t] = IGNORED
    return statuses, best_iou, best_object, matched[:, 0]
