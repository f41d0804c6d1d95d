"""Methods side by side: each at its best setting, with its gain over the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from mixnms.evaluation.experiments.alignment import LabelScheme
from mixnms.evaluation.experiments.config import Config
from mixnms.evaluation.experiments.datasets import Dataset, Source, UnlistedImages
from mixnms.evaluation.experiments.entries import load_annotations
from mixnms.evaluation.experiments.folds import assign_folds, assign_holdout, get_fold_images
from mixnms.evaluation.experiments.runs import Run, describe_options, describe_runs
from mixnms.evaluation.experiments.scheduling import Scheduler
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.geometry import is_rotated
from mixnms.evaluation.metrics.summary import (
    Evaluator,
    MetricConfig,
    Metrics,
    compute_metrics,
)
from mixnms.saving import PathLike

# In percent. Below this the cause is more likely the files than the detector.
SUSPICIOUS_AP = 1.0
THRESHOLD_FIGURES = ("f1", "duplicates", "count_error")


@dataclass(frozen=True)
class Gain:
    """A difference of AP, with its 95% paired bootstrap interval where images were resampled."""

    ap: float
    low: float | None
    high: float | None

    @property
    def interval(self) -> str:
        return "" if self.low is None else f"{self.low:+.2f} to {self.high:+.2f}"


@dataclass(frozen=True)
class Cell:
    """A method's run with the best AP on one detector, and the settings that it beat."""

    run: Run
    metrics: Metrics
    milliseconds: float
    tried: list[tuple[Run, Metrics]]  # every setting of the search

    def find_best(self, key: Callable[[Metrics], float]) -> tuple[Run, Metrics]:
        """Return the setting that maximizes `key`."""
        return max(self.tried or [(self.run, self.metrics)], key=lambda trial: key(trial[1]))

    def find_best_for_f1(self) -> tuple[Run, Metrics]:
        return self.find_best(lambda metrics: metrics.at_thresholds[0].f1)

    def find_best_crowded_ap(self) -> tuple[Run, float | None]:
        run, metrics = self.find_best(lambda metrics: metrics.crowded_ap or 0.0)
        return run, metrics.crowded_ap

    def find_best_at_threshold(self, index: int, name: str) -> tuple[Run, float]:
        """Return the best setting for one of `THRESHOLD_FIGURES`, and that figure."""
        sign = 1 if name == "f1" else -1
        run, metrics = self.find_best(lambda it: sign * getattr(it.at_thresholds[index], name))
        return run, getattr(metrics.at_thresholds[index], name)


@dataclass(frozen=True)
class Comparison:
    """The results of a config, as `cells[method][detector]`. The first method is the baseline."""

    cells: dict[str, dict[str, Cell]]
    datasets: Mapping[str, Dataset]
    protocol: MetricConfig

    @classmethod
    def of(
        cls,
        runs: Sequence[Run],
        datasets: Mapping[str, Dataset],
        protocol: MetricConfig,
        scheduler: Scheduler,
    ) -> Comparison:
        """Score runs whose scorers are already fitted."""
        for name, dataset in datasets.items():
            if dataset.ground_truth.crowd.all():
                raise ValueError(f"{name}: no annotated image is among its test images")
        groups: dict[tuple[str, str], list[Run]] = {}
        for run in runs:
            boxes = datasets[run.detector].ground_truth.boxes
            if is_rotated(boxes) and not run.method.takes_rotated:
                raise ValueError(
                    f"{run.row} is for axis-aligned boxes, and those of {run.detector} are rotated"
                )
            groups.setdefault((run.row, run.detector), []).append(run)
        # The bootstrap is half the cost of a run, so a search goes without it.
        searched = [run for group in groups.values() if len(group) > 1 for run in group]
        quick = replace(protocol, resamples=0, evaluator="hotcoco")
        results = scheduler.score(searched, datasets, quick, "Searching")
        trials = {run: result.metrics for run, result in zip(searched, results, strict=True)}
        best = [
            max(it, key=lambda run: trials[run].ap) if it[1:] else it[0] for it in groups.values()
        ]
        cells: dict[str, dict[str, Cell]] = {}
        results = scheduler.score(best, datasets, protocol, "Scoring")
        for run, result in zip(best, results, strict=True):
            tried = [(it, trials[it]) for it in groups[run.row, run.detector] if it in trials]
            cell = Cell(run, result.metrics, result.milliseconds, tried)
            cells.setdefault(run.row, {})[run.detector] = cell
        return cls(cells, datasets, protocol)

    @property
    def baseline(self) -> str:
        return next(iter(self.cells))

    def describe_row(self, method: str) -> str:
        """The method's name, with the settings at which it has its best AP."""
        return describe_runs(method, [cell.run for cell in self.cells[method].values()])

    def gain(self, method: str, detector: str | None = None, over: str | None = None) -> Gain:
        """A method's gain over another, by default the baseline, on a detector or on average."""
        pairs = [
            (self.cells[method][name].metrics, self.cells[over or self.baseline][name].metrics)
            for name in ([detector] if detector else self.datasets)
        ]
        gain = float(np.mean([actual.ap - reference.ap for actual, reference in pairs]))
        resampled = np.array([[side.resampled_ap for side in pair] for pair in pairs], float)
        gains = (resampled[:, 0] - resampled[:, 1]).mean(axis=0)
        if np.isnan(gains).all():
            return Gain(gain, None, None)
        return Gain(gain, *np.nanpercentile(gains, [2.5, 97.5]).tolist())

    def notes(self) -> list[str]:
        """What a reader must know before trusting the figures."""
        threshold = self.protocol.score_thresholds[0]
        notes = []
        for detector, dataset in self.datasets.items():
            max_detections = dataset.resolve_protocol(self.protocol).max_detections
            scored = [row[detector].metrics for row in self.cells.values()]
            if capped := max(metrics.capped_images for metrics in scored):
                confident = max(metrics.confidently_capped_images for metrics in scored)
                notes.append(
                    f"{detector}: the cap of {max_detections} detections binds on up to {capped} "
                    f"of {scored[0].images} images, on {confident} above score {threshold}. "
                    f"Images with more than {max_detections} objects: {scored[0].overfull_images}. "
                    "Change it with --max-detections, or max_detections in a config."
                )
            if max(metrics.ap for metrics in scored) < SUSPICIOUS_AP:
                notes.append(
                    f"{detector}: AP is near 0 for every method. Check that its labels, image ids "
                    "and coordinates are those of the annotations."
                )
        return notes

    def record(self, method: str, detector: str) -> dict[str, object]:
        """One cell's figures as a flat mapping."""
        cell, gain = self.cells[method][detector], self.gain(method, detector)
        figures: dict[str, object] = {}
        for index, score in enumerate(self.protocol.score_thresholds):
            for name in THRESHOLD_FIGURES:
                run, value = cell.find_best_at_threshold(index, name)
                figures[f"{name}@{score}"] = value
                figures[f"{name}@{score}_setting"] = describe_options(run.setting)
            metrics = cell.find_best(lambda it: it.at_thresholds[index].f1)[1]  # noqa: B023
            figures[f"boxes@{score}"] = metrics.at_thresholds[index].boxes
        protocol = self.datasets[detector].resolve_protocol(self.protocol)
        return {
            "method": method,
            "detector": detector,
            "setting": describe_options(cell.run.setting),
            "images": cell.metrics.images,
            **cell.metrics.coco,
            "gain": gain.ap,
            "gain_low": gain.low,
            "gain_high": gain.high,
            "crowded_images": cell.metrics.crowded_images,
            "crowded_AP": cell.find_best_crowded_ap()[1],
            **figures,
            "max_detections": protocol.max_detections,
            "capped_images": cell.metrics.capped_images,
            "ms_per_image": cell.milliseconds,
        }

    def summary(self) -> dict[str, object]:
        """Everything that the JSON output holds."""
        return {
            **msgspec.to_builtins(self.protocol),
            "baseline": self.baseline,
            "notes": self.notes(),
            "mean_gain": {method: self.gain(method) for method in self.cells},
            "results": [
                self.record(method, detector)
                | {"tried": [_describe_trial(run, metrics) for run, metrics in cell.tried]}
                for method, row in self.cells.items()
                for detector, cell in row.items()
            ],
        }


