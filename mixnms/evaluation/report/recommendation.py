"""What `mixnms compare` reports: the line to paste, and its figures at the user's threshold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np

from mixnms.conversion.labels import MAX_DEFAULT_CANDIDATE_THRESHOLD
from mixnms.evaluation.baselines import compute_nms_mask
from mixnms.evaluation.experiments import fitting
from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.fitting import DEFAULT, FITTED
from mixnms.evaluation.experiments.methods import CalibratedNms, Mixnms
from mixnms.evaluation.experiments.model_selection import FittedScorers, compute_z_score
from mixnms.evaluation.experiments.runs import Run
from mixnms.evaluation.experiments.scheduling import Scheduler
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.evaluation.report.verdict import MIN_IMAGES, Conclusion, Verdict, describe_ap

IN_SAMPLE = "mixnms, fitted, on its own fit images"
SUPPRESSION_IOU, MIN_SUPPRESSED_FRACTION = 0.8, 0.005
"""Of a detector's raw candidates, NMS at this IoU removes far more than this fraction."""
POST_NMS_HEADLINE = (
    "These boxes have been through NMS already, or come from a model that needs none, so little is "
    "left to merge. For a fair comparison, give the model or its candidates from before NMS."
)


@dataclass(frozen=True)
class Deployment:
    """How the user runs the model. The flags are those of `mixnms.detectors.Detector`."""

    nms_iou: float
    attachable: bool = False
    multi_label: bool = True

    def filter_candidates(self, candidates: Candidates, threshold: float) -> Candidates:
        """Keep the candidates that the printed line gets."""
        if not self.attachable:
            return candidates
        candidates = candidates.above(min(threshold, MAX_DEFAULT_CANDIDATE_THRESHOLD))
        if self.multi_label:
            return candidates
        candidates = candidates.best(len(candidates.scores))
        keys = np.column_stack([compute_image_indices(candidates.offsets), candidates.boxes])
        best_class_rows = np.unique(keys, axis=0, return_index=True)[1]
        return candidates.where(np.isin(np.arange(len(keys)), best_class_rows))

    def format_line(self, candidates: Candidates, threshold: float, options: list[str]) -> str:
        if self.attachable and not self.multi_label:  # Ultralytics, whose `conf` must keep working
            arguments = ", ".join(["model", *options])
            return f"mixnms.attach({arguments})  # then predict with conf={threshold}"
        options = [f"score_threshold={threshold}", *options]
        if self.attachable:
            return f"mixnms.attach(model, {', '.join(options)})"
        if candidates.box_format != "xyxy":
            options = [*options, f"box_format={candidates.box_format!r}"]
        if candidates.tiles is not None:
            options = [*options, "tiles=tiles"]
        return f"result = mixnms.merge(boxes, scores, labels, {', '.join(options)})"


def build_recommendation(
    name: str,
    dataset: Dataset,
    deployment: Deployment,
    protocol: MetricConfig,
    output_directory: Path,
    fit: bool,
) -> tuple[Verdict, Comparison, Comparison]:
    """Return the verdict, the comparison at the operating point, and that over all scores."""
    (candidates,), (threshold,) = dataset.sources, protocol.score_thresholds
    scheduler = Scheduler(output_directory / "cache", progress=True)
    fitted, fit_note = _try_fit(name, dataset, protocol, scheduler) if fit else (None, "")
    runs = fitting.build_comparison_runs(name, Mixnms(), fitted)
    overall = Comparison.of(runs, {name: dataset}, protocol, scheduler)

    method = Mixnms(score_threshold=threshold)
    runs = fitting.build_comparison_runs(name, method, fitted, [deployment.nms_iou], threshold)
    runs += [Run(IN_SAMPLE, name, method, scorers=(fitted.final,))] if fitted else []
    deployed = replace(dataset, sources=[deployment.filter_candidates(candidates, threshold)])
    operating = Comparison.of(runs, {name: deployed}, protocol, scheduler)

    row, options = DEFAULT, []
    if fitted and operating.gain(FITTED, over=DEFAULT).ap > 0:
        scorer = fitting.restore_labels(fitted.final, [dataset])
        # Programs will load this file, so a later run must not write another scorer to its name.
        path = output_directory / f"scorer-{joblib.hash(scorer.to_json())[:10]}.json"
        scorer.save(path)
        row, options = FITTED, [f"scorer={path.as_posix()!r}"]
    elif fitted:
        fit_note = "A fitted scorer does not beat the default at your operating point."
    line_row = IN_SAMPLE if row == FITTED else row
    if operating.cells[line_row][name].metrics.capped_images and not deployment.attachable:
        options.append(f"max_detections={protocol.max_detections}")

    conclusion, headline = _conclude(operating, name, row)
    paragraphs = [
        f"Above score {threshold}, on {len(candidates):,} images, mixnms gives "
        f"{_describe_figures(operating, name, line_row)}. "
        f"{operating.describe_row(operating.baseline)} gives "
        f"{_describe_figures(operating, name, operating.baseline)}."
    ]
    if row == FITTED:
        paragraphs.append(
            f"{fit_note} On new images, expect the cross-validated "
            f"{_describe_figures(operating, name, FITTED)}."
        )
        if CalibratedNms.title in operating.cells:
            paragraphs[-1] += (
                f" With the same calibration, {operating.describe_row(CalibratedNms.title)} "
                f"gives {_describe_figures(operating, name, CalibratedNms.title)}."
            )
    elif fit_note:
        paragraphs.append(fit_note)
    control = fitting.describe_calibrated_nms(overall) if row == FITTED else ""
    paragraphs.append(f"Over all scores, {describe_ap(overall, row)} {control}".strip())
    if is_already_suppressed(candidates):
        headline, paragraphs = POST_NMS_HEADLINE, [headline, *paragraphs]
    if conclusion == "worse":
        advice, code = "Keep NMS for this model.", ""
    else:
        verb = "use" if conclusion == "better" else "try"
        position = "after loading your model" if deployment.attachable else "in place of NMS"
        advice = f"To {verb} it, import mixnms and put this {position}:"
        code = deployment.format_line(candidates, threshold, options)
    return Verdict(conclusion, headline, (*paragraphs, advice), code), operating, overall


