"""The steps of docs/method.md in order, for a whole batch at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixnms.backends.torch import graph_pairs
from mixnms.backends.torch.formulas import (
    GAUSSIANS,
    SHAPES,
    calibration,
    features,
    frame,
    network,
    objects,
)
from mixnms.backends.torch.layouts import BatchLayout, PackedLayout
from mixnms.backends.torch.pairs import Pairs
from mixnms.backends.torch.reduction import reduce_mixture
from mixnms.backends.torch.scoring import accumulate_neighbours, run_network
from mixnms.backends.torch.seeding import EdgeRule, select_leaders
from mixnms.backends.torch.stacking import to_tensor
from mixnms.backends.torch.sweep import Sweep
from mixnms.backends.torch.tensors import arange_like, gather_fields, is_recording_graph
from mixnms.formulas import Values
from mixnms.formulas.features import MASS
from mixnms.kernel_config import KernelConfig


class ScoredHypotheses(NamedTuple):
    """The H hypotheses of N candidates, in their leaders' order."""

    leaders: Tensor
    """[H] rows of the candidates."""
    boxes: Values
    """In the shape's raw layout."""
    scores: Tensor
    stds: Values
    is_output: Tensor
    """[H] False for padding, and for an alternative that is not returned."""
    assignment: Tensor
    """[N] the output that represents each candidate, as an index of the hypotheses."""
    is_unresolved: Tensor
    """[N] True where a fixed number of rounds of leader selection was too few."""


def find_hypotheses(
    layout: BatchLayout,
    raw: Values,
    scores: Tensor,
    groups: Tensor,
    config: KernelConfig,
    weight_matrix: Tensor,
) -> ScoredHypotheses:
    """Reduce and score N candidates: fields of raw boxes, scores and groups, each [N].

    `weight_matrix` is that of `config`, on their device.
    """
    shape, gaussian = SHAPES[config.shape], GAUSSIANS[config.gaussian]

    # Select leaders, refit and regroup.
    boxes = shape.prepare_box(raw)
    pairs: Pairs | Sweep
    pairs = layout.find_intersecting(shape.compute_bounds(boxes, config.shrink_factor), groups)
    rule = EdgeRule(gaussian.compute_distance, config.radius)
    selection = select_leaders(layout, pairs, rule, boxes, scores)
    layout, leaders, hypothesis_indices = layout.select_rows(selection.is_leader)
    members = reduce_mixture(boxes, scores, selection, leaders, config)
    scores, groups = gather_fields((scores, groups), leaders)
    merged = gaussian.compute_merged_box(gather_fields(boxes, leaders), members.moments)
    summaries = features.compute_summary(scores, members.sums, members.maxima)
    summaries = tuple(map(to_tensor, summaries))

    # Group the hypotheses into objects.
    def compute_grouping_distance(higher: Values, lower: Values) -> Tensor:
        inside, contains = shape.compute_ioa(lower, higher)
        return objects.compute_grouping_distance(inside, contains, config.nested_ioa)

    boxes, omitted_mass = shape.prepare_box(merged), None
    grouping_pairs: Pairs | Sweep
    if isinstance(layout, PackedLayout) and is_recording_graph():
        pairs, omitted_mass = graph_pairs.find_neighbours(
            shape, boxes, summaries[MASS], layout.images, groups, layout.group_count
        )
        grouping_pairs = pairs.add_reversed()  # so that runtimes reuse the overlaps for scoring
    else:
        grouping_pairs = pairs = layout.find_intersecting(shape.compute_bounds(boxes, 1.0), None)
    rule = EdgeRule(compute_grouping_distance, -config.object_iou_threshold, is_grouped=True)
    grouping = select_leaders(layout, grouping_pairs, rule, (*boxes, groups), scores)
    is_object, (object_indices, grouping_distances) = grouping.is_leader, grouping.find_nearest()

    # Score.
    sums, maxima = accumulate_neighbours(pairs, boxes, groups, is_object, summaries, config)
    cross_class_mass = sums[-1] if omitted_mass is None else to_tensor(sums[-1]) + omitted_mass
    values = features.compute_features(scores, *members[:3], sums[:-1], maxima, cross_class_mass)
    change, log_variance = run_network(values, weight_matrix)
    constants = config.scorer.network.list_constants()
    scores = network.compute_score(scores, change, tuple(map(to_tensor, values)), constants)
    variances = frame.compute_edge_variances(members.moments)
    stds = network.compute_edge_stds(shape.get_sizes(boxes), log_variance, variances, constants)

    is_output = is_object
    if config.alternatives:
        is_returned = objects.is_alternative_returned(
            grouping_distances, scores, summaries, tuple(map(to_tensor, maxima))
        )
        is_output = is_object | layout.exclude_padding(is_returned)
    hypotheses = hypothesis_indices.gather(0, members.leaders)
    assignment = torch.where(is_output, arange_like(leaders), object_indices).gather(0, hypotheses)
    is_unresolved = selection.is_unresolved | grouping.is_unresolved.gather(0, hypotheses)
    return ScoredHypotheses(leaders, merged, scores, stds, is_output, assignment, is_unresolved)


def calibrate_hypotheses(
    hypotheses: ScoredHypotheses, offsets: Values, config: KernelConfig
) -> ScoredHypotheses:
    """Apply the scorer's calibration, if any. `offsets` are the class table's, each [H]."""
    if config.scorer.calibration is None:
        return hypotheses
    shape, parameters = SHAPES[config.shape], config.scorer.calibration.list_parameters()
    boxes = hypotheses.boxes
    shifts, scores, stds = calibration.calibrate_output(
        shape.get_sizes(boxes), hypotheses.scores, hypotheses.stds, offsets, parameters
    )
    return hypotheses._replace(boxes=shape.shift_edges(boxes, shifts), scores=scores, stds=stds)
