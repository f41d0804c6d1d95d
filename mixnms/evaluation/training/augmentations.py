"""Augmentations of raw candidates that simulate other detectors and score thresholds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixnms.evaluation.baselines import apply_nms, compute_nms_mask
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.formulas.features import OBJECT_IOU

THRESHOLDS = (0.25, 0.5)
"""The score thresholds whose meaning a fit keeps."""
TYPICAL_NMS_IOU = 0.65
MAX_WEIGHTED_OBJECTS = 3000
"""A detector weighs as much as its true objects, up to this many."""
MAX_SUBSAMPLED_IMAGES = 450

Transform = Callable[[Candidates, np.random.Generator], Candidates]


class Augmentation(NamedTuple):
    transform: Transform
    weight: float
    """In the loss, beside the 1 of the raw candidates."""
    is_subsampled: bool = True
    """Whether only `MAX_SUBSAMPLED_IMAGES` are used."""
    duplicate_penalty: float = 0.01
    is_final: bool = False
    """Whether it has one box for each object already, whose score is to be trusted."""


class AugmentedSet(NamedTuple):
    """One detector's candidates under one augmentation."""

    candidates: Candidates
    ground_truth: Annotations
    augmentation: Augmentation
    weight: float
    nms_counts: list[int]
    """How many boxes NMS leaves above each of `THRESHOLDS`."""


def build_augmented_sets(
    detectors: Sequence[tuple[Candidates, Annotations]],
    augmentations: Sequence[Augmentation],
    rng: np.random.Generator,
) -> Iterator[AugmentedSet]:
    for raw, full_ground_truth in detectors:
        base_weight = min(count_objects(full_ground_truth), MAX_WEIGHTED_OBJECTS)
        for augmentation in augmentations:
            candidates, ground_truth = raw, full_ground_truth
            if augmentation.is_subsampled:
                image_ids = rng.permutation(raw.image_ids)[:MAX_SUBSAMPLED_IMAGES].tolist()
                candidates, ground_truth = raw.select(image_ids), ground_truth.select(image_ids)
            candidates = augmentation.transform(candidates, rng)
            if len(candidates.scores) and count_objects(ground_truth):
                confident = candidates.above(min(THRESHOLDS))
                kept = confident.scores[compute_nms_mask(confident, OBJECT_IOU)]
                counts = [int((kept > threshold).sum()) for threshold in THRESHOLDS]
                weight = base_weight * augmentation.weight
                yield AugmentedSet(candidates, ground_truth, augmentation, weight, counts)


def count_objects(ground_truth: Annotations) -> int:
    return int((~ground_truth.crowd).sum())


def _apply_typical_nms(candidates: Candidates, _: np.random.Generator) -> Candidates:
    return apply_nms(candidates.above(0.1), TYPICAL_NMS_IOU)


def _simulate_nms_free_head(candidates: Candidates, rng: np.random.Generator) -> Candidates:
    """As from a head that needs no NMS: one box for each object, and a few faint copies."""
    candidates = candidates.above(0.1)
    is_kept = compute_nms_mask(candidates, TYPICAL_NMS_IOU)
    uniform, attenuation = rng.random((2, len(is_kept)))
    scores = np.where(is_kept, candidates.scores, candidates.scores * attenuation**5)
    return replace(candidates, scores=scores).where(is_kept | (uniform < 0.25))


def _saturate_scores(candidates: Candidates, _: np.random.Generator) -> Candidates:
    """Two-stage detectors and transformers crowd their scores near 1."""
    return _rescale_odds(candidates.above(0.1), 2.5, 4.0)


def _compress_scores(candidates: Candidates, _: np.random.Generator) -> Candidates:
    """Heads with a varifocal loss or the like give scores in a narrow range."""
    return _rescale_odds(candidates, 0.35, 0.74)


def _subsample_members(candidates: Candidates, rng: np.random.Generator) -> Candidates:
    """One class, of which each image keeps what NMS keeps and a random fraction of the rest.

    Few anchors lie on a small object, such as a face, however sure the detector is. Without this
    augmentation, a scorer takes every hypothesis with few members for a false one.
    """
    labels, classes = np.unique(candidates.labels, return_inverse=True)
    totals = np.bincount(classes, candidates.scores**2, minlength=1)
    candidates = candidates.where(candidates.labels == labels[totals.argmax()]).above(0.01)
    fractions = 0.08 ** rng.random(len(candidates))
    drawn = (
        rng.random(len(candidates.scores)) < fractions[compute_image_indices(candidates.offsets)]
    )
    return candidates.where(drawn | compute_nms_mask(candidates, OBJECT_IOU))


def _rescale_odds(candidates: Candidates, power: float, factor: float) -> Candidates:
    odds = factor * (candidates.scores / (1.001 - candidates.scores)) ** power
    return replace(candidates, scores=odds / (1 + odds), score_cut=None)


USER_AUGMENTATIONS = (
    Augmentation(lambda candidates, _: candidates, 1.0, is_subsampled=False),
    # A caller who filters the candidates at 0.25 uses every output.
    Augmentation(lambda candidates, _: candidates.above(0.25), 0.15, False, duplicate_penalty=0.3),
)
"""For a scorer that has to suit only the detectors that it is fitted on."""
ALL_AUGMENTATIONS = (
    *USER_AUGMENTATIONS,
    Augmentation(_apply_typical_nms, 0.05, is_final=True),
    Augmentation(_simulate_nms_free_head, 0.03, is_final=True),
    Augmentation(_saturate_scores, 0.05),
    Augmentation(_compress_scores, 0.05),
    Augmentation(_subsample_members, 0.3),
)
