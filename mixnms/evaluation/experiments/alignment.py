"""Map image ids and labels to those of the annotations. A mismatch is an error, not a low AP."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Literal
from unicodedata import normalize

import numpy as np

from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_files import find_photos
from mixnms.evaluation.files.image_index import find_images, normalize_image_id
from mixnms.evaluation.metrics.matching import IOU_THRESHOLDS, match_detections
from mixnms.saving import PathLike

LabelScheme = Literal["id", "index"]
LabelMap = dict[int, int]
"""Category ids of the annotations, by a detector's own label."""

# With fewer images than this, chance could be mistaken for a mismatch.
MIN_IMAGES_TO_CHECK = 5
# A working detector's best box lies on an object of its class in most images; with shifted
# labels or another image's id it does so in a few percent.
MIN_HIT_FRACTION = 0.2

_REMEDIES = {
    "id": "if label i means the i-th category, as 0 to 79 do for COCO, set labels to index",
    "index": "if they are category ids, set labels to id; else give the candidates class names",
}
_FILE_NAME_KEYS: tuple[Callable[[PurePosixPath], str], ...] = (
    str,
    lambda path: path.name,
    lambda path: path.stem,
)


def align_candidates(
    boxes: Candidates, annotations: Annotations, labels: LabelScheme = "id", name: str = "boxes"
) -> tuple[Candidates, LabelMap]:
    """Give `boxes` the annotations' image and category ids, and check that the two agree.

    File names and class names decide where both sides have them. Otherwise image ids do, and
    `labels` says whether a label is a category's id or its index among the sorted ids.
    Errors and warnings start with `name`. Also returns the map that was applied to the labels.
    """
    with prefix_errors(name):
        image_ids = annotations.image_ids[_find_image_indices(boxes, annotations)]
        boxes = replace(boxes, image_ids=image_ids, file_names=None)
        ground_truth = annotations.like(boxes.boxes).select(image_ids.tolist())
        if boxes.class_names and any(annotations.class_names.values()):
            mappings = [_map_classes_by_name(boxes, ground_truth, name)]
        else:
            mappings = _map_classes_by_number(boxes, annotations, labels)
        if len(mappings) > 1:
            mappings.sort(
                key=lambda it: -_count_hits(_relabel(boxes, it, annotations), ground_truth)
            )
        boxes = _relabel(boxes, mappings[0], annotations)
        _check_agreement(boxes, ground_truth, labels)
    return boxes, mappings[0]


def intersect_label_maps(label_maps: Sequence[LabelMap]) -> LabelMap:
    """The entries on which all detectors agree."""
    return dict(sorted(set.intersection(*(set(each.items()) for each in label_maps))))


def _relabel(boxes: Candidates, categories: LabelMap, annotations: Annotations) -> Candidates:
    boxes = boxes.where(np.isin(boxes.labels, list(categories)))
    present, inverse = np.unique(boxes.labels, return_inverse=True)
    labels = np.array([categories[label] for label in present.tolist()], int)[inverse]
    known = {label: annotations.class_names[label] for label in categories.values()}
    return replace(boxes, labels=labels, class_names=known)


def _find_image_indices(boxes: Candidates, annotations: Annotations) -> np.ndarray:
    if boxes.file_names is not None and any(annotations.file_names):
        return find_files(boxes.file_names, annotations.file_names)
    with prefix_errors("its image ids do not match the annotations"):
        return find_images(boxes.image_ids.tolist(), annotations.image_ids.tolist())


def find_files(queries: Sequence[str], file_names: Sequence[str]) -> np.ndarray:
    """Return each query's index in `file_names`, matched by full path, else name, else stem."""
    paths, query_paths = (list(map(_normalize_path, names)) for names in (file_names, queries))
    for to_key in _FILE_NAME_KEYS:
        keys = [to_key(path) for path in paths]
        counts, query_counts = Counter(keys), Counter(map(to_key, query_paths))
        missing = [key for key, count in query_counts.items() if counts[key] != 1 or count != 1]
        if not missing:
            positions = {key: position for position, key in enumerate(keys)}
            return np.array([positions[to_key(path)] for path in query_paths], int)
    raise ValueError(
        f"{len(missing)} of its file names, such as {missing[0]!r}, match no annotated image "
        "or more than one"
    )


def select_annotated_images(annotations: Annotations, directory: PathLike) -> Annotations:
    """The annotated images that `directory` contains, renamed to their paths in it."""
    paths = find_photos(directory, subfolders=True)
    files = queries = [path.relative_to(directory).as_posix() for path in paths]
    # Without file names, an image file is named after its id.
    pairs = zip(annotations.file_names, annotations.image_ids.tolist(), strict=True)
    listed = [name or f"{normalize_image_id(id_)}.jpg" for name, id_ in pairs]
    if not any(annotations.file_names):
        queries = [f"{normalize_image_id(path.stem)}.jpg" for path in paths]
    for to_key in _FILE_NAME_KEYS:
        known = {to_key(_normalize_path(name)) for name in listed}
        rows = [row for row, it in enumerate(queries) if to_key(_normalize_path(it)) in known]
        if rows:
            break
    else:
        raise ValueError(f"{directory}: none of its images, such as {files[0]!r}, is annotated")
    if len(rows) < len(files):
        left_out = f"{len(files) - len(rows)} of its {len(files)} images"
        warnings.warn(f"{directory}: {left_out} are not annotated, and are left out", stacklevel=2)
    with prefix_errors(directory):
        positions = find_files([queries[row] for row in rows], listed)
    selected = annotations.select(annotations.image_ids[positions].tolist())
    return replace(selected, file_names=[files[row] for row in rows], photos=Path(directory))


