"""Loads the model and its drafters, allocates the KV cache, and warms everything up.

The order matters. The cache is sized from the memory that all the weights leave. The self-check may capture the
target's graphs again, so it runs before any other graph is captured. And with a sharded model, the driver and the
workers must reach each collective call in the same order.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineInfo, EngineStats, PoolStats, SelfCheck
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.interface import MAX_SPAN_ROWS, Kernels
from specfleet_runtime.distributed.driver import DriverModelRunner
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.distributed.worker import DriverGraphRunner, DriverMtpRunner, DriverSwapSpace, WorkerGraphRunner
from specfleet_runtime.kv_cache.storage import CacheStorage, allocate_pages
from specfleet_runtime.kv_cache.swap import SwapSpace
from specfleet_runtime.loading.adapter.checkpoint import open_checkpoint
from specfleet_runtime.loading.config import LoadConfig, Shard
from specfleet_runtime.loading.quantization.registry import check_int8_suits, format_for_setting
from specfleet_runtime.models import registry
from specfleet_runtime.models.architecture import check_model_can_draft
from specfleet_runtime.runner.batch_limits import choose_batch_limits
from specfleet_runtime.runner.cost_model import CostModel, zero_timed_pages
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.model_runner import ModelRunner
from specfleet_runtime.runner.overlap import OverlapPolicy
from specfleet_runtime.runner.self_check.fallback import run_self_check
from specfleet_runtime.runner.startup import learning, resource_limits
from specfleet_runtime.runner.startup.cache_size import CachePlan, choose_swap_bytes, plan_cache
from specfleet_runtime.runner.startup.fingerprint import engine_fingerprint
from specfleet_runtime.runner.startup.mtp import load_mtp
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.grammar_manager import GrammarManager
from specfleet_runtime.spec_decode.drafters.interface import Drafter, DrafterFactory, TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.mtp import mtp_page_bytes, start_mtp_runner
from specfleet_runtime.spec_decode.drafters.registry import drafter_class
from specfleet_runtime.spec_decode.learning.learner import Learner
from specfleet_runtime.spec_decode.planner import ForcedPlanner, Planner
from specfleet_runtime.spec_decode.speculator import Speculator


def build_model_runner(
    settings: EngineSettings,
    kernels: Kernels,
    stats: EngineStats,
    process_group: ProcessGroup | None = None,
    extra_drafters: Iterable[DrafterFactory] = (),
) -> tuple[ModelRunner, Learner, EngineInfo]:
    """With a `process_group`, this is the driver, and every other rank must be in `build_worker` meanwhile."""
    target = _load_target(settings, kernels, process_group)
    fingerprint = engine_fingerprint(settings, target, process_group)
    settings = _without_unused_mtp(settings, target)
    drafters = _load_drafters(settings, target, stats, extra_drafters)

    drafter_bytes = sum(drafter.page_bytes for drafter in drafters)
    reserved_bytes = learning.reserved_bytes(settings, target, drafters)
    plan = plan_cache(settings, target.model, target.limits, drafter_bytes, process_group, reserved_bytes)
    num_pages = plan.num_pages
    graph_runner = _create_graph_runner(target, drafters, plan, process_group)
    graph_runner.warm()

    may_overlap = _may_overlap(settings, target, drafters, process_group)
    self_check = run_self_check(graph_runner, num_pages, may_overlap, process_group)
    if self_check and self_check.dropped:
        may_overlap = False
    if isinstance(graph_runner, DriverGraphRunner):
        graph_runner.start_driving()

    drafter_caches = _allocate_drafters(drafters, graph_runner, num_pages)
    swap = _create_swap(settings, graph_runner, drafter_caches, plan.num_bytes, process_group)
    for drafter in drafters:
        drafter.measure_costs(num_pages)
    cost_model = CostModel.measure(graph_runner, num_pages)
    planner_class = ForcedPlanner if settings.force_k else Planner
    planner = planner_class(cost_model, chains_only=plan.layout.num_state_pages > 0)
    speculator = Speculator(drafters, planner, stats)
    outputs = _target_outputs(graph_runner)
    learner = learning.create_learner(settings, target, drafters, outputs, speculator, stats, plan.num_bytes)

    create_runner = partial(DriverModelRunner, process_group) if process_group else ModelRunner
    runner = create_runner(
        graph_runner=graph_runner,
        speculator=speculator,
        overlap=OverlapPolicy(speculator, enabled=may_overlap),
        swap=swap,
        grammars=GrammarManager(target.checkpoint.tokenizer),
        stats=stats,
    )
    runner.speedup_meter.makes_control_steps = not settings.force_k
    runner.warm()
    return runner, learner, _engine_info(target, drafters, plan, self_check, fingerprint)


def build_worker(settings: EngineSettings, process_group: ProcessGroup) -> tuple[WorkerGraphRunner, SwapSpace]:
    """A worker holds only its shard of the target model, of any MTP layer and of the KV cache. The driver drafts."""
    target = _load_target(settings, process_group.kernels, process_group)
    engine_fingerprint(settings, target, process_group)
    settings = _without_unused_mtp(settings, target)
    model = target.model

    plan = plan_cache(settings, model, target.limits, mtp_page_bytes(target), process_group)
    graph_runner = WorkerGraphRunner(
        process_group,
        model=model,
        token_buffer=target.token_buffer,
        limits=target.limits,
        num_pages=plan.num_pages,
        kv_cache_dtype=target.kv_cache_dtype,
        vocab_size=model.vocab_size,
        layout=plan.layout,
        memory=_allocate_shared_pages(target, plan),
    )
    graph_runner.warm()

    run_self_check(graph_runner, plan.num_pages, will_overlap=False, process_group=process_group)
    zero_timed_pages(graph_runner)  # The driver is about to time forward passes, which run here too.
    mtp_caches = _start_mtp_on_worker(target, graph_runner) if target.mtp else []
    swap = _create_swap(settings, graph_runner, mtp_caches, plan.num_bytes, process_group)
    return graph_runner, swap


def _start_mtp_on_worker(target: TargetModel, graph_runner: WorkerGraphRunner) -> list[CacheStorage]:
    """The worker's side of `_allocate_drafters`."""
    memory = graph_runner.cache.memory
    page_memory = None if memory is None else memory[:, -mtp_page_bytes(target) :]
    mtp_runner = start_mtp_runner(target, graph_runner.cache.num_pages, page_memory)
    assert isinstance(mtp_runner, WorkerGraphRunner)
    zero_timed_pages(mtp_runner)
    graph_runner.mtp_runner = mtp_runner
    return [mtp_runner.cache] if page_memory is None else []


