"""A replacement for non-maximum suppression that merges boxes by Gaussian mixture reduction."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mixnms.api.functions import batched_nms, fuse, merge, merge_batch, merge_dense, nms
from mixnms.api.mixture import Mixture, reduce_mixture
from mixnms.api.warm_up import warm_up
from mixnms.result import Result
from mixnms.scorer import Scorer
from mixnms.settings import Settings

__version__ = "0.3.0"

if sys.modules.get("torch"):  # so that torch.export.load finds the operators
    import_module("mixnms.api.operators")

if TYPE_CHECKING:
    from mixnms.integrations import attach, detach
    from mixnms.plotting import plot

__all__ = [
    "Mixture",
    "Result",
    "Scorer",
    "Settings",
    "attach",
    "batched_nms",
    "detach",
    "fuse",
    "merge",
    "merge_batch",
    "merge_dense",
    "nms",
    "plot",
    "reduce_mixture",
    "warm_up",
]

# These load torchvision or Matplotlib, which takes longer than all the rest.
_LAZY_MODULES = {
    "attach": "mixnms.integrations",
    "detach": "mixnms.integrations",
    "plot": "mixnms.plotting",
}


def __getattr__(name: str) -> Any:
    if name == "export":
        return import_module("mixnms.export")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'mixnms' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
