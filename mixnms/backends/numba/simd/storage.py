"""Tables, and the other operations on memory and bits that Numba lacks.

A table holds rows of a fixed number of floats, stored so that a *block* of `LANES` rows loads as
one tuple of vectors. `get` and `put` move a row, and `load` and `store` a block. A shorter tuple
writes the first fields. NUMBA_BOUNDSCHECK covers all four.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from mixnms.backends.numba.simd.internals import Context, check_bounds, get_item_pointer
from mixnms.backends.numba.simd.lanes import LANES, Lanes, convert_value

WORD = ir.IntType(64)
intp, UniTuple = types.intp, types.UniTuple

signed: Callable[..., int] = np.intp  # type: ignore[assignment]
unsigned: Callable[..., int] = np.uintp  # type: ignore[assignment]
"""Casts for indices. With an unsigned one, Numba omits its test for a negative index."""


class OperationCall(NamedTuple):
    """The call of an `operation` for which code is being emitted."""

    context: Context
    builder: ir.IRBuilder
    signature: Any
    values: Sequence[ir.Value]


def operation(infer_signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that emits the code of an `OperationCall`, so that kernels can call it.

    `infer_signature` takes a typing context and the types of the arguments that kernels pass.
    """

    def create_intrinsic(emit: Callable[[OperationCall], ir.Value | None]) -> Any:
        def infer_type(*argument_types: types.Type) -> tuple[Any, Callable[..., Any]]:
            return infer_signature(*argument_types), lambda *call: emit(OperationCall(*call))

        infer_type.__name__, infer_type.__dict__["__wrapped__"] = emit.__name__, infer_signature
        return intrinsic(prefer_literal=True)(infer_type)

    return create_intrinsic


class Table(types.Type):
    def __init__(self, dtype: types.Type, fields: int) -> None:
        self.dtype, self.fields = dtype, fields
        super().__init__(f"Table({dtype}, {fields})")


@register_model(Table)
class _TableModel(models.StructModel):
    def __init__(self, manager: object, table: Table) -> None:
        members = [("data", types.CPointer(table.dtype)), ("blocks", intp)]
        super().__init__(manager, table, members)


def make_table(call: OperationCall, address: ir.Value, blocks: ir.Value) -> ir.Value:
    table, builder = call.context.get_constant_undef(call.signature.return_type), call.builder
    table = builder.insert_value(table, builder.inttoptr(address, table.type.elements[0]), 0)
    return builder.insert_value(table, blocks, 1)


@operation(
    lambda _, address, blocks, fields, dtype: Table(dtype.dtype, fields.literal_value)(
        intp, intp, fields, dtype
    )
)
def table_at(call: OperationCall) -> ir.Value:
    """A table over existing memory."""
    return make_table(call, *call.values[:2])


def _get_field_pointers(call: OperationCall, is_block: bool) -> list[ir.Value]:
    """Pointers to the fields of a row or a block. The call's arguments begin with a table."""
    context, builder, signature, (table, block, *_) = call
    table_type, lane = signature.args[0], WORD(0)
    if not is_block:
        block, lane = builder.udiv(block, WORD(LANES)), builder.urem(block, WORD(LANES))
    if context.enable_boundscheck:
        check_bounds(context, builder, block, builder.extract_value(table, 1))
    first = builder.add(builder.mul(block, WORD(LANES * table_type.fields)), lane)
    start = builder.gep(builder.extract_value(table, 0), [first])
    field_type = context.get_value_type(Lanes(table_type.dtype) if is_block else table_type.dtype)
    offsets = (WORD(LANES * i) for i in range(table_type.fields))
    return [builder.bitcast(builder.gep(start, [i]), field_type.as_pointer()) for i in offsets]


def _get_row_pointers(call: OperationCall, count: int) -> list[ir.Value]:
    """Pointers to the first items of a row. The call's arguments begin with a 2D array."""
    context, builder, signature, (array, row, _) = call
    array_type, columns = signature.args[0], map(WORD, range(count))
    return [get_item_pointer(context, builder, array_type, array, row, i) for i in columns]


