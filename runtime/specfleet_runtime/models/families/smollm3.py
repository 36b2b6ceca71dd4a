"""SmolLM3: Llama in which some layers, usually every fourth, have no rotary embedding."""

from dataclasses import replace

from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.models.families.llama import Llama


class SmolLM3(Llama):
    config_class = "SmolLM3Config"

    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(super().attention(layer_index), sliding_window=self.sliding_window(layer_index))

    def rotary(self, layer_index: int) -> RotaryConfig:
        rotates = self.config.no_rope_layers[layer_index]  # Despite the key's name, 1 means that the layer rotates.
        return super().rotary(layer_index) if rotates else RotaryConfig(self.head_dim)

    def unsupported_features(self) -> list[str]:
        features = super().unsupported_features()
        # Some of transformers' kinds of attention would then apply the window, and some would not.
        if "sliding_attention" in self.layer_types and not self.config.use_sliding_window:
            features.append("sliding_attention in layer_types without use_sliding_window")
        return features
