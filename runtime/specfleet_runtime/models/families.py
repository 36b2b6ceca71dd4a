"""Chooses the code for a checkpoint."""

from collections.abc import Callable

from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.interface import Build, Model
from specfleet_runtime.models.llama import Llama

FAMILIES: dict[str, Callable[[Checkpoint, Build], Model]] = {"llama": Llama}


def load(checkpoint: Checkpoint, build: Build) -> Model:
    family = checkpoint.config.get("model_type")
    if family not in FAMILIES:
        raise checkpoint.fault(f"its architecture is {family!r}, and those supported are: {', '.join(FAMILIES)}")
    if checkpoint.config.get("quantization_config"):
        raise checkpoint.fault("it is already quantised; name the 16-bit checkpoint, and ask for fp8 weights")
    return FAMILIES[family](checkpoint, build)
