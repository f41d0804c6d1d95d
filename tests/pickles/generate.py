"""Writes the fixtures of one release: `PYTHONPATH=RELEASE python generate.py VERSION`.

For an attached model, only the attributes that `attach` added are pickled. References to the model
become a persistent id, so the files hold no weights and do not depend on the framework's version.
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection

import mixnms
from mixnms.integrations.torchvision import attach

VERSION = sys.argv[1]
DIRECTORY = Path(__file__).with_name(VERSION)


def write_pickle(name, value, model=None):
    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            return "model" if model is not None and item is model else None

    with (DIRECTORY / f"{name}.pickle").open("wb") as file:
        Pickler(file, protocol=2 if model else 4).dump(value)  # torch.save uses protocol 2


DIRECTORY.mkdir(exist_ok=True)
settings = mixnms.Settings(iou_threshold=0.6, class_agnostic=True)
settings.rotated_plan  # noqa: B018 (a cached property, which is pickled too)
write_pickle("settings", settings)
scorer = settings.plan.scorer
scorer = replace(scorer, network=replace(scorer.network, demotion=0.25))
write_pickle("settings_with_scorer", mixnms.Settings(scorer=scorer))
(DIRECTORY / "scorer.json").write_text(scorer.to_json())

boxes, scores = np.float32([[0, 0, 10, 10], [0, 0, 10, 10], [20, 0, 30, 10]]), [0.9, 0.8, 0.5]
write_pickle("result", mixnms.merge(boxes, np.float32(scores), np.array([1, 1, 2])))
write_pickle("result_tensors", mixnms.merge(torch.tensor(boxes), torch.tensor(scores)))

options = {"candidate_threshold": 0.02, "scorer": "leader", "class_agnostic": True}
if VERSION != "0.1.0":
    options["score_threshold"] = {2: 0.01}
ssd = attach(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None), **options)
names = "postprocess_detections", "__prepare_scriptable__"
write_pickle("torchvision", {name: vars(ssd)[name] for name in names}, ssd)

if VERSION != "0.1.0":  # it had no `attach` for Ultralytics
    from ultralytics import YOLO

    yolo = mixnms.attach(YOLO("yolov8n.yaml"), **options)
    state = {name: vars(yolo)[name] for name in ("predict", "val", "train", "export")}
    write_pickle("ultralytics", (state, yolo.callbacks["on_predict_start"][0]), yolo)
    write_pickle("ultralytics_results", yolo(np.zeros((4, 4, 3), np.uint8), imgsz=32)[0])

    from mixnms.export import Postprocess

    modules = [
        Postprocess(score_threshold=[0.5, 0.3], max_detections=5, max_candidates=8, nested="merge"),
        Postprocess(box_format="cxcywhr", score_threshold={1: 0.3}, multi_label=False),
        Postprocess(box_format="xyxyxyxy", score_threshold=0.3, candidate_threshold=0.2),
    ]
    modules[0](torch.rand(1, 9, 4), torch.rand(1, 9, 2))  # fills a cache, which is pickled too
    write_pickle("postprocess", modules)
