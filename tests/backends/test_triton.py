"""The Triton backend against the Torch backend: on CUDA if there is one, else interpreted.

A call takes about a second in the interpreter, so most of these tests are marked slow.
"""

import os
import re
import runpy
import subprocess
import sys
from dataclasses import astuple, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from mixnms import batched_nms, merge, merge_batch, merge_dense, nms
from mixnms.conversion import call_config
from mixnms.scorer import Calibration, load_default_scorer
from tests.backends import triton_support as support

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
GPU_CHECK = ROOT / "scripts" / "gpu_check.py"
ROTATED = {"box_format": "cxcywhr"}
CALIBRATION = Calibration(
    bias=[0.02, -0.01, 0.03, 0.0, 0.2],
    label_offsets={1: [0.05, 0.0, -0.05, 0.01, -1.0]},
    aspect_weights=[0.01, 0.0, 0.0, -0.01, 0.3],
    aspect_squared_weights=[0.0, 0.01, 0.0, 0.0, -0.1],
    logit_weights=[0.0, 0.0, 0.01, 0.0, 0.1],
    aspect_mean=0.0,
    aspect_std=0.1,
    logit_mean=0.5,
    logit_std=1.5,
    std_scale=[1.0, 1.5, 0.5, 2.0],
)
CALIBRATED = {"scorer": replace(load_default_scorer(2), calibration=CALIBRATION)}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def run_interpreted():
    with support.start_interpreter() as pool:
        yield lambda *task: pool.submit(*task).result()


@pytest.fixture(scope="module")
def run_triton(run_interpreted):
    def run(function, *arguments, patches=None, **options):
        task = function, arguments, options, patches
        if torch.cuda.is_available():
            return support.call_on_device("cuda", *task)
        return run_interpreted(support.call_on_device, "cpu", *task)

    return run


@pytest.fixture(scope="module")
def run_compared(run_triton):
    """Returns the Triton backend's output, after asserting that it is the Torch backend's."""

    def run(function, *arguments, patches=None, **options):
        actual = run_triton(function, *arguments, patches=patches, **options)
        assert_all_close(actual, function(*arguments, backend="torch", **options))
        return actual

    return run


def list_tensors(output):
    if isinstance(output, list):
        return [tensor for item in output for tensor in list_tensors(item)]
    fields = [output] if isinstance(output, torch.Tensor) else astuple(output)
    return [field for field in fields if field is not None]


def assert_all_close(actual, expected):
    tolerances = {
        torch.float64: 1e-9,
        torch.float32: 1e-4,
        torch.float16: 2e-3,
        torch.bfloat16: 0.01,
    }
    for value, reference in zip(list_tensors(actual), list_tensors(expected), strict=True):
        tolerance = tolerances.get(reference.dtype, 0)
        torch.testing.assert_close(value, reference, rtol=tolerance, atol=tolerance)


