"""From a detector's name and a directory of images to candidates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePath

import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torchvision import models
from torchvision.ops import clip_boxes_to_image

from mixnms.detectors.base import Detector, DetectorOutput
from mixnms.evaluation import Candidates
from mixnms.evaluation.files.access import prefix_errors
from mixnms.evaluation.files.image_files import find_photos, read_photo
from mixnms.evaluation.files.image_index import normalize_image_id
from mixnms.saving import PathLike


def dump(
    detector: Detector | PathLike,
    photos: PathLike,
    *,
    file_names: Sequence[str] | None = None,
    score_cut: float = 0.001,
    max_candidates: int = 1000,
    progress: bool = False,
) -> Candidates:
    """Run a detector over a directory of images and return its boxes from before NMS.

    Axis-aligned boxes are clipped to their image.
    An image's id is its file name without the suffix: a number if all are numbers, as in COCO.
    If two would be equal, all ids keep their suffix.

    Args:
        detector: a `Detector`, or what `load_detector` takes.
        photos: a directory. Its subdirectories are not searched.
        file_names: the images to run, as paths within that directory. By default all.
        score_cut: only boxes above this score are kept.
        max_candidates: only this many of each image's best boxes are kept.
        progress: whether to show a progress bar.
    """
    if not 0 <= score_cut < 1:
        raise ValueError(f"score_cut must be at least 0 and below 1, got {score_cut}")
    if max_candidates < 1:
        raise ValueError(f"max_candidates must be at least 1, got {max_candidates}")
    names = [path.name for path in find_photos(photos)] if file_names is None else file_names
    paths = [Path(photos, name) for name in names]
    detector = detector if callable(detector) else load_detector(detector)
    outputs = [
        _detect_top_k(detector, read_photo(path), score_cut, max_candidates)
        for path in track(paths, "Detecting", console=Console(stderr=True), disable=not progress)
    ]
    boxes, scores, labels = zip(*outputs, strict=True)
    return Candidates.from_images(
        boxes,
        scores,
        labels,
        _get_image_ids(names),
        file_names=names,
        class_names=detector.class_names,
        score_cut=score_cut,
    )


def load_detector(name: PathLike, device: str = "cpu", layout: str | None = None) -> Detector:
    """A torchvision detector by name, an ONNX file, or any file that Ultralytics loads.

    `layout` names the head layout of an ONNX model without metadata, as `--layout` does.
    Ultralytics unpickles `.pt` files, so give it only those that you trust.
    """
    path = Path(name)
    is_onnx = path.suffix.lower() == ".onnx"
    if layout and not is_onnx:
        raise ValueError(f"{name}: --layout applies only to an ONNX file")
    torchvision_names = models.list_models(models.detection)
    if str(name) in torchvision_names:
        from mixnms.detectors.torchvision import TorchvisionDetector

        return TorchvisionDetector.from_pretrained(str(name), device)
    if path.suffix and not path.exists():
        raise ValueError(f"{name}: no such file")
    if not path.exists():
        raise ValueError(
            f"{name}: is neither a model file nor a torchvision detector "
            f"({', '.join(torchvision_names)})"
        )
    if is_onnx:
        from mixnms.detectors.onnx import OnnxDetector
        from mixnms.export.inspection import get_metadata, load_model

        with prefix_errors(path):
            metadata = get_metadata(load_model(path))
        if layout or metadata.get("author") != "Ultralytics" or "mixnms" in metadata:
            return OnnxDetector(path, layout)

    from mixnms.detectors.ultralytics import UltralyticsDetector

    return UltralyticsDetector(path, device)


def _get_image_ids(names: Sequence[str]) -> list[int] | list[str]:
    stems = [PurePath(name).with_suffix("").as_posix() for name in names]
    if len(set(map(normalize_image_id, stems))) < len(stems):
        return list(names)
    return [int(stem) for stem in stems] if all(map(str.isdecimal, stems)) else stems


@torch.no_grad()
def _detect_top_k(
    detector: Detector, image: Image.Image, score_threshold: float, max_candidates: int
) -> DetectorOutput:
    boxes, scores, labels = detector(image, score_threshold)
    best = scores.argsort(descending=True, stable=True)[:max_candidates]
    if boxes.shape[-1] == 4:
        boxes = clip_boxes_to_image(boxes, (image.height, image.width))
    return boxes[best].cpu(), scores[best].cpu(), labels[best].cpu()
