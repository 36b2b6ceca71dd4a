"""The operations that work on each row alone: embedding, RMS norm and rounding to FP8."""

import numpy as np

from specfleet_kernels.cpu.compiler import kernel, routine
from specfleet_kernels.cpu.simd import (
    LANES,
    Bytes,
    Floats,
    Halves,
    Ints,
    at,
    bits_of,
    fma,
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    total,
    where,
)
from specfleet_kernels.fp8 import LARGEST, MIN_SCALE, SMALLEST
from specfleet_kernels.interface import ALIGN


@kernel
def embed(row: int, scratch: Floats, table: Halves, tokens: Ints, out: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        store(out, row * width + i, load(table, tokens[row] * width + i))


@kernel
def norm(
    row: int,
    scratch: Floats,
    x: Floats,
    weight: Floats,
    weighted: Halves,
    squares: Floats,
    picks: Ints,
    picked: int,
    width: int,
) -> None:
    source = at(x, (picks[row] if picked else row) * width)
    for column in range(0, width, ALIGN):
        weigh(at(source, column), at(weight, column), weighted, squares, row * width + column)


@routine
def weigh(x: Floats, weight: Floats, weighted: Halves, squares: Floats, place: int) -> None:
    """Fills a norm's `ALIGN` elements from `place` on."""
    sums = splat(0.0)
    for i in range(0, ALIGN, LANES):
        part = load(x, i)
        store(weighted, place + i, part * load(weight, i))
        sums = fma(part, part, sums)
    squares[place // ALIGN] = total(sums)


@routine
def inverse_root(squares: Floats, row: int, width: int, eps: float) -> float:
    """The factor that completes a row's norm."""
    whole = 0.0
    for run in range(width // ALIGN):
        whole += squares[row * (width // ALIGN) + run]
    return 1 / np.sqrt(whole / width + eps)


@kernel
def quantise(panel: int, scratch: Floats, matrix: Halves, out: Bytes, scales: Floats, width: int) -> None:
    for row in range(panel * ALIGN, (panel + 1) * ALIGN):
        scales[row] = to_fp8(at(matrix, row * width), width, at(out, row * width))


@routine
def to_fp8(x: Floats | Halves, count: int, out: Bytes) -> float:
    """`fp8.quantise` for one vector. Returns its scale."""
    peak = splat(0.0)
    for i in range(0, count, LANES):
        peak = maximum(magnitude(load(x, i)), peak)
    scale = max(largest(peak) * np.float32(1 / LARGEST), np.float32(MIN_SCALE))
    for i in range(0, count, LANES):
        scaled = load(x, i) / scale
        bits = bits_of(where(magnitude(scaled) < SMALLEST, 0.0, scaled) * 2.0**-120)
        rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # to nearest even, with the sign at bit 11
        store(out, i, (rounded & 0x7F) | ((rounded >> 4) & 0x80))
    return scale
