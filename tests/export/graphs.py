"""Heads to feed to a graph, ways to export and run it, and a comparison with `merge_dense`."""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import mixnms
from tests.support.boxes import convert_format, make_clusters

INPUT_NAMES = ["boxes", "class_scores"]

# From ONNX-TensorRT's docs/operators.md for TensorRT 10.15: those that a fixed graph may need.
TENSORRT_OPERATORS = """
    Abs Add And ArgMax Cast CastLike Clip Concat Constant ConstantOfShape Cos CumSum Div Equal
    Exp Expand Flatten Gather GatherElements GatherND Greater GreaterOrEqual Identity IsNaN Less
    LessOrEqual Log Max Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin
    ReduceSum Relu Reshape ScatterElements Shape Sigmoid Sign Sin Slice Split Sqrt Squeeze Sub TopK
    Transpose Unsqueeze Where Xor
"""

# From the CUDAExecutionProvider table in ONNX Runtime's docs/OperatorKernels.md, at opset 18: the
# operators that have a kernel for each type of their data input.
_ANY_TYPE = """
    Cast Concat ConstantOfShape Equal Expand Flatten Gather GatherElements Identity NonZero Reshape
    Shape Slice Split Squeeze Transpose Trilu Unsqueeze
"""
_NUMERIC = """
    Abs Add Clip CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pow Range
    ReduceMax ReduceMin ReduceSum ScatterElements Sub TopK Where
"""
CUDA_KERNELS = {
    "bool": f"{_ANY_TYPE} And If Not Or Xor".split(),
    "int64": f"{_ANY_TYPE} {_NUMERIC} Loop".split(),
    "float": f"{_ANY_TYPE} {_NUMERIC} Cos Exp Log Reciprocal ReduceMean Sigmoid Sin Sqrt".split(),
}


def build_head(images, anchors=None, classes=3):
    """[B, A, columns] boxes and [B, A, C] scores. Equal boxes share an anchor, as in a detector."""
    anchors = anchors or max(1, *(len(image[0]) for image in images))
    boxes = torch.zeros(len(images), anchors, images[0][0].shape[1])
    class_scores = torch.zeros(len(images), anchors, classes)
    for index, (image_boxes, scores, labels) in enumerate(images):
        distinct, rows = np.unique(image_boxes.numpy(), axis=0, return_inverse=True)
        boxes[index, : len(distinct)] = torch.from_numpy(distinct)
        class_scores[index, rows.ravel(), labels] = scores
    return boxes, class_scores


def generate_head(*sizes, anchors=None, box_format="xyxy", seed=0):
    """A head with this many objects in each image."""
    images = [make_clusters(seed + index, size, jitter=0.1) for index, size in enumerate(sizes)]
    return build_head(
        [(convert_format(boxes, box_format), *rest) for boxes, *rest in images], anchors
    )


def export_to_onnx(module, example, dynamo=False, dynamic=True):
    """With `dynamic`, the numbers of images and anchors are free."""
    common = {"opset_version": 18, "input_names": INPUT_NAMES, "dynamo": dynamo}
    if dynamo:
        shapes = [{0: "batch", 1: "anchors"}] * 2 if dynamic else None
        program = torch.onnx.export(module.eval(), example, dynamic_shapes=shapes, **common)
        return program.model_proto.SerializeToString()
    file, axes = io.BytesIO(), {name: {0: "batch", 1: "anchors"} for name in INPUT_NAMES if dynamic}
    torch.onnx.export(module, example, file, dynamic_axes=axes, **common)
    return file.getvalue()


def load_in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [value.name for value in session.get_inputs()]
    return lambda *head: session.run(None, dict(zip(names, map(np.asarray, head), strict=True)))


def profile_nodes(model, inputs, directory):
    """(operator, type, shape) of the data input of each node that runs, also in subgraphs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(directory / "profile")
    session = onnxruntime.InferenceSession(model, options)
    session.run(
        None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    )
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["cat"] == "Node"]
    return [
        (node["op_name"], *node["input_type_shape"][node["op_name"] == "Where"].popitem())
        for node in nodes
    ]


def load_in_opencv(model):
    import cv2
    import onnx

    graph = onnx.load_from_string(model).graph
    network = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))

    def run_network(*inputs):
        for value, array in zip(graph.input, inputs, strict=True):
            network.setInput(np.ascontiguousarray(array), value.name)
        return network.forward([output.name for output in graph.output])

    return run_network


def load_in_openvino(model):
    """At its default precision, which is bfloat16 on a processor that has it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(model) if isinstance(model, bytes) else model
    compiled = core.compile_model(model, "CPU")  # on one thread it would swallow errors
    return lambda *head: list(compiled([np.asarray(value) for value in head]).values())


def match_merge_dense(outputs, head, **options):
    """For each image, whether the outputs are those of `merge_dense` and then zeros.

    Rounding may swap two outputs of nearly one score, so they are paired by anchor and label.
    """
    boxes, scores, labels, anchors, counts = (torch.as_tensor(value) for value in outputs[:5])
    options = {"max_detections": 300, "max_candidates": None, **options}
    std = torch.as_tensor(outputs[-1]) if options.pop("std", False) else None
    is_equal = []
    for image, expected in enumerate(mixnms.merge_dense(*head, **options)):
        fields = [value[image] for value in (boxes, scores, labels, anchors)]
        count = int(counts[image])
        assert all(len(value) == options["max_detections"] for value in fields)
        assert not any(value[count:].any() for value in fields) and (fields[1].diff() <= 0).all()
        actual, order = (anchors.long() * 10**5 + labels.long())[image, :count].sort()
        expected_keys, expected_order = (expected.keep * 10**5 + expected.labels).sort()
        is_equal.append(
            torch.equal(actual, expected_keys)
            and torch.allclose(fields[0][order], expected.boxes[expected_order], atol=0.02)
            and torch.allclose(fields[1][order], expected.scores[expected_order], atol=1e-3)
            and (
                std is None
                or torch.allclose(std[image][order], expected.std[expected_order], atol=0.01)
            )
        )
    return is_equal
