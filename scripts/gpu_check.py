"""Check the backends on CUDA against the CPU, and time them against CUDA NMS.

    python scripts/gpu_check.py --table times.md   # needs a GPU, but no network or installation
    python scripts/gpu_check.py --dry-run          # tiny inputs, in Triton's interpreter

With Ultralytics and MIXNMS_DATA it also times YOLOv8n. The exit status is 1 if a check fails.
"""

import argparse
import io
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mixnms
from mixnms import sample
from mixnms.export import Postprocess
from mixnms.scorer import Calibration, load_default_scorer

Image = tuple[Tensor, Tensor, Tensor]
IOU_THRESHOLD, MAX_DETECTIONS = 0.7, 300
ROUTES = "triton", "numba"
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
BATCH_SIZE, MAX_ROWS, ROUNDS = (32, 1000, 30) if DEVICE == "cuda" else (2, 10, 1)


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    max_synchronizations: int | None = 1
    """Of the Triton backend. None for a case that takes the CPU route or runs twice."""


def load_images(max_rows: int, path: Path = sample.CANDIDATES) -> list[Image]:
    """The best `max_rows` real candidates of each image."""
    with np.load(path) as file:
        boxes, scores, labels = (torch.tensor(file[key]) for key in ("boxes", "scores", "labels"))
        spans = list(pairwise(file["offsets"].tolist()))
    orders = [start + scores[start:stop].argsort(descending=True) for start, stop in spans]
    selections = [order[:max_rows].sort().values for order in orders]
    return [(boxes[rows], scores[rows], labels[rows].long()) for rows in selections]


def make_batch(images: list[Image], size: int) -> tuple[list[Tensor], ...]:
    return tuple(map(list, zip(*islice(cycle(images), size), strict=True)))


def make_crowd(count: int, spacing: float) -> Image:
    """Ten boxes for each object of about 40 pixels, all of one class."""
    random, objects = torch.Generator().manual_seed(0), count // 10
    corners = torch.rand(objects, 2, generator=random) * spacing * objects**0.5
    boxes = torch.cat([corners, corners + 40], 1).repeat(10, 1)
    boxes += 2 * torch.randn(boxes.shape, generator=random)
    return boxes, torch.rand(count, generator=random), torch.zeros(count, dtype=torch.int64)


def make_chain(count: int, step: float) -> Image:
    """Each box is `step` pixels beyond the previous one, and scores higher."""
    boxes = torch.arange(count)[:, None] * torch.tensor([step, 0.0, step, 0.0])
    boxes += torch.tensor([0.0, 0, 100, 100])
    return boxes, torch.linspace(0.1, 0.9, count), torch.zeros(count, dtype=torch.int64)


def make_head(images: list[Image], size: int) -> tuple[Tensor, Tensor]:
    """[B, A, 4] and [B, A, C], with an anchor for each candidate."""
    boxes, scores, labels = (pad_sequence(part, True) for part in make_batch(images, size))
    return boxes, scores[..., None] * one_hot(labels)


def list_cases() -> dict[str, Case]:
    images, merge, dense = load_images(MAX_ROWS), mixnms.merge, mixnms.merge_dense
    boxes, scores, labels = image = images[0]
    centred = torchvision.ops.box_convert(boxes, "xyxy", "cxcywh")
    rotated = torch.cat([centred, boxes[:, :1] / 10 % 180], 1), scores, labels
    invalid = boxes.index_fill(0, torch.tensor([3]), torch.nan), scores, labels
    weights = [0.01, -0.01, 0.02, 0.0, 0.2]
    calibration = Calibration(weights, {1: weights}, weights, weights, weights, 0, 1, 0, 1, [2] * 4)
    scorer = replace(load_default_scorer(2), calibration=calibration)
    by_label = {"scorer": scorer, "class_groups": [[1, 3]], "score_threshold": {1: 0.05}}
    batch, head = make_batch(images, BATCH_SIZE), make_head(images, BATCH_SIZE)
    cases = {
        "merge": Case(merge, image),
        "batch": Case(mixnms.merge_batch, batch, {"score_threshold": 0.05, "max_detections": 5}),
        "head": Case(dense, head),
        "nms": Case(mixnms.batched_nms, (*image, IOU_THRESHOLD)),
    }
    if DEVICE == "cpu":
        return cases
    cases |= {
        "4D": Case(merge, image, {"dim": 4, "iterations": 3, "nested": "merge"}),
        "float64": Case(merge, (boxes.double(), scores.double(), labels)),
        "rotated": Case(merge, rotated, {"box_format": "cxcywhr"}),
        "calibrated": Case(merge, image, by_label | {"object_iou_threshold": 0.7}),
        "invalid row": Case(merge, invalid, {"on_invalid": "drop"}, None),
        "head float16": Case(dense, [part.half() for part in head], {"multi_label": False}),
        "head top 100": Case(dense, head, {"max_candidates": 100}),
    }
    images_by_name = {"crowd": make_crowd(10_000, 10), "chain": make_chain(2000, 10)}
    images_by_name |= {"equal": make_chain(20_000, 0), "overflow": make_crowd(40_000, 100)}
    for name, image in images_by_name.items():
        limit = None if name == "overflow" else 1
        cases[f"{name} merge"] = Case(merge, image, {}, limit)
        cases[f"{name} nms"] = Case(mixnms.batched_nms, (*image, IOU_THRESHOLD), {}, limit)
    return cases


