"""The features of H hypotheses, and the network that scores them."""

from __future__ import annotations

import torch
from torch import Tensor

from mixnms.backends.torch.formulas import (
    SHAPES,
    features,
    network,
)
from mixnms.backends.torch.pairs import Pairs
from mixnms.backends.torch.stacking import stack_fields
from mixnms.backends.torch.sweep import Sweep
from mixnms.backends.torch.tensors import is_recording_graph
from mixnms.formulas import Values
from mixnms.formulas.features import COUNT, IS_ALTERNATIVE, LOGIT, MASS
from mixnms.formulas.network import BIAS
from mixnms.kernel_config import KernelConfig

MAX_HYPOTHESES_PER_BATCH = 2**12


def accumulate_neighbours(
    intersecting: Pairs | Sweep,
    boxes: Values,
    groups: Tensor,
    is_object: Tensor,
    summaries: Values,
    config: KernelConfig,
) -> tuple[Values, Values]:
    """The sums and the maxima over each hypothesis's neighbours. The last sum is across classes."""
    shape = SHAPES[config.shape]
    zeros = torch.zeros_like(is_object, dtype=summaries[0].dtype)

    def accumulate_batch(pairs: Pairs) -> tuple[Values, Values]:
        inside, contains = shape.compute_ioa(
            pairs.gather_destinations(*boxes), pairs.gather_sources(*boxes)
        )
        group, other_group = *pairs.gather_destinations(groups), *pairs.gather_sources(groups)
        (is_other_object,) = pairs.gather_sources(is_object)
        summary = pairs.gather_sources(*summaries)
        cross_class_term = features.compute_cross_class_term(inside, contains, summary[MASS])
        if (scale := config.overlap_odds_scale) != 1:
            inside, contains = (features.rescale_overlap(ioa, scale) for ioa in (inside, contains))
        # A pair without overlap adds nothing, so overlaps are zeroed where a term does not apply.
        is_neighbour = (group == other_group).to(zeros.dtype)
        inside, contains = inside * is_neighbour, contains * is_neighbour
        sum_terms, max_terms = features.compute_neighbour_terms(
            inside, contains, pairs.is_source_higher_ranked(), is_other_object, summary
        )
        sum_terms = (*sum_terms, cross_class_term * (1.0 - is_neighbour))
        return pairs.reduce_terms(sum_terms, zeros, "sum"), pairs.reduce_terms(
            max_terms, zeros, "amax"
        )

    batches = (accumulate_batch(pairs.add_reversed()) for pairs in intersecting.iterate_batches())
    sums, maxima = next(batches)
    for batch_sums, batch_maxima in batches:
        sums = tuple(map(torch.add, sums, batch_sums))
        maxima = tuple(map(torch.maximum, maxima, batch_maxima))
    return sums, maxima


def run_network(feature_values: Values, weight_matrix: Tensor) -> Values:
    """[H] each of the network's outputs. `weight_matrix` is that of `KernelConfig`.

    There is no matrix product. Autocast, TF32 and the number of rows would change how it rounds,
    and OpenVINO runs everything before one in bfloat16. Along the last axis, Torch adds in the
    same order for any H.
    """

    def run_batch(rows: Tensor) -> Values:
        units = weight_matrix.unbind(1)
        logit, is_alternative = (rows[:, column : column + 1] for column in (LOGIT, IS_ALTERNATIVE))
        isolated = logit * units[LOGIT] + units[BIAS]
        # The bias is in `isolated`: OpenVINO adds a constant to a sum along the wrong axis.
        products = rows[:, None, LOGIT + 1 :] * weight_matrix[:, LOGIT + 1 : COUNT]
        total = products.sum(2) + isolated
        terms = network.compute_unit_outputs(total, isolated, logit, is_alternative, units)
        return tuple(term.sum(1) for term in terms)

    rows = stack_fields(feature_values)[0].T.contiguous()
    if is_recording_graph():
        return run_batch(rows)
    outputs = map(run_batch, rows.split(MAX_HYPOTHESES_PER_BATCH))
    return tuple(map(torch.cat, zip(*outputs, strict=True)))
