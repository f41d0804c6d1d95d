"""The benchmark's results as tables and as a plot."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from mixnms.benchmark.run import CaseResult, Timing
from mixnms.benchmark.workloads import SPARSE_SIZES
from mixnms.evaluation.report.tables import TextTable

_SECTIONS = {
    "Against NMS": ("merge", "merge_arrays", "nms"),
    "Through each framework": ("torchvision", "ultralytics", "supervision", "sahi"),
    "The exported graph": ("export",),
}


def build_summary_tables(results: list[CaseResult]) -> list[TextTable]:
    """The rows of mixnms alone, in the sections of docs/speed.md."""
    sections = defaultdict(list)
    for result in results:
        titles = (title for title, jobs in _SECTIONS.items() if result.job in jobs)
        sections[next(titles, "Other functions")].append(result)
    return [build_table(*section, with_baselines=False) for section in sections.items()]


def build_table(title: str, results: list[CaseResult], with_baselines: bool = True) -> TextTable:
    """Cells are cold cache / warm cache. A speed-up above 1 means that mixnms is faster."""
    unscaled_seconds: dict[tuple[str, ...], float] = {}
    rows = []
    for result in results:
        baselines = [timing for timing in result.timings if not timing.name.startswith("mixnms")]
        fastest = min(baselines, key=lambda t: t.in_place.seconds_per_image, default=None)
        for timing in result.timings:
            if timing in baselines and not with_baselines:
                continue
            seconds, boxes = timing.in_place.seconds_per_image, result.boxes_per_image or 0
            unscaled = unscaled_seconds.setdefault((result.job, result.load, timing.name), seconds)
            to_reference = _format_speeds(timing, "times_reference", f" ({result.reference})")
            to_fastest = fastest and _format_speeds(
                timing, "times_fastest_peer", f" ({fastest.name})"
            )
            row = {
                "implementation": timing.name,
                "workload": result.load + (f" x{result.scale}" if result.scale > 1 else ""),
                "boxes": _format_number(boxes),
                "ms": _format_speeds(timing, "seconds_per_image", factor=1000),
                "growth": _format_number(seconds / unscaled) if result.scale > 1 else "",
                "speed-up over the fastest baseline": to_fastest or "",
                "over the reference": "" if to_reference == to_fastest else to_reference,
                "peak MB": _format_number((timing.peak_bytes_per_box or 0) * boxes / 1e6),
            }
            rows.append(row)
    if not with_baselines:
        names = [row["implementation"] for row in rows]
        rows.sort(key=lambda row: names.index(row["implementation"]))
    header = [key for key in rows[0] if any(row[key] for row in rows)]
    cells = [[row[key] for key in header] for row in rows]
    return TextTable(f"{title}, per image with a cold / warm cache", header, cells, text_columns=2)


def build_startup_table(seconds: dict[str, float], baseline: dict[str, float] | None) -> TextTable:
    rows = [[step, f"{value:.2f}"] for step, value in seconds.items()]
    for row, (step, value) in zip(rows, (baseline or {}).items(), strict=False):
        row += [f"{value:.2f}", f"{seconds[step] / value:.2f}"]
    header = ["calls", "s", "baseline, s", "ratio to the baseline"][: len(rows[0])]
    return TextTable("startup: first calls in a new process, after importing Torch", header, rows)


def _format_speeds(timing: Timing, field: str, suffix: str = "", factor: float = 1) -> str:
    values = (getattr(speed, field) for speed in (timing.in_place, timing.hot_loop) if speed)
    text = " / ".join(_format_number(value * factor) for value in values if value)
    return text and text + suffix


def _format_number(value: float) -> str:
    """Two significant digits, or all digits before the decimal point. Zero is blank."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}" if value else ""


def save_scaling_plot(results: Iterable[CaseResult], path: Path) -> None:
    """Plot the `merge` job's time against the number of boxes, on the `SPARSE_SIZES`."""
    curves = defaultdict(list)
    for result in results:
        if result.job == "merge" and result.load in SPARSE_SIZES:
            for timing in result.timings:
                milliseconds = timing.in_place.seconds_per_image * 1000
                curves[timing.name].append((result.boxes_per_image, milliseconds))
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    ax = figure.add_subplot(xlabel="boxes in the image", ylabel="ms, cold cache, one thread")
    for name, points in curves.items():
        style = "o-" if name.startswith("mixnms") else ".--"
        ax.loglog(*zip(*sorted(points), strict=True), style, label=name)
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(path, dpi=130)
