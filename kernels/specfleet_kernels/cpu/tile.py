"""The inner loop of linear and attention: a few rows times 64 columns, with the sums held in registers.

Each output has a lane to itself and adds its products in the order of depth. So the shape of the register tile, which
is chosen by the number of rows, cannot change a bit of the result.

An FP8 byte becomes a float by moving its bits into place, which gives 2**-120 of its value. Callers multiply the other
operand by `LIFT`, so that the sums stay clear of subnormals, and the result by `SETTLE`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, broadcast, call

COLUMNS = 64
LIFT, SETTLE = 2.0**80, 2.0**40

_, _PROCESSOR, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_AVX512 = "+avx512bw" in _FEATURES
# A dot product of bfloat16 pairs does twice the work of a fused multiply-add on AMD; on Intel it is no faster.
PAIRED = "+avx512bf16" in _FEATURES and _PROCESSOR.startswith("znver")
WIDTH = 16 if _AVX512 else 8  # floats in a register
SUMS = 24 if _AVX512 else 12  # registers to spare for sums
LINEAR_ROWS = SUMS // 2
ATTENTION_ROWS = 6

_FLOATS, _WORDS, _SHORTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH), ir.VectorType(I16, 2 * WIDTH)


@dataclass(frozen=True)
class Format:
    """How one step of depth is stored for a register's worth of columns."""

    stored: ir.VectorType
    operands: int  # vectors that it decodes to, in order of depth
    decode: Callable[[ir.IRBuilder, ir.Value, int], ir.Value]
    paired: bool = False

    @property
    def size(self) -> int:
        return self.stored.count * self.stored.element.width // 8


def _all(kind: ir.VectorType, value: int) -> ir.Constant:
    return kind([value] * kind.count)


def _fp8(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    return b.bitcast(b.and_(b.shl(b.sext(raw, _WORDS), _all(_WORDS, 20)), _all(_WORDS, 0x87F00000)), _FLOATS)


def _bf16(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    return b.bitcast(b.shl(b.zext(raw, _WORDS), _all(_WORDS, 16)), _FLOATS)


def _fp8_pairs(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    """A column's four bytes hold depths 2, 0, 3 and 1."""
    high = b.shl(raw, _all(_SHORTS, 8)) if index else raw
    return b.and_(b.ashr(high, _all(_SHORTS, 4)), _all(_SHORTS, 0x87F0))


def _in_pairs(pairs: int, decode: Callable[[ir.IRBuilder, ir.Value, int], ir.Value]) -> Format:
    def singly(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
        pair = b.bitcast(decode(b, raw, index // 2), _WORDS)
        return b.bitcast(
            b.and_(pair, _all(_WORDS, 0xFFFF0000)) if index % 2 else b.shl(pair, _all(_WORDS, 16)), _FLOATS
        )

    return Format(_SHORTS, pairs, decode, paired=True) if PAIRED else Format(_SHORTS, 2 * pairs, singly)


class _BrainFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BrainFloat)

    def __hash__(self) -> int:
        return hash(_BrainFloat)


def _multiply_add(b: ir.IRBuilder, form: Format, weights: ir.Value, x: ir.Value, sums: ir.Value) -> ir.Value:
    if not form.paired:
        return call(b, f"llvm.fma.v{WIDTH}f32", _FLOATS, weights, x, sums)
    pairs = ir.VectorType(_BrainFloat(), 2 * WIDTH)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, b.bitcast(weights, pairs), b.bitcast(x, pairs))


def _emit(b: ir.IRBuilder, form: Format, rows: int, args: Any, interleaved: bool) -> None:
    _, steps, matrix, stride, x, x_stride, out, ahead, pace = args
    vectors = next(count for count in (4, 2, 1) if count * rows <= SUMS)
    sums = [[cgutils.alloca_once(b, _FLOATS) for _ in range(vectors)] for _ in range(rows)]

    def address(base: ir.Value, kind: ir.Type, *terms: tuple[ir.Value, Any]) -> ir.Value:
        for index, scale in terms:
            base = b.gep(base, [b.mul(index, I64(scale) if isinstance(scale, int) else scale)])
        return b.bitcast(base, kind.as_pointer())

    with cgutils.for_range(b, I64(COLUMNS // (vectors * WIDTH))) as part:
        places = [
            (sums[r][v], address(out, _FLOATS, (part.index, vectors * WIDTH), (I64(r * COLUMNS + v * WIDTH), 1)))
            for r in range(rows)
            for v in range(vectors)
        ]
        for register, place in places:
            b.store(b.load(place, align=4), register)
        with cgutils.for_range(b, steps) as step:
            lines = max(vectors * form.size // 64, 1)
            turn = b.add(b.mul(part.index, steps), step.index)
            for v in range(lines):
                line = address(ahead, I8, (b.add(b.mul(turn, I64(lines)), I64(v)), pace))
                call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(LOCALITY), I32(1))
            first = address(matrix, I8, (step.index, stride), (part.index, vectors * form.size))
            raw = [b.load(address(first, form.stored, (I64(v), form.size)), align=1) for v in range(vectors)]
            for index in range(form.operands):
                weights = [form.decode(b, vector, index) for vector in raw]
                for r in range(rows):
                    if interleaved:
                        terms = (step.index, form.operands * rows), (I64(index * rows + r), 1)
                    else:
                        terms = (step.index, 1), (I64(r), x_stride)
                    spread = broadcast(b, b.load(address(x, F32, *terms)), WIDTH)
                    for register, vector in zip(sums[r], weights, strict=True):
                        b.store(_multiply_add(b, form, vector, spread, b.load(register)), register)
        for register, place in places:
            b.store(b.load(register), place, align=4)


import os

LOCALITY = int(os.environ.get("LOC", 3))


def _tile(form: Format, most_rows: int, interleaved: bool) -> Any:
    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        for rows in range(1, most_rows + 1):
            with b.if_then(b.icmp_signed("==", args[0], I64(rows))):
                _emit(b, form, rows, args, interleaved)

    size, raw, floats = types.int64, types.CPointer(types.uint8), types.CPointer(types.float32)
    signature = types.void(size, size, raw, size, floats, size, floats, raw, size)
    return intrinsic(lambda _, rows, steps, matrix, stride, x, x_stride, out, ahead, pace: (signature, codegen))


linear_fp8 = _tile(_in_pairs(2, _fp8_pairs), LINEAR_ROWS, True)
linear_bf16 = _tile(_in_pairs(1, lambda b, raw, index: raw), LINEAR_ROWS, True)
cache_fp8 = _tile(Format(ir.VectorType(I8, WIDTH), 1, _fp8), ATTENTION_ROWS, False)
cache_bf16 = _tile(Format(ir.VectorType(I16, WIDTH), 1, _bf16), ATTENTION_ROWS, False)
