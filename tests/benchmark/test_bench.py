"""The benchmark cases are fair, and the command works. No test depends on a measured time."""

import itertools
import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torchvision.ops import box_convert, box_iou
from typer.testing import CliRunner

from mixnms.benchmark import baselines, timing
from mixnms.benchmark.jobs import JOBS, select_workloads
from mixnms.benchmark.startup import time_startup
from mixnms.benchmark.timing import (
    Implementation,
    measure_peak_bytes,
    select_typical_calls,
    time_interleaved,
)
from mixnms.benchmark.workloads import Workloads, rotate_image
from mixnms.cli import app


def run_first_call(implementation):
    return implementation.function(*implementation.calls[0])


def get_kept_scores(implementations):
    return {c.name: np.asarray(run_first_call(c)[1]) for c in implementations}


@pytest.mark.parametrize("on_arrays", [False, True])
@pytest.mark.parametrize(("workload", "count"), [("demo", 7), ("1k", 5)])
@pytest.mark.slow
def test_every_baseline_keeps_the_same_boxes(workload, count, on_arrays):
    kept = get_kept_scores(baselines.iter_nms(Workloads(None).load_images(workload), on_arrays))
    assert len(kept) == count
    for scores in kept.values():
        assert_allclose(scores, kept["torchvision"])


@pytest.mark.parametrize(
    ("job", "array_type"), [("merge", torch.Tensor), ("merge_arrays", np.ndarray)]
)
@pytest.mark.slow
def test_all_implementations_have_the_same_inputs_and_output_type(job, array_type):
    case = JOBS[job].build_case(Workloads(None), "demo")
    for implementation in [case.implementations[0], *case.baselines]:
        for actual, expected in zip(
            implementation.calls[0], case.implementations[0].calls[0], strict=True
        ):
            assert isinstance(actual, array_type)
            assert_array_equal(actual, expected, strict=True)
        assert [type(field) for field in run_first_call(implementation)] == [array_type] * 3


def test_rotated_baselines_keep_what_nms_keeps_before_the_rotation():
    images = Workloads(None).load_images("1k")[:1]
    expected = get_kept_scores(baselines.iter_nms(images, on_arrays=False))["torchvision"]
    kept = get_kept_scores(baselines.iter_rotated_nms([rotate_image(images[0], 30)]))
    assert len(kept) == 3
    for scores in kept.values():
        assert_allclose(scores, expected)


@pytest.mark.slow
def test_quadratic_baselines_skip_a_million_boxes():
    names = {
        baseline.name
        for baseline in baselines.iter_nms(Workloads(None).load_images("1m"), on_arrays=False)
    }
    assert names == {"lsnms", "powerboxes R-tree"}


def test_sizes_in_the_scales_workload_differ_a_thousandfold():
    (image,) = Workloads(None).load_images("scales")
    widths = image.boxes[:, 2] - image.boxes[:, 0]
    assert widths.max() > 1000 * widths.min() > 0


def to_xyxy(boxes):
    return box_convert(boxes[:, :4], "cxcywh", "xyxy")


# For the jobs whose output does not begin with xyxy boxes: how to read the first image's.
BOXES_IN = {
    "merge_batch": lambda images: images[0][0],
    "merge_dense": lambda out: out[0][:, :4] if isinstance(out, list) else to_xyxy(out[0]),
    "rotated": lambda out: to_xyxy(out[0]),
    "torchvision": lambda images: images[0]["boxes"],
    "ultralytics": lambda results: results[0].boxes.xyxy,
    "supervision": lambda detections: detections.xyxy,
    "export": lambda outputs: outputs[0].reshape(-1, 6)[:, :4],
    "sahi": lambda result: [p.bbox.to_xyxy() for p in result.object_prediction_list],
}


def assert_implementations_agree(job, workload, workloads):
    """Each implementation returns one of the first baseline's three best boxes."""
    case = JOBS[job].build_case(workloads, workload)
    assert all(implementation.name.startswith("mixnms") for implementation in case.implementations)
    others = list(case.baselines)
    assert not any(baseline.name.startswith("mixnms") for baseline in others)
    get_boxes = BOXES_IN.get(job, lambda output: output[0])
    outputs = {
        implementation.name: torch.tensor(np.asarray(get_boxes(run_first_call(implementation))))
        for implementation in others + case.implementations
    }
    expected = next(iter(outputs.values()))[:3].float()
    for name, boxes in outputs.items():
        assert (box_iou(expected, boxes.float()) > 0.7).any(), name


@pytest.mark.slow
@pytest.mark.parametrize("job", [job for job in JOBS if job not in ("reduce_mixture", "sahi")])
def test_each_job_without_data_at_twice_the_size(job):
    workload = select_workloads([job], [], has_data=False)[job][0]
    assert_implementations_agree(job, workload, Workloads(None, scale=2))


@pytest.mark.slow
@pytest.mark.parametrize("job", [name for name, job in JOBS.items() if job.real])
def test_each_job_on_real_data(job, data_dir):
    assert_implementations_agree(job, JOBS[job].real[0], Workloads(data_dir))


