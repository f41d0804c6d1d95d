"""Default score and candidate thresholds, shared by the integrations and the export."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mixnms.checks import check_fraction
from mixnms.conversion.labels import (
    MAX_DEFAULT_CANDIDATE_THRESHOLD,
    ScoreThreshold,
    parse_thresholds,
)


@dataclass
class ThresholdOptions:
    """The caller's thresholds, validated and converted to built-in types.

    Each method takes `default`, the framework's own score threshold. It applies where
    `score_threshold` is None, and to the labels that a mapping lacks.
    """

    score_threshold: Any = None
    candidate_threshold: float | None = None

    def __post_init__(self) -> None:
        if self.candidate_threshold is not None:
            check_fraction("candidate_threshold", self.candidate_threshold)
        if self.score_threshold is not None:
            self.score_threshold = parse_thresholds(self.score_threshold)

    def resolve_score_threshold(self, default: float, labels: Iterable[Any]) -> ScoreThreshold:
        """Return the `score_threshold` argument of `merge` for boxes with these `labels`."""
        if isinstance(self.score_threshold, dict):
            return dict.fromkeys(labels, default) | self.score_threshold
        return default if self.score_threshold is None else self.score_threshold

    def get_min_score_threshold(self, default: float) -> float:
        threshold = default if self.score_threshold is None else self.score_threshold
        if isinstance(threshold, dict):
            return min([default, *threshold.values()])
        return min(threshold) if isinstance(threshold, list) else threshold

    def resolve_candidate_threshold(self, default: float) -> float:
        """Return the minimum input score: boxes below the score threshold still affect others."""
        if self.candidate_threshold is None:
            return min(self.get_min_score_threshold(default), MAX_DEFAULT_CANDIDATE_THRESHOLD)
        return self.candidate_threshold
