"""Merging of boxes that have instance masks, for supervision and SAHI.

Mask overlap first partitions the candidates into instances. Only boxes of one instance can merge
or demote each other. An object that spans tiles gets the union of its fragments' masks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mixnms.api.pipeline import merge_image
from mixnms.api.tiles import merge_tiles
from mixnms.arrays import argsort_descending
from mixnms.class_table import ClassTable
from mixnms.conversion.call_config import CallConfig
from mixnms.conversion.inputs import read_image
from mixnms.result import Result

PixelBounds = tuple[int, ...]  # integer xyxy, with exclusive right and bottom edges

CONTAINED_IOA = 0.8
"""A mask or box is part of another if this fraction of its area lies in that one."""
FRAGMENT_IOA = 0.5
"""The same for masks from two tiles, where a border may have truncated either."""
AGREEING_BOX_IOU = 0.8
"""From this IoU on, a duplicate's box agrees with its leader's, however close their masks are."""
INTERIOR_MARGIN = 0.05
"""A box is not truncated if it is this fraction of the tile's size away from every border."""
BORDER_WIDTH = 4
"""For tiles that do not overlap, masks are compared within this many pixels of the border."""
_UNBOUNDED = (0, 0, 2**31, 2**31)


class MaskCrop(NamedTuple):
    """The pixels [H, W] of a mask's bounding rectangle, and that rectangle's top left corner."""

    pixels: np.ndarray
    x: int
    y: int

    @classmethod
    def from_dense(cls, mask: np.ndarray) -> MaskCrop:
        rows = np.flatnonzero(mask.any(axis=1))
        if not len(rows):
            return cls(mask[:0, :0], 0, 0)
        band = mask[rows[0] : rows[-1] + 1]
        left, right = np.flatnonzero(band.any(axis=0))[[0, -1]]
        return cls(band[:, left : right + 1], int(left), int(rows[0]))

    @property
    def bounds(self) -> PixelBounds:
        height, width = self.pixels.shape
        return self.x, self.y, self.x + width, self.y + height

    def get_region(self, bounds: PixelBounds) -> np.ndarray:
        """Return a view of the pixels inside `bounds`."""
        left, top, right, bottom = (
            max(edge - origin, 0) for edge, origin in zip(bounds, 2 * [self.x, self.y], strict=True)
        )
        return self.pixels[top:bottom, left:right]


class _MaskedBoxes(NamedTuple):
    boxes: np.ndarray  # [N, 4] xyxy
    tiles: np.ndarray  # [N, 4] xyxy
    order: list[int]  # row indices by descending score
    read_mask: Callable[[int], MaskCrop]


def merge_instances(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray | None,
    read_mask: Callable[[int], MaskCrop] | None,
    tiles: np.ndarray | None,
    image_size: tuple[int, int] | None,
    config: CallConfig,
) -> tuple[Result[np.ndarray], dict[int, MaskCrop]]:
    """Return the result of `mixnms.merge`, and the stitched masks by output index.

    Args:
        boxes: [N, 4] xyxy, or the corners [N, 8] of rotated boxes.
        read_mask: Decodes the mask of a row, or None if there are no masks. Only the most recently
            used masks are kept in memory.
    """
    if read_mask is None:
        if tiles is None:
            return merge_image(boxes, scores, labels, config), {}
        return merge_tiles(boxes, scores, labels, tiles, image_size, config), {}

    label_ids = read_image(boxes, scores, labels, config, on_host=True)[0].labels
    candidates = _MaskedBoxes(
        compute_hulls(boxes),
        np.broadcast_to(_UNBOUNDED, (len(boxes), 4)) if tiles is None else tiles,
        argsort_descending(scores).tolist(),
        lru_cache(maxsize=256)(read_mask),
    )
    kernel_config, table = config.kernel_config, config.kernel_config.class_table
    instance_ids, box_rows = _assign_instances(
        candidates, table.compute_groups(label_ids), kernel_config.object_iou_threshold
    )

    # Each row becomes its own label, with its class's threshold and calibration, and its instance
    # as its group.
    rows, values = np.arange(len(boxes)), table.values[np.append(table.find_rows(label_ids), -1)]
    row_table = ClassTable(rows, instance_ids, values, joins_classes=True)
    config = replace(
        config, score_threshold=0.0, kernel_config=replace(kernel_config, class_table=row_table)
    )
    tiles = None if tiles is None else tiles[box_rows]
    result, _ = merge_instances(boxes[box_rows], scores, rows, None, tiles, image_size, config)
    result.labels = (label_ids if labels is None else labels)[result.keep]
    return result, {} if tiles is None else _stitch_masks(candidates, result)


