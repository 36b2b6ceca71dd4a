"""The microkernel of 4-bit weights. One loop serves every format, given its table of 16 values and its type of scale.

A word holds eight codes of one column, and a shuffle looks them up in the table, which stays in a register. The tables
hold integers, so nothing is rounded. Each group of inputs is summed by itself, and added to the total times its scales.
A zero point costs the loop nothing: it only sets the value from which its group's sum starts.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specfleet_kernels import four_bit
from specfleet_kernels.cpu import microkernel
from specfleet_kernels.cpu.memory import CACHE_LINE_BYTES
from specfleet_kernels.cpu.microkernel import (
    F32_REGISTER,
    HAS_AVX2,
    HAS_AVX512,
    I16_REGISTER,
    I32_REGISTER,
    MAX_LINEAR_ROWS,
    REGISTER_FLOATS,
    TILE_COLUMNS,
    WEIGHT_PREFETCH_BYTES,
    MatrixEncoding,
    OperandAddresses,
    address,
    constant,
)
from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, emit_broadcast, emit_call, emit_prefetch

CODES_PER_WORD = 8
# The order in which a word's codes are decoded, and so in which the inputs are staged.
CODE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7) if HAS_AVX512 else (0, 2, 4, 6, 1, 3, 5, 7)
# A subtile is twice as wide as for other weights, since one row needs four accumulators to keep up with memory.
SUBTILE_REGISTERS = 4
SUBTILE_COLUMNS = SUBTILE_REGISTERS * REGISTER_FLOATS
MAX_ROWS_IN_ONE_PASS = 5 if HAS_AVX512 else 1  # With more, the registers hold only half a subtile's accumulators.
SCALE_PREFETCH_BYTES = 1024

SCALE_TYPES = (torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float16, torch.bfloat16)
_E8M0, _E4M3, _FLOAT16, _BFLOAT16 = range(len(SCALE_TYPES))
FIRST_WIDE_SCALE_TYPE = _FLOAT16  # These have 16 bits, and go with INT4 codes.

_REGISTER_BYTES = 4 * REGISTER_FLOATS
_I8_REGISTER = ir.VectorType(I8, _REGISTER_BYTES)
_E2M1_TABLE = [int(2 * value) for value in four_bit.E2M1_VALUES]
_INT4_TABLE = [int(value) for value in four_bit.INT4_VALUES]
_TABLE_UNIT = 1.0 if HAS_AVX512 else 2.0**24  # Without AVX-512, a table's entry lands in the top byte of its lane.


class _Arguments(NamedTuple):
    """Those of `weight_matmul`. The pointers are to the start of one tile."""

    num_rows: ir.Value
    num_steps: ir.Value  # words in a column
    steps_per_group: ir.Value
    scale_type: ir.Value  # an index of `SCALE_TYPES`
    codes: ir.Value  # words [num_subtiles, num_steps, SUBTILE_COLUMNS]
    scales: ir.Value  # [num_subtiles, num_groups, SUBTILE_COLUMNS]
    zero_points: ir.Value  # laid out like the scales, or null
    x: ir.Value  # the staged rows
    group_sums: ir.Value  # float32 [num_rows, num_groups], of each group's inputs; read only with zero points
    out: ir.Value  # float32 [num_rows, TILE_COLUMNS], which the product is added to


def result_factor(scale_type: torch.dtype) -> float:
    """What the microkernel's results must be multiplied by, to make up for the shortcuts of its decoding."""
    by_type = {torch.float8_e8m0fnu: 0.5, torch.float8_e4m3fn: 0.5 * 2**8}
    return by_type.get(scale_type, 1.0) / _TABLE_UNIT


def _table(values: list[int]) -> ir.Constant:
    """The table is repeated to fill a register, as the shuffles need."""
    if HAS_AVX512:
        return I16_REGISTER(torch.tensor(values, dtype=torch.bfloat16).view(torch.int16).tolist() * 2)
    return _I8_REGISTER(values * 2)


