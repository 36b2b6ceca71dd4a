"""FP8 e4m3 weights: those that we quantise, and the checkpoints of `fp8`, `compressed-tensors` and ModelOpt.

All three store e4m3 weights beside scales to multiply them by, and leave some matrices in 16 bits. A scale is shared by
a whole matrix, by a row, or by a block of rows and columns. Their scales for activations and for the KV cache are not
needed, since each token gets scales of its own as it runs. So static and dynamic FP8 activations are one and the same
declaration to us.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels import fp8
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK, Kernels, UnpackedWeight
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.reference import dequantize_weight
from specfleet_runtime.loading.quantization import input_groups
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.weight_format import (
    MatrixSlice,
    StagingAllocator,
    WeightFormat,
)
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS, LinearSpec, MatrixSpec

SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")  # The second multiplies too, despite its name.


class BlockShape(NamedTuple):
    """The outputs and inputs of a matrix that share one scale."""

    height: int
    width: int


@dataclass(frozen=True)
class FP8Format(WeightFormat):
    name = "fp8"
    is_quantized = True
    dtype = torch.uint8
    bytes_per_weight = 1
    tensor_suffixes = ("weight", *SCALE_SUFFIXES)
    takes_fp8_activations = True

    # The blocks that the checkpoint declares. One scale for a whole matrix, or for each row, is always understood.
    block_shapes: tuple[BlockShape, ...] = ()
    declared_activations: Activations = "bf16"

    @property
    def split_alignment(self) -> int:
        return WEIGHT_SCALE_BLOCK

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.dtype("weight") == torch.float8_e4m3fn

    def read(self, stored: StoredMatrix) -> MatrixSlice:
        spec = stored.spec
        data = spec.slice_matrix(stored.read("weight", stored.shape).view(torch.uint8))

        grid, block = self._read_scales(stored)
        row_scales = spec.slice_axis(grid[torch.arange(stored.num_outputs) // block.height], OUTPUT_AXIS)
        input_blocks = _local_input_blocks(spec, block)
        group_blocks = input_groups.group_of_each_run(input_blocks, WEIGHT_SCALE_BLOCK)
        if group_blocks is None:  # The kernels cannot scale this slice.
            values = data.view(torch.float8_e4m3fn).float() * row_scales[:, input_blocks]
            return BF16.wrap(values.bfloat16())

        has_one_block = bool((group_blocks == group_blocks[0]).all())
        scales = row_scales[:, group_blocks[0]] if has_one_block else row_scales[:, group_blocks].T
        return MatrixSlice(data, scales, current_format=self, target_format=self)

    def read_rows(self, stored: StoredMatrix, rows: Tensor) -> Tensor:
        values = stored.read("weight", stored.shape)[rows]
        grid, block = self._read_scales(stored)
        input_blocks = torch.arange(stored.num_inputs) // block.width
        return values.float() * grid[rows // block.height][:, input_blocks]

    def dequantize(self, matrix: MatrixSlice) -> Tensor:
        return dequantize_weight(matrix.data, matrix.scales)

    def round_trip(self, values: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return fp8.dequantize(fp8.encode(values, scales), scales)

    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight:
        """Each matrix keeps its own scales."""
        output_sizes = [len(matrix.data) for matrix in matrices]
        num_inputs = matrices[0].data.shape[INPUT_AXIS]
        fused = stage(sum(output_sizes), num_inputs, self.dtype)
        if importance is None:
            importance = torch.ones(num_inputs)

        all_scales = []
        for matrix, destination in zip(matrices, fused.split(output_sizes), strict=True):
            if matrix.scales is None:
                scales = torch.empty(len(destination), device=fused.device)
                kernels.quantize_weight(matrix.data.bfloat16(), importance.to(fused.device), destination, scales)
            else:
                assert isinstance(matrix.scales, Tensor)
                scales = matrix.scales.to(fused.device)
                destination.copy_(matrix.data)
            all_scales.append(scales)

        # Scales are [outputs] or [blocks, outputs]. If any matrix has blocks, the others repeat theirs for each.
        block_axis = max(scales.shape[:-1] for scales in all_scales)
        return UnpackedWeight(fused, torch.cat([scales.expand(*block_axis, -1) for scales in all_scales], -1))

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        scales_per_output = cdiv(num_inputs, WEIGHT_SCALE_BLOCK) if self.block_shapes else 1
        return num_outputs * (num_inputs + scales_per_output * torch.float32.itemsize)

    def product_bytes(self, linear: LinearSpec) -> int:
        for block in self.block_shapes:
            input_blocks = _local_input_blocks(linear.matrices[0], block)
            if input_groups.group_of_each_run(input_blocks, WEIGHT_SCALE_BLOCK) is None:
                return BF16.product_bytes(linear)
        return super().product_bytes(linear)

    def _read_scales(self, stored: StoredMatrix) -> tuple[Tensor, BlockShape]:
        """A matrix's scales as a grid with one for each block, and the shape of a block."""
        suffix = next(filter(stored.has, SCALE_SUFFIXES), SCALE_SUFFIXES[0])
        grid = stored.read(suffix).float()
        if grid.dim() == 4:  # ModelOpt gives its blocks' own axes a length of 1.
            grid = grid.flatten(2).flatten(0, 1)
        elif grid.dim() != 2:
            grid = grid.reshape(-1, 1)

        num_outputs, num_inputs = stored.shape
        whole_matrix = BlockShape(num_outputs, num_inputs)
        whole_row = BlockShape(1, num_inputs)
        for block in (*self.block_shapes, whole_matrix, whole_row):
            if grid.shape == (cdiv(num_outputs, block.height), cdiv(num_inputs, block.width)):
                return grid, block
        raise stored.error(suffix, f"has the shape {list(grid.shape)}, which fits no tiling of {list(stored.shape)}")


FP8 = FP8Format()


def _local_input_blocks(spec: MatrixSpec, block: BlockShape) -> Tensor:
    return input_groups.groups_of(input_groups.local_inputs(spec), torch.arange(spec.num_inputs) // block.width)
