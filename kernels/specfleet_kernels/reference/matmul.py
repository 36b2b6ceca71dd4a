"""Weights and their products, dense and by expert."""

from collections.abc import Iterable

import torch
from torch import Tensor

from specfleet_kernels import fp8
from specfleet_kernels.interface import (
    WEIGHT_SCALE_BLOCK,
    DeferredNorm,
    ExpertRouting,
    PackedWeight,
    UnpackedWeight,
)
from specfleet_kernels.reference.norm import NormOps


class MatmulOps(NormOps):
    def quantize_weight(self, matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> None:
        data[:], scales[:] = fp8.quantize_with_scale_search(matrix, importance)

    def pack_weight(
        self, data: Tensor, scales: Tensor | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        return PackedWeight(dequantize_weight(data, scales), None, gated, fp8_activations)

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        stacked = torch.stack([dequantize_weight(data, scales) for data, scales in matrices])
        return PackedWeight(stacked, None, gated, fp8_activations)

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        for row, out_row in enumerate(out):
            product = _linear_row(x, row, weight.data, weight)
            out_row.copy_(out_row + product if add else product)
        if norm is not None:
            self.norm(out, norm)

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        pairs_per_row = routing.topk_ids.shape[1] if isinstance(x, DeferredNorm) else 1
        for pair, expert in enumerate(routing.topk_ids.flatten().tolist()):
            if expert >= 0:
                out[pair] = _linear_row(x, pair // pairs_per_row, weight.data[expert], weight)


def dequantize_weight(data: Tensor, scales: Tensor | None) -> Tensor:
    """An `UnpackedWeight` in float32."""
    if scales is None:
        return data.float()
    if scales.dim() == 1:
        return fp8.dequantize(data, scales)
    blocks = zip(data.split(WEIGHT_SCALE_BLOCK, 1), scales, strict=True)
    return torch.cat([fp8.dequantize(block, block_scales) for block, block_scales in blocks], 1)


def _linear_row(x: Tensor | DeferredNorm, row: int, matrix: Tensor, weight: PackedWeight) -> Tensor:
    """`matrix` is the weight's data, or one expert's part of it."""
    inputs = x.weighted[row] if isinstance(x, DeferredNorm) else x[row]
    if weight.fp8_activations:
        data, scales = fp8.quantize_activations(inputs)
        inputs = fp8.dequantize_activations(data, scales)

    product = matrix @ inputs.float()
    if isinstance(x, DeferredNorm):
        product *= torch.rsqrt(x.square_sums[row].sum() / len(x.weight) + x.eps)
    if not weight.gated:
        return product
    gate, up = product.chunk(2)
    return torch.nn.functional.silu(gate) * up
