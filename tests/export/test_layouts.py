"""Head layouts and the options of `append_postprocess`, on models that return a stored head."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torchvision.ops import box_convert

import mixnms
from mixnms import sample
from mixnms.detectors import dump, load_detector
from mixnms.export import append_postprocess
from tests.export.graphs import generate_head, load_in_onnxruntime, load_in_opencv

IMAGE = np.zeros((1, 3, 64, 96), np.float32)
GRID = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(64 // s) for x in range(96 // s)], np.float32
)
BOXES, SCORES = (field.numpy() for field in generate_head(8, anchors=len(GRID)))
CXCYWH = box_convert(torch.from_numpy(BOXES), "xyxy", "cxcywh").numpy()
PEAKS = SCORES.max(2, keepdims=True)
WITH_OBJECTNESS = np.concatenate([CXCYWH, PEAKS**0.5, SCORES / (PEAKS**0.5).clip(1e-9)], 2)
HEADS = {
    "yolov8": np.concatenate([CXCYWH, SCORES], 2).swapaxes(1, 2),
    "yolov5": WITH_OBJECTNESS,
    "nms-free": np.concatenate([BOXES, PEAKS, SCORES.argmax(2)[..., None]], 2, dtype=np.float32),
}
OPTIONS = {"candidate_threshold": 0.1, "score_threshold": 0.25, "multi_label": False}


def build_model(*heads, **metadata):
    """Its outputs depend on the image, so that no runtime folds the whole graph."""
    dtype = helper.np_dtype_to_tensor_dtype(heads[0].dtype)
    nodes = [helper.make_node("ReduceMax", ["image"], ["maximum"], keepdims=0)]
    nodes.append(helper.make_node("Sub", ["maximum", "maximum"], ["zero"]))
    nodes += [helper.make_node("Add", [f"head{i}", "zero"], [f"out{i}"]) for i in range(len(heads))]
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("image", dtype, IMAGE.shape)],
        [helper.make_tensor_value_info(f"out{i}", dtype, h.shape) for i, h in enumerate(heads)],
        [numpy_helper.from_array(head, f"head{i}") for i, head in enumerate(heads)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)
    helper.set_model_props(model, metadata)
    return model


def run_merged(model, *inputs, load=load_in_onnxruntime, **options):
    return load(append_postprocess(model, **options).SerializeToString())(IMAGE, *inputs)


def assert_rows_equal(rows, **options):
    (result,) = mixnms.merge_dense(BOXES, SCORES, **OPTIONS | options)
    expected = np.column_stack([result.boxes, result.scores, result.labels])
    assert len(expected) and not rows[0, len(expected) :].any()
    np.testing.assert_allclose(rows[0, : len(expected)], expected, atol=0.01)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("max_candidates", [None, 64])
@pytest.mark.parametrize("layout", HEADS)
def test_export_takes_the_layout_of_a_model_without_metadata(layout, max_candidates):
    options = {"layout": layout, "class_count": 3, "max_candidates": max_candidates}
    load = load_in_opencv if max_candidates else load_in_onnxruntime
    assert_rows_equal(run_merged(build_model(HEADS[layout]), load=load, **options)[0])


@pytest.mark.parametrize("layout", HEADS)
def test_dump_takes_the_layout_of_a_model_without_metadata(layout, tmp_path):
    onnx.save(build_model(HEADS[layout]), tmp_path / "model.onnx")
    detector = load_detector(tmp_path / "model.onnx", layout=layout)
    image = next(iter(dump(detector, sample.DIRECTORY, score_cut=0.01)))
    np.testing.assert_allclose(image.scores, np.sort(PEAKS[PEAKS > 0.01])[::-1], atol=1e-6)


@pytest.mark.slow
def test_yolox_may_have_decoded_its_boxes(tmp_path):
    raw = np.random.default_rng(0).random((1, len(GRID), 7), np.float32)
    boxes = np.concatenate([raw[..., :2] + GRID[:, :2], np.exp(raw[..., 2:4])], 2) * GRID[:, 2:]
    decoded = build_model(np.concatenate([boxes, raw[..., 4:]], 2))
    (rows,) = run_merged(decoded)
    assert rows.any() and np.allclose(rows, run_merged(build_model(raw))[0], atol=1e-3)
    onnx.save(decoded, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="pass --layout yolox for BGR"):
        load_detector(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("heads", "layout", "reason"),
    [
        ([np.zeros((1, 3, n, n, 85), np.float32) for n in (8, 4, 2)], None, "not a decoded head"),
        ([HEADS["yolov8"]], None, "no metadata that gives its layout"),
        ([HEADS["yolov5"]], "nms-free", "not the layout nms-free"),
        ([HEADS["yolov5"]], "yolov8", r"not in \[0, 1\]"),
        ([HEADS["yolov5"] - 0.5], None, r"not in \[0, 1\]"),
        ([HEADS["yolov5"] + np.float32([500] * 4 + [0] * 4)], None, "boxes are neither"),
    ],
)
def test_an_unreadable_model_gets_one_line_with_the_layouts(tmp_path, heads, layout, reason):
    onnx.save(build_model(*heads), tmp_path / "model.onnx")
    pattern = f"^[^\n]*{reason}[^\n]*yolov8[^\n]*yolov5[^\n]*yolox[^\n]*nms-free[^\n]*$"
    with pytest.raises(ValueError, match=pattern):
        append_postprocess(build_model(*heads), layout=layout)
    with pytest.raises(ValueError, match=pattern):
        load_detector(tmp_path / "model.onnx", layout=layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "yolo"}, "layout must be one of"),
        ({"layout": "nms-free"}, "pass --class-count"),
        ({"opset": 12}, "opset=12 has no ScatterElements with a maximum: use 18"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        append_postprocess(build_model(HEADS["nms-free"]), **options)


@pytest.mark.slow
@pytest.mark.parametrize("max_candidates", [None, 64])
def test_thresholds_as_an_input_and_std_as_an_output(max_candidates):
    options = {"runtime_thresholds": True, "std": True, "max_candidates": max_candidates}
    merged = append_postprocess(build_model(HEADS["yolov8"]), layout="yolov8", opset=19, **options)
    onnx.checker.check_model(merged, full_check=True)
    assert merged.opset_import[0].version == 19
    assert [merged.graph.input[1].name, merged.graph.output[-1].name] == ["score_threshold", "std"]
    run = (load_in_opencv if max_candidates else load_in_onnxruntime)(merged.SerializeToString())
    for threshold in [0.15, 0.9, 0.5], [0.6] * (3 if max_candidates else 1):
        rows, *_, std = run(IMAGE, np.float32(threshold))
        result = assert_rows_equal(rows, score_threshold=np.broadcast_to(threshold, 3))
        np.testing.assert_allclose(std[0, : len(result)], result.std, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("class_count", "dtype"), [(2048, np.float16), (4585, np.float32)])
def test_a_float16_model_keeps_its_labels_exact(class_count, dtype):
    head, label = np.zeros((1, 4 + class_count, 2), np.float16), min(4001, class_count - 1)
    head[0, :4], head[0, 4 + label, 0] = 400, 0.9
    merged = append_postprocess(build_model(head), layout="yolov8")
    (rows,) = load_in_onnxruntime(merged.SerializeToString())(IMAGE.astype(np.float16))
    assert rows.dtype == dtype and rows[0, 0, [0, 2, 5]].tolist() == [200, 600, label]
