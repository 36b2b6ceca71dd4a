"""Writes and copies in a `LatentCache`. Writing has a task for each row, and copying one for each layer."""

from typing import Any, NamedTuple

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
    is_given,
    load,
    ptr_add,
    ptr_cast,
    reduce_sum,
    splat,
    store,
)
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache, LatentTransform

_VECTOR_BYTES = 4 * LANES


class LatentPages(NamedTuple):
    """One layer of a `LatentCache` within a kernel. The strides are `LatentCache.page_strides`."""

    latents: Any
    rotary_keys: Any
    scales: Any
    latent_stride: int
    key_stride: int
    scale_stride: int
    latent_dim: int


def page_arguments(cache: LatentCache, layer: int) -> dict[str, Any]:
    """The arguments from which a kernel makes its `LatentPages`."""
    values = (*cache.layer_tensors(layer), *cache.page_strides, cache.latents.shape[-1])
    return dict(zip(LatentPages._fields, values, strict=True))


def latent_rope_and_cache(
    kv: Tensor,
    queries: Tensor,
    transform: LatentTransform,
    metadata: AttentionMetadata,
    cache: LatentCache,
    layer: int,
    out: Tensor,
) -> KernelLaunch:
    return _latent_rope_and_cache_kernel.bind(
        grid=len(kv),
        scratch_floats=kv.shape[1],
        kv=kv,
        queries=queries[0],
        query_stride=queries.stride(0),
        norm_weight=transform.norm_weight,
        eps=float(transform.norm_eps),
        cos_sin_cache=transform.cos_sin_cache,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        slot_mapping=metadata.slot_mapping,
        out=out,
        num_heads=out.shape[1],
        **page_arguments(cache, layer),
    )


def copy_latent_slots(cache: LatentCache, sources: Tensor, destinations: Tensor) -> KernelLaunch:
    return _copy_latent_slots_kernel.bind(
        grid=len(cache.latents),
        sources=sources,
        destinations=destinations,
        num_copies=len(sources),
        latent_layer_bytes=cache.latents.stride(0) * cache.latents.itemsize,
        key_layer_stride=cache.rotary_keys.stride(0),
        scale_layer_stride=0 if cache.scales is None else cache.scales.stride(0),
        **page_arguments(cache, layer=0),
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
    out: F32Ptr,  # [num_tokens, num_heads, ROTARY_KEY_DIM]
    num_heads: int,
    latents: BytePtr,
    rotary_keys: BF16Ptr,
    scales: F32Ptr,
    latent_stride: int,
    key_stride: int,
    scale_stride: int,
    latent_dim: int,
) -> None:
    if tree_masks[row] == 0:
        return
    position = prefix_lens[row] + popcount(tree_masks[row]) - 1
    cos_sin = ptr_add(cos_sin_cache, position * ROTARY_KEY_DIM)
    for head in range(num_heads):
        query = ptr_add(queries, row * query_stride + head * ROTARY_KEY_DIM)
        rotate(query, cos_sin, 1.0, ROTARY_KEY_DIM, ptr_add(out, (row * num_heads + head) * ROTARY_KEY_DIM))

    pages = LatentPages(latents, rotary_keys, scales, latent_stride, key_stride, scale_stride, latent_dim)
    stored_latent, stored_key, stored_scales = locate_slot(pages, slot_mapping[row])
    latent = ptr_add(kv, row * (latent_dim + ROTARY_KEY_DIM))
    rotate(ptr_add(latent, latent_dim), cos_sin, 1.0, ROTARY_KEY_DIM, stored_key)

    squares = splat(0.0)
    for i in range(0, latent_dim, LANES):
        squares = fma(load(latent, i), load(latent, i), squares)
    inverse_rms = 1 / np.sqrt(reduce_sum(squares) / latent_dim + eps[0])
    for i in range(0, latent_dim, LANES):
        store(scratch, i, load(latent, i) * inverse_rms * load(norm_weight, i))
    encode_blocks(scratch, latent_dim, is_given(scales), stored_latent, stored_scales)


@CpuKernel
def _copy_latent_slots_kernel(
    layer: int,
    scratch: F32Ptr,
    sources: I32Ptr,
    destinations: I32Ptr,
    num_copies: int,
    latent_layer_bytes: int,
    key_layer_stride: int,
    scale_layer_stride: int,
    latents: BytePtr,
    rotary_keys: BF16Ptr,
    scales: F32Ptr,
    latent_stride: int,
    key_stride: int,
    scale_stride: int,
    latent_dim: int,
) -> None:
    latents = ptr_add(latents, layer * latent_layer_bytes)
    rotary_keys = ptr_add(rotary_keys, layer * key_layer_stride)
    scales = ptr_add(scales, layer * scale_layer_stride)
    pages = LatentPages(latents, rotary_keys, scales, latent_stride, key_stride, scale_stride, latent_dim)
    for i in range(num_copies):
        if sources[i] == destinations[i]:
            continue
        src_latent, src_key, src_scales = locate_slot(pages, sources[i])
        dst_latent, dst_key, dst_scales = locate_slot(pages, destinations[i])
        _copy_bytes(src_latent, dst_latent, latent_dim * element_bytes(is_given(scales)))
        _copy_bytes(src_key, dst_key, 2 * ROTARY_KEY_DIM)
        if is_given(scales):
            for block in range(latent_dim // KV_SCALE_BLOCK):
                dst_scales[block * PAGE_SIZE] = src_scales[block * PAGE_SIZE]


@jit
def locate_slot(pages: LatentPages, slot: int) -> tuple[BytePtr, BF16Ptr, F32Ptr]:
    """A token's latent, its rotary key and its first scale. The scale of its next block is `PAGE_SIZE` further on."""
    page, token = divmod(slot, PAGE_SIZE)
    latent_start = (page * pages.latent_stride + token * pages.latent_dim) * element_bytes(is_given(pages.scales))
    return (
        ptr_add(pages.latents, latent_start),
        ptr_add(pages.rotary_keys, page * pages.key_stride + token * ROTARY_KEY_DIM),
        ptr_add(pages.scales, page * pages.scale_stride + token),
    )


@jit
def _copy_bytes(src: BytePtr | BF16Ptr, dst: BytePtr | BF16Ptr, num_bytes: int) -> None:
    for i in range(num_bytes // _VECTOR_BYTES):
        store(ptr_cast(dst, np.float32), i * LANES, load(ptr_cast(src, np.float32), i * LANES))
