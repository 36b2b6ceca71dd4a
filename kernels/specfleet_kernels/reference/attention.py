"""The rotary step and paged attention."""

from itertools import pairwise

import torch
from torch import Tensor

from specfleet_kernels.interface import (
    KV_SCALE_BLOCK,
    PAGE_SIZE,
    AttentionMetadata,
    KVCache,
    QKVTransform,
    SharedKeyOffset,
)
from specfleet_kernels.reference.kv_cache import read_cache, write_cache


class AttentionOps:
    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        num_kv_heads = cache.keys.shape[2]
        shared = transform.shared_key_offset
        for row, tree_mask in enumerate(metadata.tree_masks.tolist()):
            if not tree_mask:
                continue
            position = int(metadata.prefix_lens[row]) + tree_mask.bit_count() - 1
            cos_sin = transform.cos_sin_cache[position]
            heads = apply_bias_and_norm(qkv[row], transform)
            queries, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads])
            queries = apply_rope(queries, cos_sin)
            keys = apply_rope(keys, cos_sin)

            if shared is not None:
                # Attention adds the offset back from bfloat16 cosines and sines, so the same ones must remove it.
                keys = keys - apply_rope(shared.means, cos_sin.bfloat16().float())
                low, high = shared.means.repeat_interleave(len(queries) // num_kv_heads, 0).chunk(2, -1)
                shared.query_factors[row] = apply_rope(queries, torch.cat([low, -high], -1))
            if cache.scales is not None:
                queries = hadamard(queries)
                keys = hadamard(keys)

            qkv[row, : len(queries)] = queries
            write_cache(cache, layer, int(metadata.slot_mapping[row]), keys - transform.key_offsets, values)

    def attention(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        window: int | None = None,
        shared_key_offset: SharedKeyOffset | None = None,
    ) -> None:
        num_kv_heads = cache.keys.shape[2]
        spans = pairwise(metadata.query_start_loc.tolist())
        for page_table, (start, end) in zip(metadata.page_tables, spans, strict=False):
            for row in range(start, end):
                slots = _context_slots(page_table, int(metadata.prefix_lens[row]), int(metadata.tree_masks[row]))
                positions = torch.arange(len(slots))
                if window:
                    positions = positions[-window:]
                keys, values = read_cache(cache, layer, slots[positions])

                queries = qkv[row, : -2 * num_kv_heads].unflatten(0, (num_kv_heads, -1))
                scores = torch.einsum("hgd,thd->hgt", queries, keys)  # [num_kv_heads, group_size, context_len]
                if shared_key_offset is not None:
                    cos_sin = shared_key_offset.paged_cos_sin[positions // PAGE_SIZE, positions % PAGE_SIZE].float()
                    scores += shared_key_offset.query_factors[row].view(queries.shape) @ cos_sin.T
                out[row] = torch.einsum("hgt,thd->hgd", (scores * scale).softmax(-1), values).flatten()


def apply_bias_and_norm(qkv: Tensor, transform: QKVTransform) -> Tensor:
    """The steps of a `QKVTransform` that come before RoPE."""
    x = qkv + transform.biases
    if transform.norm_eps is not None:
        num_kv_heads = len(transform.key_offsets)
        queries_and_keys = x[..., :-num_kv_heads, :]
        queries_and_keys *= torch.rsqrt(queries_and_keys.square().mean(-1, keepdim=True) + transform.norm_eps)
    return x * transform.gains


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """NeoX-style rotation, which pairs element i with element `i + head_dim // 2`."""
    low, high = x.chunk(2, -1)
    cos, sin = cos_sin.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform of each `KV_SCALE_BLOCK` elements."""
    for level in range(KV_SCALE_BLOCK.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.cat([first + second, first - second], -1).flatten(-2)
    return x * KV_SCALE_BLOCK**-0.5


def _context_slots(page_table: Tensor, prefix_len: int, tree_mask: int) -> Tensor:
    """The slots of the tokens that a row attends to, in logical order."""
    ancestors = [prefix_len + bit for bit in range(tree_mask.bit_length()) if (tree_mask >> bit) & 1]
    indices = torch.tensor([*range(prefix_len), *ancestors])
    return page_table[indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
