"""Check the caller's arrays and convert them to a backend's `Batch`.

Types, shapes and dtypes are checked here. A backend checks the values as it reads them, and
`validation` handles the invalid ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from mixnms import arrays, conversion
from mixnms.arrays import Array, is_tensor
from mixnms.backends import Backend, Batch
from mixnms.conversion.box_formats import BoxFormat
from mixnms.conversion.call_config import CallConfig
from mixnms.conversion.labels import encode_labels, read_opaque_labels
from mixnms.kernel_config import MAX_BOXES

if TYPE_CHECKING:
    import torch

    from mixnms.arrays import DType

UserInput: TypeAlias = Any
"""An argument that has not been checked: a tensor, or anything that NumPy can convert."""
ImageInputs = tuple[UserInput, UserInput, UserInput]
"""Boxes, scores and labels (or None)."""

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_ARGUMENT_NAMES = "boxes", "scores", "labels"


class InputSpec(NamedTuple):
    """The device and dtypes of the caller's inputs, which the results take."""

    device: torch.device | str | None
    """None for NumPy arrays."""
    dtypes: tuple[DType, DType, DType | None] | None = None
    """Of boxes, scores and labels. None means float32, float32 and int64."""
    opaque_labels: ndarray | None = None
    """[N] the caller's labels, if the batch has ids in their place."""

    @property
    def narrow_score_dtype(self) -> DType | None:
        """The dtype of the returned scores, if it is narrower than that of the computation."""
        if self.dtypes is None:
            return None
        boxes, scores = map(arrays.get_float_dtype, self.dtypes[:2])
        return scores if scores.itemsize < max(boxes.itemsize, 4) else None


ARRAYS, CPU_TENSORS = InputSpec(None), InputSpec("cpu")


def read_image(
    boxes: UserInput,
    scores: UserInput,
    labels: UserInput,
    config: CallConfig,
    on_host: bool = False,
    offsets: list[int] | None = None,
    suffix: str = "",
) -> tuple[Batch[Any], InputSpec, Backend]:
    """The inputs as a batch, their spec, and the backend that takes this batch.

    Args:
        on_host: Return arrays, whichever backend is selected.
        offsets: The inputs are several images, concatenated.
        suffix: Follows an argument's name in errors, to identify an image of a batch.
    """
    # A function call costs microseconds with cold caches, so the usual inputs take none.
    inputs, backend, spec = (boxes, scores, labels), config.default_backend, ARRAYS
    if type(boxes) is not ndarray and backend is not None:
        try:
            if boxes.is_cpu:
                boxes, scores, spec = boxes.numpy(), scores.numpy(), CPU_TENSORS
                labels = labels if labels is None else labels.numpy()
        except (AttributeError, TypeError, RuntimeError):  # not tensors, bfloat16, requires_grad
            backend = None
    if labels is None and type(scores) is ndarray:
        labels = np.zeros(scores.shape, _INT64)
    if (
        backend is None
        or not type(boxes) is type(scores) is type(labels) is ndarray
        or not (boxes.dtype is scores.dtype is _FLOAT32 and labels.dtype is _INT64)
    ):
        (boxes, scores, labels), spec = _convert_inputs(inputs, config, on_host, offsets, suffix)
        backend = config.get_backend(type(scores) is ndarray, spec.device, spec.narrow_score_dtype)

    shape, columns = scores.shape, config.box_format.columns
    if len(shape) != 1 or labels.shape != shape or boxes.shape != (shape[0], columns):
        _check_shapes(boxes, scores, labels, config.box_format, suffix)
        boxes = boxes.reshape(0, columns)
    if shape[0] > MAX_BOXES:
        raise _make_size_error(shape[0])
    return Batch(boxes, scores, labels, offsets), spec, backend


