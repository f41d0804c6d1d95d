"""The device memory that the kernels share.

Image m owns the slots from `m * capacity`. Row counts stay on the device, so no shape depends on
the data. A table of several fields is stored as [slot // BLOCK, field, slot % BLOCK].
"""

from collections import namedtuple
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixnms.formulas import Value, calibration, features, network
from mixnms.formulas.binding import SHAPES
from mixnms.kernel_config import KernelConfig

BLOCK, WORDS, UNITS = 256, 8, 32
"""Rows in one step of seeding, their 32-bit mask words, and hidden units in one step."""
MEMBER_FIELDS = features.MEMBER_SUMS + features.MEMBER_MAXIMA
RADII, NESTED_IOA, ODDS_SCALE, ALTERNATIVES, AGNOSTIC, CLASS_COUNT, UNIT_COUNT = 0, *range(2, 8)
ENCODING, NETWORK, CALIBRATION = 8, 10, 10 + network.CONSTANTS
WEIGHTS = CALIBRATION + calibration.PARAMETERS
"""Offsets in `Workspace.parameters`."""

Rows = namedtuple("Rows", "boxes scores indices sources groups is_leader ranks parents counts")
"""The inputs in any order, or the candidates or hypotheses by group and then by score.

`indices`: the row in the batch, or `anchor * class_count + label`. The lower one wins a tie.
`sources`: the slot in the previous table, or an input's row in the class table.
`groups`: once sorted, the first slot of the row's group.
`ranks`: a leader's slot in the next table. `counts` is [image], followed by that table's counts.
`parents`: a candidate's leader, or the output that represents a hypothesis.
"""
Workspace = namedtuple(
    "Workspace",
    "capacity parameters class_labels class_groups class_values inputs candidates hypotheses "
    "labels masks leader_words nearest distances sums summaries outputs new_scores "
    "selected_counts output_counts",
)
"""`masks`: each image's lower triangle of [BLOCK, WORDS] tiles, with one bit for each pair.
`nearest`, `distances`: each member's two nearest leaders.
`sums`: the fixed-point accumulators of the previous iteration, of this one and of the next.
`outputs`: raw boxes and stds. `new_scores` is -1 for a hypothesis that is not an output.
"""
Head = namedtuple(
    "Head",
    "selected boxes scores box_image_stride box_stride field_stride image_stride anchor_stride "
    "class_stride anchor_count class_count",
)
"""The caller's tensors. `selected` is [any number, image] for the indices of the candidates."""


def count_mask_words(capacity: Value) -> Value:
    return capacity // BLOCK * (capacity // BLOCK + 1) // 2 * (BLOCK * WORDS)


def estimate_bytes(image_count: int, capacity: int) -> int:
    """An upper bound on the size of a workspace."""
    return int(image_count * (4 * count_mask_words(capacity) + 900 * capacity))


def upload_constants(config: KernelConfig, dtype: torch.dtype, device: Any) -> list[Tensor]:
    """The read-only fields of a workspace."""
    table, fitted = config.class_table, config.scorer.calibration
    weights = np.pad(config.weight_matrix, ((0, -len(config.weight_matrix) % UNITS), (0, 0)))
    parameters = [config.radius, -config.object_iou_threshold, config.nested_ioa]
    parameters += [config.overlap_odds_scale, config.alternatives, table.class_agnostic]
    parameters += [len(table.labels), len(weights), *config.box_encoding]
    parameters += config.scorer.network.list_constants()
    parameters += fitted.list_parameters() if fitted else [0.0] * calibration.PARAMETERS
    # The appended label 0 is its own group, and is found only if no label is listed.
    arrays = parameters + weights.T.ravel().tolist(), [*table.labels, 0], [*table.groups, 0]
    dtypes = dtype, torch.int64, torch.int64, dtype
    fields = zip((*arrays, table.values), dtypes, strict=True)
    return [torch.tensor(values, dtype=dtype, device=device) for values, dtype in fields]


def allocate_workspace(
    shape_name: str, constants: list[Tensor], image_count: int, capacity: int
) -> Workspace:
    shape, like, int32 = SHAPES[shape_name], constants[0], torch.int32

    def allocate(dtype: torch.dtype, *field_counts: int, rows: int = capacity) -> list[Any]:
        return [like.new_empty(image_count * rows * count, dtype=dtype) for count in field_counts]

    def allocate_rows(level: int, group_dtype: torch.dtype) -> Rows:
        rows = allocate(like.dtype, shape.FIELDS, 1) + allocate(int32, 1, 1)
        rows += allocate(group_dtype, 1) + allocate(int32, 1, 1, 1)
        return Rows._make([*rows, tuple(counts[level : level + 2])])

    counts = allocate(int32, *[1] * 5, rows=1)
    fields: list[Any] = [
        allocate_rows(0, torch.int64),
        allocate_rows(0, int32),
        allocate_rows(1, int32),
    ]
    fields += allocate(torch.int64, 1)
    fields += allocate(int32, count_mask_words(capacity), capacity // 32, rows=1)
    fields += allocate(int32, 2) + allocate(like.dtype, 2)
    fields += [tuple(allocate(torch.int64, *[shape.MOMENTS + MEMBER_FIELDS] * 3))]
    fields += allocate(like.dtype, features.SUMMARY_FIELDS, shape.RAW_FIELDS + 4, 1)
    return Workspace._make([capacity, *constants, *fields, counts[3].zero_(), counts[4]])
