"""Refit and regroup (Goldberger and Roweis), hard or soft."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixnms.backends.torch.formulas import (
    GAUSSIANS,
    SHAPES,
    features,
)
from mixnms.backends.torch.seeding import LeaderSelection
from mixnms.backends.torch.stacking import map_fields, to_tensor
from mixnms.backends.torch.tensors import gather_fields, reduce_segments
from mixnms.formulas import TINY, Values
from mixnms.kernel_config import KernelConfig


class MemberStatistics(NamedTuple):
    """What the members of each of H hypotheses accumulate."""

    moments: Values
    sums: Values
    maxima: Values
    leaders: Tensor
    """[N] the row of each candidate's leader."""


def reduce_mixture(
    boxes: Values, scores: Tensor, selection: LeaderSelection, leaders: Tensor, config: KernelConfig
) -> MemberStatistics:
    """Assign each of N candidates to its two nearest leaders. A leader is assigned to itself.

    `leaders` [H] are rows. Most tensors here are [2N]: each candidate with its nearest leader, and
    then with its second nearest. Sums are indexed by row and as long as their terms, because
    OpenCV rejects a scatter into a shorter tensor.
    """
    shape, gaussian = SHAPES[config.shape], GAUSSIANS[config.gaussian]
    nearest, distance = selection.find_nearest()
    second_nearest, second_distance = selection.find_nearest(excluded=nearest)
    choices = torch.cat([nearest, second_nearest])
    leader, leader_scores = gather_fields(boxes, choices), scores.gather(0, choices)

    def normalize_distance(distance: Tensor) -> Tensor:
        """In radii. It is 1 for a leader, which therefore adds no weight to its hypothesis."""
        return (distance / max(config.radius, TINY)).clamp(max=1.0)

    box = _repeat_twice(boxes)
    box_scores, box_distances = _repeat_twice((scores, normalize_distance(distance)))
    ratios = features.compute_score_ratio(box_scores, leader_scores)
    weights = features.compute_member_weight(ratios, box_distances, config.weight_power)

    def refit_moments(responsibility: Tensor) -> Values:
        """`responsibility` [N] is that of each candidate's second nearest leader."""
        split_weights = weights * torch.cat([1.0 - responsibility, responsibility])
        terms = shape.compute_moments(box, leader, split_weights)
        moments = reduce_segments(choices, terms, torch.zeros_like(weights), "sum")
        # Rotated formulas do not treat x and y alike, so stacking would only multiply their work.
        return tuple(map(to_tensor, moments)) if config.shape == "rotated" else moments

    def regroup_members(moments: Values, responsibility: Tensor) -> Tensor:
        moments = gather_fields(moments, choices)
        divergences = gaussian.compute_divergence(box, leader, moments)
        if config.temperature is None:
            first, second = divergences.reshape(2, -1).unbind()
            return torch.where(
                second < first, 1.0, torch.where(first < second, 0.0, responsibility)
            )
        log_scores = config.weight_power * leader_scores.clamp(min=TINY).log()
        logits = moments[0].log1p() + log_scores - divergences / config.temperature
        first, second = logits.reshape(2, -1).unbind()
        return (second - first).sigmoid()

    responsibility = zeros = torch.zeros_like(scores)
    moments = refit_moments(responsibility)
    for _ in range(config.iterations):
        responsibility = regroup_members(moments, responsibility)
        moments = refit_moments(responsibility)

    # With only one leader in the radius, rounding alone determines the responsibility.
    has_moved = (responsibility > 0.5) & (second_distance < config.radius)
    assigned = torch.where(has_moved, second_nearest, nearest)
    terms = features.compute_member_terms(
        scores,
        features.compute_score_ratio(scores, scores.gather(0, assigned)),
        normalize_distance(torch.where(has_moved, second_distance, distance)),
    )
    is_member = (distance < config.radius).to(scores.dtype)
    sums, maxima = (
        reduce_segments(assigned, tuple(term * is_member for term in group), zeros, reduction)
        for group, reduction in zip(terms, ("sum", "amax"), strict=True)
    )
    moments, sums, maxima = (gather_fields(fields, leaders) for fields in (moments, sums, maxima))
    return MemberStatistics(moments, sums, maxima, assigned)


def _repeat_twice(fields: Values) -> Values:
    return map_fields(lambda field, _: torch.cat([field, field], -1), fields)
