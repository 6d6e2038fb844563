"""LLVM vectors as numba values, so that a vectorised loop reads like its scalar version.

A vector has float, uint32 or boolean lanes and takes the usual operators, with scalars broadcast.
LLVM maps any width onto the machine's registers. A width must be known at compile time, so it
travels as the length of a tuple, which is part of the tuple's numba type.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

Width: TypeAlias = tuple[int, ...]
Vector: TypeAlias = Any

FLOATS_PER_CACHE_LINE = 16
_INT32 = ir.IntType(32)
_SMALL_INTEGERS = (types.uint8, types.int16)


def width_of(num_lanes: int) -> Width:
    return (0,) * num_lanes


def padded_size(num_labels: int) -> int:
    """The width that holds this many labels: a power of two, so that few loops need compiling."""
    return max(1 << (num_labels - 1).bit_length(), 4)


def aligned(shape: tuple[int, ...], fill: float, dtype: DTypeLike = np.float32) -> np.ndarray:
    """An array that starts on a cache line.

    NumPy allocates it, because NumPy asks for huge pages.
    """
    size = math.prod(shape)
    spacious = np.full(size + FLOATS_PER_CACHE_LINE, fill, dtype)
    first = -spacious.ctypes.data // spacious.itemsize % FLOATS_PER_CACHE_LINE
    return spacious[first : first + size].reshape(shape)


class VectorType(types.Type):
    def __init__(self, lane: Any, size: int) -> None:
        self.lane = lane
        self.size = size
        super().__init__(f"Vector({lane}, {size})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.size))


def _shuffle(builder: Any, value: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(
        value, value, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
    )


def _broadcast(context: Any, builder: Any, value: Any, source: Any, vector: VectorType) -> Any:
    if isinstance(source, VectorType):
        needs_widening = source.lane == types.float32 and vector.lane == types.float64
        return builder.fpext(value, context.get_value_type(vector)) if needs_widening else value
    scalar = context.cast(builder, value, source, vector.lane)
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, _INT32(0)), [0] * vector.size)


def _vector_among(*operands: Any) -> Any:
    """The first vector or, where floats of two sizes meet, the wider."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    return max(vectors, key=lambda vector: vector.lane == types.float64, default=None)


def _define(
    symbol: Callable[..., Any], on_floats: str, on_integers: str = "", compares: bool = False
) -> None:
    """Give vectors an operator: the builder's method of that name, or a comparison of floats."""

    def result_type(left: Any, right: Any) -> Any:
        vector = _vector_among(left, right)
        return VectorType(types.boolean, vector.size) if vector is not None and compares else vector

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _vector_among(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        left, right = (
            _broadcast(context, builder, value, source, vector) for value, source in pairs
        )
        if compares:
            return builder.fcmp_ordered(on_floats, left, right)
        return getattr(builder, on_floats if isinstance(vector.lane, types.Float) else on_integers)(
            left, right
        )

    type_callable(symbol)(lambda context: result_type)
    for operands in (
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
    ):
        lower_builtin(symbol, *operands)(emit)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv")
_define(operator.xor, "", "xor")
_define(operator.and_, "", "and_")
_define(operator.rshift, "", "lshr")
_define(operator.lt, "<", compares=True)
_define(operator.eq, "==", compares=True)


def _address(context: Any, builder: Any, signature: Any, values: Any, size: int) -> Any:
    """A pointer to ``size`` elements of the first argument, from the position in the second."""
    array_type, position_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    position = context.cast(builder, values[1], position_type, types.intp)
    if context.enable_boundscheck:
        for index in (position, builder.add(position, position.type(size - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    lanes = ir.VectorType(context.get_data_type(array_type.dtype), size)
    return builder.bitcast(builder.gep(array.data, [position]), lanes.as_pointer())


def _is_loadable(array: Any) -> bool:
    return array.layout == "C" and array.dtype in (types.float32, types.float64, *_SMALL_INTEGERS)


@intrinsic
def load(typing: Any, array: Any, position: Any, width: Any) -> Any:
    """Float lanes from a flat position of a contiguous array. Small integers become float32."""
    is_integer = array.dtype in _SMALL_INTEGERS
    vector = VectorType(types.float32 if is_integer else array.dtype, len(width))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.load(_address(context, builder, signature, values, vector.size), align=1)
        if not is_integer:
            return lanes
        convert = builder.sitofp if array.dtype.signed else builder.uitofp
        return convert(lanes, context.get_value_type(vector))

    return (vector(array, position, width), emit) if _is_loadable(array) else None


@intrinsic
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    """The reverse of :func:`load`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes = values[2]
        if array.dtype in _SMALL_INTEGERS:
            convert = builder.fptosi if array.dtype.signed else builder.fptoui
            lanes = convert(lanes, ir.VectorType(ir.IntType(array.dtype.bitwidth), vector.size))
        builder.store(lanes, _address(context, builder, signature, values, vector.size), align=1)

    return (types.void(array, position, vector), emit) if _is_loadable(array) else None


@intrinsic
def full(typing: Any, value: Any, width: Any) -> Any:
    """One float in every lane."""
    vector = VectorType(types.float32, len(width))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[0], value, vector)

    return vector(value, width), emit


@intrinsic
def full_like(typing: Any, vector: Any, value: Any) -> Any:
    """One number in every lane of a vector of the same type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[1], value, vector)

    return vector(vector, value), emit


@intrinsic
def lane_numbers(typing: Any, width: Any) -> Any:
    """The integers 0, 1, 2, …"""
    vector = VectorType(types.uint32, len(width))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), list(range(vector.size)))

    return vector(width), emit


def _conversion(instruction: str, lane: Any) -> Any:
    def convert(typing: Any, vector: Any) -> Any:
        result = VectorType(lane, vector.size)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(result))

        return result(vector), emit

    return intrinsic(convert)


