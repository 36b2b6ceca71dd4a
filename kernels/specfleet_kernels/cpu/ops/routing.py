"""Routes rows to their experts, and combines the experts' outputs.

A task is one row, except that a single task groups all the pairs by expert. A row's experts are summed in order of id.
"""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.ops.norm import fill_norm_block, output_norm_arguments
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    F32Ptr,
    I32Ptr,
    Vec,
    absolute,
    fma,
    load,
    maximum,
    ptr_add,
    reduce_max,
    splat,
    store,
    where,
)
from specfleet_kernels.cpu.vector_math import exp
from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm, ExpertRouting
from specfleet_kernels.reference.routing import MIN_SCORE_SUM

MIN_LOGIT = -1e30  # replaces NaN and -inf, so that every row finds `top_k` distinct experts
EXCLUDED = 4 * MIN_LOGIT  # the choice score of an expert outside the best groups
CHOSEN = -np.inf  # replaces the choice score of an expert or a group once it is chosen


def route_to_experts(router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> list[KernelLaunch]:
    num_rows, top_k = routing.topk_ids.shape
    num_experts = len(routing.expert_num_pairs)
    width = router_logits.shape[1]
    rules = routing.rules
    choose = _choose_experts_kernel.bind(
        grid=num_rows,
        scratch_floats=3 * (width + LANES),
        router_logits=router_logits,
        tree_masks=tree_masks,
        topk_ids=routing.topk_ids,
        topk_weights=routing.topk_weights,
        renormalize=routing.renormalize,
        scaling_factor=float(routing.scaling_factor),
        remainder_offset=rules.remainder_offset,
        logit_biases=rules.logit_biases,
        has_logit_biases=rules.logit_biases is not None,
        uses_sigmoid=rules.sigmoid,
        correction_biases=rules.correction_biases,
        has_correction_biases=rules.correction_biases is not None,
        num_groups=rules.num_groups,
        top_k_groups=rules.top_k_groups,
        expert_scales=rules.expert_scales,
        has_expert_scales=rules.expert_scales is not None,
        width=width,
        num_experts=num_experts,
        top_k=top_k,
    )
    group = _group_by_expert_kernel.bind(
        grid=1,
        topk_ids=routing.topk_ids,
        expert_num_pairs=routing.expert_num_pairs,
        expert_pairs=routing.expert_pairs,
        num_rows=num_rows,
        num_experts=num_experts,
        top_k=top_k,
    )
    return [choose, group]


def combine_experts(
    expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None
) -> KernelLaunch:
    num_rows, hidden_size = out.shape
    shared = routing.shared_expert
    return _combine_kernel.bind(
        grid=num_rows,
        expert_outputs=expert_outputs,
        topk_weights=routing.topk_weights,
        weights_on_inputs=routing.weights_on_inputs,
        shared_outputs=None if shared is None else shared.outputs,
        shared_gates=None if shared is None else shared.router_logits[0, shared.gate_column :],
        shared_gate_stride=0 if shared is None else shared.router_logits.shape[1],
        out=out,
        top_k=routing.topk_ids.shape[1],
        hidden_size=hidden_size,
        **output_norm_arguments(norm),
    )


@CpuKernel
def _choose_experts_kernel(
    row: int,
    scratch: F32Ptr,
    router_logits: F32Ptr,  # [num_rows, width]
    tree_masks: I32Ptr,
    topk_ids: I32Ptr,
    topk_weights: F32Ptr,
    renormalize: int,
    scaling_factor: F32Ptr,
    remainder_offset: int,
    logit_biases: F32Ptr,
    has_logit_biases: int,
    uses_sigmoid: int,
    correction_biases: F32Ptr,
    has_correction_biases: int,
    num_groups: int,
    top_k_groups: int,
    expert_scales: F32Ptr,
    has_expert_scales: int,
    width: int,
    num_experts: int,
    top_k: int,
) -> None:
    choice_scores = scratch  # what the experts are ranked by, which starts as their logits
    for i in range(0, num_experts, LANES):
        logits = load(router_logits, row * width + i)
        if remainder_offset:
            logits = logits + load(router_logits, row * width + remainder_offset + i)
        if has_logit_biases:
            logits = logits + load(logit_biases, i)
        store(choice_scores, i, maximum(logits, MIN_LOGIT))
    store(choice_scores, num_experts, splat(-np.inf))

    scores = ptr_add(scratch, width + LANES)  # A softmax's are not yet divided by their sum.
    max_logit = _max_value(choice_scores, num_experts)
    for i in range(0, num_experts, LANES):
        logits = load(choice_scores, i)
        store(scores, i, _sigmoid(logits) if uses_sigmoid else exp(logits - max_logit))
        if has_correction_biases:
            store(choice_scores, i, maximum(load(scores, i) + load(correction_biases, i), MIN_LOGIT))
    store(choice_scores, num_experts, splat(-np.inf))

    if num_groups > 1:
        group_scores = ptr_add(scores, width + LANES)
        _exclude_groups(choice_scores, num_experts // num_groups, group_scores, num_groups, top_k_groups)
    _mark_highest(choice_scores, num_experts, top_k)

    denominator = 1.0
    if renormalize or not uses_sigmoid:
        denominator = MIN_SCORE_SUM
        for expert in range(num_experts):
            if choice_scores[expert] == CHOSEN or not renormalize:
                denominator += scores[expert]

    pair = row * top_k
    for expert in range(num_experts):
        if choice_scores[expert] == CHOSEN:
            weight = scores[expert] / denominator * scaling_factor[0]
            topk_ids[pair] = expert if tree_masks[row] else -1
            topk_weights[pair] = weight * expert_scales[expert] if has_expert_scales else weight
            pair += 1


@jit
def _sigmoid(x: Vec) -> Vec:
    small = exp(0.0 - absolute(x))
    return where(x > 0.0, 1.0, small) / (small + 1.0)


@jit
def _exclude_groups(
    choice_scores: F32Ptr, group_size: int, group_scores: F32Ptr, num_groups: int, top_k_groups: int
) -> None:
    for group in range(num_groups):
        best = np.float32(EXCLUDED)
        second = best
        for expert in range(group * group_size, (group + 1) * group_size):
            second = max(second, min(best, choice_scores[expert]))
            best = max(best, choice_scores[expert])
        group_scores[group] = best + second
    store(group_scores, num_groups, splat(-np.inf))

    _mark_highest(group_scores, num_groups, top_k_groups)
    for group in range(num_groups):
        if group_scores[group] != CHOSEN:
            for expert in range(group * group_size, (group + 1) * group_size):
                choice_scores[expert] = EXCLUDED


@jit
def _mark_highest(x: F32Ptr, count: int, top_k: int) -> None:
    """Sets the `top_k` highest values to `CHOSEN`. `x` holds no NaN, and is followed by a vector of -inf."""
    for _ in range(top_k):
        best = _max_value(x, count)
        index = 0
        while reduce_max(load(x, index)) != best:
            index += LANES
        while x[index] != best:
            index += 1
        x[index] = CHOSEN


@jit
def _max_value(x: F32Ptr, count: int) -> float:
    maxima = splat(-np.inf)
    for i in range(0, count, LANES):
        maxima = maximum(load(x, i), maxima)
    return reduce_max(maxima)


@CpuKernel
def _group_by_expert_kernel(
    task: int,
    scratch: F32Ptr,
    topk_ids: I32Ptr,
    expert_num_pairs: I32Ptr,
    expert_pairs: I32Ptr,
    num_rows: int,
    num_experts: int,
    top_k: int,
) -> None:
    for expert in range(num_experts):
        expert_num_pairs[expert] = 0
    for pair in range(num_rows * top_k):
        expert = topk_ids[pair]
        if expert >= 0:
            expert_pairs[expert * num_rows + expert_num_pairs[expert]] = pair
            expert_num_pairs[expert] += 1


@CpuKernel
def _combine_kernel(
    row: int,
    scratch: F32Ptr,
    expert_outputs: F32Ptr,  # [num_rows * top_k, hidden_size]
    topk_weights: F32Ptr,
    weights_on_inputs: int,
    shared_outputs: F32Ptr,
    shared_gates: F32Ptr,  # the first row's logit
    shared_gate_stride: int,  # 0 if there is no gated shared expert
    out: F32Ptr,
    top_k: int,
    hidden_size: int,
    norm_weight: F32Ptr,
    norm_weighted: BF16Ptr,
    norm_square_sums: F32Ptr,
    fills_norm: int,
) -> None:
    shared_weight = _sigmoid(splat(shared_gates[row * shared_gate_stride] if shared_gate_stride else 0.0))
    for i in range(0, hidden_size, LANES):
        acc = load(out, row * hidden_size + i)
        for pair in range(row * top_k, (row + 1) * top_k):
            weight = np.float32(1) if weights_on_inputs else topk_weights[pair]
            acc = fma(load(expert_outputs, pair * hidden_size + i), weight, acc)
        if shared_gate_stride:
            acc = fma(load(shared_outputs, row * hidden_size + i), shared_weight, acc)
        store(out, row * hidden_size + i, acc)

    if fills_norm:
        for column in range(0, hidden_size, WIDTH_ALIGNMENT):
            offset = row * hidden_size + column
            fill_norm_block(ptr_add(out, offset), ptr_add(norm_weight, column), norm_weighted, norm_square_sums, offset)
