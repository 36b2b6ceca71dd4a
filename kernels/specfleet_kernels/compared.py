"""Compares a back end with the FP32 reference while it runs a real model, one operation at a time.

The reference is given the same inputs that the back end had. So rounding errors do not grow from layer to layer, and a
near tie between two experts cannot send the two down different paths. That keeps the tolerances tight for any model.

Layers of one kind run the same kernels, so only the first few are compared, and only on a sample of each weight's
output features. The time and memory that this takes do not depend on the model's depth. The reference runs on the host.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from specfleet_kernels import four_bit
from specfleet_kernels.interface import (
    PAGE_SIZE,
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    DeferredNorm,
    ExpertRouting,
    GroupScales,
    Kernels,
    KVCache,
    PackedWeight,
    QKVTransform,
    SamplingMetadata,
    SharedKeyOffset,
    UnpackedWeight,
)
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState
from specfleet_kernels.reference import ReferenceKernels, read_cache
from specfleet_kernels.reference.gated_delta import host_copy_of_states

REFERENCE = ReferenceKernels()
MAX_COMPARED_PER_KIND = 3  # weights of each shape, and calls of each other kind
NUM_SAMPLED_COLUMNS = 128
NUM_SAMPLED_EXPERT_COLUMNS = 16
# The error that a row may have, relative to its L2 norm, by the type that it is stored in. Rounding to BF16 moves a row
# by at most 0.4%. One FP8 element that rounds the other way can move it by 7%.
TOLERANCES = {torch.float32: 0.002, torch.bfloat16: 0.02, torch.uint8: 0.15}
QUERY_ROUNDING_MARGIN = 3  # times the effect that rounding the queries to BF16 has on the reference
MAX_TOKEN_MISMATCH_RATE = 0.25  # a near tie can make a row sample another token

T = TypeVar("T")


@dataclass(frozen=True)
class _WeightSample:
    """Some output features of a weight, copied before the back end packed it."""

    weight: PackedWeight  # held so that the `id` of its data is not reused
    columns: Tensor  # the columns of the result that those features produce
    matrices: list[UnpackedWeight]  # one for each expert


class ComparedKernels:
    """Implements `Kernels` by forwarding every call to a back end. The model must be loaded through it."""

    def __init__(self, backend: Kernels) -> None:
        self._backend = backend
        self._weight_samples: dict[int, _WeightSample] = {}
        self._weight_counts: Counter[Hashable] = Counter()
        self._call_counts: Counter[Hashable] = Counter()
        self._errors: dict[str, float] = {}
        self._comparing = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    @contextmanager
    def comparing(self) -> Iterator[dict[str, float]]:
        """Within this context, captured passes run and are compared one operation at a time.

        A pass must have no padding, and must use the first pages of the cache. This yields each operation's largest
        error, as a multiple of its tolerance. The first error above 1 ends the comparison.
        """
        self._call_counts.clear()
        self._errors = {}
        self._comparing = True
        try:
            yield self._errors
        finally:
            self._comparing = False

    def forget_samples(self) -> None:
        """Frees the copies of weights, once no more comparisons will be made."""
        self._weight_samples.clear()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        replay = self._backend.capture(launch)
        return lambda: launch() if self._comparing else replay()

    def pack_weight(
        self, data: Tensor, scales: Tensor | GroupScales | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        weight = self._backend.pack_weight(data, scales, gated, fp8_activations)
        matrix = UnpackedWeight(data, scales)
        if self._should_sample_weight(matrix, gated, num_experts=1):
            columns = _random_columns(matrix, gated, NUM_SAMPLED_COLUMNS)
            copies = [_copy_features(matrix, gated, columns)]
            self._weight_samples[id(weight.data)] = _WeightSample(weight, columns, copies)
        return weight

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        columns = None
        copies = []

        def sample_in_passing() -> Iterator[UnpackedWeight]:
            nonlocal columns
            for expert, matrix in enumerate(matrices):
                if expert == 0 and self._should_sample_weight(matrix, gated, num_experts):
                    columns = _random_columns(matrix, gated, NUM_SAMPLED_EXPERT_COLUMNS)
                if columns is not None:
                    copies.append(_copy_features(matrix, gated, columns))
                yield matrix

        weight = self._backend.pack_experts(sample_in_passing(), num_experts, gated, fp8_activations)
        if columns is not None:
            self._weight_samples[id(weight.data)] = _WeightSample(weight, columns, copies)
        return weight

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor) -> None:
        self._backend.embed(table, input_ids, out)
        if self._should_compare("embed"):
            self._record_error("embed", out, table[input_ids].cpu())

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        self._backend.norm(x, out, row_indices)
        if self._should_compare("norm", row_indices is None):
            self._compare_norm("norm", x if row_indices is None else x[row_indices], out)

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        if not self._should_compare("add_normalized", scale == 1, norm is None):
            return self._backend.add_normalized(x, weight, eps, out, scale, norm)

        expected = _host_copy(out)
        REFERENCE.add_normalized(_host_copy(x), weight.cpu(), eps, expected, scale)
        self._backend.add_normalized(x, weight, eps, out, scale, norm)
        self._record_error("add_normalized", out, expected)
        self._compare_norm("add_normalized", out, norm)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        if not self._should_compare("soft_cap"):
            return self._backend.soft_cap(x, cap)

        expected = _host_copy(x)
        REFERENCE.soft_cap(expected, cap)
        self._backend.soft_cap(x, cap)
        self._record_error("soft_cap", x, expected)

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        sample = self._sample_to_compare(weight)
        if sample is None:
            return self._backend.linear(x, weight, out, add, norm)

        [matrix] = sample.matrices
        expected = out.cpu()[:, sample.columns].float()
        reference_weight = REFERENCE.pack_weight(matrix.data, matrix.scales, weight.gated, weight.fp8_activations)
        reference_weight = _with_epilogue(reference_weight, weight, sample.columns)
        REFERENCE.linear(_host_copy(x), reference_weight, expected, add)
        self._backend.linear(x, weight, out, add, norm)
        self._record_error("linear", out.cpu()[:, sample.columns], expected, self._product_precision(weight))
        self._compare_norm("linear", out, norm)

    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        self._backend.route_to_experts(router_logits, tree_masks, routing)
        if not self._should_compare("route_to_experts"):
            return

        logits = router_logits.cpu()
        expected = _host_copy(routing)
        REFERENCE.route_to_experts(logits, tree_masks.cpu(), expected)

        def chosen_logits(topk_ids: Tensor) -> Tensor:
            """Logits are compared rather than ids, because either of two tied experts is a right choice."""
            valid_ids = topk_ids.cpu().long().clamp(0, len(routing.expert_num_pairs) - 1)
            return logits.gather(1, valid_ids).sort().values

        self._record_error("route_to_experts", chosen_logits(routing.topk_ids), chosen_logits(expected.topk_ids))
        self._record_error("route_to_experts", routing.topk_weights.sort().values, expected.topk_weights.sort().values)

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        self._backend.expert_linear(x, weight, routing, out)
        sample = self._sample_to_compare(weight)
        if sample is None:
            return

        actual = out.cpu()[:, sample.columns]
        expected = actual.to(torch.float32, copy=True)
        num_experts = len(sample.matrices)
        reference_weight = REFERENCE.pack_experts(sample.matrices, num_experts, weight.gated, weight.fp8_activations)
        reference_weight = _with_epilogue(reference_weight, weight, sample.columns)
        REFERENCE.expert_linear(_host_copy(x), reference_weight, _host_copy(routing), expected)
        self._record_error("expert_linear", actual, expected, self._product_precision(weight))

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        if not self._should_compare("combine_experts", len(expert_outputs), norm is None):
            return self._backend.combine_experts(expert_outputs, routing, out, norm)

        expected = _host_copy(out)
        REFERENCE.combine_experts(expert_outputs.cpu(), _host_copy(routing), expected)
        self._backend.combine_experts(expert_outputs, routing, out, norm)
        self._record_error("combine_experts", out, expected)
        self._compare_norm("combine_experts", out, norm)

    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        if not self._should_compare("rope_and_cache", *_kind_of(transform)):
            return self._backend.rope_and_cache(qkv, transform, metadata, cache, layer)

        expected_qkv = _host_copy(qkv)
        expected_cache = _host_copy_of_used_pages(cache, layer, metadata)
        num_positions = _num_used_positions(metadata)
        used_transform = replace(
            transform,
            cos_sin_cache=transform.cos_sin_cache[:num_positions],
            query_scales=None if transform.query_scales is None else transform.query_scales[:num_positions],
            shared_key_offset=_used_part(transform.shared_key_offset, metadata),
        )
        host_transform = _host_copy(used_transform)
        REFERENCE.rope_and_cache(expected_qkv, host_transform, _host_copy(metadata), expected_cache, layer=0)
        self._backend.rope_and_cache(qkv, transform, metadata, cache, layer)

        num_heads = transform.num_heads
        self._record_error("rope_and_cache", qkv[:, :num_heads], expected_qkv[:, :num_heads])
        if transform.shared_key_offset and host_transform.shared_key_offset:
            factors = transform.shared_key_offset.query_factors[: len(qkv)]
            self._record_error("rope_and_cache", factors, host_transform.shared_key_offset.query_factors)
        if transform.sinks and host_transform.sinks:
            shifts = transform.sinks.score_shifts[: len(qkv)]
            self._record_error("rope_and_cache", shifts, host_transform.sinks.score_shifts[: len(qkv)])

        slots = metadata.slot_mapping.cpu()
        actual_kv = read_cache(_host_copy_of_used_pages(cache, layer, metadata), 0, slots)
        expected_kv = read_cache(expected_cache, 0, slots)
        for actual, expected in zip(actual_kv, expected_kv, strict=True):
            self._record_error("rope_and_cache", actual, expected, stored_as=cache.keys.dtype)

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
        self._backend.attention(qkv, metadata, cache, layer, scale, out, options)
        if not self._should_compare("attention", qkv.shape[1:], options.window, *_kind_of(options)):
            return
        host_cache = _host_copy_of_used_pages(cache, layer, metadata)

        def reference_output(query_dtype: torch.dtype) -> Tensor:
            result = torch.zeros(out.shape)
            host_offset = _host_copy(_used_part(options.shared_key_offset, metadata))
            if host_offset:
                host_offset.query_factors.copy_(host_offset.query_factors.to(query_dtype))
            host_options = replace(options, shared_key_offset=host_offset, sinks=_host_copy(options.sinks))
            queries = qkv.cpu().to(query_dtype).float()
            REFERENCE.attention(queries, _host_copy(metadata), host_cache, 0, scale, result, host_options)
            return result

        # Tensor cores take BF16 queries. Where scores are very large, as in Qwen2, that alone moves the result.
        expected = reference_output(torch.float32)
        rounding_error = _row_norms(reference_output(torch.bfloat16) - expected)
        self._record_error("attention", out, expected, extra_tolerance=QUERY_ROUNDING_MARGIN * rounding_error)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        if not self._should_compare("gated_delta"):
            return self._backend.gated_delta(qkvz, ba, weights, metadata, state, out)

        host_metadata, host_state = host_copy_of_states(metadata, state, weights.layout)
        expected = torch.zeros(out.shape)
        REFERENCE.gated_delta(
            qkvz.cpu(), ba.cpu(), _host_copy(weights), _host_copy(host_metadata), host_state, expected
        )
        self._backend.gated_delta(qkvz, ba, weights, metadata, state, out)
        self._record_error("gated_delta", out, expected)

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        self._backend.sample(logits, vocab_size, sampling, token_ids, probs)
        if self._should_compare("sample") and logits.isfinite().all():
            expected = _host_copy(token_ids)
            REFERENCE.sample(logits.cpu(), vocab_size, _host_copy(sampling), expected)
            mismatch_rate = float((token_ids.cpu() != expected).float().mean())
            self._errors["sample"] = mismatch_rate / MAX_TOKEN_MISMATCH_RATE

    @property
    def _is_active(self) -> bool:
        """After a wrong result, later operations may have inputs that the reference cannot take."""
        return self._comparing and max(self._errors.values(), default=0) <= 1

    def _should_sample_weight(self, matrix: UnpackedWeight, gated: bool, num_experts: int) -> bool:
        scales = matrix.scales.scales if isinstance(matrix.scales, GroupScales) else matrix.scales
        scales_shape = None if scales is None else scales.shape
        kind = (matrix.data.shape, scales_shape, gated, num_experts)
        self._weight_counts[kind] += 1
        return self._weight_counts[kind] <= MAX_COMPARED_PER_KIND

    def _should_compare(self, *kind: Hashable) -> bool:
        if not self._is_active:
            return False
        self._call_counts[kind] += 1
        return self._call_counts[kind] <= MAX_COMPARED_PER_KIND

    def _sample_to_compare(self, weight: PackedWeight) -> _WeightSample | None:
        return self._weight_samples.get(id(weight.data)) if self._is_active else None

    def _compare_norm(self, operation: str, x: Tensor, norm: DeferredNorm | None) -> None:
        if norm is None:
            return
        expected = _host_copy(norm)
        REFERENCE.norm(x.cpu(), expected)
        self._record_error(operation, norm.weighted, expected.weighted)
        self._record_error(operation, norm.square_sums, expected.square_sums)

    def _product_precision(self, weight: PackedWeight) -> torch.dtype | None:
        """Two kinds of product get the tolerance of BF16.

        FP8 tensor cores keep only about 14 bits of a block's sum, and a GPU rounds scaled INT4 weights to BF16.
        """
        if weight.groups is not None and four_bit.is_integer(weight.groups):
            return torch.bfloat16
        return torch.bfloat16 if weight.fp8_activations and self._backend.multiplies_fp8 else None

    def _record_error(
        self,
        operation: str,
        actual: Tensor,
        expected: Tensor,
        stored_as: torch.dtype | None = None,
        extra_tolerance: Tensor | float = 0.0,
    ) -> None:
        # A small row may be the difference of large ones and keep their error, so no row counts as under the median.
        norms = _row_norms(expected)
        norms = norms.maximum(norms.nanmedian())
        tolerances = TOLERANCES[stored_as or actual.dtype] * norms + extra_tolerance + torch.finfo(torch.float32).tiny

        errors = _row_norms(actual.cpu().double() - expected.double()) / tolerances
        errors = errors.nan_to_num(nan=math.inf, posinf=math.inf)
        # A row that is not finite even in the reference is the model's fault, and does not count.
        errors = errors.where(tolerances.isfinite(), 0)
        self._errors[operation] = max(self._errors.get(operation, 0), float(errors.max()))


def _row_norms(rows: Tensor) -> Tensor:
    return rows.double().flatten(1).norm(dim=1)


def _random_columns(matrix: UnpackedWeight, gated: bool, count: int) -> Tensor:
    num_columns = len(matrix.data) // 2 if gated else len(matrix.data)
    return torch.randperm(num_columns, generator=torch.Generator().manual_seed(0))[:count]


def _features_of(columns: Tensor, out_features: int, gated: bool) -> Tensor:
    """The output features that produce these columns of the result."""
    return torch.cat([columns, columns + out_features // 2]) if gated else columns


def _copy_features(matrix: UnpackedWeight, gated: bool, columns: Tensor) -> UnpackedWeight:
    """A host copy of the part of the matrix that produces these columns."""
    features = _features_of(columns, len(matrix.data), gated)

    def copy_rows(tensor: Tensor) -> Tensor:
        return tensor[features.to(tensor.device)].cpu()

    data, scales = matrix
    if isinstance(scales, GroupScales):
        output_scales = None if scales.output_scales is None else copy_rows(scales.output_scales)
        scales = scales._replace(output_scales=output_scales, input_order=_host_copy(scales.input_order))
        scales = four_bit.map_groups(scales, copy_rows)
    elif scales is not None:
        scales = scales.cpu()[..., features]
    return UnpackedWeight(copy_rows(data), scales)


def _with_epilogue(sampled: PackedWeight, whole: PackedWeight, columns: Tensor) -> PackedWeight:
    """Gives the sample of a weight the whole one's activation, and its part of the bias."""
    bias = whole.bias
    if bias is not None:
        bias = bias.cpu()[..., _features_of(columns, bias.shape[-1], whole.gated)]
    return replace(sampled, activation=whole.activation, bias=bias)


