"""Bump allocator for kernel scratch memory.

About 30 separate allocations would take longer than merging a small image. An arena points to the
next free address. Constructors run twice: from address 0, which measures their total size, and then
within the block that `new_block` allocates.
"""

from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from mixnms.backends.numba.simd.decorators import allocating, inlined
from mixnms.backends.numba.simd.internals import BOUNDSCHECK, allocate_on_stack, make_array_view
from mixnms.backends.numba.simd.lanes import LANES
from mixnms.backends.numba.simd.storage import WORD, OperationCall, Table, make_table, operation

CACHE_LINE = 64


class IntPointer(Protocol):
    """A bare pointer, which has no length. Under NUMBA_BOUNDSCHECK it is an array."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


Arena = IntPointer


@operation(lambda _: types.CPointer(types.int64)())
def new_arena(call: OperationCall) -> ir.Value:
    return allocate_on_stack(call.builder, WORD(0))


@allocating
def new_block(arena: Arena) -> NDArray[np.int64]:
    """Allocate what has been measured, and point the arena at it."""
    block = np.empty(arena[0] // 8 + CACHE_LINE, np.int64)
    arena[0] = block.ctypes.data
    return block


@inlined
def keep_alive(block: NDArray[np.int64]) -> None:
    """Call this after the last use of anything within the block, or Numba frees it early."""
    block[0] = 0


def _reserve_items(call: OperationCall, item_bytes: int) -> ir.Value:
    """The address of new items. The call's arguments begin with the arena and their count."""
    builder, (arena, count, *_) = call.builder, call.values
    address = builder.add(builder.load(arena), WORD(CACHE_LINE - 1))
    address = builder.and_(address, WORD(-CACHE_LINE))
    builder.store(builder.add(address, builder.mul(count, WORD(item_bytes))), arena)
    return address


@operation(
    lambda _, arena, blocks, fields, dtype: Table(dtype.dtype, fields.literal_value)(
        arena, types.intp, fields, dtype
    )
)
def new_table(call: OperationCall) -> ir.Value:
    table = call.signature.return_type
    address = _reserve_items(call, LANES * table.fields * table.dtype.bitwidth // 8)
    return make_table(call, address, call.values[1])


def _define_int_allocator(dtype: types.Integer) -> Any:
    result = types.Array(dtype, 1, "C") if BOUNDSCHECK else types.CPointer(dtype)

    @operation(lambda _, arena, count: result(arena, types.intp))
    def new_integers(call: OperationCall) -> ir.Value:
        context, builder, _, (_, count) = call
        address = _reserve_items(call, dtype.bitwidth // 8)
        data = builder.inttoptr(address, ir.IntType(dtype.bitwidth).as_pointer())
        return make_array_view(context, builder, result, data, count) if BOUNDSCHECK else data

    return new_integers


new_indices, new_keys = _define_int_allocator(types.int32), _define_int_allocator(types.int64)
