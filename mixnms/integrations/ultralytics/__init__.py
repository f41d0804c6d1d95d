"""Replace the NMS of an Ultralytics model by mixnms.

Ultralytics builds a new predictor whenever the device, the classes or the weights change, so a
callback installs mixnms in each predictor before it runs. Validators and exporters are built for
one call, so `attach` shadows those methods on the model.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from ultralytics.engine.model import Model

from mixnms import Settings, warm_up
from mixnms.conversion.labels import ScoreThreshold
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.export.heads import TASKS
from mixnms.integrations._defaults import resolve_framework_settings
from mixnms.integrations.ultralytics import exporting, predicting, validating
from mixnms.integrations.ultralytics.compatibility import check_compatibility
from mixnms.integrations.ultralytics.heads import NmsReplacement, mark_explicit_iou
from mixnms.migrations import register_legacy_names

__all__ = ["attach", "detach"]

AnyModel = TypeVar("AnyModel", bound=Model)
_METHODS = ("predict", "val", "train", "export")
_EVENTS = ("on_predict_start", "on_predict_batch_end")


def attach(
    model: AnyModel,
    *,
    score_threshold: ScoreThreshold | None = None,
    candidate_threshold: float | None = None,
    settings: Settings | None = None,
    **options: object,
) -> AnyModel:
    """`mixnms.attach` for an Ultralytics model."""
    _check_model(model)
    settings = resolve_framework_settings(settings, options)
    if groups := [[_find_class_index(model, c) for c in group] for group in settings.class_groups]:
        settings = replace(settings, class_groups=groups)
    if isinstance(score_threshold, Mapping):
        score_threshold = {_find_class_index(model, c): t for c, t in score_threshold.items()}
    calibration = settings.kernel_config.scorer.calibration
    if calibration and (unknown := calibration.label_offsets.keys() - model.names.keys()):
        raise ValueError(
            f"the scorer is calibrated for labels {sorted(unknown)}, which are not class indices "
            "of this model: fit it on this model's candidates"
        )
    attachment = Attachment(score_threshold, candidate_threshold, settings)
    box_format = "cxcywhr" if model.task == "obb" else "cxcywh"
    warm_up(dense=True, dtype=np.float32, box_format=box_format, settings=settings)
    predicting.uninstall_merging(model)
    _set_callbacks(model, attachment)
    for name in _METHODS:
        setattr(model, name, partial(getattr(attachment, name), model))
    return model


def detach(model: AnyModel) -> AnyModel:
    """`mixnms.detach` for an Ultralytics model."""
    _check_model(model)
    if names := [name for name in _METHODS if _is_from_mixnms(vars(model).get(name))]:
        predicting.uninstall_merging(model)
        _set_callbacks(model, None)
    for name in names:
        delattr(model, name)
    return model


class Attachment:
    """The options of `attach`, and the methods and callbacks that it adds to a model.

    Pickles of attached models contain the names of this class, its methods and its arguments.
    """

    def __init__(
        self,
        score_threshold: ScoreThreshold | None,
        candidate_threshold: float | None,
        settings: Settings,
    ) -> None:
        check_compatibility()
        self.thresholds = ThresholdOptions(score_threshold, candidate_threshold)
        self.settings = settings

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self.thresholds), "settings": self.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Attachment.__init__(self, **state)

    def predict(self, model: Model, /, *args: Any, **kwargs: Any) -> object:
        _set_callbacks(model, self)  # on every call: users clear the callbacks to reset a tracker
        return type(model).predict(model, *args, **mark_explicit_iou(kwargs, model.overrides))

    def val(self, model: Model, /, validator: Any = None, *args: Any, **kwargs: Any) -> object:
        validator = validator or model.task_map[model.task]["validator"]
        factory = partial(validating.build_validator, validator, self._build_replacement)
        return type(model).val(model, factory, *args, **mark_explicit_iou(kwargs, model.overrides))

    def train(self, model: Model, /, *args: Any, **kwargs: Any) -> object:
        message = "mixnms: training validates with NMS; call model.val() afterwards to score mixnms"
        warnings.warn(message, stacklevel=2)
        return type(model).train(model, *args, **kwargs)

    def export(self, model: Model, /, **kwargs: Any) -> str:
        kwargs = mark_explicit_iou(kwargs, model.overrides)
        return exporting.export_model(model, self.thresholds, self.settings, **kwargs)

    def on_predict_start(self, predictor: Any) -> None:
        predicting.install_merging(predictor, self._build_replacement)

    def on_predict_batch_end(self, predictor: Any) -> None:
        predicting.add_pending_std(predictor)

    def _build_replacement(self, network: Any) -> NmsReplacement | None:
        """Return None, with a warning, if `network` is an export with embedded post-processing."""
        if (getattr(network, "metadata", None) or {}).get("args", {}).get("nms"):
            warnings.warn(
                "mixnms: this export already ends in NMS or in mixnms, so its boxes are returned "
                "unchanged. To merge them with the options of attach, export without nms=True",
                stacklevel=2,
            )
            return None
        return NmsReplacement(self.thresholds, self.settings, network)


def _set_callbacks(model: Model, attachment: Attachment | None) -> None:
    """Put the callbacks of `attachment` first, because a tracker's may wrap `postprocess`."""
    for event in _EVENTS:
        others = [callback for callback in model.callbacks[event] if not _is_from_mixnms(callback)]
        model.callbacks[event] = [getattr(attachment, event), *others] if attachment else others


def _find_class_index(model: Model, label: int | str) -> int:
    if not isinstance(label, str):
        return label
    indices = {name: index for index, name in model.names.items()}
    if label not in indices:
        raise ValueError(f"the model has no class {label!r}: see model.names")
    return indices[label]


def _is_from_mixnms(function: Callable[..., object] | None) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None)
    return str(module).startswith("mixnms.")


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"expected the model that YOLO(...) returns, got {type(model).__name__}")
    if model.task not in TASKS:
        raise ValueError(f"mixnms supports the tasks {list(TASKS)}, not {model.task!r}")
    predicting.check_predictor_class(model.task_map[model.task]["predictor"])


register_legacy_names(__name__)
