"""OLMo 2: its norms follow its blocks, and it normalises the queries and the keys of all the heads together."""

from dataclasses import replace

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.models.families.llama import Llama


class Olmo2(Llama):
    config_class = "Olmo2Config"

    def attention(self, layer_index: int) -> AttentionConfig:
        qk_norm = QKNormConfig(self.config.rms_norm_eps, whole_projection=True)
        return replace(super().attention(layer_index), qk_norm=qk_norm)

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        return replace(
            super().layer(layer_index),
            attention_norm=None,
            mlp_norm=None,
            attention_post_norm="post_attention_layernorm",
            mlp_post_norm="post_feedforward_layernorm",
        )
