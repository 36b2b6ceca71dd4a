"""Merges the partial results of a tile's KV splits in order, and writes the output.

A program that takes all of a tile's splits merges them as it goes. Otherwise each split's program stores its result and
raises a counter, and the last to do so merges them all, so no program ever waits for another. Both ways run the same
arithmetic on each element, and give the same bits.

The functions here describe a task by a tuple of its item, its part, the number of parts, and the group's size. A part
is `VALUE_DIM` columns of one KV head. `scratch` is the accumulators [any, VALUE_DIM], and then their shifts and sums of
exponentials [any, 2]. Each program has `BLOCK_Q` of its own there, for a tile that it takes whole. The partial results
of the spans that are split come after those, as [splits, parts, queries].
"""

import math

import triton
import triton.language as tl

from specfleet_kernels.gpu.attention import softmax
from specfleet_kernels.gpu.attention.kv_splits import count_used_splits
from specfleet_kernels.gpu.attention.pages import BLOCK_D
from specfleet_kernels.gpu.attention.softmax import BLOCK_Q, MIN_SHIFT
from specfleet_kernels.gpu.attention.work_list import (
    END_PAGE,
    FIRST_PAGE,
    FIRST_PARTIAL,
    FIRST_QUERY,
    FIRST_SPLIT,
    MERGE,
    NUM_ROWS,
    locate_queries,
    tile_queries,
)
from specfleet_kernels.gpu.numerics import INTERPRETED, to_bfloat16

# The last program's loads are bound by their latency, so it asks for as many as its registers hold: this many queries
# of this many splits.
_MERGED_QUERIES = tl.constexpr(32 if INTERPRETED else 8)
_UNROLL = tl.constexpr(2 if INTERPRETED else 8)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def finish_split(
    partial: tl.tuple, n: tl.tensor, task: tl.tuple, scratch: tl.tuple, output: tl.tuple, HEAD_DIM: tl.constexpr
) -> None:
    """Takes the result of the span's n-th split, and merges it with those that this same program made before it."""
    item, _, _, _ = task
    first_split = tl.load(item + FIRST_SPLIT)
    own_start = tl.program_id(0) * BLOCK_Q - tl.load(item + FIRST_QUERY)
    index = tl.where(tl.load(item + MERGE) < 0, own_start, _split_start(task, first_split)) + tile_queries(item)
    mask = tile_queries(item) < _count_queries(task)
    if first_split != n:
        # The earlier splits' result waits in memory, since registers cannot hold two.
        tl.debug_barrier()  # Threads read what others stored, and then overwrite what others read.
        partial = softmax.merge_partials(_load_partial(scratch, index, mask, len(partial[2]), BLOCK_D), partial)
        tl.debug_barrier()

    if (first_split == 0) & (_count_splits(item) == n + 1):
        _store_output(partial, tile_queries(item), task, output, HEAD_DIM)
    else:
        _store_partial(partial, scratch, index, mask)


