"""Training targets from COCO's matching, for an importance sample of the hypotheses."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics import matching

RANKS_PER_OBJECT = 2.0
"""A swap in a class's ranking moves AP by the true boxes above it over the square of its rank. So
weights fall with that square, beyond this many ranks for each object of the class, and an IoU
threshold is weighted by its true positives."""
ALWAYS_SAMPLED_SCORE = 0.2
"""Hypotheses above this score are always in the sample, since thresholds count them."""


class Targets(NamedTuple):
    """A sample of S hypotheses: all true positives, and the others by their effect on AP."""

    rows: np.ndarray
    sampling_weight: np.ndarray
    """The inverse of the probability of being sampled."""
    weight: np.ndarray
    true_fraction: np.ndarray
    """The weighted fraction of IoU thresholds at which it is a true positive."""
    is_matched: np.ndarray
    """A true positive at IoU 0.5."""
    duplicate: np.ndarray
    """A false positive at IoU 0.5 whose object is already matched."""
    true_boxes: np.ndarray
    """[S, 4 or 5], meaningful where `is_matched`."""


def assign_targets(
    hypotheses: Candidates, ground_truth: Annotations, scores: np.ndarray, rng: np.random.Generator
) -> Targets:
    """Match the hypotheses to the ground truth in the order of these scores."""
    by_score = np.argsort(-scores, kind="stable")
    order = by_score[np.argsort(compute_image_indices(hypotheses.offsets)[by_score], kind="stable")]
    ranked = replace(hypotheses, boxes=hypotheses.boxes[order], labels=hypotheses.labels[order])
    matches = matching.match_detections(ranked, ground_truth)
    is_true = matches.statuses == matching.TRUE_POSITIVE
    is_counted = matches.statuses != matching.IGNORED

    relative_ranks = _compute_relative_ranks(hypotheses.labels, by_score, ground_truth)[order]
    importance = (1 + relative_ranks / RANKS_PER_OBJECT) ** -2
    is_confident = (scores[order] > ALWAYS_SAMPLED_SCORE) & (relative_ranks < 3)
    probability = np.maximum(importance, is_true.any(1) | is_confident)
    sampled = np.flatnonzero(rng.random(len(probability)) < probability)
    is_true, is_counted = is_true[sampled], is_counted[sampled]
    sampling_weight, threshold_weights = 1 / probability[sampled], is_true.sum(0) + 1e-9
    counted, true = is_counted @ threshold_weights, is_true @ threshold_weights
    is_on_object = matches.best_iou[sampled] >= matching.IOU_THRESHOLDS[0]
    return Targets(
        rows=order[sampled],
        sampling_weight=sampling_weight,
        weight=sampling_weight * importance[sampled] * counted / threshold_weights.sum(),
        true_fraction=(true / np.maximum(counted, 1e-9)).clip(max=1),
        is_matched=is_true[:, 0],
        duplicate=is_counted[:, 0] & ~is_true[:, 0] & is_on_object,
        true_boxes=ground_truth.boxes[matches.best_object[sampled]],
    )


def _compute_relative_ranks(
    labels: np.ndarray, by_score: np.ndarray, ground_truth: Annotations
) -> np.ndarray:
    """Each row's rank within its class over all images, divided by the class's true objects."""
    by_class = by_score[np.argsort(labels[by_score], kind="stable")]
    grouped, true = labels[by_class], np.sort(ground_truth.labels[~ground_truth.crowd])
    objects = np.searchsorted(true, grouped, side="right") - np.searchsorted(true, grouped)
    ranks = np.arange(len(labels)) - np.searchsorted(grouped, grouped)
    return (ranks / (objects + 1))[np.argsort(by_class)]
