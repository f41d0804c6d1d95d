"""Time implementations with a cold cache, as after a forward pass, and with a warm cache."""

import ctypes
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.models import mobilenet_v3_small

from mixnms.evaluation.threads import limit_torch_threads

Arguments = tuple[Any, ...]

_MIN_WARM_SECONDS, _TARGET_COLD_SECONDS = 0.02, 0.3  # for an implementation in one round
_SLOW_SECONDS = 1.0  # a baseline whose pass takes longer is timed once
_MAX_COLD_CALLS = 10
_FLUSH_BYTES, _CACHE_LINE_BYTES = 64 << 20, 64


@dataclass(frozen=True)
class Implementation:
    """A function and the arguments of each call. The names of those of mixnms start with "mixnms".

    Attributes:
        read_seconds: For a framework that runs its model and times its own post-processing: gets
            that time from the function's output. There is then no warm-cache time.
    """

    name: str
    function: Callable[..., Any]
    calls: Sequence[Arguments]
    threads: int = 1
    read_seconds: Callable[[Any], float] | None = None

    def time_passes(self, passes: int = 1) -> float:
        """Mean seconds per call, in a loop over all calls."""
        function, calls = self.function, list(self.calls) * passes
        with limit_torch_threads(self.threads):
            start = time.perf_counter()
            for arguments in calls:
                function(*arguments)
            return (time.perf_counter() - start) / len(calls)

    def time_cold_call(self, index: int) -> float:
        """Seconds for one call with a cold cache, on inputs that were just written."""
        with limit_torch_threads(self.threads):
            flush_caches()
            arguments = _copy_arrays(self.calls[index])
            start = time.perf_counter()
            output = self.function(*arguments)
            elapsed = time.perf_counter() - start
        return self.read_seconds(output) if self.read_seconds else elapsed


class Measurement(NamedTuple):
    """An implementation's mean time per call, and the memory that a pass needs."""

    cold_seconds: float
    warm_seconds: float | None
    peak_bytes: int | None


def time_interleaved(
    implementations: Sequence[Implementation], sizes: Sequence[int], rounds: int
) -> dict[str, Measurement]:
    """Alternate between implementations, so that a busy machine slows them all equally.

    `sizes` has the number of boxes in each call.
    """
    estimates, peaks, repeated = {}, {}, []
    for implementation in implementations:
        name, is_mixnms = implementation.name, implementation.name.startswith("mixnms")
        # A first call loads and compiles. A baseline's single large call is too slow to repeat.
        if is_mixnms or len(sizes) > 1 or max(sizes) < 10_000:
            implementation.function(*implementation.calls[0])
        estimates[name], peaks[name] = measure_peak_bytes(implementation.time_passes)
        if is_mixnms or implementation.read_seconds or estimates[name] * len(sizes) < _SLOW_SECONDS:
            repeated.append(implementation)
    affordable = int(_TARGET_COLD_SECONDS / max(estimates[item.name] for item in repeated))
    indices = select_typical_calls(sizes, min(max(affordable, len(sizes)), _MAX_COLD_CALLS))

    cold: dict[tuple[str, int], list[float]] = {}
    warm: dict[str, list[float]] = {}
    for _ in range(rounds):
        for index in indices:
            for item in repeated:
                cold.setdefault((item.name, index), []).append(item.time_cold_call(index))
        for item in repeated:
            if not item.read_seconds:
                passes = 1 + int(_MIN_WARM_SECONDS / (estimates[item.name] * len(sizes)))
                warm.setdefault(item.name, []).append(item.time_passes(passes))

    # A cold cache adds microseconds, which are negligible in a slow baseline's single pass.
    measurements = {name: Measurement(t, t, peaks[name]) for name, t in estimates.items()}
    for name in (item.name for item in repeated):
        cold_seconds = mean(median(cold[name, index]) for index in indices)
        warm_seconds = median(warm[name]) if name in warm else None
        measurements[name] = Measurement(cold_seconds, warm_seconds, peaks[name])
    return measurements


def select_typical_calls(sizes: Sequence[int], count: int) -> list[int]:
    """`count` indices at even quantiles of `sizes`, which preserves the mean size."""
    quantiles = (np.arange(count) + 0.5) / count
    return np.argsort(sizes)[(quantiles * len(sizes)).astype(int)].tolist()


def flush_caches() -> None:
    """Leave the processor as a detector's forward pass does, in a tenth of the time.

    Writing to a large buffer evicts data. A small network then fills the instruction caches and
    the branch predictors with Torch's code. After a real YOLOv8n, all implementations take about
    10% longer than after this.
    """
    buffer, network, image = _create_flush_inputs()
    buffer[::_CACHE_LINE_BYTES] += 1
    with torch.no_grad():
        network(image)


def measure_peak_bytes(function: Callable[[], float]) -> tuple[float, int | None]:
    """The function's result, and on Linux with glibc its increase of peak resident memory.

    Unlike tracemalloc, this includes what C++ and Rust allocate.
    """
    if platform.libc_ver()[0] != "glibc":
        return function(), None
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _read_peak_bytes()
    return function(), _read_peak_bytes() - before


def _read_peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


@cache
def _create_flush_inputs() -> tuple[np.ndarray, torch.nn.Module, torch.Tensor]:
    return np.ones(_FLUSH_BYTES, np.uint8), mobilenet_v3_small().eval(), torch.ones(1, 3, 64, 64)


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copy_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copy_arrays, value))
    return value
