"""Input of every type, dtype and layout, and the errors for invalid input."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mixnms
from mixnms.kernel_config import MAX_BOXES
from tests.support.boxes import (
    FORMATS,
    MERGERS,
    assert_identical,
    convert_format,
    make_clusters,
    make_image,
)

VALID_BOXES = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]]


def test_float16_areas_do_not_overflow(merger, suppressor):
    boxes, scores, labels = make_image([[0, 0, 900, 700], [2, 2, 902, 702]])
    result = merger(boxes.half(), scores.half(), labels)
    assert_close(result.boxes, merger(boxes, scores, labels).boxes.half())
    assert result.keep.tolist() == suppressor(boxes.half(), scores.half(), labels).tolist() == [0]
    assert result.std.isfinite().all()


INPUT_TYPES = {
    "bfloat16": lambda boxes, scores: (boxes.bfloat16(), scores),
    "bfloat16 scores": lambda boxes, scores: (boxes, scores.bfloat16()),
    "int64": lambda boxes, scores: (boxes.long(), scores),
    "uint8": lambda boxes, scores: (boxes.byte(), scores),
    "float64": lambda boxes, scores: (boxes.double(), scores.double()),
    "float64 scores": lambda boxes, scores: (boxes, scores.double()),
    "columns of rows": lambda boxes, scores: (
        (rows := torch.cat([boxes, scores[:, None]], 1))[:, :4],
        rows[:, 4],
    ),
    "transposed": lambda boxes, scores: (boxes.T.contiguous().T, scores),
    "requires_grad": lambda *both: [each.clone().requires_grad_() for each in both],
}
EXACT_IN_EVERY_DTYPE = [[0, 0, 200, 200], [2, 0, 202, 200], [210, 210, 250, 250]], [0.75, 0.5, 0.25]


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_any_dtype_and_layout_merges(merger, input_type):
    boxes, scores, labels = make_image(*EXACT_IN_EVERY_DTYPE)
    expected, given = merger(boxes, scores, labels), INPUT_TYPES[input_type](boxes, scores)
    result = merger(*given, labels)
    assert result.boxes.dtype == (given[0] if given[0].is_floating_point() else boxes).dtype
    assert result.scores.dtype == given[1].dtype
    assert not (result.boxes.requires_grad or result.scores.requires_grad)
    assert torch.equal(result.keep, expected.keep)
    for actual, reference in (result.boxes, expected.boxes), (result.scores, expected.scores):
        assert_close(actual.float(), reference.to(actual.dtype).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_any_dtype_and_layout_suppresses(suppressor, input_type):
    boxes, scores, labels = make_image(*EXACT_IN_EVERY_DTYPE)
    assert_close(suppressor(*INPUT_TYPES[input_type](boxes, scores), labels), torch.tensor([0, 2]))


def make_read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array,
        make_read_only,
        np.asfortranarray,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
    ],
    ids=["plain", "read-only", "fortran", "negative strides", "other byte order"],
)
def test_arrays_give_arrays(backend, change):
    image = make_clusters(0)
    boxes, scores, labels = (change(each.numpy().copy()) for each in image)
    dense = change(np.where(np.eye(3)[labels], scores[:, None], 0).astype(np.float32))
    results = {
        "merge": mixnms.merge(boxes, scores, labels, backend=backend),
        "merge_batch": mixnms.merge_batch([boxes], [scores], [labels], backend=backend)[0],
        "merge_dense": mixnms.merge_dense(boxes[None], dense[None], backend=backend)[0],
        "fuse": mixnms.fuse([boxes], [scores], [labels], backend=backend),
    }
    for name, result in results.items():
        expected = MERGERS[name](*image, backend=backend)
        for field in "boxes", "scores", "labels", "keep", "std":
            assert isinstance(getattr(result, field), np.ndarray)
            np.testing.assert_allclose(getattr(result, field), getattr(expected, field), 1e-5)
    keep = mixnms.batched_nms(boxes, scores, labels, 0.5, backend=backend)
    assert isinstance(keep, np.ndarray)
    assert keep.tolist() == mixnms.batched_nms(*image, 0.5).tolist()


@pytest.mark.parametrize("name", MERGERS)
def test_default_integers_of_32_bits(name, monkeypatch):
    """As NumPy 1 has them on Windows."""
    image = make_clusters(0)
    expected = MERGERS[name](*image)

    def make_int32_version(make):
        def make_narrow(*arguments, **keywords):
            array = make(*arguments, **keywords)
            asked = "dtype" in keywords or any(each is np.int64 for each in arguments)
            return array.astype(np.int32) if array.dtype == np.int64 and not asked else array

        return make_narrow

    for function in "arange", "array", "full":
        monkeypatch.setattr(np, function, make_int32_version(getattr(np, function)))
    assert_identical(MERGERS[name](*image), expected)


def test_lists_work_like_arrays(backend):
    result = mixnms.merge(VALID_BOXES, [0.9, 0.8, 0.7, 0.6], [1, 2, 3, 4], backend=backend)
    assert (result.boxes.tolist(), result.labels.tolist()) == (VALID_BOXES, [1, 2, 3, 4])


@pytest.mark.parametrize("change", [lambda table: table, pd.DataFrame.convert_dtypes])
def test_pandas_columns_work_like_arrays(backend, change):
    boxes, scores, labels = (each.numpy() for each in make_clusters(0))
    table = pd.DataFrame(
        boxes.astype(float), columns=["x1", "y1", "x2", "y2"], index=range(500, 620)
    )
    table = change(table.assign(score=scores, label=labels, name="cat"))
    columns = table[["x1", "y1", "x2", "y2"]], table["score"], table["label"]
    expected = mixnms.merge(boxes.astype(float), scores, labels, backend=backend)
    (in_batch,) = mixnms.merge_batch(*([each] for each in columns), backend=backend)
    for result in mixnms.merge(*columns, backend=backend), in_batch:
        np.testing.assert_array_equal(result.boxes, expected.boxes, strict=True)
        np.testing.assert_array_equal(result.labels, expected.labels, strict=True)
    assert len(mixnms.batched_nms(*columns, 0.5)) == len(mixnms.batched_nms(*make_clusters(0), 0.5))


def test_a_column_of_lists_holds_boxes():
    table = pd.DataFrame({"bbox": VALID_BOXES, "score": 0.9})
    assert mixnms.merge(table["bbox"], table["score"]).boxes.tolist() == VALID_BOXES


@pytest.mark.parametrize("empty", [[], pd.Series([], dtype=object)], ids=["list", "column"])
def test_no_labels_can_still_index_names(empty):
    assert not len(np.array(["cat"])[mixnms.merge(empty, empty, empty).labels])


def test_a_pickled_result_leaves_the_rest_of_its_batch_behind():
    image = make_clusters(0, objects=200)
    in_batch = mixnms.merge_batch(*([each] * 20 for each in image))[0]
    assert len(pickle.dumps(in_batch)) < 1.1 * len(pickle.dumps(mixnms.merge(*image)))


def test_a_result_has_a_length_and_can_be_pickled(merger):
    result = merger(*make_image(VALID_BOXES))
    assert len(result) == 4
    assert_identical(pickle.loads(pickle.dumps(result)), result)


INVALID_BOXES = [
    ([5, math.nan, 9, 9], "not finite"),
    ([5, 5, math.inf, 9], "not finite"),
    ([-math.inf, 5, 9, 9], "not finite"),
    ([0, 0, 1e30, 1e30], "overflowed"),
    ([5, 5, 1, 9], "xywh"),
    ([5, 5, 9, 1], "xywh"),
]


@pytest.mark.parametrize(("box", "cause"), INVALID_BOXES, ids=str)
def test_an_invalid_box_is_named_or_dropped(get_kept_rows, box, cause):
    image = make_image([*VALID_BOXES[:2], box, *VALID_BOXES[2:], box])
    with pytest.raises(ValueError, match=rf"^boxes.*row 2 .*{cause}"):
        get_kept_rows(*image)
    assert get_kept_rows(*image, on_invalid="drop") == [0, 1, 3, 4]
    assert get_kept_rows(*make_image([box]), on_invalid="drop") == []


def test_a_nan_score_is_named_or_dropped(get_kept_rows):
    image = make_image(VALID_BOXES, [0.9, math.nan, 0.8, math.nan])
    with pytest.raises(ValueError, match=r"scores.*row 1 is nan"):
        get_kept_rows(*image)
    assert get_kept_rows(*image, on_invalid="drop") == [0, 2]


def test_dropping_is_as_if_the_rows_were_never_there(merger):
    boxes, scores, labels = make_clusters(0)
    good = torch.arange(len(boxes)) % 7 > 0
    result = merger(boxes.where(good[:, None], math.nan), scores, labels, on_invalid="drop")
    expected = merger(boxes[good], scores[good], labels[good])
    expected.keep = good.nonzero()[expected.keep, 0]
    if expected.assignment is not None:
        expected.assignment = torch.full_like(labels, -1).masked_scatter(good, expected.assignment)
    assert_identical(result, expected)


@pytest.mark.parametrize("box_format", FORMATS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_every_column_of_every_format_is_checked(backend, box_format, value):
    boxes, scores, _ = make_image(VALID_BOXES)
    for column in range(convert_format(boxes, box_format).shape[1]):
        bad = convert_format(boxes, box_format).clone()
        bad[1, column] = value
        with pytest.raises(ValueError, match=r"row 1 .*not finite"):
            mixnms.merge(bad, scores, box_format=box_format, backend=backend)


@pytest.mark.parametrize(
    ("box_format", "box", "cause"),
    [
        ("xywh", [5, 5, -1, 9], "negative"),
        ("cxcywh", [5, 5, 9, -1], "negative"),
        ("cxcywhr", [5, 5, -1, 9, 0], "negative"),
        ("xyxyxyxy", [0, 0, 9, 0, 0, 9, 9, 9], "in order"),
        ("xyxyxyxy", [0, 0, 9, 9, 9, 0, 0, 9], "in order"),
    ],
)
def test_impossible_sizes_in_other_formats(backend, box_format, box, cause):
    with pytest.raises(ValueError, match=f"row 0 .*{cause}"):
        mixnms.merge(*make_image([box]), box_format=box_format, backend=backend)


@pytest.mark.parametrize("function", [mixnms.merge_batch, mixnms.fuse])
def test_an_error_names_the_image(backend, function):
    images = make_image(VALID_BOXES), make_image([]), make_image([[5, 5, 1, 9]])
    with pytest.raises(ValueError, match=r"boxes_list\[2\]: row 0"):
        function(*zip(*images, strict=True), backend=backend)


@pytest.mark.parametrize("on_invalid", ["raise", "drop"])
def test_logits_are_rejected(merger, on_invalid):
    with pytest.raises(ValueError, match=r"scores.*row 1 is 3.5.*sigmoid"):
        merger(*make_image(VALID_BOXES, [0.5, 3.5, 0.2, 90]), on_invalid=on_invalid)


@pytest.mark.parametrize("name", ["merge", "merge_batch", "fuse", "tiles"])
def test_negative_scores_are_rejected(backend, name):
    with pytest.raises(ValueError, match="sigmoid"):
        MERGERS[name](*make_image(VALID_BOXES, [0.5, -0.1, 0.2, 0.1]), backend=backend)


def test_suppression_takes_scores_on_any_scale(suppressor):
    image = make_image([*VALID_BOXES, VALID_BOXES[0]], [-7, math.inf, 90, -math.inf, -2])
    assert suppressor(*image).tolist() == [1, 2, 4, 3]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 5), (3,), (3,)], r"boxes.* \[N, 4\].*got \[3, 5\]"),
        ([(4,), (1,), (1,)], r"boxes.* \[N, 4\].*got \[4\]"),
        ([(1, 3, 4), (1, 3), (1, 3)], r"got \[1, 3, 4\].*merge_batch"),
        ([(3, 4), (2,), (3,)], r"scores.* \[3\].*got \[2\]"),
        ([(3, 4), (3, 1), (3,)], r"scores.* \[3\].*got \[3, 1\]"),
        ([(0, 4), (1,), (1,)], r"scores.* \[0\].*got \[1\]"),
        ([(3, 4), (3,), (4,)], r"labels.* \[3\].*got \[4\]"),
    ],
)
def test_shapes_that_disagree(backend, shapes, message):
    image = [torch.zeros(shape) for shape in shapes]
    lists = [[each] for each in image]
    for function, arguments in [
        (mixnms.merge, image),
        (mixnms.merge_batch, lists),
        (mixnms.fuse, lists),
        (mixnms.batched_nms, [*image, 0.5]),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments, backend=backend)


def test_other_things_that_disagree():
    boxes, scores, _ = make_image(VALID_BOXES)
    with pytest.raises(ValueError, match=r"\[B, A, C\].*got \[1, 4, 4\] and \[1, 2, 4\]"):
        mixnms.merge_dense(boxes[None], torch.zeros(1, 2, 4))
    with pytest.raises(ValueError, match=r"tiles.*\[4, 4\].*got \[1, 4\]"):
        mixnms.merge(boxes, scores, tiles=boxes[:1])
    with pytest.raises(ValueError, match="equally long, got 2, 1"):
        mixnms.merge_batch([boxes, boxes], [scores])
    with pytest.raises(ValueError, match="each of 2 sources, got 1"):
        mixnms.fuse([boxes, boxes], [scores, scores], weights=[1])
    with pytest.raises(ValueError, match=r"integers or strings.*swapped"):
        mixnms.merge(boxes, torch.zeros(4), scores)
    with pytest.raises(ValueError, match=r"a tensor on cpu.*an array"):
        mixnms.merge(boxes, scores.numpy())


def test_tensors_on_two_devices(get_kept_rows):
    boxes, scores, labels = make_image(VALID_BOXES)
    with pytest.raises(ValueError, match=r"one device.*meta.*cpu"):
        get_kept_rows(boxes.to("meta"), scores, labels)


def test_an_unknown_option(merger):
    with pytest.raises(TypeError, match=r"'iou_treshold'.*iou_threshold"):
        merger(*make_image(VALID_BOXES), iou_treshold=0.5)


@pytest.mark.parametrize(
    "option",
    [{"box_format": "xywhr"}, {"score_threshold": 25}, {"max_detections": -1}],
    ids=str,
)
def test_an_invalid_argument_is_named_with_its_value(merger, option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"{name} must be .*got {value!r}"):
        merger(*make_image(VALID_BOXES), **option)


def test_too_many_boxes_are_rejected():
    boxes, scores = torch.empty(MAX_BOXES + 1, 4), torch.empty(MAX_BOXES + 1)
    for function, arguments in (mixnms.merge, ()), (mixnms.nms, (0.5,)):
        with pytest.raises(ValueError, match=f"at most {MAX_BOXES:,} boxes"):
            function(boxes, scores, *arguments)
