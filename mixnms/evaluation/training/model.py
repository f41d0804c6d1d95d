"""A scorer's weights as parameters that can be trained. `formulas.network` computes with them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from mixnms.backends.torch.formulas import network
from mixnms.evaluation.training.samples import Samples
from mixnms.formulas import features
from mixnms.formulas.network import UNIT_FIELDS
from mixnms.scorer import Network

HIDDEN_UNITS = 22
TYPICAL_LOG_VARIANCE, TYPICAL_SPREAD_GAIN = -5.0, 7.0
COVERAGE, COVERAGE_STDS = 0.915, 1.645
"""A little over the nominal 90%, because errors are larger on unseen data."""
DEMOTION = 0.8
"""Not fitted: it keeps plain duplicates below the usual threshold of 0.25."""


class Prediction(NamedTuple):
    change: Tensor
    """[S] of the leader's logit."""
    scores: Tensor
    """[S] with the ceiling on alternatives."""
    stds: Tensor
    """[S, 4] in the box's own sizes."""


class TrainableNetwork(torch.nn.Module):
    """A network to start from, and the parameters that move it.

    An input's weights are stored times its scale, so that a step moves each about equally.
    """

    def __init__(self, start: Network, scales: Tensor) -> None:
        super().__init__()
        self.start = start
        self.scales = torch.cat([scales, torch.ones(UNIT_FIELDS - len(scales))])[:, None]
        self.units = torch.nn.Parameter(torch.tensor(start.list_columns()) * self.scales)
        self.log_widening = torch.nn.Parameter(torch.zeros(2))
        """Of the start's variance and of its spread gain."""

    def forward(self, batch: Samples) -> Prediction:
        columns = batch.features.T.contiguous().unbind()
        units = (self.units / self.scales)[:, :, None].unbind()
        change, log_variance = (
            each.sum(0) for each in network.evaluate_hidden_unit(columns, units)
        )
        constants = self._compute_constants(0.0)
        scores = network.compute_score(batch.leader_score, change, columns, constants)
        spread = batch.edge_variances.unbind(1)
        stds = network.compute_edge_stds((1.0, 1.0), log_variance.clamp(min=-10), spread, constants)
        return Prediction(change, scores, torch.stack(stds, 1))

    def to_network(self, std_factor: float = 1.0) -> Network:
        """The weights as a scorer stores them, with error bars widened by `std_factor`."""
        columns = map(round_weights, self.units / self.scales)
        *inputs, bias, score, score_if_alternative, score_by_logit, log_variance = columns
        demotion, log_variance_bias, spread_gain = self._compute_constants(2 * math.log(std_factor))
        return Network(
            inputs=dict(zip(features.NAMES, inputs, strict=True)),
            bias=bias,
            score=score,
            score_if_alternative=score_if_alternative,
            score_by_logit=score_by_logit,
            demotion=demotion,
            log_variance=log_variance,
            log_variance_bias=round_weights(log_variance_bias)[0],
            spread_gain=round_weights(spread_gain)[0],
        )

    def _compute_constants(self, more_widening: float) -> tuple[float, Tensor, Tensor]:
        demotion, log_variance_bias, spread_gain = self.start.list_constants()
        widening = self.log_widening + more_widening
        return demotion, log_variance_bias + widening[0], spread_gain * widening[1].exp()


def initialize_network(generator: torch.Generator) -> Network:
    """Small random weights, and outputs that leave every score as it is."""
    *inputs, bias = 0.4 * torch.rand(features.COUNT + 1, HIDDEN_UNITS, generator=generator) - 0.2
    zeros = [0.0] * HIDDEN_UNITS
    return Network(
        inputs=dict(zip(features.NAMES, map(round_weights, inputs), strict=True)),
        bias=round_weights(bias),
        score=zeros,
        score_if_alternative=zeros,
        score_by_logit=zeros,
        demotion=DEMOTION,
        log_variance=zeros,
        log_variance_bias=TYPICAL_LOG_VARIANCE,
        spread_gain=TYPICAL_SPREAD_GAIN,
    )


def recalibrate_logits(logits: Tensor, parameters: Tensor) -> Tensor:
    """A smooth map of logits with three parameters, which zeros leave as they are.

    Fitted along and then thrown away, it absorbs a detector's scale, so only ranking is learned.
    """
    slope, shift, bend = parameters.unbind(-1)
    return logits * (1 + slope) + shift + bend * softplus(logits)


def compute_std_scale(ratios: Tensor | np.ndarray) -> float:
    """The factor on stds after which `COVERAGE` of |error| / std is within `COVERAGE_STDS`."""
    return max(float(np.quantile(ratios, COVERAGE)) / COVERAGE_STDS, 1e-3) if len(ratios) else 1.0


def round_weights(values: Tensor | np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values.flatten().tolist()]
