"""The gated delta layer, in one kernel. `specfleet_kernels.recurrent` gives the recurrence and the state's layout.

A task is one key head with its value heads, over all the spans of one sequence. A row of a tile is one vector, so sums
run down the lanes, and a tile stays in the L1 cache while a span's rows pass over it.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specfleet_kernels import recurrent
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    F32Ptr,
    I32Ptr,
    Vec,
    absolute,
    fma,
    load,
    maximum,
    ptr_add,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where,
)
from specfleet_kernels.cpu.vector_math import exp, log
from specfleet_kernels.interface import WIDTH_ALIGNMENT, AttentionMetadata
from specfleet_kernels.recurrent import (
    CONV_WIDTH,
    L2_NORM_EPS,
    LOG_ROWS,
    MAX_HEAD_DIM,
    RING_ROWS,
    STATE_BLOCK_SIZE,
    TILE_COLUMNS,
    GatedDeltaWeights,
    RecurrentState,
    StateLayout,
)

assert TILE_COLUMNS == LANES

# Where each of a task's buffers starts in its scratch memory.
QUERIES = 0  # [LOG_ROWS, head_dim]
VALUES = QUERIES + LOG_ROWS * MAX_HEAD_DIM  # the same shape; a row's output replaces its value
BETAS = VALUES + LOG_ROWS * MAX_HEAD_DIM  # [LOG_ROWS]
SPARE_TILE = BETAS + LOG_ROWS  # The last span works here, since its rows may be taken back.
SCRATCH_FLOATS = SPARE_TILE + MAX_HEAD_DIM * TILE_COLUMNS

_state_layout = jit(recurrent.state_layout)


class _State(NamedTuple):
    """One sequence's state in one layer."""

    layout: StateLayout
    pages: Any
    page_stride: int
    blocks_per_page: int
    first_block: int
    page_table: Any


class _Span(NamedTuple):
    first_row: int
    num_rows: int
    position: int  # of the first row


def gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    metadata: AttentionMetadata,
    state: RecurrentState,
    out: Tensor,
) -> KernelLaunch:
    layout = weights.layout
    num_spans = len(metadata.page_tables)
    return _gated_delta_kernel.bind(
        grid=num_spans * layout.num_key_heads,
        scratch_floats=SCRATCH_FLOATS,
        qkvz=qkvz,
        ba=ba,
        conv_weights=weights.conv,
        decay_weights=weights.decay,
        norm_weight=weights.norm,
        norm_eps=weights.norm_eps,
        out=out,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        query_start_loc=metadata.query_start_loc,
        page_tables=metadata.page_tables,
        table_stride=metadata.page_tables.stride(0),
        num_spans=num_spans,
        pages=state.pages,
        page_stride=state.pages.stride(0),
        blocks_per_page=state.pages.shape[1],
        first_block=state.first_block,
        num_key_heads=layout.num_key_heads,
        num_value_heads=layout.num_value_heads,
        head_dim=layout.head_dim,
    )


@CpuKernel
def _gated_delta_kernel(
    task: int,
    scratch: F32Ptr,
    qkvz: F32Ptr,
    ba: F32Ptr,
    conv_weights: F32Ptr,
    decay_weights: F32Ptr,
    norm_weight: F32Ptr,
    norm_eps: F32Ptr,
    out: BF16Ptr,
    prefix_lens: I32Ptr,
    tree_masks: I32Ptr,
    query_start_loc: I32Ptr,
    page_tables: I32Ptr,
    table_stride: int,
    num_spans: int,
    pages: F32Ptr,
    page_stride: int,
    blocks_per_page: int,
    first_block: int,
    num_key_heads: int,
    num_value_heads: int,
    head_dim: int,
) -> None:
    index, key_head = divmod(task, num_key_heads)
    batch = (prefix_lens, tree_masks, query_start_loc, page_tables, table_stride, num_spans)
    if query_start_loc[index] == query_start_loc[index + 1] or _continues_sequence(batch, index):
        return

    layout = _state_layout(num_key_heads, num_value_heads, head_dim)
    state = _State(layout, pages, page_stride, blocks_per_page, first_block, ptr_add(page_tables, index * table_stride))
    group_size = num_value_heads // num_key_heads
    value_heads = range(key_head * group_size, (key_head + 1) * group_size)
    log_position = _address(state, layout.positions + key_head)
    for value_head in value_heads:
        _replay(state, key_head, value_head, _span(batch, index).position, log_position[0])

    is_last = False
    while not is_last:
        span = _span(batch, index)
        index += 1
        is_last = not _continues_sequence(batch, index)
        log_position[0] = span.position
        _convolve(state, span, qkvz, conv_weights, key_head, ptr_add(scratch, QUERIES))
        _convolve(state, span, qkvz, conv_weights, num_key_heads + key_head, _logged_keys(state, key_head))
        for value_head in value_heads:
            _convolve(state, span, qkvz, conv_weights, 2 * num_key_heads + value_head, ptr_add(scratch, VALUES))
            _compute_gates(state, span, ba, decay_weights, value_head, ptr_add(scratch, BETAS))
            _run_span(state, span.num_rows, key_head, value_head, is_last, scratch)
            _store_gated_norm(layout, span, ptr_add(scratch, VALUES), qkvz, norm_weight, norm_eps[0], value_head, out)


