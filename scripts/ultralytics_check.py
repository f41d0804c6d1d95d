"""From images to COCO AP through Ultralytics' own `predict`, with its NMS and with mixnms.

    python scripts/ultralytics_check.py

Runs the YOLOv8n of the data directory over its images, at a validation threshold and at
Ultralytics' default one. It checks the path and is no measure of the gain: the images are few, and
the shipped scorer was fitted on them.
"""

from pathlib import Path
from typing import Annotated

import typer
from ap_table import PROTOCOL, print_metrics
from ultralytics import YOLO

import mixnms
from mixnms.detectors import find_photos
from mixnms.evaluation import Annotations, Candidates
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.metrics.summary import Metrics, compute_metrics


def evaluate_model(
    model: YOLO, images: list[Path], ground_truth: Annotations, conf: float
) -> Metrics:
    outputs = [model.predict(image, conf=conf, verbose=False)[0].boxes for image in images]
    detections = Candidates.from_images(
        [boxes.xyxy for boxes in outputs],
        [boxes.conf for boxes in outputs],
        [boxes.cls for boxes in outputs],
        file_names=[image.name for image in images],
        class_names=model.names,
    )
    dataset = Dataset.load([detections], ground_truth)
    return compute_metrics(dataset.sources[0], dataset.ground_truth, PROTOCOL)


def main(
    data: Annotated[Path, typer.Option(envvar="MIXNMS_DATA", help="The directory of real data.")],
) -> None:
    weights, images = data / "models/yolov8n.pt", find_photos(data / "coco/images")
    ground_truth = Annotations.from_coco(data / "coco/instances.json")
    stock, attached = YOLO(weights, task="detect"), mixnms.attach(YOLO(weights, task="detect"))
    for conf in (0.001, 0.25):
        rows = {
            "Ultralytics' NMS": evaluate_model(stock, images, ground_truth, conf),
            "mixnms": evaluate_model(attached, images, ground_truth, conf),
        }
        print_metrics(f"YOLOv8n at conf={conf}", rows)


if __name__ == "__main__":
    typer.run(main)
