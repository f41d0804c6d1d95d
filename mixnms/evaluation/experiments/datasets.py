"""Candidates together with their ground truth, and the split into fit and test images."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import joblib
import msgspec
import numpy as np

from mixnms.conversion.box_formats import FORMATS
from mixnms.conversion.validation import clamp_negative_sizes
from mixnms.evaluation.experiments.alignment import (
    LabelMap,
    LabelScheme,
    align_candidates,
    find_files,
    intersect_label_maps,
)
from mixnms.evaluation.files.access import prefix_errors, read_lines
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import check_boxes
from mixnms.evaluation.files.image_index import ImageId, find_images, normalize_image_id
from mixnms.evaluation.files.results import is_results_file, load_boxes
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.formulas.inputs import SCORE_TOLERANCE
from mixnms.saving import PathLike

Source = Candidates | PathLike
UnlistedImages = Literal["empty", "skip"]
TestImages = float | PathLike | Sequence[ImageId]

SPLIT_RULE = re.compile(r"all|id *% *([1-9]\d*) *== *(\d+)")
# A results file that leaves out more of the annotated images than this was probably made on a
# part of them, and scoring the rest as misses would give a quietly wrong AP.
MAX_UNLISTED_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Dataset:
    """One detector's candidates, or an ensemble's, and the ground truth of the same images."""

    sources: list[Candidates]
    ground_truth: Annotations
    label_map: LabelMap
    """How the labels of `sources` were translated, where all sources agree."""
    max_detections: int | None = None
    """Overrides the protocol's `max_detections`."""

    @classmethod
    def load(
        cls,
        sources: Sequence[Source],
        annotations: Annotations,
        labels: LabelScheme = "id",
        unlisted_images: UnlistedImages | None = None,
    ) -> Dataset:
        loaded = [_load_source(source, annotations, labels, unlisted_images) for source in sources]
        aligned, label_maps = map(list, zip(*loaded, strict=True))
        if unlisted_images == "skip" and not any(map(_omits_empty_images, sources)):
            shared = set.intersection(*(set(boxes.image_ids.tolist()) for boxes in aligned))
            in_order = [each for each in aligned[0].image_ids.tolist() if each in shared]
            aligned = [boxes.select(in_order) for boxes in aligned]
        aligned = align_image_lists(aligned, sources)
        annotations = annotations.like(aligned[0].boxes)
        # The annotations' order makes the bootstrap draw the same images for every detector.
        listed = set(aligned[0].image_ids.tolist())
        image_ids = [image_id for image_id in annotations.image_ids.tolist() if image_id in listed]
        return cls(aligned, annotations, intersect_label_maps(label_maps)).select(image_ids)

    def split(self, test_ids: set[ImageId]) -> tuple[Dataset, Dataset]:
        """The fit images and the test images."""
        image_ids = self.ground_truth.image_ids.tolist()
        return (
            self.select([image_id for image_id in image_ids if image_id not in test_ids]),
            self.select([image_id for image_id in image_ids if image_id in test_ids]),
        )

    def select(self, image_ids: Sequence[ImageId]) -> Dataset:
        sources = [boxes.select(image_ids) for boxes in self.sources]
        return replace(self, sources=sources, ground_truth=self.ground_truth.select(image_ids))

    def resolve_protocol(self, common: MetricConfig) -> MetricConfig:
        """Return `common` with this dataset's `max_detections`."""
        max_detections = self.max_detections or common.max_detections
        return msgspec.structs.replace(common, max_detections=max_detections)

    @cached_property
    def digest(self) -> str:
        """A hash of everything that a fit or a score depends on."""
        return joblib.hash((self.sources, self.ground_truth, self.label_map))


def get_source_name(source: Source) -> str:
    return "candidates" if isinstance(source, Candidates) else str(source)


def _omits_empty_images(source: Source) -> bool:
    return not isinstance(source, Candidates) and is_results_file(source)


