"""NMS and mixnms as methods of a config: their options, and what each does to one image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

import msgspec

import mixnms
from mixnms.evaluation import baselines
from mixnms.evaluation.baselines import ScoredBoxes
from mixnms.evaluation.experiments.alignment import LabelMap, find_class
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.candidates import Candidates, ImageCandidates
from mixnms.evaluation.files.geometry import get_box_format
from mixnms.evaluation.metrics.summary import Fraction
from mixnms.settings import resolve_settings

ImageInput = Sequence[ImageCandidates]  # from each source
ImageOutput = ScoredBoxes | mixnms.Result
Postprocessor = Callable[[ImageInput, int | None], ImageOutput]  # also takes `max_detections`


class Method(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A way from candidates to detections. A subclass's fields are its options."""

    title: ClassVar[str]
    search: ClassVar[Mapping[str, Sequence[Any]]] = {}  # tried when a config gives no options
    takes_rotated: ClassVar[bool] = False
    default_fit: ClassVar[str | None] = None  # applies when a config gives no `fit` or `scorer`

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Method:
        return msgspec.convert(options, cls, strict=False)

    def for_classes(
        self, names: Mapping[int, str], sources: Sequence[Candidates], label_map: LabelMap | None
    ) -> Method:
        """Translate the classes in the options to the labels of `sources`."""
        return self

    def build_postprocessor(self, scorer: mixnms.Scorer | None) -> Postprocessor:
        """The function to time. By default an ensemble's sources are concatenated."""
        return lambda sources, top_k: self.suppress_boxes(pool_sources(sources), top_k)

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        raise NotImplementedError


class Fittable(Method, frozen=True):
    """A method that can use a fitted scorer."""

    takes_rotated = True
    fits_only_calibration: ClassVar[bool] = False

    def build_settings(self, **changes: object) -> mixnms.Settings:
        raise NotImplementedError

    def get_scorer(self) -> mixnms.Scorer:
        return self.build_settings().kernel_config.scorer

    def prepare_scorer_input(self, candidates: Candidates) -> Candidates:
        return candidates

    def for_fitting(self) -> Fittable:
        """Without the options that a fit does not depend on, so that runs can share it."""
        return self


class Unchanged(Method, frozen=True):
    """For finished detections, which are scored as they are, however many an image has."""

    title = "unchanged"
    takes_rotated = True

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        return image


class Nms(Method, frozen=True):
    title = "NMS"
    takes_rotated = True
    search: ClassVar = {
        "iou_threshold": [0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 1.0]
    }
    iou_threshold: Fraction = 0.65
    score_threshold: Fraction = 0.0

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        if self.score_threshold:
            image = image.take(image.scores >= self.score_threshold)
        return image.take(baselines.compute_nms_indices(image, self.iou_threshold)[:top_k])


class NmsRescorer(Fittable, frozen=True):
    """The control: a scorer fitted like the default, which sees only the boxes that NMS kept."""

    title = "NMS + rescorer"
    default_fit = "all"
    iou_threshold: Fraction = 0.7
    score_threshold: Fraction = 0.0

    def build_settings(self, **changes: object) -> mixnms.Settings:
        return resolve_settings(None, {"radius": 0, **changes})

    def prepare_scorer_input(self, candidates: Candidates) -> Candidates:
        return baselines.apply_nms(candidates, self.iou_threshold)

    def build_postprocessor(self, scorer: mixnms.Scorer | None) -> Postprocessor:
        settings = self.build_settings(**{"scorer": scorer} if scorer else {})
        nms = Nms(self.iou_threshold)

        def postprocess_image(sources: ImageInput, max_detections: int | None) -> ImageOutput:
            kept = nms.suppress_boxes(pool_sources(sources), None)
            return mixnms.merge(
                *kept,
                score_threshold=self.score_threshold,
                max_detections=max_detections,
                box_format=get_box_format(kept.boxes),
                settings=settings,
            )

        return postprocess_image


class CalibratedNms(NmsRescorer, frozen=True):
    """The control for a calibrated scorer: NMS, followed by only that scorer's calibration."""

    title = "NMS + calibration"
    search = Nms.search
    default_fit = "own"
    fits_only_calibration = True
    scorer: Any = "default"  # as in `mixnms.Settings`

    def for_classes(
        self, names: Mapping[int, str], sources: Sequence[Candidates], label_map: LabelMap | None
    ) -> Method:
        scorer = relabel_scorer(self.get_scorer(), label_map or {})
        return msgspec.structs.replace(self, scorer=scorer)

    def build_settings(self, **changes: object) -> mixnms.Settings:
        scorer = resolve_settings(None, {"scorer": self.scorer, **changes}).kernel_config.scorer
        return mixnms.Settings(radius=0, object_iou_threshold=1, scorer=scorer.without_rescoring())


