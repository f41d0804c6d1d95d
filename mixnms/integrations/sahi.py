"""SAHI's sliced prediction, with mixnms as its post-processor."""

from __future__ import annotations

import time
from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from PIL.Image import Image
from sahi import predict
from sahi.annotation import BoundingBox, Mask
from sahi.models.base import DetectionModel
from sahi.prediction import ObjectPrediction, PredictionResult
from sahi.slicing import get_slice_bboxes
from sahi.utils.cv import (
    get_bbox_from_coco_segmentation,
    get_bool_mask_from_coco_segmentation,
    get_coco_segmentation_from_bool_mask,
)

from mixnms import Settings
from mixnms.checks import Label
from mixnms.conversion.call_config import CallConfig, get_call_config
from mixnms.conversion.labels import ScoreThreshold
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.integrations._defaults import resolve_framework_settings
from mixnms.integrations._masks import MaskCrop, merge_instances
from mixnms.settings import OPTION_NAMES

TESTED_VERSIONS = "0.12.0 to 0.17.0"
INTERCEPTED_NAMES = (
    "convert_original_predictions",
    "object_prediction_list",
    "object_prediction_list_per_image",
)
"""The attributes of `DetectionModel` that `_ModelProxy` overrides. No private name is used."""

_POSTPROCESSOR_ARGUMENTS = {
    "postprocess_type",
    "postprocess_match_metric",
    "postprocess_match_threshold",
    "force_postprocess_type",
    "merge_buffer_length",
}
_SLICING_ARGUMENTS = "overlap_height_ratio", "overlap_width_ratio", "auto_slice_resolution"


def get_sliced_prediction(
    image: str | Image | np.ndarray,
    detection_model: DetectionModel,
    slice_height: int | None = None,
    slice_width: int | None = None,
    *,
    confidence_threshold: float | None = None,
    postprocess_class_agnostic: bool = False,
    exclude_classes_by_name: list[str] | None = None,
    exclude_classes_by_id: list[int] | None = None,
    score_threshold: ScoreThreshold | None = None,
    max_detections: int | None = None,
    settings: Settings | None = None,
    **arguments: Any,
) -> PredictionResult:
    """Use in place of `sahi.predict.get_sliced_prediction`.

    SAHI slices the image and runs the model. mixnms then merges the boxes, using the tile that each
    was detected in. The confidence threshold applies to the merged scores too. An object that spans
    tiles gets the union of its fragments' masks. Instances whose masks differ are not merged.

    Args:
        score_threshold: For the merged scores, in place of the confidence threshold, as in
            `mixnms.merge`. A mapping's keys are category ids or names, and a category that it
            lacks keeps the confidence threshold.
        max_detections, settings: As in `mixnms.merge`, but `on_invalid` defaults to "drop".
        **arguments: Options of `mixnms.merge`, and SAHI's other arguments except those that
            configure its own post-processor.
    """
    if replaced := sorted(_POSTPROCESSOR_ARGUMENTS & arguments.keys()):
        raise TypeError(f"mixnms replaces SAHI's post-processor: remove {', '.join(replaced)}")
    if missing := [name for name in INTERCEPTED_NAMES if not hasattr(DetectionModel, name)]:
        raise _create_version_error(f"has no DetectionModel.{missing[0]}")
    options = {name: arguments.pop(name) for name in OPTION_NAMES if name in arguments}
    if postprocess_class_agnostic:
        options["class_agnostic"] = True
    settings = resolve_framework_settings(settings, options)
    thresholds = ThresholdOptions(score_threshold)
    if (default := confidence_threshold) is None:
        default = detection_model.confidence_threshold
    box_format = "xyxyxyxy" if getattr(detection_model, "is_obb", False) else "xyxy"
    config = get_call_config(settings, {}, box_format, thresholds.score_threshold or 0.0)
    uses_names = config.kernel_config.class_table.label_ids
    get_label = attrgetter("category.name" if uses_names else "category.id")

    slicing = {name: arguments.pop(name) for name in _SLICING_ARGUMENTS if name in arguments}
    slicing |= {"slice_height": slice_height, "slice_width": slice_width}
    proxy: Any = _ModelProxy(detection_model)
    result = predict.get_sliced_prediction(
        image,
        proxy,
        confidence_threshold=min(default, thresholds.get_min_score_threshold(default)),
        force_postprocess_type=True,  # otherwise SAHI logs a switch to NMS at a low threshold
        **slicing,
        **arguments,
    )
    image_size = result.image_width, result.image_height
    predictions, tiles = [], []
    for prediction, tile in proxy.iterate_predictions(*image_size, slicing):
        if predict.filter_predictions([prediction], exclude_classes_by_name, exclude_classes_by_id):
            predictions.append(prediction.get_shifted_object_prediction())
            tiles.append(tile)

    start = time.perf_counter()  # as in SAHI, the post-processor starts from shifted predictions
    labels = list(map(get_label, predictions))
    score_threshold = thresholds.resolve_score_threshold(default, labels)
    config = get_call_config(settings, {}, box_format, score_threshold, max_detections)
    if predictions:
        result.object_prediction_list = _merge_predictions(
            predictions, labels, tiles, image_size, config
        )
    result.durations_in_seconds["postprocess"] = time.perf_counter() - start
    return result


