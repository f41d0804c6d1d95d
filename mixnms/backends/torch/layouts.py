"""Two layouts of the N rows of a batch. In both, an image's rows are sorted by descending score."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mixnms.backends.torch import graph_pairs
from mixnms.backends.torch.pairs import PairList, PairMatrix
from mixnms.backends.torch.stacking import to_tensor
from mixnms.backends.torch.sweep import Sweep
from mixnms.backends.torch.tensors import arange_like, find_nonzero, is_recording_graph
from mixnms.formulas import Values


class PaddedLayout(NamedTuple):
    """B images of K rows each, for few candidates or fixed shapes. Pairs are [B, K, K] matrices."""

    valid_mask: Tensor
    """[B, K], False for padding. Padding must hold finite boxes."""
    round_count: int | None = None
    """A fixed number of rounds of leader selection. None iterates until convergence."""

    def exclude_padding(self, mask: Tensor) -> Tensor:
        return mask & self.valid_mask.reshape(-1)

    def select_rows(self, mask: Tensor) -> tuple["PaddedLayout", Tensor, Tensor]:
        """The layout of the rows in `mask`, their old indices, and each old row's new index.

        Here the other rows become padding, and no row moves.
        """
        layout = PaddedLayout(mask.reshape(self.valid_mask.shape), self.round_count)
        return layout, arange_like(mask), arange_like(mask)

    def find_intersecting(self, bounds: Values, groups: Tensor | None) -> PairMatrix:
        """Each row with the higher-ranked rows of its image and group that intersect its bounds."""
        pairs = PairMatrix(self.valid_mask[:, :, None] & self.valid_mask[:, None])
        x1, y1, x2, y2 = pairs.gather_destinations(*bounds)
        left, top, right, bottom = pairs.gather_sources(*bounds)
        mask = to_tensor((x1 <= right) & (left <= x2)) & to_tensor((y1 <= bottom) & (top <= y2))
        if groups is not None:
            mask = mask & torch.eq(
                *pairs.gather_destinations(groups), *pairs.gather_sources(groups)
            )
        return PairMatrix(pairs.mask & mask & pairs.is_source_higher_ranked())


class PackedLayout(NamedTuple):
    """Rows without padding, for any number of candidates. Pairs are lists."""

    images: Tensor
    """[N] each row's image."""
    group_count: int
    """Groups are numbered from 0, and below this."""

    def exclude_padding(self, mask: Tensor) -> Tensor:
        return mask

    def select_rows(self, mask: Tensor) -> tuple["PackedLayout", Tensor, Tensor]:
        rows = find_nonzero(mask)
        return self._replace(images=self.images.gather(0, rows)), rows, mask.long().cumsum(0) - 1

    def find_intersecting(self, bounds: Values, groups: Tensor | None) -> Sweep | PairList:
        keys = self.images if groups is None else self.images * self.group_count + groups
        if is_recording_graph():
            return graph_pairs.find_intersecting(bounds, keys)
        return Sweep.along_best_axis(bounds, keys)


BatchLayout: TypeAlias = PaddedLayout | PackedLayout
