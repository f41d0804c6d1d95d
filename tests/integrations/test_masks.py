"""Masks and oriented boxes in supervision and SAHI, from an exact model of synthetic images."""

import tracemalloc

import cv2
import numpy as np
import pytest
import supervision as sv
from numpy.testing import assert_allclose, assert_array_equal
from sahi.models.base import DetectionModel
from sahi.prediction import ObjectPrediction
from sahi.utils.cv import get_coco_segmentation_from_bool_mask

from mixnms.integrations.sahi import get_sliced_prediction
from mixnms.integrations.supervision import merge_detections, record_tiles


def encode_masks(masks):
    """Instance i sets bit i % 8 of channel i // 8, so that instances can overlap."""
    image = np.zeros((*masks[0].shape, 3), np.uint8)
    for index, mask in enumerate(masks):
        image[mask, index // 8] |= 1 << index % 8
    return image


def decode_masks(image):
    return [
        mask
        for mask in np.unpackbits(image, axis=2, bitorder="little").transpose(2, 0, 1) > 0
        if mask.any()
    ]


def build_detections(masks, confidence=None):
    if not len(masks):
        return sv.Detections.empty()
    return sv.Detections(
        np.float32(sv.mask_to_xyxy(np.array(masks)) + np.array([0, 0, 1, 1])),
        mask=np.array(masks),
        confidence=np.float32(confidence or [0.9] * len(masks)),
        class_id=np.zeros(len(masks), int),
    )


class Segmenter(DetectionModel):
    def load_model(self):
        pass

    def get_polygons(self, mask):
        return get_coco_segmentation_from_bool_mask(mask)

    def perform_inference(self, image):
        self._original_predictions = image

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list, full_shape_list
    ):
        position = {
            "shift_amount": np.ravel(shift_amount_list).tolist(),
            "full_shape": np.ravel(full_shape_list).tolist(),
        }
        polygons = map(self.get_polygons, decode_masks(self._original_predictions))
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(segmentation=o, category_id=0, score=0.9, **position)
                for o in polygons
                if o
            ]
        ]


def run_supervision(masks, overlap, full_image=False, compact=False):
    image, detect_objects = (
        encode_masks(masks),
        record_tiles(lambda tile: build_detections(decode_masks(tile))),
    )
    fragments = sv.InferenceSlicer(
        detect_objects,
        slice_wh=100,
        overlap_wh=overlap,
        overlap_filter=sv.OverlapFilter.KEEP_ALL,
        compact_masks=compact,
    )(image)
    if full_image:
        fragments = sv.Detections.merge([fragments, detect_objects(image)])
    input_masks = np.array(fragments.mask)
    merged = merge_detections(fragments, score_threshold=0.25)
    assert isinstance(merged.mask, sv.CompactMask) == compact
    assert_array_equal(np.array(fragments.mask), input_masks)
    return list(merged.mask)


def predict_sliced(masks, overlap, full_image=False):
    ratios = {"overlap_height_ratio": overlap / 100, "overlap_width_ratio": overlap / 100}
    return get_sliced_prediction(
        encode_masks(masks),
        Segmenter(),
        100,
        100,
        perform_standard_pred=full_image,
        verbose=0,
        **ratios,
    )


def run_sahi(*arguments):
    return [
        actual.mask.bool_mask > 0 for actual in predict_sliced(*arguments).object_prediction_list
    ]


def run_compact_masks(*arguments):
    return run_supervision(*arguments, compact=True)


def draw_line(start, end, shape, thickness=6):
    return cv2.line(np.zeros(shape, np.uint8), start, end, 1, thickness) > 0


def draw_rectangle(left, top, right, bottom, shape):
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


MASK_CASES = {
    "bar": [draw_rectangle(30, 40, 150, 70, (100, 200))],
    "over four tiles": [draw_rectangle(40, 50, 170, 160, (200, 200))],
    "over five in a row": [draw_rectangle(10, 30, 390, 50, (100, 400))],
    "two that cross at a border": [
        draw_line((50, 10), (150, 90), (100, 200)),
        draw_line((50, 90), (150, 20), (100, 200)),
    ],
    "two that run side by side": [
        draw_line((20, 10), (180, 70), (100, 200)),
        draw_line((20, 22), (180, 82), (100, 200)),
    ],
}


