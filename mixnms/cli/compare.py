"""`mixnms compare`: `dump`, `eval` and `fit` in one step, ending in a verdict."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixnms.cli.common import Labels, LabelsOption, print_tables, print_verdict
from mixnms.cli.dump import LayoutOption

if TYPE_CHECKING:
    from mixnms.detectors import Detector
    from mixnms.evaluation import Annotations

CANDIDATES_PER_DETECTION = 10
DEFAULT_NMS_IOU = 0.5


def compare(
    model: Annotated[
        str,
        typer.Argument(
            help="An Ultralytics model file, a torchvision detector's name, an ONNX file, "
            "or the candidates file of any other detector."
        ),
    ],
    data: Annotated[
        Path | None, typer.Argument(help="A YOLO data.yaml, or an image directory.")
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option("--annotations", "-a", help="COCO JSON for those images.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The output directory.", show_default="results/MODEL"),
    ] = None,
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The score above which you use a box.")
    ] = 0.25,
    nms_iou: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="The IoU threshold of your NMS.", show_default="the framework's"
        ),
    ] = None,
    split: Annotated[str, typer.Option(help="Of a data.yaml: val, test or train.")] = "val",
    max_detections: Annotated[
        int | None,
        typer.Option(min=1, help="Maximum boxes per image.", show_default="100, more in crowds"),
    ] = None,
    fit: Annotated[bool, typer.Option(help="Also fit a scorer, given 50 images or more.")] = True,
    labels: LabelsOption = Labels.id,
    device: Annotated[str, typer.Option(help="Where a PyTorch model runs.")] = "cpu",
    layout: LayoutOption = None,
) -> None:
    """Find out whether mixnms helps your model: a verdict, the line to paste, and a report."""
    from mixnms.detectors import load_detector
    from mixnms.evaluation.experiments.datasets import Dataset
    from mixnms.evaluation.metrics.summary import MetricConfig
    from mixnms.evaluation.report import page, recommendation, tables
    from mixnms.saving import check_output_path

    name, candidates = Path(model).stem, Path(model)
    output = output or Path("results", name)
    inputs = [path for path in (candidates, data, annotations) if path]
    for file in page.FILES:
        check_output_path(output / file, inputs)
    ground_truth = _load_ground_truth(data, annotations, split)
    output.mkdir(parents=True, exist_ok=True)
    max_detections = max_detections or _choose_max_detections(ground_truth)
    framework_iou, attachable, multi_label = DEFAULT_NMS_IOU, False, True
    column_labels: list[int] = []
    if candidates.suffix.lower() not in (".npz", ".json"):
        detector = load_detector(model, device, layout=layout)
        framework_iou = detector.nms_iou_threshold
        attachable, multi_label = detector.attachable, detector.multi_label
        column_labels = [] if attachable else sorted(detector.class_names or ())
        max_candidates = CANDIDATES_PER_DETECTION * max(max_detections, 100)
        candidates = _dump_once(detector, model, layout, ground_truth, max_candidates, output)

    dataset = Dataset.load([candidates], ground_truth, labels.value)
    if column_labels:  # a caller who decodes the model's output has column indices for labels
        ids = dataset.label_map
        label_map = {index: ids[label] for index, label in enumerate(column_labels) if label in ids}
        dataset = replace(dataset, label_map=label_map)
    if recommendation.is_already_suppressed(dataset.sources[0]):
        typer.echo(f"{recommendation.POST_NMS_HEADLINE}\n")
    nms_iou = framework_iou if nms_iou is None else nms_iou
    deployment = recommendation.Deployment(nms_iou, attachable, multi_label)
    protocol = MetricConfig(max_detections=max_detections, score_thresholds=(threshold,))
    verdict, operating, overall = recommendation.build_recommendation(
        name, dataset, deployment, protocol, output, fit
    )
    page.write_files(overall, output, inputs, title=name, verdict=verdict, operating=operating)
    leading = [tables.build_operating_table(operating), tables.build_detail_table(overall, name)]
    print_tables([*leading, *tables.build_threshold_tables(overall)], overall.notes())
    typer.echo(f"Wrote {output / page.FILES[0]}")
    print_verdict(verdict)


def _load_ground_truth(data: Path | None, annotations: Path | None, split: str) -> Annotations:
    from mixnms.evaluation import Annotations
    from mixnms.evaluation.experiments.alignment import select_annotated_images
    from mixnms.evaluation.files.annotations import is_data_yaml

    if data and is_data_yaml(data) and not annotations:
        return Annotations.from_data_yaml(data, split)
    if not annotations or (data and is_data_yaml(data)):
        raise ValueError("give either a data.yaml, or an image directory and --annotations FILE")
    ground_truth = Annotations.load(annotations, split)
    return select_annotated_images(ground_truth, data) if data else ground_truth


def _choose_max_detections(ground_truth: Annotations) -> int:
    """COCO's 100, or twice the largest object count of an image, rounded up to hundreds."""
    max_objects = max(ground_truth.offsets[1:] - ground_truth.offsets[:-1], default=0)
    return 100 if max_objects <= 100 else 100 * math.ceil(max_objects / 50)


def _dump_once(
    detector: Detector,
    model: str,
    layout: object,
    ground_truth: Annotations,
    max_candidates: int,
    directory: Path,
) -> Path:
    """Return the candidates file, whose name changes whenever the model or an image does."""
    import joblib

    from mixnms import detectors

    images, names = ground_truth.photos, ground_truth.file_names
    if images is None:
        raise ValueError(f"{model}: give the image directory to run it on, after the model")
    files = [Path(model), *Path(model).rglob("*"), *(images / name for name in names)]
    stamps = [
        (str(it.resolve()), it.stat().st_size, it.stat().st_mtime_ns) for it in files if it.exists()
    ]
    digest = joblib.hash(repr((model, layout, max_candidates, names, stamps)))
    path = directory / f"candidates-{digest[:10]}.npz"
    if path.exists():
        typer.echo(f"Using the candidates in {path}")
    else:
        detectors.dump(
            detector, images, file_names=names, max_candidates=max_candidates, progress=True
        ).save(path)
        typer.echo(f"Wrote {path}")
    return path
