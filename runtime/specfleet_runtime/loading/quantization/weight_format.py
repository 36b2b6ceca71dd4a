"""What a weight format provides: its tensors in a checkpoint, its size, its packing and its kernels.

A matrix takes three steps from a checkpoint to the device. `read` gives a rank's padded slice in the format that it is
stored in. `fuse` joins the slices of one product in the format that they will run in, quantising any that need it.
`pack` copies the result into the layout that the back end's kernel reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels.interface import (
    WIDTH_ALIGNMENT,
    DeferredNorm,
    ExpertRouting,
    Kernels,
    PackedWeight,
    UnpackedWeight,
)
from specfleet_runtime.loading.stored_matrix import StoredMatrix

# Lends a tensor of these rows, columns and dtype on the device, until it is called again.
StagingAllocator = Callable[[int, int, torch.dtype], Tensor]


class UnsupportedQuantizationError(Exception):
    """Its message names the quantisation."""


@dataclass(frozen=True)
class MatrixSlice:
    """A rank's padded slice of one matrix, before it is fused and packed."""

    data: Tensor
    scales: Tensor | None
    current_format: "WeightFormat"
    target_format: "WeightFormat"

    @property
    def needs_quantizing(self) -> bool:
        return self.target_format.is_quantized and not self.current_format.is_quantized


class WeightFormat(ABC):
    name: ClassVar[str]  # as `--weights` and /stats give it
    description: ClassVar[str]  # for messages
    is_quantized: ClassVar[bool]
    dtype: ClassVar[torch.dtype]  # of a fused weight's data
    bytes_per_weight: ClassVar[float]  # without the scales
    tensor_suffixes: ClassVar[tuple[str, ...]]  # of the tensors that a matrix may have in a checkpoint
    # Ranks cut a matrix at multiples of this, so that they need no padding and no block of scales is cut.
    split_alignment: ClassVar[int] = WIDTH_ALIGNMENT
    takes_fp8_activations: ClassVar[bool] = False
    declared_activations: Activations = "bf16"  # by the checkpoint that this variant of the format was read from

    def from_quantization_config(self, config: dict[str, Any]) -> "WeightFormat | None":
        """The variant of this format that a checkpoint declares, or None if it leaves the weights unquantised.

        It raises `UnsupportedQuantizationError` if the declaration is of some other format.
        """
        return None

    @abstractmethod
    def stores(self, stored: StoredMatrix) -> bool:
        """Whether the checkpoint has this matrix in this format. Quantised checkpoints leave some matrices alone."""

    @abstractmethod
    def read(self, stored: StoredMatrix) -> MatrixSlice: ...

    @abstractmethod
    def read_rows(self, stored: StoredMatrix, rows: Tensor) -> Tensor:
        """Some rows of a whole matrix, dequantised."""

    @abstractmethod
    def dequantize(self, matrix: MatrixSlice) -> Tensor: ...

    @abstractmethod
    def round_trip(self, values: Tensor, scales: Tensor | None) -> Tensor:
        """What float32 values become when they are quantised with the scales that `fuse` chose for their rows."""

    @abstractmethod
    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight: ...

    @abstractmethod
    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        """The size of a packed weight of this padded shape, with its scales."""

    def multiplies_in_fp8(self, activations: Activations) -> bool:
        return self.takes_fp8_activations and activations == "fp8"

    # The kernels below take BF16 and FP8 alike. A format with kernels of its own overrides these four methods.

    def pack(self, kernels: Kernels, weight: UnpackedWeight, gated: bool, activations: Activations) -> PackedWeight:
        """A format that takes no FP8 activations keeps them in BF16, as for a matrix that a checkpoint left alone."""
        return kernels.pack_weight(weight.data, weight.scales, gated, self.multiplies_in_fp8(activations))

    def pack_experts(
        self,
        kernels: Kernels,
        weights: Iterable[UnpackedWeight],
        num_experts: int,
        gated: bool,
        activations: Activations,
    ) -> PackedWeight:
        return kernels.pack_experts(weights, num_experts, gated, self.multiplies_in_fp8(activations))

    def linear(
        self,
        kernels: Kernels,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool,
        norm: DeferredNorm | None,
    ) -> None:
        kernels.linear(x, weight, out, add, norm)

    def expert_linear(
        self, kernels: Kernels, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        kernels.expert_linear(x, weight, routing, out)
