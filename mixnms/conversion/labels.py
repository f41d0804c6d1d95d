"""Score thresholds by label, and labels that are not integers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mixnms import arrays
from mixnms.checks import Label, check_fraction, check_label
from mixnms.class_table import ClassTable

if TYPE_CHECKING:
    from torch import Tensor

    ScoreThreshold = float | Mapping[Any, float] | Sequence[float] | np.ndarray | Tensor
else:
    ScoreThreshold = float | Mapping[Label, float] | Sequence[float]

MAX_DEFAULT_CANDIDATE_THRESHOLD = 0.1
"""Integrations and exports merge candidates down to this, even if the score threshold is higher."""


def parse_thresholds(score_threshold: ScoreThreshold) -> float | dict[Label, float] | list[float]:
    """Validate one threshold for all labels, a mapping from labels, or a sequence by label."""
    if isinstance(score_threshold, defaultdict):
        raise TypeError("score_threshold would not use a defaultdict's default: list every label")
    if hasattr(score_threshold, "items"):  # a mapping, or a pandas Series with labels as its index
        for label, threshold in score_threshold.items():
            check_label("a key of score_threshold", label)
            check_fraction(f"score_threshold[{label!r}]", threshold)
        return {label: float(threshold) for label, threshold in score_threshold.items()}
    value: Any = score_threshold.tolist() if hasattr(score_threshold, "tolist") else score_threshold
    if isinstance(value, Sequence) and not isinstance(value, str) and value:
        for label, threshold in enumerate(value):
            check_fraction(f"score_threshold[{label}]", threshold)
        return list(map(float, value))
    check_fraction("score_threshold", value)
    return float(value)


def read_opaque_labels(labels: Any, table: ClassTable) -> np.ndarray | None:
    """`labels` as an array if backends cannot take their values, or else None.

    Those are strings, and any non-integer labels that no option depends on.
    """
    if labels is None or arrays.is_tensor(labels):
        return None
    # A string dtype would copy every character, and would turn numbers among strings into strings.
    is_string_list = isinstance(labels, list | tuple) and str in map(type, labels)
    array = np.fromiter(labels, object, len(labels)) if is_string_list else np.asarray(labels)
    if array.dtype.kind in "biu" or not array.size:
        return None
    is_text = is_string_list or isinstance(array.flat[0], str)
    return array if is_text or (table.class_agnostic and not len(table.labels)) else None


def encode_labels(labels: np.ndarray, table: ClassTable, name: str) -> np.ndarray:
    """int64 ids for the result of `read_opaque_labels`. `name` is the argument's, for errors."""
    if table.class_agnostic and not len(table.labels):
        return np.zeros(labels.shape, np.int64)
    values = labels.ravel().tolist()
    if len(table.labels) and not table.label_ids:
        raise make_label_type_error(name, values[0], int(table.labels[0]))
    ids = table.label_ids.copy()
    for label in dict.fromkeys(values):
        if not isinstance(label, str):
            raise TypeError(
                f"{name} must be all integers or all strings, got {label!r} among strings"
            )
        ids.setdefault(label, len(ids))
    return np.fromiter(map(ids.__getitem__, values), np.int64, len(values)).reshape(labels.shape)


def make_label_type_error(name: str, label: object, listed_label: object) -> TypeError:
    return TypeError(
        f"{name} has the label {label!r}, but score_threshold, class_groups or the scorer's "
        f"calibration has {listed_label!r}: use integers in both, or strings in both"
    )
