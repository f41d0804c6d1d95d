"""The scorer's input features: statistics of a hypothesis's members and of its neighbours.

Every feature but the first is exactly zero for a box that overlaps nothing, and none depends on a
class id, a size or a disjoint box. A hypothesis's *mass* is the sum of its members' scores. A
neighbour is *higher-ranked* if its leader has the higher score, or the same score and the lower
index. `NAMES` are keys of scorer files, where that is spelled "stronger".

Backends only accumulate the sums and the maxima, starting from zero. So every term must be
non-negative, and a new term needs no change outside this file.
"""

from __future__ import annotations

from mixnms.formulas import TINY, Value, Values, xp
from mixnms.formulas.frame import WEIGHT

NAMES = (
    "logit",
    "weight",
    "mass",
    "count",
    "agreement",
    "spread",
    "second_score",
    "weaker_mass",
    "weaker_mass_around",
    "stronger_mass",
    "stronger_iou",
    "stronger_overlap",
    "stronger_twin",
    "inside_stronger",
    "contains_stronger",
    "best_neighbour",
    "rival_mass",
    "is_alternative",
    "stronger_support",
    "objects_touching",
    "weakest_member",
    "above_weakest",
)
COUNT = len(NAMES)
LOGIT, HIGHER_RANKED_IOU, IS_ALTERNATIVE = map(
    NAMES.index, ("logit", "stronger_iou", "is_alternative")
)

MEMBER_SUMS, MEMBER_MAXIMA = 4, 2
NEIGHBOUR_SUMS, NEIGHBOUR_MAXIMA = 4, 8
SUMMARY_FIELDS = 4
SCORE, MASS, ONE_MINUS_MIN_SCORE, AGREEMENT = range(SUMMARY_FIELDS)
"""The fields of a summary. The minimum is over the hypothesis's members."""
NEARBY_ONE_MINUS_MIN_SCORE = 6
"""Among the neighbour maxima: that summary field, over the neighbours above `NEARBY_IOU`."""

OBJECT_IOU = 0.5
"""The default `object_iou_threshold`. `rescale_overlap` maps any other threshold to this one."""
NEARBY_IOU = 0.3
CROSS_CLASS_IOU = 0.5
"""A hypothesis of another class contributes to `rival_mass` above this IoU."""

MAX_ODDS_SCORE = 0.999
"""Scores are clipped to this before taking odds, so that a duplicate at 1.0 can be demoted."""


def is_score(score: Value) -> Value:
    return (score >= 0.0) & (score <= 1.0)


def _clip_score(score: Value) -> Value:
    return xp.minimum(xp.maximum(score, 1e-4), MAX_ODDS_SCORE)


def compute_logit(score: Value) -> Value:
    clipped = _clip_score(score)
    return xp.log(clipped / (1.0 - clipped))


def compute_iou_from_ioa(inside: Value, contains: Value) -> Value:
    product = inside * contains
    return product / xp.maximum(inside + contains - product, TINY)


def rescale_overlap(overlap: Value, odds_scale: Value) -> Value:
    """Multiply the odds of an IoU or IoA by `KernelConfig.overlap_odds_scale`.

    That maps an IoU of `object_iou_threshold` to `OBJECT_IOU`, so one network serves every
    threshold. Rescaling both IoAs of a pair rescales its IoU. A scale of 1 is exactly the identity.
    """
    return overlap * odds_scale / (1.0 + overlap * (odds_scale - 1.0))


def compute_score_ratio(score: Value, leader_score: Value) -> Value:
    return xp.maximum(score, TINY) / xp.maximum(leader_score, TINY)


def compute_member_weight(ratio: Value, normalized_distance: Value, power: int) -> Value:
    """A member's weight, relative to its leader's weight of 1.

    `normalized_distance` is its distance from the nearest leader over the radius. The weight is
    zero at the radius, so the merged box is continuous in its candidates.
    """
    return (1.0 - normalized_distance) * xp.power(ratio, power)


def compute_member_terms(
    score: Value, ratio: Value, normalized_distance: Value
) -> tuple[Values, Values]:
    """The terms that a member other than the leader adds to its hypothesis's sums and maxima."""
    agreement = ratio / (1.0 + 8.0 * normalized_distance)
    return (ratio, 1.0 + 0.0 * ratio, agreement, ratio * normalized_distance), (ratio, 1.0 - score)


def compute_summary(score: Value, member_sums: Values, member_maxima: Values) -> Values:
    """The fields of a hypothesis that its neighbours' features use. `score` is its leader's."""
    relative_mass, _, agreement, _ = member_sums
    _, one_minus_min_score = member_maxima
    return (
        score,
        score * (1.0 + relative_mass),
        xp.maximum(1.0 - score, one_minus_min_score),
        xp.log(1.0 + agreement),
    )


