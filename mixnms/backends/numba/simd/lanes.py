"""SIMD values for Numba: the `xp` on which the formulas run on the CPU.

Most classes in an image have a few dozen boxes, too few for LLVM's loop vectoriser, which also
fails on sums and on tuples. So a vector of `LANES` numbers is a type here, `Lanes`, which LLVM maps
to whatever the processor has.

Compiled code can only pass such vectors to functions. Arithmetic on them is done in *traced*
functions. When Numba compiles a call of one, it runs in Python on `Traced` values, whose operators
emit LLVM instructions. Its arguments are vectors, numbers and tuples of them. If any is float32,
all of its numbers are; Numba's own arithmetic would promote them to float64.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from mixnms.backends.numba.simd.internals import (
    ArgumentTypes,
    Context,
    describe_target,
    register_function,
)
from mixnms.formulas import Value, Values

LANES = 16 if "+avx512f" in str(describe_target()) else 8
"""Without AVX-512, 16 lanes spill registers: 8 were 6% faster on an AMD EPYC with AVX2."""
ALL_LANES = (1 << LANES) - 1

_INDEX, _BIT, _WORD = ir.IntType(32), ir.IntType(1), ir.IntType(64)
_ELEMENTS = {
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
    types.boolean: _BIT,
    types.int64: _WORD,
}


class Lanes(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: object, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_ELEMENTS[lanes.dtype], LANES))


def _get_element(type_: ir.Type) -> ir.Type:
    return getattr(type_, "element", type_)


def _broadcast_type(element: ir.Type, *types_: ir.Type) -> ir.Type:
    return ir.VectorType(element, LANES) if any(map(_is_vector, types_)) else element


def _is_vector(type_: ir.Type) -> bool:
    return isinstance(type_, ir.VectorType)


def _shuffle_lanes(builder: ir.IRBuilder, vector: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(order))(list(order)))


def convert_value(builder: ir.IRBuilder, value: ir.Value, target: ir.Type) -> ir.Value:
    """A float or a vector of floats in another precision. A number is repeated in every lane."""
    if _get_element(value.type) != _get_element(target):
        widen = _get_element(target) == ir.DoubleType()
        type_ = _broadcast_type(_get_element(target), value.type)
        value = (builder.fpext if widen else builder.fptrunc)(value, type_)
    if _is_vector(target) and not _is_vector(value.type):
        first = builder.insert_element(target(ir.Undefined), value, _INDEX(0))
        value = _shuffle_lanes(builder, first, [0] * LANES)
    return value


def _make_operators(emit: Callable[..., ir.Value]) -> tuple[Callable[..., Value], ...]:
    """The method of a binary operator, and its reflected method."""
    return (
        lambda self, other: self.wrap_value(emit(self.builder, *self.promote_all(self, other))),
        lambda self, other: self.wrap_value(emit(self.builder, *self.promote_all(other, self))),
    )


def _make_comparison(symbol: str) -> Callable[..., Value]:
    return _make_operators(lambda builder, *operands: builder.fcmp_ordered(symbol, *operands))[0]


class Traced:
    """A number, a boolean or a vector of either, in the code that is being emitted."""

    def __init__(self, builder: ir.IRBuilder, float_type: ir.Type, value: ir.Value) -> None:
        self.builder, self.float_type, self.value = builder, float_type, value

    def wrap_value(self, value: ir.Value) -> "Traced":
        return Traced(self.builder, self.float_type, value)

    def promote_all(self, *operands: Value, mask: ir.Type = _BIT) -> list[ir.Value]:
        """The operands in the first traced one's precision, as vectors if any or `mask` is."""
        types_ = [operand.value.type for operand in operands if isinstance(operand, Traced)]
        element = _get_element(types_[0]) if types_ else self.float_type
        target = _broadcast_type(element, mask, *types_)
        return [
            convert_value(self.builder, operand.value, target)
            if isinstance(operand, Traced)
            else target(_get_element(target)(operand).constant)
            for operand in operands
        ]

    __add__, __radd__ = _make_operators(ir.IRBuilder.fadd)
    __sub__, __rsub__ = _make_operators(ir.IRBuilder.fsub)
    __mul__, __rmul__ = _make_operators(ir.IRBuilder.fmul)
    __truediv__, __rtruediv__ = _make_operators(ir.IRBuilder.fdiv)
    __and__, __rand__ = _make_operators(ir.IRBuilder.and_)
    __or__, __ror__ = _make_operators(ir.IRBuilder.or_)
    __lt__, __le__, __gt__, __ge__ = map(_make_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")

    def __neg__(self) -> "Traced":
        return self.wrap_value(self.builder.fneg(self.value))

    def __invert__(self) -> "Traced":
        return self.wrap_value(self.builder.xor(self.value, self.value.type(1)))

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch: use where(), or compile it as `inlined`")


def traced(function: Any) -> Any:
    """Let compiled code call a function of plain arithmetic."""

    def trace_call(
        context: Context | None, builder: ir.IRBuilder, types_: ArgumentTypes, values: Any
    ) -> Any:
        dtypes = [getattr(leaf, "dtype", leaf) for leaf in _flatten_types(types_)]
        float_type = types.float32 if types.float32 in dtypes else types.float64
        origin = Traced(builder, _ELEMENTS[float_type], _ELEMENTS[float_type](0))

        def wrap_argument(type_: types.Type, value: ir.Value | None) -> Any:
            """Without a context only types matter, and every value is a zero."""
            if isinstance(type_, types.BaseTuple):
                fields = (context and builder.extract_value(value, i) for i in range(len(type_)))
                return tuple(map(wrap_argument, type_, fields))
            target = type_ if isinstance(type_, Lanes | types.Boolean) else float_type
            if context is None:
                return origin.wrap_value(_to_llvm_type(target)(None))
            return origin.wrap_value(context.cast(builder, value, type_, target))

        return function(*map(wrap_argument, types_, values)), origin

    @cache
    def infer_result_type(types_: ArgumentTypes) -> types.Type:
        dummy = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "types_only")
        builder = ir.IRBuilder(dummy.append_basic_block())
        return _infer_numba_type(*trace_call(None, builder, types_, types_))

    def emit_code(context: Context, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result, origin = trace_call(context, builder, signature.args, values)

        def unwrap_result(type_: types.Type, part: Any) -> ir.Value:
            if isinstance(part, tuple):
                return context.make_tuple(builder, type_, list(map(unwrap_result, type_, part)))
            return origin.promote_all(part)[0]

        return unwrap_result(signature.return_type, result)

    register_function(function, infer_result_type, emit_code)
    return function


def _flatten_types(types_: Sequence[types.Type]) -> Iterator[types.Type]:
    for type_ in types_:
        yield from (_flatten_types(type_) if isinstance(type_, types.BaseTuple) else [type_])


def _to_llvm_type(type_: types.Type) -> ir.Type:
    element = _ELEMENTS[getattr(type_, "dtype", type_)]
    return ir.VectorType(element, LANES) if isinstance(type_, Lanes) else element


def _infer_numba_type(result: Value | Values, origin: Traced) -> types.Type:
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_infer_numba_type(part, origin) for part in result])
    type_ = origin.promote_all(result)[0].type
    dtype = next(dtype for dtype, element in _ELEMENTS.items() if element == _get_element(type_))
    return Lanes(dtype) if _is_vector(type_) else dtype


