"""Backends: the loops and the memory layout around `mixnms.formulas`.

Each subpackage has a `create_backend(config: KernelConfig) -> Backend`, and is imported on first
access. `numba` takes and returns NumPy arrays, and the others contiguous tensors.
"""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol

import numpy as np

from mixnms.arrays import Array
from mixnms.backends.fork_lock import FORK_LOCK

if TYPE_CHECKING:
    from mixnms.backends import numba as numba
    from mixnms.backends import torch as torch
    from mixnms.backends import triton as triton
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in BACKEND_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with FORK_LOCK:
            return import_module(f"{__name__}.{name}")


BACKEND_NAMES = "numba", "torch", "triton"


class InvalidRowsError(Exception):
    """A backend read an invalid row. `conversion.validation` finds it and reports the cause."""


class CapacityError(Exception):
    """An image has more rows than the largest workspace of the Triton backend."""


@dataclass(slots=True)
class Batch(Generic[Array]):
    """The N candidates of one or more images, concatenated."""

    boxes: Array
    """[N, F] float32 or float64, in `KernelConfig.box_encoding`."""
    scores: Array
    """[N] in the same dtype."""
    labels: Array
    """[N] int64."""
    offsets: list[int] | None = None
    """Image m has rows offsets[m]:offsets[m + 1]. None means a single image."""
    tiles: np.ndarray | None = None
    """[N, 4] in the same dtype, for `merge(tiles=)`. Backends ignore it."""


@dataclass(slots=True)
class BackendOutput(Generic[Array]):
    """The fields of each image's `Result`, concatenated in the order of the images.

    `keep` indexes the rows of the batch, and `assignment` the outputs of the row's own image.
    """

    boxes: Array
    scores: Array
    labels: Array
    keep: Array
    assignment: Array | None
    std: Array
    counts: list[int]
    """Each image's number of outputs."""


class CandidateSelection(NamedTuple):
    """The arguments of `merge_dense` that select a head's candidates."""

    threshold: float
    max_candidates: int
    multi_label: bool


class Backend(Protocol):
    """Both methods raise `InvalidRowsError` for an invalid box or score."""

    def merge(self, batch: Batch[Array]) -> BackendOutput[Array]:
        """Reduce, score and calibrate, then apply the score thresholds and `max_detections`."""

    def suppress(self, batch: Batch[Array], iou_threshold: float) -> Array:
        """The rows that NMS keeps of one image's xyxy boxes, by descending score."""
