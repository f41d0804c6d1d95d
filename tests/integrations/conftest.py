import functools
import shutil

import pytest

from tests.support.random_models import save_random_yolo


@pytest.fixture(scope="session")
def load_yolo(tmp_path_factory):
    """Return a new Ultralytics model of an architecture, always with the same random weights."""
    from ultralytics import YOLO

    directory = tmp_path_factory.mktemp("yolo")
    get_weights = functools.cache(lambda name: save_random_yolo(name, directory / f"{name}.pt"))
    return lambda name: YOLO(get_weights(name))


@pytest.fixture
def load_trained_yolo(data_dir, tmp_path):
    """Return a new YOLOv8n with COCO weights. It is a copy: exports are written beside it."""
    from ultralytics import YOLO

    weights = shutil.copyfile(data_dir / "models/yolov8n.pt", tmp_path / "yolov8n.pt")
    return lambda: YOLO(weights)
