"""The alternatives to NMS that mixnms is compared with, on one image's NumPy arrays.

The loops are compiled so that a grid of settings takes seconds. Tests hold them to OpenCV's
Soft-NMS, ensemble-boxes' WBF and the papers' matrix formulas.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torchvision
from numba import njit

from mixnms.evaluation.files.candidates import Candidates, ImageCandidates
from mixnms.evaluation.files.geometry import compute_areas, compute_extents, is_rotated
from mixnms.evaluation.metrics.overlap import compute_pair_iou, compute_polygon_iou


class ScoredBoxes(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> ScoredBoxes:
        return ScoredBoxes(self.boxes[rows], self.scores[rows], self.labels[rows])

    def select_best(self, max_detections: int | None) -> ScoredBoxes:
        return self.take(np.argsort(-self.scores, kind="stable")[:max_detections])

    def sort_by_class(self) -> ScoredBoxes:
        """Grouped by label, and by descending score within each."""
        return self.take(np.lexsort((-self.scores, self.labels)))

    @classmethod
    def concatenate(cls, parts: list[ScoredBoxes]) -> ScoredBoxes:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


def compute_nms_indices(image: ScoredBoxes, iou_threshold: float) -> np.ndarray:
    """The rows that torchvision's per-class NMS keeps, by descending score.

    Rotated boxes go by the same rule, with exact polygon IoU.
    """
    if is_rotated(image.boxes):
        return _compute_rotated_nms_indices(image, iou_threshold)
    boxes, scores, labels = map(torch.from_numpy, image)
    return torchvision.ops.batched_nms(boxes, scores, labels, iou_threshold).numpy()


def apply_nms(candidates: Candidates, iou_threshold: float) -> Candidates:
    """What a detector that ends in NMS would have given, on each tile."""
    return candidates.where(compute_nms_mask(candidates, iou_threshold))


def compute_nms_mask(candidates: Candidates, iou_threshold: float) -> np.ndarray:
    """[N] whether NMS on its own image and tile keeps each candidate."""
    kept = np.zeros(len(candidates.scores), bool)
    for start, image in zip(candidates.offsets, candidates, strict=False):
        kept[start + compute_nms_indices_by_tile(image, iou_threshold)] = True
    return kept


def compute_nms_indices_by_tile(image: ImageCandidates, iou_threshold: float) -> np.ndarray:
    groups = image.labels
    if image.tiles is not None:
        pairs = np.column_stack([image.labels, image.tiles])
        groups = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
    return compute_nms_indices(ScoredBoxes(image.boxes, image.scores, groups), iou_threshold)


def _compute_rotated_nms_indices(image: ScoredBoxes, iou_threshold: float) -> np.ndarray:
    extents, areas = compute_extents(image.boxes), compute_areas(image.boxes)
    kept, remaining = [], np.argsort(-image.scores, kind="stable")
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        kept.append(best)
        # Polygons are slow, so first rule out the pairs whose bounding boxes overlap too little.
        starts = np.maximum(extents[remaining, :2], extents[best, :2])
        ends = np.minimum(extents[remaining, 2:], extents[best, 2:])
        smaller = np.minimum(areas[remaining], areas[best])
        max_intersection = np.minimum((ends - starts).clip(0).prod(axis=1), smaller)
        min_union = areas[remaining] + areas[best] - max_intersection
        possible = max_intersection > iou_threshold * min_union
        near = np.flatnonzero(possible & (image.labels[remaining] == image.labels[best]))
        if len(near):
            ious = compute_polygon_iou(image.boxes[remaining[near]], image.boxes[[best]])
            remaining = np.delete(remaining, near[ious > iou_threshold])
    return np.array(kept, np.int64)


def soft_nms(image: ScoredBoxes, *, iou_threshold: float = 0.0, sigma: float = 0.0) -> ScoredBoxes:
    """Soft-NMS (Bodla et al. 2017): Gaussian if `sigma` is given, and linear otherwise."""
    image = image.sort_by_class()
    return image._replace(scores=_compute_soft_scores(*image, iou_threshold, sigma))


def matrix_nms(image: ScoredBoxes, sigma: float) -> ScoredBoxes:
    """Matrix NMS (Wang et al. 2020), with the decay exp(-IoU² / sigma) of Gaussian Soft-NMS."""
    image = image.sort_by_class()
    return image._replace(scores=_compute_matrix_scores(*image, sigma))


def vote_boxes(kept: ScoredBoxes, candidates: ScoredBoxes, iou_threshold: float) -> ScoredBoxes:
    """Box voting (Gidaris and Komodakis 2015): the score-weighted mean of overlapping boxes."""
    return kept._replace(
        boxes=_compute_voted_boxes(kept.boxes, kept.labels, *candidates, iou_threshold)
    )


def weighted_boxes_fusion(
    sources: list[ScoredBoxes], iou_threshold: float, use_max: bool
) -> ScoredBoxes:
    """WBF (Solovyev et al. 2021) with equal weights. A cluster's score is its mean or maximum."""
    image = ScoredBoxes.concatenate(sources).sort_by_class()
    image = image.take((image.boxes[:, 2:] > image.boxes[:, :2]).all(axis=1) & (image.scores > 0))
    boxes, first, sums, sizes = _fuse_clusters(*image, iou_threshold)
    mean = sums / np.maximum(sizes, len(sources))
    return ScoredBoxes(boxes, image.scores[first] if use_max else mean, image.labels[first])


