"""Applies a `QKVTransform`, and writes keys and values to the cache.

A task is one KV head with its group of query heads, over all rows.
"""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.ops.int8_kv_cache import prefetch_token
from specfleet_kernels.cpu.ops.kv_cache import write_key_and_value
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
from specfleet_kernels.cpu.vector_math import hadamard_block
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, AttentionMetadata, KVCache, QKVTransform

_OF_EACH_HEAD = -1.0  # in place of a mean square, where a norm finds each head's own


def rope_and_cache(
    qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
) -> KernelLaunch:
    _, _, num_kv_heads, _, head_dim = cache.values.shape
    key_cache, value_cache, kv_scales = cache.layer_tensors(layer)
    shared = transform.shared_key_offset
    projection_norm = transform.projection_norm
    return _rope_and_cache_kernel.bind(
        grid=num_kv_heads,
        scratch_floats=4 * head_dim,
        qkv=qkv,
        biases=transform.biases,
        eps=transform.norm_eps,
        has_norm=transform.norm_eps is not None,
        norms_values=transform.norms_values,
        square_sums=None if projection_norm is None else projection_norm.square_sums,
        block_weights=None if projection_norm is None else projection_norm.block_weights,
        num_norm_blocks=0 if projection_norm is None else projection_norm.block_weights.shape[1],
        gains=transform.gains,
        query_scales=transform.query_scales,
        cos_sin_cache=transform.cos_sin_cache,
        rotary_dim=transform.cos_sin_cache.shape[1],
        key_offsets=transform.key_offsets,
        key_means=None if shared is None else shared.means,
        query_factors=None if shared is None else shared.query_factors,
        score_shifts=None if transform.sinks is None else transform.sinks.score_shifts,
        writes_cache=transform.writes_cache,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        slot_mapping=metadata.slot_mapping,
        key_cache=key_cache,
        value_cache=value_cache,
        kv_scales=kv_scales,
        page_bytes=key_cache.stride(0) * key_cache.element_size(),
        scales_page_stride=0 if kv_scales is None else kv_scales.stride(0),
        num_tokens=len(qkv),
        heads_per_row=qkv.shape[1],
        group_size=transform.num_heads // num_kv_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        is_fp8=kv_scales is not None and not cache.is_int8,
    )


@CpuKernel
def _rope_and_cache_kernel(
    kv_head: int,
    scratch: F32Ptr,
    qkv: F32Ptr,  # [num_tokens, heads_per_row, head_dim]
    biases: F32Ptr,
    eps: F32Ptr,
    has_norm: int,
    norms_values: int,
    square_sums: F32Ptr,  # [num_tokens, num_norm_blocks]
    block_weights: F32Ptr,  # [2, num_norm_blocks]
    num_norm_blocks: int,  # 0 without a `ProjectionNorm`
    gains: F32Ptr,
    query_scales: F32Ptr,
    cos_sin_cache: F32Ptr,  # [num_positions, rotary_dim]
    rotary_dim: int,
    key_offsets: F32Ptr,
    key_means: F32Ptr,
    query_factors: F32Ptr,  # [num_tokens, num_heads, head_dim]
    score_shifts: F32Ptr,  # [num_tokens, num_heads]
    writes_cache: int,
    prefix_lens: I32Ptr,
    tree_masks: I32Ptr,
    slot_mapping: I32Ptr,
    key_cache: BytePtr,
    value_cache: BytePtr,
    kv_scales: F32Ptr,
    page_bytes: int,  # from one page to the next
    scales_page_stride: int,
    num_tokens: int,
    heads_per_row: int,
    group_size: int,  # query heads for each KV head
    num_kv_heads: int,
    head_dim: int,
    is_fp8: int,  # A cache that has scales and is not FP8 is INT8.
) -> None:
    num_heads = num_kv_heads * group_size
    key = scratch
    value = ptr_add(scratch, head_dim)
    temporary = ptr_add(scratch, 2 * head_dim)
    wide_cos_sin = ptr_add(scratch, 3 * head_dim)
    key_mean = ptr_add(key_means, kv_head * head_dim)
    key_offset = ptr_add(key_offsets, kv_head * head_dim)

    for row in range(num_tokens):
        if tree_masks[row] == 0:
            continue
        if is_given(kv_scales) and not is_fp8:
            next_slot = slot_mapping[min(row + 1, num_tokens - 1)]
            start = next_slot // PAGE_SIZE * page_bytes + kv_head * PAGE_SIZE * head_dim
            prefetch_token(ptr_add(key_cache, start), ptr_add(value_cache, start), next_slot % PAGE_SIZE, head_dim)

        position = prefix_lens[row] + popcount(tree_masks[row]) - 1
        cos_sin = _widen_cos_sin(ptr_add(cos_sin_cache, position * rotary_dim), rotary_dim, head_dim, wide_cos_sin)
        heads = ptr_add(qkv, row * heads_per_row * head_dim)
        query_mean_square = key_mean_square = _OF_EACH_HEAD
        if num_norm_blocks:
            row_sums = ptr_add(square_sums, row * num_norm_blocks)
            query_mean_square = _weighted_sum(row_sums, block_weights, num_norm_blocks)
            key_mean_square = _weighted_sum(row_sums, ptr_add(block_weights, num_norm_blocks), num_norm_blocks)

        for head in range(kv_head * group_size, (kv_head + 1) * group_size):
            query = ptr_add(heads, head * head_dim)
            _apply_bias_and_norm(heads, biases, eps, has_norm, query_mean_square, gains, head, head_dim, query)
            if is_given(query_scales):
                for i in range(0, head_dim, LANES):
                    store(query, i, load(query, i) * query_scales[position])
            rotate(query, cos_sin, 1.0, head_dim, query)
            if is_given(key_means):
                rotate(query, key_mean, -1.0, head_dim, ptr_add(query_factors, (row * num_heads + head) * head_dim))
            if is_given(kv_scales):
                _hadamard_in_place(query, head_dim)
            if is_given(score_shifts):
                score_shifts[row * num_heads + head] = _dot(query, key_offset, head_dim)
        if not writes_cache:
            continue

        _apply_bias_and_norm(heads, biases, eps, has_norm, key_mean_square, gains, num_heads + kv_head, head_dim, key)
        rotate(key, cos_sin, 1.0, head_dim, key)
        if is_given(key_means):
            # Attention adds the offset back from bfloat16 cosines and sines, so the same ones must remove it.
            rounded_cos_sin = ptr_cast(value, np.uint16)  # The value's buffer is not in use yet.
            for i in range(0, head_dim, LANES):
                store(rounded_cos_sin, i, load(cos_sin, i))
            rotate(key_mean, rounded_cos_sin, 1.0, head_dim, temporary)
            _subtract_in_place(key, temporary, head_dim)
        if is_given(kv_scales):
            _hadamard_in_place(key, head_dim)
        _subtract_in_place(key, key_offset, head_dim)

        value_head = num_heads + num_kv_heads + kv_head
        _apply_bias_and_norm(heads, biases, eps, norms_values, _OF_EACH_HEAD, gains, value_head, head_dim, value)

        page = slot_mapping[row] // PAGE_SIZE
        token = slot_mapping[row] % PAGE_SIZE
        keys = ptr_add(key_cache, page * page_bytes)
        values = ptr_add(value_cache, page * page_bytes)
        scales = ptr_add(kv_scales, page * scales_page_stride)
        key_buffer = ptr_cast(temporary, np.uint8)
        write_key_and_value(key, value, key_buffer, keys, values, scales, kv_head, token, head_dim, is_fp8)


