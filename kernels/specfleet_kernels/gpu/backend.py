"""The Triton back end: on the current CUDA device, or on the CPU under `TRITON_INTERPRET=1`."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specfleet_kernels.gpu.activation import activate
from specfleet_kernels.gpu.attention.copy_slots import copy_slots
from specfleet_kernels.gpu.attention.paged import PagedAttention
from specfleet_kernels.gpu.attention.rope import rope_and_cache
from specfleet_kernels.gpu.embed import embed
from specfleet_kernels.gpu.gated_delta import gated_delta
from specfleet_kernels.gpu.latent.cache import copy_latent_slots, latent_rope_and_cache
from specfleet_kernels.gpu.latent.head_linear import head_linear
from specfleet_kernels.gpu.launcher import TritonLauncher
from specfleet_kernels.gpu.matmul import packing
from specfleet_kernels.gpu.matmul.activations import FIRST_FP8_ARCH
from specfleet_kernels.gpu.matmul.experts import expert_linear
from specfleet_kernels.gpu.matmul.linear import linear
from specfleet_kernels.gpu.matmul.quantize import quantize_weight
from specfleet_kernels.gpu.matmul.routing import combine_experts, route_to_experts
from specfleet_kernels.gpu.norm import add_normalized, deferred_norm
from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_kernels.gpu.sampling.logprobs import compute_logprobs
from specfleet_kernels.gpu.sampling.process_logits import process_logits
from specfleet_kernels.gpu.sampling.sample import sample
from specfleet_kernels.gpu.soft_cap import soft_cap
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
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState
from specfleet_kernels.reference import allocate_cache
from specfleet_kernels.reference.latent import allocate_latent_cache, zeros_on

INTERPRETED_ARCH = 80
MAX_TILE_ROWS = 128  # the height of the largest tile of `linear`
MAX_BUCKETS_PER_DOUBLING = 8


class TritonKernels:
    """Implements `interface.Kernels`. Operations and graphs share scratch memory, so they must run one at a time."""

    def __init__(self) -> None:
        """The caller has checked the card and the `toolchain`."""
        if INTERPRETED:
            self.device = torch.device("cpu")
            arch = INTERPRETED_ARCH
        else:
            self.device = torch.device("cuda", torch.cuda.current_device())
            major, minor = torch.cuda.get_device_capability()
            arch = 10 * major + minor
        self.launcher = TritonLauncher(self.device, arch)
        self.paged_attention = PagedAttention(self.launcher, self.device)
        self.needs_self_check = not INTERPRETED
        self.multiplies_fp8 = arch >= FIRST_FP8_ARCH.value

    def quantize_weight(self, matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> None:
        quantize_weight(self.launcher, matrix.to(self.device).contiguous(), importance, data, scales)

    def pack_weight(
        self, data: Tensor, scales: Tensor | GroupScales | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        return packing.pack(UnpackedWeight(data, scales), gated, self.device, self.launcher.arch, fp8_activations)

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        weights = (self.pack_weight(data, scales, gated, fp8_activations) for data, scales in matrices)
        return packing.stack(weights, num_experts)

    def allocate_kv_cache(
        self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, fp8: bool
    ) -> KVCache:
        return allocate_cache(self.device, num_layers, num_pages, num_kv_heads, head_dim, fp8)

    def as_table(self, weight: PackedWeight) -> Tensor:
        return weight.data

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float = 1.0) -> None:
        embed(self.launcher, table, input_ids, out, multiplier)

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        deferred_norm(self.launcher, x, out, row_indices)

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        add_normalized(self.launcher, x, weight, eps, out, scale, norm)

    def activate(self, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> None:
        activate(self.launcher, gates, ups, first_column, activation, out)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        soft_cap(self.launcher, x, cap)

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        linear(self.launcher, x, weight, out, add, norm)

    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        route_to_experts(self.launcher, router_logits, tree_masks, routing)

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        expert_linear(self.launcher, x, weight, routing, out)

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        combine_experts(self.launcher, expert_outputs, routing, out, norm)

    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        rope_and_cache(self.launcher, qkv, transform, metadata, cache, layer)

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
        self.paged_attention(qkv, metadata, cache, layer, scale, out, options)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        gated_delta(self.launcher, qkvz, ba, weights, metadata, state, out)

    def copy_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        copy_slots(self.launcher, cache, sources, destinations)

    def allocate_latent_cache(self, num_layers: int, num_pages: int, latent_dim: int, fp8: bool) -> LatentCache:
        return allocate_latent_cache(zeros_on(self.device), num_layers, num_pages, latent_dim, fp8)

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
        latent_rope_and_cache(self.launcher, kv, queries, transform, metadata, cache, layer, out)

    def head_linear(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        head_linear(self.launcher, x, weight, out)

    def latent_attention(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        self.paged_attention.latent(queries, metadata, cache, layer, scale, out)

    def copy_latent_slots(self, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
        copy_latent_slots(self.launcher, cache, sources, destinations)

    def process_logits(self, logits: Tensor, vocab_size: int, rules: LogitsRules, out: Tensor) -> None:
        process_logits(self.launcher, logits, vocab_size, rules, out)

    def compute_logprobs(self, logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers) -> None:
        compute_logprobs(self.launcher, logits, vocab_size, sampled_ids, buffers)

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        sample(self.launcher, logits, vocab_size, sampling, token_ids, probs)

    def run_torch_op(self, function: Callable[[], object]) -> None:
        self.launcher.handover = None
        function()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        def launch_graph() -> None:
            with self.paged_attention.sharing_work_list(), self.launcher.handing_over():
                launch()

        if INTERPRETED:
            return launch_graph
        self.launcher.compile_only(launch_graph)  # A capture must not load kernels.
        graph = torch.cuda.CUDAGraph()
        # Only this thread's calls belong to the capture: another thread may use CUDA meanwhile.
        with _gc_disabled(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch_graph()
        return _CapturedGraph(graph, launch, self)

    def padded_size(self, count: int) -> int:
        if count < MAX_TILE_ROWS:
            return 1 << (count - 1).bit_length()  # the next power of two
        # Large buckets lie further apart, since each needs graphs of its own.
        next_power_of_two = 1 << (count - 1).bit_length()
        step = max(MAX_TILE_ROWS, next_power_of_two // (2 * MAX_BUCKETS_PER_DOUBLING))
        return cdiv(count, step) * step

    def disable_dependent_launch(self) -> bool:
        was_on = self.launcher.uses_dependent_launch
        self.launcher.allow_dependent_launch = False
        return was_on


class _CapturedGraph:
    """A graph holds bare addresses, so this keeps alive the owners of its buffers."""

    def __init__(self, graph: torch.cuda.CUDAGraph, *owners: object) -> None:
        self._graph = graph
        self._owners = owners

    def __call__(self) -> None:
        self._graph.replay()


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Destroying a dead engine's graph, or unloading a kernel, in the middle of a capture would invalidate it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
