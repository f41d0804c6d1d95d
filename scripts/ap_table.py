"""The table that the scripts in this folder print."""

from collections.abc import Mapping

from mixnms.cli.common import print_tables
from mixnms.evaluation.metrics.summary import MetricConfig, Metrics
from mixnms.evaluation.report.tables import TextTable

PROTOCOL = MetricConfig(score_thresholds=(0.25,), resamples=0)


def print_metrics(title: str, rows: Mapping[str, Metrics]) -> None:
    cells = []
    for name, metrics in rows.items():
        (shown,) = metrics.at_thresholds
        figures = (metrics.ap, metrics.coco["AP_small"], shown.f1, shown.duplicates)
        cells.append([name, *("" if figure is None else f"{figure:.2f}" for figure in figures)])
    header = ["method", "AP", "AP small", "F1 above 0.25", "duplicates above 0.25, %"]
    print_tables([TextTable(f"{title}, {metrics.images} images", header, cells)])
