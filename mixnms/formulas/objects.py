"""The upper level of the hierarchy: hypotheses are grouped into objects.

Hypotheses are visited in the order of their leaders. One whose grouping distance from every earlier
object is at least -`object_iou_threshold` becomes an object. Any other is an alternative of its
nearest object. This is the greedy selection of the lower level, with another distance.
"""

from __future__ import annotations

from mixnms.formulas import Value, Values, xp
from mixnms.formulas.features import (
    NEARBY_ONE_MINUS_MIN_SCORE,
    ONE_MINUS_MIN_SCORE,
    compute_iou_from_ioa,
)

NESTED_IOA = 0.7
"""With `nested="merge"`, two boxes are nested if more than this fraction of one is in the other."""
NEVER_NESTED = 2.0
"""An IoA that no pair exceeds."""
UNFILTERED_SCORE = 0.0999
"""A lower candidate score shows that the caller did not filter at 0.1 or above."""


def compute_grouping_distance(inside: Value, contains: Value, nested_ioa: Value) -> Value:
    """Negative IoU, minus 2 if the boxes are nested. Takes `compute_ioa(hypothesis, object)`."""
    iou = compute_iou_from_ioa(inside, contains)
    return xp.where(xp.maximum(inside, contains) > nested_ioa, -2.0 - iou, -iou)


def is_nested(grouping_distance: Value) -> Value:
    return grouping_distance <= -1.5


def is_alternative_returned(
    grouping_distance: Value, new_score: Value, summary: Values, neighbour_maxima: Values
) -> Value:
    """True if the alternative is not nested, and the minimum candidate score in its neighbourhood
    is at most `new_score` or below `UNFILTERED_SCORE`.

    A caller who filtered the candidates at 0.25 does not expect a duplicate at 0.1.
    """
    one_minus_min_score = xp.maximum(
        summary[ONE_MINUS_MIN_SCORE], neighbour_maxima[NEARBY_ONE_MINUS_MIN_SCORE]
    )
    is_unfiltered = one_minus_min_score > 1.0 - UNFILTERED_SCORE
    is_in_range = 1.0 - new_score <= one_minus_min_score
    return ~is_nested(grouping_distance) & (is_unfiltered | is_in_range)
