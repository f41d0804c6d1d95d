"""Convert tensors to NumPy arrays and back.

Each copy between a device and the host synchronizes, so tensors are packed into one. No
copy is non-blocking: on Apple's MPS such a copy of a temporary reads memory that has been freed.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, from_numpy

from mixnms.arrays import to_array

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_tensor(values: Tensor | np.ndarray, device: torch.device | str) -> Tensor:
    """A plain, contiguous tensor that no gradient flows through."""
    if isinstance(values, Tensor):
        values = values.dequantize() if values.is_quantized else values
        return values.detach().as_subclass(Tensor).contiguous()
    return from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"])).to(device)


def is_backend_format(boxes: Tensor, scores: Tensor, labels: Tensor) -> bool:
    """Whether these need no conversion. Each one costs a tenth of a call on CUDA."""
    return (
        type(boxes) is type(scores) is type(labels) is Tensor
        and boxes.dtype is scores.dtype is torch.float32
        and labels.dtype is torch.int64
        and boxes.device == scores.device == labels.device
        and not (boxes.requires_grad or scores.requires_grad)
        and boxes.is_contiguous()
        and scores.is_contiguous()
        and labels.is_contiguous()
    )


def concatenate_parts(parts: list[Tensor], are_labels: bool) -> Tensor:
    """Torch would round integers to a float16 among them. Labels therefore become int64."""
    if len(dtypes := {getattr(part, "dtype", None) for part in parts}) > 1:
        if are_labels and all(
            torch.equal(part, Tensor.long(part).to(part.dtype)) for part in parts
        ):
            parts = [part.long() for part in parts]
        elif any(map(Tensor.is_floating_point, parts)):
            dtype = torch.float64 if torch.float64 in dtypes else torch.float32
            parts = [Tensor.to(part, dtype) for part in parts]
    return torch.cat(parts)


def copy_to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Tensors of one device as arrays, in one copy. bfloat16 becomes float32."""
    if tensors[0].is_cpu or not all(map(Tensor.numel, tensors)):
        return [to_array(tensor) for tensor in tensors]
    # As integers, since a device may flush the floats that small integers look like to zero.
    unit = _INTEGERS[min(tensor.itemsize for tensor in tensors)]
    order = _order_by_itemsize(tensors)
    parts = [_view_as_dtype(_flatten_tensor(tensors[i]), unit) for i in order]
    host_parts = dict(zip(order, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True))
    return [
        to_array(host_parts[i].view(tensor.dtype).view(tensor.shape))
        for i, tensor in enumerate(tensors)
    ]


def copy_to_device(
    tensors: Sequence[Tensor], counts: Sequence[list[int]], device: torch.device | str
) -> list[list[Tensor]]:
    """CPU tensors on a device, in one copy, each split into parts with its `counts` of rows.

    Tensors of one dtype and width are split together, so a batch takes no more operations.
    """
    groups: dict[tuple[torch.dtype, torch.Size], list[int]] = {}
    for i in _order_by_itemsize(tensors):
        groups.setdefault((tensors[i].dtype, tensors[i].shape[1:]), []).append(i)
    content = [
        _flatten_tensor(tensors[i]).view(torch.uint8)
        for indices in groups.values()
        for i in indices
    ]
    padding = content[0].new_zeros(8 - sum(map(len, content)) % 8)  # so that any dtype can view it
    packed = torch.cat([*content, padding]).view(tensors[0].dtype).to(device)
    typed = {dtype: _view_as_dtype(packed, dtype) for dtype in {dtype for dtype, _ in groups}}

    parts: dict[int, list[Tensor]] = {}
    byte = 0
    for (dtype, width), indices in groups.items():
        sizes, start = [count for i in indices for count in counts[i]], byte // dtype.itemsize
        if width:
            rows = typed[dtype].as_strided((sum(sizes), *width), (*width, 1), start)
            split = iter(rows.split_with_sizes(sizes))
        else:
            rest = len(typed[dtype]) - start - sum(sizes)
            split = iter(typed[dtype].split_with_sizes([start, *sizes, rest])[1:])
        parts |= {i: list(islice(split, len(counts[i]))) for i in indices}
        byte += sum(tensors[i].nbytes for i in indices)
    return [parts[i] for i in range(len(tensors))]


def _order_by_itemsize(tensors: Sequence[Tensor]) -> list[int]:
    """Packed in this order, each tensor is aligned for its dtype."""
    return sorted(range(len(tensors)), key=lambda i: -tensors[i].itemsize)


def _flatten_tensor(tensor: Tensor) -> Tensor:
    flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
    # contiguous() would leave the stride of a single item as it is, which view() refuses.
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def _view_as_dtype(flat: Tensor, dtype: torch.dtype) -> Tensor:
    return flat if flat.dtype == dtype else flat.view(dtype)
