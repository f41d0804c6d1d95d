"""Ultralytics' `Results` with `std`, and the mapping from the network's input to the image."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from ultralytics.engine.results import Results
from ultralytics.utils import ops

from mixnms.arrays import to_array
from mixnms.integrations.ultralytics.heads import MergedRows

ImageShape = tuple[int, ...]  # height and width
_EDGES = ("left", "top", "right", "bottom")


class MergedResults(Results):
    """Ultralytics' `Results`, with the standard deviation of each box's edges.

    Trackers and users replace, reorder and add rows, so `std` is not stored by row. Each row is
    looked up in the merged boxes that this result derives from.
    """

    _sources: tuple[MergedRows, ...] = ()
    _std_cache: tuple[Any, Any] = (None, None)  # a `data` of the boxes, and its `std`

    @property
    def std(self) -> Any:
        """[K, 4] for the left, top, right and bottom edge, in pixels. NaN for an added row."""
        data = _get_data(self)
        if data is not self._std_cache[0]:
            std = None if data is None else _find_std(data, self.obb is not None, self._sources)
            self._std_cache = data, std
        return self._std_cache[1]

    @std.setter
    def std(self, std: Any) -> None:
        data = _get_data(self)
        self._sources = () if std is None else (MergedRows(to_array(data), to_array(std)),)
        self._std_cache = data, std

    def new(self) -> Results:
        """Indexing, `cpu`, `numpy`, `to` and the trackers build their results with this."""
        return add_std(super().new(), self._sources)

    def summary(self, normalize: bool = False, decimals: int = 5) -> list[dict[str, Any]]:
        """The stock rows with a "std" entry, which `to_json`, `to_df` and `to_csv` then have."""
        rows = super().summary(normalize, decimals)
        if rows:
            std = to_array(self.std) / (2 * self.orig_shape[::-1] if normalize else 1)
            std = np.ma.masked_invalid(std.astype(float).round(decimals))  # NaN becomes None
            for row, values in zip(rows, std.tolist(), strict=True):
                row["std"] = dict(zip(_EDGES, values, strict=True))
        return rows

    def __getstate__(self) -> dict[str, Any]:
        own_names = ("_sources", "_std_cache")
        return {k: v for k, v in vars(self).items() if k not in own_names} | {"std": self.std}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.std = vars(self).pop("std")


def add_std(result: Any, sources: tuple[MergedRows, ...], std: Tensor | None = None) -> Results:
    """Give `result` the `std` of `sources`, in image pixels. Pass `std` if it is already known."""
    if type(result) is Results:
        result.__class__ = MergedResults
    if isinstance(result, MergedResults):
        result._sources += sources
        result._std_cache = (None, None) if std is None else (_get_data(result), std)
    else:  # a custom subclass keeps its type, and gets a plain attribute
        result.std = _find_std(_get_data(result), result.obb is not None, sources)
    return result


def scale_to_image(merged: MergedRows, input_shape: ImageShape, shape: ImageShape) -> MergedRows:
    """Map boxes from the network's input to an image of `shape`, and clip axis-aligned ones."""
    scale, shift, limit = _compute_letterbox(input_shape, shape)
    if merged.rows.shape[1] == 6:
        rows = np.minimum(np.maximum(merged.rows * scale + shift, 0), limit)
    else:
        rows = merged.rows.copy()
        rows[:, :4] *= scale[:4]
        rows[:, :2] += shift[:2]
    return MergedRows(rows, merged.std * scale[:4])


@lru_cache(maxsize=256)
def _compute_letterbox(input_shape: tuple[int, int], shape: tuple[int, int]) -> list[np.ndarray]:
    """Return the scale, shift and upper limit [6] of a row, measured on `scale_boxes`.

    Its rounding differs between versions. Older ones also clip, so the probe is at the centre.
    """
    centre_x, centre_y = input_shape[1] / 2, input_shape[0] / 2
    probe = ops.scale_boxes(input_shape, np.array([centre_x, centre_y, 1, 1]), shape, xywh=True)
    x, y, scale_x, scale_y = probe.tolist()
    shift_x, shift_y = x - centre_x * scale_x, y - centre_y * scale_y
    triples = (scale_x, scale_y, 1), (shift_x, shift_y, 0), (shape[1], shape[0], math.inf)
    return [np.array([x, y, x, y, other, other], np.float32) for x, y, other in triples]


def _get_data(result: Any) -> Any:
    return getattr(result.boxes if result.obb is None else result.obb, "data", None)


def _find_std(data: Any, rotated: bool, sources: tuple[MergedRows, ...]) -> Any:
    """For each row of `data`, the `std` of the nearest source box with the same score, or NaN.

    Trackers change a row's box, and may change its class, but keep its score.
    """
    rows = to_array(data)
    std = np.full((len(rows), 4), np.nan, np.float32)
    best_distances = np.full(len(rows), np.inf)
    tolerance = 0.01 if data.itemsize == 2 else 0  # the scores were rounded to half precision
    box_columns = slice(2 if rotated else 4)
    for source_rows, source_std in sources:
        scores = source_rows[:, -2]
        i, j = np.nonzero(abs(rows[:, -2:-1] - scores) <= tolerance * scores)
        distances = abs(rows[i, box_columns] - source_rows[j, box_columns]).sum(1)
        np.minimum.at(best_distances, i, distances)
        is_nearest = distances == best_distances[i]
        i, j = i[is_nearest], j[is_nearest]
        edges = np.arange(4)
        if rotated:  # older versions swap width and height to keep the angle below 90°
            turns = np.rint((rows[i, 4:5] - source_rows[j, 4:5]) / (math.pi / 2))
            edges = (edges + turns.astype(int)) % 4
        std[i] = source_std[j[:, None], edges]
    if isinstance(data, Tensor):
        return torch.from_numpy(std).to(data.dtype).to(data.device)
    return std.astype(data.dtype)
