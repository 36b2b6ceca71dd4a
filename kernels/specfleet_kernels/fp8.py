"""FP8 e4m3, as every back end rounds to it.

Subnormals are never produced: scaled so that the largest value is 448, they would be under 0.004% of it, and without
them a byte decodes with a shift and a mask on processors that have no FP8 conversion.
"""

import torch
from torch import Tensor

LARGEST = 448.0
SMALLEST = 2.0**-6
MIN_SCALE = 2.0**-40  # keeps the division finite for all-zero input


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each vector along the last axis to nearest even. Returns its bytes, and the scale to multiply them by."""
    x = x.float()
    scales = (x.abs().amax(-1) * (1 / LARGEST)).clamp_min(MIN_SCALE)
    return encode(x, scales), scales


def encode(x: Tensor, scales: Tensor) -> Tensor:
    scaled = x / scales[..., None]
    scaled.mul_(scaled.abs().ge_(SMALLEST)).add_(0.0)  # quicker than a mask; the addition turns -0 into 0
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8)


def dequantise(data: Tensor, scales: Tensor) -> Tensor:
    return data.view(torch.float8_e4m3fn).float() * scales[..., None]
