"""Rotates queries and keys, and writes keys and values to the cache. A program takes one KV head of one row."""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels import interface
from specfleet_kernels.gpu.launcher import Launcher, take_turn
from specfleet_kernels.gpu.numbers import popcount, quantise, to_bfloat16
from specfleet_kernels.interface import Batch, Cache

PAGE = tl.constexpr(interface.PAGE)
TILE = tl.constexpr(interface.TILE)
HEADS = tl.constexpr(8)  # query heads rotated at a time


def layer_of(cache: Cache, layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
    return cache.keys[layer], cache.values[layer], None if cache.scales is None else cache.scales[layer]


def rotary_write(launch: Launcher, qkv: Tensor, angles: Tensor, batch: Batch, cache: Cache, layer: int) -> None:
    rows, all_heads, dim = qkv.shape
    kv_heads = cache.keys.shape[2]
    places = batch.bases, batch.masks, batch.slots
    group = all_heads // kv_heads - 2
    launch(_rotary_write, (rows, kv_heads), qkv, angles, *places, *layer_of(cache, layer), group, DIM=dim)


@triton.jit(do_not_specialize=["bases", "masks", "slots", "group"])
def _rotary_write(
    qkv: tl.tensor,
    angles: tl.tensor,
    bases: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    take_turn(ARCH)
    row, head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    base, mask, slot = tl.load(bases + row), tl.load(masks + row), tl.load(slots + row)
    if mask == 0:
        return
    angles += (base + popcount(mask) - 1).to(tl.int64) * DIM
    qkv += row.to(tl.int64) * (group + 2) * kv_heads * DIM

    tile = tl.arange(0, DIM // TILE)
    element = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    key = _rotated(qkv + (group * kv_heads + head) * DIM, element, True, angles, DIM)
    value = tl.load(qkv + ((group + 1) * kv_heads + head) * DIM + element)
    block = (slot // PAGE).to(tl.int64) * kv_heads + head
    if scales is None:
        key, value = to_bfloat16(key), to_bfloat16(value)
    else:
        key, key_scales = quantise(key)
        value, value_scales = quantise(value)
        scales += (block * 2 * (DIM // TILE) + tile) * PAGE + slot % PAGE
        tl.store(scales, key_scales)
        tl.store(scales + DIM // TILE * PAGE, value_scales)
    tl.store(keys + (block * PAGE + slot % PAGE) * DIM + element, key)
    tl.store(values + (block * PAGE + slot % PAGE) * DIM + element, value)

    for first in range(0, group, HEADS):
        member = first + tl.arange(0, HEADS)[:, None]
        queries = qkv + (head * group + member) * DIM
        rotated = _rotated(queries, tl.arange(0, DIM)[None, :], member < group, angles, DIM)
        tl.debug_barrier()  # another thread reads each element as its partner
        tl.store(queries + tl.arange(0, DIM)[None, :], rotated, member < group)


@triton.jit
def _rotated(heads: tl.tensor, element: tl.tensor, real: tl.tensor, angles: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    half: tl.constexpr = DIM // 2
    cos, sin = tl.load(angles + element % half), tl.load(angles + half + element % half)
    partner = tl.load(heads + (element + half) % DIM, real)
    return tl.load(heads + element, real) * cos + partner * tl.where(element < half, -sin, sin)
