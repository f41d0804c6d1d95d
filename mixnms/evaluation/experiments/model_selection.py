"""Choose among settings, a calibration and a refined network by cross-validation over images."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from mixnms import Scorer
from mixnms.evaluation.experiments.alignment import intersect_label_maps
from mixnms.evaluation.experiments.comparison import Comparison
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.folds import FoldOfImage, get_fold_images
from mixnms.evaluation.experiments.methods import Mixnms
from mixnms.evaluation.experiments.runs import Run, collect_calibration_samples, fit_method
from mixnms.evaluation.experiments.scheduling import Scheduler
from mixnms.evaluation.files.image_index import ImageId
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.evaluation.training.calibration_fit import compute_loss_reduction, fit_calibration

FOLDS, RESAMPLES = 4, 200
SETTING_GRID: dict[str, list[float]] = {
    "weight_power": [1, 2, 4, 8],
    "radius": [0.07, 0.2],
    "object_iou_threshold": [0.4, 0.6, 0.7],  # last, since a high value also lowers the radius
}
MIN_Z_SCORE = 1.645
"""Of the mean reduction of an image's edge loss by a calibration: a one-sided test at 5%."""
MIN_IMAGES_FOR_LOSS_TEST, MIN_IMAGES_FOR_AP_TEST = 8, 20
# A change may raise a figure to a multiple of its old value, plus a margin for each point of AP
# that it gains. The first point is granted to every change, for chance.
REGRESSION_LIMITS = {"duplicates": (1.25, 0.5), "count_error": (1.05, 0.05)}


@dataclass(frozen=True)
class FittedScorers:
    """One model, fitted on all images and without each fold. Its labels are category ids."""

    final: Scorer
    by_fold: tuple[Scorer, ...]
    folds: FoldOfImage
    changes: tuple[str, ...] = ()

    def map_scorers(self, change: str, function: Callable[[Scorer], Scorer]) -> FittedScorers:
        by_fold = tuple(map(function, self.by_fold))
        return FittedScorers(function(self.final), by_fold, self.folds, (*self.changes, change))

    def attach_to(self, run: Run) -> Run:
        """Return `run` such that each image is scored by the scorer that never saw it."""
        return replace(run, scorers=self.by_fold, folds=self.folds)


def find_regressions(comparison: Comparison, method: str, over: str) -> list[str]:
    """Describe what `method` makes worse above the first score threshold, on any detector."""
    regressions, points = [], max(comparison.gain(method, over=over).ap, 1.0)
    for detector in comparison.datasets:
        old, new = (
            comparison.cells[it][detector].metrics.at_thresholds[0] for it in (over, method)
        )
        for name, (factor, margin) in REGRESSION_LIMITS.items():
            before, after = getattr(old, name), getattr(new, name)
            if after > factor * before + margin * points:
                label = name.replace("_", " ")
                regressions.append(f"{label} on {detector} from {before:.2f} to {after:.2f}")
    return regressions


