"""A workspace with its compiled kernels and its CUDA graph."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mixnms.backends.triton.graph import KernelGraph
from mixnms.backends.triton.kernels import INTERPRETED, bind_kernels, transfer
from mixnms.backends.triton.workspace import BLOCK, Head, allocate_workspace
from mixnms.formulas.binding import SHAPES
from mixnms.kernel_config import KernelConfig

ROWS = {"sort": 2, "mask": 2, "assign": 1, "regroup": 32, "refit": 32, "score": 1, "write": 2}
ROWS["keep"] = ROWS["write"]
WARPS = {"pack": 4, "select": 4, "gather": 8, "seed": 8}
MAX_PROGRAMS = 16_384
"""Rows and warps (else 1) of a program, and programs in a grid."""
OPTIONS = {"num_stages": 1, "enable_fp_fusion": False}
"""Unfused, a formula rounds alike in every kernel, and IoU rounds as torchvision's does."""


class Pipeline:
    """For `capacity` rows of each image, on the current stream. One call uses it at a time."""

    def __init__(
        self, config: KernelConfig, constants: list[Tensor], image_count: int, capacity: int
    ) -> None:
        self.config, self.image_count, self.capacity = config, image_count, capacity
        self.workspace = allocate_workspace(config.shape, constants, image_count, capacity)
        self.stream: Any = torch.cuda.current_stream() if constants[0].is_cuda else None
        self._kernels = bind_kernels(config.shape, config.gaussian)
        self._addresses, self._launchers = get_addresses(self.workspace), dict[Any, Any]()

    @cached_property
    def report(self) -> tuple[tuple[Tensor, ...], Any]:
        """Pinned memory that kernels access directly, as three tensors and as one array."""
        memory = torch.zeros(3, self.image_count // 4 * 4 + 4, dtype=torch.int32, device="cpu")
        memory = memory.pin_memory() if self.stream else memory
        return memory.unbind(), memory.numpy()

    def run_kernel(self, name: str, key: Any, *arguments: Any) -> None:
        """Triton's dispatcher takes longer than a kernel, so `key` must identify the variant."""
        if (name, key) not in self._launchers:
            kernel, grid, constants = self._compile_kernel(name, self.workspace, *arguments)
            self._launchers[name, key] = kernel[grid], constants
        launcher, constants = self._launchers[name, key]
        if INTERPRETED:
            launcher(self.workspace, *arguments, *constants)
        else:
            launcher(self._addresses, *arguments, *constants, stream=self.stream.cuda_stream)

    def read_head(
        self, boxes: Tensor, scores: Tensor, selection: Any, report: Any, clamp: bool
    ) -> None:
        """Select the candidates. `kernels.transfer` describes `report`."""
        threshold, limit, multi_label = selection
        sizes, sanitize = scores.shape, report[0] is None
        selected = scores.new_empty(sizes if multi_label else sizes[:2], dtype=torch.int32)
        layout = *boxes.stride(), *scores.stride(), sizes[1], sizes[2]
        head = Head(selected, boxes, scores, *layout)
        alignment = boxes.data_ptr() % 16, scores.data_ptr() % 16
        key = layout, alignment, boxes.dtype, scores.dtype, multi_label, sanitize, clamp
        self.run_kernel("select", key, head, threshold, multi_label, sanitize)
        self.run_kernel("gather", key, head, report, limit, clamp)

    def write_head(self, scores: Tensor, report: Any, limit: int, dtypes: Any) -> list[Tensor]:
        rows, types = self.image_count * limit, (*dtypes, torch.int64, torch.int64, dtypes[0])
        sizes: Any = (rows, SHAPES[self.config.shape].RAW_FIELDS), rows, rows, rows, (rows, 4)
        outputs = [scores.new_empty(size, dtype=types[i]) for i, size in enumerate(sizes)]
        key = dtypes, report[0] is None
        self.run_kernel("write", key, tuple(outputs), report, limit, scores.shape[2])
        return outputs

    def run_stages(self, is_captured: bool = False) -> None:
        """All kernels between the inputs and the outputs. None sees a tensor of the caller."""
        if not (is_captured or INTERPRETED):
            return self._graph.launch(self.stream.cuda_stream)
        for name, *arguments in self._list_stages():
            kernel, grid, constants = self._compile_kernel(name, *arguments)
            kernel[grid](*arguments, *constants)

    @cached_property
    def _graph(self) -> KernelGraph:
        launches = []
        for name, *arguments in self._list_stages():
            kernel, grid, _ = self._compile_kernel(name, *arguments)
            kernel[grid]  # loads it
            tables = tuple(argument for argument in arguments if isinstance(argument, tuple))
            launches.append((kernel, grid, flatten_values(get_addresses(tables))))
        return KernelGraph(launches)

    def _compile_kernel(self, name: str, *arguments: Any) -> tuple[Any, tuple[int, ...], list[int]]:
        """The kernel, its grid and its remaining arguments."""
        kernel = self._kernels[f"{name.replace('assign', 'regroup')}_kernel"]
        programs, constants = self.capacity // BLOCK if name == "pack" else 1, []
        if name == "select":
            programs = max(-(-arguments[1].anchor_count // transfer.ANCHORS), 1)
        elif name in ROWS:  # the interpreter's time depends on the number of programs
            constants = [64 if INTERPRETED else ROWS[name]]
            programs = min(self.capacity // constants[0], max(MAX_PROGRAMS // self.image_count, 64))
        if not INTERPRETED:
            options = {"grid": (1,), "num_warps": WARPS.get(name, 1), **OPTIONS}
            kernel = kernel.warmup(*arguments, *constants, **options)
        return kernel, (programs, self.image_count, 1), constants

    def _list_stages(self) -> list[tuple[Any, ...]]:
        ws, config = self.workspace, self.config
        stages = [("sort", ws), ("mask", ws, ws.candidates, 0), ("seed", ws, ws.candidates)]
        if not config.gaussian:
            return stages
        for name in ["assign"] + ["regroup"] * config.iterations:
            stages.append((name, ws, name == "assign", config.weight_power))
            ws = ws._replace(sums=(*ws.sums[1:], ws.sums[0]))
        stages += [("refit", ws), ("mask", ws, ws.hypotheses, 1), ("seed", ws, ws.hypotheses)]
        return [*stages, ("score", ws, config.scorer.calibration is not None)]


def get_addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(get_addresses, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def flatten_values(value: Any) -> list[int]:
    return [x for item in value for x in flatten_values(item)] if type(value) is tuple else [value]