def _encoding(table: ir.Value) -> MatrixEncoding:
    def decode_pair(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
        # The shuffle reads five bits of each index. The fifth only chooses between the table's two copies.
        indices = builder.lshr(raw, constant(I16_REGISTER, 4 * index))
        return emit_call(builder, "llvm.x86.avx512.permvar.hi.512", I16_REGISTER, table, indices)

    def decode_float(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
        nibble, byte = divmod(index, 4)
        codes = builder.and_(builder.lshr(raw, constant(I16_REGISTER, 4 * nibble)), constant(I16_REGISTER, 0x0F0F))
        values = _emit_byte_lookup(builder, table, builder.bitcast(codes, _I8_REGISTER))
        zero = _REGISTER_BYTES  # the first byte of the shuffle's second operand
        to_top = [source for word in range(0, _REGISTER_BYTES, 4) for source in (zero, zero, zero, word + byte)]
        moved = builder.shuffle_vector(values, _I8_REGISTER(None), ir.VectorType(I32, _REGISTER_BYTES)(to_top))
        return builder.sitofp(builder.bitcast(moved, I32_REGISTER), F32_REGISTER)

    if HAS_AVX512:
        return microkernel.weight_encoding(CODES_PER_WORD // 2, decode_pair)
    return MatrixEncoding(I16_REGISTER, CODES_PER_WORD, decode_float)


def _emit_byte_lookup(builder: ir.IRBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
    if HAS_AVX2:
        return emit_call(builder, "llvm.x86.avx2.pshuf.b", _I8_REGISTER, table, codes)
    values = _I8_REGISTER(None)
    for lane in range(_REGISTER_BYTES):
        value = builder.extract_element(table, builder.extract_element(codes, I32(lane)))
        values = builder.insert_element(values, value, I32(lane))
    return values


def _emit_load_columns(builder: ir.IRBuilder, base: ir.Value, element: ir.Type, index: ir.Value, count: int) -> Any:
    """Loads `count` registers' worth of narrow integers, from `index` registers' worth on."""
    stored = ir.VectorType(element, REGISTER_FLOATS)
    num_bytes = REGISTER_FLOATS * element.width // 8
    emit_prefetch(builder, address(builder, base, I8, (index, num_bytes), (1, SCALE_PREFETCH_BYTES)))
    if count * num_bytes > CACHE_LINE_BYTES:
        second_line = SCALE_PREFETCH_BYTES + CACHE_LINE_BYTES
        emit_prefetch(builder, address(builder, base, I8, (index, num_bytes), (1, second_line)))
    pointers = [address(builder, base, stored, (index, num_bytes), (register, num_bytes)) for register in range(count)]
    return [builder.load(pointer, align=1) for pointer in pointers]


def _decode_scales(builder: ir.IRBuilder, raw: ir.Value, scale_type: int) -> ir.Value:
    if scale_type in (_E8M0, _BFLOAT16):
        shift = 23 if scale_type == _E8M0 else 16
        return builder.bitcast(
            builder.shl(builder.zext(raw, I32_REGISTER), constant(I32_REGISTER, shift)), F32_REGISTER
        )
    if scale_type == _E4M3:
        # In a float16's place, the fields give 2**-8 times their value, even if that is subnormal.
        halves = ir.VectorType(I16, REGISTER_FLOATS)
        raw = builder.and_(builder.shl(builder.sext(raw, halves), constant(halves, 7)), constant(halves, 0xBF80))
    return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), REGISTER_FLOATS)), F32_REGISTER)


def _emit_group_start(
    builder: ir.IRBuilder, args: _Arguments, sums: list[list[ir.Value]], index: ir.Value, group_sums: list[ir.Value]
) -> None:
    """The table assumes the default zero point, so any other adds a multiple of the sum of the group's inputs."""
    with builder.if_else(cgutils.is_null(builder, args.zero_points)) as (symmetric, asymmetric):
        with symmetric:
            for row_sums in sums:
                for accumulator in row_sums:
                    builder.store(F32_REGISTER(None), accumulator)
        with asymmetric:
            offsets = []
            for raw in _emit_load_columns(builder, args.zero_points, I8, index, len(sums[0])):
                offset = builder.sub(
                    constant(I32_REGISTER, four_bit.DEFAULT_ZERO_POINT), builder.zext(raw, I32_REGISTER)
                )
                offsets.append(builder.sitofp(offset, F32_REGISTER))
            for row_sums, group_sum in zip(sums, group_sums, strict=True):
                inputs = emit_broadcast(
                    builder, builder.fmul(builder.load(group_sum), F32(_TABLE_UNIT)), REGISTER_FLOATS
                )
                for accumulator, offset in zip(row_sums, offsets, strict=True):
                    builder.store(builder.fmul(offset, inputs), accumulator)


