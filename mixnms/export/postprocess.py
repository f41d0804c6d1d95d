"""`Postprocess`: `merge_dense` as a module that can be exported."""

import warnings
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixnms.api import dense
from mixnms.backends import CandidateSelection
from mixnms.backends.torch.control_flow import TensorPair
from mixnms.backends.torch.formulas import (
    inputs,
)
from mixnms.backends.torch.layouts import BatchLayout, PackedLayout, PaddedLayout
from mixnms.backends.torch.method import calibrate_hypotheses, find_hypotheses
from mixnms.backends.torch.stacking import stack_fields
from mixnms.backends.torch.tensors import (
    arange_like,
    argsort_descending,
    gather_fields,
    is_recording_graph,
)
from mixnms.checks import check_choice, check_fraction, check_number
from mixnms.class_table import OFFSETS, THRESHOLD
from mixnms.conversion.box_formats import cxcywhr_from_raw
from mixnms.conversion.call_config import get_call_config
from mixnms.conversion.labels import ScoreThreshold
from mixnms.export.candidates import CandidateSelector, HeadReader, append_constant
from mixnms.formulas import Values
from mixnms.formulas.inputs import CORNERS
from mixnms.migrations import migrate_postprocess_state, register_legacy_names
from mixnms.settings import Settings

FIXED_ROUNDS = 16
"""Of leader selection, with `max_candidates`. Real images seldom need more than 10."""


class Detections(NamedTuple):
    """Each image's detections by descending score, and then zeros up to D = `max_detections`."""

    boxes: Tensor
    """[B, D, 4] float32 in the input's format (5 or 8 columns if rotated)."""
    scores: Tensor
    """[B, D] float32."""
    labels: Tensor
    """[B, D] int64 columns of `class_scores`."""
    anchors: Tensor
    """[B, D] int64 rows of the inputs, to gather masks or keypoints."""
    count: Tensor  # type: ignore[assignment]
    """[B] int64."""


# `Postprocess` documents the further outputs.
CappedDetections: Any = namedtuple("CappedDetections", [*Detections._fields, "incomplete"])  # type: ignore[misc]
DetectionsWithStd: Any = namedtuple("DetectionsWithStd", [*Detections._fields, "std"])  # type: ignore[misc]
CappedWithStd: Any = namedtuple("CappedWithStd", [*CappedDetections._fields, "std"])  # type: ignore[misc]


class DetectionTable(NamedTuple):
    """The outputs before they are split and cast."""

    rows: Tensor
    """[B, D, columns + 3] float32: the box, score, label and anchor; then 4 stds, if requested."""
    valid_mask: Tensor
    """[B, D]"""
    incomplete: tuple[Tensor, ...]
    """Empty without `max_candidates`."""


