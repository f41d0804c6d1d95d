"""Convert a backend's output to results with the caller's array type, device and dtypes."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

from numpy import ndarray

from mixnms import arrays, conversion
from mixnms.arrays import Array
from mixnms.backends import BackendOutput
from mixnms.conversion.inputs import ARRAYS, CPU_TENSORS, InputSpec
from mixnms.result import Result, make_lazy_result

_SplitFields = dict[str, list[Any]]
"""Fields of `Result` by name, with a value for each image."""


def build_result(output: BackendOutput[Any], spec: InputSpec) -> Result[Any]:
    """The result of a single image."""
    boxes, scores, labels = output.boxes, output.scores, output.labels
    if spec is ARRAYS or (spec.dtypes is None and type(boxes) is not ndarray):
        return Result(boxes, scores, labels, output.keep, output.assignment, output.std)
    if spec is CPU_TENSORS:
        wrap = conversion.tensors.from_numpy
        return make_lazy_result(wrap(boxes), wrap(scores), wrap(labels), _wrap_lazy_fields, output)
    return build_results(output, spec, None)[0]


def _wrap_lazy_fields(output: BackendOutput[Any]) -> list[Any]:
    fields = output.keep, output.assignment, output.std
    return [None if field is None else conversion.tensors.from_numpy(field) for field in fields]


def build_results(
    output: BackendOutput[Any], spec: InputSpec, offsets: list[int] | None
) -> list[Result[Any]]:
    """A result for each image. With the batch's `offsets`, `keep` becomes relative to the image."""
    counts, assignment = output.counts, output.assignment
    if offsets is None:
        row_counts = [] if assignment is None else [len(assignment)]
    else:
        row_counts = [stop - start for start, stop in pairwise(offsets)]

    def get_lazy_fields() -> dict[str, Any]:
        keep = output.keep
        if offsets is not None:
            keep = keep - arrays.repeat_values(offsets[:-1], counts, keep)
        fields = {"keep": keep, "std": output.std}
        return fields if assignment is None else fields | {"assignment": assignment}

    def split_fields(fields: dict[str, Any]) -> _SplitFields:
        sizes = [row_counts if name == "assignment" else counts for name in fields]
        return dict(zip(fields, _convert_fields(fields, sizes, spec), strict=True))

    main_fields = {"boxes": output.boxes, "scores": output.scores, "labels": output.labels}
    split_lazy_fields: Callable[[], _SplitFields]
    if spec is ARRAYS or spec is CPU_TENSORS or not isinstance(output.keep, ndarray):
        parts = split_fields(main_fields)
        split_lazy_fields = cache(lambda: split_fields(get_lazy_fields()))
    else:  # all at once, so that a device gets one copy
        parts = split_fields(main_fields | get_lazy_fields())
        split_lazy_fields = parts.copy
    if spec.opaque_labels is not None:
        parts["labels"] = arrays.split_rows(
            spec.opaque_labels[arrays.to_array(output.keep)], counts
        )
    images = enumerate(zip(parts["boxes"], parts["scores"], parts["labels"], strict=True))
    return [
        make_lazy_result(*fields, _select_image, split_lazy_fields, image)
        for image, fields in images
    ]


def _select_image(split_lazy_fields: Callable[[], _SplitFields], image: int) -> tuple[Any, ...]:
    parts = split_lazy_fields()
    assignment = parts["assignment"][image] if "assignment" in parts else None
    return parts["keep"][image], assignment, parts["std"][image]


def convert_indices(keep: Array, spec: InputSpec) -> Any:
    if spec is CPU_TENSORS:
        return conversion.tensors.from_numpy(keep)
    if spec.device is None or not isinstance(keep, ndarray):
        return keep
    return conversion.tensors.to_tensor(keep, spec.device)


def _convert_fields(
    fields: dict[str, Any], sizes: list[list[int]], spec: InputSpec
) -> list[list[Any]]:
    """Each field as the caller's type of array, split into parts with its `sizes` of rows."""
    values, device = list(fields.values()), spec.device
    is_from_host = device is not None and isinstance(values[0], ndarray)
    if is_from_host:
        values = list(map(conversion.tensors.from_numpy, values))
    if spec.dtypes:
        boxes, scores = map(arrays.get_float_dtype, spec.dtypes[:2])
        dtypes = {"boxes": boxes, "std": boxes, "scores": scores, "labels": spec.dtypes[2]}
        values = [
            value if (dtype := dtypes.get(name)) is None else arrays.cast_array(value, dtype)
            for name, value in zip(fields, values, strict=True)
        ]
    if device is not None and is_from_host and str(device) != "cpu":
        return conversion.tensors.copy_to_device(values, sizes, device)
    return list(map(arrays.split_rows, values, sizes))
