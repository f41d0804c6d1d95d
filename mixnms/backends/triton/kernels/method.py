"""The steps of docs/method.md. `level` is 0 for candidates and 1 for hypotheses."""

import triton.language as tl

from mixnms.backends.torch.tensors import FIXED_POINT
from mixnms.backends.triton import workspace as layout
from mixnms.backends.triton.kernels import primitives as ops
from mixnms.backends.triton.kernels.primitives import FIELDS, MOMENTS, RAW_FIELDS
from mixnms.backends.triton.kernels.transfer import decode_box
from mixnms.backends.triton.workspace import BLOCK, MEMBER_FIELDS, UNITS, WORDS, Rows, Workspace
from mixnms.class_table import CLASS_FIELDS, OFFSETS, THRESHOLD
from mixnms.formulas import Value, Values, calibration, features, frame, network, objects

NEIGHBOURS, CROSS_CLASS = 32, 128
"""Columns in one step of these loops."""


def to_fixed_point(term: Value, mask: Value) -> Value:
    """Sums of integers depend neither on timing nor on the position of a term in its block."""
    return tl.floor(tl.where(mask, term, 0.0) * FIXED_POINT + 0.5).to(tl.int64)


def from_fixed_point(ws: Workspace, total: Value) -> Value:
    return total.to(ws.parameters.dtype.element_ty) * (1.0 / FIXED_POINT)


def clear_sums(sums: Value, rows: Value) -> None:
    fields = ops.get_columns(0, 32)
    tl.store(sums + rows * (MOMENTS + MEMBER_FIELDS) + fields, 0, fields < MOMENTS + MEMBER_FIELDS)


def load_sums(ws: Workspace, leaders: Value) -> Values:
    """The previous iteration's moments, member sums and member maxima."""
    totals = ws.sums[0] + leaders * (MOMENTS + MEMBER_FIELDS)
    sums = [from_fixed_point(ws, x) for x in ops.load_strided(totals, 1, MOMENTS + MEMBER_FIELDS)]
    return sums[:MOMENTS], sums[MOMENTS : -features.MEMBER_MAXIMA], sums[-features.MEMBER_MAXIMA :]


