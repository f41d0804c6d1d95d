"""What `mixnms fit` gains over the default scorer on images that neither has seen.

    python scripts/fit_check.py workers pets09 stadtmitte faces yolov8n --images 50 --images 10

`fit` gets a random draw from the first half of a set, and its result is scored on the second half.
For the sets that the shipped scorer was fitted on, its recipe stands in, fitted on half of COCO's
images and without `workers`; the COCO sets are then reduced to the other half.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from error_bars_check import compute_coverage, split_by_hash
from fit_default_scorers import load_sets

from mixnms import Scorer
from mixnms.cli.common import print_tables
from mixnms.evaluation import fit
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import CalibratedNms, Method, Mixnms, Nms
from mixnms.evaluation.experiments.runs import Run, fit_method, score_run
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.evaluation.report.tables import TextTable

THRESHOLD = 0.25
HEADER = ["set", "images", "each draw", "mean", "above 0.25", "NMS at", "its gain", "coverage, %"]


def compute_ap(dataset: Dataset, method: Method, *scorers: Scorer) -> float:
    run = Run("", "", method, scorers=scorers)
    return score_run(run, dataset, MetricConfig(resamples=0)).metrics.ap


def measure_fits(dataset: Dataset, default: Scorer, images: int, draws: int) -> list[str]:
    """The gains of the fit over the default, and of its calibration for NMS at its best IoU."""
    image_ids = dataset.ground_truth.image_ids.tolist()
    pool, test = dataset.split(set(image_ids[len(image_ids) // 2 :]))
    options = {"scorer": default, "max_detections": dataset.max_detections or 100}
    scorers = []
    for seed in range(draws):
        drawn = np.random.default_rng(seed).permutation(pool.ground_truth.image_ids)[:images]
        sample = pool.split(set(drawn))[1]
        scorers.append(fit(sample.sources, sample.ground_truth, seed=seed, **options).scorer)

    def compute_gains(method: Method) -> list[float]:
        base = compute_ap(test, method, default)
        return [0.0 if it == default else compute_ap(test, method, it) - base for it in scorers]

    gains, cut_gains = compute_gains(Mixnms()), compute_gains(Mixnms(score_threshold=THRESHOLD))
    nms = ["", ""]
    if any(scorer.calibration for scorer in scorers):
        iou = max(Nms.search["iou_threshold"], key=lambda iou: compute_ap(test, Nms(iou)))
        nms = [str(iou), f"{np.mean(compute_gains(CalibratedNms(iou))):+.2f}"]
    coverage = np.mean([compute_coverage(test, scorer)[0] for scorer in scorers])
    means = [f"{np.mean(each):+.2f}" for each in (gains, cut_gains)]
    return [" ".join(f"{gain:+.2f}" for gain in gains), *means, *nms, f"{coverage:.1f}"]


def main(
    names: Annotated[list[str], typer.Argument(help="Sets of configs/sets.yaml.")],
    images: Annotated[list[int], typer.Option(help="How many `fit` gets. Repeatable.")],
    draws: int = 5,
    substitute: Annotated[Path, typer.Option(help="Where the refitted recipe is kept.")] = Path(
        "results/half_of_coco.json"
    ),
) -> None:
    sets, fitted_on = load_sets()
    coco = {name: split_by_hash(sets[name]) for name in fitted_on if name != "workers"}
    if not substitute.exists():
        substitute.parent.mkdir(parents=True, exist_ok=True)
        fit_method(Mixnms(), [seen for seen, _ in coco.values()], seed=0).save(substitute)
    for name in names:
        default = Scorer.load(substitute) if name in fitted_on else Mixnms().get_scorer()
        unseen = coco[name][1] if name in coco else sets[name]
        rows = [[name, str(it), *measure_fits(unseen, default, it, draws)] for it in images]
        print_tables([TextTable("AP over the default", HEADER, rows)])


if __name__ == "__main__":
    typer.run(main)
