"""A config's entries for detectors and for methods."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec.structs import asdict

from mixnms.evaluation.baselines import apply_nms
from mixnms.evaluation.experiments import baseline_methods
from mixnms.evaluation.experiments.alignment import LabelScheme
from mixnms.evaluation.experiments.datasets import Dataset, UnlistedImages
from mixnms.evaluation.experiments.methods import (
    CalibratedMixnms,
    CalibratedNms,
    Method,
    Mixnms,
    Nms,
    NmsRescorer,
    Unchanged,
)
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.metrics.summary import Fraction

METHODS: dict[str, type[Method]] = {
    "unchanged": Unchanged,
    "nms": Nms,
    "linear_soft_nms": baseline_methods.LinearSoftNms,
    "gaussian_soft_nms": baseline_methods.GaussianSoftNms,
    "nms_voting": baseline_methods.NmsVoting,
    "linear_soft_nms_voting": baseline_methods.LinearSoftNmsVoting,
    "gaussian_soft_nms_voting": baseline_methods.GaussianSoftNmsVoting,
    "matrix_nms": baseline_methods.MatrixNms,
    "wbf": baseline_methods.Wbf,
    "sahi": baseline_methods.Sahi,
    "nms_rescorer": NmsRescorer,
    "nms_calibrated": CalibratedNms,
    "mixnms": Mixnms,
    "mixnms_calibrated": CalibratedMixnms,
}

NotEmpty = msgspec.Meta(min_length=1)
Grid = dict[str, Annotated[list[object], NotEmpty]]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class YoloEntry(_Section, frozen=True):
    images: str
    labels: str
    data_yaml: str


AnnotationsEntry = str | YoloEntry


def load_annotations(entry: AnnotationsEntry) -> Annotations:
    if isinstance(entry, str):
        return Annotations.load(entry)
    return Annotations.from_yolo(**asdict(entry))


class DetectorEntry(_Section, frozen=True):
    """One candidates or results file, or several for an ensemble, and what to keep of them."""

    files: str | Annotated[list[str], NotEmpty]
    labels: LabelScheme = "id"
    unlisted_images: UnlistedImages | None = None
    score_cut: Fraction | None = None
    after_nms: Fraction | None = None
    windows: Literal["all", "tiles", "frame"] = "all"
    annotations: AnnotationsEntry = ""  # empty for the config's
    photos: str | None = None
    max_detections: Annotated[int, msgspec.Meta(ge=1)] | None = None
    family: str | None = None

    @classmethod
    def parse(cls, value: object) -> DetectorEntry:
        """From a mapping of the fields, or from the files alone."""
        fields = value if isinstance(value, dict) else {"files": value}
        return msgspec.convert(fields, cls, strict=False)

    def is_related(self, other: DetectorEntry) -> bool:
        """Whether the two are of one family, or read the same file."""
        same_family = self.family is not None and self.family == other.family
        return same_family or not set(self.list_files()).isdisjoint(other.list_files())

    def list_files(self) -> list[str]:
        return [self.files] if isinstance(self.files, str) else self.files

    def list_inputs(self) -> list[str]:
        ground_truth = self.annotations
        return [
            *self.list_files(),
            ground_truth if isinstance(ground_truth, str) else ground_truth.data_yaml,
        ]

    def load(self, annotations: Annotations) -> Dataset:
        dataset = Dataset.load(self.list_files(), annotations, self.labels, self.unlisted_images)
        sources = [self._filter_candidates(source) for source in dataset.sources]
        photos = Path(self.photos) if self.photos else dataset.ground_truth.photos
        ground_truth = dataclasses.replace(dataset.ground_truth, photos=photos)
        return Dataset(sources, ground_truth, dataset.label_map, self.max_detections)

    def _filter_candidates(self, candidates: Candidates) -> Candidates:
        if self.windows != "all":
            with prefix_errors(self.list_files()[0]):
                candidates = candidates.where(
                    _is_from_frame(candidates) == (self.windows == "frame")
                )
        if self.score_cut is not None:
            candidates = candidates.above(self.score_cut)
        return candidates if self.after_nms is None else apply_nms(candidates, self.after_nms)


DetectorEntries = dict[str, DetectorEntry]


class MethodEntry(_Section, frozen=True):
    """One row of the tables for each point of `grid`, at the best point of `best_of`."""

    use: str
    name: str | None = None
    options: dict[str, object] = {}
    grid: Grid = {}
    best_of: Grid = {}
    fit: Literal["own", "all", "others"] | None = None

    @property
    def title(self) -> str:
        return self.name or self.get_method_class().title

    def get_method_class(self) -> type[Method]:
        if self.use not in METHODS:
            raise ValueError(f"unknown method {self.use!r}; choose from {', '.join(METHODS)}")
        return METHODS[self.use]

    def get_search_grid(self) -> Mapping[str, Sequence[object]]:
        return (
            self.best_of
            if self.options or self.grid or self.best_of
            else self.get_method_class().search
        )

    def count_runs(self) -> int:
        return math.prod(map(len, [*self.grid.values(), *self.get_search_grid().values()]))


def _is_from_frame(candidates: Candidates) -> np.ndarray:
    """Return whether each box's tile is the full frame, which contains all other tiles."""
    if candidates.tiles is None:
        raise ValueError("records no tiles, so `windows` cannot choose among them")
    masks = [
        (tiles == [0, 0, *tiles[:, 2:].max(axis=0, initial=0)]).all(axis=1)
        for tiles in np.split(candidates.tiles, candidates.offsets[1:-1])
    ]
    return np.concatenate(masks)
