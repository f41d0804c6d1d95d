"""A scorer: the small network that turns features into a score and error bars, and its file."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from mixnms.checks import Label, check_fraction, check_label, check_number
from mixnms.formulas import features
from mixnms.formulas.calibration import TARGETS
from mixnms.migrations import migrate_scorer_state
from mixnms.saving import write_atomically

FORMAT_VERSION = 3
MAX_FILE_BYTES = 10_000_000
_UNIT_LISTS = ("bias", "score", "score_if_alternative", "score_by_logit", "log_variance")
_CALIBRATION_WEIGHTS = ("aspect_weights", "aspect_squared_weights", "logit_weights")


@dataclass(frozen=True)
class Reduction:
    """The settings that a scorer was fitted for; `Settings` explains them."""

    dim: int
    radius: float
    weight_power: int
    iterations: int
    object_iou_threshold: float = features.OBJECT_IOU

    def __post_init__(self) -> None:
        check_number("dim", self.dim, "2 or 4", lambda dim: dim in (2, 4), integer=True)
        check_number("radius", self.radius, "at least 0 and below 6", lambda r: 0 <= r < 6)
        for name, limit in ("weight_power", 16), ("iterations", 100):
            is_valid = range(limit + 1).__contains__
            check_number(name, getattr(self, name), f"from 0 to {limit}", is_valid, integer=True)
        check_fraction("object_iou_threshold", self.object_iou_threshold)


@dataclass(frozen=True)
class Network:
    """One hidden layer of rectified units. Every list has one number for each unit."""

    inputs: dict[str, list[float]]
    """Weights by the name of the feature. A feature that is left out has no effect."""
    bias: list[float]
    score: list[float]
    """Weights of the change of logit. The response to an isolated box is subtracted."""
    score_if_alternative: list[float]
    """Added to `score` for an alternative."""
    score_by_logit: list[float]
    """Added to `score`, times 0.3 of the leader's logit, clipped to [-1, 1]."""
    demotion: float
    """How far below 1 the ceiling on an alternative's score falls."""
    log_variance: list[float]
    """Weights of an edge's log variance, in units of the box's size."""
    log_variance_bias: float
    spread_gain: float
    """How much of the members' own variance about an edge is added to that."""

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.inputs) - set(features.NAMES)):
            raise ValueError(f"unknown features {unknown}; known: {', '.join(features.NAMES)}")
        outputs = {name: getattr(self, name) for name in _UNIT_LISTS}
        _check_lists({**outputs, **self.inputs}, "hidden unit")
        check_fraction("demotion", self.demotion)
        check_number("log_variance_bias", self.log_variance_bias, "finite", _fits_float32)
        check_number("spread_gain", self.spread_gain, "at least 0", lambda g: 0 <= g < 1e38)

    def list_columns(self) -> list[list[float]]:
        """The units' weights for each of `features.NAMES`, their biases, and their outputs."""
        unused = [0.0] * len(self.bias)
        inputs = [self.inputs.get(name, unused) for name in features.NAMES]
        return [*inputs, *(getattr(self, name) for name in _UNIT_LISTS)]

    def list_constants(self) -> tuple[float, float, float]:
        """The numbers that belong to no unit, in the order in which kernels take them."""
        return float(self.demotion), float(self.log_variance_bias), float(self.spread_gain)


@dataclass(frozen=True)
class Ensemble:
    """How `fuse` weighs particular sources. Every list has one number for each, in their order."""

    logit_scale: list[float]
    logit_shift: list[float]
    """With `logit_scale`, puts a source's scores on the common scale."""
    vote: list[float]
    """A source's weight in the fused score."""
    box_weight: list[float]
    """A source's weight in the fused box."""

    def __post_init__(self) -> None:
        _check_lists(asdict(self), "source")
        if min(*self.logit_scale, *self.vote, *self.box_weight) <= 0:
            raise ValueError("logit_scale, vote and box_weight must be above 0")


@dataclass(frozen=True)
class Calibration:
    """A linear correction of each output towards a set of annotations: see `formulas.calibration`.

    Except in `std_scale`, a list has a number for each target: the shift of the left, top, right
    and bottom edge as a fraction of the box's size, and the change of logit.
    """

    bias: list[float]
    label_offsets: dict[Label, list[float]]
    """Added to `bias` for these labels."""
    aspect_weights: list[float]
    aspect_squared_weights: list[float]
    logit_weights: list[float]
    aspect_mean: float
    aspect_std: float
    """With `aspect_mean`, standardizes log(width / height)."""
    logit_mean: float
    logit_std: float
    std_scale: list[float]
    """A factor on the error bar of each of the four edges."""

    def __post_init__(self) -> None:
        lists = {name: getattr(self, name) for name in ("bias", *_CALIBRATION_WEIGHTS)}
        for label, offsets in self.label_offsets.items():
            check_label("a label in label_offsets", label)
            lists[f"label_offsets[{label!r}]"] = offsets
        _check_lists(lists, "edge and one for the logit", TARGETS)
        _check_lists({"std_scale": self.std_scale}, "edge", 4)
        for name in "aspect_mean", "logit_mean":
            check_number(name, getattr(self, name), "finite", _fits_float32)
        for name in "aspect_std", "logit_std":
            check_number(name, getattr(self, name), "at least 1e-9", lambda std: 1e-9 <= std < 1e38)
        check_number("std_scale", min(self.std_scale), "above 0", lambda scale: scale > 0)

    def list_parameters(self) -> tuple[float, ...]:
        """The numbers that do not depend on the label, in the order that the formulas index."""
        scaling = self.aspect_mean, self.aspect_std, self.logit_mean, self.logit_std
        weights = (weight for name in _CALIBRATION_WEIGHTS for weight in getattr(self, name))
        return tuple(map(float, (*scaling, *weights, *self.std_scale)))


