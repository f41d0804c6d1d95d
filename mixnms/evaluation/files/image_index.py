"""Rows that are grouped by image: image m has rows `offsets[m]:offsets[m + 1]`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

ImageId = int | str


def normalize_image_id(image_id: ImageId) -> str:
    """The key of an image across files, in which 632, "632" and "000632" are the same."""
    text = normalize("NFC", str(image_id).strip())
    return str(int(text)) if text.isdecimal() else text


def index_images(image_ids: Iterable[ImageId]) -> dict[str, int]:
    """Each image's index by its key."""
    keys = [normalize_image_id(image_id) for image_id in image_ids]
    indices = {key: index for index, key in enumerate(keys)}
    if len(indices) < len(keys):
        raise ValueError(f"image id {Counter(keys).most_common(1)[0][0]} is listed twice")
    return indices


def find_images(query_ids: Iterable[ImageId], image_ids: Iterable[ImageId]) -> np.ndarray:
    """The index in `image_ids` of each of `query_ids`."""
    index = index_images(image_ids)
    try:
        return np.array(
            [index[normalize_image_id(image_id)] for image_id in query_ids], dtype=np.int64
        )
    except KeyError as error:
        raise ValueError(f"there is no image with id {error.args[0]}") from None


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def compute_image_indices(offsets: np.ndarray) -> np.ndarray:
    """The index of each row's image."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def select_image_rows(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the images at `indices`, in that order, and the offsets of those rows."""
    counts = np.diff(offsets)[indices]
    new_offsets = compute_offsets(counts)
    shifts = np.repeat(offsets[indices] - new_offsets[:-1], counts)
    return np.arange(new_offsets[-1]) + shifts, new_offsets


def group_by_image(indices: np.ndarray, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order that groups rows by their image's index, and the offsets that result."""
    counts = np.bincount(indices, minlength=image_count)
    return np.argsort(indices, kind="stable"), compute_offsets(counts)
