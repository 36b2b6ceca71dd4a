"""The RMS norms of queries and keys, which the rotary step applies."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm, ProjectionNorm
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import padded_head_dim
from specfleet_runtime.loading.weight_spec import TensorSplit

GATHER_ALIGNMENT = 16  # floats, since the CPU gathers whole vectors


@dataclass(frozen=True)
class QKNormConfig:
    eps: float
    weights: Literal["plain", "zero_centered", "none"] = "plain"  # A zero-centred norm multiplies by 1 + weight.
    whole_projection: bool = False  # If so, one norm covers all the queries and one all the keys, and not each head.
    includes_values: bool = False  # If so, each value has a norm too, without weights.


class ProjectionSquareSums:
    """Supplies a `ProjectionNorm`, whose heads may lie on several tensor ranks.

    The QKV product fills a `DeferredNorm`, of which only the sums of squares are used. Every rank then gathers all the
    ranks' sums, and the rotary step adds them in one order.
    """

    def __init__(
        self, loader: WeightLoader, buffers: SharedBuffers, num_heads: int, num_kv_heads: int, head_dim: int, width: int
    ) -> None:
        """`width` is that of this rank's QKV product."""
        self._kernels = loader.kernels
        self._shard = loader.config.shard
        self._ones = torch.ones(width, device=self._kernels.device)
        self._weighted = buffers.get("qkv weighted", width, dtype=torch.bfloat16)
        self._square_sums = buffers.get("qkv square sums", width // WIDTH_ALIGNMENT)

        tp_size = self._shard.tp_size
        splits = [TensorSplit(tp_rank, tp_size) for tp_rank in range(tp_size)]
        local_heads = [split.local_heads(num_heads, num_kv_heads) for split in splits]
        blocks_per_head = padded_head_dim(head_dim) // WIDTH_ALIGNMENT
        if tp_size == 1:
            all_sums = self._square_sums
        else:
            max_blocks = max(len(heads) + len(kv_heads) for heads, kv_heads in local_heads) * blocks_per_head
            num_sent = cdiv(max_blocks, GATHER_ALIGNMENT) * GATHER_ALIGNMENT
            self._sent = buffers.get("sent square sums", num_sent)
            self._gathered = buffers.get("gathered square sums", tp_size, num_sent)
            all_sums = self._gathered.flatten(1)

        block_weights = torch.zeros(2, tp_size, all_sums.shape[1] // tp_size)
        for tp_rank, (heads, kv_heads) in enumerate(local_heads):
            queries_end = len(heads) * blocks_per_head
            keys_end = queries_end + len(kv_heads) * blocks_per_head
            block_weights[0, tp_rank, :queries_end] = 1 / (num_heads * head_dim)
            is_copy = tp_rank > 0 and kv_heads == local_heads[tp_rank - 1][1]  # Several ranks may hold one KV head.
            block_weights[1, tp_rank, queries_end:keys_end] = 0 if is_copy else 1 / (num_kv_heads * head_dim)
        self.projection_norm = ProjectionNorm(all_sums, block_weights.flatten(1).to(self._kernels.device))

    def to_fill(self, num_tokens: int) -> DeferredNorm:
        return DeferredNorm(self._ones, 0.0, self._weighted[:num_tokens], self._square_sums[:num_tokens])

    def gather(self, num_tokens: int) -> None:
        if self._shard.tp_size == 1:
            return
        # Ranks may hold different numbers of heads, so each copies its sums into a buffer of one size.
        num_blocks = min(self._sent.shape[1], self._square_sums.shape[1])
        sent: Tensor = self._sent[:num_tokens]
        self._kernels.run_torch_op(lambda: sent[:, :num_blocks].copy_(self._square_sums[:num_tokens, :num_blocks]))
        self._shard.require_communicator().gather(sent, self._gathered[:num_tokens])
