"""Qwen3: Llama with an RMS norm on each query and key, and an optional sliding window in the later layers."""

from dataclasses import replace

from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig
from specfleet_runtime.models.families.llama import Llama


class Qwen3(Llama):
    config_class = "Qwen3Config"

    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(
            super().attention(layer_index),
            qk_norm=QKNormConfig(self.config.rms_norm_eps),
            sliding_window=self.sliding_window(layer_index),
        )
