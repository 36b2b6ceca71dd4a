"""Llama, and the models that share its architecture, such as SmolLM2. The other families start from it."""

from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.models.family import ModelFamily


class Llama(ModelFamily):
    config_class = "LlamaConfig"

    def attention(self, layer_index: int) -> AttentionConfig:
        return AttentionConfig(
            name="self_attn",
            hidden_size=self.config.hidden_size,
            num_heads=self.config.num_attention_heads,
            num_kv_heads=self.config.num_key_value_heads,
            head_dim=self.head_dim,
            softmax_scale=self.head_dim**-0.5,
        )

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        return self.dense_mlp()

    def dense_mlp(self) -> MLPConfig:
        return MLPConfig.named("mlp", self.config.hidden_size, self.config.intermediate_size)
