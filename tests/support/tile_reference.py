"""The definition of tile stitching for axis-aligned boxes: naive, and independent of the library.

Rectangles are xyxy arrays, and sides are numbered left, top, right, bottom.
"""

from dataclasses import dataclass, field
from itertools import combinations, permutations, product

import numpy as np

OUTWARDS = np.array([-1, -1, 1, 1])


def get_sizes(rectangle):
    """For each side, the distance to the opposite one."""
    return np.tile(rectangle[2:] - rectangle[:2], 2)


def compute_area(rectangle):
    return get_sizes(rectangle)[:2].clip(0).prod()


def intersect(*rectangles):
    return OUTWARDS * np.min(OUTWARDS * rectangles, 0)


def compute_iou(first, second):
    common = compute_area(intersect(first, second))
    return common and common / (compute_area(first) + compute_area(second) - common)


@dataclass(eq=False)
class Detection:
    box: np.ndarray
    score: float
    label: int
    tile: np.ndarray
    followers: list = field(default_factory=list)

    def __post_init__(self):
        self.members = [self]
        self.new_box, self.new_score = self.box, self.score
        gaps = OUTWARDS * (self.tile - self.box)
        self.max_gaps = np.minimum(0.011 * get_sizes(self.tile), 0.1 * get_sizes(self.box))
        self.is_touching = gaps <= self.max_gaps
        self.is_near = gaps <= np.minimum(0.03 * get_sizes(self.tile), 0.25 * get_sizes(self.box))

    def shares_tile(self, other):
        return (self.tile == other.tile).all()

    def find_cut_sides(self, rectangle):
        """The sides at which the box is near a border that `rectangle` extends beyond."""
        return self.is_near & (OUTWARDS * rectangle > OUTWARDS * self.tile)

    def compute_coverage(self, other_tile):
        """The fraction of each side that lies in another tile."""
        visible = intersect(self.box, self.tile)
        return (get_sizes(intersect(visible, other_tile)) / get_sizes(visible))[[1, 0, 1, 0]]


def select_leaders(detections):
    """Step 1. A detection follows the nearest higher-ranked leader of its tile above IoU 0.8."""
    leaders = []
    for detection in sorted(detections, key=lambda detection: -detection.score):
        ious = {
            leader: compute_iou(leader.box, detection.box)
            for leader in leaders
            if leader.label == detection.label and leader.shares_tile(detection)
        }
        if max(ious.values(), default=0) > 0.8:
            max(ious, key=ious.get).followers.append(detection)
        else:
            leaders.append(detection)
    return leaders


def can_join(first, second):
    is_comparable = min(first.score, second.score) >= max(first.score, second.score) / 8
    return first.label == second.label and is_comparable and not first.shares_tile(second)


def find_link(first, second):
    """Step 2. The priority of a link, and the sides at which each box is continued by the other."""
    region, gaps = intersect(first.tile, second.tile), np.maximum(first.max_gaps, second.max_gaps)
    padding = OUTWARDS * (gaps - get_sizes(region)).clip(0, gaps) / 2
    region, boxes = region + padding, {end: end.box + padding for end in (first, second)}
    iou = compute_iou(*(intersect(box, region) for box in boxes.values()))
    if not iou:
        return 0, {}
    depths = get_sizes(intersect(*boxes.values(), region))
    is_convex = [
        (depths / get_sizes(intersect(box, region)))[[1, 0, 1, 0]] >= 0.7 * depths / get_sizes(box)
        for box in boxes.values()
    ]
    sides, coverage = {}, 1
    for end, other in permutations([first, second]):
        is_slanted = end.is_touching & end.find_cut_sides(other.box) & np.all(is_convex, 0)
        is_slanted &= depths >= 0.7 * get_sizes(intersect(boxes[end], region))
        sides[end] = end.find_cut_sides(other.tile) & ((iou > 0.6) | is_slanted)
        coverage = end.compute_coverage(other.tile)[sides[end]].min(initial=coverage)
    priority = iou**6 * (first.score * second.score) ** 2 * max(coverage, 0.01) ** 4
    return priority * compute_iou(*boxes.values()) ** 0.5, sides


def find_open_sides(leader):
    """The sides that no other tile of the leader's object contains and extends beyond."""
    is_open = np.ones(4, bool)
    for member in leader.members:
        is_covered = leader.compute_coverage(member.tile) > 0.99
        is_open &= ~(leader.find_cut_sides(member.tile) & is_covered)
    return is_open


