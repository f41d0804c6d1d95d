"""Fit a `Calibration`: ridge regressions of the edge errors and the logit, then the error bars."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import to_bboxes
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics import matching
from mixnms.evaluation.training.model import compute_std_scale, round_weights
from mixnms.evaluation.training.samples import MIN_STD_SCORE, compute_edge_errors
from mixnms.formulas.calibration import compute_log_aspect, standardize_inputs
from mixnms.formulas.features import compute_logit
from mixnms.scorer import Calibration

MIN_SCORE = 0.1
"""Lower-scoring detections are left out of the fit."""
CAUCHY_SCALE = 0.05
"""In box sizes. Larger edge errors are down-weighted as outliers."""
# Ridge penalties, in units of detections: of the bias, aspect, aspect², logit and each label.
EDGE_PENALTIES, LOGIT_PENALTIES = (10, 15, 60, 15, 15), (0.1, 3, 3, 0.1, 10)
MIN_INPUT_STD = 0.01
EDGE_ITERATIONS, LOGIT_ITERATIONS = 8, 100


class CalibrationSamples(NamedTuple):
    """N detections of an uncalibrated scorer, matched to the ground truth."""

    image_ids: np.ndarray
    sizes: np.ndarray  # [N, 2]
    scores: np.ndarray
    labels: np.ndarray
    is_matched: np.ndarray
    errors: np.ndarray  # [N, 4] true edge minus detected edge, in box sizes, where `is_matched`
    stds: np.ndarray  # [N, 4] in box sizes

    def select_rows(self, mask: np.ndarray) -> "CalibrationSamples":
        return CalibrationSamples(*(field[mask] for field in self))


def collect_samples(
    detections: Candidates, stds: np.ndarray, ground_truth: Annotations
) -> CalibrationSamples:
    """Match detections, which are sorted by descending score within each image."""
    is_used = (detections.scores > MIN_SCORE) & (to_bboxes(detections.boxes)[:, 2:4] > 0).all(1)
    detections = detections.where(is_used)
    matches = matching.match_detections(detections, ground_truth)
    is_matched = matches.statuses[:, 0] == matching.TRUE_POSITIVE
    sizes, errors = to_bboxes(detections.boxes)[:, 2:4], np.zeros((len(is_matched), 4))
    true_boxes = ground_truth.boxes[matches.best_object[is_matched]]
    errors[is_matched] = compute_edge_errors(detections.boxes[is_matched], true_boxes)
    image_ids = ground_truth.image_ids[compute_image_indices(detections.offsets)]
    fields = detections.scores, detections.labels, is_matched, errors
    samples = CalibrationSamples(image_ids, sizes, *fields, stds[is_used] / np.tile(sizes, 2))
    return samples.select_rows(matches.statuses[:, 0] != matching.IGNORED)


def fit_calibration(
    samples: CalibrationSamples, labels: Collection[int], fits_scores: bool = True
) -> Calibration | None:
    """Fit a calibration with offsets for those of `labels` that occur. None without any match."""
    matched = samples.select_rows(samples.is_matched)
    if not len(matched.scores):
        return None
    labels = sorted(set(labels).intersection(matched.labels.tolist()))
    inputs = np.array([compute_log_aspect(tuple(matched.sizes.T)), compute_logit(matched.scores)])
    scaling = round_weights(np.column_stack([inputs.mean(1), inputs.std(1) + MIN_INPUT_STD]))
    design = _build_design_matrix(samples, scaling, labels)
    edge_weights = _fit_edge_weights(design[samples.is_matched], matched.errors)
    shifts = design @ edge_weights
    logit_weights = _fit_logit_weights(design, samples, shifts) if fits_scores else 0 * design[0]
    weights = np.column_stack([edge_weights, logit_weights])
    bias, aspect, aspect_squared, logit, *offsets = map(round_weights, weights)
    is_visible = samples.is_matched & (samples.scores > MIN_STD_SCORE)
    ratios = (np.abs(samples.errors - shifts) / samples.stds)[is_visible]
    std_scale = round_weights(np.array([compute_std_scale(edge) for edge in ratios.T]))
    label_offsets: dict = dict(zip(labels, offsets, strict=True))
    return Calibration(bias, label_offsets, aspect, aspect_squared, logit, *scaling, std_scale)  # type: ignore[call-arg, arg-type]


def compute_loss_reduction(samples: CalibrationSamples, calibration: Calibration) -> np.ndarray:
    """[N] how much `calibration` lowers the Cauchy loss of each detection's edges."""
    offsets = calibration.label_offsets
    terms = calibration.aspect_weights, calibration.aspect_squared_weights
    weights = np.array([calibration.bias, *terms, calibration.logit_weights, *offsets.values()])
    shifts = _build_design_matrix(samples, calibration.list_parameters(), offsets) @ weights[:, :4]
    before, after = np.log1p(np.square([samples.errors, samples.errors - shifts]) / CAUCHY_SCALE**2)
    return (before - after).sum(axis=1) * samples.is_matched


def _build_design_matrix(
    samples: CalibrationSamples, scaling: Collection[float], labels: Collection[object]
) -> np.ndarray:
    aspect, logit = standardize_inputs(tuple(samples.sizes.T), samples.scores, tuple(scaling))
    one_hot = samples.labels[:, None] == np.array([*labels])
    return np.column_stack([np.ones(len(aspect)), aspect, aspect**2, logit, one_hot])


def _build_penalty_matrix(penalties: tuple[float, ...], design: np.ndarray) -> np.ndarray:
    return np.diag([*penalties[:4], *penalties[4:] * (design.shape[1] - 4)])


def _fit_edge_weights(design: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """[columns, 4] minimizing the Cauchy loss, by iteratively reweighted least squares."""
    penalty, weights = _build_penalty_matrix(EDGE_PENALTIES, design), np.zeros((design.shape[1], 4))
    for _ in range(EDGE_ITERATIONS):
        for edge, targets in enumerate(errors.T):
            weighted = design.T / (1 + ((targets - design @ weights[:, edge]) / CAUCHY_SCALE) ** 2)
            weights[:, edge] = np.linalg.solve(weighted @ design + penalty, weighted @ targets)
    return weights


def _fit_logit_weights(
    design: np.ndarray, samples: CalibrationSamples, shifts: np.ndarray
) -> np.ndarray:
    """Logistic regression on the fraction of IoU thresholds that each shifted box passes."""
    boxes = np.array([0, 0, 1, 1]) + np.array([shifts, samples.errors])
    intersection = (boxes[..., 2:].min(0) - boxes[..., :2].max(0)).clip(0).prod(1)
    ious = intersection / ((boxes[..., 2:] - boxes[..., :2]).prod(2).sum(0) - intersection)
    targets = (ious[:, None] >= matching.IOU_THRESHOLDS).mean(1) * samples.is_matched
    penalty, weights = _build_penalty_matrix(LOGIT_PENALTIES, design), np.zeros(design.shape[1])
    # Newton steps with an upper bound of the Hessian, which cannot diverge.
    step, logits = np.linalg.inv(design.T @ design / 4 + penalty), compute_logit(samples.scores)
    for _ in range(LOGIT_ITERATIONS):
        residuals = targets - 1 / (1 + np.exp(-logits - design @ weights))
        weights += step @ (design.T @ residuals - penalty @ weights)
    # The bias and the logit term only absorbed the detector's score scale. Without them and with
    # a mean change of zero, a score threshold keeps its meaning.
    weights[[0, 3]] = 0
    weights[0] = -(design[samples.is_matched] @ weights).mean()
    return weights
