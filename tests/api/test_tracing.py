"""Under a tracer or an ONNX exporter, a function gives a right graph or names `Postprocess`."""

import io

import onnxruntime
import openvino
import pytest
import torch
from torch.export import Dim

import mixnms
from tests.support.boxes import MERGERS, SUPPRESSORS, make_clusters

pytestmark = pytest.mark.filterwarnings("ignore")


class Ending(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, boxes, scores, labels):
        actual = self.function(boxes, scores, labels)
        return actual if isinstance(actual, torch.Tensor) else actual.boxes


def in_runtime(model):
    session = onnxruntime.InferenceSession(model)
    names = [each.name for each in session.get_inputs()]
    return lambda *image: session.run(
        None, {n: x.numpy() for n, x in zip(names, image, strict=False)}
    )[0]


def torchscript_onnx(module, example):
    file, names = io.BytesIO(), ["boxes", "scores", "labels"]
    axes = {name: [0] for name in names}
    torch.onnx.export(module, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return in_runtime(file.getvalue())


def dynamo_onnx(module, example):
    shapes = ({0: Dim("rows")},) * 3
    program = torch.onnx.export(module, example, dynamic_shapes=shapes, dynamo=True, verbose=False)
    return in_runtime(program.model_proto.SerializeToString())


def with_openvino(module, example):
    converted = openvino.convert_model(module, example_input=example)
    model = openvino.compile_model(converted, "CPU")
    return lambda *image: model([each.numpy() for each in image[: len(model.inputs)]])[0]


RECORDERS = [torch.jit.trace, torchscript_onnx, dynamo_onnx, with_openvino]
REFUSING = {
    **MERGERS,
    "merge_dense": lambda boxes, scores, _: mixnms.merge_dense(boxes[None], scores[None, :, None])[
        0
    ],
    "reduce_mixture": lambda boxes, scores, _: (
        mixnms.reduce_mixture(scores, boxes, boxes.abs().diag_embed(), 2).means
    ),
}


@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("name", REFUSING)
@pytest.mark.slow
def test_merging_raises(record, name):
    with pytest.raises(Exception, match=r"mixnms\.export\.Postprocess"):
        record(Ending(REFUSING[name]).eval(), make_clusters(0))


@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.parametrize("name", SUPPRESSORS)
@pytest.mark.slow
def test_nms_is_right_on_other_boxes(record, name):
    recorded = record(Ending(SUPPRESSORS[name]).eval(), make_clusters(0))
    for objects in 3, 40:
        boxes, *rest = make_clusters(objects, objects)
        image = boxes - 200, *rest  # at negative coordinates, torchvision's classes would collide
        assert recorded(*image).tolist() == SUPPRESSORS[name](*image).tolist()
