"""Turns a checkpoint's tensors into what the kernels take: a rank's slice, padded, fused and in the right format."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specfleet_kernels.interface import UnpackedWeight
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16, common_format
from specfleet_runtime.loading.quantization.registry import choose_activations, declared_formats, matrix_format
from specfleet_runtime.loading.quantization.weight_format import MatrixSlice, WeightFormat
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import (
    EXPERT_PLACEHOLDER,
    INPUT_AXIS,
    OUTPUT_AXIS,
    LinearSpec,
    MatrixSpec,
    TensorSplit,
)


class FusedWeight(NamedTuple):
    weight_format: WeightFormat
    unpacked: UnpackedWeight


class WeightLoader:
    """Every copy passes through one staging buffer. Allocating each would be slower, and fragment the heap."""

    def __init__(self, checkpoint: Checkpoint, config: LoadConfig, will_calibrate: bool = False) -> None:
        """`will_calibrate` promises that each layer is run on a sample before the next one is loaded."""
        self.checkpoint = checkpoint
        self.config = config
        self.kernels = config.kernels
        self.will_calibrate = will_calibrate
        self.declared_formats = declared_formats(checkpoint)
        self.activations = choose_activations(
            config.activations, self.declared_formats, config.weight_format, self.kernels.multiplies_fp8
        )
        self.split = TensorSplit(config.shard.tp_rank, config.shard.tp_size, self.declared_formats.split_alignment)
        self._staging = torch.empty(0, dtype=torch.uint8, device=self.kernels.device)

    def read_vector(self, name: str, size: int) -> Tensor:
        """Returns float32 on the host. It is a copy, since a mapped tensor holds its file open."""
        return self.checkpoint.read(name, (size,)).to("cpu", torch.float32, copy=True)

    def read_bias(self, prefix: str, spec: MatrixSpec) -> Tensor:
        """This rank's padded slice of a matrix's bias, as `read_vector` returns it."""
        stored = StoredMatrix(self.checkpoint, prefix, spec)
        bias = stored.read("bias", (stored.num_outputs,)).to("cpu", torch.float32, copy=True)
        return stored.spec.slice_axis(bias, OUTPUT_AXIS)

    def read_dense(self, prefix: str, spec: MatrixSpec) -> Tensor:
        """This rank's padded slice of a matrix in any format, as `read_vector` returns it."""
        [matrix] = self.read_matrices(prefix, [spec])
        return matrix.current_format.dequantize(matrix).to("cpu", torch.float32, copy=True)

    def read_matrices(self, prefix: str, specs: Iterable[MatrixSpec], quantizable: bool = True) -> list[MatrixSlice]:
        """Reads this rank's slices. One that is not quantised yet is marked for the format that was asked for."""
        matrices = []
        for spec in specs:
            stored = StoredMatrix(self.checkpoint, prefix, spec)
            stored_format = matrix_format(stored, self.declared_formats)
            matrix = stored_format.read(stored)
            if quantizable and not stored_format.is_quantized:
                matrix = replace(matrix, target_format=self.config.weight_format)
            matrices.append(matrix)
        return matrices

    def read_product_bias(self, prefix: str, spec: LinearSpec) -> Tensor | None:
        """This rank's part of a product's bias, as `PackedWeight.bias` takes it.

        Ranks that split the inputs add up their results, so only the first of them has the bias.
        """
        is_another_ranks = spec.matrices[0].split_axis == INPUT_AXIS and self.split.tp_rank > 0
        if is_another_ranks or not spec.bias_names():
            return None
        parts = [self._read_matrix_bias(prefix, matrix, spec.num_experts) for matrix in spec.matrices]
        return torch.cat(parts).movedim(OUTPUT_AXIS, -1).contiguous().to(self.kernels.device)

    def fuse(self, matrices: Sequence[MatrixSlice], importance: Tensor | None = None) -> FusedWeight:
        """Joins the outputs of the matrices into one weight, which is valid until the next call.

        `importance` weighs the rounding error of each input, in the matrices that are quantised here. Matrices that
        are bound for different formats, or that cannot share one weight, are all converted to BF16.
        """
        first = matrices[0]
        weight_format = common_format([matrix.target_format for matrix in matrices])
        if not weight_format.can_fuse(matrices):
            weight_format = BF16

        needs_no_copy = len(matrices) == 1 and not first.needs_quantizing and first.data.dtype == weight_format.dtype
        if needs_no_copy:
            return FusedWeight(weight_format, UnpackedWeight(first.data, first.scales))
        return FusedWeight(weight_format, weight_format.fuse(self.kernels, matrices, importance, self._stage))

    def release_staging(self) -> None:
        """Frees the staging buffer, which grows again as needed."""
        self._staging = self._staging.new_empty(0)

    def _read_matrix_bias(self, prefix: str, matrix: MatrixSpec, num_experts: int | None) -> Tensor:
        """Returns float32 [local outputs], or [local outputs, num_experts]."""
        expert_axis = () if num_experts is None else (num_experts,)
        if matrix.bias_name is None:
            return torch.zeros(matrix.local_size(OUTPUT_AXIS), *expert_axis)

        name = f"{prefix}.{matrix.bias_name}" if prefix else matrix.bias_name
        size = matrix.stored_matrix_shape[OUTPUT_AXIS]
        if num_experts is not None and EXPERT_PLACEHOLDER in name:
            stored = torch.stack([self.read_vector(name.format(expert), size) for expert in range(num_experts)])
        else:
            stored = self.checkpoint.read(name, (*expert_axis, size)).to("cpu", torch.float32)
        return matrix.slice_axis(stored.movedim(-1, OUTPUT_AXIS), OUTPUT_AXIS)

    def _stage(self, num_rows: int, num_columns: int, dtype: torch.dtype) -> Tensor:
        num_bytes = num_rows * num_columns * dtype.itemsize
        if num_bytes > len(self._staging):
            self.release_staging()  # The old and the new buffer are never held together.
            self._staging = self._staging.new_empty(num_bytes)
        return self._staging[:num_bytes].view(dtype).view(num_rows, num_columns)
