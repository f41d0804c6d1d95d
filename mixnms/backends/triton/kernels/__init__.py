"""Device code. Triton compiles each kernel on first use, once per machine.

A function whose name ends in `_kernel` is launched on a grid of [programs, images]. A program's
own rows are a column [ROWS, 1] and the rows that they are compared with are a row [1, columns], so
a formula of both gives every pair. Columns beyond an image's count are loaded and then masked.
"""

from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from mixnms.backends.triton.kernels import method, primitives, transfer
from mixnms.formulas.binding import Binder, get_variant_globals

INTERPRETED: bool = triton.knobs.runtime.interpret


@cache
def bind_kernels(shape: str, gaussian: str) -> dict[str, Any]:
    """The functions of `method` and `transfer` for one box type. No Gaussian means NMS."""
    constant: Any = (lambda number: number) if INTERPRETED else tl.constexpr
    names = get_variant_globals(shape, gaussian)
    names |= {"xp": primitives, "divide_exactly": primitives.divide_exactly}
    names |= {"Value": tl.tensor, "Values": tl.tensor}  # Triton evaluates annotations
    binder = Binder(names, ("mixnms.backends.triton.",), jit_function, constant)
    return vars(binder(method)) | vars(binder(transfer))


def jit_function(function: FunctionType) -> Any:
    if INTERPRETED and not function.__name__.endswith("_kernel"):
        return function  # the interpreter would spend a millisecond on entering each call
    if function.__module__.startswith("mixnms.formulas."):
        function.__globals__["range"] = tl.static_range  # their loops index tuples
    sizes = [name for name, hint in function.__annotations__.items() if hint is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)