@jit
def _span(batch: Any, index: int) -> _Span:
    prefix_lens, tree_masks, query_start_loc, _, _, _ = batch
    first_row: Any = np.int64(query_start_loc[index])
    position: Any = np.int64(prefix_lens[first_row])
    ancestors = tree_masks[first_row] >> 1  # In a chain, each earlier node is an ancestor.
    while ancestors:
        position += 1
        ancestors >>= 1
    return _Span(first_row, query_start_loc[index + 1] - first_row, position)


@jit
def _continues_sequence(batch: Any, index: int) -> bool:
    _, _, query_start_loc, page_tables, table_stride, num_spans = batch
    if index == 0 or index == num_spans or query_start_loc[index] == query_start_loc[index + 1]:
        return False
    earlier = _span(batch, index - 1)
    return (
        page_tables[index * table_stride] == page_tables[(index - 1) * table_stride]
        and earlier.position + earlier.num_rows == _span(batch, index).position
    )


@jit
def _address(state: _State, offset: int) -> F32Ptr:
    table_index, block = divmod(state.first_block + offset // STATE_BLOCK_SIZE, state.blocks_per_page)
    page_start = state.page_table[table_index] * state.page_stride
    return ptr_add(state.pages, page_start + block * STATE_BLOCK_SIZE + offset % STATE_BLOCK_SIZE)


@jit
def _logged_keys(state: _State, key_head: int) -> F32Ptr:
    return _address(state, state.layout.keys + key_head * LOG_ROWS * state.layout.head_dim)


@jit
def _logged_decays(state: _State, value_head: int) -> F32Ptr:
    return _address(state, state.layout.decays + value_head * LOG_ROWS)


@jit
def _tile_and_corrections(state: _State, value_head: int, first_column: int) -> tuple[F32Ptr, F32Ptr]:
    layout = state.layout
    column = value_head * layout.head_dim + first_column
    return _address(state, column * layout.head_dim), _address(state, layout.corrections + column * LOG_ROWS)


@jit
def _ring_row(state: _State, head: int, position: int) -> F32Ptr:
    layout = state.layout
    return _address(state, layout.conv_inputs + (head * RING_ROWS + position % RING_ROWS) * layout.head_dim)


@jit
def _replay(state: _State, key_head: int, value_head: int, position: int, log_position: float) -> None:
    """Brings a head's matrix up to `position`."""
    head_dim = state.layout.head_dim
    keys = _logged_keys(state, key_head)
    decays = _logged_decays(state, value_head)
    distance = position - log_position  # It may be anything in a pass that only warms up or is timed.
    num_kept = int(min(distance, LOG_ROWS)) if distance > 0 else 0

    for column in range(0, head_dim, TILE_COLUMNS):
        tile, corrections = _tile_and_corrections(state, value_head, column)
        if position == 0:
            for i in range(head_dim):
                store(tile, i * LANES, splat(0.0))
            continue
        for row in range(num_kept):
            key = ptr_add(keys, row * head_dim)
            correction = load(corrections, row * LANES)
            decay = splat(decays[row])
            for i in range(head_dim):
                _step(tile, i, decay, key, correction, tile)


@jit
def _step(tile: F32Ptr, i: int, decay: Vec, key: F32Ptr, correction: Vec, out: F32Ptr) -> Vec:
    """Updates row i of a tile. A replay and a first run both come here, and so give the same bits."""
    updated = fma(key[i], correction, load(tile, i * LANES) * decay)
    store(out, i * LANES, updated)
    return updated


@jit
def _convolve(state: _State, span: _Span, qkvz: F32Ptr, conv_weights: F32Ptr, head: int, out: F32Ptr) -> None:
    """Puts a head's inputs in the ring, and writes [rows, head_dim]. Queries and keys are scaled to length 1."""
    layout = state.layout
    head_dim = layout.head_dim
    row_width = (layout.num_conv_heads + layout.num_value_heads) * head_dim
    for index in range(span.num_rows):
        position = span.position + index
        inputs = ptr_add(qkvz, (span.first_row + index) * row_width + head * head_dim)
        newest = _ring_row(state, head, position)
        result = ptr_add(out, index * head_dim)
        for i in range(0, head_dim, LANES):
            store(newest, i, load(inputs, i))
            store(result, i, splat(0.0))

        for tap in range(max(CONV_WIDTH - 1 - position, 0), CONV_WIDTH):
            seen = _ring_row(state, head, position - CONV_WIDTH + 1 + tap)
            weights = ptr_add(conv_weights, (head * CONV_WIDTH + tap) * head_dim)
            for i in range(0, head_dim, LANES):
                store(result, i, fma(load(weights, i), load(seen, i), load(result, i)))

        for i in range(0, head_dim, LANES):
            store(result, i, load(result, i) * _sigmoid(load(result, i)))
        if head < 2 * layout.num_key_heads:
            inverse_length = 1 / np.sqrt(_sum_of_squares(result, head_dim) + L2_NORM_EPS)
            for i in range(0, head_dim, LANES):
                store(result, i, load(result, i) * inverse_length)


@jit
def _compute_gates(
    state: _State, span: _Span, ba: F32Ptr, decay_weights: F32Ptr, value_head: int, betas: F32Ptr
) -> None:
    """Writes each row's beta, and logs its decay."""
    half_width = jit_cdiv(state.layout.num_value_heads, WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT
    decays = _logged_decays(state, value_head)
    rate = decay_weights[2 * value_head]
    bias = decay_weights[2 * value_head + 1]
    for index in range(span.num_rows):
        b = ptr_add(ba, (span.first_row + index) * 2 * half_width + value_head)
        biased = splat(b[half_width]) + bias
        softplus = maximum(biased, 0.0) + log(exp(absolute(biased) * -1.0) + 1.0)
        decays[index] = reduce_max(exp(softplus * rate))  # Every lane holds the same number.
        betas[index] = reduce_max(_sigmoid(splat(b[0])))


@jit
def _run_span(state: _State, num_rows: int, key_head: int, value_head: int, is_last: bool, scratch: F32Ptr) -> None:
    """Makes a step for each row, logs its correction, and replaces its value with its output."""
    head_dim = state.layout.head_dim
    keys = _logged_keys(state, key_head)
    decays = _logged_decays(state, value_head)
    for column in range(0, head_dim, TILE_COLUMNS):
        tile, corrections = _tile_and_corrections(state, value_head, column)
        updated_tile = ptr_add(scratch, SPARE_TILE) if is_last else tile
        for row in range(num_rows):
            key = ptr_add(keys, row * head_dim)
            query = ptr_add(scratch, QUERIES + row * head_dim)
            value = ptr_add(scratch, VALUES + row * head_dim + column)
            decay = splat(decays[row])
            correction = (load(value, 0) - decay * _multiply(key, tile, head_dim)) * scratch[BETAS + row]
            store(corrections, row * LANES, correction)
            store(value, 0, _step_and_multiply(query, tile, decay, key, correction, head_dim, updated_tile))
            tile = updated_tile


@jit
def _multiply(vector: F32Ptr, tile: F32Ptr, head_dim: int) -> Vec:
    """Four sums take turns, since a multiply-add takes four cycles."""
    sum0 = sum1 = sum2 = sum3 = splat(0.0)
    for i in range(0, head_dim, 4):
        sum0 = fma(vector[i], load(tile, i * LANES), sum0)
        sum1 = fma(vector[i + 1], load(tile, (i + 1) * LANES), sum1)
        sum2 = fma(vector[i + 2], load(tile, (i + 2) * LANES), sum2)
        sum3 = fma(vector[i + 3], load(tile, (i + 3) * LANES), sum3)
    return (sum0 + sum1) + (sum2 + sum3)


@jit
def _step_and_multiply(
    query: F32Ptr, tile: F32Ptr, decay: Vec, key: F32Ptr, correction: Vec, head_dim: int, out: F32Ptr
) -> Vec:
    sum0 = sum1 = sum2 = sum3 = splat(0.0)
    for i in range(0, head_dim, 4):
        sum0 = fma(query[i], _step(tile, i, decay, key, correction, out), sum0)
        sum1 = fma(query[i + 1], _step(tile, i + 1, decay, key, correction, out), sum1)
        sum2 = fma(query[i + 2], _step(tile, i + 2, decay, key, correction, out), sum2)
        sum3 = fma(query[i + 3], _step(tile, i + 3, decay, key, correction, out), sum3)
    return (sum0 + sum1) + (sum2 + sum3)


@jit
def _store_gated_norm(
    layout: StateLayout, span: _Span, x: F32Ptr, qkvz: F32Ptr, weight: F32Ptr, eps: float, value_head: int, out: BF16Ptr
) -> None:
    head_dim = layout.head_dim
    heads_per_row = layout.num_conv_heads + layout.num_value_heads
    for index in range(span.num_rows):
        row = span.first_row + index
        values = ptr_add(x, index * head_dim)
        gates = ptr_add(qkvz, (row * heads_per_row + layout.num_conv_heads + value_head) * head_dim)
        result = ptr_add(out, (row * layout.num_value_heads + value_head) * head_dim)
        inverse_rms = 1 / np.sqrt(_sum_of_squares(values, head_dim) / head_dim + eps)
        for i in range(0, head_dim, LANES):
            gate = load(gates, i)
            store(result, i, load(values, i) * inverse_rms * load(weight, i) * (gate * _sigmoid(gate)))


@jit
def _sum_of_squares(x: F32Ptr, size: int) -> float:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    return reduce_sum(squares)


@jit
def _sigmoid(x: Vec) -> Vec:
    small = exp(absolute(x) * -1.0)
    return where(x > 0.0, 1.0, small) / (small + 1.0)
