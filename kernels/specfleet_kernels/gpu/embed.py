"""Looks up the tokens' embeddings."""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import Launcher, take_turn

BLOCK = 1024


def embed(launch: Launcher, table: Tensor, tokens: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    launch(_embed, (rows, triton.cdiv(width, BLOCK)), table, tokens, out, width, BLOCK=BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _embed(
    table: tl.tensor, tokens: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, ARCH: tl.constexpr
) -> None:
    take_turn(ARCH)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(tokens + row).to(tl.int64) * width + columns, columns < width)
    tl.store(out + row * width + columns, values.to(tl.float32), columns < width)
