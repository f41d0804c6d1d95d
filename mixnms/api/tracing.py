"""What the public functions do while Torch records them.

`torch.compile` and `torch.export` get the operators. TorchScript's tracer, the ONNX exporters and
OpenVINO's converter would record the example's result as a constant, or an operator that no
runtime has, so for them NMS becomes torchvision's and everything else raises.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import SymFloat, SymInt
from torch.fx.experimental.symbolic_shapes import guard_scalar

from mixnms.api import operators
from mixnms.conversion.inputs import ImageInputs
from mixnms.result import Result
from mixnms.settings import BUILT_IN_SCORERS, OPTION_NAMES, Settings, resolve_settings


def record_merge(
    image: ImageInputs,
    tiles: Any,
    settings: Settings | None,
    options: dict[str, object],
    **arguments: object,
) -> Result[Any]:
    check_graph_type("merge")
    boxes, scores, labels = map(_detach_optional, image)
    keywords = _encode_keywords(settings, options, arguments)
    return Result(
        *operators.merge_operator(boxes, scores, labels, _detach_optional(tiles), keywords)
    )


def record_merge_dense(
    boxes: Any,
    scores: Any,
    settings: Settings | None,
    options: dict[str, object],
    **arguments: object,
) -> Result[Any] | list[Result[Any]]:
    check_graph_type("merge_dense")
    keywords = _encode_keywords(settings, options, arguments)

    def record_image(boxes: Any, scores: Any) -> Any:
        fields = operators.dense_operator(boxes.detach(), scores.detach(), keywords)
        return Result(fields[0], fields[1], fields[2], fields[3], None, fields[4])

    if scores.ndim == 2:
        return record_image(boxes, scores)
    return [record_image(*head) for head in zip(boxes.unbind(), scores.unbind(), strict=True)]


def record_fuse(
    sources: list[ImageInputs],
    settings: Settings | None,
    options: dict[str, object],
    **arguments: object,
) -> Result[Any]:
    check_graph_type("fuse")
    columns = [[_detach_optional(source[column]) for source in sources] for column in range(3)]
    return Result(
        *operators.fuse_operator(*columns, _encode_keywords(settings, options, arguments))
    )


def record_nms(image: ImageInputs, iou_threshold: float, options: dict[str, object]) -> Any:
    boxes, scores, labels = map(_detach_optional, image)
    if not _is_external_graph():
        keywords = _encode_keywords(None, options, {"iou_threshold": iou_threshold})
        return operators.nms_operator(boxes, scores, labels, keywords)
    from torchvision.ops import nms

    if labels is not None:  # offset the classes by more than the extent of all boxes
        coordinates = torch.cat([boxes.reshape(-1), boxes.new_zeros(1)])
        boxes = boxes + labels.to(boxes.dtype)[:, None] * (
            coordinates.max() - coordinates.min() + 1
        )
    return nms(boxes, scores, iou_threshold)


def check_graph_type(function: str) -> None:
    if _is_external_graph():
        raise RuntimeError(
            f"mixnms.{function} cannot be traced or exported to ONNX or OpenVINO: end the model in "
            "mixnms.export.Postprocess, which can"
        )


@torch.compiler.assume_constant_result
def _is_external_graph() -> bool:
    return torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()


def _detach_optional(values: Any) -> Any:
    return None if values is None else values.detach()


def _encode_keywords(
    settings: Settings | None, options: dict[str, object], arguments: dict[str, object]
) -> str:
    """`options` are fields of `Settings`, and `arguments` the function's other keywords."""
    # Older Dynamo cannot hand a frozen dataclass to `_to_json`, so it gets the fields.
    fields = {} if settings is None else {name: getattr(settings, name) for name in OPTION_NAMES}
    return _to_json(_make_constant(fields), _make_constant(options), _make_constant(arguments))


def _make_constant(value: Any) -> Any:
    """Dynamo makes a symbol of a number that may vary. This makes it recompile for item value."""
    if isinstance(value, (list, tuple)):  # older Dynamo cannot trace `list | tuple`
        return [_make_constant(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _make_constant(item) for key, item in value.items()}
    return guard_scalar(value) if type(value) in (int, float, SymInt, SymFloat) else value


@torch.compiler.assume_constant_result
def _to_json(
    fields: dict[str, Any], options: dict[str, object], arguments: dict[str, object]
) -> str:
    # Invalid options fail now, and not when the program runs.
    settings = resolve_settings(Settings(**fields), options)
    keywords = {name: getattr(settings, name) for name in OPTION_NAMES}
    if settings.scorer not in BUILT_IN_SCORERS:
        keywords["scorer"] = settings.kernel_config.scorer.to_json()
    changed = {name: item for name, item in keywords.items() if item != getattr(Settings, name)}
    return json.dumps(changed | arguments, default=lambda numpy_value: numpy_value.tolist())
