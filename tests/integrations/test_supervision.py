import numpy as np
import pytest
import supervision as sv
from numpy.testing import assert_allclose, assert_array_equal

from mixnms.integrations.supervision import merge_detections, record_tiles


def build_detections():
    return sv.Detections(
        xyxy=np.float32([[0, 0, 10, 10], [50, 50, 60, 60], [0.5, 0, 10.5, 10], [0, 0, 10, 10]]),
        confidence=np.float32([0.8, 0.5, 0.9, 0.2]),
        class_id=np.array([1, 1, 1, 2]),
        tracker_id=np.array([10, 11, 12, 13]),
        mask=np.tri(4, dtype=bool).reshape(4, 2, 2),
        data={"name": np.array(["a", "b", "c", "d"]), "note": ["w", "x", "y", "z"]},
        metadata={"camera": 7},
    )


def test_no_detections():
    merged = merge_detections(sv.Detections.empty())
    assert merged.xyxy.shape == merged.data["std"].shape == (0, 4)


def test_every_field_follows_its_leader_and_the_input_is_unchanged():
    detections = build_detections()
    merged = merge_detections(detections)
    assert detections == build_detections()
    assert_array_equal(merged.tracker_id, [12, 11, 13])
    assert_array_equal(merged.class_id, [1, 1, 2])
    assert_array_equal(merged.mask, detections.mask[[2, 1, 3]])
    assert_array_equal(merged.data["name"], ["c", "b", "d"])
    assert merged.data["note"] == ["y", "x", "z"]
    assert merged.metadata == {"camera": 7}
    assert 0 < merged.xyxy[0, 0] < 0.5
    assert (merged.data["std"] > 0).all()


@pytest.mark.parametrize(
    ("keywords", "tracker_ids"),
    [
        ({"class_agnostic": True}, [12, 11]),
        ({"score_threshold": 0.3}, [12, 11]),
        ({"score_threshold": 1.0}, []),
        ({"max_detections": 1}, [12]),
    ],
)
def test_options(keywords, tracker_ids):
    assert_array_equal(merge_detections(build_detections(), **keywords).tracker_id, tracker_ids)


def test_classes_are_optional_and_confidence_is_not():
    boxes = build_detections().xyxy
    assert (
        len(merge_detections(sv.Detections(boxes, confidence=build_detections().confidence))) == 2
    )
    with pytest.raises(ValueError, match="confidence is None"):
        merge_detections(sv.Detections(boxes))


@pytest.mark.parametrize("winding", [1, -1])
def test_crossed_oriented_boxes_stay_apart_although_their_hulls_are_equal(winding):
    bar = np.float32([[10, 0], [100, 90], [90, 100], [0, 10]])
    corners = np.stack([bar, bar + 1, bar * [-1, 1] + [100, 0]])[:, ::winding].astype(np.float32)
    hulls = np.hstack([corners.min(1), corners.max(1)])
    merged = merge_detections(
        sv.Detections(hulls, confidence=np.float32([0.9, 0.9, 0.6]), data={"xyxyxyxy": corners})
    )
    assert_allclose(merged.xyxy, [hulls[0] + 0.5, hulls[2]], atol=0.1)
    iou = sv.oriented_box_iou_batch(merged.data["xyxyxyxy"], corners[[0, 2]])
    assert (np.diag(iou) > 0.9).all()


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize(
    "boxes",
    [
        [[300, 200, 40, 80], [302, 201, 41, 80]],
        [[500000, 4649790, 500020, 4649770], [500001, 4649791, 500021, 4649771]],
    ],
    ids=["xywh", "y_up"],
)
def test_a_wrong_box_format_raises(boxes, has_masks):
    masks = np.ones((2, 3, 3), bool) if has_masks else None
    with pytest.raises(ValueError, match=r"xywh.*y points up"):
        merge_detections(sv.Detections(np.array(boxes, float), masks, np.array([0.9, 0.8])))


@pytest.mark.parametrize("has_masks", [False, True])
def test_a_stray_row_is_dropped(has_masks):
    detections = build_detections()
    detections.xyxy[1], detections.mask = np.nan, detections.mask if has_masks else None
    assert_array_equal(merge_detections(detections).tracker_id, [12, 13])


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize(
    ("labels", "options", "rows"),
    [
        (["car", "car", "car", "bus"], {}, [2, 1, 3]),
        (["car", "car", "car", "bus"], {"score_threshold": {"car": 0.7}}, [2, 3]),
        (["car", "car", "car", "bus"], {"class_groups": [["car", "bus"]]}, [2, 1]),
        ([None, None, 0, None], {"class_agnostic": True}, [2, 1]),
    ],
    ids=str,
)
def test_labels_need_not_be_integers(labels, options, rows, has_masks):
    detections = build_detections()
    detections.class_id = np.array(labels)
    detections.mask = sv.xyxy_to_mask(detections.xyxy, (64, 64)) if has_masks else None
    merged = merge_detections(detections, **options)
    assert_array_equal(merged.tracker_id, detections.tracker_id[rows])
    assert merged.class_id.tolist() == [labels[row] for row in rows]


