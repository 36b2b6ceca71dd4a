"""FP8 e4m3 weights: those that we quantise, and the checkpoints of `fp8`, `compressed-tensors` and ModelOpt.

All three store e4m3 weights beside scales to multiply them by, and leave some matrices in 16 bits. A scale is shared by
a whole matrix, by a row, or by a block of rows and columns. Their scales for activations and for the KV cache are not
needed, since each token gets scales of its own as it runs. So static and dynamic FP8 activations are one and the same
declaration to us.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels import fp8
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK, Kernels, UnpackedWeight
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.reference import dequantize_weight
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.weight_format import (
    MatrixSlice,
    StagingAllocator,
    UnsupportedQuantizationError,
    WeightFormat,
)
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS

SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv")  # The second multiplies too, despite its name.
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")  # Both quantise the activations too.
FP8_ACTIVATION_SCHEMES = ("static", "dynamic")
COMPRESSED_TENSORS_FORMATS = (None, "dense", "float-quantized", "naive-quantized", "mixed-precision")
MXFP8_BLOCK_SIZE = [1, 32]
PADDING_BLOCK = -1  # stands for the block of an input that is padding


class BlockShape(NamedTuple):
    """The outputs and inputs of a matrix that share one scale."""

    height: int
    width: int


@dataclass(frozen=True)
class FP8Format(WeightFormat):
    name = "fp8"
    description = "FP8 e4m3"
    is_quantized = True
    dtype = torch.uint8
    bytes_per_weight = 1
    tensor_suffixes = ("weight", *SCALE_SUFFIXES)
    split_alignment = WEIGHT_SCALE_BLOCK
    takes_fp8_activations = True

    # The blocks that the checkpoint declares. One scale for a whole matrix, or for each row, is always understood.
    block_shapes: tuple[BlockShape, ...] = ()
    declared_activations: Activations = "bf16"

    def from_quantization_config(self, config: dict[str, Any]) -> WeightFormat | None:
        method = config.get("quant_method")
        if method == "fp8":
            return _parse_fp8_config(config)
        if method == "compressed-tensors":
            return _parse_compressed_tensors_config(config)
        if method == "modelopt" or "quant_algo" in config:
            return _parse_modelopt_config(config.get("quantization", config))
        raise UnsupportedQuantizationError(repr(method) if method else "a method that it does not name")

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.has("weight") and stored.read("weight").dtype == torch.float8_e4m3fn

    def read(self, stored: StoredMatrix) -> MatrixSlice:
        spec = stored.spec
        data = spec.slice_matrix(stored.read("weight", stored.shape).view(torch.uint8))

        num_outputs, num_inputs = stored.shape
        grid, block = self._read_scales(stored)
        row_scales = spec.slice_axis(grid[torch.arange(num_outputs) // block.height], OUTPUT_AXIS)
        # Padding is zeros, so the blocks are numbered from 1 while they are sliced. Padding ends as `PADDING_BLOCK`.
        input_blocks = torch.arange(num_inputs)[None] // block.width
        input_blocks = spec.slice_axis(input_blocks + 1, INPUT_AXIS)[0] - 1
        return self._align_scales(data, row_scales, input_blocks)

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
                scales = matrix.scales.to(fused.device)
                destination.copy_(matrix.data)
            all_scales.append(scales)

        # Scales are [outputs] or [blocks, outputs]. If any matrix has blocks, the others repeat theirs for each.
        block_axis = max(scales.shape[:-1] for scales in all_scales)
        return UnpackedWeight(fused, torch.cat([scales.expand(*block_axis, -1) for scales in all_scales], -1))

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        scales_per_output = cdiv(num_inputs, WEIGHT_SCALE_BLOCK) if self.block_shapes else 1
        return num_outputs * (num_inputs + scales_per_output * torch.float32.itemsize)

    def _read_scales(self, stored: StoredMatrix) -> tuple[Tensor, BlockShape]:
        """A matrix's scales as a grid with one for each block, and the shape of a block."""
        suffix = next(filter(stored.has, SCALE_SUFFIXES), SCALE_SUFFIXES[0])
        grid = stored.read(suffix).float()
        if grid.dim() != 2:
            grid = grid.reshape(-1, 1)

        num_outputs, num_inputs = stored.shape
        whole_matrix = BlockShape(num_outputs, num_inputs)
        whole_row = BlockShape(1, num_inputs)
        for block in (*self.block_shapes, whole_matrix, whole_row):
            if grid.shape == (cdiv(num_outputs, block.height), cdiv(num_inputs, block.width)):
                return grid, block
        raise stored.error(suffix, f"has the shape {list(grid.shape)}, which fits no tiling of {list(stored.shape)}")

    def _align_scales(self, data: Tensor, row_scales: Tensor, input_blocks: Tensor) -> MatrixSlice:
        """Rearranges scales for the kernels, which take one for each group of `WEIGHT_SCALE_BLOCK` inputs.

        `row_scales` is [outputs, blocks], and `input_blocks` gives each input's column of it. If padding or sharding
        has left inputs of two blocks in one group, the kernels cannot scale it, and the matrix is converted to BF16.
        """
        num_missing = -len(input_blocks) % WEIGHT_SCALE_BLOCK
        groups = torch.nn.functional.pad(input_blocks, (0, num_missing), value=PADDING_BLOCK)
        groups = groups.view(-1, WEIGHT_SCALE_BLOCK)
        group_blocks = groups.amax(1)

        is_of_another_block = (groups != group_blocks[:, None]) & (groups != PADDING_BLOCK)
        if is_of_another_block.any():
            values = data.view(torch.float8_e4m3fn).float() * row_scales[:, input_blocks]
            return BF16.wrap(values.bfloat16())

        has_one_block = bool((group_blocks == group_blocks[0]).all())
        scales = row_scales[:, group_blocks[0]] if has_one_block else row_scales[:, group_blocks].T
        return MatrixSlice(data, scales, current_format=self, target_format=self)


