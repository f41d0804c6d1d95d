"""mixnms inside other frameworks. Each module imports only its own framework."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from mixnms.conversion.labels import ScoreThreshold
from mixnms.settings import Settings

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


class _Integration(Protocol):
    def attach(self, model: Any, **options: Any) -> Any: ...
    def detach(self, model: Any) -> Any: ...


def attach(
    model: Model,
    *,
    score_threshold: ScoreThreshold | None = None,
    candidate_threshold: float | None = None,
    settings: Settings | None = None,
    **options: object,
) -> Model:
    """Make `model` merge its boxes where it ran NMS, and return it.

    The model's own score threshold and limit on detections apply to the merged boxes. The
    counterpart of its IoU threshold is `object_iou_threshold`. Other models, training and saved
    weights are not affected. A second call replaces the first. The kernels are compiled or loaded
    here, and not on the first image.

    Args:
        model: An Ultralytics `YOLO`, `YOLOWorld` or `YOLOE`, or a torchvision RetinaNet, FCOS,
            SSD, SSDlite, or Faster, Mask or Keypoint R-CNN.
        score_threshold: In place of the model's: a number, a mapping from label to threshold, or
            a sequence indexed by label. A label that a mapping lacks keeps the model's.
        candidate_threshold: Boxes above this score are merged. By default it is the lowest score
            threshold or 0.1, whichever is lower.
        settings, **options: As in `mixnms.merge`, but `on_invalid` defaults to "drop".
    """
    return _import_integration(model).attach(
        model,
        score_threshold=score_threshold,
        candidate_threshold=candidate_threshold,
        settings=settings,
        **options,
    )


def detach(model: Model) -> Model:
    """Restore the NMS of `model`, and return it. A model that is not attached is unchanged."""
    return _import_integration(model).detach(model)


def _import_integration(model: nn.Module) -> _Integration:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "ultralytics" in packages:
        from mixnms.integrations import ultralytics

        return ultralytics
    from mixnms.integrations import torchvision

    return torchvision
