"""Pairs of rows, as a masked matrix or as a list. The method is written once for both.

A pair has a *destination* and a *source* row. `gather_destinations` and `gather_sources` broadcast
fields of the N rows to the pairs, formulas run on those, and `reduce_terms` and `reduce_term`
accumulate the results at each destination. Of two rows, the one with the lower index ranks higher.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mixnms.backends.torch.stacking import map_fields
from mixnms.backends.torch.tensors import (
    FIXED_POINT,
    find_nonzero,
    gather_fields,
    is_recording_graph,
    reduce_segments,
    scatter_reduce,
    to_fixed_point,
)
from mixnms.formulas import Values


class PairMatrix(NamedTuple):
    """Pairs within each of B images of K rows. No shape depends on the boxes."""

    mask: Tensor
    """[B, K destinations, K sources]"""

    def iterate_batches(self) -> Iterator["PairMatrix"]:
        yield self

    def gather_destinations(self, *fields: Tensor) -> Values:
        size = self.mask.shape[1]
        return map_fields(lambda field, leading: field.reshape(*leading, -1, size, 1), fields)

    def gather_sources(self, *fields: Tensor) -> Values:
        size = self.mask.shape[1]
        return map_fields(lambda field, leading: field.reshape(*leading, -1, 1, size), fields)

    def is_source_higher_ranked(self) -> Tensor:
        ranks = torch.arange(self.mask.shape[1], device=self.mask.device)
        return ranks < ranks[:, None]

    def filter_pairs(self, condition: Tensor, term: Tensor) -> tuple["PairMatrix", Tensor]:
        """The pairs that meet the condition, and their part of `term`."""
        return PairMatrix(self.mask & condition), term

    def add_reversed(self) -> "PairMatrix":
        return PairMatrix(self.mask | self.mask.transpose(1, 2))

    def reduce_term(self, term: Tensor, initial: Tensor, reduction: str) -> Tensor:
        """The "amax" or "amin" of `initial` [N] and the term of each destination's pairs."""
        masked = torch.where(self.mask, term, *self.gather_destinations(initial))
        return (masked.amax(2) if reduction == "amax" else masked.amin(2)).reshape(-1)

    def reduce_terms(self, terms: Values, zeros: Tensor, reduction: str) -> Values:
        """The "sum" or "amax" of each term, starting from `zeros` [N]."""
        if reduction == "amax":
            return tuple(self.reduce_term(term, zeros, reduction) for term in terms)
        masked = (torch.where(self.mask, term, 0.0) for term in terms)
        if is_recording_graph():
            return tuple(term.sum(2).reshape(-1) for term in masked)
        sums = (to_fixed_point(term).sum(2).reshape(-1) for term in masked)
        return tuple(total.to(zeros.dtype) / FIXED_POINT for total in sums)


class PairList(NamedTuple):
    """P pairs, for images in which few of all pairs intersect."""

    destinations: Tensor
    sources: Tensor

    def iterate_batches(self) -> Iterator["PairList"]:
        yield self

    def gather_destinations(self, *fields: Tensor) -> Values:
        return gather_fields(fields, self.destinations)

    def gather_sources(self, *fields: Tensor) -> Values:
        return gather_fields(fields, self.sources)

    def is_source_higher_ranked(self) -> Tensor:
        return self.sources < self.destinations

    def filter_pairs(self, condition: Tensor, term: Tensor) -> tuple["PairList", Tensor]:
        selected = find_nonzero(condition)
        return PairList(*gather_fields(self, selected)), term.gather(0, selected)

    def add_reversed(self) -> "PairList":
        return PairList(torch.cat(list(self)), torch.cat([self.sources, self.destinations]))

    def reduce_term(self, term: Tensor, initial: Tensor, reduction: str) -> Tensor:
        return scatter_reduce(initial, self.destinations, term, reduction)

    def reduce_terms(self, terms: Values, zeros: Tensor, reduction: str) -> Values:
        return reduce_segments(self.destinations, terms, zeros, reduction)


Pairs: TypeAlias = PairMatrix | PairList