def join_objects(leaders):
    """Step 3. By priority, a link at an open side unites two objects whose members can all join."""
    links = [find_link(*pair) for pair in combinations(leaders, 2) if can_join(*pair)]
    for _, sides in sorted(links, key=lambda link: -link[0]):
        if any((sides[end] & find_open_sides(end)).any() for end in sides):
            first, second = sides
            if all(can_join(*pair) for pair in product(first.members, second.members)):
                members = first.members + second.members
                for member in members:
                    member.members = members
    return list({id(leader.members): leader.members for leader in leaders}.values())


def complete_object(members):
    """Step 4. Fragments take the best whole box, or else the enclosing one. Returns the whole."""
    box = OUTWARDS * np.max([OUTWARDS * member.box for member in members], 0)
    score = np.mean([member.score for member in members])
    wholes = [
        member
        for member in members
        if not member.find_cut_sides(box).any()
        and compute_area(member.box) >= 0.7 * compute_area(box)
    ]
    whole = max(wholes, key=lambda member: member.score, default=None)
    if whole:
        box, score = whole.box, whole.score
    fragments = [member for member in members if member.find_cut_sides(box).any()]
    for fragment in fragments:
        fragment.new_box = box
        fragment.new_score *= min(score / fragment.score, 1) ** 0.25
        is_seen = ~fragment.find_cut_sides(box) & (abs(box - fragment.box) < 0.2 * get_sizes(box))
        for follower in fragment.followers:
            follower.new_box = np.where(is_seen, follower.box, box)
    return whole, fragments


def apply_votes(leader, leaders, is_fragment):
    """Step 5. Every other tile that has a box there, of any label, votes on the score."""
    box, votes, factor = leader.new_box, {tuple(leader.tile): leader.new_score}, 1
    max_loss, enclosing_tiles = 0, set()
    for other in leaders:
        if other.shares_tile(leader):
            continue
        if iou := compute_iou(intersect(box, other.tile), intersect(other.box, other.tile)):
            vote = other.score * min(iou / 0.85, 1) ** 2 * (other.label == leader.label)
            votes[tuple(other.tile)] = max(vote, votes.get(tuple(other.tile), 0))
            max_loss = max(max_loss, other.score)
            if len(leader.members) == 1 and leader.find_cut_sides(other.tile).any():
                factor = 0.45
            is_inside = compute_area(intersect(box, other.box, other.tile)) > 0.8 * compute_area(
                box
            )
            is_higher = other.label == leader.label and other.score > leader.score
            if is_fragment and is_inside and is_higher and leader.find_cut_sides(other.tile).any():
                enclosing_tiles.add(tuple(other.tile))
    if any(votes[tile] < 0.5 * leader.new_score for tile in enclosing_tiles):
        factor = 0.45
    tiles = np.array(list(votes))
    areas = compute_area(box) / np.array([compute_area(tile) for tile in tiles])
    visible = np.array([compute_area(intersect(box, tile)) for tile in tiles]) / compute_area(box)
    mean_vote = np.average(list(votes.values()), weights=visible**3 * areas / (areas + 0.04))
    resolutions = areas / (areas + 0.003)
    factor *= resolutions[0] / resolutions.max()
    leader.new_score = factor * np.sqrt(leader.new_score * min(mean_vote, leader.new_score))
    leader.new_score = max(leader.new_score, leader.score - max_loss)


def stitch_tiles(boxes, scores, labels, tiles):
    """The boxes and scores that `merge(tiles=)` goes on to merge."""
    detections = [Detection(*row) for row in zip(boxes, scores, labels, tiles, strict=True)]
    leaders = select_leaders(detections)
    for members in join_objects(leaders):
        whole, fragments = complete_object(members) if len(members) > 1 else (None, [])
        for member in members:
            apply_votes(member, leaders, member in fragments)
        if whole:  # it must lead its fragments
            whole.new_score = max(member.new_score for member in [whole, *fragments])
            for fragment in fragments:
                fragment.new_score = min(fragment.new_score, 0.999999 * whole.new_score)
    for leader in leaders:
        for follower in leader.followers:
            follower.new_score *= leader.new_score / leader.score
    new_boxes, new_scores = zip(*((row.new_box, row.new_score) for row in detections), strict=True)
    return np.array(new_boxes), np.array(new_scores)
