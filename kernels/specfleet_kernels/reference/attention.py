"""The rotary step and paged attention."""

from itertools import pairwise

import torch
from torch import Tensor

from specfleet_kernels.interface import (
    KV_SCALE_BLOCK,
    PAGE_SIZE,
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    KVCache,
    QKVTransform,
)
from specfleet_kernels.reference.kv_cache import read_cache, write_cache


class AttentionOps:
    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        num_heads = transform.num_heads
        num_kv_heads = len(transform.key_offsets)
        group_size = num_heads // num_kv_heads
        shared = transform.shared_key_offset
        for row, tree_mask in enumerate(metadata.tree_masks.tolist()):
            if not tree_mask:
                continue
            position = int(metadata.prefix_lens[row]) + tree_mask.bit_count() - 1
            cos_sin = widen_cos_sin(transform.cos_sin_cache[position], qkv.shape[2])
            heads = apply_bias_and_norm(qkv, transform, row)
            queries, keys, values = heads.tensor_split([num_heads, num_heads + num_kv_heads])

            if transform.query_scales is not None:
                queries = queries * transform.query_scales[position]
            queries = apply_rope(queries, cos_sin)
            if shared is not None:
                low, high = shared.means.repeat_interleave(group_size, 0).chunk(2, -1)
                shared.query_factors[row] = apply_rope(queries, torch.cat([low, -high], -1))
            if cache.scales is not None:
                queries = hadamard(queries)
            if transform.sinks is not None:
                key_offsets = transform.key_offsets.repeat_interleave(group_size, 0)
                transform.sinks.score_shifts[row] = (queries * key_offsets).sum(-1)
            qkv[row, :num_heads] = queries
            if not transform.writes_cache:
                continue

            keys = apply_rope(keys, cos_sin)
            if shared is not None:
                # Attention adds the offset back from bfloat16 cosines and sines, so the same ones must remove it.
                keys = keys - apply_rope(shared.means, cos_sin.bfloat16().float())
            if cache.scales is not None:
                keys = hadamard(keys)
            write_cache(cache, layer, int(metadata.slot_mapping[row]), keys - transform.key_offsets, values)

    def attention(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        num_heads = out.shape[1] // qkv.shape[2]
        shared = options.shared_key_offset
        spans = pairwise(metadata.query_start_loc.tolist())
        for page_table, (start, end) in zip(metadata.page_tables, spans, strict=False):
            for row in range(start, end):
                slots = context_slots(page_table, int(metadata.prefix_lens[row]), int(metadata.tree_masks[row]))
                positions = torch.arange(_window_start(len(slots), options), len(slots))
                keys, values = read_cache(cache, layer, slots[positions])

                queries = qkv[row, :num_heads].unflatten(0, (keys.shape[1], -1))
                scores = torch.einsum("hgd,thd->hgt", queries, keys)  # [num_kv_heads, group_size, context_len]
                if shared is not None:
                    cos_sin = shared.paged_cos_sin[positions // PAGE_SIZE, positions % PAGE_SIZE].float()
                    scores += shared.query_factors[row].view(queries.shape) @ cos_sin.T
                scores = scores * scale
                if options.sinks is not None:
                    sink_scores = options.sinks.logits - options.sinks.score_shifts[row] * scale
                    scores = torch.cat([scores, sink_scores.view(len(scores), -1, 1)], -1)

                probs = scores.softmax(-1)[..., : len(positions)]
                result = torch.einsum("hgt,thd->hgd", probs, values).flatten()
                if options.has_gates:
                    result *= qkv[row, -num_heads:].sigmoid().flatten()
                out[row] = result


def apply_bias_and_norm(qkv: Tensor, transform: QKVTransform, rows: int | slice) -> Tensor:
    """The steps of a `QKVTransform` that come before RoPE, for these rows of `qkv`."""
    x = qkv[rows, : len(transform.biases)] + transform.biases
    if transform.norm_eps is None:
        return x * transform.gains

    num_queries_and_keys = transform.num_heads + len(transform.key_offsets)
    normed = x if transform.norms_values else x[..., :num_queries_and_keys, :]
    if transform.projection_norm is None:
        mean_squares = normed.square().mean(-1)
    else:
        square_sums = transform.projection_norm.square_sums[rows]
        query_and_key_means = (square_sums[..., None, :] * transform.projection_norm.block_weights).sum(-1)
        is_key = torch.arange(normed.shape[-2]) >= transform.num_heads
        mean_squares = query_and_key_means[..., is_key.long()]
    normed *= torch.rsqrt(mean_squares + transform.norm_eps)[..., None]
    return x * transform.gains


def widen_cos_sin(cos_sin: Tensor, head_dim: int) -> Tensor:
    """Extends rows of a `cos_sin_cache` to a whole head, with an angle of zero for the pairs that do not rotate."""
    num_pairs = cos_sin.shape[-1] // 2
    padding = (0, head_dim // 2 - num_pairs)
    cos = torch.nn.functional.pad(cos_sin[..., :num_pairs], padding, value=1.0)
    sin = torch.nn.functional.pad(cos_sin[..., num_pairs:], padding, value=0.0)
    return torch.cat([cos, sin], -1)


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


def _window_start(context_len: int, options: AttentionOptions) -> int:
    if options.window is None:
        return 0
    if options.is_chunked:
        return (context_len - 1) // options.window * options.window
    return max(context_len - options.window, 0)


def context_slots(page_table: Tensor, prefix_len: int, tree_mask: int) -> Tensor:
    """The slots of the tokens that a row attends to, in logical order."""
    ancestors = [prefix_len + bit for bit in range(tree_mask.bit_length()) if (tree_mask >> bit) & 1]
    indices = torch.tensor([*range(prefix_len), *ancestors])
    return page_table[indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
