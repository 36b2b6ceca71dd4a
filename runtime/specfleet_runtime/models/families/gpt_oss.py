"""gpt-oss: attention sinks, windows in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from specfleet_kernels.interface import clamped_swiglu
from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.models.families.llama import Llama


class GptOss(Llama):
    config_class = "GptOssConfig"
    required_keys = (*Llama.required_keys, "head_dim", "num_local_experts", "num_experts_per_tok")
    factor_keys = (*Llama.factor_keys, "swiglu_limit", "swiglu_alpha")
    honored_keys = ("attention_bias",)

    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(
            super().attention(layer_index),
            has_qkv_bias=self.config.attention_bias,
            has_output_bias=self.config.attention_bias,
            has_sinks=True,
            sliding_window=self.sliding_window(layer_index),
        )

    def mlp(self, layer_index: int) -> MoEConfig:
        expert = MLPConfig(
            hidden_size=self.config.hidden_size,
            intermediate_size=self.config.intermediate_size,
            gate_name="mlp.experts.gate_up_proj",
            up_name="mlp.experts.gate_up_proj",
            down_name="mlp.experts.down_proj",
            interleaved=True,
            transposed=True,
            activation=clamped_swiglu(self.config.swiglu_limit, self.config.swiglu_alpha),
            gate_bias_name="mlp.experts.gate_up_proj.bias",
            up_bias_name="mlp.experts.gate_up_proj.bias",
            down_bias_name="mlp.experts.down_proj.bias",
        )
        return MoEConfig(
            router_name="mlp.router",
            router_bias_name="mlp.router.bias",
            expert=expert,
            num_experts=self.config.num_local_experts,
            top_k=self.config.num_experts_per_tok,
        )

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        return super().implied_values(layers) | {"experts_per_token": [self.config.num_experts_per_tok]}