def _load_source(
    source: Source, annotations: Annotations, labels: LabelScheme, unlisted: UnlistedImages | None
) -> tuple[Candidates, LabelMap]:
    boxes = source if isinstance(source, Candidates) else load_boxes(source)
    name = get_source_name(source)
    with prefix_errors(name):
        boxes = _sanitize_candidates(boxes)
    if not len(boxes.scores):
        warnings.warn(f"{name}: holds no boxes, so its AP is 0", stacklevel=2)
    boxes, label_map = align_candidates(boxes, annotations, labels, name)
    if not _omits_empty_images(source) or unlisted == "skip":
        return boxes, label_map
    padded = boxes.with_images(annotations.image_ids.tolist())
    annotated = np.diff(annotations.offsets) > 0
    absent = annotated & (np.diff(padded.offsets) == 0)
    if unlisted is None and len(boxes) and absent.sum() > MAX_UNLISTED_FRACTION * annotated.sum():
        raise ValueError(
            f"{name}: has no box for {absent.sum()} of the {annotated.sum()} annotated images; set "
            "unlisted_images to skip if the detector never saw them, or to empty if it did"
        )
    return padded, label_map


def _sanitize_candidates(candidates: Candidates) -> Candidates:
    """Clamp sizes and scores as `mixnms.merge` does, so that all methods get the same rows."""
    box_format, scores = FORMATS[candidates.box_format], candidates.scores
    with np.errstate(invalid="ignore"):
        boxes = clamp_negative_sizes(candidates.boxes, box_format, candidates.offsets.tolist())
    check_boxes(boxes, candidates.offsets, candidates.image_ids)
    if not (np.abs(scores - 0.5) <= 0.5 + SCORE_TOLERANCE).all():
        raise ValueError("has scores outside [0, 1]; logits need a sigmoid first")
    return replace(candidates, boxes=boxes, scores=scores.clip(0, 1))


def align_image_lists(loaded: list[Candidates], sources: Sequence[Source]) -> list[Candidates]:
    """An ensemble's boxes on one list of images. Only COCO results may leave an image out."""
    if len(loaded) == 1:
        return loaded
    if len({boxes.box_format for boxes in loaded if len(boxes.scores)}) > 1:
        raise ValueError(
            f"{', '.join(map(get_source_name, sources))}: some are rotated and some are not"
        )
    image_ids = {
        normalize_image_id(id_): id_ for boxes in loaded[::-1] for id_ in boxes.image_ids.tolist()
    }
    for boxes, source in zip(loaded, sources, strict=True):
        if len(boxes) < len(image_ids) and not _omits_empty_images(source):
            raise ValueError(
                f"{get_source_name(source)}: lists {len(boxes)} of the ensemble's "
                f"{len(image_ids)} images; run every model on the same images"
            )
    return [boxes.with_images(list(image_ids.values())) for boxes in loaded]


def choose_test_images(
    test_images: TestImages, datasets: Sequence[Dataset], annotations: Annotations, seed: int
) -> set[ImageId]:
    """The ids of the images to score. The others are left for fitting.

    Args:
        test_images: "all"; a rule such as "id % 4 == 2"; a fraction of the images, drawn with
            `seed`; ids or file names; or a text file with one of those a line.
    """
    ids = list(dict.fromkeys(id_ for dataset in datasets for id_ in dataset.ground_truth.image_ids))
    if isinstance(test_images, int | float):
        if not 0 < test_images <= 1:
            raise ValueError(f"a fraction of test images must lie in (0, 1], got {test_images}")
        drawn = np.random.default_rng(seed).permutation(len(ids))
        return {ids[position] for position in drawn[: round(test_images * len(ids))]}
    if test_images == "all":
        return set(ids)
    if isinstance(test_images, str) and (rule := SPLIT_RULE.fullmatch(test_images)):
        with prefix_errors(f"the rule {test_images} needs image ids that are numbers"):
            return {id_ for id_ in ids if int(id_) % int(rule[1]) == int(rule[2])}
    if isinstance(test_images, Sequence) and not isinstance(test_images, str):
        return _find_listed_images(test_images, annotations)
    lines = read_lines(test_images)
    with prefix_errors(test_images):
        return _find_listed_images(lines, annotations)


def _find_listed_images(names: Sequence[ImageId], annotations: Annotations) -> set[ImageId]:
    """Names are all ids, or else all file names."""
    try:
        positions = find_images(names, annotations.image_ids.tolist())
    except ValueError as error:
        with prefix_errors(f"{error}, and as a list of files"):
            positions = find_files([str(name) for name in names], annotations.file_names)
    return set(annotations.image_ids[positions].tolist())
