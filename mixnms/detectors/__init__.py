"""Run a detector over images and keep its boxes from before NMS. Needs the `eval` extra."""

from mixnms.detectors.base import Detector
from mixnms.detectors.dumping import dump, load_detector
from mixnms.evaluation.files.image_files import find_photos, read_photo

__all__ = ["Detector", "dump", "find_photos", "load_detector", "read_photo"]
