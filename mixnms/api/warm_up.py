"""`warm_up`: compile before the first request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from mixnms import conversion
from mixnms.api import functions
from mixnms.conversion.call_config import get_call_config
from mixnms.settings import Settings

if TYPE_CHECKING:
    import torch


def warm_up(
    *,
    dense: bool = False,
    tiles: bool = False,
    fuse: bool = False,
    nms: bool = False,
    device: str | torch.device = "cpu",
    dtype: DTypeLike | torch.dtype | None = None,
    box_format: str = "xyxy",
    settings: Settings | None = None,
    **options: object,
) -> None:
    """Compile, or load from the disk cache, the kernels of `merge` and `merge_batch`.

    Args:
        dense, tiles, fuse, nms: Also those of `merge_dense`, `merge(tiles=...)`, `fuse`, and `nms`
            and `batched_nms`.
        device: Of the boxes.
        dtype: Of the boxes. float64, which includes Python lists, has its own kernels, and all
            other dtypes share float32's. By default both are compiled on the CPU.
        box_format, settings, **options: As in `merge`. Rotated boxes and `dim=4` have their own.
    """
    config, is_cpu = get_call_config(settings, options, box_format), str(device) == "cpu"
    dtypes: list[type] = [np.float64 if "float64" in str(dtype) or dtype is float else np.float32]
    if dtype is None and is_cpu:
        dtypes.append(np.float64)
    common: dict[str, Any] = {"box_format": box_format, "settings": config.settings}
    ensemble = config.kernel_config.scorer.ensemble
    names = config.kernel_config.class_table.label_ids
    labels = [next(iter(names))] * 2 if names else None
    for kernel_dtype in dtypes:
        zeros: Any = np.zeros((2, 8), kernel_dtype)
        zeros = zeros if is_cpu else conversion.tensors.to_tensor(zeros, device)
        boxes, scores = zeros[:, : config.box_format.columns], zeros[:, 0] + 0.5
        functions.merge(boxes, scores, labels, **common)
        if dense:
            functions.merge_dense(boxes, scores[:, None], **common)
        if tiles:
            tile_boxes = np.array([[-1, -1, 1, 1], [0, 0, 2, 2]])
            functions.merge(boxes, scores, labels, tiles=tile_boxes, **common)
        if fuse:
            count = len(ensemble.vote) if ensemble else 2
            functions.fuse([boxes] * count, [scores] * count, labels and [labels] * count, **common)
        if nms:
            functions.batched_nms(zeros[:, :4], scores, None, 0.5, backend=config.settings.backend)
