"""Helpers for the tests of the Ultralytics integration."""

import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import __version__
from ultralytics.utils import ASSETS, DEFAULT_CFG_DICT
from ultralytics.utils.checks import check_version

from tests.support.random_models import IMAGE_PATH, load_image_batch

ARCHITECTURES = [
    "yolov8n",
    *(pytest.param(f"yolov8n-{task}", marks=pytest.mark.slow) for task in ("seg", "pose", "obb")),
]
# With these options, both mixnms and NMS return every candidate unchanged.
NO_MERGING = {"radius": 1e-9, "scorer": "leader"}
NO_SUPPRESSION = {"iou": 1.0}
PEOPLE_IMAGE_PATH = ASSETS / "bus.jpg"
UNSCALED_IMAGE = load_image_batch()[2:]  # has the input size of `run_prediction`

raise_on_warning = pytest.mark.filterwarnings("error:mixnms")
needs_8_4 = pytest.mark.skipif(
    not check_version(__version__, ">=8.4"), reason="needs YOLO26, or a boolean ONNX output"
)
needs_tile_argument = pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="no tile=")


def run_prediction(model, source=IMAGE_PATH, **kwargs):
    return model.predict(source, **{"imgsz": 128, **kwargs})


def run_validation(model, config_path, **kwargs):
    defaults = {"imgsz": 128, "plots": False, "workers": 0, "rect": False, "max_det": 30}
    return model.val(data=config_path, project=config_path.parent, **defaults | kwargs).results_dict


def get_rows(result):
    return (result.boxes if result.obb is None else result.obb).data


def is_merged(result):
    return len(result) > 0 and result.std.shape == (len(result), 4) and (result.std > 0).all()


def build_head(*rows):
    """A head [1, columns, anchors] from each anchor's cxcywh and class scores, and 8 empty ones."""
    return torch.tensor([*rows, *[[0] * len(rows[0])] * 8]).T[None].float()


OVERLAPPING_HEAD = build_head([40, 60, 50, 100, 0.9, 0, 0], [54.5, 60, 50, 100, 0.88, 0, 0])
"""Two confident boxes at IoU 0.55."""


def replace_output(model, output):
    """Make the network's last layer return `output` for any image."""
    model.model.model[-1].register_forward_hook(lambda *_: output.clone())
    return model


def get_label_geometry(boxes, task):
    if task == "obb":
        return boxes.xyxyxyxyn.flatten(1)
    if task == "segment":
        return boxes.xyxyn[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    keypoint_count = 17 if task == "pose" else 0
    return torch.column_stack([boxes.xywhn, torch.ones(len(boxes), 3 * keypoint_count)])


def write_dataset(directory, model, images=None, **kwargs):
    """Label images with the model's own best boxes, so that its AP is well above 0."""
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, pixels in enumerate(load_image_batch() if images is None else images):
        path = directory / "images" / f"{index}.png"
        Image.fromarray(np.uint8(pixels.permute(1, 2, 0) * 255)).save(path)
        (result,) = run_prediction(model, path, **{"max_det": 3, **kwargs})
        boxes = result.boxes if result.obb is None else result.obb
        rows = torch.column_stack([boxes.cls, get_label_geometry(boxes, model.task).clip(0, 1)])
        np.savetxt(directory / "labels" / f"{index}.txt", rows, fmt="%g")
    config_path = directory / "data.yaml"
    config_path.write_text(
        f"path: {directory}\ntrain: images\nval: images\nnc: {len(model.names)}\n"
        "kpt_shape: [17, 3]\n"
    )
    return config_path
