import inspect
import logging

import numpy as np
import pytest
import supervision as sv
from numpy.testing import assert_allclose
from sahi import AutoDetectionModel, predict
from sahi.models.base import DetectionModel
from sahi.prediction import ObjectPrediction

import tests.support.offline  # noqa: F401
from mixnms.integrations.sahi import INTERCEPTED_NAMES, get_sliced_prediction

SLICES = {"slice_height": 100, "slice_width": 100, "verbose": 0}
OBJECT, LOW_SCORE_OBJECT = [70, 30, 125, 60], [200, 10, 220, 30]


class ChannelDetector(DetectionModel):
    """Reports the visible part of each colour channel's object, scored by its brightness."""

    def load_model(self):
        pass

    def perform_inference(self, image):
        self._original_predictions = image

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list, full_shape_list
    ):
        predictions = []
        for channel, pixels in enumerate(self._original_predictions.transpose(2, 0, 1)):
            rows, columns = np.nonzero(pixels / 255 > self.confidence_threshold)
            if len(rows):
                predictions.append(
                    ObjectPrediction(
                        bbox=[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1],
                        category_id=channel,
                        category_name=["red", "green", "blue"][channel],
                        score=pixels.max() / 255,
                        shift_amount=np.ravel(shift_amount_list).tolist(),
                    )
                )
        self._object_prediction_list_per_image = [predictions]


def build_image():
    image = np.zeros((100, 340, 3), np.uint8)
    image[30:60, 70:125, 0] = 230
    image[10:30, 200:220, 1] = 10
    return image


def get_boxes(prediction):
    return np.reshape([p.bbox.to_xyxy() for p in prediction.object_prediction_list], (-1, 4))


def test_an_empty_image():
    assert (
        len(get_boxes(get_sliced_prediction(build_image() * 0, ChannelDetector(), **SLICES))) == 0
    )


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("full_image", [False, True])
def test_fragments_become_one_object(batch_size, full_image):
    keywords = {"batch_size": batch_size, "perform_standard_pred": full_image, **SLICES}
    prediction = get_sliced_prediction(build_image(), ChannelDetector(), **keywords)
    assert_allclose(get_boxes(prediction), [OBJECT], atol=1)
    assert prediction.to_coco_predictions(image_id=1)[0]["category_name"] == "red"


def test_a_low_threshold_does_not_bring_sahis_nms_back():
    model = ChannelDetector(confidence_threshold=0.3)
    keywords = {"confidence_threshold": 0.01, "perform_standard_pred": False, **SLICES}
    assert len(get_boxes(predict.get_sliced_prediction(build_image(), model, **keywords))) == 3
    actual = get_sliced_prediction(build_image(), model, alternatives=False, **keywords)
    assert_allclose(get_boxes(actual), [OBJECT, LOW_SCORE_OBJECT], atol=1)
    assert model.confidence_threshold == 0.3


@pytest.mark.parametrize(
    "keywords",
    [{"exclude_classes_by_name": ["green"]}, {"exclude_classes_by_id": [1]}, {"max_detections": 1}],
)
def test_limits(keywords):
    model = ChannelDetector(confidence_threshold=0.01)
    prediction = get_sliced_prediction(
        build_image(), model, alternatives=False, **SLICES, **keywords
    )
    assert_allclose(get_boxes(prediction), [OBJECT], atol=1)


@pytest.mark.parametrize("name", ["postprocess_type", "merge_buffer_length", "radios"])
def test_arguments_that_would_do_nothing_are_rejected(name):
    with pytest.raises(TypeError, match=name):
        get_sliced_prediction(build_image(), ChannelDetector(), **SLICES, **{name: 1})


@pytest.mark.parametrize("name", INTERCEPTED_NAMES)
def test_sahi_has_each_intercepted_name_and_its_removal_is_reported(name, monkeypatch):
    assert hasattr(DetectionModel, name)
    monkeypatch.delattr(DetectionModel, name)
    with pytest.raises(RuntimeError, match=rf"SAHI \d.* has no DetectionModel.{name}.*tested with"):
        get_sliced_prediction(build_image(), ChannelDetector(), **SLICES)


def test_other_attributes_are_read_from_and_written_to_the_model():
    if (
        "standard_pred_image_size"
        not in inspect.signature(predict.get_sliced_prediction).parameters
    ):
        pytest.skip("this SAHI does not set the model's image_size")
    model, sizes = ChannelDetector(image_size=64), []
    model.perform_inference = lambda image: (
        sizes.append(model.image_size),
        ChannelDetector.perform_inference(model, image),
    )
    get_sliced_prediction(build_image(), model, standard_pred_image_size=320, **SLICES)
    assert sizes == [64, 64, 64, 64, 320]
    assert model.image_size == 64


def test_a_model_may_omit_the_list_of_an_empty_tile():
    class SparseDetector(ChannelDetector):
        def _create_object_prediction_list_from_original_predictions(self, **arguments):
            super()._create_object_prediction_list_from_original_predictions(**arguments)
            self._object_prediction_list_per_image = [
                *filter(None, self.object_prediction_list_per_image)
            ]

    image = np.roll(build_image(), 80, axis=1)
    keywords = {"batch_size": 4, "perform_standard_pred": False, **SLICES}
    prediction = get_sliced_prediction(image, SparseDetector(), **keywords)
    assert_allclose(get_boxes(prediction), [[150, 30, 205, 60]], atol=1)


@pytest.mark.parametrize("shape", [(100, 340), (700, 900), (1500, 2500)])
def test_automatic_slice_sizes(shape):
    image = np.zeros((*shape, 3), np.uint8)
    image[30:60, 20:-20, 0] = 230
    prediction = get_sliced_prediction(image, ChannelDetector(), verbose=0)
    assert_allclose(get_boxes(prediction), [[20, 30, shape[1] - 20, 60]], atol=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("weights", ["yolov8n.pt", "yolov8n_seg_int8.onnx"])
def test_real_weights_give_sahis_objects_without_a_warning(data_dir, weights, caplog):
    if weights.endswith(".onnx"):
        pytest.importorskip("onnxruntime", minversion="1.24")  # the oldest lacks int8 ConvInteger
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(data_dir / "models" / weights), image_size=320
    )
    image = str(min((data_dir / "coco/images").iterdir()))
    stock = predict.get_sliced_prediction(image, model, 320, 320, postprocess_type="NMS")
    caplog.clear()
    actual = get_sliced_prediction(image, model, 320, 320)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    predictions = actual.object_prediction_list
    assert all(prediction.score.value >= 0.3 for prediction in predictions)
    assert all((prediction.mask is not None) == ("seg" in weights) for prediction in predictions)
    is_confident = [prediction.score.value > 0.6 for prediction in stock.object_prediction_list]
    overlaps = sv.box_iou_batch(get_boxes(stock)[is_confident], get_boxes(actual), "IOS")
    assert len(overlaps) and overlaps.max(axis=1).min() > 0.8


@pytest.mark.parametrize(("thresholds", "count"), [({"red": 0.99}, 0), ({"green": 0.99}, 1)])
def test_thresholds_by_category_name(thresholds, count):
    prediction = get_sliced_prediction(
        build_image(), ChannelDetector(), score_threshold=thresholds, **SLICES
    )
    assert len(get_boxes(prediction)) == count
