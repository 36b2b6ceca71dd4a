"""Writing to the KV cache, and moving within it.

A page of one head holds its keys as [dim][token] and its values as [token][dim], so that both of attention's products
run along contiguous lanes.
"""

import numpy as np
import torch

from specfleet_kernels.cpu import memory
from specfleet_kernels.cpu.compiler import kernel, routine
from specfleet_kernels.cpu.simd import (
    LANES,
    Bytes,
    Floats,
    Ints,
    at,
    bits_of,
    largest,
    load,
    magnitude,
    maximum,
    retype,
    splat,
    store,
    where,
)
from specfleet_kernels.fp8 import LARGEST, MIN_SCALE, SMALLEST
from specfleet_kernels.interface import PAGE, TILE, Cache


def allocate(layers: int, pages: int, heads: int, dim: int, fp8: bool) -> Cache:
    dtype = torch.uint8 if fp8 else torch.bfloat16
    return Cache(
        memory.allocate((layers, pages, heads, dim, PAGE), dtype).transpose(-1, -2),
        memory.allocate((layers, pages, heads, PAGE, dim), dtype),
        memory.allocate((layers, pages, heads, 2, dim // TILE, PAGE), torch.float32) if fp8 else None,
    )


@kernel
def rotary_write(
    task: int,
    scratch: Floats,
    qkv: Floats,
    angles: Floats,
    bases: Ints,
    masks: Ints,
    slots: Ints,
    keys: Bytes,
    values: Bytes,
    scales: Floats,
    rows: int,
    group: int,
    heads: int,
    dim: int,
    fp8: int,
) -> None:
    """A task is one KV head, with its group of query heads."""
    size = 1 if fp8 else 2
    for row in range(rows):
        mask, position = masks[row], bases[row] - 1
        if mask == 0:
            continue
        while mask:
            mask, position = mask & (mask - 1), position + 1
        x, turn = at(qkv, row * heads * (group + 2) * dim), at(angles, position * dim)
        for query in range(task * group, (task + 1) * group):
            _rotate(at(x, query * dim), turn, dim, at(x, query * dim))
        _rotate(at(x, (heads * group + task) * dim), turn, dim, scratch)
        block, offset = slots[row] // PAGE * heads + task, slots[row] % PAGE
        key, key_scales = retype(at(scratch, dim), np.uint8), at(scales, block * 2 * dim + offset)
        _encode(scratch, dim, fp8, key, key_scales)
        _copy(key, 1, at(keys, (block * dim * PAGE + offset) * size), PAGE, dim, fp8)
        value = at(values, (block * PAGE + offset) * dim * size)
        _encode(at(x, (heads * (group + 1) + task) * dim), dim, fp8, value, at(key_scales, dim))


@routine
def _rotate(x: Floats, angles: Floats, dim: int, out: Floats) -> None:
    half = dim // 2
    for i in range(0, half, LANES):
        low, high, cos, sin = load(x, i), load(x, half + i), load(angles, i), load(angles, half + i)
        store(out, i, low * cos - high * sin)
        store(out, half + i, high * cos + low * sin)


@routine
def _encode(x: Floats, dim: int, fp8: int, out: Bytes, scales: Floats) -> None:
    if not fp8:
        for i in range(0, dim, LANES):
            store(retype(out, np.uint16), i, load(x, i))
        return
    for first in range(0, dim, TILE):
        peak = splat(0.0)
        for i in range(first, first + TILE, LANES):
            peak = maximum(magnitude(load(x, i)), peak)
        scale = max(largest(peak) * np.float32(1 / LARGEST), np.float32(MIN_SCALE))
        scales[first // TILE * PAGE] = scale
        for i in range(first, first + TILE, LANES):
            scaled = load(x, i) / scale
            bits = bits_of(where(magnitude(scaled) < SMALLEST, 0.0, scaled * 2.0**-120))
            rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # to nearest even, with the sign at bit 11
            store(out, i, (rounded & 0x7F) | ((rounded >> 4) & 0x80))


@routine
def _copy(source: Bytes, source_stride: int, target: Bytes, target_stride: int, count: int, fp8: int) -> None:
    if fp8:
        for i in range(count):
            target[i * target_stride] = source[i * source_stride]
    else:
        for i in range(count):
            retype(target, np.uint16)[i * target_stride] = retype(source, np.uint16)[i * source_stride]


@kernel
def move(
    layer: int,
    scratch: Floats,
    keys: Bytes,
    values: Bytes,
    scales: Floats,
    sources: Ints,
    targets: Ints,
    count: int,
    pages: int,
    heads: int,
    dim: int,
    fp8: int,
) -> None:
    size = 1 if fp8 else 2
    for head in range(heads):
        for i in range(count):
            if sources[i] == targets[i]:
                continue
            old, old_offset = (layer * pages + sources[i] // PAGE) * heads + head, sources[i] % PAGE
            new, new_offset = (layer * pages + targets[i] // PAGE) * heads + head, targets[i] % PAGE
            key = at(keys, (old * dim * PAGE + old_offset) * size)
            _copy(key, PAGE, at(keys, (new * dim * PAGE + new_offset) * size), PAGE, dim, fp8)
            value, place = at(values, (old * PAGE + old_offset) * dim * size), (new * PAGE + new_offset) * dim * size
            for j in range(0, dim * size, 4 * LANES):
                store(retype(at(values, place + j), np.float32), 0, load(retype(at(value, j), np.float32), 0))
            for j in range(0, 2 * dim if fp8 else 0, PAGE):
                scales[new * 2 * dim + j + new_offset] = scales[old * 2 * dim + j + old_offset]
