"""The kernels that read and write the caller's tensors.

`report` is three pointers: a flag for invalid rows, and each image's input and output count. With
no flag, invalid rows are sanitized, the second is whether an image had more candidates than
`limit`, and the outputs are padded with zeros.
"""

import triton.language as tl

from mixnms.backends.triton import workspace as layout
from mixnms.backends.triton.kernels import primitives as ops
from mixnms.backends.triton.kernels.primitives import RAW_FIELDS, shape
from mixnms.backends.triton.workspace import BLOCK, ENCODING, Head, Rows, Workspace
from mixnms.formulas import Value, Values, features, inputs

ANCHORS, CLASSES, GATHERED, MAX_INT32 = 128, 16, 1024, 2**31 - 1
"""A program reads [CLASSES, ANCHORS] scores, or GATHERED selected candidates, in one step."""


def decode_box(ws: Workspace, box: Values) -> Values:
    if RAW_FIELDS == 4:  # rotated boxes are already raw
        box = inputs.decode_box(box, ops.load_strided(ws.parameters + ENCODING, 1, 2))
    return box


def store_inputs(ws: Workspace, slots: Value, row: Values, is_valid: Value, mask: Value) -> None:
    """Look up the labels. An invalid row is stored as zeros, because NaN would break the sort."""
    box, score, index, label = row
    class_count = tl.load(ws.parameters + layout.CLASS_COUNT).to(tl.int32)
    class_row, remaining = 0 * slots, class_count
    while remaining > 1:
        middle = class_row + remaining // 2
        class_row = tl.where(tl.load(ws.class_labels + middle) <= label, middle, class_row)
        remaining -= remaining // 2
    is_listed = tl.load(ws.class_labels + class_row) == label
    group = tl.where(is_listed, tl.load(ws.class_groups + class_row), label)
    group *= 1 - tl.load(ws.parameters + layout.AGNOSTIC).to(tl.int64)
    values = (
        tl.where(is_valid, score, 0.0),
        index,
        tl.where(is_listed, class_row, class_count),
        group,
    )
    ops.store_rows(ws.inputs, slots, [tl.where(is_valid, x, 0.0) for x in box], values, mask)
    tl.store(ws.labels + slots, label, mask)


def pack_kernel(ws: Workspace, batch: Values, report: Values, any_scores: tl.constexpr) -> None:
    """Copy contiguous boxes, scores and labels. The second pointer of `report` has the offsets."""
    image, start = tl.program_id(1), tl.program_id(0) * BLOCK
    offset, stop = ops.load_strided(report[1] + image, 1, 2)
    tl.store(ws.inputs.counts[0] + image, stop - offset)
    if offset + start < stop:
        rows, mask = ops.get_rows(offset + start, stop, BLOCK)
        box = ops.load_strided(batch[0] + rows * RAW_FIELDS, 1, RAW_FIELDS)
        score = tl.load(batch[1] + rows)
        is_valid = score == score if any_scores else features.is_score(score)
        is_valid &= shape.is_valid(decode_box(ws, box))
        tl.store(report[0] + 0 * rows, 1, ~is_valid)
        row = box, score, rows, tl.load(batch[2] + rows)
        store_inputs(ws, image * ws.capacity + rows - offset, row, is_valid, mask)


def locate_scores(head: Head, anchors: Value, labels: Value) -> Value:
    scores = head.scores + tl.program_id(1).to(tl.int64) * head.image_stride
    return (
        scores + anchors.to(tl.int64) * head.anchor_stride + labels.to(tl.int64) * head.class_stride
    )


def append_indices(ws: Workspace, head: Head, indices: Value, mask: Value) -> None:
    flags, image = mask.to(tl.int32), tl.program_id(1)
    if tl.sum(flags) > 0:
        start = tl.atomic_add(ws.selected_counts + image, tl.sum(flags), sem="relaxed")
        rows = start + tl.cumsum(tl.sum(flags, 0, keep_dims=True), 1) - tl.cumsum(flags, 0)
        tl.store(head.selected + rows.to(tl.int64) * tl.num_programs(1) + image, indices, mask)


