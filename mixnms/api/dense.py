"""`merge_dense`: from a detection head's raw output to objects."""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from mixnms import arrays, backends, conversion
from mixnms.backends import (
    BackendOutput,
    Batch,
    CandidateSelection,
    CapacityError,
    InvalidRowsError,
)
from mixnms.checks import check_choice, check_fraction, check_limit
from mixnms.conversion.adapters import copy_output_to_host
from mixnms.conversion.call_config import CallConfig, supports_triton
from mixnms.conversion.inputs import ARRAYS, InputSpec, UserInput, promote_dtypes, read_head
from mixnms.conversion.outputs import build_result, build_results
from mixnms.conversion.validation import run_validated
from mixnms.kernel_config import MAX_BOXES
from mixnms.result import Result

if TYPE_CHECKING:
    from torch import Tensor


def read_selection(
    candidate_threshold: float, max_candidates: int | None, multi_label: bool
) -> CandidateSelection:
    check_fraction("candidate_threshold", candidate_threshold)
    check_limit("max_candidates", max_candidates)
    check_choice("multi_label", multi_label, (False, True))
    limit = MAX_BOXES + 1 if max_candidates is None else min(int(max_candidates), MAX_BOXES + 1)
    return CandidateSelection(float(candidate_threshold), limit, bool(multi_label))


def merge_heads(
    boxes: UserInput,
    class_scores: UserInput,
    selection: CandidateSelection,
    config: CallConfig,
    on_host: bool = False,
) -> list[Result[Any]]:
    """A result for each image. `on_host` returns arrays, wherever the head is."""
    boxes, class_scores, spec = read_head(boxes, class_scores, config)
    if not boxes.shape[0]:
        return []
    output = None
    if not isinstance(boxes, ndarray) and config.keeps_tensors(class_scores, [0, 0]):
        output = _merge_fused(boxes, class_scores, selection, config, spec, on_host)
    if output is None:
        output = _merge_selected(boxes, class_scores, selection, config, spec)
    elif config.box_format.encoding is not None:  # the kernels wrote the caller's dtypes
        spec = InputSpec(spec.device)
    if on_host:
        output = output if isinstance(output.keep, ndarray) else copy_output_to_host(output)
        spec = ARRAYS
    return build_results(output, spec, None) if output.counts[1:] else [build_result(output, spec)]


def _merge_selected(
    boxes: Any,
    class_scores: Any,
    selection: CandidateSelection,
    config: CallConfig,
    spec: InputSpec,
) -> BackendOutput[Any]:
    """Select the candidates, and merge them as a batch of rows."""
    fields: Any
    if isinstance(boxes, ndarray):
        fields, offsets = backends.numba.select_candidates(boxes, class_scores, selection)
    else:
        fields, offsets = backends.torch.select_candidates(boxes, class_scores, selection)
        if not config.keeps_tensors(class_scores, offsets):
            fields = conversion.tensors.copy_to_host(fields)
        fields = [*promote_dtypes(fields[0], fields[1], fields[2]), fields[3]]
    if offsets[-1] > MAX_BOXES:
        raise ValueError(f"a call takes at most {MAX_BOXES:,} candidates: lower max_candidates")
    boxes, scores, labels, anchors = fields
    config.check_labels(labels, "class_scores")

    def name_row(name: str, row: int) -> str:
        argument = "boxes" if name == "boxes" else "class_scores"
        return f"{argument}[{bisect_right(offsets, row) - 1}]: row {int(anchors[row])}"

    batch = Batch(boxes, scores, labels, offsets if len(offsets) > 2 else None)
    backend = config.get_backend(isinstance(boxes, ndarray), spec.device, spec.narrow_score_dtype)
    output = run_validated(backend.merge, batch, config, name_row)
    output.keep, output.assignment = anchors[output.keep], None
    return output


