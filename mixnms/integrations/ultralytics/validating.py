"""Install merging in a validator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from ultralytics.models.yolo.detect import DetectionValidator

from mixnms.integrations.ultralytics.compatibility import replace_nms
from mixnms.integrations.ultralytics.heads import NmsReplacement
from mixnms.integrations.ultralytics.subclassing import build_subclass


def build_validator(
    factory: Callable[..., Any], build_nms: Callable[[Any], NmsReplacement | None], **kwargs: Any
) -> DetectionValidator:
    validator: Any = factory(**kwargs)
    validator_class: Any = type(validator)
    if DetectionValidator not in validator_class.__mro__:
        raise TypeError(f"mixnms needs a DetectionValidator, got {validator_class.__name__}")
    validator.__class__ = build_subclass(validator_class, _MergingValidator)
    validator.build_nms = build_nms
    return validator


class _MergingValidator(DetectionValidator):
    build_nms: Callable[[Any], NmsReplacement | None]

    def init_metrics(self, model: nn.Module) -> None:
        super().init_metrics(model)
        method, nms = DetectionValidator.postprocess, self.build_nms(model)
        self.postprocess_without_nms = method if nms is None else replace_nms(method, nms)

    def postprocess(self, preds: Tensor) -> list[dict[str, Tensor]]:
        self.reached_mixnms = True
        return self.postprocess_without_nms(self, preds)