@pytest.mark.parametrize("case", MASK_CASES)
@pytest.mark.parametrize(("overlap", "full_image"), [(0, False), (20, False), (20, True)])
@pytest.mark.parametrize("framework", [run_supervision, run_compact_masks, run_sahi])
def test_each_instance_comes_back_once_and_whole(framework, case, overlap, full_image):
    masks = MASK_CASES[case]
    actual = framework(masks, overlap, full_image)
    assert sorted(mask.tobytes() for mask in actual) == sorted(mask.tobytes() for mask in masks)


def draw_ellipses(seed, shape=(260, 340)):
    """Up to ten ellipses at any angle, which neither touch nor overlap."""
    random, masks, occupied = np.random.default_rng(seed), [], np.zeros(shape, np.uint8)
    for x, y, a, b, angle in random.integers(
        [0, 0, 8, 5, 0], [340, 260, 80, 25, 180], (10, 5)
    ).tolist():
        mask = cv2.ellipse(np.zeros(shape, np.uint8), (x, y), (a, b), angle, 0, 360, 1, -1)
        if not (mask & occupied).any():
            masks.append(mask > 0)
            occupied |= cv2.dilate(mask, np.ones((3, 3)))
    return masks


@pytest.mark.parametrize("overlap", [0, 20])
@pytest.mark.parametrize("framework", [run_compact_masks, run_sahi])
def test_random_instances_come_back_once(framework, overlap):
    for masks in map(draw_ellipses, range(6)):
        actual = framework(masks, overlap)
        assert len(actual) == len(masks)
        assert sv.mask_iou_batch(np.array(masks), np.array(actual)).max(axis=1).min() > 0.95


def test_sahis_box_mask_and_export_agree():
    prediction = predict_sliced([draw_rectangle(30, 40, 150, 70, (100, 180))], 20)
    (actual,), (exported,) = prediction.object_prediction_list, prediction.to_coco_predictions(1)
    assert actual.mask.bool_mask.sum() == 3600
    assert_allclose(exported["bbox"], [30, 40, 120, 30], atol=1)
    assert_allclose(exported["bbox"], actual.bbox.to_xywh())


def test_crossing_masks_in_one_box_stay_apart_and_their_duplicates_merge():
    diagonal, antidiagonal = (
        draw_line((10, 10), (90, 90), (100, 100)),
        draw_line((10, 90), (90, 10), (100, 100)),
    )
    masks = [
        diagonal,
        antidiagonal,
        np.roll(diagonal, 1, 0),
        np.roll(antidiagonal, 1, 0),
        diagonal | antidiagonal,
    ]
    detections = build_detections(masks, [0.9, 0.8, 0.7, 0.6, 0.5])
    merged = merge_detections(detections, score_threshold=0.25)
    assert_array_equal(merged.mask, masks[:2])
    assert_array_equal(merged.mask, detections.with_nms(0.5).mask)
    assert merged.confidence.min() > 0.7


@pytest.mark.parametrize("stray_row", [0, 1])
@pytest.mark.parametrize("score_threshold", [0, 0.25])
def test_near_equal_masks_are_one_object_whatever_their_boxes(stray_row, score_threshold):
    masks = [draw_rectangle(10, 10, 90, 210, (220, 300)) for _ in range(2)]
    masks[stray_row][100:103, 170:173] = True
    detections = build_detections(masks, [0.97, 0.95])
    merged, expected = (
        merge_detections(detections, score_threshold=score_threshold),
        detections.with_nms(),
    )
    assert_array_equal(merged.mask, expected.mask)
    assert_allclose(merged.xyxy, expected.xyxy)


def test_near_equal_masks_from_a_tile_and_the_whole_image_are_one_object():
    mask = draw_rectangle(20, 20, 60, 80, (100, 300))
    with_stray_pixels = mask | draw_rectangle(250, 50, 252, 52, mask.shape)
    detections = build_detections([mask, with_stray_pixels], [0.9, 0.8])
    detections["mixnms_tile_offsets"] = [[0, 0, 100, 100], [0, 0, 300, 100]] - detections.xyxy
    assert_array_equal(merge_detections(detections).mask, [mask])


