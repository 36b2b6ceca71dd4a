"""Granite 4 with attention in every layer. It has one shared MLP, and perhaps experts too. Mamba layers are refused."""

from dataclasses import replace

from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.granite_moe import GraniteMoe

MAMBA_LAYER = "linear_attention"  # what transformers makes of "mamba" in `layer_types`


class GraniteMoeHybrid(GraniteMoe):
    config_class = "GraniteMoeHybridConfig"
    required_keys = (*GraniteMoe.required_keys, "shared_intermediate_size")
    size_keys = (*GraniteMoe.size_keys, "shared_intermediate_size")
    supported_layer_types = ("full_attention", MAMBA_LAYER)  # The latter has a refusal of its own.

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        shared_mlp = replace(
            self.dense_mlp(),
            intermediate_size=self.config.shared_intermediate_size,
            gate_name="shared_mlp.input_linear",
            up_name="shared_mlp.input_linear",
            down_name="shared_mlp.output_linear",
        )
        return replace(self.experts(), shared_expert=shared_mlp) if self.config.num_local_experts else shared_mlp

    def rotary(self, layer_index: int) -> RotaryConfig:
        rotates = self.config.position_embedding_type == "rope"
        return super().rotary(layer_index) if rotates else RotaryConfig(self.head_dim)

    def unsupported_features(self) -> list[str]:
        features = super().unsupported_features()
        if MAMBA_LAYER in self.layer_types:
            features.append("Mamba layers (layer_types)")
        if self.config.position_embedding_type not in ("rope", "nope", None):
            features.append(f"position_embedding_type = {self.config.position_embedding_type!r:.40}")
        if getattr(self.config, "normalization_function", "rmsnorm") != "rmsnorm":
            features.append(f"normalization_function = {self.config.normalization_function!r:.40}")
        return features
