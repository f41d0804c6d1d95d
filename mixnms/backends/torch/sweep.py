"""List the pairs of intersecting rectangles by sweep and prune.

The left and right edges are sorted by group and x. The rectangles that start between the two edges
of one rectangle are then a contiguous run of that order, and only they are tested along y.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from mixnms.backends.torch.pairs import PairList
from mixnms.backends.torch.stacking import to_tensor
from mixnms.backends.torch.tensors import (
    arange_like,
    find_nonzero,
    gather_fields,
    is_recording_graph,
)
from mixnms.formulas import TINY, Values

MAX_PAIRS_PER_BATCH = 2**21
"""Bounds the memory of an eager call, however crowded the image is."""


class Sweep:
    """N rectangles (x1, y1, x2, y2) in groups [N]. Only those of one group are paired.

    The source of each pair is its higher-ranked row.
    """

    def __init__(self, bounds: Values, groups: Tensor) -> None:
        self._bounds, self._groups = tuple(map(to_tensor, bounds)), groups
        x1, _, x2, _ = self._bounds
        self._edges = _sort_edges(x1, x2, groups)
        self._is_left = self._edges < x1.shape[0]
        self._runs = self._find_runs(self._is_left)

    @classmethod
    def along_best_axis(cls, bounds: Values, groups: Tensor) -> "Sweep":
        """Along x, or along y if that tests fewer pairs of a large input, such as a tall one."""
        along_x = cls(bounds, groups)
        if along_x.fits_one_batch():
            return along_x
        x1, y1, x2, y2 = bounds
        return min(along_x, cls((y1, x1, y2, x2), groups), key=cls._count_tested_pairs)

    def _count_tested_pairs(self) -> int:
        return int(self._runs[2].sum())

    def fits_one_batch(self) -> bool:
        return self._count_tested_pairs() <= MAX_PAIRS_PER_BATCH

    def select_rows(self, rows: Tensor) -> "Sweep":
        return Sweep(gather_fields(self._bounds, rows), self._groups[rows])

    def list_pairs(self) -> PairList:
        """Every intersecting pair, once."""
        return self._test_runs(arange_like(self._groups), *self._runs)

    def iterate_batches(self) -> Iterator[PairList]:
        return self._split_runs(*self._runs)

    def iterate_batches_between(self, first: Tensor, second: Tensor) -> Iterator[PairList]:
        """The intersecting pairs with one row in each of two disjoint masks [N]."""
        for has_run, is_in_runs in (first, second), (second, first):
            rows, starts, lengths = self._find_runs(
                self._is_left & is_in_runs.repeat(2)[self._edges]
            )
            yield from self._split_runs(rows, starts, lengths * has_run)

    def _find_runs(self, is_included: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the included left edges, in order; and [N] the start and length of each
        row's run of them. `is_included` is [2N], in the order of the edges."""
        counts = is_included.long().cumsum(0)
        by_edge = counts.scatter(0, self._edges, counts).reshape(2, -1)
        starts, stops = by_edge[0], by_edge[1]
        lengths = (stops - starts).clamp(min=0)  # so that a faulty sort cannot create a cycle
        return self._edges.gather(0, find_nonzero(is_included)), starts, lengths

    def _split_runs(self, rows: Tensor, starts: Tensor, lengths: Tensor) -> Iterator[PairList]:
        run_ids = arange_like(lengths)
        batch_ids = (lengths.cumsum(0) - 1).clamp(min=0) // MAX_PAIRS_PER_BATCH
        splits = (find_nonzero(batch_ids.diff()) + 1).tolist()
        for part in (slice(*span) for span in pairwise([0, *splits, len(run_ids)])):
            yield self._test_runs(run_ids[part], rows, starts[part], lengths[part])

    def _test_runs(
        self, run_ids: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor
    ) -> PairList:
        ends = lengths.cumsum(0)
        # `repeat_interleave`, in operators that every exporter has: count the runs that have ended.
        positions = _arange_inclusive(lengths.sum())
        ended = torch.zeros_like(positions).scatter_add(0, ends, torch.ones_like(ends))
        first, offsets = gather_fields((run_ids, starts + lengths - ends), ended.cumsum(0)[:-1])
        second = rows.gather(0, positions[:-1] + offsets)

        top, bottom = gather_fields(self._bounds[1::2], first)
        other_top, other_bottom = gather_fields(self._bounds[1::2], second)
        intersecting = find_nonzero((top <= other_bottom) & (other_top <= bottom))
        first, second = gather_fields((first, second), intersecting)
        return PairList(torch.maximum(first, second), torch.minimum(first, second))


def _sort_edges(x1: Tensor, x2: Tensor, groups: Tensor) -> Tensor:
    """The order of the 2N edges by group and x. Of equal edges, the left ones come first."""
    x, groups = torch.cat([x1, x2]), torch.cat([groups, groups])
    if not is_recording_graph():
        order = x.argsort(stable=True)
        return order[groups[order].argsort(stable=True)]
    # A graph has no stable sort. So x is mapped to an interval around its group's number, and right
    # edges are shifted by more than the rounding error. That can only add disjoint pairs.
    magnitudes = torch.maximum(x, -x)  # OpenVINO would move `abs` before the `cat`, and change x
    compressed = 0.25 * x / (magnitudes + magnitudes.mean()).clamp(min=TINY)
    keys = (groups.float() + 1.0 + compressed).reshape(2, -1)
    left, right = keys[0], keys[1]
    # Not `right * (1 + margin)`, which the ONNX exporter's optimiser simplifies to `right`.
    return torch.cat([left, right + right * 2.0**-21]).argsort()


def _arange_inclusive(last: Tensor) -> Tensor:
    """0, 1, ... `last`. `torch.jit.trace` would record a Python number as a constant."""
    stop = last + 1 if torch.jit.is_tracing() else last.item() + 1
    return torch.arange(stop, device=last.device)  # type: ignore[arg-type]
