"""INT8 products, in which both operands are integers, and the INT8 KV cache. The GPU's back end has neither.

A few inputs of a product are far larger than the rest, and would leave the others only a few of the 255 levels. Three
things prevent that, and without rounding none of them changes the product:

1. Smoothing. Each input is multiplied by a factor, and its weights are divided by the same.
2. Rotation. Each group of inputs, and the same group of each output's weights, goes through a Hadamard transform.
3. Each group of each row has a scale of its own, in both operands.

A group's integer products add up exactly. The sums are added to a float32 total in order, each times its two scales.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, KVCache, PackedWeight, UnpackedWeight

GROUP_SIZE = 2 * WIDTH_ALIGNMENT  # The last group may be half as wide.
MAX_CODE = 127
MAX_PROBABILITY_CODE = 255  # The softmax's weights need no sign.
MIN_SCALE = 2.0**-40  # is added to every scale, which keeps the division finite for a group of zeros
WEIGHT_SCALE_DTYPE = torch.bfloat16
# A weight's scale is raised by this much before it is rounded to bfloat16, so that no code can overflow.
WEIGHT_SCALE_MARGIN = 1 + 2.0**-8


@runtime_checkable
class Int8Kernels(Protocol):
    def pack_int8(self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool) -> PackedWeight:
        """Quantizes and packs matrices of one shape, for `expert_linear` or, if there is one, for `linear`.

        Each has bfloat16 `data`. Its `scales` are the smoothing factors of its inputs, as float32 [in_features].
        """

    def allocate_int8_kv_cache(self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int) -> KVCache:
        """Its keys and values are prepared as for an FP8 cache, and rounded by `quantize`.

        The order of a head's codes within a page is the back end's own. `attention` may round its other operands too.
        """


class QuantizedRows(NamedTuple):
    codes: Tensor  # int8 [..., width]
    scales: Tensor  # float32 [..., num_groups]

    def dequantize(self) -> Tensor:
        """The rows stay smoothed and rotated."""
        return self.codes * self.scales.repeat_interleave(GROUP_SIZE, -1)[..., : self.codes.shape[-1]]


def quantize(x: Tensor) -> QuantizedRows:
    """Rounds rows of at most `GROUP_SIZE` as they are."""
    return _round([x], [_absmax_scales(x)])


def quantize_activations(x: Tensor, smoothing: Tensor) -> QuantizedRows:
    groups = [_hadamard(group) for group in (x.float() * smoothing).split(GROUP_SIZE, -1)]
    return _round(groups, [_absmax_scales(group) for group in groups])


def quantize_weight(matrix: Tensor, smoothing: Tensor) -> QuantizedRows:
    """The two operands' transforms multiply a product by the group's width, so the weights are divided by that."""
    smoothed = matrix.float() * smoothing.reciprocal()
    groups = [_hadamard(group) / group.shape[-1] for group in smoothed.split(GROUP_SIZE, -1)]
    scales = [(_absmax_scales(group) * WEIGHT_SCALE_MARGIN).to(WEIGHT_SCALE_DTYPE).float() for group in groups]
    return _round(groups, scales)


def _hadamard(x: Tensor) -> Tensor:
    """It is not normalised. The order of the butterflies is part of the definition, since it decides the rounding."""
    for level in range(x.shape[-1].bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


def _absmax_scales(group: Tensor) -> Tensor:
    return group.abs().amax(-1) * (1 / MAX_CODE) + MIN_SCALE


def _round(groups: list[Tensor], scales: list[Tensor]) -> QuantizedRows:
    codes = [(group * scale.reciprocal()[..., None]).round() for group, scale in zip(groups, scales, strict=True)]
    return QuantizedRows(torch.cat(codes, -1).to(torch.int8), torch.stack(scales, -1))
