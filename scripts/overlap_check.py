"""Recall of overlapping objects against duplicates, by IoU threshold, for NMS and mixnms.

    python scripts/overlap_check.py yolov8m pets09

Candidates above 0.1 go in, and boxes above 0.25 count. On a set that the shipped scorer was fitted
on, its recipe is cross-validated as in configs/sets.yaml.
"""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
import typer
from fit_default_scorers import ROOT
from torchvision.ops import box_iou

from mixnms.cli.common import print_tables
from mixnms.evaluation import Scheduler, compare
from mixnms.evaluation.experiments.config import Config
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import Mixnms, Nms
from mixnms.evaluation.experiments.runs import Run, run_detection
from mixnms.evaluation.metrics.matching import match_detections
from mixnms.evaluation.metrics.summary import MetricConfig, compute_metrics
from mixnms.evaluation.report.tables import TextTable

HEADER = ["set", "method", "IoU", "overlapping objects", "their recall, %", "duplicates, %", "F1"]


def measure_overlap_recall(run: Run, dataset: Dataset) -> list[str]:
    """An object is overlapping if another one of its class has an IoU above 0.5 with it."""
    ground_truth, masks = dataset.ground_truth, []
    for rows in np.split(np.arange(len(ground_truth.labels)), ground_truth.offsets[1:-1]):
        boxes, labels = torch.from_numpy(ground_truth.boxes[rows]), ground_truth.labels[rows]
        is_object = ~ground_truth.crowd[rows]
        pairs = (box_iou(boxes, boxes).numpy() > 0.5) & (labels[:, None] == labels) & is_object
        masks.append((pairs.sum(axis=1) > 1) & is_object)
    is_overlapping, detections = np.concatenate(masks), run_detection(run, dataset, 100)[0]
    recall = match_detections(detections, ground_truth).matched_ground_truth[is_overlapping].mean()
    above = compute_metrics(detections, ground_truth, MetricConfig(resamples=0)).at_thresholds[0]
    figures = f"{100 * recall:.1f}", f"{above.duplicates:.2f}", f"{above.f1:.2f}"
    return [str(is_overlapping.sum()), *figures]


def main(names: list[str], cache: Path = Path("results/sets/cache")) -> None:
    config, runs = Config.load(ROOT / "configs/sets.yaml"), []
    fit_detectors = {f"{name} (raw)": entry for name, entry in config.fit_detectors.items()}
    for name in names:
        fit_on = tuple(fit_detectors) if name in config.fit_detectors else ()
        for iou in 0.5, 0.6, 0.7:
            method = Mixnms({"object_iou_threshold": iou}, score_threshold=0.25)
            runs += [Run(f"NMS {iou}", name, Nms(iou, 0.25))]
            runs += [Run(f"mixnms {iou}", name, method, fit_on=fit_on)]
    detectors = {it: msgspec.structs.replace(config.detectors[it], score_cut=0.1) for it in names}
    config = replace(config, runs=runs, detectors=detectors, fit_detectors=fit_detectors)
    comparison = compare(config, Scheduler(cache, progress=True))
    rows = [
        [name, *row.split(), *measure_overlap_recall(cells[name].run, comparison.datasets[name])]
        for name in names
        for row, cells in comparison.cells.items()
    ]
    print_tables([TextTable("Above score 0.25", HEADER, rows, text_columns=2)])


if __name__ == "__main__":
    typer.run(main)
