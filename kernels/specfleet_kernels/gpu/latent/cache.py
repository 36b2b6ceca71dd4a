"""Writes and copies in a `LatentCache`.

Writing has a warp for each row's latent, and one for each block of its heads. Copying has a program for each layer, and
works as `attention/copy_slots.py` does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels import latent
from specfleet_kernels.gpu.attention.copy_slots import BLOCK_COPIES, resolve_chains
from specfleet_kernels.gpu.attention.pages import PAGE_SIZE
from specfleet_kernels.gpu.attention.rope import load_halves, rotate, write_to_cache
from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import popcount, to_bfloat16
from specfleet_kernels.interface import KV_SCALE_BLOCK, AttentionMetadata
from specfleet_kernels.latent import LatentCache, LatentTransform

_ROTARY_KEY_DIM = tl.constexpr(latent.ROTARY_KEY_DIM)
_BLOCK_HEADS = tl.constexpr(8)


def latent_rope_and_cache(
    launcher: TritonLauncher,
    kv: Tensor,
    queries: Tensor,
    transform: LatentTransform,
    metadata: AttentionMetadata,
    cache: LatentCache,
    layer: int,
    out: Tensor,
) -> None:
    num_tokens, num_heads, _ = out.shape
    latents, rotary_keys, scales = cache.layer_tensors(layer)
    launcher(
        _latent_rope_and_cache_kernel,
        (num_tokens, 1 + triton.cdiv(num_heads, _BLOCK_HEADS.value)),
        kv=kv,
        queries=queries,
        query_stride=queries.stride(0),
        norm_weight=transform.norm_weight,
        eps=float(transform.norm_eps),
        cos_sin_cache=transform.cos_sin_cache,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        slot_mapping=metadata.slot_mapping,
        latents=latents,
        rotary_keys=rotary_keys,
        scales=scales,
        page_strides=cache.page_strides,
        out=out,
        num_heads=num_heads,
        LATENT_DIM=latents.shape[-1],
        num_warps=1,
    )


def copy_latent_slots(launcher: TritonLauncher, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
    latent_words = cache.latents.view(torch.int32)
    key_words = cache.rotary_keys.view(torch.int32)
    launcher(
        _copy_latent_slots_kernel,
        (len(latent_words),),
        latents=latent_words,
        latent_strides=latent_words.stride()[:2],
        rotary_keys=key_words,
        key_strides=key_words.stride()[:2],
        scales=cache.scales,
        scale_strides=None if cache.scales is None else cache.scales.stride()[:2],
        sources=sources,
        destinations=destinations,
        num_copies=len(sources),
        LATENT_WORDS=latent_words.shape[-1],
        NUM_SCALES=cache.latents.shape[-1] // KV_SCALE_BLOCK,
    )


@triton.jit(do_not_specialize=["prefix_lens", "tree_masks", "slot_mapping", "num_heads"])
def _latent_rope_and_cache_kernel(
    kv: tl.tensor,  # [num_tokens, LATENT_DIM + _ROTARY_KEY_DIM]
    queries: tl.tensor,
    query_stride: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    cos_sin_cache: tl.tensor,
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    slot_mapping: tl.tensor,
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    scales: tl.tensor,  # None for a BF16 cache
    page_strides: tl.tuple,
    out: tl.tensor,  # [num_tokens, num_heads, _ROTARY_KEY_DIM]
    num_heads: tl.tensor,
    LATENT_DIM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0).to(tl.int64)
    tree_mask = tl.load(tree_masks + row)
    if tree_mask == 0:
        return
    position = (tl.load(prefix_lens + row) + popcount(tree_mask) - 1).to(tl.int64)
    cos, sin = load_halves(cos_sin_cache + position * _ROTARY_KEY_DIM, _ROTARY_KEY_DIM, _ROTARY_KEY_DIM)
    d = tl.arange(0, _ROTARY_KEY_DIM)[None, :]

    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * _BLOCK_HEADS + tl.arange(0, _BLOCK_HEADS)[:, None]
        x = tl.load(queries + row * query_stride + heads * _ROTARY_KEY_DIM + d, mask=heads < num_heads, other=0.0)
        tl.store(out + (row * num_heads + heads) * _ROTARY_KEY_DIM + d, rotate(x, cos, sin), mask=heads < num_heads)
        return

    latent_stride, key_stride, scale_stride = page_strides
    slot = tl.load(slot_mapping + row)
    page = (slot // PAGE_SIZE).to(tl.int64)
    kv += row * (LATENT_DIM + _ROTARY_KEY_DIM)
    key = rotate(tl.load(kv + LATENT_DIM + d), cos, sin)
    tl.store(rotary_keys + page * key_stride + slot % PAGE_SIZE * _ROTARY_KEY_DIM + d, to_bfloat16(key))

    elements = tl.arange(0, LATENT_DIM)[None, :]
    projected = tl.load(kv + elements)
    inverse_rms = tl.rsqrt(tl.sum(projected * projected, 1) / LATENT_DIM + eps)[:, None]
    normed = projected * inverse_rms * tl.load(norm_weight + elements)
    place = (page * latent_stride, page * scale_stride, 0, slot % PAGE_SIZE)
    write_to_cache(normed, latents, scales, place, IS_VALUE=0)


@triton.jit(do_not_specialize=["sources", "destinations", "num_copies"])
def _copy_latent_slots_kernel(
    latents: tl.tensor,
    latent_strides: tl.tuple,  # Each pair of strides is a layer's and a page's.
    rotary_keys: tl.tensor,
    key_strides: tl.tuple,
    scales: tl.tensor,
    scale_strides: tl.tuple,
    sources: tl.tensor,
    destinations: tl.tensor,
    num_copies: tl.tensor,
    LATENT_WORDS: tl.constexpr,
    NUM_SCALES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    for start in range(0, num_copies, BLOCK_COPIES):
        copies = start + tl.arange(0, BLOCK_COPIES)
        src_slots = tl.load(sources + copies, mask=copies < num_copies, other=-1)
        dst_slots = tl.load(destinations + copies, mask=copies < num_copies, other=-1)
        dst_slots = tl.where(src_slots == dst_slots, -1, dst_slots)  # Most rows of a tree stay where they are.
        if tl.max(dst_slots) >= 0:
            original_slots, is_final = resolve_chains(src_slots, dst_slots)
            moves = (original_slots[:, None], dst_slots[:, None], (is_final & (dst_slots >= 0))[:, None])
            _move(latents, latent_strides, LATENT_WORDS, tl.arange(0, LATENT_WORDS), moves)
            _move(rotary_keys, key_strides, _ROTARY_KEY_DIM // 2, tl.arange(0, _ROTARY_KEY_DIM // 2), moves)
            if scales is not None:
                _move(scales, scale_strides, 1, tl.arange(0, NUM_SCALES) * PAGE_SIZE, moves)


@triton.jit
def _move(
    tensor: tl.tensor, strides: tl.tuple, TOKEN_STRIDE: tl.constexpr, token_offsets: tl.tensor, moves: tl.tuple
) -> None:
    """Reads all the sources in this program's layer of one tensor, and then writes all the destinations."""
    layer_stride, page_stride = strides
    src, dst, mask = moves
    tensor += tl.program_id(0).to(tl.int64) * layer_stride + token_offsets[None, :]
    data = tl.load(tensor + (src // PAGE_SIZE).to(tl.int64) * page_stride + src % PAGE_SIZE * TOKEN_STRIDE, mask=mask)
    tl.debug_barrier()
    tl.store(tensor + (dst // PAGE_SIZE).to(tl.int64) * page_stride + dst % PAGE_SIZE * TOKEN_STRIDE, data, mask=mask)
    tl.debug_barrier()
