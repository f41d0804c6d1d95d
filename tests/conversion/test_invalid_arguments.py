"""Likely misuses and borderline inputs, which must not give a plausible wrong result."""

import pytest
import torch

import mixnms
from tests.support.boxes import make_image

FRAGMENTS = make_image([[500, 100, 640, 200], [512, 100, 700, 200]])
TILES = torch.tensor([[0.0, 0, 640, 640], [512, 0, 1152, 640]])


def test_a_merged_box_stays_inside_the_image(backend):
    result = mixnms.merge(*make_image([[0, 0, 100, 100], [0, 0, 112, 100]]), backend=backend)
    assert len(result.boxes) == 1
    assert result.boxes[0, :2].tolist() == [0, 0]


def test_models_that_differ_a_little_add_their_votes(backend):
    box, score = torch.tensor([[0.0, 0, 40, 80]]), torch.tensor([0.9])
    result = mixnms.fuse([box, box + torch.tensor([10, 0, 10, 0])], [score] * 2, backend=backend)
    assert len(result) == 1 and result.scores[0] > 0.8


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"tiles": TILES / 1152}, "outside its tile"),
        ({"tiles": torch.tensor([[0.0, 0, 640, 640], [512, 0, 560, 640]])}, "outside its tile"),
        ({"tiles": TILES, "image_size": (640, 1152)}, r"\(width, height\)"),
        ({"image_size": (1152, 640)}, "only for tiles"),
    ],
)
def test_tiles_in_other_coordinates(keywords, cause):
    assert mixnms.merge(*FRAGMENTS, tiles=TILES, image_size=(1152, 640)).boxes[0, 2] == 700
    with pytest.raises(ValueError, match=cause):
        mixnms.merge(*FRAGMENTS, **keywords)


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("anchors", [2, 200])
def test_negative_logits_in_a_head(backend, multi_label, anchors):
    boxes, logits = torch.ones(1, anchors, 4), torch.zeros(1, anchors, 1)
    logits[0, 1] = -0.2
    with pytest.raises(ValueError, match="sigmoid"):
        mixnms.merge_dense(boxes, logits, multi_label=multi_label, backend=backend)


def test_a_half_precision_image_does_not_round_the_others(backend):
    boxes = [torch.tensor([[3001, 3001, 3004, 3004]]), torch.ones(1, 4).half()]
    labels = [torch.tensor([2049]), torch.ones(1).half()]
    first, _ = mixnms.merge_batch(boxes, [torch.ones(1)] * 2, labels, backend=backend)
    assert (first.boxes.tolist(), first.labels.tolist()) == (boxes[0].tolist(), [2049])


def test_arguments_carried_over_from_nms():
    boxes, scores, _ = FRAGMENTS
    assert mixnms.nms(boxes, scores, torch.tensor(0.5)).tolist() == [0]
    with pytest.raises(TypeError, match="no positional iou_threshold"):
        mixnms.merge(boxes, scores, 0.5)


def test_a_box_that_only_comes_near_a_border_keeps_its_score():
    boxes, scores, _ = make_image([[600, 100, 635, 130], [598, 100, 634, 131]], [0.9, 0.9])
    result = mixnms.merge(boxes, scores, tiles=TILES, scorer="leader")
    assert result.scores.tolist() == scores[:1].tolist()
    assert result.boxes[0, 2] > 634
