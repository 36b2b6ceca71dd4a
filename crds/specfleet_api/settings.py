"""One runtime's settings. Each has a flag of `specfleet serve`, which the operator sets from the resource."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from specfleet_api.pod import StartError

Weights = Literal["checkpoint", "fp8", "int8"]
Activations = Literal["bf16", "fp8"]
CacheType = Literal["fp8", "bf16", "int8"]
# A drafter is registered by adding its type to one of these two lists. `spec_decode/drafters/interface.py` says more.
CheckpointDrafterType = Literal["model", "medusa", "eagle3", "dflash", "recurrent"]  # These need a name.
WeightlessDrafterType = Literal["suffix", "mtp"]  # The weights of `mtp` are in the model's own files.
DrafterType = Literal[CheckpointDrafterType, WeightlessDrafterType]
Device = Literal["auto", "cpu", "cuda"]
# With "hold", an engine drafts with a learned drafter but does not train one. With "off", it drops the one it has.
LearningMode = Literal["off", "hold", "train"]

CHECKPOINT_DRAFTER_TYPES = get_args(CheckpointDrafterType)
WEIGHTLESS_DRAFTER_TYPES = get_args(WeightlessDrafterType)

MAX_K = 15  # K is the maximum draft depth.
MAX_DRAFTERS = 4
MAX_RANKS = 128
MAX_STAGES = 64
MAX_NUM_SEQS = 1024
MIN_NUM_BATCHED_TOKENS = 32  # This is two whole draft trees.
MAX_NUM_BATCHED_TOKENS = 8192
DEFAULT_K = 5
DEFAULT_MIN_ACCEPTANCE = 0.25


@dataclass(frozen=True)
class DrafterSettings:
    type: DrafterType
    name: str | None = None  # A hub name or a folder.
    revision: str | None = None  # A hub commit.
    is_optional: bool = False  # If so, the engine starts without it where the model or its layout cannot use it.

    @property
    def source(self) -> str:
        if not self.name:
            raise StartError(f"A drafter of type {self.type!r} needs a name: a model on the hub, or a folder.")
        return self.name


def default_cache_type(weights: Weights) -> CacheType:
    return "int8" if weights == "int8" else "fp8"


DEFAULT_DRAFTERS = (DrafterSettings("mtp", is_optional=True), DrafterSettings("suffix"))


@dataclass(frozen=True)
class EngineSettings:
    model: str  # A hub name or a folder.
    revision: str | None = None  # A hub commit.
    adapter: str | None = None  # A LoRA adapter that is merged while loading, as a hub name or a folder.
    adapter_revision: str | None = None
    device: Device = "auto"
    weights: Weights = "checkpoint"
    # The inputs of matrix products. By default, as the checkpoint declares if the device multiplies FP8, or else BF16.
    activations: Activations | None = None
    kv_cache: CacheType = "fp8"
    kv_cache_size: int | None = None  # Bytes in each rank. By default it is sized from the free memory.
    swap_size: int | None = None  # Host bytes in each rank for preempted requests. By default 4 GiB, or 0 on CPU.
    max_context: int | None = None  # By default, the model's own limit.
    max_num_seqs: int | None = None  # In one step. This and the next default to the device's `BatchLimits`.
    max_num_batched_tokens: int | None = None
    drafters: tuple[DrafterSettings, ...] = DEFAULT_DRAFTERS
    draft_pool: tuple[str, int] | None = None  # A host name that resolves to the pool's pods, and their port.
    serves_drafts: bool = False  # The engine is itself a pod of a draft pool.
    tensor_parallel: int = 1  # The number of ranks in each stage.
    pipeline_parallel: int = 1  # The number of stages.
    k: int = DEFAULT_K
    force_k: bool = False  # For benchmarks: always draft to depth K, whatever it costs.
    learning: LearningMode = "off"
    min_acceptance: float = DEFAULT_MIN_ACCEPTANCE
    time_per_token: float = math.inf  # In seconds. Steps are kept shorter than this where they can be.
    time_to_first_token: float = math.inf  # In seconds. A request that others would delay for longer is refused.
