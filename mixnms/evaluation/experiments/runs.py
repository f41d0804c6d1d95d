"""The two kinds of work in a comparison: fitting a scorer, and scoring a method on a detector."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

import mixnms
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import Fittable, ImageOutput, Method, Nms, NmsRescorer
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.image_index import ImageId
from mixnms.evaluation.metrics.summary import MetricConfig, Metrics, compute_metrics
from mixnms.evaluation.threads import limit_torch_threads
from mixnms.evaluation.training import calibration_fit
from mixnms.evaluation.training.ensemble_fit import fit_ensemble
from mixnms.evaluation.training.scorer_fit import fit_scorer, refine_scorer


@dataclass(frozen=True, eq=False)
class Run:
    """One method at one setting on one detector. Runs that share both names compete for a cell."""

    row: str
    detector: str
    method: Method
    choice: Mapping[str, object] = field(default_factory=dict)
    fit_on: tuple[str, ...] = ()
    scorers: tuple[mixnms.Scorer, ...] = ()
    """Fitted ones: one for each fold, or a single one."""
    folds: Mapping[ImageId, int] = field(default_factory=dict)
    """Which of them never saw an image. The default is the first."""

    @property
    def setting(self) -> Mapping[str, object]:
        """What to print beside this run's figures: the searched options, or NMS's threshold."""
        if self.choice or not isinstance(self.method, Nms | NmsRescorer):
            return self.choice
        return {"iou_threshold": self.method.iou_threshold}

    def get_image_folds(self, dataset: Dataset) -> list[int]:
        return [self.folds.get(image_id, 0) for image_id in dataset.ground_truth.image_ids.tolist()]


class RunResult(msgspec.Struct, frozen=True):
    metrics: Metrics
    milliseconds: float  # of CPU time an image, on one thread


def describe_options(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in options.items())


def describe_runs(name: str, runs: Sequence[Run]) -> str:
    """For example "NMS at 0.7", or with several detectors "NMS at 0.65, 0.7"."""
    settings = [format_setting(run) for run in runs if run.setting]
    is_named = not settings or name.endswith(settings[0])
    return name if is_named else f"{name} at {', '.join(dict.fromkeys(settings))}"


def format_setting(run: Run) -> str:
    return "/".join(map(str, run.setting.values()))


def run_detection(
    run: Run, dataset: Dataset, max_detections: int | None
) -> tuple[Candidates, list[ImageOutput], float]:
    """Return all detections, each image's own output, and the milliseconds per image."""
    steps = [run.method.build_postprocessor(scorer) for scorer in run.scorers or [None]]
    folds = run.get_image_folds(dataset)
    images = list(zip(*dataset.sources, strict=True))
    with limit_torch_threads(1), prefix_errors(f"{run.row} on {run.detector}"):
        # Compiling or loading a kernel is no part of the time an image takes.
        steps[0](max(images, key=lambda sources: len(sources[0].scores)), max_detections)
        start = time.thread_time()
        outputs = [
            steps[fold](image, max_detections) for fold, image in zip(folds, images, strict=True)
        ]
        seconds = time.thread_time() - start
    boxes, scores, labels = zip(*((it.boxes, it.scores, it.labels) for it in outputs), strict=True)
    detections = Candidates.from_images(boxes, scores, labels, dataset.ground_truth.image_ids)
    return detections, outputs, 1000 * seconds / len(images)


def score_run(run: Run, dataset: Dataset, protocol: MetricConfig) -> RunResult:
    protocol = dataset.resolve_protocol(protocol)
    detections, _, milliseconds = run_detection(run, dataset, protocol.max_detections)
    return RunResult(compute_metrics(detections, dataset.ground_truth, protocol), milliseconds)


def collect_calibration_samples(
    run: Run, datasets: Sequence[Dataset]
) -> calibration_fit.CalibrationSamples:
    """Pool the matched detections of a run whose method is `Fittable` over `datasets`."""
    parts = []
    for dataset in datasets:
        detections, outputs, _ = run_detection(run, dataset, None)
        stds = np.concatenate([it.std for it in outputs if isinstance(it, mixnms.Result)])
        parts.append(calibration_fit.collect_samples(detections, stds, dataset.ground_truth))
    return calibration_fit.CalibrationSamples(*map(np.concatenate, zip(*parts, strict=True)))


def check_fit_sets(datasets: Sequence[Dataset]) -> None:
    if any(source.tiles is not None for dataset in datasets for source in dataset.sources):
        raise ValueError("a scorer cannot be fitted on tiled candidates; use whole frames")
    if any(dataset.ground_truth.crowd.all() for dataset in datasets):
        raise ValueError("no annotated image is left to fit on; hold out fewer test images")


def fit_method(
    method: Fittable, datasets: Sequence[Dataset], seed: int, from_scratch: bool = True
) -> mixnms.Scorer:
    """Fit a scorer on several detectors, or on one ensemble.

    Cross-validation fits from scratch, since the method's own scorer may have seen the test images.
    """
    check_fit_sets(datasets)
    if method.fits_only_calibration:
        scorer = replace(method.get_scorer(), calibration=None)
        samples = collect_calibration_samples(
            Run(method.title, "fit images", method, scorers=(scorer,)), datasets
        )
        return replace(scorer, calibration=calibration_fit.fit_calibration(samples, samples.labels))
    pairs = [
        (method.prepare_scorer_input(source), it.ground_truth)
        for it in datasets
        for source in it.sources
    ]
    scorer = (fit_scorer if from_scratch else refine_scorer)(pairs, method.build_settings(), seed)
    if len(datasets[0].sources) == 1:
        return scorer
    return fit_ensemble(pairs, method.build_settings(scorer=scorer), seed)
