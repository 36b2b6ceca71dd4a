"""Granite MoE: Granite with a mixture of experts in every layer."""

from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.models.families.granite import Granite


class GraniteMoe(Granite):
    config_class = "GraniteMoeConfig"
    required_keys = (*Granite.required_keys, "num_local_experts", "num_experts_per_tok")

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        return self.experts()

    def experts(self) -> MoEConfig:
        # Each tensor stacks all the experts, and `input_linear` holds both the gate and the up projection.
        expert = MLPConfig(
            hidden_size=self.config.hidden_size,
            intermediate_size=self.config.intermediate_size,
            gate_name="block_sparse_moe.input_linear",
            up_name="block_sparse_moe.input_linear",
            down_name="block_sparse_moe.output_linear",
        )
        return MoEConfig(
            router_name="block_sparse_moe.router.layer",
            expert=expert,
            num_experts=int(self.config.num_local_experts),
            top_k=self.option("num_experts_per_tok", 0),
            output_multiplier=self.option("residual_multiplier", 1.0),
        )
