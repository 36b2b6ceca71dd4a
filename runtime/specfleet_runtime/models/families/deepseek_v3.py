"""DeepSeek-V3 and R1: latent attention, and after a few dense layers a mixture with a shared expert.

Kimi K2, and the text model of Kimi K2.5, differ only in their sizes.
"""

import math
from dataclasses import replace
from typing import Any

from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.latent_attention import LatentAttentionConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.family import ModelFamily

# DeepSeek's code and transformers use this in attention's two norms, whatever `rms_norm_eps` is.
LATENT_NORM_EPS = 1e-6
LATENT_KEYS = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
MIXTURE_SIZE_KEYS = ("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")
MIXTURE_KEYS = (*MIXTURE_SIZE_KEYS, "first_k_dense_replace")
# DeepSeek's own code has other routers, which transformers and we lack.
IMPLIED_ROUTING: dict[str, list[Any]] = {
    "scoring_func": ["sigmoid"],
    "topk_method": ["noaux_tc"],
    "moe_layer_freq": [1],
}


class DeepseekV3(ModelFamily):
    config_class = "DeepseekV3Config"
    required_keys = (*ModelFamily.required_keys, *LATENT_KEYS, *MIXTURE_KEYS)
    size_keys = (*ModelFamily.size_keys, *LATENT_KEYS, *MIXTURE_SIZE_KEYS, "q_lora_rank")
    factor_keys = (*ModelFamily.factor_keys, "routed_scaling_factor")
    supported_layer_types = ("full_attention",)

    def attention(self, layer_index: int) -> LatentAttentionConfig:
        config = self.config
        return LatentAttentionConfig(
            name="self_attn",
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            qk_nope_head_dim=config.qk_nope_head_dim,
            qk_rope_head_dim=config.qk_rope_head_dim,
            v_head_dim=config.v_head_dim,
            softmax_scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * self._yarn_mscale() ** 2,
            norm_eps=LATENT_NORM_EPS,
        )

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        return deepseek_mlp(self.config, layer_index)

    def rotary(self, layer_index: int) -> RotaryConfig:
        rotary = self.make_rotary(self.config, self.config.qk_rope_head_dim)
        return replace(rotary, interleaved=bool(self.config.rope_interleave))

    def mtp(self) -> MtpConfig | None:
        num_layers = self.config.num_hidden_layers
        return MtpConfig.as_extra_layer(self.layer(num_layers), num_layers) if self.config.num_mtp_layers else None

    def unsupported_features(self) -> list[str]:
        features = super().unsupported_features()
        if getattr(self.config, "index_topk", None):
            features.append("DeepSeek's sparse attention (index_topk)")
        return features

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        config = self.config
        derived_sizes = {
            "head_dim": [config.qk_rope_head_dim],
            "qk_head_dim": [config.qk_nope_head_dim + config.qk_rope_head_dim],
        }
        return super().implied_values(layers) | IMPLIED_ROUTING | derived_sizes

    def _yarn_mscale(self) -> float:
        """What YaRN multiplies whole queries and keys by. Any further factor is in the rotary table."""
        parameters = self.config.rope_parameters
        if parameters["rope_type"] == "default" or not parameters.get("mscale_all_dim"):
            return 1.0
        mscale: float = 1 + 0.1 * parameters["mscale_all_dim"] * math.log(max(parameters["factor"], 1))
        return mscale


def deepseek_mlp(config: Any, layer_index: int) -> MLPConfig | MoEConfig:
    """GLM-4.5 has the same layers, under the same keys."""
    if layer_index < config.first_k_dense_replace:
        return MLPConfig.named("mlp", config.hidden_size, config.intermediate_size)
    if config.n_shared_experts < 0:
        raise ValueError(f"n_shared_experts is {config.n_shared_experts}")

    shared_size = config.n_shared_experts * config.moe_intermediate_size  # Several are stored as one wide one.
    return MoEConfig(
        router_name="mlp.gate",
        expert=MLPConfig.named("mlp.experts.{}", config.hidden_size, config.moe_intermediate_size),
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        output_multiplier=config.routed_scaling_factor,
        scoring="sigmoid",
        correction_bias_name="mlp.gate.e_score_correction_bias",
        num_groups=config.n_group or 1,
        top_k_groups=config.topk_group or 1,
        shared_expert=MLPConfig.named("mlp.shared_experts", config.hidden_size, shared_size) if shared_size else None,
    )
