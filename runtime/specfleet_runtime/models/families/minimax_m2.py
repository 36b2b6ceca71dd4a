"""MiniMax-M2: Mixtral's experts behind a sigmoid router. One norm spans all the queries, and one all the keys."""

from dataclasses import replace
from typing import Any

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.models.families.mixtral import Mixtral

FULL_ATTENTION = 1  # in `attn_type_list`, where MiniMax-M1 has 0 for its layers of linear attention


class MiniMaxM2(Mixtral):
    config_class = "MiniMaxM2Config"
    required_keys = (*Mixtral.required_keys, "head_dim")
    # transformers reads the first two. The others describe a dense MLP and a shared expert, which no layer has.
    honored_keys = ("rotary_dim", "partial_rotary_factor", "mlp_intermediate_size", "shared_moe_mode")
    supported_layer_types = ("full_attention",)

    def attention(self, layer_index: int) -> AttentionConfig:
        qk_norm = QKNormConfig(self.config.rms_norm_eps, whole_projection=True)
        return replace(super().attention(layer_index), qk_norm=qk_norm)

    def mlp(self, layer_index: int) -> MoEConfig:
        bias_name = "block_sparse_moe.e_score_correction_bias"
        return replace(super().mlp(layer_index), scoring="sigmoid", correction_bias_name=bias_name)

    def mtp(self) -> MtpConfig | None:
        """MiniMax has published no code for it. It is taken to be DeepSeek-V3's, and refused if its tensors differ."""
        if not getattr(self.config, "num_mtp_modules", 0):
            return None
        num_layers = self.config.num_hidden_layers
        return MtpConfig.as_extra_layer(self.layer(num_layers), num_layers)

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        return super().implied_values(layers) | {
            "attn_type_list": [[FULL_ATTENTION] * len(layers)],
            "qk_norm_type": ["per_layer"],
            "scoring_func": ["sigmoid"],
            "use_routing_bias": [True],
            "shared_intermediate_size": [0],
            "layernorm_full_attention_beta": [1],
            "layernorm_linear_attention_beta": [1],
            "layernorm_mlp_beta": [1],
        }
