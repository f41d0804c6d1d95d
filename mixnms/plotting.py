"""Draw a merge: the candidates, their Gaussians, and the merged boxes with error bars."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patheffects import withStroke
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import box_convert

from mixnms.checks import check_choice
from mixnms.conversion.box_formats import FORMATS
from mixnms.result import Result

LAYERS = ("candidates", "ellipses", "boxes", "errors")

_ERROR_BAR_STDS = 1.645  # 90% of a normal distribution
_PALETTE = np.delete(colormaps["tab10"](np.arange(10)), 7, axis=0)  # grey means "in no output"
_UNASSIGNED = to_rgba("0.5")
_CANDIDATE_STYLE = {"linewidth": 0.8, "alpha": 0.65}
_HALO = [withStroke(linewidth=3.2, foreground="white")]


def plot(
    boxes: Tensor | np.ndarray,
    result: Result,
    *,
    image: Image | np.ndarray | None = None,
    box_format: str = "xyxy",
    class_names: Mapping[int, str] | Sequence[str] | None = None,
    layers: Collection[str] = LAYERS,
    ax: Axes | None = None,
) -> Axes:
    """Draw what `mixnms.merge` made of `boxes`, and return the Matplotlib axes.

    Each output and its members have one colour. Candidates that are in no output are grey, as are
    all those of `merge_dense`, which gives no assignment.

    Args:
        boxes: the candidates that were merged, as a tensor or an array.
        result: what the merge returned.
        image: the image to draw on, as `imshow` takes it: [H, W, 3] RGB, or a Pillow image.
        box_format: the format given to the merge, axis-aligned or rotated.
        class_names: the name of each label, for the captions.
        layers: any of "candidates", "ellipses" (each candidate's Gaussian, at the contour that
            touches its box), "boxes" (the merged ones) and "errors" (a bar of ±1.645 standard
            deviations across each merged edge).
        ax: where to draw. By default a new figure.
    """
    if unknown := sorted(set(layers) - set(LAYERS)):
        raise ValueError(f"unknown layers {unknown}: expected a list of some of {list(LAYERS)}")
    candidates = _compute_corners(boxes, box_format)
    merged = _compute_corners(result.boxes, box_format)
    rows = _get_assignment(result, len(candidates))
    grey_first = np.argsort(rows >= 0, kind="stable")  # so that they hide no member
    candidates, colours = candidates[grey_first], _get_colours(rows[grey_first])

    if ax is None:
        from matplotlib import pyplot  # only here: it starts a GUI, which a server may not want

        ax = pyplot.figure().add_subplot()
    if "candidates" in layers:
        _draw_outlines(ax, candidates, colours, **_CANDIDATE_STYLE)
    if "ellipses" in layers:
        _draw_outlines(ax, _compute_ellipses(candidates), colours, **_CANDIDATE_STYLE)
    if "boxes" in layers:
        draw_detections(ax, result.boxes, result.scores, result.labels, class_names, box_format)
    if "errors" in layers:
        bars = _compute_error_bars(merged, _to_float64(result.std))
        bar_colours = _get_colours(np.arange(len(merged)).repeat(4))
        ax.add_collection(LineCollection(list(bars), colors=bar_colours, path_effects=_HALO))
    set_view(ax, image)
    return ax


def draw_detections(
    ax: Axes,
    boxes: Tensor | np.ndarray,
    scores: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    class_names: Mapping[int, str] | Sequence[str] | None = None,
    box_format: str = "xyxy",
) -> None:
    """Draw final boxes, from any post-processor, each with its class and score."""
    corners = _compute_corners(boxes, box_format)
    colours = _get_colours(np.arange(len(corners)))
    _draw_outlines(ax, corners, colours, linewidth=1.8, path_effects=_HALO)
    captioned = zip(corners, scores.tolist(), labels, colours, strict=True)
    for box, score, label, colour in reversed(list(captioned)):  # the best caption ends on top
        name = (
            label
            if isinstance(label, str)
            else ""
            if class_names is None
            else class_names[int(label)]
        )
        x, y = box[box.sum(axis=1).argmin()]
        background = {"facecolor": colour, "edgecolor": "none", "pad": 1.5}
        ax.annotate(
            f"{name} {score:.2f}".lstrip(),
            (x, y),
            xytext=(2, -2),  # inside the box, so that the image's border does not clip it
            textcoords="offset points",
            annotation_clip=False,
            color="white",
            size=8,
            va="top",
            bbox=background,
            clip_on=True,
            parse_math=False,
        )


def _get_colours(rows: np.ndarray) -> np.ndarray:
    """The RGBA colour of each output row; grey for -1."""
    return np.where(rows[:, None] < 0, _UNASSIGNED, _PALETTE[rows % len(_PALETTE)])


def set_view(ax: Axes, image: Image | np.ndarray | None = None) -> None:
    """Show the image behind what was drawn, or else fit the view to it, with y downwards."""
    if image is None:
        ax.autoscale_view()
        ax.set_aspect("equal")
        ax.yaxis.set_inverted(True)
        return
    height, width = np.asarray(image).shape[:2]
    ax.imshow(image, extent=(0, width, height, 0))
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()


def _to_float64(values: Tensor | np.ndarray) -> np.ndarray:
    """A float64 copy, from any device and precision."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    return np.array(values, np.float64)


def _get_assignment(result: Result, candidate_count: int) -> np.ndarray:
    if result.assignment is None:
        return np.full(candidate_count, -1)
    if len(result.assignment) != candidate_count:
        raise ValueError(
            f"result was merged from {len(result.assignment)} boxes, but boxes has "
            f"{candidate_count}: pass the candidates that were given to the merge"
        )
    return _to_float64(result.assignment).astype(int)


def _compute_corners(boxes: Tensor | np.ndarray, box_format: str) -> np.ndarray:
    """[N, 4, 2]: top left, top right, bottom right and bottom left, along the box's own axes."""
    check_choice("box_format", box_format, FORMATS)
    rows = torch.from_numpy(_to_float64(boxes))
    if FORMATS[box_format].shape == "rotated":
        return box_convert(rows.flatten(1), box_format, "xyxyxyxy").numpy().reshape(-1, 4, 2)
    return box_convert(rows, box_format, "xyxy").numpy()[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def _compute_ellipses(corners: np.ndarray) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    half_axes = (corners[:, [1, 3]] - corners[:, :1]) / 2
    return corners.mean(axis=1, keepdims=True) + circle @ half_axes


def _compute_error_bars(corners: np.ndarray, std: np.ndarray) -> np.ndarray:
    """[4K, 2, 2]: a segment across the middle of each left, top, right and bottom edge."""
    middles = (np.roll(corners, 1, axis=1) + corners) / 2
    outward = middles - corners.mean(axis=1, keepdims=True)
    length = np.linalg.norm(outward, axis=2, keepdims=True)
    direction = np.divide(outward, length, out=np.zeros_like(outward), where=length > 0)
    half_bars = _ERROR_BAR_STDS * std[..., None] * direction
    return np.stack([middles - half_bars, middles + half_bars], axis=2).reshape(-1, 2, 2)


def _draw_outlines(ax: Axes, shapes: np.ndarray, colours: np.ndarray, **style: Any) -> None:
    ax.add_collection(PolyCollection(list(shapes), facecolors="none", edgecolors=colours, **style))
