"""Latent attention over prompts and draft trees.

All of a span's queries read the same tokens, so a task takes 16 of them, one in each lane of a vector. They are
numbered by row and then by head. A page is widened to float32 a block at a time, and each of its elements multiplies
a whole vector. The latents thus need only one layout, though they are both keys and values:

1. Score the queries against the tokens, in the order in which those are stored.
2. Give -inf to the tokens off each query's path, and take an exact softmax in two passes.
3. Sum the latents, again in the order of storage.

No sum crosses lanes, and a token off the path adds exactly zero. Ancestors are stored in logical order, so a node of a
tree has the same bits as that token decoded alone.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.memory import CACHE_LINE_BYTES
from specfleet_kernels.cpu.ops.head_cache import bit_length
from specfleet_kernels.cpu.ops.kv_cache import element_bytes
from specfleet_kernels.cpu.ops.latent.cache import LatentPages, locate_slot, page_arguments
from specfleet_kernels.cpu.ops.quantize import decode_fp8
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    BytePtr,
    F32Ptr,
    I32Ptr,
    Vec,
    fma,
    is_given,
    load,
    maximum,
    prefetch,
    ptr_add,
    ptr_cast,
    reduce_max,
    splat,
    store,
)
from specfleet_kernels.cpu.vector_math import exp
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache, LatentQueries
from specfleet_kernels.math_utils import cdiv

_BLOCK = KV_SCALE_BLOCK  # the elements of each token that are widened at a time; a rotary key is one such block
_ACCUMULATORS = 8  # enough to hide the latency of a multiply-add

Quad = tuple[Vec, Vec, Vec, Vec]


class _SequenceCache(NamedTuple):
    pages: LatentPages
    page_table: Any
    stored_len: int  # how far into the sequence's pages any of the task's queries reads


def latent_attention(
    queries: LatentQueries, metadata: AttentionMetadata, cache: LatentCache, layer: int, scale: float, out: Tensor
) -> KernelLaunch:
    num_tokens, num_heads, latent_dim = out.shape
    num_spans, max_num_pages = metadata.page_tables.shape
    tasks_per_span = cdiv(min(metadata.max_query_len, num_tokens) * num_heads, LANES)
    return _latent_attention_kernel.bind(
        grid=num_spans * tasks_per_span,
        scratch_floats=PAGE_SIZE * _BLOCK + LANES * (latent_dim + ROTARY_KEY_DIM + max_num_pages * PAGE_SIZE),
        absorbed_queries=queries.absorbed,
        rotary_queries=queries.rotary,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        query_start_loc=metadata.query_start_loc,
        page_tables=metadata.page_tables,
        softmax_scale=float(scale),
        out=out,
        tasks_per_span=tasks_per_span,
        max_num_pages=max_num_pages,
        num_heads=num_heads,
        **page_arguments(cache, layer),
    )


@CpuKernel
def _latent_attention_kernel(
    task: int,
    scratch: F32Ptr,
    absorbed_queries: BF16Ptr,  # [num_tokens * num_heads, latent_dim]
    rotary_queries: F32Ptr,  # [num_tokens * num_heads, ROTARY_KEY_DIM]
    prefix_lens: I32Ptr,
    tree_masks: I32Ptr,
    query_start_loc: I32Ptr,
    page_tables: I32Ptr,  # [num_spans, max_num_pages]
    softmax_scale: F32Ptr,
    out: BF16Ptr,  # [num_tokens * num_heads, latent_dim]
    tasks_per_span: int,
    max_num_pages: int,
    num_heads: int,
    latents: BytePtr,
    rotary_keys: BF16Ptr,
    scales: F32Ptr,
    latent_stride: int,
    key_stride: int,
    scale_stride: int,
    latent_dim: int,
) -> None:
    span, task_in_span = divmod(task, tasks_per_span)
    first_query = query_start_loc[span] * num_heads + task_in_span * LANES
    num_queries = min(LANES, query_start_loc[span + 1] * num_heads - first_query)
    if num_queries <= 0:
        return

    block = scratch  # [PAGE_SIZE, _BLOCK]
    by_lane = ptr_add(block, PAGE_SIZE * _BLOCK)  # [latent_dim + ROTARY_KEY_DIM, LANES]: queries, and later results
    scores = ptr_add(by_lane, (latent_dim + ROTARY_KEY_DIM) * LANES)  # [stored_len, LANES], and later exponentials
    stored_len = 0
    for lane in range(LANES):
        query = first_query + min(lane, num_queries - 1)  # The spare lanes repeat the last query.
        _scatter(ptr_add(absorbed_queries, query * latent_dim), latent_dim, block, ptr_add(by_lane, lane))
        rotary_lane = ptr_add(by_lane, latent_dim * LANES + lane)
        _scatter(ptr_add(rotary_queries, query * ROTARY_KEY_DIM), ROTARY_KEY_DIM, block, rotary_lane)
        row = query // num_heads
        stored_len = max(stored_len, prefix_lens[row] + bit_length(tree_masks[row]))
    pages = LatentPages(latents, rotary_keys, scales, latent_stride, key_stride, scale_stride, latent_dim)
    cache = _SequenceCache(pages, ptr_add(page_tables, span * max_num_pages), stored_len)

    _score(cache, by_lane, block, scores)
    for lane in range(LANES):
        row = (first_query + min(lane, num_queries - 1)) // num_heads
        for index in range(prefix_lens[row], stored_len):
            if not (tree_masks[row] >> (index - prefix_lens[row])) & 1:
                scores[index * LANES + lane] = -np.inf
    exp_sums = _exponentiate(scores, stored_len, softmax_scale[0])
    _sum_latents(cache, scores, prefix_lens[first_query // num_heads], block, by_lane)

    normalizers = 1.0 / exp_sums
    for i in range(0, latent_dim * LANES, LANES):
        store(by_lane, i, load(by_lane, i) * normalizers + 0.0)  # Adding zero clears the sign of an underflow.
    for lane in range(num_queries):
        _gather(ptr_add(by_lane, lane), latent_dim, block, ptr_add(out, (first_query + lane) * latent_dim))


@jit
def _score(cache: _SequenceCache, queries: F32Ptr, block: F32Ptr, scores: F32Ptr) -> None:
    for page in range(jit_cdiv(cache.stored_len, PAGE_SIZE)):
        page_scores = ptr_add(scores, page * PAGE_SIZE * LANES)
        _fill_with_zeros(page_scores, PAGE_SIZE * LANES)
        for column in range(0, cache.pages.latent_dim + ROTARY_KEY_DIM, _BLOCK):
            num_tokens = _widen_block(cache, page, column, block)
            _multiply(ptr_add(queries, column * LANES), _BLOCK, block, _BLOCK, 1, num_tokens, page_scores)


@jit
def _exponentiate(scores: F32Ptr, stored_len: int, softmax_scale: float) -> Vec:
    """Replaces the scores by their exponentials, and returns each query's sum of them."""
    maxima = splat(-np.inf)
    for i in range(0, stored_len * LANES, LANES):
        maxima = maximum(load(scores, i), maxima)

    sums = splat(0.0)
    for i in range(0, stored_len * LANES, LANES):
        weights = exp((load(scores, i) - maxima) * softmax_scale)
        store(scores, i, weights)
        sums = sums + weights
    return sums


