"""Select a head's candidates, in operators that every runtime has.

Both functions first select anchors by their peak score, and read only those anchors' rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mixnms.backends.torch.control_flow import TensorPair, run_untraced
from mixnms.backends.torch.formulas import (
    SHAPES,
    inputs,
)
from mixnms.backends.torch.stacking import split_fields, stack_fields, to_tensor
from mixnms.backends.torch.tensors import (
    arange_like,
    argsort_descending,
    find_nonzero,
    is_recording_graph,
)
from mixnms.conversion.box_formats import BoxFormat
from mixnms.formulas import Values
from mixnms.formulas.inputs import CORNERS
from mixnms.kernel_config import MAX_BOXES


class HeadReader(NamedTuple):
    """Access to a detector's output for B images of A anchors."""

    peak_scores: Tensor
    """[B, A] each anchor's best score. For `select_all`, an upper bound on those that can pass."""
    read_anchors: Callable[[Tensor, Tensor], TensorPair]
    """From M image and anchor indices to float32 boxes [columns, M] and scores [M, C]."""
    class_count: int


class GraphCandidates(NamedTuple):
    """N rows in float32. Those of one image are by descending score, then by anchor and label."""

    boxes: Values
    """In the caller's format."""
    images: Tensor
    """Counted from 1. Image 0 holds a sentinel row, so that no axis is ever empty."""
    anchors: Tensor
    labels: Tensor
    scores: Tensor


class CandidateSelector(NamedTuple):
    box_format: BoxFormat
    threshold: float
    multi_label: bool
    clamps_sizes: bool
    """Whether a negative width or height becomes 0. If not, the box is dropped."""

    def select_all(self, head: HeadReader) -> GraphCandidates:
        is_selected = head.peak_scores > self.threshold
        if torch.jit.is_tracing():
            # The tracer really merges its example. A random one is all candidates, whose pairs
            # would exhaust the memory, so it is cleared. The recorded graph is the same.
            run_untraced(is_selected.zero_)
        indices = is_selected.nonzero().T
        if torch.compiler.is_compiling():  # the exporter's own bound on this count overflows int64
            torch._check(indices.shape[1] <= MAX_BOXES)
        table, scores = self._read_table(head, indices[0], indices[1])
        scores = append_constant(scores.reshape(-1), 0, 1)
        cells = find_nonzero(scores >= 0.0)
        cells = cells.gather(0, argsort_descending(scores.gather(0, cells)))
        sentinel = table.new_zeros(self.box_format.columns + 3, 1)
        return self._gather_cells(head, torch.cat([table, sentinel], 1), scores, cells)

    def select_best(self, head: HeadReader, count: int) -> tuple[GraphCandidates, Tensor]:
        """`count` rows for each image, padded with a score of -1; and [B] whether it has more.

        The best candidates belong to the best anchors. One more of each shows if any is left out.
        """
        peaks = torch.where(
            head.peak_scores > self.threshold, head.peak_scores.clamp(max=1.0), -1.0
        )
        anchors = argsort_descending(append_constant(peaks, 1, count + 1, -1.0), count + 1)
        anchors = anchors.float().sort().values.long()
        is_anchor = (anchors < peaks.shape[1]).reshape(-1)
        images = arange_like(peaks)[:, None].expand(-1, count + 1).reshape(-1)
        table, scores = self._read_table(
            head, images, torch.where(is_anchor, anchors.reshape(-1), 0)
        )
        table = torch.where(scores.amax(1) >= 0.0, table, 0.0)
        cells_per_image = (count + 1) * (head.class_count if self.multi_label else 1)
        scores = torch.where(is_anchor[:, None], scores, -1.0).reshape(-1, cells_per_image)

        cells = argsort_descending(scores, count + 1)
        has_more = scores.gather(1, cells)[:, count] >= 0.0
        cells = (cells[:, :count] + arange_like(peaks)[:, None] * cells_per_image).reshape(-1)
        return self._gather_cells(head, table, scores.reshape(-1), cells), has_more

    def decode_boxes(self, boxes: Values) -> Values:
        encoding = self.box_format.encoding
        if encoding is None:
            return self.box_format.to_raw(stack_fields(boxes)[0].T).unbind(1)
        return boxes if encoding == CORNERS else inputs.decode_box(boxes, encoding)

    @property
    def _box_sizes(self) -> list[int]:
        """For `split_fields`: x and y are stacked if the formulas treat them alike."""
        return [2, 2] if self.box_format.encoding else [1] * self.box_format.columns

    def _read_table(self, head: HeadReader, images: Tensor, anchors: Tensor) -> TensorPair:
        """[columns + 3, M] each anchor's box, image, index and best label; and the scores
        [M, C or 1] of its cells, which are -1 for those that are not candidates."""
        stacked, scores = head.read_anchors(images, anchors)
        boxes = split_fields(stacked, self._box_sizes)
        if self.clamps_sizes and self.box_format.name != "xyxyxyxy":
            has_size = float(self.box_format.encoding != CORNERS)
            boxes = (*inputs.clamp_negative_sizes(boxes[:4], has_size), *boxes[4:])
        is_valid = to_tensor(SHAPES[self.box_format.shape].is_valid(self.decode_boxes(boxes)))
        labels = images
        if not self.multi_label:
            scores, labels = scores.topk(1) if is_recording_graph() else scores.max(1, keepdim=True)
        is_candidate = (scores > self.threshold) & is_valid[:, None]
        indices = torch.cat([images + 1, anchors, labels.reshape(-1)]).reshape(3, -1).float()
        table = torch.cat([stack_fields(boxes)[0], indices])
        return table, torch.where(is_candidate, scores.clamp(max=1.0), -1.0)

    def _gather_cells(
        self, head: HeadReader, table: Tensor, scores: Tensor, cells: Tensor
    ) -> GraphCandidates:
        rows = cells.div(head.class_count, rounding_mode="trunc") if self.multi_label else cells
        table = table.gather(1, rows.expand(self.box_format.columns + 3, -1))
        *boxes, images, anchors, labels = split_fields(table, [*self._box_sizes, 1, 1, 1])
        if self.multi_label:
            labels = (cells - rows * head.class_count).float()
        return GraphCandidates(tuple(boxes), images, anchors, labels, scores.gather(0, cells))


def append_constant(values: Tensor, axis: int, count: int, fill: float = 0) -> Tensor:
    """`values` with `count` more entries along `axis`."""
    shape = [count if index == axis else size for index, size in enumerate(values.shape)]
    return torch.cat([values, values.new_full(shape, fill)], axis)
