"""The arithmetic of attention: an online softmax over pages, and the merging of partial results.

Queries run down each matrix and tokens across it, so queries are the tensor cores' left operand. Queries and
accumulators are tuples, with a matrix [BLOCK_Q, BLOCK_D] for each block of a head.

A partial result is a tuple of a shift, the sum of `exp2(score - shift)`, and the accumulators. A query that sees
nothing of a page, or is merged with an empty partial result, keeps its bits: it is scaled by exactly one and gains
exactly zero.

An FP8 cache is multiplied in float16, to which the hardware widens it in one instruction. A key's scale multiplies its
column of scores, and a value's scale its column of probabilities. Float16 has a narrow range, so both left operands are
brought near one. Each query is divided by a power of two, and the shift is not the highest score but the highest
`score + log2(value scale)`. With a BF16 cache, everything is bfloat16 and the shift is the highest score.
"""

import triton
import triton.language as tl

from specfleet_kernels.gpu.attention.pages import BLOCK_D, PAGE_SIZE, read_block, read_scales
from specfleet_kernels.gpu.numerics import INTERPRETED, dot, to_bfloat16

BLOCK_Q = tl.constexpr(64)  # queries in a tile, which is the height of Hopper's matrix instruction
MIN_SHIFT = tl.constexpr(-1e30)  # the shift before any token; it is finite, so that the difference of two is never NaN
_MIN_QUERY_SCALE = tl.constexpr(2.0**-60)  # It keeps a query of zeros from being divided by zero.
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_BITS_OF_256 = tl.constexpr(0x43800000)
_LOG2_BIAS = tl.constexpr(256.0 + 127.0)


