"""The module that `append_postprocess` exports: from a raw head to rows of detections."""

from typing import Any

import torch
from torch import Tensor

from mixnms.backends.torch.control_flow import TensorPair
from mixnms.backends.torch.formulas import (
    inputs,
)
from mixnms.backends.torch.stacking import split_fields, stack_fields
from mixnms.backends.torch.tensors import arange_like, find_nonzero
from mixnms.conversion.box_formats import FORMATS
from mixnms.export.candidates import HeadReader
from mixnms.export.heads import ANGLE_SCALE, DecodedHead, decode_head
from mixnms.export.inspection import ModelInfo
from mixnms.export.postprocess import Postprocess

_MAX_FLOAT16_INTEGER = 2048


class HeadToRows(torch.nn.Module):
    """Gives the rows of Ultralytics' `nms=True` export, [B, D, 6 + E].

    A row is the xyxy box, the score, the label and the leader's extras. A rotated box is given by
    its centre and size, and its one extra is the merged angle. Only selected anchors are decoded.
    """

    def __init__(self, info: ModelInfo, **options: Any) -> None:
        super().__init__()
        self.info, self.class_count = info, info.spec.class_count or 0
        box_format = "cxcywhr" if info.spec.is_rotated else "xyxy"
        self.postprocess = Postprocess(box_format=box_format, **options)

    def forward(self, raw: Tensor, score_threshold: Tensor | None = None) -> tuple[Tensor, ...]:
        """The rows; then `incomplete` and `std`, if `Postprocess` has those outputs."""
        spec = self.info.spec

        def read_anchors(images: Tensor, anchors: Tensor) -> TensorPair:
            boxes, class_scores, _ = self._decode_anchors(raw, images, anchors)
            boxes = boxes[0].T
            if spec.box_format == "cxcywh" and (encoding := FORMATS["cxcywh"].encoding):
                encoded = split_fields(boxes, [2, 2])
                boxes = stack_fields(inputs.decode_box(encoded, encoding))[0]
            return boxes, class_scores[0]

        head = HeadReader(self._compute_peak_scores(raw).float(), read_anchors, self.class_count)
        table, valid_mask, incomplete = self.postprocess.merge_head(head, score_threshold)
        rows = table[..., :6]
        if spec.is_rotated:
            rows = torch.cat([table[..., :4], table[..., 5:7], table[..., 4:5] / ANGLE_SCALE], 2)
        elif self.info.extra_count:
            images = arange_like(raw)[:, None].expand(-1, self.postprocess.max_detections)
            extras = self._decode_anchors(
                raw, images.reshape(-1), table[..., 6].long().reshape(-1)
            ).extras
            extras = extras.reshape(-1, self.postprocess.max_detections, self.info.extra_count)
            rows = torch.cat([rows, torch.where(valid_mask[..., None], extras, 0.0)], 2)
        if self.class_count <= _MAX_FLOAT16_INTEGER:  # or labels would be rounded
            rows = rows.to(raw.dtype)
        return rows, *incomplete, *([table[..., -4:]] if self.postprocess.std else [])

    def _compute_peak_scores(self, raw: Tensor) -> Tensor:
        layout, is_fixed = self.info.spec.layout, self.postprocess.max_candidates is not None
        if layout == "nms-free" or (layout != "yolov8" and not is_fixed):
            return raw[..., 4]  # objectness bounds the scores
        if layout != "yolov8":
            return raw[..., 4].float() * raw[..., 5 : 5 + self.class_count].amax(2).float()
        if is_fixed:
            return raw[:, 4 : 4 + self.class_count].amax(1)
        # ONNX Runtime reduces the last axis five times as fast as another, and few classes have
        # any candidate. The first class is always included, so that no reduced axis is empty.
        limits = [torch.inf] * int(self.info.shape[1])
        limits[4 : 4 + self.class_count] = [self.postprocess.candidate_threshold] * self.class_count
        limits[4] = -torch.inf
        channels = find_nonzero(~(raw.amax(2).amax(0).float() <= torch.tensor(limits)))
        return raw.index_select(1, channels).amax(1)

    def _decode_anchors(self, raw: Tensor, images: Tensor, anchors: Tensor) -> DecodedHead:
        """M anchors, as a head of one image."""
        spec = self.info.spec
        if spec.anchor_axis == 1:
            selected = raw.flatten(0, 1).index_select(0, images * raw.shape[1] + anchors)[None]
        else:
            channel_count, anchor_count = int(self.info.shape[1]), raw.shape[2]
            offsets = torch.arange(channel_count)[:, None] * anchor_count
            indices = offsets + (images * (channel_count * anchor_count) + anchors)
            selected = raw.reshape(-1).gather(0, indices.reshape(-1)).reshape(1, channel_count, -1)
        if spec.grid is not None:
            spec = spec._replace(grid=spec.grid.index_select(0, anchors))
        return decode_head(selected.float(), spec)
