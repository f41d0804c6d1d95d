"""The few operations that NumPy and Torch spell differently. None imports Torch for an array."""

from __future__ import annotations

import sys
from itertools import accumulate, pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    DType = np.dtype | torch.dtype

Array = TypeVar("Array", "Tensor", np.ndarray)


def is_tensor(values: object) -> TypeGuard[Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def is_traced(values: object) -> bool:
    """Whether Torch is recording the call that received `values`."""
    if type(values) is np.ndarray or (torch := sys.modules.get("torch")) is None:
        return False
    return torch.compiler.is_compiling() or torch._C._is_tracing()  # torch.jit's is slower


def get_namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def to_array(values: ArrayLike | Tensor) -> np.ndarray:
    """A host array, without a copy if possible."""
    if is_tensor(values):
        try:
            return values.numpy()
        except (TypeError, RuntimeError):  # on a device, bfloat16, quantized or requires_grad
            values = values.cpu()
            if values.is_quantized or values.dtype == sys.modules["torch"].bfloat16:
                values = values.dequantize()
            return values.numpy(force=True)
    array = np.asarray(values)
    if array.dtype != object:
        return array
    # pandas gives objects for nullable columns, for a column of lists and beside a column of text.
    return np.array(array.tolist()) if array.size else np.empty(array.shape)


def convert_like(values: ArrayLike | Tensor, like: Array) -> Array:
    """`values` as an array if `like` is one, or else as a tensor on its device."""
    if not is_tensor(like):
        return to_array(values)  # type: ignore[return-value]
    if isinstance(values, np.ndarray):
        values = np.require(values, requirements=["C", "W"])
    return get_namespace(like).as_tensor(values, device=like.device)


def get_float_dtype(dtype: DType) -> DType:
    """The dtype of the outputs for inputs of `dtype`: the same, or float32 for integers."""
    if isinstance(dtype, np.dtype):
        return dtype if dtype.kind == "f" else np.dtype(np.float32)
    return dtype if dtype.is_floating_point else sys.modules["torch"].float32


def get_finfo(dtype: DType) -> Any:
    return (np if isinstance(dtype, np.dtype) else sys.modules["torch"]).finfo(dtype)


def cast_array(array: Array, dtype: DType | type) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)  # type: ignore[arg-type]
    return array.to(dtype)  # type: ignore[arg-type]


def fill_indices(size: int, value: int, like: Array) -> Array:
    if isinstance(like, np.ndarray | np.generic):
        return np.full(size, value, np.int64)
    return get_namespace(like).full((size,), value, device=like.device)


def make_range(size: int, like: Array) -> Array:
    if isinstance(like, np.ndarray | np.generic):
        return np.arange(size, dtype=np.int64)
    return get_namespace(like).arange(size, device=like.device)


def find_nonzero(mask: Array) -> Array:
    return mask.nonzero()[0] if isinstance(mask, np.ndarray) else mask.nonzero()[:, 0]


def argsort_descending(values: Array) -> Array:
    """Stable: equal values stay in the order of their indices."""
    if isinstance(values, np.ndarray):
        return (-values).argsort(kind="stable")
    return values.argsort(descending=True, stable=True)


def take_rows(array: Array, rows: Array) -> Array:
    """`array[rows]`, which `take` computes faster in NumPy."""
    return array.take(rows, 0) if isinstance(array, np.ndarray) else array[rows]


def invert_indices(selected: Array, size: int) -> Array:
    """For each index below `size`, its position in `selected`, or -1. Index -1 maps to -1 too."""
    positions = fill_indices(size + 1, -1, selected)
    positions[selected] = make_range(len(selected), selected)
    return positions


def repeat_values(values: list[int], counts: list[int], like: Array) -> Array:
    if isinstance(like, np.ndarray):
        return np.array(values, np.int64).repeat(counts)
    stacked = get_namespace(like).tensor([values, counts], device=like.device)
    return stacked[0].repeat_interleave(stacked[1], output_size=sum(counts))


def split_rows(array: Array, counts: list[int]) -> list[Array]:
    if len(counts) == 1:
        return [array]
    if isinstance(array, np.ndarray):
        return [array[start:stop] for start, stop in pairwise([0, *accumulate(counts)])]
    return list(array.split_with_sizes(counts))
