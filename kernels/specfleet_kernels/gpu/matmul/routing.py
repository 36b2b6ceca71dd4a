"""Routes rows to their experts, and combines the experts' outputs.

Choosing experts takes a program for each row, and grouping the pairs one for each expert. The combining kernel's grid
is (rows, blocks of columns), and it adds a row's experts in order of id.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.norm import BLOCK_SIZE, fill_norm, norm_tensors
from specfleet_kernels.interface import MAX_EXPERTS, DeferredNorm, ExpertRouting
from specfleet_kernels.reference.routing import MIN_SCORE_SUM

BLOCK_EXPERTS = tl.constexpr(MAX_EXPERTS)
_BLOCK_PAIRS = tl.constexpr(1024)
_MIN_LOGIT = tl.constexpr(-1e30)  # replaces NaN and -inf, so that every row finds `top_k` distinct experts
_MIN_SCORE_SUM = tl.constexpr(MIN_SCORE_SUM)


def route_to_experts(
    launcher: TritonLauncher, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting
) -> None:
    num_rows, top_k = routing.topk_ids.shape
    num_experts = len(routing.expert_num_pairs)
    rules = routing.rules
    launcher(
        _choose_experts_kernel,
        (num_rows,),
        router_logits=router_logits,
        tree_masks=tree_masks,
        topk_ids=routing.topk_ids,
        topk_weights=routing.topk_weights,
        renormalize=int(routing.renormalize),
        scaling_factor=float(routing.scaling_factor),
        remainder_offset=rules.remainder_offset,
        logit_biases=rules.logit_biases,
        correction_biases=rules.correction_biases,
        num_groups=rules.num_groups,
        top_k_groups=rules.top_k_groups,
        expert_scales=rules.expert_scales,
        width=router_logits.shape[1],
        num_experts=num_experts,
        top_k=top_k,
        SIGMOID=rules.sigmoid,
        num_warps=1,
    )
    launcher(
        _group_by_expert_kernel,
        (num_experts,),
        routing.topk_ids,
        routing.expert_num_pairs,
        routing.expert_pairs,
        num_rows,
        top_k,
    )


def combine_experts(
    launcher: TritonLauncher, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None
) -> None:
    num_rows, hidden_size = out.shape
    shared = routing.shared_expert
    launcher(
        _combine_kernel,
        (num_rows, triton.cdiv(hidden_size, BLOCK_SIZE)),
        expert_outputs=expert_outputs,
        topk_weights=None if routing.weights_on_inputs else routing.topk_weights,
        shared_outputs=None if shared is None else shared.outputs,
        shared_gates=None if shared is None else shared.router_logits[0, shared.gate_column :],
        shared_gate_stride=0 if shared is None else shared.router_logits.shape[1],
        out=out,
        norm=norm_tensors(launcher, norm),
        fills_norm=int(norm is not None),
        top_k=routing.topk_ids.shape[1],
        hidden_size=hidden_size,
        BLOCK_SIZE=BLOCK_SIZE,
    )


@triton.jit(
    do_not_specialize=[
        "tree_masks",
        "topk_ids",
        "topk_weights",
        "renormalize",
        "num_groups",
        "top_k_groups",
        "num_experts",
        "top_k",
    ]
)
def _choose_experts_kernel(
    router_logits: tl.tensor,
    tree_masks: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    renormalize: tl.tensor,
    scaling_factor: tl.tensor,
    remainder_offset: tl.tensor,
    logit_biases: tl.tensor,  # This and the other tensors of `RoutingRules` may be None.
    correction_biases: tl.tensor,
    num_groups: tl.tensor,
    top_k_groups: tl.tensor,
    expert_scales: tl.tensor,
    width: tl.tensor,
    num_experts: tl.tensor,
    top_k: tl.tensor,
    SIGMOID: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    is_expert = experts < num_experts
    logits = tl.load(router_logits + row * width + experts, mask=is_expert, other=0.0)
    if remainder_offset != 0:
        logits += tl.load(router_logits + row * width + remainder_offset + experts, mask=is_expert, other=0.0)
    if logit_biases is not None:
        logits += tl.load(logit_biases + experts, mask=is_expert, other=0.0)
    logits = _rankable(logits, is_expert)
    scores = tl.sigmoid(logits) if SIGMOID else tl.exp(logits - tl.max(logits))

    choice_scores = logits
    if correction_biases is not None:
        choice_scores = _rankable(scores + tl.load(correction_biases + experts, mask=is_expert, other=0.0), is_expert)
        if num_groups > 1:
            choice_scores = _exclude_groups(choice_scores, num_experts // num_groups, num_groups, top_k_groups)
    is_chosen = _is_among_highest(choice_scores, experts, top_k)

    if SIGMOID:
        denominator = tl.where(renormalize != 0, tl.sum(tl.where(is_chosen, scores, 0.0)) + _MIN_SCORE_SUM, 1.0)
    else:
        denominator = tl.sum(tl.where(is_chosen | (renormalize == 0), scores, 0.0))
    weights = scores / denominator * scaling_factor
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts, mask=is_expert, other=0.0)

    pairs = row * top_k + tl.cumsum(is_chosen.to(tl.int32)) - 1
    tl.store(topk_ids + pairs, tl.where(tl.load(tree_masks + row) == 0, -1, experts), mask=is_chosen)
    tl.store(topk_weights + pairs, weights, mask=is_chosen)


@triton.jit
def _rankable(scores: tl.tensor, is_expert: tl.tensor) -> tl.tensor:
    """Leaves no NaN, and -inf only past the last expert."""
    return tl.where(is_expert, tl.where(scores > _MIN_LOGIT, scores, _MIN_LOGIT), -float("inf"))


@triton.jit
def _is_among_highest(scores: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Marks the `count` ids with the highest scores. Elements that share an id have the same score."""
    remaining = scores
    for _ in range(count):
        best = tl.min(tl.where(remaining == tl.max(remaining), ids, BLOCK_EXPERTS))
        remaining = tl.where(ids == best, -float("inf"), remaining)
    return remaining != scores