class Postprocess(torch.nn.Module):
    """From `merge_dense`'s two inputs to padded `Detections`, in standard ONNX operators.

    A graph cannot raise. So it drops a box that is not finite, clamps a negative size to 0 (or
    drops the box, with `on_invalid="drop"`), and clamps scores to 1. It computes in float32.

    Args:
        candidate_threshold: Only scores above this are candidates.
        score_threshold: Outputs whose new score is below this are left out. It may be given by
            label, as in `merge`.
        max_detections: The number of rows of each output.
        max_candidates: None takes every candidate. A number K takes each image's best K, with fixed
            shapes and no control flow, and adds an output `incomplete` [B]: the image had more
            candidates, or a chain of boxes too long for the fixed rounds.
        std: True adds a last output `std` [B, D, 4], as in `Result`.
        multi_label, box_format, settings, **options: As in `merge_dense`.
    """

    def __init__(
        self,
        *,
        candidate_threshold: float = 0.001,
        score_threshold: ScoreThreshold = 0.0,
        max_detections: int = 300,
        max_candidates: int | None = None,
        multi_label: bool = True,
        std: bool = False,
        box_format: str = "xyxy",
        settings: Settings | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        check_fraction("candidate_threshold", candidate_threshold)
        check_number("max_detections", max_detections, "at least 1", lambda n: n > 0, integer=True)
        if max_candidates is not None:
            expected = "at least 1, or None"
            check_number("max_candidates", max_candidates, expected, lambda n: n > 0, integer=True)
        check_choice("multi_label", multi_label, (False, True))
        check_choice("std", std, (False, True))
        self.candidate_threshold, self.multi_label = float(candidate_threshold), multi_label
        self.max_detections, self.std = int(max_detections), std
        self.max_candidates = None if max_candidates is None else int(max_candidates)
        self._config = get_call_config(
            settings, options, box_format, score_threshold, max_detections
        )
        table = self._config.kernel_config.class_table
        if table.label_ids:
            raise TypeError(
                "a graph's labels are the columns of class_scores, so score_threshold, "
                "class_groups and the scorer's calibration need integers, got "
                f"{next(iter(table.label_ids))!r}"
            )
        # Python values, which `torch.compile` can read. Unlisted labels have the last row.
        kernel_config = self._config.kernel_config
        self._weights = kernel_config.weight_matrix.tolist()
        _ = kernel_config.shrink_factor, kernel_config.overlap_odds_scale  # fills their caches
        *rows, self._default_values = table.values.tolist()
        self._values = dict(zip(table.labels.tolist(), rows, strict=True))
        self._groups = dict(zip(table.labels.tolist(), table.groups.tolist(), strict=True))
        # Not buffers, which `half()` would round.
        self._constants: dict[tuple[int, torch.device], Values] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Only public options, so that a pickle outlives changes to the internals."""
        names = "candidate_threshold", "max_detections", "max_candidates", "multi_label", "std"
        options = {name: getattr(self, name) for name in names}
        options |= {name: getattr(self._config, name) for name in ("settings", "score_threshold")}
        options["box_format"] = self._config.box_format.name
        return {"options": options, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_postprocess_state(state)
        Postprocess.__init__(self, **state["options"])
        self.training = state["training"]

    def forward(
        self, boxes: Tensor, class_scores: Tensor, score_threshold: Tensor | None = None
    ) -> Detections | CappedDetections:
        """Takes [B, A, 4] boxes (5 or 8 columns if rotated) and [B, A, C] scores.

        A `score_threshold` tensor of 1 or C elements replaces the module's.
        """
        columns = self._config.box_format.columns
        with _ignore_tracer_warnings():
            if class_scores.ndim != 3 or boxes.shape != (*class_scores.shape[:2], columns):
                raise ValueError(
                    f"boxes and class_scores must have shapes [B, A, {columns}] and [B, A, C], got "
                    f"{[int(n) for n in boxes.shape]} and {[int(n) for n in class_scores.shape]}"
                )
            class_count = int(class_scores.shape[2])
        if self.max_candidates and score_threshold is None and not is_recording_graph():
            selection = CandidateSelection(
                self.candidate_threshold, self.max_candidates, self.multi_label
            )
            arguments = boxes, class_scores, selection, self._config
            if dense.can_merge_padded(*arguments):
                *fields, std, count, incomplete = dense.merge_heads_padded(*arguments)
                return self._wrap_outputs(*fields, count, incomplete, std=std)

        # Flattened, or ONNX Runtime would reduce a transposed head along its slow axis.
        box_rows = boxes.detach().flatten(0, 1)
        score_rows = class_scores.detach().flatten(0, 1)

        def read_anchors(images: Tensor, anchors: Tensor) -> TensorPair:
            rows = images * boxes.shape[1] + anchors
            selected = box_rows.index_select(0, rows).float()
            return selected.T, score_rows.index_select(0, rows).float()

        peak_scores = score_rows.amax(1).float().reshape(boxes.shape[0], -1)
        head = HeadReader(peak_scores, read_anchors, class_count)
        rows, valid_mask, flags = self.merge_head(head, score_threshold)
        scores, labels, anchors = (rows[..., columns + offset] for offset in range(3))
        outputs = rows[..., :columns], scores, labels.long(), anchors.long(), valid_mask.sum(1)
        return self._wrap_outputs(*outputs, *flags, std=rows[..., columns + 3 :])

    def _wrap_outputs(self, *outputs: Tensor, std: Tensor) -> Any:
        if self.std:
            outputs += (std,)
            return (CappedWithStd if self.max_candidates else DetectionsWithStd)(*outputs)
        return (CappedDetections if self.max_candidates else Detections)(*outputs)

    def merge_head(self, head: HeadReader, score_threshold: Tensor | None) -> DetectionTable:
        config, count = self._config.kernel_config, self.max_candidates
        weights, class_groups, class_values = self._get_constants(head)
        clamps_sizes = self._config.settings.on_invalid == "raise"
        selector = CandidateSelector(
            self._config.box_format, self.candidate_threshold, self.multi_label, clamps_sizes
        )
        layout: BatchLayout
        if count is None:
            candidates = selector.select_all(head)
            layout, scores = PackedLayout(candidates.images, head.class_count), candidates.scores
        else:
            candidates, has_more = selector.select_best(head, count)
            layout = PaddedLayout(candidates.scores.reshape(-1, count) >= 0.0, FIXED_ROUNDS)
            scores = candidates.scores.clamp(min=0.0)
        raw, groups = selector.decode_boxes(candidates.boxes), candidates.labels
        if config.class_table.joins_classes:
            groups = class_groups.gather(0, groups.long())
        hypotheses = find_hypotheses(layout, raw, scores, groups, config, weights)

        images, anchors, labels = gather_fields(candidates[1:4], hypotheses.leaders)
        values = gather_fields(class_values.unbind(), labels.long())
        hypotheses = calibrate_hypotheses(hypotheses, values[OFFSETS:], config)
        thresholds = values[THRESHOLD]
        if score_threshold is not None:
            by_label = torch.zeros_like(class_groups) + score_threshold.float()
            thresholds = by_label.gather(0, labels.long())
        leaders = (gather_fields(fields, hypotheses.leaders) for fields in (raw, candidates.boxes))
        boxes = self._encode_boxes(hypotheses.boxes, *leaders)
        fields = (
            *boxes,
            hypotheses.scores,
            labels,
            anchors,
            *(hypotheses.stds if self.std else ()),
        )

        is_output = hypotheses.is_output & (hypotheses.scores >= thresholds)
        is_output = is_output & (images == arange_like(head.peak_scores).float()[:, None] + 1.0)
        rows, valid_mask = self._rank_outputs(
            fields, torch.where(is_output, hypotheses.scores, -2.0)
        )
        if count is None:
            return DetectionTable(rows, valid_mask, ())
        is_unresolved = hypotheses.is_unresolved.reshape(-1, count).float().amax(1) > 0.5
        return DetectionTable(rows, valid_mask, (has_more | is_unresolved,))

    def _rank_outputs(self, fields: Values, keys: Tensor) -> TensorPair:
        """Each image's best D rows of `fields` by `keys` [B, H], and a mask of those that exist.

        D rows of zeros outrank the hypotheses whose key is -2.
        """
        count = self.max_detections
        keys = append_constant(keys, 1, count, -1.0)
        order = (
            keys.topk(count).indices if is_recording_graph() else argsort_descending(keys, count)
        )
        table = stack_fields(fields)[0].T
        table = torch.cat([table, table.new_zeros(count, len(fields))])
        return table[order], keys.gather(1, order) >= 0.0

    def _encode_boxes(self, merged: Values, raw_leaders: Values, leaders: Values) -> Values:
        box_format = self._config.box_format
        if box_format.encoding == CORNERS:
            return merged
        if box_format.encoding is not None:
            return inputs.encode_box(merged, leaders, box_format.encoding)
        tables = [stack_fields(fields)[0].T for fields in (merged, raw_leaders, leaders)]
        if box_format.name == "cxcywhr":
            return cxcywhr_from_raw(tables[0], tables[1], tables[2], _compute_small_angle).unbind(1)
        return box_format.from_raw(*tables).unbind(1)

    def _get_constants(self, head: HeadReader) -> Values:
        """The weight matrix, each label's group [C], and the class table's values [fields, C].

        They are cached for each device, since a CUDA graph cannot hold a copy from the host.
        """
        key = head.class_count, head.peak_scores.device
        if key in self._constants:
            return self._constants[key]
        thresholds, labels = self._config.score_threshold, range(head.class_count)
        if isinstance(thresholds, list) and len(thresholds) < len(labels):
            raise ValueError(
                f"score_threshold has {len(thresholds)} entries, and there are {len(labels)} "
                "classes: give one for each, or a mapping"
            )
        calibration = self._config.kernel_config.scorer.calibration
        if calibration and (unknown := set(calibration.label_offsets) - set(labels)):
            raise ValueError(
                f"the scorer is calibrated for the label {min(unknown)}, but a graph's labels are "
                f"the class indices 0 to {labels[-1]}: fit it on candidates with those labels"
            )
        groups = [self._groups.get(label, label) for label in labels]
        if self._config.settings.class_agnostic:
            groups = [0] * len(labels)
        first_labels = dict(zip(reversed(groups), reversed(labels), strict=True))
        values = [self._values.get(label, self._default_values) for label in labels]
        arrays = (
            self._weights,
            [first_labels[group] for group in groups],
            list(zip(*values, strict=True)),
        )
        with _ignore_tracer_warnings():
            constants = tuple(torch.tensor(a, dtype=torch.float32, device=key[1]) for a in arrays)
        if not is_recording_graph():
            self._constants[key] = constants
        return constants


def _compute_small_angle(sin: Tensor, cos: Tensor) -> Tensor:
    """`arctan2` for the at most 45 degrees that merging rotates a box, to float32 precision.

    ONNX Runtime's CUDA provider has no Atan. Each step adds the sine of the remaining angle.
    """
    angle = sin
    for _ in range(2):
        angle = angle + (sin * angle.cos() - cos * angle.sin())
    return angle


@contextmanager
def _ignore_tracer_warnings() -> Iterator[None]:
    """For values that a trace is meant to record as constants."""
    if not torch.jit.is_tracing():
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


register_legacy_names(__name__)