def sort_kernel(ws: Workspace, ROWS: tl.constexpr) -> None:
    """A row's rank is the number of rows that precede it."""
    table = ws.inputs
    first, begin, stop, step = ops.get_range(ws, table, ROWS)
    tl.store(ws.output_counts + tl.program_id(1), 0, begin == first)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        group, counts = tl.load(table.groups + rows), tl.zeros((ROWS, BLOCK), tl.int32)
        for block in tl.range(first // BLOCK, tl.cdiv(stop, BLOCK)):
            others = ops.get_columns(block, BLOCK)
            other_group = tl.load(table.groups + others)
            precedes = (other_group == group) & ops.rank_before(table, others, rows)
            # The rows of lower groups are counted in the upper 16 bits.
            counts += tl.where(
                others < stop, tl.where(other_group < group, 65536, precedes.to(tl.int32)), 0
            )
        total = tl.sum(counts, 1, keep_dims=True)
        group_start = first + (total >> 16)
        box = ops.shape.prepare_box(decode_box(ws, ops.load_fields(table.boxes, rows, RAW_FIELDS)))
        values = tl.load(table.scores + rows), tl.load(table.indices + rows), rows, group_start
        ops.store_rows(ws.candidates, group_start + (total & 65535), box, values, mask)
        clear_sums(ws.sums[1], rows)


def compute_distance(ws: Workspace, box: Values, other: Values, level: tl.constexpr) -> Value:
    if level == 0:
        distance = ops.metric(other, box)
    else:
        inside, contains = ops.shape.compute_ioa(box, other)
        nested_ioa = tl.load(ws.parameters + layout.NESTED_IOA)
        distance = objects.compute_grouping_distance(inside, contains, nested_ioa)
    return distance


def locate_mask(ws: Workspace, first: Value, rows: Value, words: Value) -> Value:
    """Word w of a row has the bits of the slots from `32 * w`."""
    image_start = tl.program_id(1) * layout.count_mask_words(ws.capacity)
    tile = layout.count_mask_words(rows - first) + (words // WORDS - first // BLOCK) * BLOCK * WORDS
    return ws.masks + image_start + tile + rows % BLOCK * WORDS + words % WORDS


def pack_bits(flags: Value) -> Value:
    return tl.sum(flags.to(tl.int32) << tl.arange(0, 32), -1)


def mask_kernel(ws: Workspace, table: Rows, level: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Set a row's bit for each higher-ranked row of its group that would suppress it."""
    first, begin, stop, step = ops.get_range(ws, table, ROWS)
    radius = tl.load(ws.parameters + layout.RADII + level)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        box, group_start = ops.load_fields(table.boxes, rows, FIELDS), tl.load(table.groups + rows)
        for block in tl.range(tl.min(group_start) // BLOCK, start // BLOCK + 1):
            others = ops.get_columns(block, BLOCK)
            other = ops.load_fields(table.boxes, others, FIELDS)
            suppresses = compute_distance(ws, box, other, level) < radius
            suppresses &= (others >= group_start) & (others < rows)
            bits = pack_bits(tl.reshape(suppresses, (ROWS, WORDS, 32)))
            tl.store(locate_mask(ws, first, rows, ops.get_columns(block, WORDS)), bits, mask)


def seed_kernel(ws: Workspace, table: Rows) -> None:
    """One program for each image. It iterates each block of rows to its fixed point, in order."""
    first, next_slot, stop, _ = ops.get_range(ws, table, BLOCK)
    offsets = tl.arange(0, WORDS)
    for start in tl.range(first, stop, BLOCK):
        rows = start + 32 * offsets[:, None] + tl.arange(0, 32)[None, :]
        words, mask = locate_mask(ws, first, rows[:, :, None], offsets), rows[:, :, None] < stop
        within_block = tl.load(words + start * WORDS, mask, 0)
        first_block = tl.load(table.groups + rows[:, :, None], mask, stop) // BLOCK
        suppressors = tl.zeros((WORDS, 32, WORDS), tl.int32)
        for block in tl.range(tl.load(table.groups + start) // BLOCK, start // BLOCK):
            leaders = tl.load(ws.leader_words + block * WORDS + offsets[None, None, :])
            suppressors |= tl.load(words + block * BLOCK * WORDS, block >= first_block, 0) & leaders
        is_free = (rows < stop) & (tl.max((suppressors != 0).to(tl.int32), 2) == 0)
        flags, changes = is_free.to(tl.int32), 1
        while changes != 0:
            is_suppressed = (within_block & pack_bits(flags)[None, None, :]) != 0
            previous, flags = flags, tl.where(is_free, 1 - tl.max(is_suppressed.to(tl.int32), 2), 0)
            changes = tl.max(tl.max(previous ^ flags, 1))
        counts = tl.sum(flags, 1)
        ranks = (tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(flags, 1) - 1
        tl.store(ws.leader_words + start // 32 + offsets, pack_bits(flags))
        tl.store(table.is_leader + rows, flags)
        tl.store(table.ranks + rows, next_slot + ranks)
        next_slot += tl.sum(counts)
        tl.debug_barrier()  # other threads read `leader_words` in the next step
    tl.store(table.counts[1] + tl.program_id(1), next_slot - first)


def reduce_to_nearest(leaders: Values) -> Values:
    distance = tl.min(leaders[0], 1, keep_dims=True)
    slots = tl.where(leaders[0] == distance, leaders[1], 2**31 - 1)
    return distance, tl.min(slots, 1, keep_dims=True)


def find_nearest_leaders(ws: Workspace, table: Rows, rows: Value, level: tl.constexpr) -> Values:
    """The (distance, slot) of each row's two nearest leaders. A missing one is the row itself."""
    box, group_start = ops.load_fields(table.boxes, rows, FIELDS), tl.load(table.groups + rows)
    own_slots, first = rows + tl.zeros((1, 32), tl.int32), tl.program_id(1) * ws.capacity
    best, second = ((tl.full(own_slots.shape, float("inf"), box[0].dtype), own_slots),) * 2
    for start in tl.range(tl.min(group_start) // 32, tl.max(rows) // 32 + 1, 32):
        words = start + ops.get_columns(0, 32)
        is_written = (words >= group_start // 32) & (words <= rows // 32)
        bits = tl.load(locate_mask(ws, first, rows, words), is_written, 0)
        bits &= tl.load(ws.leader_words + words, is_written, 0)
        while tl.max((bits != 0).to(tl.int32)) != 0:
            exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            slots = tl.where(bits != 0, words * 32 + exponent - 127, rows)  # of the lowest bit
            distance = compute_distance(ws, box, ops.load_fields(table.boxes, slots, FIELDS), level)
            distance = tl.where(bits != 0, distance, float("inf"))
            second = ops.select_fields(distance < second[0], (distance, slots), second)
            second = ops.select_fields(distance < best[0], best, second)
            best = ops.select_fields(distance < best[0], (distance, slots), best)
            bits &= bits - 1
    nearest = reduce_to_nearest(best)
    return nearest, reduce_to_nearest(ops.select_fields(best[1] == nearest[1], second, best))


def compute_divergence(ws: Workspace, box: Values, leaders: Value) -> Value:
    leader = ops.load_fields(ws.candidates.boxes, leaders, FIELDS)
    return ops.gaussian.compute_divergence(box, leader, load_sums(ws, leaders)[0])


def regroup_kernel(
    ws: Workspace, is_first: tl.constexpr, power: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Add each member to its nearest leader, and in later iterations to the better of two."""
    table, radius = ws.candidates, tl.load(ws.parameters + layout.RADII)
    _, begin, stop, step = ops.get_range(ws, table, ROWS)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        score, box = tl.load(table.scores + rows), ops.load_fields(table.boxes, rows, FIELDS)
        if is_first:
            nearest, second = find_nearest_leaders(ws, table, rows, 0)
            second = ops.select_fields(second[1] == rows, nearest, second)
            distances, choices, moves = (nearest[0], second[0]), (nearest[1], second[1]), rows < 0
            ops.store_fields(ws.distances, rows, distances, mask)
            ops.store_fields(ws.nearest, rows, choices, mask)
        else:
            distances = ops.load_fields(ws.distances, rows, 2)
            choices = ops.load_fields(ws.nearest, rows, 2)
            divergences = [compute_divergence(ws, box, choice) for choice in choices]
            moves = tl.load(table.parents + rows) == choices[1]  # a tie keeps the previous choice
            moves = (divergences[1] < divergences[0]) | moves & ~(divergences[0] < divergences[1])
        leaders = tl.where(moves, choices[1], choices[0])
        tl.store(table.parents + rows, leaders, mask)
        ratio = features.compute_score_ratio(score, tl.load(table.scores + leaders))
        weight = features.compute_member_weight(ratio, distances[0] / radius, power)
        distance = tl.where(moves, distances[1], distances[0]) / radius
        sums, maxima = features.compute_member_terms(score, ratio, distance)
        leader = ops.load_fields(table.boxes, leaders, FIELDS)
        terms = ops.shape.compute_moments(box, leader, weight) + sums + maxima
        totals, mask = ws.sums[1] + leaders * len(terms), mask & (leaders != rows)
        for i in tl.static_range(len(terms)):
            if i < len(terms) - len(maxima):
                tl.atomic_add(totals + i, to_fixed_point(terms[i], mask), mask, sem="relaxed")
            else:
                tl.atomic_max(totals + i, to_fixed_point(terms[i], mask), mask, sem="relaxed")
        clear_sums(ws.sums[2], rows)


def refit_kernel(ws: Workspace, ROWS: tl.constexpr) -> None:
    """Write each leader's hypothesis: its merged box and its summary."""
    table = ws.candidates
    _, begin, stop, step = ops.get_range(ws, table, ROWS)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        mask &= tl.load(table.is_leader + rows) != 0
        slots, score = tl.load(table.ranks + rows), tl.load(table.scores + rows)
        group_start = tl.load(table.ranks + tl.load(table.groups + rows))
        values = score, tl.load(table.indices + rows), rows, group_start
        moments, sums, maxima = load_sums(ws, rows)
        box = ops.gaussian.compute_merged_box(ops.load_fields(table.boxes, rows, FIELDS), moments)
        ops.store_rows(ws.hypotheses, slots, ops.shape.prepare_box(box), values, mask)
        ops.store_fields(ws.summaries, slots, features.compute_summary(score, sums, maxima), mask)


def accumulate_neighbours(ws: Workspace, rows: Value, stop: Value, box: Values) -> Values:
    """The sums and maxima over the other hypotheses of each row's group."""
    table, scale = ws.hypotheses, tl.load(ws.parameters + layout.ODDS_SCALE)
    group, zeros = tl.load(table.groups + rows), tl.zeros((rows.shape[0], NEIGHBOURS), scale.dtype)
    sums: Value = (zeros.to(tl.int64),) * features.NEIGHBOUR_SUMS
    maxima: Value = (zeros,) * features.NEIGHBOUR_MAXIMA
    block = tl.min(group) // NEIGHBOURS
    while tl.load(table.groups + block * NEIGHBOURS, block * NEIGHBOURS < stop, stop) <= tl.max(
        group
    ):
        others = ops.get_columns(block, NEIGHBOURS)
        mask = (others < stop) & (others != rows) & (tl.load(table.groups + others) == group)
        overlaps = ops.shape.compute_ioa(box, ops.load_fields(table.boxes, others, FIELDS))
        inside, contains = [features.rescale_overlap(x, scale) for x in overlaps]
        summary = ops.load_fields(ws.summaries, others, features.SUMMARY_FIELDS)
        is_object = tl.load(table.is_leader + others) != 0
        terms, maxima_terms = features.compute_neighbour_terms(
            inside, contains, others < rows, is_object, summary
        )
        sums = [sums[i] + to_fixed_point(terms[i], mask) for i in tl.tuple(range(len(sums)))]
        peaks: Value = [
            tl.maximum(maxima[i], maxima_terms[i]) for i in tl.tuple(range(len(maxima)))
        ]
        maxima, block = ops.select_fields(mask, peaks, maxima), block + 1
    sums = [from_fixed_point(ws, tl.sum(x, 1, keep_dims=True)) for x in sums]
    return sums, [tl.max(x, 1, keep_dims=True) for x in maxima]


def sum_cross_class(ws: Workspace, rows: Value, first: Value, stop: Value, box: Values) -> Value:
    table, total = ws.hypotheses, tl.zeros((rows.shape[0], CROSS_CLASS), tl.int64)
    for block in tl.range(first // CROSS_CLASS, tl.cdiv(stop, CROSS_CLASS)):
        others = ops.get_columns(block, CROSS_CLASS)
        mask = (others < stop) & (tl.load(table.groups + others) != tl.load(table.groups + rows))
        inside, contains = ops.shape.compute_ioa(box, ops.load_fields(table.boxes, others, FIELDS))
        mass = ops.load_fields(ws.summaries, others, features.SUMMARY_FIELDS)[features.MASS]
        total += to_fixed_point(features.compute_cross_class_term(inside, contains, mass), mask)
    return from_fixed_point(ws, tl.sum(total, 1, keep_dims=True))


def evaluate_network(ws: Workspace, values: Values) -> Values:
    """The change of logit and the log variance."""
    unit_count = tl.load(ws.parameters + layout.UNIT_COUNT).to(tl.int32)
    totals: Value = (tl.zeros_like(values[0]),) * 2
    for block in tl.range(0, unit_count // UNITS):
        weights = ws.parameters + layout.WEIGHTS + ops.get_columns(block, UNITS)
        units = ops.load_strided(weights, unit_count, network.UNIT_FIELDS)
        terms = network.evaluate_hidden_unit(values, units)
        totals = [totals[i] + tl.sum(terms[i], 1, keep_dims=True) for i in tl.tuple(range(2))]
    return totals


def score_kernel(ws: Workspace, calibrate: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Score the hypotheses, and count each image's outputs. The table's leaders are the objects."""
    table = ws.hypotheses
    first, begin, stop, step = ops.get_range(ws, table, ROWS)
    constants = ops.load_strided(ws.parameters + layout.NETWORK, 1, network.CONSTANTS)
    for start in tl.range(begin, stop, step):
        rows, mask = ops.get_rows(start, stop, ROWS)
        box, leaders = ops.load_fields(table.boxes, rows, FIELDS), tl.load(table.sources + rows)
        class_row = tl.load(ws.inputs.sources + tl.load(ws.candidates.sources + leaders))
        class_values = ops.load_strided(ws.class_values + class_row * CLASS_FIELDS, 1, CLASS_FIELDS)
        summary = ops.load_fields(ws.summaries, rows, features.SUMMARY_FIELDS)
        score, sizes = tl.load(table.scores + rows), ops.shape.get_sizes(box)
        moments, member_sums, member_maxima = load_sums(ws, leaders)
        sums, maxima = accumulate_neighbours(ws, rows, stop, box)
        cross_class = sum_cross_class(ws, rows, first, stop, box)
        values = features.compute_features(
            score, moments, member_sums, member_maxima, sums, maxima, cross_class
        )
        change, log_variance = evaluate_network(ws, values)
        score = network.compute_score(score, change, values, constants)
        variances = frame.compute_edge_variances(moments)
        box = box[:RAW_FIELDS]
        stds = network.compute_edge_stds(sizes, log_variance, variances, constants)

        distance, parents = find_nearest_leaders(ws, table, rows, 1)[0]
        is_returned = objects.is_alternative_returned(distance, score, summary, maxima)
        is_returned &= tl.load(ws.parameters + layout.ALTERNATIVES + 0 * rows) != 0.0
        parents = tl.where(is_returned, rows, parents)
        if calibrate:
            parameters = ops.load_strided(
                ws.parameters + layout.CALIBRATION, 1, calibration.PARAMETERS
            )
            shifts, score, stds = calibration.calibrate_output(
                sizes, score, stds, class_values[OFFSETS:], parameters
            )
            box = ops.shape.shift_edges(box, shifts)
        is_output = mask & (parents == rows) & (score >= class_values[THRESHOLD])
        tl.store(table.parents + rows, parents, mask)
        tl.store(ws.new_scores + rows, tl.where(is_output, score, -1.0), mask)
        ops.store_fields(ws.outputs, rows, tl.tuple(box) + stds, mask)
        tl.atomic_add(ws.output_counts + tl.program_id(1) + 0 * rows, 1, is_output, sem="relaxed")
