"""Install merging in a predictor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, from_numpy
from ultralytics.engine.model import Model
from ultralytics.engine.results import Results
from ultralytics.models.rtdetr import RTDETRPredictor
from ultralytics.models.yolo.detect import DetectionPredictor

from mixnms.arrays import to_array
from mixnms.conversion.tensors import copy_to_device
from mixnms.integrations.ultralytics.compatibility import replace_nms
from mixnms.integrations.ultralytics.heads import (
    MergedRows,
    ModelOutputs,
    NmsReplacement,
    mark_explicit_iou,
)
from mixnms.integrations.ultralytics.results import MergedResults, add_std, scale_to_image
from mixnms.integrations.ultralytics.subclassing import build_subclass


def check_predictor_class(predictor_class: type) -> None:
    if issubclass(predictor_class, RTDETRPredictor):
        raise TypeError("RT-DETR runs no NMS, so there is nothing for mixnms to replace")
    if not issubclass(predictor_class, DetectionPredictor):
        raise TypeError(f"mixnms needs a DetectionPredictor, got {predictor_class.__name__}")


def install_merging(predictor: Any, build_nms: Callable[[Any], NmsReplacement | None]) -> None:
    """Shadow the `postprocess` of `predictor`, unless that is already done.

    Ultralytics reloads the network if a predictor's class changes. So the method is bound to a
    proxy: an instance of a subclass that shares the predictor's `__dict__`.
    """
    if "nms_replacement" in vars(predictor):
        return
    predictor_class: Any = type(predictor)
    check_predictor_class(predictor_class)
    if (nms := build_nms(predictor.model)) is None:
        return
    nms.keep_on_host = all(
        getattr(getattr(predictor, name), "__func__", None) is getattr(DetectionPredictor, name)
        for name in ("construct_result", "construct_results")
    )
    merging_class = _BoxOnlyPredictor if nms.keep_on_host else _MergingPredictor
    proxy: Any = object.__new__(build_subclass(predictor_class, merging_class))
    proxy.__dict__ = vars(predictor)
    proxy.nms_replacement, proxy.pending_rows = nms, []
    proxy.postprocess_without_nms = replace_nms(DetectionPredictor.postprocess, nms)
    predictor.postprocess = proxy.postprocess


def uninstall_merging(model: Model) -> None:
    """Keep the model's predictor where possible: it holds the loaded network and the trackers."""
    state: dict[str, Any] = vars(model.predictor) if model.predictor else {}
    if isinstance(getattr(state.get("postprocess"), "__self__", None), _MergingPredictor):
        for name in "postprocess", "postprocess_without_nms", "nms_replacement", "pending_rows":
            del state[name]
    elif "postprocess" in state:  # a tracker wrapped it, and holds a reference to the original
        model.predictor = None


def add_pending_std(predictor: Any) -> None:
    """Add `std` for the rows that Ultralytics took from other results of this batch."""
    if pending := getattr(predictor, "pending_rows", None):
        for result in predictor.results:
            add_std(result, tuple(rows for path, rows in pending if path == result.path))
        pending.clear()


class _MergingPredictor(DetectionPredictor):
    nms_replacement: NmsReplacement
    postprocess_without_nms: Callable[..., list[Results]]
    pending_rows: list[tuple[str, MergedRows]]
    model: Any
    batch: Any

    def postprocess(
        self, preds: ModelOutputs, img: Tensor, orig_imgs: list[np.ndarray] | Tensor, **kwargs: Any
    ) -> list[Results]:
        self.reached_mixnms = True
        # TrackTrack makes a second call with a high `iou`, and `tile=True` one call for each tile.
        is_intermediate = "iou" in kwargs or getattr(self.args, "tile", False)
        kwargs = mark_explicit_iou(kwargs, {}) if is_intermediate else kwargs
        results = self.postprocess_without_nms(self, preds, img, orig_imgs, **kwargs)
        for result, merged in zip(results, self.nms_replacement.outputs, strict=True):
            if is_intermediate or not isinstance(result, MergedResults):
                merged = scale_to_image(merged, img.shape[2:], result.orig_shape)
                add_std(result, (merged,))
            if is_intermediate:
                self.pending_rows.append((result.path, merged))
        return results


class _BoxOnlyPredictor(_MergingPredictor):
    def construct_results(
        self, preds: list[Tensor], img: Tensor, orig_imgs: list[np.ndarray]
    ) -> list[Results]:
        """As the stock method, but in NumPy, and with one copy of the batch to the device."""
        outputs, input_shape = self.nms_replacement.outputs, img.shape[2:]
        counts = [len(rows) for rows, _ in outputs]
        if counts != [pred.shape[0] for pred in preds]:
            # The default tracker applies `max_det` after NMS.
            return super().construct_results([p.to(img.device) for p in preds], img, orig_imgs)
        outputs = [
            scale_to_image(MergedRows(to_array(pred)[:, :6], std), input_shape, image.shape[:2])
            for pred, (_, std), image in zip(preds, outputs, orig_imgs, strict=True)
        ]
        if img.is_cpu:
            pairs: Any = [(from_numpy(rows), from_numpy(std)) for rows, std in outputs]
        else:
            fields = [from_numpy(np.concatenate(field)) for field in zip(*outputs, strict=True)]
            pairs = zip(*copy_to_device(fields, [counts, counts], img.device), strict=True)
        return [
            add_std(MergedResults(image, path, self.model.names, rows), (merged,), std)
            for (rows, std), merged, image, path in zip(
                pairs, outputs, orig_imgs, self.batch[0], strict=False
            )
        ]
