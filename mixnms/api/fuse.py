"""`fuse`: several models, or several augmentations, on one image.

Each source is merged and scored alone. Then their hypotheses are matched by overlap, at most one
of each source to a fused box, on the host for every backend.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

from mixnms import arrays, backends
from mixnms.api.pipeline import filter_outputs
from mixnms.arrays import Array
from mixnms.backends import BackendOutput, Batch
from mixnms.checks import Label, check_label, check_number
from mixnms.class_table import ClassTable
from mixnms.conversion.box_formats import decode_boxes, encode_boxes
from mixnms.conversion.call_config import CallConfig
from mixnms.conversion.inputs import ImageInputs, InputSpec, UserInput, read_images
from mixnms.conversion.labels import encode_labels
from mixnms.conversion.outputs import build_result
from mixnms.conversion.validation import run_validated
from mixnms.formulas import TINY
from mixnms.result import Result
from mixnms.scorer import Ensemble

if TYPE_CHECKING:
    from mixnms.backends.numba.fusing import FusedBoxes

SourceClasses = Sequence[Iterable[Label] | None]


class Weighting(NamedTuple):
    """How S sources count."""

    calibration: ndarray | None
    """[2, S] the scale and shift of each one's logits."""
    votes: ndarray
    boxes: ndarray
    """[S] weights in the score and in the box."""
    labels: ndarray
    """[L] ascending: the labels of the inputs. Without `classes`, one entry stands for all."""
    known_classes: ndarray
    """[S, L] 1 where a source knows a label, else 0."""


def fuse_sources(
    sources: list[ImageInputs],
    weights: UserInput,
    classes: SourceClasses | None,
    config: CallConfig,
) -> Result[Any]:
    batch, spec, _ = read_images(sources, config, on_host=True)
    weighting = read_weighting(len(sources), config.kernel_config.scorer.ensemble, weights)
    if classes is not None:
        _check_count("classes", classes, len(sources))
        if spec.opaque_labels is not None and not len(config.kernel_config.class_table.labels):
            # With `class_agnostic`, `read_images` has not told them apart.
            batch.labels = encode_labels(spec.opaque_labels, ClassTable.build(), "labels_list")
        labels, known_classes = _read_classes(classes, batch, spec)
        weighting = weighting._replace(labels=labels, known_classes=known_classes)
    step = partial(_fuse_batch, weighting, spec, config)
    return build_result(run_validated(step, batch, config), spec)


def read_weighting(
    count: int, fitted: Ensemble | None = None, weights: UserInput = None
) -> Weighting:
    """A scorer's weights for `count` sources that know all classes, times the user's."""
    calibration, rows = None, np.ones((2, count))
    if fitted is not None:
        if len(fitted.vote) != count:
            raise ValueError(f"the scorer was fitted for {len(fitted.vote)} sources, got {count}")
        calibration = np.array([fitted.logit_scale, fitted.logit_shift], float)
        rows *= [fitted.vote, fitted.box_weight]
    if weights is not None:
        weights = weights.tolist() if hasattr(weights, "tolist") else weights
        _check_count("weights", weights, count)
        for weight in weights:
            check_number("weights", weight, "above 0", lambda value: 0 < value < math.inf)
        rows *= np.maximum(np.divide(weights, max(weights)), TINY)
    return Weighting(calibration, rows[0], rows[1], np.zeros(1, np.int64), np.ones((count, 1)))


def _check_count(name: str, entries: Sequence[object], count: int) -> None:
    if len(entries) != count:
        raise ValueError(f"{name} must have one for each of {count} sources, got {len(entries)}")