@traced
def where(mask: Value, if_true: Value, if_false: Value) -> Value:
    operands = mask.promote_all(if_true, if_false, mask=mask.value.type)
    return mask.wrap_value(mask.builder.select(mask.value, *operands))


@traced
def minimum(left: Value, right: Value) -> Value:
    """`right` where either is NaN, as is `maximum`."""
    return where(left < right, left, right)


@traced
def maximum(left: Value, right: Value) -> Value:
    return where(left > right, left, right)


def _make_intrinsic(name: str) -> Callable[[Value], Value]:
    def call_intrinsic(x: Traced) -> Traced:
        type_ = x.value.type
        suffix = (f"v{LANES}" if _is_vector(type_) else "") + _get_element(type_).intrinsic_name
        signature = ir.FunctionType(type_, [type_])
        function = x.builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", fnty=signature)
        return x.wrap_value(x.builder.call(function, [x.value]))

    return call_intrinsic


sqrt, _round = _make_intrinsic("sqrt"), _make_intrinsic("rint")


def _get_float_layout(x: Traced) -> tuple[ir.Type, int, int]:
    """Integers of the same width, the bits of the mantissa, and the exponent's bias."""
    type_ = x.value.type
    width, mantissa, bias = (
        (32, 23, 127) if _get_element(type_) == ir.FloatType() else (64, 52, 1023)
    )
    return _broadcast_type(ir.IntType(width), type_), mantissa, bias


