"""The CPU's layout of the KV cache, and the writes and copies within it.

A head page is one KV head's part of one page. It holds its keys as [head_dim, PAGE_SIZE] and its values as
[PAGE_SIZE, head_dim], so that both of attention's products read contiguous vectors. `int8_kv_cache` has the layout
of an INT8 cache.
"""

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.cpu import memory
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.ops import int8_kv_cache
from specfleet_kernels.cpu.ops.quantize import absmax_scale, encode_fp8
from specfleet_kernels.cpu.simd import LANES, BytePtr, F32Ptr, I32Ptr, is_given, load, ptr_add, ptr_cast, store
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, KVCache

# So a head page has `head_dim` scales for its keys, and then as many for its values.
assert KV_SCALE_BLOCK == PAGE_SIZE


def allocate(num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
    head_pages = (num_layers, num_pages, num_kv_heads)
    keys = memory.allocate((*head_pages, head_dim, PAGE_SIZE), dtype).transpose(-1, -2)
    values = memory.allocate((*head_pages, PAGE_SIZE, head_dim), dtype)
    scales = None
    if dtype != torch.bfloat16:
        scales = memory.allocate((*head_pages, 2, head_dim // KV_SCALE_BLOCK, PAGE_SIZE), torch.float32)
    return KVCache(keys, values, scales)


def copy_slots(cache: KVCache, sources: Tensor, destinations: Tensor) -> KernelLaunch:
    num_layers, _, num_kv_heads, _, head_dim = cache.values.shape
    return copy_slots_kernel.bind(
        grid=num_layers,
        key_cache=cache.keys,
        value_cache=cache.values,
        kv_scales=cache.scales,
        sources=sources,
        destinations=destinations,
        num_copies=len(sources),
        layer_bytes=cache.values.stride(0) * cache.values.element_size(),
        page_bytes=cache.values.stride(1) * cache.values.element_size(),
        scales_layer_stride=0 if cache.scales is None else cache.scales.stride(0),
        scales_page_stride=0 if cache.scales is None else cache.scales.stride(1),
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        is_fp8=cache.scales is not None and not cache.is_int8,
    )


@CpuKernel
def copy_slots_kernel(
    layer: int,
    scratch: F32Ptr,
    key_cache: BytePtr,
    value_cache: BytePtr,
    kv_scales: F32Ptr,
    sources: I32Ptr,
    destinations: I32Ptr,
    num_copies: int,
    layer_bytes: int,
    page_bytes: int,
    scales_layer_stride: int,
    scales_page_stride: int,
    num_kv_heads: int,
    head_dim: int,
    is_fp8: int,
) -> None:
    for kv_head in range(num_kv_heads):
        for i in range(num_copies):
            if sources[i] == destinations[i]:
                continue
            src_page, src_token = divmod(sources[i], PAGE_SIZE)
            dst_page, dst_token = divmod(destinations[i], PAGE_SIZE)
            src_start = layer * layer_bytes + src_page * page_bytes
            dst_start = layer * layer_bytes + dst_page * page_bytes

            if is_given(kv_scales) and not is_fp8:
                src_start += kv_head * PAGE_SIZE * head_dim
                dst_start += kv_head * PAGE_SIZE * head_dim
                int8_kv_cache.copy_token(key_cache, value_cache, src_start, src_token, dst_start, dst_token, head_dim)
            else:
                src_key = _key_address(ptr_add(key_cache, src_start), kv_head, src_token, head_dim, is_fp8)
                dst_key = _key_address(ptr_add(key_cache, dst_start), kv_head, dst_token, head_dim, is_fp8)
                _strided_copy(src_key, PAGE_SIZE, dst_key, PAGE_SIZE, head_dim, is_fp8)

                # A value is contiguous, so its bytes are moved as vectors of floats.
                src_value = _value_address(ptr_add(value_cache, src_start), kv_head, src_token, head_dim, is_fp8)
                dst_value = _value_address(ptr_add(value_cache, dst_start), kv_head, dst_token, head_dim, is_fp8)
                for j in range(0, head_dim * element_bytes(is_fp8) // 4, LANES):
                    store(ptr_cast(dst_value, np.float32), j, load(ptr_cast(src_value, np.float32), j))

            if is_given(kv_scales):
                head_scales = ptr_add(kv_scales, layer * scales_layer_stride + kv_head * 2 * head_dim)
                src_scales = ptr_add(head_scales, src_page * scales_page_stride + src_token)
                dst_scales = ptr_add(head_scales, dst_page * scales_page_stride + dst_token)
                for j in range(0, 2 * head_dim, PAGE_SIZE):
                    dst_scales[j] = src_scales[j]


@jit
def write_key_and_value(
    key: F32Ptr,
    value: F32Ptr,
    key_buffer: BytePtr,
    key_cache: BytePtr,
    value_cache: BytePtr,
    kv_scales: F32Ptr,
    head_page: int,
    token: int,
    head_dim: int,
    is_fp8: int,
) -> None:
    """Stores one head of one token. The key is encoded into `key_buffer`, and scattered from there."""
    if is_given(kv_scales) and not is_fp8:
        keys = ptr_add(key_cache, head_page * PAGE_SIZE * head_dim)
        values = ptr_add(value_cache, head_page * PAGE_SIZE * head_dim)
        scales = ptr_add(kv_scales, head_page * 2 * head_dim)
        int8_kv_cache.write_token(key, value, key_buffer, keys, values, scales, token, head_dim)
        return

    key_scales = ptr_add(kv_scales, head_page * 2 * head_dim + token)
    encode_blocks(key, head_dim, is_fp8, key_buffer, key_scales)
    _strided_copy(
        key_buffer, 1, _key_address(key_cache, head_page, token, head_dim, is_fp8), PAGE_SIZE, head_dim, is_fp8
    )

    value_scales = ptr_add(key_scales, head_dim)
    encode_blocks(
        value, head_dim, is_fp8, _value_address(value_cache, head_page, token, head_dim, is_fp8), value_scales
    )


@jit
def element_bytes(is_fp8: int) -> int:
    return 1 if is_fp8 else 2


@jit
def _key_address(key_cache: BytePtr, head_page: int, token: int, head_dim: int, is_fp8: int) -> BytePtr:
    return ptr_add(key_cache, (head_page * head_dim * PAGE_SIZE + token) * element_bytes(is_fp8))


@jit
def _value_address(value_cache: BytePtr, head_page: int, token: int, head_dim: int, is_fp8: int) -> BytePtr:
    return ptr_add(value_cache, (head_page * PAGE_SIZE + token) * head_dim * element_bytes(is_fp8))


@jit
def encode_blocks(x: F32Ptr, head_dim: int, is_fp8: int, out: BytePtr, scales: F32Ptr) -> None:
    if is_fp8:
        for start in range(0, head_dim, KV_SCALE_BLOCK):
            scale = absmax_scale(ptr_add(x, start), KV_SCALE_BLOCK)
            scales[start // KV_SCALE_BLOCK * PAGE_SIZE] = scale
            encode_fp8(ptr_add(x, start), KV_SCALE_BLOCK, scale, ptr_add(out, start))
    else:
        for i in range(0, head_dim, LANES):
            store(ptr_cast(out, np.uint16), i, load(x, i))


@jit
def _strided_copy(src: BytePtr, src_stride: int, dst: BytePtr, dst_stride: int, count: int, is_fp8: int) -> None:
    """The strides and the count are in elements."""
    if is_fp8:
        for i in range(count):
            dst[i * dst_stride] = src[i * src_stride]
    else:
        for i in range(count):
            ptr_cast(dst, np.uint16)[i * dst_stride] = ptr_cast(src, np.uint16)[i * src_stride]
