"""The arguments of `Kernels.gated_delta`, and the layout of a sequence's state, which all back ends share.

Each value head has a matrix S, [key element, value element]. With q, k and v from a short causal convolution, a token
makes one step of the gated delta rule:

    correction = beta * (v - decay * (k @ S))
    S = decay * S + outer(k, correction)
    output = q @ S

A step cannot be undone, and a pass does not know which of its draft tokens will be accepted. So the state keeps the
matrices as they were *before* the sequence's last span, and a log of that span's decays, keys and corrections. The next
pass sees from its own first position how many of those rows were kept, and replays the second line above for them.
Nothing has to be committed, and the matrices are read and written once in a pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from specfleet_kernels.math_utils import cdiv

STATE_BLOCK_SIZE = 2048  # floats in a block, the unit in which state is dealt to pages
MAX_HEAD_DIM = 128
LOG_ROWS = 16  # The log holds one span, so this is at least `interface.MAX_SPAN_ROWS`.
CONV_WIDTH = 4  # tokens that the convolution sees, with the current one
# The convolution's inputs lie in a ring, by position. It holds a span and the tokens that its first row sees.
RING_ROWS = LOG_ROWS + CONV_WIDTH - 1
# A matrix's columns do not depend on each other, so it is cut into tiles of this many. A tile fits in one block.
TILE_COLUMNS = 16
L2_NORM_EPS = 1e-6


class StateLayout(NamedTuple):
    """A layer's sizes on one rank, and where each part of a sequence's state starts, in floats.

    The matrices come first, as [value head, tile, head_dim, TILE_COLUMNS]. The parts are in an order that keeps a tile,
    its corrections, a head's keys and a row of the ring each within one block.
    """

    num_key_heads: int
    num_value_heads: int  # Consecutive value heads share a query and a key head.
    head_dim: int  # 64 or 128
    num_conv_heads: int  # the query heads, then the key heads, then the value heads
    keys: int  # [key head, LOG_ROWS, head_dim]
    corrections: int  # [value head, tile, LOG_ROWS, TILE_COLUMNS]
    conv_inputs: int  # [conv head, RING_ROWS, head_dim]
    decays: int  # [value head, LOG_ROWS]
    positions: int  # [key head], that of the log's first row, as a float
    size: int

    @property
    def num_blocks(self) -> int:
        return cdiv(self.size, STATE_BLOCK_SIZE)


def state_layout(num_key_heads: int, num_value_heads: int, head_dim: int) -> StateLayout:
    num_conv_heads = 2 * num_key_heads + num_value_heads
    keys = num_value_heads * head_dim * head_dim
    corrections = keys + num_key_heads * LOG_ROWS * head_dim
    conv_inputs = corrections + num_value_heads * LOG_ROWS * head_dim
    decays = conv_inputs + num_conv_heads * RING_ROWS * head_dim
    positions = decays + num_value_heads * LOG_ROWS
    size = positions + num_key_heads
    return StateLayout(
        num_key_heads,
        num_value_heads,
        head_dim,
        num_conv_heads,
        keys,
        corrections,
        conv_inputs,
        decays,
        positions,
        size,
    )


@dataclass(frozen=True)
class RecurrentState:
    """Where one layer's state lies. A sequence's page table strings its pages into one run of blocks.

    A sequence that starts at position 0 reads nothing that it has not written.
    """

    pages: Tensor  # float32 [num_pages, blocks_per_page, STATE_BLOCK_SIZE]; the pages need not be adjacent
    first_block: int  # of this layer, in that run


@dataclass(frozen=True)
class GatedDeltaWeights:
    """All are float32."""

    layout: StateLayout
    conv: Tensor  # [num_conv_heads, CONV_WIDTH, head_dim], the oldest token's first. SiLU follows the convolution.
    # [num_value_heads, 2]: a rate, which is negative, and a bias. A row's decay is exp(rate * softplus(a + bias)).
    decay: Tensor
    norm: Tensor  # [head_dim], the weight of the RMS norm over each head's output
    norm_eps: float
