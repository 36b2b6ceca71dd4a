"""Gemma 4: Gemma 3 with wider heads in its full layers, and a scalar on each layer.

26B-A4B has experts beside its MLP. E2B and E4B give each layer an input of its own, and their last layers read the
keys and values of earlier ones.
"""

from dataclasses import replace

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig, RouterNormConfig
from specfleet_runtime.layers.parallel_mlp_layer import ParallelMLPLayerConfig
from specfleet_runtime.layers.per_layer_input import PerLayerEmbeddingConfig, PerLayerMLPConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.gemma3 import Gemma3
from specfleet_runtime.models.families.llama import Llama


class Gemma4(Gemma3):
    config_class = "Gemma4TextConfig"
    required_keys = Llama.required_keys
    size_keys = (
        *Llama.size_keys,
        "num_experts",
        "top_k_experts",
        "moe_intermediate_size",
        "vocab_size_per_layer_input",
    )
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
            kv_source_layer=self._kv_source_layer(layer_index),
        )

    def mlp(self, layer_index: int) -> MLPConfig:
        mlp = self.dense_mlp()
        if self.config.use_double_wide_mlp and layer_index >= self._first_shared_layer:
            return replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        return mlp

    def per_layer_embedding(self) -> PerLayerEmbeddingConfig | None:
        config = self.config
        if not config.hidden_size_per_layer_input:
            return None
        return PerLayerEmbeddingConfig(
            vocab_size=config.vocab_size_per_layer_input,
            hidden_size=config.hidden_size,
            num_layers=config.num_hidden_layers,
            width=config.hidden_size_per_layer_input,
            rms_norm_eps=config.rms_norm_eps,
        )

    def rotary(self, layer_index: int) -> RotaryConfig:
        config = self.config.per_layer_config[layer_index]
        return self.make_rotary(config, config.head_dim, self.layer_types[layer_index])

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        layer = replace(super().layer(layer_index), output_scale="layer_scalar")
        embedding = self.per_layer_embedding()
        if embedding:
            layer = replace(layer, per_layer_mlp=PerLayerMLPConfig(embedding, layer_index))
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
        if self.config.hidden_size_per_layer_input and self.config.vocab_size_per_layer_input < self.config.vocab_size:
            features.append("per-layer embeddings for only some tokens (vocab_size_per_layer_input)")
        # The assistant models, which draft for Gemma 4, have no cache of their own.
        if set(self.layer_types[: max(self._first_shared_layer, 0)]) != set(self.layer_types):
            features.append("layers that share keys and values with no earlier layer (num_kv_shared_layers)")
        return features

    def ignored_tensors(self) -> tuple[str, ...]:
        """Some checkpoints hold projections for the keys and values of layers that read another's."""
        shared_layers = range(self._first_shared_layer, self.config.num_hidden_layers)
        return tuple(rf"model\.layers\.{index}\.self_attn\.(k_proj|v_proj|k_norm)\..*" for index in shared_layers)

    @property
    def _first_shared_layer(self) -> int:
        return int(self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def _kv_source_layer(self, layer_index: int) -> int | None:
        """A layer that shares keys and values reads those of the last layer of its type that has its own."""
        if layer_index < self._first_shared_layer:
            return None
        layer_type = self.layer_types[layer_index]
        return max(index for index in range(self._first_shared_layer) if self.layer_types[index] == layer_type)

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
