"""The other alternatives to NMS, as methods that a config can name."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

import mixnms
from mixnms.evaluation import baselines
from mixnms.evaluation.baselines import ScoredBoxes
from mixnms.evaluation.experiments.methods import (
    ImageInput,
    Method,
    Nms,
    Postprocessor,
    pool_sources,
)
from mixnms.evaluation.metrics.summary import Fraction

Positive = Annotated[float, msgspec.Meta(gt=0)]


class LinearSoftNms(Method, frozen=True):
    title = "Linear Soft-NMS"
    search: ClassVar = {"iou_threshold": [0.4, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8]}
    iou_threshold: Fraction = 0.5

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        return baselines.soft_nms(image, iou_threshold=self.iou_threshold).select_best(top_k)


class GaussianSoftNms(Method, frozen=True):
    title = "Gaussian Soft-NMS"
    search: ClassVar = {"sigma": [0.2, 0.3, 0.5, 0.8]}
    sigma: Positive = 0.5

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        return baselines.soft_nms(image, sigma=self.sigma).select_best(top_k)


_VOTING_SEARCH = {"voting_iou": [0.75, 0.8, 0.85, 0.9]}


class _BoxVoting:
    """A mixin that applies box voting to the output of the next base class."""

    __slots__ = ()
    voting_iou: float

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        kept = super().suppress_boxes(image, top_k)  # type: ignore[misc]
        return baselines.vote_boxes(kept, image, self.voting_iou)


class NmsVoting(_BoxVoting, Nms, frozen=True):
    title = "NMS + box voting"
    takes_rotated = False
    search: ClassVar = {"iou_threshold": [0.6, 0.65, 0.7, 0.8], **_VOTING_SEARCH}
    voting_iou: Fraction = 0.85


class LinearSoftNmsVoting(_BoxVoting, LinearSoftNms, frozen=True):
    title = "Linear Soft-NMS + box voting"
    search: ClassVar = {"iou_threshold": [0.5, 0.6, 0.7], **_VOTING_SEARCH}
    voting_iou: Fraction = 0.85


class GaussianSoftNmsVoting(_BoxVoting, GaussianSoftNms, frozen=True):
    title = "Gaussian Soft-NMS + box voting"
    search: ClassVar = {"sigma": [0.2, 0.3, 0.5], **_VOTING_SEARCH}
    voting_iou: Fraction = 0.85


class MatrixNms(Method, frozen=True):
    title = "Matrix NMS"
    search: ClassVar = {"sigma": [0.05, 0.1, 0.2, 0.5]}
    sigma: Positive = 0.5

    def suppress_boxes(self, image: ScoredBoxes, top_k: int | None) -> ScoredBoxes:
        return baselines.matrix_nms(image, self.sigma).select_best(top_k)


class Wbf(Method, frozen=True):
    """With `nms_threshold`, each source goes through NMS and `max_detections` first."""

    title = "WBF"
    search: ClassVar = {"iou_threshold": [0.6, 0.65, 0.7], "conf_type": ["avg", "max"]}
    iou_threshold: Fraction = 0.7
    conf_type: Literal["avg", "max"] = "avg"
    nms_threshold: Fraction | None = None

    def build_postprocessor(self, scorer: mixnms.Scorer | None) -> Postprocessor:
        def postprocess_image(sources: ImageInput, top_k: int | None) -> ScoredBoxes:
            parts = [pool_sources([source]) for source in sources]
            if self.nms_threshold is not None:
                parts = [Nms(self.nms_threshold).suppress_boxes(part, top_k) for part in parts]
            use_max = self.conf_type == "max"
            return baselines.weighted_boxes_fusion(parts, self.iou_threshold, use_max).select_best(
                top_k
            )

        return postprocess_image


class Sahi(Method, frozen=True):
    """SAHI's own post-processing, after NMS in each tile as its detector would run it."""

    title = "SAHI"
    search: ClassVar = {
        "postprocess": ["GREEDYNMM", "NMS"],
        "metric": ["IOS", "IOU"],
        "threshold": [0.5, 0.7],
        "nms_threshold": [0.5, 0.65],
    }
    postprocess: Literal["GREEDYNMM", "NMM", "NMS"] = "GREEDYNMM"
    metric: Literal["IOS", "IOU"] = "IOS"
    threshold: Fraction = 0.5
    nms_threshold: Fraction = 0.65

    def build_postprocessor(self, scorer: mixnms.Scorer | None) -> Postprocessor:
        from sahi.predict import POSTPROCESS_NAME_TO_CLASS
        from sahi.prediction import ObjectPrediction

        combine = POSTPROCESS_NAME_TO_CLASS[self.postprocess](
            match_threshold=self.threshold, match_metric=self.metric, class_agnostic=False
        )

        def postprocess_image(sources: ImageInput, top_k: int | None) -> ScoredBoxes:
            rows = [baselines.compute_nms_indices_by_tile(it, self.nms_threshold) for it in sources]
            parts = [pool_sources([it]).take(row) for it, row in zip(sources, rows, strict=True)]
            kept = ScoredBoxes.concatenate(parts)
            predictions = [
                ObjectPrediction(bbox=box, category_id=label, category_name="", score=score)
                for box, score, label in zip(*(column.tolist() for column in kept), strict=True)
            ]
            predictions = combine(predictions) if predictions else []
            return ScoredBoxes(
                np.array([item.bbox.to_xyxy() for item in predictions]).reshape(-1, 4),
                np.array([item.score.value for item in predictions]),
                np.array([item.category.id for item in predictions], int),
            ).select_best(top_k)

        return postprocess_image