def test_scale_puts_images_side_by_side():
    images = Workloads(None).load_images("demo")
    (joined,) = Workloads(None, scale=3).load_images("demo")
    parts = np.split(joined.boxes, np.cumsum([len(image.boxes) for image in images])[:-1])
    for index, (part, image) in enumerate(zip(parts, images, strict=True)):
        assert_allclose(part - index * np.array([640, 0, 640, 0]), image.boxes, atol=1e-3)


def test_the_heads_with_many_classes_have_the_documented_candidates():
    (untrained,) = Workloads(None).load_heads("untrained")
    assert untrained.shape == (1, 4 + 1203, 8400)
    assert (untrained[0, 4:] - 0.01).abs().max() < 0.002
    (head,) = Workloads(None).load_heads("many-classes")
    is_candidate = head[0, 4:] > 0.001
    assert (is_candidate.sum(), is_candidate.any(0).sum()) == (
        pytest.approx(30_000, rel=0.01),
        3000,
    )


def test_implementations_alternate_and_each_cold_call_follows_a_flush(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "flush_caches", lambda: events.append("-"))
    time_interleaved(
        [Implementation(name, events.append, [(name,)]) for name in "ab"], [1], rounds=2
    )
    sequence = "".join(event for event, _ in itertools.groupby(events))
    assert sequence == "ab" + ("-a-b" * 10 + "ab") * 2


def test_a_cold_call_gets_new_copies_and_its_thread_count():
    original, seen, threads = torch.zeros(3), [], torch.get_num_threads()

    def record_call(tensors):
        seen.append((tensors[0].add_(1).tolist(), torch.get_num_threads()))

    Implementation("a", record_call, [([original],)], threads=3).time_cold_call(0)
    assert seen == [([1, 1, 1], 3)]
    assert not original.any()
    assert torch.get_num_threads() == threads


def test_the_time_that_a_framework_reports_is_used():
    implementation = Implementation("a", float, [(2,), (4,)], read_seconds=lambda seconds: seconds)
    assert time_interleaved([implementation], [0, 0], rounds=1)["a"][:2] == (3, None)


def test_the_cold_calls_have_the_mean_size_of_the_workload():
    sizes = np.random.default_rng(0).exponential(45, 200)
    assert sizes[select_typical_calls(sizes, 16)].mean() == pytest.approx(sizes.mean(), rel=0.05)


def test_peak_memory_sees_what_was_freed_again():
    _, peak = measure_peak_bytes(lambda: np.ones(10_000_000).sum())
    if peak is None:
        pytest.skip("needs Linux with glibc")
    assert peak == pytest.approx(80e6, rel=0.2)


@pytest.mark.slow
def test_startup_runs_the_checkout_that_it_is_given_first_with_an_empty_cache(tmp_path):
    (tmp_path / "mixnms").mkdir()
    (tmp_path / "mixnms" / "__init__.py").write_text(
        "import os, pathlib\n"
        "cache = pathlib.Path(os.environ['NUMBA_CACHE_DIR'])\n"
        "print(len(list(cache.iterdir())), file=open('files_in_cache', 'a'))\n"
        "(cache / 'kernel').touch()\n"
        "merge = merge_dense = fuse = lambda *arguments, **options: None\n"
    )
    assert len(time_startup(tmp_path)) == 4
    assert (tmp_path / "files_in_cache").read_text().split() == ["0", "1"]


def run_bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", *map(str, arguments)], env={"MIXNMS_DATA": None}, catch_exceptions=False
    )


@pytest.mark.slow
def test_the_command_writes_ratios_and_a_plot(tmp_path):
    files = ["-o", tmp_path / "b.json", "--plot", tmp_path / "b.png"]
    output = run_bench(
        "merge", "-l", "100", "-p", "torchvision", "-p", "lsnms", "--rounds", 1, *files
    )
    assert "cold / warm cache" in output.output
    (case,) = json.loads((tmp_path / "b.json").read_text())["races"]
    for cache_state in "in_place", "hot_loop":
        figures = {timing["name"]: timing[cache_state] for timing in case["timings"]}
        expected = figures["mixnms.merge"]
        ratios = [
            figures[baseline]["seconds_per_image"] / expected["seconds_per_image"]
            for baseline in ("torchvision", "lsnms")
        ]
        assert expected["times_reference"] == pytest.approx(ratios[0])
        assert expected["times_fastest_peer"] == pytest.approx(min(ratios))
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_scale_reports_the_growth_in_time(tmp_path):
    arguments = "reduce_mixture", "--scale", 2, "--rounds", 1, "-o", tmp_path / "b.json"
    assert "growth" in run_bench(*arguments).output
    results = json.loads((tmp_path / "b.json").read_text())["races"]
    assert [result["boxes_per_image"] for result in results] == [1000, 2000]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sahi"], "needs real data"),
        (["marge"], "unknown job 'marge'"),
        (["fuse", "-l", "heavy"], "unknown workload 'heavy'.*two-models"),
        (["merge", "-l", "heavy"], "set MIXNMS_DATA"),
        (["merge", "-l", "100", "-p", "lsmns"], "no baseline.*lsnms"),
        (["fuse", "--plot", "p.png"], "--plot needs"),
        (["startup", "--baseline", "tests"], "a directory that contains mixnms"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_bench(*arguments)
