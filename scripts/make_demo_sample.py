"""Rebuild the sample behind `mixnms demo`: YOLOX-nano's candidates on scikit-image's images.

    python scripts/make_demo_sample.py "$MIXNMS_DATA/models/yolox_nano.onnx"

The images' credits and terms are in mixnms/data/demo/README.md.
"""

from pathlib import Path

import torch
import typer
from PIL import Image
from skimage import data

from mixnms.detectors import Detector, dump, load_detector, read_photo
from mixnms.evaluation import Candidates
from mixnms.sample import CANDIDATES, DIRECTORY, TILED_CANDIDATES

TILE_FRACTION = 0.6  # of the image's sides
TILED_SCORE_THRESHOLD = 0.03
IMAGES = {"astronaut": data.astronaut, "cat": data.chelsea, "coffee": data.coffee}


def detect_in_tiles(detector: Detector, image: Image.Image) -> list[torch.Tensor]:
    """Boxes, scores, labels and tiles, from 2x2 overlapping tiles and from the full image."""
    width, height = int(image.width * TILE_FRACTION), int(image.height * TILE_FRACTION)
    origins = [(x, y) for x in (0, image.width - width) for y in (0, image.height - height)]
    all_tiles = [(x, y, x + width, y + height) for x, y in origins] + [(0, 0, *image.size)]
    outputs = []
    for tile in all_tiles:
        boxes, scores, labels = detector(image.crop(tile), TILED_SCORE_THRESHOLD)
        low, high = torch.tensor(tile[:2] * 2), torch.tensor(tile[2:] * 2)
        tiles = torch.tensor(tile, dtype=torch.float32).expand(len(boxes), 4)
        outputs.append(((boxes + low).clamp(low, high), scores, labels, tiles))
    return [torch.cat(column) for column in zip(*outputs, strict=True)]


def main(yolox_onnx: Path, directory: Path = DIRECTORY) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, pixels in IMAGES.items():
        Image.fromarray(pixels()).save(directory / f"{name}.jpg", quality=80, optimize=True)
    detector = load_detector(yolox_onnx)
    dump(detector, directory).save(directory / CANDIDATES.name)

    outputs = [detect_in_tiles(detector, read_photo(directory / f"{name}.jpg")) for name in IMAGES]
    boxes, scores, labels, tiles = zip(*outputs, strict=True)
    Candidates.from_images(
        boxes,
        scores,
        labels,
        list(IMAGES),
        tiles=tiles,
        class_names=detector.class_names,
        score_cut=TILED_SCORE_THRESHOLD,
    ).save(directory / TILED_CANDIDATES.name)


if __name__ == "__main__":
    typer.run(main)
