"""Indexing and pickling a `Result`."""

import pickle

import numpy as np
import pytest
import torch

import mixnms
from tests.support.boxes import make_clusters

BOXES = [[0, 0, 9, 9], [0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
SCORES = [0.9, 0.5, 0.8, 0.7]


@pytest.mark.parametrize("convert", [torch.tensor, np.array], ids=["tensors", "arrays"])
@pytest.mark.parametrize(
    ("index", "keep", "assignment"),
    [
        (1, [2], [-1, -1, 0, -1]),
        (-1, [3], [-1, -1, -1, 0]),
        (slice(2), [0, 2], [0, 0, 1, -1]),
        (slice(None, None, -1), [3, 2, 0], [2, 2, 1, 0]),
        ([2, 0], [3, 0], [1, 1, -1, 0]),
        ([], [], [-1] * 4),
        (np.array([True, False, True]), [0, 3], [0, 0, -1, 1]),
        (torch.tensor([False, False, True]), [3], [-1, -1, -1, 0]),
    ],
    ids=str,
)
def test_indexing_selects_rows_of_every_field(convert, index, keep, assignment):
    result = mixnms.merge(convert(BOXES), convert(SCORES), convert([5, 5, 6, 7]))[index]
    assert (result.keep.tolist(), result.assignment.tolist()) == (keep, assignment)
    assert result.boxes.tolist() == [BOXES[row] for row in keep]
    assert result.labels.tolist() == [[5, 5, 6, 7][row] for row in keep]
    assert result.std.shape == (len(keep), 4) and result.scores.shape == (len(keep),)


def test_string_labels_follow_a_tensor_mask():
    result = mixnms.merge(torch.tensor(BOXES), torch.tensor(SCORES), ["a", "a", "b", "c"])
    assert result[result.scores < 0.85].labels.tolist() == ["b", "c"]
    assert result[result.labels == "b"].keep.tolist() == [2]


def test_iteration_gives_each_row():
    assert [row.keep.tolist() for row in mixnms.merge(BOXES, SCORES)] == [[0], [2], [3]]


@pytest.mark.parametrize("index", [3, np.array([True]), [[0]]], ids=str)
def test_an_invalid_index_raises(index):
    with pytest.raises(IndexError):
        mixnms.merge(BOXES, SCORES)[index]


def test_pickles_name_only_the_package():
    settings = mixnms.Settings(scorer=mixnms.Settings().kernel_config.scorer, class_groups=[[1, 2]])
    for value in settings, mixnms.merge(*make_clusters(0), settings=settings):
        content = pickle.dumps(value)
        assert b"mixnms" in content and b"mixnms." not in content
