"""Fitting a scorer to a user's own detectors, and finding out whether it was worth it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import mixnms
from mixnms.evaluation.experiments.alignment import LabelScheme, intersect_label_maps
from mixnms.evaluation.experiments.comparison import Comparison, Gain
from mixnms.evaluation.experiments.datasets import (
    Dataset,
    Source,
    TestImages,
    UnlistedImages,
    choose_test_images,
    get_source_name,
)
from mixnms.evaluation.experiments.folds import assign_sequence_folds
from mixnms.evaluation.experiments.methods import CalibratedNms, Mixnms, Nms, relabel_scorer
from mixnms.evaluation.experiments.model_selection import (
    FOLDS,
    FittedScorers,
    ModelSelector,
    find_regressions,
)
from mixnms.evaluation.experiments.runs import Run, check_fit_sets
from mixnms.evaluation.experiments.scheduling import Scheduler
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.scorer import Reduction

DEFAULT, FITTED = "mixnms", "mixnms, fitted"
REDUCTION_OPTIONS = {"iou_threshold", *(field.name for field in fields(Reduction))}


@dataclass(frozen=True)
class FitResult:
    """A fit, and how it did on images that it was not fitted on.

    Attributes:
        scorer: The one to use: the fitted scorer if it `is_better`, and else the default.
        comparison: NMS, the default and the fitted scorer, whether or not that is better.
        changes: What cross-validation selected, such as "calibrated boxes".
    """

    scorer: mixnms.Scorer
    comparison: Comparison
    changes: tuple[str, ...] = ()

    @property
    def gain_over_nms(self) -> Gain:
        return self.comparison.gain(FITTED)

    @property
    def gain_over_default(self) -> Gain:
        return self.comparison.gain(FITTED, over=DEFAULT)

    @property
    def is_better(self) -> bool:
        """Whether the fit has a higher AP than the default, and counts objects no worse."""
        regressions = find_regressions(self.comparison, FITTED, DEFAULT)
        return self.gain_over_default.ap > 0 and not regressions

    @property
    def verdict(self) -> str:
        """The gains, and which scorer to use, in words."""
        gain, fallback = self.gain_over_default, "so the result is the default scorer."
        if gain.ap == 0 and not self.changes:
            return f"Cross-validation found no gain beyond chance, {fallback}"
        if gain.ap <= 0:
            advice = f"It does not beat the default, {fallback}"
        elif regressions := find_regressions(self.comparison, FITTED, DEFAULT):
            advice = f"But it raises {' and '.join(regressions)}, {fallback}"
        else:
            advice = "It beats the default, and is no worse in duplicates or count error."
        nms = self.comparison.describe_row(self.comparison.baseline)
        return (
            f"On held-out images the fitted scorer ({', '.join(self.changes) or 'your settings'}) "
            f"gains {gain.ap:+.2f} AP ({gain.interval}) over the default scorer, and "
            f"{self.gain_over_nms.ap:+.2f} over {nms}. "
            f"{describe_calibrated_nms(self.comparison)}{advice}"
        )


def describe_calibrated_nms(comparison: Comparison) -> str:
    """A sentence that attributes a calibration's gain, or "" if there is no calibration."""
    if CalibratedNms.title not in comparison.cells:
        return ""
    row, gain = comparison.describe_row(CalibratedNms.title), comparison.gain(CalibratedNms.title)
    return f"With the same calibration, {row} gains {gain.ap:+.2f}. "


def select_scorers(
    method: Mixnms,
    datasets: Mapping[str, Dataset],
    annotations: Annotations,
    protocol: MetricConfig,
    scheduler: Scheduler,
) -> FittedScorers:
    check_fit_sets([*datasets.values()])
    image_ids = dict.fromkeys(id_ for it in datasets.values() for id_ in it.ground_truth.image_ids)
    folds = assign_sequence_folds(annotations.select(image_ids), FOLDS)
    return ModelSelector(method, datasets, folds, protocol, scheduler).select_model()


def build_comparison_runs(
    name: str,
    default: Mixnms,
    fitted: FittedScorers | None,
    nms_ious: Sequence[float] = Nms.search["iou_threshold"],
    score_threshold: float = 0.0,
) -> list[Run]:
    """NMS at each of `nms_ious`, the default, the fitted scorer, and NMS with its calibration."""

    def build_nms_runs(method: type[Nms | CalibratedNms]) -> list[Run]:
        methods = [method(iou, score_threshold) for iou in nms_ious]
        return [Run(method.title, name, it) for it in methods]

    runs = [*build_nms_runs(Nms), Run(DEFAULT, name, default)]
    if fitted:
        controls = build_nms_runs(CalibratedNms) if fitted.final.calibration else []
        runs += map(fitted.attach_to, [Run(FITTED, name, default), *controls])
    return runs