@njit(cache=True, nogil=True)
def _compute_soft_scores(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou_threshold: float, sigma: float
) -> np.ndarray:
    scores, order = scores.copy(), np.arange(len(scores))
    class_ends = np.searchsorted(labels, labels, side="right")
    for done in range(len(scores)):
        best = done
        for index in range(done + 1, class_ends[done]):
            if scores[order[index]] > scores[order[best]]:
                best = index
        order[done], order[best] = order[best], order[done]
        for j in order[done + 1 : class_ends[done]]:
            overlap = compute_pair_iou(boxes, order[done], boxes, j, False)
            if overlap > iou_threshold:
                scores[j] *= np.exp(-overlap * overlap / sigma) if sigma else 1 - overlap
    return scores


@njit(cache=True, nogil=True)
def _compute_matrix_scores(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, sigma: float
) -> np.ndarray:
    scores, suppressed_by = scores.copy(), np.zeros(len(scores))
    class_starts = np.searchsorted(labels, labels)
    for j in range(len(scores)):
        exponent = 0.0
        for i in range(class_starts[j], j):
            overlap = compute_pair_iou(boxes, i, boxes, j, False)
            suppressed_by[j] = max(suppressed_by[j], overlap)
            exponent = max(exponent, overlap**2 - suppressed_by[i] ** 2)
        scores[j] *= np.exp(-exponent / sigma)
    return scores


@njit(cache=True, nogil=True)
def _compute_voted_boxes(
    kept: np.ndarray,
    kept_labels: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    iou_threshold: float,
) -> np.ndarray:
    voted = kept.copy()
    for k in range(len(kept)):
        mass, moment = 0.0, np.zeros(4)
        for i in range(len(boxes)):
            if (
                labels[i] == kept_labels[k]
                and compute_pair_iou(kept, k, boxes, i, False) >= iou_threshold
            ):
                mass += scores[i]
                for edge in range(4):
                    moment[edge] += scores[i] * boxes[i, edge]
        if mass > 0:
            for edge in range(4):
                voted[k, edge] = moment[edge] / mass
    return voted


@njit(cache=True, nogil=True)
def _fuse_clusters(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each cluster's box, first row, sum of scores and size."""
    fused, first = np.zeros_like(boxes), np.zeros(len(boxes), np.int64)
    sums, sizes = np.zeros(len(boxes)), np.zeros(len(boxes))
    count = class_start = 0
    for i in range(len(boxes)):
        if i and labels[i] != labels[i - 1]:
            class_start = count
        cluster, best_iou = count, iou_threshold
        for k in range(class_start, count):
            overlap = compute_pair_iou(fused, k, boxes, i, False)
            if overlap > best_iou:
                cluster, best_iou = k, overlap
        if cluster == count:
            first[count] = i
            count += 1
        sums[cluster] += scores[i]
        sizes[cluster] += 1
        for edge in range(4):
            step = boxes[i, edge] - fused[cluster, edge]
            fused[cluster, edge] += step * (scores[i] / sums[cluster])
    return fused[:count], first[:count], sums[:count], sizes[:count]