def detect_white_object(image):
    """A detector that reports just the part of the white object that it can see."""
    rows, columns = np.nonzero(image[..., 0])
    if not len(rows):
        return sv.Detections.empty()
    box = np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    return sv.Detections(box, confidence=np.float32([0.9]), class_id=np.array([0]))


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("with_full_image", [False, True])
def test_the_slicers_fragments_become_one_object(batch_size, with_full_image):
    image = np.zeros((100, 340, 3), np.uint8)
    image[30:60, 70:125] = 255  # longer than the tiles' overlap, so that no tile sees it whole
    callback = (
        detect_white_object
        if batch_size == 1
        else lambda tiles: list(map(detect_white_object, tiles))
    )
    fragments = sv.InferenceSlicer(
        record_tiles(callback),
        slice_wh=100,
        overlap_wh=20,
        overlap_filter=sv.OverlapFilter.KEEP_ALL,
        batch_size=batch_size,
    )(image)
    assert len(fragments) == 2
    if with_full_image:
        fragments = sv.Detections.merge([fragments, record_tiles(detect_white_object)(image)])

    merged = merge_detections(fragments, image_size=(340, 100), score_threshold=0.25)
    assert_allclose(merged.xyxy, [[70, 30, 125, 60]], atol=1)
    assert set(merged.data) == {"std"}
    assert merge_detections(fragments, score_threshold=0.25) == merged


def build_image():
    image = np.zeros((100, 340, 3), np.uint8)
    image[30:60, 70:125] = 255
    return image


def run_slicer(callback):
    keep_all = sv.OverlapFilter.KEEP_ALL
    return sv.InferenceSlicer(callback, 100, 20, overlap_filter=keep_all)(build_image())


def test_record_tiles_decorates_a_method_with_other_arguments():
    class Detector:
        @record_tiles
        def detect_objects(self, image, scale=1):
            return detect_white_object(image * scale)

    assert Detector.detect_objects.__name__ == "detect_objects"
    assert len(merge_detections(run_slicer(Detector().detect_objects))) == 1
    assert len(merge_detections(Detector().detect_objects(scale=1, image=build_image()))) == 1


@pytest.mark.parametrize("image_size", [None, (340, 100)])
def test_detections_without_a_recorded_tile_are_from_the_whole_image(image_size):
    fragments = run_slicer(record_tiles(detect_white_object))
    detections = sv.Detections.merge([fragments, detect_white_object(build_image())])
    merged = merge_detections(detections, image_size=image_size, score_threshold=0.25)
    assert_allclose(merged.xyxy, [[70, 30, 125, 60]], atol=1)


def test_concatenation_keeps_std_and_gives_nan_to_rows_without_it():
    detections = build_detections()
    merged = merge_detections(detections)
    concatenated = sv.Detections.merge([merged, detections, sv.Detections.empty()])
    assert_array_equal(concatenated["std"], np.vstack([merged["std"], np.full((4, 4), np.nan)]))
    assert_array_equal(sv.Detections.merge([detections, merged])[4:]["std"], merged["std"])
    assert detections == build_detections()


def test_concatenation_is_otherwise_unchanged():
    detections, other = build_detections(), build_detections()
    assert set(sv.Detections.merge([detections, other]).data) == {"name", "note"}
    other["extra"] = np.zeros((4, 4))
    with pytest.raises(ValueError, match="same keys"):
        sv.Detections.merge([detections, other])


def test_boxes_are_clipped_to_image_size():
    merged = merge_detections(build_detections(), image_size=(55, 58))
    assert_array_equal(merged.xyxy[1], [50, 50, 55, 58])
    assert merged.xyxy.dtype == np.float32


def test_options_may_name_classes():
    detections = build_detections()
    detections["class_name"] = ["car", "car", "car", "bus"]
    merged = merge_detections(detections, score_threshold={"car": 0.7})
    assert (merged.tracker_id.tolist(), merged.class_id.tolist()) == ([12, 13], [1, 2])


def test_the_threshold_of_with_nms_names_its_counterpart():
    with pytest.raises(TypeError, match="is object_iou_threshold"):
        merge_detections(build_detections(), threshold=0.5)
