import json
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pytest
import torch
from PIL import Image

from mixnms.evaluation import Annotations, Candidates, evaluate, load_results, save_results
from mixnms.evaluation.files import access


def test_a_candidates_file_keeps_every_field(tmp_path):
    box = torch.tensor([[1.0, 2, 3, 4]], dtype=torch.bfloat16, requires_grad=True)
    Candidates.from_images(
        [[], box],
        [[], [0.5]],
        [[], [2**40]],
        ["été", "b"],
        tiles=[[], [[0, 0, 9, 9]]],
        file_names=["été 1.jpg", "b.jpg"],
        class_names={2**40: "chèvre"},
        score_cut=0.25,
    ).save(tmp_path / "dossier é/c.npz")
    loaded = Candidates.load(tmp_path / "dossier é/c.npz")
    empty, image = loaded
    assert (empty.image_id, empty.boxes.shape) == ("été", (0, 4))
    assert (image.boxes.tolist(), image.labels.tolist()) == ([[1, 2, 3, 4]], [2**40])
    assert (image.scores.tolist(), image.tiles.tolist()) == ([0.5], [[0, 0, 9, 9]])
    assert (loaded.class_names, loaded.score_cut) == ({2**40: "chèvre"}, 0.25)
    assert loaded.select(["b"]).file_names == ["b.jpg"]


def test_select_and_above(candidates):
    images = {image.image_id: image for image in candidates}
    selected = candidates.select([105, "101"]).above(0.4)
    assert selected.image_ids.tolist() == [105, 101]
    for image in selected:
        original = images[image.image_id]
        np.testing.assert_array_equal(image.boxes, original.boxes[original.scores > 0.4])


def rewrite_arrays(path, **changes):
    arrays = dict(np.load(path)) | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def test_a_file_without_a_version_is_version_one(work_directory, candidates):
    rewrite_arrays(work_directory / "a.npz", format_version=None)
    np.testing.assert_array_equal(Candidates.load(work_directory / "a.npz").boxes, candidates.boxes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"offsets": None}, "lacks offsets"),
        ({"offsets": np.arange(25)}, "offsets must increase"),
        ({"boxes": np.zeros((3, 6))}, r"boxes of shape \[\d+, 4\], got \[3, 6\]"),
        ({"image_ids": np.zeros(24, int)}, "image id 0 is listed twice"),
        ({"image_ids": np.array([{}] * 24)}, "allow_pickle"),
    ],
)
def test_a_bad_candidates_file_is_rejected(work_directory, changes, cause):
    rewrite_arrays(work_directory / "a.npz", **changes)
    with pytest.raises(ValueError, match=rf"a\.npz: .*{cause}"):
        Candidates.load(work_directory / "a.npz")


