"""Read a YOLO data set as Ultralytics does: a `data.yaml`, and a label file for each image."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from mixnms.evaluation.files.access import prefix_errors, read_lines, read_yaml
from mixnms.evaluation.files.image_files import (
    IMAGE_SUFFIXES,
    filter_image_paths,
    find_photos,
    read_image_size,
)
from mixnms.saving import PathLike

# Ultralytics skips an image as corrupt beyond these limits.
_MIN_IMAGE_SIDE = 10
_MIN_COORDINATE, _MAX_COORDINATE = -0.01, 1.01  # of a box's normalized centre and size
_MAX_ERRORS_SHOWN = 5


class YoloObject(NamedTuple):
    label: int
    points: np.ndarray  # [P, 2] in pixels: two opposite corners of a box, or a polygon's vertices


class DataYaml(msgspec.Struct):
    """The keys of a `data.yaml` that are read. Its `download` script is never run."""

    names: list[object] | dict[int, object] | None = None
    nc: int | None = None
    path: str | None = None
    train: str | list[str] | None = None
    val: str | list[str] | None = None
    validation: str | list[str] | None = None
    test: str | list[str] | None = None
    kpt_shape: tuple[int, int] | None = None

    @classmethod
    def from_file(cls, path: PathLike) -> DataYaml:
        with prefix_errors(path):
            data = read_yaml(path, cls)
            if not data.names and not data.nc:
                raise ValueError("is not a YOLO data.yaml: it has neither `names` nor `nc`")
            return data

    def get_class_names(self) -> dict[int, str]:
        names = self.names or [None] * (self.nc or 0)
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return {label: "" if name is None else str(name) for label, name in items}

    def find_label_paths(self, split: str, yaml_directory: Path) -> dict[Path, Path]:
        """The label file of each image in a split of directories, images or lists of images."""
        splits = {"train": self.train, "val": self.val or self.validation, "test": self.test}
        if not (entries := splits.get(split)):
            raise ValueError(f"has no `{split}` split")
        image_paths = []
        for entry in [entries] if isinstance(entries, str) else entries:
            path = self._resolve_entry(entry.replace("\\", "/"), yaml_directory)
            if path.is_dir():
                image_paths += find_photos(path, subfolders=True)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                image_paths.append(path)
            else:
                listed = (_resolve_list_line(line, path) for line in read_lines(path))
                image_paths += filter_image_paths(listed, path)
        return {path: _get_label_path(path) for path in map(Path.absolute, image_paths)}

    def _resolve_entry(self, entry: str, yaml_directory: Path) -> Path:
        attempts = []
        for root in self._iterate_roots(yaml_directory):
            # Roboflow writes ../valid/images for a directory next to the data.yaml.
            for path in root / entry, root / entry.removeprefix("../"):
                attempts.append(Path(os.path.normpath(path.absolute())))
                if path.exists():
                    return _follow_link(attempts[-1], path.resolve())
        tried = ", ".join(map(str, dict.fromkeys(attempts)))
        raise ValueError(f"{entry} does not exist (tried {tried}); set `path` to the data set")

    def _iterate_roots(self, yaml_directory: Path) -> Iterator[Path]:
        """The directories that `path` may mean: first as in Ultralytics, then from the file."""
        if self.path:
            root = Path(self.path.replace("\\", "/")).expanduser()
            yield root.resolve()
            if not root.is_absolute() and find_spec("ultralytics"):
                from ultralytics import settings

                yield Path(settings["datasets_dir"], root).resolve()
            yield from ((base / root).resolve() for base in (yaml_directory, Path("datasets")))
        yield yaml_directory.resolve()


def _follow_link(link: Path, target: Path) -> Path:
    """A split's labels are those of a link's target, unless the link has labels of its own."""
    label_directory = _get_label_path(link / "image.jpg").parent.resolve()
    return link if label_directory != target and any(label_directory.glob("*")) else target


def _resolve_list_line(line: str, list_path: Path) -> Path:
    path = Path(line.replace("\\", "/"))
    return path if path.is_file() and not line.startswith("./") else list_path.parent / path


def _get_label_path(image_path: Path) -> Path:
    """Replace the last directory called `images`, if there is one, with `labels`."""
    return Path("/labels/".join(image_path.as_posix().rsplit("/images/", 1))).with_suffix(".txt")


def read_labels(label_paths: Mapping[Path, Path], data: DataYaml) -> dict[Path, list[YoloObject]]:
    """Each image's objects. An image that is corrupt, or whose labels are, gives a warning."""
    objects, errors, class_names = {}, [], data.get_class_names()
    for image_path, label_path in label_paths.items():
        try:
            objects[image_path] = _read_objects(image_path, label_path, class_names, data.kpt_shape)
        except ValueError as error:
            errors.append(str(error))
    if not any(label_paths[image_path].is_file() for image_path in objects):
        example = next(iter(label_paths.values()))
        message = f"none of the {len(label_paths)} images has a label file, such as {example}"
        raise ValueError(errors[0] if errors else message)
    if errors:
        shown = "".join(f"\n  {error}" for error in errors[:_MAX_ERRORS_SHOWN])
        message = f"skipped {len(errors)} of {len(label_paths)} images as corrupt, such as:{shown}"
        warnings.warn(message, stacklevel=2)
    return objects


def _read_objects(
    image_path: Path,
    label_path: Path,
    class_names: Mapping[int, str],
    kpt_shape: tuple[int, int] | None,
) -> list[YoloObject]:
    size = read_image_size(image_path)
    if min(size) < _MIN_IMAGE_SIDE:
        raise ValueError(f"{image_path}: its size {size} is below {_MIN_IMAGE_SIDE} pixels")
    objects = {}  # by their values, so that a repeated row counts once
    for line in read_lines(label_path) if label_path.is_file() else []:
        with prefix_errors(f"{label_path}, row {line[:40]!r}"):
            label, *numbers = map(float, line.split())
            if label not in class_names:
                raise ValueError(f"class {label:g} is not among the {len(class_names)} names")
            points = _parse_points(numbers, kpt_shape) * size
            objects[label, points.tobytes()] = YoloObject(int(label), points)
    if len({len(points) == 2 for _, points in objects.values()}) > 1:
        raise ValueError(f"{label_path}: has both boxes and polygons")
    return list(objects.values())


def _parse_points(numbers: list[float], kpt_shape: tuple[int, int] | None) -> np.ndarray:
    if len(numbers) == 4 or (kpt_shape and len(numbers) == 4 + kpt_shape[0] * kpt_shape[1]):
        centre, size = np.reshape(numbers[:4], (2, 2))
        points = np.array([centre - size / 2, centre + size / 2])
    elif len(numbers) >= 6 and len(numbers) % 2 == 0 and not kpt_shape:
        points = np.reshape(numbers, (-1, 2))
        centre, size = (points.min(axis=0) + points.max(axis=0)) / 2, np.ptp(points, axis=0)
    else:
        raise ValueError(
            f"{len(numbers)} numbers follow the class, which is neither a box, a polygon, nor a "
            "pose of the data.yaml's `kpt_shape`"
        )
    if min(size) < 0:
        raise ValueError("the box has a negative size")
    if not all(_MIN_COORDINATE <= value <= _MAX_COORDINATE for value in (*centre, *size)):
        raise ValueError(
            f"expected normalized coordinates in [0, 1], got the centre {centre} and the size "
            f"{size}; poses need `kpt_shape` in the data.yaml"
        )
    return points
