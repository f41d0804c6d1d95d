"""Other libraries, from the same arrays or tensors to the best boxes, scores and labels.

Each pays for the conversions of its inputs and outputs that the workload needs. A library that is
not installed is skipped, as is a quadratic method on a workload where it would take minutes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from mixnms.benchmark.timing import Arguments, Implementation
from mixnms.benchmark.workloads import count_boxes, has_area, to_calls
from mixnms.evaluation.files.candidates import ImageCandidates

MAX_DETECTIONS = 300
IOU_THRESHOLD = 0.65  # the middle of the range in which NMS has its best AP

_MAX_BOXES_TORCHVISION = 100_000
_MAX_BOXES_QUADRATIC = 30_000
_MAX_BOXES_ROTATED_OPENCV = 5000
_MAX_CANDIDATES = 30_000  # the default of both Ultralytics and `merge_dense`
_LEAF_SIZE = 16  # lsnms is a few percent faster on the real workloads than with its default of 32
_CLOCKWISE = np.array([1, 1, 1, 1, -1], np.float32)

# From boxes, scores and labels to the rows that NMS keeps, by descending score.
_ArrayNms = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
_TensorNms = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def iter_nms(
    images: list[ImageCandidates], on_arrays: bool, by_class: bool = True
) -> Iterator[Implementation]:
    """Greedy NMS. On a workload of one class, no baseline pays for separating classes."""
    by_class = by_class and any(np.ptp(image.labels) for image in images)
    size = max(count_boxes(images))
    calls = to_calls(images, on_arrays)
    if size <= _MAX_BOXES_TORCHVISION:
        for name, nms in _list_torchvision_paths(by_class).items():
            yield wrap_tensor_nms(name, nms, calls, on_arrays)
    functions = {}
    if find_spec("cv2") and size <= _MAX_BOXES_QUADRATIC:
        functions["OpenCV"] = _make_opencv_nms(by_class)
    if find_spec("lsnms"):
        all_have_area = all(has_area(image.boxes).all() for image in images)
        functions["lsnms"] = _make_lsnms(by_class, all_have_area)
    if find_spec("powerboxes"):
        functions["powerboxes R-tree"] = _make_powerboxes_nms("rtree_nms", by_class)
        if size <= _MAX_BOXES_QUADRATIC:
            functions["powerboxes"] = _make_powerboxes_nms("nms", by_class)
    yield from (_wrap_array_nms(*item, calls, on_arrays) for item in functions.items())


def iter_rotated_nms(images: list[ImageCandidates]) -> Iterator[Implementation]:
    """Rotated NMS of one class, on tensors. Both libraries measure angles clockwise."""
    calls = to_calls(images, on_arrays=False)
    if find_spec("cv2") and max(count_boxes(images)) <= _MAX_BOXES_ROTATED_OPENCV:
        dnn = import_module("cv2").dnn

        def run_opencv(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
            rectangles = [((x, y), (w, h), -angle) for x, y, w, h, angle in boxes.tolist()]
            return dnn.NMSBoxesRotated(rectangles, scores, 0.0, IOU_THRESHOLD)

        yield _wrap_array_nms("OpenCV", run_opencv, calls, on_arrays=False)
    if find_spec("powerboxes"):
        for name, prefix in ("powerboxes R-tree", "rtree_"), ("powerboxes", ""):
            nms = _make_powerboxes_nms(f"{prefix}rotated_nms", by_class=False, is_rotated=True)
            yield _wrap_array_nms(name, nms, calls, on_arrays=False)


def iter_fusion(calls: Sequence[Arguments], extent: float) -> Iterator[Implementation]:
    """Weighted boxes fusion. It needs coordinates in [0, 1], so it divides them by `extent`."""
    if not find_spec("ensemble_boxes"):
        return
    from ensemble_boxes import weighted_boxes_fusion

    def fuse_boxes(boxes: list[np.ndarray], *others: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        fused = weighted_boxes_fusion([part / extent for part in boxes], *others, iou_thr=0.7)
        fused_boxes, scores, labels = (part[:MAX_DETECTIONS] for part in fused)
        return fused_boxes * extent, scores, labels

    yield Implementation("ensemble-boxes WBF", fuse_boxes, calls)


def iter_head_nms(
    calls: Sequence[Arguments], threshold: float, multi_label: bool, size: int
) -> Iterator[Implementation]:
    """Ultralytics' NMS on a raw head. If it has too many candidates, also their selection alone."""
    if find_spec("ultralytics"):
        from ultralytics.utils.nms import non_max_suppression

        suppress = partial(non_max_suppression, conf_thres=threshold, iou_thres=IOU_THRESHOLD)
        suppress = partial(suppress, multi_label=multi_label, max_det=MAX_DETECTIONS)
        yield Implementation("Ultralytics", suppress, calls)
    if size > 10 * _MAX_CANDIDATES:
        select = partial(np.argpartition, kth=-_MAX_CANDIDATES, axis=None)
        yield Implementation("np.argpartition", lambda head: select(head[0, 4:].numpy()), calls)


