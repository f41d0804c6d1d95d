"""The replacement for Ultralytics' `non_max_suppression`: from a YOLO head to merged rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from ultralytics.utils import DEFAULT_CFG_DICT

from mixnms import Result, Settings
from mixnms.api.dense import merge_heads, read_selection
from mixnms.arrays import to_array
from mixnms.backends import CandidateSelection
from mixnms.conversion.call_config import CallConfig, get_call_config
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.export.heads import ANGLE_SCALE, HeadSpec, decode_head, is_nms_free

ModelOutputs = Tensor | Sequence["ModelOutputs"]
_MAX_CANDIDATES = 30_000  # Ultralytics' own limit
_ANGLE_LAST = [0, 1, 2, 3, 5, 6, 4]


class ExplicitIou(float):
    """An `iou` that the caller passed. The type survives Ultralytics' argument resolution."""


def mark_explicit_iou(kwargs: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with the `iou` of the call, or else of `overrides`, as an `ExplicitIou`."""
    iou = overrides.get("iou")
    # In older versions, training copies every default into `overrides`.
    iou = kwargs.get("iou", None if iou == DEFAULT_CFG_DICT["iou"] else iou)
    return {**kwargs, "iou": ExplicitIou(iou)} if isinstance(iou, Real) else kwargs


def convert_nms_options(iou: float | None, agnostic: bool) -> dict[str, Any]:
    """Return the options of mixnms that Ultralytics' `iou` and `agnostic_nms` override."""
    options: dict[str, Any] = {"class_agnostic": True} if agnostic else {}
    if isinstance(iou, ExplicitIou):
        options["object_iou_threshold"] = float(iou)
    return options


class MergedRows(NamedTuple):
    """One image's K merged boxes, on the host.

    Attributes:
        rows: [K, 6] xyxy, score and class, or [K, 7] xywhr, score and class, as in `Results`.
        std: [K, 4] standard deviation of each edge.
    """

    rows: np.ndarray
    std: np.ndarray


class NmsReplacement:
    """Has the signature of `non_max_suppression`, so it gets arguments that are fully resolved.

    Attributes:
        network: Ultralytics' `AutoBackend`, for its class names.
        keep_on_host: Return CPU tensors whatever the head's device is.
        outputs: The last call's boxes for each image, in the pixels of the network's input.
    """

    def __init__(self, thresholds: ThresholdOptions, settings: Settings, network: Any) -> None:
        self.network, self.keep_on_host = network, False
        self.outputs: list[MergedRows] = []
        # `typed` tells an `ExplicitIou` from an equal default.
        self._resolve = lru_cache(typed=True)(partial(_resolve_arguments, thresholds, settings))

    def __call__(
        self,
        prediction: ModelOutputs,
        conf_thres: float,
        iou_thres: float,
        classes: int | Sequence[int] | None = None,
        agnostic: bool = False,
        *,
        max_det: int,
        multi_label: bool = False,
        nc: int = 0,
        rotated: bool = False,
        end2end: bool = False,
        return_idxs: bool = False,
        host: bool = False,
        **_: object,
    ) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
        head: Any = get_head_tensor(prediction)
        device = None if head.is_cpu else head.device
        if (device is None or rotated) and head.dtype != torch.float32:
            head = head.float()  # otherwise only the candidates are converted
        if device is None:  # after a forward pass the caches are cold, and NumPy runs less code
            head = head.numpy()
        if is_nms_free(head.shape, end2end):
            spec = HeadSpec("nms-free", len(self.network.names), rotated)
        else:
            spec = HeadSpec("yolov8", nc or head.shape[1] - 4, rotated)
        selection, config = self._resolve(
            spec, conf_thres, iou_thres, agnostic, multi_label, max_det
        )
        boxes, scores, extras = decode_head(head, spec)
        selected = None
        if classes is not None:
            selected, scores = _select_classes(scores, classes, selection)
            boxes = boxes if selected is None else boxes[:, selected]
        results = merge_heads(boxes, scores, selection, config, on_host=True)

        self.outputs = [_build_rows(result, config.box_format.name) for result in results]
        anchors = [result.keep if selected is None else selected[result.keep] for result in results]
        # Copies, because Ultralytics scales the rows in place.
        rows = [rows[:, _ANGLE_LAST] if rotated else rows.copy() for rows, _ in self.outputs]
        if extras.shape[2] and not rotated:  # the leaders' mask coefficients or keypoints
            counts = list(map(len, anchors))
            indices = [np.repeat(np.arange(len(counts)), counts), np.concatenate(anchors)]
            leaders = extras[tuple(indices if device is None else _to_tensors(indices, device))]
            parts = np.split(to_array(leaders), np.cumsum(counts))
            rows = list(map(np.hstack, zip(rows, parts, strict=False)))
        tensors = _to_tensors(rows, None if host or self.keep_on_host else device)
        return (tensors, _to_tensors(anchors, device)) if return_idxs else tensors


def _resolve_arguments(
    thresholds: ThresholdOptions,
    settings: Settings,
    spec: HeadSpec,
    conf: float,
    iou: float,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
) -> tuple[CandidateSelection, CallConfig]:
    candidate_threshold = thresholds.resolve_candidate_threshold(conf)
    score_threshold = thresholds.resolve_score_threshold(conf, range(spec.class_count or 0))
    options = convert_nms_options(iou, agnostic)
    return (
        read_selection(candidate_threshold, _MAX_CANDIDATES, multi_label),
        get_call_config(settings, options, spec.box_format, score_threshold, max_det),
    )


def get_head_tensor(outputs: ModelOutputs) -> Tensor:
    """Unwrap the head from the tuples that each task and export format returns."""
    while not isinstance(outputs, Tensor):
        outputs = outputs[0]
    return outputs


def _to_tensors(arrays: list[np.ndarray], device: torch.device | None) -> list[Tensor]:
    """Return `arrays` on `device` in one copy, or for None on the CPU without a copy."""
    if device is None:
        return list(map(torch.from_numpy, arrays))
    packed = torch.from_numpy(np.concatenate(arrays)).to(device)
    return list(packed.split_with_sizes(list(map(len, arrays))))


def _select_classes(
    scores: Any, classes: int | Sequence[int], selection: CandidateSelection
) -> tuple[np.ndarray | None, Any]:
    """Return anchor indices (None for all), and their `scores` with the other classes set to 0.

    As in Ultralytics, without `multi_label` an anchor counts only for its best class.
    """
    is_selected: Any = np.isin(np.arange(scores.shape[2]), classes)
    if isinstance(scores, np.ndarray):  # on a device, selecting anchors would synchronize
        anchors = np.flatnonzero((scores[..., is_selected] > selection.threshold).any((0, 2)))
        scores = scores[:, anchors]
    else:
        anchors = None
        is_selected = _copy_mask_to_device(tuple(is_selected.tolist()), scores.device)
    if not selection.multi_label:
        is_selected = is_selected & is_selected[scores.argmax(2)][..., None]
    return anchors, scores * is_selected


def _build_rows(result: Result[np.ndarray], box_format: str) -> MergedRows:
    boxes = result.boxes
    rows = np.empty((len(boxes), boxes.shape[1] + 2), np.float32)
    rows[:, -2], rows[:, -1] = result.scores, result.labels
    if box_format == "cxcywh":
        centres, half_sizes = boxes[:, :2], boxes[:, 2:] / 2
        rows[:, :2], rows[:, 2:4] = centres - half_sizes, centres + half_sizes
    else:
        rows[:, :-2] = boxes
        rows[:, 4:-2] /= ANGLE_SCALE
    return MergedRows(rows, result.std)


@lru_cache(maxsize=16)
def _copy_mask_to_device(mask: tuple[bool, ...], device: torch.device) -> Tensor:
    """Cached, because the copy synchronizes."""
    return torch.tensor(mask).to(device)