@jit
def popcount(bits: int) -> int:
    count = 0
    while bits:
        bits &= bits - 1
        count += 1
    return count


@jit
def _apply_bias_and_norm(
    heads: F32Ptr,
    biases: F32Ptr,
    eps: F32Ptr,
    has_norm: int,
    mean_square: float,
    gains: F32Ptr,
    head: int,
    head_dim: int,
    out: F32Ptr,
) -> None:
    squares = splat(0.0)
    for i in range(0, head_dim, LANES):
        biased = load(heads, head * head_dim + i) + load(biases, head * head_dim + i)
        store(out, i, biased)
        squares = fma(biased, biased, squares)

    divisor_square = reduce_sum(squares) / head_dim if mean_square == _OF_EACH_HEAD else mean_square
    inverse_rms = 1 / np.sqrt(divisor_square + eps[0]) if has_norm else 1.0
    for i in range(0, head_dim, LANES):
        store(out, i, load(out, i) * inverse_rms * load(gains, head * head_dim + i))


@jit
def _weighted_sum(terms: F32Ptr, weights: F32Ptr, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += terms[i] * weights[i]
    return total


@jit
def _dot(x: F32Ptr, y: F32Ptr, head_dim: int) -> float:
    sums = splat(0.0)
    for i in range(0, head_dim, LANES):
        sums = fma(load(x, i), load(y, i), sums)
    return reduce_sum(sums)


@jit
def _widen_cos_sin(cos_sin: F32Ptr, rotary_dim: int, head_dim: int, buffer: F32Ptr) -> F32Ptr:
    """`reference.widen_cos_sin`. It fills and returns `buffer` only if the row is narrower than a head."""
    if rotary_dim == head_dim:
        return cos_sin
    num_pairs = rotary_dim // 2
    for i in range(0, head_dim // 2, LANES):
        store(buffer, i, load(cos_sin, i) if i < num_pairs else splat(1.0))
        store(buffer, head_dim // 2 + i, load(cos_sin, num_pairs + i) if i < num_pairs else splat(0.0))
    return buffer


@jit
def rotate(x: F32Ptr, cos_sin: F32Ptr | BF16Ptr, direction: float, head_dim: int, out: F32Ptr) -> None:
    """`reference.apply_rope`, or its inverse if `direction` is -1."""
    half = head_dim // 2
    for i in range(0, half, LANES):
        low = load(x, i)
        high = load(x, half + i)
        cos = load(cos_sin, i)
        sin = load(cos_sin, half + i) * direction
        store(out, i, low * cos - high * sin)
        store(out, half + i, high * cos + low * sin)


@jit
def _hadamard_in_place(x: F32Ptr, head_dim: int) -> None:
    """`reference.hadamard`."""
    for start in range(0, head_dim, KV_SCALE_BLOCK):
        block = ptr_add(x, start)
        results = hadamard_block(load(block, 0), load(block, LANES), load(block, 2 * LANES), load(block, 3 * LANES))
        for index, result in enumerate(results):
            store(x, start + index * LANES, result * KV_SCALE_BLOCK**-0.5)


@jit
def _subtract_in_place(x: F32Ptr, other: F32Ptr, head_dim: int) -> None:
    for i in range(0, head_dim, LANES):
        store(x, i, load(x, i) - load(other, i))
