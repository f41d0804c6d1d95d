"""Candidate selection, and the encodings in which callers pass an axis-aligned box.

An *encoding* is two numbers. The first is the relative position of the box's first point, from 0
for the top left corner to 0.5 for the centre. The second is 1 if the width and height follow, and
0 if the bottom right corner does.
"""

from __future__ import annotations

from mixnms.formulas import Value, Values, xp

CORNERS = 0.0, 0.0
"""The encoding of xyxy, which is the raw layout."""

SCORE_TOLERANCE = 0.02
"""A score up to this far outside [0, 1] is a rounding error, as of an int8 or bfloat16 model."""


def is_candidate(score: Value, threshold: Value) -> Value:
    """True for NaN and negative logits too, so that they are reported as invalid rows."""
    return ~((score <= threshold) & (score >= -SCORE_TOLERANCE))


def clamp_negative_sizes(encoded: Values, has_size: Value) -> Values:
    """The first four fields of an encoded box, with a negative width or height set to 0."""
    x, y, third, fourth = encoded
    is_corner = 1.0 - has_size
    return x, y, xp.maximum(third, is_corner * x), xp.maximum(fourth, is_corner * y)


def decode_box(encoded: Values, encoding: Values) -> Values:
    """The raw box."""
    x, y, third, fourth = encoded
    origin, has_size = encoding
    x2, y2 = has_size * x + (1.0 - origin) * third, has_size * y + (1.0 - origin) * fourth
    return x - origin * third, y - origin * fourth, x2, y2


def encode_box(merged: Values, encoded_leader: Values, encoding: Values) -> Values:
    """A raw box in an encoding with sizes: the encoded leader plus the change from merging.

    A box that merging did not change is therefore returned bit for bit.
    """
    x, y, width, height = encoded_leader
    leader = decode_box(encoded_leader, encoding)
    left, top = merged[0] - leader[0], merged[1] - leader[1]
    width_change, height_change = merged[2] - leader[2] - left, merged[3] - leader[3] - top
    return (
        x + (left + encoding[0] * width_change),
        y + (top + encoding[0] * height_change),
        width + width_change,
        height + height_change,
    )
