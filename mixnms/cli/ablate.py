"""`mixnms ablate`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from mixnms.cli.common import (
    AnnotationsOption,
    CandidatesOption,
    ConfigArgument,
    DataOption,
    Labels,
    LabelsOption,
    MaxDetectionsOption,
    load_config,
    print_tables,
    print_verdict,
)


def ablate(
    config: ConfigArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The output directory.", show_default="results/CONFIG"),
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(
            help="Where finished runs and fits are kept. Configs may share one directory.",
            show_default="OUTPUT/cache",
        ),
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", help="Local processes; -1 for all.")] = 1,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler instead.")
    ] = None,
    candidates: CandidatesOption = None,
    annotations: AnnotationsOption = None,
    labels: LabelsOption = Labels.id,
    max_detections: MaxDetectionsOption = None,
    data: DataOption = None,
) -> None:
    """Run a grid of methods and options, and write a report. Run it again to resume."""
    from mixnms.evaluation import Scheduler, compare
    from mixnms.evaluation.report import page, tables
    from mixnms.evaluation.report.verdict import build_verdict
    from mixnms.saving import check_output_path

    loaded = load_config(config, data, candidates, annotations, labels, max_detections)
    output = output or Path("results") / config.stem
    for name in page.FILES:
        check_output_path(output / name, loaded.inputs)
    scheduler = Scheduler(cache or output / "cache", -1 if dask else jobs, progress=True)
    with _dask_backend(dask) if dask else nullcontext():
        comparison = compare(loaded, scheduler)
    verdict = build_verdict(comparison)
    page.write_files(comparison, output, loaded.inputs, title=config.stem, verdict=verdict)
    print_tables(tables.build_summary_tables(comparison), comparison.notes())
    typer.echo(f"Wrote {', '.join(page.FILES)} in {output}")
    print_verdict(verdict)


@contextmanager
def _dask_backend(address: str) -> Iterator[None]:
    import joblib
    from distributed import Client

    with Client(address), joblib.parallel_config(backend="dask"):
        yield
