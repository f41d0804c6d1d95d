"""The CPU backend: one fused, vectorised kernel that releases the GIL."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np
from numba import config as numba_config
from numba import from_dtype, typeof, types
from numpy import ndarray

from mixnms.backends import BackendOutput, Batch, CandidateSelection, InvalidRowsError
from mixnms.backends.numba import candidate_selection, kernels
from mixnms.backends.numba import wrappers as wrappers
from mixnms.backends.numba.compiler import Kernel, compile_kernel, make_input_type
from mixnms.backends.numba.kernels import NEXT_OUTPUT, BatchJob, MergeOptions
from mixnms.backends.numba.outputs import OutputOptions
from mixnms.formulas import calibration, features
from mixnms.kernel_config import KernelConfig, compute_nms_limits

MIN_BOXES_PER_THREAD = 2000
"""Waking a thread costs about as much as merging a few hundred boxes."""


class NumbaBackend:
    """The `Backend` for NumPy arrays, which may have any strides."""

    def __init__(self, config: KernelConfig) -> None:
        self._config = config
        self._class_table = config.class_table if config.class_table.joins_classes else None
        self._kernels: dict[int, tuple[Kernel, MergeOptions]] = {}

    def merge(self, batch: Batch[ndarray]) -> BackendOutput[ndarray]:
        if batch.offsets is not None:
            return self._run_job(batch, _create_job(batch, self._config.max_detections))
        boxes, labels = batch.boxes, batch.labels
        kernel, options = self._kernels.get(boxes.itemsize) or self._load_kernel(boxes.dtype)
        groups = labels if self._class_table is None else self._class_table.compute_groups(labels)
        outputs = kernel(boxes, batch.scores, labels, groups, options, None)
        if outputs is None:
            raise InvalidRowsError
        return BackendOutput(*outputs, [len(outputs[1])])  # type: ignore[call-arg]

    def suppress(self, batch: Batch[ndarray], iou_threshold: float) -> ndarray:
        kernel, limits = _load_suppress_kernel(
            self._config.shape, batch.boxes.itemsize, iou_threshold
        )
        keep = kernel(batch.boxes, batch.scores, batch.labels, *limits)
        if keep is None:
            raise InvalidRowsError
        return keep

    def compute_features(self, batch: Batch[ndarray]) -> tuple[BackendOutput[ndarray], ndarray]:
        """For fitting: every hypothesis, and a row of its features and its four edge variances."""
        rows = np.empty((len(batch.scores), features.COUNT + 4), batch.boxes.dtype)
        job = _create_job(batch, self._config.max_detections)._replace(features=rows)
        output = self._run_job(batch, job)
        return output, rows[_list_output_rows(job)].copy()

    def _run_job(self, batch: Batch[ndarray], job: BatchJob) -> BackendOutput[ndarray]:
        boxes, scores, labels = batch.boxes, batch.scores, batch.labels
        kernel, options = self._kernels.get(boxes.itemsize) or self._load_kernel(boxes.dtype)
        groups = self._config.class_table.compute_groups(labels)
        arguments = boxes, scores, labels, groups, options, job
        thread_count = min(len(job.spans), len(scores) // MIN_BOXES_PER_THREAD)
        thread_count = thread_count and min(thread_count, _get_thread_count())
        futures = [_get_thread_pool().submit(kernel, *arguments) for _ in range(thread_count - 1)]
        results = [kernel(*arguments), *(task.result() for task in futures if not task.cancel())]
        if not all(results):
            raise InvalidRowsError
        outputs: tuple[ndarray, ...] = job.outputs
        rows, (*fields, assignment, std) = _list_output_rows(job), outputs
        boxes, scores, labels, keep, std = (
            field[rows] if isinstance(rows, slice) else field.take(rows, 0)
            for field in (*fields, std)
        )
        return BackendOutput(boxes, scores, labels, keep, assignment, std, job.spans[:, 1].tolist())

    def _load_kernel(self, dtype: np.dtype) -> tuple[Kernel, MergeOptions]:
        config = self._config
        table, fitted = config.class_table, config.scorer.calibration
        parameters = np.array(fitted.list_parameters() if fitted else (), dtype)
        options = MergeOptions(
            radius=config.radius,
            shrink_factor=config.shrink_factor,
            weight_power=config.weight_power,
            iterations=config.iterations,
            object_iou_threshold=config.object_iou_threshold,
            object_shrink_factor=config.object_shrink_factor,
            nested_ioa=config.nested_ioa,
            overlap_odds_scale=config.overlap_odds_scale,
            weight_matrix=config.weight_matrix.astype(dtype),
            constants=config.scorer.network.list_constants(),
            outputs=OutputOptions(
                box_encoding=config.box_encoding,
                alternatives=config.alternatives,
                max_detections=config.max_detections,
                class_labels=table.labels,
                class_values=table.values.astype(dtype),
                calibration=parameters.reshape(-1, calibration.PARAMETERS),
            ),
        )
        kernel = _compile_merge_kernel(config.shape, config.gaussian, dtype, typeof(options))
        return self._kernels.setdefault(dtype.itemsize, (kernel, options))


create_backend = NumbaBackend


def select_candidates(
    boxes: ndarray, scores: ndarray, selection: CandidateSelection
) -> tuple[list[ndarray], list[int]]:
    """Each candidate's box, score, label and anchor, by image, anchor and label; and the offsets.

    `boxes` [B, A, F] and `scores` [B, A, C] are both float32, or both float64.
    """
    if scores.itemsize not in scores.strides[1:]:
        scores = np.ascontiguousarray(scores)
    kernel = _compile_selection_kernel(scores.dtype)
    if len(boxes) == 1:
        fields = kernel(boxes[0], scores[0], *selection)
        return fields, [0, len(fields[1])]
    images = [kernel(*head, *selection) for head in zip(boxes, scores, strict=True)]
    offsets = [0, *accumulate(len(fields[1]) for fields in images)]
    return list(map(np.concatenate, zip(*images, strict=True))), offsets


def _create_job(batch: Batch[ndarray], max_detections: int) -> BatchJob:
    (row_count, field_count), dtype = batch.boxes.shape, batch.boxes.dtype
    offsets = np.array(batch.offsets or [0, row_count], np.int64)
    capacity = min(row_count, (len(offsets) - 1) * max_detections)
    outputs = (
        np.empty((capacity, field_count), dtype),
        np.empty(capacity, dtype),
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
        np.empty(row_count, np.int64),
        np.empty((capacity, 4), dtype),
    )
    spans, counters = np.empty((len(offsets) - 1, 2), np.int64), np.zeros(2, np.int64)
    return BatchJob(offsets, outputs, spans, counters, np.empty((0, 0), dtype))


def _list_output_rows(job: BatchJob) -> slice | ndarray:
    """The rows of a finished job's outputs in the order of the images."""
    (starts, counts), total = job.spans.T, int(job.counters[NEXT_OUTPUT])
    if starts.tolist() == [0, *accumulate(counts[:-1].tolist())]:
        return slice(total)
    return np.arange(total) + (starts - (counts.cumsum() - counts)).repeat(counts)


