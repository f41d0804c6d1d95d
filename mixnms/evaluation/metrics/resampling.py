"""COCO AP with a weight for each image, for subsets and the bootstrap without rematching."""

import numpy as np
from numba import njit

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    DetectionMatches,
)

RECALL_LEVELS = np.linspace(0, 1, 101)


class WeightedAp:
    """Ranks the detections once, then gives AP in percent for any count of each image."""

    def __init__(
        self, detections: Candidates, ground_truth: Annotations, matches: DetectionMatches
    ) -> None:
        ranked = np.lexsort((-detections.scores, detections.labels))
        labels = detections.labels[ranked]
        classes, self._object_class = np.unique(
            ground_truth.labels[~ground_truth.crowd], return_inverse=True
        )
        self._object_image = compute_image_indices(ground_truth.offsets)[~ground_truth.crowd]
        self._image = compute_image_indices(detections.offsets)[ranked]
        self._image_count = len(ground_truth)
        self._class_starts = np.searchsorted(labels, classes)
        # Most detections are false at every threshold, and only add to a running total.
        self._hits = np.flatnonzero((matches.statuses != FALSE_POSITIVE).any(axis=1)[ranked])
        self._statuses = np.ascontiguousarray(matches.statuses[ranked[self._hits]].T)
        self._hit_starts = np.searchsorted(labels[self._hits], classes)
        self._hit_ends = np.searchsorted(labels[self._hits], classes, side="right")

    def __call__(self, image_counts: np.ndarray) -> float | None:
        """None when the counted images hold no object."""
        objects = np.bincount(self._object_class, weights=image_counts[self._object_image])
        if not objects.any():
            return None
        return 100 * _compute_mean_precision(
            image_counts.astype(np.int64)[self._image],
            objects,
            self._class_starts,
            self._hits,
            self._statuses,
            self._hit_starts,
            self._hit_ends,
        )

    def compute_bootstrap(self, resamples: int, seed: int) -> list[float | None]:
        """AP on resampled images. One seed draws the same images for every method."""
        rng = np.random.default_rng(seed)
        count = self._image_count
        draws = (rng.integers(count, size=count) for _ in range(resamples))
        return [self(np.bincount(drawn, minlength=count)) for drawn in draws]


@njit(cache=True, nogil=True)
def _compute_mean_precision(
    weights: np.ndarray,
    objects: np.ndarray,
    class_starts: np.ndarray,
    hits: np.ndarray,
    statuses: np.ndarray,
    hit_starts: np.ndarray,
    hit_ends: np.ndarray,
) -> float:
    cumulative = np.zeros(len(weights) + 1, np.int64)
    for row in range(len(weights)):
        cumulative[row + 1] = cumulative[row] + weights[row]
    recall, precision = np.empty(len(hits)), np.empty(len(hits))
    total = 0.0
    for c in np.flatnonzero(objects):
        for t in range(len(statuses)):
            true_count = ignored = points = 0
            for hit in range(hit_starts[c], hit_ends[c]):
                row = hits[hit]
                if statuses[t, hit] == IGNORED:
                    ignored += weights[row]
                elif statuses[t, hit] == TRUE_POSITIVE and weights[row]:
                    true_count += weights[row]
                    recall[points] = true_count / objects[c]
                    precision[points] = true_count / (
                        cumulative[row + 1] - cumulative[class_starts[c]] - ignored
                    )
                    points += 1
            best = 0.0
            for level in RECALL_LEVELS[::-1]:
                while points and recall[points - 1] >= level:
                    points -= 1
                    best = max(best, precision[points])
                total += best
    return total / (np.count_nonzero(objects) * len(statuses) * len(RECALL_LEVELS))
