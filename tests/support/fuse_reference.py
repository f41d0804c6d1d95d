"""The definition of `fuse` for axis-aligned boxes, from the sources' own `merge` results."""

from dataclasses import dataclass

import numpy as np

import mixnms
from tests.support.tile_reference import compute_iou, get_sizes


@dataclass(eq=False)
class Hypothesis:
    box: np.ndarray
    score: float
    std: np.ndarray
    label: int
    sources: set
    rows: np.ndarray
    """Its candidates in the concatenated sources, the leader first."""


def merge_sources(sources, **options):
    """Step 1."""
    hypotheses, start = [], 0
    for source, image in enumerate(sources):
        result = mixnms.merge(*image, **options)
        for index, leader in enumerate(result.keep):
            rows = start + np.append(leader, np.flatnonzero(result.assignment == index))
            fields = result.boxes, result.scores, result.std, result.labels
            hypotheses.append(Hypothesis(*(field[index] for field in fields), {source}, rows))
        start += len(image[1])
    return hypotheses


def match_hypotheses(hypotheses, iou_threshold):
    """Step 2. Yields a leader, then its best match from each other source."""
    unmatched = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
    while unmatched:
        leader = unmatched[0]
        ious = {other: compute_iou(leader.box, other.box) for other in unmatched}
        members = [leader]
        for other in sorted(unmatched, key=lambda other: -other.score * ious[other] ** 6):
            is_new_source = all(other.sources != member.sources for member in members)
            if is_new_source and other.label == leader.label and ious[other] > iou_threshold:
                members.append(other)
        unmatched = [other for other in unmatched if other not in members]
        yield members


def fuse_members(members, weights, candidate_scores):
    """Steps 3 and 4."""
    leader, sources = members[0], [min(member.sources) for member in members]
    scores = np.array([member.score for member in members])
    ious = np.array([compute_iou(leader.box, member.box) for member in members])
    detector_scores = candidate_scores[[member.rows[0] for member in members]]
    votes = scores + (np.minimum(detector_scores, leader.score) - scores).clip(0) / 2
    score = weights[sources] @ (votes * np.minimum(ious / 0.75, 1)) / weights.sum()

    sizes = np.array([get_sizes(member.box) for member in members])
    relative_stds = np.array([member.std for member in members]) / sizes
    stds = np.sqrt((relative_stds**2).sum(1) * sizes[:, 0] * sizes[:, 1])
    box_weights = weights[sources] * np.sqrt(scores.clip(1e-6)) * ious / stds**3
    box = np.average([member.box for member in members], 0, box_weights)
    std = leader.std * np.average(stds / stds[0], 0, box_weights)
    rows = np.concatenate([member.rows for member in members])
    return Hypothesis(box, score, std, leader.label, set(sources), rows)


def fuse_sources(sources, weights, object_iou_threshold, demotion):
    """The outputs by descending score. `demotion` is the default scorer's."""
    scores, threshold = np.concatenate([image[1] for image in sources]), object_iou_threshold
    matches = match_hypotheses(merge_sources(sources, object_iou_threshold=threshold), threshold)
    fused = [fuse_members(members, np.array(weights), scores) for members in matches]
    objects, alternatives = [], []
    for box in sorted(fused, key=lambda box: -box.score):  # step 5
        ious = {other: compute_iou(box.box, other.box) for other in objects}
        ious = {other: iou for other, iou in ious.items() if other.label == box.label}
        if max(ious.values(), default=0) <= threshold:
            objects.append(box)
            continue
        nearest = max(ious, key=ious.get)
        if len(box.sources & nearest.sources) < len(sources):
            odds = ious[nearest] / (1 - ious[nearest]) * (1 - threshold) / threshold
            fall = demotion * min((odds / (1 + odds) - 0.5) / 0.15, 1)
            box.score = min(box.score, 1 - fall * (1 - 0.05 * box.score))
            min_score = scores[[*box.rows, *nearest.rows]].min()
            if min_score > max(box.score, 0.0999):
                continue
        alternatives.append(box)
    return sorted(objects + alternatives, key=lambda box: -box.score)
