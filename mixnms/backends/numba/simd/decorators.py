"""Decorators that say how a function becomes a part of a kernel.

A function with one of them is compiled by Numba, and may loop, branch and use memory. A function
with none is plain arithmetic like the formulas, and is traced: see `lanes`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

DecoratedFunction = TypeVar("DecoratedFunction", bound=Callable[..., object])


class CompileMode(NamedTuple):
    inline: bool
    allocates: bool

    def __call__(self, function: DecoratedFunction) -> DecoratedFunction:
        function.__dict__["compile_mode"] = self
        return function


inlined = CompileMode(inline=True, allocates=False)
"""Copied into each of its callers."""
subroutine = CompileMode(inline=False, allocates=False)
"""Long, and called from several places."""
allocating = CompileMode(inline=True, allocates=True)
"""Creates NumPy arrays. The two modes above cannot, as they do not count references."""
entry_point = CompileMode(inline=False, allocates=True)
"""A kernel, which Python calls."""
