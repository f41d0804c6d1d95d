"""The metrics of a set of detections: COCO's, and those at a score threshold."""

from typing import Annotated

import msgspec
import numpy as np

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics.coco import Evaluator, compute_coco_metrics
from mixnms.evaluation.metrics.matching import IOU_THRESHOLDS, DetectionMatches, match_detections
from mixnms.evaluation.metrics.resampling import WeightedAp

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]

CROWDED_OBJECTS = 10


class MetricConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How detections are scored."""

    max_detections: Annotated[int, msgspec.Meta(ge=1)] = 100
    score_thresholds: Annotated[tuple[Fraction, ...], msgspec.Meta(min_length=1)] = (0.25, 0.1)
    resamples: Annotated[int, msgspec.Meta(ge=0, le=100_000)] = 1000
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    evaluator: Evaluator = "hotcoco"


class ThresholdMetrics(msgspec.Struct, frozen=True):
    """The boxes above one score, matched at IoU 0.5."""

    score: float
    boxes: int
    f1: float
    duplicates: float  # percent of the boxes: false positives on an object of their class
    count_error: float  # mean over images of |boxes - objects|, summed over classes


class Metrics(msgspec.Struct, frozen=True):
    """Rates are in percent, and None where no object counts towards them."""

    images: int
    ap: float
    coco: dict[str, float | None]
    at_thresholds: list[ThresholdMetrics]
    crowded_images: int
    crowded_ap: float | None
    capped_images: int  # with `max_detections` detections or more
    confidently_capped_images: int  # and all of them pass the first score threshold
    overfull_images: int  # with more objects than `max_detections`
    precision: list[list[float]]  # [10 IoU thresholds, 101 recall levels], mean over classes
    image_errors: list[float]  # false negatives and positives at IoU 0.5 and the first threshold
    resampled_ap: list[float | None]


def compute_metrics(
    detections: Candidates, ground_truth: Annotations, config: MetricConfig
) -> Metrics:
    """Score detections against the ground truth of the same images, in the same order."""
    if ground_truth.crowd.all():
        raise ValueError("the annotations have no object on the images to be scored")
    limit, threshold = config.max_detections, config.score_thresholds[0]
    detections = detections.best_of_each_class(limit)
    matches = match_detections(detections, ground_truth)
    weighted_ap = WeightedAp(detections, ground_truth, matches)
    coco, precision = compute_coco_metrics(detections, ground_truth, limit, config.evaluator)
    objects = _sum_per_image(ground_truth.offsets, ~ground_truth.crowd)
    crowded = _find_crowded_images(ground_truth)
    confident = detections.scores > threshold
    confident_counts = _sum_per_image(detections.offsets, confident)
    # A true positive removes a false negative, and a false positive adds an error.
    errors = 1.0 * matches.false_positives - matches.true_positives
    return Metrics(
        images=len(ground_truth),
        ap=coco["AP"] or 0.0,
        coco=coco,
        at_thresholds=[
            _compute_threshold_metrics(detections, ground_truth, matches, score)
            for score in config.score_thresholds
        ],
        crowded_images=int(crowded.sum()),
        crowded_ap=weighted_ap(crowded),
        capped_images=int((np.diff(detections.offsets) >= limit).sum()),
        confidently_capped_images=int((confident_counts >= limit).sum()),
        overfull_images=int((objects > limit).sum()),
        precision=precision.round(2).tolist(),
        image_errors=(objects + _sum_per_image(detections.offsets, errors * confident)).tolist(),
        resampled_ap=weighted_ap.compute_bootstrap(config.resamples, config.seed),
    )


def _find_crowded_images(ground_truth: Annotations) -> np.ndarray:
    """Whether each image has `CROWDED_OBJECTS` or more objects of one class."""
    objects = _stack_image_and_label(ground_truth)[~ground_truth.crowd]
    pairs, counts = np.unique(objects, axis=0, return_counts=True)
    return np.isin(np.arange(len(ground_truth)), pairs[counts >= CROWDED_OBJECTS, 0])


def _stack_image_and_label(rows: Candidates | Annotations) -> np.ndarray:
    return np.column_stack([compute_image_indices(rows.offsets), rows.labels])


def _sum_per_image(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(compute_image_indices(offsets), weights=values, minlength=len(offsets) - 1)


def _compute_threshold_metrics(
    detections: Candidates, ground_truth: Annotations, matches: DetectionMatches, score: float
) -> ThresholdMetrics:
    above = detections.scores > score
    true_positives = above & matches.true_positives
    false_positives = above & matches.false_positives
    duplicates = false_positives & (matches.best_iou >= IOU_THRESHOLDS[0])
    detected = _stack_image_and_label(detections)[true_positives | false_positives]
    expected = _stack_image_and_label(ground_truth)[~ground_truth.crowd]
    _, pair = np.unique(np.vstack([detected, expected]), axis=0, return_inverse=True)
    surplus = np.bincount(pair.ravel(), weights=np.repeat([1, -1], [len(detected), len(expected)]))
    return ThresholdMetrics(
        score=score,
        boxes=int(above.sum()),
        f1=float(200 * true_positives.sum() / (len(detected) + len(expected))),
        duplicates=float(100 * duplicates.sum() / max(above.sum(), 1)),
        count_error=float(np.abs(surplus).sum() / len(ground_truth)),
    )
