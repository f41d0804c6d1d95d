"""Benchmark cases of the public functions, with the libraries that do the same work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mixnms
from mixnms.benchmark import baselines
from mixnms.benchmark.baselines import MAX_DETECTIONS
from mixnms.benchmark.timing import Arguments, Implementation
from mixnms.benchmark.workloads import (
    Workloads,
    count_boxes,
    parse_workload_name,
    rotate_image,
    to_calls,
)
from mixnms.evaluation.files.geometry import convert_boxes
from mixnms.scorer import Calibration, load_default_scorer

_BATCH_SIZE = 32
_TILE_SIDE, _TILE_STRIDE = 640, 512
# The three fields that the baselines return. A result may compute them on access.
_get_fields = attrgetter("boxes", "scores", "labels")


@dataclass(frozen=True)
class BenchmarkCase:
    """Implementations that do the same work on the same inputs.

    Attributes:
        sizes: The number of candidates in each call, or 0 where a framework selects them.
        implementations: Those of mixnms.
        baselines: May be lazy, so that a run without baselines does not import them.
        reference: The name of the implementation that gets a column of ratios.
    """

    sizes: Sequence[int]
    implementations: list[Implementation]
    baselines: Iterable[Implementation] = ()
    reference: str = "torchvision"
    images_per_call: int = 1


def build_merge_case(workloads: Workloads, name: str, on_arrays: bool = False) -> BenchmarkCase:
    images = workloads.load_images(name)
    calls = to_calls(images, on_arrays)
    implementations = [_wrap_merge("mixnms.merge" + " on arrays" * on_arrays, calls)]
    if not on_arrays:
        nms = baselines.wrap_tensor_nms("mixnms.batched_nms", mixnms.batched_nms, calls, False)
        implementations.append(nms)
    return BenchmarkCase(
        count_boxes(images), implementations, baselines.iter_nms(images, on_arrays)
    )


def build_options_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """The cost of each option of `merge`, with the default as the reference."""
    images = workloads.load_images(name)
    calls = to_calls(images, on_arrays=False)
    labels = np.unique(np.concatenate([image.labels for image in images])).tolist()
    weights = [0.01] * 5
    calibration = Calibration(
        weights, dict.fromkeys(labels, weights), weights, weights, weights, 0, 1, 0, 1, [1.1] * 4
    )
    variants: dict[str, dict[str, Any]] = {
        "default": {},
        "dim=4": {"dim": 4},
        "object_iou_threshold=0.7": {"object_iou_threshold": 0.7},
        "calibration": {"scorer": replace(load_default_scorer(2), calibration=calibration)},
    }
    implementations = [
        _wrap_merge(f"mixnms.merge, {title}", calls, settings=mixnms.Settings(**options))
        for title, options in variants.items()
    ]
    thresholds = dict.fromkeys(labels, 0.001)
    string_calls = [(*call[:2], [f"class {i}" for i in call[2].tolist()]) for call in calls]
    implementations += [
        _wrap_merge("mixnms.merge, thresholds by label", calls, score_threshold=thresholds),
        _wrap_merge("mixnms.merge, string labels", string_calls),
    ]
    return BenchmarkCase(count_boxes(images), implementations, (), implementations[0].name)


def build_nms_case(workloads: Workloads, name: str) -> BenchmarkCase:
    images = workloads.load_images(name)
    nms, calls = baselines.ignore_labels(mixnms.nms), to_calls(images, on_arrays=False)
    implementation = baselines.wrap_tensor_nms("mixnms.nms", nms, calls, on_arrays=False)
    others = baselines.iter_nms(images, on_arrays=False, by_class=False)
    return BenchmarkCase(count_boxes(images), [implementation], others)


def build_batch_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """The baselines loop over the batch's images."""
    batch_size = max(_BATCH_SIZE // workloads.scale, 2)
    images = (workloads.load_images(name) * batch_size)[:batch_size]
    calls = [_transpose_calls(to_calls(images, on_arrays=False))]

    def merge_batch(*batch: list[Tensor]) -> list[Arguments]:
        return list(map(_get_fields, mixnms.merge_batch(*batch, max_detections=MAX_DETECTIONS)))

    def loop_over_batch(baseline: Implementation) -> Implementation:
        function = baseline.function
        return Implementation(baseline.name, lambda *batch: list(map(function, *batch)), calls)

    serial = Implementation("mixnms.merge_batch, 1 thread", merge_batch, calls)
    parallel = replace(serial, name="mixnms.merge_batch, 2 threads", threads=2)
    others = map(loop_over_batch, baselines.iter_nms(images, on_arrays=False))
    sizes = [sum(count_boxes(images))]
    return BenchmarkCase(sizes, [serial, parallel], others, serial.name, batch_size)


def build_dense_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """Ultralytics predicts with one label per anchor, and validates with several."""
    source, threshold = parse_workload_name(name)
    heads, multi_label = workloads.load_heads(source), threshold < 0.01

    def merge_head(head: Tensor) -> Arguments:
        rows = head.transpose(1, 2)
        (result,) = mixnms.merge_dense(
            rows[..., :4],
            rows[..., 4:],
            candidate_threshold=threshold,
            multi_label=multi_label,
            score_threshold=threshold,
            max_detections=MAX_DETECTIONS,
            box_format="cxcywh",
        )
        return _get_fields(result)

    calls = [(head,) for head in heads]
    sizes = [int((head[0, 4:] > threshold).sum()) for head in heads]
    implementation = Implementation("mixnms.merge_dense", merge_head, calls)
    others = baselines.iter_head_nms(calls, threshold, multi_label, max(sizes))
    return BenchmarkCase(sizes, [implementation], others, "Ultralytics")


def build_fuse_case(workloads: Workloads, name: str) -> BenchmarkCase:
    images = workloads.load_ensembles(name)
    calls = [_transpose_calls(to_calls(sources, on_arrays=True)) for sources in images]
    extent = max(source.boxes.max(initial=1) for sources in images for source in sources)
    implementation = _wrap_merge("mixnms.fuse", calls, mixnms.fuse)
    sizes = [sum(count_boxes(sources)) for sources in images]
    return BenchmarkCase(sizes, [implementation], baselines.iter_fusion(calls, extent))


def build_rotated_case(workloads: Workloads, name: str) -> BenchmarkCase:
    images = [rotate_image(image, 30.0) for image in workloads.load_images(name)[:3]]
    calls = to_calls(images, on_arrays=False)
    implementation = _wrap_merge("mixnms.merge, rotated", calls, box_format="cxcywhr")
    return BenchmarkCase(count_boxes(images), [implementation], baselines.iter_rotated_nms(images))


def build_tiles_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """The baselines do less work: they ignore the tiles and join no fragments."""

    def merge_tiles(boxes: Tensor, scores: Tensor, labels: Tensor, tiles: Tensor) -> Arguments:
        result = mixnms.merge(boxes, scores, labels, tiles=tiles, max_detections=MAX_DETECTIONS)
        return _get_fields(result)

    images, calls = workloads.load_images(name), []
    for image, call in zip(images, to_calls(images, on_arrays=False), strict=True):
        # Without tiles, a box gets the tile of an overlapping grid in which it starts.
        origins = image.boxes[:, :2] // _TILE_STRIDE * _TILE_STRIDE
        tiles = np.hstack([origins, origins + _TILE_SIDE]) if image.tiles is None else image.tiles
        calls.append((*call, torch.from_numpy(tiles)))
    implementation = Implementation("mixnms.merge, tiles", merge_tiles, calls)
    return BenchmarkCase(count_boxes(images), [implementation], baselines.iter_nms(images, False))


def build_mixture_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """Reduce the boxes' Gaussians to 20 components. No other library does this."""
    images, calls = workloads.load_images(name)[:3], []
    for image in images:
        means, sizes = np.hsplit(convert_boxes(image.boxes, "xyxy", "cxcywh"), 2)
        calls.append((image.scores, means, (sizes[:, None] ** 2 / 12 + 1) * np.eye(2), 20))
    implementation = Implementation("mixnms.reduce_mixture", mixnms.reduce_mixture, calls)
    return BenchmarkCase(count_boxes(images), [implementation])


def _wrap_merge(
    name: str,
    calls: Sequence[Arguments],
    function: Callable[..., mixnms.Result] = mixnms.merge,
    **options: Any,
) -> Implementation:
    merge = partial(function, max_detections=MAX_DETECTIONS, **options)
    return Implementation(name, lambda *inputs: _get_fields(merge(*inputs)), calls)


def _transpose_calls(calls: list[Arguments]) -> Arguments:
    """Convert several calls to one call that takes a list for each argument."""
    return tuple(map(list, zip(*calls, strict=True)))
