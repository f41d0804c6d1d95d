"""A data.yaml gives the images and labels that Ultralytics gives."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from ultralytics import settings
from ultralytics.data import YOLODataset
from ultralytics.data.utils import check_det_dataset

from mixnms.evaluation import Annotations
from mixnms.evaluation.files.geometry import convert_boxes

BOX = "1 0.2 0.25 0.2 0.3"
POLYGON = "0 0.1 0.1 0.3 0.2 0.2 0.4"
POSE = "1 0.2 0.25 0.2 0.3 0.15 0.2 2 0 0 0"


def add_image(name, rows=BOX, split="set/images/val", size=(200, 100), orientation=1):
    path, exif = Path(split, name), Image.Exif()
    path.parent.mkdir(parents=True, exist_ok=True)
    exif[0x0112] = orientation
    Image.new("RGB", size).save(path, exif=exif.tobytes())
    if rows is not None:
        label_path = Path(path.as_posix().replace("images/", "labels/")).with_suffix(".txt")
        label_path.parent.mkdir(parents=True, exist_ok=True)
        label_path.write_text(rows)
    return path


def write_yaml(text="val: images/val", names="names: [cat, dog]"):
    Path("set/data.yaml").write_text(f"train: images/val\n{text}\n{names}\n")


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    """set/data.yaml, with one labelled image and one without a label file."""
    monkeypatch.chdir(tmp_path)
    add_image("a.jpg")
    add_image("background.png", rows=None)
    write_yaml()


def assert_matches_ultralytics(image_count, warning=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        annotations = Annotations.load("set/data.yaml")
    messages = [str(item.message) for item in caught if item.category is UserWarning]
    assert [warning in message for message in messages] == ([True] if warning else [])

    data = check_det_dataset("set/data.yaml", autodownload=False)
    labels = YOLODataset(data["val"], data=data, augment=False).labels
    expected = {Path(image["im_file"]).resolve(): image for image in labels}
    paths = [(annotations.photos / name).resolve() for name in annotations.file_names]
    assert sorted(paths) == sorted(expected)
    assert len(paths) == image_count
    assert annotations.class_names.keys() == data["names"].keys()
    for path, image_id in zip(paths, annotations.image_ids, strict=True):
        actual, image = annotations.select([image_id]), expected[path]
        boxes = convert_boxes(image["bboxes"], "cxcywh", "xyxy") * (image["shape"][::-1] * 2)
        actual_rows = np.column_stack([actual.labels, actual.boxes]).round(2).tolist()
        assert sorted(actual_rows) == sorted(np.hstack([image["cls"], boxes]).round(2).tolist())


@pytest.mark.parametrize(
    "suffix", ["avif", "bmp", "heic", "jp2", "jpeg", "JPG", "mpo", "png", "tif", "tiff", "webp"]
)
def test_image_formats(suffix):
    pillow_heif.register_heif_opener()
    add_image(f"b.{suffix}")
    assert_matches_ultralytics(3)


@pytest.mark.parametrize("suffix", ["avif", "jpg", "png", "tif", "webp"])
def test_exif_orientation(suffix):
    add_image(f"b.{suffix}", orientation=6)
    assert_matches_ultralytics(3)


@pytest.mark.parametrize(
    "name", ["a.png", "nested/a.jpg", "b.rf.12ab.jpg", "[b] é.jpg", "directory.jpg/b.jpg"]
)
def test_file_names(name):
    add_image(name)
    assert_matches_ultralytics(3)


def test_names_that_are_the_same_number():
    add_image("1.jpg")
    add_image("01.jpg", POLYGON)
    assert_matches_ultralytics(4)


def test_hidden_files_are_not_images():
    add_image("._a.jpg")
    add_image(".thumbnails/a.jpg")
    assert_matches_ultralytics(2)


@pytest.mark.parametrize(
    "rows",
    [
        "",
        f"{BOX}\r\n\r\n0\t0.5  0.5 1 1 \r\n",
        f"{BOX}\n1.0 0.20 0.25 2e-1 0.3",
        "0 0.99 0.5 0.5 1.005",
        f"{POLYGON}\n1 0.1 0.1 0.3 0.1 0.3 0.4 0.2 0.3 0.1 0.4",
        "0 -0.1 0.2 0.2 -0.1 0.5 0.2 0.2 0.5",
    ],
    ids=["empty", "whitespace", "repeated", "over the edge", "polygons", "rotated over the edge"],
)
def test_label_rows(rows):
    add_image("b.jpg", rows)
    assert_matches_ultralytics(3)


def test_poses():
    add_image("a.jpg", POSE)
    write_yaml("val: images/val\nkpt_shape: [2, 3]")
    assert_matches_ultralytics(2)


@pytest.mark.parametrize(
    "rows",
    [
        "2 0.2 0.25 0.2 0.3",
        "0.5 0.2 0.25 0.2 0.3",
        "1 40 25 40 30",
        "1 0.5 0.5 1.02 0.5",
        "1 0.2 0.25 -0.2 0.3",
        "1 nan 0.2 0.2 0.2",
        f"{BOX} 0.9",
        f"{BOX}\n{POLYGON}",
        POSE,
    ],
)
def test_corrupt_labels_are_skipped_with_a_warning(rows):
    add_image("b.jpg", rows)
    assert_matches_ultralytics(2, warning="b.txt")


@pytest.mark.parametrize("name", ["b.jpg", "b.png", "b.tif"])
@pytest.mark.parametrize("content", [b"", b"not an image"])
@pytest.mark.parametrize("rows", [BOX, None])
def test_corrupt_images_are_skipped_with_a_warning(name, content, rows):
    add_image(name, rows).write_bytes(content)
    assert_matches_ultralytics(2, warning=name)


@pytest.mark.parametrize(("name", "size"), [("b.jpg", (9, 100)), ("b.gif", (200, 100))])
def test_unsupported_images_are_skipped_with_a_warning(name, size):
    add_image(name, size=size)
    assert_matches_ultralytics(2, warning=name)


def test_a_subdirectory_that_is_a_link():
    add_image("linked/b.jpg", POLYGON)
    shutil.move("set/images/val/linked", "elsewhere")
    Path("set/images/val/linked").symlink_to(Path("elsewhere").resolve())
    assert_matches_ultralytics(3)


@pytest.mark.parametrize("has_own_labels", [False, True])
@pytest.mark.parametrize("split", ["images/linked", "linked"])
def test_a_split_that_is_a_link(split, has_own_labels):
    Path("set", split).symlink_to(Path("set/images/val").resolve())
    if has_own_labels:
        add_image("a.jpg", POLYGON, split=f"set/{split}")
    write_yaml(f"val: {split}")
    assert_matches_ultralytics(2)


@pytest.mark.parametrize(
    ("text", "image_count"),
    [
        ("val: ../images/val", 2),
        ("val: images/val/", 2),
        ("validation: images/val\ntest:", 2),
        ("path: set\nval: images/val", 2),
        ("path: .\nval: images/val", 1),
        ("val: [images/val, ../images/val]", 3),
        ("val: images/val/a.jpg", 1),
        ("val: val.txt", 2),
    ],
)
def test_split_entries(text, image_count):
    if "../" not in text or "[" in text:  # the working directory has a split of the same name
        add_image("b.jpg", POLYGON, split="images/val")
    Path("set/val.txt").write_text("./images/val/a.jpg\n\nset/images/val/background.png\n")
    write_yaml(text)
    assert_matches_ultralytics(image_count)


def test_a_listed_image_that_does_not_exist():
    Path("set/val.txt").write_text("./images/val/a.jpg\n./images/val/missing.jpg\n")
    write_yaml("val: val.txt")
    assert_matches_ultralytics(1, warning="missing.jpg")


def test_a_path_in_the_datasets_directory(tmp_path):
    original = settings["datasets_dir"]
    settings.update(datasets_dir=str(tmp_path / "downloads"))
    add_image("b.jpg", split="downloads/pets/images/val")
    write_yaml("path: pets\nval: images/val")
    try:
        assert_matches_ultralytics(1)
    finally:
        settings.update(datasets_dir=original)


@pytest.mark.parametrize(
    "names", ["nc: 2", "nc: 2\nnames:", "nc: '2'", "names: {'1': b, '0': a}", "names: [1, 2]"]
)
def test_class_lists(names):
    write_yaml(names=names)
    assert_matches_ultralytics(2)
