"""Ground truth, from COCO JSON or from YOLO label files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from mixnms.evaluation.files import geometry
from mixnms.evaluation.files.access import prefix_errors, read_json
from mixnms.evaluation.files.candidates import normalize_class_names
from mixnms.evaluation.files.image_files import find_photos
from mixnms.evaluation.files.image_index import (
    ImageId,
    compute_offsets,
    find_images,
    group_by_image,
    normalize_image_id,
    select_image_rows,
)
from mixnms.evaluation.files.yolo import DataYaml, read_labels
from mixnms.saving import PathLike


class _CocoImage(msgspec.Struct):
    id: ImageId
    file_name: str | None = None


class _CocoCategory(msgspec.Struct):
    id: int
    name: str | None = None


class _CocoObject(msgspec.Struct, gc=False):
    image_id: ImageId
    category_id: int
    bbox: geometry.Bbox
    area: float | None = None
    iscrowd: bool | float | None = None


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoObject] = []  # a test set lists only its images


def is_data_yaml(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


@dataclass(frozen=True, eq=False)
class Annotations:
    """The ground truth of M images. Image m has rows `offsets[m]:offsets[m + 1]`.

    Attributes:
        boxes: float64 [N, 4] xyxy in pixels, or [N, 5] cxcywhr if they are rotated.
        labels: int64 [N], keys of `class_names`.
        crowd: bool [N], true for regions in which detections are ignored.
        areas: float64 [N], which sort objects into small, medium and large.
        image_ids: [M], integers or strings.
        offsets: int64 [M + 1].
        file_names: M names, empty where an image has none.
        class_names: Names by label, empty where a class has none.
        rotated_boxes: [N, 5], for YOLO labels in which every object has four corners. Such labels
            apply to axis-aligned and to rotated detectors, and `like` selects the type.
        photos: The directory that `file_names` are relative to, if the annotations specify it.
    """

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    image_ids: np.ndarray
    offsets: np.ndarray
    file_names: Sequence[str]
    class_names: Mapping[int, str]
    rotated_boxes: np.ndarray | None = None
    photos: Path | None = None

    def __post_init__(self) -> None:
        geometry.check_boxes(self.boxes, self.offsets, self.image_ids)
        if unknown := set(self.labels.tolist()) - set(self.class_names):
            raise ValueError(f"an object has category id {min(unknown)}, which is not listed")
        object.__setattr__(self, "class_names", normalize_class_names(self.class_names))

    @classmethod
    def load(cls, path: PathLike, split: str = "val") -> Annotations:
        """Read a split of a YOLO `data.yaml`, or else COCO JSON."""
        return cls.from_data_yaml(path, split) if is_data_yaml(path) else cls.from_coco(path)

    @classmethod
    def from_coco(cls, path: PathLike) -> Annotations:
        """Read COCO JSON. A missing `area` is the box's, and a missing `iscrowd` is 0."""
        with prefix_errors(path, OverflowError):
            coco = read_json(path, _CocoFile)
            image_ids = [image.id for image in coco.images]
            indices = find_images((item.image_id for item in coco.annotations), image_ids)
            order, offsets = group_by_image(indices, len(image_ids))
            objects = [coco.annotations[row] for row in order]
            return cls(
                boxes=geometry.from_bboxes([item.bbox for item in objects]),
                labels=np.array([item.category_id for item in objects], np.int64),
                crowd=np.array([bool(item.iscrowd) for item in objects], bool),
                areas=np.array([item.area or item.bbox[2] * item.bbox[3] for item in objects]),
                image_ids=np.array(image_ids, object),
                offsets=offsets,
                file_names=[image.file_name or "" for image in coco.images],
                class_names={category.id: category.name or "" for category in coco.categories},
            )

    @classmethod
    def from_yolo(cls, images: PathLike, labels: PathLike, data_yaml: PathLike) -> Annotations:
        """Read YOLO label files. An image's id is its name without suffix.

        Args:
            images: The directory of images, which give the sizes.
            labels: The directory of `.txt` files. An image without one has no objects.
            data_yaml: The file whose `names` lists the classes.
        """
        if not Path(labels).is_dir():
            raise ValueError(f"{labels}: is not a directory")
        label_paths = {path: Path(labels, f"{path.stem}.txt") for path in find_photos(images)}
        return cls._from_label_paths(label_paths, DataYaml.from_file(data_yaml))

    @classmethod
    def from_data_yaml(cls, path: PathLike, split: str = "val") -> Annotations:
        """Read a split of a YOLO data set, with the images and labels that Ultralytics reads."""
        data = DataYaml.from_file(path)
        with prefix_errors(path):
            return cls._from_label_paths(data.find_label_paths(split, Path(path).parent), data)

    @classmethod
    def _from_label_paths(cls, label_paths: Mapping[Path, Path], data: DataYaml) -> Annotations:
        by_image = read_labels(label_paths, data)
        objects = [item for image_objects in by_image.values() for item in image_objects]
        polygons = [item.points for item in objects]
        boxes = np.reshape([(points.min(0), points.max(0)) for points in polygons], (-1, 4))
        has_four_corners = set(map(len, polygons)) == {4}
        directory = Path(os.path.commonpath([path.parent for path in by_image]))
        file_names = [path.relative_to(directory).as_posix() for path in by_image]
        stems = [name.rpartition(".")[0] for name in file_names]
        stems_are_unique = len(set(map(normalize_image_id, stems))) == len(stems)
        return cls(
            boxes=boxes,
            labels=np.array([item.label for item in objects], np.int64),
            crowd=np.zeros(len(boxes), bool),
            areas=geometry.compute_areas(boxes),
            image_ids=np.array(stems if stems_are_unique else file_names, object),
            offsets=compute_offsets(list(map(len, by_image.values()))),
            file_names=file_names,
            class_names=data.get_class_names(),
            rotated_boxes=geometry.from_corners(np.array(polygons)) if has_four_corners else None,
            photos=directory,
        )

    def like(self, boxes: np.ndarray) -> Annotations:
        """The annotations with the same box type as `boxes`: axis-aligned or rotated."""
        needs_rotated = geometry.is_rotated(boxes)
        if needs_rotated == geometry.is_rotated(self.boxes) or not (len(boxes) and len(self.boxes)):
            return self
        if self.rotated_boxes is not None:
            areas = geometry.compute_areas(self.rotated_boxes)
            return replace(self, boxes=self.rotated_boxes, areas=areas, rotated_boxes=None)
        names = ("rotated", "axis-aligned") if needs_rotated else ("axis-aligned", "rotated")
        raise ValueError(f"its boxes are {names[0]}, and those of the annotations are {names[1]}")

    def __len__(self) -> int:
        return len(self.image_ids)

    def select(self, image_ids: Iterable[ImageId]) -> Annotations:
        """The given images, in the given order."""
        indices = find_images(image_ids, self.image_ids.tolist())
        rows, offsets = select_image_rows(self.offsets, indices)
        return replace(
            self,
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            crowd=self.crowd[rows],
            areas=self.areas[rows],
            rotated_boxes=None if self.rotated_boxes is None else self.rotated_boxes[rows],
            image_ids=self.image_ids[indices],
            offsets=offsets,
            file_names=[self.file_names[index] for index in indices],
        )
