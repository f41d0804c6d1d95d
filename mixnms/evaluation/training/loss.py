"""The training loss of a scorer.

The first part ranks hypotheses by the fraction of COCO's IoU thresholds at which they match. The
second keeps the meaning of a score threshold: about as many boxes pass it as after NMS, few of
those are duplicates, and few were lifted over it. The third leaves alone the scores of a detector
that needs no NMS. The last part fits the error bars.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mixnms.evaluation.training.augmentations import THRESHOLDS, AugmentedSet, count_objects
from mixnms.evaluation.training.model import Prediction, recalibrate_logits
from mixnms.evaluation.training.samples import Samples
from mixnms.formulas.features import IS_ALTERNATIVE

DRIFT_PENALTY = (0.05, 0.01)
"""For each of `THRESHOLDS`. Duplicates are counted above the first."""
PROMOTION_PENALTY = 0.3
PROMOTED_LOGIT = -1.3
"""The penalty is for raising logits near this one, just below that of 0.25. In a video, one false
box that is lifted over the threshold is lifted in every frame."""
FINAL_PENALTY = 1.0
"""For changing the score of a confident object in an augmentation that `is_final`."""
SHARPNESS = 5.0
"""Of the smooth step that counts a logit as above a threshold."""
COUNT_SMOOTHING = 30
"""Added to counts, so that small ones weigh little."""
COUNT_MOMENTUM = 0.9
"""One batch counts a set's boxes too noisily, so counts are an exponential moving average."""
ERROR_BAR_WEIGHT = 0.1


class ScorerLoss(torch.nn.Module):
    """Its parameters absorb what AP ignores: each set's score scale, and each class's offset."""

    def __init__(self, sets: Sequence[AugmentedSet], classes: int) -> None:
        super().__init__()
        self.calibrations = torch.nn.Parameter(torch.zeros(len(sets), 3))
        self.class_offsets = torch.nn.Parameter(torch.zeros(len(sets) * classes))
        self.weights = torch.tensor([it.weight for it in sets])
        self.duplicate_penalties = torch.tensor([it.augmentation.duplicate_penalty for it in sets])
        self.is_final = torch.tensor([it.augmentation.is_final for it in sets])
        self.nms_counts = torch.tensor([it.nms_counts for it in sets]) + float(COUNT_SMOOTHING)
        objects = torch.tensor([[count_objects(it.ground_truth)] for it in sets]) + COUNT_SMOOTHING
        # Boxes beyond the number of objects are mostly false: losing some of those costs little.
        self.drift_weights = (objects / self.nms_counts).clamp(max=1) * torch.tensor(DRIFT_PENALTY)
        self.counts = self.nms_counts - COUNT_SMOOTHING

    def forward(self, predicted: Prediction, batch: Samples, batch_fraction: float) -> Tensor:
        leader_logits = batch.features[:, 0]
        calibrations = self.calibrations.index_select(0, batch.set_index)
        logits = recalibrate_logits(leader_logits + predicted.change, calibrations)
        logits = logits + self.class_offsets.index_select(0, batch.ranking)
        ranking = binary_cross_entropy_with_logits(logits, batch.true_fraction, batch.weight)
        is_near = (-(leader_logits - PROMOTED_LOGIT).square()).exp()
        promotion = (predicted.change.relu().square() * is_near * batch.weight).mean()
        is_held = self.is_final[batch.set_index] & (batch.leader_score > THRESHOLDS[0])
        is_held &= batch.features[:, IS_ALTERNATIVE] == 0
        held = (predicted.change.square() * is_held * batch.weight).mean()
        laplace = (predicted.stds.log() + batch.edge_errors / predicted.stds).mean(1)
        return (
            ranking
            + self._compute_threshold_loss(predicted.scores, batch, batch_fraction)
            + PROMOTION_PENALTY * promotion
            + FINAL_PENALTY * held
            + ERROR_BAR_WEIGHT * (laplace * batch.error_weight).mean()
        )

    def _compute_threshold_loss(
        self, scores: Tensor, batch: Samples, batch_fraction: float
    ) -> Tensor:
        """For other numbers of boxes above `THRESHOLDS` than NMS leaves, and for duplicates."""
        margins = scores.logit(1e-6)[:, None] - torch.tensor(THRESHOLDS).logit()
        above = (SHARPNESS * margins).sigmoid() * (batch.sampling_weight / batch_fraction)[:, None]
        terms = torch.cat([above, above[:, :1] * batch.duplicate[:, None]], 1)
        totals = torch.zeros(len(self.counts), terms.shape[1]).index_add(0, batch.set_index, terms)
        boxes, duplicates = totals[:, :-1], totals[:, -1]
        self.counts = boxes.detach().lerp(self.counts, COUNT_MOMENTUM)
        boxes = self.counts + (boxes - boxes.detach())  # the average, with this batch's gradient
        drift = ((boxes + COUNT_SMOOTHING) / self.nms_counts).log().square() * self.drift_weights
        penalties = drift.sum(1) + self.duplicate_penalties * duplicates / self.nms_counts[:, 0]
        return self.weights @ penalties / self.weights.sum()