@triton.jit
def _exclude_groups(
    scores: tl.tensor, group_size: tl.tensor, num_groups: tl.tensor, top_k_groups: tl.tensor
) -> tl.tensor:
    """Gives -inf to the experts outside the best groups."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    groups = experts // group_size
    group_scores = tl.full((BLOCK_EXPERTS,), -float("inf"), tl.float32)  # Each expert holds its group's.
    for group in range(num_groups):
        members = tl.where(groups == group, scores, -float("inf"))
        best_two = tl.where(_is_among_highest(members, experts, 2), members, 0.0)
        group_scores = tl.where(groups == group, tl.sum(best_two), group_scores)
    return tl.where(_is_among_highest(group_scores, groups, top_k_groups), scores, -float("inf"))


@triton.jit(do_not_specialize=["topk_ids", "expert_num_pairs", "expert_pairs", "num_rows", "top_k"])
def _group_by_expert_kernel(
    topk_ids: tl.tensor,
    expert_num_pairs: tl.tensor,
    expert_pairs: tl.tensor,
    num_rows: tl.tensor,
    top_k: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    expert = tl.program_id(0)
    count = 0
    for start in range(0, num_rows * top_k, _BLOCK_PAIRS):
        pairs = start + tl.arange(0, _BLOCK_PAIRS)
        matches = (tl.load(topk_ids + pairs, mask=pairs < num_rows * top_k, other=-1) == expert).to(tl.int32)
        tl.store(expert_pairs + expert * num_rows + count + tl.cumsum(matches) - 1, pairs, mask=matches != 0)
        count += tl.sum(matches)
    tl.store(expert_num_pairs + expert, count)


@triton.jit(do_not_specialize=["topk_weights", "shared_gates", "fills_norm", "top_k"])
def _combine_kernel(
    expert_outputs: tl.tensor,
    topk_weights: tl.tensor,  # None if they were applied to the experts' inputs
    shared_outputs: tl.tensor,  # None if there is no gated shared expert
    shared_gates: tl.tensor,  # the first row's logit
    shared_gate_stride: tl.tensor,
    out: tl.tensor,
    norm: tl.tuple,
    fills_norm: tl.tensor,
    top_k: tl.tensor,
    hidden_size: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    acc = tl.load(out + row * hidden_size + columns, mask=columns < hidden_size, other=0.0)
    for index in range(top_k):
        pair = row * top_k + index
        expert_output = tl.load(expert_outputs + pair * hidden_size + columns, mask=columns < hidden_size, other=0.0)
        if topk_weights is not None:
            expert_output *= tl.load(topk_weights + pair)
        acc += expert_output
    if shared_outputs is not None:
        shared_output = tl.load(shared_outputs + row * hidden_size + columns, mask=columns < hidden_size, other=0.0)
        acc += shared_output * tl.sigmoid(tl.load(shared_gates + row * shared_gate_stride))
    tl.store(out + row * hidden_size + columns, acc, mask=columns < hidden_size)
    if fills_norm != 0:
        fill_norm(acc, norm, row + tl.arange(0, 1), tl.num_programs(0), hidden_size)