def copy_to_device(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE), value)


def join_outputs(output: Any) -> Tensor:
    """All values of an output, as one float64 vector."""
    if isinstance(output, mixnms.Result):
        names = "boxes", "scores", "labels", "keep", "assignment", "std"
        output = [value for name in names if (value := getattr(output, name)) is not None]
    if isinstance(output, Tensor):
        return output.flatten().double()
    return torch.cat([join_outputs(item) for item in output])


def tabulate_by_input(result: mixnms.Result[Tensor]) -> Tensor:
    """Each input's leader, score, box and std, which do not depend on the order of near ties."""
    boxes, scores, labels, keep, assignment, std = (
        x if x is None else x.cpu() for x in astuple(result)
    )
    outputs = torch.cat([x.double() for x in (keep[:, None], scores[:, None], boxes, std)], 1)
    if assignment is None:
        return outputs[(keep * 2**16 + labels).argsort()]
    return torch.cat([outputs, outputs.new_full((1, outputs.shape[1]), -1)])[assignment]


def find_differences(actual: Any, expected: Any) -> Iterator[str]:
    """Indices must be equal. Of merged inputs, rounding may change one in a thousand."""
    if isinstance(expected, Tensor):
        if not torch.equal(actual.cpu(), expected):
            yield "the indices differ from the CPU's"
        return
    actual, expected = (x if isinstance(x, list) else [x] for x in (actual, expected))
    rows, reference = (torch.cat(list(map(tabulate_by_input, x))) for x in (actual, expected))
    if rows.shape != reference.shape:
        yield f"{len(rows)} outputs, and {len(reference)} on the CPU"
        return
    tolerance = max(1e-4, torch.finfo(expected[0].scores.dtype).eps)
    is_close = torch.isclose(rows, reference, tolerance, 1e-3).all(1)
    if (count := int((~is_close | (rows[:, 0] != reference[:, 0])).sum())) > len(rows) // 1000:
        yield f"{count} of {len(rows)} rows differ from the CPU's"
    if any((result.scores.diff() > 0).any() for result in actual):
        yield "the scores are not in descending order"


def count_synchronizations(call: Callable[[], Any]) -> int:
    if DEVICE == "cpu":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(item.message) for item in caught)


def check_case(case: Case, backend: str, repeats: int) -> Iterator[str]:
    """Yields the faults."""
    expected = case.function(*case.arguments, backend="torch", **case.options)
    call = partial(case.function, *copy_to_device(case.arguments), backend=backend, **case.options)
    yield from find_differences(first := call(), expected)
    values, limit = join_outputs(first), case.max_synchronizations
    if values.device.type != DEVICE:
        yield f"the outputs are on {values.device}"
    is_triton = backend == "triton" and limit is not None
    if not all(
        torch.equal(join_outputs(call()), values) for _ in range(repeats if is_triton else 1)
    ):
        yield "repeated runs differ"
    if (
        backend == "triton"
        and limit is not None
        and (count := count_synchronizations(call)) > limit
    ):
        yield f"{count} synchronizations"


