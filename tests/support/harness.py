"""Synthetic annotations and candidates, and fixtures that run the commands on them."""

import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from mixnms.__main__ import main
from mixnms.evaluation import Annotations, Candidates

CATEGORIES = {1: "person", 3: "traffic light", 7: "dog"}


def make_coco(images=24, seed=0):
    """Objects of all sizes on 640x480 images. Every fourth image is crowded."""
    rng = np.random.default_rng(seed)
    objects = []
    for position in range(images):
        crowded = position % 4 == 0
        for number in range(12 if crowded else rng.integers(1, 5)):
            corner, size = rng.integers(0, 300, 2), rng.integers(16, 160, 2)
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": 100 + position,
                    "category_id": 1 if crowded else int(rng.choice(list(CATEGORIES))),
                    "bbox": [*corner.tolist(), *size.tolist()],
                    "area": int(size.prod()),
                    "iscrowd": int(number == 11),
                }
            )
    return {
        "images": [{"id": 100 + m, "file_name": f"photo{m}.png"} for m in range(images)],
        "categories": [{"id": id_, "name": name} for id_, name in CATEGORIES.items()],
        "annotations": objects,
    }


def make_candidates(ground_truth, seed=0):
    """Eight boxes around each object, scored by their accuracy, and five random false positives."""
    rng = np.random.default_rng(seed)
    boxes, scores, labels = [], [], []
    for start, end in zip(ground_truth.offsets, ground_truth.offsets[1:], strict=False):
        targets = np.repeat(ground_truth.boxes[start:end], 8, axis=0)
        noise = rng.normal(0, 0.07, targets.shape)
        jittered = targets + noise * np.tile(targets[:, 2:] - targets[:, :2], 2)
        corners = rng.uniform(0, 400, (5, 2))
        boxes.append(np.vstack([jittered, np.hstack([corners, corners + 40])]).clip(0).round(2))
        quality = np.exp(-3 * np.abs(noise).sum(axis=1)) * rng.uniform(0.5, 1, len(targets))
        scores.append(np.append(quality, rng.uniform(0, 0.3, 5)).round(6))
        labels.append(np.append(np.repeat(ground_truth.labels[start:end], 8), [1, 1, 3, 7, 7]))
    return Candidates.from_images(boxes, scores, labels, ground_truth.image_ids.tolist())


def save_yolo_dataset(ground_truth, image_directory, root):
    """Copy the annotated images into a YOLO data set at `root`, and return its data.yaml."""
    ids = sorted(ground_truth.class_names)
    for part in ("images", "labels"):
        (root / part / "val").mkdir(parents=True)
    for image_id, name in zip(ground_truth.image_ids, ground_truth.file_names, strict=True):
        image = ground_truth.select([image_id])
        image_path = shutil.copy(image_directory / name, root / "images/val")
        size = Image.open(image_path).size
        low, high = (image.boxes.reshape(-1, 2, 2) / size).transpose(1, 0, 2)
        rows = np.column_stack([np.searchsorted(ids, image.labels), (low + high) / 2, high - low])
        np.savetxt((root / "labels/val" / name).with_suffix(".txt"), rows[~image.crowd], "%.9g")
    data = {"val": "images/val", "names": [ground_truth.class_names[id_] for id_ in ids]}
    YAML().dump(data, root / "data.yaml")
    return root / "data.yaml"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def coco():
    return make_coco()


@pytest.fixture
def work_directory(tmp_path, coco, monkeypatch):
    """The working directory, which holds truth.json, a.npz and b.npz."""
    (tmp_path / "truth.json").write_text(json.dumps(coco))
    ground_truth = Annotations.from_coco(tmp_path / "truth.json")
    make_candidates(ground_truth, seed=1).save(tmp_path / "a.npz")
    make_candidates(ground_truth, seed=2).save(tmp_path / "b.npz")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def ground_truth(work_directory):
    return Annotations.from_coco(work_directory / "truth.json")


@pytest.fixture
def candidates(work_directory):
    return Candidates.load(work_directory / "a.npz")


@pytest.fixture
def write_config(work_directory):
    def write_file(**changes):
        config = {
            "annotations": "truth.json",
            "detectors": {"a": "a.npz"},
            "methods": [{"use": "nms", "options": {"iou_threshold": 0.5}}],
            "resamples": 20,
        }
        YAML().dump(config | changes, work_directory / "config.yaml")
        return work_directory / "config.yaml"

    return write_file


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run `mixnms ...` and return its stdout, or with `fails=True` its one-line error message."""

    def run_main(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["mixnms", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        if fails:
            assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
            return stop.value.code
        assert not stop.value.code
        return capsys.readouterr().out

    return run_main
