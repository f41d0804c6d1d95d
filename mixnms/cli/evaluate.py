"""`mixnms eval`."""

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


def run_eval(
    config: ConfigArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The JSON file to write.", show_default="results/CONFIG.json"
        ),
    ] = None,
    candidates: CandidatesOption = None,
    annotations: AnnotationsOption = None,
    labels: LabelsOption = Labels.id,
    max_detections: MaxDetectionsOption = None,
    data: DataOption = None,
) -> None:
    """Compare methods on saved candidates: COCO metrics and time per image."""
    from mixnms.evaluation import Scheduler, compare
    from mixnms.evaluation.files.access import write_json
    from mixnms.evaluation.report import tables
    from mixnms.evaluation.report.verdict import build_verdict
    from mixnms.saving import check_output_path

    loaded = load_config(config, data, candidates, annotations, labels, max_detections)
    output = output or Path("results") / f"{config.stem}.json"
    check_output_path(output, loaded.inputs)
    comparison = compare(loaded, Scheduler(progress=True))
    verdict = build_verdict(comparison)
    write_json(output, {"verdict": verdict, **comparison.summary()}, loaded.inputs)
    details = [tables.build_detail_table(comparison, detector) for detector in comparison.datasets]
    print_tables([*details, *tables.build_summary_tables(comparison)], comparison.notes())
    typer.echo(f"Wrote {output}")
    print_verdict(verdict)
