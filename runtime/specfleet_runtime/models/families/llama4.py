"""Llama 4 Scout and Maverick: experts with a shared one, and two kinds of attention.

Most layers rotate, and attend within a chunk of positions. The rest attend to everything, with no rotary embedding.
"""

from dataclasses import replace
from typing import Any

from specfleet_runtime.layers.attention import AttentionConfig, PositionTemperature, QKNormConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.llama import Llama


class Llama4(Llama):
    config_class = "Llama4TextConfig"
    required_keys = (*Llama.required_keys, "intermediate_size_mlp", "num_local_experts", "num_experts_per_tok")
    size_keys = (*Llama.size_keys, "intermediate_size_mlp", "attention_chunk_size", "floor_scale")
    supported_layer_types = ("full_attention", "chunked_attention")

    @classmethod
    def read_config(cls, stored: dict[str, Any]) -> Any:
        """The first checkpoints turn the temperature on with a number, which transformers no longer takes."""
        return super().read_config(stored | {"attn_temperature_tuning": bool(stored.get("attn_temperature_tuning", 1))})

    def attention(self, layer_index: int) -> AttentionConfig:
        config = self.config
        attention = super().attention(layer_index)
        if self.layer_types[layer_index] == "chunked_attention":
            attention = replace(attention, chunk_size=config.attention_chunk_size)
        if self._rotates(layer_index) and config.use_qk_norm:
            attention = replace(attention, qk_norm=QKNormConfig(config.rms_norm_eps, weights="none"))
        if not self._rotates(layer_index) and config.attn_temperature_tuning:
            attention = replace(attention, temperature=PositionTemperature(config.floor_scale, config.attn_scale))
        return attention

    def rotary(self, layer_index: int) -> RotaryConfig:
        if not self._rotates(layer_index):
            return RotaryConfig(self.head_dim)
        return replace(super().rotary(layer_index), interleaved=True)

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        config = self.config
        if layer_index not in config.moe_layers:
            return MLPConfig.named("feed_forward", config.hidden_size, config.intermediate_size_mlp)

        expert = MLPConfig(
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            gate_name="feed_forward.experts.gate_up_proj",
            up_name="feed_forward.experts.gate_up_proj",
            down_name="feed_forward.experts.down_proj",
            transposed=True,
        )
        return MoEConfig(
            router_name="feed_forward.router",
            expert=expert,
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            scoring="sigmoid",
            renormalize=False,
            weights_on_inputs=True,
            shared_expert=MLPConfig.named("feed_forward.shared_expert", config.hidden_size, config.intermediate_size),
        )

    def _rotates(self, layer_index: int) -> bool:
        return bool(self.config.no_rope_layers[layer_index])  # Despite the key's name, 1 means that it does.
