"""A stable sort of indices by 64-bit keys, several times faster than Numba's own."""

from typing import NamedTuple

from mixnms.backends.numba.simd.arena import Arena, IntPointer, new_indices, new_keys
from mixnms.backends.numba.simd.decorators import inlined, subroutine
from mixnms.backends.numba.simd.storage import float_bits, leading_zeros, trailing_zeros, unsigned

MAX_DIGIT_BITS = 11
MAX_QUADRATIC_COUNT = 80
"""Up to here, comparing all pairs beats a radix sort."""


class Sorter(NamedTuple):
    keys: IntPointer
    scratch_keys: IntPointer
    scratch_order: IntPointer
    counts: IntPointer


@inlined
def new_sorter(arena: Arena, size: int) -> Sorter:
    keys, scratch_keys = new_keys(arena, size), new_keys(arena, size)
    return Sorter(
        keys, scratch_keys, new_indices(arena, size), new_indices(arena, 1 << MAX_DIGIT_BITS)
    )


@inlined
def compute_descending_key(score: float) -> int:
    """An unsigned key that ascends as the score descends."""
    pattern = float_bits(score + 0.0)  # adding zero turns -0.0 into 0.0
    return pattern ^ (~(pattern >> 63) & 0x7FFFFFFFFFFFFFFF)


@subroutine
def sort_by_keys(sorter: Sorter, order: IntPointer, count: int) -> None:
    """Reorder `order[:count]` by `sorter.keys[:count]`, each entry's key, taken as unsigned."""
    keys, varying = sorter.keys, 0
    for i in range(count):
        varying |= keys[i] ^ keys[0]
    if not varying:
        return
    if count <= MAX_QUADRATIC_COUNT:
        _sort_by_counting_smaller(keys, order, sorter.scratch_order, count)
    elif not _sort_by_digits(sorter, order, count, varying):
        return
    for i in range(count):
        order[i] = sorter.scratch_order[i]


@inlined
def _sort_by_counting_smaller(
    keys: IntPointer, order: IntPointer, result: IntPointer, count: int
) -> None:
    for i in range(count):
        key, smaller = unsigned(keys[i]), 0
        for j in range(count):
            smaller += (unsigned(keys[j]) < key) | ((unsigned(keys[j]) == key) & (j < i))
        result[smaller] = order[i]


@inlined
def _sort_by_digits(sorter: Sorter, order: IntPointer, count: int, varying: int) -> int:
    """A radix sort on the bits that vary. Returns 1 if it left the result in `scratch_order`."""
    lowest = trailing_zeros(varying)
    key_bits = 64 - leading_zeros(varying) - lowest
    max_digit_bits = MAX_DIGIT_BITS if count > 2000 else 10
    passes = (key_bits + max_digit_bits - 1) // max_digit_bits
    width = (key_bits + passes - 1) // passes
    mask = (1 << width) - 1
    keys, next_keys, next_order, counts = sorter
    for pass_index in range(passes):
        shift = lowest + pass_index * width
        for digit in range(mask + 1):
            counts[digit] = 0
        for i in range(count):
            counts[keys[i] >> shift & mask] += 1
        total = 0
        for digit in range(mask + 1):
            total, counts[digit] = total + counts[digit], total
        for i in range(count):
            key = keys[i]
            position = counts[key >> shift & mask]
            counts[key >> shift & mask] = position + 1
            next_keys[position], next_order[position] = key, order[i]
        keys, next_keys, order, next_order = next_keys, keys, next_order, order
    return passes & 1
