"""From images to AP, on real weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from ultralytics import YOLO

import mixnms
from mixnms.detectors import find_photos
from mixnms.evaluation import Annotations, compare
from mixnms.evaluation.experiments.config import Config

SCRIPTS = Path(__file__).parents[1] / "scripts"

pytestmark = pytest.mark.slow


def test_images_to_ap_through_dump_and_eval(data_dir, tmp_path):
    command = [sys.executable, SCRIPTS / "coco_comparison.py", data_dir / "models/yolox_nano.onnx"]
    command += ["--photos", data_dir / "coco/images", "--folder", tmp_path]
    command += ["--annotations", data_dir / "coco/instances.json"]
    subprocess.run(command, check=True, cwd=tmp_path)
    results = json.loads((tmp_path / "comparison.json").read_text())["results"]
    ap = {result["method"]: result["AP"] for result in results}
    assert ap["NMS"] > 20
    assert ap["mixnms"] > ap["NMS"] - 1  # so few images cannot show a gain, only a fault

    ablation = tmp_path / "ablation.yaml"
    ablation.write_text("detectors: {gone: gone.npz}\nmethods: [{use: nms}]\nresamples: 0")
    detectors = Config.load(tmp_path / "comparison.yaml").detectors
    (cell,) = compare(Config.load(ablation, detectors)).cells["NMS"].values()
    assert cell.metrics.ap == ap["NMS"]


def test_images_to_ap_through_ultralytics_predict(data_dir, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from ultralytics_check import evaluate_model

    inputs = (
        find_photos(data_dir / "coco/images"),
        Annotations.from_coco(data_dir / "coco/instances.json"),
    )
    model = YOLO(data_dir / "models/yolov8n_int8.tflite", task="detect")
    stock = evaluate_model(model, *inputs, conf=0.001)
    attached = evaluate_model(mixnms.attach(model), *inputs, conf=0.001)
    assert stock.ap > 30
    assert stock.ap != attached.ap > stock.ap - 1
