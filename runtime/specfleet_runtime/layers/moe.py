"""A mixture of experts. Every tensor rank holds its slice of every expert, and the whole router."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfleet_kernels.interface import MAX_EXPERTS, AttentionMetadata, DeferredNorm, ExpertRouting
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import ExpertLinear, load_linear
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import padded_width
from specfleet_runtime.loading.weight_spec import LinearSpec, MatrixSpec, TensorSplit


@dataclass(frozen=True)
class MoEConfig:
    router_name: str  # within a layer
    expert: MLPConfig  # In its names, `{}` is the expert's number. A name without that stacks all the experts.
    num_experts: int
    top_k: int  # the experts that each token passes through
    renormalize: bool = True  # Their weights are a softmax over those experts alone, and otherwise over all.
    output_multiplier: float = 1.0

    def router(self) -> LinearSpec:
        matrix = MatrixSpec(self.router_name, num_outputs=self.num_experts, num_inputs=self.expert.hidden_size)
        return LinearSpec((matrix,), quantizable=False)

    def gate_up_proj(self, split: TensorSplit) -> LinearSpec:
        return replace(self.expert.gate_up_proj(split), num_experts=self.num_experts, top_k=self.top_k)

    def down_proj(self, split: TensorSplit) -> LinearSpec:
        return replace(self.expert.down_proj(split), num_experts=self.num_experts, top_k=self.top_k)

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return [self.router(), self.gate_up_proj(split), self.down_proj(split)]

    def vector_names(self) -> list[str]:
        return []

    def unsupported_features(self) -> list[str]:
        if 0 < self.top_k <= self.num_experts <= MAX_EXPERTS:
            return []
        return [f"{self.top_k} of {self.num_experts} experts"]

    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> "MixtureOfExperts":
        return MixtureOfExperts(self, loader, prefix, buffers)


class MixtureOfExperts:
    """Between routing and combining, the rows are pairs: a token with one of its `top_k` experts."""

    def __init__(self, config: MoEConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> None:
        self._config = config
        self._kernels = loader.kernels

        down_spec = config.down_proj(loader.split)
        self._router = load_linear(loader, prefix, config.router())
        self._gate_up_proj = ExpertLinear(loader, prefix, config.gate_up_proj(loader.split))
        self._down_proj = ExpertLinear(loader, prefix, down_spec)

        padded_hidden_size, intermediate_width = down_spec.local_shape
        self._router_logits = buffers.get("router logits", padded_width(config.num_experts))
        self._topk_ids = buffers.get("topk ids", config.top_k, dtype=torch.int32)
        self._topk_weights = buffers.get("topk weights", config.top_k)
        self._expert_num_pairs = buffers.get("expert num pairs", config.num_experts, dtype=torch.int32)[0]
        self._expert_pairs = buffers.get("expert pairs", config.num_experts, dtype=torch.int32)
        self._intermediate = buffers.get("intermediate", config.top_k, intermediate_width, dtype=torch.bfloat16)
        self._expert_outputs = buffers.get("expert outputs", config.top_k, padded_hidden_size)

    def __call__(
        self, hidden_states: DeferredNorm, residual: Tensor, next_norm: DeferredNorm | None, batch: AttentionMetadata
    ) -> None:
        """Adds the block's result to `residual`, and fills `next_norm` from the sum."""
        num_tokens = len(residual)
        router_logits = self._router_logits[:num_tokens]
        intermediate = self._intermediate[:num_tokens].flatten(0, 1)
        expert_outputs = self._expert_outputs[:num_tokens].flatten(0, 1)
        routing = ExpertRouting(
            renormalize=self._config.renormalize,
            scaling_factor=self._config.output_multiplier,
            topk_ids=self._topk_ids[:num_tokens],
            topk_weights=self._topk_weights[:num_tokens],
            expert_num_pairs=self._expert_num_pairs,
            expert_pairs=self._expert_pairs[:num_tokens].view(-1, num_tokens),
        )

        self._router(hidden_states, router_logits)
        self._kernels.route_to_experts(router_logits, batch.tree_masks, routing)
        self._gate_up_proj(hidden_states, routing, intermediate)
        self._down_proj(intermediate, routing, expert_outputs)
        self._kernels.combine_experts(expert_outputs, routing, residual, next_norm)
