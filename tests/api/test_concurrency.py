"""Threads, worker processes, and Torch's global modes."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import mixnms
from mixnms.evaluation.threads import limit_torch_threads
from tests.support.boxes import BACKENDS, assert_identical, convert_format, make_clusters


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def make_batch(sizes=(500, 0, 30, 900, 400, 0)):
    return list(
        zip(*(make_clusters(size, objects=size, extent=1000) for size in sizes), strict=True)
    )


def test_eight_threads_at_once(merger):
    images, start = (
        [make_clusters(seed, objects=30 + 20 * seed) for seed in range(8)],
        threading.Barrier(8),
    )

    def work(image):
        start.wait()
        return [merger(*image) for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        for image, results in zip(images, pool.map(work, images), strict=True):
            for result in results:
                assert_identical(result, merger(*image))


def test_eight_threads_suppress_at_once(suppressor):
    images = [make_clusters(seed, objects=200) for seed in range(8)] * 3
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda image: suppressor(*image), images))
    assert_close(actual, [suppressor(*image) for image in images])


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("sizes", [(500, 0, 30, 900, 400, 0), (0, 2000, 1), (100,) * 20], ids=len)
def test_a_batch_on_several_threads_is_as_on_one(backend, threads, sizes):
    merge = partial(mixnms.merge_batch, *make_batch(sizes), max_detections=300, backend=backend)
    with limit_torch_threads(1):
        expected = merge()
    with limit_torch_threads(threads):
        for result, other in zip(merge(), expected, strict=True):
            assert_identical(result, other)


@pytest.mark.parametrize(
    "options", [{"box_format": "cxcywhr"}, {"score_threshold": {1: 0.5}}], ids=str
)
def test_every_route_of_a_batch_uses_threads(monkeypatch, options):
    boxes_list, *rest = make_batch()
    arguments = [convert_format(boxes, **options) for boxes in boxes_list], *rest
    with limit_torch_threads(1):
        expected = mixnms.merge_batch(*arguments, **options)
    with ThreadPoolExecutor(1, thread_name_prefix="counted") as pool, limit_torch_threads(2):
        monkeypatch.setattr(mixnms.backends.numba, "_get_thread_pool", lambda: pool)
        results = mixnms.merge_batch(*arguments, **options)
        assert any(thread.name.startswith("counted") for thread in threading.enumerate())
    for result, other in zip(results, expected, strict=True):
        assert_identical(result, other)


def test_an_invalid_row_on_another_thread_is_reported():
    boxes_list, *rest = make_batch()
    boxes_list[4][7, 0] = torch.nan
    with limit_torch_threads(4), pytest.raises(ValueError, match=r"boxes_list\[4\]: row 7"):
        mixnms.merge_batch(boxes_list, *rest)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_data_loader_workers(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    for backend in BACKENDS:
        # A function of the library, as a spawned worker cannot import this file.
        boxes_list, scores_list, _ = make_batch()
        merge = partial(mixnms.merge_batch, scores_list=scores_list, backend=backend)
        with limit_torch_threads(4):  # the parent has used its thread pool before it forks
            expected = merge(boxes_list)
        loader = DataLoader(
            boxes_list * 2,
            batch_size=len(boxes_list),
            collate_fn=merge,
            num_workers=2 if method == "fork" else 1,
            multiprocessing_context=method,
            worker_init_fn=_use_threads if method == "fork" and backend == "numba" else None,
            timeout=120,
        )
        first, second = loader
        for result, other in zip(first + second, expected * 2, strict=True):
            assert_identical(result, other)


def _use_threads(_):
    torch.set_num_threads(4)


MODES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference_mode": torch.inference_mode,
    "float64 by default": lambda: default_dtype(torch.float64),
    "another device by default": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("alternatives", [True, False])
def test_global_modes_change_nothing(backend, mode, alternatives):
    image, options = make_clusters(0), {"backend": backend, "alternatives": alternatives}
    tiles = torch.tensor([-99.0, -99, 999, 999]).expand(len(image[0]), 4)

    def results(boxes, scores, labels):
        return [
            mixnms.merge(boxes, scores, labels, **options),
            mixnms.merge(boxes, scores, labels, tiles=tiles, **options),
            *mixnms.merge_batch([boxes] * 2, [scores] * 2, **options),
            *mixnms.merge_dense(boxes[None], scores[None, :, None], **options),
            mixnms.fuse([boxes, boxes + 1], [scores] * 2, **options),
        ]

    with MODES[mode]():
        actual = results(*(each.clone() for each in image))
        keep = mixnms.batched_nms(*image, 0.5, backend=backend)
    for result, expected in zip(actual, results(*image), strict=True):
        assert_identical(result, expected)
    assert torch.equal(keep, mixnms.batched_nms(*image, 0.5))


@pytest.mark.parametrize("mode", MODES)
def test_global_modes_leave_reduce_mixture_alone(mode):
    boxes, scores, _ = make_clusters(0)
    mixture = scores, boxes, torch.eye(4).expand(len(boxes), 4, 4)
    with MODES[mode]():
        reduced = mixnms.reduce_mixture(*mixture, 5)
    assert_identical(reduced, mixnms.reduce_mixture(*mixture, 5))
