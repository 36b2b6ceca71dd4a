"""The ways to lay a model over GPUs, what each would give, and which one to choose.

A layout `TxP` is one replica of P pods, each of which is a pipeline stage with T GPUs as its tensor ranks.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from specfleet_api import layout
from specfleet_api.pod import StartError
from specfleet_runtime.kv_cache.layout import CacheLayout, max_tokens_in_flight
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.models.architecture import check_model_can_draft
from specfleet_runtime.models.partition import ModelPartition
from specfleet_runtime.runner.batch_limits import (
    BatchLimits,
    choose_batch_limits,
    logits_buffer_bytes,
    page_table_bytes,
)
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.sizing.devices import RESERVED_BYTES, DeviceProfile
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_runtime.sizing.roofline import DecodeWorkload, step_seconds

MAX_SURVEYED_PP_SIZE = 32
ALLOWED_K = (0, 1, 3, 5)  # the resource's default `allowedK`
# These acceptance rates are about what SmolLM2-1.7B shows with a draft model, and with the suffix drafter.
LEARNED_ACCEPTANCE = 0.7
SUFFIX_ACCEPTANCE = 0.25


@dataclass(frozen=True)
class SizingQuery:
    model: PlannedModel
    device: DeviceProfile
    workload: DecodeWorkload
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpus_per_node: int = 8
    draft_model: PlannedModel | None = None
    has_draft_pool: bool = False  # The draft model has pods of its own.
    allows_mtp: bool = True
    acceptance: float | None = None  # the probability that a draft token is accepted; by default, a typical one
    max_seconds_per_token: float = math.inf  # under the workload, without speculation

    @property
    def limits(self) -> BatchLimits:
        return choose_batch_limits(self.device.memory_bytes, self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def longest_context(self) -> int:
        return self.max_model_len or self.model.architecture.max_model_len

    @property
    def local_draft_model(self) -> PlannedModel | None:
        return None if self.has_draft_pool else self.draft_model

    def uses_mtp(self, pp_size: int) -> bool:
        """The MTP layer is a default drafter, so a manifest that names a draft model has none."""
        return self.allows_mtp and pp_size == 1 and not self.local_draft_model and self.model.has_mtp

    def acceptance_for(self, pp_size: int) -> float:
        if self.acceptance is not None:
            return self.acceptance
        return LEARNED_ACCEPTANCE if self.draft_model or self.uses_mtp(pp_size) else SUFFIX_ACCEPTANCE


@dataclass(frozen=True)
class LayoutPrediction:
    """For one replica. Times are seconds for each token, and None where the cache cannot hold their streams."""

    tp_size: int
    pp_size: int
    weight_bytes: int  # on the fullest GPU
    num_kv_tokens: int
    single_stream_seconds: float | None = None
    loaded_seconds: float | None = None  # under the workload, like those below
    break_even_acceptance: float | None = None
    speculative_seconds: float | None = None  # at the query's acceptance and `best_k`
    best_k: int | None = None

    @property
    def num_gpus(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def name(self) -> str:
        return f"{self.tp_size}x{self.pp_size}"

    def to_json(self) -> dict[str, Any]:
        """As `specfleet plan --output json` prints it."""
        return {
            "ranks": self.tp_size,
            "stages": self.pp_size,
            "weight_bytes": self.weight_bytes,
            "kv_tokens": self.num_kv_tokens,
            "alone": self.single_stream_seconds,
            "loaded": self.loaded_seconds,
            "break_even": self.break_even_acceptance,
            "speculating": self.speculative_seconds,
            "k": self.best_k,
        }


def validate(query: SizingQuery) -> None:
    workload = query.workload
    model_limit = query.model.architecture.max_model_len
    max_model_len = query.longest_context
    if max_model_len > model_limit:
        raise StartError(f"A context of {max_model_len} tokens is beyond the model's {model_limit}.")
    if workload.context_len > max_model_len:
        raise StartError(f"Streams of {workload.context_len} tokens are beyond the longest context, {max_model_len}.")
    if workload.num_streams > query.limits.max_num_seqs:
        raise StartError(
            f"A replica decodes at most {query.limits.max_num_seqs} streams at once: "
            "raise --max-num-seqs, or plan for that many and add replicas."
        )

    if query.draft_model:
        check_model_can_draft(query.draft_model.name, query.draft_model.architecture)
    if query.draft_model and query.has_draft_pool:
        pool_query = replace(
            query,
            model=query.draft_model,
            draft_model=None,
            allows_mtp=False,
            max_model_len=None,
            max_num_seqs=None,
            max_num_batched_tokens=None,
        )
        if not predict(pool_query, tp_size=1, pp_size=1).single_stream_seconds:
            raise StartError("The pool's draft model does not fit on one GPU: plan for it as a model of its own.")


def survey(query: SizingQuery) -> list[LayoutPrediction]:
    """Tries the layouts within one node, and then those over whole nodes, up to one node more than is needed."""
    architecture = query.model.architecture
    max_tp_size = min(query.gpus_per_node, architecture.num_heads)
    powers_of_two = (2**exponent for exponent in range(max_tp_size.bit_length()))
    predictions = [predict(query, tp_size, pp_size=1) for tp_size in sorted({*powers_of_two, max_tp_size})]
    if _needs_no_more_stages(query, predictions):
        return predictions

    node_bytes = max_tp_size * query.device.memory_bytes
    min_pp_size = max(query.model.partition().weight_bytes // node_bytes, 2)
    max_pp_size = min(architecture.num_layers, MAX_SURVEYED_PP_SIZE)
    for pp_size in range(min_pp_size, max_pp_size + 1):
        if _pipeline_error(query.model.partitions(max_tp_size, pp_size)):
            break
        predictions.append(predict(query, max_tp_size, pp_size))
        if _needs_no_more_stages(query, predictions[:-1]):
            break
    return predictions


def _needs_no_more_stages(query: SizingQuery, predictions: list[LayoutPrediction]) -> bool:
    """More stages make smaller batches, which brings the time under load down, but only towards that of one stream."""
    if choose(query, predictions):
        return True
    last = predictions[-1]
    if not last.loaded_seconds or not last.single_stream_seconds:
        return False
    return last.single_stream_seconds > query.max_seconds_per_token


def choose(query: SizingQuery, predictions: list[LayoutPrediction]) -> LayoutPrediction | None:
    """The layout with the fewest GPUs that holds the workload and is fast enough."""
    candidates = [
        prediction
        for prediction in predictions
        if prediction.loaded_seconds and prediction.loaded_seconds <= query.max_seconds_per_token
    ]
    return min(candidates, key=lambda prediction: prediction.num_gpus, default=None)


def predict(query: SizingQuery, tp_size: int, pp_size: int) -> LayoutPrediction:
    architecture = query.model.architecture
    workload = query.workload
    refusal = layout.split_error(architecture.num_heads, architecture.num_layers, tp_size, pp_size)
    if refusal:
        raise StartError(f"The layout {tp_size}x{pp_size} is not possible: {refusal}.")
    if tp_size > query.gpus_per_node:
        raise StartError(f"A pod of {tp_size} GPUs needs --gpus-per-node {tp_size}.")

    stages = query.model.partitions(tp_size, pp_size)
    refusal = _pipeline_error(stages)
    if refusal:
        raise StartError(f"The layout {tp_size}x{pp_size} is not possible: {refusal}.")
    partitions_by_gpu = [[partition] for stage in stages for partition in stage]
    drafter = _drafter_partitions(query, tp_size, pp_size)
    for tp_rank, partition in enumerate(drafter):
        partitions_by_gpu[tp_rank].append(partition)

    cache = _cache_layout(query, partitions_by_gpu[0], pp_size)
    max_useful_pages = query.limits.max_num_seqs * cache.num_pages_for(query.longest_context)
    free_pages = min(_free_pages(held, cache, query) for held in partitions_by_gpu)
    num_pages = min(max_useful_pages, free_pages)
    weight_bytes = max(_weight_bytes(held) for held in partitions_by_gpu)
    prediction = LayoutPrediction(tp_size, pp_size, weight_bytes, num_kv_tokens=cache.num_slots(num_pages))
    if num_pages < cache.num_pages_for(query.max_model_len or workload.context_len):
        return prediction

    single_stream_seconds = step_seconds(stages, query.device, replace(workload, num_streams=1))
    prediction = replace(prediction, single_stream_seconds=single_stream_seconds)
    # One stream at a time has its prompt computed, which takes more pages than decoding does.
    num_decoding_pages = (workload.num_streams - 1) * cache.num_pages_to_decode(workload.context_len)
    if num_pages < num_decoding_pages + cache.num_pages_for(workload.context_len):
        return prediction
    return _with_loaded_times(prediction, query, stages, drafter)


def _drafter_partitions(query: SizingQuery, tp_size: int, pp_size: int) -> list[ModelPartition]:
    """By tensor rank. An MTP layer is split as the model's layers are, and a draft model is on the driver alone."""
    if query.local_draft_model:
        return [query.local_draft_model.partition()]
    return query.model.mtp_partitions(tp_size) if query.uses_mtp(pp_size) else []


