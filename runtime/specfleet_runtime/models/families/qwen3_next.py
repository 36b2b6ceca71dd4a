"""Qwen3-Next: Qwen3-MoE with gated delta layers in place of most of its attention, and a gated shared expert."""

from dataclasses import replace
from typing import Any, ClassVar

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.gated_delta import GatedDeltaConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.models import config_keys
from specfleet_runtime.models.families.qwen3_moe import Qwen3Moe

SIZE_KEYS = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
    "shared_expert_intermediate_size",
)


class Qwen3Next(Qwen3Moe):
    config_class = "Qwen3NextConfig"
    required_keys = (*Qwen3Moe.required_keys, *SIZE_KEYS)
    size_keys = (*Qwen3Moe.size_keys, *SIZE_KEYS)
    # transformers makes `layer_types` from the interval, where config.json leaves them out.
    honored_keys: ClassVar[tuple[str, ...]] = ("partial_rotary_factor", "full_attention_interval")
    supported_layer_types = ("full_attention", "linear_attention")
    zero_centered_norms = True
    groups_projections: ClassVar[bool] = True  # See `GatedDeltaConfig`.

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        """A prediction layer, which comes after the last, has full attention."""
        layer = super().layer(layer_index)
        if layer_index < len(self.layer_types) and self.layer_types[layer_index] == "linear_attention":
            return replace(layer, attention=self._gated_delta())
        return layer

    def attention(self, layer_index: int) -> AttentionConfig:
        qk_norm = QKNormConfig(self.config.rms_norm_eps, weights="zero_centered")
        return replace(super().attention(layer_index), qk_norm=qk_norm, has_output_gate=True)

    def sliding_window(self, layer_index: int) -> None:
        return None

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        mlp = super().mlp(layer_index)
        if not isinstance(mlp, MoEConfig):
            return mlp

        config = self.config
        shared_expert = MLPConfig.named("mlp.shared_expert", config.hidden_size, config.shared_expert_intermediate_size)
        return replace(mlp, shared_expert=shared_expert, shared_expert_gate_name="mlp.shared_expert_gate")

    def mtp(self) -> MtpConfig | None:
        """Qwen3-Next's checkpoints have one such layer, and their config.json does not mention it."""
        if not getattr(self.config, "mtp_num_hidden_layers", 1):
            return None
        if getattr(self.config, "mtp_use_dedicated_embeddings", False):
            return None  # The drafter could only use the model's own table.
        return MtpConfig.under_mtp_prefix(self.layer(self.config.num_hidden_layers))

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        gates: dict[str, list[Any]] = {"attn_output_gate": [True], "output_gate_type": [*config_keys.SILU_NAMES]}
        return super().implied_values(layers) | gates

    def _gated_delta(self) -> GatedDeltaConfig:
        config = self.config
        return GatedDeltaConfig(
            name="linear_attn",
            hidden_size=config.hidden_size,
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_head_dim=config.linear_key_head_dim,
            value_head_dim=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
            norm_eps=config.rms_norm_eps,
            groups_projections=self.groups_projections,
        )
