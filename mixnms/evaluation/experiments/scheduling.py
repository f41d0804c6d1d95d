"""Running a comparison's work through joblib, and keeping each result as soon as it is there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import joblib
from rich.console import Console
from rich.progress import track

import mixnms
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.methods import Fittable, Method
from mixnms.evaluation.experiments.runs import Run, RunResult, fit_method, score_run
from mixnms.evaluation.metrics.summary import MetricConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Scheduler:
    """Where work runs and where its results are kept.

    Attributes:
        cache: The directory of a `joblib.Memory`, keyed by the data, options and code that
            made each result. None disables caching.
        jobs: joblib's `n_jobs`. None follows `joblib.parallel_config`, such as a Dask backend.
        progress: Whether to show a progress bar.
    """

    cache: Path | None = None
    jobs: int | None = None
    progress: bool = False

    def fit(
        self, runs: Sequence[Run], folds: Sequence[Mapping[str, Dataset]], seed: int
    ) -> list[Run]:
        """The runs with a scorer for each fold's fit images. Equal fits are made once."""
        keys: dict[Run, list[str]] = {run: [] for run in runs}
        work = {}
        for run, datasets in product(runs, folds):
            if run.fit_on and isinstance(run.method, Fittable):
                method, selected = run.method.for_fitting(), [datasets[name] for name in run.fit_on]
                keys[run].append(
                    _compute_key(method, [dataset.digest for dataset in selected], seed)
                )
                work[keys[run][-1]] = partial(fit_method, method, selected, seed)
        scorers = self._run_tasks("Fitting", work)
        return [replace(run, scorers=tuple(scorers[key] for key in keys[run])) for run in runs]

    def score(
        self,
        runs: Sequence[Run],
        datasets: Mapping[str, Dataset],
        protocol: MetricConfig,
        stage: str,
    ) -> list[RunResult]:
        keys, work = [], {}
        for run in runs:
            dataset = datasets[run.detector]
            scorers, folds = [it.to_json() for it in run.scorers], run.get_image_folds(dataset)
            context = scorers, folds, dataset.digest, repr(dataset.resolve_protocol(protocol))
            keys.append(_compute_key(run.method, *context))
            work[keys[-1]] = partial(score_run, run, dataset, protocol)
        results = self._run_tasks(stage, work)
        return [results[key] for key in keys]

    def _run_tasks(self, description: str, work: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        run_task = joblib.Memory(self.cache, verbose=0).cache(_run_task, ignore=["task"])
        parallel = joblib.Parallel(self.jobs, return_as="generator", batch_size=1, max_nbytes=None)
        results = parallel(joblib.delayed(run_task)(*item) for item in work.items())
        console, is_hidden = Console(stderr=True), not (self.progress and work)
        results = track(results, description, len(work), console=console, disable=is_hidden)
        return dict(zip(work, results, strict=True))


def _run_task(key: str, task: Callable[[], T]) -> T:
    """`key` identifies the result to `joblib.Memory`, which would be slow to hash `task`."""
    return task()


def _compute_key(method: Method, *context: object) -> str:
    package, scorer = Path(mixnms.__file__).parent / "evaluation", None
    if isinstance(method, Fittable):
        package, scorer = package.parent, method.get_scorer().to_json()
    return joblib.hash([repr(method), scorer, _hash_source_files(package), *context])


@cache
def _hash_source_files(directory: Path) -> str:
    """Changes with any edit, which invalidates the results of the old code."""
    files = sorted(path for path in directory.rglob("*") if path.suffix in (".py", ".json"))
    return joblib.hash([path.read_bytes() for path in files])
