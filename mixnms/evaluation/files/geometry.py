"""The two box types of the evaluation: axis-aligned [N, 4] xyxy, and rotated [N, 5] cxcywhr.

An angle is in degrees, counter-clockwise on the screen, as in torchvision.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
import shapely
import torch
from numpy.typing import ArrayLike
from torchvision.ops import box_convert

from mixnms.evaluation.files.image_index import compute_image_indices

Bbox = Annotated[tuple[float, ...], msgspec.Meta(min_length=4, max_length=5)]


def is_rotated(boxes: np.ndarray) -> bool:
    return boxes.shape[1:] == (5,)


def get_box_format(boxes: np.ndarray) -> str:
    return "cxcywhr" if is_rotated(boxes) else "xyxy"


def convert_boxes(boxes: ArrayLike, input_format: str, output_format: str) -> np.ndarray:
    """torchvision's `box_convert` on arrays, in float64."""
    tensor = torch.from_numpy(np.array(boxes, np.float64))
    return box_convert(tensor, input_format, output_format).numpy()


def from_bboxes(bboxes: Sequence[Bbox]) -> np.ndarray:
    """From the `bbox` fields of COCO JSON, which are xywh, or cxcywhr if they have five numbers."""
    lengths = set(map(len, bboxes))
    if len(lengths) > 1:
        raise ValueError("has both axis-aligned boxes of four numbers and rotated boxes of five")
    boxes = np.array(bboxes, np.float64).reshape(-1, max(lengths, default=4))
    return boxes if is_rotated(boxes) else convert_boxes(boxes, "xywh", "xyxy")


def to_bboxes(boxes: np.ndarray) -> np.ndarray:
    """The inverse of `from_bboxes`, in float64. Columns 2 and 3 are the width and height."""
    return boxes.astype(np.float64) if is_rotated(boxes) else convert_boxes(boxes, "xyxy", "xywh")


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return to_bboxes(boxes)[:, 2:4].prod(axis=1)


def compute_corners(boxes: np.ndarray) -> np.ndarray:
    """[N, 4, 2], in order around each box."""
    if is_rotated(boxes):
        return convert_boxes(boxes, "cxcywhr", "xyxyxyxy").reshape(-1, 4, 2)
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def from_corners(corners: np.ndarray) -> np.ndarray:
    """The smallest rotated box around each of [N, 4, 2] corners."""
    envelopes = shapely.oriented_envelope(shapely.multipoints(corners))
    # Collinear corners give a line or a point, whose last vertex is then repeated.
    vertices = [shapely.get_coordinates(e).take([0, 1, 2], 0, mode="clip") for e in envelopes]
    first, second, third = np.reshape(vertices, (-1, 3, 2)).transpose(1, 0, 2)
    (dx, dy), heights = (second - first).T, np.hypot(*(third - second).T)
    angles = np.rad2deg(np.arctan2(-dy, dx))
    return np.column_stack([(first + third) / 2, np.hypot(dx, dy), heights, angles])


def compute_extents(boxes: np.ndarray) -> np.ndarray:
    """The axis-aligned box around each box, in float64."""
    if not is_rotated(boxes):
        return boxes.astype(np.float64)
    corners = compute_corners(boxes)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def check_boxes(boxes: np.ndarray, offsets: np.ndarray, image_ids: np.ndarray) -> None:
    """Raise ValueError for a box that is not finite or has a negative size."""
    valid = np.isfinite(boxes).all(axis=1) & (to_bboxes(boxes)[:, 2:4] >= 0).all(axis=1)
    if not valid.all():
        row = valid.argmin()
        raise ValueError(
            f"image {image_ids[compute_image_indices(offsets)[row]]} has the box "
            f"{boxes[row].tolist()} ({get_box_format(boxes)}), which is not finite or has a "
            "negative size"
        )
