"""Random objects, and the fragments that a detector on tiles returns for them."""

from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

from tests.support.tile_reference import compute_iou

OBJECT_TYPES = "small", "large", "long", "slanted", "rotated"
MIN_GAP = 0.016
"""Between two disjoint objects, in tile sizes. Closer ones count as touching across a border."""


class TiledImage(NamedTuple):
    objects: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    tiles: np.ndarray
    object_indices: np.ndarray
    """Of each box. A false box has -1."""


def make_polygon(x, y, width, height, degrees):
    axis_aligned = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(axis_aligned, -degrees)


def _enclose_polygon(polygon, degrees):
    """The cxcywhr box at this angle around a polygon."""
    x1, y1, x2, y2 = affinity.rotate(polygon, degrees, (0, 0)).bounds
    centre = affinity.rotate(shapely.Point((x1 + x2) / 2, (y1 + y2) / 2), -degrees, (0, 0))
    return centre.x, centre.y, x2 - x1, y2 - y1, degrees


def _make_grid(size, side, step, with_frame, is_ragged=(False, False)):
    """Along a ragged axis the last tile is cut short, and otherwise moved back into the image."""
    xs, ys = (
        np.arange(0, length - (side - step), step).clip(0, length if ragged else length - side)
        for length, ragged in zip(size, is_ragged, strict=True)
    )
    tiles = [[x, y, min(x + side, size[0]), min(y + side, size[1])] for y in ys for x in xs]
    return np.array(tiles + [[0, 0, *size]] * with_frame, float)


def _sample_object(rng, object_type, side, size):
    length, thickness = rng.uniform(0.3 * side, size.max()), side * rng.uniform(0.01, 0.06)
    if object_type == "small":
        shape = *side * rng.uniform(0.01, 0.06, 2), 0
    elif object_type == "large":
        shape = *side * rng.uniform(0.2, 3, 2), 0
    elif object_type == "long":
        shape = length, thickness, rng.choice([0, 90])
    elif object_type == "slanted":
        shape = length, thickness, rng.choice([rng.uniform(-5, 5), rng.uniform(-90, 90)])
    else:
        length *= rng.choice([0.1, 0.3, 1])
        shape = length, rng.choice([thickness, 0.5 * length]), rng.uniform(-180, 180)
    return *rng.uniform(0, size), *shape


def make_disjoint_objects(seed, object_type, with_frame):
    """Exact fragments of objects of one type and of small ones, on a random grid of tiles."""
    rng = np.random.default_rng(seed)
    side = int(rng.choice([100, 416, 640, 1024]))
    step = side - int(rng.choice([0, 0, 1, 0.01 * side, 0.03 * side, 0.2 * side, 0.6 * side]))
    size = (side + step * rng.uniform([0.1, 0], [rng.choice([3, 12]), 4])).astype(int)
    tiles = _make_grid(size, side, step, with_frame, rng.random(2) < 0.5)
    image, tile_polygons = shapely.box(0, 0, *size), shapely.box(*tiles.T)
    is_rotated, outlines, objects, rows = object_type == "rotated", [], [], []
    for attempt in range(60):
        box = _sample_object(rng, object_type if attempt < 40 else "small", side, size)
        polygon = make_polygon(*box)
        outline = polygon if is_rotated else polygon.envelope
        if not image.contains(outline) or shapely.dwithin(outline, outlines, MIN_GAP * side).any():
            continue
        parts = shapely.intersection(polygon, tile_polygons)
        for index in np.flatnonzero(shapely.area(parts) > 1e-6 * side**2):
            fragment = _enclose_polygon(parts[index], box[4]) if is_rotated else parts[index].bounds
            rows.append((fragment, tiles[index], len(objects)))
        outlines.append(outline)
        objects.append(box if is_rotated else polygon.bounds)
    boxes, tiles, indices = (np.array(column) for column in zip(*rows, strict=True))
    order, scores = rng.permutation(len(rows)), rng.uniform(0.5, 0.95, len(rows))
    return TiledImage(np.array(objects), boxes[order], scores, tiles[order], indices[order])


def make_crowded_objects(seed, with_frame, step=400, noise=0.01, copies=1, attempts=40):
    """Objects that touch or overlap up to IoU 0.3, on tiles of 500.

    Each fragment has `copies` boxes above 0.5, whose edges have a std of `noise` times their size.
    60 false boxes score 0.001 to 0.05, and many of them touch a border.
    """
    rng, size, objects = np.random.default_rng(seed), np.array([500 + 2 * step, 500 + step]), []
    for _ in range(attempts):
        sides = np.exp(rng.uniform(np.log(20), np.log(400), 2))
        corner = rng.uniform(0, size - sides)
        if objects and rng.random() < 0.3:
            neighbour, axis = rng.choice(objects), rng.integers(2)
            corner = neighbour[:2] + rng.uniform(-0.3, 0.3, 2) * sides
            corner[axis] = neighbour[2 + axis]
        box = np.append(corner, corner + sides)
        is_in_image = (box[:2] >= 0).all() and (box[2:] <= size).all()
        if is_in_image and all(compute_iou(box, other) <= 0.3 for other in objects):
            objects.append(box)
    objects, grid = np.array(objects), _make_grid(size, 500, step, with_frame)
    low, high = np.tile(grid[:, :2], 2), np.tile(grid[:, 2:], 2)
    fragments = objects[:, None].clip(low, high)
    sizes = np.tile(fragments[..., 2:] - fragments[..., :2], 2)
    rows = indices, tile_indices = np.repeat((sizes > 2).all(-1).nonzero(), copies, 1)
    boxes = rng.normal(fragments[tuple(rows)], noise * sizes[tuple(rows)])
    false_tiles = rng.integers(len(grid), size=60)
    centres, radii = rng.uniform(0, 1, (60, 2)), rng.uniform(0.02, 0.4, (60, 2))
    relative_boxes = np.hstack([centres - radii, centres + radii])
    false_boxes = low[false_tiles] + relative_boxes * (high - low)[false_tiles]
    tile_indices = np.append(tile_indices, false_tiles)
    boxes = np.vstack([boxes, false_boxes]).clip(low[tile_indices], high[tile_indices])
    scores = np.append(rng.uniform(0.5, 0.95, len(indices)), rng.uniform(0.001, 0.05, 60))
    return TiledImage(objects, boxes, scores, grid[tile_indices], np.append(indices, [-1] * 60))