def compute_neighbour_terms(
    inside: Value, contains: Value, is_higher_ranked: Value, is_object: Value, summary: Values
) -> tuple[Values, Values]:
    """The terms that a neighbour of the same class adds to a hypothesis's sums and maxima.

    `inside` is the fraction of the hypothesis that the neighbour covers and `contains` the reverse,
    both after `rescale_overlap`. The other arguments describe the neighbour. Without overlap every
    term is zero. A higher-ranked neighbour counts only if it is an object, so that an alternative
    never demotes another box.
    """
    iou = compute_iou_from_ioa(inside, contains)
    iou_pow2, intersects = iou * iou, xp.minimum(20.0 * iou, 1.0)
    iou_pow4, inside_pow2 = iou_pow2 * iou_pow2, inside * inside
    demotes = is_higher_ranked & is_object
    lower_score = xp.where(is_higher_ranked, 0.0, summary[SCORE])
    lower_mass = xp.where(is_higher_ranked, 0.0, summary[MASS])
    higher_score = xp.where(demotes, summary[SCORE], 0.0)
    sums = (
        iou_pow4 * lower_mass,
        inside_pow2 * (1.0 - iou) * lower_mass,
        iou_pow4 * xp.where(demotes, summary[MASS], 0.0),
        intersects * xp.where(is_object, summary[SCORE], 0.0),
    )
    maxima = (
        xp.where(demotes, iou, 0.0),
        iou * higher_score,
        iou_pow4 * higher_score,
        inside_pow2 * higher_score,
        contains * contains * higher_score,
        intersects * (lower_score + higher_score),
        xp.where(iou > NEARBY_IOU, summary[ONE_MINUS_MIN_SCORE], 0.0),
        iou_pow2 * xp.where(demotes, summary[AGREEMENT], 0.0),
    )
    return sums, maxima


def compute_cross_class_term(inside: Value, contains: Value, mass: Value) -> Value:
    """The term that a hypothesis of another class adds to `rival_mass`."""
    excess = xp.maximum(compute_iou_from_ioa(inside, contains) - CROSS_CLASS_IOU, 0.0)
    return excess * (mass * (1.0 / (1.0 - CROSS_CLASS_IOU)))


def compute_features(
    score: Value,
    moments: Values,
    member_sums: Values,
    member_maxima: Values,
    neighbour_sums: Values,
    neighbour_maxima: Values,
    cross_class_mass: Value,
) -> Values:
    """The features of a hypothesis whose leader has `score`, in the order of `NAMES`."""
    relative_mass, member_count, agreement, weighted_distance = member_sums
    max_score_ratio, member_complement = member_maxima
    lower_mass, enclosing_lower_mass, higher_mass, intersecting_score = neighbour_sums
    (
        higher_iou,
        higher_score_by_iou,
        higher_score_by_iou_pow4,
        enclosing_higher_score,
        enclosed_higher_score,
        max_neighbour_score,
        nearby_complement,
        higher_agreement,
    ) = neighbour_maxima
    inverse_score = 1.0 / _clip_score(score)
    # A complement is 1 minus a minimum score, which backends can accumulate as a maximum.
    complement = xp.maximum(xp.maximum(1.0 - score, member_complement), nearby_complement)
    min_member_score = xp.where(member_count > 0.0, 1.0 - member_complement, 0.0)
    return (
        compute_logit(score),
        xp.log(1.0 + moments[WEIGHT]),
        xp.log(1.0 + relative_mass),
        xp.log(1.0 + member_count),
        xp.log(1.0 + agreement),
        xp.sqrt(weighted_distance / (1.0 + relative_mass)),
        max_score_ratio,
        xp.log(1.0 + lower_mass * inverse_score),
        xp.log(1.0 + enclosing_lower_mass * inverse_score),
        xp.log(1.0 + higher_mass * inverse_score),
        higher_iou,
        xp.sqrt(higher_score_by_iou),
        xp.sqrt(higher_score_by_iou_pow4),
        xp.sqrt(enclosing_higher_score),
        xp.sqrt(enclosed_higher_score),
        xp.sqrt(max_neighbour_score),
        xp.log(1.0 + cross_class_mass * inverse_score),
        xp.where(higher_iou > OBJECT_IOU, 1.0 + 0.0 * score, 0.0),
        higher_agreement,
        xp.log(1.0 + intersecting_score),
        xp.sqrt(min_member_score * inverse_score),
        xp.log(1.0 + (complement - (1.0 - score)) / xp.maximum(1.0 - complement, 1e-4)),
    )
