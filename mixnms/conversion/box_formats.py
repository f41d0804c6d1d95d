"""Convert between the caller's box formats and the raw layouts of `mixnms.formulas`.

Encoding adds the change from merging to each leader as the caller passed it. So an isolated box is
returned bit for bit, and angles and the order of corners stay the leader's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mixnms.arrays import Array, get_namespace, take_rows
from mixnms.formulas import TINY, inputs, rotated


@dataclass(frozen=True)
class BoxFormat:
    name: str
    columns: int
    shape: str
    encoding: tuple[float, float] | None
    """As in `formulas.inputs`, or None if backends cannot decode the format themselves."""
    to_raw: Callable[[Array], Array]
    from_raw: Callable[[Array, Array, Array], Array]
    """Takes the raw merged boxes, their raw leaders, and their leaders in this format."""


def decode_boxes(boxes: Array, box_format: BoxFormat) -> Array:
    if box_format.to_raw is _return_unchanged:
        return boxes
    with np.errstate(all="ignore"):  # invalid rows are reported later, with their cause
        return box_format.to_raw(boxes)


def encode_boxes(
    merged: Array, keep: Array, raw: Array, encoded: Array, box_format: BoxFormat
) -> Array:
    """Raw merged boxes in `box_format`. `keep` are their leaders' rows in `raw` and `encoded`."""
    if box_format.from_raw is _return_unchanged:
        return merged
    return box_format.from_raw(merged, take_rows(raw, keep), take_rows(encoded, keep))


def _join_columns(first: Array, second: Array) -> Array:
    return get_namespace(first).concatenate([first, second], axis=1)


def _split_columns(boxes: Array) -> tuple[Array, ...]:
    return tuple(boxes[:, column] for column in range(4))


def _sized_to_raw(encoding: tuple[float, float], boxes: Array) -> Array:
    return get_namespace(boxes).stack(inputs.decode_box(_split_columns(boxes), encoding), 1)


def _sized_from_raw(
    encoding: tuple[float, float], merged: Array, _: Array, encoded: Array
) -> Array:
    fields = inputs.encode_box(_split_columns(merged), _split_columns(encoded), encoding)
    return get_namespace(merged).stack(fields, 1)


def _return_unchanged(boxes: Array, *_: Array) -> Array:
    return boxes


def _make_sized_format(name: str, origin: float) -> BoxFormat:
    encoding = origin, 1.0
    to_raw, from_raw = partial(_sized_to_raw, encoding), partial(_sized_from_raw, encoding)
    return BoxFormat(name, 4, "axis_aligned", encoding, to_raw, from_raw)


def _cxcywhr_to_raw(boxes: Array) -> Array:
    xp, angle = get_namespace(boxes), boxes[:, 4:] * (math.pi / 180)
    return xp.concatenate([boxes[:, :4], xp.cos(angle), xp.sin(angle)], axis=1)


def cxcywhr_from_raw(
    merged: Array, leaders: Array, encoded: Array, arctan2: Callable[..., Array] | None = None
) -> Array:
    """`arctan2` replaces the library's, for runtimes that lack it."""
    arctan2 = arctan2 or get_namespace(merged).arctan2
    cos, sin, old_cos, old_sin = merged[:, 4:5], merged[:, 5:], leaders[:, 4:5], leaders[:, 5:]
    rotation = arctan2(sin * old_cos - cos * old_sin, cos * old_cos + sin * old_sin)
    return _join_columns(merged[:, :4], encoded[:, 4:] + rotation * (180 / math.pi))


def _corners_to_raw(boxes: Array) -> Array:
    xp = get_namespace(boxes)
    a, b, c, d = boxes[:, 0:2], boxes[:, 2:4], boxes[:, 4:6], boxes[:, 6:8]
    along, across = 0.5 * ((b - a) + (c - d)), 0.5 * ((d - a) + (c - b))
    width, height = xp.sqrt((along * along).sum(1)), xp.sqrt((across * across).sum(1))
    # The longer side gives the angle.
    perpendicular = xp.stack([across[:, 1], -across[:, 0]], 1)
    perpendicular = xp.where(
        (_cross_product(along, across) < 0)[:, None], -perpendicular, perpendicular
    )
    side = xp.where((width >= height)[:, None], along, perpendicular)
    length = xp.maximum(width, height)
    cos = xp.where(length > TINY, side[:, 0] / length.clip(min=TINY), 1.0)
    sin = xp.where(length > TINY, -side[:, 1] / length.clip(min=TINY), 0.0)
    # Corners out of order make the polygon self-intersect. A negative width marks it invalid.
    self_intersects = (((b - a) * (c - d)).sum(1) < 0) | (((d - a) * (c - b)).sum(1) < 0)
    sizes_and_axis = xp.stack([xp.where(self_intersects, -1 - width, width), height, cos, sin], 1)
    return _join_columns(0.25 * ((a + c) + (b + d)), sizes_and_axis)


def _cross_product(first: Array, second: Array) -> Array:
    return first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]


def _corners_from_raw(merged: Array, leaders: Array, encoded: Array) -> Array:
    x, y, width, height, cos, sin = (leaders[:, field, None] for field in range(6))
    new_x, new_y, new_width, new_height, new_cos, new_sin = (
        merged[:, field, None] for field in range(6)
    )
    dx, dy = encoded[:, 0::2] - x, encoded[:, 1::2] - y
    along, across = dx * cos - dy * sin, dx * sin + dy * cos
    width_ratio = new_width.clip(min=TINY) / width.clip(min=TINY)
    height_ratio = new_height.clip(min=TINY) / height.clip(min=TINY)
    move_x = (
        new_x - x + along * (width_ratio * new_cos - cos) + across * (height_ratio * new_sin - sin)
    )
    move_y = (
        new_y - y - along * (width_ratio * new_sin - sin) + across * (height_ratio * new_cos - cos)
    )
    return encoded + get_namespace(encoded).stack([move_x, move_y], 2).reshape(-1, 8)


RAW_FORMATS = {
    shape: BoxFormat(name, columns, shape, inputs.CORNERS, _return_unchanged, _return_unchanged)
    for shape, name, columns in (
        ("axis_aligned", "xyxy", 4),
        ("rotated", "raw", rotated.RAW_FIELDS),
    )
}
FORMATS = {
    box_format.name: box_format
    for box_format in (
        RAW_FORMATS["axis_aligned"],
        _make_sized_format("xywh", 0.0),
        _make_sized_format("cxcywh", 0.5),
        BoxFormat("cxcywhr", 5, "rotated", None, _cxcywhr_to_raw, cxcywhr_from_raw),
        BoxFormat("xyxyxyxy", 8, "rotated", None, _corners_to_raw, _corners_from_raw),
    )
}
