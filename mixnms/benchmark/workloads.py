"""The inputs that are timed: real detector output, and synthetic candidates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torchvision.ops import batched_nms

from mixnms import sample
from mixnms.benchmark.timing import Arguments
from mixnms.detectors import find_photos, read_photo
from mixnms.evaluation.files.candidates import Candidates, ImageCandidates
from mixnms.evaluation.files.geometry import convert_boxes

if TYPE_CHECKING:
    from ultralytics import YOLO

T = TypeVar("T")

SPARSE_SIZES = {"100": 100, "1k": 1000, "10k": 10_000, "100k": 100_000, "1m": 1_000_000}
LARGE_WORKLOADS = (
    "heavy",
    "100k",
    "1m",
    "piled",
    "scales",
    "untrained@0.001",
    "many-classes@0.001",
)
"""These are run at a larger scale only on request."""
_SYNTHETIC_SIZES = SPARSE_SIZES | {"piled": 30_000, "scales": 100_000}
_FILES_AND_THRESHOLDS = {
    "deploy": ("coco/candidates/yolov8n.npz", 0.25),
    "validation": ("coco/candidates/yolov8n.npz", 0.0),
    "heavy": ("timing/picodet_s_3000.npz", 0.0),
    "shelves": ("timing/shelves.npz", 0.0),
    "tiled": ("coco/candidates/yolox_nano_tiled.npz", 0.0),
}
_YOLO_FILE = "models/yolov8n_int8.tflite"
_ENSEMBLE = ("yolov8n", "picodet_s", "yolox_nano", "yolov5n")
# A workload is truncated to about this size, so that slow baselines finish it quickly.
_MAX_BOXES, _MAX_IMAGES, _MAX_ENSEMBLE_IMAGES, _MAX_FORWARD_PASSES = 40_000, 200, 20, 12
_BOXES_PER_OBJECT = 10
_COVERAGE = 0.2  # the objects' area over the image's
_ANCHORS, _COCO_CLASSES, _LVIS_CLASSES, _IMAGE_SIDE = 8400, 80, 1203, 640


@dataclass(frozen=True)
class Workloads:
    """Creates workloads by name.

    Attributes:
        data: The directory of real detector output.
        seed: Selects the images, and seeds the synthetic candidates.
        scale: Each input joins this many images, side by side.
    """

    data: Path | None
    seed: int = 0
    scale: int = 1

    def load_images(self, name: str) -> list[ImageCandidates]:
        if name in _SYNTHETIC_SIZES:
            size, random = _SYNTHETIC_SIZES[name] * self.scale, np.random.default_rng(self.seed)
            count = np.clip(_MAX_BOXES // size, 1, _MAX_IMAGES)
            return [_generate_image(random, name, size) for _ in range(count)]
        if name == "demo":
            return self._join_images(list(Candidates.load(sample.CANDIDATES)))
        file, threshold = _FILES_AND_THRESHOLDS[name]
        candidates = Candidates.load(self._get_path(file)).above(threshold)
        return self._join_images(self._sample_images(candidates))

    def load_ensembles(self, name: str) -> list[tuple[ImageCandidates, ...]]:
        """For each image, each model's best 100 boxes after its own NMS."""
        if name == "demo":  # the sample's candidates, split between two models
            demo = Candidates.load(sample.CANDIDATES)
            models = [demo.where(np.arange(len(demo.scores)) % 2 == parity) for parity in (0, 1)]
        else:
            detectors = _ENSEMBLE[: {"two-models": 2, "four-models": 4}[name]]
            files = [Candidates.load(self._get_path(f"coco/candidates/{d}.npz")) for d in detectors]
            images = self._sample_images(files[0])[:_MAX_ENSEMBLE_IMAGES]
            models = [file.select(image.image_id for image in images) for file in files]
        sources = (self._join_images(list(map(_apply_nms, model))) for model in models)
        return list(zip(*sources, strict=True))

    def load_heads(self, name: str) -> list[torch.Tensor]:
        """Raw YOLO output [1, 4 + classes, anchors], one per image."""
        random, anchors = np.random.default_rng(self.seed), _ANCHORS * self.scale
        if name in ("demo", "shelves"):
            classes = _COCO_CLASSES if name == "demo" else 1
            images = self.load_images(name)
            return [_scatter_candidates(random, image, classes, anchors) for image in images]
        if name in ("untrained", "many-classes"):
            image = _generate_image(random, "piled", anchors)
            head = _scatter_candidates(random, image, _LVIS_CLASSES, anchors)
            scores = head[0, 4:].numpy()
            if name == "untrained":  # every score is near the prior probability
                scores[:] = random.uniform(0.009, 0.011, scores.shape)
            else:  # ten classes on each of 3,000 anchors
                active = random.permutation(anchors)[: 3000 * self.scale].repeat(10)
                labels = random.integers(_LVIS_CLASSES, size=len(active))
                scores[:] = 0
                scores[labels, active] = 10 ** random.uniform(-2.9, 0, len(active))
            return [head]
        from mixnms.detectors.ultralytics import UltralyticsDetector

        detector = UltralyticsDetector(self._get_path(_YOLO_FILE))
        heads = [detector.run_head(image)[0] for image in self.load_pixels(name)]
        joined = [torch.cat(group, dim=2) for group in self._group_by_scale(heads)]
        for head in joined:
            head[0, 0] += torch.arange(anchors) // _ANCHORS * _IMAGE_SIDE
        return joined

    def load_pixels(self, name: str) -> list[Image]:
        paths = find_photos(sample.DIRECTORY if name == "demo" else self._get_path("coco/images"))
        indices = np.random.default_rng(self.seed).permutation(len(paths))[:_MAX_FORWARD_PASSES]
        return [read_photo(paths[index]) for index in indices]

    def load_yolo(self, name: str) -> YOLO:
        """A YOLOv8n. For the demo or a `scale`, it has random weights and returns a real head."""
        from ultralytics import YOLO

        if name != "demo" and self.scale == 1:
            return YOLO(self._get_path(_YOLO_FILE), task="detect")
        model, head = YOLO("yolov8n.yaml"), self.load_heads(name)[0]
        model.model.register_forward_hook(lambda *_: head.clone())  # type: ignore[union-attr]
        return model

    def _get_path(self, file: str) -> Path:
        if self.data is None:
            raise ValueError(f"this workload reads {file}: set MIXNMS_DATA or pass --data")
        return self.data / file

    def _sample_images(self, candidates: Candidates) -> list[ImageCandidates]:
        images = [image for image in candidates if len(image.scores)]
        order = np.random.default_rng(self.seed).permutation(len(images))[:_MAX_IMAGES]
        totals = np.cumsum([len(images[index].scores) for index in order])
        return [images[index] for index in order[: np.searchsorted(totals, _MAX_BOXES) + 1]]

    def _group_by_scale(self, items: list[T]) -> list[list[T]]:
        starts = range(0, max(len(items) // self.scale, 1) * self.scale, self.scale)
        return [(items * self.scale)[start : start + self.scale] for start in starts]

    def _join_images(self, images: list[ImageCandidates]) -> list[ImageCandidates]:
        width = np.ceil(max(_IMAGE_SIDE, *(image.boxes.max(initial=0) for image in images)))
        joined = []
        for group in self._group_by_scale(images):
            indices = np.arange(self.scale).repeat(count_boxes(group))
            shifts = np.outer(indices, [width, 0, width, 0]).astype(np.float32)
            boxes, scores, labels = map(np.concatenate, zip(*to_calls(group, True), strict=True))
            tiles = [image.tiles for image in group if image.tiles is not None]
            shifted_tiles = np.concatenate(tiles) + shifts if tiles else None
            joined.append(ImageCandidates(0, boxes + shifts, scores, labels, shifted_tiles))
        return joined


def parse_workload_name(name: str) -> tuple[str, float]:
    """The source and the score threshold in a name such as "yolov8n@0.25"."""
    source, threshold = name.split("@")
    return source, float(threshold)


def to_calls(images: Sequence[ImageCandidates], on_arrays: bool) -> list[Arguments]:
    """Each image's boxes, scores and labels, as arrays or as tensors."""
    convert = np.asarray if on_arrays else torch.from_numpy
    return [tuple(map(convert, (image.boxes, image.scores, image.labels))) for image in images]


def count_boxes(images: Sequence[ImageCandidates]) -> list[int]:
    return [len(image.scores) for image in images]


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def rotate_image(image: ImageCandidates, degrees: float) -> ImageCandidates:
    """Rotate all boxes counter-clockwise about the origin, and return them as cxcywhr."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    centres, sizes = np.hsplit(convert_boxes(image.boxes, "xyxy", "cxcywh"), 2)
    columns = centres @ [[cos, -sin], [sin, cos]], sizes, np.full(len(sizes), degrees)
    return replace(image, boxes=np.column_stack(columns).astype(np.float32))


def _generate_image(random: np.random.Generator, name: str, size: int) -> ImageCandidates:
    """Boxes of one class: unrelated ones on one small image, or else ten for each object."""
    if name == "piled":
        columns = random.uniform(0, _IMAGE_SIDE, (size, 2)), random.uniform(10, 200, (size, 2))
        boxes = convert_boxes(np.hstack(columns), "cxcywh", "xyxy")
    else:
        count, size_range = size // _BOXES_PER_OBJECT, 1000.0 if name == "scales" else 3.0
        sides = 20 * size_range ** random.random((count, 1)) * random.uniform(0.8, 1.25, (count, 2))
        centres = random.uniform(0, np.sqrt(sides.prod(axis=1).sum() / _COVERAGE), (count, 2))
        objects = np.hstack([centres, sides])[random.permutation(size) % count]
        jitter = random.normal(0, 0.04, (size, 4)) * np.tile(objects[:, 2:], 2)
        boxes = convert_boxes(objects, "cxcywh", "xyxy") + jitter
    boxes = (boxes - boxes.min()).astype(np.float32)  # lsnms rejects negative coordinates
    scores = random.uniform(0.05, 1, size).astype(np.float32)
    return ImageCandidates(0, boxes, scores, np.zeros(size, np.int64), None)


def _apply_nms(image: ImageCandidates) -> ImageCandidates:
    """The best 100 boxes after NMS, without those of zero area, for each of which WBF warns."""
    (call,) = to_calls([image], on_arrays=False)
    keep = batched_nms(*call, 0.7).numpy()
    keep = keep[has_area(image.boxes[keep])][:100]
    return ImageCandidates(0, image.boxes[keep], image.scores[keep], image.labels[keep], None)


def _scatter_candidates(
    random: np.random.Generator, image: ImageCandidates, classes: int, anchors: int
) -> torch.Tensor:
    """A head in which each candidate has a random anchor of its own."""
    head = np.zeros((4 + classes, anchors), np.float32)
    columns = random.permutation(anchors)[: len(image.scores)]
    head[:4, columns] = convert_boxes(image.boxes, "xyxy", "cxcywh").T
    head[4 + np.unique(image.labels, return_inverse=True)[1], columns] = image.scores
    return torch.from_numpy(head)[None]