def _load_tuple(call: OperationCall, pointers: list[ir.Value]) -> ir.Value:
    fields = [call.builder.load(pointer, align=1) for pointer in pointers]
    return call.context.make_tuple(call.builder, call.signature.return_type, fields)


def _store_tuple(call: OperationCall, pointers: list[ir.Value]) -> None:
    """Store the call's third argument, in the dtype of its first."""
    context, builder, signature, values = call
    for i, field_type in enumerate(signature.args[2]):
        value = builder.extract_value(values[2], i)
        if not isinstance(field_type, Lanes):
            value = context.cast(builder, value, field_type, signature.args[0].dtype)
        builder.store(convert_value(builder, value, pointers[i].type.pointee), pointers[i], align=1)


@operation(lambda _, table, row: UniTuple(table.dtype, table.fields)(table, intp))
def get(call: OperationCall) -> ir.Value:
    return _load_tuple(call, _get_field_pointers(call, is_block=False))


@operation(lambda _, table, block: UniTuple(Lanes(table.dtype), table.fields)(table, intp))
def load(call: OperationCall) -> ir.Value:
    return _load_tuple(call, _get_field_pointers(call, is_block=True))


@operation(lambda _, table, row, fields: types.none(table, intp, fields))
def put(call: OperationCall) -> None:
    _store_tuple(call, _get_field_pointers(call, is_block=False))


@operation(lambda _, table, block, fields: types.none(table, intp, fields))
def store(call: OperationCall) -> None:
    """A number among the fields is repeated in every row."""
    _store_tuple(call, _get_field_pointers(call, is_block=True))


@operation(lambda _, table, row: types.none(table, intp))
def clear(call: OperationCall) -> None:
    """Set a row to zero."""
    for pointer in _get_field_pointers(call, is_block=False):
        call.builder.store(pointer.type.pointee(0), pointer, align=1)


@operation(
    lambda _, fields, dtype: UniTuple(Lanes(dtype.dtype), fields.literal_value)(fields, dtype)
)
def zeros(call: OperationCall) -> ir.Value:
    """A tuple of vectors."""
    return call.context.get_constant_null(call.signature.return_type)


@operation(lambda _, array, row, n: UniTuple(array.dtype, n.literal_value)(array, intp, n))
def get_array_row(call: OperationCall) -> ir.Value:
    """The first `n` numbers of a row of an ordinary 2D array, as a tuple."""
    return _load_tuple(call, _get_row_pointers(call, len(call.signature.return_type)))


@operation(lambda _, array, row, fields: types.none(array, intp, fields))
def set_array_row(call: OperationCall) -> None:
    """Write a tuple to the start of a row of an ordinary 2D array."""
    _store_tuple(call, _get_row_pointers(call, len(call.signature.args[2])))


@operation(lambda _, array, index, step: types.int64(array, intp, types.int64))
def fetch_add(call: OperationCall) -> ir.Value:
    """Add to an item of an int64 array atomically, and return its previous value."""
    item = get_item_pointer(call.context, call.builder, call.signature.args[0], *call.values[:2])
    return call.builder.atomic_rmw("add", item, call.values[2], "monotonic")


@operation(lambda _, word: intp(word))
def trailing_zeros(call: OperationCall) -> ir.Value:
    """Of a 64-bit integer other than zero, as is `leading_zeros`."""
    return call.builder.cttz(call.values[0], ir.IntType(1)(1))


@operation(lambda _, word: intp(word))
def leading_zeros(call: OperationCall) -> ir.Value:
    return call.builder.ctlz(call.values[0], ir.IntType(1)(1))


@operation(lambda _, number: types.int64(types.float64))
def float_bits(call: OperationCall) -> ir.Value:
    """The bit pattern of a number as a float64."""
    return call.builder.bitcast(call.values[0], WORD)


@operation(lambda _, rows: intp(intp))
def count_blocks(call: OperationCall) -> ir.Value:
    return call.builder.udiv(call.builder.add(call.values[0], WORD(LANES - 1)), WORD(LANES))


@operation(lambda _, number: intp(number))
def as_index(call: OperationCall) -> ir.Value:
    """Convert an integer that a table stores as a float."""
    return call.builder.fptosi(call.values[0], WORD)
