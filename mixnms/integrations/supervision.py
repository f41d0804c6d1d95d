"""Merge supervision's `Detections`, of a whole image or from its slicer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
from PIL.Image import Image
from supervision import CompactMask, Detections
from supervision.config import CLASS_NAME_DATA_FIELD, ORIENTED_BOX_COORDINATES

from mixnms import Settings
from mixnms.conversion.call_config import get_call_config
from mixnms.conversion.labels import ScoreThreshold
from mixnms.integrations._defaults import resolve_framework_settings
from mixnms.integrations._masks import MaskCrop, compute_hulls, merge_instances

SlicerCallback = TypeVar("SlicerCallback", bound=Callable[..., Detections | list[Detections]])

# The offsets from a box's edges to its tile's, which stay valid when the slicer moves the box.
_TILE_OFFSETS = "mixnms_tile_offsets"


def merge_detections(
    detections: Detections,
    *,
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
    image_size: tuple[int, int] | None = None,
    settings: Settings | None = None,
    **options: object,
) -> Detections:
    """Use in place of `detections.with_nms()`. Returns new `Detections` by descending confidence.

    Boxes, oriented ones included, and confidences are merged. If there are masks, their overlap
    decides which detections are one object, and an object that spans tiles gets the union of its
    fragments' masks. Other masks, tracker ids and `data` are the leader's. `data["std"]` is added:
    the standard deviation of each edge.

    Args:
        image_size: (width, height). `xyxy` is clipped to it, and tiles may extend beyond it.
        score_threshold, max_detections, settings, **options: As in `mixnms.merge`, but
            `on_invalid` defaults to "drop". Options may name classes as in `data["class_name"]`.
    """
    if "threshold" in options:
        raise TypeError("with_nms's threshold is object_iou_threshold here, and 0.5 by default")
    corners = detections.data.get(ORIENTED_BOX_COORDINATES)
    box_format = "xyxy" if corners is None else "xyxyxyxy"
    settings = resolve_framework_settings(settings, options)
    config = get_call_config(settings, {}, box_format, score_threshold, max_detections)
    if len(detections) == 0:
        return replace(detections, data=_replace_data(detections, np.empty((0, 4))))
    if detections.confidence is None:
        raise ValueError("detections.confidence is None, but merging weights boxes by confidence")

    labels = detections.class_id
    if config.kernel_config.class_table.label_ids and CLASS_NAME_DATA_FIELD in detections.data:
        labels = np.asarray(detections.data[CLASS_NAME_DATA_FIELD])
    result, stitched_masks = merge_instances(
        detections.xyxy if corners is None else np.reshape(corners, (-1, 8)),
        detections.confidence,
        labels,
        None if detections.mask is None else partial(_read_mask, detections.mask),
        _read_tiles(detections, image_size),
        image_size,
        config,
    )

    merged = cast(Detections, detections[result.keep])  # a copy
    merged.xyxy, merged.confidence = compute_hulls(result.boxes), result.scores
    merged.data = _replace_data(merged, result.std)
    if corners is not None:
        merged.data[ORIENTED_BOX_COORDINATES] = result.boxes.reshape(-1, 4, 2)
    if image_size is not None:
        merged.xyxy = merged.xyxy.clip(0, np.tile(image_size, 2), dtype=merged.xyxy.dtype)
    if stitched_masks and merged.mask is not None:
        merged.mask = _replace_masks(merged.mask, stitched_masks)
    return merged


def record_tiles(callback: SlicerCallback) -> SlicerCallback:
    """Wrap an `InferenceSlicer` callback, so that `merge_detections` knows each box's tile.

    The callback is a function or method that takes an image, or a list of images if the slicer has
    a `batch_size`.
    """

    @wraps(callback, updated=())
    def run_callback(*args: Any, **kwargs: Any) -> Detections | list[Detections]:
        arguments = *args, *kwargs.values()
        images = next(item for item in arguments if isinstance(item, np.ndarray | Image | list))
        outputs = callback(*args, **kwargs)
        if isinstance(outputs, Detections):
            return _add_tile_offsets(outputs, images)
        return [_add_tile_offsets(*pair) for pair in zip(outputs, images, strict=True)]  # type: ignore[arg-type]

    return cast(SlicerCallback, run_callback)


def _add_tile_offsets(detections: Detections, image: Any) -> Detections:
    height, width = np.shape(image)[:2]
    offsets = np.array([0, 0, width, height]) - detections.xyxy
    return replace(detections, data={**detections.data, _TILE_OFFSETS: offsets})


def _read_tiles(detections: Detections, image_size: tuple[int, int] | None) -> np.ndarray | None:
    """Return each row's xyxy tile. That of a row without a recorded tile is the whole image."""
    if _TILE_OFFSETS not in detections.data:
        return None
    tiles = np.rint(np.add(detections.xyxy, detections.data[_TILE_OFFSETS]))
    if (is_missing := np.isnan(tiles[:, 0])).any():
        extent = np.ceil(np.nanmax(np.fmax(tiles, detections.xyxy)[:, 2:], axis=0))
        tiles[is_missing] = 0, 0, *(extent if image_size is None else image_size)
    return tiles


def _replace_data(detections: Detections, std: np.ndarray) -> dict[str, np.ndarray | list]:
    data = {key: value for key, value in detections.data.items() if key != _TILE_OFFSETS}
    return data | {"std": std}


def _read_mask(masks: np.ndarray | CompactMask, row: int) -> MaskCrop:
    if isinstance(masks, CompactMask):
        return MaskCrop(masks.crop(row), *masks.offsets[row].tolist())
    return MaskCrop.from_dense(masks[row])


def _replace_masks(
    masks: np.ndarray | CompactMask, crops: dict[int, MaskCrop]
) -> np.ndarray | CompactMask:
    """Return `masks` with the rows in `crops` replaced. Dense masks are modified in place."""
    if not isinstance(masks, CompactMask):
        for row, crop in crops.items():
            MaskCrop(masks[row], 0, 0).get_region(crop.bounds)[:] = crop.pixels
        return masks
    rows = [masks[row : row + 1] for row in range(len(masks))]
    for row, (pixels, x, y) in crops.items():
        rows[row] = CompactMask.from_crops([pixels], np.array([[x, y]]), masks.image_shape)
    return CompactMask.merge(rows)


_stock_concatenate = vars(Detections)["merge"].__func__


@wraps(_stock_concatenate)
def _concatenate_detections(cls: type[Detections], detections_list: list[Detections]) -> Detections:
    items = list(detections_list)
    for key in ("std", _TILE_OFFSETS):
        if any(np.shape(item.data.get(key, []))[1:] == (4,) for item in items):
            items = [_add_missing_column(item, key) for item in items]
    return _stock_concatenate(cls, items)


def _add_missing_column(detections: Detections, key: str) -> Detections:
    if key in detections.data:
        return detections
    column = np.full((len(detections), 4), np.nan, np.float32)
    return replace(detections, data={**detections.data, key: column})


# `Detections.merge` rejects inputs whose `data` keys differ, and has no hook. The wrapper fills the
# two keys that mixnms adds with NaN, so it only changes calls that would otherwise raise.
Detections.merge = classmethod(_concatenate_detections)  # type: ignore[assignment, method-assign]
