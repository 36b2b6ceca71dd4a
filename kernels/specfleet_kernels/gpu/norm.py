"""The two halves of a `DeferredNorm`, which other kernels fuse, a kernel of its own, and a norm after a block.

Squares are summed by a fixed tree of pairs, so every kernel and every tiling that fills a norm gives it the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import to_bfloat16
from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm

BLOCK_SIZE = 512
COLUMNS_PER_WARP = 512  # of a norm after a block
_GROUP_SIZE = tl.constexpr(WIDTH_ALIGNMENT)  # columns that share an entry of `square_sums`
_LOG2_GROUP_SIZE = tl.constexpr(WIDTH_ALIGNMENT.bit_length() - 1)


def deferred_norm(launcher: TritonLauncher, x: Tensor, out: DeferredNorm, row_indices: Tensor | None) -> None:
    num_rows, hidden_size = out.weighted.shape
    launcher(
        _norm_kernel,
        (num_rows, triton.cdiv(hidden_size, BLOCK_SIZE)),
        x=x,
        norm=norm_tensors(launcher, out),
        row_indices=launcher.counters if row_indices is None else row_indices,  # Any int32 tensor is a placeholder.
        has_row_indices=int(row_indices is not None),
        hidden_size=hidden_size,
        BLOCK_SIZE=BLOCK_SIZE,
    )


def add_normalized(
    launcher: TritonLauncher,
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor,
    scale: float,
    norm: DeferredNorm | None,
) -> None:
    """One program holds a whole row, so the row is read once."""
    num_rows, hidden_size = x.shape
    block_size = triton.next_power_of_2(hidden_size)
    launcher(
        _add_normalized_kernel,
        (num_rows,),
        x=x,
        weight=weight,
        eps=float(eps),
        out=out,
        scale=float(scale),
        norm=norm_tensors(launcher, norm),
        fills_norm=int(norm is not None),
        hidden_size=hidden_size,
        BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // COLUMNS_PER_WARP, 1), 16),
    )


def norm_tensors(launcher: TritonLauncher, norm: DeferredNorm | None) -> tuple[Tensor, Tensor, Tensor]:
    """The argument for `fill_norm`. Without a norm it is placeholders of the same types, so one kernel serves both."""
    if norm is None:
        return launcher.scratch, launcher.scratch.view(torch.bfloat16), launcher.scratch
    return norm.weight, norm.weighted, norm.square_sums


@triton.jit(do_not_specialize=["row_indices", "has_row_indices"])
def _norm_kernel(
    x: tl.tensor,
    norm: tl.tuple,
    row_indices: tl.tensor,
    has_row_indices: tl.tensor,
    hidden_size: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0)
    source_row = tl.load(row_indices + row, mask=has_row_indices != 0, other=row)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    values = tl.load(x + source_row.to(tl.int64) * hidden_size + columns, mask=columns < hidden_size, other=0.0)
    fill_norm(values, norm, row + tl.arange(0, 1), tl.num_programs(0), hidden_size)


@triton.jit(do_not_specialize=["fills_norm"])
def _add_normalized_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    norm: tl.tuple,
    fills_norm: tl.tensor,
    hidden_size: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    mask = columns < hidden_size
    offsets = row.to(tl.int64) * hidden_size + columns

    values = tl.load(x + offsets, mask=mask, other=0.0)
    gains = tl.load(weight + columns, mask=mask, other=0.0)
    residual = tl.load(out + offsets, mask=mask, other=0.0)
    factor = tl.rsqrt(tl.sum(values * values) / hidden_size + eps)
    total = (residual + values * factor * gains) * scale

    tl.debug_barrier()  # Several threads may read an element, and all must have it before it is overwritten.
    tl.store(out + offsets, total, mask=mask)
    tl.store(x + offsets, tl.zeros_like(values), mask=mask)
    if fills_norm != 0:
        fill_norm(total, norm, row + tl.arange(0, 1), tl.num_programs(0), hidden_size)


@triton.jit
def fill_norm(values: tl.tensor, norm: tl.tuple, rows: tl.tensor, num_rows: tl.tensor, hidden_size: tl.tensor) -> None:
    """Fills part of a norm from a tile [rows, columns], whose place among the columns is `program_id(1)`."""
    weight, weighted, square_sums = norm
    tile_groups: tl.constexpr = values.shape[1] // _GROUP_SIZE
    columns = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    groups = tl.program_id(1) * tile_groups + tl.arange(0, tile_groups)[None, :]
    row_mask = (rows < num_rows)[:, None]
    rows = rows.to(tl.int64)[:, None]

    weight += columns
    gains = tl.load(weight, mask=columns < hidden_size)
    weighted = weighted + rows * hidden_size + columns
    products = to_bfloat16(values * gains)
    tl.store(weighted, products, mask=row_mask & (columns < hidden_size))

    square_sums = square_sums + rows * (hidden_size // _GROUP_SIZE) + groups
    sums = _sum_groups(values * values)
    tl.store(square_sums, sums, mask=row_mask & (groups < hidden_size // _GROUP_SIZE))


@triton.jit
def inverse_rms(
    square_sums: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, hidden_size: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """The factors that complete the rows' norms, [rows, 1]."""
    num_groups = hidden_size // _GROUP_SIZE
    square_sums += rows.to(tl.int64)[:, None] * num_groups
    acc = tl.full((rows.shape[0], _GROUP_SIZE), 0, tl.float32)
    for start in tl.range(0, num_groups, _GROUP_SIZE, num_stages=1):
        groups = start + tl.arange(0, _GROUP_SIZE)[None, :]
        pointers = square_sums + groups
        acc += tl.load(pointers, mask=(rows < num_rows)[:, None] & (groups < num_groups), other=0.0)
    return tl.rsqrt(_sum_groups(acc) / hidden_size + eps)


@triton.jit
def _sum_groups(x: tl.tensor) -> tl.tensor:
    """Sums each group of columns by pairs. Two terms have only one sum, however a tiling deals them to threads."""
    for _ in tl.static_range(_LOG2_GROUP_SIZE):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x
