"""COCO's twelve metrics, from hotcoco or from the reference, pycocotools."""

import io
import math
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any, Literal

import hotcoco
import numpy as np

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import compute_areas, compute_extents, is_rotated, to_bboxes
from mixnms.evaluation.files.image_index import compute_image_indices
from mixnms.evaluation.metrics.overlap import compute_polygon_iou

Evaluator = Literal["hotcoco", "pycocotools"]
# "precision" is [IoU threshold, recall level, class, size range, detection limit], and "recall"
# lacks the recall level. Both are -1 for a class without objects.
Curves = Mapping[str, np.ndarray]
CocoDataset = dict[str, Any]


def compute_coco_metrics(
    detections: Candidates, ground_truth: Annotations, max_detections: int, evaluator: Evaluator
) -> tuple[dict[str, float | None], np.ndarray]:
    """The metrics in percent, and the precision [10, 101] as a mean over classes."""
    classes = np.unique(ground_truth.labels)
    detections = detections.where(np.isin(detections.labels, classes))
    accumulate = _run_hotcoco if evaluator == "hotcoco" else _run_pycocotools
    curves = accumulate(detections, ground_truth, classes, [1, 10, max(max_detections, 11)])
    precision, recall = (
        np.ma.masked_less(curves[name], 0) * 100 for name in ("precision", "recall")
    )
    sizes = list(enumerate(("small", "medium", "large"), start=1))
    cells = {
        "AP": precision[..., 0, -1],
        "AP50": precision[0, ..., 0, -1],
        "AP75": precision[5, ..., 0, -1],
        **{f"AP_{name}": precision[..., size, -1] for size, name in sizes},
        "AR1": recall[..., 0, 0],
        "AR10": recall[..., 0, 1],
        "AR": recall[..., 0, -1],
        **{f"AR_{name}": recall[..., size, -1] for size, name in sizes},
    }
    metrics = {name: float(cell.mean()) if cell.count() else None for name, cell in cells.items()}
    return metrics, precision[..., 0, -1].mean(axis=2)


def _run_hotcoco(
    detections: Candidates, ground_truth: Annotations, classes: np.ndarray, limits: list[int]
) -> Curves:
    if is_rotated(ground_truth.boxes):
        datasets = _to_coco_datasets(detections, ground_truth, classes)
        for row in (row for dataset in datasets for row in dataset["annotations"]):
            # hotcoco's angles are clockwise, in radians.
            row["obb"] = [*row["box"][:4], -math.radians(row.pop("box")[4])]
        evaluator = hotcoco.COCOeval(hotcoco.COCO(datasets[0]), hotcoco.COCO(datasets[1]), "obb")
    else:
        coco = hotcoco.COCO.from_arrays(
            **_list_images_and_categories(ground_truth, classes),
            image_ids=compute_image_indices(ground_truth.offsets),
            category_ids=np.searchsorted(classes, ground_truth.labels),
            boxes=to_bboxes(ground_truth.boxes),
            area=ground_truth.areas,
            iscrowd=ground_truth.crowd,
        )
        images, boxes = compute_image_indices(detections.offsets), to_bboxes(detections.boxes)
        labels = np.searchsorted(classes, detections.labels)
        results = coco.load_res(np.column_stack([images, boxes, detections.scores, labels]))
        evaluator = hotcoco.COCOeval(coco, results, "bbox")
    evaluator.params.max_dets = limits
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    return evaluator.eval


def _run_pycocotools(
    detections: Candidates, ground_truth: Annotations, classes: np.ndarray, limits: list[int]
) -> Curves:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    class PolygonEval(COCOeval):
        """pycocotools has no IoU for rotated boxes."""

        def computeIoU(self, image: int, label: int) -> np.ndarray:
            objects = self._gts[image, label]
            ranked = sorted(self._dts[image, label], key=lambda row: -row["score"])[: limits[-1]]
            boxes = np.reshape([row["box"] for row in ranked], (-1, 5))
            ious = [compute_polygon_iou(boxes, np.array([o["box"]]), o["iscrowd"]) for o in objects]
            return np.array(ious).T

    with redirect_stdout(io.StringIO()):
        pair = COCO(), COCO()
        datasets = _to_coco_datasets(detections, ground_truth, classes)
        for coco, dataset in zip(pair, datasets, strict=True):
            coco.dataset = dataset
            coco.createIndex()
        evaluator = (PolygonEval if is_rotated(ground_truth.boxes) else COCOeval)(*pair, "bbox")
        evaluator.params.maxDets = limits
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator.eval


def _to_coco_datasets(
    detections: Candidates, ground_truth: Annotations, classes: np.ndarray
) -> list[CocoDataset]:
    """The ground truth and the detections in COCO's format, with the original box under "box"."""

    def build_dataset(rows: Candidates | Annotations, **columns: np.ndarray) -> CocoDataset:
        columns |= {
            "id": np.arange(1, len(rows.labels) + 1),
            "image_id": compute_image_indices(rows.offsets),
            "category_id": np.searchsorted(classes, rows.labels),
            "bbox": to_bboxes(compute_extents(rows.boxes)),
            "box": rows.boxes,
        }
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        annotations = [dict(zip(columns, row, strict=True)) for row in values]
        return {**_list_images_and_categories(ground_truth, classes), "annotations": annotations}

    return [
        build_dataset(ground_truth, area=ground_truth.areas, iscrowd=ground_truth.crowd),
        build_dataset(detections, area=compute_areas(detections.boxes), score=detections.scores),
    ]


def _list_images_and_categories(ground_truth: Annotations, classes: np.ndarray) -> CocoDataset:
    return {
        "images": [{"id": index, "width": 0, "height": 0} for index in range(len(ground_truth))],
        "categories": [{"id": index, "name": str(index)} for index in range(len(classes))],
    }
