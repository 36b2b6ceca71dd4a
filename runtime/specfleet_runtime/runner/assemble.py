"""Loads the model and its drafters, sizes the cache, and warms everything up."""

from functools import partial

import torch

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineInfo, EngineStats
from specfleet_kernels.interface import PAGE, SPAN, Kernels
from specfleet_runtime.drafters.interface import Target
from specfleet_runtime.drafters.kinds import KINDS
from specfleet_runtime.models import families
from specfleet_runtime.models.board import Board
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.costs import Costs
from specfleet_runtime.models.decoder import Decoder, Limits, page_bytes
from specfleet_runtime.models.interface import Build
from specfleet_runtime.runner import machine
from specfleet_runtime.runner.grammar import Grammars
from specfleet_runtime.runner.planner import ForcedPlanner, Planner
from specfleet_runtime.runner.runner import Runner
from specfleet_runtime.runner.speculator import Speculator
from specfleet_runtime.runner.swap import Swap

LIMITS = {
    "cpu": Limits(rows=96, sequences=32, picks=64, shared_prefill=24),
    "cuda": Limits(rows=2048, sequences=128, picks=256, shared_prefill=512, reaches=(16, 64)),
}
GPU_SWAP = 4 << 30  # the most that is pinned unasked


def assemble(settings: EngineSettings, kernels: Kernels, stats: EngineStats) -> tuple[Runner, EngineInfo]:
    limits, fp8_cache = LIMITS[kernels.device.type], settings.kv_cache == "fp8"
    checkpoint = Checkpoint(settings.model, settings.revision)
    room = partial(machine.room, kernels.device)
    build = Build(kernels, settings.weights == "fp8", kernels.bucket(limits.rows), settings.max_context, room=room)
    model = families.load(checkpoint, build)
    if (settings.max_context or 0) > model.context:
        raise StartError(
            f"The context of {settings.max_context} tokens is beyond the {model.context} of model {settings.model!r}."
        )
    target = Target(checkpoint, model, Board(kernels.device), limits, fp8_cache)
    drafters = [KINDS[drafter.type](drafter, target) for drafter in settings.drafters]

    page_size = page_bytes(model, fp8_cache) + sum(drafter.page_bytes for drafter in drafters)
    pages = _count_pages(settings, kernels.device, page_size, limits.sequences * -(-(model.context + SPAN) // PAGE))
    taps = {layer for drafter in drafters for layer in drafter.reads_layers}
    decoder = Decoder(model, target.board, limits, pages, fp8_cache, model.vocab, taps=taps)
    decoder.warm()
    caches = [decoder.cache, *filter(None, (drafter.allocate(pages, decoder.features) for drafter in drafters))]
    planner = (ForcedPlanner if settings.force_k else Planner)(Costs.measure(decoder, pages))
    speculator = Speculator(drafters, planner, stats)
    swap = Swap(caches, _swap_size(settings, kernels.device, pages * page_size))
    runner = Runner(decoder, speculator, swap, Grammars(checkpoint.folder / "tokenizer.json"), stats)
    runner.warm()

    commits = {name: commit for drafter in drafters for name, commit in drafter.commits.items()}
    info = EngineInfo(
        device=torch.cuda.get_device_name() if kernels.device.type == "cuda" else "cpu",
        weights="fp8" if model.build.fp8 else "bf16",
        kv_cache=settings.kv_cache,
        kv_tokens=pages * PAGE,
        max_context=min(model.context, pages * PAGE - SPAN),
        vocab_size=model.vocab,
        commits=commits | checkpoint.commits,
        tokenizer=checkpoint.words_digest,
    )
    return runner, info


def _swap_size(settings: EngineSettings, device: torch.device, cache_size: int) -> int:
    if settings.swap_size is None:  # a CPU's memory serves better as more cache
        return min(GPU_SWAP, cache_size, machine.spare_memory() // 4) if device.type == "cuda" else 0
    if settings.swap_size > (spare := max(machine.spare_memory() - cache_size * (device.type == "cpu"), 0)):
        raise StartError(
            f"A swap pool of {settings.swap_size / 2**30:.2f} GiB does not fit in the {spare / 2**30:.2f} GiB "
            "of memory that are left: make it smaller."
        )
    return settings.swap_size


def _count_pages(settings: EngineSettings, device: torch.device, page_size: int, most_useful: int) -> int:
    size = settings.kv_cache_size or min(machine.cache_budget(device), most_useful * page_size)
    if device.type == "cpu" and size > (spare := machine.spare_memory()):  # or it would be killed once the cache filled
        raise StartError(
            f"A KV cache of {size / 2**30:.2f} GiB does not fit in the {spare / 2**30:.2f} GiB of memory that the "
            "model leaves: make it smaller."
        )
    context = settings.max_context or PAGE - SPAN
    if size < (needed := -(-(context + SPAN) // PAGE) * page_size):
        raise StartError(
            f"The KV cache has {max(size, 0) / 2**20:.2f} MiB, but a context of {context} tokens needs "
            f"{needed / 2**20:.2f} MiB: give it more memory, or shorten the context."
        )
    return size // page_size
