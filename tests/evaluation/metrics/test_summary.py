import copy
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mixnms.evaluation import Annotations, Candidates, compare, evaluate, save_results
from mixnms.evaluation.baselines import apply_nms
from mixnms.evaluation.metrics.matching import match_detections
from mixnms.evaluation.metrics.resampling import WeightedAp


def run_pycocotools(coco, results, image_ids=None):
    reference = COCO()
    reference.dataset = copy.deepcopy(coco) | {"info": {}}
    reference.createIndex()
    evaluator = COCOeval(reference, reference.loadRes(copy.deepcopy(results)), "bbox")
    evaluator.params.imgIds = image_ids or evaluator.params.imgIds
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return 100 * evaluator.stats


def to_results(detections, work_directory):
    save_results(detections, work_directory / "results.json")
    return json.loads((work_directory / "results.json").read_text())


def build_weighted_ap(detections, ground_truth):
    return WeightedAp(detections, ground_truth, match_detections(detections, ground_truth))


@pytest.mark.parametrize("evaluator", ["hotcoco", "pycocotools"])
def test_all_twelve_metrics_equal_pycocotools(
    coco, ground_truth, candidates, work_directory, evaluator
):
    expected = run_pycocotools(coco, to_results(candidates, work_directory))
    actual = evaluate(candidates, ground_truth, evaluator=evaluator)
    assert list(actual.coco.values()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_real_detections_score_as_in_pycocotools(data_dir, tmp_path):
    path = data_dir / "coco/instances.json"
    candidates = Candidates.load(data_dir / "coco/candidates/yolox_nano.npz")
    image_ids = candidates.image_ids[:80].tolist()
    detections = apply_nms(candidates.select(image_ids), 0.7).best(300)
    ground_truth = Annotations.from_coco(path).select(image_ids)
    results = to_results(detections, tmp_path)
    expected = run_pycocotools(json.loads(path.read_text()), results, image_ids)
    assert list(evaluate(detections, ground_truth).coco.values()) == pytest.approx(
        expected, abs=1e-6
    )
    counted = detections.best_of_each_class(100)
    assert len(detections.best(100).scores) < len(counted.scores) < len(detections.scores)
    assert build_weighted_ap(counted, ground_truth)(np.ones(80)) == pytest.approx(expected[0])


def test_a_config_scores_finished_detections_as_pycocotools(
    coco, candidates, work_directory, write_config
):
    expected = run_pycocotools(coco, to_results(candidates, work_directory))
    config = write_config(methods=[{"use": "unchanged"}], evaluator="pycocotools")
    assert compare(config).cells["unchanged"]["a"].metrics.ap == pytest.approx(expected[0])


def test_each_figure_is_shown_at_the_setting_that_is_best_for_it(write_config):
    thresholds = {"iou_threshold": [0.3, 0.6, 0.8]}
    methods = [{"use": "nms", "best_of": thresholds}, {"use": "nms", "grid": thresholds}]
    searched, *fixed = compare(write_config(methods=methods)).summary()["results"]
    bests = {"AP": max, "crowded_AP": max, "f1@0.1": max, "duplicates@0.25": min}
    for figure, best in (bests | {"count_error@0.25": min}).items():
        assert searched[figure] == best(row[figure] for row in fixed)
    best_for_ap = max(fixed, key=lambda row: row["AP"])
    assert searched["f1@0.1"] > best_for_ap["f1@0.1"]


def test_a_resample_scores_as_a_data_set_of_repeated_images(
    coco, ground_truth, candidates, work_directory
):
    detections = candidates.best(100)
    counts = np.random.default_rng(0).integers(0, 4, len(ground_truth))

    def repeat_rows(rows, key):
        return [
            row | {key: 10 * row[key] + copy_number}
            for row in rows
            for copy_number in range(counts[row[key] - 100])
        ]

    objects = repeat_rows(coco["annotations"], "image_id")
    resample = coco | {
        "images": repeat_rows(coco["images"], "id"),
        "annotations": [row | {"id": number} for number, row in enumerate(objects, start=1)],
    }
    expected = run_pycocotools(
        resample, repeat_rows(to_results(detections, work_directory), "image_id")
    )
    assert build_weighted_ap(detections, ground_truth)(counts) == pytest.approx(expected[0])


def test_crowded_ap_is_ap_on_the_crowded_images(coco, ground_truth, candidates, work_directory):
    metrics = evaluate(candidates, ground_truth)
    results = to_results(candidates, work_directory)
    assert metrics.crowded_images == 6
    expected = run_pycocotools(coco, results, list(range(100, 124, 4)))[0]
    assert metrics.crowded_ap == pytest.approx(expected)


def test_metrics_at_a_threshold(tmp_path):
    objects = [[0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10]]
    coco = {
        "images": [{"id": 0}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": box} for box in objects],
    }
    (tmp_path / "truth.json").write_text(json.dumps(coco))
    hit, duplicate, stray, weak_hit = (
        [0, 0, 10, 10],
        [1, 0, 10, 10],
        [70, 0, 80, 9],
        [20, 0, 30, 10],
    )
    detections = Candidates.from_images(
        [[hit, duplicate, stray, stray, weak_hit]], [[0.9, 0.8, 0.7, 0.6, 0.2]], [[1] * 5]
    )
    high, low = evaluate(detections, Annotations.from_coco(tmp_path / "truth.json")).at_thresholds
    assert (high.boxes, high.duplicates, high.count_error) == (4, 25, 1)
    assert high.f1 == pytest.approx(200 / 7)
    assert (low.boxes, low.f1, low.duplicates, low.count_error) == (5, 50, 20, 2)


def test_max_detections_is_a_setting_and_is_reported(ground_truth, candidates, write_config):
    tight, loose = (evaluate(candidates, ground_truth, max_detections=cap) for cap in (10, 300))
    assert (tight.capped_images, tight.overfull_images, loose.capped_images) == (24, 6, 0)
    assert tight.coco["AR"] < loose.coco["AR"]
    assert "cap of 10 detections binds" in compare(write_config(max_detections=10)).notes()[0]
    assert compare(write_config()).notes() == []


@pytest.mark.slow
def test_nms_reproduces_the_published_figures_of_the_data(data_dir, tmp_path):
    config = Path(tmp_path, "config.yaml")
    config.write_text(
        f"""
        annotations: '{data_dir}/coco/instances.json'
        detectors: {{yolov8n: '{data_dir}/coco/candidates/yolov8n.npz'}}
        methods:
          - {{use: nms, options: {{iou_threshold: 0.7}}}}
          - {{use: linear_soft_nms, options: {{iou_threshold: 0.5}}}}
          - {{use: nms_voting, options: {{iou_threshold: 0.7, voting_iou: 0.9}}}}
        resamples: 100
        """
    )
    comparison = compare(config)
    nms, soft, voting = (row["yolov8n"].metrics for row in comparison.cells.values())
    assert [round(metrics.ap, 2) for metrics in (nms, soft, voting)] == [32.12, 32.33, 32.26]
    above = nms.at_thresholds[0]
    assert (round(above.f1, 2), round(above.duplicates, 2), above.boxes) == (58.84, 4.31, 9924)
    gain = comparison.gain("Linear Soft-NMS")
    assert 0 < gain.low < gain.ap < gain.high < 0.5
