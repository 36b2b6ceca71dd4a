"""The CPU back end, which turns each operation into kernel launches, and runs or captures them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from specfleet_kernels.cpu import all_gather, memory
from specfleet_kernels.cpu.compiler import KernelLaunch
from specfleet_kernels.cpu.ops import (
    attention,
    embed,
    kv_cache,
    linear,
    logprobs,
    packing,
    process_logits,
    quantize,
    rope,
    sample,
    staging,
)
from specfleet_kernels.cpu.ops import routing as routing_ops
from specfleet_kernels.cpu.ops.activation import activate
from specfleet_kernels.cpu.ops.gated_delta import gated_delta
from specfleet_kernels.cpu.ops.latent.attention import latent_attention
from specfleet_kernels.cpu.ops.latent.cache import copy_latent_slots, latent_rope_and_cache
from specfleet_kernels.cpu.ops.latent.head_linear import head_linear
from specfleet_kernels.cpu.ops.norm import add_normalized, deferred_norm
from specfleet_kernels.cpu.ops.soft_cap import soft_cap
from specfleet_kernels.cpu.thread_pool import KernelThreadPool
from specfleet_kernels.interface import (
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    DeferredNorm,
    ExpertRouting,
    GateActivation,
    GroupScales,
    KVCache,
    LogitsRules,
    LogprobBuffers,
    PackedWeight,
    QKVTransform,
    SamplingMetadata,
    UnpackedWeight,
)
from specfleet_kernels.latent import LatentCache, LatentQueries, LatentTransform
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState
from specfleet_kernels.reference.latent import allocate_latent_cache


class CpuKernels:
    """Implements `Kernels` and `Int8Kernels`. Operations share scratch memory, so they must run one at a time."""

    device = torch.device("cpu")
    needs_self_check = False
    multiplies_fp8 = False

    def __init__(self, threads: int) -> None:
        self._pool = KernelThreadPool(threads)
        self._weight_arena = memory.WeightArena()
        self._staging = torch.empty(0)
        # A capture is a list of steps. Each is a graph of consecutive launches, or a torch operation between two.
        self._captured_steps: list[Callable[[], object]] = []
        self._pending_launches: list[KernelLaunch] | None = None  # since the last step; None unless capturing

    def quantize_weight(self, matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> None:
        self._launch(quantize.quantize_weight(matrix.contiguous(), importance, data, scales))

    def pack_weight(
        self, data: Tensor, scales: Tensor | GroupScales | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        return self.pack_experts([UnpackedWeight(data, scales)], 1, gated, fp8_activations)

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        return packing.pack(self._weight_arena, self._launch, matrices, num_experts, gated, fp8_activations)

    def pack_int8(self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool) -> PackedWeight:
        return packing.pack_int8(self._weight_arena, self._launch, matrices, num_experts, gated)

    def allocate_kv_cache(
        self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, fp8: bool
    ) -> KVCache:
        return kv_cache.allocate(num_layers, num_pages, num_kv_heads, head_dim, torch.uint8 if fp8 else torch.bfloat16)

    def allocate_int8_kv_cache(self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return kv_cache.allocate(num_layers, num_pages, num_kv_heads, head_dim, torch.int8)

    def as_table(self, weight: PackedWeight) -> Tensor:
        return packing.as_table(weight)

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float = 1.0) -> None:
        self._launch(embed.embed(table, input_ids, out, multiplier))

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        self._launch(deferred_norm(x, out, row_indices))

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        self._launch(add_normalized(x, weight, eps, out, scale, norm))

    def activate(self, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> None:
        self._launch(activate(gates, ups, first_column, activation, out))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch(soft_cap(x, cap))

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        staged = self._reserve_staging(weight, len(out))
        self._launch(*linear.linear(x, weight, out, staged, self._pool.num_threads, add=add, norm=norm))

    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        self._launch(*routing_ops.route_to_experts(router_logits, tree_masks, routing))

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        staged = self._reserve_staging(weight, len(out))
        self._launch(*linear.linear(x, weight, out, staged, self._pool.num_threads, routing))

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        self._launch(routing_ops.combine_experts(expert_outputs, routing, out, norm))

    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        self._launch(rope.rope_and_cache(qkv, transform, metadata, cache, layer))

    def attention(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        self._launch(attention.attention(qkv, metadata, cache, layer, scale, out, options))

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        self._launch(gated_delta(qkvz, ba, weights, metadata, state, out))

    def copy_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        self._launch(kv_cache.copy_slots(cache, sources, destinations))

    def allocate_latent_cache(self, num_layers: int, num_pages: int, latent_dim: int, fp8: bool) -> LatentCache:
        return allocate_latent_cache(memory.allocate, num_layers, num_pages, latent_dim, fp8)

    def latent_rope_and_cache(
        self,
        kv: Tensor,
        queries: Tensor,
        transform: LatentTransform,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        out: Tensor,
    ) -> None:
        self._launch(latent_rope_and_cache(kv, queries, transform, metadata, cache, layer, out))

    def head_linear(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        self._launch(head_linear(x, weight, out))

    def latent_attention(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        self._launch(latent_attention(queries, metadata, cache, layer, scale, out))

    def copy_latent_slots(self, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
        self._launch(copy_latent_slots(cache, sources, destinations))

    def process_logits(self, logits: Tensor, vocab_size: int, rules: LogitsRules, out: Tensor) -> None:
        self._launch(process_logits.process_logits(logits, vocab_size, rules, out))

    def compute_logprobs(self, logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers) -> None:
        self._launch(logprobs.compute_logprobs(logits, vocab_size, sampled_ids, buffers))

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        self._launch(sample.sample(logits, vocab_size, sampling, token_ids, probs))

    def all_gather(self, local: Tensor, out: Tensor, shared: Tensor, rank: int) -> None:
        """Gathers every rank's float32 [num_rows, width] into [num_rows, num_ranks, width], and zeroes `local`.

        Only this back end has the operation. `shared` is float32 [num_ranks, `all_gather.FLOATS_PER_RANK`], which every
        rank has mapped, and which began as zeros.
        """
        self._launch(all_gather.all_gather(local, out, shared, rank))

    def run_torch_op(self, function: Callable[[], object]) -> None:
        if self._pending_launches is None:
            function()
        else:
            self._flush_pending_launches()
            self._captured_steps.append(function)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        steps = self._captured_steps = []
        self._pending_launches = []
        try:
            launch()
            self._flush_pending_launches()
        finally:
            self._pending_launches = None

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def padded_size(self, count: int) -> int:
        return count  # A padding row would cost as much as a real one.

    def disable_dependent_launch(self) -> bool:
        return False

    def _launch(self, *launches: KernelLaunch) -> None:
        if self._pending_launches is None:
            run = self._pool.build_graph(list(launches))
            run()
        else:
            self._pending_launches += launches

    def _flush_pending_launches(self) -> None:
        if self._pending_launches:
            self._captured_steps.append(self._pool.build_graph(self._pending_launches))
        self._pending_launches = []

    def _reserve_staging(self, weight: PackedWeight, num_rows: int) -> Tensor:
        """Graphs keep alive the buffers that they were captured with, so it grows by doubling to leave few behind."""
        num_floats = staging.num_staging_floats(weight, num_rows)
        if num_floats > len(self._staging):
            self._staging = memory.allocate((2 * num_floats,), torch.float32)
        return self._staging