def test_boxes_of_duplicate_masks_are_still_averaged():
    masks = [draw_rectangle(left, 10, left + 80, 90, (100, 100)) for left in (10, 12)]
    assert_allclose(merge_detections(build_detections(masks)).xyxy, [[11, 10, 91, 90]], atol=0.1)


def test_only_masks_of_nearby_boxes_are_decoded(monkeypatch):
    origins = 50 * np.indices((30, 30)).reshape(2, -1).T
    origins = np.vstack([origins, origins[:1] + 1])
    masks = sv.CompactMask.from_crops([np.ones((20, 20), bool)] * 901, origins, (1500, 1500))
    detections = sv.Detections(np.float32(masks.bbox_xyxy), masks, np.full(901, 0.9))
    decoded_rows, crop = [], masks.crop
    monkeypatch.setattr(sv.CompactMask, "crop", lambda _, i: decoded_rows.append(i) or crop(i))
    assert len(merge_detections(detections)) == 900
    assert sorted(decoded_rows) == [0, 900]


def test_empty_masks_leave_it_to_the_boxes():
    detections = build_detections([draw_rectangle(10, 10, 50, 50, (60, 60))] * 2)
    detections.mask[:] = False
    assert len(merge_detections(detections)) == 1


def test_memory_follows_the_masks_own_area():
    side, corners = 20_000, np.arange(200)[:, None] * [90, 90]
    crops = [np.ones((20, 20), bool)] * 400
    masks = sv.CompactMask.from_crops(
        crops, np.vstack([corners, corners + np.array([15, 0])]), (side, side)
    )
    fragments = sv.Detections(
        np.float32(masks.bbox_xyxy + np.array([0, 0, 1, 1])),
        mask=masks,
        confidence=np.full(400, 0.9),
    )
    # Each pair of squares overlaps by 5 pixels, and so do their tiles.
    offsets = np.repeat([[-30, -30, 0, 30], [0, -30, 30, 30]], 200, axis=0)
    fragments.data["mixnms_tile_offsets"] = offsets
    merge_detections(fragments[:2], image_size=(side, side))
    tracemalloc.start()
    merged = merge_detections(fragments, image_size=(side, side))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert merged.mask.area.tolist() == [35 * 20] * 200
    assert peak < side * side / 20


def compute_corners(mask):
    return cv2.boxPoints(cv2.minAreaRect(np.argwhere(mask)[:, ::-1].astype(np.float32)))


class OrientedModel(Segmenter):
    is_obb = True

    def get_polygons(self, mask):
        return [compute_corners(mask).ravel().tolist()]


def run_oriented_sahi(image):
    actual = get_sliced_prediction(
        image, OrientedModel(), 100, 100, perform_standard_pred=False, verbose=0
    )
    return np.reshape([p.mask.segmentation for p in actual.object_prediction_list], (-1, 4, 2))


def run_oriented_supervision(image):
    @record_tiles
    def detect_objects(tile):
        masks = decode_masks(tile)
        actual = build_detections(masks)
        actual.mask, actual["xyxyxyxy"] = (
            None,
            np.reshape(list(map(compute_corners, masks)), (-1, 4, 2)),
        )
        return actual

    keep_all = sv.OverlapFilter.KEEP_ALL
    fragments = sv.InferenceSlicer(
        detect_objects, slice_wh=100, overlap_wh=20, overlap_filter=keep_all
    )(image)
    return merge_detections(fragments, image_size=image.shape[1::-1], score_threshold=0.25)[
        "xyxyxyxy"
    ]


@pytest.mark.filterwarnings("ignore:InferenceSlicer detected oriented")
@pytest.mark.parametrize("framework", [run_oriented_sahi, run_oriented_supervision])
def test_oriented_fragments_become_one_box(framework):
    whole, mask = cv2.boxPoints(((90, 50), (120, 16), 15)), np.zeros((100, 180), np.uint8)
    cv2.fillPoly(mask, [whole.round().astype(int)], 1)
    actual = framework(encode_masks([mask > 0]))
    assert len(actual) == 1
    assert sv.oriented_box_iou_batch(actual, whole[None]) > 0.8
