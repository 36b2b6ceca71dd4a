"""Unquantised weights. They run in BF16, whether they are stored in 16 bits or in 32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specfleet_kernels.interface import Kernels, UnpackedWeight
from specfleet_runtime.loading.quantization.weight_format import MatrixSlice, StagingAllocator, WeightFormat
from specfleet_runtime.loading.stored_matrix import StoredMatrix


class BF16Format(WeightFormat):
    name = "bf16"
    is_quantized = False
    dtype = torch.bfloat16
    bytes_per_weight = 2
    tensor_suffixes = ("weight",)

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.dtype("weight") in (torch.bfloat16, torch.float16, torch.float32)

    def read(self, stored: StoredMatrix) -> MatrixSlice:
        return self.wrap(stored.spec.slice_matrix(stored.read("weight", stored.shape)))

    def wrap(self, data: Tensor, target_format: WeightFormat | None = None) -> MatrixSlice:
        """Makes a slice of a tensor that is padded already."""
        return MatrixSlice(data, scales=None, current_format=self, target_format=target_format or self)

    def read_rows(self, stored: StoredMatrix, rows: Tensor) -> Tensor:
        return stored.read("weight", stored.shape)[rows]

    def dequantize(self, matrix: MatrixSlice) -> Tensor:
        return matrix.data

    def round_trip(self, values: Tensor, scales: Tensor | None) -> Tensor:
        return values.bfloat16().float()

    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight:
        output_sizes = [len(matrix.data) for matrix in matrices]
        fused = stage(sum(output_sizes), matrices[0].width or matrices[0].data.shape[1], self.dtype)
        for matrix, destination in zip(matrices, fused.split(output_sizes), strict=True):
            destination.copy_(matrix.current_format.dequantize(matrix))
        return UnpackedWeight(fused, scales=None)

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        return num_outputs * num_inputs * self.dtype.itemsize


BF16 = BF16Format()


def common_format(formats: Sequence[WeightFormat]) -> WeightFormat:
    """The format of a product whose matrices are bound for these. If they differ, all are widened."""
    return formats[0] if len({weight_format.name for weight_format in formats}) == 1 else BF16
