"""The modules of `mixnms.formulas`, bound to Torch. They take tensors and stacked fields."""

from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mixnms.backends.torch.stacking import apply_elementwise
from mixnms.formulas import binding, calibration, features, frame, inputs, network, objects, votes

__all__ = ["calibration", "features", "frame", "inputs", "network", "objects", "votes"]


def _take_minimum(value: Tensor, limit: Tensor | float) -> Tensor:
    if isinstance(limit, Tensor):
        return torch.minimum(value, limit)
    if torch.compiler.is_compiling():  # ONNX Script's optimiser breaks a tensor clipped twice
        return torch.where(value > limit, limit, value)
    return value.clamp(max=limit)


def _take_maximum(value: Tensor, limit: Tensor | float) -> Tensor:
    return torch.maximum(value, limit) if isinstance(limit, Tensor) else value.clamp(min=limit)


_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(torch, name) for name in ("where", "sqrt", "log", "exp")},
    "minimum": _take_minimum,
    "maximum": _take_maximum,
    "power": lambda base, exponent: base if exponent == 1 else base**exponent,
}
_xp = SimpleNamespace(**{name: partial(apply_elementwise, f) for name, f in _FUNCTIONS.items()})
_bind = binding.Binder({"xp": _xp})

SHAPES: dict[str, binding.Shape] = {name: _bind(value) for name, value in binding.SHAPES.items()}
GAUSSIANS: dict[str, binding.Gaussian] = {name: _bind(g) for name, g in binding.GAUSSIANS.items()}
if not TYPE_CHECKING:  # the originals have the same signatures
    globals().update({name: _bind(globals()[name]) for name in __all__})