def _merge_predictions(
    predictions: list[ObjectPrediction],
    labels: list[Label],
    tiles: list[list[int]],
    image_size: tuple[int, int],
    config: CallConfig,
) -> list[ObjectPrediction]:
    """Return the leaders, with the merged boxes, scores and masks written into them."""
    is_rotated = config.kernel_config.shape == "rotated"
    masks = [prediction.mask for prediction in predictions if prediction.mask is not None]
    if is_rotated:  # SAHI stores the corners as a mask
        boxes = [mask.segmentation[0][:8] for mask in masks]
    else:
        boxes = list(map(_get_box, predictions))
    merged, stitched_masks = merge_instances(
        np.array(boxes, np.float32),
        np.array([prediction.score.value for prediction in predictions], np.float32),
        np.array(labels),
        (lambda row: _read_mask(predictions[row].mask)) if masks and not is_rotated else None,
        np.array(tiles, np.float32),
        image_size,
        config,
    )
    leaders = [predictions[row] for row in merged.keep.tolist()]
    outputs = zip(leaders, merged.boxes.tolist(), merged.scores.tolist(), strict=True)
    for row, (leader, box, score) in enumerate(outputs):
        leader.score.value = score
        if leader.mask is not None:
            if is_rotated or row in stitched_masks:
                polygons = [box] if is_rotated else _trace_polygons(stitched_masks[row])
                leader.mask = Mask(polygons or leader.mask.segmentation, leader.mask.full_shape)
            # SAHI's exports take the box from the mask, so the two must agree.
            box = get_bbox_from_coco_segmentation(leader.mask.segmentation) or box
        if min(box) < 0 or box[2] > image_size[0] or box[3] > image_size[1]:
            box = np.clip(box, 0, 2 * image_size).tolist()
        leader.bbox = BoundingBox(box)
    return leaders


def _get_box(prediction: ObjectPrediction) -> list[float]:
    """Return xyxy with exclusive right and bottom edges. SAHI's box of a mask is inclusive."""
    left, top, right, bottom = prediction.bbox.box
    offset = 0 if prediction.mask is None else 1
    return [left, top, right + offset, bottom + offset]


def _read_mask(mask: Mask | None) -> MaskCrop:
    """Rasterize only the mask's bounding rectangle; `mask.bool_mask` allocates the whole image."""
    if mask is None:
        return MaskCrop(np.zeros((0, 0), bool), 0, 0)
    polygons = [np.reshape(polygon, (-1, 2)).round().astype(int) for polygon in mask.segmentation]
    points = np.concatenate(polygons)
    origin = points.min(axis=0)
    width, height = points.max(axis=0) - origin + 1
    shifted = [(polygon - origin).ravel().tolist() for polygon in polygons]
    return MaskCrop(get_bool_mask_from_coco_segmentation(shifted, width, height), *origin.tolist())


def _trace_polygons(crop: MaskCrop) -> list[list[float]]:
    origin = crop.x - 1, crop.y - 1
    padded = np.pad(crop.pixels, 1)  # SAHI squeezes a mask that is one pixel wide
    return [
        (np.reshape(polygon, (-1, 2)) + origin).ravel().tolist()
        for polygon in get_coco_segmentation_from_bool_mask(padded)
    ]


def _create_version_error(problem: str) -> RuntimeError:
    return RuntimeError(
        f"SAHI {version('sahi')} {problem}. mixnms was tested with SAHI {TESTED_VERSIONS}: "
        "install one of those, or upgrade mixnms"
    )


class _ModelProxy:
    """Forwards all attribute access to a model, but records its predictions and hides them.

    SAHI sees no predictions, so its own post-processor does not run.
    """

    object_prediction_list = object_prediction_list_per_image = ()

    def __init__(self, model: DetectionModel) -> None:
        vars(self).update(_proxied_model=model, _input_origins=[], _recorded_batches=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxied_model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._proxied_model, name, value)

    def convert_original_predictions(self, *, shift_amount: list, **arguments: object) -> None:
        model = self._proxied_model
        model.convert_original_predictions(shift_amount=shift_amount, **arguments)
        self._input_origins.extend(np.reshape(shift_amount, (-1, 2)).tolist())
        predictions = list(chain.from_iterable(model.object_prediction_list_per_image))
        self._recorded_batches.append((len(self._input_origins), predictions))

    def iterate_predictions(
        self, width: int, height: int, slicing: dict[str, Any]
    ) -> Iterator[tuple[ObjectPrediction, list[int]]]:
        """Yield each recorded prediction, in its tile's coordinates, and that tile as xyxy."""
        tiles = get_slice_bboxes(image_height=height, image_width=width, **slicing)
        if self._input_origins[: len(tiles)] != [list(tile[:2]) for tile in tiles]:
            raise _create_version_error("did not convert the predictions of the expected tiles")
        # By origin, not by position: some models omit the list of a tile without predictions.
        tile_by_origin = {tuple(tile[:2]): tile for tile in tiles}
        for input_count, predictions in self._recorded_batches:
            if input_count > len(tiles):  # the full-image pass follows the last tile
                tile_by_origin[0, 0] = [0, 0, width, height]
            for prediction in predictions:
                yield prediction, tile_by_origin[tuple(prediction.bbox.shift_amount)]
