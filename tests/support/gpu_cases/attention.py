"""Attention, and the kernels that write the KV cache."""

import itertools
from functools import partial

import torch

from gpu_cases import FEW_ROW_COUNTS, HEAD_DIMS, ROW_COUNTS, CompileCase, bf16, empty_metadata, latent, view
from specfleet_kernels.gpu.attention.copy_slots import copy_slots
from specfleet_kernels.gpu.attention.paged import PagedAttention
from specfleet_kernels.gpu.attention.rope import rope_and_cache
from specfleet_kernels.interface import (
    MAX_SPAN_ROWS,
    PAGE_SIZE,
    AttentionOptions,
    AttentionSinks,
    ProjectionNorm,
    QKVTransform,
    SharedKeyOffset,
)
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.reference import allocate_cache


def cases(arch):
    for head_dim, fp8 in itertools.product(HEAD_DIMS, (True, False)):
        cache = {"head_dim": head_dim, "fp8": fp8}
        is_usual = head_dim == 128 and fp8
        slow = arch != 90 and not is_usual

        kernels = {"_work_list_kernel": 1, "_paged_attention_kernel": 1}
        yield CompileCase(partial(launch_attention, **cache), kernels, slow)
        writers = {"_rope_and_cache_kernel": 1, "_copy_slots_kernel": 1}
        yield CompileCase(partial(launch_cache_writes, **cache), writers, slow)

        is_variant_slow = arch != 90 or not is_usual
        yield CompileCase(partial(launch_variant, **cache, windows=(1, 4096)), kernels, is_variant_slow)
        if fp8:
            with_offset = partial(launch_variant, **cache, has_key_offset=True)
            yield CompileCase(partial(with_offset, windows=(None,)), kernels, is_variant_slow)
            yield CompileCase(partial(with_offset, windows=(4096,)), kernels, slow=True)

    kernels = {"_work_list_kernel": 1, "_paged_attention_kernel": 1}
    for fp8 in (True, False):
        slow = arch != 90 or not fp8
        yield CompileCase(partial(launch_attention, head_dim=512, fp8=fp8), kernels, slow)
        yield CompileCase(partial(launch_rare_transform, fp8=fp8), {"_rope_and_cache_kernel": 1}, slow)
        # These are gpt-oss's two kinds of layer, Qwen3.5's layers, and Llama 4's with chunks.
        with_sinks = partial(launch_variant, head_dim=64, fp8=fp8, has_sinks=True)
        yield CompileCase(partial(with_sinks, windows=(128,)), kernels, slow)
        yield CompileCase(partial(with_sinks, windows=(None,)), kernels, slow=True)
        gated = partial(launch_variant, head_dim=256, fp8=fp8, windows=(None,), has_gates=True)
        yield CompileCase(gated, kernels, slow)
        chunked = partial(launch_variant, head_dim=128, fp8=fp8, windows=(8192,), is_chunked=True)
        yield CompileCase(chunked, kernels, slow)
    yield from latent.attention_cases(arch)


def launch_attention(launcher, head_dim, fp8):
    attention = PagedAttention(launcher, torch.device("cpu"))
    head_counts = ((1, 1), (8, 4), (1, 8))
    for num_rows, (num_kv_heads, group_size), num_pages in itertools.product(ROW_COUNTS, head_counts, (1, 2048)):
        cache = allocate_cache("cpu", 2, 1, num_kv_heads, head_dim, fp8)
        qkv = torch.empty(num_rows, num_kv_heads * (group_size + 2), head_dim)
        out = bf16(num_rows, num_kv_heads * group_size * head_dim)
        for layer, num_spans in enumerate((num_rows, cdiv(num_rows, MAX_SPAN_ROWS))):
            attention(qkv, empty_metadata(num_rows, num_spans, num_pages), cache, layer, 1, out)


def launch_one_decode(launcher, fp8):
    """One row of Llama-3.1-8B's shape. Trees and prompts run the same kernel."""
    cache = allocate_cache("cpu", 1, 1, 8, 128, fp8)
    attention = PagedAttention(launcher, torch.device("cpu"))
    attention(torch.empty(1, 48, 128), empty_metadata(1, 1, 16), cache, 0, 1, bf16(1, 32 * 128))


def launch_variant(launcher, head_dim, fp8, windows, has_key_offset=False, has_sinks=False, **options):
    """`options` are further fields of `AttentionOptions`."""
    attention = PagedAttention(launcher, torch.device("cpu"))
    num_heads = 8
    cache = allocate_cache("cpu", 1, 1, 1, head_dim, fp8)
    for num_rows, num_spans, window in itertools.product((1, 2, 4, 16), (1, 512), windows):
        num_rows *= num_spans
        qkv = torch.empty(num_rows, 2 * num_heads + 2, head_dim)
        offset = SharedKeyOffset(None, bf16(1, PAGE_SIZE, head_dim), torch.empty(num_rows, num_heads, head_dim))
        metadata = empty_metadata(num_rows, num_spans, num_pages=8)
        out = bf16(num_rows, num_heads * head_dim)
        sinks = AttentionSinks(torch.empty(num_heads), torch.empty(num_rows, num_heads)) if has_sinks else None
        variant = AttentionOptions(window, shared_key_offset=offset if has_key_offset else None, sinks=sinks, **options)
        attention(qkv, metadata, cache, 0, 1, out, variant)


def launch_rare_transform(launcher, fp8):
    """The rotary step for the widest heads, with all of the steps that are chosen at compile time."""
    cache = allocate_cache("cpu", 1, 1, 1, 512, fp8)
    for num_rows, rotary_dim, num_blocks in itertools.product(FEW_ROW_COUNTS, (0, 32, 512), (1, 48)):
        qkv = torch.empty(num_rows, 4, 512)
        transform = QKVTransform(
            biases=qkv[0],
            norm_eps=1e-6,
            gains=qkv[0],
            cos_sin_cache=torch.empty(1, rotary_dim),
            key_offsets=qkv[0, :1],
            projection_norm=ProjectionNorm(qkv, torch.empty(2, num_blocks)),
            query_scales=qkv,
            sinks=AttentionSinks(qkv, qkv),
        )
        rope_and_cache(launcher, qkv, transform, empty_metadata(num_rows, 1, 1), cache, 0)


def launch_cache_writes(launcher, head_dim, fp8):
    for num_rows, (num_kv_heads, group_size) in itertools.product(FEW_ROW_COUNTS, ((1, 1), (2, 16))):
        cache = allocate_cache("cpu", 2, num_rows, num_kv_heads, head_dim, fp8)
        qkv = torch.empty(num_rows, num_kv_heads * (group_size + 2), head_dim)
        for eps, offset in ((None, None), (1e-6, SharedKeyOffset(qkv, None, qkv))):
            transform = QKVTransform(qkv[0], eps, qkv[0], qkv[0], qkv[0, :num_kv_heads], offset)
            rope_and_cache(launcher, qkv, transform, empty_metadata(num_rows, 1, 1), cache, 1)
        copy_slots(launcher, cache, view(num_rows), view(num_rows))
