"""`fuse`: boxes from several models."""

import json
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou

import mixnms
from tests.support.boxes import (
    SCORER_V1,
    compute_agreement,
    convert_format,
    load_real_images,
    make_clusters,
    make_image,
)
from tests.support.fuse_reference import fuse_sources
from tests.support.scorers import make_biased_scorer

BOX, DISTANT_BOX = [0, 0, 100, 100], [500, 0, 600, 100]


def fuse_images(*sources, **options):
    return mixnms.fuse(*zip(*sources, strict=True), **options)


@pytest.mark.parametrize("min_score", [0, 0.25])
@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
def test_the_kernels_equal_the_reference(threshold, min_score):
    demotion, weights = mixnms.Settings().kernel_config.scorer.network.demotion, [1, 3, 2]
    for seed in range(2):
        boxes, scores, labels = make_clusters(seed, objects=12, each=12, jitter=0.15)
        image = boxes.double().numpy(), scores.double().numpy(), labels.numpy()
        image = [column[image[1] > min_score] for column in image]
        sources = [[column[source::3] for column in image] for source in range(3)]
        actual = fuse_images(*sources, weights=weights, object_iou_threshold=threshold)
        expected = fuse_sources(sources, weights, threshold, demotion)
        assert actual.keep.tolist() == [box.rows[0] for box in expected]
        assert_close(actual.boxes, np.array([box.box for box in expected]))
        assert_close(actual.scores, np.array([box.score for box in expected]))
        assert_close(actual.std, np.array([box.std for box in expected]))


def test_the_leader_scorer_demotes_nothing(backend):
    sources = make_image([BOX], [0.9]), make_image([BOX, [0, 0, 100, 66]], [0.9, 0.8])
    assert_close(
        fuse_images(*sources, scorer="leader", backend=backend).scores, torch.tensor([0.9, 0.4])
    )


def test_object_iou_threshold_keeps_overlapping_objects(backend):
    left, right = [0, 0, 100, 200], [29, 0, 129, 200]
    sources = make_image([left, right], [0.9, 0.88]), make_image([right], [0.9])
    result = fuse_images(*sources, object_iou_threshold=0.7, backend=backend)
    assert result.boxes.tolist() == [right, left] and result.scores.min() > 0.4
    sources = make_image([left]), make_image([right])
    assert len(fuse_images(*sources, backend=backend)) == 1
    assert len(fuse_images(*sources, object_iou_threshold=0.7, backend=backend)) == 2


@pytest.mark.parametrize("options", [{}, {"class_agnostic": True}, {"score_threshold": {"a": 0.1}}])
def test_string_labels_in_classes(backend, options):
    boxes, scores = np.array([BOX, DISTANT_BOX], "f4"), np.array([0.9, 0.8], "f4")
    sources = (boxes, scores, ["car", "bus"]), (boxes[:1], scores[1:], ["car"])
    result = fuse_images(*sources, classes=[None, ["car", "van"]], backend=backend, **options)
    assert list(result.labels) == ["car", "bus"]
    np.testing.assert_allclose(result.scores, [0.85, 0.8], rtol=1e-6)
    with pytest.raises(ValueError, match=r"labels_list\[0\] has the label 'bus'"):
        fuse_images(*sources, classes=[["car"], None], **options)


def test_calibration_applies_once(backend):
    scorer = make_biased_scorer([0.1, 0, 0, 0, -1])
    result = fuse_images(
        make_image([BOX], [0.9]), make_image([BOX], [0.7]), scorer=scorer, backend=backend
    )
    assert_close(result.boxes, torch.tensor([[10.0, 0, 100, 100]]))
    assert_close(result.scores.logit(), torch.tensor([0.8]).logit() - 1)


def test_agreement_between_sources_counts(backend):
    result = fuse_images(
        make_image([DISTANT_BOX, BOX], [0.8, 0.7]), make_image([BOX], [0.7]), backend=backend
    )
    assert result.boxes.tolist() == [BOX, DISTANT_BOX]
    assert result.assignment.tolist() == [1, 0, 0]


def test_a_source_with_many_boxes_has_one_vote(backend):
    many, one = make_image([BOX] * 50, [0.8] * 50), make_image([DISTANT_BOX], [0.8])
    first, second = fuse_images(many, one, scorer="leader", backend=backend).scores
    assert first == pytest.approx(second)


