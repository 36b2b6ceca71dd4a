"""The choice of each row's experts, and the sum of their outputs."""

import torch
from torch import Tensor

from specfleet_kernels.interface import DeferredNorm, ExpertRouting, RoutingRules
from specfleet_kernels.reference.norm import NormOps

MIN_SCORE_SUM = 1e-20  # added to a sum of sigmoids, which may be zero, before dividing by it


class RoutingOps(NormOps):
    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        num_experts = len(routing.expert_num_pairs)
        top_k = routing.topk_ids.shape[1]
        for row, columns in enumerate(router_logits):
            logits = _complete_logits(columns, num_experts, routing.rules)
            chosen = _top_indices(_choice_scores(logits, routing.rules), top_k).sort().values
            routing.topk_ids[row] = chosen if tree_masks[row] else -1
            routing.topk_weights[row] = _weights(logits, chosen, routing)

        for expert in range(num_experts):
            pairs = (routing.topk_ids.flatten() == expert).nonzero()[:, 0]
            routing.expert_num_pairs[expert] = len(pairs)
            routing.expert_pairs[expert, : len(pairs)] = pairs

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        top_k = routing.topk_ids.shape[1]
        for pair, weight in enumerate(routing.topk_weights.flatten()):
            out[pair // top_k] += expert_outputs[pair] * (1.0 if routing.weights_on_inputs else weight)

        shared = routing.shared_expert
        if shared is not None:
            for out_row, outputs, logits in zip(out, shared.outputs, shared.router_logits, strict=True):
                out_row += outputs * logits[shared.gate_column].sigmoid()
        if norm is not None:
            self.norm(out, norm)


def _complete_logits(columns: Tensor, num_experts: int, rules: RoutingRules) -> Tensor:
    logits = columns[:num_experts]
    if rules.remainder_offset:
        logits = logits + columns[rules.remainder_offset :][:num_experts]
    if rules.logit_biases is not None:
        logits = logits + rules.logit_biases[:num_experts]
    return logits


def _choice_scores(logits: Tensor, rules: RoutingRules) -> Tensor:
    """What the experts are ranked by."""
    if rules.correction_biases is None:
        return logits
    scores = logits.sigmoid() + rules.correction_biases[: len(logits)]
    if rules.num_groups == 1:
        return scores

    groups = scores.view(rules.num_groups, -1)
    best_groups = _top_indices(groups.topk(2).values.sum(1), rules.top_k_groups)
    allowed = torch.full_like(groups, -torch.inf)
    allowed[best_groups] = groups[best_groups]
    return allowed.flatten()


def _weights(logits: Tensor, chosen: Tensor, routing: ExpertRouting) -> Tensor:
    if routing.rules.sigmoid:
        weights = logits.sigmoid()[chosen]
        if routing.renormalize:
            weights = weights / (weights.sum() + MIN_SCORE_SUM)
    else:
        weights = logits[chosen].softmax(0) if routing.renormalize else logits.softmax(0)[chosen]

    weights = weights * routing.scaling_factor
    return weights if routing.rules.expert_scales is None else weights * routing.rules.expert_scales[chosen]


def _top_indices(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count]
