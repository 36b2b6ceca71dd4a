"""The inner loops of INT8 products. See `specfleet_kernels.int8` for the arithmetic, and `microkernel` for the method.

VNNI's `vpdpbusd` multiplies unsigned bytes by signed ones. So the code of a weight or a key is stored plus
`CODE_OFFSET`, and a sum starts from minus that offset times the sum of the row's codes. Values stay signed, since the
softmax's weights are never negative.

Without VNNI, both operands are widened to 16 bits and multiplied in pairs. AVX2's product of bytes, `vpmaddubsw`,
saturates at 16 bits, and needs as many instructions once that is guarded against. Every path gives the same integers.

Rows are read from records. A record is one group of one row: its codes, its scale, and the value that its sums start
from. The three functions at the end are what kernels call.
"""

from collections.abc import Iterator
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
    MAX_ACCUMULATORS,
    MAX_ATTENTION_ROWS,
    MAX_LINEAR_ROWS,
    REGISTER_FLOATS,
    SUBTILE_COLUMNS,
    TILE_COLUMNS,
    address,
    branch_on_num_rows,
    constant,
    emit_fma,
)
from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, emit_broadcast, emit_call, emit_prefetch
from specfleet_kernels.int8 import GROUP_SIZE
from specfleet_kernels.interface import KV_SCALE_BLOCK

CODE_OFFSET = 128
CODES_PER_STEP = 4
_STEPS_PER_GROUP = GROUP_SIZE // CODES_PER_STEP
_OPERANDS_PER_STEP = 1 if HAS_VNNI else 2  # words of a record's codes

# The positions of a record's parts, in words.
SCALE_WORD = _STEPS_PER_GROUP * _OPERANDS_PER_STEP
FIRST_SUM_WORD = SCALE_WORD + 1
RECORD_WORDS = FIRST_SUM_WORD + 1

_REGISTER_BYTES = CODES_PER_STEP * REGISTER_FLOATS
_SUBTILE_STEP_BYTES = CODES_PER_STEP * SUBTILE_COLUMNS
# With few rows the loop waits for memory, and the processor's own prefetcher streams fastest if it is left alone. With
# more it falls behind, so the weights are prefetched. They go into L2, which can wait for more lines at once than L1.
_MIN_ROWS_TO_PREFETCH = 5
_WEIGHT_PREFETCH_BYTES = 12 << 10
_SCALE_PREFETCH_BYTES = 4 * CACHE_LINE_BYTES


class _Product(NamedTuple):
    """One group of some rows times a few registers of a matrix's columns."""

    records: ir.Value  # words [num_rows, RECORD_WORDS]
    num_rows: int
    codes: ir.Value  # the matrix's bytes at its first step
    num_registers: int
    step_bytes: int
    num_steps: ir.Value
    prefetched: ir.Value | None  # Each load of `codes` prefetches the same offset from here.
    is_matrix_signed: bool = False  # If so, the rows are unsigned.


def _emit_decode(builder: ir.IRBuilder, codes: ir.Value, operand: int, is_signed: bool) -> ir.Value:
    """Without VNNI, operand 0 is a word's even bytes and operand 1 its odd ones, in 16 bits each."""
    if HAS_VNNI:
        return codes
    eight = constant(I16_REGISTER, 8)
    pairs = builder.bitcast(codes, I16_REGISTER)
    in_high_byte = pairs if operand else builder.shl(pairs, eight)
    widened = builder.ashr(in_high_byte, eight) if is_signed else builder.lshr(in_high_byte, eight)
    return builder.bitcast(widened, I32_REGISTER)


def _emit_dot(builder: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value, acc: ir.Value) -> ir.Value:
    """Adds to each lane the products of its four bytes, or without VNNI those of its two halves."""
    if HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * _REGISTER_BYTES}"  # For AVX-VNNI too.
        return emit_call(builder, name, I32_REGISTER, acc, unsigned, signed)

    operands = [builder.bitcast(operand, I16_REGISTER) for operand in (unsigned, signed)]
    if HAS_AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(acc, emit_call(builder, name, I32_REGISTER, *operands))

    products = builder.mul(*(builder.sext(operand, ir.VectorType(I32, I16_REGISTER.count)) for operand in operands))
    for half in range(2):
        lanes = I32_REGISTER(list(range(half, I16_REGISTER.count, 2)))
        acc = builder.add(acc, builder.shuffle_vector(products, products, lanes))
    return acc


