"""`Postprocess` against `merge_dense`: called eagerly, and through every way of tracing it."""

import math
import pickle
from dataclasses import replace

import onnx
import pytest
import torch

from mixnms.backends.torch import graph_pairs
from mixnms.export import Postprocess
from mixnms.scorer import Calibration, load_default_scorer
from tests.export.graphs import (
    CUDA_KERNELS,
    TENSORRT_OPERATORS,
    build_head,
    export_to_onnx,
    generate_head,
    load_in_onnxruntime,
    load_in_opencv,
    load_in_openvino,
    match_merge_dense,
    profile_nodes,
)
from tests.support.boxes import SCORER_V1, make_image

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")

BOTH_GRAPHS = pytest.mark.parametrize("max_candidates", [None, 128])
CALIBRATION = Calibration(
    bias=[0.02, -0.01, 0.03, 0.0, 0.2],
    label_offsets={1: [0.05, 0.0, -0.05, 0.1, -0.6]},
    aspect_weights=[0.01, 0.02, -0.01, 0.0, 0.1],
    aspect_squared_weights=[0.0, 0.01, 0.0, -0.01, -0.1],
    logit_weights=[0.01, 0.0, 0.0, 0.02, 0.3],
    aspect_mean=-0.2,
    aspect_std=0.6,
    logit_mean=0.5,
    logit_std=1.2,
    std_scale=[1.5, 0.5, 1.0, 2.0],
)
CALIBRATED = {"scorer": replace(load_default_scorer(2), calibration=CALIBRATION), "std": True}
OPTIONS = [
    {"multi_label": False, "candidate_threshold": 0.2, "score_threshold": [0.2, 0.9, 0.5]},
    {"max_detections": 3, "class_agnostic": True, "nested": "merge", "box_format": "xywh"},
    {"score_threshold": {0: 0.7, 2: 0.3}, "class_groups": [[2, 0, 9]], "box_format": "xyxyxyxy"},
    {"dim": 4, "iterations": 3, "alternatives": False, "object_iou_threshold": 0.3},
    {"scorer": SCORER_V1, "temperature": 0.1, "object_iou_threshold": 0.7, "std": True},
    {**CALIBRATED, "score_threshold": 0.4, "box_format": "cxcywh"},
    {**CALIBRATED, "box_format": "cxcywhr"},
]


def generate_multi_label_head(*sizes, box_format="xyxy"):
    boxes, scores = generate_head(*sizes, box_format=box_format)
    return boxes, torch.maximum(scores, 0.5 * scores.roll(1, 2) * (scores.roll(1, 2) > 0.5))


def build_chain(length):
    """Each box is within the radius of the last, so each decides whether the next one leads."""
    rows = [[10 * index, 0, 10 * index + 100, 100] for index in range(length)]
    return build_head([make_image(rows, [0.9 - 0.001 * index for index in range(length)])])