def make_image(count, seed=0, side=40.0, classes=2, dtype=torch.float32):
    """Objects so close that boxes have a choice of leader, with scores that often tie."""
    random = torch.Generator().manual_seed(seed)
    corners = (torch.rand(count // 12 + 1, 2, generator=random) - 0.5) * side
    objects = torch.randint(len(corners), (count,), generator=random)
    boxes = torch.cat([corners, corners + 50], 1)[objects]
    boxes += 2.5 * torch.randn(count, 4, generator=random)
    scores = torch.randint(1, 21, (count,), generator=random) / 20
    return boxes.to(dtype), scores.to(dtype), torch.randint(classes, (count,), generator=random)


def rotate_boxes(boxes, *rest):
    centred = torchvision.ops.box_convert(boxes, "xyxy", "cxcywh")
    return torch.cat([centred, 30 + centred[..., :1]], -1), *rest


def make_batch(*images):
    return [list(column) for column in zip(*images, strict=True)]


def make_head(anchor_count, class_count, densities=(0.02, 0.0, 0.01), dtype=torch.float32):
    """Views of a [B, 4 + C, A] tensor, in which these fractions of the scores are candidates."""
    random, shape = torch.Generator().manual_seed(0), (len(densities), class_count, anchor_count)
    scores = torch.randint(1, 21, shape, generator=random) / 20
    scores *= torch.rand(shape, generator=random) < torch.tensor(densities)[:, None, None]
    boxes = torch.stack([make_image(anchor_count, seed)[0].T for seed in range(len(densities))])
    return torch.cat([boxes, scores], 1).to(dtype).transpose(1, 2).split([4, class_count], 2)


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_merge_equals_the_torch_backend(run_compared):
    assert len(run_compared(merge, *make_image(60))) > 3


@slow
@pytest.mark.parametrize(
    ("image", "options"),
    [
        (make_image(0), {}),
        (make_image(60, 1, dtype=torch.float64), {"object_iou_threshold": 0.7}),
        (make_image(60, 2), {"dim": 4, "iterations": 0, "weight_power": 0, "max_detections": 3}),
        (make_image(40, 3), {"alternatives": False, "class_agnostic": True, "scorer": "leader"}),
        (make_image(40, 8, side=90), {"nested": "merge", "score_threshold": 0.5}),
        (
            make_image(60, 4, classes=7),
            {"class_groups": [[5, 1], [0, 3]], "score_threshold": {3: 0.99, 6: 0.95}},
        ),
        (make_image(30, 5), {"max_detections": 0}),
        (rotate_boxes(*make_image(60, 6)), ROTATED | CALIBRATED),
        (
            [x[..., :4] if x.ndim > 1 else x for x in rotate_boxes(*make_image(40, 7))],
            {"box_format": "cxcywh", **CALIBRATED},
        ),
    ],
)
def test_options_equal_the_torch_backend(run_compared, image, options):
    run_compared(merge, *image, **options)


@slow
def test_members_regroup_over_several_iterations(run_compared):
    image, options = make_image(64, 4, side=20, classes=1), {"weight_power": 0, "radius": 0.2}
    result = run_compared(merge, *image, iterations=3, **options)
    once = merge(*image, iterations=1, backend="torch", **options)
    assert not torch.equal(result.keep[result.assignment], once.keep[once.assignment])


@slow
@pytest.mark.parametrize("higher", [0, 1])
def test_the_higher_ranked_leader_wins_a_tie(run_compared, higher):
    boxes = torch.tensor([[-8.0, 0, 56, 64], [8, 0, 72, 64], [0, 0, 64, 64]])
    scores = torch.tensor([0.8, 0.8 + 0.1 * higher, 0.5])
    result = run_compared(merge, boxes, scores, radius=0.13, iterations=0)
    assert result.keep[result.assignment[2]] == higher


@slow
def test_a_batch_with_empty_images_is_filtered(run_compared):
    images = make_image(0), make_image(45), make_image(0), make_image(3, 1), make_image(40)
    run_compared(merge_batch, *make_batch(*images), score_threshold=0.3, max_detections=4)


@slow
def test_distant_boxes_other_images_and_capacity_change_no_bit(run_triton):
    near, far = make_image(30), make_image(240, 1, side=900)
    alone = run_triton(merge, *near)
    joined = [torch.cat(pair) for pair in zip((far[0] + 1e4, *far[1:]), near, strict=True)]
    _, result = run_triton(merge_batch, *make_batch(make_image(7, 2), joined))
    result = result[result.keep >= 240]
    assert torch.equal(result.keep - 240, alone.keep)
    for name in "boxes", "scores", "std":
        assert torch.equal(getattr(result, name), getattr(alone, name))


@slow
def test_isolated_boxes_are_returned_unchanged(run_triton):
    boxes, scores, labels = make_image(20)
    boxes += 300 * torch.arange(20.0)[:, None]
    result = run_triton(merge, boxes, scores, labels)
    assert torch.equal(result.keep, scores.argsort(descending=True, stable=True))
    assert torch.equal(result.boxes, boxes[result.keep])
    assert torch.equal(result.scores, scores[result.keep])


@slow
@pytest.mark.parametrize(
    ("boxes", "labels", "options", "keep"),
    [
        (torch.tensor([[0, 0, 900, 700], [2, 0, 902, 700]]).half(), [0, 0], {}, [0]),
        (
            [[0, 0, 9, 9]] * 4 + [[-11, -11, -1, -1]],
            [-1, 90, 2**40, 2**40 + 1, 91],
            {},
            [0, 1, 2, 3, 4],
        ),
        ([[5, 5, 5, 9], [5, 5, 5, 9], [0, 0, 100, 100], [40, 40, 50, 50]], [0] * 4, {}, [0, 2, 3]),
        (torch.tensor([[-1e15, 0, 1e15, 1]], dtype=torch.float64), [0], {}, [0]),
        ([[0, 0, 100, 10, angle] for angle in (45, -45, 89, -89)], [0] * 4, ROTATED, [0, 1, 2]),
    ],
)
def test_inputs_that_break_other_libraries(run_compared, boxes, labels, options, keep):
    image = torch.as_tensor(boxes), torch.ones(len(labels)), torch.tensor(labels)
    assert sorted(run_compared(merge, *image, **options).keep.tolist()) == keep


@pytest.mark.parametrize("row", [[0, 0, torch.nan, 1], [0, 0, 1, torch.inf], [5, 5, 1, 9]])
def test_invalid_boxes_raise_or_are_dropped(run_triton, run_compared, row):
    boxes, scores, _ = make_image(8)
    boxes[7] = torch.tensor(row)
    with pytest.raises(ValueError, match="boxes: row 7"):
        run_triton(nms, boxes, scores, 0.5)
    assert 7 not in run_compared(nms, boxes, scores, 0.5, on_invalid="drop")


@slow
def test_invalid_scores_raise(run_triton):
    boxes, scores, _ = make_image(8)
    with pytest.raises(ValueError, match="sigmoid"):
        run_triton(merge, boxes, scores + 1)
    with pytest.raises(ValueError, match="scores: row 0"):
        run_triton(nms, boxes, scores * torch.nan, 0.5)


@pytest.mark.parametrize(
    ("iou", "dtype"),
    [(0.0, torch.float32), (1 / 3, torch.float32), (1 / 3, torch.float64), (1.0, torch.float32)],
)
def test_nms_returns_the_indices_of_torchvision(run_triton, iou, dtype):
    """On a coarse grid, many IoUs equal the threshold."""
    random = torch.Generator().manual_seed(0)
    boxes = torch.randint(5, (60, 2, 2), generator=random).cumsum(1).flatten(1).to(dtype)
    scores = torch.randint(-3, 4, (60,), generator=random).to(dtype)
    scores[:4] = torch.tensor([-0.0, 0.0, -torch.inf, torch.inf])
    assert torch.equal(run_triton(nms, boxes, scores, iou), torchvision.ops.nms(boxes, scores, iou))


@slow
def test_a_chain_across_blocks_is_resolved(run_compared):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(301)[:, None] * torch.tensor([2, 0, 2, 0])
    assert len(run_compared(nms, boxes, torch.arange(301.0), 0.5)) == 151


@slow
def test_real_images_of_over_1000_candidates(run_compared, data_dir):
    with np.load(data_dir / "timing/picodet_s_3000.npz") as file:
        start, stop = next(pairwise(file["offsets"]))
        columns = [torch.tensor(file[name][start:stop]) for name in ("boxes", "scores", "labels")]
    image = [column[:1200] for column in columns]
    assert len(run_compared(merge, *image)) > 100
    run_compared(batched_nms, *image, 0.7)


@slow
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (make_head(150, 20), {"max_detections": 20, "score_threshold": [0.2] * 20}),
        (make_head(20, 150, dtype=torch.float16), {"multi_label": False}),
        ([x.contiguous() for x in make_head(40, 3, [0.3], torch.bfloat16)], {}),
        (make_head(40, 3, [0.3], torch.float64), {}),
        (rotate_boxes(*make_head(40, 3, [0.1, 0.3])), ROTATED),
        (make_head(150, 3, [0.7]), {}),  # overflows the first capacity
        (make_head(1100, 1, [1.0, 0.01]), {"max_candidates": 30}),  # with ties at the limit
    ],
)
def test_merge_dense_equals_the_torch_backend(run_compared, head, options):
    assert len(run_compared(merge_dense, *head, **options)[0]) > 0


