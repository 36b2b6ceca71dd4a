"""The operations that work on each row alone: embedding and RMS norm."""

import numpy as np

from specfleet_kernels.cpu.compiler import kernel
from specfleet_kernels.cpu.simd import LANES, Floats, Halves, Ints, at, fma, load, splat, store, total


@kernel
def embed(row: int, scratch: Floats, table: Halves, tokens: Ints, out: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        store(out, row * width + i, load(table, tokens[row] * width + i))


@kernel
def norm(
    row: int, scratch: Floats, x: Floats, weight: Floats, eps: Floats, out: Halves, picks: Ints, picked: int, width: int
) -> None:
    source = at(x, (picks[row] if picked else row) * width)
    squares = splat(0.0)
    for i in range(0, width, LANES):
        squares = fma(load(source, i), load(source, i), squares)
    scale = 1 / np.sqrt(total(squares) / width + eps[0])
    for i in range(0, width, LANES):
        store(out, row * width + i, load(source, i) * scale * load(weight, i))