def _load_target(settings: EngineSettings, kernels: Kernels, process_group: ProcessGroup | None) -> TargetModel:
    _check_drafters_suit_pipeline(settings)
    learning.check_layout_can_learn(settings)
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.adapter, settings.adapter_revision)
    check_int8_suits(settings, checkpoint, kernels.device.type)
    if settings.serves_drafts:
        check_model_can_draft(checkpoint.name, registry.describe(checkpoint))
    gpu_bytes = _smallest_gpu_bytes(kernels.device, process_group)
    limits = choose_batch_limits(gpu_bytes, settings.max_num_seqs, settings.max_num_batched_tokens)
    load_config = LoadConfig(
        kernels=ComparedKernels(kernels) if kernels.needs_self_check else kernels,
        weight_format=format_for_setting(settings.weights),
        max_num_tokens=kernels.padded_size(limits.max_num_tokens),
        max_model_len=settings.max_context,
        activations=settings.activations,
        shard=process_group.shard if process_group else Shard(),
        get_free_bytes=partial(resource_limits.free_memory, kernels.device, _num_local_ranks(process_group)),
    )
    model = registry.load(checkpoint, load_config)
    if settings.max_context and settings.max_context > model.max_model_len:
        raise StartError(
            f"The context of {settings.max_context} tokens is beyond the {model.max_model_len} "
            f"of model {settings.model!r}."
        )

    token_buffer = DeviceTokenBuffer(kernels.device)
    if settings.pipeline_parallel > 1:
        # A pipeline has several steps pending at once, and a placeholder id is good for only one.
        token_buffer.async_output = False

    mtp = load_mtp(settings, checkpoint, model, limits, load_config, process_group)
    target = TargetModel(checkpoint, model, token_buffer, limits, settings.kv_cache, mtp)
    if process_group is None:
        return target
    runner_class = DriverMtpRunner if process_group.shard.tp_rank == 0 else WorkerGraphRunner
    return replace(target, create_mtp_runner=partial(runner_class, process_group))


def _without_unused_mtp(settings: EngineSettings, target: TargetModel) -> EngineSettings:
    if target.mtp:
        return settings
    return replace(settings, drafters=tuple(drafter for drafter in settings.drafters if drafter.type != "mtp"))


def _smallest_gpu_bytes(device: torch.device, process_group: ProcessGroup | None) -> int | None:
    """All ranks must have the same batch limits, though a pipeline's stages may be on different kinds of GPU."""
    if device.type == "cpu":
        return None
    gpu_bytes: int = torch.cuda.get_device_properties(device).total_memory
    return process_group.all_reduce_min(gpu_bytes) if process_group else gpu_bytes


def _check_drafters_suit_pipeline(settings: EngineSettings) -> None:
    required_types = [drafter.type for drafter in settings.drafters if not drafter.is_optional]
    unsuitable = [drafter_type for drafter_type in required_types if drafter_class(drafter_type).reads_hidden_states]
    if settings.pipeline_parallel > 1 and unsuitable:
        raise StartError(
            f"A drafter of type {min(unsuitable)!r} reads the target's layers, and cannot be used with several "
            "pipeline stages: use a draft model or the suffix drafter."
        )