def _describe_trial(run: Run, metrics: Metrics) -> dict[str, object]:
    figures = {
        f"{name}@{above.score}": getattr(above, name)
        for above in metrics.at_thresholds
        for name in (*THRESHOLD_FIGURES, "boxes")
    }
    return {**run.setting, "AP": metrics.ap, "crowded_AP": metrics.crowded_ap, **figures}


def compare(config: Config | PathLike, scheduler: Scheduler | None = None) -> Comparison:
    """Run every method of a config on the test images of every detector in it."""
    config = config if isinstance(config, Config) else Config.load(config)
    scheduler = scheduler or Scheduler()
    entries, seed = config.detectors | config.fit_detectors, config.protocol.seed
    files = dict.fromkeys(entry.annotations for entry in entries.values())
    loaded = {file: load_annotations(file) for file in files}
    datasets = {name: entry.load(loaded[entry.annotations]) for name, entry in entries.items()}
    with prefix_errors(config.path):
        if config.folds:
            assignments = assign_folds([*loaded.values()], config.folds, seed)
        else:
            scored = [
                [datasets[name] for name, it in config.detectors.items() if it.annotations == file]
                for file in files
            ]
            assignments = assign_holdout([*loaded.values()], scored, config.test_images, seed)
        folds_by_file = dict(zip(files, assignments, strict=True))
        folds = {name: folds_by_file[entry.annotations] for name, entry in entries.items()}
        fit_sets = [
            {
                name: datasets[name].split(get_fold_images(folds[name], fold))[0]
                for name in {name for run in config.runs for name in run.fit_on}
            }
            for fold in range(config.folds or 1)
        ]
        runs = [_resolve_classes(datasets[run.detector], run) for run in config.runs]
        runs = [
            dataclasses.replace(run, folds=folds[run.detector]) if run.scorers else run
            for run in scheduler.fit(runs, fit_sets, seed)
        ]
        test_sets = {
            name: datasets.pop(name).split(set(folds[name]))[1] for name in config.detectors
        }
        return Comparison.of(runs, test_sets, config.protocol, scheduler)


def _resolve_classes(dataset: Dataset, run: Run) -> Run:
    with prefix_errors(f"{run.row} on {run.detector}"):
        method = run.method.for_classes(
            dataset.ground_truth.class_names, dataset.sources, dataset.label_map
        )
        return dataclasses.replace(run, method=method)


def evaluate(
    detections: Source,
    annotations: Annotations,
    *,
    labels: LabelScheme = "id",
    unlisted_images: UnlistedImages | None = None,
    max_detections: int = 100,
    score_thresholds: Sequence[float] = (0.25, 0.1),
    evaluator: Evaluator = "hotcoco",
) -> Metrics:
    """Score finished detections, from any method, on the images that they list.

    As in pycocotools, the best `max_detections` of each class of an image count.
    """
    options = {"max_detections": max_detections, "score_thresholds": tuple(score_thresholds)}
    protocol = msgspec.convert({**options, "resamples": 0, "evaluator": evaluator}, MetricConfig)
    dataset = Dataset.load([detections], annotations, labels, unlisted_images)
    return compute_metrics(dataset.sources[0], dataset.ground_truth, protocol)
