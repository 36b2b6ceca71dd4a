"""Paged attention over prompts and draft trees.

A task is one KV head of one span. Its queries are the span's rows times the query heads of the group, numbered by row
and then by head. They are taken in blocks of at most `MAX_ATTENTION_ROWS`, which share each load of keys and values:

1. Score the block against whole pages of keys, in the order in which they are stored.
2. For each query, move its ancestors' scores into logical order, and exponentiate them. The scores fit in the
   processor's cache, so the softmax takes two exact passes, and does not rescale as an online softmax does.
3. Sum the values of the prefix that the whole block shares, and then each query's own tail, a token at a time.

Every sum thus runs in logical order, which gives a node of a tree the same bits as that token decoded alone. Over an
INT8 cache, `int8_attention` does steps 1 and 3.
"""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu import microkernel
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.microkernel import FP8_POSTSCALE, FP8_PRESCALE, MAX_ATTENTION_ROWS
from specfleet_kernels.cpu.ops import int8_attention
from specfleet_kernels.cpu.ops.head_cache import (
    KEYS,
    VALUES,
    BlockScratch,
    HeadCache,
    bit_length,
    divide_scratch,
    head_cache,
    num_scratch_floats,
    page_address,
    page_ahead,
    page_scales,
    prefetch_scales,
)
from specfleet_kernels.cpu.ops.linear import split_evenly
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    BytePtr,
    F32Ptr,
    I32Ptr,
    fma,
    is_given,
    load,
    maximum,
    ptr_add,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from specfleet_kernels.cpu.vector_math import exp, sigmoid
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata, AttentionOptions, KVCache


def attention(
    qkv: Tensor,
    metadata: AttentionMetadata,
    cache: KVCache,
    layer: int,
    scale: float,
    out: Tensor,
    options: AttentionOptions,
) -> KernelLaunch:
    _, _, num_kv_heads, _, head_dim = cache.values.shape
    num_spans, max_num_pages = metadata.page_tables.shape
    key_cache, value_cache, kv_scales = cache.layer_tensors(layer)
    shared_key_offset = options.shared_key_offset
    kernel = _int8_attention_kernel if cache.is_int8 else attention_kernel
    return kernel.bind(
        grid=num_spans * num_kv_heads,
        scratch_floats=num_scratch_floats(head_dim, max_num_pages),
        qkv=qkv,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        query_start_loc=metadata.query_start_loc,
        page_tables=metadata.page_tables,
        key_cache=key_cache,
        value_cache=value_cache,
        kv_scales=kv_scales,
        page_stride=key_cache.stride(0),
        scales_page_stride=0 if kv_scales is None else kv_scales.stride(0),
        softmax_scale=float(scale),
        out=out,
        window=options.window or max_num_pages * PAGE_SIZE,
        is_chunked=options.is_chunked,
        paged_cos_sin=None if shared_key_offset is None else shared_key_offset.paged_cos_sin,
        query_factors=None if shared_key_offset is None else shared_key_offset.query_factors,
        sink_logits=None if options.sinks is None else options.sinks.logits,
        score_shifts=None if options.sinks is None else options.sinks.score_shifts,
        has_gates=options.has_gates,
        heads_per_row=qkv.shape[1],
        num_spans=num_spans,
        max_num_pages=max_num_pages,
        group_size=out.shape[1] // head_dim // num_kv_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        is_fp8=kv_scales is not None and not cache.is_int8,
    )