@jit
def _sum_latents(cache: _SequenceCache, weights: F32Ptr, shared_len: int, block: F32Ptr, acc: F32Ptr) -> None:
    """Every query sees the first `shared_len` tokens."""
    _fill_with_zeros(acc, cache.pages.latent_dim * LANES)
    for page in range(jit_cdiv(cache.stored_len, PAGE_SIZE)):
        page_weights = ptr_add(weights, page * PAGE_SIZE * LANES)
        for column in range(0, cache.pages.latent_dim, _BLOCK):
            num_tokens = _widen_block(cache, page, column, block)
            # A slot that no query sees may be unwritten, and zero times NaN is not zero.
            for token in range(max(shared_len - page * PAGE_SIZE, 0), num_tokens):
                if reduce_max(load(page_weights, token * LANES)) == 0:
                    _fill_with_zeros(ptr_add(block, token * _BLOCK), _BLOCK)
            _multiply(page_weights, num_tokens, block, 1, _BLOCK, _BLOCK, ptr_add(acc, column * LANES))


@jit
def _widen_block(cache: _SequenceCache, page: int, column: int, block: F32Ptr) -> int:
    """Widens a block of each of a page's tokens, and returns how many they are. The rotary key follows the latent."""
    num_tokens = min(PAGE_SIZE, cache.stored_len - page * PAGE_SIZE)
    latents, rotary_keys, scales = locate_slot(cache.pages, cache.page_table[page] * PAGE_SIZE)
    if column == cache.pages.latent_dim:
        for i in range(0, num_tokens * _BLOCK, LANES):
            store(block, i, load(rotary_keys, i))
        return num_tokens

    is_fp8 = is_given(cache.pages.scales)
    block_bytes = _BLOCK * element_bytes(is_fp8)
    scales = ptr_add(scales, column // _BLOCK * PAGE_SIZE)
    # Each block prefetches an equal, unbroken part of the next page.
    next_page = page + 1 if (page + 1) * PAGE_SIZE < cache.stored_len else 0
    next_latents, _, _ = locate_slot(cache.pages, cache.page_table[next_page] * PAGE_SIZE)
    ahead = ptr_add(next_latents, column // _BLOCK * PAGE_SIZE * block_bytes)
    for token in range(num_tokens):
        for i in range(0, block_bytes, CACHE_LINE_BYTES):
            prefetch(ptr_add(ahead, token * block_bytes + i))
        data = ptr_add(latents, (token * cache.pages.latent_dim + column) * element_bytes(is_fp8))
        for i in range(0, _BLOCK, LANES):
            values = decode_fp8(data, i) * scales[token] if is_fp8 else load(ptr_cast(data, np.uint16), i)
            store(block, token * _BLOCK + i, values)
    return num_tokens


@jit
def _multiply(
    vectors: F32Ptr, num_steps: int, x: F32Ptr, row_stride: int, step_stride: int, num_rows: int, acc: F32Ptr
) -> None:
    """Adds x [num_rows, num_steps] times vectors [num_steps, LANES] to acc [num_rows, LANES], in order of step.

    The rows are rounded up to a multiple of `_ACCUMULATORS`.
    """
    for row in range(0, num_rows, _ACCUMULATORS):
        low = _load_quad(acc, row)
        high = _load_quad(acc, row + 4)
        for step in range(num_steps):
            vector = load(vectors, step * LANES)
            factors = ptr_add(x, row * row_stride + step * step_stride)
            low = _fma_quad(vector, factors, row_stride, low)
            high = _fma_quad(vector, ptr_add(factors, 4 * row_stride), row_stride, high)
        for index, total in enumerate(low + high):
            store(acc, (row + index) * LANES, total)


@jit
def _load_quad(vectors: F32Ptr, first: int) -> Quad:
    start = ptr_add(vectors, first * LANES)
    return load(start, 0), load(start, LANES), load(start, 2 * LANES), load(start, 3 * LANES)


@jit
def _fma_quad(vector: Vec, factors: F32Ptr, stride: int, acc: Quad) -> Quad:
    return (
        fma(vector, factors[0], acc[0]),
        fma(vector, factors[stride], acc[1]),
        fma(vector, factors[2 * stride], acc[2]),
        fma(vector, factors[3 * stride], acc[3]),
    )


@jit
def _scatter(x: F32Ptr | BF16Ptr, count: int, buffer: F32Ptr, lane: F32Ptr) -> None:
    """Spreads elements over one lane of consecutive vectors."""
    for i in range(0, count, LANES):
        store(buffer, i, load(x, i))
    for i in range(count):
        lane[i * LANES] = buffer[i]


@jit
def _gather(lane: F32Ptr, count: int, buffer: F32Ptr, out: BF16Ptr) -> None:
    for i in range(count):
        buffer[i] = lane[i * LANES]
    for i in range(0, count, LANES):
        store(out, i, load(buffer, i))


@jit
def _fill_with_zeros(x: F32Ptr, count: int) -> None:
    for i in range(0, count, LANES):
        store(x, i, splat(0.0))
