"""The public functions on boxes. Each validates its options, and then runs or is recorded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from mixnms import arrays
from mixnms.api import dense, pipeline
from mixnms.api import fuse as fusion
from mixnms.api import tiles as tiling
from mixnms.arrays import Array, is_traced
from mixnms.conversion.call_config import get_call_config
from mixnms.conversion.inputs import zip_images
from mixnms.conversion.labels import ScoreThreshold
from mixnms.result import Result
from mixnms.settings import Settings


def merge(
    boxes: Array,
    scores: Array,
    labels: Array | Sequence[str] | None = None,
    *,
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
    box_format: str = "xyxy",
    tiles: Array | None = None,
    image_size: tuple[float, float] | None = None,
    settings: Settings | None = None,
    **options: object,
) -> Result[Array]:
    """Merge one image's candidate boxes into objects, as a replacement for NMS.

    Inputs are never changed, and no gradient flows. Of two equal scores, the earlier row leads.

    Args:
        boxes: [N, 4], or [N, 5] or [N, 8] if rotated. A tensor on any device, an array or a table.
        scores: [N] in [0, 1]. Low-scoring candidates inform the result, so keep them.
        labels: [N] integers or strings. Only boxes of one label merge.
        score_threshold: Outputs whose new score is below this are left out. It may be a mapping
            from label to threshold, with 0 for other labels, or a sequence indexed by label.
        max_detections: The maximum number of outputs. The highest scores are kept.
        box_format: "xyxy", "xywh", "cxcywh", "cxcywhr" (counter-clockwise degrees, as in
            torchvision) or "xyxyxyxy" (the corners in order).
        tiles: [N, 4] xyxy, the tile of the image that each box was detected in. Boxes that a
            tile's border truncated join the whole object, or each other.
        image_size: (width, height), for tiles that extend beyond the image into padding.
        settings: A `Settings`.
        **options: Fields of `Settings`, which override `settings`.

    Raises:
        ValueError: For a row that is not finite (unless `on_invalid="drop"`), for many inverted
            boxes, for scores that are not on a scale of 0 to 1, or for shapes that disagree.
    """
    if type(boxes) is not ndarray and is_traced(boxes):
        from mixnms.api import tracing

        return tracing.record_merge(
            (boxes, scores, labels),
            tiles,
            settings,
            options,
            score_threshold=score_threshold,
            max_detections=max_detections,
            box_format=box_format,
            image_size=image_size,
        )
    config = get_call_config(settings, options, box_format, score_threshold, max_detections)
    if tiles is None and image_size is None:
        return pipeline.merge_image(boxes, scores, labels, config)
    return tiling.merge_tiles(boxes, scores, labels, tiles, image_size, config)


def merge_batch(
    boxes_list: Sequence[Array],
    scores_list: Sequence[Array],
    labels_list: Sequence[Array | Sequence[str]] | None = None,
    *,
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
    box_format: str = "xyxy",
    settings: Settings | None = None,
    **options: object,
) -> list[Result[Array]]:
    """`merge` for each of several images, in one pass. Images never affect each other.

    On the CPU it uses `torch.get_num_threads()` threads, or all cores if Torch is not imported.
    """
    images = zip_images(boxes_list, scores_list, labels_list)
    if images and is_traced(images[0][0]):
        from mixnms.api import tracing

        limits = {"score_threshold": score_threshold, "max_detections": max_detections}
        return [
            tracing.record_merge(image, None, settings, options, box_format=box_format, **limits)
            for image in images
        ]
    config = get_call_config(settings, options, box_format, score_threshold, max_detections)
    return pipeline.merge_images(images, config) if images else []


def merge_dense(
    boxes: Array,
    class_scores: Array,
    *,
    candidate_threshold: float = 0.001,
    max_candidates: int | None = 30_000,
    multi_label: bool = True,
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
    box_format: str = "xyxy",
    settings: Settings | None = None,
    **options: object,
) -> Any:
    """Select the candidates from a head's output and `merge` them.

    A batch gives a list with a `Result` for each image, and one unbatched image gives its `Result`.
    There `keep` is the anchor, the label is the column of `class_scores`, and `assignment` is None.
    Transposed views, as of a [B, 4 + C, A] head, are read without a copy.

    Args:
        boxes: [B, A, 4] or [A, 4], with 5 or 8 columns if rotated.
        class_scores: [B, A, C] or [A, C], in [0, 1].
        candidate_threshold: Only scores above this are candidates.
        max_candidates: The maximum number of candidates in an image. The highest scores are kept.
        multi_label: False makes only an anchor's best class a candidate.
        score_threshold, max_detections, box_format, settings, **options: As in `merge`.
    """
    if is_traced(boxes):
        from mixnms.api import tracing

        return tracing.record_merge_dense(
            boxes,
            class_scores,
            settings,
            options,
            candidate_threshold=candidate_threshold,
            max_candidates=max_candidates,
            multi_label=multi_label,
            score_threshold=score_threshold,
            max_detections=max_detections,
            box_format=box_format,
        )
    config = get_call_config(settings, options, box_format, score_threshold, max_detections)
    selection = dense.read_selection(candidate_threshold, max_candidates, multi_label)
    results = dense.merge_heads(boxes, class_scores, selection, config)
    ndim = getattr(class_scores, "ndim", None) or np.ndim(class_scores)  # the latter is slower
    return results[0] if ndim == 2 else results


def fuse(
    boxes_list: Sequence[Array],
    scores_list: Sequence[Array],
    labels_list: Sequence[Array | Sequence[str]] | None = None,
    weights: Sequence[float] | None = None,
    *,
    classes: fusion.SourceClasses | None = None,
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
    box_format: str = "xyxy",
    settings: Settings | None = None,
    **options: object,
) -> Result[Array]:
    """Merge the detections of several sources in one image, before or after their own NMS.

    A score is the weighted mean over the sources that predict the class, so a source without a box
    there votes 0. `keep` and `assignment` index the concatenation of the sources.

    Args:
        boxes_list, scores_list, labels_list: One entry for each source, as `merge` takes them,
            all in the same coordinates and with the same labels.
        weights: One for each source, above 0. Only their ratios matter.
        classes: For each source, the labels that it can predict, or None for all. By default every
            source predicts all.
        score_threshold, max_detections, box_format, settings, **options: As in `merge`. A scorer
            that was fitted for an ensemble expects its sources in the same order.
    """
    sources = zip_images(boxes_list, scores_list, labels_list)
    if not sources:
        raise ValueError("fuse needs at least one source, got empty lists")
    if is_traced(sources[0][0]):
        from mixnms.api import tracing

        return tracing.record_fuse(
            sources,
            settings,
            options,
            weights=weights,
            classes=classes and [None if labels is None else list(labels) for labels in classes],
            score_threshold=score_threshold,
            max_detections=max_detections,
            box_format=box_format,
        )
    config = get_call_config(settings, options, box_format, score_threshold, max_detections)
    return fusion.fuse_sources(sources, weights, classes, config)


def nms(boxes: Array, scores: Array, iou_threshold: float, **options: str) -> Array:
    """Exactly the indices of `torchvision.ops.nms`, computed faster.

    Args:
        boxes: [N, 4] xyxy.
        scores: [N] on any scale.
        iou_threshold: A box is suppressed if its IoU with a higher-scoring kept box is above this.
        **options: `backend` and `on_invalid`, as in `Settings`.

    Returns:
        int64 indices of the kept boxes by descending score, with ties in the order of the input.
    """
    return batched_nms(boxes, scores, None, iou_threshold, **options)


def batched_nms(
    boxes: Array, scores: Array, idxs: Array | None, iou_threshold: float, **options: object
) -> Array:
    """`nms` within each category of `idxs`: the indices of torchvision's per-class path.

    Its other path offsets each class's boxes, which rounds them and lets classes collide at
    negative coordinates. That behaviour is not reproduced.
    """
    if options and (unknown := options.keys() - {"backend", "on_invalid"}):
        raise TypeError(f"unknown option {min(unknown)!r}; the options are backend, on_invalid")
    if scores is None and not len(boxes):  # torchvision reads no other argument then
        return arrays.make_range(0, boxes)
    if is_traced(boxes):
        from mixnms.api import tracing

        return tracing.record_nms((boxes, scores, idxs), iou_threshold, options)
    return pipeline.suppress_image(
        boxes, scores, idxs, iou_threshold, get_call_config(None, options)
    )
