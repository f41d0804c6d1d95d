"""Greedy leader selection: a box is a leader unless a higher-ranked leader is within the radius.

An *edge* is a pair whose higher-ranked box is within the radius of the other. Initially every box
is a leader. In each round, the leaders are the boxes without an edge from a leader of the previous
round. After r rounds every path of up to r edges is resolved, and a round that changes nothing has
reached the greedy result.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mixnms.backends.torch.control_flow import TensorPair, run_loop
from mixnms.backends.torch.layouts import BatchLayout, PaddedLayout
from mixnms.backends.torch.pairs import PairList, PairMatrix, Pairs
from mixnms.backends.torch.sweep import Sweep
from mixnms.backends.torch.tensors import arange_like, find_nonzero, gather_fields
from mixnms.formulas import Values
from mixnms.kernel_config import MAX_BOXES

NO_LEADER_DISTANCE = 6.0
"""Above every radius."""
_IGNORED_DISTANCE = NO_LEADER_DISTANCE + 1
MAX_ROUNDS = 256
"""An input with longer paths is split in two, since each round passes over all of its edges."""

PairsType = TypeVar("PairsType", PairMatrix, PairList)


class EdgeRule(NamedTuple):
    """A pair is an edge if `compute_distance(source, destination)` is below `radius`."""

    compute_distance: Callable[[Values, Values], Tensor]
    radius: float
    is_grouped: bool = False
    """If so, the last field is a group, and pairs may be across groups or in both directions."""

    def test_pairs(self, pairs: Pairs, fields: Values) -> TensorPair:
        """Whether each pair is an edge, and its distance."""
        sources, destinations = pairs.gather_sources(*fields), pairs.gather_destinations(*fields)
        count = len(fields) - self.is_grouped
        distances = self.compute_distance(sources[:count], destinations[:count])
        is_edge = distances < self.radius
        if self.is_grouped:
            is_edge = is_edge & (sources[-1] == destinations[-1]) & pairs.is_source_higher_ranked()
        return is_edge, distances

    def find_edges(self, pairs: PairsType, fields: Values) -> tuple[PairsType, Tensor]:
        return pairs.filter_pairs(*self.test_pairs(pairs, fields))


class LeaderSelection(NamedTuple):
    is_leader: Tensor
    """[N]"""
    edges: Pairs
    distances: Tensor
    """Of the edges; `_IGNORED_DISTANCE` where the source is not a leader."""
    is_unresolved: Tensor
    """[N] with a fixed number of rounds, the rows that the last one still changed."""

    def find_nearest(self, excluded: Tensor | None = None) -> TensorPair:
        """[N] each row's nearest leader and its distance. The higher-ranked leader wins a tie.

        A leader gets itself. `excluded` [N] is skipped unless it is the only leader in the radius.
        Both have `NO_LEADER_DISTANCE`.
        """
        edges, distances = self.edges, self.distances
        # Indices are reduced as floats, since MPS has no int64 minimum.
        rows = arange_like(self.is_leader).to(distances.dtype)
        (sources,) = edges.gather_sources(rows)
        if excluded is not None:
            is_excluded = sources == edges.gather_destinations(excluded.to(rows.dtype))[0]
            distances = torch.where(is_excluded, NO_LEADER_DISTANCE, distances)
        minimum = edges.reduce_term(distances, torch.full_like(rows, NO_LEADER_DISTANCE), "amin")
        is_nearest = distances == edges.gather_destinations(minimum)[0]
        sources = torch.where(is_nearest, sources, float(MAX_BOXES))
        return edges.reduce_term(sources, rows, "amin").long(), minimum


def select_leaders(
    layout: BatchLayout, pairs: Pairs | Sweep, rule: EdgeRule, fields: Values, scores: Tensor
) -> LeaderSelection:
    """`pairs` includes all edges. `fields` are the rule's, and `scores` gives shape and dtype."""
    edges: Pairs
    is_unresolved = torch.zeros_like(scores, dtype=torch.bool)
    if isinstance(pairs, PairMatrix):
        assert isinstance(layout, PaddedLayout)
        edges, distances = rule.find_edges(pairs, fields)
        flags, is_unresolved = _run_rounds(edges, torch.ones_like(scores), layout.round_count)
        is_leader = layout.exclude_padding(flags > 0.5)
    elif isinstance(pairs, PairList):
        is_leader, edges, distances = _select_in_graph(
            pairs, *rule.test_pairs(pairs, fields), scores
        )
    else:
        is_leader = _select_in_bounded_memory(pairs, rule, fields)
        batches = pairs.iterate_batches_between(is_leader, ~is_leader)
        parts = (rule.find_edges(batch, fields) for batch in batches)
        *rows, distances = map(torch.cat, zip(*((*part, d) for part, d in parts), strict=True))
        edges = PairList(*rows)
    distances = torch.where(edges.gather_sources(is_leader)[0], distances, _IGNORED_DISTANCE)
    return LeaderSelection(is_leader, edges, distances, is_unresolved)


