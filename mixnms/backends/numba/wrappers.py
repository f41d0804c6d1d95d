"""Python entry points of the kernels for tiles and for `fuse`."""

from functools import cache

import numpy as np
from numba import from_dtype, typeof, types

from mixnms.backends import InvalidRowsError
from mixnms.backends.numba import fragments, fusing
from mixnms.backends.numba.compiler import Kernel, compile_kernel, make_input_type
from mixnms.backends.numba.fusing import FusedBoxes, FuseOptions, Hypotheses, SourceWeights
from mixnms.backends.numba.spatial_sort import FloatArray, IntArray
from mixnms.kernel_config import KernelConfig

LINKS_PER_BOX = 4
"""The initial capacity. Only tiles that overlap by far more than half need a second run."""


def complete_fragments(
    boxes: FloatArray,
    scores: FloatArray,
    groups: IntArray,
    tiles: FloatArray,
    image: tuple[float, ...],
    config: KernelConfig,
) -> tuple[FloatArray, FloatArray, int, bool]:
    """See `fragments.complete_fragments`. An invalid tile raises `InvalidRowsError` too."""
    if not len(scores):
        return boxes, scores, 0, False
    kernel = _compile_tiles_kernel(config.shape, config.gaussian, boxes.dtype)
    capacity = LINKS_PER_BOX * len(scores)
    outputs = kernel(boxes, scores, groups, tiles, image, capacity)
    if outputs is None:
        raise InvalidRowsError
    if outputs[-1] > capacity:
        outputs = kernel(boxes, scores, groups, tiles, image, outputs[-1])
    return outputs[:-1]


def match_hypotheses(
    hypotheses: Hypotheses, weights: SourceWeights, config: KernelConfig
) -> FusedBoxes:
    """See `fusing.match_hypotheses`."""
    boxes = hypotheses.boxes
    fused = _create_fused_boxes(len(boxes), boxes.shape[1], boxes.dtype)
    kernel = _compile_fuse_kernels(config.shape, config.gaussian, boxes.dtype)[0]
    count = len(boxes) and kernel(hypotheses, weights, _create_options(config), fused)
    return FusedBoxes._make([*(field[:count] for field in fused[:-3]), *fused[-3:]])


def select_outputs(
    fused: FusedBoxes, groups: IntArray, config: KernelConfig
) -> tuple[IntArray, FloatArray, IntArray]:
    """See `fusing.select_outputs`."""
    if not len(groups):
        return groups, fused.scores, groups
    kernel = _compile_fuse_kernels(config.shape, config.gaussian, fused.boxes.dtype)[1]
    return kernel(fused, groups, _create_options(config))


def _create_options(config: KernelConfig) -> FuseOptions:
    limits = config.object_iou_threshold, config.object_shrink_factor, config.overlap_odds_scale
    demotion = config.scorer.network.demotion
    return FuseOptions(*limits, config.nested_ioa, config.alternatives, demotion)


def _create_fused_boxes(count: int, field_count: int, dtype: np.dtype) -> FusedBoxes:
    scores, min_scores, ious, votes = np.empty((4, count), dtype)
    leaders, is_unanimous, segment_ids = np.empty((3, count), np.int64)
    boxes, stds = np.empty((count, field_count), dtype), np.empty((count, 4), dtype)
    return FusedBoxes(
        boxes, scores, stds, leaders, min_scores, is_unanimous, segment_ids, ious, votes
    )


@cache
def _compile_tiles_kernel(shape: str, gaussian: str, dtype: np.dtype) -> Kernel:
    floats, groups = from_dtype(dtype), make_input_type(types.int64, 1)
    matrix, vector = make_input_type(floats, 2), make_input_type(floats, 1)
    signature = matrix, vector, groups, matrix, types.UniTuple(floats, 4), types.int64
    return compile_kernel(fragments.complete_fragments, signature, shape, gaussian, dtype)


@cache
def _compile_fuse_kernels(shape: str, gaussian: str, dtype: np.dtype) -> tuple[Kernel, Kernel]:
    fused = _create_fused_boxes(2, 4, dtype)
    matrix, floats, integers = fused.boxes, fused.scores, fused.leaders
    hypotheses = Hypotheses(matrix, floats, integers, matrix, integers, integers, floats, floats)
    weights = SourceWeights(np.empty(2), np.empty(2), np.empty((2, 2)), np.empty(2))
    options = FuseOptions(0.0, 0.0, 0.0, 0.0, False, 0.0)
    match_signature = tuple(map(typeof, (hypotheses, weights, options, fused)))
    select_signature = tuple(map(typeof, (fused, integers, options)))
    return (
        compile_kernel(fusing.match_hypotheses, match_signature, shape, gaussian, dtype),
        compile_kernel(fusing.select_outputs, select_signature, shape, gaussian, dtype),
    )
