"""Latent attention: its cache, its rotary step, its products for each head, and attention itself."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from specfleet_kernels import fp8
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata, PackedWeight
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache, LatentQueries, LatentTransform
from specfleet_kernels.reference.attention import apply_rope, context_slots

Zeros = Callable[[tuple[int, ...], torch.dtype], Tensor]


class LatentOps:
    def allocate_latent_cache(self, num_layers: int, num_pages: int, latent_dim: int, fp8: bool) -> LatentCache:
        return allocate_latent_cache(zeros_on("cpu"), num_layers, num_pages, latent_dim, fp8)

    def latent_rope_and_cache(
        self,
        kv: Tensor,
        queries: Tensor,
        transform: LatentTransform,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        out: Tensor,
    ) -> None:
        for row, tree_mask in enumerate(metadata.tree_masks.tolist()):
            if not tree_mask:
                continue
            cos_sin = transform.cos_sin_cache[int(metadata.prefix_lens[row]) + tree_mask.bit_count() - 1]
            latent, rotary_key = kv[row].tensor_split([-ROTARY_KEY_DIM])
            latent = latent * torch.rsqrt(latent.square().mean() + transform.norm_eps) * transform.norm_weight
            out[row] = apply_rope(queries[row], cos_sin)

            page, offset = divmod(int(metadata.slot_mapping[row]), PAGE_SIZE)
            cache.rotary_keys[layer, page, offset] = apply_rope(rotary_key, cos_sin)
            if cache.scales is not None:
                latent, cache.scales[layer, page, :, offset] = fp8.quantize(latent.view(-1, KV_SCALE_BLOCK))
            cache.latents[layer, page, offset] = latent.flatten()

    def head_linear(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        tiles = weight.data.float()
        for row, out_row in zip(x.bfloat16().float(), out, strict=True):
            out_row.copy_(torch.einsum("hi,htio->hto", row, tiles).flatten(1))

    def latent_attention(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        spans = pairwise(metadata.query_start_loc.tolist())
        for page_table, (start, end) in zip(metadata.page_tables, spans, strict=False):
            for row in range(start, end):
                slots = context_slots(page_table, int(metadata.prefix_lens[row]), int(metadata.tree_masks[row]))
                latents, rotary_keys = read_latent_cache(cache, layer, slots)
                scores = queries.absorbed[row].float() @ latents.T + queries.rotary[row] @ rotary_keys.T
                out[row] = (scores * scale).softmax(-1) @ latents

    def copy_latent_slots(self, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
        by_token = [cache.latents, cache.rotary_keys]
        if cache.scales is not None:
            by_token.append(cache.scales.transpose(2, 3))
        for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
            src_page, src_offset = divmod(source, PAGE_SIZE)
            dst_page, dst_offset = divmod(destination, PAGE_SIZE)
            for tensor in by_token:
                tensor[:, dst_page, dst_offset] = tensor[:, src_page, src_offset].clone()


def zeros_on(device: torch.device | str) -> Zeros:
    return lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device)


def allocate_latent_cache(zeros: Zeros, num_layers: int, num_pages: int, latent_dim: int, is_fp8: bool) -> LatentCache:
    pages = (num_layers, num_pages)
    return LatentCache(
        latents=zeros((*pages, PAGE_SIZE, latent_dim), torch.uint8 if is_fp8 else torch.bfloat16),
        rotary_keys=zeros((*pages, PAGE_SIZE, ROTARY_KEY_DIM), torch.bfloat16),
        scales=zeros((*pages, latent_dim // KV_SCALE_BLOCK, PAGE_SIZE), torch.float32) if is_fp8 else None,
    )


def read_latent_cache(cache: LatentCache, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The latents and the rotary keys in these slots, in float32."""
    pages = slots // PAGE_SIZE
    offsets = slots % PAGE_SIZE
    latents = cache.latents[layer, pages, offsets]
    if cache.scales is not None:
        scales = cache.scales[layer][pages, :, offsets]
        latents = fp8.dequantize(latents.unflatten(-1, (-1, KV_SCALE_BLOCK)), scales).flatten(-2)
    return latents.float(), cache.rotary_keys[layer, pages, offsets].float()
