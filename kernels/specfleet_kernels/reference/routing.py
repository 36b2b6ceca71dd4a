"""The choice of each row's experts, and the sum of their outputs."""

from torch import Tensor

from specfleet_kernels.interface import (
    DeferredNorm,
    ExpertRouting,
)
from specfleet_kernels.reference.norm import NormOps


class RoutingOps(NormOps):
    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        num_experts = len(routing.expert_num_pairs)
        top_k = routing.topk_ids.shape[1]
        for row, logits in enumerate(router_logits[:, :num_experts]):
            chosen = logits.argsort(descending=True, stable=True)[:top_k].sort().values
            weights = logits[chosen].softmax(0) if routing.renormalize else logits.softmax(0)[chosen]
            routing.topk_ids[row] = chosen if tree_masks[row] else -1
            routing.topk_weights[row] = weights * routing.scaling_factor

        for expert in range(num_experts):
            pairs = (routing.topk_ids.flatten() == expert).nonzero()[:, 0]
            routing.expert_num_pairs[expert] = len(pairs)
            routing.expert_pairs[expert, : len(pairs)] = pairs

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        top_k = routing.topk_ids.shape[1]
        for pair, weight in enumerate(routing.topk_weights.flatten()):
            out[pair // top_k] += expert_outputs[pair] * weight
        if norm is not None:
            self.norm(out, norm)
