"""Decides whether an engine can learn a drafter, and sets aside the memory if it is to learn from the start."""

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineStats
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.spec_decode.drafters.interface import Drafter, TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import RecurrentDrafter, config_for
from specfleet_runtime.spec_decode.learning.learner import Learner
from specfleet_runtime.spec_decode.learning.memory import learning_bytes
from specfleet_runtime.spec_decode.speculator import Speculator

MIB = 1 << 20
SERVER_PROCESS_BYTES = 512 * MIB  # On a CPU, the server's process shares the memory that the engine leaves.


def check_layout_can_learn(settings: EngineSettings) -> None:
    if settings.learning != "off" and (refusal := _layout_refusal(settings)):
        raise StartError(refusal)


def reserved_bytes(settings: EngineSettings, target: TargetModel, drafters: list[Drafter]) -> int:
    """What the KV cache has to leave free. An engine that is told to learn later makes do with what is left anyway."""
    return 0 if settings.learning == "off" else _needed_bytes(target, drafters)


def create_learner(
    settings: EngineSettings,
    target: TargetModel,
    drafters: list[Drafter],
    outputs: TargetOutputs,
    speculator: Speculator,
    stats: EngineStats,
    cache_bytes: int,
) -> Learner:
    """Call it once the KV cache and the drafters' buffers are allocated."""
    refusal = ""
    if settings.learning == "off":
        refusal = _layout_refusal(settings) or _memory_refusal(target, drafters, cache_bytes)
    learner = Learner(target, outputs, speculator, _configured_head(drafters), stats.probes, refusal)
    stats.learning = learner.stats
    learner.wanted_mode = settings.learning
    if settings.learning != "off":
        learner.prepare()
    return learner


def _layout_refusal(settings: EngineSettings) -> str:
    if settings.tensor_parallel > 1 or settings.pipeline_parallel > 1:
        return "A model that is split over several ranks cannot learn a drafter."
    if settings.serves_drafts:
        return "A draft pool cannot learn a drafter."
    return ""


def _memory_refusal(target: TargetModel, drafters: list[Drafter], cache_bytes: int) -> str:
    device = target.model.load_config.kernels.device
    spare_bytes = resource_limits.free_memory(device)
    if device.type == "cpu":  # The KV cache is allocated but not yet written, so it does not show as used.
        spare_bytes -= cache_bytes + SERVER_PROCESS_BYTES
    needed_bytes = _needed_bytes(target, drafters)
    if needed_bytes <= spare_bytes:
        return ""
    return (
        f"Learning takes up to {needed_bytes // MIB:,} MiB, and the model and its KV cache leave "
        f"{max(spare_bytes, 0) // MIB:,} MiB: give it more memory, or a smaller KV cache."
    )


def _needed_bytes(target: TargetModel, drafters: list[Drafter]) -> int:
    head = _configured_head(drafters)
    return learning_bytes(head.config if head else config_for(target), target)


def _configured_head(drafters: list[Drafter]) -> RecurrentDrafter | None:
    return next((drafter for drafter in drafters if isinstance(drafter, RecurrentDrafter)), None)
