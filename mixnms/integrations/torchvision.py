"""Replace the final NMS of a torchvision detector.

torchvision's detectors decode boxes and run NMS in one method, `postprocess_detections`. `attach`
overrides it on one instance. Masks and keypoints are predicted afterwards, from the merged boxes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.ssd import SSD
from torchvision.ops import remove_small_boxes

from mixnms import Settings, merge_batch, warm_up
from mixnms.conversion.labels import ScoreThreshold
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.integrations import Model
from mixnms.integrations._defaults import resolve_framework_settings
from mixnms.migrations import register_legacy_names

PostprocessModule: TypeAlias = RetinaNet | FCOS | SSD | RoIHeads

_MIN_RCNN_SIDE = 1e-2  # as in the stock model: RoIAlign has nothing to pool from a smaller box


def attach(
    model: Model,
    *,
    score_threshold: ScoreThreshold | None = None,
    candidate_threshold: float | None = None,
    settings: Settings | None = None,
    **options: object,
) -> Model:
    """`mixnms.attach` for a torchvision detector. Its thresholds are read at every call."""
    module = get_postprocess_module(model)
    _check_not_overridden(module)
    settings = resolve_framework_settings(settings, options)
    thresholds = ThresholdOptions(score_threshold, candidate_threshold)
    warm_up(dtype=next(model.parameters()).dtype, settings=settings)
    module.postprocess_detections = MergingPostprocessor(module, settings, **vars(thresholds))
    module.__prepare_scriptable__ = reject_scripting
    return model


def detach(model: Model) -> Model:
    """`mixnms.detach` for a torchvision detector."""
    module = get_postprocess_module(model)
    if isinstance(module.postprocess_detections, MergingPostprocessor):
        del module.postprocess_detections, module.__prepare_scriptable__
    return model


def get_postprocess_module(model: nn.Module) -> PostprocessModule:
    """Return the module that holds a detector's final NMS and its thresholds."""
    if isinstance(model, FasterRCNN):
        return model.roi_heads
    if isinstance(model, RetinaNet | FCOS | SSD):
        return model
    raise TypeError(
        "expected an Ultralytics model, or a torchvision RetinaNet, FCOS, SSD or Faster, Mask or "
        f"Keypoint R-CNN, got {type(model).__name__}. If it wraps one (DataParallel, "
        "torch.compile), pass the inner model; "
        "for other detectors call mixnms.merge or mixnms.merge_dense on their output"
    )


def _check_not_overridden(module: PostprocessModule) -> None:
    method = module.postprocess_detections
    stock = [base.postprocess_detections for base in (RetinaNet, FCOS, SSD, RoIHeads)]
    is_attached = isinstance(method, MergingPostprocessor)
    if not is_attached and getattr(method, "__func__", None) not in stock:
        raise TypeError(
            f"this {type(module).__name__} has its own postprocess_detections, which attach would "
            "skip: call mixnms.merge in that method, in place of its NMS"
        )


def reject_scripting() -> None:
    """The `__prepare_scriptable__` hook of an attached model. Pickles store this name."""
    raise RuntimeError("TorchScript would silently restore NMS: call mixnms.detach(model) first")


class _BatchCandidates(NamedTuple):
    """The N candidates of a whole batch, by ascending image index."""

    image_indices: Tensor
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    class_count: int


@dataclass(eq=False)
class MergingPostprocessor:
    """The `postprocess_detections` of an attached model. Pickles store its name and fields.

    Every step handles the whole batch, so the number of device synchronizations is constant.
    """

    module: PostprocessModule
    settings: Settings
    score_threshold: ScoreThreshold | None
    candidate_threshold: float | None

    def __call__(self, *inputs: Any) -> list[dict[str, Tensor]] | tuple[list[Tensor], ...]:
        module, (*head_outputs, image_shapes) = self.module, inputs
        thresholds = ThresholdOptions(self.score_threshold, self.candidate_threshold)
        select: Callable[..., _BatchCandidates] = _select_rcnn_candidates
        if isinstance(module, RetinaNet | FCOS):
            select = _select_pyramid_candidates
        elif isinstance(module, SSD):
            select = _select_ssd_candidates
        min_score = thresholds.resolve_candidate_threshold(module.score_thresh)
        images, boxes, scores, labels, class_count = select(module, min_score, *head_outputs)

        limits = torch.tensor([2 * [width, height] for height, width in image_shapes]).to(boxes)
        boxes = boxes.clamp(min=0).minimum(limits.index_select(0, images))
        if isinstance(module, RoIHeads):
            rows = remove_small_boxes(boxes, _MIN_RCNN_SIDE)
            fields = images, boxes, scores, labels
            images, boxes, scores, labels = (field.index_select(0, rows) for field in fields)
        counts = images.cpu().bincount(minlength=len(image_shapes)).tolist()
        boxes_list, scores_list = boxes.split_with_sizes(counts), scores.split_with_sizes(counts)
        threshold = thresholds.resolve_score_threshold(module.score_thresh, range(class_count))
        results = merge_batch(
            boxes_list,
            scores_list,
            labels.split_with_sizes(counts),
            score_threshold=threshold,
            max_detections=module.detections_per_img,
            settings=self.settings,
        )
        for image, result in enumerate(results):
            if self.settings.kernel_config.scorer.calibration:  # it can move edges outwards
                result.boxes = result.boxes.clamp(min=0).minimum(limits[image])
            if boxes.requires_grad or scores.requires_grad:
                result.boxes = _add_gradient(result.boxes, boxes_list[image][result.keep])
                result.scores = _add_gradient(result.scores, scores_list[image][result.keep])
        if isinstance(module, RetinaNet | FCOS | SSD):
            return [{"boxes": r.boxes, "scores": r.scores, "labels": r.labels} for r in results]
        return [r.boxes for r in results], [r.scores for r in results], [r.labels for r in results]