@triton.jit
def merge_if_last(
    counters: tl.tensor,
    task: tl.tuple,
    scratch: tl.tuple,
    output: tl.tuple,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """For a task that has stored one split's result: counts it, and merges the tile if the other splits are done."""
    item, part, num_parts, _ = task
    num_splits = _count_splits(item)
    counter = counters + tl.load(item + MERGE) * num_parts + part
    tl.debug_barrier()  # One thread counts, and its release must cover the stores of all.
    if tl.atomic_add(counter, 1, sem="acq_rel") == num_splits - 1:
        tl.store(counter, 0)
        first_query = tl.load(item + FIRST_QUERY)
        end_query = tl.minimum(first_query + BLOCK_Q, _count_queries(task))
        for start in tl.range(first_query, end_query, _MERGED_QUERIES, num_stages=1, disable_licm=True):
            query = start + tl.arange(0, _MERGED_QUERIES)
            _store_output(_merge_splits(query, num_splits, task, scratch, VALUE_DIM), query, task, output, HEAD_DIM)


@triton.jit
def _merge_splits(
    query: tl.tensor, num_splits: tl.tensor, task: tl.tuple, scratch: tl.tuple, VALUE_DIM: tl.constexpr
) -> tl.tuple:
    merged = softmax.empty_partial(query.shape[0], 1, VALUE_DIM)
    for start in tl.range(0, num_splits, _UNROLL, num_stages=1):
        partials: tl.tuple = ()
        for i in tl.static_range(_UNROLL):
            split = tl.full(query.shape, 0, tl.int32) + start + i
            mask = (query < _count_queries(task)) & (split < num_splits)
            partials += (_load_partial(scratch, _split_start(task, split) + query, mask, 1, VALUE_DIM),)
        for i in tl.static_range(_UNROLL):
            merged = softmax.merge_partials(merged, partials[i])
    return merged


@triton.jit
def _count_splits(item: tl.tensor) -> tl.tensor:
    return count_used_splits(tl.load(item + FIRST_PAGE), tl.load(item + END_PAGE))


@triton.jit
def _count_queries(task: tl.tuple) -> tl.tensor:
    """Those of the whole span, for one KV head."""
    item, _, _, group_size = task
    return tl.load(item + NUM_ROWS) * group_size


@triton.jit
def _split_start(task: tl.tuple, split: tl.tensor) -> tl.tensor:
    """The index in scratch memory of the result for the first query of a span that is split."""
    item, part, num_parts, group_size = task
    span_start = tl.num_programs(0) * BLOCK_Q + tl.load(item + FIRST_PARTIAL) * num_parts * group_size
    return span_start + (split * num_parts + part) * _count_queries(task)


@triton.jit
def _load_partial(
    scratch: tl.tuple, index: tl.tensor, mask: tl.tensor, NUM_BLOCKS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
) -> tl.tuple:
    """What is masked comes as an empty result. Other multiprocessors may have stored the rest, so L1 is bypassed."""
    partial_acc, partial_stats = scratch
    partial_acc += index[:, None] * (NUM_BLOCKS * BLOCK_WIDTH) + tl.arange(0, BLOCK_WIDTH)[None, :]
    shift = tl.load(partial_stats + 2 * index, mask=mask, other=MIN_SHIFT, cache_modifier=".cg")
    exp_sum = tl.load(partial_stats + 2 * index + 1, mask=mask, other=0.0, cache_modifier=".cg")
    acc: tl.tuple = ()
    for block in tl.static_range(NUM_BLOCKS):
        acc += (tl.load(partial_acc + block * BLOCK_WIDTH, mask=mask[:, None], other=0.0, cache_modifier=".cg"),)
    return shift, exp_sum, acc


@triton.jit
def _store_partial(partial: tl.tuple, scratch: tl.tuple, index: tl.tensor, mask: tl.tensor) -> None:
    shift, exp_sum, acc = partial
    partial_acc, partial_stats = scratch
    partial_acc += index[:, None] * (len(acc) * BLOCK_D) + tl.arange(0, BLOCK_D)[None, :]
    tl.store(partial_stats + 2 * index, shift, mask=mask)
    tl.store(partial_stats + 2 * index + 1, exp_sum, mask=mask)
    for block in tl.static_range(len(acc)):
        tl.store(partial_acc + block * BLOCK_D, acc[block], mask=mask[:, None])


@triton.jit
def _store_output(
    partial: tl.tuple,
    query: tl.tensor,
    task: tl.tuple,
    output: tl.tuple,  # `out`, `gates`, `sink_logits`, `score_shifts`, `scale_log2` and `heads_per_row`
    HEAD_DIM: tl.constexpr,
) -> None:
    shift, exp_sum, acc = partial
    item, part, num_parts, group_size = task
    out, gates, sink_logits, score_shifts, scale_log2, heads_per_row = output
    block_width: tl.constexpr = acc[0].shape[1]
    value_dim: tl.constexpr = len(acc) * block_width
    parts_per_head: tl.constexpr = HEAD_DIM // value_dim
    num_heads = num_parts // parts_per_head * group_size
    row, head_in_group, query_mask = locate_queries(item, query, group_size)
    head = part // parts_per_head * group_size + head_in_group
    columns = part % parts_per_head * value_dim + tl.arange(0, block_width)[None, :]

    if sink_logits is not None:  # Should this overflow, the result is rightly zero.
        score_shift = tl.load(score_shifts + row * num_heads + head)
        exp_sum += tl.exp2(tl.load(sink_logits + head) * _LOG2_E - score_shift * scale_log2 - shift)
    normalizer = (1.0 / exp_sum)[:, None]

    out += (row * num_heads + head)[:, None] * HEAD_DIM + columns
    for block in tl.static_range(len(acc)):
        result = acc[block] * normalizer
        if gates is not None:
            gate_offsets = (row.to(tl.int64) * heads_per_row + head)[:, None] * HEAD_DIM + columns
            gate = tl.load(gates + gate_offsets + block * block_width, mask=query_mask[:, None], other=0.0)
            result /= 1.0 + tl.exp2(gate * -_LOG2_E)
        # Adding zero clears the sign that an underflow may have left.
        tl.store(out + block * block_width, to_bfloat16(result + 0.0), mask=query_mask[:, None])
