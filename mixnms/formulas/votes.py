"""How several views vote on a box: the sources of `fuse`, and the tiles of `merge(tiles=)`."""

from __future__ import annotations

from mixnms.formulas import TINY, Value, Values, xp
from mixnms.formulas.fragments import compute_area, intersect

FULL_VOTE_IOU = 0.75
"""From this IoU on, a source's box counts in full as a vote for another."""
FULL_TILE_VOTE_IOU = 0.85
"""The same for tiles, which have no one-to-one matches."""
VOTE_AREA = 0.04
"""A tile's vote has half its weight on a box of this fraction of its area."""
RESOLVED_AREA = 0.003
"""A box of this fraction of its tile's area has half the score that a finer tile would give."""
UNLINKED_FACTOR = 0.45
"""On the score of a fragment that the tile beyond its border does not continue."""
PART_IOA = 0.8
"""With more of its area in a higher-scoring box, a completed fragment may be a part of that."""


def compute_tile_vote(score: Value, iou: Value) -> Value:
    agreement = xp.minimum(iou * (1.0 / FULL_TILE_VOTE_IOU), 1.0)
    return score * agreement * agreement


def _compute_tile_weights(extent: Values, tile: Values) -> Values:
    """The weight of a tile's vote on a box, and how well the tile resolves the box.

    A detector sees every tile at the same size, so both fall with the box's size in the tile.
    """
    area = compute_area(extent)
    relative_area = xp.maximum(area / xp.maximum(compute_area(tile), TINY), TINY)
    visible = compute_area(intersect(extent, tile)) / xp.maximum(area, TINY)
    weight = visible * visible * visible * relative_area / (relative_area + VOTE_AREA)
    return weight, relative_area / (relative_area + RESOLVED_AREA)


def start_tile_votes(extent: Values, tile: Values) -> Values:
    """A box's totals with only its own tile: weight, best resolution, shortfall and factor."""
    weight, resolution = _compute_tile_weights(extent, tile)
    return weight, resolution, 0.0 * weight, 1.0 + 0.0 * weight


def add_tile_vote(
    totals: Values, extent: Values, tile: Values, shortfall: Value, is_unlinked: Value
) -> Values:
    """The totals with another tile, whose vote is `shortfall` below the box's score."""
    weight_sum, best_resolution, shortfall_sum, factor = totals
    weight, resolution = _compute_tile_weights(extent, tile)
    best_resolution = xp.maximum(best_resolution, resolution)
    factor = xp.where(is_unlinked, UNLINKED_FACTOR, factor)
    return weight_sum + weight, best_resolution, shortfall_sum + weight * shortfall, factor


def apply_tile_votes(score: Value, own_totals: Values, totals: Values) -> Value:
    """The geometric mean of a score and a lower mean vote. Without other votes it is exact."""
    weight_sum, best_resolution, shortfall_sum, factor = totals
    shortfall = xp.maximum(shortfall_sum, 0.0) / xp.maximum(weight_sum * score, TINY)
    factor = factor * (own_totals[1] / best_resolution)
    return score * factor * xp.sqrt(xp.maximum(1.0 - shortfall, 0.0))


def limit_score_loss(new_score: Value, score: Value, max_loss: Value) -> Value:
    """A box loses at most the best score that overlaps it in another tile, `max_loss`."""
    return xp.maximum(new_score, score - max_loss)


def compute_match_score(score: Value, iou: Value) -> Value:
    """score · iou⁶. A leader matches the hypothesis of each other source that has the highest."""
    cube = iou * iou * iou
    return xp.maximum(cube * cube * score, TINY)


def compute_agreement(iou: Value) -> Value:
    """The fraction of a source's score that counts as a vote for a box that it overlaps."""
    return xp.minimum(iou * (1.0 / FULL_VOTE_IOU), 1.0)


def compute_edge_variance(sizes: Values, stds: Values) -> Value:
    """One number for the variance of a box's four edges, which scales like its area."""
    relative = [stds[side] / xp.maximum(sizes[side & 1], TINY) for side in range(4)]
    return xp.maximum(sum(std * std for std in relative) * sizes[0] * sizes[1], TINY)


def compute_std_ratio(edge_variance: Value, other_variance: Value) -> Value:
    """It is bounded, as the std of a box without area is zero."""
    return xp.minimum(xp.maximum(xp.sqrt(edge_variance / other_variance), 1e-3), 1e3)


def compute_box_weight(source_weight: Value, score: Value, iou: Value, std: Value) -> Value:
    """A hypothesis's weight in the fused box. `iou` and `std` are relative to the leader's box."""
    return source_weight * xp.sqrt(xp.maximum(score, 1e-6)) * iou / (std * std * std)


def restore_score(score: Value, detector_score: Value, leader_score: Value) -> Value:
    """A matched hypothesis's score in the vote.

    Its source may have demoted it as an alternative. Now that another source confirms it, it gets
    half of the difference to `detector_score` back, up to `leader_score`.
    """
    return score + 0.5 * xp.maximum(xp.minimum(detector_score, leader_score) - score, 0.0)
