"""One config over sets with their own annotations, whose images or only whose ids overlap."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mixnms.evaluation import Annotations, compare, evaluate
from mixnms.evaluation.experiments import scheduling
from mixnms.evaluation.experiments.config import Config
from mixnms.scorer import load_default_scorer
from tests.support.harness import make_candidates, make_coco

SETS = {
    "a": "a.npz",
    "renumbered": {"files": "renumbered.npz", "annotations": "renumbered.json"},
    "other": {"files": "other.npz", "annotations": "other.json", "max_detections": 3},
}


@pytest.fixture(autouse=True)
def sets(work_directory):
    """The photos of truth.json under other ids, and other photos under the same ids."""
    renumbered, other = make_coco(), make_coco(seed=5)
    for image in renumbered["images"]:
        image["id"] = 223 - image["id"]
    for row in renumbered["annotations"]:
        row["image_id"] = 223 - row["image_id"]
    renumbered["images"].reverse()
    for image in other["images"]:
        image["file_name"] = f"other {image['id']}.png"
    for name, coco in [("renumbered", renumbered), ("other", other)]:
        (work_directory / f"{name}.json").write_text(json.dumps(coco))
        make_candidates(Annotations.from_coco(f"{name}.json")).save(f"{name}.npz")


def test_each_set_scores_as_it_does_alone(write_config):
    together = compare(write_config(detectors=SETS)).cells["NMS"]
    alone = write_config(annotations="other.json", detectors={"a": "other.npz"}, max_detections=3)
    assert together["other"].metrics == compare(alone).cells["NMS"]["a"].metrics
    assert together["a"].metrics == compare(write_config()).cells["NMS"]["a"].metrics


@pytest.mark.parametrize("split", [{"folds": 3}, {"test_images": 0.25}])
def test_no_photo_is_scored_by_a_scorer_that_saw_it(write_config, monkeypatch, split):
    seen = []

    def record_fit(method, datasets, seed):
        seen.append({name for it in datasets for name in it.ground_truth.file_names})
        return load_default_scorer(2)

    monkeypatch.setattr(scheduling, "fit_method", record_fit)
    methods = [{"use": "mixnms", "fit": "all"}]
    comparison = compare(write_config(detectors=SETS, methods=methods, **split))
    assert {len(photos) for photos in seen} == {32 if "folds" in split else 36}
    for name, dataset in comparison.datasets.items():
        folds = comparison.cells["mixnms"][name].run.get_image_folds(dataset)
        assert len(folds) == (24 if "folds" in split else 6)
        for photo, fold in zip(dataset.ground_truth.file_names, folds, strict=True):
            assert photo not in seen[fold]


def test_a_family_is_left_out_of_its_members_fits(write_config):
    detectors = SETS | {name: {"files": f"{name}.npz", "family": "yolo"} for name in "ab"}
    methods = [{"use": "mixnms", "fit": "others"}]
    config = write_config(detectors=detectors, fit_detectors=["a", "b", "other"], methods=methods)
    assert {run.detector: run.fit_on for run in Config.load(config).runs} == {
        "a": ("other",),
        "b": ("other",),
        "other": ("a", "b"),
        "renumbered": ("a", "b", "other"),
    }


def test_the_small_faults_of_real_detectors_are_scored(candidates, ground_truth):
    boxes, scores = candidates.boxes.copy(), candidates.scores.copy()
    boxes[scores.argmin(), 2] = boxes[scores.argmin(), 0] - 0.06
    scores[scores.argmax()] = 1.004
    faulty = replace(candidates, boxes=boxes, scores=scores)
    assert evaluate(faulty, ground_truth).ap == pytest.approx(evaluate(candidates, ground_truth).ap)


def test_real_faces_with_inverted_rows_give_the_published_ap(data_dir, write_config):
    faces = {"files": str(data_dir / "scenes/faces.npz"), "max_detections": 1000}
    boxes = np.load(faces["files"])["boxes"]
    assert (boxes[:, 2:] < boxes[:, :2]).any()
    config = write_config(
        annotations=str(data_dir / "scenes/faces.json"),
        detectors={"faces": faces},
        methods=[{"use": "nms", "options": {"iou_threshold": 0.7}}],
    )
    assert compare(config).cells["NMS"]["faces"].metrics.ap == pytest.approx(36.04, abs=0.005)


def test_an_ensemble_can_be_scored_on_the_images_that_all_its_files_list(write_config, candidates):
    candidates.select(candidates.image_ids[:10].tolist()).save("some.npz")
    ensemble = {"files": ["a.npz", "some.npz"], "unlisted_images": "skip"}
    cells = compare(write_config(detectors={"both": ensemble})).cells["NMS"]
    assert cells["both"].metrics.images == 10
