"""Granite 3: Llama with constant multipliers on its embeddings, scores, blocks' results and logits."""

from dataclasses import replace

from specfleet_kernels.interface import SILU
from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.embedding import EmbeddingConfig
from specfleet_runtime.layers.lm_head import LMHeadConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.models.families.llama import Llama


class Granite(Llama):
    config_class = "GraniteConfig"
    factor_keys = (
        *Llama.factor_keys,
        "embedding_multiplier",
        "residual_multiplier",
        "logits_scaling",
        "attention_multiplier",
    )

    def embedding(self) -> EmbeddingConfig:
        return replace(super().embedding(), multiplier=self.option("embedding_multiplier", 1.0))

    def attention(self, layer_index: int) -> AttentionConfig:
        attention = super().attention(layer_index)
        return replace(
            attention,
            softmax_scale=self.option("attention_multiplier", attention.softmax_scale),
            output_multiplier=self.option("residual_multiplier", 1.0),
        )

    def dense_mlp(self) -> MLPConfig:
        # The MLP's result is linear in its activations, so they can carry its multiplier.
        activation = SILU._replace(multiplier=float(self.option("residual_multiplier", 1.0)))
        return replace(super().dense_mlp(), activation=activation)

    def lm_head(self) -> LMHeadConfig:
        return replace(super().lm_head(), logits_multiplier=1 / self.option("logits_scaling", 1.0))
