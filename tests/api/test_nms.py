"""`nms` and `batched_nms` against torchvision."""

import pytest
import torch
import torchvision
from torchvision.ops.boxes import _batched_nms_vanilla as per_class_nms

import mixnms
from tests.support.boxes import load_real_images, make_clusters, make_image


def assert_as_torchvision(boxes, scores, labels, iou, backend):
    expected = torchvision.ops.nms(boxes, scores, iou)
    assert torch.equal(mixnms.nms(boxes, scores, iou, backend=backend), expected)
    # torchvision's last sort is not stable, so put its ties in the order of position.
    expected = per_class_nms(boxes, scores, labels, iou).sort().values
    expected = expected[scores[expected].argsort(descending=True, stable=True)]
    assert torch.equal(mixnms.batched_nms(boxes, scores, labels, iou, backend=backend), expected)


@pytest.mark.parametrize("iou", [0.0, 0.1, 0.5, 0.7, 0.99, 1.0])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64, 65, 257, 1025])
def test_every_size_of_image(backend, dtype, count, iou):
    boxes, scores, labels = (each[:count] for each in make_clusters(count, objects=200))
    assert_as_torchvision(boxes.to(dtype), scores.to(dtype), labels, iou, backend)


@pytest.mark.parametrize("iou", [0.2, 0.25, 0.3, 1 / 3, 0.5, 0.6, 0.7])
def test_ties_of_score_and_an_iou_at_the_threshold(backend, dtype, iou):
    random = torch.Generator().manual_seed(0)
    low, size = torch.randint(0, 11, (2, 600, 2), generator=random).to(dtype)
    scores, labels = torch.randint(-2, 3, (2, 600), generator=random)
    assert_as_torchvision(torch.cat([low, low + size], 1), scores.to(dtype), labels, iou, backend)


def test_a_chain_where_each_box_decides_the_next(backend):
    rows = [[2 * index, 0, 2 * index + 10, 10] for index in range(1500)]
    assert_as_torchvision(*make_image(rows), 0.5, backend)


@pytest.mark.parametrize(
    "layout",
    [
        {"objects": 3000, "each": 4, "extent": 6000},
        {"objects": 2000, "each": 4, "extent": 3000, "sizes": (1, 1000)},
        {"objects": 4000, "each": 1, "extent": 200},
        {"objects": 1500, "each": 4, "extent": 1, "sizes": (1e-4, 0.1), "classes": 500},
    ],
    ids=["wide", "thousandfold sizes", "pile", "many classes in the unit square"],
)
def test_large_images_with_stray_boxes(backend, layout):
    boxes, scores, labels = make_clusters(0, **layout)
    boxes[:3] = torch.tensor([[1e9, 1e9, 2e9, 2e9], [-1e12, 0, -9e11, 5], [-1e8, -1e8, 1e8, 1e8]])
    assert_as_torchvision(boxes, scores, labels, 0.5, backend)


@pytest.mark.slow
def test_an_image_that_needs_the_upper_levels_of_the_index(backend):
    """300,000 boxes of one class, in patches that torchvision can take one at a time."""
    boxes, scores, patches = make_clusters(0, objects=100_000, each=3, classes=400, extent=1500)
    boxes = boxes + 2000 * torch.stack([patches % 20, patches // 20], 1).repeat(1, 2)
    expected = per_class_nms(boxes, scores, patches, 0.5)
    assert torch.equal(mixnms.nms(boxes, scores, 0.5, backend=backend), expected)


@pytest.mark.parametrize(
    "file", ["coco/candidates/yolov8n", "coco/candidates/yolox_nano", "timing/shelves"]
)
def test_real_candidates(backend, data_dir, file):
    for index, image in enumerate(load_real_images(data_dir / f"{file}.npz", 12)):
        assert_as_torchvision(*image, (0.45, 0.5, 0.7)[index % 3], backend)


@pytest.mark.parametrize("iou", [-0.1, 50, float("nan")])
def test_a_threshold_out_of_range(iou):
    with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1"):
        mixnms.nms(*make_clusters(0)[:2], iou)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(("scale", "zero_point"), [(1, 0), (2, 50), (3, 10)])
def test_quantized_tensors(backend, scale, zero_point):
    boxes, scores, _ = make_clusters(0, extent=100, sizes=(10, 40))
    boxes, scores = (
        torch.quantize_per_tensor(values, scale, zero_point, torch.quint8)
        for values in (boxes + 40, scores * 100)
    )
    expected = torchvision.ops.nms(boxes.dequantize(), scores.dequantize(), 0.5)
    assert torch.equal(mixnms.nms(boxes, scores, 0.5, backend=backend), expected)


def test_no_boxes_need_no_other_argument():
    empty = torch.empty(0, dtype=torch.int64)
    expected = torchvision.ops.batched_nms(empty, None, None, None)
    torch.testing.assert_close(mixnms.batched_nms(empty, None, None, None), expected)
