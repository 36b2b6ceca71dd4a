"""Predicts a decoding step's time. Each operation takes as long as its bytes or its arithmetic, whichever is slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from specfleet_api.settings import Activations, CacheType
from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.kv_cache.spec import STATE_BLOCK_BYTES, RecurrentSpec, SharedKVSpec
from specfleet_runtime.layers.all_reduce import is_worth_slicing
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.loading.weight_spec import TensorSplit
from specfleet_runtime.models.partition import ModelPartition, WeightSize
from specfleet_runtime.sizing.devices import DeviceProfile

# Each product is one launch, and these are the others.
NUM_ATTENTION_LAUNCHES = 2
NUM_ROUTING_LAUNCHES = 3
NUM_LM_HEAD_LAUNCHES = 4
FLOAT32_BYTES = 4  # Ranks and stages exchange float32.

PipelineStage = Sequence[ModelPartition]  # one for each tensor rank


@dataclass(frozen=True)
class DecodeWorkload:
    num_streams: int
    context_len: int  # the tokens that each stream has so far
    kv_cache_dtype: CacheType = "fp8"
    tokens_per_stream: float = 1  # that a step verifies, on average: the last token and its draft tokens
    activations: Activations = "bf16"

    @property
    def num_tokens(self) -> float:
        return self.num_streams * self.tokens_per_stream

    def microbatch(self, pp_size: int) -> "DecodeWorkload":
        """A pipeline deals its streams into one batch for each stage."""
        return replace(self, num_streams=math.ceil(self.num_streams / pp_size))


def step_seconds(
    stages: Sequence[PipelineStage], device: DeviceProfile, workload: DecodeWorkload, draft_seconds: float = 0
) -> float:
    """The time from one step of a stream to its next. Stage 0 first spends `draft_seconds` on each batch.

    A batch waits for its own trip through all the stages, or for the slowest stage to get through every batch.
    """
    batch = workload.microbatch(len(stages))
    stage_seconds = [_stage_seconds(stage, device, batch) for stage in stages]
    stage_seconds[0] += draft_seconds

    trip_seconds = sum(stage_seconds)
    if len(stages) > 1:
        # There are as many hops as stages, since one takes the batch's inputs to the stage with the first layers.
        residual_bytes = batch.num_tokens * stages[0][0].padded_hidden_size * FLOAT32_BYTES
        trip_seconds += device.network.transfer_seconds(residual_bytes) * len(stages)

    num_batches = math.ceil(workload.num_streams / batch.num_streams)
    return max(trip_seconds, num_batches * max(stage_seconds))


def forward_seconds(partition: ModelPartition, device: DeviceProfile, workload: DecodeWorkload) -> float:
    """One rank's own work in a forward pass, without what it exchanges with others."""
    linear_seconds = sum(
        count * _linear_seconds(size, device, workload) for size, count in partition.weight_sizes.items()
    )

    num_launches = NUM_LM_HEAD_LAUNCHES if partition.has_lm_head else 0
    for layer, count in partition.layer_counts.items():
        num_launches += count * _count_launches(layer)
    return linear_seconds + attention_seconds(partition, device, workload) + num_launches * device.launch_seconds


def attention_seconds(partition: ModelPartition, device: DeviceProfile, workload: DecodeWorkload) -> float:
    """All the tokens that a stream verifies share one reading of its keys and values."""
    seconds = 0.0
    for layer, count in partition.layer_counts.items():
        spec = layer.attention.kv_cache_spec(partition.split, workload.kv_cache_dtype)
        if isinstance(spec, RecurrentSpec):
            state_bytes = workload.num_streams * count * spec.num_blocks * STATE_BLOCK_BYTES
            seconds += 2 * state_bytes / device.memory_bytes_per_second  # A step reads the state, and writes it.
            continue
        if isinstance(spec, SharedKVSpec):
            spec = partition.whole_model_cache_specs(workload.kv_cache_dtype)[spec.source_layer]

        num_attended = workload.num_streams * count * spec.num_attended_tokens(workload.context_len)
        bytes_per_token = spec.page_bytes / PAGE_SIZE
        # Each element of a query takes a multiplication and an addition for a key, and again for a value.
        flops_per_token = 4 * layer.attention.local_query_width(partition.split) * workload.tokens_per_stream
        seconds += num_attended * max(bytes_per_token / device.memory_bytes_per_second, flops_per_token / device.flops)
    return seconds


@cache
def _count_launches(layer: DecoderLayerConfig) -> int:
    num_launches = len(layer.linears(TensorSplit())) + NUM_ATTENTION_LAUNCHES
    return num_launches + NUM_ROUTING_LAUNCHES if layer.has_experts else num_launches


def _linear_seconds(size: WeightSize, device: DeviceProfile, workload: DecodeWorkload) -> float:
    """Tokens are taken to choose experts evenly and independently. Real ones agree more, and so read fewer."""
    num_tokens = workload.num_tokens
    unchosen_probability = (1 - size.top_k / size.num_experts) ** num_tokens
    num_experts_read = size.num_experts * (1 - unchosen_probability)
    memory_seconds = num_experts_read * size.num_bytes / device.memory_bytes_per_second

    flops = device.fp8_flops if size.takes_fp8_activations and workload.activations == "fp8" else device.flops
    compute_seconds = 2 * num_tokens * size.top_k * size.num_elements / flops
    return max(memory_seconds, compute_seconds)


def _stage_seconds(stage: PipelineStage, device: DeviceProfile, workload: DecodeWorkload) -> float:
    seconds = max(forward_seconds(partition, device, workload) for partition in stage)
    tp_size = len(stage)
    if tp_size == 1:
        return seconds

    partition = stage[0]
    num_all_reduces = 2 * len(partition.layer_indices)
    if partition.has_embedding:
        num_all_reduces += 1
    seconds += num_all_reduces * _all_reduce_seconds(device, tp_size, workload.num_tokens, partition.padded_hidden_size)
    if partition.has_lm_head:
        seconds += _collective_seconds(device, tp_size, workload.num_tokens * partition.num_local_logits)
    return seconds


def _all_reduce_seconds(device: DeviceProfile, tp_size: int, num_tokens: float, width: int) -> float:
    if not is_worth_slicing(num_tokens, width, tp_size):
        return _collective_seconds(device, tp_size, num_tokens * width)

    # There is an all-to-all, a kernel to add each rank's slice, and an all-gather.
    slice_floats = num_tokens * width / tp_size
    return 2 * _collective_seconds(device, tp_size, slice_floats) + tp_size * device.launch_seconds


def _collective_seconds(device: DeviceProfile, tp_size: int, floats_per_peer: float) -> float:
    num_bytes = (tp_size - 1) * floats_per_peer * FLOAT32_BYTES
    return device.link.transfer_seconds(num_bytes) + device.launch_seconds