def select_kernel(
    ws: Workspace,
    head: Head,
    threshold: tl.float32,
    multi_label: tl.constexpr,
    sanitize: tl.constexpr,
) -> None:
    """Append the index of each candidate to `head.selected`, in any order."""
    anchors, class_count = ops.get_columns(tl.program_id(0), ANCHORS), head.class_count
    best = tl.full((CLASSES, ANCHORS), -2.0, tl.float32), tl.zeros((CLASSES, ANCHORS), tl.int32)
    for start in tl.range(0, class_count, CLASSES):
        labels = start + tl.arange(0, CLASSES)[:, None]
        mask = (labels < class_count) & (anchors < head.anchor_count)
        score = tl.load(locate_scores(head, anchors, labels), mask, 0).to(tl.float32)
        mask &= score > threshold if sanitize else inputs.is_candidate(score, threshold)
        if multi_label:
            append_indices(ws, head, anchors * class_count + labels, mask)
        else:  # NaN ranks first, so that it is reported
            score = tl.where(score == score, tl.maximum(score, -1.0), float("inf"))
            best = ops.select_fields(mask & (score > best[0]), (score, labels), best)
    if not multi_label:
        peak = tl.max(best[0], 0, keep_dims=True)
        label = tl.min(tl.where(best[0] == peak, best[1], class_count), 0, keep_dims=True)
        append_indices(ws, head, anchors * class_count + label, peak > -2.0)


