"""The options and the printing that several commands use."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from ruamel.yaml import YAML, YAMLError

if TYPE_CHECKING:
    from mixnms.evaluation.experiments.config import Config
    from mixnms.evaluation.report.tables import TextTable
    from mixnms.evaluation.report.verdict import Verdict


class Labels(str, Enum):
    id = "id"
    index_ = "index"


ConfigArgument = Annotated[Path, typer.Argument(help="A YAML file of detectors and methods.")]
LabelsOption = Annotated[
    Labels,
    typer.Option(help="Whether a label is a category's id, or its index (0 to 79 for COCO)."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A field of mixnms.Settings. Repeatable."),
]
CandidatesOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--candidates", "-c", help="Run on this file instead of the config's. Repeatable."
    ),
]
AnnotationsOption = Annotated[
    Path | None,
    typer.Option("--annotations", "-a", help="For --candidates: COCO JSON or a data.yaml."),
]
DataOption = Annotated[
    Path | None,
    typer.Option(metavar="CONFIG", help="Run on the detectors of this other config."),
]
MaxDetectionsOption = Annotated[
    int | None, typer.Option(min=1, help="For --candidates: the maximum detections per image.")
]


def load_config(
    path: Path,
    data: Path | None,
    candidates: list[Path] | None,
    annotations: Path | None,
    labels: Labels,
    max_detections: int | None,
) -> Config:
    """The config, on the detectors that the command line gives instead of its own, if any."""
    from mixnms.evaluation.experiments.config import Config
    from mixnms.evaluation.experiments.entries import DetectorEntry

    if not (candidates or annotations or max_detections or labels is not Labels.id):
        detectors = Config.load(data).detectors if data else None
    elif data or not (candidates and annotations):
        raise ValueError("to run on your own data, give --candidates and --annotations, or --data")
    else:
        distinct = len({file.stem for file in candidates}) == len(candidates)
        detectors = {
            file.stem if distinct else str(file): DetectorEntry(
                str(file), labels.value, annotations=str(annotations), max_detections=max_detections
            )
            for file in candidates
        }
    config = Config.load(path, detectors)
    config.inputs.extend([str(data)] if data else [])
    return config


def parse_value(text: str, option: str) -> Any:
    """An option's value, written as in YAML."""
    from mixnms.evaluation.files.access import prefix_errors

    with prefix_errors(option, YAMLError):
        return YAML(typ="safe").load(text)


def parse_options(assignments: list[str] | None) -> dict[str, Any]:
    """Convert `--set` arguments to checked options of `mixnms.Settings`."""
    from mixnms.evaluation.experiments.methods import Mixnms

    options = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set {assignment}: expected NAME=VALUE")
        options[name] = parse_value(value, f"--set {assignment}")
    # Groups may contain class names, which can be checked only against the files.
    Mixnms(options | {"class_groups": ()}).build_settings()
    return options


def print_tables(tables: Iterable[TextTable], notes: Iterable[str] = ()) -> None:
    """Print Markdown tables. They are never narrowed, which would truncate numbers."""
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    for table in tables:
        columns = [
            Column(name, justify="left" if position < table.text_columns else "right")
            for position, name in enumerate(table.header)
        ]
        rich_table = Table(*columns, box=box.MARKDOWN)
        for row in table.rows:
            rich_table.add_row(*row)
        console.print(table.title, style="bold")
        console.print(rich_table)
    for note in notes:
        console.print(note)


def print_verdict(verdict: Verdict | None) -> None:
    if verdict is not None:
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(f"\n{verdict.headline}", style="bold")
        for paragraph in verdict.paragraphs:
            console.print(paragraph)
        if verdict.code:
            console.print(f"\n    {verdict.code}")
