"""The RMS norm."""

import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width


def read_norm_weight(loader: WeightLoader, name: str, size: int, zero_centered: bool = False) -> Tensor:
    """What the norm multiplies by. A zero-centred norm stores that less one."""
    weight = loader.read_vector(f"{name}.weight", size)
    return weight + 1 if zero_centered else weight


class RMSNorm:
    """A norm's weight and buffers. It launches nothing: the kernels on either side of a `DeferredNorm` do its work."""

    def __init__(self, weight: Tensor, eps: float, buffers: SharedBuffers, buffer_name: str = "norm") -> None:
        """`weight` is float32, on the host and not yet padded."""
        width = padded_width(len(weight))
        self._weighted = buffers.get(f"{buffer_name} weighted", width, dtype=torch.bfloat16)
        self._square_sums = buffers.get(f"{buffer_name} square sums", width // WIDTH_ALIGNMENT)

        # Padding dilutes a row's mean square by this factor, which the weight and epsilon make up for.
        dilution = len(weight) / width
        self.weight = pad(weight * dilution**0.5).to(self._weighted.device)
        self._eps = eps * dilution

    def __call__(self, num_tokens: int) -> DeferredNorm:
        return DeferredNorm(self.weight, self._eps, self._weighted[:num_tokens], self._square_sums[:num_tokens])
