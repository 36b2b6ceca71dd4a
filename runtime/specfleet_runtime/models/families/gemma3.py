"""Gemma 3: norms on both sides of each block, GELU, and windowed layers with a rotary embedding of their own."""

from dataclasses import replace
from typing import ClassVar

from specfleet_kernels.interface import GELU_TANH
from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.embedding import EmbeddingConfig
from specfleet_runtime.layers.lm_head import LMHeadConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.llama import Llama


class Gemma3(Llama):
    config_class = "Gemma3TextConfig"
    # The published multimodal configs leave out every size that equals its default, such as the vocabulary's.
    required_keys: ClassVar[tuple[str, ...]] = ("num_hidden_layers", "hidden_size", "intermediate_size")
    factor_keys = (*Llama.factor_keys, "query_pre_attn_scalar", "final_logit_softcapping")
    # transformers turns the last three into `rope_parameters` and `layer_types`.
    honored_keys: ClassVar[tuple[str, ...]] = (
        "final_logit_softcapping",
        "rope_local_base_freq",
        "sliding_window_pattern",
        "_sliding_window_pattern",
    )
    activation_key = "hidden_activation"
    activations = ("gelu_pytorch_tanh",)
    zero_centered_norms = True

    def embedding(self) -> EmbeddingConfig:
        return replace(super().embedding(), multiplier=self.config.hidden_size**0.5)

    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(
            super().attention(layer_index),
            softmax_scale=self.config.query_pre_attn_scalar**-0.5,
            qk_norm=QKNormConfig(self.config.rms_norm_eps, weights="zero_centered"),
            sliding_window=self.sliding_window(layer_index),
        )

    def rotary(self, layer_index: int) -> RotaryConfig:
        return self.make_rotary(self.config, self.head_dim, self.layer_types[layer_index])

    def dense_mlp(self) -> MLPConfig:
        return replace(super().dense_mlp(), activation=GELU_TANH)

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        return replace(
            super().layer(layer_index),
            attention_post_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_post_norm="post_feedforward_layernorm",
        )

    def lm_head(self) -> LMHeadConfig:
        return replace(super().lm_head(), soft_cap=self.option("final_logit_softcapping"))

    def unsupported_features(self) -> list[str]:
        features = super().unsupported_features()
        # With "vision", only the tokens of an image see each other.
        if self.config.use_bidirectional_attention not in (None, False, "vision"):
            features.append("attention to later tokens (use_bidirectional_attention)")
        return features