_PARTS = {
    "reduction": Reduction,
    "network": Network,
    "ensemble": Ensemble,
    "calibration": Calibration,
}


@dataclass(frozen=True, repr=False)
class Scorer:
    """What `mixnms fit` writes and `scorer=` takes. It is stored as JSON."""

    __module__ = "mixnms"  # pickles store the public name

    reduction: Reduction
    network: Network = field(hash=False)
    ensemble: Ensemble | None = field(default=None, hash=False)
    calibration: Calibration | None = field(default=None, hash=False)

    def __repr__(self) -> str:
        suffix = ", calibrated" if self.calibration else ""
        return f"Scorer({self.reduction}, {len(self.network.bias)} hidden units{suffix})"

    def __getstate__(self) -> str:
        return self.to_json()

    def __setstate__(self, state: str | dict[str, Any]) -> None:
        vars(self).update(vars(Scorer.from_json(migrate_scorer_state(state))))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scorer":
        """Read a scorer file. An invalid one raises a `ValueError` that names it and the cause."""
        path = Path(path)
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
            return cls.from_json(path.read_bytes())
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable scorer file: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> "Scorer":
        content = json.loads(text)
        version: Any = content.pop("format_version", None) if isinstance(content, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"expected format_version 1 to {FORMAT_VERSION}, got {version!r}")
        optional = {"ensemble": None, "calibration": None}
        _check_keys(cls, optional | content)
        content = {key: part for key, part in content.items() if key not in optional or part}
        if version < 2 and isinstance(network := content["network"], dict):
            zeros = [0.0] * len(network.get("bias", []))
            network |= {"score_if_alternative": zeros, "score_by_logit": zeros}
        if version < 3 and isinstance(content["reduction"], dict):
            content["reduction"]["object_iou_threshold"] = features.OBJECT_IOU
        for key, part in content.items():
            _check_keys(_PARTS[key], part)
        if calibration := content.get("calibration"):
            calibration["label_offsets"] = dict(calibration["label_offsets"])
        return cls(**{key: _PARTS[key](**part) for key, part in content.items()})

    def to_json(self) -> str:
        parts = {name: part for name, part in asdict(self).items() if part is not None}
        if self.calibration:  # as pairs, because JSON keys would turn integer labels into strings
            parts["calibration"]["label_offsets"] = list(self.calibration.label_offsets.items())
        content = {"format_version": FORMAT_VERSION, **parts}
        text = json.dumps(content, indent=2, default=lambda numpy_value: numpy_value.tolist())
        # Each list of numbers on one line. Line breaks within strings are escaped, so none matches.
        return re.sub(r'\[\n[^]["]*]', lambda match: json.dumps(json.loads(match[0])), text) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.to_json(), encoding="utf-8")

    def without_rescoring(self) -> "Scorer":
        """The same error bars, with each leader's own score."""
        zeros = [0.0] * len(self.network.score)
        network = replace(
            self.network,
            score=zeros,
            score_if_alternative=zeros,
            score_by_logit=zeros,
            demotion=0.0,
        )
        return replace(self, network=network)


@cache
def load_default_scorer(dim: int) -> Scorer:
    return Scorer.load(Path(__file__).with_name("data") / f"scorer_{dim}d.json")


def _fits_float32(number: float) -> bool:
    return abs(number) < 1e38


def _check_keys(part_type: type, content: Any) -> None:
    expected = [field.name for field in fields(part_type)]
    actual = list(content) if isinstance(content, dict) else content
    if not isinstance(content, dict) or set(actual) != set(expected):
        raise ValueError(f"expected the {part_type.__name__.lower()} keys {expected}, got {actual}")


def _check_lists(lists: dict[str, list[float]], item_name: str, length: int | None = None) -> None:
    """All must have `length` finite numbers, or as many as the first."""
    first = next(iter(lists.values()))
    for name, numbers in lists.items():
        if not isinstance(numbers, list) or not numbers or len(numbers) != (length or len(first)):
            raise ValueError(f"{name} must be a list with one number for each {item_name}")
        for number in numbers:
            check_number(name, number, "finite", _fits_float32)