class Mixnms(Fittable, frozen=True):
    """`merge` for one source and `fuse` for several. `options` are those of `mixnms.Settings`."""

    title = "mixnms"
    options: dict[str, object] = msgspec.field(default_factory=dict)
    weights: list[float] | None = None
    use_tiles: bool = True
    # In these two, a class is its label or its name.
    score_threshold: Fraction | list[Fraction] | dict[int | str, Fraction] = 0.0
    class_groups: list[list[int | str]] | None = None
    classes: list[list[int] | None] | None = None  # the labels that each source knows

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Mixnms:
        own = {key: options[key] for key in cls.__struct_fields__[1:] if key in options}
        rest = {key: value for key, value in options.items() if key not in own}
        method = msgspec.convert({**own, "options": rest}, cls, strict=False)
        method.build_settings()
        return method

    def for_classes(
        self, names: Mapping[int, str], sources: Sequence[Candidates], label_map: LabelMap | None
    ) -> Mixnms:
        threshold = self.score_threshold
        if isinstance(threshold, dict):
            threshold = {find_class(key, names): value for key, value in threshold.items()}
        groups: list[list[int | str]] = [
            [find_class(key, names) for key in group] for group in self.class_groups or []
        ]
        known = [sorted(source.class_names or ()) or None for source in sources]
        classes = self.classes or (known if any(it != known[0] for it in known) else None)
        options, scorer = self.options, self.get_scorer()
        if scorer.calibration and label_map is not None:
            options = options | {"scorer": relabel_scorer(scorer, label_map)}
        return type(self)(options, self.weights, self.use_tiles, threshold, groups, classes)

    def build_settings(self, **changes: object) -> mixnms.Settings:
        with prefix_errors("options", TypeError):
            return resolve_settings(None, self.options | changes)

    def for_fitting(self) -> Fittable:
        if self.fits_only_calibration:
            return msgspec.structs.replace(self, score_threshold=0.0)
        # The features are relative to `object_iou_threshold`, so one network serves every value.
        settings = self.build_settings(object_iou_threshold=None)
        reduction = asdict(settings.reduction_for(self.get_scorer()))
        return Mixnms({**reduction, "class_agnostic": settings.class_agnostic})

    def build_postprocessor(self, scorer: mixnms.Scorer | None) -> Postprocessor:
        changes = {"scorer": scorer, "class_groups": self.class_groups}
        settings = self.build_settings(**{key: value for key, value in changes.items() if value})
        common: dict[str, Any] = {"score_threshold": self.score_threshold, "settings": settings}

        def postprocess_image(sources: ImageInput, max_detections: int | None) -> ImageOutput:
            tiles = [image.tiles for image in sources if self.use_tiles and image.tiles is not None]
            box_format = get_box_format(sources[0].boxes)
            options: dict[str, Any] = {"max_detections": max_detections, "box_format": box_format}
            options.update(common)
            if len(sources) == 1:
                first_tiles = tiles[0] if tiles else None
                return mixnms.merge(*pool_sources(sources), tiles=first_tiles, **options)
            if tiles:
                raise ValueError("tiled candidates cannot be fused; merge each file first")
            options |= {"weights": self.weights, "classes": self.classes}
            boxes, scores, labels = zip(*(pool_sources([it]) for it in sources), strict=True)
            return mixnms.fuse(boxes, scores, labels, **options)

        return postprocess_image


class CalibratedMixnms(Mixnms, frozen=True):
    """A fit keeps the network of the method's scorer, and adds a calibration."""

    title = "mixnms + calibration"
    default_fit = "own"
    fits_only_calibration = True


def relabel_scorer(scorer: mixnms.Scorer, new_labels: Mapping[Any, Any]) -> mixnms.Scorer:
    """Re-key the calibration's label offsets. Those of labels not in `new_labels` are dropped."""
    if scorer.calibration is None:
        return scorer
    offsets = scorer.calibration.label_offsets
    offsets = {new: offsets[old] for old, new in new_labels.items() if old in offsets}
    return replace(scorer, calibration=replace(scorer.calibration, label_offsets=offsets))


def pool_sources(sources: ImageInput) -> ScoredBoxes:
    return ScoredBoxes.concatenate(
        [ScoredBoxes(image.boxes, image.scores, image.labels) for image in sources]
    )
