"""`merge_dense` is `merge` on the candidates that it picks."""

import pytest
import torch
from torch.testing import assert_close

import mixnms
from tests.support.boxes import assert_identical, make_clusters


def make_head(anchors):
    boxes = torch.stack([make_clusters(seed, objects=40)[0][:anchors] for seed in range(3)])
    scores = torch.rand(3, anchors, 7, generator=torch.Generator().manual_seed(0)) ** 8
    scores[1] = 0
    return boxes, scores


def to_channels_first(boxes, scores):
    """Views into one [B, 4 + C, A] tensor, as YOLO heads give."""
    joined = torch.cat([boxes, scores], 2).mT.contiguous().mT
    return joined[..., :4], joined[..., 4:]


LAYOUTS = {
    "contiguous": lambda *both: both,
    "channels first": to_channels_first,
    "columns of rows": lambda *both: torch.cat(both, 2).split([4, 7], 2),
    "every other": lambda *both: [each.repeat_interleave(2, 1)[:, ::2] for each in both],
    "float16": lambda *both: [each.half() for each in both],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize(
    ("anchors", "limit"), [(0, None), (1, None), (237, None), (237, 50), (9, 0)]
)
def test_the_candidates_are_the_best_above_the_threshold(
    backend, layout, multi_label, anchors, limit
):
    given = LAYOUTS[layout](*make_head(anchors))
    options = {"candidate_threshold": 0.125, "max_candidates": limit, "multi_label": multi_label}
    results = mixnms.merge_dense(*given, backend=backend, **options)
    for boxes, scores, result in zip(*given, results, strict=True):
        selected = scores > 0.125
        if not multi_label:
            selected &= torch.arange(7) == scores.argmax(1, keepdim=True)
        best = scores[selected].argsort(descending=True, stable=True)[:limit]
        rows, labels = selected.nonzero()[best].T
        expected = mixnms.merge(boxes[rows], scores[rows, labels], labels, backend=backend)
        assert_close((result.keep, result.labels), (rows[expected.keep], expected.labels))
        assert_close((result.boxes, result.scores), (expected.boxes, expected.scores))
        assert result.assignment is None


def test_a_score_at_the_threshold_is_no_candidate(backend, dtype):
    boxes, scores = torch.tensor([[[0, 0, 9, 9]]]), torch.tensor([[[0.25, 0.26]]])
    (result,) = mixnms.merge_dense(
        boxes.to(dtype), scores.to(dtype), candidate_threshold=0.25, backend=backend
    )
    assert result.labels.tolist() == [1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("multi_label", [True, False])
def test_a_nan_score_is_named_by_image_and_anchor(backend, layout, multi_label):
    boxes, scores = make_head(237)
    scores[2, 200, 3] = torch.nan
    options = {"multi_label": multi_label, "max_candidates": 10, "backend": backend}
    with pytest.raises(ValueError, match=r"class_scores\[2\]: row 200 is nan"):
        mixnms.merge_dense(*LAYOUTS[layout](boxes, scores), **options)


def test_an_unbatched_image_gives_one_result(backend):
    boxes, scores = make_head(237)
    (expected,) = mixnms.merge_dense(boxes[:1], scores[:1], backend=backend)
    assert_identical(mixnms.merge_dense(boxes[0], scores[0], backend=backend), expected)


SCORE_PATTERNS = {
    "random": lambda scores: scores,
    "few values": lambda scores: (scores * 4).ceil() / 4,
    "equal": torch.ones_like,
    "ascending": lambda scores: scores.flatten().sort().values.reshape(scores.shape),
}


@pytest.mark.parametrize("pattern", SCORE_PATTERNS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("limit", [1, 7, 300])
def test_an_untrained_head_gives_its_best_candidates(backend, pattern, transposed, limit):
    """The boxes are disjoint and nothing is rescored, so the outputs are the candidates."""
    scores = torch.rand(150, 70, generator=torch.Generator().manual_seed(0))
    scores = 0.01 + 0.01 * SCORE_PATTERNS[pattern](scores)
    scores = scores.T.contiguous().T if transposed else scores
    boxes = torch.arange(150.0)[:, None] * 20 + torch.tensor([0, 0, 9, 9])
    result = mixnms.merge_dense(
        boxes, scores, max_candidates=limit, scorer="leader", backend=backend
    )
    expected = scores.flatten().argsort(descending=True, stable=True)[:limit]
    assert torch.equal(result.keep * 70 + result.labels, expected)
