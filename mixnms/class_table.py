"""Everything that depends on a box's label: its group, its score threshold and its calibration."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mixnms import arrays
from mixnms.arrays import Array
from mixnms.checks import Label
from mixnms.formulas.calibration import TARGETS
from mixnms.scorer import Calibration

THRESHOLD, OFFSETS, CLASS_FIELDS = 0, 1, 1 + TARGETS
"""The columns of `ClassTable.values`: the score threshold, then the calibration's offsets."""


@dataclass(frozen=True, eq=False)
class ClassTable:
    """A row for each of the L labels that an option lists, and a last row for all other labels."""

    labels: np.ndarray
    """[L] int64, ascending."""
    groups: np.ndarray
    """[L] int64. Boxes merge only within a group, and an unlisted label is its own group."""
    values: np.ndarray
    """[L + 1, CLASS_FIELDS] float64."""
    class_agnostic: bool = False
    joins_classes: bool = False
    """False if every label is its own group."""
    label_ids: dict[str, int] = field(default_factory=dict)
    """If the options list strings: the integer that represents each."""

    @classmethod
    def build(
        cls,
        score_threshold: float | Mapping[Label, float] = 0.0,
        class_groups: Sequence[Sequence[Label]] = (),
        class_agnostic: bool = False,
        calibration: Calibration | None = None,
    ) -> ClassTable:
        thresholds = score_threshold if isinstance(score_threshold, Mapping) else {}
        groups = {label: group[0] for group in class_groups for label in group}
        offsets = calibration.label_offsets if calibration else {}
        listed = list({**thresholds, **groups, **offsets})
        names = [label for label in listed if isinstance(label, str)]
        if 0 < len(names) < len(listed):
            raise TypeError(
                "the labels in score_threshold, class_groups and the scorer's calibration must be "
                f"all integers or all strings, got {names[0]!r} and "
                f"{next(label for label in listed if not isinstance(label, str))!r}"
            )
        listed.sort()
        ids = {label: index if names else label for index, label in enumerate(listed)}

        values = np.zeros((len(listed) + 1, CLASS_FIELDS))
        values[:, THRESHOLD] = 0.0 if isinstance(score_threshold, Mapping) else score_threshold
        values[:, OFFSETS:] = calibration.bias if calibration else 0.0
        for row, label in enumerate(listed):
            values[row, THRESHOLD] += thresholds.get(label, 0.0)
            values[row, OFFSETS:] += offsets.get(label, 0.0)
        return cls(
            np.array(list(ids.values()), np.int64),
            np.array([ids[groups.get(label, label)] for label in listed], np.int64),
            values,
            class_agnostic,
            class_agnostic or bool(groups),
            {name: index for index, name in enumerate(sorted(names))},
        )

    def find_rows(self, labels: Array) -> Array:
        """[N] the row of each int64 label."""
        if not len(self.labels):
            return labels * 0
        xp, listed = arrays.get_namespace(labels), arrays.convert_like(self.labels, labels)
        rows = xp.searchsorted(listed[:-1], labels)
        return xp.where(listed[rows] == labels, rows, len(listed))

    def compute_groups(self, labels: Array) -> Array:
        """[N] int64, equal for boxes that may be one object."""
        if not self.joins_classes:
            return labels
        if self.class_agnostic:
            return labels * 0
        rows, groups = self.find_rows(labels), np.append(self.groups, 0)
        is_listed = rows < len(self.labels)
        return arrays.get_namespace(labels).where(
            is_listed, arrays.convert_like(groups, labels)[rows], labels
        )

    def get_values(self, labels: Array, scores: Array) -> Array:
        """[N, CLASS_FIELDS] the values of each label, in the dtype of `scores`."""
        values = self.values if scores.itemsize == 8 else self.values.astype(np.float32)
        return arrays.convert_like(values, scores)[self.find_rows(labels)]

    def round_thresholds(self, eps: float, tiny: float) -> ClassTable:
        """The table for scores that are returned in a narrower dtype, with these `finfo` values.

        Each threshold becomes the lowest score that passes `score >= threshold` in that dtype.
        """

        def compute_spacing(value: float) -> float:
            return eps * max(tiny, 2.0 ** (math.frexp(value)[1] - 1) if value else 0.0)

        values = self.values.copy()
        for row, threshold in enumerate(values[:, THRESHOLD].tolist()):
            rounded = round(threshold / compute_spacing(threshold)) * compute_spacing(threshold)
            spacing = compute_spacing(math.nextafter(rounded, 0.0))
            # The midpoint below `rounded` rounds to whichever neighbour has an even mantissa.
            is_midpoint_excluded = round(rounded / spacing) % 2
            margin = 2.0**-23 if eps > 2.0**-23 else 2.0**-52
            values[row, THRESHOLD] = (rounded - spacing / 2) * (1 + margin * is_midpoint_excluded)
        return replace(self, values=values.clip([0.0, *[-np.inf] * TARGETS]))
