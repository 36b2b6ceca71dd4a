"""The supported model families, by `model_type`. Adding one is a line here, if it is made of the same parts."""

from collections.abc import Callable
from functools import partial

from specfleet_runtime.models.architecture import Architecture, Family, Layout
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.interface import Build, Model
from specfleet_runtime.models.transformer import Transformer

_MIXTRAL = Layout("block_sparse_moe", "gate", ("experts.{}.w1", "experts.{}.w3"), "experts.{}.w2")
_QWEN = Layout("mlp", "gate", ("experts.{}.gate_proj", "experts.{}.up_proj"), "experts.{}.down_proj")
_GRANITE = Layout("block_sparse_moe", "router.layer", ("input_linear",), "output_linear")

DESCRIPTIONS = {
    "llama": Family("LlamaConfig"),
    "mistral": Family("MistralConfig"),
    "qwen2": Family("Qwen2Config", biases=True),
    "qwen3": Family("Qwen3Config", head_norms=True),
    "mixtral": Family("MixtralConfig", experts=_MIXTRAL),
    "qwen3_moe": Family("Qwen3MoeConfig", head_norms=True, experts=_QWEN),
    "granitemoe": Family("GraniteMoeConfig", experts=_GRANITE),
}
FAMILIES: dict[str, Callable[[Checkpoint, Build], Model]] = {
    name: partial(Transformer, family) for name, family in DESCRIPTIONS.items()
}


def load(checkpoint: Checkpoint, build: Build) -> Model:
    return FAMILIES[_family(checkpoint)](checkpoint, build)


def describe(checkpoint: Checkpoint) -> Architecture:
    return Architecture(DESCRIPTIONS[_family(checkpoint)], checkpoint)


def _family(checkpoint: Checkpoint) -> str:
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise checkpoint.fault(f"its architecture is {family!r}, and those supported are: {', '.join(FAMILIES)}")
    return family
