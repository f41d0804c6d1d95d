"""Loads the pickles of 0.1.0 and 0.2.0, which name internal modules, classes and attributes.

Later pickles hold only public options under public names. This module imports nothing from mixnms
or Torch until such a pickle is loaded.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

_TORCHVISION = "mixnms.integrations.torchvision"
_ULTRALYTICS = "mixnms.integrations.ultralytics"


class LegacyState:
    """An object whose class no longer exists. A tuple's items, or slots, become `fields`."""

    fields: Sequence[Any]

    def __new__(cls, *fields: object) -> "LegacyState":
        instance = super().__new__(cls)
        instance.fields = fields
        return instance

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        vars(self).update(state if isinstance(state, dict) else {"fields": state})

    def __call__(self, *args: object) -> None:
        """0.2.0's Ultralytics callback does nothing now: `predict` registers its replacement."""


class LegacyTorchvisionMerger:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = import_module(_TORCHVISION).MergingPostprocessor
        vars(self).update(module=state["stage"], **_migrate_attach_options(state))


class LegacyUltralyticsMerger:
    def __setstate__(self, state: dict[str, Any]) -> None:
        attachment = import_module(_ULTRALYTICS).Attachment(**_migrate_attach_options(state))
        self.__class__, self.__dict__ = type(attachment), vars(attachment)


@dataclass
class LegacyUltralyticsMethod:
    """0.2.0 stored each method of an attached model as `partial(function, model, merger)`."""

    name: str

    def __call__(self, model: object, attachment: object, /, *args: Any, **kwargs: Any) -> object:
        return getattr(attachment, self.name)(model, *args, **kwargs)


def reject_scripting() -> None:
    import_module(_TORCHVISION).reject_scripting()


def _migrate_attach_options(state: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 stored only `candidate_threshold`, and 0.2.0 stored both thresholds in `cuts`."""
    score_threshold, candidate_threshold = None, state.get("candidate_threshold")
    if cuts := state.get("cuts"):
        score_threshold, candidate_threshold = dict(cuts.by_label) or cuts.scores, cuts.candidates
    thresholds = {"score_threshold": score_threshold, "candidate_threshold": candidate_threshold}
    return {"settings": state["settings"], **thresholds}


def migrate_settings_state(state: dict[str, Any]) -> dict[str, Any]:
    """Replace a scorer path by the scorer that was pickled with it, as the file may be gone."""
    if "plan" in state and state["scorer"] not in ("default", "leader"):
        return state | {"scorer": state["plan"].scorer}
    return state


def migrate_scorer_state(state: str | dict[str, Any]) -> str:
    """Return the scorer file, of format 1 or 2, that equals a pickled scorer's attributes."""
    if isinstance(state, str):
        return state
    parts = {name: vars(part) for name, part in state.items() if part is not None}
    format_version = 2 if "score_by_logit" in parts["network"] else 1
    return json.dumps({"format_version": format_version, **parts})


def migrate_postprocess_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of 0.2.0's `export.Postprocess` to its constructor's arguments."""
    if "_request" not in state:
        return state
    settings, _, box_format, _, _, threshold, by_label, _ = state["_request"].fields
    if by_label is not None:
        threshold = by_label.values.tolist() if by_label.are_all else state["_thresholds"]
    names = "candidate_threshold", "max_detections", "max_candidates", "multi_label"
    options = {name: state[name] for name in names}
    options |= {"settings": settings, "box_format": box_format.fields[0]}
    return {"options": options | {"score_threshold": threshold}, "training": state["training"]}


_BOX_FORMAT_NAMES = "BoxFormat", "_decode", "_encode", "_unchanged"
_ROTATED_NAMES = "_cxcywhr_to_raw", "_cxcywhr_from_raw", "_corners_to_raw", "_corners_from_raw"
_LEGACY_NAMES: dict[str, dict[str, object]] = {
    "mixnms.plan": {"Plan": LegacyState},
    "mixnms.boundary.box_formats": dict.fromkeys(_BOX_FORMAT_NAMES + _ROTATED_NAMES, LegacyState),
    "mixnms.boundary.labels": {"Thresholds": LegacyState},
    "mixnms.boundary.requests": {"Request": LegacyState},
    "mixnms.export.postprocess": {"_Constants": LegacyState},
    "mixnms.integrations._defaults": {"ScoreCuts": LegacyState},
    _TORCHVISION: {"_Merger": LegacyTorchvisionMerger, "_refuse_scripting": reject_scripting},
    _ULTRALYTICS: {
        f"_{name}": LegacyUltralyticsMethod(name) for name in ("predict", "val", "train")
    },
    f"{_ULTRALYTICS}.exporting": {"export": LegacyUltralyticsMethod("export")},
    f"{_ULTRALYTICS}.heads": {"HeadMerger": LegacyUltralyticsMerger},
    f"{_ULTRALYTICS}.predicting": {"Installer": LegacyState},
}


def register_legacy_names(package: str) -> None:
    """Define the removed names that pickles look up in `package` and its submodules.

    Call it after those modules are imported. One that no longer exists is created empty.
    """
    for name, attributes in _LEGACY_NAMES.items():
        if name.startswith(package):
            vars(sys.modules.setdefault(name, ModuleType(name))).update(attributes)


register_legacy_names("mixnms.plan")
register_legacy_names("mixnms.boundary")
