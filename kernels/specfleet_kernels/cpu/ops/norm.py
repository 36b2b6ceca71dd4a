"""The two halves of a `DeferredNorm`, which other kernels fuse, a kernel of its own, and a norm after a block.

A block's squares are summed by lane and then across lanes, and a row's blocks are summed in order.
"""

from typing import Any

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.simd import LANES, BF16Ptr, F32Ptr, I32Ptr, fma, load, ptr_add, reduce_sum, splat, store
from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm


def deferred_norm(x: Tensor, out: DeferredNorm, row_indices: Tensor | None) -> KernelLaunch:
    return _norm_kernel.bind(
        grid=len(out.weighted),
        x=x,
        weight=out.weight,
        weighted=out.weighted,
        square_sums=out.square_sums,
        row_indices=row_indices,
        has_row_indices=row_indices is not None,
        hidden_size=x.shape[1],
    )


def add_normalized(
    x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float, norm: DeferredNorm | None
) -> KernelLaunch:
    return _add_normalized_kernel.bind(
        grid=len(out),
        x=x,
        weight=weight,
        eps=float(eps),
        out=out,
        scale=float(scale),
        hidden_size=x.shape[1],
        **output_norm_arguments(norm),
    )


def output_norm_arguments(norm: DeferredNorm | None) -> dict[str, Any]:
    """The arguments of a kernel that may fill a norm from its results."""
    if norm is None:
        return {"norm_weight": None, "norm_weighted": None, "norm_square_sums": None, "fills_norm": False}
    return {
        "norm_weight": norm.weight,
        "norm_weighted": norm.weighted,
        "norm_square_sums": norm.square_sums,
        "fills_norm": True,
    }


@CpuKernel
def _norm_kernel(
    row: int,
    scratch: F32Ptr,
    x: F32Ptr,
    weight: F32Ptr,
    weighted: BF16Ptr,
    square_sums: F32Ptr,
    row_indices: I32Ptr,
    has_row_indices: int,
    hidden_size: int,
) -> None:
    source_row = row_indices[row] if has_row_indices else row
    source = ptr_add(x, source_row * hidden_size)
    for column in range(0, hidden_size, WIDTH_ALIGNMENT):
        offset = row * hidden_size + column
        fill_norm_block(ptr_add(source, column), ptr_add(weight, column), weighted, square_sums, offset)


@CpuKernel
def _add_normalized_kernel(
    row: int,
    scratch: F32Ptr,
    x: F32Ptr,
    weight: F32Ptr,
    eps: F32Ptr,
    out: F32Ptr,
    scale: F32Ptr,
    hidden_size: int,
    norm_weight: F32Ptr,
    norm_weighted: BF16Ptr,
    norm_square_sums: F32Ptr,
    fills_norm: int,
) -> None:
    start = row * hidden_size
    squares = splat(0.0)
    for i in range(start, start + hidden_size, LANES):
        values = load(x, i)
        squares = fma(values, values, squares)
    factor = 1 / np.sqrt(reduce_sum(squares) / hidden_size + eps[0])

    for column in range(0, hidden_size, LANES):
        i = start + column
        total = fma(load(x, i) * factor, load(weight, column), load(out, i))
        store(out, i, total * scale[0])
        store(x, i, splat(0.0))

    if fills_norm:
        for column in range(0, hidden_size, WIDTH_ALIGNMENT):
            i = start + column
            fill_norm_block(ptr_add(out, i), ptr_add(norm_weight, column), norm_weighted, norm_square_sums, i)


@jit
def fill_norm_block(x: F32Ptr, weight: F32Ptr, weighted: BF16Ptr, square_sums: F32Ptr, offset: int) -> None:
    """Fills the `WIDTH_ALIGNMENT` elements of a norm that start at `offset`. `x` and `weight` point to that block."""
    squares = splat(0.0)
    for i in range(0, WIDTH_ALIGNMENT, LANES):
        values = load(x, i)
        store(weighted, offset + i, values * load(weight, i))
        squares = fma(values, values, squares)
    square_sums[offset // WIDTH_ALIGNMENT] = reduce_sum(squares)


@jit
def inverse_rms(square_sums: F32Ptr, row: int, hidden_size: int, eps: float) -> float:
    """The factor that completes a row's norm."""
    num_blocks = hidden_size // WIDTH_ALIGNMENT
    total = 0.0
    for block in range(num_blocks):
        total += square_sums[row * num_blocks + block]
    return 1 / np.sqrt(total / hidden_size + eps)
