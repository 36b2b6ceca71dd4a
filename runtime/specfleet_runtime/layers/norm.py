"""RMS norms, before a block and after one."""

from dataclasses import replace

import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm, Kernels
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width


def read_norm_weight(loader: WeightLoader, name: str, size: int, zero_centered: bool = False) -> Tensor:
    """What the norm multiplies by. A zero-centred norm stores its weight minus 1."""
    weight = loader.read_vector(f"{name}.weight", size)
    return weight + 1 if zero_centered else weight


class RMSNorm:
    """A norm's weight and buffers. It launches nothing: the kernels on either side of a `DeferredNorm` do its work."""

    def __init__(self, weight: Tensor, eps: float, buffers: SharedBuffers, buffer_name: str = "norm") -> None:
        """`weight` is float32, on the host and not yet padded."""
        width = padded_width(len(weight))
        self._weighted = buffers.get(f"{buffer_name} weighted", width, dtype=torch.bfloat16)
        self._square_sums = buffers.get(f"{buffer_name} square sums", width // WIDTH_ALIGNMENT)
        self.weight, self._eps = _pad_norm(weight, eps, self._weighted.device)

    def __call__(self, num_tokens: int) -> DeferredNorm:
        return DeferredNorm(self.weight, self._eps, self._weighted[:num_tokens], self._square_sums[:num_tokens])

    def output(self, num_tokens: int) -> DeferredNorm:
        """What the next block reads, once the norm has been filled."""
        return self(num_tokens)


class NoNorm(RMSNorm):
    """For a block that reads the residual stream as it is. Filling this only rounds the rows to BF16."""

    def __init__(self, size: int, buffers: SharedBuffers) -> None:
        width = padded_width(size)
        super().__init__(torch.ones(width), 0.0, buffers)
        # With these sums every row's mean square is 1, so the product that completes the norm changes nothing.
        self._unit_square_sums = buffers.get("unit square sums", width // WIDTH_ALIGNMENT).fill_(WIDTH_ALIGNMENT)

    def output(self, num_tokens: int) -> DeferredNorm:
        return replace(self(num_tokens), square_sums=self._unit_square_sums[:num_tokens])


class PostNorm:
    """A norm on a block's result. It is used as an `AllReduce` is: the block adds to `partial`, and then `add_to` runs.

    The norm needs the whole result, so the tensor ranks sum their parts first.
    """

    def __init__(
        self,
        weight: Tensor,
        eps: float,
        kernels: Kernels,
        buffers: SharedBuffers,
        all_reduce: AllReduce | None,
        scale: float = 1.0,
        buffer_name: str = "block result",
    ) -> None:
        """`scale` multiplies the residual stream, once the result has been added to it."""
        self._kernels = kernels
        self._all_reduce = all_reduce
        self._scale = scale
        self._weight, self._eps = _pad_norm(weight, eps, kernels.device)
        self._result = buffers.get(buffer_name, len(self._weight))
        self.partial = self._result if all_reduce is None else all_reduce.partial

    def add_to(self, residual: Tensor, norm: DeferredNorm | None) -> None:
        """Leaves `partial` zero again, and fills `norm` from the new `residual`."""
        result = self._result[: len(residual)]
        if self._all_reduce is not None:
            self._all_reduce.add_to(result, None)
        self._kernels.add_normalized(result, self._weight, self._eps, residual, self._scale, norm)


def _pad_norm(weight: Tensor, eps: float, device: torch.device) -> tuple[Tensor, float]:
    """Padding dilutes a row's mean square, which the weight and epsilon that this returns make up for."""
    dilution = len(weight) / padded_width(len(weight))
    return pad(weight * dilution**0.5).to(device), eps * dilution
