"""The two 4-bit float formats. Both store e2m1 codes, two to a byte, and differ in their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_kernels.interface import GroupScales
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.loading.quantization.four_bit import FourBitFormat, StoredCodes
from specfleet_runtime.loading.stored_matrix import StoredMatrix


@dataclass(frozen=True)
class MXFP4Format(FourBitFormat):
    """A power of two scales each 32 inputs. gpt-oss stores `blocks` of that many codes, and compressed-tensors rows."""

    name = "mxfp4"
    tensor_suffixes = ("blocks", "scales", "weight_packed", "weight_scale")

    group_size: int = 32

    def stores(self, stored: StoredMatrix) -> bool:
        if stored.has("blocks"):
            return True
        return stored.dtype("weight_packed") == torch.uint8 and not stored.has("weight_global_scale")

    def read_codes(self, stored: StoredMatrix) -> StoredCodes:
        grid = (stored.num_outputs, self.num_groups(stored.num_inputs))
        if stored.has("blocks"):
            data = stored.read("blocks", (*grid, self.group_size // 2), torch.uint8).flatten(1)
            scale_suffix = "scales"
        else:
            data = _read_rows_of_codes(stored, "weight_packed")
            scale_suffix = "weight_scale"
        exponents = stored.read(scale_suffix, grid, torch.uint8, torch.float8_e8m0fnu)
        return StoredCodes(data, GroupScales(exponents.view(torch.float8_e8m0fnu), self.group_size))


@dataclass(frozen=True)
class NVFP4Format(FourBitFormat):
    """An e4m3 number scales each 16 inputs, and a float32 the whole matrix.

    ModelOpt multiplies by that last scale, which it calls `weight_scale_2`. compressed-tensors divides by its own.
    """

    name = "nvfp4"
    tensor_suffixes = ("weight", "weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale")

    group_size: int = 16

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.dtype("weight") == torch.uint8 or stored.has("weight_global_scale")

    def read_codes(self, stored: StoredMatrix) -> StoredCodes:
        if stored.has("weight_packed"):
            data = _read_rows_of_codes(stored, "weight_packed")
            matrix_scale = 1 / _read_scalar(stored, "weight_global_scale")
        else:
            data = _read_rows_of_codes(stored, "weight")
            matrix_scale = _read_scalar(stored, "weight_scale_2")

        grid = (stored.num_outputs, self.num_groups(stored.num_inputs))
        scales = stored.read("weight_scale", grid, torch.float8_e4m3fn)
        output_scales = matrix_scale.repeat(stored.num_outputs)
        return StoredCodes(data, GroupScales(scales, self.group_size, output_scales=output_scales))


MXFP4 = MXFP4Format()
NVFP4 = NVFP4Format()


def _read_rows_of_codes(stored: StoredMatrix, suffix: str) -> Tensor:
    return stored.read(suffix, (stored.num_outputs, cdiv(stored.num_inputs, 2)), torch.uint8)


def _read_scalar(stored: StoredMatrix, suffix: str) -> Tensor:
    scale = stored.read(suffix)
    if scale.numel() != 1:
        raise stored.error(suffix, f"has the shape {list(scale.shape)}, but must be one number for a matrix")
    return scale.float().reshape(1)
