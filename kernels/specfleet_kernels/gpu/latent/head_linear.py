"""Multiplies each head of each row by that head's own matrix.

The grid is (blocks of rows, tiles of outputs, heads). One tiling serves any number of rows, so a row keeps its bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import dot, to_bfloat16
from specfleet_kernels.interface import WIDTH_ALIGNMENT, PackedWeight
from specfleet_kernels.latent import HEAD_TILE_COLUMNS

_BLOCK_M = tl.constexpr(64)
_BLOCK_N = tl.constexpr(HEAD_TILE_COLUMNS)
_BLOCK_K = tl.constexpr(WIDTH_ALIGNMENT)


def head_linear(launcher: TritonLauncher, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    num_heads, num_tiles, num_inputs, _ = weight.data.shape
    launcher(
        _head_linear_kernel,
        (triton.cdiv(len(x), _BLOCK_M.value), num_tiles, num_heads),
        x=x,
        x_stride=x.stride(0),
        weight=weight.data,
        out=out,
        num_rows=len(x),
        K=num_inputs,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _head_linear_kernel(
    x: tl.tensor,  # float32 or bfloat16 [num_rows, num_heads, K]
    x_stride: tl.tensor,
    weight: tl.tensor,  # [num_heads, num_tiles, K, _BLOCK_N]
    out: tl.tensor,  # [num_rows, num_heads, num_tiles, _BLOCK_N]
    num_rows: tl.tensor,
    K: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    head = tl.program_id(2)
    tile = head * tl.num_programs(1) + tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    columns = tl.arange(0, _BLOCK_N)[None, :]
    x += rows * x_stride + head * K + tl.arange(0, _BLOCK_K)[None, :]
    weight += (tile * K + tl.arange(0, _BLOCK_K)[:, None]) * _BLOCK_N + columns

    acc = tl.full((_BLOCK_M, _BLOCK_N), 0, tl.float32)
    for start in tl.range(0, K, _BLOCK_K, num_stages=3):
        inputs = tl.load(x + start, mask=rows < num_rows, other=0.0)
        if inputs.dtype == tl.float32:
            inputs = to_bfloat16(inputs)
        acc = dot(inputs, tl.load(weight + start * _BLOCK_N), acc)

    out += (rows * tl.num_programs(2) * tl.num_programs(1) + tile) * _BLOCK_N + columns
    tl.store(out, to_bfloat16(acc), mask=rows < num_rows)
