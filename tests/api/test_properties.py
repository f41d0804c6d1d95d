"""Properties that hold for every input, tested on generated images."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mixnms
from tests.support.boxes import (
    BACKENDS,
    FORMATS,
    MERGERS,
    assert_identical,
    compute_agreement,
    convert_format,
    make_clusters,
    select_by_leader,
)

examples = settings(max_examples=60, derandomize=True, database=None, deadline=None)

clustered_images = st.builds(
    make_clusters,
    seed=st.integers(0, 2**16),
    objects=st.integers(1, 12),
    each=st.integers(1, 12),
    classes=st.integers(1, 3),
    extent=st.sampled_from([20, 300]),
    jitter=st.sampled_from([0.02, 0.1]),
)
"""Like a detector's output, and without exact ties."""


@st.composite
def degenerate_images(draw):
    """Ties, copies, flat boxes, extreme sizes and extreme scores."""
    number = st.sampled_from([0, 1, 2, 10, 1e-20, 1e-6, 1e6, 1e12]) | st.floats(0, 16, width=32)
    score = st.sampled_from([0, 1e-40, 0.5, 1]) | st.floats(0, 1, width=32)
    row = st.tuples(number, number, number, number, score, st.integers(0, 1))
    rows = torch.tensor(draw(st.lists(row, min_size=1, max_size=12)), dtype=torch.float32)
    rows = rows.repeat(draw(st.integers(1, 2)), 1)
    return torch.cat([-rows[:, :2], rows[:, 2:4] - rows[:, :2]], 1), rows[:, 4], rows[:, 5].long()


any_images = clustered_images | degenerate_images()
axis_aligned_options = st.fixed_dictionaries(
    {},
    optional={
        "dim": st.sampled_from([2, 4]),
        "iou_threshold": st.sampled_from([0.2, 0.5, 0.9, 1.0]),
        "iterations": st.sampled_from([0, 5]),
        "weight_power": st.sampled_from([0, 4]),
        "class_agnostic": st.booleans(),
        "alternatives": st.booleans(),
    },
)
any_options = axis_aligned_options | st.fixed_dictionaries(
    {"box_format": st.sampled_from(FORMATS), "alternatives": st.booleans()}
)
functions = st.sampled_from(["merge", "merge_batch", "merge_dense", "fuse"]).map(MERGERS.get)


def convert_image(image, options):
    return convert_format(image[0], **options), *image[1:]


@examples
@given(any_images, any_options, functions)
def test_results_are_well_formed(backend, image, options, function):
    _, _, labels = image = convert_image(image, options)
    result = function(*image, backend=backend, **options)
    assert result.boxes.isfinite().all() and result.std.isfinite().all()
    assert (result.std >= 0).all() and ((result.scores >= 0) & (result.scores <= 1)).all()
    assert (result.scores.diff() <= 0).all()
    assert torch.equal(result.labels, labels[result.keep])
    if options.get("box_format", "xyxy") == "xyxy":
        assert (result.boxes[:, 2:] >= result.boxes[:, :2]).all()
    if result.assignment is not None:
        assert result.assignment[result.keep].tolist() == list(range(len(result.keep)))
        assert result.assignment.min() >= 0 or function is MERGERS["fuse"]


@examples
@given(any_images, any_options)
def test_a_leader_is_its_components_best_member(backend, image, options):
    _, scores, labels = image = convert_image(image, options)
    result = mixnms.merge(*image, backend=backend, **options)
    members = (result.assignment >= 0).nonzero()[:, 0]
    leaders = result.keep[result.assignment[members]]
    ahead, tied = scores[leaders] > scores[members], scores[leaders] == scores[members]
    assert (ahead | tied & (leaders <= members)).all()
    assert options.get("class_agnostic") or torch.equal(labels[leaders], labels[members])


@examples
@given(any_images, any_options, functions)
def test_reruns_are_identical_and_inputs_unchanged(backend, image, options, function):
    image = convert_image(image, options)
    before = [each.clone() for each in image]
    first = function(*image, backend=backend, **options)
    assert_identical(function(*image, backend=backend, **options), first)
    for field in first.boxes, first.scores, first.labels:
        field += 1  # would show in an input that shares its memory
    assert_close(list(image), before, rtol=0, atol=0)


