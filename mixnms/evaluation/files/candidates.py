"""A detector's boxes on many images, and the `.npz` file that stores them."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from mixnms.evaluation.files.access import check_size, prefix_errors
from mixnms.evaluation.files.geometry import get_box_format, is_rotated
from mixnms.evaluation.files.image_index import (
    ImageId,
    compute_image_indices,
    compute_offsets,
    find_images,
    index_images,
    select_image_rows,
)
from mixnms.saving import PathLike, write_atomically

FORMAT_VERSION = 1
REQUIRED_ARRAYS = ("boxes", "scores", "labels", "image_ids", "offsets")

ImageValues = torch.Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float]]


@dataclass(frozen=True, eq=False)
class ImageCandidates:
    """One image's rows of `Candidates`, as views."""

    image_id: ImageId
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    tiles: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Candidates:
    """Scored boxes of M images, before or after merging. Iterating gives one image at a time.

    Attributes:
        boxes: float32 [N, 4] xyxy in pixels, or [N, 5] cxcywhr if they are rotated.
        scores: float32 [N].
        labels: int64 [N].
        image_ids: [M], integers or strings. Images without boxes are listed too.
        offsets: int64 [M + 1]. Image m has rows `offsets[m]:offsets[m + 1]`.
        tiles: float32 [N, 4], the xyxy tile that each box came from.
        file_names: M names. When given, they and not the ids match images to annotations.
        class_names: Names by label. When given, they match classes to annotations.
        score_cut: The score below which the detector's boxes were discarded.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    image_ids: np.ndarray
    offsets: np.ndarray
    tiles: np.ndarray | None = None
    file_names: Sequence[str] | None = None
    class_names: Mapping[int, str] | None = None
    score_cut: float | None = None

    def __post_init__(self) -> None:
        rows, images = np.size(self.scores), np.size(self.image_ids)
        columns = 5 if is_rotated(np.asarray(self.boxes)) else 4
        self._convert_field("scores", (rows,), np.float32)
        self._convert_field("boxes", (rows, columns), np.float32)
        self._convert_field("labels", (rows,), np.int64)
        self._convert_field("image_ids", (images,), None)
        self._convert_field("offsets", (images + 1,), np.int64)
        if self.tiles is not None:
            self._convert_field("tiles", (rows, 4), np.float32)
        if self.offsets[0] != 0 or self.offsets[-1] != rows or (np.diff(self.offsets) < 0).any():
            raise ValueError(f"offsets must increase from 0 to the number of boxes, {rows}")
        if self.file_names is not None and len(self.file_names) != images:
            raise ValueError(f"expected {images} file_names, got {len(self.file_names)}")
        index_images(self.image_ids.tolist())
        if self.class_names is not None:
            object.__setattr__(self, "class_names", normalize_class_names(self.class_names))

    def _convert_field(self, name: str, shape: tuple[int, ...], dtype: type | None) -> None:
        values = np.asarray(getattr(self, name))
        if values.shape != shape:
            raise ValueError(f"expected {name} of shape {list(shape)}, got {list(values.shape)}")
        if dtype is np.int64 and values.dtype.kind == "f" and (values != np.floor(values)).any():
            raise ValueError(f"{name} must be integers")
        object.__setattr__(self, name, np.ascontiguousarray(values, dtype=dtype))

    @classmethod
    def from_images(
        cls,
        boxes: Sequence[ImageValues],
        scores: Sequence[ImageValues],
        labels: Sequence[ImageValues],
        image_ids: Sequence[ImageId] | np.ndarray | None = None,
        *,
        tiles: Sequence[ImageValues] | None = None,
        file_names: Sequence[str] | None = None,
        class_names: Mapping[int, str] | None = None,
        score_cut: float | None = None,
    ) -> Candidates:
        """Concatenate one tensor or array per image. The ids default to 0, 1, 2 and so on."""
        counts = [len(image_scores) for image_scores in scores]
        return cls(
            boxes=_concatenate_images("boxes", boxes, counts, (4,)),
            scores=_concatenate_images("scores", scores, counts),
            labels=_concatenate_images("labels", labels, counts),
            image_ids=np.asarray(range(len(counts)) if image_ids is None else image_ids),
            offsets=compute_offsets(counts),
            tiles=None if tiles is None else _concatenate_images("tiles", tiles, counts, (4,)),
            file_names=file_names,
            class_names=class_names,
            score_cut=score_cut,
        )

    @classmethod
    def load(cls, path: PathLike) -> Candidates:
        """Read a candidates file. Pickled arrays are rejected."""
        with prefix_errors(path, TypeError, EOFError, MemoryError, zlib.error):
            arrays = _read_arrays(path)
            version = int(arrays.get("format_version", 1))
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"has format version {version}, and this mixnms reads {FORMAT_VERSION}; "
                    "upgrade mixnms"
                )
            if missing := [name for name in REQUIRED_ARRAYS if name not in arrays]:
                raise ValueError(f"is not a candidates file: it lacks {', '.join(missing)}")
            return cls(
                **{name: arrays[name] for name in REQUIRED_ARRAYS},
                tiles=arrays.get("tiles"),
                file_names=arrays["file_names"].tolist() if "file_names" in arrays else None,
                class_names=_parse_class_names(arrays),
                score_cut=float(arrays["score_cut"]) if "score_cut" in arrays else None,
            )

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        """Write a candidates file, atomically and never over one of `inputs`."""
        arrays = {name: getattr(self, name) for name in REQUIRED_ARRAYS}
        arrays |= {
            "format_version": FORMAT_VERSION,
            "image_ids": self.image_ids.tolist(),  # an object array would be pickled
            "tiles": self.tiles,
            "score_cut": self.score_cut,
        }
        if self.file_names is not None:
            arrays["file_names"] = [str(name) for name in self.file_names]
        if self.class_names is not None:
            arrays["class_ids"] = [int(label) for label in self.class_names]
            arrays["class_names"] = list(self.class_names.values())
        with write_atomically(path, inputs) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **{k: v for k, v in arrays.items() if v is not None})

    @property
    def box_format(self) -> str:
        """The `box_format` argument for `mixnms.merge`."""
        return get_box_format(self.boxes)

    def __len__(self) -> int:
        return len(self.image_ids)

    def __iter__(self) -> Iterator[ImageCandidates]:
        for index, image_id in enumerate(self.image_ids.tolist()):
            rows = slice(self.offsets[index], self.offsets[index + 1])
            yield ImageCandidates(image_id, **self._index_fields(rows))

    def select(self, image_ids: Iterable[ImageId]) -> Candidates:
        """The given images, in the given order."""
        indices = find_images(image_ids, self.image_ids.tolist())
        rows, offsets = select_image_rows(self.offsets, indices)
        names = None if self.file_names is None else [self.file_names[m] for m in indices]
        return self._take_rows(rows, offsets, image_ids=self.image_ids[indices], file_names=names)

    def with_images(self, image_ids: Sequence[ImageId]) -> Candidates:
        """The given images, in the given order, empty where they are not listed here."""
        index = index_images(self.image_ids.tolist())
        # An empty image is appended, for the missing ones to point to.
        indices = np.array([index.get(key, len(self)) for key in index_images(image_ids)], int)
        rows, offsets = select_image_rows(np.append(self.offsets, self.offsets[-1]), indices)
        ids = np.array(image_ids, object)
        return self._take_rows(rows, offsets, image_ids=ids, file_names=None)

    def where(self, mask: np.ndarray) -> Candidates:
        """The rows at which `mask` is true. Every image stays listed."""
        rows = np.flatnonzero(mask)
        return self._take_rows(rows, np.searchsorted(rows, self.offsets))

    def above(self, cut: float) -> Candidates:
        """The boxes that score more than `cut`, as if the detector had used that threshold."""
        return replace(self.where(self.scores > cut), score_cut=max(cut, self.score_cut or 0.0))

    def best(self, limit: int) -> Candidates:
        """Each image's `limit` best boxes, by descending score."""
        ranked = [
            start + np.argsort(-image.scores, kind="stable")[:limit]
            for start, image in zip(self.offsets, self, strict=False)
        ]
        offsets = compute_offsets([len(rows) for rows in ranked])
        return self._take_rows(np.concatenate([np.empty(0, int), *ranked]), offsets)

    def best_of_each_class(self, limit: int) -> Candidates:
        """The `limit` best boxes of each class of each image, by descending score in the image."""
        ranked = self.best(len(self.scores))
        classes, class_indices = np.unique(ranked.labels, return_inverse=True)
        groups = compute_image_indices(ranked.offsets) * len(classes) + class_indices
        order = np.argsort(groups, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return ranked.where(ranks < limit)

    def _take_rows(self, rows: np.ndarray, offsets: np.ndarray, **changes: Any) -> Candidates:
        return replace(self, offsets=offsets, **self._index_fields(rows), **changes)

    def _index_fields(self, rows: np.ndarray | slice) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("boxes", "scores", "labels", "tiles")}
        return {name: None if field is None else field[rows] for name, field in fields.items()}