def _emit_group_end(
    builder: ir.IRBuilder, args: _Arguments, sums: list[list[ir.Value]], index: ir.Value, first_register: ir.Value
) -> None:
    """Adds the group's sums times its scales to the totals, which stay in memory to leave the registers free."""
    scales = [cgutils.alloca_once(builder, F32_REGISTER) for _ in sums[0]]
    done = builder.append_basic_block()
    blocks = [builder.append_basic_block() for _ in SCALE_TYPES]
    switch = builder.switch(args.scale_type, blocks[0])
    for scale_type, block in enumerate(blocks):
        switch.add_case(I64(scale_type), block)
        builder.position_at_end(block)
        element = ir.IntType(8 * SCALE_TYPES[scale_type].itemsize)
        for scale, raw in zip(
            scales, _emit_load_columns(builder, args.scales, element, index, len(scales)), strict=True
        ):
            builder.store(_decode_scales(builder, raw, scale_type), scale)
        builder.branch(done)
    builder.position_at_end(done)

    # This emits no instruction. Without it LLVM would move the totals into registers, and then spill them twice over.
    builder.fence("seq_cst", "singlethread")
    for row, row_sums in enumerate(sums):
        for register, (accumulator, scale) in enumerate(zip(row_sums, scales, strict=True)):
            indices = ((first_register, REGISTER_FLOATS), (register, REGISTER_FLOATS), (row, TILE_COLUMNS))
            total = address(builder, args.out, F32_REGISTER, *indices)
            operands = (builder.load(accumulator), builder.load(scale), builder.load(total, align=4))
            builder.store(microkernel.emit_fma(builder, *operands), total, align=4)


def _emit_pass(
    builder: ir.IRBuilder,
    args: _Arguments,
    encoding: MatrixEncoding,
    sums: list[list[ir.Value]],
    first_register: ir.Value,
) -> None:
    """Runs the whole of K for as many columns as `sums` holds, from the tile's `first_register` on."""
    subtile = builder.udiv(first_register, I64(SUBTILE_REGISTERS))
    register_in_subtile = builder.urem(first_register, I64(SUBTILE_REGISTERS))
    num_groups = builder.udiv(
        builder.add(args.num_steps, builder.sub(args.steps_per_group, I64(1))), args.steps_per_group
    )
    step_bytes = SUBTILE_REGISTERS * _REGISTER_BYTES
    subtile_bytes = builder.mul(args.num_steps, I64(step_bytes))
    codes = address(builder, args.codes, I8, (subtile, subtile_bytes), (register_in_subtile, _REGISTER_BYTES))

    def matrix_address(step: ir.Value, _: ir.Value, register: int) -> ir.Value:
        return address(builder, codes, I8, (step, step_bytes), (register, _REGISTER_BYTES))

    # A pass over half of each step prefetches the same half of the next subtile, so that both passes keep memory busy.
    prefetch_distance = I64(WEIGHT_PREFETCH_BYTES) if len(sums[0]) == SUBTILE_REGISTERS else subtile_bytes
    x_address = microkernel.staged_address(builder, args.x, len(sums), encoding)
    addresses = OperandAddresses(matrix_address, x_address, prefetch_distance)

    with cgutils.for_range(builder, num_groups) as group:
        subtile_group = builder.add(builder.mul(subtile, num_groups), group.index)
        index = builder.add(builder.mul(subtile_group, I64(SUBTILE_REGISTERS)), register_in_subtile)
        group_sums = [
            address(builder, args.group_sums, F32, (row, num_groups), (group.index, 1)) for row in range(len(sums))
        ]
        _emit_group_start(builder, args, sums, index, group_sums)

        start = builder.mul(group.index, args.steps_per_group)
        stop = emit_call(builder, "llvm.smin.i64", I64, builder.add(start, args.steps_per_group), args.num_steps)
        with cgutils.for_range(builder, stop, start=start) as step:
            microkernel.emit_step(builder, encoding, addresses, sums, step.index, first_register)
        _emit_group_end(builder, args, sums, index, first_register)


@intrinsic
def weight_matmul(
    _: Any,
    num_rows: Any,
    num_steps: Any,
    steps_per_group: Any,
    scale_type: Any,
    codes: Any,
    scales: Any,
    zero_points: Any,
    x: Any,
    group_sums: Any,
    out: Any,
) -> Any:
    """Adds staged rows times a tile to `out`. See `_Arguments`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        args = _Arguments(*values)
        is_integer = builder.icmp_signed(">=", args.scale_type, I64(FIRST_WIDE_SCALE_TYPE))
        encoding = _encoding(builder.select(is_integer, _table(_INT4_TABLE), _table(_E2M1_TABLE)))
        for count in microkernel.branch_on_num_rows(builder, args.num_rows, MAX_LINEAR_ROWS):
            num_registers = SUBTILE_REGISTERS if count <= MAX_ROWS_IN_ONE_PASS else SUBTILE_REGISTERS // 2
            sums = [[cgutils.alloca_once(builder, F32_REGISTER) for _ in range(num_registers)] for _ in range(count)]
            with cgutils.for_range(builder, I64(TILE_COLUMNS // (num_registers * REGISTER_FLOATS))) as column_pass:
                _emit_pass(builder, args, encoding, sums, builder.mul(column_pass.index, I64(num_registers)))

    return types.void(*[types.int64] * 4, codes, scales, zero_points, x, group_sums, out), codegen
