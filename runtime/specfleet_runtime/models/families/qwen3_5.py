"""The text models of Qwen3.5 and Qwen3.6: Qwen3-Next with other tensors for a gated delta layer's inputs."""

from specfleet_runtime.layers.mlp import MLPConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.models.families.llama import Llama
from specfleet_runtime.models.families.qwen3_next import Qwen3Next


class Qwen35Moe(Qwen3Next):
    config_class = "Qwen3_5MoeTextConfig"
    # The rotary sections are for time, height and width. A token of text has one position in all three.
    honored_keys = (*Qwen3Next.honored_keys, "mrope_section", "mrope_interleaved")
    groups_projections = False


class Qwen35(Qwen35Moe):
    config_class = "Qwen3_5TextConfig"

    def mlp(self, layer_index: int) -> MLPConfig | MoEConfig:
        return Llama.mlp(self, layer_index)
