"""Tensor operations, including those that a recorded graph must express differently."""

from typing import Any

import torch
from torch import Tensor

from mixnms.backends.torch.stacking import map_fields, split_fields, stack_fields
from mixnms.formulas import Values

FIXED_POINT = 2.0**36
"""Sums are taken in integers with this scale, so that the order of the terms cannot matter."""


def is_recording_graph() -> bool:
    """Whether operations are being recorded, so that no branch may depend on a tensor's values."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def gather_fields(fields: Values, rows: Tensor) -> Values:
    """These rows [M] of each field [N]. ONNX Runtime runs `gather` faster than indexing."""
    return map_fields(
        lambda field, leading: field.gather(
            len(leading), rows.expand(*leading, -1) if leading else rows
        ),
        fields,
    )


def arange_like(values: Tensor) -> Tensor:
    return torch.arange(values.shape[0], device=values.device)


def find_nonzero(mask: Tensor) -> Tensor:
    indices = mask.nonzero().T.reshape(-1)  # ONNX's NonZero is already transposed
    if torch.compiler.is_compiling():  # the exporter's own bound on this size overflows int64
        torch._check(indices.shape[0] < 2**31)
    return indices


def argsort_descending(values: Tensor, count: int | None = None) -> Tensor:
    """The indices of the `count` greatest values along the last axis. Ties are in index order."""
    if not is_recording_graph():
        return values.argsort(descending=True, stable=True)[..., :count]
    # OpenVINO's TopK is not stable, so a second sort orders by run of equal values and by index.
    ranked, order = values.sort(descending=True) if count is None else values.topk(count)
    runs = (
        (ranked < torch.cat([ranked[..., :1], ranked[..., :-1]], -1))
        .float()
        .cumsum(values.ndim - 1)
    )
    return order.gather(values.ndim - 1, (runs + order.float() / (2 * values.shape[-1])).argsort())


def scatter_reduce(initial: Tensor, segment_ids: Tensor, terms: Tensor, reduction: str) -> Tensor:
    """Reduce `terms` [..., M] into `initial` [..., N] by "sum", "amax" or "amin"."""
    axis = initial.ndim - 1  # OpenCV does not take a negative one
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        return _ScatterElements.apply(initial, axis, segment_ids, terms, reduction)
    return initial.scatter_reduce(axis, segment_ids, terms, reduction)


class _ScatterElements(torch.autograd.Function):
    """One ONNX node. The TorchScript exporter would add two `If` nodes that test its rank."""

    @staticmethod
    def forward(_: object, initial: Tensor, *arguments: Any) -> Tensor:
        return initial.scatter_reduce(*arguments)

    @staticmethod
    def symbolic(graph: Any, initial: Any, axis: int, ids: Any, terms: Any, reduction: str) -> Any:
        if graph.opset < 18:
            raise ValueError(f"mixnms needs ONNX opset 18 or later, got {graph.opset}")
        name = {"sum": "add", "amax": "max", "amin": "min"}[reduction]
        output = graph.op("ScatterElements", initial, ids, terms, axis_i=axis, reduction_s=name)
        return output.setType(initial.type())


def to_fixed_point(terms: Tensor) -> Tensor:
    return (terms * FIXED_POINT).round().long()


def reduce_segments(segment_ids: Tensor, terms: Values, zeros: Tensor, reduction: str) -> Values:
    """The "sum" or "amax" of each term [M] in each of N segments, starting from `zeros` [N]."""
    stacked, sizes = stack_fields(terms)
    if reduction == "sum" and not is_recording_graph():  # runtimes narrow int64
        sums = zeros.new_zeros((len(terms), len(zeros)), dtype=torch.int64)
        sums.index_add_(1, segment_ids, to_fixed_point(stacked))
        return (sums.to(zeros.dtype) / FIXED_POINT).unbind()
    initial, segment_ids = zeros.expand(len(terms), -1), segment_ids.expand(len(terms), -1)
    return split_fields(scatter_reduce(initial, segment_ids, stacked, reduction), sizes)
