"""Multiplies each head of each row by that head's own matrix. A task is one head, and sums each output in order."""

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.cpu import microkernel
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.microkernel import MAX_ATTENTION_ROWS, WEIGHT_PREFETCH_BYTES
from specfleet_kernels.cpu.simd import LANES, BF16Ptr, BytePtr, F32Ptr, load, ptr_add, ptr_cast, splat, store
from specfleet_kernels.interface import PackedWeight
from specfleet_kernels.latent import HEAD_TILE_COLUMNS

_STEP_BYTES = 2 * HEAD_TILE_COLUMNS  # of a tile's weights for one input


def head_linear(x: Tensor, weight: PackedWeight, out: Tensor) -> KernelLaunch:
    num_heads, num_tiles, num_inputs, _ = weight.data.shape
    return _head_linear_kernel.bind(
        grid=num_heads,
        scratch_floats=MAX_ATTENTION_ROWS * (num_inputs + HEAD_TILE_COLUMNS),
        x=x[0],
        x_stride=x.stride(0),
        is_float32=x.dtype == torch.float32,
        weight=weight.data,
        out=out,
        num_rows=len(x),
        num_heads=num_heads,
        num_tiles=num_tiles,
        num_inputs=num_inputs,
    )


@CpuKernel
def _head_linear_kernel(
    head: int,
    scratch: F32Ptr,
    x: BF16Ptr,  # the first row's [num_heads, num_inputs]
    x_stride: int,
    is_float32: int,  # whether `x` is that instead
    weight: BytePtr,
    out: BF16Ptr,  # [num_rows, num_heads, num_tiles, HEAD_TILE_COLUMNS]
    num_rows: int,
    num_heads: int,
    num_tiles: int,
    num_inputs: int,
) -> None:
    acc = scratch
    staged = ptr_add(scratch, MAX_ATTENTION_ROWS * HEAD_TILE_COLUMNS)
    for first_row in range(0, num_rows, MAX_ATTENTION_ROWS):
        block_rows = min(MAX_ATTENTION_ROWS, num_rows - first_row)
        for row in range(block_rows):
            start = (first_row + row) * x_stride + head * num_inputs
            _stage(x, is_float32, start, num_inputs, ptr_add(staged, row * num_inputs))

        for tile in range(head * num_tiles, (head + 1) * num_tiles):
            for i in range(0, block_rows * HEAD_TILE_COLUMNS, LANES):
                store(acc, i, splat(0.0))
            weights = ptr_add(weight, tile * num_inputs * _STEP_BYTES)
            ahead = ptr_add(weights, WEIGHT_PREFETCH_BYTES)
            microkernel.page_matmul_bf16(block_rows, num_inputs, weights, _STEP_BYTES, staged, num_inputs, acc, ahead)

            for row in range(block_rows):
                result = ptr_add(out, ((first_row + row) * num_heads * num_tiles + tile) * HEAD_TILE_COLUMNS)
                for i in range(0, HEAD_TILE_COLUMNS, LANES):
                    store(result, i, load(acc, row * HEAD_TILE_COLUMNS + i))


@jit
def _stage(x: BF16Ptr, is_float32: int, start: int, count: int, staged: F32Ptr) -> None:
    """Copies inputs as float32, after rounding them to bfloat16."""
    for i in range(0, count, LANES):
        if is_float32:
            rounded = ptr_cast(ptr_add(staged, i), np.uint16)
            store(rounded, 0, load(ptr_cast(x, np.float32), start + i))
            store(staged, i, load(rounded, 0))
        else:
            store(staged, i, load(x, start + i))
