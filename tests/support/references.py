"""The box reduction written naively on `torch.distributions`, sharing no code with the library."""

import torch
from torch.distributions import MultivariateNormal, kl_divergence


def make_gaussian(gaussian_name, boxes):
    """Of xyxy boxes, or of cxcywhr ones if rotated."""
    if gaussian_name == "rotated":
        cos, sin = boxes[..., 4].deg2rad().cos(), boxes[..., 4].deg2rad().sin()
        axes = torch.stack([cos, sin, -sin, cos], -1).unflatten(-1, (2, 2)) * boxes[..., None, 2:4]
        return MultivariateNormal(boxes[..., :2], axes @ axes.mT / 12)
    low, high = boxes[..., :2], boxes[..., 2:]
    if gaussian_name == "axis_aligned_2d":
        return MultivariateNormal((low + high) / 2, ((high - low) ** 2 / 12).diag_embed())
    return MultivariateNormal(boxes, ((high - low).tile(2) ** 2 / 6).diag_embed())


def match_moments(gaussian_name, boxes, weights):
    """The closest Gaussian to a weighted mixture; for upright boxes, the closest diagonal one."""
    members, responsibilities = make_gaussian(gaussian_name, boxes), weights / weights.sum()
    spread = members.mean.T.cov(correction=0, aweights=weights)
    covariance = torch.einsum("n,nij->ij", responsibilities, members.covariance_matrix) + spread
    if gaussian_name != "rotated":
        covariance = covariance.diagonal().diag_embed()
    return MultivariateNormal(responsibilities @ members.mean, covariance)


class Reduction:
    """Seeds one class's boxes, which must come by descending score."""

    def __init__(self, gaussian_name, boxes, scores, radius, power):
        self.gaussian_name, self.boxes = gaussian_name, boxes.double()
        one_way = kl_divergence(
            make_gaussian(gaussian_name, self.boxes[:, None]),
            make_gaussian(gaussian_name, self.boxes[None]),
        )
        distances, rows = (one_way + one_way.T) / 2, torch.arange(len(boxes))
        self.leaders = []
        for row in rows.tolist():
            if not (distances[row, self.leaders] < radius).any():
                self.leaders.append(row)
        distances = distances[:, self.leaders]
        is_near = (distances < radius) & (rows[:, None] >= torch.tensor(self.leaders))
        nearest, choices = distances.where(is_near, torch.inf).topk(2, largest=False)
        self.allowed = is_near & torch.zeros_like(is_near).scatter(1, choices, True)
        self.weights = scores.double() ** power * (1 - nearest[:, 0] / radius)
        self.responsibilities = self.hard(choices[:, 0])

    def hard(self, components):
        return torch.nn.functional.one_hot(components, len(self.leaders)).double()

    def components(self, responsibilities):
        return [
            match_moments(self.gaussian_name, self.boxes, self.weights * share)
            for share in responsibilities.T
        ]

    def divergences(self, responsibilities):
        members = make_gaussian(self.gaussian_name, self.boxes)
        return torch.stack(
            [kl_divergence(members, each) for each in self.components(responsibilities)], 1
        )

    def objective(self, components):
        responsibilities = self.hard(components)
        return float(self.weights @ (responsibilities * self.divergences(responsibilities)).sum(1))

    def regroup(self, temperature):
        divergences = self.divergences(self.responsibilities).where(self.allowed, torch.inf)
        if temperature is None:
            self.responsibilities = self.hard(divergences.argmin(1))
        else:
            self.responsibilities = (
                (self.weights @ self.responsibilities).log() - divergences / temperature
            ).softmax(1)
