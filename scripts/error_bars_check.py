"""How well `result.std` matches the real errors, on images left out of the fit.

    python scripts/error_bars_check.py

The default's recipe is fitted on half of the images, and checked on the other half of every
set. The edges are those of detections above 0.25 that match an object at IoU 0.5.
"""

from zlib import crc32

import numpy as np
import typer
from fit_default_scorers import load_sets
from scipy.stats import spearmanr

import mixnms
from mixnms.cli.common import print_tables
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import Mixnms
from mixnms.evaluation.experiments.runs import Run, collect_calibration_samples, fit_method
from mixnms.evaluation.report.tables import TextTable


def split_by_hash(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split by a hash of the id, so that an image is in the same half of every set."""
    image_ids = dataset.ground_truth.image_ids.tolist()
    return dataset.split({id_ for id_ in image_ids if crc32(str(id_).encode()) % 2})


def compute_coverage(dataset: Dataset, scorer: mixnms.Scorer) -> tuple[float, float]:
    """The percentage of edges within 1.645 std, and the rank correlation of std and error."""
    run = Run("", "", Mixnms(score_threshold=0.25), scorers=(scorer,))
    samples = collect_calibration_samples(run, [dataset])
    matched = samples.select_rows(samples.is_matched)
    errors, stds = np.abs(matched.errors).ravel(), matched.stds.ravel()
    return 100 * (errors <= 1.645 * stds).mean(), spearmanr(errors, stds)[0]


def main() -> None:
    sets, fitted_on = load_sets()
    scorer = fit_method(Mixnms(), [split_by_hash(sets[name])[0] for name in fitted_on], seed=0)
    rows = []
    for name, dataset in sets.items():
        coverage, correlation = compute_coverage(split_by_hash(dataset)[1], scorer)
        rows.append([name, f"{coverage:.1f}", f"{correlation:.2f}"])
    header = ["set", "within 1.645 std, %", "rank correlation"]
    print_tables([TextTable("Error bars", header, rows)])


if __name__ == "__main__":
    typer.run(main)
