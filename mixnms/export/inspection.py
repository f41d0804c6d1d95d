"""Determine the head layout of an ONNX detector, from its metadata, shapes and output values."""

from __future__ import annotations

import ast
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixnms.checks import check_choice
from mixnms.export.heads import LAYOUTS, STRIDES, TASKS, HeadSpec, build_yolox_grid, is_nms_free

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto
    from onnxruntime import InferenceSession

    from mixnms.saving import PathLike

PADDING_VALUE = 114
"""The gray level with which every YOLO pads its input."""
_DEFAULT_INPUT_SHAPE = 1, 3, 640, 640
_YOLOV5_ANCHORS_PER_CELL = 3


class ModelInfo(NamedTuple):
    """What `inspect_model` determined about a model and its first output."""

    spec: HeadSpec
    shape: list[int | str]
    """Of the output. A dynamic size is given by its name."""
    extra_count: int
    class_names: dict[int, str]
    """Empty if the metadata has none."""


def load_model(path: PathLike) -> ModelProto:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, format="protobuf")
    except DecodeError:
        raise ValueError("it is not an ONNX model; export the detector to ONNX first") from None
    except onnx.checker.ValidationError as error:  # its external data is missing
        raise ValueError(str(error)) from error


def inspect_model(model: ModelProto, layout: str | None = None) -> ModelInfo:
    """Describe the model's first output, or raise a one-line `ValueError` with the reason."""
    check_choice("layout", layout, (None, *LAYOUTS))
    metadata = get_metadata(model)
    _check_is_raw_detector(model, metadata)
    names = parse_literal(metadata, "names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    shapes = [get_shape(output) for output in model.graph.output]
    shape, task = shapes[0], metadata.get("task")
    if len(shape) != 3:
        raise _build_layout_error(model, "its first output is not a decoded head")
    # A dynamic export may not state its channel count.
    sizes = shape if _is_static(shape[1:]) else list(_run_on_blank_image(model).shape)

    extra_count = 1 if task == "obb" else math.prod(parse_literal(metadata, "kpt_shape") or [0])
    if len(shapes) == 2 and len(shapes[1]) == 4:  # mask prototypes
        extra_count = shapes[1][1] if _is_static(shapes[1][1:2]) else 32
    if layout is None and task and names:
        end2end = metadata.get("end2end") == "True" or sizes[2] == 6 + extra_count
        layout = "nms-free" if is_nms_free(sizes, end2end) else "yolov8"
    layout = layout or _infer_layout(model, int(sizes[1]))

    spec = HeadSpec(layout, len(names) or None, task == "obb")
    channel_axis = 3 - spec.anchor_axis
    shape[channel_axis] = channel_count = int(sizes[channel_axis])
    score_count = channel_count - extra_count - (4 if layout == "yolov8" else 5)
    expected = 1 if layout == "nms-free" else len(names) or max(score_count, 1)
    if score_count != expected:
        classes = f"{len(names)} classes and " if names else ""
        reason = f"that is not the layout {layout} with {classes}{extra_count} extra columns"
        raise _build_layout_error(model, reason)
    if layout != "nms-free":
        spec = spec._replace(class_count=score_count)
    if not task:
        spec = _check_values(model, spec)
    return ModelInfo(spec, shape, extra_count, names)


def get_metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def parse_literal(metadata: dict[str, str], key: str) -> Any:
    """Ultralytics and YOLOv5 store their mappings and lists as Python literals."""
    try:
        value = ast.literal_eval(metadata.get(key, "{}"))
    except (SyntaxError, ValueError):
        value = None
    if not isinstance(value, dict | list | tuple):
        raise ValueError(f"its metadata {key!r} is not a mapping or a list, as Ultralytics writes")
    return value


def get_shape(value: ValueInfoProto) -> list[int | str]:
    return [axis.dim_value or axis.dim_param or "?" for axis in value.type.tensor_type.shape.dim]


def create_blank_input(model: ModelProto) -> np.ndarray:
    """A batch of padding in the model's input dtype. Dynamic sizes get the usual values."""
    import onnx

    image = model.graph.input[0]
    sizes = zip(get_shape(image), _DEFAULT_INPUT_SHAPE, strict=False)
    shape = [size if isinstance(size, int) else default for size, default in sizes]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
    return np.full(shape, PADDING_VALUE, dtype)


def create_session(model: ModelProto) -> InferenceSession:
    from onnxruntime import InferenceSession

    return InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def _is_static(shape: list[int | str]) -> bool:
    return all(isinstance(size, int) for size in shape)


def _check_is_raw_detector(model: ModelProto, metadata: dict[str, str]) -> None:
    if not model.graph.input or not model.graph.output:
        raise ValueError("it is not an ONNX model: it has no inputs or no outputs")
    if "mixnms" in metadata:
        raise ValueError("it already ends in mixnms; start from the raw export")
    has_nms = any("NonMax" in node.op_type or "NMS" in node.op_type for node in model.graph.node)
    if has_nms or parse_literal(metadata, "args").get("nms"):
        raise ValueError("it already ends in NMS; export it again without nms=True")
    if (task := metadata.get("task", "detect")) not in TASKS:
        raise ValueError(f"its task is {task!r}, and only {', '.join(TASKS)} have boxes")
    if metadata.get("head") == "RTDETRDecoder" or "RT-DETR" in metadata.get("description", ""):
        raise ValueError("RT-DETR gives one box for each object, so there is no NMS to replace")


def _build_layout_error(model: ModelProto, reason: str) -> ValueError:
    outputs = " and ".join(str(get_shape(output)) for output in model.graph.output)
    layouts = "; ".join(f"{name}, {description}" for name, description in LAYOUTS.items())
    return ValueError(
        f"it maps {get_shape(model.graph.input[0])} to {outputs}, and {reason}. --layout takes: "
        f"{layouts}"
    )


def _build_grids(model: ModelProto) -> dict[int, Tensor]:
    """The usual three-level and four-level grids of the model's input, by anchor count."""
    size = create_blank_input(model).shape[2:]
    levels = (STRIDES, (*STRIDES, 64)) if len(size) == 2 else ()
    grids = (build_yolox_grid(size[0], size[1], strides) for strides in levels)
    return {len(grid): grid for grid in grids}


def _infer_layout(model: ModelProto, anchor_count: int) -> str:
    for cell_count in _build_grids(model):
        if anchor_count in (cell_count, _YOLOV5_ANCHORS_PER_CELL * cell_count):
            return "yolox" if anchor_count == cell_count else "yolov5"
    raise _build_layout_error(model, "it has no metadata that gives its layout")


def _check_values(model: ModelProto, spec: HeadSpec) -> HeadSpec:
    """Check a layout that the metadata does not confirm. Return `spec` with its grid, if any."""
    rows = _run_on_blank_image(model)[0].float().movedim(spec.anchor_axis - 1, 0)
    scores = rows[:, 4:5]
    if spec.layout != "nms-free":
        scores = rows[:, 4 : 4 + (spec.layout != "yolov8") + (spec.class_count or 0)]
    if not ((scores >= 0) & (scores <= 1.01)).all():
        raise _build_layout_error(model, f"its scores, read as {spec.layout}, are not in [0, 1]")
    # YOLOX exports its boxes raw or decoded, in the same shape. Only their values tell which.
    if spec.layout != "yolox":
        return spec
    grid = _build_grids(model).get(len(rows))
    if grid is not None and (rows[:, :2] / grid[:, 2:] - grid[:, :2]).abs().median() < 2:
        return spec
    is_fixed = _is_static(get_shape(model.graph.input[0])[2:])
    if grid is not None and is_fixed and rows[:, :2].abs().median() < 2:
        return spec._replace(grid=grid)
    reason = "its boxes are neither in pixels nor YOLOX's offsets at a fixed input size"
    raise _build_layout_error(model, reason)


def _run_on_blank_image(model: ModelProto) -> Tensor:
    image = create_blank_input(model)
    if image.dtype.kind == "f":
        image /= 255  # 114 would overflow a float16 model that expects [0, 1]
    try:
        outputs = create_session(model).run(None, {model.graph.input[0].name: image})
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise ValueError(f"ONNX Runtime cannot run it: {' '.join(str(error).split())}") from error
    return torch.from_numpy(outputs[0])