def test_a_truncated_candidates_file_is_rejected(work_directory):
    (work_directory / "a.npz").write_bytes((work_directory / "a.npz").read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.npz: is not a complete"):
        Candidates.load(work_directory / "a.npz")


def test_the_size_limit_is_on_the_unpacked_file(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "big.npz", boxes=np.zeros(10**6))
    monkeypatch.setattr(access, "MAX_FILE_BYTES", 10 * (tmp_path / "big.npz").stat().st_size)
    with pytest.raises(ValueError, match="the limit is"):
        Candidates.load(tmp_path / "big.npz")


def test_save_does_not_overwrite_an_input(candidates):
    with pytest.raises(ValueError, match="is also an input"):
        candidates.save("b.npz", inputs=["b.npz"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("forms", [("NFD", "NFC"), ("NFC", "NFD")])
def test_class_names_match_in_either_unicode_form(ground_truth, candidates, forms):
    names = {1: "piéton", 3: "신호등", 7: "Hündin"}
    renamed = (
        replace(rows, class_names={label: normalize(form, name) for label, name in names.items()})
        for rows, form in zip((candidates, ground_truth), forms, strict=True)
    )
    assert evaluate(*renamed) == evaluate(candidates, ground_truth)


def change_each_row(change):
    """A variant that changes every object of the annotations, or every result."""

    def serialize(content):
        if isinstance(content, list):
            return json.dumps([change(row) for row in content]).encode()
        rows = [change(row) for row in content["annotations"]]
        return json.dumps(content | {"annotations": rows}).encode()

    return serialize


JSON_VARIANTS = {
    "byte-order mark": lambda content: json.dumps(content).encode("utf-8-sig"),
    "utf-16": lambda content: json.dumps(content).encode("utf-16"),
    "crlf": lambda content: json.dumps(content, indent=1).replace("\n", "\r\n").encode(),
    "string ids": change_each_row(lambda row: row | {"image_id": f"{row['image_id']:012}"}),
    "float ids": change_each_row(lambda row: row | {"category_id": float(row["category_id"])}),
    "float iscrowd": change_each_row(lambda row: row | {"iscrowd": float(row.get("iscrowd", 0))}),
    "quoted iscrowd": change_each_row(lambda row: row | {"iscrowd": str(row.get("iscrowd", 0))}),
    "quoted numbers": change_each_row(lambda row: row | {"bbox": list(map(str, row["bbox"]))}),
    "extra fields": change_each_row(lambda row: row | {"segmentation": [[1, 2]]}),
    "no area or iscrowd": change_each_row(
        lambda row: {key: value for key, value in row.items() if key != "area" and value != 0}
    ),
}


@pytest.mark.parametrize("name", ["truth.json", "results.json"])
@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_json_as_people_save_it(work_directory, ground_truth, candidates, name, variant):
    save_results(candidates, "results.json")
    path = work_directory / name
    path.write_bytes(JSON_VARIANTS[variant](json.loads(path.read_text())))
    actual = evaluate("results.json", Annotations.from_coco("truth.json"))
    assert actual.coco == pytest.approx(evaluate(candidates, ground_truth).coco)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('[{"image_id": 1,', "truncated"),
        ('[{"score": NaN}]', "malformed.*'NaN"),
        ('{"annotations": []}', "Expected `array`"),
        ('[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}]', "missing .* `score`"),
        ('[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1], "score": 1}]', r"\[0\]\.bbox"),
    ],
)
def test_bad_results_name_the_file_and_the_location(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValueError, match=rf"r\.json: .*{cause}"):
        load_results(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 5}, "no image with id 5"),
        ({"category_id": 2}, "category id 2"),
        ({"bbox": [5, 5, -1, 4]}, "image 100 .* negative size"),
    ],
)
def test_bad_annotations_name_the_file_and_the_cause(work_directory, coco, change, cause):
    coco["annotations"][0] |= change
    (work_directory / "truth.json").write_text(json.dumps(coco))
    with pytest.raises(ValueError, match=rf"truth\.json: .*{cause}"):
        Annotations.from_coco(work_directory / "truth.json")


def test_results_keep_their_ids_and_may_interleave_images(tmp_path):
    rows = [
        {"image_id": image_id, "category_id": 0, "bbox": [1, 2, 3, 4], "score": score}
        for image_id, score in [(7, 0.5), ("cat", 0.25), (7, 0.75)]
    ]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    save_results(load_results(tmp_path / "in.json"), tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [rows[0], rows[2], rows[1]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_yolo_labels_score_as_the_same_coco_file(
    work_directory, ground_truth, candidates, encoding, newline
):
    (work_directory / "yolo").mkdir()
    (work_directory / "data.yaml").write_text("names: [person, traffic light, dog]")
    for m, name in enumerate(ground_truth.file_names):
        Image.new("L", (1024, 512)).save(work_directory / "yolo" / name)
        image = ground_truth.select([100 + m])
        corners = image.boxes.reshape(-1, 2, 2) / [1024, 512]
        lines = [
            " ".join(map(str, [[1, 3, 7].index(label), *(low + high) / 2, *(high - low)]))
            for label, (low, high) in zip(image.labels, corners, strict=True)
        ]
        (work_directory / "yolo" / name).with_suffix(".txt").write_text(
            "\n".join(lines), encoding, None, newline
        )
    dump = replace(
        candidates, file_names=ground_truth.file_names, class_names=ground_truth.class_names
    )
    expected = evaluate(candidates, replace(ground_truth, crowd=np.zeros_like(ground_truth.crowd)))
    actual = evaluate(dump, Annotations.from_yolo("yolo", "yolo", "data.yaml"))
    assert actual.coco == pytest.approx(expected.coco)
