"""The two products of `attention` over an INT8 cache, in which the other operand is rounded to 8 bits as well.

A query has a scale for each `KV_SCALE_BLOCK` elements, as a key has. The softmax's weights, each times its value's
scale, are rounded to 0 to 255 with a scale for each query and each `PAGE_SIZE` positions. Those are logical positions,
and integer sums are exact in any order, so a node of a tree has the bits of that token decoded alone.
"""

from typing import Any

import numpy as np

from specfleet_kernels.cpu.compiler import jit, jit_cdiv
from specfleet_kernels.cpu.int8_microkernel import CODES_PER_STEP, RECORD_WORDS, SCALE_WORD, key_matmul, value_matmul
from specfleet_kernels.cpu.memory import CACHE_LINE_BYTES
from specfleet_kernels.cpu.ops.head_cache import (
    KEYS,
    VALUES,
    BlockScratch,
    HeadCache,
    bit_length,
    page_address,
    page_ahead,
    page_scales,
    prefetch_scales,
)
from specfleet_kernels.cpu.ops.int8_quantize import block_scale, fill_record, store_codes
from specfleet_kernels.cpu.simd import (
    LANES,
    F32Ptr,
    fma,
    int_to_float,
    iota,
    load,
    maximum,
    prefetch_to_l2,
    ptr_add,
    reduce_max,
    splat,
    store,
    where,
)
from specfleet_kernels.cpu.vector_math import ROUNDING_BIAS
from specfleet_kernels.int8 import MAX_PROBABILITY_CODE, MIN_SCALE
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE

_PAGE_STEPS = PAGE_SIZE // CODES_PER_STEP
_PAGES_AHEAD = 3  # One query takes so little time over a page that the next would not arrive in time.


@jit
def prefetch_first_pages(cache: HeadCache, first_page: int, num_pages: int) -> None:
    """Asks for the pages that no product prefetches. Otherwise a short context would wait for each line in turn."""
    for page in range(first_page, min(first_page + _PAGES_AHEAD, 2 * num_pages - first_page)):
        for column in range(0, cache.head_dim, KV_SCALE_BLOCK):
            prefetch_scales(cache, min(page, num_pages - 1), column)
            codes = page_ahead(cache, page, first_page, num_pages, column)
            for i in range(0, KV_SCALE_BLOCK * PAGE_SIZE, CACHE_LINE_BYTES):
                prefetch_to_l2(ptr_add(codes, i))


@jit
def score_pages(cache: HeadCache, buffers: BlockScratch, num_queries: int, first_page: int, stored_len: int) -> None:
    num_pages = jit_cdiv(stored_len, PAGE_SIZE)
    for column in range(0, cache.head_dim, KV_SCALE_BLOCK):
        for q in range(num_queries):
            query = ptr_add(buffers.operands, q * cache.head_dim + column)
            fill_record(query, KV_SCALE_BLOCK, block_scale(query), ptr_add(buffers.records, q * RECORD_WORDS))

        for page in range(first_page, num_pages):
            prefetch_scales(cache, min(page + _PAGES_AHEAD, num_pages - 1), column)
            key_matmul(
                num_queries,
                page_address(cache, cache.keys, page, column * PAGE_SIZE),
                page_ahead(cache, page + _PAGES_AHEAD, first_page, num_pages, column),
                buffers.records,
                page_scales(cache, page, KEYS, column),
                ptr_add(buffers.scores, page * PAGE_SIZE),
                buffers.scores_stride,
                column > 0,
            )