def restore_labels(scorer: mixnms.Scorer, datasets: Sequence[Dataset]) -> mixnms.Scorer:
    """Key a calibration by the labels that the detectors emit, in place of category ids."""
    label_map = intersect_label_maps([dataset.label_map for dataset in datasets])
    return relabel_scorer(scorer, {category: label for label, category in label_map.items()})


def fit(
    candidates: Source | Sequence[Source],
    annotations: Annotations,
    *,
    ensemble: bool = False,
    test_images: TestImages | None = None,
    seed: int = 0,
    labels: LabelScheme = "id",
    unlisted_images: UnlistedImages | None = None,
    max_detections: int = 100,
    progress: bool = False,
    **options: Any,
) -> FitResult:
    """Fit a scorer to your data, and compare it with the default and with NMS on unseen images.

    Args:
        candidates: `Candidates` or files, one for each detector.
        annotations: The ground truth of their images.
        ensemble: Fit for `fuse` on these sources together, in this order, and not for `merge`
            on any one of them.
        test_images: Images to hold out for the comparison: a random fraction, a rule such as
            "id % 4 == 2", a list of ids or file names, or a text file of them. By default the
            scorer is fitted on all images, and the comparison is cross-validated.
        seed: Of the split, the fit and the bootstrap.
        labels: Whether a label is a category's "id" or its "index", where no class names say.
        unlisted_images: Whether images absent from a results file are "empty" or to "skip".
        max_detections: The cap on an image's detections in the comparison.
        progress: Whether to show a progress bar.
        **options: Fields of `mixnms.Settings`. The fit chooses `object_iou_threshold`,
            `weight_power` and `radius` unless they are given. A `scorer` replaces the default.
    """
    listed = isinstance(candidates, Sequence) and not isinstance(candidates, str)
    sources: list[Source] = list(candidates) if listed else [candidates]  # type: ignore[arg-type, list-item]
    if len(sources) < 1 + ensemble:
        raise ValueError(f"expected at least {1 + ensemble} sets of candidates, got {len(sources)}")
    Mixnms(options).build_settings()
    groups = {"ensemble": sources} if ensemble else _name_sources(sources)
    fit_sets = test_sets = {
        name: Dataset.load(group, annotations, labels, unlisted_images)
        for name, group in groups.items()
    }
    datasets = [*fit_sets.values()]
    if test_images is not None:
        test_ids = choose_test_images(test_images, datasets, annotations, seed)
        splits = zip(*(dataset.split(test_ids) for dataset in datasets), strict=True)
        fit_sets, test_sets = (dict(zip(groups, split, strict=True)) for split in splits)
        if any(dataset.ground_truth.crowd.all() for dataset in test_sets.values()):
            raise ValueError("no annotated image is held out; choose other test images")

    default = Mixnms({name: options[name] for name in options.keys() - REDUCTION_OPTIONS})
    start, label_map = default.get_scorer(), intersect_label_maps([it.label_map for it in datasets])
    relabelled = {"scorer": relabel_scorer(start, label_map)} if start.calibration else {}
    protocol = MetricConfig(max_detections=max_detections, seed=seed)
    scheduler = Scheduler(progress=progress)
    fitted = select_scorers(
        Mixnms(options | relabelled), fit_sets, annotations, protocol, scheduler
    )
    if test_images is not None:
        fitted = replace(fitted, by_fold=(fitted.final,), folds={})
    default = Mixnms(default.options | relabelled)
    runs = [run for name in groups for run in build_comparison_runs(name, default, fitted)]
    comparison = Comparison.of(runs, test_sets, protocol, scheduler)
    result = FitResult(restore_labels(fitted.final, datasets), comparison, fitted.changes)
    return result if result.is_better else replace(result, scorer=start)


def _name_sources(sources: list[Source]) -> dict[str, list[Source]]:
    names = [Path(get_source_name(source)).stem for source in sources]
    if len(set(names)) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names, start=1)]
    return {name: [source] for name, source in zip(names, sources, strict=True)}
