"""Post-processing on the fake device, which has no float64 and counts synchronizations."""

import pytest
import torch
from torch.testing import assert_close

import mixnms
from tests.integrations.yolo_support import ARCHITECTURES, run_prediction
from tests.support.fake_device import FakeDevice, on_cpu, on_device
from tests.support.random_models import load_image_batch


def get_tensors(result):
    parts = result.boxes, result.obb, result.masks, result.keypoints
    return [result.std, *(part.data.float() for part in parts if part is not None)]


@pytest.mark.parametrize(
    "architecture", [*ARCHITECTURES, pytest.param("yolov10n", marks=pytest.mark.slow)]
)
@torch.inference_mode()
def test_ultralytics(load_yolo, architecture):
    model, images = mixnms.attach(load_yolo(architecture)), load_image_batch()[:2]
    kwargs = {"nms": False} if architecture == "yolov10n" else {}
    for classes in None, [0, 2]:
        expected = run_prediction(model, images, max_det=5, classes=classes, **kwargs)
        originals = [result.orig_img for result in expected]
        inputs = on_device((model.predictor.model(images), images))
        with FakeDevice():
            actual = list(map(get_tensors, model.predictor.postprocess(*inputs, originals)))
        assert_close(on_cpu(actual), list(map(get_tensors, expected)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [None, [0, 2]], ids=str)
def test_synchronizations_and_operations_do_not_grow_with_the_batch(load_yolo, classes, dtype):
    model, images = mixnms.attach(load_yolo("yolov8n")), load_image_batch()[:2]
    expected = run_prediction(model, images, classes=classes)
    predictor, counts = model.predictor, []
    head = torch.from_numpy(predictor.model(images)[0].numpy(force=True)).to(dtype)
    for repeats in 1, 1, 16:  # the first call copies the mask of `classes`
        inputs = on_device([tensor.repeat_interleave(repeats, 0) for tensor in (head, images)])
        predictor.batch = (["image.jpg"] * 2 * repeats,)
        with FakeDevice() as device:
            results = predictor.postprocess(*inputs, [expected[0].orig_img] * 2 * repeats)
            tensors = list(map(get_tensors, results))
        counts.append((device.synchronizations, len(device.operations)))
    assert counts[1] == counts[2]
    assert device.synchronizations <= 4
    if dtype == torch.float32:
        assert_close(on_cpu(tensors[::16]), list(map(get_tensors, expected)))
