"""What `predict` and `val` of an attached model return, against Ultralytics and `mixnms.merge`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from ultralytics import YOLO
from ultralytics.utils import ops

import mixnms
from mixnms.scorer import Calibration, load_default_scorer
from tests.integrations.yolo_support import (
    ARCHITECTURES,
    NO_MERGING,
    NO_SUPPRESSION,
    OVERLAPPING_HEAD,
    PEOPLE_IMAGE_PATH,
    UNSCALED_IMAGE,
    build_head,
    is_merged,
    needs_8_4,
    needs_tile_argument,
    raise_on_warning,
    replace_output,
    run_prediction,
    run_validation,
    write_dataset,
)
from tests.support.random_models import IMAGE_PATH, load_image_batch

pytestmark = raise_on_warning


def get_contents(result):
    parts = {name: getattr(result, name) for name in ("boxes", "masks", "keypoints")}
    contents = {name: part.data for name, part in parts.items() if part is not None}
    if result.obb is not None:
        contents |= {"corners": result.obb.xyxyxyxy, "scores and classes": result.obb.data[:, 5:]}
    return contents


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_without_merging_results_equal_the_stock_ones(load_yolo, architecture):
    stock, attached = load_yolo(architecture), mixnms.attach(load_yolo(architecture), **NO_MERGING)
    limits = {"conf": 0.3, "max_det": 12}
    for source in IMAGE_PATH, load_image_batch():
        stock_results = run_prediction(stock, source, **limits, **NO_SUPPRESSION)
        results = run_prediction(attached, source, **limits)
        assert all(map(is_merged, results))
        for result, stock_result in zip(results, stock_results, strict=True):
            actual, expected = get_contents(result), get_contents(stock_result)
            if "masks" in expected:  # rounding may move a mask's crop by a pixel
                assert (actual.pop("masks") != expected.pop("masks")).float().mean() < 1e-3
            assert_close(actual, expected, atol=1e-2, rtol=0)
            assert np.array_equal(result.orig_img, stock_result.orig_img)


def test_classes_are_selected_as_by_ultralytics(load_yolo):
    stock, attached = load_yolo("yolov8n"), mixnms.attach(load_yolo("yolov8n"), **NO_MERGING)
    for classes in [1], [0, 2], 2, [77]:
        (expected,) = run_prediction(stock, classes=classes, **NO_SUPPRESSION)
        (actual,) = run_prediction(attached, classes=classes)
        assert_close(actual.boxes.data, expected.boxes.data, atol=1e-2, rtol=0)


def test_trained_weights_give_what_merge_gives(load_trained_yolo):
    # Ultralytics clips its boxes after NMS, so the margin keeps every candidate inside the image.
    image = torch.nn.functional.pad(load_image_batch(192)[2:], [64] * 4, value=0.45)
    (raw,) = run_prediction(load_trained_yolo(), image, conf=0.1, **NO_SUPPRESSION)
    (actual,) = run_prediction(mixnms.attach(load_trained_yolo()), image)
    expected = mixnms.merge(raw.boxes.xyxy, raw.boxes.conf, raw.boxes.cls, score_threshold=0.25)
    assert 0 < len(actual) < len(raw) / 3
    assert_close(actual.boxes.xyxy, expected.boxes, atol=0.01, rtol=0)
    assert_close(
        (actual.boxes.conf, actual.std), (expected.scores, expected.std), atol=1e-3, rtol=0
    )


def test_options_take_class_names(load_trained_yolo):
    model = load_trained_yolo()
    by_index = {"score_threshold": {5: 0.99}, "class_groups": [[0, 5]]}
    by_name = {"score_threshold": {"bus": 0.99}, "class_groups": [["person", "bus"]]}
    (expected,), (actual,) = (
        mixnms.attach(model, **options)(PEOPLE_IMAGE_PATH, imgsz=256)
        for options in (by_index, by_name)
    )
    assert 0 in actual.boxes.cls
    assert 5 not in actual.boxes.cls
    assert_close(actual.boxes.data, expected.boxes.data)
    with pytest.raises(ValueError, match="no class 'people'"):
        mixnms.attach(model, score_threshold={"people": 0.5})


def test_boxes_and_std_are_in_image_pixels(load_yolo):
    head = build_head([40, 50, 30, 20, 0.9, 0, 0], [42, 50, 31, 22, 0.8, 0, 0])
    model = mixnms.attach(replace_output(load_yolo("yolov8n"), head))
    (result,) = run_prediction(model, np.zeros((640, 640, 3), np.uint8))
    boxes = torch.tensor([[25.0, 40, 55, 60], [26.5, 39, 57.5, 61]]) * 640 / 128
    expected = mixnms.merge(boxes, torch.tensor([0.9, 0.8]))
    assert_close((result.boxes.xyxy, result.std), (expected.boxes, expected.std), atol=0.01, rtol=0)


def test_only_an_explicit_iou_sets_the_object_iou_threshold(load_yolo):
    def count_boxes(**kwargs):
        return len(next(iter(list(run_prediction(model, UNSCALED_IMAGE, conf=0.6, **kwargs)))))

    model = mixnms.attach(replace_output(load_yolo("yolov8n"), OVERLAPPING_HEAD))
    assert (count_boxes(), count_boxes(iou=0.7), count_boxes(iou=0.5)) == (1, 2, 1)
    assert count_boxes(iou=0.7, stream=True) == 2

    model = replace_output(load_yolo("yolov8n"), OVERLAPPING_HEAD)
    mixnms.attach(model, object_iou_threshold=0.7)
    assert count_boxes() == 2
    model.overrides["iou"] = 0.5
    assert (count_boxes(), count_boxes(iou=0.7)) == (1, 2)


def test_calibrated_boxes_are_clipped_to_the_image(load_yolo):
    zeros, bias = [0.0] * 5, [0.0, 0.0, 0.25, 0.25, 0.0]
    calibration = Calibration(bias, {}, zeros, zeros, zeros, 0.0, 1.0, 0.0, 1.0, [1.0] * 4)
    scorer = replace(load_default_scorer(2), calibration=calibration)
    model = replace_output(load_yolo("yolov8n"), build_head([100, 40, 40, 40, 0.9, 0, 0]))
    (result,) = run_prediction(mixnms.attach(model, scorer=scorer), UNSCALED_IMAGE)
    assert_close(result.boxes.xyxy, torch.tensor([[80.0, 20, 128, 70]]))

    scorer = replace(scorer, calibration=replace(calibration, label_offsets={90: zeros}))
    with pytest.raises(ValueError, match=r"calibrated for labels \[90\]"):
        mixnms.attach(model, scorer=scorer)


def test_a_stray_row_is_dropped_and_an_invalid_head_is_an_error(load_yolo):
    def predict_from(*rows):
        return run_prediction(
            mixnms.attach(replace_output(load_yolo("yolov8n"), build_head(*rows)))
        )

    valid = [[20 * i, 40, 10, 10, 0.9, 0, 0] for i in range(1, 6)]
    assert len(predict_from(*valid, [np.nan, 40, 10, 10, 0.9, 0, 0])[0]) == 5
    with pytest.raises(ValueError, match="sigmoid"):
        predict_from(*[[*row[:4], 3.5, -2, -4] for row in valid])
    with pytest.raises(ValueError, match="boxes"):
        predict_from(*[[*row[:2], -10, -10, *row[4:]] for row in valid])


@pytest.mark.slow
@pytest.mark.parametrize("agnostic", [False, True])
def test_oriented_boxes_merge_as_their_corners_do(load_yolo, agnostic):
    rows = torch.tensor([60, 60, 50, 20, 0.6, 0.6, 0, 0.5]).repeat(40, 1)  # the angle is last
    noise = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    rows += noise * torch.tensor([30, 30, 8, 8, 0.6, 0.6, 0, 0.3])
    model = mixnms.attach(replace_output(load_yolo("yolov8n-obb"), rows.T[None]))
    (actual,) = run_prediction(model, UNSCALED_IMAGE, agnostic_nms=agnostic)
    expected = mixnms.merge(
        ops.xywhr2xyxyxyxy(rows[:, [0, 1, 2, 3, 7]]).flatten(1),
        *rows[:, 4:7].max(1),
        box_format="xyxyxyxy",
        score_threshold=0.25,
        class_agnostic=agnostic,
    )
    assert 1 < len(actual) < 20
    assert_close(actual.obb.conf, expected.scores, atol=1e-3, rtol=0)
    distances = torch.cdist(actual.obb.xyxyxyxy, expected.boxes.unflatten(1, (4, 2)))
    assert distances.amin(dim=2).max() < 0.1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_image_without_detections(load_yolo, architecture):
    model = mixnms.attach(load_yolo(architecture), candidate_threshold=1.0)
    (result,) = run_prediction(model, conf=1.0)
    assert (len(result), result.std.shape, result.summary(decimals=1)) == (0, (0, 4), [])


@pytest.mark.slow
@needs_8_4
@pytest.mark.parametrize("architecture", ["yolo26n", "yolo26n-seg", "yolo26n-pose", "yolo26n-obb"])
def test_without_merging_an_nms_free_head_gives_its_own_results(load_yolo, architecture):
    limits = {"nms": False, "conf": 0.35, "classes": [0, 2]}
    (expected,) = run_prediction(load_yolo(architecture), **limits)
    (actual,) = run_prediction(mixnms.attach(load_yolo(architecture), **NO_MERGING), **limits)
    assert is_merged(actual)
    assert_close(get_contents(actual), get_contents(expected), atol=1, rtol=0)


def test_duplicates_of_an_nms_free_head_are_merged(load_yolo):
    rows = torch.tensor([[200, 100, 221, 147, 0.51, 2], [199.6, 98.6, 223.4, 146.8, 0.3, 2]])
    model, image = replace_output(load_yolo("yolov8n"), rows[None]), torch.zeros(1, 3, 256, 256)
    assert len(model(image)[0]) == 2
    (result,) = mixnms.attach(model)(image)
    assert_close(
        result.boxes.xyxy, mixnms.merge(rows[:, :4], rows[:, 4], score_threshold=0.25).boxes
    )
    assert result.boxes.cls.tolist() == [2]


@pytest.mark.slow
def test_a_trained_segmentation_export(data_dir):
    pytest.importorskip("onnxruntime", minversion="1.24")  # the oldest lacks int8 ConvInteger
    path = data_dir / "models/yolov8n_seg_int8.onnx"
    (stock,) = YOLO(path, task="segment")(PEOPLE_IMAGE_PATH, conf=0.5)
    (merged,) = mixnms.attach(YOLO(path, task="segment"))(PEOPLE_IMAGE_PATH, conf=0.5)
    assert is_merged(merged)
    masks, stock_masks = (result.masks.data.flatten(1).bool() for result in (merged, stock))
    iou = (masks & stock_masks[:, None]).sum(2) / (masks | stock_masks[:, None]).sum(2)
    assert iou.amax(1).min() > 0.9


@needs_tile_argument
def test_tiled_prediction_has_std(load_trained_yolo):
    model = mixnms.attach(load_trained_yolo())
    (result,) = model(PEOPLE_IMAGE_PATH, imgsz=160, tile=700)
    assert is_merged(result)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_validation_without_merging_gives_the_stock_metrics(load_yolo, architecture, tmp_path):
    model = load_yolo(architecture)
    config_path = write_dataset(tmp_path, model)
    variants = [{}, {"classes": [0, 2]}, {"single_cls": True}][: 3 if model.task == "detect" else 1]
    for kwargs in variants:
        expected = run_validation(mixnms.detach(model), config_path, **kwargs, **NO_SUPPRESSION)
        assert expected["metrics/mAP50(B)"] > 0
        actual = run_validation(mixnms.attach(model, **NO_MERGING), config_path, **kwargs)
        assert actual == pytest.approx(expected, abs=1e-3)
    assert run_validation(mixnms.attach(model), config_path, **kwargs) != expected


def test_validation_of_trained_weights(load_trained_yolo, tmp_path):
    model = load_trained_yolo()
    config_path = write_dataset(tmp_path, model, load_image_batch(256), imgsz=256, max_det=100)
    stock = run_validation(model, config_path, imgsz=256)
    merged = run_validation(mixnms.attach(model), config_path, imgsz=256)
    assert merged != stock
    assert merged["metrics/mAP50(B)"] > 0.9


def test_validation_uses_only_an_explicit_iou(load_yolo, tmp_path):
    model = replace_output(load_yolo("yolov8n"), OVERLAPPING_HEAD)
    config_path = write_dataset(tmp_path, model, UNSCALED_IMAGE, **NO_SUPPRESSION)
    mixnms.attach(model)
    recalls = [
        run_validation(model, config_path, conf=0.6, **kwargs)["metrics/recall(B)"]
        for kwargs in ({}, {"iou": 0.7})  # 0.7 is also the default of Ultralytics
    ]
    assert recalls == [0.5, 1.0]