def _read_classes(
    classes: SourceClasses, batch: Batch[ndarray], spec: InputSpec
) -> tuple[ndarray, ndarray]:
    """The `labels` and `known_classes` of a `Weighting`. Each source must know its own labels."""
    ids, rows, columns = np.unique(batch.labels, return_index=True, return_inverse=True)
    labels = (ids if spec.opaque_labels is None else spec.opaque_labels[rows]).tolist()
    known_classes = np.ones((len(classes), len(labels)))
    for source, entry in enumerate(classes):
        if entry is not None:
            listed = _read_label_set(entry, f"classes[{source}]")
            known_classes[source] = [label in listed for label in labels]
    sources = np.arange(len(classes)).repeat(np.diff(batch.offsets))  # type: ignore[arg-type]
    if not (is_known := known_classes[sources, columns]).all():
        source, label = sources[is_known.argmin()], labels[columns[is_known.argmin()]]
        raise ValueError(
            f"labels_list[{source}] has the label {label!r}, which classes[{source}] does not "
            "list: give all sources the same labels, and list each source's among those"
        )
    return ids, known_classes


def _read_label_set(entry: UserInput, name: str) -> set[Label]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if isinstance(entry, str) or not isinstance(entry, Iterable):
        raise TypeError(f"{name} must be a list of labels, or None, got {entry!r}")
    labels = list(entry)
    for label in labels:
        if type(label) is not int:  # the usual case skips a slow check
            check_label(f"a label in {name}", label)
    return set(labels)


def rescale_scores(scores: Array, logit_scale: Array, logit_shift: Array) -> Array:
    """sigmoid(scale * logit + shift), which leaves 0 at 0."""
    odds = (scores + TINY) ** logit_scale * arrays.get_namespace(scores).exp(logit_shift)
    return (scores > 0) * odds / (odds + (1 - scores + TINY) ** logit_scale)


def match_sources(
    weighting: Weighting, batch: Batch[ndarray], spec: InputSpec, config: CallConfig
) -> tuple[BackendOutput[ndarray], FusedBoxes]:
    """Each source's hypotheses, and the fused boxes. The batch has raw boxes, a source an image.

    The hypotheses' `assignment` counts through all sources.
    """
    output = config.unfiltered.get_backend(True, spec.device).merge(batch)
    counts, wrappers = output.counts, backends.numba.wrappers
    sizes = [stop - start for start, stop in pairwise(batch.offsets or ())]
    output.assignment += arrays.repeat_values([0, *accumulate(counts[:-1])], sizes, batch.scores)
    sources = np.arange(len(counts), dtype=np.int64).repeat(counts)
    scores = np.array([output.scores, *[batch.scores[output.keep]] * 2])  # merged, min and max
    np.minimum.at(scores[1], output.assignment, batch.scores)
    if weighting.calibration is not None:
        scores[:] = rescale_scores(scores, *weighting.calibration[:, sources])
    hypotheses = wrappers.Hypotheses(
        np.ascontiguousarray(output.boxes),
        scores[0],
        np.ascontiguousarray(config.kernel_config.class_table.compute_groups(output.labels)),
        np.ascontiguousarray(output.std),
        sources,
        weighting.labels[:-1].searchsorted(output.labels).astype(np.int64, copy=False),
        *scores[1:],
    )
    votes, known_classes = weighting.votes, weighting.known_classes
    weights = wrappers.SourceWeights(votes, weighting.boxes, known_classes, votes @ known_classes)
    return output, wrappers.match_hypotheses(hypotheses, weights, config.kernel_config)


def _fuse_batch(
    weighting: Weighting, spec: InputSpec, config: CallConfig, batch: Batch[ndarray]
) -> BackendOutput[ndarray]:
    raw, kernel_config = decode_boxes(batch.boxes, config.box_format), config.kernel_config
    hypotheses, fused = match_sources(
        weighting, Batch(raw, batch.scores, batch.labels, batch.offsets), spec, config
    )
    keep = hypotheses.keep[fused.leaders]
    groups = kernel_config.class_table.compute_groups(batch.labels[keep])
    rows, scores, indices = backends.numba.wrappers.select_outputs(fused, groups, kernel_config)
    boxes, stds, keep = fused.boxes.take(rows, 0), fused.stds.take(rows, 0), keep[rows]
    assignment = indices[fused.segment_ids][hypotheses.assignment]
    output = BackendOutput(
        boxes, scores[rows], batch.labels[keep], keep, assignment, stds, [len(rows)]
    )
    output = filter_outputs(output, spec, config)
    output.boxes = encode_boxes(output.boxes, output.keep, raw, batch.boxes, config.box_format)
    return output
