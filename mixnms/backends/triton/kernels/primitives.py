"""The functions that formulas call as `xp`, and access to the workspace's tables."""

from typing import Any

import triton.language as tl

from mixnms.backends.triton.workspace import BLOCK, Rows, Workspace
from mixnms.formulas import Value, Values

# `bind_kernels` replaces these.
_UNBOUND: Any = None
shape = gaussian = metric = RAW_FIELDS = FIELDS = MOMENTS = _UNBOUND


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return tl.where(condition, if_true, if_false)


def minimum(value: Value, limit: Value) -> Value:
    """`tl.where` keeps a literal in the precision of `value`. `tl.minimum` makes it float32."""
    return tl.minimum(value, tl.where(True, limit, value))


def maximum(value: Value, limit: Value) -> Value:
    return tl.maximum(value, tl.where(True, limit, value))


def sqrt(value: Value) -> Value:
    return tl.sqrt_rn(value) if value.dtype == tl.float32 else tl.sqrt(value)


def log(value: Value) -> Value:
    return tl.log(value)


def exp(value: Value) -> Value:
    return tl.exp(value)


def power(value: Value, exponent: tl.constexpr) -> Value:
    return 1.0 + 0.0 * value if exponent == 0 else power(value, exponent - 1) * value


def divide_exactly(dividend: Value, divisor: Value) -> Value:
    """Triton's `/` on float32 may be two units off in the last place."""
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


def get_range(ws: Workspace, table: Rows, rows: tl.constexpr) -> Values:
    """The image's first slot, and the start, stop and step of this program's loop over rows."""
    first = tl.program_id(1) * ws.capacity
    stop = first + tl.load(table.counts[0] + tl.program_id(1))
    return first, first + tl.program_id(0) * rows, stop, tl.num_programs(0) * rows


def get_rows(start: Value, stop: Value, count: tl.constexpr) -> Values:
    """[count, 1] slots and their valid mask. Slots from `stop` on repeat the last valid one."""
    slots = start + tl.arange(0, count)[:, None]
    return tl.minimum(slots, stop - 1), slots < stop


def get_columns(block: Value, count: tl.constexpr) -> Value:
    return block * count + tl.arange(0, count)[None, :]


def load_strided(pointer: Value, stride: Value, count: tl.constexpr) -> Value:
    return [tl.load(pointer + stride * field) for field in tl.tuple(range(count))]


def store_strided(pointer: Value, stride: Value, values: Values, mask: Value) -> None:
    for field in tl.static_range(len(values)):
        tl.store(pointer + field * stride, values[field], mask)


def load_fields(table: Value, slots: Value, count: tl.constexpr) -> Values:
    return load_strided(table + (slots // BLOCK * (count - 1) * BLOCK + slots), BLOCK, count)


def store_fields(table: Value, slots: Value, values: Values, mask: Value) -> None:
    store_strided(table + slots // BLOCK * (len(values) - 1) * BLOCK + slots, BLOCK, values, mask)


def store_rows(table: Rows, slots: Value, box: Value, values: Values, mask: Value) -> None:
    """`values` are the score, index, source and group."""
    store_fields(table.boxes, slots, box, mask)
    for field in tl.static_range(4):
        tl.store(table[1 + field] + slots, values[field], mask)


def select_fields(condition: Value, if_true: Values, if_false: Values) -> Value:
    return [tl.where(condition, if_true[i], if_false[i]) for i in tl.tuple(range(len(if_true)))]


def rank_before(table: Rows, others: Value, rows: Value) -> Value:
    """The order of seeding."""
    score, other_score = tl.load(table.scores + rows), tl.load(table.scores + others)
    wins_tie = tl.load(table.indices + others) < tl.load(table.indices + rows)
    return (other_score > score) | (other_score == score) & wins_tie