class ModelSelector:
    """Greedy forward selection. A change is kept if its out-of-fold gain is beyond chance."""

    def __init__(
        self,
        method: Mixnms,
        datasets: Mapping[str, Dataset],
        folds: FoldOfImage,
        protocol: MetricConfig,
        scheduler: Scheduler,
    ) -> None:
        self.method, self.datasets, self.folds = method, datasets, folds
        self.protocol = msgspec.structs.replace(protocol, resamples=RESAMPLES)
        self.scheduler = scheduler
        self.fold_images = [get_fold_images(folds, it) for it in sorted({*folds.values()})]
        self.labels = intersect_label_maps([it.label_map for it in datasets.values()]).values()

    def select_model(self) -> FittedScorers:
        settings, start = self.method.build_settings(), self.method.get_scorer()
        start = replace(start, reduction=settings.reduction_for(start))
        best = FittedScorers(start, (start,) * len(self.fold_images), self.folds)
        if len(self.folds) < MIN_IMAGES_FOR_LOSS_TEST:
            return best
        # The calibration comes first, or the other changes would compensate for a box offset.
        (of_boxes, z_score), (of_both, _) = (self._calibrate(best, it) for it in (False, True))
        best = self._pick_best(best, [of_boxes, of_both], z_score > MIN_Z_SCORE)
        is_calibrated, fits_scores = bool(best.changes), best is of_both
        if len(self.folds) < MIN_IMAGES_FOR_AP_TEST:
            return best

        def recalibrate(model: FittedScorers) -> FittedScorers:
            if not is_calibrated:
                return model
            return replace(self._calibrate(model, fits_scores)[0], changes=model.changes)

        fixed = {"radius" if name == "iou_threshold" else name for name in self.method.options}
        for name in (name for name in SETTING_GRID if name not in fixed):
            trials = [self._change_setting(best, name, value) for value in SETTING_GRID[name]]
            best = self._pick_best(best, [recalibrate(trial) for trial in trials])
        try:
            by_fold = tuple(self._refine(best.final, images) for images in self.fold_images)
        except ValueError:  # without one of the folds, no candidate matches an object
            return best
        refined = replace(best, by_fold=by_fold, changes=(*best.changes, "a refined network"))
        if self._pick_best(best, [recalibrate(refined)]) is best:
            return best
        return recalibrate(replace(refined, final=self._refine(best.final, set())))

    def _change_setting(self, model: FittedScorers, name: str, value: float) -> FittedScorers:
        def change_reduction(scorer: Scorer) -> Scorer:
            settings = self.method.build_settings(scorer=scorer, **{name: value})
            return replace(scorer, reduction=settings.reduction_for(scorer))

        return model.map_scorers(f"{name} {value}", change_reduction)

    def _refine(self, start: Scorer, held_out: set[ImageId]) -> Scorer:
        method = Mixnms(self.method.options | {"scorer": replace(start, calibration=None)})
        fit_sets = [dataset.split(held_out)[0] for dataset in self.datasets.values()]
        refined = fit_method(method, fit_sets, self.protocol.seed, from_scratch=False)
        return replace(refined, calibration=start.calibration)

    def _calibrate(self, model: FittedScorers, fits_scores: bool) -> tuple[FittedScorers, float]:
        """Fit new calibrations. Also return the z-score of their out-of-fold loss reduction."""
        change = "calibrated boxes and scores" if fits_scores else "calibrated boxes"
        model = model.map_scorers(change, lambda it: replace(it, calibration=None))
        run = model.attach_to(Run(Mixnms.title, "fit images", self.method))
        samples = collect_calibration_samples(run, [*self.datasets.values()])
        indices = {image_id: index for index, image_id in enumerate(self.folds)}
        images = np.array([indices[image_id] for image_id in samples.image_ids], int)
        sample_folds = np.array([*self.folds.values()])[images]
        by_fold, reductions = [], np.zeros(len(images))
        for fold, scorer in enumerate(model.by_fold):
            is_test = sample_folds == fold
            if calibration := fit_calibration(
                samples.select_rows(~is_test), self.labels, fits_scores
            ):
                reductions[is_test] = compute_loss_reduction(
                    samples.select_rows(is_test), calibration
                )
            by_fold.append(replace(scorer, calibration=calibration))
        final = replace(model.final, calibration=fit_calibration(samples, self.labels, fits_scores))
        z_score = compute_z_score(np.bincount(images, reductions, len(indices)))
        return replace(model, final=final, by_fold=tuple(by_fold)), z_score

    def _pick_best(
        self, current: FittedScorers, trials: list[FittedScorers], is_significant: bool = False
    ) -> FittedScorers:
        """Return the trial with the highest lower bound of its gain in AP, if that is positive.

        With `is_significant`, a more powerful test has ruled out chance, and any gain will do.
        """
        models = {str(index): model for index, model in enumerate([current, *trials])}
        runs = [
            model.attach_to(Run(row, name, self.method))
            for row, model in models.items()
            for name in self.datasets
        ]
        comparison = Comparison.of(runs, self.datasets, self.protocol, self.scheduler)

        def compute_lower_bound(row: str) -> float:
            gain = comparison.gain(row)
            if find_regressions(comparison, row, comparison.baseline):
                return 0.0
            is_testable = len(self.folds) >= MIN_IMAGES_FOR_AP_TEST
            return gain.ap if is_significant else (gain.low or 0.0) * is_testable

        return models[max(models, key=compute_lower_bound)]


def compute_z_score(values: np.ndarray) -> float:
    """The mean of one value per image, divided by its standard error."""
    return float(values.mean() * np.sqrt(len(values) - 1) / (values.std() + 1e-12))
