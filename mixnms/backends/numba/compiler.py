"""Compile a kernel for one box type and one precision, on first use and once per machine."""

import gc
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types

from mixnms import class_table, formulas, kernel_config
from mixnms.backends.fork_lock import FORK_LOCK
from mixnms.backends.numba.simd import internals, lanes
from mixnms.backends.numba.simd.decorators import entry_point
from mixnms.formulas.binding import Binder, get_variant_globals
from mixnms.saving import write_atomically

Kernel = Callable[..., Any]
"""It does not check its arguments: they must have the types that it was compiled for."""

_DIRECTORY = Path(__file__).parent
_log = logging.getLogger("mixnms")


def make_input_type(dtype: types.Type, dimensions: int) -> types.Array:
    """The type of a read-only array with any strides."""
    return types.Array(dtype, dimensions, "A", readonly=True)


def compile_kernel(
    entry: Callable[..., object],
    signature: tuple[types.Type, ...],
    shape: str,
    gaussian: str | None,
    dtype: np.dtype,
) -> Kernel:
    """Specialize an `entry_point` with the names in `variant`. With no Gaussian, seeding is NMS."""
    if internals.DISABLE_JIT:
        raise RuntimeError(
            "mixnms cannot compile its CPU kernels while NUMBA_DISABLE_JIT is set: "
            'unset it, or give backend="torch"'
        )
    with FORK_LOCK, _disable_garbage_collection():
        function = _get_binder(shape, gaussian, dtype)(entry)
        key = function.__module__, function.__qualname__, signature, internals.describe_target()
        file_name = f"{entry.__name__}-{_compute_digest(repr(key).encode())}.nbc"
        # Not Numba's own cache: that one is used only if it is writable and if the source file's
        # modification time is unchanged, and neither holds in a container image.
        paths = [directory / file_name for directory in _get_cache_directories()]
        for path in paths:
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # missing or truncated
                return internals.deserialize_kernel(path.read_bytes())

        description = f"{entry.__name__} for {gaussian or shape} boxes in {dtype}"
        _log.warning("mixnms: compiling %s; this takes seconds, once", description)
        dispatcher = numba.njit(
            function,
            nogil=True,
            no_cfunc_wrapper=True,
            error_model="numpy",
            fastmath={"contract"} if gaussian else False,
        )
        kernel = dispatcher.compile(signature)
        _save_kernel(internals.serialize_kernel(dispatcher), paths)
        return kernel


def _get_cache_directories() -> list[Path]:
    if internals.CACHE_DIRECTORY:
        return [Path(internals.CACHE_DIRECTORY, "mixnms")]
    user_directory = Path(internals.USER_CACHE_DIRECTORY, "mixnms")
    # A frozen program may be unpacked into a new temporary directory on each start.
    is_frozen = getattr(sys, "frozen", False)
    return [user_directory] if is_frozen else [_DIRECTORY / "__pycache__", user_directory]


def _save_kernel(content: bytes, paths: list[Path]) -> None:
    """Write to the first of `paths` that is writable."""
    for path in paths:
        with suppress(OSError):
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
            return
    _log.warning(
        "mixnms: cannot write to %s, so the next process will compile again; "
        "set NUMBA_CACHE_DIR to a writable directory",
        paths[0].parent,
    )


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Compilation creates millions of objects, and scanning them would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _get_binder(shape: str, gaussian: str | None, dtype: np.dtype) -> Binder:
    """Kernels of one variant have the same helpers, which are then compiled only once."""
    names = {"xp": lanes, "float_dtype": dtype.type, **get_variant_globals(shape, gaussian)}

    def register_copy(function: FunctionType) -> FunctionType:
        # Variants have the same code objects. The name separates their symbols and cache files.
        function.__qualname__ += f"_{gaussian or shape}_{bool(gaussian)}_{dtype}_{_hash_sources()}"
        mode = getattr(function, "compile_mode", None)
        if mode is None:
            lanes.traced(function)
        elif mode is not entry_point:
            # With fused multiply-add, NMS's IoU would round differently from torchvision's.
            internals.register_helper(function, mode.inline, mode.allocates, fuse=bool(gaussian))
        return function

    modules = [file.stem for file in _DIRECTORY.glob("[!_]*.py")]
    packages = (*(f"{__package__}.{name}" for name in modules), f"{__package__}.simd.arena")
    return Binder(names, packages, register_copy)


@cache
def _hash_sources() -> str:
    directories = _DIRECTORY, Path(formulas.__file__).parent
    files = [file for directory in directories for file in sorted(directory.rglob("*.py"))]
    files += [Path(kernel_config.__file__), Path(class_table.__file__)]
    return _compute_digest(b"".join(map(Path.read_bytes, files)))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
