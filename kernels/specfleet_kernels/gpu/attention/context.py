"""Walks a tile of queries through the pages of one KV split.

A row's logical context is its committed tokens and then its ancestors. The pages that every query sees in full go
through a prefetching loop with no masks. The last few are gathered in logical order, one branch of the tree at a time,
so that each token has the column that it will have once it is committed. Both run the same arithmetic.
"""

import triton
import triton.language as tl

from specfleet_kernels.gpu.attention import softmax
from specfleet_kernels.gpu.attention.kv_splits import count_split_pages, nth_split_page, window_start
from specfleet_kernels.gpu.attention.pages import BLOCK_D, PAGE_SIZE, open_page
from specfleet_kernels.gpu.attention.softmax import BLOCK_Q
from specfleet_kernels.gpu.attention.work_list import (
    END_PAGE,
    FIRST_GATHERED_PAGE,
    FIRST_PAGE,
    SPAN,
    is_chain_mask,
    locate_queries,
    tile_queries,
)
from specfleet_kernels.gpu.numerics import popcount

_NODE_FLAG = tl.constexpr(2**30)  # It ranks nodes above chains, which often lie on a node's branch.


@triton.jit
def attend_to_split(
    split: tl.tensor,
    tile: tl.tuple,  # the item, the group's size, `prefix_lens` and `tree_masks`
    queries: tl.tuple,
    cache: tl.tuple,
    location: tl.tuple,  # the page tables, their length, the KV head and its first value block
    window: tl.tensor,
    IS_CHUNKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Returns the split's partial result for each query."""
    _, _, kv_head, first_value_block = location
    item, _, _, _ = tile
    page_table = _page_table(tile, location)
    start = count_split_pages(split, tl.load(item + FIRST_PAGE))
    end_shared = count_split_pages(split, tl.load(item + FIRST_GATHERED_PAGE))
    page_offsets = tl.arange(0, PAGE_SIZE)
    partial = softmax.empty_partial(BLOCK_Q, VALUE_DIM // BLOCK_D, BLOCK_D)
    if window is not None:
        prefix_len, tree_mask = _load_rows(tile)
        first_position = window_start(prefix_len + popcount(tree_mask), window, IS_CHUNKED)

    for n in tl.range(start, end_shared, num_stages=NUM_STAGES):
        page = nth_split_page(split, tl.cast(n, tl.int32))
        positions = page * PAGE_SIZE + page_offsets
        page_id = tl.load(page_table + page)
        data = open_page(
            cache, kv_head, first_value_block, page_id, page_offsets, positions, None, HEAD_DIM, VALUE_DIM, ARCH
        )
        in_window = None if window is None else positions[None, :] >= first_position[:, None]
        partial = softmax.attend_to_page(partial, queries, data, None, in_window, ARCH)

    end = count_split_pages(split, tl.load(item + END_PAGE))
    for n in tl.range(tl.maximum(start, end_shared), end, num_stages=1, disable_licm=True):
        page = nth_split_page(split, tl.cast(n, tl.int32))
        partial = _attend_by_branch(
            partial, page, queries, tile, cache, location, window, IS_CHUNKED, HEAD_DIM, VALUE_DIM, ARCH
        )
    return partial


@triton.jit
def _page_table(tile: tl.tuple, location: tl.tuple) -> tl.tensor:
    item, _, _, _ = tile
    page_tables, max_num_pages, _, _ = location
    return page_tables + tl.load(item + SPAN).to(tl.int64) * max_num_pages


@triton.jit
def _load_rows(tile: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Each query's prefix length and mask."""
    item, group_size, prefix_lens, tree_masks = tile
    row, _, _ = locate_queries(item, tile_queries(item), group_size)
    return tl.load(prefix_lens + row), tl.load(tree_masks + row)


@triton.jit
def _attend_by_branch(
    partial: tl.tuple,
    page: tl.tensor,
    queries: tl.tuple,
    tile: tl.tuple,
    cache: tl.tuple,
    location: tl.tuple,
    window: tl.tensor,
    IS_CHUNKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Each round gathers the logical page along one branch, for all the queries on that branch."""
    _, _, kv_head, first_value_block = location
    due = _pack_contexts(tile, page)
    branch = tl.max(due)  # No query that is due descends from the highest.
    while tl.condition(branch >= 0, disable_licm=True):
        branch_prefix_len, branch_mask = _unpack_context(branch)
        positions = page * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        token_mask = positions < branch_prefix_len + popcount(branch_mask)
        indices = _storage_indices(positions, branch_prefix_len, branch_mask)
        page_id = tl.load(_page_table(tile, location) + indices // PAGE_SIZE, mask=token_mask, other=0)
        page_offsets = indices % PAGE_SIZE
        data = open_page(
            cache, kv_head, first_value_block, page_id, page_offsets, positions, token_mask, HEAD_DIM, VALUE_DIM, ARCH
        )

        prefix_len, tree_mask = _unpack_context(due)
        context_len = prefix_len + popcount(tree_mask)
        on_branch = (due >= 0) & _is_on_branch(prefix_len, tree_mask, branch_prefix_len, branch_mask)
        columns = tl.arange(0, PAGE_SIZE)[None, :]
        visible = columns < tl.where(on_branch, context_len - page * PAGE_SIZE, 0)[:, None]
        if window is not None:
            visible &= columns >= (window_start(context_len, window, IS_CHUNKED) - page * PAGE_SIZE)[:, None]
        partial = softmax.attend_to_page(partial, queries, data, token_mask, visible, ARCH)

        due = tl.where(on_branch, -1, due)
        branch = tl.max(due)

    return partial


@triton.jit
def _is_on_branch(
    prefix_len: tl.tensor, tree_mask: tl.tensor, branch_prefix_len: tl.tensor, branch_mask: tl.tensor
) -> tl.tensor:
    # A node is on the branch if their masks first differ above the node's own bit, or not at all.
    diff = branch_mask ^ tree_mask
    is_ancestor = (prefix_len == branch_prefix_len) & ((diff == 0) | ((diff & -diff) > tree_mask))
    # A chain is on it as far as the branch itself is stored in logical order.
    in_order_len = branch_prefix_len + popcount(branch_mask & ~(branch_mask + 1))
    return tl.where(tree_mask == 0, prefix_len <= in_order_len, is_ancestor)


@triton.jit
def _pack_contexts(tile: tl.tuple, page: tl.tensor) -> tl.tensor:
    """Each query's prefix length and mask as one number, or -1 if its context ends before this page.

    A chain is stored in logical order, so it is described as a longer prefix with the mask 0.
    """
    prefix_len, tree_mask = _load_rows(tile)
    context_len = prefix_len + popcount(tree_mask)
    as_chain = context_len.to(tl.int64) << 32
    as_node = (prefix_len | _NODE_FLAG).to(tl.int64) << 32 | tree_mask
    packed = tl.where(is_chain_mask(tree_mask), as_chain, as_node)
    return tl.where(context_len > page * PAGE_SIZE, packed, -1)


@triton.jit
def _unpack_context(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (packed >> 32).to(tl.int32) & (_NODE_FLAG - 1), packed.to(tl.int32)


@triton.jit
def _storage_indices(positions: tl.tensor, prefix_len: tl.tensor, tree_mask: tl.tensor) -> tl.tensor:
    """Where in its sequence each logical position is stored. `prefix_len + n` is at the mask's n-th set bit."""
    low_bit_counts = popcount(tree_mask & (0x7FFFFFFF >> tl.arange(0, 32)))  # of the lowest 31, 30, ... 0 bits
    is_below = (low_bit_counts[None, :] <= (positions - prefix_len)[:, None]) & (tl.arange(0, 32) < 31)[None, :]
    return tl.minimum(positions, prefix_len) + tl.sum(is_below.to(tl.int32), 1)