to_float = _conversion("sitofp", types.float32)
to_integer = _conversion("fptosi", types.uint32)
to_bits = _conversion("bitcast", types.uint32)
from_bits = _conversion("bitcast", types.float32)


@intrinsic
def where(typing: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    vector = VectorType(types.float32, mask.size)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = _broadcast(context, builder, values[1], if_true, vector)
        return builder.select(
            values[0], chosen, _broadcast(context, builder, values[2], if_false, vector)
        )

    return vector(mask, if_true, if_false), emit


def _lesser(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@intrinsic
def minimum(typing: Any, left: Any, right: Any) -> Any:
    """The lesser of two vectors, lane by lane."""
    return left(left, right), lambda context, builder, signature, values: _lesser(builder, *values)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Fold a vector in halves down to one float. Its width must be a power of two."""

    def reduce(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            lanes = values[0]
            half = vector.size // 2
            while half:
                lower = _shuffle(builder, lanes, range(half))
                upper = _shuffle(builder, lanes, range(half, 2 * half))
                lanes = combine(builder, lower, upper)
                half = half // 2
            return builder.extract_element(lanes, _INT32(0))

        return vector.lane(vector), emit

    return intrinsic(reduce)


smallest = _reduction(_lesser)
sum_of = _reduction(lambda builder, left, right: builder.fadd(left, right))


@intrinsic
def joined(typing: Any, first: Any, second: Any) -> Any:
    """Two vectors of one width, end to end."""
    result = VectorType(first.lane, 2 * first.size)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(_INT32, result.size), list(range(result.size)))
        return builder.shuffle_vector(*values, lanes)

    return result(first, second), emit


@intrinsic
def transposed(typing: Any, vector: Any, width: Any) -> Any:
    """Of a matrix whose rows have this width."""
    lanes = np.arange(vector.size).reshape(-1, len(width)).T.ravel().tolist()

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffle(builder, values[0], lanes)

    return vector(vector, width), emit


def _shift(direction: int) -> Any:
    """Move the lanes by a power of two, and fill up with +inf. Each power gets its own shuffle."""

    def shift(typing: Any, vector: Any, distance: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            lanes, wanted = values
            size = vector.size
            infinite = ir.Constant(lanes.type, [math.inf] * size)
            result = cgutils.alloca_once_value(builder, infinite)
            for power in range(size.bit_length() - 1):
                sources = [lane - direction * 2**power for lane in range(size)]
                picks = [source if 0 <= source < size else size for source in sources]
                mask = ir.Constant(ir.VectorType(_INT32, size), picks)
                with builder.if_then(builder.icmp_signed("==", wanted, wanted.type(2**power))):
                    builder.store(builder.shuffle_vector(lanes, infinite, mask), result)
            return builder.load(result)

        return vector(vector, types.intp), emit

    return intrinsic(shift)


shifted_up = _shift(1)
shifted_down = _shift(-1)


def _mask_bits(builder: Any, mask: Any) -> Any:
    size = mask.type.count
    return builder.zext(builder.bitcast(mask, ir.IntType(size)), ir.IntType(max(size, 64)))


@intrinsic
def first_true(typing: Any, mask: Any) -> Any:
    """The number of the first lane that is true."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(
            builder.cttz(_mask_bits(builder, values[0]), cgutils.false_bit), ir.IntType(64)
        )

    return types.int64(mask), emit


@intrinsic
def count_true(typing: Any, mask: Any) -> Any:
    return types.int64(mask), lambda context, builder, signature, values: builder.ctpop(
        _mask_bits(builder, *values)
    )


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Start fetching the cache line at a flat position. It never faults, even outside the array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        offset = context.cast(builder, values[1], position, types.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            function, [address, _INT32(0), _INT32(3), _INT32(1)]
        )  # to read, to keep, as data

    return types.void(array, position), emit
