"""A branch and a loop that both `torch.jit.trace` and `torch.export` can record.

Bodies must receive every tensor as an argument: one that they capture would become a constant.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import GenericAlias
from typing import Any

import torch
from torch import Tensor

TensorPair = tuple[Tensor, Tensor]
Body = Callable[..., TensorPair]


def run_untraced(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `function` without recording it. The tracer's state is thread-local."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments, **keywords).result()


def run_shortcut_if(
    condition: Tensor, shortcut: Body, general: Body, *inputs: Tensor
) -> TensorPair:
    """Run `shortcut` if `condition` holds, or else `general`, which must always be valid.

    Only a trace holds the shortcut: `torch.cond` cannot return sizes that depend on values.
    """
    if not torch.jit.is_tracing():
        return general(*inputs)
    shortcut = run_untraced(torch.jit.trace, shortcut, inputs, check_trace=False)
    general = run_untraced(torch.jit.trace, general, inputs, check_trace=False)
    Inputs: Any = _make_tuple_type(inputs)

    def run_branch(condition: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        inputs = torch.jit.annotate(Inputs, (*inputs,))  # unpacks outside the control flow
        if bool(condition):  # each branch unpacks, because OpenVINO cannot return a tuple from one
            first, second = shortcut(*inputs)
        else:
            first, second = general(*inputs)
        return first, second

    return torch.jit.script(run_branch)(condition, inputs)


def run_loop(body: Body, condition: Tensor, state: Tensor, *inputs: Tensor) -> Tensor:
    """While `condition`: `condition, state = body(iteration, state, *inputs)`. Return `state`."""
    zero = torch.zeros((), dtype=torch.int64, device=state.device)
    if not torch.jit.is_tracing():
        return torch.while_loop(
            lambda _, condition, __: condition.clone(),
            lambda iteration, _, state: (iteration + 1, *body(iteration, state, *inputs)),
            (zero, condition, state),
        )[2]
    traced = run_untraced(torch.jit.trace, body, (zero, state, *inputs), check_trace=False)
    Inputs: Any = _make_tuple_type(inputs)

    def run_iterations(
        iteration: Tensor, condition: Tensor, state: Tensor, inputs: Inputs
    ) -> Tensor:
        inputs = torch.jit.annotate(Inputs, (*inputs,))  # unpacks outside the control flow
        while bool(condition):
            condition, state = traced(iteration, state, *inputs)
            iteration = iteration + 1
        return state

    return torch.jit.script(run_iterations)(zero, condition, state, inputs)


def _make_tuple_type(inputs: tuple[Tensor, ...]) -> Any:
    """OpenVINO rejects lists. TorchScript finds this type only if the function's body uses it."""
    return GenericAlias(tuple, (Tensor,) * len(inputs))
