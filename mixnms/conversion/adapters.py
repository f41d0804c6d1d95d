"""Backends that wrap another backend, so that callers need not know what it accepts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mixnms import backends, conversion
from mixnms.backends import Backend, BackendOutput, Batch, CapacityError
from mixnms.conversion.box_formats import BoxFormat, decode_boxes, encode_boxes

if TYPE_CHECKING:
    import torch

    from mixnms.kernel_config import KernelConfig

_OUTPUT_FIELDS = "boxes", "scores", "labels", "keep", "assignment", "std"


@dataclass(frozen=True)
class ArrayAdapter:
    """Runs a backend that takes tensors on NumPy arrays, by copying them to `device` and back."""

    backend: Backend
    device: torch.device | str

    def merge(self, batch: Batch[Any]) -> BackendOutput[Any]:
        return copy_output_to_host(self.backend.merge(self._copy_to_device(batch)))

    def suppress(self, batch: Batch[Any], iou_threshold: float) -> Any:
        return self.backend.suppress(self._copy_to_device(batch), iou_threshold).cpu().numpy()

    def _copy_to_device(self, batch: Batch[Any]) -> Batch[Any]:
        boxes, scores, labels = (
            conversion.tensors.to_tensor(array, self.device)
            for array in (batch.boxes, batch.scores, batch.labels)
        )
        return Batch(boxes, scores, labels, batch.offsets)


@dataclass(frozen=True)
class OverflowAdapter:
    """Runs the Numba backend on the host for a batch above the Triton backend's capacity."""

    backend: Any
    config: KernelConfig

    def merge(self, batch: Batch[Any]) -> BackendOutput[Any]:
        try:
            return self.backend.merge(batch)
        except CapacityError:
            output = self._host_backend.merge(self._copy_to_host(batch))
        fields = [conversion.tensors.from_numpy(getattr(output, name)) for name in _OUTPUT_FIELDS]
        sizes = [[len(field)] for field in fields]
        parts = conversion.tensors.copy_to_device(fields, sizes, batch.scores.device)
        return replace(output, **{name: parts[i][0] for i, name in enumerate(_OUTPUT_FIELDS)})

    def suppress(self, batch: Batch[Any], iou_threshold: float) -> Any:
        try:
            return self.backend.suppress(batch, iou_threshold)
        except CapacityError:
            keep = self._host_backend.suppress(self._copy_to_host(batch), iou_threshold)
        return conversion.tensors.to_tensor(keep, batch.scores.device)

    @cached_property
    def _host_backend(self) -> Any:
        return backends.numba.create_backend(self.config)

    def _copy_to_host(self, batch: Batch[Any]) -> Batch[Any]:
        tensors = batch.boxes, batch.scores, batch.labels
        boxes, scores, labels = conversion.tensors.copy_to_host(tensors)
        return Batch(boxes, scores, labels, batch.offsets)


@dataclass(frozen=True)
class RotatedAdapter:
    """Runs a backend, which takes raw rotated boxes, on boxes in `box_format`."""

    backend: Backend
    box_format: BoxFormat

    def merge(self, batch: Batch[Any]) -> BackendOutput[Any]:
        raw = decode_boxes(batch.boxes, self.box_format)
        output = self.backend.merge(replace(batch, boxes=raw))
        output.boxes = encode_boxes(output.boxes, output.keep, raw, batch.boxes, self.box_format)
        return output

    def suppress(self, batch: Batch[Any], iou_threshold: float) -> Any:
        raw = decode_boxes(batch.boxes, self.box_format)
        return self.backend.suppress(replace(batch, boxes=raw), iou_threshold)


def copy_output_to_host(output: BackendOutput[Any]) -> BackendOutput[Any]:
    """An output of tensors as one of arrays, in one copy."""
    names = [name for name in _OUTPUT_FIELDS if getattr(output, name) is not None]
    host_arrays = conversion.tensors.copy_to_host([getattr(output, name) for name in names])
    return replace(output, **dict(zip(names, host_arrays, strict=True)))  # type: ignore[arg-type]
