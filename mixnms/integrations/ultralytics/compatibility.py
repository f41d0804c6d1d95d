"""Every assumption about Ultralytics that its user guide does not state, and the check of each.

mixnms reads no underscore-prefixed name. It runs the stock `postprocess` methods with
`non_max_suppression` replaced, so it depends on that call and on the names listed here.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import ultralytics.models.yolo
from ultralytics.utils.checks import check_version

OLDEST_TESTED_VERSION, NEWEST_TESTED_VERSION = "8.3.154", "8.4.277"

INTERNAL_NAMES = (
    "engine.results.Results.new",
    "engine.results.Results.summary",
    "models.yolo.detect.DetectionPredictor.construct_result",
    "models.yolo.detect.DetectionPredictor.construct_results",
    "models.yolo.detect.DetectionValidator.init_metrics",
    "utils.ops.scale_boxes",
)
NMS_CALLERS = (
    "models.yolo.detect.DetectionPredictor.postprocess",
    "models.yolo.detect.DetectionValidator.postprocess",
)
NMS_POSITIONAL_PARAMETERS = ["prediction", "conf_thres", "iou_thres", "classes", "agnostic"]
NMS_KEYWORD_PARAMETERS = {"multi_label", "max_det", "nc", "rotated", "end2end", "return_idxs"}
_NMS = "non_max_suppression"


def check_compatibility() -> None:
    """Raise `RuntimeError` if the installed Ultralytics is too old or lacks a listed name."""
    version = ultralytics.__version__
    if not check_version(version, f">={OLDEST_TESTED_VERSION}"):
        problem = "is too old"
    elif missing := find_missing_names():
        problem = f"lacks {', '.join(missing)}"
    else:
        return
    raise RuntimeError(
        f"Ultralytics {version} {problem}. mixnms is tested with {OLDEST_TESTED_VERSION} to "
        f"{NEWEST_TESTED_VERSION}: install one of those, or upgrade mixnms"
    )


def find_missing_names() -> list[str]:
    missing = []
    for name in INTERNAL_NAMES + NMS_CALLERS:
        try:
            function = attrgetter(name)(ultralytics)
        except AttributeError:
            missing.append(f"ultralytics.{name}")
            continue
        if name in NMS_CALLERS and not _find_nms_modules(function):
            missing.append(f"a call of {_NMS} with the expected parameters in ultralytics.{name}")
    return missing


def replace_nms(method: Any, replacement: Callable[..., object]) -> Callable[..., Any]:
    """Return a copy of `method` that calls `replacement` in place of `non_max_suppression`.

    Only the copy's globals differ, so other models and threads are not affected.
    """
    modules = {
        name: SimpleNamespace(**vars(module) | {_NMS: replacement})
        for name, module in _find_nms_modules(method).items()
    }
    namespace = method.__globals__ | modules
    return FunctionType(method.__code__, namespace, None, method.__defaults__, method.__closure__)


def _find_nms_modules(method: Any) -> dict[str, ModuleType]:
    """Return the global modules through which `method` calls NMS: `nms`, or formerly `ops`."""
    names = method.__code__.co_names
    modules = {}
    for name in names if _NMS in names else ():
        if function := getattr(method.__globals__.get(name), _NMS, None):
            parameters = list(inspect.signature(function).parameters)
            if (
                parameters[:5] == NMS_POSITIONAL_PARAMETERS
                and {*parameters} >= NMS_KEYWORD_PARAMETERS
            ):
                modules[name] = method.__globals__[name]
    return modules
