"""A Numba type for LANES float32 values in SIMD registers.

Loop vectorisation fails on the scan's short inner loops and on libm's exp. LLVM splits an explicit vector
into whatever registers the processor has: two on AVX-512 (whose dependency chains overlap), four on AVX2.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
LOG2_E = math.log2(math.e)

Lanes = Any  # in annotations: a value of the type below, which exists only in compiled code

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOATS))


def _emit_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with each scalar copied to all lanes."""
    vectors = []
    for value, value_type in zip(arguments, signature.args, strict=True):
        if value_type != _lanes:
            scalar = context.cast(builder, value, value_type, types.float32)
            value = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
            value = builder.shuffle_vector(value, value, _INTEGERS(None))
        vectors.append(value)
    return vectors


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in index]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, _FLOATS.as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """The LANES adjacent values that start at `array[index]`."""
    return _lanes(array, index), lambda *call: call[1].load(_emit_address(*call), align=4)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments), align=4)

    return types.void(array, index, _lanes), generate


@intrinsic
def broadcast(typing_context: Any, scalar: Any) -> Any:
    return _lanes(scalar), lambda *call: _emit_vectors(*call)[0]


@intrinsic
def reduce_sum(typing_context: Any, value: Any) -> Any:
    """The sum over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOATS])
        reduce = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(reduce, [ir.FloatType()(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float32(_lanes), generate


def _make_binary_intrinsic(emit: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def operation(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanes(left, right), lambda *call: emit(call[1], *_emit_vectors(*call))

    return operation


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    operation = _make_binary_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    @overload(function, strict=False)
    def select_overload(left: Any, right: Any) -> Any:
        return (lambda left, right: operation(left, right)) if _lanes in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# Both keep a NaN in their first argument.
maximum = _make_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _make_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))


def _emit_call(builder: Any, name: str, *arguments: Any) -> Any:
    value_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def _emit_scalef(builder: Any, value: Any, exponent: Any) -> Any:
    every_lane, current_rounding = ir.IntType(16)(-1), ir.IntType(32)(4)
    halves = []
    for first in (0, 16):
        lanes = ir.VectorType(ir.IntType(32), 16)(list(range(first, first + 16)))
        a, b = (builder.shuffle_vector(vector, vector, lanes) for vector in (value, exponent))
        halves.append(_emit_call(builder, "llvm.x86.avx512.mask.scalef.ps.512", a, b, a, every_lane, current_rounding))
    return builder.shuffle_vector(*halves, _INTEGERS(list(range(LANES))))


def _emit_shift(builder: Any, value: Any, biased_exponent: Any) -> Any:
    bits = builder.shl(builder.bitcast(biased_exponent, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.fmul(value, builder.bitcast(bits, _FLOATS))


# value * 2^exponent. AVX-512 has an instruction for it, which saves a third of the forward pass.
_HAS_SCALEF = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_scale = _make_binary_intrinsic(_emit_scalef if _HAS_SCALEF else _emit_shift)
_round = _make_binary_intrinsic(lambda builder, value, _: _emit_call(builder, f"llvm.roundeven.v{LANES}f32", value))
_ROUNDING_CONSTANT = 1.5 * 2**23 + 127  # adding this rounds to an integer and leaves it, biased, in the low bits


@njit(forceinline=True)
def exp2(x: Lanes) -> Lanes:
    """2^x within 2e-7, and exact at 0 so that slow decays do not drift."""
    if _HAS_SCALEF:
        exponent = _round(x, x)
        f = x - exponent
    else:
        x = minimum(maximum(x, -127.0), 127.0)
        exponent = x + _ROUNDING_CONSTANT
        f = x - (exponent - _ROUNDING_CONSTANT)
    series = 0.693146973 + f * (0.240222933 + f * (0.0555079431 + f * (0.00966906819 + f * 0.00132368211)))
    return _scale(1.0 + f * series, exponent)


@njit(forceinline=True)
def sigmoid(x: Lanes) -> Lanes:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@njit(forceinline=True)
def softplus(x: Lanes) -> Lanes:
    """max(x, 0) + log1p(e) with e = exp(-|x|), through log1p(e) = 2 atanh(e / (2 + e))."""
    e = exp2(minimum(x, 0.0 - x) * LOG2_E)
    s = e / (2.0 + e)
    q = s * s
    return maximum(x, 0.0) + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11))))))
