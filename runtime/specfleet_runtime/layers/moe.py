"""A mixture of experts. Every tensor rank holds its slice of every expert, and the whole router."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from specfleet_kernels.interface import (
    MAX_EXPERTS,
    AttentionMetadata,
    DeferredNorm,
    ExpertRouting,
    GatedSharedExpert,
    RoutingRules,
)
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import ExpertLinear, Linear
from specfleet_runtime.layers.mlp import GatedMLP, MLPConfig
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width
from specfleet_runtime.loading.weight_spec import LinearSpec, MatrixSpec, TensorSplit


@dataclass(frozen=True)
class RouterNormConfig:
    """A norm that only the router reads. Its weight is the stored scale over the square root of the hidden size."""

    scale_name: str
    eps: float


@dataclass(frozen=True)
class MoEConfig:
    """Names are relative to a layer, and only a vector's has its suffix. `RoutingRules` explains the routing."""

    router_name: str
    expert: MLPConfig  # In its names, `{}` is the expert's number. A name without that stacks all the experts.
    num_experts: int
    top_k: int  # the experts that each token passes through
    renormalize: bool = True  # Their scores are divided by their sum.
    output_multiplier: float = 1.0  # of the routed experts alone
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    router_bias_name: str | None = None
    correction_bias_name: str | None = None  # only with sigmoid scores
    num_groups: int = 1
    top_k_groups: int = 1
    expert_scales_name: str | None = None
    router_norm: RouterNormConfig | None = None
    weights_on_inputs: bool = False  # A token's weight for an expert multiplies its input, and not its output.
    shared_expert: MLPConfig | None = None  # Every token passes through it.
    shared_expert_gate_name: str | None = None  # a matrix of one output, whose sigmoid weighs the shared expert

    def router(self) -> LinearSpec:
        """The shared expert's gate reads the same input, so it is one more output of this product."""
        hidden_size = self.expert.hidden_size
        matrices = [MatrixSpec(self.router_name, num_outputs=self.num_experts, num_inputs=hidden_size)]
        if self.shared_expert_gate_name is not None:
            matrices.append(MatrixSpec(self.shared_expert_gate_name, num_outputs=1, num_inputs=hidden_size))
        return LinearSpec(tuple(matrices), quantizable=False)

    def gate_up_proj(self, split: TensorSplit) -> LinearSpec:
        return replace(self.expert.gate_up_proj(split), num_experts=self.num_experts, top_k=self.top_k)

    def down_proj(self, split: TensorSplit) -> LinearSpec:
        return replace(self.expert.down_proj(split), num_experts=self.num_experts, top_k=self.top_k)

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        shared = [] if self.shared_expert is None else self.shared_expert.linears(split)
        return [self.router(), self.gate_up_proj(split), self.down_proj(split), *shared]

    def vector_names(self) -> list[str]:
        norm_name = None if self.router_norm is None else self.router_norm.scale_name
        names = [self.router_bias_name, self.correction_bias_name, self.expert_scales_name, norm_name]
        biases = [name for linear in self.linears(TensorSplit()) for name in linear.bias_names()]
        return [name for name in names if name is not None] + biases

    def unsupported_features(self) -> list[str]:
        choice = f"{self.top_k} of {self.num_experts} experts"
        if not 0 < self.top_k <= self.num_experts <= MAX_EXPERTS:
            return [choice]
        if not self._has_valid_groups():
            return [f"{choice} from {self.top_k_groups} of {self.num_groups} groups"]
        return []

    def _has_valid_groups(self) -> bool:
        if not 0 < self.top_k_groups <= self.num_groups or self.num_experts % self.num_groups:
            return False
        group_size = self.num_experts // self.num_groups
        return self.num_groups == 1 or (group_size >= 2 and self.top_k <= self.top_k_groups * group_size)

    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> "MixtureOfExperts":
        return MixtureOfExperts(self, loader, prefix, buffers)


