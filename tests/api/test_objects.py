"""The upper level: one box for each object, and alternatives only for those who ask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import nms

import mixnms
from tests.support.boxes import CONFIDENT, get_confident_boxes, make_chain, make_image

LOW_SCORE = 0.001


def make_pair(iou, scores, low_candidate=False):
    shift = 100 * (1 - iou) / (1 + iou)
    rows = [[0, 0, 100, 200], [shift, 0, 100 + shift, 200]]
    return (
        make_image([*rows, rows[0]], [*scores, LOW_SCORE])
        if low_candidate
        else make_image(rows, scores)
    )


def test_a_duplicate_is_left_out_by_default(merger):
    result = merger(*make_image([[0, 0, 100, 100], [0, 0, 100, 70]], [0.9, 0.8]))
    assert result.keep.tolist() == [0]
    assert result.assignment is None or result.assignment.tolist() == [0, 0]


@pytest.mark.parametrize("scores", [(0.5, 0.45), (0.9, 0.85), (0.99, 0.98), (1.0, 1.0)])
@pytest.mark.parametrize("iou", [0.66, 0.72])
def test_an_alternative_goes_to_a_caller_who_passed_lower_scoring_candidates(backend, iou, scores):
    assert mixnms.merge(*make_pair(iou, scores), backend=backend).keep.tolist() == [0]
    result = mixnms.merge(*make_pair(iou, scores, low_candidate=True), backend=backend)
    assert result.keep.tolist() == [0, 1]
    assert result.scores[0] > CONFIDENT > result.scores[1] >= LOW_SCORE


def test_a_low_scoring_candidate_elsewhere_brings_no_alternative_back(backend):
    image = make_image(
        [[0, 0, 100, 100], [0, 0, 100, 70], [500, 0, 600, 100]], [0.9, 0.8, LOW_SCORE]
    )
    assert mixnms.merge(*image, backend=backend).keep.tolist() == [0, 2]


def test_the_leader_scorer_demotes_nothing(backend):
    boxes, scores, labels = make_pair(0.7, (0.9, 0.85))
    result = mixnms.merge(boxes, scores, labels, scorer="leader", backend=backend)
    assert torch.equal(result.scores, scores)


@pytest.mark.parametrize(("iou", "assignment"), [(0.45, [0, 1, 0]), (0.55, [0, 0, 0])])
def test_alternatives_can_be_left_out(backend, iou, assignment):
    image = make_pair(iou, (0.9, 0.85), low_candidate=True)
    result = mixnms.merge(*image, alternatives=False, backend=backend)
    assert result.assignment.tolist() == assignment


def test_a_discarded_box_demotes_nothing(merger):
    image = make_image([[0, 0, 100, 100], [20, 0, 120, 100], [40, 0, 140, 100]], [0.9, 0.85, 0.8])
    result = merger(*image)
    assert result.keep.tolist() == [0, 2]
    assert_close(get_confident_boxes(result), image[0][[0, 2]])


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.integers(2, 300), st.integers(0, 999), st.booleans())
def test_queues_and_chains_keep_the_objects_of_nms(backend, length, seed, descending):
    boxes, scores, labels = make_chain(length, seed, descending)
    result = mixnms.merge(boxes, scores, labels, backend=backend)
    assert sorted(result.keep.tolist()) == sorted(nms(boxes, scores, 0.5).tolist())
    assert (result.scores > CONFIDENT).all()


PARTS = [[0, 0, 100, 200], [5, 5, 35, 195], [40, 5, 70, 150]]


def test_nested_boxes_are_kept_by_default(merger):
    assert len(get_confident_boxes(merger(*make_image(PARTS, [0.85, 0.6, 0.5])))) == 3


@pytest.mark.parametrize(
    ("scores", "keep"),
    [([0.85, 0.6, 0.5], [0]), ([0.5, 0.85, 0.6], [1, 2]), ([0.85, 0.6, LOW_SCORE], [0])],
    ids=["parts of a unfiltered", "a box around a group", "a weak part"],
)
def test_nested_boxes_can_be_merged(merger, scores, keep):
    assert merger(*make_image(PARTS, scores), nested="merge").keep.tolist() == keep


def test_nesting_leaves_neighbours_and_other_classes_alone(merger):
    image = make_image([[0, 0, 70, 200], [30, 0, 100, 200], [5, 5, 25, 25]], labels=[0, 0, 1])
    assert sorted(merger(*image, nested="merge").keep.tolist()) == [0, 1, 2]
