import json
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from distributed import LocalCluster
from ruamel.yaml import YAML

from mixnms import Settings
from mixnms.evaluation import Candidates, Scheduler, compare
from mixnms.evaluation.experiments import scheduling
from mixnms.evaluation.experiments.config import Config
from mixnms.evaluation.experiments.entries import DetectorEntry

CONFIGS = Path(__file__).parents[2] / "configs"
GRID = [
    {"use": "nms", "best_of": {"iou_threshold": [0.95, 0.5, 0.01]}},
    {"use": "mixnms", "grid": {"dim": [2, 4]}},
]


def ap_by_cell(path):
    results = json.loads(path.read_text())["results"]
    return {(row["method"], row["detector"]): (row["AP"], row["gain_low"]) for row in results}


def test_a_grid_gives_a_row_a_point_and_a_search_its_best(
    write_config, run_command, work_directory
):
    config = write_config(methods=GRID, detectors={"a": "a.npz", "b": "b.npz"})
    assert "mixnms, dim 4" in run_command("eval", config)
    summary = json.loads((work_directory / "results/config.json").read_text())
    assert list(summary["mean_gain"]) == ["NMS", "mixnms, dim 2", "mixnms, dim 4"]
    nms, _, actual, *_ = summary["results"]
    assert nms["setting"] == "iou_threshold 0.5"
    assert nms["AP"] == max(tried["AP"] for tried in nms["tried"])
    assert actual["gain"] == pytest.approx(actual["AP"] - nms["AP"])
    assert actual["gain_low"] < actual["gain"] < actual["gain_high"]
    assert nms["gain_low"] == nms["gain_high"] == 0, "the resamples are not paired"


def test_an_interrupted_run_resumes(write_config, work_directory, monkeypatch):
    config, scheduler = write_config(methods=GRID), Scheduler(cache=work_directory / "cache")
    score_run, scored = scheduling.score_run, []

    def interrupted_once(*arguments):
        scored.append(arguments[0])
        if len(scored) == 4:
            raise KeyboardInterrupt
        return score_run(*arguments)

    monkeypatch.setattr(scheduling, "score_run", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        compare(config, scheduler)
    resumed = compare(config, scheduler)
    assert len(scored) == 3 + 3 + 1, "three settings searched, three rows, and the interrupted run"
    assert resumed.gain("mixnms, dim 4") == compare(config).gain("mixnms, dim 4")


def test_the_cache_notices_other_data(write_config, work_directory):
    config, scheduler = write_config(), Scheduler(cache=work_directory / "cache")
    before = compare(config, scheduler).cells["NMS"]["a"].metrics
    (work_directory / "b.npz").replace(work_directory / "a.npz")
    after = compare(config, scheduler).cells["NMS"]["a"].metrics
    assert after == compare(config).cells["NMS"]["a"].metrics != before


@pytest.mark.slow
def test_processes_and_dask_give_the_same_figures(write_config, run_command, work_directory):
    config = write_config(methods=GRID)
    run_command("eval", config, "-o", "serial.json")
    run_command("ablate", config, "-o", "processes", "--jobs", 2)
    with LocalCluster(host="127.0.0.1", n_workers=1, dashboard_address=None) as cluster:
        run_command("ablate", config, "-o", "dask", "--dask", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks >= 5
    expected = ap_by_cell(work_directory / "serial.json")
    assert ap_by_cell(work_directory / "processes/results.json") == expected
    assert ap_by_cell(work_directory / "dask/results.json") == expected


def test_eval_does_not_overwrite_an_input(write_config, run_command):
    assert "is also an input" in run_command("eval", write_config(), "-o", "truth.json", fails=True)


def test_a_candidates_file_is_no_config(work_directory, run_command):
    assert "a.npz: is a candidates file" in run_command("eval", "a.npz", fails=True)


@pytest.fixture
def no_data(monkeypatch):
    """The data directory is not there, and a fit, which has its own tests, takes no time."""
    monkeypatch.delenv("MIXNMS_DATA", raising=False)
    monkeypatch.setattr(scheduling, "fit_method", lambda *_: Settings().kernel_config.scorer)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tiled candidates")
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_runs_on_the_users_files(work_directory, no_data, path):
    for name in "ab" if path.stem == "tiles" else "":
        plain = Candidates.load(f"{name}.npz")
        windows = np.resize([[0, 0, 640, 480], [0, 0, 600, 480]], plain.boxes.shape)
        replace(plain, tiles=windows).save(f"{name}.npz")
    own = {name: DetectorEntry(f"{name}.npz", annotations="truth.json") for name in "ab"}
    config = Config.load(path, own)
    one_setting_a_row = list({(run.row, run.detector): run for run in config.runs}.values())
    protocol = msgspec.structs.replace(config.protocol, resamples=0)
    comparison = compare(replace(config, runs=one_setting_a_row, protocol=protocol))
    assert len(comparison.cells) >= len(YAML().load(path)["methods"])
    assert all(cell.metrics.ap > 5 for row in comparison.cells.values() for cell in row.values())


def test_the_users_files_are_treated_as_the_configs(
    write_config, run_command, work_directory, no_data
):
    run_command("ablate", CONFIGS / "score_cut.yaml", "-c", "a.npz", "-a", "truth.json")
    run_command("eval", CONFIGS / "score_cut.yaml", "--data", write_config(), "-o", "data.json")
    by_hand = write_config(
        detectors={"a": {"files": "a.npz", "score_cut": 0.25}}, methods=[{"use": "nms"}]
    )
    expected = compare(by_hand).cells["NMS"]["a"].metrics.ap
    for path in ("results/score_cut/results.json", "data.json"):
        assert ap_by_cell(work_directory / path)["NMS", "a, score_cut 0.25"][0] == expected


def test_rows_that_need_another_detector_are_left_out(write_config, run_command):
    methods = [*GRID, {"use": "mixnms", "name": "fitted elsewhere", "fit": "others"}]
    with pytest.warns(UserWarning, match="fitted elsewhere is left out"):
        printed = run_command(
            "eval", write_config(methods=methods), "-c", "b.npz", "-a", "truth.json"
        )
    assert "b, 24 images" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-c", "a.npz"], "give --candidates and --annotations"),
        (["-c", "a.npz", "-a", "truth.json"], "two or more candidates files"),
        (["-c", "a.npz", "-c", "b.npz", "-a", "truth.json", "-o", "truth.json"], "also an input"),
    ],
)
def test_mistakes_with_the_users_files(work_directory, run_command, arguments, cause):
    assert cause in run_command("eval", CONFIGS / "ensembles.yaml", *arguments, fails=True)
