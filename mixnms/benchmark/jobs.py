"""The jobs of `mixnms bench`: a benchmark case, and the workloads that it runs on."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from mixnms.benchmark import cases, frameworks, graphs
from mixnms.benchmark.workloads import SPARSE_SIZES, Workloads

STARTUP_JOB = "startup"


@dataclass(frozen=True)
class BenchmarkJob:
    build_case: Callable[[Workloads, str], cases.BenchmarkCase]
    real: tuple[str, ...] = ()  # workloads from the data directory
    fallback: tuple[str, ...] = ()  # these replace them if there is no data directory
    synthetic: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # without which the job cannot run


_CANDIDATES = ("deploy", "validation", "heavy", "shelves"), ("demo",)
_YOLO_CANDIDATES = ("deploy", "validation"), ("demo",)
_HEADS = ("yolov8n@0.25", "yolov8n@0.001"), ("demo@0.25", "demo@0.001")
JOBS = {
    "merge": BenchmarkJob(cases.build_merge_case, *_CANDIDATES, (*SPARSE_SIZES, "piled", "scales")),
    "merge_arrays": BenchmarkJob(partial(cases.build_merge_case, on_arrays=True), *_CANDIDATES),
    "options": BenchmarkJob(cases.build_options_case, *_YOLO_CANDIDATES),
    "nms": BenchmarkJob(cases.build_nms_case, ("deploy", "validation", "shelves"), ("demo",)),
    "merge_batch": BenchmarkJob(cases.build_batch_case, ("validation", "shelves"), ("1k",)),
    "merge_dense": BenchmarkJob(cases.build_dense_case, *_HEADS, ("untrained@0.001",)),
    "fuse": BenchmarkJob(cases.build_fuse_case, ("two-models", "four-models"), ("demo",)),
    "rotated": BenchmarkJob(cases.build_rotated_case, ("shelves",), ("1k",)),
    "tiles": BenchmarkJob(cases.build_tiles_case, ("tiled",), ("10k",)),
    "reduce_mixture": BenchmarkJob(cases.build_mixture_case, synthetic=("1k",)),
    "torchvision": BenchmarkJob(
        frameworks.build_torchvision_case, synthetic=("ssdlite", "faster-rcnn")
    ),
    "ultralytics": BenchmarkJob(frameworks.build_ultralytics_case, *_HEADS, (), ("ultralytics",)),
    "supervision": BenchmarkJob(
        frameworks.build_supervision_case, *_YOLO_CANDIDATES, ("masks",), ("supervision",)
    ),
    "sahi": BenchmarkJob(
        frameworks.build_sahi_case, ("yolov8n@0.1",), packages=("sahi", "ultralytics")
    ),
    "export": BenchmarkJob(
        graphs.onnx_graph,
        ("yolov8n@0.25", "yolov8n@0.001", "shelves@0.25"),
        ("demo@0.25",),
        ("many-classes@0.001",),
        ("onnx", "onnxruntime", "ultralytics"),
    ),
}


def select_workloads(
    job_names: Collection[str], workload_names: Collection[str], has_data: bool
) -> dict[str, list[str]]:
    """The workloads of each job to run. No names means all that can run."""
    _check_names("job", job_names, [*JOBS, STARTUP_JOB])
    selected: dict[str, list[str]] = {}
    known: dict[str, None] = {}
    for name, job in JOBS.items():
        if job_names and name not in job_names:
            continue
        defaults = (job.real if has_data else job.fallback) + job.synthetic
        missing = [package for package in job.packages if not find_spec(package)]
        if job_names and missing:
            raise ValueError(f"the job {name!r} needs {missing[0]}, which is not installed")
        if job_names and not defaults:
            raise ValueError(f"the job {name!r} needs real data: set MIXNMS_DATA or pass --data")
        if not missing:
            offered = job.real + job.fallback + job.synthetic
            known |= dict.fromkeys(offered)
            selected[name] = [w for w in offered if w in (workload_names or defaults)]
    _check_names("workload", workload_names, known)
    return {name: workloads for name, workloads in selected.items() if workloads}


def _check_names(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown {noun} {unknown[0]!r}: choose from {', '.join(known)}")
