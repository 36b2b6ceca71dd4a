"""The inner loop of linear and attention: a few rows times 64 columns, with the accumulators held in registers.

It is emitted as LLVM IR, once for each number of rows, because registers cannot be indexed at run time. Each output has
a lane to itself, and adds its products in order along K, the reduction axis. So the shape of the register tile, which
is chosen by the number of rows, cannot change a bit of the result.

An FP8 byte becomes a float by moving its bits into place, which gives 2**-120 times its value. Callers make up for that
in two stages: they multiply the other operand by `FP8_PRESCALE`, so that the sums stay clear of subnormals, and the
result by `FP8_POSTSCALE`.

The four functions at the end are what kernels call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from specfleet_kernels.cpu.memory import CACHE_LINE_BYTES
from specfleet_kernels.cpu.simd import F32, I8, I16, I32, I64, emit_broadcast, emit_call, emit_prefetch

FP8_PRESCALE = 2.0**80
FP8_POSTSCALE = 2.0**40
FP8_ORDER = (0, 2, 1, 3)  # in which a word of FP8 weights is decoded, and so in which the inputs are staged

_, _CPU_NAME, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512 = "+avx512bw" in _CPU_FEATURES
HAS_AVX2 = "+avx2" in _CPU_FEATURES
HAS_VNNI = "+avx512vnni" in _CPU_FEATURES or (not HAS_AVX512 and "+avxvnni," in f"{_CPU_FEATURES},")
# A dot product of bfloat16 pairs does twice the work of a fused multiply-add on AMD. On Intel it is no faster.
USE_BF16_DOT = "+avx512bf16" in _CPU_FEATURES and _CPU_NAME.startswith("znver")
REGISTER_FLOATS = 16 if HAS_AVX512 else 8
MAX_ACCUMULATORS = 24 if HAS_AVX512 else 12  # registers that the operands leave free

TILE_COLUMNS = 64
MAX_LINEAR_ROWS = MAX_ACCUMULATORS // 2
MAX_ATTENTION_ROWS = 6
SUBTILE_COLUMNS = 2 * REGISTER_FLOATS  # columns of a packed weight that are stored together
LINE_WORDS = CACHE_LINE_BYTES // 4  # A word of activations is one float32, or two bfloat16 if `USE_BF16_DOT`.
WEIGHT_PREFETCH_BYTES = 4096

F32_REGISTER = ir.VectorType(F32, REGISTER_FLOATS)
I32_REGISTER = ir.VectorType(I32, REGISTER_FLOATS)
I16_REGISTER = ir.VectorType(I16, 2 * REGISTER_FLOATS)
_BYTE_POINTER = types.CPointer(types.uint8)
_FLOAT_POINTER = types.CPointer(types.float32)

# Takes what one step loaded and the index of an operand within it, and returns that operand as a register.
_Decode = Callable[[ir.IRBuilder, ir.Value, int], ir.Value]


@dataclass(frozen=True)
class MatrixEncoding:
    """How one step along K is stored, for as many columns as a register holds."""

    stored_type: ir.VectorType
    num_operands: int  # registers that it decodes to, in order along K
    decode: _Decode
    holds_bf16_pairs: bool = False  # whether a decoded lane is two bfloat16, rather than one float32

    @property
    def num_bytes(self) -> int:
        return self.stored_type.count * self.stored_type.element.width // 8


@dataclass(frozen=True)
class OperandAddresses:
    matrix: Callable[[ir.Value, ir.Value, int], ir.Value]  # by step, first register of the pass, and register within it
    x: Callable[[ir.Value, int, int], ir.Value]  # by step, operand and row
    prefetch_distance: ir.Value  # bytes from each load of the matrix to the memory that it prefetches


class _BFloat16Type(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16Type)

    def __hash__(self) -> int:
        return hash(_BFloat16Type)


def constant(vector_type: ir.VectorType, value: int) -> ir.Constant:
    return vector_type([value] * vector_type.count)


def _decode_fp8(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    shifted = builder.shl(builder.sext(raw, I32_REGISTER), constant(I32_REGISTER, 20))
    sign_exponent_mantissa = builder.and_(shifted, constant(I32_REGISTER, 0x87F00000))
    return builder.bitcast(sign_exponent_mantissa, F32_REGISTER)


def _decode_bf16(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    shifted = builder.shl(builder.zext(raw, I32_REGISTER), constant(I32_REGISTER, 16))
    return builder.bitcast(shifted, F32_REGISTER)


def _decode_fp8_pairs(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
    """A word holds four FP8 values of one column. Index 0 gives the even two as bfloat16, and index 1 the odd two."""
    in_high_byte = raw if index else builder.shl(raw, constant(I16_REGISTER, 8))
    shifted = builder.ashr(in_high_byte, constant(I16_REGISTER, 4))
    return builder.and_(shifted, constant(I16_REGISTER, 0x87F0))


def weight_encoding(num_pairs: int, decode_pair: _Decode) -> MatrixEncoding:
    """A weight stores a word for each column and step, which decodes to `num_pairs` pairs of bfloat16."""
    if USE_BF16_DOT:
        return MatrixEncoding(I16_REGISTER, num_pairs, decode_pair, holds_bf16_pairs=True)

    def decode_float(builder: ir.IRBuilder, raw: ir.Value, index: int) -> ir.Value:
        pair = builder.bitcast(decode_pair(builder, raw, index // 2), I32_REGISTER)
        if index % 2:
            bits = builder.and_(pair, constant(I32_REGISTER, 0xFFFF0000))
        else:
            bits = builder.shl(pair, constant(I32_REGISTER, 16))
        return builder.bitcast(bits, F32_REGISTER)

    return MatrixEncoding(I16_REGISTER, 2 * num_pairs, decode_float)


def emit_fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fma.v{REGISTER_FLOATS}f32", F32_REGISTER, x, y, addend)


def _emit_multiply_add(
    builder: ir.IRBuilder, encoding: MatrixEncoding, weights: ir.Value, x: ir.Value, acc: ir.Value
) -> ir.Value:
    if not encoding.holds_bf16_pairs:
        return emit_fma(builder, weights, x, acc)
    pairs_type = ir.VectorType(_BFloat16Type(), 2 * REGISTER_FLOATS)
    weight_pairs = builder.bitcast(weights, pairs_type)
    x_pairs = builder.bitcast(x, pairs_type)
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", F32_REGISTER, acc, weight_pairs, x_pairs)


def address(
    builder: ir.IRBuilder, base: ir.Value, pointee: ir.Type, *indices: tuple[ir.Value | int, ir.Value | int]
) -> ir.Value:
    """Advances `base` by some (index, stride) pairs, in units of what it points to, and casts it to `pointee`."""
    for index_and_stride in indices:
        index, stride = (I64(value) if isinstance(value, int) else value for value in index_and_stride)
        base = builder.gep(base, [builder.mul(index, stride)])
    return builder.bitcast(base, pointee.as_pointer())


def _emit_tile(
    builder: ir.IRBuilder,
    encoding: MatrixEncoding,
    addresses: OperandAddresses,
    num_rows: int,
    registers_per_row: int,
    num_steps: ir.Value,
    out: ir.Value,
) -> None:
    """Adds the product to out [num_rows, TILE_COLUMNS], in passes over `registers_per_row` registers of columns."""
    columns_per_pass = registers_per_row * REGISTER_FLOATS
    registers = range(registers_per_row)
    # LLVM promotes these stack slots to registers.
    accumulators = [[cgutils.alloca_once(builder, F32_REGISTER) for _ in registers] for _ in range(num_rows)]

    with cgutils.for_range(builder, I64(TILE_COLUMNS // columns_per_pass)) as column_pass:
        outputs = []
        for row in range(num_rows):
            for register in registers:
                indices = ((column_pass.index, columns_per_pass), (row, TILE_COLUMNS), (register, REGISTER_FLOATS))
                outputs.append((accumulators[row][register], address(builder, out, F32_REGISTER, *indices)))
        for accumulator, output in outputs:
            builder.store(builder.load(output, align=4), accumulator)

        with cgutils.for_range(builder, num_steps) as step:
            first_register = builder.mul(column_pass.index, I64(registers_per_row))
            emit_step(builder, encoding, addresses, accumulators, step.index, first_register)

        for accumulator, output in outputs:
            builder.store(builder.load(accumulator), output, align=4)


def emit_step(
    builder: ir.IRBuilder,
    encoding: MatrixEncoding,
    addresses: OperandAddresses,
    accumulators: list[list[ir.Value]],
    step: ir.Value,
    first_register: ir.Value,
) -> None:
    """Loads and decodes one step of the matrix once, and multiplies every row by it."""
    pointers = [addresses.matrix(step, first_register, register) for register in range(len(accumulators[0]))]
    loads_per_line = max(CACHE_LINE_BYTES // encoding.num_bytes, 1)
    for pointer in pointers[::loads_per_line]:
        emit_prefetch(builder, builder.gep(pointer, [addresses.prefetch_distance]))
    loaded = [builder.load(address(builder, pointer, encoding.stored_type), align=1) for pointer in pointers]

    for operand in range(encoding.num_operands):
        decoded = [encoding.decode(builder, raw, operand) for raw in loaded]
        for row, row_accumulators in enumerate(accumulators):
            x = emit_broadcast(builder, builder.load(addresses.x(step, operand, row)), REGISTER_FLOATS)
            for accumulator, weights in zip(row_accumulators, decoded, strict=True):
                updated = _emit_multiply_add(builder, encoding, weights, x, builder.load(accumulator))
                builder.store(updated, accumulator)


def branch_on_num_rows(builder: ir.IRBuilder, num_rows: ir.Value, max_rows: int) -> Iterator[int]:
    """Yields each possible number of rows, with the builder inside the branch that is taken for it."""
    for count in range(1, max_rows + 1):
        with builder.if_then(builder.icmp_signed("==", num_rows, I64(count))):
            yield count


def staged_address(
    builder: ir.IRBuilder, x: ir.Value, num_rows: int, encoding: MatrixEncoding
) -> Callable[[ir.Value, int, int], ir.Value]:
    """`OperandAddresses.x` for a block of staged rows, which is words [num_lines, num_rows, LINE_WORDS]."""

    def x_address(step: ir.Value, operand: int, row: int) -> ir.Value:
        word = builder.mul(step, I64(encoding.num_operands))
        line = builder.udiv(word, I64(LINE_WORDS))
        word_in_line = builder.urem(word, I64(LINE_WORDS))
        indices = ((line, num_rows * LINE_WORDS), (word_in_line, 1), (row, LINE_WORDS), (operand, 1))
        return address(builder, x, F32, *indices)

    return x_address


def _weight_matmul(encoding: MatrixEncoding) -> Any:
    """Makes the intrinsic that adds staged rows times `num_steps` of a packed weight tile to out [num_rows, 64].

    `tile` is words [num_subtiles, subtile_steps, SUBTILE_COLUMNS].
    """

    def emit_for(builder: ir.IRBuilder, num_rows: int, args: Any) -> None:
        _, num_steps, tile, subtile_steps, x, out = args
        register_bytes = encoding.num_bytes

        def matrix_address(step: ir.Value, first_register: ir.Value, register: int) -> ir.Value:
            # A subtile is two registers wide.
            half = register % 2
            subtile_start = builder.mul(builder.add(first_register, I64(register - half)), subtile_steps)
            indices = ((subtile_start, register_bytes), (step, 2 * register_bytes), (half, register_bytes))
            return address(builder, tile, I8, *indices)

        x_address = staged_address(builder, x, num_rows, encoding)
        addresses = OperandAddresses(matrix_address, x_address, I64(WEIGHT_PREFETCH_BYTES))
        if num_rows > 2:
            _emit_tile(builder, encoding, addresses, num_rows, 2, num_steps, out)
            return

        # One subtile at a time streams best, but so few accumulators cannot hide a multiply-add's latency if they are
        # narrow, or if each scale block starts its sums afresh.
        takes_two_subtiles = builder.icmp_signed("<", num_steps, subtile_steps) if HAS_AVX512 else cgutils.true_bit
        with builder.if_else(takes_two_subtiles) as branches:
            for branch, registers_per_row in zip(branches, (4, 2), strict=True):
                with branch:
                    _emit_tile(builder, encoding, addresses, num_rows, registers_per_row, num_steps, out)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for num_rows in branch_on_num_rows(builder, args[0], MAX_LINEAR_ROWS):
            emit_for(builder, num_rows, args)

    signature = types.void(types.int64, types.int64, _BYTE_POINTER, types.int64, _FLOAT_POINTER, _FLOAT_POINTER)
    return intrinsic(lambda _, num_rows, num_steps, tile, subtile_steps, x, out: (signature, codegen))


def _page_matmul(encoding: MatrixEncoding) -> Any:
    """Makes the intrinsic that adds x [num_rows, num_steps] times a page's [num_steps, 64] to out [num_rows, 64].

    `page_stride` is in bytes and `x_stride` in floats. Each load prefetches the same offset from `next_page`.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        given_rows, num_steps, page, page_stride, x, x_stride, out, next_page = args

        def matrix_address(step: ir.Value, first_register: ir.Value, register: int) -> ir.Value:
            indices = ((step, page_stride), (first_register, encoding.num_bytes), (register, encoding.num_bytes))
            return address(builder, page, I8, *indices)

        def x_address(step: ir.Value, operand: int, row: int) -> ir.Value:
            return address(builder, x, F32, (step, 1), (row, x_stride))

        prefetch_distance = builder.sub(builder.ptrtoint(next_page, I64), builder.ptrtoint(page, I64))
        addresses = OperandAddresses(matrix_address, x_address, prefetch_distance)
        for num_rows in branch_on_num_rows(builder, given_rows, MAX_ATTENTION_ROWS):
            registers_per_row = 4 if 4 * num_rows <= MAX_ACCUMULATORS else 2
            _emit_tile(builder, encoding, addresses, num_rows, registers_per_row, num_steps, out)

    signature = types.void(
        types.int64, types.int64, _BYTE_POINTER, types.int64, _FLOAT_POINTER, types.int64, _FLOAT_POINTER, _BYTE_POINTER
    )
    return intrinsic(
        lambda _, num_rows, num_steps, page, page_stride, x, x_stride, out, next_page: (signature, codegen)
    )


weight_matmul_fp8 = _weight_matmul(weight_encoding(num_pairs=2, decode_pair=_decode_fp8_pairs))
weight_matmul_bf16 = _weight_matmul(weight_encoding(num_pairs=1, decode_pair=lambda builder, raw, index: raw))
page_matmul_fp8 = _page_matmul(MatrixEncoding(ir.VectorType(I8, REGISTER_FLOATS), num_operands=1, decode=_decode_fp8))
page_matmul_bf16 = _page_matmul(
    MatrixEncoding(ir.VectorType(I16, REGISTER_FLOATS), num_operands=1, decode=_decode_bf16)
)
