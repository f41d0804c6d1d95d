import shutil

import cv2
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.ops import box_iou
from typer.testing import CliRunner

from mixnms import merge, sample
from mixnms.cli import app
from mixnms.detectors import dump, find_photos, load_detector
from mixnms.evaluation import Annotations, Candidates, evaluate
from mixnms.evaluation.files.geometry import compute_corners
from tests.support.random_models import IMAGE_PATH, cache_random_weights, save_random_yolo


class OversizedBoxDetector:
    """Returns a box that exceeds the image, three times."""

    class_names = None

    def __call__(self, image, score_threshold):
        boxes = torch.tensor([[-5.0, -5, image.width + 5, image.height + 5]] * 3)
        return boxes, torch.tensor([0.2, 0.9, 0.5]), torch.tensor([1, 2, 3])


def run_dump(*arguments):
    return CliRunner().invoke(app, ["dump", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        ("yolox_nano.onnx", "yolox_nano.npz"),
        ("yolov8n_int8.tflite", "yolov8n.npz"),
    ],
)
@pytest.mark.slow
def test_real_detectors_give_the_reference_candidates(data_dir, tmp_path, model, reference):
    for path in find_photos(data_dir / "coco/images")[:4]:
        shutil.copy(path, tmp_path)
    run_dump(data_dir / "models" / model, tmp_path, "-o", tmp_path / "out.npz")
    candidates = Candidates.load(tmp_path / "out.npz")
    assert candidates.score_cut == 0.001
    assert candidates.file_names[0] == "000000000632.jpg"
    assert next(iter(candidates.class_names.values())) == "person"

    expected = Candidates.load(data_dir / "coco/candidates" / reference).select(
        candidates.image_ids
    )
    coco_ids = list(load_detector(data_dir / "models/yolox_nano.onnx").class_names)
    coco_id_of = dict(zip(candidates.class_names, coco_ids, strict=True))
    is_matched = []
    for actual, reference_boxes in zip(candidates, expected.above(0.3), strict=True):
        labels = np.array([coco_id_of[label] for label in actual.labels])
        same = (
            box_iou(torch.tensor(reference_boxes.boxes), torch.tensor(actual.boxes)).numpy() > 0.9
        )
        same &= (reference_boxes.labels[:, None] == labels) & (
            abs(reference_boxes.scores[:, None] - actual.scores) < 0.1
        )
        is_matched.extend(same.any(axis=1))
    assert np.mean(is_matched) > 0.95


@pytest.mark.slow
def test_a_yolov5_export_is_as_accurate_as_the_reference_candidates(data_dir):
    """The reference's boxes are not this export's, so only the AP is comparable."""
    actual = dump(data_dir / "models/yolov5n_float16.onnx", data_dir / "coco/images")
    reference = Candidates.load(data_dir / "coco/candidates/yolov5n.npz").select(actual.image_ids)
    coco_ids = np.array(list(load_detector(data_dir / "models/yolox_nano.onnx").class_names))

    def compute_ap(candidates, label_map):
        results = [
            merge(image.boxes, image.scores, label_map[image.labels]) for image in candidates
        ]
        fields = zip(*((row.boxes, row.scores, row.labels) for row in results), strict=True)
        detections = Candidates.from_images(*fields, candidates.image_ids)
        return evaluate(detections, Annotations.from_coco(data_dir / "coco/instances.json")).ap

    assert compute_ap(actual, coco_ids) > compute_ap(reference, np.arange(91)) - 1 > 30


@pytest.mark.slow
def test_a_torchvision_detector_by_name(tmp_path, monkeypatch):
    name = "ssdlite320_mobilenet_v3_large"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cache_random_weights(name)
    shutil.copy(IMAGE_PATH, tmp_path)
    (image,) = candidates = dump(name, tmp_path, max_candidates=5000)
    assert (len(image.scores), candidates.class_names[90]) == (5000, "toothbrush")
    kept = torchvision.ops.batched_nms(
        *map(torch.tensor, (image.boxes, image.scores, image.labels)), 0.55
    )
    assert len(kept) < 5000


def test_an_ultralytics_checkpoint(tmp_path):
    candidates = dump(
        save_random_yolo("yolov8n", tmp_path / "m.pt"), sample.DIRECTORY, score_cut=0.3
    )
    assert candidates.image_ids.tolist() == ["astronaut", "cat", "coffee"]
    assert candidates.scores.min() > 0.3


