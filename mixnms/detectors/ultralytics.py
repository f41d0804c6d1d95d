"""Ultralytics' YOLO detectors, in any format that it loads."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import box_convert
from ultralytics import RTDETR, YOLO
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import DEFAULT_CFG, ops

from mixnms.detectors.base import DetectorOutput, select_above_threshold
from mixnms.evaluation.files.access import prefix_errors
from mixnms.export.heads import TASKS, HeadSpec, decode_head, is_nms_free
from mixnms.integrations.ultralytics.heads import ModelOutputs, get_head_tensor
from mixnms.saving import PathLike


class UltralyticsDetector:
    """Gives the boxes of any task that has them. Masks and keypoints are left out."""

    attachable, multi_label = True, False
    nms_iou_threshold: float = DEFAULT_CFG.iou or 0.5  # None means 0.5 in predict

    def __init__(self, path: PathLike, device: str = "cpu") -> None:
        with prefix_errors(f"{path}: Ultralytics cannot load it", TypeError, KeyError):
            self._model, self._path, self._device = YOLO(str(path)), path, device
        if self._model.task not in TASKS:
            raise ValueError(f"{path}: expected a model for {TASKS}, got {self._model.task!r}")

    @property
    def class_names(self) -> dict[int, str]:
        return self._model.names

    def run_head(self, image: Image) -> tuple[Tensor, tuple[int, int]]:
        """The raw head, and the (height, width) of the model's input."""
        model: Any = self._model
        model.predict(image, predictor=_HeadRecorder, conf=1.0, device=self._device, verbose=False)
        recorder = model.predictor
        metadata = getattr(recorder.model, "metadata", None) or {}
        if isinstance(model, RTDETR) or "RTDETR" in str(metadata.get("head")):
            raise ValueError(f"{self._path}: is an RT-DETR, and only YOLO's output can be read")
        if metadata.get("args", {}).get("nms"):
            raise ValueError(f"{self._path}: gives boxes after NMS; export it without nms=True")
        return recorder.head, recorder.input_size

    def __call__(self, image: Image, score_threshold: float) -> DetectorOutput:
        head, input_size = self.run_head(image)
        model: Any = self._model
        has_rows = is_nms_free(head.shape, getattr(model.predictor.model, "end2end", False))
        # An export without metadata counts as "detect", and has placeholder class names.
        class_count = None if model.task == "detect" else len(self.class_names)
        spec = HeadSpec("nms-free" if has_rows else "yolov8", class_count, model.task == "obb")
        (boxes,), (class_scores,), _ = decode_head(head.float(), spec)
        boxes = boxes if spec.is_rotated else box_convert(boxes, spec.box_format, "xyxy")
        size = image.height, image.width
        ops.scale_boxes(input_size, boxes[:, :4], size, xywh=spec.is_rotated)  # in place
        return select_above_threshold(boxes, class_scores, score_threshold)


class _HeadRecorder(DetectionPredictor):
    def postprocess(
        self, preds: ModelOutputs, img: Tensor, orig_imgs: list[np.ndarray], **_: object
    ) -> list[Results]:
        self.head, self.input_size = get_head_tensor(preds).clone(), img.shape[2:]
        return [Results(image, path="", names={}) for image in orig_imgs]
