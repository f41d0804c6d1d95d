"""Paths of the images and real candidates in the package."""

from pathlib import Path

DIRECTORY = Path(__file__).parent / "data" / "demo"
CANDIDATES = DIRECTORY / "yolox_nano.npz"
TILED_CANDIDATES = DIRECTORY / "yolox_nano_tiled.npz"  # each image in full and as 2x2 tiles
