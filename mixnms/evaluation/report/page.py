"""A comparison as one self-contained HTML page, as CSV and as JSON."""

from __future__ import annotations

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.files.access import write_json
from mixnms.evaluation.report import figures, tables
from mixnms.evaluation.report.examples import find_examples
from mixnms.evaluation.report.verdict import Verdict, select_featured_method
from mixnms.saving import PathLike, write_atomically

FILES = ("report.html", "results.csv", "results.json")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_files(
    comparison: Comparison,
    directory: Path,
    inputs: Sequence[PathLike],
    *,
    title: str,
    verdict: Verdict | None,
    operating: Comparison | None = None,
) -> None:
    """Write `FILES` into `directory`, and never over one of `inputs`."""
    html, csv, json = (directory / name for name in FILES)
    leading = {"operating_point": operating.summary()} if operating else {}
    write_json(json, {"verdict": verdict, **leading, **comparison.summary()}, inputs)
    _write_csv(comparison, csv, inputs)
    with write_atomically(html, inputs) as temporary_path:
        temporary_path.write_text(
            _render_html(comparison, title, verdict, operating), encoding="utf-8"
        )


def _write_csv(comparison: Comparison, path: Path, inputs: Sequence[PathLike]) -> None:
    """One line for each method and detector."""
    records = [
        comparison.record(method, detector)
        for method, row in comparison.cells.items()
        for detector in row
    ]
    with (
        write_atomically(path, inputs) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(records[0])
        writer.writerows(map(_escape_cell, record.values()) for record in records)


def _render_html(
    comparison: Comparison, title: str, verdict: Verdict | None, operating: Comparison | None
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mixnms.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    method = select_featured_method(comparison)
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        return environment.get_template("report.html").render(
            title=title,
            comparison=comparison,
            featured=method,
            verdict=verdict,
            operating_tables=[tables.build_operating_table(operating)] if operating else [],
            summaries=tables.build_summary_tables(comparison),
            gain_and_time=_to_data_url(figures.plot_gain_and_time(comparison)),
            detectors=[
                {
                    "name": detector,
                    "table": tables.build_detail_table(comparison, detector),
                    "curves": _to_data_url(
                        figures.plot_precision_recall(comparison, detector, method)
                    ),
                    "wins": find_examples(comparison, detector, method, wins=True),
                    "losses": find_examples(comparison, detector, method, wins=False),
                }
                for detector in comparison.datasets
            ],
        )


def _escape_cell(value: object) -> object:
    """A spreadsheet would run a name such as `=cmd()`; after an apostrophe it stays text."""
    if isinstance(value, str) and value.startswith(FORMULA_STARTS):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value


def _to_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
