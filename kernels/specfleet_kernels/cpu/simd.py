"""Typed pointers and 16-lane vectors for numba.

Vectors are explicit, not left to the auto-vectoriser, so that the order of every sum is in the source. LLVM splits them
to fit narrower registers. Loading through a `Halves` pointer widens bfloat16, and storing through one rounds to it.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Lanes = Any  # a vector, or a scalar that stands for one


class Vector(types.Type):
    def __init__(self, name: str, element: ir.Type) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(name)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS, WORDS, FLAGS = Vector("floats", F32), Vector("words", I32), Vector("flags", ir.IntType(1))


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    function = cgutils.get_or_insert_function(b.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return b.call(function, args)


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(value.type, lanes)(None)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, ir.VectorType(I32, lanes)([0] * lanes))


def _lanewise(kinds: tuple[Vector, ...], result: Vector, emit: Callable[..., ir.Value]) -> Any:
    """An intrinsic over vectors of the given kinds, which also takes scalars in their place."""

    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vectors = []
        for value, given, kind in zip(args, signature.args, kinds, strict=True):
            if not isinstance(given, Vector):
                value = broadcast(
                    b, context.cast(b, value, given, types.float32 if kind is FLOATS else types.int32), LANES
                )
            vectors.append(value)
        return emit(b, *vectors)

    typers = [
        lambda _, x: (result(x), codegen),
        lambda _, x, y: (result(x, y), codegen),
        lambda _, x, y, z: (result(x, y, z), codegen),
    ]
    return intrinsic(typers[len(kinds) - 1])


def _operator(symbol: Any, kind: Vector, result: Vector, emit: Callable[..., ir.Value]) -> None:
    apply = _lanewise((kind, kind), result, emit)

    @overload(symbol)
    def _(x: Lanes, y: Lanes) -> Any:
        def implementation(x: Lanes, y: Lanes) -> Lanes:
            return apply(x, y)

        return implementation if kind in (x, y) else None


_operator(operator.add, FLOATS, FLOATS, ir.IRBuilder.fadd)
_operator(operator.sub, FLOATS, FLOATS, ir.IRBuilder.fsub)
_operator(operator.mul, FLOATS, FLOATS, ir.IRBuilder.fmul)
_operator(operator.truediv, FLOATS, FLOATS, ir.IRBuilder.fdiv)
_operator(operator.gt, FLOATS, FLAGS, lambda b, x, y: b.fcmp_ordered(">", x, y))
_operator(operator.lt, FLOATS, FLAGS, lambda b, x, y: b.fcmp_ordered("<", x, y))
_operator(operator.add, WORDS, WORDS, ir.IRBuilder.add)
_operator(operator.sub, WORDS, WORDS, ir.IRBuilder.sub)
_operator(operator.mul, WORDS, WORDS, ir.IRBuilder.mul)
_operator(operator.and_, WORDS, WORDS, ir.IRBuilder.and_)
_operator(operator.or_, WORDS, WORDS, ir.IRBuilder.or_)
_operator(operator.xor, WORDS, WORDS, ir.IRBuilder.xor)
_operator(operator.lshift, WORDS, WORDS, ir.IRBuilder.shl)
_operator(operator.rshift, WORDS, WORDS, ir.IRBuilder.lshr)

splat = _lanewise((FLOATS,), FLOATS, lambda b, x: x)
count_from = _lanewise((WORDS,), WORDS, lambda b, x: b.add(x, WORDS.llvm(list(range(LANES)))))
bits_of = _lanewise((FLOATS,), WORDS, lambda b, x: b.bitcast(x, WORDS.llvm))
from_bits = _lanewise((WORDS,), FLOATS, lambda b, x: b.bitcast(x, FLOATS.llvm))
to_floats = _lanewise((WORDS,), FLOATS, lambda b, x: b.sitofp(x, FLOATS.llvm))
magnitude = _lanewise((FLOATS,), FLOATS, lambda b, x: call(b, "llvm.fabs.v16f32", x.type, x))
maximum = _lanewise((FLOATS,) * 2, FLOATS, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
where = _lanewise((FLAGS, FLOATS, FLOATS), FLOATS, ir.IRBuilder.select)
fma = _lanewise((FLOATS,) * 3, FLOATS, lambda b, *args: call(b, "llvm.fma.v16f32", FLOATS.llvm, *args))
_EVEN_FIRST = WORDS.llvm([lane & ~3 | (0, 2, 1, 3)[lane & 3] for lane in range(LANES)])
even_first = _lanewise((FLOATS,), FLOATS, lambda b, x: b.shuffle_vector(x, x, _EVEN_FIRST))  # in each four lanes


def _butterflies(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for step in (1, 2, 4, 8):
        partner = b.shuffle_vector(x, x, WORDS.llvm([lane ^ step for lane in range(LANES)]))
        signs = FLOATS.llvm([-1.0 if lane & step else 1.0 for lane in range(LANES)])
        x = call(b, "llvm.fma.v16f32", FLOATS.llvm, x, signs, partner)
    return x


hadamard = _lanewise((FLOATS,), FLOATS, _butterflies)  # not normalised


def prefetch_line(b: ir.IRBuilder, address: ir.Value) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(address, I8.as_pointer()), I32(0), I32(3), I32(1))


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, b, signature, args: prefetch_line(b, args[0])


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        (x,) = args
        for step in (8, 4, 2, 1):
            x = combine(b, x, b.shuffle_vector(x, x, WORDS.llvm([lane ^ step for lane in range(LANES)])))
        return b.extract_element(x, I32(0))

    return intrinsic(lambda _, x: (types.float32(FLOATS), codegen))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`."""
    return pointer(pointer, types.int64), lambda context, b, signature, args: b.gep(args[0], [args[1]])


@intrinsic
def retype(_: Any, pointer: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)
    return result(pointer, dtype), lambda context, b, signature, args: b.bitcast(
        args[0], context.get_value_type(result)
    )


def _vector_at(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, element: ir.Type) -> ir.Value:
    return b.bitcast(b.gep(pointer, [index]), ir.VectorType(element, LANES).as_pointer())


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        raw = b.load(_vector_at(b, args[0], args[1], context.get_value_type(pointer.dtype)), align=1)
        if pointer.dtype == types.float32:
            return raw
        return b.bitcast(b.shl(b.zext(raw, WORDS.llvm), WORDS.llvm([16] * LANES)), FLOATS.llvm)

    return FLOATS(pointer, types.int64), codegen


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Stores floats as float32 or bfloat16, or the low byte of each word."""

    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        x, element = args[2], context.get_value_type(pointer.dtype)
        if pointer.dtype == types.uint16:
            x, sixteen = b.bitcast(x, WORDS.llvm), WORDS.llvm([16] * LANES)
            odd = b.and_(b.lshr(x, sixteen), WORDS.llvm([1] * LANES))
            x = b.lshr(b.add(b.add(x, odd), WORDS.llvm([0x7FFF] * LANES)), sixteen)
        if element != F32:
            x = b.trunc(x, ir.VectorType(element, LANES))
        b.store(x, _vector_at(b, args[0], args[1], element), align=1)

    return types.void(pointer, types.int64, value), codegen
