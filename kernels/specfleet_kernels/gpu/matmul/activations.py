"""Rounds a product's input to FP8, as `fp8.quantize_activations` does, and multiplies FP8 by FP8.

A product with few rows rounds each block inside its own loop. With more rows, repeating that in every program would
cost too much, so they are rounded once, into scratch memory. If the launch before was a product that wrote these rows,
it has done that: the last of its programs to finish a part of each block of columns reads the block back and rounds it.
Otherwise a kernel of its own does, with the grid (blocks of rows, blocks of columns). A maximum is the same in any
order, so all three ways give the same bits.

Ampere has no FP8 product. There the bytes stay uint8, and both operands are widened to BF16, which is exact.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels import fp8
from specfleet_kernels.gpu.launcher import NUM_COUNTERS, TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import INTERPRETED, absmax, absmax_scale, decode_fp8, dot, encode_fp8
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK

FIRST_FP8_ARCH = tl.constexpr(89)
MAX_ROWS_ROUNDED_IN_LOOP = 16
BLOCK_M = tl.constexpr(16)
BLOCK_K = tl.constexpr(WEIGHT_SCALE_BLOCK)
_MIN_NORMAL = tl.constexpr(fp8.MIN_NORMAL)


class RoundedRows(NamedTuple):
    """Rows in FP8, in scratch memory. They are padded to whole tiles, so that a product's loop needs no mask."""

    source: Tensor  # bfloat16 [num_rows, width]
    block_m: int  # the height of those tiles
    start: int  # in scratch memory
    data: Tensor  # [num_blocks, padded_rows, BLOCK_K], with zeros to fill the last block
    scales: Tensor  # [num_blocks, padded_rows]


def fp8_dtype(arch: int) -> torch.dtype:
    """The type of an FP8 product's operands. Triton feeds the tensor cores from shared memory only if it is theirs."""
    return torch.float8_e4m3fn if arch >= FIRST_FP8_ARCH.value else torch.uint8