def _load_drafters(
    settings: EngineSettings, target: TargetModel, stats: EngineStats, extra_drafters: Iterable[DrafterFactory]
) -> list[Drafter]:
    drafters = [drafter_class(drafter.type).load(drafter, target) for drafter in settings.drafters]
    drafters += [create_drafter(target) for create_drafter in extra_drafters]
    if settings.draft_pool:
        # This needs grpc, which a bare GPU host lacks.
        from specfleet_runtime.spec_decode.pool.client.drafter import PoolDrafter

        stats.pool = PoolStats()
        vocab_digest = target.checkpoint.vocab_digest
        drafters.append(PoolDrafter(settings.draft_pool, vocab_digest, target.model.vocab_size, stats.pool))
    return drafters


def _create_graph_runner(
    target: TargetModel, drafters: list[Drafter], plan: CachePlan, process_group: ProcessGroup | None
) -> GraphRunner:
    create = partial(DriverGraphRunner, process_group) if process_group else GraphRunner
    return create(
        model=target.model,
        token_buffer=target.token_buffer,
        limits=target.limits,
        num_pages=plan.num_pages,
        kv_cache_dtype=target.kv_cache_dtype,
        vocab_size=target.model.vocab_size,
        hidden_state_layers={layer for drafter in drafters for layer in drafter.hidden_state_layers},
        layout=plan.layout,
        memory=_allocate_shared_pages(target, plan),
    )


def _allocate_shared_pages(target: TargetModel, plan: CachePlan) -> torch.Tensor | None:
    """A hybrid model's window and state pages also use the bytes that drafters have in a token page."""
    device = target.model.load_config.kernels.device
    return allocate_pages(device, plan.num_pages, plan.page_bytes) if plan.layout.is_hybrid else None


def _may_overlap(
    settings: EngineSettings, target: TargetModel, drafters: list[Drafter], process_group: ProcessGroup | None
) -> bool:
    if not target.token_buffer.async_output:  # Waiting for this device costs nothing.
        return False
    if process_group:  # The workers get each step's tokens from the driver's host.
        return False

    host_drafters = [drafter for drafter in drafters if not drafter.follows_pending_tokens]
    if settings.force_k and host_drafters:  # They must draft in every step.
        return False
    # These need each step's tokens or hidden states on the host before the next step starts.
    return not any(drafter.runs_model or drafter.reads_hidden_states for drafter in host_drafters)


def _allocate_drafters(drafters: list[Drafter], graph_runner: GraphRunner, num_pages: int) -> list[CacheStorage]:
    """Returns the drafters' caches that must be swapped along with the target's.

    If the target's pages are one block of memory, the drafters take the end of each page, and are swapped with it.
    """
    memory = graph_runner.cache.memory
    caches = []
    for drafter in drafters:
        page_memory = None
        if memory is not None and drafter.page_bytes:
            memory, page_memory = memory.tensor_split([memory.shape[1] - drafter.page_bytes], dim=1)
        cache = drafter.allocate(num_pages, _target_outputs(graph_runner, page_memory))
        if cache is not None and page_memory is None:
            caches.append(cache)
    return caches


def _target_outputs(graph_runner: GraphRunner, page_memory: torch.Tensor | None = None) -> TargetOutputs:
    return TargetOutputs(graph_runner.hidden_states, graph_runner.residual, graph_runner.logits, page_memory)


def _create_swap(
    settings: EngineSettings,
    graph_runner: GraphRunner,
    drafter_caches: list[CacheStorage],
    cache_bytes: int,
    process_group: ProcessGroup | None,
) -> SwapSpace:
    caches = [graph_runner.cache, *drafter_caches]
    swap_bytes = choose_swap_bytes(settings, graph_runner.residual.device, cache_bytes, _num_local_ranks(process_group))
    swap: SwapSpace
    if isinstance(graph_runner, DriverGraphRunner):
        swap = DriverSwapSpace(graph_runner, caches, swap_bytes)
    else:
        swap = SwapSpace(caches, swap_bytes)
    if process_group:
        swap.num_pages = process_group.all_reduce_min(swap.num_pages)
    return swap


def _engine_info(
    target: TargetModel, drafters: list[Drafter], plan: CachePlan, self_check: SelfCheck | None, fingerprint: str
) -> EngineInfo:
    model = target.model
    is_gpu = model.load_config.kernels.device.type == "cuda"
    num_slots = plan.layout.num_slots(plan.num_pages)
    drafter_commits = {name: commit for drafter in drafters for name, commit in drafter.hub_commits.items()}
    return EngineInfo(
        device=torch.cuda.get_device_name() if is_gpu else "cpu",
        weights=model.weight_format_name,
        activations="int8" if model.weight_format_name == "int8" else model.activations,
        kv_cache=target.kv_cache_dtype,
        kv_tokens=num_slots,
        max_context=min(model.max_model_len, num_slots - MAX_SPAN_ROWS),
        vocab_size=model.vocab_size,
        commits=drafter_commits | target.checkpoint.commits,
        tokenizer=target.checkpoint.vocab_digest,
        self_check=self_check,
        max_num_seqs=target.limits.max_num_seqs,
        fingerprint=fingerprint,
    )


def _num_local_ranks(process_group: ProcessGroup | None) -> int:
    return process_group.num_local_ranks if process_group else 1
