"""The paged KV cache: its allocation, reads, writes and copies."""

import torch
from torch import Tensor

from specfleet_kernels import fp8, int8
from specfleet_kernels.interface import (
    KV_SCALE_BLOCK,
    PAGE_SIZE,
    KVCache,
)

KEYS, VALUES = range(2)  # along the axis of `KVCache.scales` that tells them apart


class KVCacheOps:
    device: torch.device

    def allocate_kv_cache(
        self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, fp8: bool
    ) -> KVCache:
        return allocate_cache(self.device, num_layers, num_pages, num_kv_heads, head_dim, fp8)

    def allocate_int8_kv_cache(self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        cache = self.allocate_kv_cache(num_layers, num_pages, num_kv_heads, head_dim, fp8=True)
        return KVCache(cache.keys.view(torch.int8), cache.values.view(torch.int8), cache.scales)

    def copy_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
            src_page, src_offset = divmod(source, PAGE_SIZE)
            dst_page, dst_offset = divmod(destination, PAGE_SIZE)
            for tensor in (cache.keys, cache.values):
                tensor[:, dst_page, :, dst_offset] = tensor[:, src_page, :, src_offset].clone()
            if cache.scales is not None:
                cache.scales[:, dst_page, ..., dst_offset] = cache.scales[:, src_page, ..., src_offset].clone()


def allocate_cache(
    device: torch.device | str, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, is_fp8: bool
) -> KVCache:
    dtype = torch.uint8 if is_fp8 else torch.bfloat16
    keys, values = torch.zeros(2, num_layers, num_pages, num_kv_heads, PAGE_SIZE, head_dim, dtype=dtype, device=device)
    scales = None
    if is_fp8:
        scales = torch.zeros(
            num_layers, num_pages, num_kv_heads, 2, head_dim // KV_SCALE_BLOCK, PAGE_SIZE, device=device
        )
    return KVCache(keys, values, scales)


def read_cache(cache: KVCache, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values in these slots, each float32 [num_slots, num_kv_heads, head_dim]."""
    pages = slots // PAGE_SIZE
    offsets = slots % PAGE_SIZE

    def read(kind: int, tensor: Tensor) -> Tensor:
        data = tensor[layer, pages, :, offsets]
        if cache.scales is None:
            return data.float()
        scales = cache.scales[layer, :, :, kind][pages, :, :, offsets]
        blocks = data.unflatten(-1, (-1, KV_SCALE_BLOCK))
        return (blocks * scales[..., None] if cache.is_int8 else fp8.dequantize(blocks, scales)).flatten(-2)

    return read(KEYS, cache.keys), read(VALUES, cache.values)


def write_cache(cache: KVCache, layer: int, slot: int, keys: Tensor, values: Tensor) -> None:
    page, offset = divmod(slot, PAGE_SIZE)
    for kind, tensor, x in ((KEYS, cache.keys, keys), (VALUES, cache.values, values)):
        if cache.scales is None:
            tensor[layer, page, :, offset] = x
        else:
            blocks = x.unflatten(-1, (-1, KV_SCALE_BLOCK))
            data, scales = int8.quantize(blocks) if cache.is_int8 else fp8.quantize(blocks)
            tensor[layer, page, :, offset] = data.flatten(-2)
            cache.scales[layer, page, :, kind, :, offset] = scales.flatten(1)
