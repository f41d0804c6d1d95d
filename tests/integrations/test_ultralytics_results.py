"""`result.std` under indexing, conversion, editing and serialization."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor

import mixnms
from tests.integrations.yolo_support import (
    UNSCALED_IMAGE,
    build_head,
    replace_output,
    run_prediction,
)


@pytest.fixture(scope="module")
def attached_model(load_yolo):
    return mixnms.attach(load_yolo("yolov8n"))


@pytest.fixture
def result(attached_model):
    (result,) = run_prediction(attached_model, max_det=12)
    assert len(result.std.unique(dim=0)) == 12
    return result


def test_std_follows_indexing_and_conversion(result):
    assert_close(result[[2, 0]].std, result.std[[2, 0]])
    assert_close(result[1].cpu().std, result.std[1:2])
    assert_close(result.numpy()[::-1].std, result.std.flip(0).numpy())
    for dtype in torch.float16, torch.bfloat16, torch.float64:
        assert_close(result.to(dtype).std, result.std.to(dtype))


def test_std_survives_copies_and_is_pickled_under_its_public_name(result):
    for duplicate in copy.deepcopy(result), pickle.loads(pickle.dumps(result)):
        assert_close((duplicate.std, duplicate[3:].std), (result.std, result.std[3:]))
    stock_state = vars(Results(result.orig_img, "", {}))
    assert {name for name in result.__getstate__() if name not in stock_state} == {"std"}


def test_a_result_with_replaced_boxes_can_be_indexed(result):
    expected = result.std[::2][1:]
    result.boxes = result.boxes[::2]
    assert_close(result[torch.arange(6) > 0].std, expected)


def test_added_rows_are_iterated_and_have_nan_std(result):
    expected = torch.cat([torch.full((12, 4), torch.nan), result.std])
    added = result.boxes.data * torch.tensor([1, 1, 1, 1, 0.5, 1])
    result.update(boxes=torch.cat([added, result.boxes.data]))
    assert_close(torch.cat([row.std for row in result]), expected, equal_nan=True)
    assert json.loads(result.to_json())[0]["std"]["left"] is None


def test_rows_with_equal_scores_keep_their_own_std(load_yolo):
    head = build_head([20, 20, 10, 10, 0.5, 0, 0], [80, 80, 40, 40, 0.5, 0, 0])
    (result,) = run_prediction(mixnms.attach(replace_output(load_yolo("yolov8n"), head)))
    assert result.boxes.conf.tolist() == [0.5, 0.5]
    assert_close(result[[1, 0]].std, result.std.flip(0))


@pytest.mark.parametrize("normalize", [False, True])
def test_to_json_has_std(result, normalize):
    height, width = result.orig_shape if normalize else (1, 1)
    rows = json.loads(result.to_json(normalize=normalize))
    actual = [[row["std"][edge] for edge in ("left", "top", "right", "bottom")] for row in rows]
    np.testing.assert_allclose(
        actual, result.std.numpy() / [width, height, width, height], atol=1e-5
    )


def test_std_follows_the_rows_and_the_type_of_a_subclass(load_yolo, result):
    class CustomResults(Results):
        pass

    class ReversingPredictor(DetectionPredictor):
        def construct_result(self, *args):
            stock = super().construct_result(*args)
            return CustomResults(stock.orig_img, "", stock.names, stock.boxes.data.flip(0)[::2])

    model = mixnms.attach(load_yolo("yolov8n"))
    (actual,) = run_prediction(model, max_det=12, predictor=ReversingPredictor)
    assert type(actual) is CustomResults
    assert_close(actual.std, result.std.flip(0)[::2])


@pytest.mark.slow
@pytest.mark.parametrize("angle", [-0.5, 0.5, 2.0])
def test_std_of_an_oriented_box_is_along_the_returned_axes(load_yolo, angle):
    model = replace_output(load_yolo("yolov8n-obb"), build_head([60, 60, 80, 8, 0.9, 0, 0, angle]))
    (result,) = run_prediction(mixnms.attach(model), UNSCALED_IMAGE)
    width, height = result.obb.xywhr[0, 2:4]
    assert (result.std > 0).all()
    assert (width > height) == (result.std[0, 0] > result.std[0, 1])
