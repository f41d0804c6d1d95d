"""torchvision's detectors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping

from PIL.Image import Image
from torch import nn
from torchvision import models
from torchvision.transforms.functional import to_tensor

from mixnms.detectors.base import DetectorOutput, get_class_names
from mixnms.integrations.torchvision import detach, get_postprocess_module


class TorchvisionDetector:
    """Runs a copy of the model whose NMS suppresses nothing. Its own top-k limits still apply."""

    attachable, multi_label = True, True

    def __init__(self, model: nn.Module, class_names: Mapping[int, str] | None = None) -> None:
        self.class_names = class_names
        self._model = detach(copy.deepcopy(model)).eval()
        self._stage = stage = get_postprocess_module(self._model)
        self.nms_iou_threshold: float = stage.nms_thresh
        stage.nms_thresh, stage.detections_per_img = 1.0, sys.maxsize
        stage.mask_head = stage.keypoint_head = None  # or they would run on every candidate

    @classmethod
    def from_pretrained(cls, name: str, device: str = "cpu") -> TorchvisionDetector:
        """The model of that name with its default weights, which torchvision downloads once."""
        weights = models.get_model_weights(name)["DEFAULT"]
        model = models.get_model(name, weights=weights).to(device)
        return cls(model, get_class_names(weights.meta["categories"]))

    def __call__(self, image: Image, score_threshold: float) -> DetectorOutput:
        self._stage.score_thresh = score_threshold
        device = next(self._model.parameters()).device
        (outputs,) = self._model([to_tensor(image).to(device)])
        return outputs["boxes"], outputs["scores"], outputs["labels"]
