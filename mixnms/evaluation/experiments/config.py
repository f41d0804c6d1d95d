"""The YAML file that describes a comparison."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import asdict, replace

from mixnms.evaluation.experiments.datasets import SPLIT_RULE
from mixnms.evaluation.experiments.entries import (
    AnnotationsEntry,
    DetectorEntries,
    DetectorEntry,
    MethodEntry,
    NotEmpty,
    YoloEntry,
)
from mixnms.evaluation.experiments.methods import Fittable, Method, NmsRescorer
from mixnms.evaluation.experiments.runs import Run, describe_options
from mixnms.evaluation.files.access import prefix_errors, read_yaml
from mixnms.evaluation.files.geometry import is_rotated
from mixnms.evaluation.files.results import load_boxes
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.saving import PathLike
from mixnms.settings import BUILT_IN_SCORERS

MAX_RUNS = 10_000


class _ConfigFile(MetricConfig, frozen=True):
    detectors: Annotated[dict[str, object], NotEmpty]
    methods: Annotated[list[MethodEntry], NotEmpty]
    annotations: AnnotationsEntry = ""
    test_images: Annotated[float, msgspec.Meta(gt=0, le=1)] | str = "all"
    folds: Annotated[int, msgspec.Meta(ge=2, le=20)] | None = None
    fit_detectors: dict[str, object] | list[str] = msgspec.field(default_factory=dict)
    photos: str | None = None


@dataclass(frozen=True)
class Config:
    """A checked config, with its paths resolved and its grids expanded into runs."""

    path: Path
    detectors: DetectorEntries
    runs: list[Run]
    protocol: MetricConfig
    test_images: float | str
    folds: int | None
    fit_detectors: DetectorEntries
    inputs: list[str]

    @classmethod
    def load(cls, path: PathLike, own: DetectorEntries | None = None) -> Config:
        """With `own`, the config runs on those detectors, and its own files need not exist."""
        path = Path(path)
        resolve_path = _PathResolver(path)
        with prefix_errors(path, TypeError):
            if zipfile.is_zipfile(path):
                raise ValueError(
                    "is a candidates file, and a YAML config belongs here; for a verdict on it, "
                    f"run: mixnms compare {path} --annotations FILE"
                )
            file = read_yaml(path, _ConfigFile)
            if own:
                detectors = _apply_config_filters(own, file)
                methods = _filter_feasible(file.methods, own)
                resolve_path.seen += [path for it in own.values() for path in it.list_inputs()]
                fit_entries = {f"{name} (raw)": entry for name, entry in own.items()}
            else:
                detectors = _resolve_detectors(file.detectors, file, resolve_path)
                fit_entries = _resolve_fit_detectors(file, detectors, resolve_path)
                methods = file.methods
            count = len(detectors) * sum(entry.count_runs() for entry in methods)
            if count > MAX_RUNS:
                raise ValueError(f"describes {count:,} runs, and the limit is {MAX_RUNS:,}")
            if file.folds and file.test_images != "all":
                raise ValueError("has both folds and test_images; choose one")
            runs = _build_runs(methods, detectors, fit_entries, resolve_path)
            split = file.test_images
            if isinstance(split, str) and not SPLIT_RULE.fullmatch(split):
                split = resolve_path(split)
            return cls(
                path=path,
                detectors=detectors,
                runs=runs,
                protocol=msgspec.convert(file, MetricConfig, from_attributes=True),
                test_images=split,
                folds=file.folds,
                fit_detectors=fit_entries,
                inputs=resolve_path.seen,
            )


class _PathResolver:
    """Resolves a config's paths, and records them as inputs that must not be overwritten."""

    def __init__(self, config: Path) -> None:
        self.directory, self.seen = config.parent, [str(config)]

    def __call__(self, text: str) -> str:
        expanded = os.path.expandvars(text.replace("\\", "/"))
        # A variable is the shell's, so a relative one starts from the working directory.
        path = (Path() if text.startswith("$") else self.directory) / Path(expanded).expanduser()
        if not path.exists():
            if unset := re.search(r"\$\{?(\w+)", expanded):
                raise ValueError(f"the environment variable {unset[1]} is not set")
            raise ValueError(f"{path} does not exist")
        self.seen.append(str(path))
        return str(path)


def _resolve_detectors(
    entries: dict[str, object], file: _ConfigFile, resolve_path: _PathResolver
) -> DetectorEntries:
    """Entries with their paths resolved, and the config's annotations and photos as defaults."""
    detectors = {}
    for name, fields in entries.items():
        with prefix_errors(f"detector {name}"):
            entry = DetectorEntry.parse(fields)
            annotations, photos = entry.annotations or file.annotations, entry.photos or file.photos
            if not annotations:
                raise ValueError("has no annotations; name them for it, or for the whole config")
            detectors[name] = replace(
                entry,
                files=[resolve_path(path) for path in entry.list_files()],
                annotations=resolve_path(annotations)
                if isinstance(annotations, str)
                else YoloEntry(*map(resolve_path, asdict(annotations).values())),
                photos=photos and resolve_path(photos),
            )
    return detectors


