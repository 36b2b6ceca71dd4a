"""Writes and copies in a `LatentCache`. Writing has a task for each row, and copying one for each layer."""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.ops.kv_cache import element_bytes, encode_blocks
from specfleet_kernels.cpu.ops.rope import popcount, rotate
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    BytePtr,
    F32Ptr,
    I32Ptr,
    fma,
    load,
    ptr_add,
    ptr_cast,
    reduce_sum,
    splat,
    store,
)
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache, LatentTransform

# So a page has `latent_dim` scales.
assert KV_SCALE_BLOCK == PAGE_SIZE
_VECTOR_BYTES = 4 * LANES


def latent_rope_and_cache(
    kv: Tensor,
    queries: Tensor,
    transform: LatentTransform,
    metadata: AttentionMetadata,
    cache: LatentCache,
    layer: int,
    out: Tensor,
) -> KernelLaunch:
    latents, rotary_keys, scales = cache.layer_tensors(layer)
    latent_dim = latents.shape[-1]
    return _latent_rope_and_cache_kernel.bind(
        grid=len(kv),
        scratch_floats=latent_dim,
        kv=kv,
        queries=queries[0],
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
        out=out,
        num_heads=out.shape[1],
        latent_dim=latent_dim,
        is_fp8=scales is not None,
    )


def copy_latent_slots(cache: LatentCache, sources: Tensor, destinations: Tensor) -> KernelLaunch:
    num_layers, num_pages, _, latent_dim = cache.latents.shape
    return _copy_latent_slots_kernel.bind(
        grid=num_layers,
        latents=cache.latents,
        rotary_keys=cache.rotary_keys,
        scales=cache.scales,
        sources=sources,
        destinations=destinations,
        num_copies=len(sources),
        num_pages=num_pages,
        latent_dim=latent_dim,
        is_fp8=cache.scales is not None,
    )


@CpuKernel
def _latent_rope_and_cache_kernel(
    row: int,
    scratch: F32Ptr,
    kv: F32Ptr,  # [num_tokens, latent_dim + ROTARY_KEY_DIM]
    queries: F32Ptr,  # the first row's [num_heads, ROTARY_KEY_DIM]
    query_stride: int,
    norm_weight: F32Ptr,
    eps: F32Ptr,
    cos_sin_cache: F32Ptr,
    prefix_lens: I32Ptr,
    tree_masks: I32Ptr,
    slot_mapping: I32Ptr,
    latents: BytePtr,
    rotary_keys: BF16Ptr,
    scales: F32Ptr,
    out: F32Ptr,  # [num_tokens, num_heads, ROTARY_KEY_DIM]
    num_heads: int,
    latent_dim: int,
    is_fp8: int,
) -> None:
    if tree_masks[row] == 0:
        return
    position = prefix_lens[row] + popcount(tree_masks[row]) - 1
    cos_sin = ptr_add(cos_sin_cache, position * ROTARY_KEY_DIM)
    for head in range(num_heads):
        query = ptr_add(queries, row * query_stride + head * ROTARY_KEY_DIM)
        rotate(query, cos_sin, 1.0, ROTARY_KEY_DIM, ptr_add(out, (row * num_heads + head) * ROTARY_KEY_DIM))

    slot = slot_mapping[row]
    latent = ptr_add(kv, row * (latent_dim + ROTARY_KEY_DIM))
    rotate(ptr_add(latent, latent_dim), cos_sin, 1.0, ROTARY_KEY_DIM, ptr_add(rotary_keys, slot * ROTARY_KEY_DIM))

    squares = splat(0.0)
    for i in range(0, latent_dim, LANES):
        squares = fma(load(latent, i), load(latent, i), squares)
    inverse_rms = 1 / np.sqrt(reduce_sum(squares) / latent_dim + eps[0])
    for i in range(0, latent_dim, LANES):
        store(scratch, i, load(latent, i) * inverse_rms * load(norm_weight, i))
    stored = ptr_add(latents, slot * latent_dim * element_bytes(is_fp8))
    encode_blocks(scratch, latent_dim, is_fp8, stored, _first_scale(scales, slot, latent_dim))


@CpuKernel
def _copy_latent_slots_kernel(
    layer: int,
    scratch: F32Ptr,
    latents: BytePtr,
    rotary_keys: BytePtr,
    scales: F32Ptr,
    sources: I32Ptr,
    destinations: I32Ptr,
    num_copies: int,
    num_pages: int,
    latent_dim: int,
    is_fp8: int,
) -> None:
    for i in range(num_copies):
        src = layer * num_pages * PAGE_SIZE + sources[i]
        dst = layer * num_pages * PAGE_SIZE + destinations[i]
        if src == dst:
            continue
        _copy_row(latents, latent_dim * element_bytes(is_fp8), src, dst)
        _copy_row(rotary_keys, 2 * ROTARY_KEY_DIM, src, dst)
        if is_fp8:
            for j in range(0, latent_dim, PAGE_SIZE):
                _first_scale(scales, dst, latent_dim)[j] = _first_scale(scales, src, latent_dim)[j]


@jit
def _first_scale(scales: F32Ptr, slot: int, latent_dim: int) -> F32Ptr:
    """The scale of a token's next block is `PAGE_SIZE` further on."""
    return ptr_add(scales, slot // PAGE_SIZE * latent_dim + slot % PAGE_SIZE)


@jit
def _copy_row(rows: BytePtr, row_bytes: int, src: int, dst: int) -> None:
    for i in range(0, row_bytes, _VECTOR_BYTES):
        vector = load(ptr_cast(ptr_add(rows, src * row_bytes + i), np.float32), 0)
        store(ptr_cast(ptr_add(rows, dst * row_bytes + i), np.float32), 0, vector)
