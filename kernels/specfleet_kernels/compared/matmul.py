"""Compares matrix products on a sample of each weight, and the routing around those of experts."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfleet_kernels import four_bit
from specfleet_kernels.compared.comparison import MAX_COMPARED_PER_KIND, REFERENCE, Comparison, host_copy
from specfleet_kernels.interface import (
    DeferredNorm,
    ExpertRouting,
    GroupScales,
    Kernels,
    PackedWeight,
    UnpackedWeight,
)

NUM_SAMPLED_COLUMNS = 128
NUM_SAMPLED_EXPERT_COLUMNS = 16


@dataclass(frozen=True)
class _WeightSample:
    """Some output features of a weight, copied before the back end packed it."""

    weight: PackedWeight  # held so that the `id` of its data is not reused
    columns: Tensor  # the columns of the result that those features produce
    matrices: list[UnpackedWeight]  # one for each expert


class ComparedMatmul(Comparison):
    def __init__(self, backend: Kernels) -> None:
        super().__init__(backend)
        self._weight_samples: dict[int, _WeightSample] = {}
        self._weight_counts: Counter[Hashable] = Counter()

    def forget_samples(self) -> None:
        """Frees the copies of weights, once no more comparisons will be made."""
        self._weight_samples.clear()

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
        REFERENCE.linear(host_copy(x), reference_weight, expected, add)
        self._backend.linear(x, weight, out, add, norm)
        self._record_error("linear", out.cpu()[:, sample.columns], expected, self._product_precision(weight))
        self._compare_norm("linear", out, norm)

    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        self._backend.route_to_experts(router_logits, tree_masks, routing)
        if not self._should_compare("route_to_experts"):
            return

        logits = router_logits.cpu()
        expected = host_copy(routing)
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
        REFERENCE.expert_linear(host_copy(x), reference_weight, host_copy(routing), expected)
        self._record_error("expert_linear", actual, expected, self._product_precision(weight))

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        if not self._should_compare("combine_experts", len(expert_outputs), norm is None):
            return self._backend.combine_experts(expert_outputs, routing, out, norm)

        expected = host_copy(out)
        REFERENCE.combine_experts(expert_outputs.cpu(), host_copy(routing), expected)
        self._backend.combine_experts(expert_outputs, routing, out, norm)
        self._record_error("combine_experts", out, expected)
        self._compare_norm("combine_experts", out, norm)

    def _should_sample_weight(self, matrix: UnpackedWeight, gated: bool, num_experts: int) -> bool:
        scales = matrix.scales.scales if isinstance(matrix.scales, GroupScales) else matrix.scales
        scales_shape = None if scales is None else scales.shape
        kind = (matrix.data.shape, scales_shape, gated, num_experts)
        self._weight_counts[kind] += 1
        return self._weight_counts[kind] <= MAX_COMPARED_PER_KIND

    def _sample_to_compare(self, weight: PackedWeight) -> _WeightSample | None:
        return self._weight_samples.get(id(weight.data)) if self._is_active else None

    def _product_precision(self, weight: PackedWeight) -> torch.dtype | None:
        """Two kinds of product get the tolerance of BF16.

        FP8 tensor cores keep only about 14 bits of a block's sum, and a GPU rounds scaled INT4 weights to BF16.
        """
        if weight.groups is not None and four_bit.is_integer(weight.groups):
            return torch.bfloat16
        return torch.bfloat16 if weight.fp8_activations and self._backend.multiplies_fp8 else None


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
        scales = scales._replace(output_scales=output_scales, input_order=host_copy(scales.input_order))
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
