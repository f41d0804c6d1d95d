"""Checks of options, whose errors state the expected and the actual value."""

from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

Label = int | str
"""A class's id or its name."""


def check_number(
    name: str, value: object, expected: str, is_valid: Callable[[Any], bool], integer: bool = False
) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral if integer else Real):
        raise TypeError(f"{name} must be {'an integer' if integer else 'a number'}, got {value!r}")
    if not is_valid(value):
        raise ValueError(f"{name} must be {expected}, got {value!r}")


def check_fraction(name: str, value: object) -> None:
    if type(value) is not float or not 0.0 <= value <= 1.0:  # skips the slow `isinstance` test
        check_number(name, value, "from 0 to 1", lambda fraction: 0 <= fraction <= 1)


def check_limit(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 0):
        check_number(name, value, "at least 0, or None", lambda limit: limit >= 0, integer=True)


def check_label(name: str, value: object) -> None:
    if not isinstance(value, str):
        check_number(name, value, "an int64", lambda label: -(2**63) <= label < 2**63, integer=True)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
