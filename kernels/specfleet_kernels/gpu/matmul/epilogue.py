"""What the dense and the expert kernel do with a tile [rows, outputs] of finished sums.

A tile's place among the outputs is `program_id(1)`. In a gated weight, the gate's and the up projection's alternate.
"""

import triton
import triton.language as tl

from specfleet_kernels.gpu.activation import join_halves
from specfleet_kernels.gpu.matmul.packing import TILE_N
from specfleet_kernels.gpu.numerics import to_bfloat16


@triton.jit
def load_scales(scales: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pointers = scales + n
    return tl.load(pointers, mask=n < N, other=0.0)


@triton.jit
def add_bias(result: tl.tensor, bias: tl.tensor, gated: tl.tensor, N: tl.tensor) -> tl.tensor:
    n = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])
    features = tl.where(gated != 0, n % 2 * (N // 2) + n // 2, n)
    return result + tl.load(bias + features, mask=n < N, other=0.0)[None, :]


@triton.jit
def output_offsets(
    tile: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's tile in a matrix [num_rows, width], and a mask of those that lie inside it."""
    columns = tl.program_id(1) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    offsets = rows.to(tl.int64)[:, None] * width + columns
    return offsets, (rows < num_rows)[:, None] & (columns < width)


@triton.jit
def store_activated(
    result: tl.tensor, activation: tl.tuple, out: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, N: tl.tensor
) -> None:
    """`activation` is the fields of a `GateActivation`, or None for SiLU."""
    gate, up = tl.split(tl.reshape(result, (result.shape[0], result.shape[1] // 2, 2)))
    activated = gate / (1 + tl.exp(-gate)) * up if activation is None else join_halves(gate, up, activation)
    offsets, mask = output_offsets(gate, rows, num_rows, tl.multiple_of(N // 2, TILE_N // 2))
    tl.store(out + offsets, to_bfloat16(activated), mask=mask)