def _is_fusable(boxes: Tensor, class_scores: Tensor, config: CallConfig) -> bool:
    """Whether the Triton kernels can select the candidates of this head themselves."""
    _, anchor_count, class_count = class_scores.shape
    if config.backend_name == "torch" or not 0 < anchor_count * class_count < 2**31:
        return False
    if config.checks_labels:
        thresholds = config.score_threshold
        return isinstance(thresholds, list) and len(thresholds) >= class_count
    return True


def _merge_fused(
    boxes: Tensor,
    class_scores: Tensor,
    selection: CandidateSelection,
    config: CallConfig,
    spec: InputSpec,
    on_host: bool,
) -> BackendOutput[Tensor] | None:
    """None for a float64 head, invalid rows or too many candidates, which need the other route."""
    if 8 in (boxes.itemsize, class_scores.itemsize) or not _is_fusable(boxes, class_scores, config):
        return None
    backend, raw = config.get_triton_backend(spec.narrow_score_dtype), _decode_head(boxes, config)
    dtypes = [arrays.get_float_dtype(tensor.dtype) for tensor in (raw, class_scores)]
    if on_host:
        dtypes = [arrays.get_namespace(raw).float32] * 2
    try:
        output = backend.merge_head(raw, class_scores, selection, tuple(dtypes))
    except (InvalidRowsError, CapacityError):
        return None
    if raw is not boxes:
        images = arrays.repeat_values([*range(len(boxes))], output.counts, output.keep)
        leaders = raw[images, output.keep], boxes.detach()[images, output.keep].float()
        output.boxes = config.box_format.from_raw(output.boxes, *leaders)
    return output


def _decode_head(boxes: Tensor, config: CallConfig) -> Tensor:
    """The kernels decode axis-aligned formats, and take rotated boxes raw."""
    if config.box_format.encoding is not None:
        return boxes
    raw = config.box_format.to_raw(boxes.detach().flatten(0, 1).float())
    return raw.unflatten(0, boxes.shape[:2])


def can_merge_padded(
    boxes: Tensor, class_scores: Tensor, selection: CandidateSelection, config: CallConfig
) -> bool:
    """Whether `merge_heads_padded` supports this [B, A, C] head and these options."""
    backend = config.settings.backend
    if backend != "triton" and not (backend == "auto" and supports_triton(boxes.device)):
        return False
    sizes = selection.max_candidates, len(boxes), boxes.get_device()
    fits = len(boxes) > 0 and backends.triton.find_capacity(*sizes) > 0
    return fits and _is_fusable(boxes, class_scores, config)


def merge_heads_padded(
    boxes: Tensor, class_scores: Tensor, selection: CandidateSelection, config: CallConfig
) -> tuple[Tensor, ...]:
    """`Postprocess` on the Triton kernels: no synchronization, and a CUDA graph can capture it.

    Returns:
        [B, max_detections] boxes, scores, labels, anchors and stds, padded with zeros. Then [B]
        counts, and [B] whether an image had more than `max_candidates`.
    """
    raw, box_format = _decode_head(boxes, config), config.box_format
    clamp = config.settings.on_invalid == "raise" and box_format.name != "xyxyxyxy"
    backend = config.get_triton_backend()
    *fields, incomplete, count = backend.merge_head_padded(raw, class_scores, selection, clamp)
    merged, scores, labels, anchors, std = (field.unflatten(0, (len(raw), -1)) for field in fields)
    if raw is not boxes:
        rows = arrays.make_range(len(raw), count)[:, None], anchors
        leaders = raw[rows].flatten(0, 1), boxes.detach()[rows].flatten(0, 1).float()
        merged = box_format.from_raw(fields[0], *leaders).unflatten(0, anchors.shape)
        is_padding = arrays.make_range(anchors.shape[1], count) >= count[:, None]
        merged = merged.masked_fill(is_padding[..., None], 0.0)
    return merged, scores, labels, anchors, std, count, incomplete
