"""A CUDA graph that is built node by node.

Stream capture would make `torch.cuda.synchronize()` and random numbers fail in other threads.
"""

import struct
import weakref
from ctypes import CDLL, addressof, byref, c_size_t, c_uint64, c_void_p
from typing import Any


class KernelGraph:
    """Runs loaded Triton kernels in order, each with its grid and its integer arguments."""

    def __init__(self, launches: list[tuple[Any, tuple[int, ...], list[int]]]) -> None:
        self._driver, self._executable = CDLL("libcuda.so.1"), c_void_p()
        graph, node = c_void_p(), c_void_p()
        self._call_driver("cuGraphCreate", byref(graph), 0)
        for kernel, grid, arguments in launches:
            values = (c_uint64 * (len(arguments) + 2))(*arguments)  # Triton adds 2 unused pointers
            pointers = (c_void_p * len(values))(*range(addressof(values), 2**64, 8)[: len(values)])
            sizes = *grid, 32 * kernel.metadata.num_warps, 1, 1, kernel.metadata.shared
            # CUDA_KERNEL_NODE_PARAMS_v1
            parameters = struct.pack("P7IPP", kernel.function, *sizes, addressof(pointers), 0)
            previous = byref(c_void_p(node.value)), c_size_t(bool(node))
            self._call_driver("cuGraphAddKernelNode", byref(node), graph, *previous, parameters)
        self._call_driver("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64())
        self._call_driver("cuGraphDestroy", graph)
        weakref.finalize(self, self._driver.cuGraphExecDestroy, self._executable)

    def launch(self, stream: int) -> None:
        self._call_driver("cuGraphLaunch", self._executable, c_void_p(stream))

    def _call_driver(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")