def _convert_inputs(
    inputs: ImageInputs, config: CallConfig, on_host: bool, offsets: list[int] | None, suffix: str
) -> tuple[ImageInputs, InputSpec]:
    """Any inputs as arrays or tensors in a backend's dtypes."""
    labels, table = inputs[2], config.kernel_config.class_table
    if isinstance(labels, float):
        raise TypeError(
            f"labels must have shape [N], got the float {labels}. "
            "merge() has no positional iou_threshold argument"
        )
    is_ready = is_tensor(labels) and conversion.tensors.is_backend_format(*inputs)
    if is_ready and not (on_host or config.checks_labels) and config.keeps_tensors(labels, offsets):
        return inputs, InputSpec(labels.device)
    opaque_labels = read_opaque_labels(labels, table)
    values = list(inputs[:2] if labels is None or opaque_labels is not None else inputs)
    device = get_common_device(values, suffix)
    if device is None:
        values = [arrays.to_array(value) for value in values]
        if len(values) == 3 and not values[2].size and not isinstance(labels, ndarray):
            values[2] = values[2].astype(_INT64)  # NumPy makes an empty list float64
    dtypes = values[0].dtype, values[1].dtype, values[2].dtype if len(values) == 3 else None
    if device is not None:
        if on_host or not config.keeps_tensors(values[1], offsets):
            values = conversion.tensors.copy_to_host(values)
        else:
            values = [conversion.tensors.to_tensor(value, device) for value in values]

    if opaque_labels is not None:
        ids = encode_labels(opaque_labels, table, f"labels{suffix}")
        values.append(arrays.convert_like(ids, values[1]))
    elif labels is None:
        xp = arrays.get_namespace(values[1])
        values.append(xp.zeros_like(values[1], dtype=xp.int64))
    converted = promote_dtypes(values[0], values[1], values[2], suffix)
    if opaque_labels is None:
        config.check_labels(converted[2], f"labels{suffix}")
    return converted, InputSpec(device, dtypes, opaque_labels)


def get_common_device(values: Sequence[UserInput], suffix: str = "") -> torch.device | None:
    """The device of tensors, or None for arrays. A mixture raises."""
    devices = [value.device if is_tensor(value) else None for value in values]
    if devices.count(devices[0]) < len(devices):
        actual = ", ".join(
            f"{name}{suffix} is {_describe_type(value)}"
            for name, value in zip(_ARGUMENT_NAMES, values, strict=False)
        )
        raise ValueError(f"expected only tensors on one device, or only arrays, but {actual}")
    return devices[0]


def read_head(
    boxes: UserInput, scores: UserInput, config: CallConfig
) -> tuple[UserInput, UserInput, InputSpec]:
    """Check [B, A, F] boxes and [B, A, C] scores, or add B = 1. Those on a device stay there."""
    device, inputs = get_common_device((boxes, scores)), (boxes, scores)
    if device is None or (boxes.is_cpu and config.backend_name == "numba"):
        if device is not None and scores.itemsize == 2:  # NumPy casts float16 many times slower
            scores = scores.float()
        boxes, scores = arrays.to_array(boxes), arrays.to_array(scores)
    columns, shape = config.box_format.columns, scores.shape
    if len(shape) not in (2, 3) or boxes.shape != (*shape[:-1], columns):
        raise ValueError(
            f"boxes and class_scores must have shapes [B, A, {columns}] and [B, A, C], or "
            f"[A, {columns}] and [A, C], got {list(boxes.shape)} and {list(shape)}"
        )
    if (score_count := shape[-2] * shape[-1]) >= 2**32:
        raise ValueError(f"an image may have under {2**32:,} class scores, got {score_count:,}")
    if len(shape) == 2:
        boxes, scores = boxes[None], scores[None]
    if boxes.dtype is scores.dtype is _FLOAT32:
        if device is None:
            return boxes, scores, ARRAYS
        if inputs[0].itemsize == inputs[1].itemsize == 4:  # not converted from a half precision
            return boxes, scores, CPU_TENSORS
    dtypes = (boxes.dtype, scores.dtype) if device is None else (inputs[0].dtype, inputs[1].dtype)
    if isinstance(boxes, ndarray):
        boxes, scores, _ = promote_dtypes(boxes, scores, np.empty(0, _INT64))
    return boxes, scores, InputSpec(device, (*dtypes, None))


def zip_images(
    boxes_list: Sequence[UserInput],
    scores_list: Sequence[UserInput],
    labels_list: Sequence[UserInput] | None,
) -> list[ImageInputs]:
    labels_list = [None] * len(boxes_list) if labels_list is None else labels_list
    if not len(boxes_list) == len(scores_list) == len(labels_list):
        raise ValueError(
            "boxes_list, scores_list and labels_list must be equally long, got "
            f"{len(boxes_list)}, {len(scores_list)} and {len(labels_list)}"
        )
    return list(zip(boxes_list, scores_list, labels_list, strict=True))


def read_images(
    images: list[ImageInputs], config: CallConfig, on_host: bool = False
) -> tuple[Batch[Any], InputSpec, Backend]:
    """`read_image` for one or more images."""
    try:
        row_counts, (boxes, scores, labels) = _concatenate_images(images, config)
        return read_image(boxes, scores, labels, config, on_host, [0, *accumulate(row_counts)])
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        batch_error = error
    for index, image in enumerate(images):  # slower, but the error names the image
        read_image(*image, config, on_host, suffix=f"_list[{index}]")
    if len(types := {_describe_type(image[0]) for image in images if len(image[0])}) > 1:
        raise ValueError(f"boxes_list must be all of one type, got {' and '.join(sorted(types))}")
    if len({image[2] is None for image in images}) > 1:
        raise ValueError("labels_list must have labels in every entry, or be None")
    raise batch_error


