"""Real architectures with random weights, initialized to detect many overlapping boxes."""

from pathlib import Path

import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_tensor

import tests.support.offline  # noqa: F401
from mixnms import sample

IMAGE_PATH = sample.DIRECTORY / "coffee.jpg"


def load_image_batch(size=128):
    paths = sorted(sample.DIRECTORY.glob("*.jpg"))
    return torch.stack([to_tensor(Image.open(path).resize((size, size))) for path in paths])


@torch.no_grad()
def calibrate_batch_norms(module, inputs):
    """Fit the batch norms to `inputs`. Otherwise activations vanish and all scores tie."""
    module.eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
            layer.weight.fill_(0.3)  # nearly linear, or the scores of other images saturate
            layer.bias.fill_(0.5)
    module(inputs)
    module.eval()


def save_random_yolo(architecture, path, classes=3):
    from ultralytics import YOLO
    from ultralytics.nn.modules import Detect

    torch.manual_seed(0)
    yolo = YOLO(f"{architecture}.yaml")
    yolo.model = type(yolo.model)(yolo.model.yaml, nc=classes, verbose=False)
    yolo.model.task = yolo.task
    if yolo.task == "pose":  # training sets this, and older versions need it
        yolo.model.kpt_shape = yolo.model.yaml["kpt_shape"]
    for head in yolo.model.modules():
        if isinstance(head, Detect):
            for branch in [*head.cv3, *getattr(head, "one2one_cv3", [])]:
                torch.nn.init.normal_(branch[-1].weight, std=0.3)
                branch[-1].weight.data -= branch[-1].weight.data.mean(dim=1, keepdim=True)
                torch.nn.init.constant_(branch[-1].bias, -1.7)
    calibrate_batch_norms(yolo.model, load_image_batch())
    yolo.save(path)
    return path


def cache_random_weights(name):
    """Put random weights in torchvision's cache, so that it downloads nothing."""
    url = torchvision.models.get_model_weights(name).DEFAULT.url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rsplit("/", 1)[1])
    path.parent.mkdir(parents=True)
    torch.save(torchvision.models.get_model(name, weights_backbone=None).state_dict(), path)
