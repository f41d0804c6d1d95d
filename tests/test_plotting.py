import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import mixnms

BOXES = np.float32([[10, 10, 50, 30], [11, 10, 51, 30], [70, 40, 90, 90], [0, 80, 9, 99]])
SCORES = np.float32([0.9, 0.8, 0.7, 0.1])


def draw_layers(boxes, result, *layers, **keywords):
    return mixnms.plot(boxes, result, layers=layers, ax=Figure().add_subplot(), **keywords)


def test_no_boxes():
    ax = mixnms.plot(BOXES[:0], mixnms.merge(BOXES[:0], SCORES[:0]))
    ax.figure.canvas.draw()
    assert not ax.texts
    assert ax.yaxis_inverted()


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_members_have_their_outputs_colour_and_the_rest_are_grey(convert):
    boxes = convert(BOXES)
    result = mixnms.merge(boxes, convert(SCORES), score_threshold=0.25)
    ax = draw_layers(
        boxes, result, "candidates", "boxes", class_names=["$_$"], image=np.ones((100, 120))
    )
    ax.figure.savefig(io.BytesIO())
    candidates, merged = (collection.get_edgecolor()[:, :3] for collection in ax.collections)
    assert_allclose(candidates[1:], merged[[0, 0, 1]])
    assert np.ptp(candidates[0]) == 0 < np.abs(merged[0] - merged[1]).max()
    assert "$_$ 0.70" in [text.get_text() for text in ax.texts]
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 120), (100, 0))


@pytest.mark.parametrize(
    ("box_format", "box", "extent", "left_bar", "top_bar"),
    [
        ("xyxy", [30, 40, 70, 60], [40, 20], [[31, 50], [29, 50]], [[50, 42], [50, 38]]),
        ("xywh", [30, 40, 40, 20], [40, 20], [[31, 50], [29, 50]], [[50, 42], [50, 38]]),
        ("cxcywh", [50, 50, 40, 20], [40, 20], [[31, 50], [29, 50]], [[50, 42], [50, 38]]),
        (
            "xyxyxyxy",
            [30, 40, 70, 40, 70, 60, 30, 60],
            [40, 20],
            [[31, 50], [29, 50]],
            [[50, 42], [50, 38]],
        ),
        # A quarter turn counter-clockwise takes the box's left edge to the bottom of the image.
        ("cxcywhr", [50, 50, 40, 20, 90], [20, 40], [[50, 69], [50, 71]], [[42, 50], [38, 50]]),
    ],
)
def test_ellipses_touch_the_box_and_bars_cross_their_own_edge(
    box_format, box, extent, left_bar, top_bar
):
    boxes = np.float32([box])
    result = mixnms.merge(boxes, SCORES[:1], box_format=box_format)
    result = replace(result, std=np.float32([[1, 2, 3, 4]]) / 1.645)
    ellipses, bars = draw_layers(
        boxes, result, "ellipses", "errors", box_format=box_format
    ).collections
    assert_allclose(np.ptp(ellipses.get_paths()[0].vertices, axis=0), extent, atol=1e-3)
    assert_allclose(bars.get_segments()[:2], [left_bar, top_bar], atol=1e-3)


@pytest.mark.parametrize("convert", [list, np.array])
def test_string_labels_are_the_captions(convert):
    result = mixnms.merge(BOXES[2:], SCORES[2:], convert(["cat", "dog"]))
    ax = draw_layers(BOXES[2:], result, "boxes")
    assert [text.get_text() for text in ax.texts] == ["dog 0.10", "cat 0.70"]


def test_invalid_arguments_are_named():
    result = mixnms.merge(BOXES, SCORES)
    with pytest.raises(ValueError, match="from 4 boxes, but boxes has 2"):
        draw_layers(BOXES[:2], result)
    with pytest.raises(ValueError, match="elipses"):
        draw_layers(BOXES, result, "elipses")
    with pytest.raises(ValueError, match="yxyx"):
        draw_layers(BOXES, result, box_format="yxyx")