def find_class(key: int | str, names: Mapping[int, str]) -> int:
    """The label of a class that is given by its name, or by that label."""
    query = _normalize_name(str(key))
    named = [label for label, name in names.items() if _normalize_name(name) == query]
    if isinstance(key, str) and len(named) == 1:
        return named[0]
    if str(key).lstrip("-").isdecimal() and (not names or int(key) in names):
        return int(key)
    known = ", ".join(f"{label} {name}".strip() for label, name in list(names.items())[:5])
    hint = f"the classes begin with {known}" if names else "these boxes have no class names"
    problem = "more than one class" if len(named) > 1 else "no class"
    raise ValueError(f"an option names {key!r}, which is {problem}; {hint}")


def _normalize_path(name: str) -> PurePosixPath:
    return PurePosixPath(normalize("NFC", name).replace("\\", "/"))


def _normalize_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _map_classes_by_name(boxes: Candidates, ground_truth: Annotations, name: str) -> LabelMap:
    class_names = boxes.class_names or {}
    if unnamed := set(np.unique(boxes.labels).tolist()) - set(class_names):
        raise ValueError(f"label {min(unnamed)} is not among its class names")
    names = {label: _normalize_name(text) for label, text in ground_truth.class_names.items()}
    annotated = {label: names[label] for label in ground_truth.labels.tolist()}
    if len(set(annotated.values())) < len(annotated):
        raise ValueError("classes are matched by name, and two annotated categories share one")
    by_name = {key: label for label, key in [*names.items(), *annotated.items()]}
    keys = {label: _normalize_name(text) for label, text in class_names.items()}
    categories = {label: by_name[key] for label, key in keys.items() if key in by_name}
    if unknown := sorted(annotated[label] for label in set(annotated) - set(categories.values())):
        problem = (
            f"has no class named {', '.join(map(repr, unknown[:5]))}: {len(unknown)} of the "
            f"{len(annotated)} annotated classes cannot be found"
        )
        if 2 * len(unknown) > len(annotated):
            raise ValueError(f"{problem}; use the same class names in both")
        warnings.warn(f"{name}: {problem}, which lowers AP", stacklevel=3)
    return categories


def _map_classes_by_number(
    boxes: Candidates, annotations: Annotations, labels: LabelScheme
) -> list[LabelMap]:
    """The possible maps from a label to a category's id."""
    ids = sorted(annotations.class_names)
    mappings = [dict(enumerate(ids)) if labels == "index" else {label: label for label in ids}]
    # Roboflow lists an unused parent category first, which a model may or may not count.
    if labels == "index" and ids and ids[0] not in annotations.labels:
        mappings.append(dict(enumerate(ids[1:])))
    present = set(np.unique(boxes.labels).tolist())
    if unknown := present - set(mappings[0]):
        remedy = _REMEDIES[labels] if labels == "id" else f"there are {len(ids)} categories"
        raise ValueError(
            f"label {min(unknown)} is no category {labels} of the annotations; {remedy}"
        )
    return [categories for categories in mappings if present <= set(categories)]


def _count_hits(boxes: Candidates, ground_truth: Annotations) -> int:
    """The images whose best box lies on an object of its class."""
    return int((match_detections(boxes.best(1), ground_truth).best_iou >= IOU_THRESHOLDS[0]).sum())


def _check_agreement(boxes: Candidates, ground_truth: Annotations, labels: LabelScheme) -> None:
    is_checked = (np.diff(boxes.offsets) > 0) & (np.diff(ground_truth.offsets) > 0)
    if is_checked.sum() < MIN_IMAGES_TO_CHECK:
        return
    hits = _count_hits(boxes, ground_truth)
    if hits >= MIN_HIT_FRACTION * is_checked.sum():
        return
    classless = _count_hits(
        replace(boxes, labels=np.zeros_like(boxes.labels)),
        replace(ground_truth, labels=np.zeros_like(ground_truth.labels), class_names={0: ""}),
    )
    is_localized = classless > 2 * MIN_HIT_FRACTION * is_checked.sum()
    cause = (
        f"the labels do not match the annotations; {_REMEDIES[labels]}"
        if is_localized
        else "check the image ids, and that boxes are in pixels of the original image"
    )
    raise ValueError(
        f"the best box lies on an object of its class in only {hits} of {is_checked.sum()} images: "
        f"{cause}"
    )
