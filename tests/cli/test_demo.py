import numpy as np
import pytest
from PIL import Image
from torchvision.ops import box_iou
from typer.testing import CliRunner

from mixnms import sample
from mixnms.cli import app
from mixnms.cli.demo_images import load_demo_images
from mixnms.detectors import dump
from mixnms.evaluation import Candidates


@pytest.mark.slow
def test_the_demo_needs_no_data_and_saves_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MIXNMS_DATA", raising=False)
    output = CliRunner().invoke(app, ["demo"], catch_exceptions=False).output
    assert "astronaut" in output
    assert [path.name for path in tmp_path.iterdir()] == ["mixnms-demo.png"]
    assert np.std(Image.open("mixnms-demo.png").convert("L")) > 30


def test_on_a_full_image_both_methods_find_the_same_objects():
    for full, _ in load_demo_images().values():
        boxes, _, labels = full.run_nms()
        merged = full.run_merge()
        assert merged.labels.tolist() == labels.tolist()
        assert box_iou(boxes, merged.boxes).diagonal().min() > 0.85


def test_on_tiles_nms_finds_the_astronaut_five_times_and_mixnms_once():
    full, tiled = load_demo_images()["astronaut"]
    (box,), _, (person,) = full.run_nms()
    merged = tiled.run_merge()
    assert (tiled.run_nms()[2] == person).sum() == 5
    (actual,) = merged.boxes[merged.labels == person]
    assert box_iou(box[None], actual[None]) > 0.9


def test_the_sample_is_the_models_output(data_dir):
    shipped = Candidates.load(sample.CANDIDATES).above(0.25)
    fresh = dump(data_dir / "models/yolox_nano.onnx", sample.DIRECTORY, score_cut=0.25)
    np.testing.assert_allclose(fresh.boxes, shipped.boxes, atol=0.5)
