"""INT8 weights and activations, for CPUs. No checkpoint is stored so: we quantise 16-bit matrices as they are packed.

`specfleet_kernels.int8` defines the arithmetic. This file chooses the smoothing factors.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels import int8
from specfleet_kernels.interface import Kernels, PackedWeight, UnpackedWeight
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.loading.quantization.bf16 import BF16Format
from specfleet_runtime.loading.quantization.weight_format import MatrixSlice, StagingAllocator

NUM_SAMPLED_ROWS = 256  # of a matrix, from which the size of each input's weights is estimated
# This share of the mean is added to each input's energy, so that padding and dead inputs get finite factors.
ENERGY_FLOOR = 0.01


class INT8Format(BF16Format):
    """A matrix is read and fused as in BF16."""

    name = "int8"
    is_quantized = True
    bytes_per_weight = 1
    smooths_inputs = True

    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight:
        needs_no_copy = len(matrices) == 1 and matrices[0].data.dtype == self.dtype
        data = matrices[0].data if needs_no_copy else super().fuse(kernels, matrices, importance, stage).data
        smoothing = torch.ones(data.shape[1]) if importance is None else smoothing_factors(data, importance)
        return UnpackedWeight(data, smoothing)

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        scale_bytes = cdiv(num_inputs, int8.GROUP_SIZE) * int8.WEIGHT_SCALE_DTYPE.itemsize
        return num_outputs * (num_inputs + scale_bytes) + num_inputs * torch.float32.itemsize

    def pack(self, kernels: Kernels, weight: UnpackedWeight, gated: bool, activations: Activations) -> PackedWeight:
        return self.pack_experts(kernels, [weight], 1, gated, activations)

    def pack_experts(
        self,
        kernels: Kernels,
        weights: Iterable[UnpackedWeight],
        num_experts: int,
        gated: bool,
        activations: Activations,
    ) -> PackedWeight:
        assert isinstance(kernels, int8.Int8Kernels)
        return kernels.pack_int8(weights, num_experts, gated)


INT8 = INT8Format()


def smoothing_factors(matrix: Tensor, input_energy: Tensor) -> Tensor:
    """The factors that make each input as large as its weights.

    After the rotation, a group's rounding error follows its inputs' total energy times its weights', and these factors
    minimise that product. The sums are numpy's, whose order does not depend on the number of threads.
    """
    sampled_rows = matrix[:: cdiv(len(matrix), NUM_SAMPLED_ROWS)]
    weight_energy = np.square(sampled_rows.float().numpy()).mean(0)
    ratios = _relative_energy(weight_energy) / _relative_energy(input_energy.numpy())
    return torch.from_numpy(np.sqrt(np.sqrt(ratios))).float()


def _relative_energy(energy: np.ndarray) -> np.ndarray:
    return energy / (energy.mean() + 1e-30) + ENERGY_FLOOR
