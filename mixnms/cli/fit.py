"""`mixnms fit`."""

from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from mixnms.cli.common import Labels, LabelsOption, SetOption, parse_options, print_tables


class Unlisted(str, Enum):
    empty = "empty"
    skip = "skip"


def fit(
    candidates: Annotated[
        list[Path], typer.Argument(help="Candidates or COCO results files, one for each detector.")
    ],
    annotations: Annotated[
        Path,
        typer.Option("--annotations", "-a", help="COCO JSON, a data.yaml, or YOLO label files."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The scorer's JSON file.")],
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Fit for fusing these sources, in this order.")
    ] = False,
    test_images: Annotated[
        str | None,
        typer.Option(
            metavar="SPLIT",
            help="Images to hold out: a fraction, 'id % 4 == 2', or a file of ids or names.",
            show_default="none: cross-validate",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the split and the fit.")] = 0,
    photos: Annotated[Path | None, typer.Option(help="For YOLO labels: the images.")] = None,
    data_yaml: Annotated[Path | None, typer.Option(help="For YOLO labels: the names.")] = None,
    labels: LabelsOption = Labels.id,
    unlisted_images: Annotated[
        Unlisted | None, typer.Option(help="What to do with images absent from COCO results.")
    ] = None,
    max_detections: Annotated[
        int, typer.Option(min=1, help="Detections per image in the comparison.")
    ] = 100,
    settings: SetOption = None,
) -> None:
    """Fit a scorer to your own detectors, and report its gain on unseen images."""
    from mixnms import evaluation
    from mixnms.evaluation.report import tables
    from mixnms.saving import check_output_path

    options = parse_options(settings)
    inputs = [*candidates, annotations, *filter(None, [test_images, data_yaml])]
    check_output_path(output, inputs)
    if not annotations.is_dir():
        ground_truth = evaluation.Annotations.load(annotations)
    elif photos and data_yaml:
        ground_truth = evaluation.Annotations.from_yolo(photos, annotations, data_yaml)
    else:
        raise ValueError(f"{annotations}: YOLO label files also need --photos and --data-yaml")
    result = evaluation.fit(
        candidates,
        ground_truth,
        ensemble=ensemble,
        test_images=_parse_split(test_images),
        seed=seed,
        labels=labels.value,
        unlisted_images=unlisted_images.value if unlisted_images else None,
        max_detections=max_detections,
        progress=True,
        **options,
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    result.scorer.save(output)
    print_tables(
        tables.build_summary_tables(result.comparison),
        [*result.comparison.notes(), result.verdict],
    )
    typer.echo(f"Wrote the {'fitted' if result.is_better else 'default'} scorer to {output}")


def _parse_split(text: str | None) -> float | str | None:
    with suppress(ValueError):
        return float(text or "")
    return text