def check_threads(repeats: int) -> Iterator[str]:
    """Threads on their own and on shared streams, while graphs are being built."""
    images = copy_to_device(load_images(MAX_ROWS)[:4] + load_images(100)[:4])
    expected = [join_outputs(mixnms.merge(*image, backend="triton")) for image in images]

    def run_thread(index: int) -> bool:
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            for _ in range(repeats // 10 + 1):
                torch.rand(1, device=DEVICE)
                torch.cuda.synchronize()
                result = mixnms.merge(*images[index], backend="triton")
                if not torch.equal(join_outputs(result), expected[index]):
                    return False
        return True

    with ThreadPoolExecutor(len(images)) as pool:
        if not all(pool.map(run_thread, range(len(images)))):
            yield "a thread's result differs"


def capture_graph(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, call()


def check_postprocess() -> Iterator[str]:
    """Without synchronization, and captured with other inputs, with and without overflow."""
    head = make_head(load_images(MAX_ROWS), 8)
    for max_candidates in 100, MAX_ROWS:
        module, inputs = Postprocess(max_candidates=max_candidates), copy_to_device(head)
        expected, actual = join_outputs(module(*head)), join_outputs(module(*inputs))
        if not torch.allclose(actual.cpu(), expected, 1e-4, 1e-3):
            yield f"max_candidates={max_candidates} differs from the CPU"
        if count_synchronizations(partial(module, *inputs)):
            yield "it synchronizes"
        buffers = [tensor.flip(0) for tensor in inputs]
        graph, outputs = capture_graph(partial(module, *buffers))
        graph.replay()
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        if not torch.equal(join_outputs(outputs), actual):
            yield "a replay differs from an eager call"


def check_onnx() -> Iterator[str]:
    """The default graph on ONNX Runtime's CUDA provider, also without candidates."""
    import onnxruntime

    boxes, scores = make_head(load_images(MAX_ROWS), 1)
    module, file, names = Postprocess(), io.BytesIO(), ["boxes_in", "scores_in"]
    options: dict[str, Any] = {"input_names": names, "opset_version": 18, "dynamo": False}
    torch.onnx.export(module, (boxes, scores), file, **options)  # type: ignore[arg-type]
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CUDAExecutionProvider"])
    for head in (boxes, scores), (boxes, 0 * scores):
        outputs = session.run(None, dict(zip(names, map(Tensor.numpy, head), strict=True)))
        actual = join_outputs(list(map(torch.from_numpy, outputs)))
        if not torch.allclose(actual, join_outputs(module(*head)), 1e-4, 1e-3):
            yield "the outputs differ from Torch's on the CPU"


def list_checks(repeats: int) -> dict[str, Callable[[], Iterator[str]]]:
    checks: dict[str, Callable[[], Iterator[str]]] = {
        f"{name}, {backend}": partial(check_case, case, backend, repeats)
        for name, case in list_cases().items()
        for backend in (*ROUTES, "torch")
    }
    if DEVICE == "cuda":
        checks |= {"threads": partial(check_threads, repeats), "Postprocess": check_postprocess}
        providers = (
            import_module("onnxruntime").get_available_providers()
            if find_spec("onnxruntime")
            else []
        )
        if "CUDAExecutionProvider" in providers:
            return checks | {"ONNX": check_onnx}
        print("ONNX: skipped, as ONNX Runtime's CUDA provider is not installed")
    return checks


def run_check(name: str, check: Callable[[], Iterator[str]]) -> bool:
    try:
        faults = list(check())
    except Exception as error:  # the remaining checks are still informative
        traceback.print_exc()
        faults = [repr(error)]
    print(f"{name}: {'FAILED: ' + '; '.join(faults) if faults else 'ok'}", flush=True)
    return not faults


def time_call(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
    start = time.perf_counter()
    function(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def format_row(
    name: str, functions: list[Any], inputs: list[Any], measure: Callable[..., float] = time_call
) -> str:
    """Times NMS, Triton and the CPU route in turn: the mean of each input's median."""
    rounds = range(ROUNDS if len(inputs) == 1 else ROUNDS // 6 + 1)
    times = [[[measure(f, x) for x in inputs * 2] for f in functions] for _ in (0, *rounds)]
    nms, triton, host = 1e3 * np.median(np.array(times)[1:, :, len(inputs) :], 0).mean(1)
    routes = " | ".join(f"{route:.3f} | {nms / route:.1f}" for route in (triton, host))
    return f"| {name} | {nms:.3f} | {routes} |"


def run_torchvision_nms(*batch: list[Tensor]) -> None:
    for image in zip(*batch, strict=True):
        index_by_nms(*image)


def index_by_nms(boxes: Tensor, scores: Tensor, labels: Tensor) -> Image:
    keep = torchvision.ops.batched_nms(boxes, scores, labels, IOU_THRESHOLD)
    return boxes[keep], scores[keep], labels[keep]


def bind_routes(function: Callable[..., Any], **options: Any) -> list[Any]:
    return [partial(function, **options, backend=backend) for backend in ROUTES]


def time_merge(data: Path | None) -> Iterator[str]:
    paths = data / "timing/picodet_s_3000.npz" if data else sample.CANDIDATES
    workloads = [load_images(count, paths)[:8] for count in (45, 300, 1000, 3000)]
    workloads += [[make_crowd(count, 100)] for count in (10_000, 30_000)]
    for images in copy_to_device(workloads if DEVICE == "cuda" else [load_images(MAX_ROWS)[:1]]):
        name = f"`merge`, {max(len(image[0]) for image in images):,} boxes"
        yield format_row(name, [index_by_nms, *bind_routes(mixnms.merge)], images)
    for count in sorted({min(45, MAX_ROWS), MAX_ROWS}):
        batch = copy_to_device(make_batch(load_images(count, paths), BATCH_SIZE))
        name = f"`merge_batch`, {BATCH_SIZE} x {count:,} boxes"
        yield format_row(name, [run_torchvision_nms, *bind_routes(mixnms.merge_batch)], [batch])


def time_yolo(data: Path) -> Iterator[str]:
    """Ultralytics' `predict` takes one label an anchor at 0.25, and its `val` all at 0.001."""
    import cv2
    from ultralytics import YOLO
    from ultralytics.data.augment import LetterBox
    from ultralytics.utils.nms import non_max_suppression

    weights, paths = data / "models/yolov8n.pt", sorted((data / "coco/images").iterdir())
    images: list[Any] = [cv2.imread(str(path)) for path in paths[:BATCH_SIZE]]
    pixels = torch.from_numpy(np.stack([LetterBox()(image=image) for image in images])).cuda()
    network: Any = YOLO(weights).model
    heads = network.cuda().eval()(pixels.flip(3).permute(0, 3, 1, 2) / 255)[0].detach()

    def split_head(head: Tensor) -> tuple[Tensor, ...]:
        return head, *head.transpose(1, 2).split([4, head.shape[1] - 4], 2)

    def measure_postprocess(model: Any, arguments: Sequence[Any]) -> float:
        results = model.predict(arguments[0], quantize=arguments[1], verbose=False)
        return 1e-3 * sum(result.speed["postprocess"] for result in results)

    for dtype in torch.float32, torch.float16:
        models = [YOLO(weights), *(mixnms.attach(YOLO(weights), backend=name) for name in ROUTES)]
        for size in 1, BATCH_SIZE:
            suffix = f"batch {size}, {str(dtype).removeprefix('torch.')}"
            for conf, multi_label in (0.25, False), (0.001, True):
                options = {"multi_label": multi_label, "max_detections": MAX_DETECTIONS}
                routes = bind_routes(
                    mixnms.merge_dense, candidate_threshold=conf, box_format="cxcywh", **options
                )
                nms = partial(
                    non_max_suppression,
                    conf_thres=conf,
                    iou_thres=IOU_THRESHOLD,
                    multi_label=multi_label,
                )
                functions = [
                    lambda head, *_, f=nms: f(head),
                    *(lambda _, *x, f=f: f(*x) for f in routes),
                ]
                inputs = list(map(split_head, heads.to(dtype).split(size)))
                yield format_row(f"`merge_dense` at {conf}, {suffix}", functions, inputs)
            batches = [
                images[start : start + size] for start in range(0, min(8 * size, BATCH_SIZE), size)
            ]
            inputs = [(batch, 8 * dtype.itemsize) for batch in batches] * (2 if size > 1 else 1)
            yield format_row(f"attached, {suffix}", models, inputs, measure_postprocess)

    module = Postprocess(
        candidate_threshold=0.25, multi_label=False, max_candidates=1000, box_format="cxcywh"
    )
    graphs = [capture_graph(partial(module, *split_head(head)[1:])) for head in heads.split(1)]
    times = [[time_call(graph.replay, ()) for _ in range(ROUNDS)] for graph, _ in graphs]
    milliseconds = 1e3 * statistics.mean(map(statistics.median, times))
    yield f"| `Postprocess` in a CUDA graph at 0.25, batch 1 | | {milliseconds:.3f} | | | |"


def list_table_rows() -> Iterator[str]:
    data = Path(os.environ["MIXNMS_DATA"]) if os.environ.get("MIXNMS_DATA") else None
    yield "| call | NMS, ms | Triton, ms | speed-up | CPU route, ms | speed-up |"
    yield "|---|--:|--:|--:|--:|--:|"
    yield from time_merge(data)
    if DEVICE == "cuda" and data and find_spec("ultralytics"):
        yield from time_yolo(data)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dry-run", action="store_true", help="run tiny inputs on the CPU")
    parser.add_argument("--only", default="", help='a regex for the checks to run, and "times"')
    parser.add_argument("--repeats", type=int, default=1000, help="runs that must be identical")
    parser.add_argument("--table", type=Path, help="a file for the times, as Markdown")
    arguments = parser.parse_args()
    if arguments.dry_run and DEVICE != "cpu":  # too late to set: torchvision has imported Triton
        environment = {**os.environ, "TRITON_INTERPRET": "1"}
        return subprocess.call([sys.executable, *sys.argv], env=environment)
    if DEVICE == "cpu":
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked off
        print("A dry run in Triton's interpreter, which says nothing about a GPU.")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        parser.error("Torch finds no CUDA device; --dry-run runs on the CPU")

    checks = list_checks(arguments.repeats if DEVICE == "cuda" else 1)
    passed = [run_check(*item) for item in checks.items() if re.search(arguments.only, item[0])]
    print(f"{sum(passed)} of {len(passed)} checks passed\n")
    table = ""
    for row in list_table_rows() if re.search(arguments.only, "times") else []:
        print(row, flush=True)
        table += row + "\n"
    if arguments.table:
        arguments.table.write_text(table)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
