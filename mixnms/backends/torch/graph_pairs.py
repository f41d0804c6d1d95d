"""Pair lists in a recorded graph, which cannot iterate over batches of a `Sweep`.

The time for a small image is the number of operators, so it tests all pairs in a few of them. A
large one is swept within each group, and pairs across groups are evaluated in bounded blocks.
"""

import torch
from torch import Tensor

from mixnms.backends.torch.control_flow import TensorPair, run_loop, run_shortcut_if
from mixnms.backends.torch.formulas import (
    features,
)
from mixnms.backends.torch.pairs import PairList
from mixnms.backends.torch.stacking import map_fields, split_fields, stack_fields
from mixnms.backends.torch.sweep import Sweep
from mixnms.backends.torch.tensors import find_nonzero, gather_fields
from mixnms.formulas import Values
from mixnms.formulas.binding import Shape
from mixnms.kernel_config import CROSS_CLASS_SHRINK_FACTOR

MAX_DENSE_ROWS = 128
BLOCK_ROWS = 64
_IMAGE_SPACING = 1e5
"""Only orders rows by image and x, so that the rows of a block are near each other."""


def find_intersecting(bounds: Values, keys: Tensor) -> PairList:
    """The pairs of rows with equal `keys` [N] and intersecting `bounds`."""

    def test_all_pairs(extents: Tensor) -> TensorPair:
        pairs = _test_all_pairs(extents)
        return pairs[0], pairs[1]

    def run_sweep(extents: Tensor) -> TensorPair:
        destinations, sources = _run_sweep(extents, extents[2])
        return destinations, sources

    extents = _stack_extents(bounds, keys)
    return PairList(*run_shortcut_if(_is_small(keys), test_all_pairs, run_sweep, extents))


def find_neighbours(
    shape: Shape, boxes: Values, masses: Tensor, images: Tensor, groups: Tensor, group_count: int
) -> tuple[PairList, Tensor]:
    """Pairs of intersecting hypotheses, including all within a group; and [H] the sum of the
    cross-class terms of the pairs that the list omits."""
    stacked, sizes = stack_fields(boxes)
    sizes = sizes if len(sizes) > 1 else [1] * len(boxes)  # plain fields stay unstacked

    def test_all_pairs(extents: Tensor, _: Tensor, masses: Tensor, __: Tensor) -> TensorPair:
        return _test_all_pairs(extents), torch.zeros_like(masses)

    def run_sweep(extents: Tensor, stacked: Tensor, masses: Tensor, groups: Tensor) -> TensorPair:
        images, boxes = extents[2], split_fields(stacked, sizes)
        pairs = torch.stack(_run_sweep(extents, images * group_count + groups))
        shrunk = _stack_extents(shape.compute_bounds(boxes, CROSS_CLASS_SHRINK_FACTOR), images)
        order = (shrunk[0] + _IMAGE_SPACING * images).argsort()
        has_groups, zeros = groups.amax(0) > groups.amin(0), torch.zeros_like(masses)
        return pairs, run_loop(add_block, has_groups, zeros, order, shrunk, stacked, masses, groups)

    def add_block(iteration: Tensor, sums: Tensor, order: Tensor, *inputs: Tensor) -> TensorPair:
        extents, stacked, masses, groups = inputs
        positions = torch.arange(BLOCK_ROWS, device=sums.device) + iteration * BLOCK_ROWS
        rows = order.gather(0, torch.minimum(positions, order.amax(0)))
        block = extents.index_select(1, rows)
        gaps = torch.maximum(
            extents[:3] - block[3:].amax(1, True), block[:3].amin(1, True) - extents[3:]
        )
        fields = extents[2], groups, masses, *split_fields(stacked, sizes)
        image, group, _, *box = map_fields(
            lambda field, _: field[..., None], gather_fields(fields, rows)
        )
        other_image, other_group, mass, *other = map_fields(
            lambda field, _: field[..., None, :],
            gather_fields(fields, find_nonzero(gaps.amax(0) <= 0)),
        )
        inside, contains = shape.compute_ioa(tuple(box), tuple(other))
        terms = features.compute_cross_class_term(inside, contains, mass)
        terms = terms * ((image == other_image) & (group != other_group))
        return positions.amax(0) < order.amax(0), sums.scatter(0, rows, terms.sum(1))

    inputs = _stack_extents(shape.compute_bounds(boxes, 1.0), images), stacked, masses, groups
    pairs, sums = run_shortcut_if(_is_small(masses), test_all_pairs, run_sweep, *inputs)
    # Each pair is already in this order, but OpenVINO's concatenation corrupts views of `pairs`.
    return PairList(torch.maximum(pairs[0], pairs[1]), torch.minimum(pairs[0], pairs[1])), sums


def _is_small(rows: Tensor) -> Tensor:
    return rows.shape[0] <= MAX_DENSE_ROWS  # type: ignore[return-value]  # a tensor, when tracing


def _stack_extents(bounds: Values, keys: Tensor) -> Tensor:
    """[6, N] the lower and then the upper bound along x, y and the key."""
    return stack_fields((*bounds[:2], keys, *bounds[2:], keys))[0]


def _test_all_pairs(extents: Tensor) -> Tensor:
    gaps = (extents[:3, :, None] - extents[3:, None]).amax(0)
    return (torch.maximum(gaps, gaps.T) <= 0).float().tril(-1).nonzero().T


def _run_sweep(extents: Tensor, keys: Tensor) -> PairList:
    return Sweep((extents[0], extents[1], extents[3], extents[4]), keys).list_pairs()