@triton.jit
def load_queries(
    pointers: tl.tensor,  # [BLOCK_Q], to each query's first element
    factor_pointers: tl.tensor,  # the same for its factors, or for its rotary part in latent attention, or None
    query_mask: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    FACTOR_DIM: tl.constexpr,
    IS_FP8: tl.constexpr,
) -> tl.tuple:
    """Returns the blocks of the queries, the blocks of their factors, and what to multiply each query's scores by."""
    d = tl.arange(0, BLOCK_D)[None, :]
    mask = query_mask[:, None]
    exact: tl.tuple = ()
    magnitudes = tl.full((BLOCK_Q, BLOCK_D), _MIN_QUERY_SCALE, tl.float32)
    for block in tl.static_range(HEAD_DIM // BLOCK_D):
        exact += (tl.load(pointers[:, None] + block * BLOCK_D + d, mask=mask, other=0.0).to(tl.float32),)
        magnitudes = tl.maximum(magnitudes, tl.abs(exact[block]))

    if IS_FP8:
        exponents = tl.max(magnitudes, 1).to(tl.int32, bitcast=True) & _EXPONENT_BITS
        query_scales = exponents.to(tl.float32, bitcast=True)
    else:
        query_scales = tl.full((BLOCK_Q,), 1, tl.float32)
    inverses = (1.0 / query_scales)[:, None]

    queries: tl.tuple = ()
    factors: tl.tuple = ()
    for block in tl.static_range(HEAD_DIM // BLOCK_D):
        queries += ((exact[block] * inverses).to(tl.float16) if IS_FP8 else to_bfloat16(exact[block]),)
        if factor_pointers is not None and block < FACTOR_DIM // BLOCK_D:
            exact_factors = tl.load(factor_pointers[:, None] + block * BLOCK_D + d, mask=mask, other=0.0)
            factors += (to_bfloat16(exact_factors * inverses),)
    return queries, factors, (query_scales * scale_log2)[:, None]


@triton.jit
def empty_partial(NUM_QUERIES: tl.constexpr, NUM_BLOCKS: tl.constexpr, BLOCK_WIDTH: tl.constexpr) -> tl.tuple:
    acc: tl.tuple = ()
    for _ in tl.static_range(NUM_BLOCKS):
        acc += (tl.full((NUM_QUERIES, BLOCK_WIDTH), 0, tl.float32),)
    return tl.full((NUM_QUERIES,), MIN_SHIFT, tl.float32), tl.full((NUM_QUERIES,), 0, tl.float32), acc


@triton.jit
def attend_to_page(
    partial: tl.tuple,
    queries: tl.tuple,  # from `load_queries`
    page: tl.tuple,  # from `open_page`
    token_mask: tl.tensor,  # the one that the page was opened with
    visible: tl.tensor,  # [BLOCK_Q, PAGE_SIZE], the tokens that each query attends to; None for all
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Updates the online softmax with one logical page of tokens."""
    shift, exp_sum, acc = partial
    _, _, score_scales = queries
    _, _, values, scales = page
    is_fp8: tl.constexpr = len(scales) > 0

    scores = _scores(queries, page, token_mask, ARCH)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))

    if not is_fp8:
        page_shift = tl.max(tl.max(scores, 1, keep_dims=True) * score_scales, 1)
    else:
        source, first_value_scale = scales
        value_scales: tl.tuple = ()
        for block in tl.static_range(len(acc)):
            value_scales += (read_scales(source, first_value_scale + block),)
        largest = value_scales[0]
        for block in tl.static_range(1, len(acc)):
            largest = tl.maximum(largest, value_scales[block])
        page_shift = tl.max(tl.fma(scores, score_scales, _biased_log2(largest)), 1) - _LOG2_BIAS

    new_shift = tl.maximum(shift, page_shift)
    rescale = tl.exp2(shift - new_shift)
    p = tl.exp2(tl.fma(scores, score_scales, -new_shift[:, None]))
    new_exp_sum = tl.fma(exp_sum, rescale, tl.sum(p, 1))

    # All the weights are made before the first product, which frees the registers of `p` and of the scales.
    weights: tl.tuple = ()
    for block in tl.static_range(len(acc)):
        weights += ((p * value_scales[block]).to(tl.float16) if is_fp8 else to_bfloat16(p),)
    new_acc: tl.tuple = ()
    for block in tl.static_range(len(acc)):
        v = read_block(values[block], token_mask, ARCH)
        new_acc += (_dot(weights[block], v, acc[block] * rescale[:, None]),)
    return new_shift, new_exp_sum, new_acc


@triton.jit
def merge_partials(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    left_shift, left_exp_sum, left_acc = left
    right_shift, right_exp_sum, right_acc = right
    shift = tl.maximum(left_shift, right_shift)
    left_scale = tl.exp2(left_shift - shift)
    right_scale = tl.exp2(right_shift - shift)
    acc: tl.tuple = ()
    for block in tl.static_range(len(left_acc)):
        acc += (left_acc[block] * left_scale[:, None] + right_acc[block] * right_scale[:, None],)
    return shift, left_exp_sum * left_scale + right_exp_sum * right_scale, acc


@triton.jit
def _scores(queries: tl.tuple, page: tl.tuple, token_mask: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Returns [BLOCK_Q, PAGE_SIZE], which has yet to be multiplied by each query's own scale."""
    query_blocks, factor_blocks, _ = queries
    keys, cos_sin, _, scales = page
    zeros = tl.full((BLOCK_Q, PAGE_SIZE), 0, tl.float32)
    scores = zeros
    for block in tl.static_range(len(keys)):
        k = tl.trans(read_block(keys[block], token_mask, ARCH))
        if len(scales) > 0:
            unscaled = _dot(query_blocks[block], k, zeros)
            scores = tl.fma(unscaled, read_scales(scales[0], block), scores)
        else:
            scores = _dot(query_blocks[block], k, scores)
    for block in tl.static_range(len(cos_sin)):
        scores = _dot(factor_blocks[block], tl.trans(read_block(cos_sin[block], token_mask, ARCH)), scores)
    return scores


@triton.jit
def _biased_log2(x: tl.tensor) -> tl.tensor:
    """`log2(x) + _LOG2_BIAS` to within 0.09, in one instruction: the exponent becomes the mantissa of a float."""
    return ((x.to(tl.uint32, bitcast=True) >> 8) + _BITS_OF_256).to(tl.float32, bitcast=True)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`numerics.dot`, for float16 too."""
    if INTERPRETED and a.dtype == tl.float16:
        acc += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        acc = dot(a, b, acc)
    return acc
