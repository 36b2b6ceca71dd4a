"""The log-probabilities of one token in each row, and of the row's likeliest tokens. A task is one row."""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch
from specfleet_kernels.cpu.ops.sample import NO_THRESHOLD, argmax_above, copy_logits, exp_sum_above
from specfleet_kernels.cpu.simd import LANES, F32Ptr, I32Ptr, ptr_add
from specfleet_kernels.interface import MAX_LOGPROBS, LogprobBuffers


def compute_logprobs(logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers) -> KernelLaunch:
    num_rows, width = logits.shape
    return logprobs_kernel.bind(
        grid=num_rows,
        scratch_floats=width + LANES,
        logits=logits,
        sampled_ids=sampled_ids,
        num_top_logprobs=buffers.num_top_logprobs,
        scored_ids=buffers.scored_ids,
        listed_ids=buffers.listed_ids,
        top_ids=buffers.top_ids,
        logprobs=buffers.logprobs,
        ranks=buffers.ranks,
        width=width,
        vocab_size=vocab_size,
    )


@CpuKernel
def logprobs_kernel(
    row: int,
    scratch: F32Ptr,
    logits: F32Ptr,  # [num_rows, width]
    sampled_ids: I32Ptr,
    num_top_logprobs: I32Ptr,
    scored_ids: I32Ptr,
    listed_ids: I32Ptr,  # [num_rows, MAX_LOGPROBS]
    top_ids: I32Ptr,  # [num_rows, MAX_LOGPROBS]
    logprobs: F32Ptr,  # [num_rows, 1 + MAX_LOGPROBS]
    ranks: I32Ptr,
    width: int,
    vocab_size: int,
) -> None:
    if num_top_logprobs[row] < 0:
        return
    x = scratch
    copy_logits(ptr_add(logits, row * width), x, vocab_size)
    max_logit = x[argmax_above(x, x, vocab_size, NO_THRESHOLD)]
    log_sum = np.log(exp_sum_above(x, vocab_size, max_logit, NO_THRESHOLD))

    out = ptr_add(logprobs, row * (1 + MAX_LOGPROBS))
    scored_id = sampled_ids[row] if scored_ids[row] < 0 else scored_ids[row]
    out[0] = x[scored_id] - max_logit - log_sum

    if scored_ids[row] >= 0:
        scored_logit = x[scored_id]
        num_ahead = 0
        for other in range(vocab_size):
            num_ahead += (x[other] > scored_logit) | ((x[other] == scored_logit) & (other < scored_id))
        ranks[row] = 1 + num_ahead

    listed = ptr_add(listed_ids, row * MAX_LOGPROBS)
    for rank in range(num_top_logprobs[row]):
        token = argmax_above(x, x, vocab_size, NO_THRESHOLD) if listed[0] < 0 else listed[rank]
        top_ids[row * MAX_LOGPROBS + rank] = token
        out[1 + rank] = x[token] - max_logit - log_sum
        x[token] = -np.inf
