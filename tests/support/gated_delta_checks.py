"""What every back end's `gated_delta` must do. Subclass `GatedDeltaChecks` in a module with a `kernels` fixture."""

from typing import NamedTuple

import pytest
import torch

from kernel_checks import BF16, REFERENCE, ints, normal
from specfleet_kernels.interface import MAX_SPAN_ROWS, WIDTH_ALIGNMENT, AttentionMetadata
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.recurrent import (
    CONV_WIDTH,
    STATE_BLOCK_SIZE,
    GatedDeltaWeights,
    RecurrentState,
    state_layout,
)

BLOCKS_PER_PAGE = 3
FIRST_BLOCK = 2
NUM_SEQS = 2


class Rows(NamedTuple):
    """Consecutive tokens of one sequence in a pass."""

    seq: int
    start: int
    end: int
    num_wrong: int = 0  # If given, the rows are a chain that goes on with this many draft tokens, which are rejected.
    span_len: int = MAX_SPAN_ROWS


class Layer:
    """Random weights, and scattered pages that begin as NaN. A token's inputs depend on its sequence and position."""

    def __init__(self, kernels, num_key_heads=1, num_value_heads=1, head_dim=64):
        self.kernels = kernels
        device = kernels.device
        layout = state_layout(num_key_heads, num_value_heads, head_dim)
        self.weights = GatedDeltaWeights(
            layout,
            conv=normal(layout.num_conv_heads, CONV_WIDTH, head_dim, seed=1).to(device),
            decay=(normal(num_value_heads, 2, seed=2).abs() * -0.1).to(device),
            norm=normal(head_dim, seed=3).to(device),
            norm_eps=0.01,
        )
        num_pages = NUM_SEQS * cdiv(FIRST_BLOCK + layout.num_blocks, BLOCKS_PER_PAGE)
        self.page_tables = torch.randperm(num_pages, generator=torch.Generator().manual_seed(0)).view(NUM_SEQS, -1)
        self.pool = torch.full((num_pages, BLOCKS_PER_PAGE * STATE_BLOCK_SIZE + 64), torch.nan, device=device)
        self.state = RecurrentState(self.pool[:, 64:].unflatten(1, (-1, STATE_BLOCK_SIZE)), FIRST_BLOCK)

    def inputs(self, seed):
        layout = self.weights.layout
        qkvz = normal(layout.num_conv_heads + layout.num_value_heads, layout.head_dim, seed=seed)
        return qkvz, normal(2, WIDTH_ALIGNMENT, seed=seed + 1)

    def run(self, *batch, pads=True):
        """One pass, with a row and a span of padding. Returns the outputs of real tokens, by sequence and position."""
        tokens, prefix_lens, tree_masks, starts, tables = [], [], [], [], []
        for seq, start, end, num_wrong, span_len in batch:
            num_rows = end - start + num_wrong
            starts += range(len(tokens), len(tokens) + num_rows, span_len)
            tables += [self.page_tables[seq].tolist()] * (len(starts) - len(tables))
            tokens += [(seq, position) for position in range(start, end)] + [None] * num_wrong
            prefix_lens += [start] * num_rows if num_wrong else range(start, end)
            tree_masks += [(2 << node) - 1 for node in range(num_rows)] if num_wrong else [1] * num_rows

        kernels = self.kernels
        metadata = AttentionMetadata(
            prefix_lens=ints(kernels, [*prefix_lens, prefix_lens[-1] + 1]),
            tree_masks=ints(kernels, [*tree_masks, 0]),
            slot_mapping=ints(kernels, [0] * (len(tokens) + 1)),
            query_start_loc=ints(kernels, [*starts, len(tokens), len(tokens)]),
            page_tables=ints(kernels, [*tables, tables[-1]]),
        )
        seeds = [1000 * token[0] + 2 * token[1] if token else 9999 for token in [*tokens, None]]
        qkvz, ba = (torch.stack(rows).to(kernels.device) for rows in zip(*map(self.inputs, seeds), strict=True))
        if not pads:
            qkvz, ba = qkvz[:-1], ba[:-1]
        layout = self.weights.layout
        out = qkvz.new_full((len(qkvz), layout.num_value_heads * layout.head_dim), torch.nan, dtype=torch.bfloat16)
        kernels.gated_delta(qkvz, ba, self.weights, metadata, self.state, out)
        return {token: row for token, row in zip(tokens, out.cpu(), strict=False) if token}

    def run_all(self, *batches):
        return {token: row for batch in batches for token, row in self.run(*batch).items()}


class GatedDeltaChecks:
    @pytest.mark.parametrize(("sizes", "prompt_len"), [((1, 1, 64), 18), ((2, 4, 64), 2), ((1, 1, 128), 2)])
    def test_gated_delta_agrees_with_the_reference(self, kernels, sizes, prompt_len):
        batches = [Rows(0, 0, prompt_len)], [Rows(0, prompt_len, prompt_len + 1)]
        expected = Layer(REFERENCE, *sizes).run_all(*batches)
        torch.testing.assert_close(Layer(kernels, *sizes).run_all(*batches), expected, **BF16)

    def test_a_gated_delta_row_has_the_same_bits_in_any_chunk_batch_or_chain(self, kernels):
        expected = Layer(kernels).run(Rows(0, 0, 23), Rows(1, 0, 6))
        actual = Layer(kernels).run_all(
            [Rows(1, 0, 2), Rows(0, 0, 2)],
            [Rows(0, 2, 4, num_wrong=MAX_SPAN_ROWS - 2)],  # This fills the log and the ring.
            [Rows(0, 4, 5, num_wrong=1), Rows(1, 2, 5, span_len=1)],
            [Rows(1, 5, 6)],
            [Rows(1, 5, 6), Rows(0, 5, 22)],  # A pass of one span can be repeated.
            [Rows(0, 22, 23)],
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_gated_delta_writes_only_its_own_blocks(self, kernels):
        layer = Layer(kernels)
        layer.run(Rows(1, 0, 2))
        blocks = layer.state.pages.cpu()[layer.page_tables[1]].flatten(0, 1)
        own_blocks = blocks[FIRST_BLOCK : FIRST_BLOCK + layer.weights.layout.num_blocks]
        assert layer.pool.isfinite().sum() == own_blocks.isfinite().sum() > 0
