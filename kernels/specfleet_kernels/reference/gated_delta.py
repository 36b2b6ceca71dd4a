"""The gated delta layer's convolution, recurrence and gated norm."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from specfleet_kernels.interface import AttentionMetadata
from specfleet_kernels.recurrent import (
    CONV_WIDTH,
    L2_NORM_EPS,
    LOG_ROWS,
    RING_ROWS,
    TILE_COLUMNS,
    GatedDeltaWeights,
    RecurrentState,
    StateLayout,
)


class GatedDeltaOps:
    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        """Every span is taken as a pass of its own, which replays the one before."""
        for rows, position, page_table in _spans(metadata):
            blocks = _state_blocks(state, page_table, weights.layout)
            floats = state.pages[blocks]
            sequence = _SequenceState(floats.view(-1), weights.layout)
            sequence.advance_to(position)

            matrices = sequence.matrices
            for index, row in enumerate(rows):
                query, key, value = _convolve(sequence, weights, qkvz[row], position + index)
                beta, decay = _gates(weights, ba[row])
                remembered = sequence.multiply(key, matrices)
                sequence.log(index, key, beta[:, None] * (value - decay[:, None] * remembered), decay)
                matrices = sequence.step(matrices, index)
                out[row] = _gated_norm(weights, sequence.multiply(query, matrices), qkvz[row]).flatten()
            state.pages[blocks] = floats


def host_copy_of_states(
    metadata: AttentionMetadata, state: RecurrentState, layout: StateLayout
) -> tuple[AttentionMetadata, RecurrentState]:
    """Copies each state that a pass uses into a page of its own, and gives the pass the tables of those pages."""
    page_tables, page_of_span = metadata.page_tables.cpu().unique(dim=0, return_inverse=True)
    pages = torch.stack([state.pages[_state_blocks(state, table, layout)].cpu() for table in page_tables])
    return replace(metadata, page_tables=page_of_span[:, None].int()), RecurrentState(pages, first_block=0)


def _state_blocks(state: RecurrentState, page_table: Tensor, layout: StateLayout) -> tuple[Tensor, Tensor]:
    """The index into `state.pages` of one sequence's blocks, in order."""
    blocks = torch.arange(layout.num_blocks, device=page_table.device) + state.first_block
    blocks_per_page = state.pages.shape[1]
    return page_table[blocks // blocks_per_page].long(), blocks % blocks_per_page


class _SequenceState:
    """Views of the parts that `StateLayout` describes."""

    def __init__(self, floats: Tensor, layout: StateLayout) -> None:
        num_value_heads = layout.num_value_heads
        head_dim = layout.head_dim
        self._group_size = num_value_heads // layout.num_key_heads
        self.matrices = floats[: layout.keys].view(num_value_heads, -1, head_dim, TILE_COLUMNS)
        self._keys = floats[layout.keys : layout.corrections].view(-1, LOG_ROWS, head_dim)
        corrections = floats[layout.corrections : layout.conv_inputs]
        self._corrections = corrections.view(num_value_heads, -1, LOG_ROWS, TILE_COLUMNS)
        self.conv_inputs = floats[layout.conv_inputs : layout.decays].view(-1, RING_ROWS, head_dim)
        self._decays = floats[layout.decays : layout.positions].view(-1, LOG_ROWS)
        self._positions = floats[layout.positions : layout.size]

    def advance_to(self, position: int) -> None:
        if position == 0:
            self.matrices.zero_()
        else:
            num_kept = (position - self._positions[0]).nan_to_num().clamp(0, LOG_ROWS)
            for index in range(int(num_kept)):
                self.matrices.copy_(self.step(self.matrices, index))
        self._positions.fill_(position)

    def log(self, index: int, key: Tensor, correction: Tensor, decay: Tensor) -> None:
        self._keys[:, index] = key
        self._corrections[:, :, index] = correction.unflatten(1, (-1, TILE_COLUMNS))
        self._decays[:, index] = decay

    def step(self, matrices: Tensor, index: int) -> Tensor:
        """The matrices after this row of the log."""
        decayed = self._decays[:, index, None, None, None] * matrices
        return decayed + self._along_tiles(self._keys[:, index]) * self._corrections[:, :, index, None]

    def multiply(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each key head's vector times its value heads' matrices, as [num_value_heads, head_dim]."""
        return (self._along_tiles(vectors) * matrices).sum(2).flatten(1)

    def _along_tiles(self, vectors: Tensor) -> Tensor:
        return vectors.repeat_interleave(self._group_size, 0)[:, None, :, None]


def _spans(metadata: AttentionMetadata) -> Iterator[tuple[range, int, Tensor]]:
    """The rows, first position and page table of each span that has rows."""
    for (start, end), page_table in zip(pairwise(metadata.query_start_loc.tolist()), metadata.page_tables, strict=True):
        if start < end:
            position = int(metadata.prefix_lens[start]) + int(metadata.tree_masks[start]).bit_count() - 1
            yield range(start, end), position, page_table


def _convolve(
    sequence: _SequenceState, weights: GatedDeltaWeights, qkvz: Tensor, position: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A row's queries and keys, of length 1, and its values."""
    layout = weights.layout
    sequence.conv_inputs[:, position % RING_ROWS] = qkvz[: layout.num_conv_heads]
    total = torch.zeros(layout.num_conv_heads, layout.head_dim)
    for tap, seen in enumerate(range(position - CONV_WIDTH + 1, position + 1)):
        if seen >= 0:
            total += weights.conv[:, tap] * sequence.conv_inputs[:, seen % RING_ROWS]

    def unit_length(x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().sum(1, keepdim=True) + L2_NORM_EPS)

    query, key, value = functional.silu(total).tensor_split([layout.num_key_heads, 2 * layout.num_key_heads])
    return unit_length(query), unit_length(key), value


def _gates(weights: GatedDeltaWeights, ba: Tensor) -> tuple[Tensor, Tensor]:
    """A row's beta and decay for each value head."""
    b, a = ba[:, : weights.layout.num_value_heads]
    rate, bias = weights.decay.unbind(1)
    return b.sigmoid(), torch.exp(rate * functional.softplus(a + bias))


def _gated_norm(weights: GatedDeltaWeights, x: Tensor, qkvz: Tensor) -> Tensor:
    inverse_rms = torch.rsqrt(x.square().mean(1, keepdim=True) + weights.norm_eps)
    return x * inverse_rms * weights.norm * functional.silu(qkvz[weights.layout.num_conv_heads :])
