"""NMS and mixnms side by side, on the images and real candidates that ship with the package."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms

import mixnms
from mixnms import plotting, sample
from mixnms.benchmark.timing import Implementation, time_interleaved
from mixnms.evaluation.files.candidates import Candidates, ImageCandidates
from mixnms.evaluation.files.image_files import read_photo
from mixnms.evaluation.report.tables import TextTable

SCORE_THRESHOLD = 0.25
IOU_THRESHOLD = 0.5  # leaves fewer duplicates above that score than the usual 0.65 or 0.7
NOTES = [
    "On a full image both find the same objects. mixnms averages each object's boxes, rescores it",
    "and adds error bars, which gains AP over many images and not visibly on one.",
    "On tiles NMS keeps the fragments at the tile borders, and mixnms joins them.",
    "Times are of one call, with a cold cache as after a forward pass.",
]

_DRAWN_FROM_SCORE = 0.01  # candidates below it are merged too, but would hide the image


@dataclass(frozen=True)
class DemoImage:
    """An image and a detector's candidates in it. `tiles` [N, 4] has each candidate's tile."""

    name: str
    pixels: Image.Image
    class_names: Mapping[int, str] | None
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    tiles: Tensor | None = None

    def run_nms(self) -> tuple[Tensor, Tensor, Tensor]:
        keep = batched_nms(self.boxes, self.scores, self.labels, IOU_THRESHOLD)
        keep = keep[self.scores[keep] >= SCORE_THRESHOLD]
        return self.boxes[keep], self.scores[keep], self.labels[keep]

    def run_merge(self) -> mixnms.Result:
        return mixnms.merge(
            self.boxes, self.scores, self.labels, tiles=self.tiles, score_threshold=SCORE_THRESHOLD
        )

    def draw_candidates(self, ax: Axes, layer: str = "candidates") -> None:
        """As boxes or as "ellipses", in their object's colour, on the faded image."""
        drawn = self.scores > _DRAWN_FROM_SCORE
        tiles = None if self.tiles is None else self.tiles[drawn]
        boxes, scores, labels = self.boxes[drawn], self.scores[drawn], self.labels[drawn]
        result = mixnms.merge(boxes, scores, labels, tiles=tiles, score_threshold=SCORE_THRESHOLD)
        faded = self.pixels.point(lambda value: 165 + value * 90 // 255)
        plotting.plot(boxes, result, image=faded, layers=[layer], ax=ax)

    def draw_nms(self, ax: Axes) -> None:
        plotting.draw_detections(ax, *self.run_nms(), self.class_names)
        plotting.set_view(ax, self.pixels)

    def draw_merged(self, ax: Axes, layers: Collection[str] = ("boxes", "errors")) -> None:
        result, names = self.run_merge(), self.class_names
        plotting.plot(
            self.boxes, result, image=self.pixels, class_names=names, layers=layers, ax=ax
        )


def load_demo_images() -> dict[str, tuple[DemoImage, DemoImage]]:
    """For each image, its candidates from one pass, and those from tiles and the full image."""
    files = Candidates.load(sample.CANDIDATES), Candidates.load(sample.TILED_CANDIDATES)

    def build_demo_image(image: ImageCandidates) -> DemoImage:
        name = str(image.image_id)
        pixels = read_photo(sample.DIRECTORY / f"{name}.jpg")
        arrays = image.boxes, image.scores, image.labels, image.tiles
        tensors = (torch.from_numpy(array) for array in arrays if array is not None)
        return DemoImage(name, pixels, files[0].class_names, *tensors)

    pairs = zip(*(map(build_demo_image, file) for file in files), strict=True)
    return {full.name: (full, tiled) for full, tiled in pairs}


def build_table(images: list[DemoImage]) -> TextTable:
    rows = []
    for image in images:
        functions = {"NMS": image.run_nms, "mixnms": image.run_merge}
        implementations = [Implementation(*item, [()]) for item in functions.items()]
        times = time_interleaved(implementations, [len(image.boxes)], rounds=1).values()
        counts = len(image.boxes), len(image.run_nms()[0]), len(image.run_merge())
        name = image.name if image.tiles is None else f"{image.name}, with tiles"
        milliseconds = (f"{time.cold_seconds * 1000:.2f}" for time in times)
        rows.append([name, *(f"{count:,}" for count in counts), *milliseconds])
    return TextTable(
        f"YOLOX-nano above score {SCORE_THRESHOLD}; NMS is torchvision's at IoU {IOU_THRESHOLD}",
        ["image", "candidates", "NMS boxes", "mixnms boxes", "NMS ms", "mixnms ms"],
        rows,
    )


def draw_comparison(pairs: list[tuple[DemoImage, DemoImage]]) -> Figure:
    """A row for each image: its candidates, both methods' boxes, and both methods' on tiles."""
    heights = [full.pixels.height / full.pixels.width for full, _ in pairs]
    figure = Figure(figsize=(16, 3.2 * sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(pairs), 5, height_ratios=heights, squeeze=False)
    for axes, (full, tiled) in zip(grid, pairs, strict=True):
        full.draw_candidates(axes[0])
        full.draw_nms(axes[1])
        full.draw_merged(axes[2])
        tiled.draw_nms(axes[3])
        tiled.draw_merged(axes[4], layers=["boxes"])
    titles = "Candidates", "NMS", "mixnms, with 90% error bars", "NMS on tiles", "mixnms on tiles"
    for ax, title in zip(grid[0], titles, strict=True):
        ax.set_title(title)
    return figure