@BOTH_GRAPHS
@pytest.mark.parametrize("options", OPTIONS)
def test_options_are_those_of_merge_dense(options, max_candidates):
    head = generate_multi_label_head(12, 0, 3, box_format=options.get("box_format", "xyxy"))
    outputs = Postprocess(max_candidates=max_candidates, **options)(*head)
    assert all(match_merge_dense(outputs, head, **options))


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_the_default_graph_has_every_option_and_cuda_kernels(options, tmp_path):
    """The sizes reach both sides of each branch."""
    box_format = options.get("box_format", "xyxy")
    heads = [
        generate_multi_label_head(*n, box_format=box_format) for n in ([0], [6, 0, 3], [90, 70])
    ]
    model = export_to_onnx(Postprocess(**options), heads[1])
    run = load_in_onnxruntime(model)
    for head in heads:
        assert all(match_merge_dense(run(*head), head, **options))
    for head in heads[::2]:
        assert_cuda_can_run(profile_nodes(model, head, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_the_fixed_graph_has_every_option_in_opencv_and_cuda_kernels(options, tmp_path):
    head = generate_multi_label_head(12, 0, 3, box_format=options.get("box_format", "xyxy"))
    model = export_to_onnx(Postprocess(max_candidates=128, **options), head, dynamic=False)
    for load in load_in_onnxruntime, load_in_opencv:
        assert all(match_merge_dense(load(model)(*head), head, **options))
    assert_cuda_can_run(profile_nodes(model, head, tmp_path))
    operators = {node.op_type for node in onnx.load_from_string(model).graph.node}
    assert operators <= set(TENSORRT_OPERATORS.split())


def assert_cuda_can_run(nodes):
    assert len(nodes) > 300
    assert not {node[:2] for node in nodes if node[0] not in CUDA_KERNELS.get(node[1], ["Cast"])}
    shapes = [shape for name, _, shape in nodes if name.startswith(("Reduce", "Arg"))]
    assert not [s for s in shapes if 0 in s and s != [0, 2]], "corners sum over their two columns"


@pytest.mark.slow
def test_no_tensor_grows_with_the_square_of_the_classes(tmp_path):
    """Four objects with 1,203 classes each have 2.9 million pairs across classes."""
    boxes, scores = generate_head(4)[0][:, ::6], torch.zeros(1, 4, 1203)
    head = boxes, scores.uniform_(0.002, 0.05, generator=torch.Generator().manual_seed(0))
    model = export_to_onnx(Postprocess(max_detections=5000), head)
    assert all(match_merge_dense(load_in_onnxruntime(model)(*head), head, max_detections=5000))
    nodes = [node for node in profile_nodes(model, head, tmp_path) if node[2][1:] != [22, 21]]
    assert max(math.prod(node[2]) for node in nodes) <= 2 * graph_pairs.BLOCK_ROWS * (4 * 1203 + 1)


@BOTH_GRAPHS
@pytest.mark.parametrize("threshold", [0.6, [0.2, 0.9, 0.5]])
def test_a_threshold_tensor_replaces_the_score_threshold(threshold, max_candidates):
    head, module = (
        generate_head(12, 3),
        Postprocess(score_threshold=0.8, max_candidates=max_candidates),
    )
    outputs = module(*head, torch.tensor(threshold))
    assert all(match_merge_dense(outputs, head, score_threshold=threshold))


def test_a_calibration_for_other_labels_is_rejected():
    boxes, scores = generate_head(1)
    with pytest.raises(ValueError, match="calibrated for the label 1, but"):
        Postprocess(**CALIBRATED)(boxes, scores[..., :1])


def test_string_labels_are_rejected():
    with pytest.raises(TypeError, match="need integers, got 'cat'"):
        Postprocess(score_threshold={"cat": 0.5})


def trace_module(method, module, example):
    if method == "torch.jit.trace":
        return torch.jit.trace(module, example, check_trace=False)
    if method == "openvino.convert_model":
        import openvino

        return load_in_openvino(openvino.convert_model(module, example_input=example))
    return load_in_onnxruntime(export_to_onnx(module, example, dynamo=method == "dynamo"))


@BOTH_GRAPHS
@pytest.mark.parametrize(
    "method", ["torch.jit.trace", "torchscript", "dynamo", "openvino.convert_model"]
)
@pytest.mark.slow
def test_a_trace_holds_nothing_of_its_example(method, max_candidates):
    run = trace_module(method, Postprocess(max_candidates=max_candidates), generate_head(1, 2))
    flat = [[5, 5, 5, 9], [5, 5, 5, 9], [0, 0, 0, 0], [0, 0, 20, 20], [1, 0, 20, 20]]
    heads = [
        generate_head(20, seed=5),
        generate_head(3, 0, 9),
        generate_head(0),
        build_head([make_image(flat, [0.5] * 5)]),
    ]
    if max_candidates is None:
        heads += [
            build_chain(100),
            generate_head(200, 90),
            (torch.zeros(2, 0, 4), torch.zeros(2, 0, 3)),
        ]
    for head in heads:
        assert all(match_merge_dense(run(*head), head))


@pytest.mark.slow
def test_a_random_example_of_full_size_can_be_exported():
    example = torch.rand(1, 8400, 4).cumsum(2), torch.rand(1, 8400, 80)
    head = build_head([make_image([[0, 0, 50, 50], [1, 0, 51, 50]])], classes=80)
    assert all(
        match_merge_dense(load_in_onnxruntime(export_to_onnx(Postprocess(), example))(*head), head)
    )


@pytest.mark.slow
def test_the_fixed_graph_compiles_whole():
    options = {"score_threshold": {1: 0.6}, "class_groups": [[0, 1]]}
    module = Postprocess(max_candidates=64, **options)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert all(match_merge_dense(compiled(*generate_head(3, 9)), generate_head(3, 9), **options))


def test_the_fixed_graph_reports_when_it_is_too_small():
    head = generate_head(10, 11, 0)  # six candidates for each object
    outputs = Postprocess(max_candidates=60)(*head)
    assert outputs[5].tolist() == [False, True, False]
    assert all(match_merge_dense(outputs, head, max_candidates=60))


def test_the_fixed_graph_reports_when_a_chain_is_too_long():
    module = Postprocess(max_candidates=128)
    assert module(*build_chain(100)).incomplete.all()
    assert not module(*build_chain(10)).incomplete.any()
    assert all(match_merge_dense(module(*build_chain(10)), build_chain(10)))


@BOTH_GRAPHS
@pytest.mark.slow
@pytest.mark.parametrize("on_invalid", ["raise", "drop"])
def test_invalid_rows_do_not_affect_the_others(max_candidates, on_invalid):
    boxes, scores = generate_head(5, anchors=40)
    clean = boxes.clone(), scores.clone()
    boxes[0, 30:32], scores[0, 30:33] = torch.tensor([[torch.nan], [torch.inf]]), 0.9
    scores[0, 32] = torch.nan
    boxes[0, 33] = clean[0][0, 33] = torch.tensor([900.0, 900, 950, 950])
    scores[0, 33, 1], clean[1][0, 33, 1] = 1.004, 1.0
    boxes[0, 34] = clean[0][0, 34] = torch.tensor([50.0, 50, 49.9, 90])
    scores[0, 34, 0] = clean[1][0, 34, 0] = 0.3
    module = Postprocess(max_candidates=max_candidates, on_invalid=on_invalid)
    for run in module, load_in_onnxruntime(export_to_onnx(module, clean)):
        assert all(match_merge_dense(run(boxes, scores), clean, on_invalid=on_invalid))


@BOTH_GRAPHS
def test_half_precision_inputs_are_merged_in_float32(max_candidates):
    boxes, scores = generate_head(8)
    head = (boxes * 8).half(), scores.half()  # their areas overflow float16
    outputs = Postprocess(max_candidates=max_candidates).half()(*head)
    assert all(match_merge_dense(outputs, [value.float() for value in head]))


def test_a_model_that_holds_it_can_be_saved():
    restored = pickle.loads(pickle.dumps(Postprocess(score_threshold={1: 0.5})))
    assert all(
        match_merge_dense(restored(*generate_head(5)), generate_head(5), score_threshold={1: 0.5})
    )


def test_the_fixed_graph_never_reads_a_value():
    """So it can be captured as a CUDA graph. Tensors on the meta device have no values."""
    head = [value.to("meta") for value in generate_head(2, 2)]
    assert Postprocess(max_candidates=32, max_detections=7)(*head).boxes.shape == (2, 7, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_detections": 0}, "max_detections must be at least 1"),
        ({"max_candidates": 0}, "max_candidates must be at least 1, or None"),
        ({"score_threshold": 25}, "score_threshold must be from 0 to 1"),
        ({"score_threshold": [0.5, 0.5]}, "score_threshold has 2 entries"),
        ({"box_format": "cxcywhr"}, r"shapes \[B, A, 5\] and \[B, A, C\], got \[1, 6, 4\]"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Postprocess(**options)(*generate_head(1))


def test_an_old_opset_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs ONNX opset 18"):
        torch.onnx.export(
            Postprocess(), generate_head(1), tmp_path / "x", dynamo=False, opset_version=17
        )
