"""Gemma 4: Gemma 3 with wider heads in its full layers, a scalar on each layer, and perhaps experts beside its MLP."""

from dataclasses import replace

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.moe import MoEConfig, RouterNormConfig
from specfleet_runtime.layers.parallel_mlp_layer import ParallelMLPLayerConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.gemma3 import Gemma3
from specfleet_runtime.models.families.llama import Llama


class Gemma4(Gemma3):
    config_class = "Gemma4TextConfig"
    required_keys = Llama.required_keys
    size_keys = (*Llama.size_keys, "num_experts", "top_k_experts", "moe_intermediate_size")
    # transformers turns the last two into `per_layer_config`.
    honored_keys = ("final_logit_softcapping", "partial_rotary_factor", "global_head_dim", "num_global_key_value_heads")
    per_layer_keys = ("head_dim", "num_key_value_heads")
    zero_centered_norms = False

    def attention(self, layer_index: int) -> AttentionConfig:
        config = self.config.per_layer_config[layer_index]
        return AttentionConfig(
            name="self_attn",
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            softmax_scale=1.0,
            sliding_window=self.sliding_window(layer_index),
            qk_norm=QKNormConfig(config.rms_norm_eps, includes_values=True),
            values_use_k_proj=config.attention_k_eq_v and self.layer_types[layer_index] == "full_attention",
        )

    def rotary(self, layer_index: int) -> RotaryConfig:
        config = self.config.per_layer_config[layer_index]
        return self.make_rotary(config, config.head_dim, self.layer_types[layer_index])

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        layer = replace(super().layer(layer_index), output_scale="layer_scalar")
        if not self.config.enable_moe_block:
            return layer
        return ParallelMLPLayerConfig(
            **vars(layer),
            dense_post_norm="post_feedforward_layernorm_1",
            experts=self._experts(),
            experts_norm="pre_feedforward_layernorm_2",
            experts_post_norm="post_feedforward_layernorm_2",
        )

    def unsupported_features(self) -> list[str]:
        features = super().unsupported_features()
        if self.config.hidden_size_per_layer_input:
            features.append("an embedding for each layer (hidden_size_per_layer_input)")
        if self.config.num_kv_shared_layers:
            features.append("layers that share keys and values (num_kv_shared_layers)")
        return features

    def _experts(self) -> MoEConfig:
        expert = replace(
            self.dense_mlp(),
            intermediate_size=int(self.config.moe_intermediate_size),
            gate_name="experts.gate_up_proj",
            up_name="experts.gate_up_proj",
            down_name="experts.down_proj",
        )
        return MoEConfig(
            router_name="router.proj",
            expert=expert,
            num_experts=int(self.config.num_experts),
            top_k=int(self.config.top_k_experts),
            router_norm=RouterNormConfig("router.scale", self.config.rms_norm_eps),
            expert_scales_name="router.per_expert_scale",
        )
