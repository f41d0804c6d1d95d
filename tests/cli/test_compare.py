import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mixnms
from mixnms import detectors, sample
from mixnms.evaluation import Annotations, Candidates, evaluate, save_results
from mixnms.evaluation.baselines import apply_nms
from mixnms.evaluation.experiments.alignment import select_annotated_images
from tests.support.harness import Page, make_candidates, make_coco, save_yolo_dataset
from tests.support.random_models import save_random_yolo

MERGE = "result = mixnms.merge(boxes, scores, labels, score_threshold=0.25)"
ATTACH = "mixnms.attach(model)  # then predict with conf=0.25"


def read_results(work_directory):
    return json.loads(Path(work_directory, "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "line"), [("yolox_nano.onnx", MERGE), ("yolov8n_int8.tflite", ATTACH)]
)
def test_forty_images_are_too_close_to_call(data_dir, work_directory, run_command, model, line):
    model, images = data_dir / "models" / model, data_dir / "coco/images"
    instances = data_dir / "coco/instances.json"
    data_yaml = save_yolo_dataset(
        select_annotated_images(Annotations.load(instances), images), images, work_directory / "set"
    )
    for name, data in {"coco": [images, "--annotations", instances], "yolo": [data_yaml]}.items():
        printed = run_command("compare", model, *data, "-o", name)
        assert re.search(r"mixnms against NMS at 0.\d+: too close to call", printed)
        assert printed.strip().endswith(line)
        page = Page(work_directory / name / "report.html")
        assert page.text.index("too close to call") < page.text.index("COCO AP")
        assert {"image", "polygon"} <= {tag for tag, _ in page.tags}
    coco, yolo = ([row["AP"] for row in read_results(name)["results"]] for name in ("coco", "yolo"))
    assert min(coco) > 30
    assert yolo == pytest.approx(coco, abs=0.5), "they differ only in COCO's crowd regions"


@pytest.fixture
def many(work_directory):
    (work_directory / "truth.json").write_text(json.dumps(make_coco(80)))
    make_candidates(Annotations.load("truth.json")).save("a.npz")


def score_printed_line(directory, candidates, ground_truth, **options):
    """Run the verdict's line on every image, and return its figures as the verdict words them."""
    outputs = []
    for image in candidates:
        names = {"mixnms": mixnms, **vars(image)}
        exec(read_results(directory)["verdict"]["code"], names)
        outputs.append([getattr(names["result"], it) for it in ("boxes", "scores", "labels")])
    detections = Candidates.from_images(*zip(*outputs, strict=True), candidates.image_ids)
    return format_figures(evaluate(detections, ground_truth, score_thresholds=[0], **options))


def format_figures(metrics):
    above = metrics.at_thresholds[0]
    return (
        f"AP {metrics.ap:.2f}, F1 {above.f1:.2f}, {above.duplicates:.2f}% duplicates "
        f"and {above.boxes:,} boxes"
    )


@pytest.mark.slow
def test_the_headline_equals_running_the_line_with_its_fitted_scorer(many, run_command):
    ground_truth, candidates = Annotations.load("truth.json"), Candidates.load("a.npz")
    boxes = candidates.boxes.copy()
    boxes[:, 2] -= 0.12 * (boxes[:, 2] - boxes[:, 0]) * (candidates.labels == 1)
    candidates = replace(
        candidates, boxes=boxes, labels=np.searchsorted([1, 3, 7], candidates.labels)
    )
    candidates.save("a.npz")
    printed = run_command(
        "compare", "a.npz", "-a", "truth.json", "--threshold", 0.3, "--labels", "index"
    )
    (scorer,) = Path("results/a").glob("scorer-*.json")
    assert scorer.as_posix() in printed.strip().splitlines()[-1]
    assert (
        f"mixnms gives {score_printed_line('results/a', candidates, ground_truth, labels='index')}"
        in printed
    )
    assert "expect the cross-validated" in printed
    assert "NMS + calibration at 0.5 gives" in printed


def test_the_headline_equals_running_the_line_and_the_users_nms(many, run_command):
    ground_truth, candidates = Annotations.load("truth.json"), Candidates.load("a.npz")
    printed = run_command("compare", "a.npz", "-a", "truth.json", "--no-fit", "--nms-iou", 0.8)
    nms = evaluate(apply_nms(candidates.above(0.25), 0.8), ground_truth)
    assert printed.startswith("At your operating point")
    assert "mixnms is better than NMS at 0.8 in AP and F1." in printed
    assert f"mixnms gives {score_printed_line('results/a', candidates, ground_truth)}" in printed
    assert f"NMS at 0.8 gives {format_figures(nms)}" in printed
    assert printed.strip().endswith(MERGE)


@pytest.mark.slow
def test_the_headline_is_that_of_an_attached_model(data_dir, work_directory, run_command):
    """`attach` merges before boxes are clipped to the image, and `compare` after."""
    from ultralytics import YOLO

    images, instances = data_dir / "coco/images", data_dir / "coco/instances.json"
    weights = shutil.copy(data_dir / "models/yolov8n.pt", work_directory)
    run_command("compare", weights, images, "-a", instances, "-o", "out")
    model = YOLO(weights)
    exec(read_results("out")["verdict"]["code"], {"mixnms": mixnms, "model": model})
    paths = sorted(images.iterdir())
    rows = [model.predict(path, verbose=False)[0].boxes for path in paths]
    detections = Candidates.from_images(
        *zip(*((it.xyxy, it.conf, it.cls) for it in rows), strict=True),
        file_names=[path.name for path in paths],
        class_names=model.names,
    )
    expected = evaluate(detections, Annotations.load(instances))
    actual = read_results("out")["operating_point"]["results"][1]
    assert actual["AP"] == pytest.approx(expected.ap, abs=0.1)
    assert actual["f1@0.25"] == pytest.approx(expected.at_thresholds[0].f1, abs=0.3)
    assert actual["boxes@0.25"] == pytest.approx(expected.at_thresholds[0].boxes, abs=1)


def test_boxes_after_nms_are_reported_first(work_directory, candidates, run_command):
    save_results(apply_nms(candidates, 0.7), "predictions.json")
    printed = run_command("compare", "predictions.json", "-a", "truth.json")
    assert printed.startswith("These boxes have been through NMS")
    assert "through NMS" in read_results("results/predictions")["verdict"]["headline"]


@pytest.mark.slow
def test_a_loss_gets_no_line_to_paste(many, run_command):
    """Each object's best box is exact, so averaging it with the shifted one can only harm."""
    ground_truth = Annotations.load("truth.json")
    shifts = 0.15 * (ground_truth.boxes[:, 2:3] - ground_truth.boxes[:, :1]) * [1, 0, 1, 0]
    boxes = np.stack([ground_truth.boxes, *[ground_truth.boxes + shifts] * 3], axis=1).reshape(
        -1, 4
    )
    scores, labels = np.resize([0.9, 0.89, 0.89, 0.89], len(boxes)), ground_truth.labels.repeat(4)
    Candidates(boxes, scores, labels, ground_truth.image_ids, 4 * ground_truth.offsets).save(
        "a.npz"
    )
    printed = run_command("compare", "a.npz", "-a", "truth.json", "--no-fit", "--nms-iou", 0.7)
    assert "mixnms is worse than NMS" in printed
    assert printed.strip().endswith("Keep NMS for this model.")


@pytest.mark.slow
def test_a_rotated_model_runs_once_until_an_image_changes(work_directory, run_command, monkeypatch):
    model = save_random_yolo("yolov8n-obb", work_directory / "best.pt", classes=1)
    photo = shutil.copy(sample.DIRECTORY / "cat.jpg", work_directory)
    (work_directory / "cat.txt").write_text("0 0.5 0.1 0.9 0.5 0.5 0.9 0.1 0.5")
    (work_directory / "data.yaml").write_text("val: .\nnc: 1")
    runs, dump = [], detectors.dump

    def counted(*arguments, **options):
        runs.append(dump(*arguments, **options | {"max_candidates": 20}))
        return runs[-1]

    monkeypatch.setattr(detectors, "dump", counted)
    for expected_runs in (1, 1, 2):
        if expected_runs == 2:
            os.utime(photo, (0, 0))
        assert ATTACH in run_command("compare", model, "data.yaml")
        assert len(runs) == expected_runs
    assert runs[0].box_format == "cxcywhr"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.npz"], "give either a data.yaml"),
        (["a.npz", "."], "give either a data.yaml"),
        (["a.npz", sample.DIRECTORY, "-a", "truth.json"], "none of its images, such as 'astronaut"),
        (["gone.pt", "-a", "truth.json"], "no such file"),
        (["a.npz", "data.yaml"], "data.yaml: .*gone does not exist"),
        (["a.npz", "data.yaml", "--split", "test"], "has no `test` split"),
    ],
)
def test_an_invalid_argument_is_one_line(work_directory, run_command, arguments, cause):
    (work_directory / "data.yaml").write_text("val: gone\nnames: [dog]")
    assert re.search(cause, run_command("compare", *arguments, fails=True))
