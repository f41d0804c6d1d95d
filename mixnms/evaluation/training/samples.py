"""Training samples for a scorer: hypotheses, their features and their targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixnms.backends import Batch
from mixnms.backends.numba import NumbaBackend
from mixnms.conversion.box_formats import FORMATS
from mixnms.conversion.call_config import get_call_config
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import is_rotated, to_bboxes
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.training.augmentations import AugmentedSet, count_objects
from mixnms.evaluation.training.target_assignment import assign_targets
from mixnms.formulas.features import COUNT
from mixnms.settings import Settings

MIN_STD_SCORE = 0.25
"""Error bars are fitted at the scores at which users see them."""
HYPOTHESES_PER_OBJECT, MIN_HYPOTHESES = 8, 150
"""Limits per image. Lower-ranked hypotheses do not affect AP, and get no target."""


class Samples(NamedTuple):
    """A sample of S hypotheses. `Targets` explains most fields."""

    features: Tensor
    """[S, COUNT]"""
    edge_variances: Tensor
    """[S, 4] the members' scatter."""
    leader_score: Tensor
    set_index: Tensor
    ranking: Tensor
    """An index for each pair of augmented set and class."""
    sampling_weight: Tensor
    weight: Tensor
    true_fraction: Tensor
    duplicate: Tensor
    error_weight: Tensor
    edge_errors: Tensor
    """[S, 4] in the box's own sizes; 0 where `error_weight` is."""


class HypothesisFeatures(NamedTuple):
    """Every hypothesis of some candidates, each image's by descending new score."""

    hypotheses: Candidates
    leader_scores: np.ndarray
    record: np.ndarray
    """[H, COUNT + 4] the features, then the edge variances."""


def compute_hypothesis_features(candidates: Candidates, settings: Settings) -> HypothesisFeatures:
    box_format = FORMATS[candidates.box_format]
    raw = box_format.to_raw(candidates.boxes)
    config = get_call_config(settings, {}, candidates.box_format).unfiltered.kernel_config
    batch = Batch(raw, candidates.scores, candidates.labels, candidates.offsets.tolist())
    output, record = NumbaBackend(config).compute_features(batch)
    keep = output.keep
    boxes = box_format.from_raw(output.boxes, raw[keep], candidates.boxes[keep])
    fields = output.scores, candidates.labels[keep], candidates.image_ids
    hypotheses = Candidates(boxes, *fields, np.cumsum([0, *output.counts]))
    return HypothesisFeatures(hypotheses, candidates.scores[keep], record)


def draw_samples(
    sets: Sequence[AugmentedSet],
    settings: Settings,
    classes: np.ndarray,
    rng: np.random.Generator,
) -> Samples:
    """Draw a shuffled sample of all sets, matched in the order of the settings' scorer."""
    parts = [_sample_set(each, i, settings, classes, rng) for i, each in enumerate(sets)]
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    order = rng.permutation(len(fields[0]))
    tensors = (torch.from_numpy(field[order]) for field in fields)
    rows = Samples(*(field if field.dtype == torch.int64 else field.float() for field in tensors))
    if not (rows.true_fraction > 0).any():
        raise ValueError("no candidate matches a true object, so nothing can be fitted")
    mean = rows.weight.mean()
    return rows._replace(weight=rows.weight / mean, error_weight=rows.error_weight / mean)


def _sample_set(
    augmented: AugmentedSet,
    index: int,
    settings: Settings,
    classes: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, ...]:
    """The fields of `Samples` for one augmented set."""
    hypotheses, leader_scores, record = compute_hypothesis_features(augmented.candidates, settings)
    images = compute_image_indices(hypotheses.offsets)
    limits = np.maximum(
        HYPOTHESES_PER_OBJECT * np.diff(augmented.ground_truth.offsets), MIN_HYPOTHESES
    )
    is_best = np.arange(len(images)) - hypotheses.offsets[images] < limits[images]
    best = hypotheses.where(is_best)
    targets = assign_targets(best, augmented.ground_truth, best.scores, rng)
    rows = np.flatnonzero(is_best)[targets.rows]
    is_visible = targets.is_matched & (hypotheses.scores[rows] > MIN_STD_SCORE)
    errors = np.zeros((len(rows), 4))
    boxes, true_boxes = hypotheses.boxes[rows[is_visible]], targets.true_boxes[is_visible]
    errors[is_visible] = np.abs(compute_edge_errors(boxes, true_boxes))
    weight = augmented.weight / count_objects(augmented.ground_truth)
    return (
        *np.hsplit(record[rows], [COUNT]),
        leader_scores[rows],
        np.full(len(rows), index),
        index * len(classes) + np.searchsorted(classes, hypotheses.labels[rows]),
        targets.sampling_weight,
        weight * targets.weight,
        targets.true_fraction,
        targets.duplicate,
        weight * is_visible,
        errors,
    )


def compute_edge_errors(boxes: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """[N, 4] each true edge minus the detected one, along the box's axes and in its sizes."""
    sizes = np.tile(to_bboxes(boxes)[:, 2:4], 2)
    if not is_rotated(boxes):
        return (true_boxes - boxes) / sizes
    dx, dy, _, _, turn = (true_boxes - boxes).T
    cos, sin = np.cos(np.deg2rad(boxes[:, 4])), np.sin(np.deg2rad(boxes[:, 4]))
    shift = np.column_stack([dx * cos - dy * sin, dx * sin + dy * cos])
    is_crosswise = np.round(turn / 90) % 2 == 1
    true_sizes = np.where(is_crosswise[:, None], true_boxes[:, [3, 2]], true_boxes[:, 2:4])
    growth = 0.5 * (true_sizes - boxes[:, 2:4])
    return np.hstack([shift - growth, shift + growth]) / sizes
