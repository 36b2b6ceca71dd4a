"""The inner loop of an INT8 product. See `specfleet_kernels.int8` for the arithmetic, and `microkernel` for the method.

VNNI's `vpdpbusd` multiplies unsigned bytes by signed ones. So a weight's code is stored plus `CODE_OFFSET`, and a
group's sum starts from minus that offset times the sum of the row's codes.

Without VNNI, both operands are widened to 16 bits and multiplied in pairs. AVX2's product of bytes, `vpmaddubsw`,
saturates at 16 bits, and is no faster once that is guarded against. Every path gives the same integers.

A block of staged rows is [num_groups, num_rows] records. A record is one group of one row: its codes, its scale, and
the value that its sums start from.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specfleet_kernels.cpu.memory import CACHE_LINE_BYTES
from specfleet_kernels.cpu.microkernel import (
    F32_REGISTER,
    HAS_AVX2,
    HAS_AVX512,
    HAS_VNNI,
    I16_REGISTER,
    I32_REGISTER,
    MAX_LINEAR_ROWS,
    REGISTER_FLOATS,
    SUBTILE_COLUMNS,
    TILE_COLUMNS,
    WEIGHT_PREFETCH_BYTES,
    address,
    branch_on_num_rows,
    constant,
    emit_fma,
)
from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, emit_broadcast, emit_call, emit_prefetch
from specfleet_kernels.int8 import GROUP_SIZE

CODE_OFFSET = 128
CODES_PER_STEP = 4
STEPS_PER_GROUP = GROUP_SIZE // CODES_PER_STEP
STEP_BYTES = CODES_PER_STEP * SUBTILE_COLUMNS
OPERANDS_PER_STEP = 1 if HAS_VNNI else 2  # words of staged codes

# The positions of a record's parts, in words.
SCALE_WORD = STEPS_PER_GROUP * OPERANDS_PER_STEP
FIRST_SUM_WORD = SCALE_WORD + 1
RECORD_WORDS = FIRST_SUM_WORD + 1

_REGISTERS = range(SUBTILE_COLUMNS // REGISTER_FLOATS)
_SCALE_PREFETCH_BYTES = 4 * CACHE_LINE_BYTES


class _Group(NamedTuple):
    """Pointers to one group of a subtile and of a block of rows."""

    codes: ir.Value  # bytes [num_steps, SUBTILE_COLUMNS, CODES_PER_STEP]
    scales: ir.Value  # bfloat16 [SUBTILE_COLUMNS]
    records: ir.Value  # words [num_rows, RECORD_WORDS]
    num_steps: ir.Value


def emit_decode(builder: ir.IRBuilder, codes: ir.Value, operand: int) -> ir.Value:
    """Without VNNI, operand 0 is a word's even bytes and operand 1 its odd ones, in 16 bits each."""
    if HAS_VNNI:
        return codes
    pairs = builder.bitcast(codes, I16_REGISTER)
    widened = (
        builder.lshr(pairs, constant(I16_REGISTER, 8)) if operand else builder.and_(pairs, constant(I16_REGISTER, 255))
    )
    return builder.bitcast(widened, I32_REGISTER)


def emit_dot(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, acc: ir.Value) -> ir.Value:
    """Adds to each lane the products of its four bytes, or without VNNI those of its two halves."""
    if HAS_VNNI:
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_FLOATS}", I32_REGISTER, acc, weights, x)

    operands = [builder.bitcast(operand, I16_REGISTER) for operand in (weights, x)]
    if HAS_AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(acc, emit_call(builder, name, I32_REGISTER, *operands))

    products = builder.mul(*(builder.sext(operand, ir.VectorType(I32, I16_REGISTER.count)) for operand in operands))
    for half in range(2):
        lanes = I32_REGISTER(list(range(half, I16_REGISTER.count, 2)))
        acc = builder.add(acc, builder.shuffle_vector(products, products, lanes))
    return acc


def _broadcast_word(builder: ir.IRBuilder, group: _Group, row: int, word: ir.Value | int, kind: ir.Type) -> ir.Value:
    pointer = address(builder, group.records, kind, (word, 1), (row, RECORD_WORDS))
    return emit_broadcast(builder, builder.load(pointer), REGISTER_FLOATS)


