"""A scorer's calibration, against a NumPy reference that is applied to uncalibrated results."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mixnms
from mixnms.scorer import Calibration, Scorer, load_default_scorer
from tests.support.boxes import convert_format, make_clusters, make_image, select_by_leader

CALIBRATION = Calibration(
    bias=[0.02, -0.03, 0.01, 0.05, 0.2],
    label_offsets={1: [0.01, 0.02, -0.04, 0.0, -1.0], 7: [0.1] * 5},
    aspect_weights=[0.01, 0.0, -0.02, 0.01, 0.3],
    aspect_squared_weights=[0.0, 0.005, 0.0, -0.004, -0.2],
    logit_weights=[-0.01, 0.02, 0.0, 0.01, 0.1],
    aspect_mean=-0.1,
    aspect_std=0.15,
    logit_mean=0.5,
    logit_std=1.5,
    std_scale=[1.0, 2.0, 0.5, 1.5],
)
SCORER = replace(load_default_scorer(2), calibration=CALIBRATION)


def calibrate_reference(result):
    """The calibrated xyxy boxes, scores and stds of an uncalibrated result, in its order."""
    boxes, scores, model = (
        result.boxes.double().numpy(),
        result.scores.double().numpy(),
        CALIBRATION,
    )
    sizes, clipped = boxes[:, 2:] - boxes[:, :2], scores.clip(1e-4, 0.999)
    aspect = (np.log(sizes[:, 0] / sizes[:, 1]) - model.aspect_mean) / model.aspect_std
    logit = (np.log(clipped / (1 - clipped)) - model.logit_mean) / model.logit_std
    aspect, logit = aspect.clip(-2.5, 2.5), logit.clip(-2.5, 2.5)
    weights = [model.aspect_weights, model.aspect_squared_weights, model.logit_weights]
    targets = np.column_stack([aspect, aspect**2, logit]) @ weights + model.bias
    targets += [model.label_offsets.get(label, [0] * 5) for label in result.labels.tolist()]
    new_scores = 1 / (1 + np.exp(-targets[:, 4]) * (1 - scores) / scores)
    fields = (
        boxes + targets[:, :4] * np.tile(sizes, 2),
        new_scores,
        result.std.numpy() * model.std_scale,
    )
    return tuple(torch.tensor(field).float() for field in fields)


def test_outputs_equal_the_reference(merger):
    uncalibrated, result = merger(*make_clusters(0)), merger(*make_clusters(0), scorer=SCORER)
    actual = select_by_leader(result, uncalibrated.keep)
    assert_close(actual, calibrate_reference(uncalibrated), rtol=1e-4, atol=1e-3)
    assert (result.scores.diff() <= 0).all() and not torch.equal(result.keep, uncalibrated.keep)


def test_thresholds_and_the_limit_apply_to_calibrated_scores(merger):
    unfiltered = merger(*make_clusters(0), scorer=SCORER)
    expected = unfiltered[unfiltered.scores >= torch.tensor([0.9, 0.8, 0.0])[unfiltered.labels]][
        :12
    ]
    result = merger(
        *make_clusters(0), scorer=SCORER, score_threshold={0: 0.9, 1: 0.8}, max_detections=12
    )
    assert len(result) == 12
    assert_close((result.keep, result.assignment), (expected.keep, expected.assignment))


def test_offsets_follow_the_label_and_not_its_group(merger):
    image = make_image([[0, 0, 100, 100], [1, 0, 100, 100]], [0.9, 0.8], [1, 0])
    expected = calibrate_reference(merger(*image, class_agnostic=True))[0]
    assert_close(merger(*image, class_agnostic=True, scorer=SCORER).boxes, expected)


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh", "cxcywhr", "xyxyxyxy"])
def test_edges_move_along_the_axes_of_the_box(merger, box_format):
    boxes, *rest = make_image([[10, 20, 110, 130]], labels=[1])
    expected = convert_format(merger(boxes, *rest, scorer=SCORER).boxes, box_format)
    result = merger(convert_format(boxes, box_format), *rest, scorer=SCORER, box_format=box_format)
    assert_close(result.boxes, expected, rtol=0, atol=1e-3)


def test_edges_never_cross(merger):
    scorer = replace(SCORER, calibration=replace(CALIBRATION, bias=[3.0, 3.0, -3.0, -3.0, 99.0]))
    result = merger(*make_image([[0, 0, 10, 10], [20, 0, 20, 0]], [1.0, 0.5]), scorer=scorer)
    assert (result.boxes[:, 2:] >= result.boxes[:, :2]).all() and (result.scores <= 1).all()


@pytest.mark.parametrize("label", [3, 'a "[b]"\n'])
def test_it_survives_a_file_and_a_pickle(tmp_path, label):
    scorer = replace(SCORER, calibration=replace(CALIBRATION, label_offsets={label: [0.5] * 5}))
    scorer.save(tmp_path / "scorer.json")
    assert Scorer.load(tmp_path / "scorer.json") == pickle.loads(pickle.dumps(scorer)) == scorer


@pytest.mark.parametrize(
    "change", [{"bias": [0.0] * 4}, {"aspect_std": 0.0}, {"std_scale": [1.0, 1.0, 1.0, -1.0]}]
)
def test_invalid_parameters_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(CALIBRATION, **change)


def test_integer_offsets_are_not_ignored_for_string_labels():
    with pytest.raises(TypeError, match=r"'car'.*calibration has 1"):
        mixnms.merge([[0, 0, 9, 9]], [0.9], ["car"], scorer=SCORER)
