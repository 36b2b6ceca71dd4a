"""Lists attention's work on the device, so that a captured graph serves any lengths with one small grid.

A tile is up to `BLOCK_Q` of a span's queries for one KV head; the queries are its rows times the heads of the group.
An item of the list is a tile with all its KV splits, or with just one. In the first case a program merges the splits
as it goes and writes the output. In the second it stores a partial result, and the last of the tile's programs to
finish merges them. The bits are the same either way, so the choice may depend on the batch. A span's splits get items
of their own if it is long beside a program's share of the pass, and if scratch memory holds the partial results.

One program builds the list, which then serves every KV head and every layer with the same window.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specfleet_kernels import interface
from specfleet_kernels.gpu.attention.kv_splits import MAX_KV_SPLITS, count_used_splits, window_start
from specfleet_kernels.gpu.attention.pages import PAGE_SIZE
from specfleet_kernels.gpu.attention.softmax import BLOCK_Q
from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import popcount
from specfleet_kernels.interface import AttentionMetadata

MAX_ITEMS = 2**16

# The words of an item.
SPAN = tl.constexpr(0)
FIRST_ROW = tl.constexpr(1)
NUM_ROWS = tl.constexpr(2)
FIRST_QUERY = tl.constexpr(3)  # the tile's, among the span's queries for one KV head
FIRST_SPLIT = tl.constexpr(4)  # counted among the splits that the span uses
END_SPLIT = tl.constexpr(5)
FIRST_PARTIAL = tl.constexpr(6)  # where a split span's partial results start, counted in whole rows
FIRST_PAGE = tl.constexpr(7)  # the first logical page in any row's window
FIRST_GATHERED_PAGE = tl.constexpr(8)  # the first that is not whole and in logical order for every row
END_PAGE = tl.constexpr(9)
MERGE = tl.constexpr(10)  # the tile's index among those that have an item for each split, or else -1
ITEM_WORDS = tl.constexpr(11)

# The places in `WorkList.counts`.
NUM_ITEMS = tl.constexpr(0)
NUM_MERGES = tl.constexpr(1)  # how many tiles have an item for each split
NUM_TAKEN = tl.constexpr(2)  # how many tasks attention's programs have taken; it is zero between operations

_MAX_SPAN_ROWS = tl.constexpr(interface.MAX_SPAN_ROWS)
_BLOCK_SPANS = tl.constexpr(128)
_MIN_SPLIT_COST_ROWS = tl.constexpr(4)  # An item has a cost of its own, so fewer rows are no cheaper to split.
_NUM_ALLOWANCES = tl.constexpr(16)
_MAX_SPAN_PARTIALS = tl.constexpr(interface.MAX_SPAN_ROWS * MAX_KV_SPLITS.value)
_NO_WINDOW = 2**30


class WorkListShape(NamedTuple):
    """What a list depends on, besides the `AttentionMetadata`."""

    group_size: int  # query heads for each KV head
    window: int | None
    is_chunked: bool
    programs_per_head: int  # how many programs run at once for each KV head
    max_partials: int  # how many partial results of a whole row fit in scratch memory


class WorkList:
    """The buffers are allocated once, so every captured graph keeps a valid address."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(3, dtype=torch.int32, device=device)
        self.items = torch.zeros(MAX_ITEMS, ITEM_WORDS.value, dtype=torch.int32, device=device)

    def build(self, launcher: TritonLauncher, metadata: AttentionMetadata, shape: WorkListShape) -> None:
        launcher(
            _work_list_kernel,
            (1,),
            prefix_lens=metadata.prefix_lens,
            tree_masks=metadata.tree_masks,
            query_start_loc=metadata.query_start_loc,
            counts=self.counts,
            items=self.items,
            num_spans=len(metadata.page_tables),
            group_size=shape.group_size,
            window=shape.window or _NO_WINDOW,
            is_chunked=int(shape.is_chunked),
            programs_per_head=shape.programs_per_head,
            max_partials=shape.max_partials,
            num_warps=8,
            maxnreg=255,  # Otherwise ptxas may spill, to fit another program in.
        )