def wrap_tensor_nms(
    name: str, nms: _TensorNms, calls: Sequence[Arguments], on_arrays: bool
) -> Implementation:
    """An implementation from a function like torchvision's `batched_nms`."""

    def from_tensors(boxes: Tensor, scores: Tensor, labels: Tensor) -> Arguments:
        keep = nms(boxes, scores, labels, IOU_THRESHOLD)[:MAX_DETECTIONS]
        return boxes[keep], scores[keep], labels[keep]

    def from_arrays(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Arguments:
        tensors = torch.from_numpy(boxes), torch.from_numpy(scores), torch.from_numpy(labels)
        keep = nms(*tensors, IOU_THRESHOLD).numpy()[:MAX_DETECTIONS]
        return boxes[keep], scores[keep], labels[keep]

    return Implementation(name, from_arrays if on_arrays else from_tensors, calls)


def ignore_labels(nms: Callable[[Tensor, Tensor, float], Tensor]) -> _TensorNms:
    return lambda boxes, scores, labels, iou: nms(boxes, scores, iou)


def _wrap_array_nms(
    name: str, nms: _ArrayNms, calls: Sequence[Arguments], on_arrays: bool
) -> Implementation:
    def from_arrays(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Arguments:
        keep = nms(boxes, scores, labels)[:MAX_DETECTIONS]
        return boxes[keep], scores[keep], labels[keep]

    def from_tensors(boxes: Tensor, scores: Tensor, labels: Tensor) -> Arguments:
        # NumPy selects the rows faster than Torch would.
        best = from_arrays(boxes.numpy(), scores.numpy(), labels.numpy())
        return tuple(map(torch.from_numpy, best))

    return Implementation(name, from_arrays if on_arrays else from_tensors, calls)


def _list_torchvision_paths(by_class: bool) -> dict[str, _TensorNms]:
    if not by_class:
        return {"torchvision": ignore_labels(box_ops.nms)}
    return {  # batched_nms selects one of the other two by size, and not always the faster
        "torchvision": box_ops.batched_nms,
        "torchvision offsets": box_ops._batched_nms_coordinate_trick,
        "torchvision per class": box_ops._batched_nms_vanilla,
    }


def _make_opencv_nms(by_class: bool) -> _ArrayNms:
    """OpenCV takes xywh. It is fastest on a list of boxes, float32 scores and int32 labels."""
    dnn = import_module("cv2").dnn  # its type stubs do not accept arrays

    def run_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        xywh = boxes.copy()
        xywh[:, 2:] -= boxes[:, :2]
        if by_class:
            classes = labels.astype(np.int32)
            return dnn.NMSBoxesBatched(xywh.tolist(), scores, classes, 0.0, IOU_THRESHOLD)
        return dnn.NMSBoxes(xywh.tolist(), scores, 0.0, IOU_THRESHOLD)

    return run_nms


def _make_lsnms(by_class: bool, all_have_area: bool) -> _ArrayNms:
    """lsnms rejects boxes without area, which clipping creates."""
    import lsnms

    def run_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        ids = labels if by_class else None
        return lsnms.nms(boxes, scores, IOU_THRESHOLD, class_ids=ids, rtree_leaf_size=_LEAF_SIZE)

    def run_filtered_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(has_area(boxes))
        return rows[run_nms(boxes[rows], scores[rows], labels[rows])]

    # Numba compiles it now, since a slow baseline is timed on its first call.
    corners = np.arange(50, dtype=np.float32)[:, None] + np.array([0, 0, 9, 9], np.float32)
    run_nms(corners, np.ones(50, np.float32), np.arange(50, dtype=np.int64) % 2)
    return run_nms if all_have_area else run_filtered_nms


def _make_powerboxes_nms(name: str, by_class: bool, is_rotated: bool = False) -> _ArrayNms:
    """powerboxes takes float64 scores, and no labels, so each class is offset."""
    function = getattr(import_module("powerboxes"), name)

    def run_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if by_class:
            boxes = boxes + labels.astype(np.float32)[:, None] * (boxes.max() + 1)
        boxes = boxes * _CLOCKWISE if is_rotated else boxes
        return function(boxes, scores.astype(np.float64), IOU_THRESHOLD, 0.0)

    return run_nms
