import base64
import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from mixnms.evaluation import Annotations, Candidates, compare
from mixnms.evaluation.report.examples import find_examples
from mixnms.evaluation.report.verdict import build_verdict
from tests.support.harness import Page, make_candidates, make_coco


def test_the_report_stands_alone_and_names_stay_text(
    write_config, run_command, work_directory, coco
):
    detector, method = "=1+1 <script>[/b]", "@$\\oops$ <script>"
    for image in coco["images"]:
        image["file_name"] = '"><script>.png'
    (work_directory / "truth.json").write_text(json.dumps(coco))
    methods = [
        {"use": "nms", "options": {"iou_threshold": 0.9}},
        {"use": "mixnms", "name": method},
    ]
    printed = run_command("ablate", write_config(detectors={detector: "a.npz"}, methods=methods))
    assert detector in printed

    page = Page(work_directory / "results/config/report.html")
    assert {"script", "link"}.isdisjoint(tag for tag, _ in page.tags)
    pictures = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(pictures) == 2
    assert all(source.startswith("data:image/png") for source in pictures)
    for text in (detector, f"Where {method} wins most", '"><script>.png', "6 crowded images"):
        assert text in page.text

    with (work_directory / "results/config/results.csv").open(newline="", encoding="utf-8") as file:
        _, row = csv.DictReader(file)
    assert (row["detector"], row["method"]) == (f"'{detector}", f"'{method}")
    assert float(row["gain"]) > 0


@pytest.fixture
def example(work_directory, write_config):
    """Three people on a photo that is stored sideways, red where the upright one has its left."""
    people = [[10, 10, 40, 80], [20, 10, 40, 80], [150, 10, 40, 80]]
    coco = {
        "images": [{"id": 1, "file_name": "photo.jpg"}],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in people],
    }
    (work_directory / "truth.json").write_text(json.dumps(coco))
    photo, sideways = Image.new("RGB", (200, 100)), Image.Exif()
    photo.paste("red", (0, 0, 100, 100))
    sideways[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save("photo.jpg", exif=sideways)
    boxes = [[10, 10, 50, 90], [20, 10, 60, 90], [150, 10, 190, 90], [90, 10, 120, 50]]
    boxes += [[150, 10, 190, 70], [150, 30, 190, 90]]
    Candidates.from_images([boxes], [[0.9, 0.8, 0.7, 0.6, 0.5, 0.4]], [[1] * 6], [1]).save("a.npz")
    methods = [{"use": "unchanged"}, {"use": "nms", "options": {"iou_threshold": 0.4}}]
    (actual,) = find_examples(compare(write_config(methods=methods, photos=".")), "a", "NMS", True)
    return actual


def test_an_example_marks_what_each_method_got_wrong(example):
    unchanged, nms = (
        sorted((mark.status, mark.only_here) for mark in panel.marks if mark.status != "right")
        for panel in example.panels
    )
    assert unchanged == [("duplicate", True), ("duplicate", True), ("false", False)]
    assert nms == [("false", False), ("missed", True)]
    ((missed, *_),) = example.panels[1].captions
    np.testing.assert_allclose(missed.corners[[0, 2]], 3 * np.array([[20, 10], [60, 90]]))


def test_an_examples_photo_follows_exif(example):
    photo = Image.open(io.BytesIO(base64.b64decode(example.photo.partition(",")[2])))
    assert photo.size == (example.width, example.height) == (600, 300)
    assert photo.getpixel((100, 150))[0] > 200 > 50 > photo.getpixel((500, 150))[0]


@pytest.mark.parametrize(
    ("images", "thresholds", "conclusion"),
    [
        (60, (0.95, 0.5), "better"),
        (60, (0.5, 0.95), "worse"),
        (60, (0.5, 0.5), "too close to call"),
        (24, (0.95, 0.5), "too close to call"),
    ],
)
def test_the_verdict_follows_the_interval(
    work_directory, write_config, images, thresholds, conclusion
):
    (work_directory / "truth.json").write_text(json.dumps(make_coco(images)))
    make_candidates(Annotations.load("truth.json")).save("a.npz")
    methods = [
        {"use": "nms", "name": name, "options": {"iou_threshold": iou}}
        for name, iou in zip(("old", "new"), thresholds, strict=True)
    ]
    comparison = compare(write_config(methods=methods))
    verdict = build_verdict(comparison, "new")
    assert verdict.conclusion == conclusion
    assert conclusion in verdict.headline
    assert f"{comparison.gain('new').ap:+.2f}" in verdict.paragraphs[0]


def test_the_headline_tells_of_a_loss_at_the_threshold(work_directory, write_config):
    (work_directory / "truth.json").write_text(json.dumps(make_coco(60)))
    make_candidates(Annotations.load("truth.json")).save("a.npz")
    methods = [
        {"use": "nms", "options": {"iou_threshold": 0.3}},
        {"use": "gaussian_soft_nms", "name": "soft", "options": {"sigma": 0.5}},
    ]
    comparison = compare(write_config(methods=methods, score_thresholds=[0.01]))
    expected = "soft is better than NMS at 0.3 in AP, but worse above score 0.01."
    assert build_verdict(comparison, "soft").headline == expected
