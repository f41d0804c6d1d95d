"""Draw the figures in docs/images/, with the default settings.

    python scripts/make_pictures.py "$MIXNMS_DATA/models/yolox_nano.onnx"

The images are scikit-image's. Their credits are in docs/images/CREDITS.txt.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from make_demo_sample import detect_in_tiles
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from skimage import data

import mixnms
from mixnms.cli.demo_images import SCORE_THRESHOLD, DemoImage, load_demo_images
from mixnms.detectors import Detector, load_detector

DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
WIDTH_INCHES = 10.0


def create_panels(image: Image.Image, titles: list[str]) -> tuple[Figure, np.ndarray]:
    """A row of axes in the image's shape."""
    height = WIDTH_INCHES / len(titles) * image.height / image.width + 0.3
    figure = Figure(figsize=(WIDTH_INCHES, height), layout="constrained")
    axes = figure.subplots(1, len(titles))
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, size=11)
    return figure, axes


def draw_overview(full: DemoImage, tiled: DemoImage) -> Figure:
    figure, axes = create_panels(
        full.pixels,
        ["NMS", "mixnms adds error bars", "NMS on tiles keeps fragments", "mixnms joins them"],
    )
    full.draw_nms(axes[0])
    full.draw_merged(axes[1])
    tiled.draw_nms(axes[2])
    tiled.draw_merged(axes[3], layers=["boxes"])
    return figure


def draw_method(demo: DemoImage) -> Figure:
    figure, axes = create_panels(demo.pixels, ["Candidates", "Their Gaussians", "Objects"])
    demo.draw_candidates(axes[0])
    demo.draw_candidates(axes[1], "ellipses")
    demo.draw_merged(axes[2], layers=["boxes"])
    return figure


def draw_tiles(detector: Detector, image: Image.Image) -> Figure:
    demo = DemoImage("", image, detector.class_names, *detect_in_tiles(detector, image))
    figure, axes = create_panels(
        image, ["Tiles and their candidates", "NMS", "mixnms, with tiles="]
    )
    demo.draw_candidates(axes[0])
    for left, top, right, bottom in np.unique(demo.tiles, axis=0):
        outline = Rectangle((left, top), right - left, bottom - top, fill=False, linestyle="--")
        axes[0].add_patch(outline)
    demo.draw_nms(axes[1])
    demo.draw_merged(axes[2], layers=["boxes"])
    return figure


def draw_ensembles(detector: Detector, image: Image.Image) -> Figure:
    """The sources are one model on the image, on its mirror image, and on it at half the size."""
    width, height = image.size
    boxes, *mirrored = detector(ImageOps.mirror(image), 0.001)
    boxes[:, [2, 0]] = width - boxes[:, [0, 2]]
    shrunk = detector(ImageOps.expand(image, (0, 0, width, height), (114, 114, 114)), 0.001)
    sources = [detector(image, 0.001), (boxes, *mirrored), shrunk]
    limits = torch.tensor([width, height] * 2)
    sources = [(boxes.clamp(0 * limits, limits), *rest) for boxes, *rest in sources]

    figure, axes = create_panels(
        image,
        ["Source 1: the image", "Source 2: mirrored", "Source 3: half the size", "mixnms.fuse"],
    )
    for ax, source in zip(axes, sources, strict=False):
        DemoImage("", image, detector.class_names, *source).draw_merged(ax, layers=["boxes"])
    boxes, scores, labels = map(list, zip(*sources, strict=True))
    fused = mixnms.fuse(boxes, scores, labels, score_threshold=SCORE_THRESHOLD)
    names = detector.class_names
    mixnms.plot(
        torch.cat(boxes), fused, image=image, class_names=names, layers=["boxes"], ax=axes[3]
    )
    return figure


def draw_error_bars(demo: DemoImage) -> Figure:
    figure, axes = create_panels(demo.pixels, ["Candidates", "Merged boxes, with 90% error bars"])
    demo.draw_candidates(axes[0])
    demo.draw_merged(axes[1])
    return figure


def main(yolox_onnx: Path, output_directory: Path = DIRECTORY) -> None:
    demos, detector = load_demo_images(), load_detector(yolox_onnx)
    figures = {
        "overview": draw_overview(*demos["astronaut"]),
        "method": draw_method(demos["coffee"][0]),
        "tiles": draw_tiles(detector, Image.fromarray(data.camera()).convert("RGB")),
        "ensembles": draw_ensembles(detector, demos["cat"][0].pixels),
        "error-bars": draw_error_bars(demos["coffee"][0]),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(
            output_directory / f"{name}.webp", dpi=120, pil_kwargs={"quality": 75, "method": 6}
        )


if __name__ == "__main__":
    typer.run(main)
