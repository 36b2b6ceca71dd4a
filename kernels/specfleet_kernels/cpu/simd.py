"""Typed pointers and 16-lane vectors for numba, as intrinsics that emit LLVM IR.

Vectors are explicit, rather than left to the auto-vectoriser, so that the order of every sum is fixed by the source.
LLVM splits them to fit narrower registers. A vector holds float32, int32 or booleans, and supports Python's operators.
A scalar in a vector's place is broadcast.

An `@intrinsic` function runs when numba compiles its caller. It receives the types of the arguments, and returns a
signature and a function that emits the code.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

# Annotations for the parameters of kernels. `CpuKernel` reads the numba type from them.
F32Ptr = Annotated[Any, types.CPointer(types.float32)]
BF16Ptr = Annotated[Any, types.CPointer(types.uint16)]
I32Ptr = Annotated[Any, types.CPointer(types.int32)]
BytePtr = Annotated[Any, types.CPointer(types.uint8)]
Vec = Any  # a vector, or a scalar that is broadcast to one


class NumbaVectorType(types.Type):
    def __init__(self, name: str, element: ir.Type) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(name)


@register_model(NumbaVectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: NumbaVectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


_FLOATS = NumbaVectorType("floats", F32)
_INTS = NumbaVectorType("ints", I32)
_BOOLS = NumbaVectorType("bools", ir.IntType(1))


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, num_lanes: int) -> ir.Value:
    zeros = ir.VectorType(value.type, num_lanes)(None)
    in_first_lane = builder.insert_element(zeros, value, I32(0))
    return builder.shuffle_vector(in_first_lane, zeros, ir.VectorType(I32, num_lanes)([0] * num_lanes))


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, into_l1: bool = True) -> None:
    options = (I32(0), I32(3 if into_l1 else 2), I32(1))  # for reading, into L1 or L2, of the data cache
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, I8.as_pointer()), *options)


def _emit_fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.fma.v16f32", _FLOATS.llvm, x, y, addend)


def _emit_maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Gives `y` if either is NaN. Kernels rely on that to replace NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _emit_xor_shuffle(builder: ir.IRBuilder, x: ir.Value, distance: int) -> ir.Value:
    return builder.shuffle_vector(x, x, _INTS.llvm([lane ^ distance for lane in range(LANES)]))


def _emit_hadamard(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for distance in (1, 2, 4, 8):
        partners = _emit_xor_shuffle(builder, x, distance)
        signs = _FLOATS.llvm([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = _emit_fma(builder, x, signs, partners)
    return x


def _vector_op(operands: tuple[NumbaVectorType, ...], result: NumbaVectorType, emit: Callable[..., ir.Value]) -> Any:
    """Makes an intrinsic over one to three vectors of the given types, which also takes scalars in their place."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vectors = []
        for value, given_type, vector_type in zip(args, signature.args, operands, strict=True):
            if not isinstance(given_type, NumbaVectorType):
                element_type = types.float32 if vector_type is _FLOATS else types.int32
                value = emit_broadcast(builder, context.cast(builder, value, given_type, element_type), LANES)
            vectors.append(value)
        return emit(builder, *vectors)

    # numba reads the number of operands from the function's signature.
    by_arity = {
        1: lambda _, x: (result(x), codegen),
        2: lambda _, x, y: (result(x, y), codegen),
        3: lambda _, x, y, z: (result(x, y, z), codegen),
    }
    return intrinsic(by_arity[len(operands)])


def permutation(order: tuple[int, ...]) -> Any:
    """Makes an intrinsic that puts each run of `len(order)` lanes of a float vector in this order."""
    sources = [first + lane for first in range(0, LANES, len(order)) for lane in order]
    return _vector_op((_FLOATS,), _FLOATS, lambda builder, x: builder.shuffle_vector(x, x, _INTS.llvm(sources)))


def _overload_operator(
    symbol: Any, operand: NumbaVectorType, result: NumbaVectorType, emit: Callable[..., ir.Value]
) -> None:
    apply = _vector_op((operand, operand), result, emit)

    @overload(symbol)
    def _(x: Vec, y: Vec) -> Any:
        def implementation(x: Vec, y: Vec) -> Vec:
            return apply(x, y)

        return implementation if operand in (x, y) else None


