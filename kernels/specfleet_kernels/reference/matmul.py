"""Weights and their products, dense and by expert."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from specfleet_kernels import four_bit, fp8, int8
from specfleet_kernels.interface import (
    WEIGHT_SCALE_BLOCK,
    DeferredNorm,
    ExpertRouting,
    GateActivation,
    GroupScales,
    PackedWeight,
    UnpackedWeight,
)
from specfleet_kernels.reference.norm import NormOps


class MatmulOps(NormOps):
    def quantize_weight(self, matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> None:
        data[:], scales[:] = fp8.quantize_with_scale_search(matrix, importance)

    def pack_weight(
        self, data: Tensor, scales: Tensor | GroupScales | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        return PackedWeight(dequantize_weight(data, scales), None, gated, fp8_activations)

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        stacked = torch.stack([dequantize_weight(data, scales) for data, scales in matrices])
        return PackedWeight(stacked, None, gated, fp8_activations)

    def pack_int8(self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool) -> PackedWeight:
        weights = []
        factors = []
        for data, smoothing in matrices:
            assert isinstance(smoothing, Tensor)
            weights.append(int8.quantize_weight(data, smoothing).dequantize())
            factors.append(smoothing)
        return PackedWeight(torch.stack(weights), None, gated, smoothing=torch.stack(factors))

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        for row, out_row in enumerate(out):
            product = _linear_row(x, row, weight)
            out_row.copy_(out_row + product if add else product)
        if norm is not None:
            self.norm(out, norm)

    def activate(self, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> None:
        for gate, up, out_row in zip(gates, ups, out, strict=True):
            out_row.copy_(_join_halves(gate, up[first_column : first_column + len(gate)], activation))

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        pairs_per_row = routing.topk_ids.shape[1] if isinstance(x, DeferredNorm) else 1
        weighs_inputs = routing.weights_on_inputs and isinstance(x, DeferredNorm)
        for pair, expert in enumerate(routing.topk_ids.flatten().tolist()):
            if expert >= 0:
                bias = None if weight.bias is None else weight.bias[expert]
                smoothing = None if weight.smoothing is None else weight.smoothing[expert]
                expert_weight = replace(weight, data=weight.data[expert], smoothing=smoothing, bias=bias)
                factor = routing.topk_weights.flatten()[pair] if weighs_inputs else 1.0
                out[pair] = _linear_row(x, pair // pairs_per_row, expert_weight, factor)


def dequantize_weight(data: Tensor, scales: Tensor | GroupScales | None) -> Tensor:
    """An `UnpackedWeight` in float32."""
    if scales is None:
        return data.float()
    if isinstance(scales, GroupScales):
        return four_bit.dequantize(data, scales)
    if scales.dim() == 1:
        return fp8.dequantize(data, scales)
    blocks = zip(data.split(WEIGHT_SCALE_BLOCK, 1), scales, strict=True)
    return torch.cat([fp8.dequantize(block, block_scales) for block, block_scales in blocks], 1)


def _linear_row(x: Tensor | DeferredNorm, row: int, weight: PackedWeight, input_factor: Tensor | float = 1.0) -> Tensor:
    inputs = x.weighted[row] if isinstance(x, DeferredNorm) else x[row]
    if weight.fp8_activations:
        data, scales = fp8.quantize_activations(inputs)
        inputs = fp8.dequantize_activations(data, scales)
    if weight.smoothing is not None:
        inputs = int8.quantize_activations(inputs, weight.smoothing.flatten()).dequantize()

    matrix = weight.data.flatten(0, -2)  # A dense INT8 weight is a stack of one.
    product = matrix[:, : len(inputs)] @ inputs.float() * input_factor
    if isinstance(x, DeferredNorm):
        product *= torch.rsqrt(x.square_sums[row].sum() / len(x.weight) + x.eps)
    if weight.bias is not None:
        product += weight.bias
    if not weight.gated:
        return product
    gate, up = product.chunk(2)
    return _join_halves(gate, up, weight.activation)


def _join_halves(gate: Tensor, up: Tensor, activation: GateActivation) -> Tensor:
    slope, cubic, limit, up_offset, multiplier = activation
    gate = gate.clamp(max=limit)
    up = up.clamp(-limit, limit)
    return gate * torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up + up_offset) * multiplier
