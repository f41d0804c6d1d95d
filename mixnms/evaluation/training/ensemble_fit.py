"""Fit how `fuse` weighs particular sources."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mixnms.api.fuse import match_sources, read_weighting, rescale_scores
from mixnms.backends.torch import formulas as torch_formulas
from mixnms.conversion.box_formats import decode_boxes, encode_boxes
from mixnms.conversion.call_config import get_call_config
from mixnms.conversion.inputs import read_images
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import compute_extents
from mixnms.evaluation.training.model import recalibrate_logits, round_weights
from mixnms.evaluation.training.target_assignment import assign_targets
from mixnms.formulas import votes
from mixnms.formulas.binding import SHAPES
from mixnms.scorer import Ensemble, Scorer
from mixnms.settings import Settings

STEPS = 150
LEARNING_RATE = 0.05


class FusedMembers(NamedTuple):
    """The sources' hypotheses, each of which belongs to one fused box."""

    segment_ids: Tensor
    """The fused box's row."""
    sources: Tensor
    scores: Tensor
    ious: Tensor
    stds: Tensor
    """As multiples of the leader's."""
    extents: Tensor
    """[H, 4] axis-aligned bounding boxes."""

    def select_segments(self, rows: np.ndarray, count: int) -> "FusedMembers":
        """Select the members of `rows` among `count` fused boxes, and renumber `segment_ids`."""
        indices = torch.full((count,), -1)
        indices[rows] = torch.arange(len(rows))
        segment_ids = indices[self.segment_ids]
        return FusedMembers(*(field[segment_ids >= 0] for field in (segment_ids, *self[1:])))

    def sum_by_segment(self, terms: Tensor, count: int) -> Tensor:
        """For each fused box, the sum of its members' terms."""
        return terms.new_zeros(count, *terms.shape[1:]).index_add(0, self.segment_ids, terms)


def fit_ensemble(
    sources: Sequence[tuple[Candidates, Annotations]], settings: Settings, seed: int
) -> Scorer:
    """The settings' scorer, with weights for these sources of the same images, in this order."""
    scorer = settings.kernel_config.scorer
    fused, members = _match_images([source for source, _ in sources], settings)
    with torch.inference_mode(False), torch.enable_grad():
        rows = _train_weights(
            fused, members, len(sources), sources[0][1], np.random.default_rng(seed)
        )
    return replace(scorer, ensemble=Ensemble(*map(round_weights, rows)))


def _match_images(sources: list[Candidates], settings: Settings) -> tuple[Candidates, FusedMembers]:
    """What `fuse` matches in each image when all sources weigh the same."""
    call_config = get_call_config(settings, {"backend": "numba"}, sources[0].box_format)
    weighting, shape = read_weighting(len(sources)), SHAPES[call_config.kernel_config.shape]
    boxes, scores, labels, members, count = [], [], [], [], 0
    for images in zip(*sources, strict=True):
        batch, spec, _ = read_images(
            [(each.boxes, each.scores, each.labels) for each in images], call_config
        )
        raw = decode_boxes(batch.boxes, call_config.box_format)
        output, matches = match_sources(weighting, replace(batch, boxes=raw), spec, call_config)
        keep = output.keep[matches.leaders]
        boxes.append(encode_boxes(matches.boxes, keep, raw, batch.boxes, call_config.box_format))
        scores.append(matches.scores)
        labels.append(batch.labels[keep])
        fields = tuple(output.boxes.T)
        variances = votes.compute_edge_variance(shape.get_sizes(fields), tuple(output.std.T))
        members.append(
            (
                matches.segment_ids + count,
                np.arange(len(sources)).repeat(output.counts),
                matches.votes,
                matches.ious,
                votes.compute_std_ratio(variances, variances[matches.leaders[matches.segment_ids]]),
                np.column_stack(shape.project_box(fields, 1.0, 0.0)),
            )
        )
        count += len(keep)
    columns = (torch.from_numpy(np.concatenate(each)) for each in zip(*members, strict=True))
    return Candidates.from_images(boxes, scores, labels, sources[0].image_ids), FusedMembers(
        *columns
    )


def _train_weights(
    fused: Candidates,
    members: FusedMembers,
    sources: int,
    ground_truth: Annotations,
    rng: np.random.Generator,
) -> tuple[Tensor, ...]:
    """Return the fields of an `Ensemble` that minimize the ranking and localization losses."""
    targets = assign_targets(fused, ground_truth, fused.scores, rng)
    ranked = members.select_segments(targets.rows, len(fused.scores))
    localized = members.select_segments(targets.rows[targets.is_matched], len(fused.scores))
    fractions, weights, true_boxes, confidence = (
        torch.from_numpy(each).float()
        for each in (
            targets.true_fraction,
            targets.weight / targets.weight.mean(),
            compute_extents(targets.true_boxes[targets.is_matched]),
            fused.scores[targets.rows[targets.is_matched]],
        )
    )
    sizes = (true_boxes[:, 2:] - true_boxes[:, :2]).repeat(1, 2)
    offsets = (localized.extents - true_boxes[localized.segment_ids]) / sizes[localized.segment_ids]

    free = torch.zeros(4, sources, requires_grad=True)
    calibration = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([free, calibration], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        fields = _constrain_weights(free)
        scale, shift, vote, _ = (field[ranked.sources] for field in fields)
        weighted = vote * rescale_scores(ranked.scores, scale, shift)
        weighted = weighted * torch_formulas.votes.compute_agreement(ranked.ious)
        logits = recalibrate_logits(
            ranked.sum_by_segment(weighted, len(fractions)).logit(1e-6), calibration
        )
        ranking = binary_cross_entropy_with_logits(logits, fractions, weights)

        scale, shift, _, box_weight = (field[localized.sources] for field in fields)
        scores = rescale_scores(localized.scores, scale, shift).detach()
        box_weights = torch_formulas.votes.compute_box_weight(
            box_weight, scores, localized.ious, localized.stds
        )
        box_weights = box_weights[:, None]
        errors = localized.sum_by_segment(
            box_weights * offsets, len(sizes)
        ) / localized.sum_by_segment(box_weights, len(sizes))

        optimizer.zero_grad()
        (ranking + (errors.abs().mean(1) * confidence).mean()).backward()
        optimizer.step()
        schedule.step()
    return _constrain_weights(free)


def _constrain_weights(free: Tensor) -> tuple[Tensor, ...]:
    """Scales and shifts cancel in the vote's mean, so that scores stay on the sources' scale."""
    vote = free[2].softmax(0)
    log_scale, shift = free[:2] - (vote * free[:2]).sum(1, keepdim=True)
    return log_scale.exp(), shift, vote, free[3].softmax(0)
