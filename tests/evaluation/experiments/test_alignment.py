"""Boxes and annotations that disagree give the right AP or an error, never a low AP."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mixnms.evaluation import Annotations, compare, evaluate, save_results


def indices(candidates):
    return np.searchsorted([1, 3, 7], candidates.labels)


@pytest.fixture
def dump(candidates, ground_truth):
    """As from a directory of images: its own ids, order and labels, and names for them."""
    renumbered = replace(
        candidates,
        image_ids=np.arange(24),
        labels=indices(candidates),
        file_names=ground_truth.file_names,
        class_names={0: "Person", 1: "traffic_light", 2: "dog", 3: "unicorn"},
    )
    return renumbered.select(range(23, -1, -1))


@pytest.mark.parametrize("pattern", ["{}.png", "val/{}.png", "val\\{}.png", "{}.jpg"])
def test_a_dump_is_matched_by_names(dump, candidates, ground_truth, pattern):
    names = [pattern.format(name.removesuffix(".png")) for name in dump.file_names]
    assert evaluate(replace(dump, file_names=names), ground_truth) == evaluate(
        candidates, ground_truth
    )


def test_labels_can_be_indices(candidates, ground_truth):
    indexed = replace(candidates, labels=indices(candidates))
    assert evaluate(indexed, ground_truth, labels="index") == evaluate(candidates, ground_truth)


@pytest.mark.parametrize("counts_the_parent", [False, True])
def test_an_unused_parent_category_as_roboflow_writes_it(
    work_directory, coco, candidates, ground_truth, counts_the_parent
):
    coco["categories"].insert(0, {"id": 0, "name": "things", "supercategory": "none"})
    (work_directory / "roboflow.json").write_text(json.dumps(coco))
    indexed = replace(candidates, labels=indices(candidates) + counts_the_parent)
    actual = evaluate(indexed, Annotations.load("roboflow.json"), labels="index")
    assert actual == evaluate(candidates, ground_truth)


def test_advice_that_was_taken_is_not_given_again(candidates, ground_truth):
    with pytest.raises(ValueError, match="set labels to id"):
        evaluate(
            replace(candidates, labels=(indices(candidates) + 1) % 3), ground_truth, labels="index"
        )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda it: {"labels": indices(it)}, "label 0 is no category id.*index"),
        (lambda it: {"labels": np.array([3, 7, 1])[indices(it)]}, "labels do not match"),
        (lambda it: {"image_ids": np.arange(24)}, "no image with id 0"),
        (lambda it: {"image_ids": np.roll(it.image_ids, 1)}, "check the image ids"),
        (lambda it: {"boxes": it.boxes / 640}, "in pixels"),
        (lambda it: {"boxes": it.boxes[:, ::-1]}, "negative size"),
        (lambda it: {"scores": 10 * it.scores}, "sigmoid"),
        (lambda it: {"file_names": [f"{m}.png" for m in range(24)]}, "'0', match no"),
        (lambda it: {"file_names": [f"{m}/photo0.png" for m in range(24)]}, "more than one"),
        (lambda it: {"class_names": {1: "a", 3: "b", 7: "dog"}}, "no class named 'person'"),
        (lambda it: {"class_names": {1: "person"}}, "label 3 is not among"),
    ],
)
def test_a_mismatch_is_an_error(candidates, ground_truth, changes, cause):
    replace(candidates, **changes(candidates)).save("odd.npz")
    with pytest.raises(ValueError, match=rf"odd\.npz: .*{cause}"):
        evaluate("odd.npz", ground_truth)


def test_one_class_under_another_name_is_a_warning(dump, ground_truth):
    with pytest.warns(UserWarning, match="no class named 'dog'"):
        evaluate(replace(dump, class_names=dump.class_names | {2: "hound"}), ground_truth)


def test_an_image_without_detections_counts_as_missed(candidates, ground_truth):
    emptied = candidates.where(np.arange(len(candidates.scores)) >= candidates.offsets[1])
    save_results(emptied, "results.json")
    actual = evaluate("results.json", ground_truth)
    assert actual.images == 24
    assert actual.ap == pytest.approx(evaluate(emptied, ground_truth).ap)
    assert actual.ap < evaluate(candidates, ground_truth).ap


def test_results_on_part_of_the_images_need_a_decision(candidates, ground_truth):
    save_results(candidates.select(range(100, 112)), "results.json")
    with pytest.raises(ValueError, match=r"12 of the 24 .* unlisted_images"):
        evaluate("results.json", ground_truth)
    assert evaluate("results.json", ground_truth, unlisted_images="skip").images == 12
    assert evaluate("results.json", ground_truth, unlisted_images="empty").images == 24


def test_empty_results_score_zero_and_say_why(work_directory, write_config):
    (work_directory / "none.json").write_text("[]")
    with pytest.warns(UserWarning, match="none.json: holds no boxes"):
        comparison = compare(write_config(detectors={"a": "none.json"}))
    assert comparison.cells["NMS"]["a"].metrics.ap == 0
    assert "AP is near 0" in comparison.notes()[0]
