"""Applies a `QKVTransform`, and writes keys and values to the cache.

The grid is (rows, query, key and value heads), and a program is one warp.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.attention.pages import BLOCK_D, PAGE_SIZE
from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import popcount, quantize, to_bfloat16
from specfleet_kernels.interface import KV_SCALE_BLOCK, AttentionMetadata, KVCache, QKVTransform

_HADAMARD_LEVELS = tl.constexpr(KV_SCALE_BLOCK.bit_length() - 1)
_HADAMARD_SCALE = tl.constexpr(KV_SCALE_BLOCK**-0.5)
_BLOCK_SUMS = tl.constexpr(256)


def rope_and_cache(
    launcher: TritonLauncher,
    qkv: Tensor,
    transform: QKVTransform,
    metadata: AttentionMetadata,
    cache: KVCache,
    layer: int,
) -> None:
    num_tokens, heads_per_row, head_dim = qkv.shape
    key_cache, value_cache, kv_scales = cache.layer_tensors(layer)
    shared = transform.shared_key_offset
    projection_norm = transform.projection_norm
    rotary_dim = transform.cos_sin_cache.shape[1]
    # The usual optional steps are chosen at run time, to keep the compiled kernels few, and an unused tensor has a
    # placeholder. The rare ones are None, so that the layers without them pay nothing.
    launcher(
        _rope_and_cache_kernel,
        (num_tokens, len(transform.biases)),
        qkv=qkv,
        biases=transform.biases,
        eps=-1.0 if transform.norm_eps is None else float(transform.norm_eps),
        norms_values=int(transform.norms_values),
        square_sums=None if projection_norm is None else projection_norm.square_sums,
        block_weights=None if projection_norm is None else projection_norm.block_weights,
        num_norm_blocks=0 if projection_norm is None else projection_norm.block_weights.shape[1],
        gains=transform.gains,
        query_scales=transform.query_scales,
        cos_sin_cache=transform.cos_sin_cache if rotary_dim else launcher.scratch,
        rotary_dim=rotary_dim,
        key_offsets=transform.key_offsets,
        key_means=launcher.scratch if shared is None else shared.means,
        query_factors=launcher.scratch if shared is None else shared.query_factors,
        has_shared_offset=int(shared is not None),
        score_shifts=None if transform.sinks is None else transform.sinks.score_shifts,
        prefix_lens=metadata.prefix_lens,
        tree_masks=metadata.tree_masks,
        slot_mapping=metadata.slot_mapping,
        key_cache=key_cache,
        value_cache=value_cache,
        kv_scales=kv_scales,
        page_stride=key_cache.stride(0),
        scales_page_stride=0 if kv_scales is None else kv_scales.stride(0),
        heads_per_row=heads_per_row,
        num_kv_heads=len(transform.key_offsets),
        group_size=transform.num_heads // len(transform.key_offsets),
        HEAD_DIM=head_dim,
        num_warps=1,
    )


@triton.jit(
    do_not_specialize=[
        "norms_values",
        "num_norm_blocks",
        "has_shared_offset",
        "prefix_lens",
        "tree_masks",
        "slot_mapping",
        "heads_per_row",
        "num_kv_heads",
        "group_size",
    ]
)
def _rope_and_cache_kernel(
    qkv: tl.tensor,  # [num_tokens, heads_per_row, HEAD_DIM]
    biases: tl.tensor,
    eps: tl.tensor,  # negative if there is no norm
    norms_values: tl.tensor,
    square_sums: tl.tensor,  # [num_tokens, num_norm_blocks], or None without a `ProjectionNorm`
    block_weights: tl.tensor,  # [2, num_norm_blocks]
    num_norm_blocks: tl.tensor,
    gains: tl.tensor,
    query_scales: tl.tensor,  # may be None
    cos_sin_cache: tl.tensor,  # [num_positions, rotary_dim]
    rotary_dim: tl.tensor,
    key_offsets: tl.tensor,
    key_means: tl.tensor,
    query_factors: tl.tensor,  # [num_tokens, num_heads, HEAD_DIM]
    has_shared_offset: tl.tensor,
    score_shifts: tl.tensor,  # [num_tokens, num_heads], or None without sinks
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    slot_mapping: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    kv_scales: tl.tensor,  # None for a BF16 cache
    page_stride: tl.tensor,
    scales_page_stride: tl.tensor,
    heads_per_row: tl.tensor,
    num_kv_heads: tl.tensor,
    group_size: tl.tensor,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    is_query = head < group_size * num_kv_heads
    is_value = head >= (group_size + 1) * num_kv_heads
    kv_head = tl.where(is_query, head // group_size, head % num_kv_heads)
    d = tl.arange(0, HEAD_DIM)[None, :]

    # The previous kernel writes none of these, so they are loaded before waiting for it.
    prefix_len = tl.load(prefix_lens + row)
    tree_mask = tl.load(tree_masks + row)
    slot = tl.load(slot_mapping + row)
    bias = tl.load(biases + head * HEAD_DIM + d)
    gain = tl.load(gains + head * HEAD_DIM + d)
    key_offset = tl.load(key_offsets + kv_head * HEAD_DIM + d)
    mean_low, mean_high = load_halves(key_means + kv_head * HEAD_DIM, has_shared_offset * HEAD_DIM, HEAD_DIM)
    position = (prefix_len + popcount(tree_mask) - 1).to(tl.int64)
    cos, sin = load_halves(cos_sin_cache + position * rotary_dim, tl.minimum(tree_mask, 1) * rotary_dim, HEAD_DIM)
    pdl_wait_and_trigger(ARCH)
    if tree_mask == 0:
        return

    qkv += (row * heads_per_row + head) * HEAD_DIM + d
    x = tl.load(qkv) + bias
    if (eps >= 0) & (head < (group_size + 1 + norms_values) * num_kv_heads):
        if square_sums is None:
            mean_square = tl.sum(x * x, 1) / HEAD_DIM
        else:
            weights = block_weights + tl.where(is_query, 0, num_norm_blocks)
            mean_square = _weighted_sum(square_sums + row * num_norm_blocks, weights, num_norm_blocks)
        x *= tl.rsqrt(mean_square + eps)[:, None]
    x *= gain
    if query_scales is not None:
        x *= tl.load(query_scales + position, mask=is_query, other=1.0)
    page = (slot // PAGE_SIZE).to(tl.int64)
    place = (page * page_stride, page * scales_page_stride, kv_head, slot % PAGE_SIZE)
    if is_value:
        write_to_cache(x, value_cache, kv_scales, place, IS_VALUE=1)
        return

    x = rotate(x, cos, sin)
    if has_shared_offset != 0:
        if is_query:
            tl.store(
                query_factors + (row * group_size * num_kv_heads + head) * HEAD_DIM + d,
                rotate(x, mean_low, -mean_high),
            )
        else:
            # Attention adds the offset back from bfloat16 cosines and sines, so the same ones must remove it.
            mean = tl.where(d < HEAD_DIM // 2, mean_low, mean_high)
            x -= rotate(mean, to_bfloat16(cos).to(tl.float32), to_bfloat16(sin).to(tl.float32))
    if kv_scales is not None:
        x = _hadamard(x)
    if is_query:
        tl.store(qkv, x)
        if score_shifts is not None:
            tl.store(score_shifts + row * group_size * num_kv_heads + head, tl.sum(x * key_offset))
    else:
        write_to_cache(x - key_offset, key_cache, kv_scales, place, IS_VALUE=0)


@triton.jit
def load_halves(vector: tl.tensor, length: tl.tensor, HEAD_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads each half of a vector as `reference.widen_cos_sin` pads it, and repeats that to make [1, HEAD_DIM]."""
    pair = tl.arange(0, HEAD_DIM)[None, :] % (HEAD_DIM // 2)
    num_pairs = length // 2
    low = tl.load(vector + pair, mask=pair < num_pairs, other=1.0)
    return low, tl.load(vector + num_pairs + pair, mask=pair < num_pairs, other=0.0)


@triton.jit
def _weighted_sum(terms: tl.tensor, weights: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns a tensor of one element."""
    sums = tl.full((1, _BLOCK_SUMS), 0, tl.float32)
    for start in tl.range(0, count, _BLOCK_SUMS, num_stages=1):
        i = start + tl.arange(0, _BLOCK_SUMS)[None, :]
        sums += tl.load(terms + i, mask=i < count, other=0.0) * tl.load(weights + i, mask=i < count, other=0.0)
    return tl.sum(sums, 1)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """`reference.apply_rope`."""
    half: tl.constexpr = x.shape[1] // 2
    return x * cos + _xor_shuffle(x, half) * tl.where(tl.arange(0, 2 * half)[None, :] < half, -sin, sin)


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """`reference.hadamard`."""
    d = tl.arange(0, x.shape[1])[None, :]
    for level in tl.static_range(_HADAMARD_LEVELS):
        x = _xor_shuffle(x, 1 << level) + tl.where((d & (1 << level)) == 0, x, -x)
    return x * _HADAMARD_SCALE


@triton.jit
def _xor_shuffle(x: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Swaps the elements whose indices differ in just this bit."""
    return tl.gather(x, tl.broadcast_to(tl.arange(0, x.shape[1])[None, :] ^ BIT, x.shape), 1)


@triton.jit
def write_to_cache(
    x: tl.tensor,
    cache: tl.tensor,
    kv_scales: tl.tensor,
    place: tl.tuple,  # where the page starts in the cache and in the scales, the KV head, and the token in the page
    IS_VALUE: tl.constexpr,
) -> None:
    """Writes a key or a value [1, head_dim] as one token of one KV head's part of a page."""
    page_start, scales_start, kv_head, page_offset = place
    num_d_blocks: tl.constexpr = x.shape[1] // BLOCK_D
    x = tl.reshape(x, (num_d_blocks, BLOCK_D))
    blocks = tl.arange(0, num_d_blocks)
    if kv_scales is None:
        data = to_bfloat16(x)
    else:
        data, scales = quantize(x)
        scale_rows = (kv_head * 2 + IS_VALUE) * num_d_blocks + blocks
        tl.store(kv_scales + scales_start + scale_rows * PAGE_SIZE + page_offset, scales)
    block_indices = (kv_head * PAGE_SIZE + page_offset) * num_d_blocks + blocks[:, None]
    tl.store(cache + page_start + block_indices * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], data)