def _extract_exponent(x: Traced) -> Traced:
    """floor(log2(x)) of a positive number."""
    builder, (integers, mantissa, bias) = x.builder, _get_float_layout(x)
    biased = builder.lshr(builder.bitcast(x.value, integers), integers(mantissa))
    return x.wrap_value(builder.sitofp(builder.sub(biased, integers(bias)), x.value.type))


def _compute_power_of_two(x: Traced) -> Traced:
    builder, (integers, mantissa, bias) = x.builder, _get_float_layout(x)
    biased = builder.add(builder.fptosi(x.value, integers), integers(bias))
    return x.wrap_value(builder.bitcast(builder.shl(biased, integers(mantissa)), x.value.type))


# LLVM would call libm once a lane. These series are good to 1e-8, and exact at log(1) and exp(0).
_LN2 = math.log(2)


def log(x: Value) -> Value:
    exponent = _extract_exponent(x * math.sqrt(2))
    near_one = x * _compute_power_of_two(-exponent)
    z = (near_one - 1.0) / (near_one + 1.0)
    zz = z * z
    return exponent * _LN2 + z * (2 + zz * (2 / 3 + zz * (2 / 5 + zz * (2 / 7 + zz * (2 / 9)))))


def exp(x: Value) -> Value:
    x = maximum(x, -80.0)
    exponent = _round(x * (1 / _LN2))
    r = x - exponent * _LN2
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return (1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * tail)))) * _compute_power_of_two(exponent)


def power(x: Value, exponent: Value) -> Value:
    """By repeated multiplication, for a small integer exponent that is equal in all lanes."""
    builder, before = x.builder, x.builder.block
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    product, left = x.wrap_value(builder.phi(x.value.type)), x.wrap_value(builder.phi(x.float_type))
    builder.cbranch((left > 0).value, body, done)
    builder.position_at_end(body)
    for variable, first, later in (product, 1.0, product * x), (left, exponent, left - 1):
        variable.value.add_incoming(x.promote_all(variable, first)[1], before)
        variable.value.add_incoming(later.value, body)
    builder.branch(test)
    builder.position_at_end(done)
    return product


@traced
def to_bitmask(mask: Value) -> Value:
    """A mask as an integer whose bit i is lane i."""
    packed = mask.builder.bitcast(mask.value, ir.IntType(LANES))
    return mask.wrap_value(mask.builder.zext(packed, _WORD))


def _reduce_lanes(x: Traced, symbol: str) -> Traced:
    builder, vector = x.builder, x.value
    while half := vector.type.count // 2:
        low, high = (_shuffle_lanes(builder, vector, range(at, at + half)) for at in (0, half))
        vector = builder.select(builder.fcmp_ordered(symbol, low, high), low, high)
    return x.wrap_value(builder.extract_element(vector, _INDEX(0)))


def reduce_min(x: Value) -> Value:
    return _reduce_lanes(x, "<")


def reduce_max(x: Value) -> Value:
    return _reduce_lanes(x, ">")


@traced
def add_each(totals: Values, terms: Values) -> Values:
    """In the precision of the totals."""
    return tuple(total + term for total, term in zip(totals, terms, strict=True))


@traced
def max_each(maxima: Values, terms: Values) -> Values:
    return tuple(maximum(old, term) for old, term in zip(maxima, terms, strict=True))