def _host_copy(value: T) -> T:
    """Copies a tensor, or a dataclass with its tensors. Anything else is returned as it is."""
    copy: Any = value
    if isinstance(value, Tensor):
        copy = value.to("cpu", copy=True)
    elif is_dataclass(copy):
        copy = type(value)(**{name: _host_copy(field) for name, field in vars(value).items()})
    return copy


def _kind_of(settings: QKVTransform | AttentionOptions) -> list[Hashable]:
    """Which steps are on, and the sizes of their tensors. Layers of one kind run the same code."""
    return [value.shape if isinstance(value, Tensor) else bool(value) for value in vars(settings).values()]


def _num_used_positions(metadata: AttentionMetadata) -> int:
    """A bound, in whole pages."""
    return (int(metadata.prefix_lens.max()) // PAGE_SIZE + 2) * PAGE_SIZE


def _num_used_pages(metadata: AttentionMetadata) -> int:
    return int(metadata.slot_mapping.max()) // PAGE_SIZE + 1


def _host_copy_of_used_pages(cache: KVCache, layer: int, metadata: AttentionMetadata) -> KVCache:
    """The result is a cache of one layer."""
    used = (slice(layer, layer + 1), slice(_num_used_pages(metadata)))
    scales = None if cache.scales is None else cache.scales[used]
    return _host_copy(KVCache(cache.keys[used], cache.values[used], scales))


def _used_part(offset: SharedKeyOffset | None, metadata: AttentionMetadata) -> SharedKeyOffset | None:
    if offset is None:
        return None
    return replace(
        offset,
        paged_cos_sin=offset.paged_cos_sin[: _num_used_positions(metadata) // PAGE_SIZE],
        query_factors=offset.query_factors[: len(metadata.slot_mapping)],
    )
