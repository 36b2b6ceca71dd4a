"""How a model is to be loaded: on which kernels, in which format, and which part of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels.interface import Kernels
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.quantization.weight_format import WeightFormat


class Communicator(Protocol):
    """Exchanges tensors with the processes that hold the rest of a model."""

    @property
    def shares_memory(self) -> bool:
        """Whether `gather` goes through memory that the tensor ranks share, and not through a collective."""

    def gather(self, part: Tensor, out: Tensor) -> None:
        """Gathers each tensor rank's float32 [rows, width] into [rows, tp_size, width], on every rank of the stage.

        It leaves `part` zero, and it can be captured.
        """

    def all_to_all(self, slices: Tensor, slice_lens: list[int], out: Tensor) -> None:
        """Sends each tensor rank its run of the flat `slices`. Row `r` of `out` gets the run that rank `r` sent here.

        It runs at once, so a captured pass calls it within `run_torch_op`.
        """

    def all_gather_in_place(self, rows: Tensor) -> None:
        """Copies row `r` from tensor rank `r` to all the others. It runs at once, as `all_to_all` does."""

    def receive(self, residual: Tensor) -> None:
        """Receives from the stage that has the layers before ours."""

    def send(self, residual: Tensor) -> None:
        """Sends to the stage that has the layers after ours, without waiting for it."""


@dataclass(frozen=True)
class Shard:
    """The part of a model that one process holds: a tensor rank's share of a pipeline stage's layers.

    Stage 0 has the last layers, since it samples, and stage 1 has the first. `specfleet_api.layout` makes the cuts.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    communicator: Communicator | None = None  # A whole model has none, and nor has a shard that is only being sized.

    def require_communicator(self) -> Communicator:
        assert self.communicator is not None
        return self.communicator


@dataclass(frozen=True)
class LoadConfig:
    kernels: Kernels
    weight_format: WeightFormat  # Matrices stored in 16 or 32 bits are converted to it. Quantised ones keep their own.
    max_num_tokens: int  # in one forward pass
    max_model_len: int | None = None  # It is cut to the model's own.
    activations: Activations | None = None  # See `choose_activations`.
    shard: Shard = Shard()
    get_free_bytes: Callable[[], int] | None = None  # the memory that weights may still take on the device

    def for_drafter(self) -> Self:
        """A drafter is always quantised, since rounding costs a little acceptance and can never change an output."""
        return self if self.weight_format.is_quantized else replace(self, weight_format=FP8)