def normalize_class_names(names: Mapping[int, str]) -> dict[int, str]:
    """Convert to Unicode NFC, since names that come from macOS file names are in NFD."""
    return {label: normalize("NFC", str(name)) for label, name in names.items()}


def _concatenate_images(
    name: str, parts: Sequence[ImageValues], counts: list[int], row_shape: tuple[int, ...] = ()
) -> np.ndarray:
    if [len(part) for part in parts] != counts:
        raise ValueError(f"{name} and scores must have the same number of rows in every image")
    # An empty list has no columns to agree with the others, but an empty array keeps its own.
    arrays = [_to_numpy(part) for part in parts if len(part)]
    arrays = arrays or [part for part in map(_to_numpy, parts) if part.ndim == 1 + len(row_shape)]
    return np.concatenate(arrays) if arrays else np.empty((0, *row_shape))


def _to_numpy(values: ImageValues) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except zipfile.BadZipFile as error:
        raise ValueError(f"is not a complete .npz candidates file ({error})") from error


def _parse_class_names(arrays: dict[str, np.ndarray]) -> dict[int, str] | None:
    if "class_names" not in arrays:
        return None
    names = arrays["class_names"].tolist()
    labels = arrays.get("class_ids", np.arange(len(names))).tolist()
    if len(labels) != len(names):
        raise ValueError(f"has {len(labels)} class_ids and {len(names)} class_names")
    return dict(zip(labels, names, strict=True))