def _concatenate_images(
    images: list[ImageInputs], config: CallConfig
) -> tuple[list[int], list[UserInput]]:
    """Each image's number of boxes, and all images as one. Raises if they are inconsistent."""
    columns = list(zip(*images, strict=True))
    row_counts = _get_lengths(columns[0])
    # An empty image is often a placeholder of any dtype, which must not promote the others'.
    non_empty = [index for index, count in enumerate(row_counts) if count] or [0]
    are_tensors = is_tensor(images[non_empty[0]][0])
    concatenated: list[UserInput] = []
    for name, column in zip(_ARGUMENT_NAMES, columns, strict=True):
        if column[0] is None and all(part is None for part in column):
            concatenated.append(None)
            continue
        if concatenated and _get_lengths(column) != row_counts:
            raise ValueError(f"{name}_list and boxes_list have different numbers of rows")
        parts, table = [column[index] for index in non_empty], config.kernel_config.class_table
        if name == "labels" and any(read_opaque_labels(p, table) is not None for p in parts):
            # NumPy would convert numbers among strings to strings.
            concatenated.append(np.concatenate([np.asarray(part, object) for part in parts]))
        elif are_tensors:
            concatenated.append(conversion.tensors.concatenate_parts(parts, name == "labels"))
        elif any(map(is_tensor, parts)):
            raise TypeError(f"{name}_list has both tensors and arrays")
        else:
            concatenated.append(np.concatenate([arrays.to_array(part) for part in parts]))
    return row_counts, concatenated


def _get_lengths(parts: Sequence[UserInput]) -> list[int]:
    try:
        return [part.shape[0] for part in parts]  # a tensor's `len` is slow
    except AttributeError:
        return [len(part) for part in parts]


def promote_dtypes(
    boxes: Array, scores: Array, labels: Array, suffix: str = ""
) -> tuple[Array, Array, Array]:
    """To int64 labels, and to float32, in which areas do not overflow, unless one is float64."""
    xp = arrays.get_namespace(boxes)
    if boxes.dtype == scores.dtype == xp.float32 and labels.dtype == xp.int64:
        return boxes, scores, labels
    for name, values in zip(_ARGUMENT_NAMES, (boxes, scores, labels), strict=True):
        if values.dtype.kind not in "biuf" if isinstance(values, ndarray) else values.is_complex():
            expected = "all integers or all strings" if name == "labels" else "real numbers"
            raise TypeError(f"{name}{suffix} must be {expected}, got dtype {values.dtype}")
    dtype = xp.float64 if xp.float64 in (boxes.dtype, scores.dtype) else xp.float32
    with np.errstate(invalid="ignore"):
        integers = arrays.cast_array(labels, xp.int64)
    is_float = arrays.get_float_dtype(labels.dtype) == labels.dtype
    if is_float and len(fractional := arrays.find_nonzero(integers != labels)):
        row = int(fractional[0])
        raise ValueError(
            f"labels{suffix} must be integers or strings, got {labels[row].tolist()} in row {row}: "
            "are scores and labels swapped?"
        )
    return arrays.cast_array(boxes, dtype), arrays.cast_array(scores, dtype), integers


def _check_shapes(
    boxes: Array, scores: Array, labels: Array, box_format: BoxFormat, suffix: str
) -> None:
    """Raise, unless the only irregularity is `boxes` of shape [0]."""
    if boxes.shape != (0,) and (boxes.ndim != 2 or boxes.shape[1] != box_format.columns):
        hint = ": use merge_batch or merge_dense for a batch" if boxes.ndim == 3 else ""
        if boxes.shape[1:] == (4, 2):
            hint = ': reshape corners to [N, 8], and pass box_format="xyxyxyxy"'
        raise ValueError(
            f"boxes{suffix} must have shape [N, {box_format.columns}] in the format "
            f"{box_format.name!r}, got {list(boxes.shape)}{hint}"
        )
    for name, values in ("scores", scores), ("labels", labels):
        if values.shape != (len(boxes),):
            raise ValueError(
                f"{name}{suffix} must have shape [{len(boxes)}], one for each box, "
                f"got {list(values.shape)}"
            )


def _describe_type(values: UserInput) -> str:
    return f"a tensor on {values.device}" if is_tensor(values) else "an array"


def _make_size_error(count: int) -> ValueError:
    return ValueError(f"a call takes at most {MAX_BOXES:,} boxes, got {count:,}: split the input")