def _with_loaded_times(
    prediction: LayoutPrediction,
    query: SizingQuery,
    stages: list[list[ModelPartition]],
    drafter: list[ModelPartition],
) -> LayoutPrediction:
    """Drafts are taken to be chains whose tokens are all equally likely to be accepted.

    A draft pool's work overlaps the target model's, and so takes no time here.
    """
    acceptance = query.acceptance_for(len(stages))
    batch = query.workload.microbatch(len(stages))
    draft_token_seconds = step_seconds([drafter], query.device, batch) if drafter else 0

    def seconds_per_step(num_draft_tokens: float) -> float:
        workload = replace(query.workload, tokens_per_stream=1 + num_draft_tokens)
        return step_seconds(stages, query.device, workload, num_draft_tokens * draft_token_seconds)

    def seconds_per_token(k: int) -> float:
        share_of_steps_with_drafts = 1.0
        if query.has_draft_pool:
            # A pool runs ahead. After a rejection it misses a step, and goes on only if it predicted that step's token.
            share_of_steps_with_drafts = acceptance / (1 - acceptance ** (k + 1) + acceptance)
        num_accepted = sum(acceptance**depth for depth in range(1, k + 1))
        return seconds_per_step(k * share_of_steps_with_drafts) / (1 + share_of_steps_with_drafts * num_accepted)

    feasible_k = [k for k in ALLOWED_K if batch.num_streams * (k + 1) <= query.limits.max_num_logits]
    best_k = min(feasible_k, key=seconds_per_token)
    loaded_seconds = seconds_per_step(0)
    return replace(
        prediction,
        loaded_seconds=loaded_seconds,
        break_even_acceptance=seconds_per_step(1) / loaded_seconds - 1,
        speculative_seconds=seconds_per_token(best_k),
        best_k=best_k,
    )


