"""Settings, and scorer files."""

import dataclasses
import json
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import mixnms
from mixnms import Scorer, Settings
from mixnms.scorer import MAX_FILE_BYTES
from tests.support.boxes import SCORER_V1, assert_identical, make_clusters, make_image


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 3}, ValueError, "dim must be 2 or 4, got 3"),
        ({"dim": 4.0}, TypeError, "dim must be an integer"),
        ({"radius": -1}, ValueError, "radius must be at least 0.*got -1"),
        ({"radius": math.nan}, ValueError, "radius must be.*got nan"),
        ({"radius": "0.1"}, TypeError, "radius must be a number, got '0.1'"),
        ({"radius": [1]}, TypeError, r"radius must be a number, got \[1\]"),
        ({"iou_threshold": 0}, ValueError, "iou_threshold must be above 0"),
        ({"iou_threshold": 65}, ValueError, "iou_threshold must be.*got 65"),
        ({"iou_threshold": 0.5, "radius": 1}, ValueError, "not both"),
        ({"weight_power": 1.5}, TypeError, "weight_power must be an integer"),
        ({"iterations": -1}, ValueError, "iterations must be from 0 to 100, got -1"),
        ({"iterations": True}, TypeError, "iterations must be an integer"),
        ({"object_iou_threshold": 70}, ValueError, "object_iou_threshold must be from 0 to 1"),
        ({"temperature": 0}, ValueError, "temperature must be above 0"),
        ({"temperature": 1, "backend": "numba"}, ValueError, "needs the torch backend"),
        ({"backend": "cuda"}, ValueError, "backend must be one of.*got 'cuda'"),
        ({"class_agnostic": "no"}, ValueError, "class_agnostic must be one of False, True"),
        ({"on_invalid": "ignore"}, ValueError, "on_invalid must be one of 'raise', 'drop'"),
        ({"scorer": "laeder"}, ValueError, "'leader'.*no file 'laeder'"),
        ({"scorer": "."}, ValueError, "'leader'.*no file '.'"),
        ({"scorer": None}, TypeError, "scorer must be a name, a path or a Scorer"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        Settings(**options)
    with pytest.raises(error, match=message):
        mixnms.merge(*make_clusters(0), **options)


def test_settings_must_be_settings():
    with pytest.raises(TypeError, match=r"mixnms\.Settings, got dict"):
        mixnms.merge(*make_clusters(0), settings={"dim": 2})


def test_keywords_are_laid_over_settings():
    settings = Settings(iou_threshold=0.9, class_agnostic=True)
    expected = mixnms.merge(*make_clusters(0), radius=1.0, class_agnostic=True)
    assert_identical(mixnms.merge(*make_clusters(0), settings=settings, radius=1.0), expected)
    assert len(mixnms.merge(*make_clusters(0), settings=settings).keep) > len(expected.keep)


def test_settings_are_frozen_hashable_and_picklable():
    settings = Settings(dim=2, scorer=Scorer.load(SCORER_V1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.dim = 4
    assert len({settings, pickle.loads(pickle.dumps(settings)), Settings()}) == 2


@pytest.mark.parametrize(("shift", "count"), [(24, 1), (26, 2)])
def test_iou_threshold_is_exact_for_shifted_equal_boxes(backend, shift, count):
    image = make_image([[0, 0, 100, 50], [shift, 0, 100 + shift, 50]])
    assert (
        len(mixnms.merge(*image, iou_threshold=0.6, scorer="leader", backend=backend).keep) == count
    )


def test_the_leader_scorer_keeps_scores(backend):
    _, scores, _ = image = make_clusters(0)
    result = mixnms.merge(*image, scorer="leader", backend=backend)
    assert torch.equal(result.scores, scores[result.keep])


def test_a_version_1_file_goes_on_meaning_the_same(backend):
    """Worked by hand: a box twice, and a neighbour at IoU 1/3."""
    image = make_image([[0, 0, 20, 10], [0, 0, 20, 10], [10, 0, 30, 10]], [0.8, 0.4, 0.5])
    result = mixnms.merge(*image, scorer=SCORER_V1, backend=backend)
    logits = torch.tensor([math.log(4) + 0.5 * math.log(1.5), -3 / 3])
    assert_close(result.scores, logits.sigmoid())
    variances = torch.tensor([[math.exp(-4) / 1.5], [math.exp(-4)]])
    assert_close(result.std, variances.sqrt() * torch.tensor([20, 10, 20, 10]))


def test_a_scorer_brings_its_reduction():
    image = make_image([[0, 0, 100, 50], [25, 0, 125, 50]])  # at a distance of 0.375
    assert mixnms.merge(*image, scorer=SCORER_V1).boxes[0, 0] > 0
    assert mixnms.merge(*image, scorer=SCORER_V1, radius=0.3).boxes[0, 0] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_scorer_files_as_editors_save_them(tmp_path, encoding, newline):
    file = tmp_path / "mon modèle.json"
    file.write_text(SCORER_V1.read_text(), encoding=encoding, newline=newline)
    assert Settings(scorer=str(file)).kernel_config.scorer == Scorer.load(SCORER_V1)


def test_saving_leaves_one_file_that_loads_equal(tmp_path):
    scorer = Settings().kernel_config.scorer
    scorer.save(tmp_path / "scorer.json")
    assert [Scorer.load(file) for file in tmp_path.iterdir()] == [scorer]


def test_a_file_that_is_fitted_anew_is_read_anew(tmp_path):
    file, image = tmp_path / "scorer.json", make_clusters(0)
    for scorer in Scorer.load(SCORER_V1), Settings().kernel_config.scorer:
        scorer.save(file)
        assert_identical(mixnms.merge(*image, scorer=file), mixnms.merge(*image, scorer=scorer))


def edited(old, new):
    assert old in SCORER_V1.read_text()
    return SCORER_V1.read_text().replace(old, new).encode()


def with_part(name, value):
    return json.dumps(json.loads(SCORER_V1.read_text()) | {name: value}).encode()


INVALID_FILES = {
    "empty": (b"", "Expecting value"),
    "cut short": (SCORER_V1.read_bytes()[:-20], "line"),
    "pickle": (pickle.dumps({}), "decode"),
    "a list": (b"[]", "format_version 1 to 3, got None"),
    "deep": (b"[" * 100_000, "recursion"),
    "newer": (edited('version": 1', 'version": 4'), "format_version 1 to 3, got 4"),
    "misspelt key": (edited("radius", "radios"), "radios"),
    "unknown feature": (edited("mass", "colour"), "unknown features.*colour"),
    "ragged": (edited("[1.0, 0.0]", "[1.0]"), "mass must be a list"),
    "nan": (edited("-3.0", "NaN"), "score must be finite"),
    "beyond float32": (edited("-3.0", "1e39"), "score must be finite"),
    "beyond float64": (edited("-3.0", "9" * 400), "score must be finite"),
    "text": (edited("-3.0", '"-3"'), "score must be a number"),
    "network as a list": (with_part("network", []), "network keys"),
    "huge": (b" " * (MAX_FILE_BYTES + 1), "larger than"),
}


@pytest.mark.parametrize("fault", INVALID_FILES)
def test_an_invalid_file_is_named_with_the_cause(tmp_path, fault):
    content, cause = INVALID_FILES[fault]
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.json is not a usable scorer file: .*{cause}"):
        Settings(scorer=tmp_path / "bad.json")


def test_a_null_ensemble_is_none():
    assert Scorer.from_json(with_part("ensemble", None)) == Scorer.load(SCORER_V1)
