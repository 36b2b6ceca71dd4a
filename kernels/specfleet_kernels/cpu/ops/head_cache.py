"""What an attention task works on: one KV head's pages, and a thread's buffers."""

from typing import Any, NamedTuple

from specfleet_kernels.cpu.compiler import jit
from specfleet_kernels.cpu.int8_microkernel import RECORD_WORDS
from specfleet_kernels.cpu.microkernel import MAX_ATTENTION_ROWS
from specfleet_kernels.cpu.ops.kv_cache import element_bytes
from specfleet_kernels.cpu.simd import LANES, BytePtr, F32Ptr, I32Ptr, is_given, prefetch, ptr_add
from specfleet_kernels.interface import PAGE_SIZE

KEYS, VALUES = range(2)  # the halves of a head page's scales


class HeadCache(NamedTuple):
    """One KV head of one sequence. The pointers are to that head's part of page 0."""

    keys: Any
    values: Any
    scales: Any
    page_table: Any
    page_stride: int  # in elements, as is the next
    scales_page_stride: int
    head_dim: int
    element_bytes: int
    is_fp8: int


class BlockScratch(NamedTuple):
    """A thread's float32 buffers for one block of queries."""

    exp_sums: Any  # [num_queries], the denominators of the softmax
    operands: Any  # the queries [num_queries, head_dim], and later one page's scaled weights [num_queries, PAGE_SIZE]
    acc: Any  # [num_queries, 64], the microkernel's output
    scores: Any  # [num_queries, scores_stride], and later their exponentials
    scores_stride: int
    records: Any  # [num_queries, RECORD_WORDS], the operands as an INT8 cache needs them


def num_scratch_floats(head_dim: int, max_num_pages: int) -> int:
    return LANES + MAX_ATTENTION_ROWS * (head_dim + PAGE_SIZE + _scores_stride.py_func(max_num_pages) + RECORD_WORDS)


@jit
def head_cache(
    key_cache: BytePtr,
    value_cache: BytePtr,
    kv_scales: F32Ptr,
    page_table: I32Ptr,
    page_stride: int,
    scales_page_stride: int,
    kv_head: int,
    head_dim: int,
    is_fp8: int,
) -> HeadCache:
    num_bytes = element_bytes(is_given(kv_scales))
    offset = kv_head * PAGE_SIZE * head_dim * num_bytes
    keys = ptr_add(key_cache, offset)
    values = ptr_add(value_cache, offset)
    scales = ptr_add(kv_scales, kv_head * 2 * head_dim)
    return HeadCache(keys, values, scales, page_table, page_stride, scales_page_stride, head_dim, num_bytes, is_fp8)


@jit
def page_address(cache: HeadCache, keys_or_values: BytePtr, page: int, element: int) -> BytePtr:
    page_start = cache.page_table[page] * cache.page_stride
    return ptr_add(keys_or_values, (page_start + element) * cache.element_bytes)


@jit
def page_ahead(cache: HeadCache, page: int, first_page: int, num_pages: int, column: int) -> BytePtr:
    """What a product with keys prefetches. Pages from `num_pages` on stand for the values, which are read next."""
    if page < num_pages:
        return page_address(cache, cache.keys, page, column * PAGE_SIZE)
    return page_address(cache, cache.values, min(first_page + page - num_pages, num_pages - 1), column * PAGE_SIZE)


@jit
def page_scales(cache: HeadCache, page: int, kind: int, column: int) -> F32Ptr:
    """The scales [PAGE_SIZE] of a page's keys or values, for the block of elements that starts at `column`."""
    return ptr_add(cache.scales, cache.page_table[page] * cache.scales_page_stride + kind * cache.head_dim + column)


@jit
def prefetch_scales(cache: HeadCache, page: int, column: int) -> None:
    for kind in range(2):
        for i in range(0, PAGE_SIZE, LANES):
            prefetch(ptr_add(page_scales(cache, page, kind, column), i))


@jit
def divide_scratch(scratch: F32Ptr, head_dim: int, max_num_pages: int) -> BlockScratch:
    exp_sums = scratch
    operands = ptr_add(exp_sums, LANES)
    acc = ptr_add(operands, MAX_ATTENTION_ROWS * head_dim)
    scores = ptr_add(acc, MAX_ATTENTION_ROWS * PAGE_SIZE)
    scores_stride = _scores_stride(max_num_pages)
    records = ptr_add(scores, MAX_ATTENTION_ROWS * scores_stride)
    return BlockScratch(exp_sums, operands, acc, scores, scores_stride, records)


@jit
def _scores_stride(max_num_pages: int) -> int:
    """The extra vector holds padding, and keeps the stride off a power of two so that rows do not evict each other."""
    return max_num_pages * PAGE_SIZE + LANES


@jit
def bit_length(bits: int) -> int:
    length = 0
    while bits >> length:
        length += 1
    return length
