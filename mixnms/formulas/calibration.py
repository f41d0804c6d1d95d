"""Calibration: a fitted linear correction of each output's edges, score and error bars.

It has five targets: the shifts of the left, top, right and bottom edge as fractions of the box's
size, and the change of the score's logit. Each is the sum of an offset for the box's label and of
linear terms in the standardized log aspect ratio, its square and the standardized logit.
"""

from __future__ import annotations

from mixnms.formulas import TINY, Value, Values, xp
from mixnms.formulas.features import compute_logit
from mixnms.formulas.network import shift_logit

TARGETS = 5
ASPECT_MEAN, ASPECT_STD, LOGIT_MEAN, LOGIT_STD = range(4)
ASPECT_WEIGHTS, ASPECT_SQUARED_WEIGHTS, LOGIT_WEIGHTS, STD_SCALES = range(4, 20, TARGETS)
PARAMETERS = STD_SCALES + 4
"""Indices into `Calibration.list_parameters`, and its length."""

MAX_STANDARD_SCORE = 2.5
"""Inputs are clipped to this many standard deviations, so that the fit is not extrapolated."""
MAX_EDGE_SHIFT = 0.45
"""Below one half, so that opposite edges cannot cross."""


def _clip_magnitude(value: Value, limit: Value) -> Value:
    return xp.minimum(xp.maximum(value, -limit), limit)


def compute_log_aspect(sizes: Values) -> Value:
    return xp.log(xp.maximum(sizes[0], TINY) / xp.maximum(sizes[1], TINY))


def standardize_inputs(sizes: Values, score: Value, parameters: Values) -> Values:
    """The standardized log aspect ratio and logit."""
    aspect = (compute_log_aspect(sizes) - parameters[ASPECT_MEAN]) / parameters[ASPECT_STD]
    logit = (compute_logit(score) - parameters[LOGIT_MEAN]) / parameters[LOGIT_STD]
    return _clip_magnitude(aspect, MAX_STANDARD_SCORE), _clip_magnitude(logit, MAX_STANDARD_SCORE)


def _predict_target(inputs: Values, offsets: Values, parameters: Values, target: int) -> Value:
    aspect, logit = inputs
    slope = parameters[ASPECT_WEIGHTS + target]
    slope = slope + aspect * parameters[ASPECT_SQUARED_WEIGHTS + target]
    return offsets[target] + aspect * slope + logit * parameters[LOGIT_WEIGHTS + target]


def calibrate_output(
    sizes: Values, score: Value, stds: Values, offsets: Values, parameters: Values
) -> tuple[Values, Value, Values]:
    """The shifts for `Shape.shift_edges`, the calibrated score and the calibrated stds.

    `offsets` has the label's offset for each target.
    """
    inputs = standardize_inputs(sizes, score, parameters)
    shifts: Values = ()
    scaled_stds: Values = ()
    for edge in range(4):
        shift = _predict_target(inputs, offsets, parameters, edge)
        shifts += (_clip_magnitude(shift, MAX_EDGE_SHIFT),)
        scaled_stds += (stds[edge] * parameters[STD_SCALES + edge],)
    return shifts, shift_logit(score, _predict_target(inputs, offsets, parameters, 4)), scaled_stds
