"""Phi-3 and Phi-4: Llama with fused tensors, and perhaps a window, LongRoPE or a partial rotation."""

from dataclasses import replace
from typing import Any

from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.models.families.llama import Llama


class Phi3(Llama):
    config_class = "Phi3Config"
    honored_keys = ("partial_rotary_factor",)

    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(super().attention(layer_index), has_fused_qkv=True, sliding_window=self.option("sliding_window"))

    def dense_mlp(self) -> MLPConfig:
        return replace(super().dense_mlp(), gate_name="mlp.gate_up_proj", up_name="mlp.gate_up_proj")

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        return super().implied_values(layers) | {"full_attn_mod": [1]}  # Phi-4-mini: every layer is alike.
