"""RMS norm. A program holds one row, and one compiled kernel serves each width, so the order of its sum is fixed."""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import Launcher, take_turn
from specfleet_kernels.gpu.numbers import to_bfloat16


def norm(launch: Launcher, x: Tensor, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None) -> None:
    rows, width = out.shape
    picked = int(picks is not None)
    picks = launch.counters if picks is None else picks  # any int32 tensor keeps the kernel's signature
    block = max(triton.next_power_of_2(width), 2048)
    launch(_norm, (rows,), x, weight, out, picks, picked, float(eps), width, BLOCK=block, num_warps=8)


@triton.jit(do_not_specialize=["picks", "picked"])
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    take_turn(ARCH)
    row = tl.program_id(0)
    source = tl.load(picks + row, picked != 0, row)
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + source.to(tl.int64) * width + columns, columns < width, 0.0)
    gains = tl.load(weight + columns, columns < width)
    normed = values * tl.rsqrt(tl.sum(values * values) / width + eps) * gains
    tl.store(out + row.to(tl.int64) * width + columns, to_bfloat16(normed), columns < width)
