"""Generated boxes, and comparisons of results, for the tests of the core."""

from dataclasses import fields
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_convert

import mixnms

BACKENDS = ["numba", "torch"]
FORMATS = ["xyxy", "xywh", "cxcywh", "cxcywhr", "xyxyxyxy"]
GAUSSIANS = {"2d": {"dim": 2}, "4d": {"dim": 4}, "rotated": {"box_format": "cxcywhr"}}
CONFIDENT = 0.25
SCORER_V1 = Path(__file__).with_name("scorer_v1.json")


def make_image(rows, scores=None, labels=None):
    boxes = torch.tensor(rows, dtype=torch.float32)
    scores = [0.9 - 0.01 * row for row in range(len(rows))] if scores is None else scores
    labels = [0] * len(rows) if labels is None else labels
    return boxes, torch.tensor(scores, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)


def make_clusters(
    seed, objects=20, each=6, classes=3, extent=300.0, sizes=(20.0, 100.0), jitter=0.06
):
    """Shuffled clusters of boxes with distinct scores; sizes are uniform on a log scale."""
    random, count = np.random.default_rng(seed), objects * each
    centres = random.uniform(0, extent, (objects, 2)).repeat(each, 0)
    size = np.exp(random.uniform(*np.log(sizes), (objects, 1))) * random.uniform(1, 2, (objects, 2))
    size = size.repeat(each, 0)
    centres = centres + jitter * size * random.normal(size=(count, 2))
    size = size * np.exp(jitter * random.normal(size=(count, 2)))
    order = random.permutation(count)
    boxes = np.hstack([centres - size / 2, centres + size / 2])[order]
    scores = (random.permutation(count) + 1) / (count + 1)
    labels = random.integers(classes, size=objects).repeat(each)[order]
    return torch.tensor(boxes).float(), torch.tensor(scores).float(), torch.tensor(labels)


def make_chain(length, seed, descending):
    """Confident boxes in a row, each at IoU 0.6 to 0.7 with the next and below 0.5 with others."""
    random = np.random.default_rng(seed)
    lefts = random.uniform(18, 25, length).cumsum()
    scores = random.uniform(0.7, 0.95, length)
    scores = np.sort(scores)[::-1] if descending else scores
    return make_image([[left, 0, left + 100, 200] for left in lefts], scores.tolist())


def load_real_images(path, count):
    with np.load(path) as file:
        columns = file["boxes"], file["scores"], file["labels"].astype(np.int64)
        spans = list(pairwise(file["offsets"][: count + 1]))
    return [tuple(torch.tensor(each[start:stop]) for each in columns) for start, stop in spans]


def rotate_image_boxes(boxes, degrees):
    """cxcywhr boxes with the whole image rotated counter-clockwise, where y points down."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    x, y, width, height, angle = boxes.double().T
    moved = x * cos + y * sin, y * cos - x * sin, width, height, angle + degrees
    return torch.stack(moved, 1).to(boxes.dtype)


def convert_format(boxes, box_format="xyxy", degrees=30.0, **_):
    """xyxy boxes in another format. In a rotated one the image is rotated."""
    if box_format in ("xyxy", "xywh", "cxcywh"):
        return box_convert(boxes, "xyxy", box_format)
    level = torch.nn.functional.pad(box_convert(boxes, "xyxy", "cxcywh"), (0, 1))
    return box_convert(rotate_image_boxes(level, degrees), "cxcywhr", box_format)


def _merge_batch(boxes, scores, labels, **options):
    """As the middle image, between two others that overlap it."""
    good = torch.tensor([0, 0, 9, 9, 0, 0, 0, 0])[None, : boxes.shape[-1]].to(boxes)
    other = good, scores.new_ones(1), labels.new_zeros(1)
    return mixnms.merge_batch(*zip(other, (boxes, scores, labels), other, strict=True), **options)[
        1
    ]


def _merge_dense(boxes, scores, labels, **options):
    columns = torch.nn.functional.one_hot(labels, 1 + max(labels.tolist(), default=0))
    dense = torch.where(columns > 0, scores[:, None], 0)
    return mixnms.merge_dense(boxes[None], dense[None], max_candidates=None, **options)[0]


def _fuse(boxes, scores, labels, **options):
    return mixnms.fuse([boxes], [scores], [labels], **options)


def _merge_tiles(boxes, scores, labels, **options):
    tiles = torch.tensor([-1e7, -1e7, 1e7, 1e7]).expand(len(boxes), 4)
    return mixnms.merge(boxes, scores, labels, tiles=tiles, **options)


MERGERS = {
    "merge": mixnms.merge,
    "merge_batch": _merge_batch,
    "merge_dense": _merge_dense,
    "fuse": _fuse,
    "tiles": _merge_tiles,
}
"""Every merging function, called as `merge` is."""

SUPPRESSORS = {
    "nms": lambda boxes, scores, _, **options: mixnms.nms(boxes, scores, 0.5, **options),
    "batched_nms": lambda *image, **options: mixnms.batched_nms(*image, 0.5, **options),
}


def get_confident_boxes(result):
    return result.boxes[result.scores > CONFIDENT]


def assert_identical(result, expected):
    for field in fields(expected):
        actual, reference = getattr(result, field.name), getattr(expected, field.name)
        torch.testing.assert_close(
            actual, reference, rtol=0, atol=0, msg=lambda text, name=field.name: f"{name}: {text}"
        )


def select_by_leader(result, leaders):
    """Boxes, scores and stds of the outputs with these leaders."""
    order = result.keep.argsort()
    rows = order[torch.searchsorted(result.keep[order], leaders)]
    assert torch.equal(result.keep[rows], leaders)
    return result.boxes[rows], result.scores[rows], result.std[rows]


def compute_agreement(results, others, pixels=0.02):
    """The fraction of all leaders that both sides have, with like boxes, scores and stds."""
    alike = total = 0
    for result, other in zip(results, others, strict=True):
        common = result.keep[torch.isin(result.keep, other.keep)]
        pairs = zip(select_by_leader(result, common), select_by_leader(other, common), strict=True)
        boxes, scores, stds = ((actual - reference).abs() for actual, reference in pairs)
        alike += int(((boxes <= pixels).all(1) & (scores <= 1e-3) & (stds <= pixels).all(1)).sum())
        total += max(len(result.keep), len(other.keep))
    return alike / total if total else 1.0
