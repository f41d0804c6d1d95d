"""A comparison's tables as text, which the terminal and the HTML report both show."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from mixnms.evaluation.experiments.comparison import THRESHOLD_FIGURES, Comparison
from mixnms.evaluation.experiments.runs import Run, describe_options, format_setting
from mixnms.evaluation.metrics.summary import CROWDED_OBJECTS

COCO_COLUMNS = ("AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR")


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest are figures


def build_overview_table(comparison: Comparison) -> TextTable:
    rows = [
        [
            method,
            *(_format_with_setting(cell.run, cell.metrics.ap) for cell in row.values()),
            *_format_gain(comparison, method, None),
            f"{fmean(cell.milliseconds for cell in row.values()):.3f}",
        ]
        for method, row in comparison.cells.items()
    ]
    header = ["method", *comparison.datasets, "mean gain", "95% interval", "ms an image"]
    return TextTable(
        f"COCO AP (at this setting), and the gain over {comparison.baseline}", header, rows
    )


def build_crowded_tables(comparison: Comparison) -> list[TextTable]:
    """One table, or none when no detector has a crowded image."""
    first = comparison.cells[comparison.baseline]
    counts = {name: it.metrics.crowded_images for name, it in first.items()}
    names = [name for name, count in counts.items() if count]
    if not names:
        return []
    aps = {
        method: [row[name].find_best_crowded_ap() for name in names]
        for method, row in comparison.cells.items()
    }
    means = {method: fmean(ap or 0.0 for _, ap in row) for method, row in aps.items()}
    rows = [
        [
            method,
            *(_format_with_setting(*best) for best in row),
            ""
            if method == comparison.baseline
            else f"{means[method] - means[comparison.baseline]:+.2f}",
        ]
        for method, row in aps.items()
    ]
    sizes = " or ".join(map(str, sorted({counts[name] for name in names})))
    title = f"AP on the {sizes} crowded images, with {CROWDED_OBJECTS} or more objects of one class"
    return [TextTable(title, ["method", *names, "mean gain"], rows)]


def build_threshold_tables(comparison: Comparison) -> list[TextTable]:
    def format_cell(method: str, detector: str, index: int) -> str:
        cell = comparison.cells[method][detector]
        bests = (cell.find_best_at_threshold(index, name) for name in THRESHOLD_FIGURES)
        return " / ".join(_format_with_setting(*best) for best in bests)

    return [
        TextTable(
            f"Above score {score}: F1 / duplicates in percent / count error an image, "
            "each at the method's best setting for it (in parentheses)",
            ["method", *comparison.datasets],
            [
                [method, *(format_cell(method, detector, index) for detector in row)]
                for method, row in comparison.cells.items()
            ],
        )
        for index, score in enumerate(comparison.protocol.score_thresholds)
    ]


def build_detail_table(comparison: Comparison, detector: str) -> TextTable:
    rows = [
        [
            method,
            describe_options(row[detector].run.setting),
            _format_number(row[detector].metrics.ap),
            *_format_gain(comparison, method, detector),
            *(_format_number(row[detector].metrics.coco[name]) for name in COCO_COLUMNS),
            f"{row[detector].milliseconds:.3f}",
        ]
        for method, row in comparison.cells.items()
    ]
    header = ["method", "best setting", "AP", "gain", "95% interval", *COCO_COLUMNS, "ms an image"]
    image_count = len(comparison.datasets[detector].ground_truth)
    return TextTable(
        f"{detector}, {image_count:,} images, all scores", header, rows, text_columns=2
    )


def build_operating_table(comparison: Comparison) -> TextTable:
    """For one detector, whose methods all apply the first score threshold."""
    rows = []
    for method, row in comparison.cells.items():
        (metrics,) = (cell.metrics for cell in row.values())
        above = metrics.at_thresholds[0]
        figures = map(_format_number, (metrics.ap, above.f1, above.duplicates))
        rows.append([comparison.describe_row(method), *figures, f"{above.boxes:,}"])
    title = f"At your operating point: only the boxes above score {above.score}"
    return TextTable(title, ["method", "AP", "F1", "duplicates, %", "boxes"], rows)


def build_summary_tables(comparison: Comparison) -> list[TextTable]:
    return [
        build_overview_table(comparison),
        *build_crowded_tables(comparison),
        *build_threshold_tables(comparison),
    ]


def _format_gain(comparison: Comparison, method: str, detector: str | None) -> list[str]:
    if method == comparison.baseline:
        return ["", ""]
    gain = comparison.gain(method, detector)
    return [f"{gain.ap:+.2f}", gain.interval]


def _format_with_setting(run: Run, value: float | None) -> str:
    return _format_number(value) + (f" ({format_setting(run)})" if run.setting else "")


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
