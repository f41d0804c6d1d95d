"""`merge(..., tiles=)`: complete the boxes that tiles cut, then merge as usual.

Fragments are completed on the host for every backend, as slicers return their boxes there.
"""

import math
from typing import Any

from numpy import ndarray

from mixnms import backends
from mixnms.arrays import to_array
from mixnms.backends import BackendOutput, Batch, InvalidRowsError
from mixnms.conversion.box_formats import decode_boxes, encode_boxes
from mixnms.conversion.call_config import CallConfig
from mixnms.conversion.inputs import UserInput, read_image
from mixnms.conversion.outputs import build_result
from mixnms.conversion.validation import run_validated
from mixnms.formulas import fragments
from mixnms.formulas.binding import SHAPES
from mixnms.result import Result

MAX_OUTSIDE_FRACTION = 0.1
"""Of the boxes. A few may be outside their tile, in the detector's padding."""

_UNBOUNDED = -math.inf, -math.inf, math.inf, math.inf


def merge_tiles(
    boxes: UserInput,
    scores: UserInput,
    labels: UserInput,
    tiles: UserInput,
    image_size: UserInput,
    config: CallConfig,
) -> Result[Any]:
    if tiles is None:
        raise ValueError("image_size is only for tiles; it does not clip boxes")
    batch, spec, _ = read_image(boxes, scores, labels, config, on_host=True)
    tiles, count = to_array(tiles), len(batch.scores)
    if tiles.shape != (count, 4) and (count or tiles.size):
        raise ValueError(
            f"tiles must have shape [{count}, 4], the xyxy tile of each box, "
            f"got {list(tiles.shape)}"
        )
    batch.tiles = tiles.astype(batch.boxes.dtype, copy=False)
    image = _UNBOUNDED if image_size is None else (0.0, 0.0, *_read_image_size(image_size))
    backend = config.raw.get_backend(True, spec.device, spec.narrow_score_dtype)

    def merge_fragments(batch: Batch[ndarray]) -> BackendOutput[ndarray]:
        raw, kernel_config = decode_boxes(batch.boxes, config.box_format), config.kernel_config
        assert batch.tiles is not None
        groups = kernel_config.class_table.compute_groups(batch.labels)
        try:
            boxes, scores, outside_count, is_clipped = backends.numba.wrappers.complete_fragments(
                raw, batch.scores, groups, batch.tiles, image, kernel_config
            )
        except InvalidRowsError:
            _check_tiles(batch.tiles)
            raise
        if is_clipped:
            _check_image_size(image[2:], batch.tiles)
        if outside_count > MAX_OUTSIDE_FRACTION * len(scores):
            raise _make_coordinates_error(raw, batch.tiles, image, kernel_config.shape)
        output = backend.merge(Batch(boxes, scores, batch.labels))
        output.boxes = encode_boxes(output.boxes, output.keep, raw, batch.boxes, config.box_format)
        return output

    return build_result(run_validated(merge_fragments, batch, config), spec)


def _read_image_size(image_size: UserInput) -> tuple[float, float]:
    """Without NumPy, whose calls take longer than stitching a few boxes."""
    try:
        width, height = map(float, image_size)
    except (TypeError, ValueError):
        width = height = 0.0
    if not (width > 0 and height > 0):
        raise ValueError(f"image_size must be (width, height), got {image_size!r}")
    return width, height


def _check_tiles(tiles: ndarray) -> None:
    if not (is_valid := fragments.is_tile(tuple(tiles.T))).all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"tiles: row {row} {tuple(tiles[row].tolist())} is not an xyxy rectangle with "
            "x1 < x2 and y1 < y2"
        ) from None


def _check_image_size(size: tuple[float, ...], tiles: ndarray) -> None:
    x1, y1, x2, y2 = tiles.max(0)
    width, height = map(tiles.dtype.type, size)
    is_swapped = (x2 > width or y2 > height) and x2 <= height and y2 <= width
    if is_swapped or x1 >= width or y1 >= height:
        raise ValueError(
            f"tiles extend to ({x2:g}, {y2:g}), outside image_size ({width:g}, {height:g}): "
            "is that (width, height)?"
        )


def _make_coordinates_error(
    raw: ndarray, tiles: ndarray, image: tuple[float, ...], shape_name: str
) -> ValueError:
    shape = SHAPES[shape_name]
    bounds = shape.compute_bounds(tuple(raw.T), shape.TILE_SHRINK_FACTOR)
    row = fragments.is_intersecting(bounds, fragments.intersect(tuple(tiles.T), image)).argmin()
    return ValueError(
        f"boxes: row {row} lies outside its tile. tiles must be xyxy, and boxes in the whole "
        "image's coordinates: add each tile's top left corner to its boxes"
    )