def _pipeline_error(stages: list[list[ModelPartition]]) -> str | None:
    errors = (stage[0].pipeline_error() for stage in stages)
    return next(filter(None, errors), None)


def _weight_bytes(partitions: list[ModelPartition]) -> int:
    return sum(partition.weight_bytes for partition in partitions)


def _cache_layout(query: SizingQuery, driver_partitions: list[ModelPartition], pp_size: int) -> CacheLayout:
    return CacheLayout.choose(
        driver_partitions[0].whole_model_cache_specs(query.workload.kv_cache_dtype),
        query.longest_context,
        max_tokens_in_flight(query.limits.max_num_tokens, pp_size),
        _drafter_page_bytes(driver_partitions, query),
    )


def _free_pages(partitions: list[ModelPartition], cache: CacheLayout, query: SizingQuery) -> int:
    """The pages of KV cache that fit on a GPU beside these partitions, of which the first is the target model's."""
    device = query.device
    kv_cache_dtype = query.workload.kv_cache_dtype
    target = partitions[0]
    tp_size = target.split.tp_size
    num_learned_drafters = 1 if query.local_draft_model else len(partitions) - 1
    buffer_bytes = logits_buffer_bytes(query.limits, target.num_local_logits * tp_size, num_learned_drafters, tp_size)
    buffer_bytes += page_table_bytes(query.limits, query.longest_context, cache.num_window_groups, num_learned_drafters)
    buffer_bytes += target.rotary_bytes(query.longest_context)

    free_bytes = device.memory_bytes - RESERVED_BYTES - _weight_bytes(partitions) - buffer_bytes
    cache_bytes = max(resource_limits.gpu_cache_budget(free_bytes, device.memory_bytes), 0)
    specs = dict(zip(target.layer_indices, target.kv_cache_specs(kv_cache_dtype), strict=True))
    return cache_bytes // cache.page_bytes(specs, _drafter_page_bytes(partitions, query))


def _drafter_page_bytes(partitions: list[ModelPartition], query: SizingQuery) -> int:
    return sum(page_bytes(draft.kv_cache_specs(query.workload.kv_cache_dtype)) for draft in partitions[1:])