@pytest.mark.parametrize(
    "name", ["yolov8n-obb", "yolov8n-seg", "yolov8n-pose", "yolo26n", "yolo26n-obb"]
)
@pytest.mark.slow
def test_every_box_that_ultralytics_predicts_is_a_candidate(tmp_path, name):
    from ultralytics import YOLO

    model = save_random_yolo(name, tmp_path / "m.pt")
    (actual,) = dump(
        model, sample.DIRECTORY, file_names=[IMAGE_PATH.name], score_cut=0.1, max_candidates=10**5
    )
    (stock,) = YOLO(model).predict(Image.open(IMAGE_PATH), conf=0.1, max_det=5, verbose=False)
    reference_boxes = stock.obb if "obb" in name else stock.boxes
    assert len(reference_boxes)
    corners = (
        reference_boxes.xyxyxyxy.numpy()
        if "obb" in name
        else compute_corners(reference_boxes.xyxy.numpy())
    )
    for box, score, label in zip(
        corners, reference_boxes.conf.tolist(), reference_boxes.cls.tolist(), strict=True
    ):
        same = np.isclose(actual.scores, score) & (actual.labels == label)
        distances = np.abs(compute_corners(actual.boxes[same])[:, :, None] - box).sum(axis=3)
        assert distances.min(axis=1).max(axis=1).min() < 0.1


@pytest.mark.slow
def test_an_nms_free_export_gives_its_boxes_and_one_with_nms_is_refused(tmp_path):
    from ultralytics import YOLO

    def export_model(architecture, **options):
        model = YOLO(save_random_yolo(architecture, tmp_path / f"{architecture}.pt"))
        return model.export(format="torchscript", imgsz=128, verbose=False, **options)

    nms_free = export_model("yolov10n", nms=False)
    (actual,) = dump(nms_free, sample.DIRECTORY, file_names=[IMAGE_PATH.name], score_cut=0.1)
    (stock,) = YOLO(nms_free).predict(Image.open(IMAGE_PATH), conf=0.1, verbose=False)
    assert len(stock)
    rows = np.column_stack([actual.boxes, actual.scores, actual.labels])
    np.testing.assert_allclose(rows, stock.boxes.data, atol=1e-3)
    with pytest.raises(ValueError, match="without nms=True"):
        dump(export_model("yolov8n", nms=True), sample.DIRECTORY)


@pytest.mark.slow
def test_rt_detr_is_refused(tmp_path):
    """Its boxes are normalized to a stretched image, and would pass for tiny ones."""
    from ultralytics import RTDETR

    RTDETR("yolov8n-rtdetr.yaml").save(tmp_path / "best.pt")
    with pytest.raises(ValueError, match="is an RT-DETR"):
        dump(tmp_path / "best.pt", sample.DIRECTORY)


def test_yolox_resizes_as_its_makers_do(data_dir):
    image = Image.open(IMAGE_PATH).resize((640, 427))
    scale = 416 / 640
    expected = np.full((416, 416, 3), 114)
    resized = cv2.resize(np.array(image)[..., ::-1], (int(640 * scale), int(427 * scale)))
    expected[: len(resized)] = resized
    batch = load_detector(data_dir / "models/yolox_nano.onnx").preprocess(image)[0]
    assert np.abs(batch[0].permute(1, 2, 0).numpy() - expected).max() <= 1


def test_images_as_people_save_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "café 1.JPG", exif=exif)
    Image.new("L", (30, 20)).save(tmp_path / "grey.png")
    for name in ("._grey.png", "notes.txt"):
        (tmp_path / name).write_text("not a image")
    candidates = dump(OversizedBoxDetector(), tmp_path, max_candidates=2)
    assert candidates.file_names == ["café 1.JPG", "grey.png"]
    assert candidates.boxes[::2].tolist() == [[0, 0, 20, 30], [0, 0, 30, 20]]
    assert candidates.labels.tolist() == [2, 3, 2, 3]


@pytest.mark.parametrize(
    ("files", "detector", "keywords", "message"),
    [
        ([], OversizedBoxDetector(), {}, "contains no images"),
        (["broken.jpg"], OversizedBoxDetector(), {}, "broken.jpg"),
        (["a.jpg"], "retinanet", {}, "retinanet_resnet50_fpn"),
        (["a.jpg", "broken.onnx"], "broken.onnx", {}, "broken.onnx"),
        (["a.jpg", "broken.pt"], "broken.pt", {}, "broken.pt: Ultralytics cannot load it"),
        (["a.jpg"], OversizedBoxDetector(), {"score_cut": 25}, "score_cut"),
        (["a.jpg"], OversizedBoxDetector(), {"max_candidates": 0}, "max_candidates"),
    ],
)
def test_invalid_arguments_are_named(tmp_path, monkeypatch, files, detector, keywords, message):
    monkeypatch.chdir(tmp_path)
    for name in files:
        (tmp_path / name).write_bytes(IMAGE_PATH.read_bytes()[: 2000 if "broken" in name else None])
    with pytest.raises(ValueError, match=message):
        dump(detector, tmp_path, **keywords)


def test_the_output_never_replaces_an_input(tmp_path):
    image = shutil.copy(IMAGE_PATH, tmp_path)
    with pytest.raises(ValueError, match="also an input"):
        run_dump("model.onnx", tmp_path, "-o", image)


def test_equal_stems_keep_their_suffixes(tmp_path):
    for name in "1.jpg", "01.jpg", "1.png":
        shutil.copy(IMAGE_PATH, tmp_path / name)
    assert sorted(dump(OversizedBoxDetector(), tmp_path).image_ids) == ["01.jpg", "1.jpg", "1.png"]
