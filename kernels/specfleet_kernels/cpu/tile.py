"""The inner loop of linear and attention: a few rows times 64 columns, with the sums held in registers.

Each output has a lane to itself and adds its products in the order of depth. So the shape of the register tile, which
is chosen by the number of rows, cannot change a bit of the result.

An FP8 byte becomes a float by moving its bits into place, which gives 2**-120 of its value. Callers multiply the other
operand by `LIFT`, so that the sums stay clear of subnormals, and the result by `SETTLE`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, broadcast, call, prefetch_line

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
LINE = 16  # words of a row's depth that are stored together; a word is a float, or a pair of bfloat16
STRIP = 2 * WIDTH  # columns of a weight that are stored together
PREFETCH = 4096  # bytes ahead in a strip

_FLOATS, _WORDS, _SHORTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH), ir.VectorType(I16, 2 * WIDTH)
_SIZE, _RAW, _ROWS = types.int64, types.CPointer(types.uint8), types.CPointer(types.float32)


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


@dataclass(frozen=True)
class Source:
    """Where a tile's operands are."""

    matrix: Callable[[ir.Value, ir.Value, int], ir.Value]  # by step, first vector of the tile, and vector within it
    x: Callable[[ir.Value, int, int], ir.Value]  # by step, operand and row
    ahead: ir.Value  # bytes from a load to the memory that it prefetches


def _all(kind: ir.VectorType, value: int) -> ir.Constant:
    return kind([value] * kind.count)


def _fp8(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    return b.bitcast(b.and_(b.shl(b.sext(raw, _WORDS), _all(_WORDS, 20)), _all(_WORDS, 0x87F00000)), _FLOATS)


def _bf16(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    return b.bitcast(b.shl(b.zext(raw, _WORDS), _all(_WORDS, 16)), _FLOATS)


def _fp8_pairs(b: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    """Of a column's four depths, the even ones come first."""
    high = raw if index else b.shl(raw, _all(_SHORTS, 8))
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


def _offset(b: ir.IRBuilder, base: ir.Value, kind: ir.Type, *terms: tuple[ir.Value | int, ir.Value | int]) -> ir.Value:
    """A pointer to `kind` at `base` plus the sum of some products, in units of what `base` points to."""
    for term in terms:
        base = b.gep(base, [b.mul(*(I64(factor) if isinstance(factor, int) else factor for factor in term))])
    return b.bitcast(base, kind.as_pointer())


def _emit(
    b: ir.IRBuilder, form: Format, rows: int, vectors: int, out: ir.Value, steps: ir.Value, source: Source
) -> None:
    sums = [[cgutils.alloca_once(b, _FLOATS) for _ in range(vectors)] for _ in range(rows)]
    with cgutils.for_range(b, I64(COLUMNS // (vectors * WIDTH))) as part:
        places = [
            (sums[r][v], _offset(b, out, _FLOATS, (part.index, vectors * WIDTH), (r, COLUMNS), (v, WIDTH)))
            for r in range(rows)
            for v in range(vectors)
        ]
        for register, place in places:
            b.store(b.load(place, align=4), register)
        with cgutils.for_range(b, steps) as step:
            addresses = [source.matrix(step.index, b.mul(part.index, I64(vectors)), v) for v in range(vectors)]
            for address in addresses[:: max(64 // form.size, 1)]:
                prefetch_line(b, b.gep(address, [source.ahead]))
            raw = [b.load(_offset(b, address, form.stored), align=1) for address in addresses]
            for operand in range(form.operands):
                weights = [form.decode(b, vector, operand) for vector in raw]
                for r in range(rows):
                    spread = broadcast(b, b.load(source.x(step.index, operand, r)), WIDTH)
                    for register, vector in zip(sums[r], weights, strict=True):
                        b.store(_multiply_add(b, form, vector, spread, b.load(register)), register)
        for register, place in places:
            b.store(b.load(register), place, align=4)


def _each_count(b: ir.IRBuilder, rows: ir.Value, most: int) -> Iterator[int]:
    """Branches on the number of rows, since registers cannot be indexed at run time."""
    for count in range(1, most + 1):
        with b.if_then(b.icmp_signed("==", rows, I64(count))):
            yield count


def _linear(form: Format) -> Any:
    """Adds x [lines][rows][LINE] times `steps` of strips [length][STRIP columns] to out [rows][64]."""

    def emit(b: ir.IRBuilder, rows: int, *arguments: ir.Value) -> None:
        steps, strips, length, x, out = arguments

        def matrix(step: ir.Value, first: ir.Value, v: int) -> ir.Value:
            pair = b.mul(b.add(first, I64(v - v % 2)), length)
            return _offset(b, strips, I8, (pair, form.size), (step, 2 * form.size), (v % 2, form.size))

        def element(step: ir.Value, operand: int, row: int) -> ir.Value:
            word = b.mul(step, I64(form.operands))
            line, place = b.udiv(word, I64(LINE)), b.urem(word, I64(LINE))
            return _offset(b, x, F32, (line, rows * LINE), (place, 1), (row, LINE), (operand, 1))

        # One strip at a time streams best, but two narrow sums cannot hide the latency of a multiply-add.
        vectors = 4 if WIDTH == 8 and rows <= 2 else 2
        _emit(b, form, rows, vectors, out, steps, Source(matrix, element, I64(PREFETCH)))

    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        for rows in _each_count(b, args[0], LINEAR_ROWS):
            emit(b, rows, *args[1:])

    signature = types.void(_SIZE, _SIZE, _RAW, _SIZE, _ROWS, _ROWS)
    return intrinsic(lambda _, rows, steps, strips, length, x, out: (signature, codegen))


def _cache(form: Format) -> Any:
    """Adds x [rows][x_stride] times a page's [steps][stride] to out [rows][64], and fetches the page `upcoming`."""

    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        count, steps, page, stride, x, x_stride, out, upcoming = args
        source = Source(
            lambda step, first, v: _offset(b, page, I8, (step, stride), (first, form.size), (v, form.size)),
            lambda step, operand, row: _offset(b, x, F32, (step, 1), (row, x_stride)),
            b.sub(b.ptrtoint(upcoming, I64), b.ptrtoint(page, I64)),
        )
        for rows in _each_count(b, count, ATTENTION_ROWS):
            _emit(b, form, rows, 4 if 4 * rows <= SUMS else 2, out, steps, source)

    signature = types.void(_SIZE, _SIZE, _RAW, _SIZE, _ROWS, _SIZE, _ROWS, _RAW)
    return intrinsic(lambda _, rows, steps, page, stride, x, x_stride, out, upcoming: (signature, codegen))


linear_fp8 = _linear(_in_pairs(2, _fp8_pairs))
linear_bf16 = _linear(_in_pairs(1, lambda b, raw, index: raw))
cache_fp8 = _cache(Format(ir.VectorType(I8, WIDTH), 1, _fp8))
cache_bf16 = _cache(Format(ir.VectorType(I16, WIDTH), 1, _bf16))
