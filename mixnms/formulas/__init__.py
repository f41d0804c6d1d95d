"""Every formula of the box reduction, written once as elementwise arithmetic.

As written, the formulas take NumPy arrays. A backend runs them on its own values (tensors, SIMD
lanes or Triton blocks) after `binding.Binder` has replaced `xp` with its own `where`, `minimum`,
`maximum`, `sqrt`, `log`, `exp` and `power`. So that all three compilers accept them, formulas use
tuples and operators only: no `**`, no `abs`, no nested unpacking and no value-dependent branch.

Two modules define a box type, with the interfaces in `binding`: a `Shape` has its fields and its
overlap, and a `Gaussian` has its KL divergences.
"""

from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any
"""One number for each box, in the representation of the backend that runs the formula."""

Values: TypeAlias = tuple[Value, ...]

xp: Any = np
"""The array namespace."""

TINY = 1e-18
"""Keeps divisions finite for boxes without area. Its inverse square still fits float32.

Guard with `maximum(x, TINY)`: the ONNX exporter's optimiser simplifies `x + TINY` to `x`.
"""

MAX_COORDINATE = 1e15
"""Bounds the magnitude of a coordinate, so that squared offsets fit float32."""