@jit
def sum_shared_values(
    cache: HeadCache, buffers: BlockScratch, column: int, num_queries: int, first_page: int, shared_len: int
) -> None:
    """Starts `buffers.acc` with the values of the pages that every query sees in full."""
    for i in range(0, num_queries * KV_SCALE_BLOCK, LANES):
        store(buffers.acc, i, splat(0.0))

    for page in range(first_page, shared_len // PAGE_SIZE):
        value_scales = page_scales(cache, page, VALUES, column)
        for q in range(num_queries):
            exps = ptr_add(buffers.scores, q * buffers.scores_stride + page * PAGE_SIZE)
            weights = ptr_add(buffers.operands, q * PAGE_SIZE)
            for i in range(0, PAGE_SIZE, LANES):
                store(weights, i, load(exps, i) * load(value_scales, i))
            scale = _probability_scale(weights, PAGE_SIZE)
            _fill_probability_record(weights, scale, scale, ptr_add(buffers.records, q * RECORD_WORDS))

        values = page_address(cache, cache.values, page, column * PAGE_SIZE)
        next_page = page_address(
            cache, cache.values, min(page + _PAGES_AHEAD, shared_len // PAGE_SIZE), column * PAGE_SIZE
        )
        value_matmul(num_queries, values, next_page, buffers.records, _PAGE_STEPS, buffers.acc)


@jit
def sum_tail_values(
    cache: HeadCache, buffers: BlockScratch, column: int, q: int, shared_len: int, prefix_len: int, tree_mask: int
) -> None:
    """Adds the rest of one query's values. The ancestors of one logical page may be stored in that page or the next."""
    exps = ptr_add(buffers.scores, q * buffers.scores_stride)
    acc = ptr_add(buffers.acc, q * KV_SCALE_BLOCK)
    weights = buffers.operands  # [2 * PAGE_SIZE], in the order of storage
    sums = ptr_add(weights, 2 * PAGE_SIZE)

    for page in range(shared_len // PAGE_SIZE, jit_cdiv(prefix_len + bit_length(tree_mask), PAGE_SIZE)):
        num_stored = _gather_weights(cache, exps, page, column, prefix_len, tree_mask, weights)
        scale = _probability_scale(weights, 2 * PAGE_SIZE)
        for i in range(0, KV_SCALE_BLOCK, LANES):
            store(sums, i, splat(0.0))
        for start in range(0, num_stored, PAGE_SIZE):
            # With a scale of 1 the sums stay integers, which are small enough for float32 to add exactly.
            _fill_probability_record(ptr_add(weights, start), scale, np.float32(1), buffers.records)
            values = page_address(cache, cache.values, page + start // PAGE_SIZE, column * PAGE_SIZE)
            num_steps = min(jit_cdiv(num_stored - start, CODES_PER_STEP), _PAGE_STEPS)
            value_matmul(1, values, values, buffers.records, num_steps, sums)
        for i in range(0, KV_SCALE_BLOCK, LANES):
            store(acc, i, fma(load(sums, i), scale, load(acc, i)))


@jit
def _gather_weights(
    cache: HeadCache, exps: F32Ptr, page: int, column: int, prefix_len: int, tree_mask: int, weights: F32Ptr
) -> int:
    """Fills two pages of `weights` for a logical page, with zeros off the query's path. Returns how far they reach."""
    start = page * PAGE_SIZE
    num_stored = min(max(prefix_len - start, 0), PAGE_SIZE)
    for i in range(0, PAGE_SIZE, LANES):
        products = load(exps, start + i) * load(page_scales(cache, page, VALUES, column), i)
        store(weights, i, where(int_to_float(iota(i)) < num_stored, products, 0.0))
        store(weights, PAGE_SIZE + i, splat(0.0))

    position = prefix_len  # in logical order, whereas `index` is in the order of storage
    for index in range(prefix_len, prefix_len + bit_length(tree_mask)):
        if not (tree_mask >> (index - prefix_len)) & 1:
            continue
        if position // PAGE_SIZE == page:
            value_scale = page_scales(cache, index // PAGE_SIZE, VALUES, column)[index % PAGE_SIZE]
            weights[index - start] = exps[position] * value_scale
            num_stored = index - start + 1
        position += 1
    return num_stored


@jit
def _probability_scale(weights: F32Ptr, count: int) -> Any:
    maxima = load(weights, 0)
    for i in range(LANES, count, LANES):
        maxima = maximum(maxima, load(weights, i))
    return reduce_max(maxima) * np.float32(1 / MAX_PROBABILITY_CODE) + np.float32(MIN_SCALE)


@jit
def _fill_probability_record(weights: F32Ptr, scale: float, result_scale: float, record: F32Ptr) -> None:
    multiplier = np.float32(1) / scale
    for i in range(0, PAGE_SIZE, LANES):
        store_codes(record, i, load(weights, i) * multiplier + ROUNDING_BIAS)
    record[SCALE_WORD] = result_scale
