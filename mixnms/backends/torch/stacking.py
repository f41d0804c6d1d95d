"""Evaluate the per-field formulas on stacked tensors, to reduce a graph's operator count.

A formula treats x and y alike, one after the other. If both are rows of one tensor, the operation
on the first row runs on the whole tensor, and the same operation on the second row reuses that
result. Operands from different rows are extracted first, so the values never change. Outside a
graph, fields are plain tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mixnms.formulas import Value, Values


@dataclass(eq=False)
class _FieldStack:
    tensor: Tensor
    size: int
    results: dict[tuple[object, ...], tuple[_FieldStack, Values]] = field(default_factory=dict)
    """By operation and operand ids. Each entry references its operands, to keep the ids unique."""


@dataclass(eq=False)
class StackedField:
    """Row `index` of a stack, with the operators that formulas use."""

    stack: _FieldStack
    index: int


def apply_elementwise(function: Callable[..., Tensor], *operands: Value) -> Value:
    stacked = [operand for operand in operands if isinstance(operand, StackedField)]
    if not stacked or len({(row.index, row.stack.size) for row in stacked}) > 1:
        return function(*map(to_tensor, operands))
    stack, index = stacked[0].stack, stacked[0].index
    inputs = [v.stack.tensor if isinstance(v, StackedField) else v for v in operands]
    key = function, *((id(value),) if isinstance(value, Tensor) else value for value in inputs)
    if key not in stack.results:
        stack.results[key] = _FieldStack(function(*inputs), stack.size), operands
    return StackedField(stack.results[key][0], index)


def _define_operator(name: str) -> None:
    function, name = getattr(operator, name), name.rstrip("_")
    setattr(StackedField, f"__{name}__", lambda *operands: apply_elementwise(function, *operands))
    setattr(StackedField, f"__r{name}__", lambda *pair: apply_elementwise(function, *pair[::-1]))


for _name in "add sub mul truediv neg lt le gt ge and_ or_ invert".split():  # noqa: SIM905
    _define_operator(_name)


def to_tensor(value: Value) -> Any:
    return value.stack.tensor[value.index] if isinstance(value, StackedField) else value


def split_fields(tensor: Tensor, sizes: Sequence[int]) -> Values:
    """The rows of `tensor` [F, ...]. In a graph, they are stacked in groups of these sizes."""
    is_exporting = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    if not (torch.jit.is_tracing() or is_exporting):
        return tensor.unbind()
    fields: list[Value] = []
    for size in sizes:  # not `split`, which OpenVINO cannot convert inside a branch
        start = len(fields)
        if size == 1:
            fields.append(tensor[start])
        else:  # a negative start, because OpenVINO deletes a slice from 0 before a gather
            part = tensor[start - sum(sizes) : start + size] if sizes[1:] else tensor
            stack = _FieldStack(part, size)
            fields += [StackedField(stack, row) for row in range(size)]
    return tuple(fields)


def stack_fields(fields: Values) -> tuple[Tensor, list[int]]:
    """The inverse of `split_fields`, for fields [N]. Adjacent plain tensors form one group."""
    groups = [[fields[0]]]
    for previous, value in pairwise(fields):
        if _is_next_in_group(previous, value):
            groups[-1].append(value)
        else:
            groups.append([value])
    parts = [_stack_group(group) for group in groups]
    return torch.cat(parts) if parts[1:] else parts[0], [len(group) for group in groups]


def _is_next_in_group(previous: Value, value: Value) -> bool:
    if isinstance(previous, StackedField) and isinstance(value, StackedField):
        return value.stack is previous.stack and value.index == previous.index + 1
    return isinstance(previous, Tensor) and isinstance(value, Tensor)


def _stack_group(group: list[Value]) -> Tensor:
    first, size = group[0], len(group)
    if isinstance(first, Tensor):
        return torch.cat(group).reshape(size, -1) if size > 1 else first[None]
    tensor = first.stack.tensor
    return tensor if size == first.stack.size else tensor[first.index : first.index + size]


def map_fields(function: Callable[[Tensor, tuple[int, ...]], Tensor], fields: Values) -> Values:
    """Apply `function(tensor, leading_shape)` to each plain field, and once to each stack."""
    stacks = dict.fromkeys(value.stack for value in fields if isinstance(value, StackedField))
    mapped = {old: _FieldStack(function(old.tensor, (old.size,)), old.size) for old in stacks}
    return tuple(
        StackedField(mapped[value.stack], value.index)
        if isinstance(value, StackedField)
        else function(value, ())
        for value in fields
    )
