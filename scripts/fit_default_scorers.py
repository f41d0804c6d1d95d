"""Rebuild the scorers that ship in mixnms/data, in about a minute.

    python scripts/fit_default_scorers.py

They are fitted on all images of the `fit_detectors` of configs/sets.yaml, for the reduction that
the present files hold. No image is held out, so score them by that config's cross-validation.
"""

from pathlib import Path

import torch
import typer

from mixnms.evaluation.experiments.config import Config
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.entries import load_annotations
from mixnms.evaluation.experiments.methods import Mixnms
from mixnms.evaluation.experiments.runs import fit_method

ROOT = Path(__file__).parents[1]


def load_sets() -> tuple[dict[str, Dataset], list[str]]:
    """Every set by name, and the names of those that the default scorer is fitted on."""
    config = Config.load(ROOT / "configs/sets.yaml")
    sets = {
        name: entry.load(load_annotations(entry.annotations))
        for name, entry in config.detectors.items()
    }
    return sets, list(config.fit_detectors)


def main(seed: int = 0) -> None:
    torch.set_num_threads(1)  # the same sums on any number of cores
    sets, fitted_on = load_sets()
    for dim in 2, 4:
        path = ROOT / f"mixnms/data/scorer_{dim}d.json"
        fit_method(Mixnms({"dim": dim}), [sets[name] for name in fitted_on], seed).save(path)
        print(f"wrote {path}")


if __name__ == "__main__":
    typer.run(main)
