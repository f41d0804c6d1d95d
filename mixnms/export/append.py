"""Append `Postprocess` to a detector that is already an ONNX model."""

from __future__ import annotations

import io
import warnings
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch

from mixnms.conversion.labels import ScoreThreshold
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.export.inspection import get_metadata, inspect_model, parse_literal
from mixnms.export.rows import HeadToRows

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, ValueInfoProto

OPSET = 18
"""The first in which ScatterElements takes a maximum."""
DEFAULT_THRESHOLD = 0.25
_PREFIX = "mixnms/"


def append_postprocess(
    model: ModelProto,
    *,
    score_threshold: ScoreThreshold = DEFAULT_THRESHOLD,
    candidate_threshold: float | None = None,
    multi_label: bool = False,
    runtime_thresholds: bool = False,
    layout: str | None = None,
    class_count: int | None = None,
    opset: int | None = None,
    **options: Any,
) -> ModelProto:
    """A copy of a raw YOLO export whose first output is merged detections.

    That output keeps its name, and has the rows of Ultralytics' `nms=True` export.
    `max_candidates` adds an output "incomplete", and `std=True` a last output "std".

    Args:
        model: As `onnx.load` returns it.
        score_threshold: As in `Postprocess`, but a label that a mapping lacks gets 0.25.
        candidate_threshold: By default the lowest score threshold, but at most 0.1.
        multi_label: True makes every class of an anchor a candidate, as validation does.
        runtime_thresholds: True replaces the score threshold by an input "score_threshold" with
            one element for each class, or, without `max_candidates`, one for all.
        layout: The head layout of a model without metadata, as `--layout` takes it.
        class_count: For an NMS-free model without class names.
        opset: Of the result, from 18. By default the model's own, or 18 if that is lower.
        **options: The other arguments of `Postprocess`, except `box_format`.

    Raises:
        ValueError: With the reason, for a model that is not such an export.
    """
    import onnx

    if opset is not None and opset < OPSET:
        raise ValueError(
            f"opset={opset} has no ScatterElements with a maximum: use {OPSET} or later"
        )
    info = inspect_model(model, layout)
    class_count = info.spec.class_count or class_count
    if not class_count:
        raise ValueError("its metadata has no class names, so pass --class-count")
    thresholds = ThresholdOptions(score_threshold, candidate_threshold)
    module = HeadToRows(
        info._replace(spec=info.spec._replace(class_count=class_count)),
        score_threshold=thresholds.resolve_score_threshold(DEFAULT_THRESHOLD, range(class_count)),
        candidate_threshold=thresholds.resolve_candidate_threshold(DEFAULT_THRESHOLD),
        multi_label=multi_label,
        **options,
    )
    merged = _convert_opset(model, opset or max(OPSET, _get_opset(model)))
    tail = _export_module(module, merged.graph.output[0], runtime_thresholds)
    tail = _convert_opset(tail, _get_opset(merged))
    _join_graphs(merged.graph, tail.graph)
    merged.ir_version = max(merged.ir_version, tail.ir_version)

    metadata = get_metadata(model)
    if "task" in metadata:  # Ultralytics then takes the rows as they are
        metadata["args"] = str({**parse_literal(metadata, "args"), "nms": True})
    onnx.helper.set_model_props(merged, {**metadata, "mixnms": version("mixnms")})
    return merged


def _get_opset(model: ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _convert_opset(model: ModelProto, opset: int) -> ModelProto:
    """Always returns a copy."""
    import onnx

    if _get_opset(model) == opset:
        return onnx.ModelProto.FromString(model.SerializeToString())
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"ONNX cannot convert it to opset {opset}; export it again at opset {OPSET} ({error})"
        ) from error


def _export_module(module: HeadToRows, raw: ValueInfoProto, has_thresholds: bool) -> ModelProto:
    """`module` as a model of its own, for an input like `raw`.

    This uses the TorchScript exporter, which takes a second. The newer one takes twenty.
    """
    import onnx

    shape, postprocess, file = module.info.shape, module.postprocess, io.BytesIO()
    is_half = raw.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    sizes = [size if isinstance(size, int) else 2 for size in shape]
    inputs = {"raw": torch.zeros(sizes, dtype=torch.float16 if is_half else torch.float32)}
    dynamic_axes = {"raw": {axis: n for axis, n in enumerate(shape) if isinstance(n, str)}}
    if has_thresholds:
        inputs["score_threshold"] = torch.zeros(module.class_count)
        dynamic_axes["score_threshold"] = {} if postprocess.max_candidates else {0: "1 or classes"}
    rows_shape = shape[0], postprocess.max_detections
    shapes: dict[str, Any] = {"rows": (*rows_shape, 6 + module.info.extra_count)}
    shapes |= {"incomplete": rows_shape[:1]} if postprocess.max_candidates else {}
    shapes |= {"std": (*rows_shape, 4)} if postprocess.std else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=list(shapes),
            dynamic_axes=dynamic_axes,
        )
    tail = onnx.load_from_string(file.getvalue())
    for output in tail.graph.output:  # the exporter cannot infer the sizes that follow a NonZero
        element_type = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, shapes[output.name]))
    return tail


def _join_graphs(graph: GraphProto, tail: GraphProto) -> None:
    """Feed the graph's first output to `tail`, whose first output takes its position and name."""
    import onnx

    name = graph.output[0].name
    kept_names = [value.name for value in (*tail.input[1:], *tail.output[1:])]
    tail = onnx.compose.add_prefix_graph(tail, _PREFIX)
    _rename_values(graph, {name: tail.input[0].name})
    _rename_values(tail, {tail.output[0].name: name, **{_PREFIX + n: n for n in kept_names}})
    graph.node.extend(tail.node)
    graph.initializer.extend(tail.initializer)
    graph.input.extend(tail.input[1:])
    graph.output[0].CopyFrom(tail.output[0])
    graph.output.extend(tail.output[1:])


def _rename_values(graph: GraphProto, new_names: dict[str, str]) -> None:
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [new_names.get(name, name) for name in names]
    for value in *graph.input, *graph.output, *graph.value_info:
        value.name = new_names.get(value.name, value.name)
