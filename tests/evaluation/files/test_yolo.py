import numpy as np
import pytest
from PIL import Image

from mixnms.evaluation import Annotations

BOX = [20, 10, 60, 40]  # on an image of 200x100


@pytest.fixture
def load_dataset(tmp_path):
    """Read a data set of a labelled image and an empty one, from these rows and this data.yaml."""
    for part in ("images", "labels"):
        (tmp_path / "valid" / part).mkdir(parents=True)
    for name in ("a.jpg", "empty.png"):
        Image.new("RGB", (200, 100)).save(tmp_path / "valid/images" / name)
    (tmp_path / "val.txt").write_text("./valid/images/a.jpg\n\n./valid/images/empty.png\n")

    def load_dataset(
        rows="1 0.2 0.25 0.2 0.3", text="val: valid/images", names="names: [cat, dog]"
    ):
        content = rows if isinstance(rows, bytes) else rows.encode()
        (tmp_path / "valid/labels/a.txt").write_bytes(content)
        (tmp_path / "data.yaml").write_text(f"{text}\n{names}")
        return Annotations.load(tmp_path / "data.yaml")

    return load_dataset


@pytest.mark.parametrize(
    ("rows", "shape"),
    [
        ("1 0.2 0.25 0.2 0.3", ""),
        ("1.0\t2e-1  0.25 0.2 0.3 \r\n\r\n", ""),
        ("1 0.2 0.25 0.2 0.3".encode("utf-16"), ""),
        ("1 0.2 0.25 0.2 0.3\n" * 2, ""),
        ("1 0.1 0.1 0.3 0.2 0.2 0.4", ""),
        ("1 0.1 0.1 0.3 0.1 0.3 0.4 0.2 0.3 0.1 0.4", ""),
        ("1 0.2 0.25 0.2 0.3 0.15 0.2 2 0 0 0", "kpt_shape: [2, 3]"),
        ("1 0.2 0.25 0.2 0.3 0.15 0.2 0.9 0.9", "kpt_shape: [2, 2]"),
    ],
    ids=["box", "spaces", "utf-16", "repeated", "triangle", "polygon", "pose", "pose in 2d"],
)
def test_every_row_format_gives_its_box(load_dataset, rows, shape):
    annotations = load_dataset(rows, f"val: valid/images\n{shape}")
    np.testing.assert_allclose(annotations.boxes, [BOX])
    assert (annotations.labels.tolist(), annotations.offsets.tolist()) == ([1], [0, 1, 1])


@pytest.mark.parametrize(
    "text",
    [
        "val: ../valid/images",
        "path: valid\nval: images",
        "path: /where/it/was/trained\nval: valid\\images",
        "val: [valid/images]",
        "val: val.txt",
        "validation: valid/images\ndownload: raise SystemExit",
    ],
)
def test_split_paths_are_resolved(load_dataset, tmp_path, text):
    annotations = load_dataset(text=text)
    assert (annotations.photos, annotations.file_names) == (
        tmp_path / "valid/images",
        ["a.jpg", "empty.png"],
    )


@pytest.mark.parametrize(
    ("names", "expected"), [("names: {0: no, 1: 50}", ["no", "50"]), ("nc: 2", ["", ""])]
)
def test_class_names(load_dataset, names, expected):
    assert list(load_dataset(names=names).class_names.values()) == expected


def test_labels_are_normalized_by_the_oriented_size(load_dataset, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.new("RGB", (100, 200)).save(tmp_path / "valid/images/a.jpg", exif=exif)
    np.testing.assert_allclose(load_dataset().boxes, [BOX])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("2 0.2 0.25 0.2 0.3", "class 2 is not among the 2 names"),
        ("1 40 25 40 30", "normalized coordinates"),
        ("1 0.2 0.25 0.2 0.3 0.9", "5 numbers follow"),
        ("1 0,2 0,25 0,2 0,3", "'0,2'"),
        ("1 0.2 0.25 -0.2 0.3", "negative size"),
        ("1 0.2 0.25 0.2 0.3 0.15 0.2 2 0.2 0.3 2", "kpt_shape"),
    ],
)
def test_a_bad_row_is_named(load_dataset, rows, cause):
    with pytest.raises(ValueError, match=rf"a\.txt, row .*{cause}"):
        load_dataset(rows)


def test_images_without_any_label_file_are_rejected(load_dataset, tmp_path):
    Image.new("RGB", (20, 20)).save(tmp_path / "stray.png")
    (tmp_path / "val.txt").write_text("stray.png")
    with pytest.raises(ValueError, match=r"has a label file, such as .*stray\.txt"):
        load_dataset(text="val: val.txt")
