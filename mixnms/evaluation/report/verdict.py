"""A comparison's conclusion in plain words."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.experiments.methods import Mixnms
from mixnms.evaluation.experiments.runs import describe_runs

Conclusion = Literal["better", "worse", "mixed", "too close to call"]

# With fewer images, a resample loses whole classes, and its interval cannot be trusted.
MIN_IMAGES = 50
# In points. A change of F1 against that of AP belongs in the headline from this size.
NOTABLE_F1 = 1.0


@dataclass(frozen=True)
class Verdict:
    """One method against the baseline.

    Attributes:
        conclusion: "better" or "worse" if the 95% interval of the gain in AP leaves out 0.
            `mixnms compare` also tests F1, and gives "mixed" if the two disagree.
        headline: The conclusion as a sentence.
        paragraphs: The figures behind it, and what to do next.
        code: A line of Python to paste, if there is one.
    """

    conclusion: Conclusion
    headline: str
    paragraphs: tuple[str, ...]
    code: str = ""


def is_mixnms(comparison: Comparison, method: str) -> bool:
    return all(isinstance(cell.run.method, Mixnms) for cell in comparison.cells[method].values())


def select_featured_method(comparison: Comparison) -> str:
    """Return the best mixnms method, else the best other method, else the baseline itself."""
    return max(
        comparison.cells,
        key=lambda method: (
            method != comparison.baseline,
            is_mixnms(comparison, method),
            comparison.gain(method).ap,
        ),
    )


def build_verdict(comparison: Comparison, method: str | None = None) -> Verdict | None:
    """On `method`, by default the featured one. None if there is only the baseline."""
    if len(comparison.cells) == 1:
        return None
    method = method or select_featured_method(comparison)
    gain, baseline = comparison.gain(method), comparison.describe_row(comparison.baseline)
    images = len({id_ for it in comparison.datasets.values() for id_ in it.ground_truth.image_ids})
    ap_text, (f1_gain, f1_text) = describe_ap(comparison, method), _describe_f1(comparison, method)
    if images < MIN_IMAGES:
        ap_text += f" {images} images are too few to tell: it takes at least {MIN_IMAGES}."
    elif gain.low is None or gain.high is None:
        ap_text += " Without resamples, a gain cannot be told from chance."
    elif gain.low <= 0 <= gain.high:
        ap_text += " A difference so small may be chance."
    else:
        conclusion: Conclusion = "better" if gain.low > 0 else "worse"
        headline = f"{method} is {conclusion} than {baseline}"
        if (-f1_gain if gain.low > 0 else f1_gain) >= NOTABLE_F1:
            opposite = "worse" if gain.low > 0 else "better"
            headline += (
                f" in AP, but {opposite} above score {comparison.protocol.score_thresholds[0]}"
            )
        return Verdict(conclusion, f"{headline}.", (ap_text, f1_text))
    headline = f"{method} against {baseline}: too close to call."
    return Verdict("too close to call", headline, (ap_text, f1_text))


def describe_ap(comparison: Comparison, method: str) -> str:
    cells, baseline = comparison.cells[method], comparison.cells[comparison.baseline]
    ap, baseline_ap = (fmean(it.metrics.ap for it in row.values()) for row in (cells, baseline))
    gain, (first, *others) = comparison.gain(method), baseline.values()
    best = ", its best setting" if first.tried else ""
    interval = "" if gain.low is None else f" (95% interval {gain.interval})"
    text = (
        f"{'Mean AP' if others else 'AP'} is {ap:.2f} against {baseline_ap:.2f} for "
        f"{comparison.describe_row(comparison.baseline)}{best}: {gain.ap:+.2f}{interval}."
    )
    losses = [name for name in cells if cells[name].metrics.ap < baseline[name].metrics.ap]
    return f"{text} It is behind on {', '.join(losses) or 'no detector'}." if others else text


def _describe_f1(comparison: Comparison, method: str) -> tuple[float, str]:
    """Return the mean gain in F1 with each method at its best setting for it, and a paragraph."""
    figures = []
    for row in method, comparison.baseline:
        runs, metrics = zip(
            *(it.find_best_for_f1() for it in comparison.cells[row].values()), strict=True
        )
        above = [it.at_thresholds[0] for it in metrics]
        figures.append((fmean(it.f1 for it in above), fmean(it.duplicates for it in above)))
    (f1, duplicates), (baseline_f1, baseline_duplicates) = figures
    return f1 - baseline_f1, (
        f"Above score {above[0].score}, F1 is {f1:.2f} against {baseline_f1:.2f} for "
        f"{describe_runs(comparison.baseline, runs)}: {f1 - baseline_f1:+.2f}. Of those boxes, "
        f"{duplicates:.1f}% are duplicates, against {baseline_duplicates:.1f}%."
    )