def _resolve_fit_detectors(
    file: _ConfigFile, detectors: DetectorEntries, resolve_path: _PathResolver
) -> DetectorEntries:
    if isinstance(file.fit_detectors, list):
        if unknown := set(file.fit_detectors) - detectors.keys():
            raise ValueError(f"fit_detectors lists {min(unknown)}, which is not in detectors")
        return {name: detectors[name] for name in file.fit_detectors}
    if shared := detectors.keys() & file.fit_detectors.keys():
        raise ValueError(f"{min(shared)} is in both detectors and fit_detectors; rename one")
    return _resolve_detectors(file.fit_detectors, file, resolve_path)


def _apply_config_filters(own: DetectorEntries, file: _ConfigFile) -> DetectorEntries:
    """The user's detectors under each of the config's filters, and as an ensemble if it has one."""
    filters = {
        (len(it.list_files()) > 1, it.score_cut, it.after_nms, it.windows): None
        for it in map(DetectorEntry.parse, file.detectors.values())
    }
    detectors = {}
    for is_ensemble, score_cut, iou, windows in filters:
        group = own
        if is_ensemble:
            files = [path for entry in own.values() for path in entry.list_files()]
            if len(files) < 2:
                raise ValueError("compares ensembles, so it needs two or more candidates files")
            group = {" + ".join(own): replace(next(iter(own.values())), files=files)}
        changes = {"score_cut": score_cut, "after_nms": iou, "windows": windows}
        changes = {key: value for key, value in changes.items() if value not in (None, "all")}
        for name, entry in group.items():
            detectors[_join_name(name, changes)] = replace(entry, **changes)
    return detectors


def _filter_feasible(methods: list[MethodEntry], own: DetectorEntries) -> list[MethodEntry]:
    """The methods as they can run on the user's detectors, with a warning for each change."""
    sources = (load_boxes(path) for entry in own.values() for path in entry.list_files())
    tiled, rotated = map(
        any, zip(*((it.tiles is not None, is_rotated(it.boxes)) for it in sources), strict=True)
    )
    feasible = []
    for entry in methods:
        if rotated and not entry.get_method_class().takes_rotated:
            change = "is left out: it is for axis-aligned boxes"
        elif entry.fit == "others" and len(own) < 2:
            change = "is left out: it needs a second detector to fit on"
        elif tiled and entry.get_method_class().default_fit:
            change = "is left out: it cannot be fitted on tiled candidates"
        elif tiled and entry.fit:
            change = "uses the default scorer, since none can be fitted on tiled candidates"
            feasible.append(replace(entry, fit=None))
        else:
            feasible.append(entry)
            continue
        warnings.warn(f"{entry.title} {change}", stacklevel=3)
    return feasible


def _join_name(name: str, options: Mapping[str, object]) -> str:
    return f"{name}, {describe_options(options)}" if options else name


def _expand_grid(grid: Mapping[str, Sequence[object]]) -> Iterator[dict[str, object]]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _build_runs(
    entries: list[MethodEntry],
    detectors: DetectorEntries,
    fit_entries: DetectorEntries,
    resolve_path: _PathResolver,
) -> list[Run]:
    runs: list[Run] = []
    for entry in entries:
        for point in _expand_grid(entry.grid):
            row = _join_name(entry.title, point)
            with prefix_errors(f"method {row}", TypeError):
                if any(run.row == row for run in runs):
                    raise ValueError("appears twice; give each one a name")
                for choice in _expand_grid(entry.get_search_grid()):
                    method = _build_method(entry, [entry.options, point, choice], resolve_path)
                    for name in detectors:
                        fit_on = _select_fit_detectors(entry, name, detectors, fit_entries)
                        runs.append(Run(row, name, method, choice, fit_on))
    return runs


def _build_method(
    entry: MethodEntry, parts: list[dict[str, object]], resolve_path: _PathResolver
) -> Method:
    options: dict[str, object] = {}
    for part in parts:
        if repeated := options.keys() & part.keys():
            raise ValueError(f"{min(repeated)} is in more than one of options, grid and best_of")
        options |= part
    if entry.fit and "scorer" in options:
        raise ValueError("has both fit and scorer; choose one")
    if isinstance(scorer := options.get("scorer"), str) and scorer not in BUILT_IN_SCORERS:
        options["scorer"] = resolve_path(scorer)
    return entry.get_method_class().from_options(options)


def _select_fit_detectors(
    entry: MethodEntry, name: str, detectors: DetectorEntries, fit_entries: DetectorEntries
) -> tuple[str, ...]:
    """The detectors on whose fit images the scorer for detector `name` is fitted."""
    method_class = entry.get_method_class()
    has_scorer = "scorer" in entry.options | entry.grid | entry.best_of
    fit = entry.fit or (None if has_scorer else method_class.default_fit)
    if fit is None:
        return ()
    if not issubclass(method_class, Fittable):
        raise ValueError("has no scorer to fit")
    scored = detectors[name]
    if fit != "own":
        detectors = fit_entries or detectors
    is_ensemble = any(len(detector.list_files()) > 1 for detector in detectors.values())
    if is_ensemble and (fit != "own" or issubclass(method_class, NmsRescorer)):
        raise ValueError("an ensemble can only be fitted by mixnms, with `fit: own`")
    others = tuple(other for other, entry in detectors.items() if not entry.is_related(scored))
    if fit == "others" and not others:
        raise ValueError("`fit: others` needs at least two detectors of different families")
    return {"own": (name,), "all": tuple(detectors), "others": others}[fit]
