"""Gains on real detector output: of the recipe, the shipped scorer, tiles, fuse and a fit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

import mixnms
from mixnms.evaluation import Annotations, Candidates, fit
from mixnms.evaluation.experiments.baseline_methods import Wbf
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import Mixnms, Nms
from mixnms.evaluation.experiments.runs import Run, fit_method, score_run
from mixnms.evaluation.metrics.summary import MetricConfig, compute_metrics

pytestmark = pytest.mark.slow
PROTOCOL = MetricConfig(resamples=0)


@pytest.fixture(scope="module")
def unseen(data_dir):
    annotations = Annotations.from_coco(data_dir / "coco/instances.json")
    target, *others = (
        Dataset.load([data_dir / f"coco/candidates/{name}.npz"], annotations)
        for name in ("yolox_nano", "yolov8n", "picodet_s")
    )
    held_out = set(target.ground_truth.image_ids[::2].tolist())
    scorer = fit_method(Mixnms(), [other.split(held_out)[0] for other in others], seed=0)
    return target.split(held_out)[1], scorer


def score_method(dataset, method, *scorers):
    return score_run(Run("", "", method, scorers=scorers), dataset, PROTOCOL).metrics


def test_mixnms_beats_nms_with_fewer_duplicates(unseen):
    dataset, scorer = unseen
    actual = score_method(dataset, Mixnms(), scorer)
    nms = {iou: score_method(dataset, Nms(iou)) for iou in (0.5, 0.6, 0.65, 0.7)}
    assert actual.ap > max(each.ap for each in nms.values()) + 0.3
    assert actual.at_thresholds[0].f1 > nms[0.5].at_thresholds[0].f1 - 0.3
    assert actual.at_thresholds[0].duplicates < nms[0.7].at_thresholds[0].duplicates / 2


def test_rotated_boxes_at_angle_zero_score_like_axis_aligned_ones(unseen):
    dataset, scorer = unseen
    settings, actual = mixnms.Settings(scorer=scorer), []
    for image in dataset.sources[0]:
        rotated = np.pad(box_convert(torch.tensor(image.boxes), "xyxy", "cxcywh"), [(0, 0), (0, 1)])
        result = mixnms.merge(
            rotated, image.scores, image.labels, box_format="cxcywhr", settings=settings
        )
        assert not result.boxes[:, 4].any()
        axis_aligned = box_convert(torch.tensor(result.boxes[:, :4]), "cxcywh", "xyxy").numpy()
        actual.append((axis_aligned, result.scores, result.labels))
    detections = Candidates.from_images(*zip(*actual, strict=True), dataset.ground_truth.image_ids)
    ap = compute_metrics(detections, dataset.ground_truth, PROTOCOL).ap
    assert ap == pytest.approx(score_method(dataset, Mixnms(), scorer).ap, abs=0.2)


def test_a_version_1_scorer_keeps_its_gain(data_dir):
    """The default of 0.1.0 gained 0.64 on this detector, which it was not fitted on."""
    annotations = Annotations.from_coco(data_dir / "coco/instances.json")
    dataset = Dataset.load([data_dir / "coco/candidates/ssd_mobilenet_v2.npz"], annotations)
    scorer = mixnms.Scorer.load(Path(__file__).parents[2] / "support/default_scorer_v1.json")
    assert score_method(dataset, Mixnms(), scorer).ap > score_method(dataset, Nms(0.55)).ap + 0.55


def load_set(data_dir, *names, image_count=None):
    """One of `scenes/`, or one or more COCO detectors."""
    paths = [next(data_dir.rglob(f"{name}.npz")) for name in names]
    is_scene = paths[0].parent.name == "scenes"
    annotations = paths[0].with_suffix(".json") if is_scene else data_dir / "coco/instances.json"
    dataset = Dataset.load(paths, Annotations.load(annotations))
    return dataset.select(dataset.ground_truth.image_ids[:image_count].tolist())


@pytest.mark.parametrize(
    ("name", "best_iou", "min_gain"),
    [
        ("yolov5n", 0.65, 0.4),
        ("workers", 0.7, 0.6),
        ("pets09", 0.9, -0.1),
        ("stadtmitte", 0.85, -0.1),
    ],
)
def test_the_shipped_scorer_keeps_its_gain(data_dir, name, best_iou, min_gain):
    """It was fitted on the first two sets, so their bounds only detect regressions."""
    dataset = load_set(data_dir, name)
    actual, nms = score_method(dataset, Mixnms()), score_method(dataset, Nms(best_iou))
    assert actual.ap > nms.ap + min_gain
    assert actual.at_thresholds[0].duplicates < 0.8


def test_tiles_keep_their_gain(data_dir):
    dataset = load_set(data_dir, "yolox_nano_tiled", image_count=300)
    without_tiles = score_method(dataset, Mixnms(use_tiles=False))
    assert score_method(dataset, Mixnms()).ap > without_tiles.ap + 6


def test_fuse_keeps_its_gain_over_wbf(data_dir):
    dataset = load_set(data_dir, "yolov8n", "picodet_s", image_count=500)
    wbf = score_method(dataset, Wbf(iou_threshold=0.7, nms_threshold=0.65))
    assert score_method(dataset, Mixnms()).ap > wbf.ap + 0.5


def test_a_fit_on_fifty_frames_pays_on_later_frames(data_dir):
    dataset = load_set(data_dir, "stadtmitte")
    image_ids = dataset.ground_truth.image_ids.tolist()
    sample, later = dataset.select(image_ids[:50]), dataset.select(image_ids[89:])
    scorer = fit(sample.sources, sample.ground_truth).scorer
    for method in Mixnms(), Mixnms(score_threshold=0.25):
        assert score_method(later, method, scorer).ap > score_method(later, method).ap + 10
