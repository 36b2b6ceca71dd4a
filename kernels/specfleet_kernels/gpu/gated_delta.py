"""The gated delta layer, in three kernels. `specfleet_kernels.recurrent` gives the recurrence and the state's layout.

1. The convolution and the gates have a program for each head and span. They only read the state.
2. The recurrence has a program for each tile and sequence, which keeps the tile in its registers for the whole pass.
3. The gated norm has a program for each head and span. It also logs what several programs of the first two kernels
   read, and so none of them may overwrite.

A program is one warp, and takes its rows one at a time in a single loop. So a row's sums have one order in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels import recurrent
from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import popcount, to_bfloat16
from specfleet_kernels.interface import AttentionMetadata, ScratchMemoryError
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState

LOG_ROWS = tl.constexpr(recurrent.LOG_ROWS)
BLOCK_SIZE = tl.constexpr(recurrent.STATE_BLOCK_SIZE)
CONV_WIDTH = tl.constexpr(recurrent.CONV_WIDTH)
RING_ROWS = tl.constexpr(recurrent.RING_ROWS)
TILE_COLUMNS = tl.constexpr(recurrent.TILE_COLUMNS)
L2_NORM_EPS = tl.constexpr(recurrent.L2_NORM_EPS)
SPANS_PER_SEARCH = tl.constexpr(32)  # that are looked at together, to find where a sequence ends

_UNSPECIALIZED = [
    "prefix_lens",
    "tree_masks",
    "query_start_loc",
    "page_tables",
    "table_stride",
    "page_stride",
    "blocks_per_page",
    "first_block",
]


def gated_delta(
    launcher: TritonLauncher,
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    metadata: AttentionMetadata,
    state: RecurrentState,
    out: Tensor,
) -> None:
    layout = weights.layout
    num_spans = len(metadata.page_tables)
    mixed, gates = _scratch_buffers(launcher, len(qkvz), layout)
    common = {
        "mixed": mixed,
        "gates": gates,
        "prefix_lens": metadata.prefix_lens,
        "tree_masks": metadata.tree_masks,
        "query_start_loc": metadata.query_start_loc,
        "page_tables": metadata.page_tables,
        "table_stride": metadata.page_tables.stride(0),
        "pages": state.pages,
        "page_stride": state.pages.stride(0),
        "blocks_per_page": state.pages.shape[1],
        "first_block": state.first_block,
        "LAYOUT": layout,
        "num_warps": 1,
    }
    head_grid = (layout.num_conv_heads, num_spans)
    tile_grid = (layout.num_value_heads * layout.head_dim // recurrent.TILE_COLUMNS, num_spans)
    launcher(
        _convolve_kernel,
        head_grid,
        qkvz=qkvz,
        ba=ba,
        conv_weights=weights.conv,
        decay_weights=weights.decay,
        BA_WIDTH=ba.shape[2],
        **common,
    )
    launcher(_delta_rule_kernel, tile_grid, **common)
    launcher(
        _norm_and_log_kernel, head_grid, qkvz=qkvz, norm_weight=weights.norm, eps=weights.norm_eps, out=out, **common
    )


def _scratch_buffers(launcher: TritonLauncher, num_rows: int, layout: recurrent.StateLayout) -> tuple[Tensor, Tensor]:
    """The convolution's results, [rows, conv heads, head_dim], and each beta and decay, [rows, value heads, 2]."""
    mixed_width = layout.num_conv_heads * layout.head_dim
    max_num_rows = len(launcher.scratch) // (mixed_width + 2 * layout.num_value_heads)
    if num_rows > max_num_rows:
        raise ScratchMemoryError(f"{num_rows} rows of a gated delta layer, but only {max_num_rows}")
    mixed, gates = torch.tensor_split(launcher.scratch, [num_rows * mixed_width])
    return mixed, gates


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _convolve_kernel(
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv_weights: tl.tensor,
    decay_weights: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    query_start_loc: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    blocks_per_page: tl.tensor,
    first_block: tl.tensor,
    BA_WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    head = tl.program_id(0)
    span = tl.program_id(1)
    batch = (prefix_lens, tree_masks, query_start_loc, page_tables, table_stride)
    state = (pages, page_stride, blocks_per_page, first_block, page_tables + span * table_stride)
    start, end, position = _span(batch, span)
    if start == end:
        return

    elements = tl.arange(0, LAYOUT.head_dim)
    weights = conv_weights + head * CONV_WIDTH * LAYOUT.head_dim + elements
    num_earlier_rows = _num_earlier_rows(batch, span)
    window = ()  # the inputs of the tokens before this row, oldest first
    taps = ()
    for tap in tl.static_range(CONV_WIDTH):
        taps += (tl.load(weights + tap * LAYOUT.head_dim),)  # type: ignore[assignment]
    for back in tl.static_range(CONV_WIDTH - 1, 0, -1):
        if back <= num_earlier_rows:
            earlier = _input_row(qkvz, start - back, head, LAYOUT)
        else:
            earlier = _ring_row(state, head, position - back, LAYOUT)
        window += (tl.where(position >= back, tl.load(earlier + elements), 0.0),)  # type: ignore[assignment]

    for row in range(start, end):
        newest = tl.load(_input_row(qkvz, row, head, LAYOUT) + elements)
        total = taps[CONV_WIDTH - 1] * newest
        for tap in tl.static_range(CONV_WIDTH - 1):
            total = tl.fma(taps[tap], window[tap], total)
        # Triton cannot unpack a tuple into another.
        window = window[1:] + (newest,)  # type: ignore[assignment]  # noqa: RUF005
        result = total * tl.sigmoid(total)
        if head < 2 * LAYOUT.num_key_heads:
            result *= tl.rsqrt(tl.sum(result * result) + L2_NORM_EPS)
        tl.store(_mixed_row(mixed, row, head, LAYOUT) + elements, result)

    value_head = head - 2 * LAYOUT.num_key_heads
    if value_head >= 0:
        _store_gates(ba, decay_weights, gates, start, end, value_head, BA_WIDTH, LAYOUT)


@triton.jit
def _store_gates(
    ba: tl.tensor,
    decay_weights: tl.tensor,
    gates: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    value_head: tl.tensor,
    BA_WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    rows = start + tl.arange(0, LOG_ROWS)
    b = tl.load(ba + rows * 2 * BA_WIDTH + value_head, mask=rows < end, other=0.0)
    a = tl.load(ba + (rows * 2 + 1) * BA_WIDTH + value_head, mask=rows < end, other=0.0)
    rate = tl.load(decay_weights + 2 * value_head)
    biased = a + tl.load(decay_weights + 2 * value_head + 1)
    softplus = tl.maximum(biased, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(biased)))
    betas = _gates_of(gates, rows, value_head, LAYOUT)
    tl.store(betas, tl.sigmoid(b), mask=rows < end)
    tl.store(betas + 1, tl.exp(rate * softplus), mask=rows < end)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _delta_rule_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    query_start_loc: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    blocks_per_page: tl.tensor,
    first_block: tl.tensor,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Replaces each value in `mixed` with the head's output."""
    pdl_wait_and_trigger(ARCH)
    span = tl.program_id(1)
    batch = (prefix_lens, tree_masks, query_start_loc, page_tables, table_stride)
    state = (pages, page_stride, blocks_per_page, first_block, page_tables + span * table_stride)
    start, end, position = _span(batch, span)
    if (start == end) | _continues_sequence(batch, span):
        return
    last_span_start, end, _ = _span(batch, _last_span_of_sequence(batch, span))

    first_column = tl.program_id(0) * TILE_COLUMNS  # among those of all the value heads
    value_head = first_column // LAYOUT.head_dim
    key_head = value_head // (LAYOUT.num_value_heads // LAYOUT.num_key_heads)
    # Vectors are loaded with one axis. With two, Triton would give the tile their layout, and shuffle six times more.
    elements = tl.arange(0, LAYOUT.head_dim)
    columns = tl.arange(0, TILE_COLUMNS)
    stored_tile = _address(state, first_column * LAYOUT.head_dim) + elements[:, None] * TILE_COLUMNS + columns
    corrections = _address(state, LAYOUT.corrections + first_column * LOG_ROWS) + columns
    tile = tl.where(position > 0, tl.load(stored_tile), 0.0)
    tile = _replay(tile, state, corrections, key_head, value_head, position, LAYOUT)
    tl.debug_barrier()  # The log's corrections are about to be overwritten.

    queries = _mixed_row(mixed, 0, key_head, LAYOUT) + elements
    keys = queries + LAYOUT.num_key_heads * LAYOUT.head_dim
    values = _mixed_row(mixed, 0, 2 * LAYOUT.num_key_heads, LAYOUT) + first_column + columns
    sources = (queries, keys, values, _gates_of(gates, 0, value_head, LAYOUT))
    inputs = _load_step_inputs(sources, start, LAYOUT)
    for row in range(start, end):
        query, key, value, beta, decay = inputs
        # The next row's inputs arrive while this one is computed.
        inputs = _load_step_inputs(sources, tl.minimum(row + 1, end - 1), LAYOUT)
        if row == last_span_start:
            tl.store(stored_tile, tile)
        correction = beta * (value - decay * tl.sum(key[:, None] * tile, 0))
        tile = _step(tile, decay, key, correction)
        if row >= last_span_start:
            tl.store(corrections + (row - last_span_start) * TILE_COLUMNS, correction)
        tl.store(values + row * (LAYOUT.num_conv_heads * LAYOUT.head_dim), tl.sum(query[:, None] * tile, 0))


@triton.jit
def _step(tile: tl.tensor, decay: tl.tensor, key: tl.tensor, correction: tl.tensor) -> tl.tensor:
    """A replay and a first run both come here. It has no sum across elements, so their layouts cannot matter."""
    return tl.fma(key[:, None], correction[None, :], decay * tile)


@triton.jit
def _replay(
    tile: tl.tensor,
    state: tl.tuple,
    corrections: tl.tensor,
    key_head: tl.tensor,
    value_head: tl.tensor,
    position: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Brings a tile up to `position`."""
    keys = _logged_keys(state, key_head, LAYOUT) + tl.arange(0, LAYOUT.head_dim)
    decays = _address(state, LAYOUT.decays + value_head * LOG_ROWS)
    # The distance may be anything in a pass that only warms up or is timed.
    distance = position - tl.load(_address(state, LAYOUT.positions + key_head), mask=position > 0, other=0.0)
    num_kept = tl.where(distance > 0, tl.minimum(distance, LOG_ROWS), 0.0).to(tl.int32)
    for row in range(num_kept):
        key = tl.load(keys + row * LAYOUT.head_dim)
        tile = _step(tile, tl.load(decays + row), key, tl.load(corrections + row * TILE_COLUMNS))
    return tile


@triton.jit
def _load_step_inputs(sources: tl.tuple, row: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    queries, keys, values, gates = sources
    offset = row * (LAYOUT.num_conv_heads * LAYOUT.head_dim)
    beta = gates + row * (2 * LAYOUT.num_value_heads)
    return tl.load(queries + offset), tl.load(keys + offset), tl.load(values + offset), tl.load(beta), tl.load(beta + 1)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _norm_and_log_kernel(
    qkvz: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    query_start_loc: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    blocks_per_page: tl.tensor,
    first_block: tl.tensor,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    head = tl.program_id(0)
    span = tl.program_id(1)
    batch = (prefix_lens, tree_masks, query_start_loc, page_tables, table_stride)
    state = (pages, page_stride, blocks_per_page, first_block, page_tables + span * table_stride)
    start, end, position = _span(batch, span)
    if start == end:
        return

    elements = tl.arange(0, LAYOUT.head_dim)
    key_head = head - LAYOUT.num_key_heads
    value_head = key_head - LAYOUT.num_key_heads
    if value_head >= 0:
        weight = tl.load(norm_weight + elements)
        for row in range(start, end):
            x = tl.load(_mixed_row(mixed, row, head, LAYOUT) + elements)
            gate = tl.load(_input_row(qkvz, row, LAYOUT.num_conv_heads + value_head, LAYOUT) + elements)
            normed = x * tl.rsqrt(tl.sum(x * x) / LAYOUT.head_dim + eps) * weight
            result = out + (row * LAYOUT.num_value_heads + value_head) * LAYOUT.head_dim + elements
            tl.store(result, to_bfloat16(normed * (gate * tl.sigmoid(gate))))
    if _continues_sequence(batch, span + 1):
        return

    # The ring already has the tokens before the span, unless they too belong to this pass.
    for row in range(start - _num_earlier_rows(batch, span), end):
        inputs = tl.load(_input_row(qkvz, row, head, LAYOUT) + elements)
        tl.store(_ring_row(state, head, position + row - start, LAYOUT) + elements, inputs)
    indices = tl.arange(0, LOG_ROWS)
    is_row = start + indices < end
    if value_head >= 0:
        decays = tl.load(_gates_of(gates, start + indices, value_head, LAYOUT) + 1, mask=is_row)
        tl.store(_address(state, LAYOUT.decays + value_head * LOG_ROWS) + indices, decays, mask=is_row)
    elif key_head >= 0:
        keys = tl.load(_mixed_row(mixed, start + indices, head, LAYOUT)[:, None] + elements, mask=is_row[:, None])
        logged_keys = _logged_keys(state, key_head, LAYOUT) + indices[:, None] * LAYOUT.head_dim + elements
        tl.store(logged_keys, keys, mask=is_row[:, None])
        tl.store(_address(state, LAYOUT.positions + key_head), position.to(tl.float32))


@triton.jit
def _span(batch: tl.tuple, span: tl.tensor) -> tl.tuple:
    """The first row, end and first position of one span or several. One that lies outside the batch is empty."""
    prefix_lens, tree_masks, query_start_loc, _, _ = batch
    exists = (span >= 0) & (span < tl.num_programs(1))
    start = tl.load(query_start_loc + span, mask=exists, other=0)
    end = tl.load(query_start_loc + span + 1, mask=exists, other=0)
    prefix_len = tl.load(prefix_lens + start, mask=start < end, other=0)
    return start, end, prefix_len + popcount(tl.load(tree_masks + start, mask=start < end, other=1)) - 1


@triton.jit
def _continues_sequence(batch: tl.tuple, span: tl.tensor) -> tl.tensor:
    _, _, _, page_tables, table_stride = batch
    start, end, position = _span(batch, span)
    earlier_start, earlier_end, earlier_position = _span(batch, span - 1)
    follows = (start < end) & (earlier_start < earlier_end) & (position - start == earlier_position - earlier_start)
    page = tl.load(page_tables + span * table_stride, mask=follows, other=0)
    return follows & (page == tl.load(page_tables + (span - 1) * table_stride, mask=follows, other=0))


@triton.jit
def _num_earlier_rows(batch: tl.tuple, span: tl.tensor) -> tl.tensor:
    """How many of the tokens that the convolution sees before a span are rows of this pass."""
    start, _, _ = _span(batch, span)
    num_rows = 0
    while (num_rows < CONV_WIDTH - 1) & _continues_sequence(batch, span):
        span -= 1
        num_rows = start - _span(batch, span)[0]
    return tl.minimum(num_rows, CONV_WIDTH - 1)


@triton.jit
def _last_span_of_sequence(batch: tl.tuple, span: tl.tensor) -> tl.tensor:
    steps = tl.arange(0, SPANS_PER_SEARCH)
    while _continues_sequence(batch, span + 1):
        span += tl.min(tl.where(_continues_sequence(batch, span + 1 + steps), SPANS_PER_SEARCH, steps))
    return span


@triton.jit
def _address(state: tl.tuple, offset: tl.tensor) -> tl.tensor:
    pages, page_stride, blocks_per_page, first_block, page_table = state
    block = first_block + offset // BLOCK_SIZE
    page = tl.load(page_table + block // blocks_per_page).to(tl.int64)
    page_start = tl.multiple_of(page * page_stride, 4)  # This lets a thread move 16 bytes at once.
    return pages + page_start + (block % blocks_per_page * BLOCK_SIZE + offset % BLOCK_SIZE)


@triton.jit
def _ring_row(state: tl.tuple, head: tl.tensor, position: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    ring_row = head * RING_ROWS + (position + RING_ROWS) % RING_ROWS  # A position may be slightly negative.
    return _address(state, LAYOUT.conv_inputs + ring_row * LAYOUT.head_dim)


@triton.jit
def _logged_keys(state: tl.tuple, key_head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return _address(state, LAYOUT.keys + key_head * LOG_ROWS * LAYOUT.head_dim)


@triton.jit
def _input_row(qkvz: tl.tensor, row: tl.tensor, head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return qkvz + (row * (LAYOUT.num_conv_heads + LAYOUT.num_value_heads) + head) * LAYOUT.head_dim


@triton.jit
def _mixed_row(mixed: tl.tensor, row: tl.tensor, head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return mixed + (row * LAYOUT.num_conv_heads + head) * LAYOUT.head_dim


@triton.jit
def _gates_of(gates: tl.tensor, row: tl.tensor, value_head: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return gates + (row * LAYOUT.num_value_heads + value_head) * 2
