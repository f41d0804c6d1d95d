"""Every tracker of the installed Ultralytics, on an attached model."""

import cv2
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from ultralytics.utils import DEFAULT_CFG, ROOT, YAML

import mixnms
from tests.integrations.yolo_support import (
    ARCHITECTURES,
    NO_MERGING,
    NO_SUPPRESSION,
    PEOPLE_IMAGE_PATH,
    build_head,
    get_rows,
    is_merged,
    raise_on_warning,
    replace_output,
)
from tests.support.random_models import IMAGE_PATH

pytestmark = raise_on_warning

CONFIGS = {path.name: YAML.load(path) for path in sorted(ROOT.glob("cfg/trackers/*.yaml"))}
needs_tracktrack = pytest.mark.skipif("tracktrack.yaml" not in CONFIGS, reason="no TrackTrack")
TRACKERS = [
    name if name == DEFAULT_CFG.tracker else pytest.param(name, marks=pytest.mark.slow)
    for name in CONFIGS
]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """Eight frames that pan across four people and a bus."""
    path = tmp_path_factory.mktemp("video") / "people.avi"
    image = cv2.resize(cv2.imread(str(PEOPLE_IMAGE_PATH)), (324, 432))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 30, (308, 432))
    for offset in range(0, 16, 2):
        writer.write(image[:, offset : offset + 308].copy())
    writer.release()
    return path


@pytest.mark.parametrize("tracker", TRACKERS)
def test_tracks_obey_the_threshold_and_have_their_own_std(load_trained_yolo, video_path, tracker):
    model = mixnms.attach(load_trained_yolo(), score_threshold=0.7)
    detections = model.predict(video_path, imgsz=256)
    tracks = model.track(video_path, imgsz=256, tracker=tracker)
    assert tracks[-1].boxes.is_track
    assert len(tracks[-1]) >= 2
    for tracked, detected in zip(tracks, detections, strict=True):
        assert (tracked.boxes.conf >= 0.7).all()
        nearest = torch.cdist(tracked.boxes.xyxy, detected.boxes.xyxy).argmin(1)
        assert_close(tracked.std, detected.std[nearest], atol=0, rtol=0.05)


def test_tracking_one_image_and_selected_classes(load_trained_yolo, video_path):
    model = mixnms.attach(load_trained_yolo())
    assert is_merged(model.track(PEOPLE_IMAGE_PATH, imgsz=256)[0])
    result = model.track(video_path, imgsz=256, classes=[0], max_det=2)[-1]
    assert is_merged(result)
    assert result.boxes.cls.tolist() == [0, 0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_default_tracker_with_each_task(load_yolo, architecture):
    model = load_yolo(architecture)
    for branch in model.model.model[-1].cv3:
        branch[-1].bias.data += 2  # confident boxes, which start tracks
    mixnms.attach(model)
    for _ in range(4):
        (result,) = model.track(IMAGE_PATH, imgsz=128, max_det=5, persist=True)
    assert is_merged(result)
    assert get_rows(result).shape[1] == 7 + (model.task == "obb")  # with a track id


@pytest.mark.slow
@pytest.mark.parametrize("tracker", [name for name in CONFIGS if "with_reid" in CONFIGS[name]])
def test_trackers_get_the_appearance_features_of_the_leaders(load_yolo, tracker, tmp_path):
    config_path = tmp_path / tracker
    YAML.save(config_path, CONFIGS[tracker] | {"with_reid": True, "model": "auto"})

    def get_features(model, **kwargs):
        features = []
        model.add_callback(
            "on_predict_postprocess_end", lambda p: features.append(p.results[0].feats)
        )
        model.track(IMAGE_PATH, imgsz=128, conf=0.3, max_det=20, tracker=config_path, **kwargs)
        return features[0]

    expected = get_features(load_yolo("yolov8n"), **NO_SUPPRESSION)
    assert len(expected) > 0
    actual = get_features(mixnms.attach(load_yolo("yolov8n"), **NO_MERGING))
    assert_close(actual, expected, atol=1e-3, rtol=0)


@needs_tracktrack
@pytest.mark.parametrize(("threshold", "track_count"), [(0.1, 2), (0.89, 1)])
def test_rows_that_tracktrack_recovers_obey_the_threshold_and_have_their_own_std(
    load_yolo, threshold, track_count
):
    head = build_head([30, 60, 50, 100, 0.95, 0, 0], [50, 60, 44, 100, 0.92, 0, 0])
    model = replace_output(load_yolo("yolov8n"), head)
    mixnms.attach(model, score_threshold=threshold, alternatives=False)
    image = np.zeros((128, 128, 3), np.uint8)
    for x in 50, 50, 50, 49, 48, 47, 46, 45, 44, 43, 42:  # behind the first object, to IoU 0.59
        head[0, 0, 1], head[0, 4, 1] = x, 0.92 if x > 45 else 0.85
        (result,) = model.track(image, imgsz=128, tracker="tracktrack.yaml", persist=True)
    (merged,), (loosely_merged,) = (model(image, imgsz=128, iou=iou) for iou in (0.5, 0.95))
    assert (len(merged), len(result)) == (1, track_count)
    assert_close(result.std, torch.cat([merged.std, loosely_merged.std[1:]]))


@pytest.mark.slow
@needs_tracktrack
def test_attach_and_detach_work_under_a_tracker_that_wraps_postprocess(load_yolo):
    model, has_std = load_yolo("yolov8n"), []
    for change in (mixnms.detach, mixnms.attach, mixnms.detach):
        change(model)
        for persist in (True, False):
            results = model.track(IMAGE_PATH, imgsz=128, tracker="tracktrack.yaml", persist=persist)
            has_std.append(hasattr(results[0], "std"))
    assert has_std == [False, False, True, True, False, False]
