"""The Triton backend, for CUDA: static shapes, one graph launch and at most one synchronization."""

from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec
from operator import sub
from typing import Any

import torch
from torch import Tensor

from mixnms.backends import (
    BackendOutput,
    Batch,
    CandidateSelection,
    CapacityError,
    InvalidRowsError,
)
from mixnms.kernel_config import KernelConfig, compute_nms_limits

if find_spec("triton") is None:
    raise ImportError('backend="triton" needs Triton: pip install "mixnms[triton]"')

from triton.runtime import driver

from mixnms.backends.triton.pipeline import INTERPRETED, Pipeline
from mixnms.backends.triton.workspace import BLOCK, estimate_bytes, upload_constants

MAX_CAPACITY, MAX_PIPELINES = 32_768, 64
_idle_pipelines: dict[tuple[Any, ...], Pipeline] = {}
"""Least recently used first. A call removes its pipeline, so no two threads share one."""


@cache
def get_memory_limit(device: int) -> int:
    """For one workspace, and for all cached ones together. Offsets in it fit int32."""
    return min(torch.cuda.mem_get_info(device)[1] // 16, 2**32) if device >= 0 else 2**32


def find_capacity(row_count: int, image_count: int, device: int) -> int:
    """The capacity for `row_count` rows of each image, or 0 if there is none."""
    capacity = max(1 << (row_count - 1).bit_length(), BLOCK)
    fits = estimate_bytes(image_count, capacity) <= get_memory_limit(device)
    return capacity if fits and capacity <= MAX_CAPACITY else 0


class TritonBackend:
    """A `Backend` that raises `CapacityError` for an image above the largest capacity."""

    def __init__(self, config: KernelConfig) -> None:
        self._config = config
        self._constants: dict[Any, list[Tensor]] = {}  # also read by callers' CUDA graphs
        self._capacities: dict[Any, int] = {}

    def merge(self, batch: Batch[Tensor]) -> BackendOutput[Tensor]:
        with torch.cuda.device_of(batch.scores):
            key, pipeline = self._start_batch(batch)
            std = batch.scores.new_empty((batch.scores.shape[0], 4))
            *fields, assignment = map(
                torch.empty_like, (batch.boxes, batch.scores, *[batch.labels] * 3)
            )
            limit = min(self._config.max_detections, pipeline.capacity)
            pipeline.run_kernel(
                "write", None, (*fields, std, assignment), pipeline.report[0], limit, 1
            )
            return trim_outputs((*fields, std), assignment, finish_call(key, pipeline)[1])

    def suppress(self, batch: Batch[Tensor], iou_threshold: float) -> Tensor:
        radius = compute_nms_limits(iou_threshold, batch.scores.itemsize)[0]
        with torch.cuda.device_of(batch.scores):
            key, pipeline = get_nms_backend(self._config, radius)._start_batch(batch)
            keep = torch.empty_like(batch.labels)
            pipeline.run_kernel("keep", None, keep, pipeline.report[0])
            return keep.resize_(finish_call(key, pipeline)[1][0])

    def merge_head(
        self, boxes: Tensor, scores: Tensor, selection: CandidateSelection, dtypes: Any
    ) -> BackendOutput[Tensor]:
        """`keep` is the anchor. `dtypes` are those of the returned boxes and scores."""
        row_count = self._capacities.get((selection, image_count := scores.shape[0]), 0)
        with torch.cuda.device_of(scores):
            while True:
                key, pipeline = self._get_pipeline(scores, torch.float32, image_count, row_count)
                pipeline.read_head(boxes, scores, selection, pipeline.report[0], False)
                pipeline.run_stages()
                limit = min(self._config.max_detections, pipeline.capacity)
                outputs = pipeline.write_head(scores, pipeline.report[0], limit, dtypes)
                row_counts, counts = finish_call(key, pipeline)
                if (row_count := max(row_counts)) <= pipeline.capacity:
                    self._capacities[selection, image_count] = pipeline.capacity
                    return trim_outputs(outputs, None, counts)

    def merge_head_padded(
        self, boxes: Tensor, scores: Tensor, selection: CandidateSelection, clamp: bool
    ) -> list[Tensor]:
        """[B * max_detections] outputs, then [B] overflow flags and counts. No synchronization."""
        sizes, dtype = (scores.shape[0], selection.max_candidates), torch.float32
        with torch.cuda.device_of(scores):
            is_captured = scores.is_cuda and torch.cuda.is_current_stream_capturing()
            key, pipeline = self._get_pipeline(scores, dtype, *sizes, is_captured)
            counts = scores.new_empty(sizes[0], dtype=torch.int64)
            overflows = torch.empty_like(counts, dtype=torch.bool)
            report = None, overflows, counts
            pipeline.read_head(boxes, scores, selection, report, clamp)
            pipeline.run_stages(is_captured)
            outputs = pipeline.write_head(scores, report, self._config.max_detections, (dtype,) * 2)
            if not is_captured:
                _idle_pipelines[key] = pipeline
            return [*outputs, overflows, counts]

    def _start_batch(self, batch: Batch[Tensor]) -> tuple[Any, Pipeline]:
        offsets = batch.offsets or [0, batch.scores.shape[0]]
        tensors = batch.boxes, batch.scores, batch.labels
        sizes = len(offsets) - 1, max(map(sub, offsets[1:], offsets))
        key, pipeline = self._get_pipeline(batch.scores, batch.scores.dtype, *sizes)
        pipeline.report[1][1, : len(offsets)] = offsets
        alignment = tuple([tensor.data_ptr() % 16 for tensor in tensors])
        pipeline.run_kernel(
            "pack", alignment, tensors, pipeline.report[0], not self._config.gaussian
        )
        pipeline.run_stages()
        return key, pipeline

    def _get_pipeline(
        self, like: Tensor, dtype: Any, image_count: int, row_count: int, is_captured: bool = False
    ) -> tuple[Any, Pipeline]:
        """A captured call gets a new workspace, from the memory pool of the caller's graph."""
        device = like.get_device()
        if not (like.is_cuda or INTERPRETED):
            raise ValueError(f'backend="triton" needs tensors on a CUDA device, got {like.device}')
        if not (capacity := find_capacity(row_count, image_count, device)):
            raise CapacityError
        stream = driver.active.get_current_stream(device) if like.is_cuda else 0
        key = self, dtype, device, stream, image_count, capacity
        if not is_captured and (pipeline := _idle_pipelines.pop(key, None)):
            return key, pipeline
        size = 0
        for index, other in enumerate([key, *reversed([*_idle_pipelines])]):
            size += estimate_bytes(*other[-2:])
            if not is_captured and (size > get_memory_limit(device) or index >= MAX_PIPELINES):
                _idle_pipelines.pop(other, None)
        if (dtype, device) not in self._constants:
            constants = upload_constants(self._config, dtype, like.device)
            self._constants.setdefault((dtype, device), constants)
        return key, Pipeline(self._config, self._constants[dtype, device], image_count, capacity)


create_backend = TritonBackend


@lru_cache(maxsize=16)
def get_nms_backend(config: KernelConfig, radius: float) -> TritonBackend:
    return TritonBackend(replace(config, gaussian="", radius=radius))


def finish_call(key: Any, pipeline: Pipeline) -> list[list[int]]:
    """Synchronize, release the pipeline, and return each image's input and output count."""
    if pipeline.stream:
        pipeline.stream.synchronize()
    flags, *counts = pipeline.report[1][:, : pipeline.image_count].tolist()
    pipeline.report[1][0, 0] = 0
    _idle_pipelines[key] = pipeline
    if flags[0]:
        raise InvalidRowsError
    return counts


def trim_outputs(fields: Any, assignment: Any, counts: list[int]) -> BackendOutput[Tensor]:
    count = sum(counts)
    boxes, scores, labels, keep, std = [field[:count] for field in fields]
    return BackendOutput(boxes, scores, labels, keep, assignment, std, counts)
