"""Merging or fusing the boxes in files, image by image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mixnms.evaluation.experiments.alignment import (
    LabelScheme,
    align_candidates,
    intersect_label_maps,
)
from mixnms.evaluation.experiments.datasets import align_image_lists
from mixnms.evaluation.experiments.methods import Mixnms
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.results import load_boxes
from mixnms.saving import PathLike


def merge_files(
    paths: Sequence[PathLike],
    *,
    weights: Sequence[float] | None = None,
    score_threshold: float | Sequence[float] | Mapping[int | str, float] = 0.0,
    max_detections: int | None = None,
    annotations: Annotations | None = None,
    labels: LabelScheme = "id",
    **options: object,
) -> Candidates:
    """Merge one candidates or COCO results file, or fuse several.

    With `annotations`, the result takes their image and category ids. `options` are those of
    `mixnms.Settings`. In `score_threshold` and `class_groups`, a class is its name or its label in
    the result.
    """
    if weights is not None and (len(paths) == 1 or len(weights) != len(paths)):
        raise ValueError("give one weight for each of two or more inputs, or none")
    # `tolist` turns NumPy's numbers into Python's, and leaves None and mappings as they are.
    own = {
        "weights": np.array(weights).tolist(),
        "score_threshold": np.array(score_threshold).tolist(),
    }
    method = Mixnms.from_options(options | own)
    sources = [load_boxes(path) for path in paths]
    if annotations is None:
        label_map = None
        _check_consistent_names(sources, paths)
    else:
        pairs = zip(sources, paths, strict=True)
        aligned = [align_candidates(it, annotations, labels, str(path)) for it, path in pairs]
        sources = [source for source, _ in aligned]
        label_map = intersect_label_maps([each for _, each in aligned])
    sources = align_image_lists(sources, paths)
    named = sources if annotations is None else [annotations]
    class_names = {label: name for it in named for label, name in (it.class_names or {}).items()}
    postprocess = method.for_classes(class_names, sources, label_map).build_postprocessor(None)
    names = ", ".join(map(str, paths))
    boxes, scores, merged_labels = [], [], []
    for images in zip(*sources, strict=True):
        with prefix_errors(f"{names}, image {images[0].image_id}"):
            merged = postprocess(images, max_detections)
        boxes.append(merged.boxes)
        scores.append(merged.scores)
        merged_labels.append(merged.labels)
    return Candidates.from_images(boxes, scores, merged_labels, sources[0].image_ids)


def _check_consistent_names(sources: list[Candidates], paths: Sequence[PathLike]) -> None:
    """Raise if the files use one label or image id for different classes or images."""
    meanings: dict[tuple[str, object], tuple[str, PathLike]] = {}
    for source, path in zip(sources, paths, strict=True):
        images = zip(source.image_ids.tolist(), source.file_names or (), strict=False)
        for field, names in (("label", (source.class_names or {}).items()), ("image", images)):
            for number, name in names:
                known, origin = meanings.setdefault((field, number), (name, path))
                if known != name:
                    raise ValueError(
                        f"{field} {number} is {name!r} in {path} and {known!r} in {origin}; "
                        "give annotations, so that both can be matched to them by name"
                    )