@triton.jit(
    do_not_specialize=[
        "prefix_lens",
        "tree_masks",
        "query_start_loc",
        "num_spans",
        "group_size",
        "window",
        "is_chunked",
        "programs_per_head",
        "max_partials",
    ]
)
def _work_list_kernel(
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    query_start_loc: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    num_spans: tl.tensor,
    group_size: tl.tensor,
    window: tl.tensor,
    is_chunked: tl.tensor,
    programs_per_head: tl.tensor,
    max_partials: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    batch = (prefix_lens, tree_masks, query_start_loc, num_spans, group_size, window, is_chunked)
    share_pages = _count_tile_pages(batch, num_spans) // programs_per_head
    allowance = _choose_allowance(batch, num_spans, share_pages, max_partials)

    num_items = 0
    num_merges = 0
    num_partials = 0
    for start in tl.range(0, num_spans, _BLOCK_SPANS, num_stages=1):
        span, first_row, num_rows, num_tiles, page_range, num_pages, num_splits = _load_spans(batch, start)
        is_split = _wants_split(num_rows, num_pages, num_splits, share_pages) & (num_rows * num_splits <= allowance)
        span_items = num_tiles * tl.where(is_split, num_splits, 1)
        first_item, num_items = _allocate(num_items, span_items)
        first_merge, num_merges = _allocate(num_merges, tl.where(is_split, num_tiles, 0))
        first_partial, num_partials = _allocate(num_partials, tl.where(is_split, num_rows * num_splits, 0))

        # The tiles of one split are neighbours, so that they find its pages in the L2 cache.
        for n in tl.range(tl.max(span_items), num_stages=1):
            tile = n % tl.maximum(num_tiles, 1)
            first_split = n // tl.maximum(num_tiles, 1)
            end_split = tl.where(is_split, first_split + 1, num_splits)
            item = (span, first_row, num_rows, tile * BLOCK_Q, first_split, end_split, first_partial)
            item += page_range
            item += (tl.where(is_split, first_merge + tile, -1),)
            _store_records(items, first_item + n, item, n < span_items)

    tl.store(counts + NUM_ITEMS, num_items)
    tl.store(counts + NUM_MERGES, num_merges)
    tl.store(counts + NUM_TAKEN, 0)


@triton.jit
def _load_spans(batch: tl.tuple, start: tl.tensor) -> tl.tuple:
    """Describes a block of spans. They are taken last first, so that a prompt's longest tiles start soonest."""
    prefix_lens, tree_masks, query_start_loc, num_spans, group_size, window, is_chunked = batch
    span = num_spans - 1 - start - tl.arange(0, _BLOCK_SPANS)
    first_row = tl.load(query_start_loc + span, mask=span >= 0, other=0)
    num_rows = tl.load(query_start_loc + span + 1, mask=span >= 0, other=0) - first_row
    num_tiles = (num_rows * group_size + BLOCK_Q - 1) // BLOCK_Q

    # The places past a span's end repeat its last row.
    rows = first_row[:, None] + tl.minimum(tl.arange(0, _MAX_SPAN_ROWS)[None, :], num_rows[:, None] - 1)
    mask = num_rows[:, None] > 0
    prefix_len = tl.load(prefix_lens + rows, mask=mask, other=0)
    tree_mask = tl.load(tree_masks + rows, mask=mask, other=1)
    context_len = prefix_len + popcount(tree_mask)
    in_order_len = tl.where(is_chain_mask(tree_mask), context_len, prefix_len)

    first_page = tl.maximum(window_start(tl.min(context_len, 1), window, is_chunked != 0), 0) // PAGE_SIZE
    end_page = (tl.max(context_len, 1) + PAGE_SIZE - 1) // PAGE_SIZE
    page_range = (first_page, tl.min(in_order_len, 1) // PAGE_SIZE, end_page)
    num_splits = count_used_splits(first_page, end_page)
    return span, first_row, num_rows, num_tiles, page_range, end_page - first_page, num_splits


@triton.jit
def _count_tile_pages(batch: tl.tuple, num_spans: tl.tensor) -> tl.tensor:
    """The whole pass's work for one KV head."""
    total = 0
    for start in tl.range(0, num_spans, _BLOCK_SPANS, num_stages=1):
        _, _, _, num_tiles, _, num_pages, _ = _load_spans(batch, start)
        total += tl.sum(num_tiles * num_pages)
    return total


@triton.jit
def _wants_split(num_rows: tl.tensor, num_pages: tl.tensor, num_splits: tl.tensor, share_pages: tl.tensor) -> tl.tensor:
    """A full span is split if it exceeds a program's share. Fewer rows store less, and so are split sooner."""
    max_pages = share_pages * tl.maximum(num_rows, _MIN_SPLIT_COST_ROWS) // _MAX_SPAN_ROWS
    return (num_splits > 1) & (num_pages > max_pages)


@triton.jit
def _choose_allowance(
    batch: tl.tuple, num_spans: tl.tensor, share_pages: tl.tensor, max_partials: tl.tensor
) -> tl.tensor:
    """The most partial results that a span may have, for all to fit. A decode thus comes before a prompt's spans."""
    allowances = _MAX_SPAN_PARTIALS >> tl.arange(0, _NUM_ALLOWANCES)
    totals = tl.full((_NUM_ALLOWANCES,), 0, tl.int32)
    for start in tl.range(0, num_spans, _BLOCK_SPANS, num_stages=1):
        _, _, num_rows, _, _, num_pages, num_splits = _load_spans(batch, start)
        wanted = tl.where(_wants_split(num_rows, num_pages, num_splits, share_pages), num_rows * num_splits, 0)
        totals += tl.sum(tl.where(wanted[:, None] <= allowances[None, :], wanted[:, None], 0), 0)
    return tl.max(tl.where(totals <= max_partials, allowances, 0))


@triton.jit
def _allocate(num_used: tl.tensor, sizes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lays ranges of these sizes end to end. Returns their starts, and the end of the last."""
    return num_used + tl.cumsum(sizes) - sizes, num_used + tl.sum(sizes)


@triton.jit
def _store_records(records: tl.tensor, indices: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for word in tl.static_range(len(fields)):
        tl.store(records + indices * len(fields) + word, fields[word], mask=mask)


@triton.jit
def tile_queries(item: tl.tensor) -> tl.tensor:
    """The index of each place in an item's tile, among the span's queries for one KV head."""
    return tl.load(item + FIRST_QUERY) + tl.arange(0, BLOCK_Q)


@triton.jit
def locate_queries(item: tl.tensor, query: tl.tensor, group_size: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each index of a span's queries: its row, its head within the group, and whether there is such a query.

    Those past the end take the span's last row. Callers ask again at each use, since keeping these costs registers.
    """
    num_rows = tl.load(item + NUM_ROWS)
    row = tl.load(item + FIRST_ROW) + tl.minimum(query // group_size, num_rows - 1)
    return row, query % group_size, query < num_rows * group_size


@triton.jit
def is_chain_mask(tree_mask: tl.tensor) -> tl.tensor:
    """Whether a node's ancestors are all the nodes before it, so that its context is stored in logical order."""
    return (tree_mask & (tree_mask + 1)) == 0
