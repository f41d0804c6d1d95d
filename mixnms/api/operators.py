"""The public functions as Torch operators, which `torch.compile` and `torch.export` record.

All options are passed as one JSON string that includes the scorer, so that an exported program
needs no file. `tracing` makes that string.
"""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.library import custom_op

from mixnms.api import dense, fuse, pipeline
from mixnms.api.tiles import merge_tiles
from mixnms.arrays import get_float_dtype
from mixnms.conversion.call_config import CallConfig, get_call_config
from mixnms.conversion.inputs import zip_images
from mixnms.result import Result
from mixnms.scorer import Scorer
from mixnms.settings import BUILT_IN_SCORERS, OPTION_NAMES

torch.export.register_dataclass(Result, serialized_type_name="mixnms.Result")


@lru_cache(maxsize=64)
def _decode_keywords(text: str, is_nms: bool = False) -> tuple[CallConfig, dict[str, Any]]:
    """The call's config, and the arguments that are specific to its function."""
    keywords = json.loads(text)
    if keywords.get("scorer", "default") not in BUILT_IN_SCORERS:
        keywords["scorer"] = Scorer.from_json(keywords["scorer"])
    if isinstance(thresholds := keywords.get("score_threshold"), dict):  # JSON's keys are strings
        keywords["score_threshold"] = {int(label): value for label, value in thresholds.items()}

    def pop_keywords(*names: str) -> dict[str, Any]:
        return {name: keywords.pop(name) for name in names if name in keywords}

    options = pop_keywords(*(("backend", "on_invalid") if is_nms else OPTION_NAMES))
    common = pop_keywords("box_format", "score_threshold", "max_detections")
    return get_call_config(None, options, **common), keywords


def _clone_fields(result: Result[Tensor]) -> list[Tensor]:
    """An operator's outputs may not share memory."""
    fields = result.boxes, result.scores, result.labels, result.keep, result.assignment, result.std
    return [
        field.clone(memory_format=torch.contiguous_format) for field in fields if field is not None
    ]


@custom_op("mixnms::merge", mutates_args=())
def merge_operator(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, tiles: Tensor | None, keywords: str
) -> list[Tensor]:
    config, arguments = _decode_keywords(keywords)
    if tiles is None and arguments.get("image_size") is None:
        return _clone_fields(pipeline.merge_image(boxes, scores, labels, config))
    return _clone_fields(merge_tiles(boxes, scores, labels, tiles, arguments["image_size"], config))


@custom_op("mixnms::merge_dense", mutates_args=())
def dense_operator(boxes: Tensor, scores: Tensor, keywords: str) -> list[Tensor]:
    """For one image."""
    config, arguments = _decode_keywords(keywords)
    selection = dense.read_selection(**arguments)
    return _clone_fields(dense.merge_heads(boxes, scores, selection, config)[0])


@custom_op("mixnms::fuse", mutates_args=())
def fuse_operator(
    boxes: list[Tensor], scores: list[Tensor], labels: list[Tensor | None], keywords: str
) -> list[Tensor]:
    config, arguments = _decode_keywords(keywords)
    sources, classes = zip_images(boxes, scores, labels), arguments.get("classes")
    return _clone_fields(fuse.fuse_sources(sources, arguments["weights"], classes, config))


@custom_op("mixnms::batched_nms", mutates_args=())
def nms_operator(boxes: Tensor, scores: Tensor, idxs: Tensor | None, keywords: str) -> Tensor:
    config, arguments = _decode_keywords(keywords, is_nms=True)
    return pipeline.suppress_image(boxes, scores, idxs, arguments["iou_threshold"], config).clone()


def _make_output_count(rows: int | SymInt) -> int | SymInt:
    """Unknown, unless there is no input: Inductor refuses indices that may point into nothing."""
    return 0 if type(rows) is int and not rows else torch.library.get_ctx().new_dynamic_size()


def _make_fake_fields(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, rows: int, has_assignment: bool = True
) -> list[Tensor]:
    """The fields of a result for `rows` inputs."""
    count = _make_output_count(rows)

    def new_empty(dtype: Any, *size: int | SymInt) -> Tensor:
        return boxes.new_empty(size, dtype=dtype)

    return [
        new_empty(get_float_dtype(boxes.dtype), count, boxes.shape[-1]),
        new_empty(get_float_dtype(scores.dtype), count),
        new_empty(torch.int64 if labels is None else labels.dtype, count),
        new_empty(torch.int64, count),
        *([new_empty(torch.int64, rows)] if has_assignment else []),
        new_empty(get_float_dtype(boxes.dtype), count, 4),
    ]


merge_operator.register_fake(
    lambda boxes, scores, labels, *_: _make_fake_fields(boxes, scores, labels, boxes.shape[0])
)
dense_operator.register_fake(
    lambda boxes, scores, _: _make_fake_fields(
        boxes, scores, None, boxes.shape[0], has_assignment=False
    )
)
fuse_operator.register_fake(
    lambda boxes, scores, labels, _: _make_fake_fields(
        boxes[0], scores[0], labels[0], sum(source.shape[0] for source in boxes)
    )
)
nms_operator.register_fake(
    lambda boxes, *_: boxes.new_empty(_make_output_count(boxes.shape[0]), dtype=torch.int64)
)
