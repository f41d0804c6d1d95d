"""The report's plots."""

from __future__ import annotations

from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.metrics.matching import IOU_THRESHOLDS
from mixnms.evaluation.metrics.resampling import RECALL_LEVELS
from mixnms.evaluation.report.verdict import is_mixnms

MIXNMS_COLOR, BASELINE_COLOR = "#0b62c4", "#c2571a"
STYLE = {
    "text.parse_math": False,  # names come from users' files, where $ is only a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
}
MAX_PLOTTED_METHODS = 30
CURVE_INDICES = (0, 5, 8)


def plot_gain_and_time(comparison: Comparison) -> Figure:
    """Mean gains with their intervals, and mean AP against time, numbered alike."""
    gains = {method: comparison.gain(method) for method in comparison.cells}
    ranked = sorted(gains, key=lambda method: -gains[method].ap)[:MAX_PLOTTED_METHODS]
    figure = Figure(figsize=(11, max(3.2, 1 + 0.28 * len(ranked))))
    gain_axes, time_axes = figure.subplots(1, 2)
    for rank, method in enumerate(ranked, start=1):
        gain, cells = gains[method], comparison.cells[method].values()
        color = MIXNMS_COLOR if is_mixnms(comparison, method) else BASELINE_COLOR
        gain_axes.plot(gain.ap, rank, "o", color=color)
        if gain.low is not None and gain.high is not None:
            gain_axes.plot([gain.low, gain.high], [rank, rank], color=color)
        point = fmean(c.milliseconds for c in cells), fmean(c.metrics.ap for c in cells)
        time_axes.plot(*point, "o", color=color)
        time_axes.annotate(str(rank), point, xytext=(4, 3), textcoords="offset points")
    ranks = range(1, len(ranked) + 1)
    gain_axes.set_yticks(ranks, [f"{ranked[rank - 1]}  ({rank})" for rank in ranks])
    gain_axes.axvline(0, color="0.7", zorder=0)
    gain_axes.set(xlabel=f"AP gain over {comparison.baseline}", ylim=(len(ranked) + 0.5, 0.5))
    time_axes.set(xlabel="milliseconds an image", ylabel="AP", xscale="log")
    time_axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    time_axes.xaxis.set_major_formatter("{x:g}")
    time_axes.minorticks_off()
    time_axes.grid(color="0.92")
    return figure


def plot_precision_recall(comparison: Comparison, detector: str, method: str) -> Figure:
    figure = Figure(figsize=(11, 2.9))
    for axes, index in zip(figure.subplots(1, 3, sharey=True), CURVE_INDICES, strict=True):
        names = (comparison.baseline, method)
        curves = [comparison.cells[name][detector].metrics.precision[index] for name in names]
        lines = [
            axes.plot(100 * RECALL_LEVELS, curve, color=color, linewidth=1.2)[0]
            for curve, color in zip(curves, (BASELINE_COLOR, MIXNMS_COLOR), strict=True)
        ]
        axes.set(title=f"IoU {IOU_THRESHOLDS[index]:.2f}", xlabel="recall", xlim=(0, 100))
        axes.grid(color="0.92")
    axes.legend(lines, names, frameon=False)
    figure.axes[0].set(ylabel="precision", ylim=(0, 101))
    return figure
