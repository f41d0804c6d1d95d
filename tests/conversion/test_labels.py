"""Score thresholds by label, and groups of classes."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

import mixnms
from tests.support.boxes import make_clusters, make_image

DISJOINT_BOXES = [[100 * index, 0, 100 * index + 50, 50] for index in range(4)]


@pytest.mark.parametrize(
    "thresholds",
    [
        {0: 0.85, 1: 0.5},
        {np.int64(1): 0.5, 0: 0.85, 9: 1},
        [0.85, 0.5, 0],
        np.array([0.85, 0.5, 0]),
        torch.tensor([0.85, 0.5, 0]),
        pd.Series({1: 0.5, 0: 0.85}),
    ],
    ids=lambda given: type(given).__name__,
)
def test_thresholds_by_label_apply_before_the_limit(merger, thresholds):
    image = make_image(DISJOINT_BOXES, [0.9, 0.8, 0.5, 0.1], [0, 0, 1, 2])
    assert merger(*image, score_threshold=thresholds).keep.tolist() == [0, 2, 3]
    result = merger(*image, score_threshold=thresholds, max_detections=2)
    assert result.keep.tolist() == [0, 2]
    assert result.assignment is None or result.assignment.tolist() == [0, -1, 1, -1]


def test_thresholds_by_label_only_filter(merger):
    image, thresholds = make_clusters(0), torch.tensor([0.1, 0.95, 0.8])
    unfiltered, result = merger(*image), merger(*image, score_threshold=thresholds.tolist())
    passes = unfiltered.scores >= thresholds[unfiltered.labels]
    assert 0 < len(result) < len(unfiltered)
    assert torch.equal(result.boxes, unfiltered.boxes[passes])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_threshold": [0.5, 0.5]}, ValueError, "2 entries.*label 2"),
        ({"score_threshold": {0: 25}}, ValueError, r"score_threshold\[0\] must be from 0 to 1"),
        ({"score_threshold": {"car": 0.5}}, TypeError, "label 0.*has 'car'"),
        ({"score_threshold": "0.5"}, TypeError, "score_threshold must be a number"),
        ({"score_threshold": defaultdict(float)}, TypeError, "list every label"),
        ({"class_groups": [1, 2]}, TypeError, "lists of labels"),
        ({"class_groups": [["car", "bus"]]}, TypeError, "label 0.*has 'bus'"),
        ({"class_groups": [[1, 2], [2, 3]]}, ValueError, "each label once, got 2"),
        ({"nested": True}, ValueError, "nested must be one of 'keep', 'merge'"),
    ],
    ids=str,
)
def test_invalid_options_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        mixnms.merge(*make_clusters(0), **options)


def test_the_classes_of_a_group_compete_and_others_stay_apart(merger):
    person, shirts = [100, 50, 200, 250], [[102, 70, 198, 230], [103, 71, 199, 231]]
    image = make_image([person, *shirts], [0.9, 0.7, 0.8], [0, 5, 3])
    assert merger(*image, class_groups=[[5, 3], [7, 8]]).labels.tolist() == [0, 3]
    assert sorted(merger(*image).labels.tolist()) == [0, 3, 5]


def test_one_group_of_all_classes_is_class_agnostic(merger):
    image = make_clusters(0, extent=50)
    grouped = merger(*image, class_groups=[range(3)])
    assert torch.equal(grouped.boxes, merger(*image, class_agnostic=True).boxes)
    assert not torch.equal(grouped.keep, merger(*image).keep)


NAMES = np.array(["person", "car", "truck"])
STRING_CONTAINERS = {
    "list": np.ndarray.tolist,
    "array": np.copy,
    "objects": lambda names: names.astype(object),
    "series": pd.Series,
    "categories": lambda names: pd.Series(names, dtype="category"),
}


@pytest.mark.parametrize("container", STRING_CONTAINERS)
@pytest.mark.parametrize("as_array", [False, True])
def test_string_labels_merge_as_integers_do(backend, container, as_array):
    boxes, scores, labels = (
        each.numpy() if as_array else each for each in make_clusters(0, extent=50)
    )
    names = STRING_CONTAINERS[container](NAMES[labels])
    by_id = {"score_threshold": {1: 0.8}, "class_groups": [[1, 2]], "backend": backend}
    by_name = by_id | {"score_threshold": {"car": 0.8}, "class_groups": [["car", "truck"]]}
    tiles = np.tile([-999, -999, 999, 999], (len(boxes), 1))
    for call in (
        lambda labels, **options: mixnms.merge(boxes, scores, labels, **options),
        lambda labels, **options: mixnms.merge(boxes, scores, labels, tiles=tiles, **options),
        lambda labels, **options: mixnms.fuse([boxes], [scores], [labels], **options),
        lambda labels, **options: mixnms.merge_batch(
            [boxes[:0], boxes, boxes], [[], scores, scores], [[], labels, labels], **options
        )[2],
    ):
        expected, result = call(labels, **by_id), call(names, **by_name)
        assert result.boxes.tolist() == expected.boxes.tolist()
        assert result.labels.tolist() == NAMES[expected.labels].tolist()
    expected = mixnms.batched_nms(boxes, scores, labels, 0.5, backend=backend)
    assert mixnms.batched_nms(boxes, scores, names, 0.5).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "labels", [[None, None, 0], [0.5, np.nan, 2.0], ["a", None, "b"], [0, "0", "b"]], ids=str
)
def test_class_agnostic_does_not_inspect_labels(backend, labels):
    boxes, scores = [DISJOINT_BOXES[0], DISJOINT_BOXES[0], DISJOINT_BOXES[1]], [0.9, 0.5, 0.8]
    result = mixnms.merge(boxes, scores, labels, class_agnostic=True, backend=backend)
    assert result.labels.tolist() == [labels[0], labels[2]]
    with pytest.raises((TypeError, ValueError), match="labels must be"):
        mixnms.merge(boxes, scores, labels, backend=backend)


@pytest.mark.parametrize(
    "options",
    [{"score_threshold": {0: 0.5}}, {"score_threshold": [0.5]}, {"class_groups": [[0, 1]]}],
)
def test_integer_options_are_not_ignored_for_string_labels(options):
    with pytest.raises(TypeError, match=r"label 'car'.*has 0"):
        mixnms.merge(DISJOINT_BOXES[:1], [0.9], ["car"], **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_threshold_keeps_what_comparing_the_returned_scores_keeps(merger, dtype):
    box_dtype = torch.float64 if dtype == torch.float32 else torch.float32
    boxes, scores, labels = make_clusters(0)
    image = boxes.to(box_dtype), scores.to(dtype), labels
    unfiltered = merger(*image)
    for threshold in 0.1, 0.7, *unfiltered.scores[::6].tolist():
        expected = unfiltered.keep[unfiltered.scores >= threshold]
        assert torch.equal(merger(*image, score_threshold=threshold).keep, expected)
        lone = image[0][:1], torch.tensor([threshold], dtype=dtype), labels[:1]
        assert len(merger(*lone, score_threshold={int(labels[0]): threshold})) == 1


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        ({"max_detections": 1}, {"max_detections": 1.0}),
        ({"max_detections": 1}, {"max_detections": True}),
        ({"score_threshold": 1}, {"score_threshold": True}),
        ({"score_threshold": {1: 0.5}}, {"score_threshold": {1.0: 0.5}}),
        ({"score_threshold": [1, 1, 1]}, {"score_threshold": [True] * 3}),
        ({"class_groups": [[1, 2]]}, {"class_groups": [[1.0, 2.0]]}),
        ({"iterations": 1}, {"iterations": True}),
    ],
    ids=str,
)
def test_an_earlier_call_does_not_change_what_is_accepted(valid, invalid):
    mixnms.merge(*make_clusters(0), **valid)
    with pytest.raises(TypeError):
        mixnms.merge(*make_clusters(0), **invalid)


def test_a_mapping_that_changes_is_read_again():
    thresholds = {0: 0.5}
    assert len(mixnms.merge(DISJOINT_BOXES[:1], [0.6], score_threshold=thresholds)) == 1
    thresholds[0] = 0.7
    assert len(mixnms.merge(DISJOINT_BOXES[:1], [0.6], score_threshold=thresholds)) == 0
