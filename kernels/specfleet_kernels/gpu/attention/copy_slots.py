"""Copies slots of the KV cache. The grid is (layers, KV heads).

The copies must act as if made one after another. A program takes them `BLOCK_COPIES` at a time, works out where each
one's data comes from in the end, and then makes them all at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.attention.pages import PAGE_SIZE
from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.interface import KV_SCALE_BLOCK, KVCache

LOG2_BLOCK_COPIES = tl.constexpr(4)
BLOCK_COPIES = tl.constexpr(2**LOG2_BLOCK_COPIES.value)


def copy_slots(launcher: TritonLauncher, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
    num_layers, _, num_kv_heads, _, head_dim = cache.keys.shape
    key_words = cache.keys.view(torch.int32)
    launcher(
        _copy_slots_kernel,
        (num_layers, num_kv_heads),
        key_cache=key_words,
        value_cache=cache.values.view(torch.int32),
        kv_scales=cache.scales,
        sources=sources,
        destinations=destinations,
        num_copies=len(sources),
        layer_words=key_words.stride(0),
        page_words=key_words.stride(1),
        layer_scales=0 if cache.scales is None else cache.scales.stride(0),
        page_scales=0 if cache.scales is None else cache.scales.stride(1),
        WORDS_PER_TOKEN=key_words.shape[-1],
        SCALES_PER_TOKEN=2 * head_dim // KV_SCALE_BLOCK,
    )


@triton.jit(do_not_specialize=["sources", "destinations", "num_copies"])
def _copy_slots_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    kv_scales: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    num_copies: tl.tensor,
    layer_words: tl.tensor,  # This and the next three are strides.
    page_words: tl.tensor,
    layer_scales: tl.tensor,
    page_scales: tl.tensor,
    WORDS_PER_TOKEN: tl.constexpr,
    SCALES_PER_TOKEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    layer = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    words = layer * layer_words + kv_head * PAGE_SIZE * WORDS_PER_TOKEN + tl.arange(0, WORDS_PER_TOKEN)[None, :]
    scale_rows = (
        layer * layer_scales + (kv_head * SCALES_PER_TOKEN + tl.arange(0, SCALES_PER_TOKEN)[None, :]) * PAGE_SIZE
    )
    for start in range(0, num_copies, BLOCK_COPIES):
        copies = start + tl.arange(0, BLOCK_COPIES)
        src_slots = tl.load(sources + copies, mask=copies < num_copies, other=-1)
        dst_slots = tl.load(destinations + copies, mask=copies < num_copies, other=-1)
        dst_slots = tl.where(src_slots == dst_slots, -1, dst_slots)  # Most rows of a tree stay where they are.
        if tl.max(dst_slots) >= 0:
            original_slots, is_final = resolve_chains(src_slots, dst_slots)
            src = original_slots[:, None]
            dst = dst_slots[:, None]
            mask = (is_final & (dst_slots >= 0))[:, None]
            src_page = (src // PAGE_SIZE).to(tl.int64)
            dst_page = (dst // PAGE_SIZE).to(tl.int64)
            src_offsets = src_page * page_words + src % PAGE_SIZE * WORDS_PER_TOKEN + words
            dst_offsets = dst_page * page_words + dst % PAGE_SIZE * WORDS_PER_TOKEN + words

            keys = tl.load(key_cache + src_offsets, mask=mask)
            values = tl.load(value_cache + src_offsets, mask=mask)
            if kv_scales is not None:
                src_scales = kv_scales + src_page * page_scales + scale_rows + src % PAGE_SIZE
                scales = tl.load(src_scales, mask=mask)
            tl.debug_barrier()

            tl.store(key_cache + dst_offsets, keys, mask=mask)
            tl.store(value_cache + dst_offsets, values, mask=mask)
            if kv_scales is not None:
                dst_scales = kv_scales + dst_page * page_scales + scale_rows + dst % PAGE_SIZE
                tl.store(dst_scales, scales, mask=mask)
            tl.debug_barrier()


@triton.jit
def resolve_chains(src: tl.tensor, dst: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each copy, the slot that held its data before any of them, and whether no later copy overwrites it."""
    index = tl.arange(0, BLOCK_COPIES)
    is_earlier = index[None, :] < index[:, None]
    is_later = index[None, :] > index[:, None]

    # Each copy points to the last one that wrote its source, or to itself. Pointer jumping finds each chain's start.
    producer = tl.max(tl.where(is_earlier & (dst[None, :] == src[:, None]), index[None, :], -1), 1)
    producer = tl.where(producer < 0, index, producer)
    for _ in tl.static_range(LOG2_BLOCK_COPIES):
        producer = tl.gather(producer, producer, 0)

    overwritten = tl.max((is_later & (dst[None, :] == dst[:, None])).to(tl.int32), 1)
    return tl.gather(src, producer, 0), overwritten == 0
