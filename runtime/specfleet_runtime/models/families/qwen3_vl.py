"""The text models of Qwen3-VL, which are Qwen3 and Qwen3-MoE.

Their rotary embedding gives sections of a head to time, height and width. Text has one position in all three.
"""

from dataclasses import replace

from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.models.families.qwen3 import Qwen3
from specfleet_runtime.models.families.qwen3_moe import Qwen3Moe

MROPE_KEYS = ("mrope_section", "mrope_interleaved")


class Qwen3VL(Qwen3):
    config_class = "Qwen3VLTextConfig"
    honored_keys = MROPE_KEYS


class Qwen3VLMoe(Qwen3Moe):
    config_class = "Qwen3VLMoeTextConfig"
    honored_keys = MROPE_KEYS

    def expert(self) -> MLPConfig:
        return replace(
            super().expert(),
            gate_name="mlp.experts.gate_up_proj",
            up_name="mlp.experts.gate_up_proj",
            down_name="mlp.experts.down_proj",
            transposed=True,
        )
