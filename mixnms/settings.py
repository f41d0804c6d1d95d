"""The options of every merging function, as one validated and frozen object."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, cached_property
from typing import Any

from mixnms.checks import Label, check_choice, check_label, check_number
from mixnms.class_table import ClassTable
from mixnms.formulas.features import OBJECT_IOU
from mixnms.formulas.objects import NESTED_IOA, NEVER_NESTED
from mixnms.kernel_config import KernelConfig, compute_radius_at_iou
from mixnms.migrations import migrate_settings_state
from mixnms.scorer import Reduction, Scorer, load_default_scorer

DEFAULT_DIM = 2
BUILT_IN_SCORERS = ("default", "leader")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Pass it as `settings=`, or pass its fields as keywords.

    `object_iou_threshold` and the next five default to the values that the scorer was fitted for.

    Attributes:
        object_iou_threshold: The counterpart of NMS's threshold, 0.5 by default. A box that
            overlaps a higher-scoring object by more is an alternative of it, and is demoted.
        dim: 2 (centre and extent) or 4 (the four edges). Rotated boxes are always 2D.
        radius: A box is averaged with a leader whose symmetric KL divergence is below this.
        iou_threshold: Sets `radius` to the distance of two equal boxes shifted to this IoU.
        weight_power: A member's weight is its score to this power.
        iterations: The maximum number of regrouping rounds. It stops sooner when nothing moves.
        temperature: None assigns each box to one component. A number divides it by responsibility
            (Torch backend only).
        scorer: "default", "leader" for each leader's own score, a `Scorer`, or a scorer file.
        class_agnostic: Merge across classes. An output takes its leader's label.
        class_groups: Lists of labels. The classes of a list compete for one object, as with
            `class_agnostic`, and all others stay apart.
        alternatives: False returns only objects, however low the candidates' scores were.
        nested: "merge" leaves out a box that lies mostly inside a higher-scoring one of its class,
            or that contains one. "keep" returns both.
        backend: "auto", "numba", "torch" or "triton".
        on_invalid: For stray rows. "drop" leaves out those that are not finite or have a negative
            size. "raise" clamps negative sizes to 0, and raises for a row that is not finite.
    """

    __module__ = "mixnms"  # pickles store the public name

    object_iou_threshold: float | None = None
    dim: int | None = None
    radius: float | None = None
    iou_threshold: float | None = None
    weight_power: int | None = None
    iterations: int | None = None
    temperature: float | None = None
    scorer: str | os.PathLike[str] | Scorer = "default"
    class_agnostic: bool = False
    class_groups: Sequence[Sequence[Label]] = ()
    alternatives: bool = True
    nested: str = "keep"
    backend: str = "auto"
    on_invalid: str = "raise"

    def __post_init__(self) -> None:
        if self.dim is not None:
            check_number("dim", self.dim, "2 or 4", lambda dim: dim in (2, 4), integer=True)
        check_choice("class_agnostic", self.class_agnostic, (False, True))
        object.__setattr__(self, "class_groups", _read_groups(self.class_groups))
        check_choice("alternatives", self.alternatives, (False, True))
        check_choice("nested", self.nested, ("keep", "merge"))
        check_choice("backend", self.backend, ("auto", "numba", "torch", "triton"))
        check_choice("on_invalid", self.on_invalid, ("raise", "drop"))
        if self.iou_threshold is not None:
            expected = "above 0 and at most 1"
            check_number("iou_threshold", self.iou_threshold, expected, lambda iou: 0 < iou <= 1)
            if self.radius is not None:
                raise ValueError("give radius or iou_threshold, not both: each sets the other")
        if self.temperature is not None:
            check_number("temperature", self.temperature, "above 0", lambda t: 0 < t < math.inf)
            if self.backend not in ("auto", "torch"):
                raise ValueError(f"temperature needs the torch backend, got {self.backend!r}")
        if not isinstance(self.scorer, str | os.PathLike | Scorer):
            raise TypeError(f"scorer must be a name, a path or a Scorer, got {self.scorer!r}")
        self.kernel_config  # noqa: B018 (reads the scorer file and checks the rest now, and once)

    def __getstate__(self) -> dict[str, Any]:
        """The options, with the content of a scorer file in place of its path."""
        state = {name: getattr(self, name) for name in OPTION_NAMES}
        is_built_in = self.scorer in BUILT_IN_SCORERS
        return state if is_built_in else state | {"scorer": self.kernel_config.scorer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Options that an earlier release lacked take their defaults."""
        state = migrate_settings_state(state)
        vars(self).update({name: state[name] for name in OPTION_NAMES if name in state})

    @cached_property
    def kernel_config(self) -> KernelConfig:
        """These settings for axis-aligned boxes, with the defaults resolved."""
        scorer = self._load_scorer(self.dim or DEFAULT_DIM)
        gaussian = f"axis_aligned_{self.dim or scorer.reduction.dim}d"
        return self._build_kernel_config("axis_aligned", gaussian, scorer)

    @cached_property
    def rotated_config(self) -> KernelConfig:
        if self.dim == 4:
            raise ValueError("rotated boxes are 2D Gaussians: leave dim unset, or set it to 2")
        is_built_in = self.scorer in BUILT_IN_SCORERS
        scorer = self._load_scorer(2) if is_built_in else self.kernel_config.scorer
        return self._build_kernel_config("rotated", "rotated", scorer)

    def reduction_for(self, scorer: Scorer) -> Reduction:
        """The reduction that is set here, completed by the one that `scorer` was fitted for."""
        values = {name: getattr(self, name) for name in asdict(scorer.reduction)}
        if self.iou_threshold is not None:
            values["radius"] = compute_radius_at_iou(self.iou_threshold)
        changes = {name: value for name, value in values.items() if value is not None}
        reduction = replace(scorer.reduction, **changes)
        iou = reduction.object_iou_threshold
        if iou <= OBJECT_IOU or "radius" in changes:
            return reduction
        # Two objects must not be averaged. At a given IoU, concentric boxes are the nearest.
        return replace(reduction, radius=min(reduction.radius, 0.5 * (1 - iou) ** 2 / iou))

    def build_class_table(
        self, scorer: Scorer, score_threshold: float | Mapping[Label, float] = 0.0
    ) -> ClassTable:
        class_agnostic, calibration = bool(self.class_agnostic), scorer.calibration
        return ClassTable.build(score_threshold, self.class_groups, class_agnostic, calibration)

    def _build_kernel_config(self, shape: str, gaussian: str, scorer: Scorer) -> KernelConfig:
        reduction = self.reduction_for(scorer)
        return KernelConfig(
            shape=shape,
            gaussian=gaussian,
            radius=float(reduction.radius),
            weight_power=int(reduction.weight_power),
            iterations=int(reduction.iterations),
            object_iou_threshold=float(reduction.object_iou_threshold),
            temperature=self.temperature,
            scorer=scorer,
            alternatives=bool(self.alternatives),
            nested_ioa=NESTED_IOA if self.nested == "merge" else NEVER_NESTED,
            class_table=self.build_class_table(scorer),
        )

    def _load_scorer(self, dim: int) -> Scorer:
        if isinstance(self.scorer, Scorer):
            return self.scorer
        if self.scorer in BUILT_IN_SCORERS:
            scorer = load_default_scorer(dim)
            return scorer.without_rescoring() if self.scorer == "leader" else scorer
        try:
            return Scorer.load(self.scorer)
        except (FileNotFoundError, IsADirectoryError):
            raise ValueError(
                f"scorer must be 'default', 'leader' or a scorer file, and there is no file "
                f"{os.fspath(self.scorer)!r}"
            ) from None


OPTION_NAMES = tuple(field.name for field in fields(Settings))


def resolve_settings(settings: Settings | None, options: Mapping[str, Any]) -> Settings:
    """`settings`, or the defaults, with `options` applied. `get_call_config` caches this."""
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(f"settings must be a mixnms.Settings, got {type(settings).__name__}")
    if unknown := sorted(set(options) - set(OPTION_NAMES)):
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(OPTION_NAMES)}")
    if settings is None:
        return Settings(**options) if options else _get_default_settings()
    if not options:
        return settings
    if "radius" in options or "iou_threshold" in options:
        options = {"radius": None, "iou_threshold": None, **options}
    if "scorer" not in options and settings.scorer not in BUILT_IN_SCORERS:
        options = {"scorer": settings.kernel_config.scorer, **options}  # the file may have changed
    return replace(settings, **options)


_get_default_settings = cache(Settings)


def _read_groups(value: object) -> tuple[tuple[Label, ...], ...]:
    groups = _to_tuples(() if value is None else value)
    if not isinstance(groups, tuple) or not all(isinstance(group, tuple) for group in groups):
        raise TypeError(f"class_groups must be lists of labels, like [[2, 5, 7]], got {value!r}")
    for label, count in Counter(label for group in groups for label in group).items():
        check_label("a label in class_groups", label)
        if count > 1:
            raise ValueError(f"class_groups must list each label once, got {label!r} {count} times")
    return tuple(group for group in groups if group)


def _to_tuples(value: object) -> object:
    """With built-in scalars, and tuples for lists, sets, ranges and arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_to_tuples, value)) if isinstance(value, list | tuple | set | range) else value
