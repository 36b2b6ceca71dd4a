"""GLM-4.5 to 4.7: DeepSeek-V3's mixture, after grouped-query attention that rotates half of each head."""

from dataclasses import replace
from typing import Any

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.models.families.deepseek_v3 import IMPLIED_ROUTING, MIXTURE_KEYS, MIXTURE_SIZE_KEYS, deepseek_mlp
from specfleet_runtime.models.families.llama import Llama


class Glm4Moe(Llama):
    config_class = "Glm4MoeConfig"
    required_keys = (*Llama.required_keys, *MIXTURE_KEYS)
    size_keys = (*Llama.size_keys, *MIXTURE_SIZE_KEYS)
    factor_keys = (*Llama.factor_keys, "routed_scaling_factor")
    honored_keys = ("attention_bias", "partial_rotary_factor")
    supported_layer_types = ("full_attention",)

    def attention(self, layer_index: int) -> AttentionConfig:
        qk_norm = QKNormConfig(self.config.rms_norm_eps) if self.config.use_qk_norm else None
        return replace(super().attention(layer_index), has_qkv_bias=self.config.attention_bias, qk_norm=qk_norm)

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        return deepseek_mlp(self.config, layer_index)

    def mtp(self) -> MtpConfig | None:
        num_layers = self.config.num_hidden_layers
        return MtpConfig.as_extra_layer(self.layer(num_layers), num_layers) if self.config.num_mtp_layers else None

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        return super().implied_values(layers) | IMPLIED_ROUTING
