"""Loads keys and values for the tensor cores, in blocks of `BLOCK_D` elements, each with its own FP8 scales."""

import triton
import triton.language as tl

from specfleet_kernels import interface

PAGE_SIZE = tl.constexpr(interface.PAGE_SIZE)
BLOCK_D = tl.constexpr(interface.KV_SCALE_BLOCK)


@triton.jit
def open_page(
    cache: tl.tuple,  # the kernel's tensors and page strides, with None for those that the layer lacks
    kv_head: tl.tensor,
    first_value_block: tl.tensor,
    page_id: tl.tensor,  # for all of the tokens or for each
    page_offsets: tl.tensor,  # [PAGE_SIZE], where each token is stored within its page
    positions: tl.tensor,  # [PAGE_SIZE], each token's logical position
    token_mask: tl.tensor,  # [PAGE_SIZE], the tokens that have been written; None for all. The others come as zeros.
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Returns one logical page's keys, cosines and sines, values, and scales.

    The first three are tuples of sources for `read_block`. The scales are a source for `read_scales`, and the index of
    the first value block's. What the cache lacks is an empty tuple. In latent attention, the rotary keys take the
    place of the cosines and sines, and the values have the keys' scales.
    """
    key_cache, value_cache, kv_scales, paged_cos_sin, page_stride, scales_page_stride, rotary_keys, rotary_stride = (
        cache
    )
    num_key_blocks: tl.constexpr = HEAD_DIM // BLOCK_D
    num_value_blocks: tl.constexpr = VALUE_DIM // BLOCK_D
    offsets = _page_start(page_id, page_stride) + kv_head * (PAGE_SIZE * HEAD_DIM) + page_offsets * HEAD_DIM
    keys = _block_sources(key_cache + offsets, token_mask, num_key_blocks, ARCH)
    values = _block_sources(value_cache + first_value_block * BLOCK_D + offsets, token_mask, num_value_blocks, ARCH)

    cos_sin: tl.tuple = ()
    if paged_cos_sin is not None:
        cos_sin = _block_sources(paged_cos_sin + positions * HEAD_DIM, token_mask, num_key_blocks, ARCH)
    if rotary_keys is not None:
        rotary_offsets = _page_start(page_id, rotary_stride) + page_offsets * BLOCK_D
        cos_sin = _block_sources(rotary_keys + rotary_offsets, token_mask, 1, ARCH)

    num_scales: tl.constexpr = 2 * num_key_blocks if rotary_keys is None else num_key_blocks
    scales: tl.tuple = ()
    if kv_scales is not None:
        head_start = _page_start(page_id, scales_page_stride) + kv_head * (num_scales * PAGE_SIZE)
        source = kv_scales + head_start + page_offsets
        if token_mask is not None:
            # Gathered one at a time, scales would take a pointer for each column of scores that a thread holds.
            pointers = source[:, None] + tl.arange(0, num_scales)[None, :] * PAGE_SIZE
            source = tl.load(pointers, mask=token_mask[:, None], other=0.0)
        scales = (source, num_scales - num_key_blocks + first_value_block)
    return keys, cos_sin, values, scales


@triton.jit
def read_scales(source: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns one scale of each token, [1, PAGE_SIZE]. These take many registers, so they are read just before use."""
    if source.dtype.is_ptr():
        scales = tl.load(source + index * PAGE_SIZE)
    else:
        scales = tl.sum(tl.where(tl.arange(0, source.shape[1])[None, :] == index, source, 0.0), 1)
    return scales[None, :]


@triton.jit
def read_block(source: tl.tensor, token_mask: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Returns [PAGE_SIZE, BLOCK_D]: float16 from FP8, and otherwise bfloat16."""
    block = source
    if source.dtype.is_ptr():
        block = tl.load(source) if token_mask is None else tl.load(source, mask=token_mask[:, None], other=0.0)
        if block.dtype == tl.uint8:
            block = _fp8_to_float16(block, ARCH)
    return block


@triton.jit
def _page_start(page_id: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Without signs, the 64-bit product is one instruction."""
    return (page_id.to(tl.uint32).to(tl.uint64) * stride.to(tl.uint32).to(tl.uint64)).to(tl.int64)


@triton.jit
def _block_sources(
    first_elements: tl.tensor, token_mask: tl.tensor, NUM_BLOCKS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """Hopper multiplies blocks from shared memory, so it reads them all at once and needs one barrier for them.

    Elsewhere a block takes many registers, so its source is its pointers, and it is read just before use.
    """
    sources: tl.tuple = ()
    for block in tl.static_range(NUM_BLOCKS):
        pointers = first_elements[:, None] + tl.arange(0, BLOCK_D)[None, :] + block * BLOCK_D
        sources += (read_block(pointers, token_mask, ARCH) if ARCH == 90 else pointers,)
    return sources


@triton.jit
def _fp8_to_float16(data: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The conversion is exact."""
    if ARCH >= 89:
        values = data.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # This moves the fields to their places in a float16, clears the sign's copy, and corrects the bias.
        bits = data.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values
