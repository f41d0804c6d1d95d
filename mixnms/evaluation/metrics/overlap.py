"""IoU of axis-aligned boxes, and the exact polygon IoU of rotated ones."""

import numpy as np
import shapely
from numba import njit

from mixnms.evaluation.files import geometry
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates


def find_overlaps(detections: Candidates, ground_truth: Annotations) -> tuple[np.ndarray, ...]:
    """The detection's row, the object's row and the IoU of each pair of one image and class.

    Pairs are sorted by both rows, and those with disjoint extents are omitted. Against a crowd
    region, IoU is the fraction of the detection that lies in it, as in COCO.
    """
    first, second = (
        (geometry.compute_extents(side.boxes), side.labels, side.offsets)
        for side in (detections, ground_truth)
    )
    rows, objects, ious = _find_intersecting_pairs(first, second, ground_truth.crowd)
    if geometry.is_rotated(ground_truth.boxes):
        boxes, object_boxes = detections.boxes[rows], ground_truth.boxes[objects]
        ious = compute_polygon_iou(boxes, object_boxes, ground_truth.crowd[objects])
    return rows, objects, ious


def compute_polygon_iou(
    boxes: np.ndarray, others: np.ndarray, crowd: np.ndarray | bool = False
) -> np.ndarray:
    """The IoU of each of [N, 5] rotated boxes with its row of `others`, or with their only row."""
    polygons = [shapely.polygons(geometry.compute_corners(side)) for side in (boxes, others)]
    areas, other_areas = geometry.compute_areas(boxes), geometry.compute_areas(others)
    # A box without area is not a valid polygon.
    valid = (areas > 0) & (other_areas > 0)
    first, second = (np.where(valid, side, shapely.Polygon()) for side in polygons)
    # Without a grid, GEOS returns an empty intersection for some polygons that almost coincide.
    intersection = shapely.area(shapely.intersection(first, second, grid_size=1e-7))
    unions = np.where(crowd, areas, areas + other_areas - intersection)
    return np.divide(intersection, unions, out=np.zeros(len(valid)), where=valid)


@njit(cache=True, nogil=True, inline="always")
def compute_pair_iou(
    boxes: np.ndarray, i: int, others: np.ndarray, j: int, crowd: bool = False
) -> float:
    """IoU of xyxy `boxes[i]` and `others[j]`. Against a crowd, the union is the first box alone."""
    width = min(boxes[i, 2], others[j, 2]) - max(boxes[i, 0], others[j, 0])
    height = min(boxes[i, 3], others[j, 3]) - max(boxes[i, 1], others[j, 1])
    if width <= 0 or height <= 0:
        return 0.0
    intersection = width * height
    area = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
    other_area = (others[j, 2] - others[j, 0]) * (others[j, 3] - others[j, 1])
    return intersection / (area if crowd else area + other_area - intersection)


@njit(cache=True, nogil=True)
def _find_intersecting_pairs(
    detections: tuple[np.ndarray, ...], ground_truth: tuple[np.ndarray, ...], crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    boxes, labels, offsets = detections
    object_boxes, object_labels, object_offsets = ground_truth
    rows, objects, ious = [], [], []
    for image in range(len(offsets) - 1):
        for i in range(offsets[image], offsets[image + 1]):
            for j in range(object_offsets[image], object_offsets[image + 1]):
                if labels[i] == object_labels[j]:
                    overlap = compute_pair_iou(boxes, i, object_boxes, j, crowd[j])
                    if overlap > 0:
                        rows.append(i)
                        objects.append(j)
                        ious.append(overlap)
    return np.array(rows), np.array(objects), np.array(ious)