class Router:
    """Gives each token its experts and their weights."""

    def __init__(self, config: MoEConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> None:
        def read_expert_vector(name: str | None) -> Tensor | None:
            if name is None:
                return None
            return pad(loader.read_vector(f"{prefix}.{name}", config.num_experts)).to(loader.kernels.device)

        self._config = config
        self._kernels = loader.kernels
        spec = config.router()
        matrices = loader.read_matrices(prefix, spec.matrices, spec.quantizable)

        # Rounding a float32 router would send some tokens to other experts, so what BF16 lacks is multiplied too.
        remainder = _rounding_remainder(matrices[0].data)
        num_columns = spec.local_shape[0]
        remainder_offset = 0
        if remainder is not None:
            matrices.append(replace(matrices[0], data=remainder))
            remainder_offset = num_columns
            num_columns += len(remainder)
        self._linear = Linear(loader.kernels, loader.fuse(matrices))

        self._rules = RoutingRules(
            remainder_offset=remainder_offset,
            logit_biases=read_expert_vector(config.router_bias_name),
            sigmoid=config.scoring == "sigmoid",
            correction_biases=read_expert_vector(config.correction_bias_name),
            num_groups=config.num_groups,
            top_k_groups=config.top_k_groups,
            expert_scales=read_expert_vector(config.expert_scales_name),
        )
        self.logits = buffers.get("router logits", num_columns)
        self._topk_ids = buffers.get("topk ids", config.top_k, dtype=torch.int32)
        self._topk_weights = buffers.get("topk weights", config.top_k)
        self._expert_num_pairs = buffers.get("expert num pairs", config.num_experts, dtype=torch.int32)[0]
        self._expert_pairs = buffers.get("expert pairs", config.num_experts, dtype=torch.int32)

    def __call__(self, hidden_states: DeferredNorm, tree_masks: Tensor) -> ExpertRouting:
        num_tokens = len(hidden_states.weighted)
        routing = ExpertRouting(
            renormalize=self._config.renormalize,
            scaling_factor=self._config.output_multiplier,
            topk_ids=self._topk_ids[:num_tokens],
            topk_weights=self._topk_weights[:num_tokens],
            expert_num_pairs=self._expert_num_pairs,
            expert_pairs=self._expert_pairs[:num_tokens].view(-1, num_tokens),
            rules=self._rules,
            weights_on_inputs=self._config.weights_on_inputs,
        )
        self._linear(hidden_states, self.logits[:num_tokens])
        self._kernels.route_to_experts(self.logits[:num_tokens], tree_masks, routing)
        return routing


class MixtureOfExperts:
    """Between routing and combining, the rows are pairs: a token with one of its `top_k` experts."""

    def __init__(self, config: MoEConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> None:
        self._config = config
        self._kernels = loader.kernels

        self._router = Router(config, loader, prefix, buffers)
        self._router_norm: RMSNorm | None = None
        if config.router_norm is not None:
            hidden_size = config.expert.hidden_size
            scale = loader.read_vector(f"{prefix}.{config.router_norm.scale_name}", hidden_size)
            self._router_norm = RMSNorm(scale * hidden_size**-0.5, config.router_norm.eps, buffers, "router norm")

        down_spec = config.down_proj(loader.split)
        self._gate_up_proj = ExpertLinear(loader, prefix, config.gate_up_proj(loader.split))
        self._down_proj = ExpertLinear(loader, prefix, down_spec)
        padded_hidden_size, intermediate_width = down_spec.local_shape
        self._intermediate = buffers.get("intermediate", config.top_k, intermediate_width, dtype=torch.bfloat16)
        self._expert_outputs = buffers.get("expert outputs", config.top_k, padded_hidden_size)

        self._shared_expert: GatedMLP | None = None
        self._shared_outputs: Tensor | None = None
        if config.shared_expert is not None:
            self._shared_expert = config.shared_expert.load(loader, prefix, buffers)
        if config.shared_expert_gate_name is not None:
            self._shared_outputs = buffers.get("shared expert outputs", padded_hidden_size)

    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        router_input: Tensor | None = None,
    ) -> None:
        """Adds the block's result to `residual`, and fills `next_norm` from the sum.

        A router with a norm of its own reads `router_input`, the float32 rows from before any norm.
        """
        num_tokens = len(residual)
        intermediate = self._intermediate[:num_tokens].flatten(0, 1)
        expert_outputs = self._expert_outputs[:num_tokens].flatten(0, 1)

        routing = self._router(self._router_hidden_states(hidden_states, router_input), batch.tree_masks)
        self._gate_up_proj(hidden_states, routing, intermediate)
        self._down_proj(intermediate, routing, expert_outputs)
        routing = replace(routing, shared_expert=self._run_shared_expert(hidden_states, residual, batch))
        self._kernels.combine_experts(expert_outputs, routing, residual, next_norm)

    def _router_hidden_states(self, hidden_states: DeferredNorm, router_input: Tensor | None) -> DeferredNorm:
        if self._router_norm is None:
            return hidden_states
        assert router_input is not None
        normed = self._router_norm(len(router_input))
        self._kernels.norm(router_input, normed)
        return normed

    def _run_shared_expert(
        self, hidden_states: DeferredNorm, residual: Tensor, batch: AttentionMetadata
    ) -> GatedSharedExpert | None:
        """One without a gate adds to `residual` at once. A gated one's output is left for the combining kernel."""
        if self._shared_expert is None:
            return None
        if self._shared_outputs is None:
            self._shared_expert(hidden_states, residual, None, batch)
            return None

        num_tokens = len(residual)
        outputs = self._shared_outputs[:num_tokens]
        self._shared_expert(hidden_states, outputs, None, batch, add=False)
        gate_column = padded_width(self._config.num_experts)
        return GatedSharedExpert(outputs, self._router.logits[:num_tokens], gate_column)


def _rounding_remainder(matrix: Tensor) -> Tensor | None:
    """What a float32 matrix loses when it is rounded to BF16, or None if it loses nothing."""
    if matrix.dtype != torch.float32:
        return None
    remainder = matrix - matrix.bfloat16()
    return remainder if remainder.any() else None