def _get_input_types(dtype: np.dtype) -> tuple[types.Type, ...]:
    """Of boxes, scores and labels."""
    floats = from_dtype(dtype)
    return make_input_type(floats, 2), make_input_type(floats, 1), make_input_type(types.int64, 1)


@cache
def _compile_merge_kernel(
    shape: str, gaussian: str, dtype: np.dtype, options: types.Type
) -> Kernel:
    example = Batch(np.empty((2, 4), dtype), np.empty(2, dtype), np.empty(2, np.int64), [0, 1, 2])
    job, inputs = types.Optional(typeof(_create_job(example, 2))), _get_input_types(dtype)
    signature = *inputs, inputs[-1], options, job
    return compile_kernel(kernels.merge_boxes, signature, shape, gaussian, dtype)


@lru_cache(maxsize=64)
def _load_suppress_kernel(
    shape: str, itemsize: int, iou_threshold: float
) -> tuple[Kernel, tuple[float, float]]:
    kernel = _compile_suppress_kernel(shape, np.dtype(f"f{itemsize}"))
    return kernel, compute_nms_limits(iou_threshold, itemsize)


@cache
def _compile_suppress_kernel(shape: str, dtype: np.dtype) -> Kernel:
    signature = *_get_input_types(dtype), types.float64, types.float64
    return compile_kernel(kernels.suppress_boxes, signature, shape, None, dtype)


@cache
def _compile_selection_kernel(dtype: np.dtype) -> Kernel:
    matrix, entry = _get_input_types(dtype)[0], candidate_selection.select_candidates
    signature = matrix, matrix, types.float64, types.int64, types.boolean
    return compile_kernel(entry, signature, "axis_aligned", "axis_aligned_2d", dtype)


def _get_thread_count() -> int:
    torch = sys.modules.get("torch")
    return numba_config.NUMBA_NUM_THREADS if torch is None else torch.get_num_threads()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """Numba's own threads can abort a process that calls them from several of its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mixnms")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a child inherits no threads
