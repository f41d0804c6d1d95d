"""Every use of a private part of Numba.

Numba optimises each function that a kernel calls and turns it into machine code, and then does so
again within each of its callers. `register_helper` leaves a function as plain LLVM IR until the
kernel itself is optimised, which makes compiling several times quicker.
"""

import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, compiler_lock, config, cpu, registry, serialize
from numba.extending import box, lower_builtin, models, register_model, type_callable
from numba.misc.appdirs import AppDirs

Context: TypeAlias = cpu.CPUContext
OutputTuple = TypeVar("OutputTuple")
ArgumentTypes = tuple[types.Type, ...]
CallEmitter = Callable[[Context, ir.IRBuilder, Any, Sequence[ir.Value]], ir.Value | None]
"""Takes a call's signature and its arguments' values, as Numba's `intrinsic` documents."""

BOUNDSCHECK, DISABLE_JIT = bool(config.BOUNDSCHECK), bool(config.DISABLE_JIT)
CACHE_DIRECTORY = config.CACHE_DIR
USER_CACHE_DIRECTORY = AppDirs(appname="numba", appauthor=False).user_cache_dir
allocate_on_stack = cgutils.alloca_once_value
check_bounds = cgutils.do_boundscheck


def register_function(
    function: Callable[..., object],
    infer_result_type: Callable[[ArgumentTypes], types.Type],
    emit_call: CallEmitter,
) -> None:
    """Let compiled code call `function`, which stays an ordinary function for Python."""

    def infer_type(*arg_types: types.Type) -> types.Type:
        return infer_result_type(arg_types)

    infer_type.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: infer_type)
    lower_builtin(function, types.VarArg(types.Any))(emit_call)


class _UnoptimizedLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def register_helper(function: FunctionType, inline: bool, allocates: bool, fuse: bool) -> None:
    """Compile `function` as a part of the kernels that call it.

    Args:
        inline: Copy it into each caller.
        allocates: It creates arrays. Otherwise it skips atomic reference counting.
        fuse: Allow fused multiply-add.
    """

    @cache
    def compile_overload(arg_types: ArgumentTypes) -> compiler.CompileResult:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.forceinline, flags.nrt, flags.error_model = inline, allocates, "numpy"
        flags.fastmath = cpu.FastMathOptions({"contract"} if fuse else False)
        typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
        library = _UnoptimizedLibrary(target.codegen(), function.__qualname__)
        return compiler.compile_extra(typing, target, function, arg_types, None, flags, {}, library)

    def emit_call(
        context: Context, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]
    ) -> ir.Value:
        result = compile_overload(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, result.signature, values)

    register_function(
        function, lambda arg_types: compile_overload(arg_types).signature.return_type, emit_call
    )


class _OutputsType(types.Type):
    def __init__(self, outputs: types.Type) -> None:
        self.outputs = outputs
        super().__init__(f"Outputs({outputs})")


@register_model(_OutputsType)
class _OutputsModel(models.StructModel):
    def __init__(self, manager: object, type_: _OutputsType) -> None:
        super().__init__(manager, type_, [("outputs", type_.outputs)])


@box(_OutputsType)
def _box_outputs(type_: _OutputsType, value: ir.Value, c: Any) -> ir.Value:
    ndarray = c.env_manager.read_const(c.env_manager.add_const(np.ndarray))
    c.pyapi.unserialize = lambda _: ndarray
    boxed = c.box(type_.outputs, c.builder.extract_value(value, 0))
    del c.pyapi.unserialize
    return boxed


def wrap_outputs(outputs: OutputTuple) -> OutputTuple:
    """Wraps what a kernel returns, which must be arrays and numbers.

    Numba would otherwise run Python code to unpickle the class `ndarray` for each array. With a
    cold cache that is a tenth of a small merge.
    """
    return outputs


def _emit_wrapper(
    context: Context, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]
) -> ir.Value:
    context.nrt.incref(builder, signature.args[0], values[0])
    return builder.insert_value(context.get_constant_undef(signature.return_type), values[0], 0)


register_function(wrap_outputs, lambda arg_types: _OutputsType(arg_types[0]), _emit_wrapper)


def describe_target() -> tuple[object, ...]:
    """What a kernel's machine code depends on, apart from its source code."""
    processor = registry.cpu_target.target_context.codegen().magic_tuple()
    versions = sys.implementation.cache_tag, numba.__version__, np.__version__
    return processor, versions, BOUNDSCHECK


def serialize_kernel(dispatcher: registry.CPUDispatcher) -> bytes:
    """Serialize the only overload of `dispatcher`, as Numba's own cache does."""
    (result,) = dispatcher.overloads.values()
    return serialize.dumps(result._reduce())


@compiler_lock.global_compiler_lock
def deserialize_kernel(serialized: bytes) -> Callable[..., Any]:
    """The inverse of `serialize_kernel`."""
    context = registry.cpu_target.target_context
    context.refresh()
    return compiler.CompileResult._rebuild(context, *pickle.loads(serialized)).entry_point


def get_item_pointer(
    context: Context, builder: ir.IRBuilder, type_: types.Array, array: ir.Value, *index: ir.Value
) -> ir.Value:
    """The address of one item of an array."""
    source = context.make_array(type_)(context, builder, array)
    checked = context.enable_boundscheck
    return cgutils.get_item_pointer(context, builder, type_, source, index, boundscheck=checked)


def make_array_view(
    context: Context, builder: ir.IRBuilder, type_: types.Array, data: ir.Value, count: ir.Value
) -> ir.Value:
    """A one-dimensional array of memory that it does not own."""
    array = context.make_array(type_)(context, builder)
    size = count.type(type_.dtype.bitwidth // 8)
    context.populate_array(
        array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
    )
    return array._getvalue()