def _emit_compiler_barrier(builder: ir.IRBuilder) -> None:
    """Keeps LLVM from holding values from memory in registers across this point, which it would only spill."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _broadcast_word(builder: ir.IRBuilder, records: ir.Value, row: int, word: ir.Value | int, kind: ir.Type) -> Any:
    pointer = address(builder, records, kind, (word, 1), (row, RECORD_WORDS))
    return emit_broadcast(builder, builder.load(pointer), REGISTER_FLOATS)


def _emit_step(builder: ir.IRBuilder, product: _Product, step: ir.Value, accumulators: list[list[ir.Value]]) -> None:
    if product.prefetched is not None:
        for offset in range(0, product.num_registers * _REGISTER_BYTES, CACHE_LINE_BYTES):
            ahead = address(builder, product.prefetched, I8, (step, product.step_bytes), (offset, 1))
            emit_prefetch(builder, ahead, into_l1=False)
    pointers = [
        address(builder, product.codes, I32_REGISTER, (step, product.step_bytes), (register, _REGISTER_BYTES))
        for register in range(product.num_registers)
    ]

    for operand in range(_OPERANDS_PER_STEP):
        if operand:
            _emit_compiler_barrier(builder)
        loaded = [builder.load(pointer, align=1) for pointer in pointers]
        decoded = [_emit_decode(builder, codes, operand, product.is_matrix_signed) for codes in loaded]
        word = builder.add(builder.mul(step, I64(_OPERANDS_PER_STEP)), I64(operand))
        for row, row_accumulators in enumerate(accumulators):
            x = _broadcast_word(builder, product.records, row, word, I32)
            for accumulator, columns in zip(row_accumulators, decoded, strict=True):
                unsigned, signed = (x, columns) if product.is_matrix_signed else (columns, x)
                builder.store(_emit_dot(builder, unsigned, signed, builder.load(accumulator)), accumulator)


def _emit_sums(builder: ir.IRBuilder, product: _Product) -> Iterator[tuple[int, int, ir.Value, ir.Value]]:
    """Sums a group in integers. Yields each row and register, with its sums as floats and the row's scale."""
    registers = range(product.num_registers)
    accumulators = [[cgutils.alloca_once(builder, I32_REGISTER) for _ in registers] for _ in range(product.num_rows)]
    for row, row_accumulators in enumerate(accumulators):
        first_sums = constant(I32_REGISTER, 0)
        if not product.is_matrix_signed:
            first_sums = _broadcast_word(builder, product.records, row, FIRST_SUM_WORD, I32)
        for accumulator in row_accumulators:
            builder.store(first_sums, accumulator)

    with cgutils.for_range(builder, product.num_steps) as step:
        _emit_step(builder, product, step.index, accumulators)
    _emit_compiler_barrier(builder)

    for row, row_accumulators in enumerate(accumulators):
        row_scale = _broadcast_word(builder, product.records, row, SCALE_WORD, F32)
        for register, accumulator in enumerate(row_accumulators):
            yield row, register, builder.sitofp(builder.load(accumulator), F32_REGISTER), row_scale


def _emit_add_scaled(builder: ir.IRBuilder, sums: ir.Value, scale: ir.Value, total: ir.Value) -> None:
    builder.store(emit_fma(builder, sums, scale, builder.load(total, align=4)), total, align=4)


def _emit_weight_group(builder: ir.IRBuilder, product: _Product, scales: ir.Value, out: ir.Value) -> None:
    """`scales` is bfloat16 [SUBTILE_COLUMNS], and `out` is at the subtile's first column."""
    emit_prefetch(builder, builder.gep(builder.bitcast(scales, I8.as_pointer()), [I64(_SCALE_PREFETCH_BYTES)]))
    weight_scales = []
    for row, register, sums, row_scale in _emit_sums(builder, product):
        if row == 0:
            pointer = address(builder, scales, ir.VectorType(I16, REGISTER_FLOATS), (register, REGISTER_FLOATS))
            bits = builder.shl(builder.zext(builder.load(pointer, align=2), I32_REGISTER), constant(I32_REGISTER, 16))
            weight_scales.append(builder.bitcast(bits, F32_REGISTER))
        total = address(builder, out, F32_REGISTER, (row, TILE_COLUMNS), (register, REGISTER_FLOATS))
        _emit_add_scaled(builder, builder.fmul(sums, weight_scales[register]), row_scale, total)


