import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from mixnms.evaluation import Annotations, Candidates, evaluate, load_results
from mixnms.evaluation.baselines import ScoredBoxes, compute_nms_indices
from mixnms.evaluation.files.geometry import compute_corners, compute_extents, from_corners
from mixnms.evaluation.metrics.matching import match_detections
from mixnms.evaluation.metrics.overlap import compute_polygon_iou
from mixnms.evaluation.metrics.resampling import WeightedAp


def rotate_boxes(boxes, degrees=30.0):
    """xyxy boxes after the image is rotated about (250, 250), which changes no IoU."""
    matrix = cv2.getRotationMatrix2D((250, 250), degrees, 1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    return np.column_stack([centres, boxes[:, 2:] - boxes[:, :2], np.full(len(boxes), degrees)])


@pytest.fixture
def rotated(work_directory, coco, ground_truth, candidates):
    """The rotated candidates, also in rotated.npz, with their annotations in rotated.json."""
    for row, box in zip(coco["annotations"], rotate_boxes(ground_truth.boxes), strict=True):
        row["bbox"] = box.tolist()
    (work_directory / "rotated.json").write_text(json.dumps(coco))
    candidates = replace(candidates, boxes=rotate_boxes(candidates.boxes))
    candidates.save("rotated.npz")
    return candidates


@pytest.mark.parametrize("evaluator", ["hotcoco", "pycocotools"])
def test_a_rotated_image_scores_as_the_axis_aligned_one(
    rotated, candidates, ground_truth, evaluator
):
    expected = evaluate(candidates, ground_truth)
    actual = evaluate("rotated.npz", Annotations.load("rotated.json"), evaluator=evaluator)
    assert actual.coco == pytest.approx(expected.coco, abs=0.01)
    assert actual.at_thresholds == expected.at_thresholds
    assert actual.crowded_ap == pytest.approx(expected.crowded_ap, abs=0.01)


@pytest.mark.parametrize("threshold", [0.3, 0.7])
def test_rotated_nms_keeps_what_torchvision_keeps_of_the_axis_aligned_boxes(candidates, threshold):
    for image in candidates:
        axis_aligned = ScoredBoxes(image.boxes, image.scores, image.labels)
        actual = compute_nms_indices(
            axis_aligned._replace(boxes=rotate_boxes(image.boxes)), threshold
        )
        np.testing.assert_array_equal(actual, compute_nms_indices(axis_aligned, threshold))


def test_corners_and_iou_match_opencv():
    random = np.random.default_rng(0)
    boxes, others = random.uniform([0, 0, 5, 5, -180], [20, 20, 60, 60, 180], (2, 50, 5))
    corners = compute_corners(boxes)
    expected = [cv2.boxPoints(((x, y), (w, h), -angle)) for x, y, w, h, angle in boxes]
    np.testing.assert_allclose(corners, np.roll(expected, -1, axis=1), atol=1e-4)
    np.testing.assert_allclose(compute_polygon_iou(from_corners(corners), boxes), 1, atol=1e-6)
    for box, other, actual in zip(boxes, others, compute_polygon_iou(boxes, others), strict=True):
        intersection, _ = cv2.intersectConvexConvex(
            *compute_corners(np.array([box, other])).astype("f")
        )
        union = box[2] * box[3] + other[2] * other[3] - intersection
        assert actual == pytest.approx(intersection / union, abs=1e-4)
    assert compute_polygon_iou(boxes * [1, 1, 0, 1, 1], boxes).tolist() == [0] * 50


def test_yolo_obb_labels_serve_rotated_and_axis_aligned_detectors(rotated, work_directory):
    ground_truth = Annotations.load("rotated.json")
    ground_truth = replace(ground_truth, crowd=np.zeros_like(ground_truth.crowd))
    (work_directory / "data.yaml").write_text(
        "val: .\nnames: {1: person, 3: traffic light, 7: dog}"
    )
    for image_id, name in zip(ground_truth.image_ids, ground_truth.file_names, strict=True):
        image = ground_truth.select([image_id])
        Image.new("L", (640, 480)).save(name)
        corners = (compute_corners(image.boxes) / [640, 480]).reshape(-1, 8)
        np.savetxt(name.replace("png", "txt"), np.column_stack([image.labels, corners]))
    yolo, rotated = (
        Annotations.load("data.yaml"),
        replace(rotated, file_names=ground_truth.file_names),
    )
    assert evaluate(rotated, yolo).ap == pytest.approx(evaluate(rotated, ground_truth).ap, abs=0.01)
    axis_aligned, axis_aligned_annotations = (
        replace(rows, boxes=compute_extents(rows.boxes)) for rows in (rotated, ground_truth)
    )
    assert evaluate(axis_aligned, yolo).ap == pytest.approx(
        evaluate(axis_aligned, axis_aligned_annotations).ap, abs=0.01
    )


@pytest.mark.slow
def test_the_commands_take_rotated_boxes(rotated, write_config, run_command, work_directory):
    methods = [{"use": "nms", "options": {"iou_threshold": 0.5}}, {"use": "mixnms"}]
    config = write_config(
        annotations="rotated.json", detectors={"a": "rotated.npz"}, methods=methods
    )
    run_command("ablate", config)
    _, actual = json.loads((work_directory / "results/config/results.json").read_text())["results"]
    run_command("merge", "rotated.npz", "-o", "merged.json")
    assert load_results("merged.json").box_format == "cxcywhr"
    assert evaluate("merged.json", Annotations.load("rotated.json")).ap == pytest.approx(
        actual["AP"]
    )
    assert actual["gain"] > 0


@pytest.mark.parametrize(
    ("annotations", "file", "method", "cause"),
    [
        ("truth.json", "rotated.npz", "nms", "its boxes are rotated"),
        ("rotated.json", "a.npz", "nms", "its boxes are axis-aligned"),
        ("rotated.json", "rotated.npz", "nms_voting", "is for "),
    ],
)
def test_mixed_box_types_are_rejected(
    rotated, write_config, run_command, annotations, file, method, cause
):
    config = write_config(annotations=annotations, detectors={"a": file}, methods=[{"use": method}])
    assert cause in run_command("eval", config, fails=True)


@pytest.mark.slow
def test_real_solar_panels_give_the_published_ap(data_dir):
    """That figure is after OpenCV's NMS, which also drops any box that lies inside a better one."""
    candidates = Candidates.load(data_dir / "scenes/solar.npz")
    ground_truth = Annotations.load(data_dir / "scenes/solar.json")

    def run_opencv(image, threshold):
        boxes = [((x, y), (w, h), -angle) for x, y, w, h, angle in image.boxes.tolist()]
        return np.array(cv2.dnn.NMSBoxesRotated(boxes, image.scores.tolist(), 0, threshold))

    images = [ScoredBoxes(image.boxes, image.scores, image.labels) for image in candidates]
    for nms, expected in [(run_opencv, 42.73), (compute_nms_indices, 42.79)]:
        kept = [image.take(nms(image, 0.7)) for image in images]
        detections = Candidates.from_images(*zip(*kept, strict=True), candidates.image_ids)
        assert round(evaluate(detections, ground_truth, max_detections=300).ap, 2) == expected


def test_matching_agrees_with_hotcocos_on_real_rotated_boxes(data_dir):
    detections = Candidates.load(data_dir / "scenes/solar.npz").best(100)
    ground_truth = Annotations.load(data_dir / "scenes/solar.json").select(detections.image_ids)
    actual = WeightedAp(detections, ground_truth, match_detections(detections, ground_truth))(
        np.ones(len(ground_truth))
    )
    assert actual == pytest.approx(evaluate(detections, ground_truth).ap)
