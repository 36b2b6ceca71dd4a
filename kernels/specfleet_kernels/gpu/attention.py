"""Tree attention over the paged cache.

A row's logical context is its committed tokens, then its ancestors. It is cut into pages, and runs of `RUN` pages are
dealt in turn to `LANES` lanes. Each lane makes a partial result from its pages in order, and the lanes are merged in
order. That depends on logical position alone, so the bits are the same whether each lane has a program of its own
(decoding) or one program takes them all (long prefills, whose partial results would not fit in scratch memory).

A program serves one KV head and a block of a span's queries: its rows times the query heads of the group. They share
the load of each page that lies in the cache in logical order. Only a node that has skipped a sibling gathers its last
pages, and its ancestors share that load.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu import softmax
from specfleet_kernels.gpu.launcher import Launcher, take_turn
from specfleet_kernels.gpu.numbers import popcount, to_bfloat16
from specfleet_kernels.gpu.rotary import layer_of
from specfleet_kernels.gpu.softmax import LOWEST, PAGE, TILE
from specfleet_kernels.interface import SPAN, Batch, Cache

RUN = tl.constexpr(4)
LANES = tl.constexpr(32)
FEW_QUERIES = 16
MANY_QUERIES = {64: 64, 128: 32, 256: 16}  # by a head's width: the most that registers hold
# By the bytes in a key. A page's id is read before the page, so 2n + 1 stages keep n pages in flight.
STAGES = {64: 7, 128: 5, 256: 5, 512: 3}
MERGE_BLOCK = 512
_NONE = tl.constexpr(2**30)  # no page


def attention(launch: Launcher, qkv: Tensor, batch: Batch, cache: Cache, layer: int, scale: float, out: Tensor) -> None:
    rows, all_heads, dim = qkv.shape
    spans, most_pages = batch.tables.shape
    kv_heads = cache.keys.shape[2]
    group = all_heads // kv_heads - 2
    heads = group * kv_heads
    lanes = min(triton.cdiv(most_pages, RUN.value), LANES.value)
    spread = rows * lanes * heads * (dim + 2) <= len(launch.scratch)
    queries = FEW_QUERIES if spread and rows * group <= FEW_QUERIES * spans else MANY_QUERIES[dim]
    blocks = triton.cdiv(min(rows, SPAN) * group, queries)
    sums = launch.scratch  # [rows, lanes, heads, dim], then the peaks and shares [rows, lanes, heads, 2]
    peaks = launch.scratch[rows * lanes * heads * dim if spread else 0 :]
    launch(
        _attention,
        (spans * blocks, kv_heads, lanes if spread else 1),
        *(qkv, batch.bases, batch.masks, batch.starts, batch.tables, *layer_of(cache, layer), out, sums, peaks),
        *(scale * math.log2(math.e), group, blocks, most_pages),
        DIM=dim,
        QUERIES=queries,
        SPREAD=spread,
        STAGES=STAGES[dim * cache.keys.element_size()],
        num_stages=1,
    )
    if spread:
        grid = (rows, triton.cdiv(heads * dim, MERGE_BLOCK))
        launch(_merge, grid, sums, peaks, batch.bases, batch.masks, out, lanes, heads, DIM=dim, BLOCK=MERGE_BLOCK)


@triton.jit(do_not_specialize=["bases", "masks", "starts", "tables", "group", "blocks", "most_pages"])
def _attention(
    qkv: tl.tensor,
    bases: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    most_pages: tl.tensor,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    SPREAD: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    take_turn(ARCH)
    span, kv_heads, lane = tl.program_id(0) // blocks, tl.num_programs(1), tl.program_id(2)
    query = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)
    row, head = tl.load(starts + span) + query // group, tl.program_id(1) * group + query % group
    real = row < tl.load(starts + span + 1)
    base, mask = tl.load(bases + row, real, 0), tl.load(masks + row, real, 0)
    lanes = _lanes_used(tl.max(base + popcount(mask)))
    if lane >= lanes:
        return

    element = tl.arange(0, TILE)[:, None]
    qkv += (row.to(tl.int64) * (group + 2) * kv_heads + head)[None, :] * DIM + element
    queries: tl.tuple = ()
    for tile in tl.static_range(DIM // TILE):
        queries += (to_bfloat16(tl.load(qkv + tile * TILE, real[None, :], 0.0)),)
    cache, table = (keys, values, scales), tables + span.to(tl.int64) * most_pages

    if SPREAD:
        peak, share, partial = _lane(lane, queries, base, mask, cache, table, scale, STAGES, ARCH)
        index = (row * tl.num_programs(2) + lane) * group * kv_heads + head
        tl.store(peaks + 2 * index, peak, real)
        tl.store(peaks + 2 * index + 1, share, real)
        for tile in tl.static_range(DIM // TILE):
            tl.store(sums + index[None, :] * DIM + tile * TILE + element, partial[tile], real[None, :])
    else:
        peak, _, partial = softmax.empty(DIM // TILE, QUERIES)
        merged = peak, tl.full((QUERIES,), 0, tl.float32), partial
        for turn in range(lanes):
            merged = softmax.merge(merged, _lane(turn, queries, base, mask, cache, table, scale, STAGES, ARCH))
        out += (row.to(tl.int64) * group * kv_heads + head)[None, :] * DIM + element
        for tile in tl.static_range(DIM // TILE):
            tl.store(out + tile * TILE, softmax.average(merged[2][tile], merged[1]), real[None, :])


@triton.jit
def _lanes_used(length: tl.tensor) -> tl.tensor:
    return tl.minimum((length + RUN * PAGE - 1) // (RUN * PAGE), LANES)


@triton.jit
def _lane(
    lane: tl.tensor,
    queries: tl.tuple,
    base: tl.tensor,
    mask: tl.tensor,
    cache: tl.tuple,
    table: tl.tensor,
    scale: tl.tensor,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """One lane's peak, total share and sums for each query."""
    head, kv_heads, place = tl.program_id(1), tl.num_programs(1), tl.arange(0, PAGE)
    state = softmax.empty(len(queries), base.shape[0])
    length = base + popcount(mask)
    unbroken = mask & (mask + 1) == 0
    shared = tl.where(unbroken, length, base // PAGE * PAGE)  # how far each query reads the cache as it lies
    end = tl.max(shared)
    pages = (end + PAGE - 1) // PAGE
    turns = pages // (RUN * LANES) * RUN + tl.minimum(tl.maximum(pages % (RUN * LANES) - lane * RUN, 0), RUN)
    for turn in tl.range(turns, num_stages=STAGES):
        page = _page_of(lane, tl.cast(turn, tl.int32))
        position = page * PAGE + place
        block = tl.load(table + page).to(tl.int64) * kv_heads + head
        seen = position[:, None] < shared[None, :]
        state = softmax.absorb(state, queries, cache, block, place, position < end, seen, scale, ARCH)

    # Each round gathers the lowest page still due, along one branch, for all the queries on that branch.
    due = _next_page(shared // PAGE, lane, tl.where(unbroken, 0, length))
    page = tl.min(due)
    while page != _NONE:
        leader = tl.max(tl.where(due == page, base.to(tl.int64) << 32 | mask, -1))
        start, branch = (leader >> 32).to(tl.int32), leader.to(tl.int32)
        fork = branch ^ mask
        follows = (due == page) & (base == start) & ((fork == 0) | (fork & -fork > mask))
        position = page * PAGE + place
        written = position < start + popcount(branch)
        slot = _stored_at(position, start, branch)
        block = tl.load(table + slot // PAGE, written, 0).to(tl.int64) * kv_heads + head
        seen = position[:, None] < tl.where(follows, length, 0)[None, :]
        state = softmax.absorb(state, queries, cache, block, slot % PAGE, written, seen, scale, ARCH)
        due = tl.where(follows, _next_page(page + 1, lane, length), due)
        page = tl.min(due)
    return state[0], softmax.total_share(state[1]), state[2]


@triton.jit
def _page_of(lane: tl.tensor, turn: tl.tensor) -> tl.tensor:
    return (turn // RUN * LANES + lane) * RUN + turn % RUN


@triton.jit
def _next_page(page: tl.tensor, lane: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The first of a row's pages from `page` on that is the lane's. A gathered tail has two pages at most."""
    page = tl.where(page // RUN % LANES == lane, page, page + 1)
    return tl.where((page // RUN % LANES == lane) & (page * PAGE < length), page, _NONE)


@triton.jit
def _stored_at(position: tl.tensor, base: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where in its sequence each logical position lies: `base + n` is at the mask's set bit n, counting from zero."""
    counts = popcount(mask & (0x7FFFFFFF >> tl.arange(0, 32)))  # of the set bits in each run of low bits
    passed = (counts[None, :] <= (position - base)[:, None]) & (tl.arange(0, 32) < 31)[None, :]
    return tl.minimum(position, base) + tl.sum(passed.to(tl.int32), 1)


@triton.jit(do_not_specialize=["bases", "masks", "lanes", "heads"])
def _merge(
    sums: tl.tensor,
    peaks: tl.tensor,
    bases: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    lanes: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    take_turn(ARCH)
    row = tl.program_id(0)
    head = tl.program_id(1) * (BLOCK // DIM) + tl.arange(0, BLOCK // DIM)[:, None]
    element, real = tl.arange(0, DIM)[None, :], head < heads
    base, mask = tl.load(bases + row), tl.load(masks + row)
    zeros = tl.full(head.shape, 0, tl.float32)
    merged = zeros + LOWEST, zeros, (tl.full((BLOCK // DIM, DIM), 0, tl.float32),)
    for lane in tl.range(tl.where(mask == 0, 0, _lanes_used(base + popcount(mask))), loop_unroll_factor=4):
        index = (row * lanes + lane) * heads + head
        peak, share = tl.load(peaks + 2 * index, real, 0.0), tl.load(peaks + 2 * index + 1, real, 0.0)
        merged = softmax.merge(merged, (peak, share, (tl.load(sums + index * DIM + element, real, 0.0),)))
    tl.store(out + (row * heads + head) * DIM + element, softmax.average(merged[2][0], merged[1]), real)