def _emit_step(builder: ir.IRBuilder, group: _Group, step: ir.Value, accumulators: list[list[ir.Value]]) -> None:
    codes = address(builder, group.codes, I8, (step, STEP_BYTES))
    for offset in range(0, STEP_BYTES, CACHE_LINE_BYTES):
        emit_prefetch(builder, builder.gep(codes, [I64(WEIGHT_PREFETCH_BYTES + offset)]))
    pointers = [address(builder, codes, I32_REGISTER, (register, 4 * REGISTER_FLOATS)) for register in _REGISTERS]

    for operand in range(OPERANDS_PER_STEP):
        decoded = [emit_decode(builder, builder.load(pointer, align=1), operand) for pointer in pointers]
        word = builder.add(builder.mul(step, I64(OPERANDS_PER_STEP)), I64(operand))
        for row, row_accumulators in enumerate(accumulators):
            x = _broadcast_word(builder, group, row, word, I32)
            for accumulator, weights in zip(row_accumulators, decoded, strict=True):
                builder.store(emit_dot(builder, weights, x, builder.load(accumulator)), accumulator)


def _emit_group(builder: ir.IRBuilder, group: _Group, num_rows: int, out: ir.Value) -> None:
    """Sums one group in integers, and adds it times its scales to the subtile's columns of `out`."""
    accumulators = [[cgutils.alloca_once(builder, I32_REGISTER) for _ in _REGISTERS] for _ in range(num_rows)]
    for row, row_accumulators in enumerate(accumulators):
        for accumulator in row_accumulators:
            builder.store(_broadcast_word(builder, group, row, FIRST_SUM_WORD, I32), accumulator)

    emit_prefetch(builder, address(builder, group.scales, I8, (_SCALE_PREFETCH_BYTES // 2, 1)))
    with cgutils.for_range(builder, group.num_steps) as step:
        _emit_step(builder, group, step.index, accumulators)

    weight_scales = []
    for register in _REGISTERS:
        pointer = address(builder, group.scales, ir.VectorType(I16, REGISTER_FLOATS), (register, REGISTER_FLOATS))
        bits = builder.shl(builder.zext(builder.load(pointer, align=2), I32_REGISTER), constant(I32_REGISTER, 16))
        weight_scales.append(builder.bitcast(bits, F32_REGISTER))

    for row, row_accumulators in enumerate(accumulators):
        row_scale = _broadcast_word(builder, group, row, SCALE_WORD, F32)
        for register, accumulator in enumerate(row_accumulators):
            sums = builder.fmul(builder.sitofp(builder.load(accumulator), F32_REGISTER), weight_scales[register])
            total = address(builder, out, F32_REGISTER, (row, TILE_COLUMNS), (register, REGISTER_FLOATS))
            builder.store(emit_fma(builder, sums, row_scale, builder.load(total, align=4)), total, align=4)


def _emit_tile(builder: ir.IRBuilder, num_rows: int, args: Any) -> None:
    _, num_steps, codes, scales, records, out = args
    num_groups = builder.udiv(builder.add(num_steps, I64(STEPS_PER_GROUP - 1)), I64(STEPS_PER_GROUP))
    with (
        cgutils.for_range(builder, I64(TILE_COLUMNS // SUBTILE_COLUMNS)) as subtile,
        cgutils.for_range(builder, num_groups) as loop,
    ):
        first_step = builder.mul(loop.index, I64(STEPS_PER_GROUP))
        steps_before = builder.add(builder.mul(subtile.index, num_steps), first_step)
        groups_before = builder.add(builder.mul(subtile.index, num_groups), loop.index)
        group = _Group(
            codes=address(builder, codes, I8, (steps_before, STEP_BYTES)),
            scales=address(builder, scales, I16, (groups_before, SUBTILE_COLUMNS)),
            records=address(builder, records, F32, (loop.index, num_rows * RECORD_WORDS)),
            num_steps=emit_call(
                builder, "llvm.smin.i64", I64, builder.sub(num_steps, first_step), I64(STEPS_PER_GROUP)
            ),
        )
        _emit_group(builder, group, num_rows, address(builder, out, F32, (subtile.index, SUBTILE_COLUMNS)))


@intrinsic
def weight_matmul(_: Any, num_rows: Any, num_steps: Any, codes: Any, scales: Any, records: Any, out: Any) -> Any:
    """Adds a block of staged rows times a packed tile to out [num_rows, TILE_COLUMNS]."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for count in branch_on_num_rows(builder, args[0], MAX_LINEAR_ROWS):
            _emit_tile(builder, count, args)

    return types.void(types.int64, types.int64, codes, scales, records, out), codegen
