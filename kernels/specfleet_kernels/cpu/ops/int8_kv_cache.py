"""The CPU's layout of an INT8 KV cache. Its tensors have the usual shapes, but only these kernels can read them.

A head page has 4 KiB for each `KV_SCALE_BLOCK` elements of its keys, and as much for its values. Each is a matrix of 16
steps by 64 words, and a word is the four codes that one instruction multiplies:

    keys:   a step is four elements, and a word is one token's. The codes are stored plus `CODE_OFFSET`.
    values: a step is four tokens, and a word is one element's. The codes are signed.
"""

import numpy as np

from specfleet_kernels.cpu.compiler import jit
from specfleet_kernels.cpu.int8_microkernel import CODE_OFFSET, CODES_PER_STEP
from specfleet_kernels.cpu.ops.int8_quantize import block_scale
from specfleet_kernels.cpu.simd import (
    LANES,
    BytePtr,
    F32Ptr,
    Vec,
    from_bits,
    load,
    prefetch_to_l2,
    ptr_add,
    ptr_cast,
    store,
    to_bits,
)
from specfleet_kernels.cpu.vector_math import ROUNDING_BIAS
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE


@jit
def prefetch_token(keys: BytePtr, values: BytePtr, token: int, head_dim: int) -> None:
    """Asks for the lines of a head page that `write_token` will change, each of which is a miss while decoding."""
    for step in range(head_dim // CODES_PER_STEP):
        prefetch_to_l2(ptr_add(ptr_cast(keys, np.int32), step * PAGE_SIZE + token))
    for i in range(0, head_dim, LANES):
        prefetch_to_l2(_value_words(values, token, i))


@jit
def write_token(
    key: F32Ptr,
    value: F32Ptr,
    key_buffer: BytePtr,
    keys: BytePtr,
    values: BytePtr,
    scales: F32Ptr,
    token: int,
    head_dim: int,
) -> None:
    """`keys`, `values` and `scales` are a head page's."""
    for column in range(0, head_dim, KV_SCALE_BLOCK):
        key_scale = scales[column + token] = block_scale(ptr_add(key, column))
        value_scale = scales[head_dim + column + token] = block_scale(ptr_add(value, column))
        for i in range(column, column + KV_SCALE_BLOCK, LANES):
            store(key_buffer, i, to_bits(load(key, i) * (np.float32(1) / key_scale) + ROUNDING_BIAS) + CODE_OFFSET)
            _store_values(values, token, i, to_bits(load(value, i) * (np.float32(1) / value_scale) + ROUNDING_BIAS))

    for step in range(head_dim // CODES_PER_STEP):
        ptr_cast(keys, np.int32)[step * PAGE_SIZE + token] = ptr_cast(key_buffer, np.int32)[step]


@jit
def copy_token(
    keys: BytePtr, values: BytePtr, src_start: int, src_token: int, dst_start: int, dst_token: int, head_dim: int
) -> None:
    """Copies the codes between the head pages that start at these bytes."""
    src_keys = ptr_cast(ptr_add(keys, src_start), np.int32)
    dst_keys = ptr_cast(ptr_add(keys, dst_start), np.int32)
    for step in range(head_dim // CODES_PER_STEP):
        dst_keys[step * PAGE_SIZE + dst_token] = src_keys[step * PAGE_SIZE + src_token]
    for i in range(0, head_dim, LANES):
        words = to_bits(load(_value_words(ptr_add(values, src_start), src_token, i), 0))
        _store_values(ptr_add(values, dst_start), dst_token, i, words >> _value_shift(src_token))


@jit
def _store_values(values: BytePtr, token: int, element: int, codes: Vec) -> None:
    """Stores the low bytes of `codes`, and keeps the three other tokens' bytes of each word."""
    words = _value_words(values, token, element)
    shift = _value_shift(token)
    others = to_bits(load(words, 0)) & ~(0xFF << shift)
    store(words, 0, from_bits(others | ((codes & 0xFF) << shift)))


@jit
def _value_words(values: BytePtr, token: int, element: int) -> F32Ptr:
    step = (element // KV_SCALE_BLOCK * PAGE_SIZE + token) // CODES_PER_STEP
    return ptr_add(ptr_cast(values, np.float32), step * KV_SCALE_BLOCK + element % KV_SCALE_BLOCK)


@jit
def _value_shift(token: int) -> int:
    return 8 * (token % CODES_PER_STEP)
