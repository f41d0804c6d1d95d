"""Fit a scorer's network: from scratch, as for the default, or starting from another scorer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.training.augmentations import (
    ALL_AUGMENTATIONS,
    USER_AUGMENTATIONS,
    Augmentation,
    build_augmented_sets,
    count_objects,
)
from mixnms.evaluation.training.loss import ScorerLoss
from mixnms.evaluation.training.model import TrainableNetwork, compute_std_scale, initialize_network
from mixnms.evaluation.training.samples import Samples, draw_samples
from mixnms.scorer import Network, Scorer
from mixnms.settings import Settings

AnnotatedCandidates = Sequence[tuple[Candidates, Annotations]]
"""Each detector's candidates, and the ground truth of the same images."""

BATCH = 2048
MAX_EPOCHS = 100
"""Per round, so that a fit on few images is short."""
ANCHOR_STRENGTH = 8.0
"""`TrainingConfig.anchor` for `refine_scorer`, before division by the object count."""


class TrainingConfig(NamedTuple):
    augmentations: Sequence[Augmentation]
    rounds: int
    """Targets depend on the ranking, so each round assigns them again."""
    steps_per_round: int
    learning_rate: float
    weight_decay: float = 0.0
    anchor: float = 0.0
    """The penalty on the squared distance from the start's weights."""


FROM_SCRATCH = TrainingConfig(
    ALL_AUGMENTATIONS, rounds=3, steps_per_round=800, learning_rate=0.015, weight_decay=0.2
)
REFINING = TrainingConfig(USER_AUGMENTATIONS, rounds=2, steps_per_round=250, learning_rate=0.01)


def fit_scorer(detectors: AnnotatedCandidates, settings: Settings, seed: int) -> Scorer:
    """The default's recipe: a new network for these settings, meant for other detectors too."""
    start = initialize_network(torch.Generator().manual_seed(seed))
    return _train_network(detectors, settings, start, FROM_SCRATCH, seed)


def refine_scorer(detectors: AnnotatedCandidates, settings: Settings, seed: int) -> Scorer:
    """Move the settings' scorer towards these detectors, the further the more objects they have."""
    objects = max(count_objects(ground_truth) for _, ground_truth in detectors)
    config = REFINING._replace(anchor=ANCHOR_STRENGTH / objects)
    return _train_network(detectors, settings, settings.kernel_config.scorer.network, config, seed)


@torch.inference_mode(False)
@torch.enable_grad()
def _train_network(
    detectors: AnnotatedCandidates,
    settings: Settings,
    start: Network,
    config: TrainingConfig,
    seed: int,
) -> Scorer:
    rng = np.random.default_rng(seed)
    reduction = settings.reduction_for(settings.kernel_config.scorer)
    detectors = [each for each in detectors if len(each[0].scores)]
    sets = list(build_augmented_sets(detectors, config.augmentations, rng))
    if not sets:
        raise ValueError("there are no candidates to fit on")
    classes = np.unique(np.concatenate([each.candidates.labels for each in sets]))

    def draw_with(network: Network) -> Samples:
        scorer = Scorer(reduction, network)
        return draw_samples(sets, replace(settings, scorer=scorer), classes, rng)

    samples = draw_with(start)
    model = TrainableNetwork(start, samples.features.square().mean(0).sqrt() + 0.05)
    loss, start_units = ScorerLoss(sets, len(classes)), model.units.detach().clone()
    parameters = [*model.parameters(), *loss.parameters()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)
    steps = min(config.steps_per_round, MAX_EPOCHS * len(_split_batches(samples)))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config.learning_rate, config.rounds * steps, pct_start=0.1
    )
    for round_index in range(config.rounds):
        samples = draw_with(model.to_network()) if round_index else samples
        batches = _split_batches(samples)
        for step in range(steps):
            batch = batches[step % len(batches)]
            moved = (model.units - start_units).square().sum()
            optimizer.zero_grad()
            (loss(model(batch), batch, 1 / len(batches)) + config.anchor * moved).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        ratios = [(it.edge_errors / model(it).stds)[it.error_weight > 0] for it in batches]
    return Scorer(reduction, model.to_network(compute_std_scale(torch.cat(ratios))))


def _split_batches(samples: Samples) -> list[Samples]:
    parts = (field.tensor_split(-(-len(field) // BATCH)) for field in samples)
    return [Samples(*fields) for fields in zip(*parts, strict=True)]
