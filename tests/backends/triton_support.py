"""What the Triton tests run in a separate process.

Triton decides at import whether it interprets, so the interpreter must stay out of pytest's.
"""

import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import mixnms
from mixnms.api import dense


def start_interpreter():
    return ProcessPoolExecutor(1, get_context("spawn"), _enable_interpreter)


def _enable_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked off


def call_on_device(device, function, arguments, options, patches=None):
    """A function on the Triton backend, from CPU tensors to CPU tensors."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)
    with mock.patch.dict(vars(mixnms.backends.triton), patches or {}):
        result = function(*arguments, backend="triton", **options)
    return tree_map_only((torch.Tensor, mixnms.Result), _copy_to_cpu, result)


def _copy_to_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.cpu()
    fields = [getattr(value, name) for name in value.__dataclass_fields__]
    return mixnms.Result(*tree_map_only(torch.Tensor, _copy_to_cpu, fields))


def run_postprocess(boxes, scores, **options):
    """The outputs of `Postprocess`, which must run the kernels only on the Triton backend."""
    module = mixnms.export.Postprocess(max_detections=20, std=True, **options)
    with mock.patch.object(dense, "merge_heads_padded", wraps=dense.merge_heads_padded) as spy:
        outputs = list(module(boxes, scores))
    assert spy.called == (options["backend"] == "triton")
    return outputs


def list_cached_capacities(boxes, scores, row_counts, backend):
    """The capacities in the cache, oldest first, after NMS on these numbers of rows."""
    mixnms.backends.triton._idle_pipelines.clear()
    for row_count in row_counts:
        mixnms.nms(boxes[:row_count], scores[:row_count], 0.5, backend=backend)
    return [pipeline.capacity for pipeline in mixnms.backends.triton._idle_pipelines.values()]


def record_launches(function, arguments, options):
    """The box type, name and arguments of each kernel that a call launches in the interpreter."""
    from mixnms.backends.triton.pipeline import Pipeline

    mixnms.backends.triton._idle_pipelines.clear()
    with mock.patch.object(
        Pipeline, "_compile_kernel", autospec=True, side_effect=Pipeline._compile_kernel
    ) as spy:
        function(*arguments, backend="triton", **options)
    calls = [call.args for call in spy.call_args_list]
    return [((self.config.shape, self.config.gaussian), name, rest) for self, name, *rest in calls]


def compile_launch(box_type, name, arguments, architecture):
    """The kernel, specialized as a launch with these arguments would, and assembled."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from mixnms.backends.triton import pipeline

    kernel = pipeline.bind_kernels(*box_type)[f"{name.replace('assign', 'regroup')}_kernel"]
    arguments = [*arguments, pipeline.ROWS[name]] if name in pipeline.ROWS else arguments
    options = {"num_warps": pipeline.WARPS.get(name, 1), **pipeline.OPTIONS}
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    specialize = create_function_from_signature(kernel.signature, kernel.params, backend)
    _, *source = kernel._pack_args(backend, options, *specialize(*arguments, **options))
    return triton.compile(ASTSource(kernel, *source), target, options)
