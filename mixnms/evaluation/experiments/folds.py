"""Which images each fit must leave out, across sets that may share images or only their ids."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PureWindowsPath

import numpy as np

from mixnms.evaluation.experiments.datasets import Dataset, TestImages, choose_test_images
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.image_index import ImageId, normalize_image_id

FoldOfImage = dict[ImageId, int]


def assign_folds(sets: Sequence[Annotations], count: int, seed: int) -> list[FoldOfImage]:
    """Assign each set's images at random. An image that an earlier set has keeps its fold."""
    assigned: dict[str, int] = {}
    for ground_truth in sets:
        shuffled = np.random.default_rng(seed).permutation(
            list(_get_identities(ground_truth).values())
        )
        new = [identity for identity in shuffled.tolist() if identity not in assigned]
        assigned |= {identity: position % count for position, identity in enumerate(new)}
    return _index_by_image_id(sets, assigned)


def assign_sequence_folds(ground_truth: Annotations, count: int) -> FoldOfImage:
    """Assign at most `count` folds that keep consecutive video frames together.

    Images whose names differ only in their last number form a sequence, and each sequence goes to
    one fold. If one has most of the images, the folds are contiguous ranges of frames instead.
    """
    image_ids, names = ground_truth.image_ids.tolist(), ground_truth.file_names
    frames = [_parse_frame(name or str(id_)) for name, id_ in zip(names, image_ids, strict=True)]
    lengths = Counter(sequence for sequence, _ in frames)
    if 2 * max(lengths.values()) > len(frames):
        order = sorted(range(len(frames)), key=frames.__getitem__)
        count = min(count, len(order))
        return {image_ids[index]: rank * count // len(order) for rank, index in enumerate(order)}
    sizes, folds = [0] * count, {}
    for sequence, length in lengths.most_common():
        folds[sequence] = sizes.index(min(sizes))
        sizes[folds[sequence]] += length
    return {id_: folds[sequence] for id_, (sequence, _) in zip(image_ids, frames, strict=True)}


def _parse_frame(name: str) -> tuple[str, int]:
    """Split a name into its sequence and frame number, ignoring Roboflow's `.rf.HASH` suffix."""
    stem = re.sub(r"(\.rf\.\w+)?\.[A-Za-z]\w*$", "", name)
    match = re.fullmatch(r"(.*?)(\d+)\D*", stem)
    return (match[1], int(match[2])) if match else (stem, 0)


def assign_holdout(
    sets: Sequence[Annotations],
    scored: Sequence[Sequence[Dataset]],
    test_images: TestImages,
    seed: int,
) -> list[FoldOfImage]:
    """One fold: the test images of each set's `scored` datasets, held out in every set."""
    held: dict[str, int] = {}
    seen: set[str] = set()
    for ground_truth, datasets in zip(sets, scored, strict=True):
        if datasets:
            identities = _get_identities(ground_truth)
            selected = choose_test_images(test_images, datasets, ground_truth, seed)
            held |= dict.fromkeys({identities[image_id] for image_id in selected} - seen, 0)
            seen |= {
                identities[id_] for dataset in datasets for id_ in dataset.ground_truth.image_ids
            }
    return _index_by_image_id(sets, held)


def get_fold_images(folds: FoldOfImage, fold: int) -> set[ImageId]:
    return {image_id for image_id, its_fold in folds.items() if its_fold == fold}


def _get_identities(annotations: Annotations) -> dict[ImageId, str]:
    """What marks an image as the same in another set: its file's stem, or else its id.

    Two different images with one identity share a fold, which leaks nothing.
    """
    image_ids = annotations.image_ids.tolist()
    stems = [normalize_image_id(PureWindowsPath(name).stem) for name in annotations.file_names]
    distinct = all(stems) and len(set(stems)) == len(stems)
    return dict(
        zip(image_ids, stems if distinct else map(normalize_image_id, image_ids), strict=True)
    )


def _index_by_image_id(sets: Sequence[Annotations], folds: dict[str, int]) -> list[FoldOfImage]:
    return [
        {id_: folds[key] for id_, key in _get_identities(annotations).items() if key in folds}
        for annotations in sets
    ]
