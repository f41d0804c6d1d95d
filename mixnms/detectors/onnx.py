"""An ONNX detector without Ultralytics' metadata, run on the CPU."""

from __future__ import annotations

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.models.detection import SSD300_VGG16_Weights
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor

from mixnms.detectors.base import DetectorOutput, get_class_names, select_above_threshold
from mixnms.evaluation.files.access import prefix_errors
from mixnms.export import inspection
from mixnms.export.heads import decode_head
from mixnms.saving import PathLike

_COCO_NAMES = get_class_names(SSD300_VGG16_Weights.COCO_V1.meta["categories"])


class OnnxDetector:
    """Preprocesses as the makers of each layout do.

    A model with 80 unnamed classes is taken to be COCO's. Any other labels its classes from 0.
    """

    attachable, nms_iou_threshold, multi_label = False, 0.45, False

    def __init__(self, path: PathLike, layout: str | None = None) -> None:
        with prefix_errors(path):
            model = inspection.load_model(path)
            self._spec, _, _, names = inspection.inspect_model(model, layout)
            self._batch = torch.from_numpy(inspection.create_blank_input(model))
            if self._batch.ndim != 4 or self._batch.shape[1] != 3:
                raise ValueError(
                    f"expected an input [batch, 3, height, width], got {list(self._batch.shape)}"
                )
            if layout is None and self._spec.layout == "yolox" and self._spec.grid is None:
                raise ValueError(
                    "its output does not tell how to preprocess images: pass --layout yolox for "
                    "BGR in [0, 255], or --layout yolov5 for RGB in [0, 1]"
                )
        self._session = inspection.create_session(model)
        is_coco = not names and self._spec.class_count == len(_COCO_NAMES)
        self.class_names = _COCO_NAMES if is_coco else names or None
        self._category_ids = torch.tensor(list(_COCO_NAMES)) if is_coco else None

    def preprocess(self, image: Image) -> tuple[Tensor, float, Tensor]:
        """The model's input; and the scale and xyxy offset from the image's pixels to its own."""
        batch, is_yolox = self._batch.float().clone(), self._spec.layout == "yolox"
        height, width = batch.shape[2:]
        scale = min(height / image.height, width / image.width)
        # YOLOX truncates the size and pads at the bottom right. The others round and center.
        to_integer = int if is_yolox else round
        rows, columns = (max(1, to_integer(size * scale)) for size in (image.height, image.width))
        top, left = (0, 0) if is_yolox else ((height - rows) // 2, (width - columns) // 2)
        pixels = interpolate(pil_to_tensor(image)[None].float(), (rows, columns), mode="bilinear")
        batch[..., top : top + rows, left : left + columns] = pixels.round()
        if is_yolox:
            batch = batch.flip(1)
        elif self._batch.is_floating_point():
            batch /= 255
        return batch.to(self._batch.dtype), scale, torch.tensor([left, top, left, top])

    def __call__(self, image: Image, score_threshold: float) -> DetectorOutput:
        batch, scale, offset = self.preprocess(image)
        raw = self._session.run(None, {self._session.get_inputs()[0].name: batch.numpy()})[0]
        (boxes,), (class_scores,), _ = decode_head(torch.from_numpy(raw[:1]).float(), self._spec)
        if self._spec.is_rotated:
            boxes[:, :2] -= offset[:2]
            boxes[:, :4] /= scale
        else:
            boxes = (box_convert(boxes, self._spec.box_format, "xyxy") - offset) / scale
        boxes, scores, labels = select_above_threshold(boxes, class_scores, score_threshold)
        return boxes, scores, labels if self._category_ids is None else self._category_ids[labels]
