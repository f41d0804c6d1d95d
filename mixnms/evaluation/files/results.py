"""COCO results JSON: a list of `{"image_id", "category_id", "bbox", "score"}`."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from mixnms.evaluation.files.access import prefix_errors, read_json
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.geometry import Bbox, from_bboxes, to_bboxes
from mixnms.evaluation.files.image_index import (
    ImageId,
    compute_image_indices,
    find_images,
    group_by_image,
    normalize_image_id,
)
from mixnms.saving import PathLike, write_atomically


class _CocoResult(msgspec.Struct, gc=False):
    image_id: ImageId
    category_id: int
    bbox: Bbox
    score: float


def is_results_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".json"


def load_boxes(path: PathLike) -> Candidates:
    """Read COCO results if the name ends in `.json`, and a candidates file otherwise."""
    return load_results(path) if is_results_file(path) else Candidates.load(path)


def load_results(path: PathLike) -> Candidates:
    """Read COCO results. Images come in order of first mention; those without boxes are absent."""
    with prefix_errors(path, OverflowError):
        results = read_json(path, list[_CocoResult])
        row_ids = [result.image_id for result in results]
        image_ids = list(
            {normalize_image_id(image_id): image_id for image_id in dict.fromkeys(row_ids)}.values()
        )
        order, offsets = group_by_image(find_images(row_ids, image_ids), len(image_ids))
        return Candidates(
            boxes=from_bboxes([result.bbox for result in results])[order],
            scores=np.array([result.score for result in results])[order],
            labels=np.array([result.category_id for result in results], np.int64)[order],
            image_ids=np.array(image_ids, object),
            offsets=offsets,
        )


def save_results(detections: Candidates, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Write COCO results, atomically and never over one of `inputs`."""
    results = map(
        _CocoResult,
        detections.image_ids[compute_image_indices(detections.offsets)].tolist(),
        detections.labels.tolist(),
        to_bboxes(detections.boxes).round(6).tolist(),
        detections.scores.astype(np.float64).round(9).tolist(),
    )
    with write_atomically(path, inputs) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(list(results)))
