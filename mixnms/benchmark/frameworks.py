"""Benchmark cases of a framework's whole post-processing step, with and without mixnms."""

import copy
import math
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import models

import mixnms
from mixnms.benchmark.baselines import IOU_THRESHOLD, MAX_DETECTIONS
from mixnms.benchmark.cases import BenchmarkCase
from mixnms.benchmark.timing import Arguments, Implementation
from mixnms.benchmark.workloads import Workloads, parse_workload_name

_SLICED_IMAGES = 3  # each takes five forward passes
_SLICE_FRACTION = 0.6  # of the image's sides, which gives 2x2 overlapping tiles
_MASK_COUNT, _MASK_SIDE = 1000, 20
_TORCHVISION_MODELS = {
    "ssdlite": "ssdlite320_mobilenet_v3_large",
    "faster-rcnn": "fasterrcnn_mobilenet_v3_large_320_fpn",
}


def build_torchvision_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """The last stage alone, from head output to detections, of a model with random weights."""
    calls: list[Arguments] = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(workloads.seed)
        model = models.get_model(_TORCHVISION_MODELS[name], weights=None, weights_backbone=None)
        stage = getattr(model.eval(), "roi_heads", model)
        stage.score_thresh, stage.detections_per_img = 0.01, MAX_DETECTIONS
        attached = mixnms.attach(copy.deepcopy(model))
        merge = getattr(attached, "roi_heads", attached).postprocess_detections
        suppress = stage.postprocess_detections

        def record_call(*head_outputs: object) -> object:
            calls.append(head_outputs)
            return suppress(*head_outputs)

        stage.postprocess_detections = record_call
        model([torch.rand(3, 320, 320)])
        # Random weights give all classes one score. With these logits, about `scale` in 200 pass.
        head: Any = calls[0][0]
        logits = head["cls_logits"] if isinstance(head, dict) else head
        min_logit = NormalDist(0, 2.5).inv_cdf(1 - min(workloads.scale / 200, 0.5))
        logits.normal_(0, 2.5)[..., 0] = min_logit - math.log(stage.score_thresh)  # background
    stock = Implementation("stock", suppress, calls)
    return BenchmarkCase([0], [Implementation("mixnms.attach, torchvision", merge, calls)], [stock])


def build_ultralytics_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """`results.speed["postprocess"]` of `predict`, so each call follows a real forward pass."""
    source, threshold = parse_workload_name(name)
    calls = [(image,) for image in workloads.load_pixels(source)[:: workloads.scale]]
    pair = {
        "mixnms.attach, Ultralytics": mixnms.attach(workloads.load_yolo(source)),
        "stock": workloads.load_yolo(source),
    }
    attached, stock = (
        Implementation(
            title,
            partial(model.predict, conf=threshold, verbose=False, device="cpu"),
            calls,
            read_seconds=lambda results: results[0].speed["postprocess"] / 1000,
        )
        for title, model in pair.items()
    )
    return BenchmarkCase([0] * len(calls), [attached], [stock])


def build_supervision_case(workloads: Workloads, name: str) -> BenchmarkCase:
    from supervision import CompactMask, Detections

    from mixnms.integrations.supervision import merge_detections

    if name == "masks":  # disjoint squares on a grid
        count = _MASK_COUNT * workloads.scale
        columns = math.isqrt(count) + 1
        origins = 2 * _MASK_SIDE * np.column_stack(np.divmod(np.arange(count), columns))
        crops = [np.ones((_MASK_SIDE, _MASK_SIDE), bool)] * count
        masks = CompactMask.from_crops(crops, origins, (2 * _MASK_SIDE * columns,) * 2)
        boxes = np.hstack([origins, origins + _MASK_SIDE]).astype(np.float32)
        scores = np.random.default_rng(workloads.seed).uniform(0.3, 1, count)
        inputs = [Detections(boxes, masks, scores, np.zeros(count, int))]
    else:
        images = workloads.load_images(name)
        inputs = [Detections(image.boxes, None, image.scores, image.labels) for image in images]
    calls = [(detections,) for detections in inputs]
    merge = Implementation("mixnms merge_detections", merge_detections, calls)
    stock = Implementation("with_nms", partial(Detections.with_nms, threshold=IOU_THRESHOLD), calls)
    return BenchmarkCase(list(map(len, inputs)), [merge], [stock])


def build_sahi_case(workloads: Workloads, name: str) -> BenchmarkCase:
    """`durations_in_seconds["postprocess"]` of a prediction on tiles and the full image."""
    from sahi import AutoDetectionModel, predict

    from mixnms.integrations.sahi import get_sliced_prediction

    source, threshold = parse_workload_name(name)
    yolo = Workloads(workloads.data).load_yolo(source)
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model=yolo, confidence_threshold=threshold, device="cpu"
    )
    calls = [
        (
            Image.fromarray(np.tile(np.asarray(image), (1, workloads.scale, 1))),
            model,
            int(image.height * _SLICE_FRACTION),
            int(image.width * _SLICE_FRACTION),
        )
        for image in workloads.load_pixels(source)[: _SLICED_IMAGES : workloads.scale]
    ]
    functions: dict[str, Any] = {
        "mixnms get_sliced_prediction": get_sliced_prediction,
        "stock": predict.get_sliced_prediction,
        "stock NMS": partial(
            predict.get_sliced_prediction, postprocess_type="NMS", postprocess_match_metric="IOU"
        ),
    }
    merge, *stock = (
        Implementation(
            title,
            partial(function, verbose=0),
            calls,
            read_seconds=lambda result: result.durations_in_seconds["postprocess"],
        )
        for title, function in functions.items()
    )
    return BenchmarkCase([0] * len(calls), [merge], stock, reference="stock")
