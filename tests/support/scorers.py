"""Scorers with known effects."""

from dataclasses import replace

import mixnms
from mixnms.scorer import Calibration


def make_biased_scorer(bias):
    """The default, calibrated to shift four edges by fractions of the size, and the logit."""
    zeros = [0.0] * 5
    calibration = Calibration(bias, {}, zeros, zeros, zeros, 0.0, 1.0, 0.0, 1.0, [1.0] * 4)
    return replace(mixnms.Settings().kernel_config.scorer, calibration=calibration)
