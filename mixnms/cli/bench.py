"""`mixnms bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mixnms.cli.common import print_tables

_JOBS_HELP = (
    "Any of merge (with batched_nms), merge_arrays, options, nms, merge_batch, merge_dense, fuse, "
    "rotated, tiles, reduce_mixture, torchvision, ultralytics, supervision, sahi, export and "
    "startup. By default all whose packages are installed."
)
_LOAD_HELP = "Only this workload, as the tables name it, such as deploy or 100k. Repeatable."
_PEER_HELP = "Only baselines with this text in their name, or 'none'. Repeatable."
_SCALE_HELP = "Also run on inputs of this many times the size, and report the growth in time."
_BASELINE_HELP = "A checkout of another version of mixnms, whose start-up is timed too."
_DATA_HELP = "The directory of real detector output."


def run_bench(
    jobs: Annotated[list[str] | None, typer.Argument(help=_JOBS_HELP)] = None,
    workload_names: Annotated[list[str] | None, Option("--load", "-l", help=_LOAD_HELP)] = None,
    patterns: Annotated[list[str] | None, Option("--peer", "-p", help=_PEER_HELP)] = None,
    rounds: Annotated[int, Option(min=1, help="Timing rounds per implementation.")] = 3,
    seed: Annotated[int, Option(min=0, help="Selects images and seeds synthetic boxes.")] = 0,
    scale: Annotated[int, Option(min=1, help=_SCALE_HELP)] = 1,
    data: Annotated[
        Path | None, Option(envvar="MIXNMS_DATA", exists=True, file_okay=False, help=_DATA_HELP)
    ] = None,
    baseline: Annotated[
        Path | None, Option(exists=True, file_okay=False, help=_BASELINE_HELP)
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The JSON file to write.")] = None,
    plot: Annotated[Path | None, Option(help="The plot of time against boxes to write.")] = None,
) -> None:
    """Time mixnms against the other libraries that are installed.

    Each goes from the same input to the best 300 boxes. The cold-cache time is that of one call
    after a detector's forward pass, which is what a program pays. The warm-cache time is that of
    a call in a loop.
    """
    from mixnms.benchmark import report, run
    from mixnms.benchmark.jobs import STARTUP_JOB, select_workloads
    from mixnms.benchmark.startup import time_startup
    from mixnms.benchmark.workloads import LARGE_WORKLOADS, SPARSE_SIZES, Workloads
    from mixnms.evaluation.files.access import write_json
    from mixnms.saving import check_output_path, write_atomically

    selected = select_workloads(jobs or [], workload_names or [], has_data=data is not None)
    for path in filter(None, (output, plot)):
        check_output_path(path, [])
    if plot and not SPARSE_SIZES.keys() & selected.get("merge", []):
        raise ValueError(f"--plot needs the merge job on some of {', '.join(SPARSE_SIZES)}")
    with_startup = STARTUP_JOB in jobs if jobs else not workload_names and scale == 1
    if baseline and not (with_startup and (baseline / "mixnms" / "__init__.py").is_file()):
        raise ValueError("--baseline needs the startup job, and a directory that contains mixnms/")
    if data is None and selected:
        typer.echo("MIXNMS_DATA is not set: using the demo's sample and synthetic workloads.\n")

    results = []
    for job, names in selected.items():
        job_results = [
            run.run_case(job, name, Workloads(data, seed, factor), rounds, patterns or [])
            for name in names
            if workload_names or scale == 1 or name not in LARGE_WORKLOADS
            for factor in sorted({1, scale})
        ]
        print_tables([report.build_table(job, job_results)])
        results += job_results
    if len(selected) > 1:
        print_tables(report.build_summary_tables(results))
    startup = time_startup() if with_startup else None
    baseline_startup = time_startup(baseline) if baseline else None
    if startup:
        print_tables([report.build_startup_table(startup, baseline_startup)])

    if output:
        content = {"machine": run.describe_machine(), "seed": seed, "races": results}
        write_json(output, content | {"startup": startup, "baseline_startup": baseline_startup})
    if plot:
        with write_atomically(plot) as temporary_path:
            report.save_scaling_plot(results, temporary_path)