def compute_hulls(boxes: np.ndarray) -> np.ndarray:
    """Return the axis-aligned xyxy hull of each box, which is xyxy or four corners."""
    if boxes.shape[1] == 4:
        return boxes
    x, y = boxes[:, 0::2], boxes[:, 1::2]
    return np.column_stack([x.min(1), y.min(1), x.max(1), y.max(1)])


def _assign_instances(
    candidates: _MaskedBoxes, groups: np.ndarray, object_iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's instance id [N], and the row [N] whose box represents it in the merge.

    By descending score, a candidate joins the leader whose mask it duplicates, or becomes a leader.
    A duplicate whose box disagrees with the leader's more than its mask does gets the leader's box.
    """
    import shapely  # only needed with masks

    boxes, tiles, order, read_mask = candidates
    padding = BORDER_WIDTH * np.array([-1, -1, 1, 1])
    rectangles = shapely.box(*np.nan_to_num(boxes + padding).T)
    spatial_index = shapely.STRtree(rectangles)
    gaps = np.minimum(boxes[:, :2] - tiles[:, :2], tiles[:, 2:] - boxes[:, 2:])
    is_interior = (gaps > INTERIOR_MARGIN * (tiles[:, 2:] - tiles[:, :2])).all(axis=1).tolist()
    tile_bounds, ranks = tiles.astype(int), np.argsort(order)

    leader_rows, box_rows = np.arange(len(boxes)), np.arange(len(boxes))
    nearby_leaders: dict[int, list[int]] = defaultdict(list)
    conflicts: dict[int, set[int]] = defaultdict(set)
    links = []
    for row in order:
        duplicates, compatible, conflicting = [], [], []
        for leader in nearby_leaders.pop(row, ()):
            bounds = tile_bounds[row].tolist(), tile_bounds[leader].tolist()
            is_comparable = bounds[0] == bounds[1] or (is_interior[row] and is_interior[leader])
            region = _UNBOUNDED if is_comparable else _intersect_bounds(*bounds)
            iou, ioa = _compare_masks(read_mask(row), read_mask(leader), region)
            if is_comparable and iou > object_iou_threshold:
                duplicates.append((iou, leader))
            elif ioa >= (CONTAINED_IOA if is_comparable else FRAGMENT_IOA):
                compatible.append((iou, row, leader))
            else:
                conflicting.append(leader)
        if duplicates:
            iou, leader_rows[row] = max(duplicates)
            if _compare_boxes(boxes[row], boxes[leader_rows[row]])[0] < min(iou, AGREEING_BOX_IOU):
                box_rows[row] = leader_rows[row]
            continue
        links += compatible
        for leader in conflicting:
            conflicts[row].add(leader)
            conflicts[leader].add(row)
        for neighbor in spatial_index.query(rectangles[row]).tolist():
            if ranks[neighbor] > ranks[row] and groups[neighbor] == groups[row]:
                nearby_leaders[neighbor].append(row)
    return _connect_leaders(len(boxes), links, conflicts)[leader_rows], box_rows


def _connect_leaders(
    row_count: int, links: list[tuple[float, int, int]], conflicts: dict[int, set[int]]
) -> np.ndarray:
    """Return component ids [N]. Links apply by descending IoU, unless they join a conflict."""
    component_ids = np.arange(row_count)
    members = {row: {row} for _, *rows in links for row in rows}
    for _, *rows in sorted(links, reverse=True):
        small, large = sorted(component_ids[rows].tolist(), key=lambda index: len(members[index]))
        if small != large and all(members[large].isdisjoint(conflicts[r]) for r in members[small]):
            members[large] |= members[small]
            component_ids[list(members[small])] = large
    return component_ids


def _compare_masks(first: MaskCrop, second: MaskCrop, region: PixelBounds) -> tuple[float, float]:
    """Return the IoU in `region`, and the intersection over the smaller area.

    If either mask is empty there, they are 0 and 1, which leaves the decision to the boxes.
    """
    for axis in (0, 1):
        if region[axis + 2] - region[axis] < BORDER_WIDTH:
            first, second = (_project_onto_border(crop, region, axis) for crop in (first, second))
            region = (0, region[1], 1, region[3]) if axis == 0 else (region[0], 0, region[2], 1)
    areas = [np.count_nonzero(crop.get_region(region)) for crop in (first, second)]
    if not min(areas):
        return 0.0, 1.0
    common = _intersect_bounds(region, _intersect_bounds(first.bounds, second.bounds))
    overlap = np.count_nonzero(np.logical_and(first.get_region(common), second.get_region(common)))
    return overlap / (sum(areas) - overlap), overlap / min(areas)


def _compare_boxes(box: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return the IoU and the intersection over `box`. Sides gain a pixel, so no area is zero."""
    intersection, area, other_area = (
        max(right - left + 1, 1e-9) * max(bottom - top + 1, 1e-9)
        for left, top, right, bottom in (_intersect_bounds(tuple(box), tuple(other)), box, other)
    )
    return intersection / (area + other_area - intersection), intersection / area


def _project_onto_border(crop: MaskCrop, border: PixelBounds, axis: int) -> MaskCrop:
    """Reduce the pixels near `border` to a column at x = 0 (axis 0) or a row at y = 0 (axis 1)."""
    strip = list(_UNBOUNDED)
    strip[axis], strip[axis + 2] = border[axis] - BORDER_WIDTH, border[axis + 2] + BORDER_WIDTH
    pixels = crop.get_region(tuple(strip)).max(axis=1 - axis, keepdims=True, initial=False)
    return MaskCrop(pixels, 0, crop.y) if axis == 0 else MaskCrop(pixels, crop.x, 0)


def _stitch_masks(candidates: _MaskedBoxes, result: Result[np.ndarray]) -> dict[int, MaskCrop]:
    """Unite each output's fragments. Of those that cover one part, only the best is used."""
    assert result.assignment is not None
    output_boxes = compute_hulls(result.boxes)
    fragment_rows = [[leader] for leader in result.keep.tolist()]
    for row in candidates.order:
        if (output := result.assignment[row]) < 0 or row == fragment_rows[output][0]:
            continue
        box, output_box = candidates.boxes[row], output_boxes[output]
        tiles = candidates.tiles[fragment_rows[output]]
        is_covered = _any_contains(tiles, output_box) or _any_contains(tiles, box)
        if not is_covered and _compare_boxes(box, output_box)[1] >= CONTAINED_IOA:
            fragment_rows[output].append(row)
    return {
        output: _unite_masks(list(map(candidates.read_mask, rows)))
        for output, rows in enumerate(fragment_rows)
        if len(rows) > 1
    }


def _unite_masks(crops: Sequence[MaskCrop]) -> MaskCrop:
    crops = [crop for crop in crops if crop.pixels.size] or crops
    bounds = np.array([crop.bounds for crop in crops])
    (left, top), (right, bottom) = bounds[:, :2].min(0).tolist(), bounds[:, 2:].max(0).tolist()
    union = MaskCrop(np.zeros((bottom - top, right - left), bool), left, top)
    for crop in crops:
        union.get_region(crop.bounds)[crop.pixels != 0] = True
    return union


def _intersect_bounds(a: PixelBounds, b: PixelBounds) -> PixelBounds:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def _any_contains(tiles: np.ndarray, box: np.ndarray) -> bool:
    return bool(((tiles[:, :2] <= box[:2]) & (box[2:] <= tiles[:, 2:])).all(axis=1).any())