def is_already_suppressed(candidates: Candidates) -> bool:
    sample = candidates.select(candidates.image_ids[:200].tolist())
    is_kept = compute_nms_mask(sample, SUPPRESSION_IOU)
    return bool((~is_kept).sum() < MIN_SUPPRESSED_FRACTION * len(is_kept))


def _try_fit(
    name: str, dataset: Dataset, protocol: MetricConfig, scheduler: Scheduler
) -> tuple[FittedScorers | None, str]:
    """Return the fit if it differs from the default, and a sentence on what happened."""
    if len(dataset.ground_truth) < MIN_IMAGES:
        return None, f"No scorer was fitted: that takes {MIN_IMAGES} images."
    try:
        fitted = fitting.select_scorers(
            Mixnms(), {name: dataset}, dataset.ground_truth, protocol, scheduler
        )
    except ValueError as error:
        return None, f"No scorer was fitted: {error}."
    if not fitted.changes:
        return None, "Cross-validation found no scorer that beats the default beyond chance."
    return fitted, f"Its scorer ({', '.join(fitted.changes)}) was fitted on those images."


def _conclude(operating: Comparison, name: str, row: str) -> tuple[Conclusion, str]:
    """Test AP by its bootstrap interval, and F1 by the paired errors per image, both at 5%."""
    baseline = operating.describe_row(operating.baseline)
    undecided = f"mixnms against {baseline}: too close to call"
    old, new = (operating.cells[it][name].metrics for it in (operating.baseline, row))
    if new.images < MIN_IMAGES:
        return "too close to call", f"{undecided} on fewer than {MIN_IMAGES} images."
    gain, f1_gain = operating.gain(row), new.at_thresholds[0].f1 - old.at_thresholds[0].f1
    z_score = compute_z_score(np.subtract(old.image_errors, new.image_errors))
    signs = {
        "AP": ((gain.low or 0.0) > 0) - ((gain.high or 0.0) < 0),
        "F1": np.sign(f1_gain) * (z_score * np.sign(f1_gain) > 1.96),
    }
    better, worse = (" and ".join(it for it in signs if signs[it] == sign) for sign in (1, -1))
    if better and worse:
        return "mixed", f"mixnms is better than {baseline} in {better}, but worse in {worse}."
    if not (better or worse):
        return "too close to call", f"{undecided}."
    conclusion: Conclusion = "better" if better else "worse"
    return conclusion, f"mixnms is {conclusion} than {baseline} in {better or worse}."


def _describe_figures(operating: Comparison, name: str, row: str) -> str:
    metrics = operating.cells[row][name].metrics
    above = metrics.at_thresholds[0]
    return (
        f"AP {metrics.ap:.2f}, F1 {above.f1:.2f}, {above.duplicates:.2f}% duplicates "
        f"and {above.boxes:,} boxes"
    )
