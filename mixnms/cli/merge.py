"""`mixnms merge`."""

from pathlib import Path
from typing import Annotated

import typer

from mixnms.cli.common import Labels, LabelsOption, SetOption, parse_options, parse_value


def run_merge(
    inputs: Annotated[
        list[Path], typer.Argument(help="COCO results or candidates files. Several are fused.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The COCO results to write.")],
    score_threshold: Annotated[
        str,
        typer.Option(
            metavar="SCORE",
            help="Keep merged boxes above this score, or by class: '{person: 0.5, dog: 0.3}'.",
        ),
    ] = "0",
    max_detections: Annotated[
        int | None, typer.Option(min=1, help="Keep this many boxes per image.", show_default="all")
    ] = None,
    weight: Annotated[
        list[float] | None, typer.Option(help="An input's weight. Give one for each, in order.")
    ] = None,
    scorer: Annotated[
        str | None, typer.Option(help="A file from mixnms fit, or leader.", show_default="default")
    ] = None,
    annotations: Annotated[
        Path | None,
        typer.Option("--annotations", "-a", help="COCO JSON or a data.yaml, whose ids to use."),
    ] = None,
    labels: LabelsOption = Labels.id,
    settings: SetOption = None,
) -> None:
    """Merge the boxes in one file, or fuse those of several, into COCO results JSON."""
    from mixnms.evaluation import Annotations, merge_files, save_results
    from mixnms.saving import check_output_path

    options = parse_options(settings) | ({"scorer": scorer} if scorer else {})
    input_paths = [*inputs, *filter(None, [annotations, options.get("scorer")])]
    check_output_path(output, input_paths)
    if output.suffix.lower() != ".json":
        raise ValueError(f"{output}: the output is COCO results, so its name must end in .json")
    merged = merge_files(
        inputs,
        weights=weight or None,
        score_threshold=parse_value(score_threshold, "--score-threshold"),
        max_detections=max_detections,
        annotations=Annotations.load(annotations) if annotations else None,
        labels=labels.value,
        **options,
    )
    save_results(merged, output, input_paths)
    typer.echo(f"Wrote {len(merged.scores):,} boxes of {len(merged):,} images to {output}")
