"""What the merging functions return."""

from dataclasses import dataclass, fields
from typing import Any, Generic

from mixnms import arrays
from mixnms.arrays import Array

_LAZY_FIELDS = "keep", "assignment", "std"


@dataclass(eq=False)
class Result(Generic[Array]):
    """The K objects among N boxes, by descending score.

    Its `len` is K. An index, a slice, a list of indices or a mask selects a `Result` of those rows.
    Tensor inputs give tensors on the same device, and all other inputs give arrays.

    Attributes:
        boxes: [K, 4] merged boxes, in the input's format (5 or 8 columns if rotated).
        scores: [K] in [0, 1], on the detector's own scale.
        labels: [K] each leader's label, or zeros if none were passed. Strings are always an array.
        keep: [K] the input row of each output's leader, as in `masks[result.keep]`.
        assignment: [N] each input's row in the output, or -1 if that output was filtered out or the
            input was dropped. None from `merge_dense`.
        std: [K, 4] standard deviation of the left, top, right and bottom edge, in the boxes'
            units. The edges of a rotated box are taken along its own axes.
    """

    __module__ = "mixnms"  # pickles store the public name

    boxes: Array
    scores: Array
    labels: Array
    keep: Array
    assignment: Array | None
    std: Array

    def __len__(self) -> int:
        return self.scores.shape[0]

    def __getitem__(self, index: Any) -> "Result[Array]":
        if isinstance(index, slice):  # Torch has no negative step
            index = list(range(len(self))[index])
        elif arrays.is_tensor(index) and not arrays.is_tensor(self.keep):
            index = arrays.to_array(index)
        rows = arrays.make_range(len(self), self.keep)[index]
        if rows.ndim > 1:
            raise IndexError(f"a Result has one dimension, got an index with {rows.ndim}")
        rows, assignment = rows.reshape(-1), self.assignment
        if assignment is not None:
            assignment = arrays.invert_indices(rows, len(self))[assignment]
        labels = self.labels[rows if arrays.is_tensor(self.labels) else arrays.to_array(rows)]
        boxes, scores, keep = self.boxes[rows], self.scores[rows], self.keep[rows]
        return Result(boxes, scores, labels, keep, assignment, self.std[rows])

    def __reduce__(self) -> tuple[type, tuple[Array | None, ...]]:
        values = (getattr(self, field.name) for field in fields(self))
        # A tensor that is a view of a batch would be pickled with the whole batch.
        return Result, tuple(
            value.clone() if hasattr(value, "clone") else value for value in values
        )


@dataclass
class _LazyField:
    """A descriptor for a field that is missing from a `make_lazy_result` until it is read."""

    name: str

    def __get__(self, result: Result[Any] | None, owner: type) -> Any:
        if result is None:
            return self
        function, *arguments = vars(result)["_lazy_call"]
        for name, values in zip(_LAZY_FIELDS, function(*arguments), strict=True):
            vars(result).setdefault(name, values)
        return vars(result)[self.name]


for _name in _LAZY_FIELDS:  # `__getattr__` would slow down reading the other fields
    setattr(Result, _name, _LazyField(_name))


def make_lazy_result(boxes: Array, scores: Array, labels: Array, *lazy_call: Any) -> Result[Array]:
    """A result that computes `keep`, `assignment` and `std` when one of them is first read.

    `lazy_call` is a function that returns the three, and its arguments. Most callers read none of
    them, and creating a tensor takes as long as merging ten boxes.
    """
    result = object.__new__(Result)
    result.boxes, result.scores, result.labels = boxes, scores, labels
    result._lazy_call = lazy_call  # type: ignore[attr-defined]
    return result
