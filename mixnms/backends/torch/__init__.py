"""The Torch backend: the definition of the method, on any device, and what gets exported.

`method.py` has the steps. They take a whole batch at once, so 32 images need as many operations
as one. Python loops only over rounds of leader selection and, for large inputs, batches of pairs.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from mixnms.backends import BackendOutput, Batch, CandidateSelection, InvalidRowsError
from mixnms.backends.torch.formulas import SHAPES, features, inputs
from mixnms.backends.torch.layouts import BatchLayout, PackedLayout, PaddedLayout
from mixnms.backends.torch.method import calibrate_hypotheses, find_hypotheses
from mixnms.backends.torch.seeding import EdgeRule, select_leaders
from mixnms.backends.torch.tensors import (
    arange_like,
    argsort_descending,
    find_nonzero,
    gather_fields,
)
from mixnms.class_table import OFFSETS, THRESHOLD
from mixnms.formulas.inputs import CORNERS
from mixnms.kernel_config import KernelConfig, compute_nms_limits

MAX_MATRIX_CELLS = {"cpu": 2**14, "other": 2**22}
"""Batches with up to this many pairs are padded. Matrices do more arithmetic than lists of the
intersecting pairs, but they seldom synchronize with the device."""


class TorchBackend:
    """The `Backend` for tensors on any device."""

    def __init__(self, config: KernelConfig) -> None:
        self._config = config

    def merge(self, batch: Batch[Tensor]) -> BackendOutput[Tensor]:
        config, scores, encoding = self._config, batch.scores, self._config.box_encoding
        raw = encoded = batch.boxes.unbind(1)
        if encoding != CORNERS:
            raw = inputs.decode_box(encoded, encoding)
        if not (SHAPES[config.shape].is_valid(raw) & features.is_score(scores)).all():
            raise InvalidRowsError
        offsets, table = batch.offsets or [0, len(scores)], config.class_table
        layout, rows, images, groups = _choose_layout(
            scores, table.compute_groups(batch.labels), offsets
        )
        weight_matrix = torch.tensor(config.weight_matrix, device=scores.device)
        hypotheses = find_hypotheses(
            layout, gather_fields(raw, rows), scores[rows], groups, config, weight_matrix
        )
        leader_rows = rows[hypotheses.leaders]
        class_values = table.get_values(batch.labels[leader_rows], scores).unbind(1)
        hypotheses = calibrate_hypotheses(hypotheses, class_values[OFFSETS:], config)

        outputs = find_nonzero(
            hypotheses.is_output & (hypotheses.scores >= class_values[THRESHOLD])
        )
        images = images[hypotheses.leaders[outputs]]
        outputs = outputs[_sort_by_image_and_score(images, hypotheses.scores[outputs])]
        ranks = arange_like(images) - torch.searchsorted(images, images)
        within_limit = find_nonzero(ranks < config.max_detections)
        outputs, images, ranks = gather_fields((outputs, images, ranks), within_limit)
        counts = torch.searchsorted(images, torch.arange(len(offsets), device=images.device)).diff()

        ranks = torch.full_like(hypotheses.leaders, -1).scatter(0, outputs, ranks)
        valid = find_nonzero(layout.exclude_padding(rows >= 0))
        assignment = torch.empty_like(valid).scatter(
            0, rows[valid], ranks[hypotheses.assignment[valid]]
        )
        keep, merged = leader_rows[outputs], gather_fields(hypotheses.boxes, outputs)
        if encoding != CORNERS:
            merged = inputs.encode_box(merged, gather_fields(encoded, keep), encoding)
        fields = torch.stack(merged, 1), hypotheses.scores[outputs], batch.labels[keep], keep
        return BackendOutput(
            *fields, assignment, torch.stack(hypotheses.stds, 1)[outputs], counts.tolist()
        )

    def suppress(self, batch: Batch[Tensor], iou_threshold: float) -> Tensor:
        shape, boxes, scores = SHAPES[self._config.shape], batch.boxes.unbind(1), batch.scores
        if not (shape.is_valid(boxes) & ~scores.isnan()).all():
            raise InvalidRowsError
        layout, rows, _, groups = _choose_layout(scores, batch.labels, [0, len(scores)])
        radius, shrink_factor = compute_nms_limits(iou_threshold, scores.element_size())
        prepared = shape.prepare_box(gather_fields(boxes, rows))
        pairs = layout.find_intersecting(shape.compute_bounds(prepared, shrink_factor), groups)
        rule = EdgeRule(shape.compute_negative_iou, radius)
        return rows[select_leaders(layout, pairs, rule, prepared, scores).is_leader]


create_backend = TorchBackend


def select_candidates(
    boxes: Tensor, scores: Tensor, selection: CandidateSelection
) -> tuple[list[Tensor], list[int]]:
    """As in the Numba backend, with two synchronizations. The boxes keep their dtype."""
    scores, limit, best_labels = scores.detach(), selection.max_candidates, None
    if not selection.multi_label and scores.shape[2]:
        scores, best_labels = scores.max(2, keepdim=True)
    scores = scores if scores.itemsize == 8 else scores.float()  # or the threshold is rounded
    is_selected = inputs.is_candidate(scores, selection.threshold)
    counts = is_selected.sum((1, 2)).tolist()
    if max(counts) > limit:
        keys = scores.nan_to_num(torch.inf).masked_fill(~is_selected, -torch.inf).flatten(1)
        worst = keys.topk(max(limit, 1), sorted=False).values.amin(1, keepdim=True)
        is_better, is_tied = keys > worst, keys == worst
        is_tied &= is_tied.cumsum(1, dtype=torch.int32) <= limit - is_better.sum(1, keepdim=True)
        is_selected &= (is_better | is_tied).view(scores.shape)
    images, anchors, columns = is_selected.nonzero().unbind(1)
    labels = columns if best_labels is None else best_labels[images, anchors, columns]
    fields = [boxes.detach()[images, anchors], scores[images, anchors, columns], labels, anchors]
    return fields, [0, *accumulate(min(count, limit) for count in counts)]


def _sort_by_image_and_score(images: Tensor, scores: Tensor) -> Tensor:
    order = argsort_descending(scores + 0.0)  # adding zero turns -0.0 into 0.0
    return order[images[order].argsort(stable=True)]


def _choose_layout(
    scores: Tensor, labels: Tensor, offsets: list[int]
) -> tuple[BatchLayout, Tensor, Tensor, Tensor]:
    """A layout for the batch, and for each of its rows the input's row, the image and the group."""
    bounds = torch.tensor(offsets, device=scores.device)
    images = torch.searchsorted(bounds, arange_like(scores), right=True) - 1
    rows = _sort_by_image_and_score(images, scores)
    count, max_rows = len(offsets) - 1, max(stop - start for start, stop in pairwise(offsets))
    if 0 < count * max_rows**2 <= MAX_MATRIX_CELLS["cpu" if scores.is_cpu else "other"]:
        positions = bounds[:-1, None] + torch.arange(max_rows, device=scores.device)
        rows, images = gather_fields((rows, images), positions.reshape(-1).clamp(max=len(rows) - 1))
        return PaddedLayout(positions < bounds[1:, None]), rows, images, labels[rows]
    distinct, groups = labels[rows].unique(return_inverse=True)
    return PackedLayout(images, len(distinct)), rows, images, groups
