"""What a weight format provides: its tensors in a checkpoint, its size, its packing and its kernels.

A matrix takes three steps from a checkpoint to the device. `read` gives a rank's padded slice in the format that it is
stored in. `fuse` joins the slices of one product in the format that they will run in, quantising any that need it.
`pack` copies the result into the layout that the back end's kernel reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels.interface import (
    WIDTH_ALIGNMENT,
    DeferredNorm,
    ExpertRouting,
    GroupScales,
    Kernels,
    PackedWeight,
    UnpackedWeight,
)
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import LinearSpec

# Lends a tensor of these rows, columns and dtype on the device, until it is called again.
StagingAllocator = Callable[[int, int, torch.dtype], Tensor]


@dataclass(frozen=True)
class MatrixSlice:
    """A rank's padded slice of one matrix, before it is fused and packed."""

    data: Tensor
    scales: Tensor | GroupScales | None
    current_format: "WeightFormat"
    target_format: "WeightFormat"
    width: int | None = None  # the padded inputs, where `data` does not have a column for each

    @property
    def needs_quantizing(self) -> bool:
        return self.target_format.is_quantized and not self.current_format.is_quantized


class WeightFormat(ABC):
    name: ClassVar[str]  # as `--weights` and /stats give it
    is_quantized: ClassVar[bool]
    dtype: ClassVar[torch.dtype]  # of a fused weight's data
    bytes_per_weight: ClassVar[float]  # without the scales
    tensor_suffixes: ClassVar[tuple[str, ...]]  # of the tensors that a matrix may have in a checkpoint
    takes_fp8_activations: ClassVar[bool] = False
    smooths_inputs: ClassVar[bool] = False  # If so, calibration must come before a matrix is quantised.
    declared_activations: Activations = "bf16"  # by the checkpoint that this variant of the format was read from

    @property
    def split_alignment(self) -> int:
        """Ranks cut a matrix at multiples of this, so that they need no padding and no block of scales is cut."""
        return WIDTH_ALIGNMENT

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

    def round_trip(self, values: Tensor, scales: Tensor | None) -> Tensor:
        """What float32 values become when they are quantised with the scales that `fuse` chose for their rows."""
        raise NotImplementedError(f"Weights are never converted to {self.name}.")

    def can_fuse(self, matrices: Sequence[MatrixSlice]) -> bool:
        """Whether one weight can hold these slices, which are all bound for this format."""
        return True

    @abstractmethod
    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight: ...

    @abstractmethod
    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        """The size of a packed weight of this padded shape, with its scales."""

    def product_bytes(self, linear: LinearSpec) -> int:
        """The size of a rank's weight for a product, or for one of its experts."""
        return self.num_bytes(*linear.local_shape)

    def multiplies_in_fp8(self, activations: Activations) -> bool:
        return self.takes_fp8_activations and activations == "fp8"

    # The kernels below take all our formats alike. A format with kernels of its own overrides these four methods.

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
