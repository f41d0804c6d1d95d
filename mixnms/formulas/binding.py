"""The interfaces of the box types, and copies of the formulas for each backend."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, Protocol

from mixnms.formulas import Value, Values, axis_aligned, axis_aligned_2d, axis_aligned_4d, rotated


class Shape(Protocol):
    """A module that defines a box's fields. A prepared box is a raw box with derived fields."""

    RAW_FIELDS: int
    FIELDS: int
    MOMENTS: int
    TILE_SHRINK_FACTOR: float

    def is_valid(self, raw: Values) -> Value: ...
    def prepare_box(self, raw: Values) -> Values: ...
    def get_sizes(self, box: Values) -> Values: ...
    def project_box(self, box: Values, cos: Value, sin: Value) -> Values: ...
    def compute_bounds(self, box: Values, shrink_factor: Value) -> Values: ...
    def compute_ioa(self, box: Values, other: Values) -> Values: ...
    def compute_negative_iou(self, box: Values, other: Values) -> Value: ...
    def compute_moments(self, box: Values, leader: Values, weight: Value) -> Values: ...
    def shift_edges(self, box: Values, shifts: Values) -> Values: ...


class Gaussian(Protocol):
    """A module that models the prepared boxes of one `Shape` as Gaussians."""

    def compute_distance(self, box: Values, other: Values) -> Value: ...
    def compute_divergence(self, box: Values, leader: Values, moments: Values) -> Value: ...
    def compute_merged_box(self, leader: Values, moments: Values) -> Values: ...


SHAPES: dict[str, Shape] = {"axis_aligned": axis_aligned, "rotated": rotated}
GAUSSIANS: dict[str, Gaussian] = {
    "axis_aligned_2d": axis_aligned_2d,
    "axis_aligned_4d": axis_aligned_4d,
    "rotated": rotated,
}


class Binder:
    """Copies modules and functions, with some of their global names replaced.

    Args:
        names: The replacements, such as `xp` and `shape`.
        packages: Prefixes of the modules to copy. Everything else is shared with the original.
        function: Applied to each copied function, such as a compiler's decorator.
        constant: Applied to each global number.
    """

    def __init__(
        self,
        names: dict[str, Any],
        packages: tuple[str, ...] = (),
        function: Callable[[FunctionType], Any] = lambda function: function,
        constant: Callable[[float], Any] = lambda number: number,
    ) -> None:
        self._names = names
        self._packages = ("mixnms.formulas.", *packages)
        self._function = function
        self._constant = constant
        self._copies: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__.startswith(self._packages):
            return self._copy_globals(vars(value))
        if isinstance(value, FunctionType) and value.__module__.startswith(self._packages):
            return self._copy_function(value)
        return self._constant(value) if type(value) in (int, float) else value

    def _copy_globals(self, original: dict[str, Any]) -> ModuleType:
        module_name = original["__name__"]
        if module_name not in self._copies:
            module = self._copies[module_name] = ModuleType(module_name)
            for name, value in original.items():
                setattr(module, name, self(self._names.get(name, value)))
        return self._copies[module_name]

    def _copy_function(self, original: FunctionType) -> Any:
        module = self._copy_globals(original.__globals__)
        if original not in self._copies:
            copy = FunctionType(original.__code__, vars(module), argdefs=original.__defaults__)
            copy.__annotations__ = original.__annotations__
            copy.__dict__.update(original.__dict__)
            self._copies[original] = self._function(copy)
        return self._copies[original]


def get_variant_globals(shape_name: str, gaussian_name: str | None) -> dict[str, object]:
    """The global names that specialize a compiled kernel for a box type. No Gaussian means NMS."""
    shape, gaussian = SHAPES[shape_name], GAUSSIANS[gaussian_name] if gaussian_name else None
    return {
        "shape": shape,
        "gaussian": gaussian,
        "metric": gaussian.compute_distance if gaussian else shape.compute_negative_iou,
        "RAW_FIELDS": shape.RAW_FIELDS,
        "FIELDS": shape.FIELDS,
        "MOMENTS": shape.MOMENTS,
    }