@examples
@given(any_images, st.sampled_from(FORMATS), st.floats(-400, 400))
def test_a_single_box_comes_back_bit_for_bit(backend, image, box_format, degrees):
    boxes, scores = convert_format(image[0][:1], box_format, degrees), image[1][:1]
    result = mixnms.merge(boxes, scores, box_format=box_format, backend=backend)
    assert_close((result.boxes, result.scores), (boxes, scores), rtol=0, atol=0)


@examples
@given(clustered_images, clustered_images, any_options)
def test_distant_boxes_change_nothing(backend, image, others, options):
    alone = mixnms.merge(*convert_image(image, options), backend=backend, **options)
    both = [torch.cat(pair) for pair in zip(image, (others[0] + 5000, *others[1:]), strict=True)]
    result = mixnms.merge(*convert_image(both, options), backend=backend, **options)
    assert sorted(result.keep[result.keep < len(image[0])].tolist()) == sorted(alone.keep.tolist())
    assert_close(select_by_leader(result, alone.keep), (alone.boxes, alone.scores, alone.std))


@examples
@given(st.lists(any_images, min_size=2, max_size=4), any_options, st.none() | st.integers(0, 9))
def test_images_of_a_batch_do_not_affect_each_other(backend, images, options, limit):
    images = [convert_image(image, options) for image in images]
    options = {**options, "backend": backend, "max_detections": limit}
    results = mixnms.merge_batch(*zip(*images, strict=True), **options)
    for image, result in zip(images, results, strict=True):
        alone = mixnms.merge(*image, **options)
        assert_close((result.keep, result.assignment), (alone.keep, alone.assignment))
        assert_close((result.boxes, result.scores), (alone.boxes, alone.scores))


@examples
@given(
    clustered_images,
    axis_aligned_options,
    st.tuples(*[st.integers(-20, 20)] * 2),
    st.integers(-500, 500),
)
def test_moving_and_scaling_each_axis(backend, image, options, powers, shift):
    boxes, scores, labels = image
    boxes = (boxes * 64).round() / 64  # so that the shift itself rounds nothing
    scale, offset = 2.0 ** torch.tensor(powers * 2), torch.tensor([shift, -shift] * 2)
    result = mixnms.merge((boxes + offset) * scale, scores, labels, backend=backend, **options)
    result.boxes, result.std = result.boxes / scale - offset, result.std / scale
    expected = mixnms.merge(boxes, scores, labels, backend=backend, **options)
    assert compute_agreement([result], [expected]) == 1


@examples
@given(clustered_images, any_options, functions, st.integers(0, 99))
def test_the_order_of_distinct_scores_does_not_matter(backend, image, options, function, seed):
    image = convert_image(image, options)
    order = torch.randperm(len(image[0]), generator=torch.Generator().manual_seed(seed))
    result = function(*(each[order] for each in image), backend=backend, **options)
    result.keep = order[result.keep]
    assert (
        compute_agreement([result], [function(*image, backend=backend, **options)], pixels=1e-3)
        == 1
    )


@examples
@given(any_images, any_options, functions, st.integers(0, 20), st.floats(0, 1, width=32))
def test_limit_and_threshold_only_filter(backend, image, options, function, limit, threshold):
    image, options = convert_image(image, options), {**options, "backend": backend}
    unfiltered = function(*image, **options)
    count = min(limit, int((unfiltered.scores >= threshold).sum()))
    assignment = unfiltered.assignment
    if assignment is not None:
        assignment = assignment.where(assignment < count, -1)
    best = (
        each[:count]
        for each in (unfiltered.boxes, unfiltered.scores, unfiltered.labels, unfiltered.keep)
    )
    result = function(*image, max_detections=limit, score_threshold=threshold, **options)
    assert_identical(result, mixnms.Result(*best, assignment, unfiltered.std[:count]))


@examples
@given(clustered_images, any_options, functions)
def test_backends_agree(image, options, function):
    image = convert_image(image, options)
    first, *others = (function(*image, backend=backend, **options) for backend in BACKENDS)
    assert compute_agreement(others, [first] * len(others)) == 1


@examples
@given(clustered_images, st.sampled_from(["xywh", "cxcywh"]), functions)
def test_axis_aligned_formats_agree(backend, image, box_format, function):
    options = {"box_format": box_format, "backend": backend}
    expected = function(*image, backend=backend)
    expected.boxes = convert_format(expected.boxes, box_format)
    assert compute_agreement([function(*convert_image(image, options), **options)], [expected]) == 1
