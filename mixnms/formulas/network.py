"""The scorer's network: from a hypothesis's features to its score and its error bars."""

from __future__ import annotations

from mixnms.formulas import Value, Values, xp
from mixnms.formulas.features import (
    COUNT,
    HIGHER_RANKED_IOU,
    IS_ALTERNATIVE,
    LOGIT,
    MAX_ODDS_SCORE,
    OBJECT_IOU,
)

BIAS, SCORE, SCORE_IF_ALTERNATIVE, SCORE_BY_LOGIT, LOG_VARIANCE = range(COUNT, COUNT + 5)
UNIT_FIELDS = COUNT + 5
"""A row of `KernelConfig.weight_matrix` has a weight for each feature, and then these five."""
DEMOTION, LOG_VARIANCE_BIAS, SPREAD_GAIN = range(3)
CONSTANTS = 3
"""Indices into `Network.list_constants`, and its length."""

DUPLICATE_IOU = 0.65
"""The rescaled IoU with its object from which an alternative is fully demoted."""


def evaluate_hidden_unit(features: Values, unit: Values) -> Values:
    """A hidden unit's terms of the change of logit and of the log variance.

    Its response to an isolated box of the same score is subtracted from the change of logit.
    """
    isolated = features[LOGIT] * unit[LOGIT] + unit[BIAS]
    # Two partial sums halve the length of the dependency chain.
    first, second = isolated, features[COUNT - 1] * unit[COUNT - 1]
    for column in range(1, COUNT // 2):
        first = first + features[column] * unit[column]
    for column in range(COUNT // 2, COUNT - 1):
        second = second + features[column] * unit[column]
    return compute_unit_outputs(
        first + second, isolated, features[LOGIT], features[IS_ALTERNATIVE], unit
    )


def compute_unit_outputs(
    total: Value, isolated: Value, logit: Value, is_alternative: Value, unit: Values
) -> Values:
    """The rest of `evaluate_hidden_unit`, from its pre-activation with all features and one."""
    activation = xp.maximum(total, 0.0)
    # The same features have another effect on an alternative, and on a confident box.
    clipped_logit = xp.minimum(xp.maximum(0.3 * logit, -1.0), 1.0)
    weight = unit[SCORE] + is_alternative * unit[SCORE_IF_ALTERNATIVE]
    weight = weight + clipped_logit * unit[SCORE_BY_LOGIT]
    return (activation - xp.maximum(isolated, 0.0)) * weight, activation * unit[LOG_VARIANCE]


def shift_logit(score: Value, change: Value) -> Value:
    """The score whose logit is greater by `change`. A change of 0 returns `score` exactly."""
    gain = xp.exp(xp.minimum(xp.maximum(change, -20.0), 20.0))
    return xp.minimum(score * gain / (1.0 + xp.minimum(score, MAX_ODDS_SCORE) * (gain - 1.0)), 1.0)


def apply_ceiling(score: Value, rescaled_iou: Value, demotion: Value) -> Value:
    """Limit an alternative's score by its IoU with its object, from `features.rescale_overlap`.

    The ceiling falls from 1 at `OBJECT_IOU` to about 1 - `demotion` at `DUPLICATE_IOU`. It covers
    duplicates unlike those that the network was fitted on.
    """
    excess = (rescaled_iou - OBJECT_IOU) * (1.0 / (DUPLICATE_IOU - OBJECT_IOU))
    reduction = xp.minimum(xp.maximum(excess, 0.0), 1.0) * demotion
    return xp.minimum(score, 1.0 - reduction * (1.0 - 0.05 * score))  # the slope preserves order


def compute_score(leader_score: Value, change: Value, features: Values, constants: Values) -> Value:
    """A hypothesis's score, from the network's change of logit."""
    score = shift_logit(leader_score, change)
    return apply_ceiling(score, features[HIGHER_RANKED_IOU], constants[DEMOTION])


def compute_edge_stds(
    sizes: Values, log_variance: Value, edge_variances: Values, constants: Values
) -> Values:
    """Each edge's standard deviation, from the network's output and the members' variance."""
    variance = xp.exp(xp.minimum(log_variance + constants[LOG_VARIANCE_BIAS], 0.0))
    width, height = sizes
    left, top, right, bottom = edge_variances
    gain = constants[SPREAD_GAIN]
    return (
        width * xp.sqrt(variance + gain * left),
        height * xp.sqrt(variance + gain * top),
        width * xp.sqrt(variance + gain * right),
        height * xp.sqrt(variance + gain * bottom),
    )