def _reduction(emit_combine: Callable[..., ir.Value]) -> Any:
    """Makes an intrinsic that reduces the lanes of a float vector by a fixed tree of pairs."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        (x,) = args
        for distance in (8, 4, 2, 1):
            x = emit_combine(builder, x, _emit_xor_shuffle(builder, x, distance))
        return builder.extract_element(x, I32(0))

    return intrinsic(lambda _, x: (types.float32(_FLOATS), codegen))


_overload_operator(operator.add, _FLOATS, _FLOATS, ir.IRBuilder.fadd)
_overload_operator(operator.sub, _FLOATS, _FLOATS, ir.IRBuilder.fsub)
_overload_operator(operator.mul, _FLOATS, _FLOATS, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, _FLOATS, _FLOATS, ir.IRBuilder.fdiv)
_overload_operator(operator.gt, _FLOATS, _BOOLS, lambda builder, x, y: builder.fcmp_ordered(">", x, y))
_overload_operator(operator.lt, _FLOATS, _BOOLS, lambda builder, x, y: builder.fcmp_ordered("<", x, y))
_overload_operator(operator.add, _INTS, _INTS, ir.IRBuilder.add)
_overload_operator(operator.sub, _INTS, _INTS, ir.IRBuilder.sub)
_overload_operator(operator.mul, _INTS, _INTS, ir.IRBuilder.mul)
_overload_operator(operator.and_, _INTS, _INTS, ir.IRBuilder.and_)
_overload_operator(operator.or_, _INTS, _INTS, ir.IRBuilder.or_)
_overload_operator(operator.xor, _INTS, _INTS, ir.IRBuilder.xor)
_overload_operator(operator.lshift, _INTS, _INTS, ir.IRBuilder.shl)
_overload_operator(operator.rshift, _INTS, _INTS, ir.IRBuilder.lshr)  # a logical shift, unlike Python's

splat = _vector_op((_FLOATS,), _FLOATS, lambda builder, x: x)
iota = _vector_op((_INTS,), _INTS, lambda builder, start: builder.add(start, _INTS.llvm(list(range(LANES)))))
to_bits = _vector_op((_FLOATS,), _INTS, lambda builder, x: builder.bitcast(x, _INTS.llvm))
from_bits = _vector_op((_INTS,), _FLOATS, lambda builder, x: builder.bitcast(x, _FLOATS.llvm))
int_to_float = _vector_op((_INTS,), _FLOATS, lambda builder, x: builder.sitofp(x, _FLOATS.llvm))
absolute = _vector_op((_FLOATS,), _FLOATS, lambda builder, x: emit_call(builder, "llvm.fabs.v16f32", x.type, x))
maximum = _vector_op((_FLOATS, _FLOATS), _FLOATS, _emit_maximum)
where = _vector_op((_BOOLS, _FLOATS, _FLOATS), _FLOATS, ir.IRBuilder.select)
fma = _vector_op((_FLOATS, _FLOATS, _FLOATS), _FLOATS, _emit_fma)
hadamard = _vector_op((_FLOATS,), _FLOATS, _emit_hadamard)  # not normalised
reduce_sum = _reduction(ir.IRBuilder.fadd)
reduce_max = _reduction(_emit_maximum)


def _prefetch_op(into_l1: bool) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0], into_l1)

    return intrinsic(lambda _, pointer: (types.void(pointer), codegen))


prefetch = _prefetch_op(into_l1=True)
prefetch_to_l2 = _prefetch_op(into_l1=False)


@intrinsic
def is_given(_: Any, pointer: Any) -> Any:
    """Whether a kernel's pointer came from a tensor, rather than from None."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return cgutils.is_not_null(builder, args[0])

    return types.boolean(pointer), codegen


@intrinsic
def ptr_add(_: Any, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), codegen


@intrinsic
def ptr_cast(_: Any, pointer: Any, dtype: Any) -> Any:
    result_type = types.CPointer(dtype.instance_type)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(pointer, dtype), codegen


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Loads a float vector from `pointer[index]` on. Through a `BF16Ptr`, it widens bfloat16.

    Through a `BytePtr`, each byte is put in bits 16 to 23 of its lane.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        element_type = context.get_value_type(pointer.dtype)
        raw = builder.load(_vector_pointer(builder, args[0], args[1], element_type), align=1)
        if pointer.dtype == types.float32:
            return raw
        widened = builder.shl(builder.zext(raw, _INTS.llvm), _int_constant(16))
        return builder.bitcast(widened, _FLOATS.llvm)

    return _FLOATS(pointer, types.int64), codegen


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Stores a float vector as float32, or as bfloat16 rounded to nearest even, or an int vector's low bytes."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        x = args[2]
        element_type = context.get_value_type(pointer.dtype)
        if pointer.dtype == types.uint16:
            bits = builder.bitcast(x, _INTS.llvm)
            is_odd = builder.and_(builder.lshr(bits, _int_constant(16)), _int_constant(1))
            rounded = builder.add(builder.add(bits, is_odd), _int_constant(0x7FFF))
            x = builder.lshr(rounded, _int_constant(16))
        if element_type != F32:
            x = builder.trunc(x, ir.VectorType(element_type, LANES))
        builder.store(x, _vector_pointer(builder, args[0], args[1], element_type), align=1)

    return types.void(pointer, types.int64, value), codegen


def _vector_pointer(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, element_type: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(element_type, LANES).as_pointer())


def _int_constant(value: int) -> ir.Constant:
    return _INTS.llvm([value] * LANES)