def _make_kernel(name: str, is_int8: bool) -> CpuKernel:
    """An INT8 cache has a kernel of its own, so that other models do not wait for it to compile."""

    def kernel(
        task: int,
        scratch: F32Ptr,
        qkv: F32Ptr,  # [num_tokens, heads_per_row, head_dim]
        prefix_lens: I32Ptr,
        tree_masks: I32Ptr,
        query_start_loc: I32Ptr,
        page_tables: I32Ptr,  # [num_spans, max_num_pages]
        key_cache: BytePtr,
        value_cache: BytePtr,
        kv_scales: F32Ptr,
        page_stride: int,
        scales_page_stride: int,
        softmax_scale: F32Ptr,
        out: BF16Ptr,  # [num_tokens, num_heads, head_dim]
        window: int,
        is_chunked: int,
        paged_cos_sin: BF16Ptr,
        query_factors: F32Ptr,  # [num_tokens, num_heads, head_dim]
        sink_logits: F32Ptr,
        score_shifts: F32Ptr,  # [num_tokens, num_heads]
        has_gates: int,
        heads_per_row: int,
        num_spans: int,
        max_num_pages: int,
        group_size: int,  # query heads for each KV head
        num_kv_heads: int,
        head_dim: int,
        is_fp8: int,
    ) -> None:
        kv_head, span = divmod(task, num_spans)
        num_heads = num_kv_heads * group_size
        page_table = ptr_add(page_tables, span * max_num_pages)
        cache = head_cache(
            key_cache, value_cache, kv_scales, page_table, page_stride, scales_page_stride, kv_head, head_dim, is_fp8
        )
        buffers = divide_scratch(scratch, head_dim, max_num_pages)
        query_scale = np.float32(softmax_scale[0] * (FP8_PRESCALE if is_fp8 else 1.0))

        span_queries = (query_start_loc[span + 1] - query_start_loc[span]) * group_size
        num_blocks = jit_cdiv(span_queries, MAX_ATTENTION_ROWS)
        for block in range(num_blocks):
            block_start, num_queries = split_evenly(span_queries, num_blocks, block)
            first_query = query_start_loc[span] * group_size + block_start
            shared_len = prefix_lens[first_query // group_size]
            # Earlier pages are outside every query's window.
            first_page = _window_start(shared_len + 1, window, is_chunked) // PAGE_SIZE

            stored_len = 0  # how far into the sequence's pages any query of the block reads
            for q in range(num_queries):
                row, head = _row_and_head(first_query + q, kv_head, group_size)
                query = ptr_add(qkv, (row * heads_per_row + head) * head_dim)
                for i in range(0, head_dim, LANES):
                    store(buffers.operands, q * head_dim + i, load(query, i) * query_scale)
                stored_len = max(stored_len, prefix_lens[row] + bit_length(tree_masks[row]))
            if is_int8:
                if block == 0:
                    int8_attention.prefetch_first_pages(cache, first_page, jit_cdiv(stored_len, PAGE_SIZE))
                int8_attention.score_pages(cache, buffers, num_queries, first_page, stored_len)
            else:
                _score_pages(cache, buffers, num_queries, first_page, stored_len)

            for q in range(num_queries):
                row, head = _row_and_head(first_query + q, kv_head, group_size)
                scores = ptr_add(buffers.scores, q * buffers.scores_stride)
                context_len = _compact_ancestor_scores(scores, prefix_lens[row], tree_masks[row])
                if is_given(query_factors):
                    factors = ptr_add(query_factors, (row * num_heads + head) * head_dim)
                    _add_shared_offset(
                        scores, first_page, context_len, paged_cos_sin, factors, head_dim, softmax_scale[0]
                    )
                window_start = _window_start(context_len, window, is_chunked)
                max_score, exp_sum = _exponentiate(scores, first_page * PAGE_SIZE, window_start, context_len)
                buffers.exp_sums[q] = exp_sum
                if is_given(sink_logits):  # Should this overflow, the result is rightly zero.
                    sink_score = sink_logits[head] - score_shifts[row * num_heads + head] * softmax_scale[0]
                    buffers.exp_sums[q] += np.exp(sink_score - max_score)

            for column in range(0, head_dim, KV_SCALE_BLOCK):
                if is_int8:
                    int8_attention.sum_shared_values(cache, buffers, column, num_queries, first_page, shared_len)
                else:
                    _sum_shared_values(cache, buffers, column, num_queries, first_page, shared_len)
                for q in range(num_queries):
                    row, head = _row_and_head(first_query + q, kv_head, group_size)
                    if is_int8:
                        int8_attention.sum_tail_values(
                            cache, buffers, column, q, shared_len, prefix_lens[row], tree_masks[row]
                        )
                    else:
                        _sum_tail_values(cache, buffers, column, q, shared_len, prefix_lens[row], tree_masks[row])
                    normalizer = (FP8_POSTSCALE if is_fp8 else 1.0) / buffers.exp_sums[q]
                    result = ptr_add(out, (row * num_heads + head) * head_dim + column)
                    gates = ptr_add(qkv, ((row + 1) * heads_per_row - num_heads + head) * head_dim + column)
                    _store_output(ptr_add(buffers.acc, q * KV_SCALE_BLOCK), normalizer, has_gates, gates, result)

    kernel.__qualname__ = name  # numba names its cache's files after this.
    return CpuKernel(kernel)


attention_kernel = _make_kernel("attention_kernel", is_int8=False)
_int8_attention_kernel = _make_kernel("_int8_attention_kernel", is_int8=True)


@jit
def _window_start(context_len: int, window: int, is_chunked: int) -> int:
    return (context_len - 1) // window * window if is_chunked else max(context_len - window, 0)


@jit
def _store_output(acc: F32Ptr, normalizer: float, has_gates: int, gates: F32Ptr, out: BF16Ptr) -> None:
    for i in range(0, KV_SCALE_BLOCK, LANES):
        result = load(acc, i) * normalizer
        store(out, i, result * sigmoid(load(gates, i)) if has_gates else result)


@jit
def _score_pages(cache: HeadCache, buffers: BlockScratch, num_queries: int, first_page: int, stored_len: int) -> None:
    """Scores whole pages. The scores past `stored_len`, or off a query's path, are garbage that nothing reads."""
    num_pages = jit_cdiv(stored_len, PAGE_SIZE)
    for page in range(first_page, num_pages):
        for column in range(0, cache.head_dim, KV_SCALE_BLOCK):
            for i in range(0, num_queries * PAGE_SIZE, LANES):
                store(buffers.acc, i, splat(0.0))

            next_page = page_ahead(cache, page + 1, first_page, num_pages, column)
            if cache.is_fp8:
                prefetch_scales(cache, min(page + 1, num_pages - 1), column)
            keys = page_address(cache, cache.keys, page, column * PAGE_SIZE)
            queries = ptr_add(buffers.operands, column)
            _page_matmul(
                cache.is_fp8,
                num_queries,
                KV_SCALE_BLOCK,
                keys,
                PAGE_SIZE,
                queries,
                cache.head_dim,
                buffers.acc,
                next_page,
            )

            for i in range(0, PAGE_SIZE, LANES):
                scales = load(page_scales(cache, page, KEYS, column), i) * FP8_POSTSCALE if cache.is_fp8 else splat(1.0)
                for q in range(num_queries):
                    offset = q * buffers.scores_stride + page * PAGE_SIZE + i
                    earlier_columns = load(buffers.scores, offset) if column else splat(0.0)
                    store(buffers.scores, offset, fma(load(buffers.acc, q * PAGE_SIZE + i), scales, earlier_columns))


@jit
def _compact_ancestor_scores(scores: F32Ptr, prefix_len: int, tree_mask: int) -> int:
    """Moves the scores of a query's ancestors down to follow its prefix. Returns the length of its context."""
    context_len = prefix_len
    index = prefix_len
    while tree_mask:
        if tree_mask & 1:
            scores[context_len] = scores[index]
            context_len += 1
        tree_mask >>= 1
        index += 1
    return context_len


@jit
def _add_shared_offset(
    scores: F32Ptr,
    first_page: int,
    context_len: int,
    paged_cos_sin: BF16Ptr,
    factors: F32Ptr,
    head_dim: int,
    softmax_scale: float,
) -> None:
    """Adds a query's product with the `SharedKeyOffset`, the part of each key that the cache leaves out."""
    for page in range(first_page, jit_cdiv(context_len, PAGE_SIZE)):
        acc0 = acc1 = acc2 = acc3 = splat(0.0)  # A page is four vectors of tokens.
        for i in range(head_dim):
            cos_sin = ptr_add(paged_cos_sin, (page * head_dim + i) * PAGE_SIZE)
            factor = factors[i]
            acc0 = fma(load(cos_sin, 0), factor, acc0)
            acc1 = fma(load(cos_sin, LANES), factor, acc1)
            acc2 = fma(load(cos_sin, 2 * LANES), factor, acc2)
            acc3 = fma(load(cos_sin, 3 * LANES), factor, acc3)

        for index, acc in enumerate((acc0, acc1, acc2, acc3)):
            offset = page * PAGE_SIZE + index * LANES
            store(scores, offset, fma(acc, softmax_scale, load(scores, offset)))


@jit
def _exponentiate(scores: F32Ptr, start: int, window_start: int, context_len: int) -> tuple[float, float]:
    """Replaces the scores from `start` on by their exponentials, or by zero before the window.

    Returns the highest score, which is subtracted from them all first, and the sum of the exponentials.
    """
    for i in range(start, window_start):
        scores[i] = -np.inf
    store(scores, context_len, splat(-np.inf))  # This pads the last vector.

    maxima = splat(-np.inf)
    for i in range(start, context_len, LANES):
        maxima = maximum(load(scores, i), maxima)
    max_score = reduce_max(maxima)

    sums = splat(0.0)
    for i in range(start, context_len, LANES):
        weights = exp(load(scores, i) - max_score)
        store(scores, i, weights)
        sums = sums + weights
    return max_score, reduce_sum(sums)


@jit
def _sum_shared_values(
    cache: HeadCache, buffers: BlockScratch, column: int, num_queries: int, first_page: int, shared_len: int
) -> None:
    """Starts `buffers.acc` with the values of the shared prefix, which lie in logical order for all of the queries."""
    for i in range(0, num_queries * KV_SCALE_BLOCK, LANES):
        store(buffers.acc, i, splat(0.0))

    weights = buffers.operands
    num_pages = jit_cdiv(shared_len, PAGE_SIZE)
    for page in range(first_page, num_pages):
        for i in range(0, PAGE_SIZE, LANES):
            scales = load(page_scales(cache, page, VALUES, column), i) * FP8_PRESCALE if cache.is_fp8 else splat(1.0)
            for q in range(num_queries):
                exps = load(buffers.scores, q * buffers.scores_stride + page * PAGE_SIZE + i)
                store(weights, q * PAGE_SIZE + i, exps * scales)

        num_tokens = min(PAGE_SIZE, shared_len - page * PAGE_SIZE)
        values = page_address(cache, cache.values, page, column)
        next_page = page_address(cache, cache.values, min(page + 1, num_pages - 1), column * PAGE_SIZE)
        _page_matmul(
            cache.is_fp8, num_queries, num_tokens, values, cache.head_dim, weights, PAGE_SIZE, buffers.acc, next_page
        )


@jit
def _sum_tail_values(
    cache: HeadCache, buffers: BlockScratch, column: int, q: int, shared_len: int, prefix_len: int, tree_mask: int
) -> None:
    """Adds the rest of one query's values: those of its prefix after `shared_len`, and then its ancestors'."""
    exps = ptr_add(buffers.scores, q * buffers.scores_stride)
    acc = ptr_add(buffers.acc, q * KV_SCALE_BLOCK)
    weight = buffers.operands
    position = shared_len  # in logical order, whereas `index` is in the order of storage
    for index in range(shared_len, prefix_len + bit_length(tree_mask)):
        if index >= prefix_len and not (tree_mask >> (index - prefix_len)) & 1:
            continue
        page = index // PAGE_SIZE
        token = index % PAGE_SIZE
        scale = np.float32(1)
        if cache.is_fp8:
            scale = page_scales(cache, page, VALUES, column)[token] * np.float32(FP8_PRESCALE)
        weight[0] = exps[position] * scale
        value = page_address(cache, cache.values, page, token * cache.head_dim + column)
        _page_matmul(cache.is_fp8, 1, 1, value, cache.head_dim, weight, PAGE_SIZE, acc, value)
        position += 1


@jit
def _page_matmul(
    is_fp8: int,
    num_rows: int,
    num_steps: int,
    page: BytePtr,
    page_stride: int,
    x: F32Ptr,
    x_stride: int,
    acc: F32Ptr,
    next_page: BytePtr,
) -> None:
    """Both strides are in elements."""
    if is_fp8:
        microkernel.page_matmul_fp8(num_rows, num_steps, page, page_stride, x, x_stride, acc, next_page)
    else:
        microkernel.page_matmul_bf16(num_rows, num_steps, page, 2 * page_stride, x, x_stride, acc, next_page)


@jit
def _row_and_head(query: int, kv_head: int, group_size: int) -> tuple[int, int]:
    return query // group_size, kv_head * group_size + query % group_size
