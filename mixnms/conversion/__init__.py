"""Between the caller's arguments and results and a backend's: checks, formats and devices."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mixnms.conversion import tensors as tensors
else:

    def __getattr__(name: str) -> ModuleType:
        """`tensors` imports Torch, so it is imported when the first tensor arrives."""
        if name != "tensors":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.tensors")
