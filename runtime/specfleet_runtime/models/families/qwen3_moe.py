"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all of its layers."""

from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    config_class = "Qwen3MoeConfig"
    required_keys = (*Qwen3.required_keys, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
    size_keys = (*Qwen3.size_keys, "moe_intermediate_size", "decoder_sparse_step")

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        if not self._has_experts(layer_index):
            return super().mlp(layer_index)

        return MoEConfig(
            router_name="mlp.gate",
            expert=self.expert(),
            num_experts=int(self.config.num_experts),
            top_k=self.config.num_experts_per_tok,
            renormalize=self.option("norm_topk_prob", True),
        )

    def expert(self) -> MLPConfig:
        return MLPConfig.named("mlp.experts.{}", self.config.hidden_size, self.config.moe_intermediate_size)

    def _has_experts(self, layer_index: int) -> bool:
        if self.config.num_experts == 0 or layer_index in self.option("mlp_only_layers", ()):
            return False
        sparse_step: int = self.option("decoder_sparse_step", 1)
        return (layer_index + 1) % sparse_step == 0
