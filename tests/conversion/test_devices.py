"""Tensors on a device go to the host in one copy, and their results come back in one."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import mixnms
from tests.support.boxes import (
    FORMATS,
    MERGERS,
    SUPPRESSORS,
    convert_format,
    make_clusters,
    make_image,
)
from tests.support.fake_device import DEVICE, FakeDevice, on_cpu, on_device


def run_on_fake_device(function, *arguments, mode=nullcontext, **options):
    """The device's log, once the result is shown to be the CPU's."""
    expected = function(*arguments, **options)
    with FakeDevice() as device, mode():
        actual = tree_leaves(function(*on_device(arguments), **on_device(options)))
    assert_close(on_cpu(actual), tree_leaves(expected), rtol=0, atol=0)
    return device


def make_batch(count):
    images = (make_clusters(seed, objects=seed % 5 * 30) for seed in range(count))
    return [list(column) for column in zip(*images, strict=True)]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (mixnms.merge, make_clusters(0)),
        (mixnms.merge, make_clusters(0)[:2]),
        (mixnms.merge_batch, make_batch(32)),
        (mixnms.fuse, make_batch(4)),
        (mixnms.batched_nms, (*make_clusters(0), 0.5)),
    ],
    ids=["merge", "no labels", "merge_batch", "fuse", "batched_nms"],
)
def test_a_call_sends_few_operations(function, arguments):
    device = run_on_fake_device(function, *arguments)
    assert len(device.operations) <= 15, device.operations
    assert device.synchronizations == 2


def test_tiles_on_the_device_take_one_more_copy():
    tiles = torch.tensor([-99.0, -99, 999, 999]).repeat(120, 1)
    device = run_on_fake_device(mixnms.merge, *make_clusters(0), tiles=tiles)
    assert len(device.operations) <= 15, device.operations
    assert device.synchronizations <= 3


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("images", [1, 32])
def test_only_a_heads_candidates_are_copied(images, dtype, multi_label):
    head = torch.rand(images, 4 + 80, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    options = {"box_format": "cxcywh", "candidate_threshold": 0.998, "multi_label": multi_label}
    device = run_on_fake_device(mixnms.merge_dense, head.mT[..., :4], head.mT[..., 4:], **options)
    assert len(device.operations) <= 30, device.operations
    assert device.synchronizations <= 4
    assert device.items_to_host < head.numel() / 10


CHANGES = {
    "float16": lambda boxes, scores, labels: (boxes.half(), scores.half(), labels.int()),
    "bfloat16 scores": lambda boxes, scores, labels: (boxes, scores.bfloat16(), labels.byte()),
    "integer boxes": lambda boxes, scores, labels: (boxes.long(), scores, labels),
    "columns of rows": lambda boxes, *rest: (
        (rows := torch.column_stack([boxes, *rest]))[:, :4],
        *rows.T[4:],
    ),
    "one row of rows": lambda *image: [each[:1] for each in CHANGES["columns of rows"](*image)],
    "no boxes": lambda *image: [each[:0] for each in image],
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_dtype_and_layout(change):
    image = CHANGES[change](*make_clusters(0, objects=7, each=3))
    run_on_fake_device(mixnms.merge, *image)
    run_on_fake_device(mixnms.merge_batch, *([each, each] for each in image))
    run_on_fake_device(SUPPRESSORS["batched_nms"], *image)


@pytest.mark.parametrize("box_format", FORMATS)
def test_any_format_and_option(box_format):
    boxes, *rest = make_clusters(0)
    options = {"score_threshold": {1: 0.5}, "class_groups": [[0, 2]], "box_format": box_format}
    run_on_fake_device(mixnms.merge, convert_format(boxes, box_format), *rest, **options)


def test_an_invalid_row_is_named_or_dropped():
    image = make_image([[0, 0, 9, 9], [0, 0, torch.nan, 9], [20, 0, 29, 9]])
    assert run_on_fake_device(mixnms.merge, *image, on_invalid="drop").synchronizations == 2
    with FakeDevice(), pytest.raises(ValueError, match="boxes: row 1"):
        mixnms.merge(*on_device(image))


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "mode", [deterministic, lambda: torch.device(DEVICE)], ids=["deterministic", "default device"]
)
def test_global_modes(mode):
    boxes, scores, labels = make_clusters(0)
    run_on_fake_device(MERGERS["merge"], boxes, scores, labels, mode=mode)
    run_on_fake_device(mixnms.merge_batch, *make_batch(3), mode=mode)
    run_on_fake_device(mixnms.merge_dense, boxes[None], scores[None, :, None], mode=mode)