def _emit_weight_tile(builder: ir.IRBuilder, num_rows: int, args: Any) -> None:
    _, num_steps, codes, scales, records, out = args
    num_groups = builder.udiv(builder.add(num_steps, I64(_STEPS_PER_GROUP - 1)), I64(_STEPS_PER_GROUP))
    with (
        cgutils.for_range(builder, I64(TILE_COLUMNS // SUBTILE_COLUMNS)) as subtile,
        cgutils.for_range(builder, num_groups) as group,
    ):
        first_step = builder.mul(group.index, I64(_STEPS_PER_GROUP))
        steps_before = builder.add(builder.mul(subtile.index, num_steps), first_step)
        steps_left = builder.sub(num_steps, first_step)
        group_codes = address(builder, codes, I8, (steps_before, _SUBTILE_STEP_BYTES))
        ahead = builder.gep(group_codes, [I64(_WEIGHT_PREFETCH_BYTES)])
        product = _Product(
            records=address(builder, records, F32, (group.index, num_rows * RECORD_WORDS)),
            num_rows=num_rows,
            codes=group_codes,
            num_registers=SUBTILE_COLUMNS // REGISTER_FLOATS,
            step_bytes=_SUBTILE_STEP_BYTES,
            num_steps=emit_call(builder, "llvm.smin.i64", I64, steps_left, I64(_STEPS_PER_GROUP)),
            prefetched=ahead if num_rows >= _MIN_ROWS_TO_PREFETCH else None,
        )
        groups_before = builder.add(builder.mul(subtile.index, num_groups), group.index)
        group_scales = address(builder, scales, I16, (groups_before, SUBTILE_COLUMNS))
        _emit_weight_group(builder, product, group_scales, address(builder, out, F32, (subtile.index, SUBTILE_COLUMNS)))


def _page_products(builder: ir.IRBuilder, args: Any, num_steps: ir.Value) -> Iterator[tuple[_Product, ir.Value]]:
    """Yields the product and the first column of each pass over a page, with the builder inside that pass."""
    given_rows, page, next_page, records, *_ = args
    for num_rows in branch_on_num_rows(builder, given_rows, MAX_ATTENTION_ROWS):
        num_registers = 4 if 4 * num_rows <= MAX_ACCUMULATORS else 2
        with cgutils.for_range(builder, I64(TILE_COLUMNS // (num_registers * REGISTER_FLOATS))) as column_pass:
            column = builder.mul(column_pass.index, I64(num_registers * REGISTER_FLOATS))
            codes = address(builder, page, I8, (column, CODES_PER_STEP))
            prefetched = address(builder, next_page, I8, (column, CODES_PER_STEP))
            step_bytes = CODES_PER_STEP * TILE_COLUMNS
            yield _Product(records, num_rows, codes, num_registers, step_bytes, num_steps, prefetched), column


@intrinsic
def weight_matmul(_: Any, num_rows: Any, num_steps: Any, codes: Any, scales: Any, records: Any, out: Any) -> Any:
    """Adds records [num_groups, num_rows] times a packed tile to out [num_rows, TILE_COLUMNS]."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for count in branch_on_num_rows(builder, args[0], MAX_LINEAR_ROWS):
            _emit_weight_tile(builder, count, args)

    return types.void(types.int64, types.int64, codes, scales, records, out), codegen


@intrinsic
def key_matmul(
    _: Any, num_rows: Any, page: Any, next_page: Any, records: Any, scales: Any, out: Any, out_stride: Any, add: Any
) -> Any:
    """Stores in `out`, or adds to it, the queries' scores against one block of a page's keys."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        *_, key_scales, scores, scores_stride, adds = args
        for product, column in _page_products(builder, args, I64(KV_SCALE_BLOCK // CODES_PER_STEP)):
            for row, register, sums, row_scale in _emit_sums(builder, product):
                offsets = ((column, 1), (register, REGISTER_FLOATS))
                scaled = builder.fmul(sums, builder.load(address(builder, key_scales, F32_REGISTER, *offsets), align=4))
                total = address(builder, scores, F32_REGISTER, (row, scores_stride), *offsets)
                earlier = builder.select(adds, builder.load(total, align=4), F32_REGISTER(None))
                builder.store(emit_fma(builder, scaled, row_scale, earlier), total, align=4)

    return types.void(types.int64, page, next_page, records, scales, out, types.int64, types.boolean), codegen


@intrinsic
def value_matmul(_: Any, num_rows: Any, page: Any, next_page: Any, records: Any, num_steps: Any, out: Any) -> Any:
    """Adds the rows' weights times one block of a page's values to out [num_rows, TILE_COLUMNS]."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        *_, given_steps, totals = args
        for product, column in _page_products(builder, args, given_steps):
            for row, register, sums, row_scale in _emit_sums(builder, product._replace(is_matrix_signed=True)):
                offsets = ((row, TILE_COLUMNS), (column, 1), (register, REGISTER_FLOATS))
                _emit_add_scaled(builder, sums, row_scale, address(builder, totals, F32_REGISTER, *offsets))

    return types.void(types.int64, page, next_page, records, types.int64, out), codegen