@slow
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("value", [torch.nan, -3.0])
def test_an_invalid_score_in_a_head_raises(run_triton, value, multi_label):
    boxes, scores = make_head(10, 2, [0.1])
    scores[0, 7] = value
    with pytest.raises(ValueError, match=r"class_scores\[0\]: row 7"):
        run_triton(merge_dense, boxes, scores, multi_label=multi_label)


@slow
@pytest.mark.parametrize("options", [{}, ROTATED, {"on_invalid": "drop", "multi_label": False}])
def test_postprocess_keeps_the_best_candidates_and_sanitizes(run_compared, options):
    boxes, scores = make_head(60, 3, [0.6, 0.1])
    boxes = rotate_boxes(boxes)[0] if options == ROTATED else boxes
    scores[1, :3, 0] = torch.tensor([0.9, 0.8, 1.004])
    boxes[1, 0, 2], boxes[1, 1, 2] = torch.nan, -1 if options == ROTATED else boxes[1, 1, 0] - 0.1
    actual = run_compared(support.run_postprocess, boxes, scores, max_candidates=40, **options)
    assert actual[5].tolist() == [True, False]  # incomplete


@slow
def test_above_the_largest_capacity_the_cpu_merges(run_compared):
    patches = {"MAX_CAPACITY": 256}
    run_compared(merge_batch, *make_batch(make_image(300), make_image(5)), patches=patches)
    run_compared(batched_nms, *make_image(300), 0.5, patches=patches)
    run_compared(merge_dense, *make_head(140, 4, [0.7]), patches=patches)