def test_a_heavier_source_pulls_the_box_its_way(backend):
    sources = make_image([[0, 0, 100, 100]]), make_image([[8, 0, 108, 100]])
    weights = [4, 1], [1, 1], [1, 4]
    left, middle, right = (
        fuse_images(*sources, weights=w, backend=backend).boxes[0, 0] for w in weights
    )
    assert 0 < left < middle < right < 8
    assert middle == pytest.approx(4, abs=0.5)


def test_the_order_of_sources_does_not_matter(backend):
    boxes, scores, labels = make_clusters(0, each=12)
    first, second = ((boxes[part::2], scores[part::2], labels[part::2]) for part in range(2))
    swapped = fuse_images(second, first, weights=[1, 2], backend=backend)
    swapped.keep = (swapped.keep + len(boxes) // 2) % len(boxes)
    assert (
        compute_agreement([swapped], [fuse_images(first, second, weights=[2, 1], backend=backend)])
        == 1
    )


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf")])
def test_bad_weights(weight):
    with pytest.raises(ValueError, match="weights must be above 0"):
        fuse_images(make_image([BOX]), make_image([BOX]), weights=[1, weight])


def test_models_that_differ_a_little_give_one_confident_box(backend):
    result = fuse_images(make_image([BOX]), make_image([[0, 0, 100, 64]]), backend=backend)
    assert len(result) == 1 and result.scores[0] > 0.5
    assert result.assignment.tolist() == [0, 0]


def test_two_objects_of_one_model_stay_two(backend):
    image = make_image([BOX, [28, 0, 128, 100]], [0.9, 0.9])
    alone = mixnms.merge(*image, backend=backend)
    assert_close(fuse_images(image, image, backend=backend).scores, alone.scores)


def test_a_box_goes_to_the_object_that_it_overlaps_most(backend):
    left, right = [0, 0, 100, 200], [40, 0, 140, 200]
    result = fuse_images(
        make_image([left, right]),
        make_image([[42, 0, 142, 200], [6, 0, 106, 200]]),
        backend=backend,
    )
    assert result.assignment[[2, 3]].tolist() == result.assignment[[1, 0]].tolist()


@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"alternatives": False}, {"nested": "merge"}, {"box_format": "cxcywhr"}],
    ids=str,
)
def test_a_model_fused_with_itself_changes_nothing(copies, options):
    for seed in range(5):
        boxes, scores, labels = make_clusters(seed, objects=40, jitter=0.1)
        boxes[:2, 2] = boxes[:2, 0]  # without area
        image = convert_format(boxes, **options), scores, labels
        expected = mixnms.merge(*image, **options)
        result = fuse_images(*[image] * copies, weights=[1, 3, 2][:copies], **options)
        assert torch.equal(result.keep, expected.keep)
        assert torch.equal(result.assignment, expected.assignment.repeat(copies))
        for name in "boxes", "scores", "std":
            assert_close(getattr(result, name), getattr(expected, name), rtol=1e-5, atol=1e-4)


def test_a_source_votes_only_on_the_classes_that_it_knows(backend):
    specialists = [make_image([BOX], [0.95], [label]) for label in range(4)]
    result = fuse_images(
        *specialists, classes=[[0], {1}, np.array([2]), range(3, 4)], backend=backend
    )
    assert_close(result.scores, torch.full((4,), 0.95))

    generalist = make_image([BOX, DISTANT_BOX], [0.55, 0.6], [0, 9])
    result = fuse_images(*specialists[:2], generalist, classes=[[0], [1], None], weights=[1, 3, 1])
    by_label = dict(zip(result.labels.tolist(), result.scores.tolist(), strict=True))
    assert by_label == pytest.approx({0: 0.75, 1: 0.95 * 3 / 4, 9: 0.6})


def test_sources_that_know_different_classes_of_one_group():
    car, truck = make_image([BOX, DISTANT_BOX], [0.9, 0.8], [2, 2]), make_image([BOX], [0.7], [7])
    result = fuse_images(car, truck, classes=[[2], [7]], class_groups=[[2, 7]])
    assert result.labels.tolist() == [2, 2]
    assert_close(result.scores, torch.tensor([0.8, 0.8]))


@pytest.mark.parametrize(
    ("classes", "error", "cause"),
    [
        ([[0]], ValueError, "one for each of 2 sources, got 1"),
        ([[0], [1]], ValueError, r"labels_list\[1\] has the label 0, which classes\[1\]"),
        ([[0], []], ValueError, r"labels_list\[1\] has the label 0"),
        ([0, 0], TypeError, r"classes\[0\] must be a list of labels"),
        ([[0], ["person"]], ValueError, r"labels_list\[1\] has the label 0"),
        ([[0], [0.5]], TypeError, r"a label in classes\[1\]"),
    ],
)
def test_bad_classes(classes, error, cause):
    with pytest.raises(error, match=cause):
        fuse_images(make_image([BOX]), make_image([BOX]), classes=classes)