FP8 = FP8Format()


def _parse_fp8_config(config: dict[str, Any]) -> FP8Format:
    for key in ("fmt", "store_dtype"):
        if config.get(key) not in (None, "e4m3", "float8_e4m3fn", "fp8"):
            raise UnsupportedQuantizationError(repr(config[key]))

    block_size = config.get("weight_block_size")
    if config.get("use_mxfp8") or (config.get("scale_fmt") == "ue8m0" and block_size == MXFP8_BLOCK_SIZE):
        raise UnsupportedQuantizationError("MXFP8")

    has_fp8_inputs = config.get("activation_scheme") in FP8_ACTIVATION_SCHEMES
    return FP8Format(_parse_block_shapes([block_size]), "fp8" if has_fp8_inputs else "bf16")


def _parse_compressed_tensors_config(config: dict[str, Any]) -> FP8Format | None:
    sparsity = config.get("sparsity_config") or {}
    if config.get("transform_config") or sparsity.get("format", "dense") != "dense":
        raise UnsupportedQuantizationError("compressed-tensors' transforms or sparsity")

    block_sizes = []
    activations: Activations = "fp8"  # unless some group of quantised weights keeps its inputs wider
    for group in (config.get("config_groups") or {}).values():
        scheme = group.get("weights")
        if not scheme:
            continue
        _check_compressed_tensors_scheme(scheme, stored_as=group.get("format") or config.get("format"))
        group_block = (1, scheme["group_size"]) if scheme.get("group_size") else None
        block_sizes.append(scheme.get("block_structure") or group_block)

        inputs = group.get("input_activations") or {}
        if (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
            activations = "bf16"

    if not block_sizes:  # Only activations or the KV cache are quantised.
        return None
    return FP8Format(_parse_block_shapes(block_sizes), activations)


def _check_compressed_tensors_scheme(scheme: dict[str, Any], stored_as: str | None) -> None:
    weights = f"{scheme.get('num_bits')}-bit weights of type {scheme.get('type')!r}"
    if stored_as not in COMPRESSED_TENSORS_FORMATS:
        raise UnsupportedQuantizationError(f"{weights} in the format {stored_as!r}")
    if (scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) != ("float", 8, True):
        raise UnsupportedQuantizationError(weights)

    scale_dtype = str(scheme.get("scale_dtype"))
    if "uint8" in scale_dtype or "e8m0" in scale_dtype:
        raise UnsupportedQuantizationError("MXFP8")


def _parse_modelopt_config(config: dict[str, Any]) -> FP8Format | None:
    algorithm = config["quant_algo"]
    if algorithm is None:  # Only the KV cache is quantised.
        return None
    if str(algorithm).upper() not in MODELOPT_ALGORITHMS:
        raise UnsupportedQuantizationError(f"ModelOpt's {algorithm!r}")
    return FP8Format(declared_activations="fp8")


def _parse_block_shapes(block_sizes: list[Any]) -> tuple[BlockShape, ...]:
    """Each size is a pair, a string such as "128x128", or None."""
    shapes = []
    for size in filter(None, block_sizes):
        height, width = size.split("x") if isinstance(size, str) else size
        if int(height) > 0 and int(width) > 0:
            shapes.append(BlockShape(int(height), int(width)))
    return tuple(shapes)