@slow
def test_the_cache_evicts_the_least_recently_used_workspace(run_triton):
    arguments = *make_image(520)[:2], [5, 260, 5, 520]
    capacities = run_triton(
        support.list_cached_capacities, *arguments, patches={"MAX_PIPELINES": 2}
    )
    assert capacities == [256, 1024]


@slow
@pytest.mark.parametrize(
    ("architecture", "function", "arguments", "options"),
    [
        (90, merge_dense, make_head(2, 2, [1.0], torch.float16), {}),
        (90, nms, (*make_image(2)[:2], 0.5), {}),
        (87, merge, make_image(2, dtype=torch.float64), {"dim": 4}),
        (
            80,
            support.run_postprocess,
            rotate_boxes(*make_head(2, 2, [1.0])),
            {"max_candidates": 9, "multi_label": False, **ROTATED, **CALIBRATED},
        ),
    ],
)
def test_kernels_compile(run_interpreted, architecture, function, arguments, options):
    launches = run_interpreted(support.record_launches, function, arguments, options)
    assert len(launches) >= 5
    for box_type, name, kernel_arguments in launches:
        kernel = support.compile_launch(box_type, name, kernel_arguments, architecture)
        ptx = kernel.asm["ptx"]
        assert not re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)
        if name == "mask" and function is nms:
            assert "div.rn.f32" in ptx
            assert not re.search(r"div\.(full|approx)|fma\.", ptx)
        if name in ("sort", "score"):  # `KernelGraph` passes the workspace and two more pointers
            pipeline = sys.modules["mixnms.backends.triton.pipeline"]
            addresses = pipeline.flatten_values(pipeline.get_addresses(kernel_arguments[0]))
            assert (
                len(re.findall(rf"^\s*\.param .*{name}_kernel_param", ptx, re.M))
                == len(addresses) + 2
            )
            assert kernel.metadata.global_scratch_size == 0


def test_auto_selects_the_route_by_the_largest_image(monkeypatch):
    config, scores = call_config.get_call_config(None, {}), torch.zeros(30)
    monkeypatch.setattr(call_config, "MAX_AUTO_ROWS", 20)
    assert not config.keeps_tensors(scores, [0, 10, 30])
    monkeypatch.setattr(call_config, "supports_triton", lambda device: True)
    assert config.keeps_tensors(scores, [0, 10, 30])
    assert not config.keeps_tensors(scores, [0, 9, 30])
    assert not config.keeps_tensors(scores)


def test_cpu_tensors_are_rejected():
    with pytest.raises(ValueError, match="needs tensors on a CUDA device, got cpu"):
        merge(*make_image(2), backend="triton")


@slow
def test_without_triton_auto_uses_the_cpu_and_the_backend_raises():
    code = """
import sys, torch, mixnms
sys.modules["triton"] = None
print(mixnms.conversion.call_config.supports_triton(torch.device("cuda")))
mixnms.backends.triton
"""
    finished = run_python("-c", code)
    assert finished.stdout == "False\n"
    assert 'pip install "mixnms[triton]"' in finished.stderr


@slow
def test_gpu_check_has_a_dry_run(tmp_path):
    table = tmp_path / "times.md"
    finished = run_python(GPU_CHECK, "--dry-run", "--only", "triton|times", "--table", table)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "4 of 4 checks passed" in finished.stdout
    assert re.search(r"^\| `merge_batch`, 2 x 10 boxes( \| [\d.]+){5} \|$", table.read_text(), re.M)


def test_gpu_check_detects_a_wrong_result():
    find_differences = runpy.run_path(str(GPU_CHECK))["find_differences"]
    expected = merge(*make_image(30), backend="torch")
    assert not list(find_differences(expected, expected))
    assert list(find_differences(replace(expected, boxes=expected.boxes + 0.1), expected))
    assert list(find_differences(replace(expected, keep=expected.keep.flip(0)), expected))
    assert list(find_differences(expected.keep.flip(0), expected.keep))