def load_selected(head: Head, start: Value, count: Value, sanitize: tl.constexpr) -> Values:
    """The sort keys (-1 for padding), scores and indices of GATHERED selected candidates."""
    rows = start + tl.arange(0, GATHERED).to(tl.int64)
    index = tl.load(head.selected + rows * tl.num_programs(1) + tl.program_id(1), rows < count, 0)
    score = tl.load(locate_scores(head, index // head.class_count, index % head.class_count))
    score = tl.minimum(score.to(tl.float32), 1.0) if sanitize else score.to(tl.float32)
    key = (score.to(tl.int32, bitcast=True) & MAX_INT32).to(tl.int64) << 32 | (MAX_INT32 - index)
    return tl.where(rows < count, key, -1), score, index


def find_cutoff_key(head: Head, count: Value, limit: Value, sanitize: tl.constexpr) -> Value:
    """Radix selection, a byte at a time: exactly `limit` keys are above the returned one."""
    cutoff, shift = tl.full((), 2**63 - 1, tl.int64), tl.full((), 56, tl.int64)
    while limit > 0:
        histogram = tl.zeros((256,), tl.int32)
        for start in tl.range(0, count, GATHERED):
            key = load_selected(head, start, count, sanitize)[0]
            has_prefix = (key >= 0) & ((key ^ cutoff) >> shift < 256)
            histogram += tl.histogram((key >> shift & 255).to(tl.int32), 256, has_prefix)
        fits = tl.cumsum(histogram, 0, reverse=True) <= limit
        limit -= tl.sum(tl.where(fits, histogram, 0))
        cutoff -= ((cutoff >> shift & 255) - 255 + tl.sum(fits.to(tl.int32))) << shift
        shift -= 8
    return cutoff


def gather_kernel(
    ws: Workspace, head: Head, report: Values, limit: tl.int32, clamp: tl.constexpr
) -> None:
    """Copy each image's best `limit` selected candidates, or none if they exceed the capacity."""
    image = tl.program_id(1)
    count = tl.atomic_xchg(ws.selected_counts + image, 0, sem="relaxed")
    tl.store(report[1] + image, count > limit if report[0] is None else tl.minimum(count, limit))
    count = tl.where(tl.minimum(count, limit) > ws.capacity, 0, count)
    boxes = head.boxes + image.to(tl.int64) * head.box_image_stride
    cutoff, stored = tl.full((), -1, tl.int64), 0
    if count > limit:
        cutoff = find_cutoff_key(head, count, limit, report[0] is None)
    for start in tl.range(0, count, GATHERED):
        key, score, index = load_selected(head, start, count, report[0] is None)
        fields = boxes + (index // head.class_count).to(tl.int64) * head.box_stride
        box: Value = [
            x.to(tl.float32) for x in ops.load_strided(fields, head.field_stride, RAW_FIELDS)
        ]
        mask, is_valid = key > cutoff, features.is_score(score)
        if clamp:
            is_valid &= (box[2] > float("-inf")) & (box[3] > float("-inf"))
            has_size = tl.load(ws.parameters + ENCODING + 1) if RAW_FIELDS == 4 else 1.0
            box = tl.tuple(inputs.clamp_negative_sizes(box[:4], has_size)) + box[4:]
        is_valid &= shape.is_valid(decode_box(ws, box))
        if report[0] is None:
            mask &= is_valid
        else:
            tl.store(report[0] + 0 * index, 1, mask & ~is_valid)
        slots = image * ws.capacity + stored + tl.cumsum(mask.to(tl.int32), 0) - 1
        store_inputs(ws, slots, (box, score, index, index % head.class_count), is_valid, mask)
        stored += tl.sum(mask.to(tl.int32))
    tl.store(ws.inputs.counts[0] + image, stored)


def compute_ranks(table: Rows, keys: Value, rows: Value, first: Value) -> Value:
    """Each row's rank in its image by descending `keys`. Ties keep the order of seeding."""
    stop, key = first + tl.load(table.counts[0] + tl.program_id(1)), tl.load(keys + rows)
    ranks = tl.zeros((rows.shape[0], BLOCK), tl.int32)
    for block in tl.range(first // BLOCK, tl.cdiv(stop, BLOCK)):
        others = ops.get_columns(block, BLOCK)
        other_key, wins_tie = tl.load(keys + others), ops.rank_before(table, others, rows)
        ranks += ((others < stop) & ((other_key > key) | (other_key == key) & wins_tie)).to(
            tl.int32
        )
    return tl.sum(ranks, 1, keep_dims=True)


def keep_kernel(ws: Workspace, keep: Value, report: Values, ROWS: tl.constexpr) -> None:
    """The indices of one image's leaders, for NMS."""
    table, count = ws.candidates, tl.load(ws.candidates.counts[1])
    tl.store(report[2], count, tl.program_id(0) == 0)
    first, begin, stop, step = ops.get_range(ws, table, ROWS)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        ranks = compute_ranks(table, table.is_leader, rows, first)
        tl.store(keep + ranks, tl.load(table.indices + rows), mask & (ranks < count))


def store_outputs(
    outputs: Values, rows: Value, fields: Values, values: Values, mask: Value
) -> None:
    """`fields` are the box and the stds, and `values` the score, label and `keep`."""
    ops.store_strided(outputs[0] + rows * RAW_FIELDS, 1, fields[:RAW_FIELDS], mask)
    ops.store_strided(outputs[4] + rows * 4, 1, fields[RAW_FIELDS:], mask)
    for field in tl.static_range(3):
        tl.store(outputs[1 + field] + rows, values[field], mask)


def write_kernel(
    ws: Workspace,
    outputs: Values,
    report: Values,
    limit: tl.int32,
    class_count: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Write each image's best `limit` boxes, scores, labels, `keep` and stds.

    With a sixth output, `assignment`, rows are candidates and each ranks the output it belongs to.
    """
    candidates, table, image = ws.candidates, ws.hypotheses, tl.program_id(1)
    first, begin, stop, step = ops.get_range(ws, candidates if len(outputs) == 6 else table, ROWS)
    count, offset = tl.minimum(tl.load(ws.output_counts + image), limit), image * limit
    tl.store(report[2] + image, count, begin == first)
    if report[0] is None:
        for start in tl.range(count + begin - first, limit, step):
            rows, mask = ops.get_rows(start, limit, ROWS)
            store_outputs(outputs, offset + rows, (rows * 0,) * (RAW_FIELDS + 4), (0, 0, 0), mask)
    else:
        for block in tl.range(0, tl.cdiv(image, 32)):
            images = ops.get_columns(block, 32)
            counts = tl.load(ws.output_counts + images, images < image, limit)
            offset -= tl.sum(limit - tl.minimum(counts, limit))
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        slots = rows
        if len(outputs) == 6:
            slots = tl.load(candidates.ranks + tl.load(candidates.parents + rows))
            slots = tl.load(table.parents + slots)
        leaders, index = tl.load(table.sources + slots), tl.load(table.indices + slots)
        sources = tl.load(candidates.sources + leaders)
        values = tl.load(ws.new_scores + slots), tl.load(ws.labels + sources), index // class_count
        fields = ops.load_fields(ws.outputs, slots, RAW_FIELDS + 4)
        if RAW_FIELDS == 4:
            encoding = ops.load_strided(ws.parameters + ENCODING, 1, 2)
            box = inputs.encode_box(fields, ops.load_fields(ws.inputs.boxes, sources, 4), encoding)
            fields = ops.select_fields(encoding[1] != 0.0, box, fields) + fields[4:]
        ranks = compute_ranks(table, ws.new_scores, slots, first)
        if len(outputs) == 6:
            assignment = outputs[5] + tl.load(candidates.indices + rows)
            tl.store(assignment, tl.where(ranks < count, ranks, -1), mask)
            mask &= leaders == rows
        store_outputs(outputs, offset + ranks, fields, values, mask & (ranks < count))
