"""The log-probabilities of one token in each row, and of the row's likeliest tokens.

A program takes one row. It sums each block's exponentials, and then sums over the blocks.
"""

from dataclasses import fields

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.sampling.blocks import BLOCK_SIZE, MAX_BLOCKS, NEG_INF, load_block, max_and_argmax
from specfleet_kernels.interface import MAX_LOGPROBS, LogprobBuffers

_MAX_LOGPROBS = tl.constexpr(MAX_LOGPROBS)


def compute_logprobs(
    launcher: TritonLauncher, logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers
) -> None:
    num_rows, width = logits.shape
    launcher(_logprobs_kernel, (num_rows,), logits, width, vocab_size, sampled_ids, **vars(buffers), num_warps=8)


@triton.jit(do_not_specialize=["vocab_size", "sampled_ids", *(field.name for field in fields(LogprobBuffers))])
def _logprobs_kernel(
    logits: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    sampled_ids: tl.tensor,
    num_top_logprobs: tl.tensor,
    scored_ids: tl.tensor,
    listed_ids: tl.tensor,  # [num_rows, MAX_LOGPROBS]
    top_ids: tl.tensor,  # [num_rows, MAX_LOGPROBS]
    logprobs: tl.tensor,  # [num_rows, 1 + MAX_LOGPROBS]
    ranks: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0)
    blocks = tl.arange(0, MAX_BLOCKS)
    num_top = tl.load(num_top_logprobs + row)
    scored_id = tl.load(scored_ids + row)
    if num_top < 0:
        return
    logits += row.to(tl.int64) * width
    logprobs += row * (1 + _MAX_LOGPROBS)

    best_logits = tl.full((MAX_BLOCKS,), NEG_INF, tl.float32)
    exp_sums = tl.full((MAX_BLOCKS,), 0, tl.float32)
    best_ids = tl.full((MAX_BLOCKS,), 0, tl.float32)
    for block in range((vocab_size + BLOCK_SIZE - 1) // BLOCK_SIZE):
        x = load_block(logits, width, vocab_size, block)
        block_max, block_id = max_and_argmax(x, (tl.arange(0, BLOCK_SIZE) + block * BLOCK_SIZE).to(tl.float32))
        best_logits = tl.where(blocks == block, block_max, best_logits)
        best_ids = tl.where(blocks == block, block_id, best_ids)
        exp_sums = tl.where(blocks == block, tl.sum(tl.exp(x - block_max)), exp_sums)
    max_logit = tl.max(best_logits)
    log_sum = tl.log(tl.sum(tl.where(best_logits > NEG_INF, exp_sums * tl.exp(best_logits - max_logit), 0.0)))

    if scored_id >= 0:
        tl.store(ranks + row, _rank_of(scored_id, logits, width, vocab_size))
    scored_id = tl.where(scored_id < 0, tl.load(sampled_ids + row), scored_id)
    tl.store(logprobs, tl.load(logits + scored_id) - max_logit - log_sum)

    listed_ids += row * _MAX_LOGPROBS
    if tl.load(listed_ids) >= 0:
        for index in range(num_top):
            listed_id = tl.load(listed_ids + index)
            tl.store(top_ids + row * _MAX_LOGPROBS + index, listed_id)
            tl.store(logprobs + 1 + index, tl.load(logits + listed_id) - max_logit - log_sum)
        return

    # Each of the likeliest tokens is the best of some block, which is then searched for its successor.
    for rank in range(num_top):
        logit, token = max_and_argmax(best_logits, best_ids)
        tl.store(top_ids + row * _MAX_LOGPROBS + rank, token.to(tl.int32))
        tl.store(logprobs + 1 + rank, logit - max_logit - log_sum)

        token_block = token.to(tl.int32) // BLOCK_SIZE
        ids = (tl.arange(0, BLOCK_SIZE) + token_block * BLOCK_SIZE).to(tl.float32)
        values = load_block(logits, width, vocab_size, token_block)
        taken = (values > logit) | ((values == logit) & (ids <= token))
        next_logit, next_id = max_and_argmax(tl.where(taken, NEG_INF, values), ids)
        best_logits = tl.where(blocks == token_block, next_logit, best_logits)
        best_ids = tl.where(blocks == token_block, next_id, best_ids)


@triton.jit
def _rank_of(token: tl.tensor, logits: tl.tensor, width: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    logit = tl.load(logits + token)
    num_ahead = tl.full((BLOCK_SIZE,), 0, tl.int32)
    for block in range((vocab_size + BLOCK_SIZE - 1) // BLOCK_SIZE):
        x = load_block(logits, width, vocab_size, block)
        ids = tl.arange(0, BLOCK_SIZE) + block * BLOCK_SIZE
        num_ahead += ((x > logit) | ((x == logit) & (ids < token))).to(tl.int32)
    return 1 + tl.sum(num_ahead)
