"""Select the best candidates from a head's output, at memory bandwidth and in bounded memory."""

from typing import NamedTuple

import numpy as np

from mixnms.backends.numba.simd.arena import (
    Arena,
    IntPointer,
    keep_alive,
    new_arena,
    new_block,
    new_indices,
    new_keys,
)
from mixnms.backends.numba.simd.decorators import entry_point, inlined, subroutine
from mixnms.backends.numba.simd.internals import wrap_outputs
from mixnms.backends.numba.simd.lanes import LANES, to_bitmask
from mixnms.backends.numba.simd.storage import get, load, signed, table_at, trailing_zeros, unsigned
from mixnms.backends.numba.sorting import compute_descending_key, new_sorter, sort_by_keys
from mixnms.backends.numba.spatial_sort import FloatArray, IntArray
from mixnms.backends.numba.variant import float_dtype
from mixnms.formulas import Value, inputs

VECTORS = 4
STRIDE = VECTORS * LANES


class CandidateBuffer(NamedTuple):
    """Candidates in no order. Of two, the better has the lower (key, position)."""

    keys: IntPointer
    """Ascending as the score descends. NaN is lowest, so that it is reported."""
    positions: IntPointer
    """anchor * class_count + label"""
    slots_by_anchor: IntPointer
    """Without `multi_label`: where each anchor's best class is, or -1."""


@inlined
def _new_buffer(arena: Arena, capacity: int, anchor_count: int) -> CandidateBuffer:
    keys, positions = new_keys(arena, capacity), new_keys(arena, capacity)
    return CandidateBuffer(keys, positions, new_indices(arena, anchor_count))


def _test_block(scores: tuple[Value, ...], threshold: Value) -> tuple[Value, ...]:
    return tuple(to_bitmask(inputs.is_candidate(vector, threshold)) for vector in scores)


@inlined
def _compute_key(score: float) -> int:
    """`compute_descending_key` for signed comparisons."""
    return compute_descending_key(score if score == score else np.inf) ^ (-1 << 63)


@inlined
def _is_better(key: int, position: int, other_key: int, other_position: int) -> bool:
    return (key < other_key) | ((key == other_key) & (position < other_position))


@subroutine
def _partition_buffer(buffer: CandidateBuffer, count: int, index: int) -> None:
    """Quickselect: move the candidate of rank `index` there, and all better ones before it."""
    keys, positions, low, high = buffer.keys, buffer.positions, 0, count - 1
    while low < high:
        left, right, key, position = low, high, keys[index], positions[index]
        while left <= right:
            while _is_better(keys[left], positions[left], key, position):
                left += 1
            while _is_better(key, position, keys[right], positions[right]):
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                positions[left], positions[right] = positions[right], positions[left]
                left, right = left + 1, right - 1
        low, high = left if right < index else low, right if index < left else high


@inlined
def _fill_buffer(
    buffer: CandidateBuffer, scores: FloatArray, threshold: float, limit: int, multi_label: bool
) -> int:
    """Scan `scores` along its contiguous axis, and count the candidates in the buffer.

    A buffer of 2 * `limit` candidates is reduced to its best `limit`, and from then on the worst of
    those is the threshold.
    """
    anchor_count, class_count = scores.shape
    by_class = scores.strides[0] == scores.itemsize
    line_count, length = (class_count, anchor_count) if by_class else (anchor_count, class_count)
    stride = scores.strides[1] if by_class else scores.strides[0]
    count, worst_key, worst_position = 0, (1 << 63) - 1, 0
    for line in range(line_count):
        address = signed(scores.ctypes.data) + line * stride
        blocks = table_at(address, length // STRIDE, VECTORS, float_dtype)
        items = table_at(address, length, 1, float_dtype)
        for start in range(0, length, STRIDE):
            if start + STRIDE <= length:
                a, b, c, d = _test_block(load(blocks, start // STRIDE), threshold)
                hits = a | b << LANES | c << 2 * LANES | d << 3 * LANES
            else:
                hits = 0
                for lane in range(length - start):
                    score = get(items, start + lane)[0]
                    hits |= signed(inputs.is_candidate(score, threshold)) << lane
            while hits:
                index, hits = start + trailing_zeros(hits), hits & (hits - 1)
                anchor, label = (index, line) if by_class else (line, index)
                key, position = _compute_key(get(items, index)[0]), anchor * class_count + label
                slot = -1 if multi_label else buffer.slots_by_anchor[anchor]
                if slot >= 0:
                    if key < buffer.keys[slot]:
                        buffer.keys[slot], buffer.positions[slot] = key, position
                elif _is_better(key, position, worst_key, worst_position):
                    buffer.keys[count], buffer.positions[count] = key, position
                    buffer.slots_by_anchor[anchor], count = count, count + 1
                    if multi_label and count == 2 * limit:
                        _partition_buffer(buffer, count, limit - 1)
                        count = limit
                        worst_key = buffer.keys[limit - 1]
                        worst_position = buffer.positions[limit - 1]
                        worst = scores[divmod(worst_position, class_count)]
                        # Just below it, as an equal score at a lower position is still better.
                        threshold = worst * (1 - 2**-20) if threshold < worst <= 1 else threshold
    return count


@entry_point
def select_candidates(
    boxes: FloatArray, scores: FloatArray, threshold: float, limit: int, multi_label: bool
) -> tuple[FloatArray, FloatArray, IntArray, IntArray]:
    """The box, score, label and anchor of one image's best `limit` candidates, by anchor and label.

    `boxes` is [A, F]. `scores` [A, C] must be contiguous along one axis.
    """
    anchor_count, class_count = scores.shape
    capacity = 2 * limit if 2 * limit < scores.size else scores.size
    capacity = capacity if multi_label else anchor_count
    arena = new_arena()
    _new_buffer(arena, capacity, anchor_count)
    memory, buffer = new_block(arena), _new_buffer(arena, capacity, anchor_count)
    for anchor in range(0 if multi_label else anchor_count):
        buffer.slots_by_anchor[anchor] = -1
    count = _fill_buffer(buffer, scores, threshold, limit, multi_label) if limit else 0
    if count > limit:
        _partition_buffer(buffer, count, limit - 1)
        count = limit

    arena = new_arena()
    new_sorter(arena, count), new_indices(arena, count)
    sort_memory = new_block(arena)
    sorter, order = new_sorter(arena, count), new_indices(arena, count)
    for index in range(count):
        sorter.keys[index], order[index] = buffer.positions[index], index
    sort_by_keys(sorter, order, count)

    selected_boxes = np.empty((count, boxes.shape[1]), float_dtype)
    selected_scores = np.empty(count, float_dtype)
    labels, anchors = np.empty(count, np.int64), np.empty(count, np.int64)
    for index in range(count):
        row, (anchor, label) = unsigned(index), divmod(buffer.positions[order[index]], class_count)
        anchors[row], labels[row] = anchor, label
        selected_scores[row] = scores[unsigned(anchor), unsigned(label)]
        for field in range(boxes.shape[1]):
            selected_boxes[row, field] = boxes[unsigned(anchor), field]
    keep_alive(memory)
    keep_alive(sort_memory)
    return wrap_outputs((selected_boxes, selected_scores, labels, anchors))