def _add_gradient(merged: Tensor, leader: Tensor) -> Tensor:
    """Return `merged` with the gradient of `leader`, which is the gradient that NMS passes on."""
    return merged + (leader - leader.detach())


def _select_pyramid_candidates(
    model: RetinaNet | FCOS,
    min_score: float,
    head: dict[str, list[Tensor]],
    anchors: list[list[Tensor]],
) -> _BatchCandidates:
    """RetinaNet and FCOS: the best `topk_candidates` (anchor, class) pairs of each level."""
    is_fcos = isinstance(model, FCOS)
    decode = model.box_coder.decode if is_fcos else model.box_coder.decode_single
    levels = []
    for level, level_anchors in enumerate(zip(*anchors, strict=True)):
        table = head["cls_logits"][level].sigmoid()
        if is_fcos:
            table = (table * head["bbox_ctrness"][level].sigmoid()).sqrt()
        images, rows, labels = (table > min_score).nonzero().unbind(1)
        offsets = head["bbox_regression"][level][images, rows]
        priors = torch.stack(level_anchors)[images, rows]
        segments = images * len(anchors[0]) + level
        levels.append((segments, images, table[images, rows, labels], labels, offsets, priors))
    segments, images, scores, labels, offsets, priors = map(torch.cat, zip(*levels, strict=True))
    by_score = scores.argsort(descending=True, stable=True)
    segments, by_segment = segments[by_score].sort(stable=True)
    ranks = torch.arange(len(scores), device=scores.device) - torch.searchsorted(segments, segments)
    rows = by_score[by_segment[(ranks < model.topk_candidates).nonzero()[:, 0]]]
    boxes = decode(offsets[rows], priors[rows])
    return _BatchCandidates(images[rows], boxes, scores[rows], labels[rows], table.shape[2])


def _select_ssd_candidates(
    model: SSD, min_score: float, head: dict[str, Tensor], anchors: list[Tensor]
) -> _BatchCandidates:
    """SSD: the best `topk_candidates` anchors of each class. Class 0 is the background."""
    table = head["cls_logits"].softmax(dim=-1)
    scores, best_rows = table[..., 1:].mT.topk(min(model.topk_candidates, table.shape[1]))
    selected = images, classes, _ = (scores > min_score).nonzero().unbind(1)
    regression = head["bbox_regression"].flatten(0, 1)
    boxes = model.box_coder.decode_single(regression, torch.cat(anchors))
    boxes = boxes[images * table.shape[1] + best_rows[selected]]
    return _BatchCandidates(images, boxes, scores[selected], classes + 1, table.shape[2])


def _select_rcnn_candidates(
    heads: RoIHeads, min_score: float, logits: Tensor, regression: Tensor, proposals: list[Tensor]
) -> _BatchCandidates:
    """R-CNN: every (proposal, class) pair but the background, with that class's box."""
    table, class_count = logits.softmax(dim=-1), logits.shape[1]
    rows, classes = (table[:, 1:] > min_score).nonzero().unbind(1)
    labels = classes + 1
    pairs = labels.add(rows, alpha=class_count)  # index_select is faster than advanced indexing
    offsets = regression.reshape(-1, 4).index_select(0, pairs)
    boxes = heads.box_coder.decode_single(offsets, torch.cat(proposals).index_select(0, rows))
    images = torch.cat([rows.new_full([len(item)], index) for index, item in enumerate(proposals)])
    scores = table.flatten().index_select(0, pairs)
    return _BatchCandidates(images.index_select(0, rows), boxes, scores, labels, class_count)


register_legacy_names(__name__)
