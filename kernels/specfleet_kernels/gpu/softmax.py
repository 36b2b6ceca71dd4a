"""The arithmetic of attention: an online softmax over pages, and the merging of partial results.

Tokens run down each matrix and queries across it. Keys and values are thus the tensor cores' left operand, 64 rows
high whatever the number of queries, so every tiling uses the same instruction. A head is handled in tiles of 64
elements, each with its own FP8 scales, and tuples hold a matrix for each tile.

A query that sees nothing of a page, or has an empty partial result, keeps its bits: it is scaled by exactly one and
gains exactly zero.
"""

import triton
import triton.language as tl

from specfleet_kernels.gpu.numbers import dot, to_bfloat16
from specfleet_kernels.gpu.pages import PAGE, TILE, load_keys, load_values

LOWEST = tl.constexpr(-1e30)  # the peak of no scores; finite, so that the difference of two is never NaN
_FIXED_POINT = tl.constexpr(2.0**40)


@triton.jit
def empty(TILES: tl.constexpr, QUERIES: tl.constexpr) -> tl.tuple:
    """The highest score [queries], the shares by place in a page [PAGE, queries], and the sums [TILE, queries]."""
    sums: tl.tuple = ()
    for _ in tl.static_range(TILES):
        sums += (tl.full((TILE, QUERIES), 0, tl.float32),)
    return tl.full((QUERIES,), LOWEST, tl.float32), tl.full((PAGE, QUERIES), 0, tl.float32), sums


@triton.jit
def absorb(
    state: tl.tuple,
    queries: tl.tuple,
    cache: tl.tuple,
    block: tl.tensor,
    place: tl.tensor,
    position: tl.tensor,
    written: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Takes in PAGE tokens, each at a `place` of a `block` (one head's share of a page) of the cache.

    Only tokens that are `written` are read, and each query takes those that `seen` [PAGE, queries] gives it. With a
    `Drift`, its factors follow the tiles of `queries`, and its angles are read at the tokens' logical `position`.
    """
    peak, shares, sums = state
    keys, values, scales, angles = cache
    tiles: tl.constexpr = len(sums)
    dim: tl.constexpr = tiles * TILE
    keys += block * (PAGE * dim) + place * dim
    values += block * (PAGE * dim) + place * dim
    if scales is not None:
        scales = scales + block * (2 * tiles * PAGE) + place

    zeros = tl.full(shares.shape, 0, tl.float32)
    scores = zeros
    for tile in tl.static_range(tiles):
        key = load_keys(keys + tile * TILE, written, ARCH)
        key_scale = 1.0 if scales is None else tl.load(scales + tile * PAGE, written, 0.0)[:, None]
        scores = tl.fma(dot(key, queries[tile], zeros), key_scale, scores)
        if angles is not None:
            scores = dot(load_keys(angles + position * dim + tile * TILE, written, ARCH), queries[tiles + tile], scores)
    scores = tl.where(seen, scores * scale, -float("inf"))

    higher = tl.maximum(peak, tl.max(scores, 0))
    fade = tl.exp2(peak - higher)[None, :]
    weights = tl.exp2(scores - higher[None, :])
    grown: tl.tuple = ()
    for tile in tl.static_range(tiles):
        value = load_values(values + tile * TILE, written, ARCH)
        scaled = weights
        if scales is not None:
            scaled *= tl.load(scales + (tiles + tile) * PAGE, written, 0.0)[:, None]
        grown += (dot(value, to_bfloat16(scaled), sums[tile] * fade),)
    return higher, tl.fma(shares, fade, weights), grown


@triton.jit
def total_share(shares: tl.tensor) -> tl.tensor:
    """Sums over places in fixed point, where the order that the compiler picks for a tiling cannot matter."""
    return tl.sum((shares * _FIXED_POINT).to(tl.int64), 0).to(tl.float32) * (1 / _FIXED_POINT)


@triton.jit
def merge(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Joins two partial results, each a peak, a total share and a tuple of sums."""
    peak = tl.maximum(left[0], right[0])
    fade, gain = tl.exp2(left[0] - peak), tl.exp2(right[0] - peak)
    sums: tl.tuple = ()
    for tile in tl.static_range(len(left[2])):
        sums += (left[2][tile] * fade + right[2][tile] * gain,)
    return peak, left[1] * fade + right[1] * gain, sums