def test_a_part_that_another_model_detected_merges_if_nested(backend):
    sources = make_image([[0, 0, 100, 200]]), make_image([[5, 5, 35, 195]], [0.6])
    assert len(fuse_images(*sources, backend=backend)) == 2
    assert fuse_images(*sources, nested="merge", backend=backend).assignment.tolist() == [0, 0]


def test_an_alternative_below_all_its_candidates_is_removed(backend):
    first, second = (
        make_image([[0, 0, 100, 60]], [0.9]),
        make_image([BOX, [0, 0, 100, 45]], [0.3, 0.9]),
    )
    assert len(mixnms.merge(*second)) == 2
    assert fuse_images(first, second, backend=backend).assignment.tolist() == [0, 0, 0]


def test_without_alternatives_no_outputs_overlap_by_more_than_half(data_dir):
    names = "yolov8n", "picodet_s"
    sets = [load_real_images(data_dir / f"coco/candidates/{name}.npz", 10) for name in names]
    for sources in zip(*sets, strict=True):
        result = fuse_images(*sources, alternatives=False)
        same_label = result.labels[:, None] == result.labels
        assert (box_iou(result.boxes, result.boxes) * same_label).nan_to_num().triu(1).max() < 0.501
        assert (result.assignment >= 0).all()


def test_the_threshold_and_the_limit_only_filter():
    sources = make_clusters(0), make_clusters(0, jitter=0.1)
    everything = fuse_images(*sources)
    thresholds = torch.tensor([0.2, 0.6, 0.4])
    rows = (everything.scores >= thresholds[everything.labels]).nonzero()[:7, 0]
    result = fuse_images(*sources, score_threshold=thresholds, max_detections=7)
    assert torch.equal(result.boxes, everything.boxes[rows])
    assert torch.equal(result.assignment >= 0, torch.isin(everything.assignment, rows))


def test_rotated_boxes_are_averaged_whichever_side_is_called_the_width():
    sources = (
        make_image([[50, 50, 100, 20, 28]], [0.9]),
        make_image([[50, 50, 20, 100, 122]], [0.9]),
    )
    (box,) = fuse_images(*sources, box_format="cxcywhr").boxes
    assert_close(box, torch.tensor([50.0, 50, 100, 20, 30]), atol=0.5, rtol=0)


def test_an_alternative_that_another_model_confirms_gets_some_of_its_score_back():
    short = [0, 0, 100, 62]
    first, second = (
        make_image([short], [0.95]),
        make_image([BOX, short, [0, 0, 100, 90]], [0.9, 0.85, 0.01]),
    )
    alone = mixnms.merge(*second)
    (demoted,) = alone.scores[alone.keep == 1].tolist()
    result = fuse_images(first, second)
    assert result.assignment[0] == result.assignment[2] == 0
    assert result.scores[0] == pytest.approx((0.95 + (demoted + 0.85) / 2) / 2)


def test_a_thousand_sources():
    sources = [
        make_image([BOX, [0, 200 * i, 100, 200 * i + 100]], [0.8, 0.5]) for i in range(1, 1001)
    ]
    assert_close(fuse_images(*sources).scores, torch.tensor([0.8] + [0.0005] * 1000))


def test_a_stored_ensemble_scorer_of_version_1(tmp_path):
    shifts, votes = [math.log(3), 0.0], [0.25, 0.75]
    ensemble = {
        "logit_scale": [1, 2],
        "logit_shift": shifts,
        "vote": votes,
        "box_weight": [1e-3, 1],
    }
    path = tmp_path / "scorer.json"
    path.write_text(json.dumps(json.loads(SCORER_V1.read_text()) | {"ensemble": ensemble}))
    result = fuse_images(
        make_image([BOX], [0.5]), make_image([[4, 0, 104, 100]], [0.75]), scorer=path
    )
    assert result.scores.tolist() == pytest.approx([0.25 * 0.75 + 0.75 * 0.9])
    assert result.boxes[0, 0] == pytest.approx(4, abs=0.05)
    with pytest.raises(ValueError, match="fitted for 2 sources, got 1"):
        fuse_images(make_image([BOX]), scorer=path)
