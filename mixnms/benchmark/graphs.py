"""The benchmark of the exported graph against graphs that end in NonMaxSuppression."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, nms

from mixnms.benchmark.baselines import IOU_THRESHOLD, MAX_DETECTIONS
from mixnms.benchmark.cases import BenchmarkCase
from mixnms.benchmark.timing import Implementation
from mixnms.benchmark.workloads import Workloads, parse_workload_name

_CLASS_OFFSET = 4096.0  # separates the boxes of different classes


def onnx_graph(workloads: Workloads, name: str) -> BenchmarkCase:
    """From a raw head to rows of detections, on one thread of ONNX Runtime."""
    import onnx
    from ultralytics.engine.exporter import NMSModel

    from mixnms.export import append_postprocess

    source, conf = parse_workload_name(name)
    heads = [head.contiguous() for head in workloads.load_heads(source)]
    calls = [(head.numpy(),) for head in heads]
    network = _IdentityNetwork(class_count=heads[0].shape[1] - 4)
    raw = onnx.load_from_string(_export_module(network, heads[0]))
    onnx.helper.set_model_props(raw, {"task": "detect", "names": str(network.names)})
    is_multi_label = source == "many-classes"  # the baselines take one class for each anchor
    merged = append_postprocess(
        raw, score_threshold=conf, max_detections=MAX_DETECTIONS, multi_label=is_multi_label
    )
    implementation = Implementation(
        "mixnms export", _create_runner(merged.SerializeToString()), calls
    )

    def create_baselines() -> Iterator[Implementation]:
        arguments = {"format": "onnx", "dynamic": False, "batch": 1, "agnostic_nms": False}
        limits = {"conf": conf, "iou": IOU_THRESHOLD, "max_det": MAX_DETECTIONS}
        stock = NMSModel(network, SimpleNamespace(**arguments, **limits))
        # Its network gives corners when NMS follows.
        corners = [
            (torch.cat([box_convert(h[:, :4].mT, "cxcywh", "xyxy").mT, h[:, 4:]], 1).numpy(),)
            for h in heads
        ]
        yield Implementation(
            "Ultralytics' nms=True", _create_runner(_export_module(stock, heads[0])), corners
        )
        yield Implementation(
            "lean NMS graph", _create_runner(_export_module(_LeanNms(conf), heads[0])), calls
        )

    if is_multi_label:
        sizes = [int((head[0, 4:] > conf).sum()) for head in heads]
        return BenchmarkCase(sizes, [implementation])
    sizes = [int((head[0, 4:].amax(0) > conf).sum()) for head in heads]
    return BenchmarkCase(sizes, [implementation], create_baselines(), "Ultralytics' nms=True")


class _IdentityNetwork(torch.nn.Identity):
    """Passes a head on, so that a graph holds the post-processing alone."""

    task = "detect"

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.names = dict.fromkeys(range(class_count), "")


class _LeanNms(torch.nn.Module):
    """The least that NMS needs for one image: it copies only the selected rows and pads nothing."""

    def __init__(self, conf: float) -> None:
        super().__init__()
        self.conf = conf

    def forward(self, head: Tensor) -> Tensor:
        # ONNX Runtime reduces the last axis twice as fast as the middle one.
        best = head[:, 4:].transpose(1, 2).flatten(0, 1).amax(1)
        anchors = (best > self.conf).nonzero()[:, 0]
        rows = head.index_select(2, anchors)[0].T
        boxes, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
        keep = nms(boxes + _CLASS_OFFSET * labels[:, None], scores, IOU_THRESHOLD)[:MAX_DETECTIONS]
        return torch.cat([boxes, scores[:, None], labels[:, None].float()], 1)[keep]


def _export_module(module: torch.nn.Module, head: Tensor) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (head,), file, dynamo=False, opset_version=18)  # type: ignore[arg-type]
    return file.getvalue()


def _create_runner(model: bytes) -> Callable[[np.ndarray], list[np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda head: session.run(None, {name: head})
