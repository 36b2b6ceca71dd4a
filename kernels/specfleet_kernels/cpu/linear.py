"""Rows times a matrix stored in strips of [depth / n][columns][n], where n fills four bytes. A panel is 64 columns."""

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.cpu import tile
from specfleet_kernels.cpu.compiler import kernel, routine
from specfleet_kernels.cpu.elementary import exp
from specfleet_kernels.cpu.memory import Arena
from specfleet_kernels.cpu.rows import inverse_root, weigh
from specfleet_kernels.cpu.simd import (
    LANES,
    Bytes,
    Floats,
    Halves,
    Ints,
    at,
    even_first,
    load,
    magnitude,
    retype,
    splat,
    store,
    where,
)
from specfleet_kernels.cpu.team import Launch
from specfleet_kernels.cpu.tile import COLUMNS, LIFT, LINE, LINEAR_ROWS, PAIRED, SETTLE, STRIP
from specfleet_kernels.interface import Normed, Weight

STORE, ADD, GATE = range(3)
STEP = 4 * COLUMNS  # bytes in a step of a panel's depth
TASK_BYTES = 1 << 20


def pack(arena: Arena, data: Tensor, scales: Tensor | None, gated: bool) -> tuple[Weight, Launch]:
    """Each panel of a gated weight has 32 columns of the gate, then the matching 32 of the up projection."""
    panels = len(data) // COLUMNS
    order = torch.arange(len(data), dtype=torch.int32).view(2 if gated else 1, panels, -1).transpose(0, 1).flatten()
    words = data.contiguous().view(torch.int32)
    packed = arena.take((panels, COLUMNS // STRIP, words.shape[1], STRIP), torch.int32)
    weight = Weight(packed, None if scales is None else scales[order] * SETTLE, gated)
    return weight, Launch(_transpose, len(data) // STRIP, (words, order, packed, words.shape[1]))


def staging_floats(x: Tensor | Normed) -> int:
    """Room for the rows, and after them a factor for the results of each."""
    rows, depth = (x.weighted if isinstance(x, Normed) else x).shape
    return rows * (depth + 1)


def launches(
    x: Tensor | Normed, weight: Weight, out: Tensor, add: bool, norm: Normed | None, staging: Tensor, threads: int
) -> list[Launch]:
    source = (x.weighted, x.squares, float(x.eps), True) if isinstance(x, Normed) else (x, None, None, False)
    filled = (None, None, None, False) if norm is None else (norm.weight, norm.weighted, norm.squares, True)
    (rows, depth), (panels, _, steps, _) = source[0].shape, weight.data.shape
    fp8, blocks = weight.scales is not None, -(-rows // LINEAR_ROWS)
    tasks = min(panels, threads * max(1, min(8, weight.data.nbytes * blocks // (threads * TASK_BYTES))))
    mode = GATE if weight.gated else ADD if add else STORE
    arguments = (staging, weight.data, weight.scales, out, rows, depth, blocks, panels, steps, tasks, fp8, mode)
    return [
        Launch(_stage, blocks, (*source, staging, rows, depth, blocks, fp8)),
        Launch(_multiply, tasks, (*arguments, *filled), LINEAR_ROWS * COLUMNS),
    ]


@kernel
def _stage(
    block: int,
    scratch: Floats,
    x: Halves,
    squares: Floats,
    eps: Floats,
    normed: int,
    staged: Floats,
    rows: int,
    depth: int,
    blocks: int,
    fp8: int,
) -> None:
    """Interleaves the lines of a block of rows, so that the tile reads them as one stream."""
    first, last = rows * block // blocks, rows * (block + 1) // blocks
    per_line = 2 * LINE if PAIRED else LINE
    for row in range(first, last):
        staged[rows * depth + row] = inverse_root(squares, row, depth, eps[0]) if normed else 1.0
        for i in range(0, depth, LANES):
            part = load(x, row * depth + i)
            if fp8:
                part = even_first(part * LIFT)
            place = first * depth + (i // per_line * (last - first) + row - first) * per_line + i % per_line
            if PAIRED:
                store(retype(staged, np.uint16), place, part)
            else:
                store(staged, place, part)


@kernel
def _transpose(strip: int, scratch: Floats, words: Ints, order: Ints, packed: Ints, steps: int) -> None:
    for first in range(0, steps, LINE):
        for column in range(STRIP):
            source = at(words, order[strip * STRIP + column] * steps)
            for step in range(first, first + LINE):
                packed[(strip * steps + step) * STRIP + column] = source[step]


@kernel
def _multiply(
    task: int,
    sums: Floats,
    staged: Floats,
    matrix: Bytes,
    scales: Floats,
    out: Floats,
    rows: int,
    depth: int,
    blocks: int,
    panels: int,
    steps: int,
    tasks: int,
    fp8: int,
    mode: int,
    norm_weight: Floats,
    weighted: Halves,
    squares: Floats,
    fills_norm: int,
) -> None:
    for panel in range(panels * task // tasks, panels * (task + 1) // tasks):
        weights = at(matrix, panel * steps * STEP)
        for block in range(blocks):
            first = rows * block // blocks
            count = rows * (block + 1) // blocks - first
            x = at(staged, first * (depth // 2 if PAIRED else depth))
            for i in range(0, count * COLUMNS, LANES):
                store(sums, i, splat(0.0))
            if fp8:
                tile.linear_fp8(count, steps, weights, x, sums)
                for i in range(0, count * COLUMNS, LANES):
                    store(sums, i, load(sums, i) * load(scales, panel * COLUMNS + i % COLUMNS))
            else:
                tile.linear_bf16(count, steps, weights, x, sums)
            for row in range(count):
                place = ((first + row) * panels + panel) * COLUMNS
                _finish(at(sums, row * COLUMNS), staged[rows * depth + first + row], out, place, mode)
                if fills_norm:
                    weigh(at(out, place), at(norm_weight, panel * COLUMNS), weighted, squares, place)


@routine
def _finish(sums: Floats, factor: float, out: Floats, place: int, mode: int) -> None:
    if mode == GATE:
        for i in range(0, COLUMNS // 2, LANES):
            gate = load(sums, i) * factor
            decay = exp(0.0 - magnitude(gate))
            silu = gate * where(gate > 0.0, 1.0, decay) / (decay + 1.0)
            store(retype(out, np.uint16), place // 2 + i, silu * (load(sums, COLUMNS // 2 + i) * factor))
    else:
        for i in range(0, COLUMNS, LANES):
            result = load(sums, i) * factor
            store(out, place + i, result + load(out, place + i) if mode == ADD else result)