def _run_round(pairs: Pairs, source_flags: Tensor, zeros: Tensor) -> Tensor:
    """[N] flags, 1.0 for a leader and 0.0 otherwise: runtimes cannot scatter booleans."""
    return 1.0 - pairs.reduce_term(source_flags, zeros, "amax")


def _run_rounds(
    edges: Pairs, flags: Tensor, round_count: int | None, max_rounds: int | None = None
) -> TensorPair:
    """The flags after the last round, and a mask of those that it changed."""
    zeros = torch.zeros_like(flags)
    for _ in range(round_count or max_rounds or len(flags) + 1):
        previous, flags = flags, _run_round(edges, edges.gather_sources(flags)[0], zeros)
        if round_count is None and torch.equal(previous, flags):
            break
    return flags, previous != flags


def _select_in_graph(
    pairs: PairList, is_edge: Tensor, distances: Tensor, scores: Tensor
) -> tuple[Tensor, PairList, Tensor]:
    """The mask of leaders, and a subset of the edges and distances that includes all of theirs.

    Odd rounds give a subset of the final leaders, and even rounds a superset.
    """

    def run_two_rounds(
        _: Tensor, flags: Tensor, destinations: Tensor, sources: Tensor
    ) -> TensorPair:
        for _round in range(2):
            # New zeros in each round, because OpenVINO adds to them in place.
            counts = torch.zeros_like(flags).scatter_add(0, destinations, flags.gather(0, sources))
            subset, flags = flags, (counts < 0.5).float()
        return (flags - subset).sum() > 0.5, flags

    zeros, weights = torch.zeros_like(scores), is_edge.float()
    subset = _run_round(pairs, weights, zeros)
    flags = _run_round(pairs, weights * pairs.gather_sources(subset)[0], zeros)
    edges, distances = pairs.filter_pairs(weights * pairs.gather_sources(flags)[0] > 0.5, distances)
    flags = run_loop(run_two_rounds, (flags - subset).sum() > 0.5, flags, *edges)
    return flags > 0.5, edges, distances


def _select_in_bounded_memory(sweep: Sweep, rule: EdgeRule, fields: Values) -> Tensor:
    """The mask of leaders.

    With too many pairs, the higher-ranked half is resolved first. Its leaders suppress most of a
    cluster, and the pairs among the suppressed boxes are never listed.
    """
    if sweep.fits_one_batch():
        edges = rule.find_edges(sweep.list_pairs(), fields)[0]
        flags, is_unresolved = _run_rounds(edges, torch.ones_like(fields[0]), None, MAX_ROUNDS)
        if not is_unresolved.any():
            return flags > 0.5

    def select_among(mask: Tensor) -> Tensor:
        rows = find_nonzero(mask)
        subproblem = sweep.select_rows(rows), rule, gather_fields(fields, rows)
        return mask.scatter(0, rows, _select_in_bounded_memory(*subproblem))

    is_pending = arange_like(fields[0]) >= len(fields[0]) // 2
    is_leader = select_among(~is_pending)
    for pairs in sweep.iterate_batches_between(is_leader, is_pending.clone()):
        is_pending[rule.find_edges(pairs, fields)[0].destinations] = False
    return is_leader | select_among(is_pending)