def quantize_activations(launcher: TritonLauncher, x: Tensor, block_m: int, num_reserved_floats: int) -> RoundedRows:
    """The result lasts for one product, to which the first `num_reserved_floats` of scratch memory are left."""
    handed = launcher.handover
    if isinstance(handed, RoundedRows):
        has_these_rows = handed.source.data_ptr() == x.data_ptr() and handed.source.shape == x.shape
        if has_these_rows and handed.block_m == block_m and handed.start >= num_reserved_floats:
            return handed

    num_rows, width = x.shape
    num_floats = _num_floats(x, block_m)
    launcher.require_scratch(num_reserved_floats + num_floats, f"{num_rows} rows of {width} FP8 activations")
    rounded = _place(launcher, x, block_m, start=len(launcher.scratch) - num_floats)
    num_blocks, padded_rows = rounded.scales.shape
    grid = (padded_rows // BLOCK_M.value, num_blocks)
    launcher(_quantize_activations_kernel, grid, x=x, data=rounded.data, scales=rounded.scales, M=num_rows, K=width)
    return rounded


def plan_rounded_output(
    launcher: TritonLauncher, output: Tensor | None, inputs: RoundedRows, num_m_blocks: int, num_reserved_floats: int
) -> tuple[tuple[Any, ...], RoundedRows | None]:
    """A product's argument for `round_output`, and the rows that it will leave for the next launch, if any.

    They go at the end of scratch memory, or just before the product's input if that is in the way.
    """
    # The counters of a product's splits come first.
    counters = launcher.counters[NUM_COUNTERS // 2 :]
    placeholders = (inputs.source, inputs.data, inputs.scales, counters)
    if output is None or not launcher.allows_handover:
        return placeholders, None

    num_floats = _num_floats(output, inputs.block_m)
    start = len(launcher.scratch) - num_floats
    if start < inputs.start + _num_floats(inputs.source, inputs.block_m):
        start = inputs.start - num_floats
    if start < num_reserved_floats or num_m_blocks * triton.cdiv(output.shape[1], BLOCK_K.value) > len(counters):
        return placeholders, None
    rounded = _place(launcher, output, inputs.block_m, start)
    return (output, rounded.data, rounded.scales, counters), rounded


def _scales_shape(x: Tensor, block_m: int) -> torch.Size:
    return torch.Size([triton.cdiv(x.shape[1], BLOCK_K.value), triton.cdiv(len(x), block_m) * block_m])


def _num_floats(x: Tensor, block_m: int) -> int:
    return _scales_shape(x, block_m).numel() * (1 + BLOCK_K.value // torch.float32.itemsize)


def _place(launcher: TritonLauncher, x: Tensor, block_m: int, start: int) -> RoundedRows:
    shape = _scales_shape(x, block_m)
    floats = launcher.scratch[start : start + _num_floats(x, block_m)]
    data = floats[: -shape.numel()].view(fp8_dtype(launcher.arch)).view(*shape, BLOCK_K.value)
    return RoundedRows(x, block_m, start, data, floats[-shape.numel() :].view(shape))


@triton.jit(do_not_specialize=["M"])
def _quantize_activations_kernel(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, M: tl.tensor, K: tl.tensor, ARCH: tl.constexpr
) -> None:
    pdl_wait_and_trigger(ARCH)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    _round_block((x, data, scales), rows, tl.program_id(1), M, K, tl.num_programs(0) * BLOCK_M, ARCH)


@triton.jit
def round_output(
    rounding: tl.tuple,  # the product's bfloat16 output, the bytes and scales to fill, and counters
    rounds_output: tl.tensor,
    rows: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    gated: tl.tensor,
    BLOCK_N: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Ends a program that has stored its tile. If that completed a block of columns, it rounds the block's `rows`."""
    if rounds_output != 0:
        output, data, scales, counters = rounding
        width = tl.multiple_of(tl.where(gated != 0, N // 2, N), BLOCK_K // 4)
        tiles_per_block = tl.where(gated != 0, 2 * BLOCK_K // BLOCK_N, BLOCK_K // BLOCK_N)
        block = tl.program_id(1) // tiles_per_block
        num_tiles = tl.minimum(tiles_per_block, tl.num_programs(1) - block * tiles_per_block)

        tl.debug_barrier()  # One thread counts, and its release must cover the stores of all.
        is_last = num_tiles == 1
        if num_tiles > 1:
            counter = counters + block * tl.num_programs(0) + tl.program_id(0)
            is_last = tl.atomic_add(counter, 1, sem="acq_rel") == num_tiles - 1
            if is_last:
                tl.store(counter, 0)
        if is_last:
            padded_rows = tl.cdiv(M, rows.shape[0]) * rows.shape[0]
            _round_block((output, data, scales), rows, block, M, width, padded_rows, ARCH)


@triton.jit
def _round_block(
    tensors: tl.tuple,
    rows: tl.tensor,
    block: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    padded_rows: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    x, data, scales = tensors
    columns = block * BLOCK_K + tl.arange(0, BLOCK_K)
    mask = (rows < M)[None, :] & (columns < K)[:, None]
    # Other SMs may have written these a moment ago, so the load must bypass this one's L1 cache.
    values = tl.load(x + rows.to(tl.int64)[None, :] * K + columns[:, None], mask=mask, other=0.0, cache_modifier=".cg")
    values, row_scales = quantize_block(values, ARCH)

    indices = block * padded_rows + rows
    is_stored = rows < padded_rows
    tl.store(data + indices[None, :] * BLOCK_K + tl.arange(0, BLOCK_K)[:, None], values, mask=is_stored[None, :])
    tl.store(scales + indices, row_scales, mask=is_stored)


@triton.jit
def quantize_block(block: tl.tensor, ARCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rounds bfloat16 [BLOCK_K, num_rows]. Returns it in the type `fp8_dtype`, and a scale for each row."""
    values = block.to(tl.float32)
    scales = absmax_scale(absmax(values, 0))
    scaled = values * tl.div_rn(1.0, scales)[None, :]
    if ARCH < FIRST_FP8_ARCH:
        data = encode_fp8(scaled, 1.0)
    elif INTERPRETED:  # The interpreter's own conversion does not round to nearest even.
        data = encode_fp8(scaled, 1.0).to(tl.float8e4nv, bitcast=True)
    else:
        data = tl.where(tl.abs(scaled) < _MIN_NORMAL, 0.0, scaled).to(tl.float8e4nv)
    return data, scales


@triton.jit
def dot_fp8(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """One block's product, summed from zero. FP8 tensor cores sum with too few bits to take more than one block."""
    if ARCH < FIRST_FP8_ARCH or INTERPRETED:
        product = dot(decode_fp8(a, ARCH), decode_fp8(b, ARCH), tl.full((a.shape[0], b.shape[1]), 0, tl.float32))
    else:
        product = tl.dot(a, b)
    return product
