"""Candidates files, COCO evaluation, ablations and fitting. Needs the `eval` extra."""

from mixnms.evaluation.experiments.comparison import Comparison, compare, evaluate
from mixnms.evaluation.experiments.fitting import FitResult, fit
from mixnms.evaluation.experiments.merging import merge_files
from mixnms.evaluation.experiments.scheduling import Scheduler
from mixnms.evaluation.files.annotations import Annotations
from mixnms.evaluation.files.candidates import Candidates
from mixnms.evaluation.files.results import load_results, save_results
from mixnms.evaluation.metrics.summary import Metrics

__all__ = [
    "Annotations",
    "Candidates",
    "Comparison",
    "FitResult",
    "Metrics",
    "Scheduler",
    "compare",
    "evaluate",
    "fit",
    "load_results",
    "merge_files",
    "save_results",
]
