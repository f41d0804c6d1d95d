"""Run a benchmark case. The field names of the results are the keys of the JSON output."""

import os
import platform
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from statistics import mean

from mixnms.benchmark.jobs import JOBS
from mixnms.benchmark.timing import Implementation, time_interleaved
from mixnms.benchmark.workloads import Workloads

_MIN_BOXES_FOR_MEMORY = 20_000  # below this, the allocator's granularity dominates
_PACKAGES = "ensemble|lsnms|mixnms|num|onnx|opencv|powerboxes|sahi|supervision|torch|ultralytics"


@dataclass(frozen=True)
class Speed:
    """A time, and for mixnms the ratios of the reference's and the fastest baseline's to it."""

    seconds_per_image: float
    times_reference: float | None
    times_fastest_peer: float | None


@dataclass(frozen=True)
class Timing:
    name: str
    in_place: Speed  # with a cold cache
    hot_loop: Speed | None  # with a warm cache
    peak_bytes_per_box: float | None


@dataclass(frozen=True)
class CaseResult:
    job: str
    load: str
    scale: int
    images: int
    boxes_per_image: float | None
    reference: str
    timings: list[Timing]


def run_case(
    job: str, workload: str, workloads: Workloads, rounds: int, patterns: Collection[str] = ()
) -> CaseResult:
    """Time a job on one workload, against the baselines whose names contain one of `patterns`."""
    case = JOBS[job].build_case(workloads, workload)
    baselines = [] if "none" in patterns else _filter_baselines(list(case.baselines), patterns)
    measurements = time_interleaved(case.implementations + baselines, case.sizes, rounds)
    boxes = mean(case.sizes) / case.images_per_call

    def compute_speed(name: str, field: str) -> Speed:
        seconds = {key: getattr(measurement, field) for key, measurement in measurements.items()}
        fastest = min((seconds[baseline.name] for baseline in baselines), default=None)
        others = seconds.get(case.reference) if name != case.reference else None, fastest
        ratios = (t / seconds[name] if t and name.startswith("mixnms") else None for t in others)
        return Speed(seconds[name] / case.images_per_call, *ratios)

    timings = []
    for name, (_, warm_seconds, peak_bytes) in measurements.items():
        warm = compute_speed(name, "warm_seconds") if warm_seconds else None
        memory = peak_bytes / boxes if peak_bytes and boxes >= _MIN_BOXES_FOR_MEMORY else None
        timings.append(Timing(name, compute_speed(name, "cold_seconds"), warm, memory))
    images = len(case.sizes) * case.images_per_call
    return CaseResult(
        job, workload, workloads.scale, images, boxes or None, case.reference, timings
    )


def describe_machine() -> dict[str, object]:
    installed = sorted((p.name.lower(), p.version) for p in metadata.distributions())
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {name: v for name, v in installed if re.match(_PACKAGES, name)},
    }


def _filter_baselines(
    baselines: list[Implementation], patterns: Collection[str]
) -> list[Implementation]:
    selected = [b for b in baselines if any(p.lower() in b.name.lower() for p in patterns)]
    if patterns and not selected:
        names = ", ".join(baseline.name for baseline in baselines) or "none"
        raise ValueError(f"no baseline of this case matches {list(patterns)}; it has: {names}")
    return selected or baselines
