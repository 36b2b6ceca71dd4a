"""The soft cap on logits. The grid is (rows, blocks of columns)."""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger

BLOCK_SIZE = 2048


def soft_cap(launcher: TritonLauncher, x: Tensor, cap: float) -> None:
    num_rows, width = x.shape
    grid = (num_rows, triton.cdiv(width, BLOCK_SIZE))
    launcher(_soft_cap_kernel, grid, x, float(cap), width, BLOCK_SIZE=BLOCK_SIZE)


@triton.jit
def _soft_cap_kernel(
    x: tl.tensor, cap: tl.tensor, width: tl.tensor, BLOCK_SIZE: tl.constexpr, ARCH: tl.constexpr
) -> None:
    pdl_wait_and_trigger(ARCH)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = x + tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x, mask=columns < width)
    # For t >= 0, tanh(t) is (1 - e) / (1 + e) with e = exp(-2t), which cannot overflow.
    decay = tl.exp(tl.abs(values) * (-2 / cap))
    magnitudes = (1 - decay) / (1 + decay) * cap
    tl.store(x, tl.where(values < 0, -magnitudes, magnitudes), mask=columns < width)
