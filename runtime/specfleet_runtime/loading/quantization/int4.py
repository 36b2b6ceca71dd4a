"""4-bit integers with a 16-bit scale, and perhaps a zero point, for each group of inputs.

compressed-tensors, AWQ and GPTQ all pack eight codes into an int32, each along its own axis and in its own order.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_kernels.four_bit import DEFAULT_ZERO_POINT, unpack_codes
from specfleet_kernels.interface import GroupScales
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.loading.quantization.four_bit import FourBitFormat, StoredCodes
from specfleet_runtime.loading.stored_matrix import StoredMatrix

CODES_PER_WORD = 8
AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
ONE_IN_EACH_CODE = 0x11111111


@dataclass(frozen=True)
class Int4Format(FourBitFormat):
    name = "int4"
    is_integer = True

    def _group_scales(self, stored: StoredMatrix, scales: Tensor, zero_points: Tensor | None) -> GroupScales:
        if scales.dtype == torch.float32:
            scales = scales.bfloat16()
        return GroupScales(scales, self.stored_group_size(stored.num_inputs), zero_points)

    def _read_input_groups(self, stored: StoredMatrix, suffix: str) -> Tensor | None:
        if not (self.has_act_order or stored.has(suffix)):
            return None
        groups = stored.read(suffix, (stored.num_inputs,), torch.int32, torch.int64).long()
        in_order = torch.arange(stored.num_inputs) // self.stored_group_size(stored.num_inputs)
        if not torch.equal(groups.sort().values, in_order):
            raise stored.error(suffix, f"does not put the inputs into groups of {self.group_size}")
        return groups


@dataclass(frozen=True)
class PackQuantizedFormat(Int4Format):
    """compressed-tensors packs the codes along the inputs, and the zero points along the outputs."""

    tensor_suffixes = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.dtype("weight_packed") == torch.int32

    def read_codes(self, stored: StoredMatrix) -> StoredCodes:
        num_outputs, num_inputs = stored.shape
        num_groups = self.num_groups(num_inputs)
        words = stored.read("weight_packed", (num_outputs, _num_words(num_inputs)), torch.int32)
        scales = _read_scales(stored, "weight_scale", (num_outputs, num_groups))

        zero_points = None
        if self.has_zero_points:
            packed = stored.read("weight_zero_point", (_num_words(num_outputs), num_groups), torch.int32)
            zero_points = _unpack_words(packed.T)[:, :num_outputs].T
        groups = self._group_scales(stored, scales, zero_points)
        return StoredCodes(words.view(torch.uint8), groups, self._read_input_groups(stored, "weight_g_idx"))


@dataclass(frozen=True)
class AWQFormat(Int4Format):
    """AWQ's GEMM layout has the inputs first, and packs both the codes and the zero points along the outputs."""

    tensor_suffixes = ("qweight", "qzeros", "scales")

    has_zero_points: bool = True

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.has("qweight")

    def read_codes(self, stored: StoredMatrix) -> StoredCodes:
        num_outputs, num_inputs = stored.shape
        num_groups = self.num_groups(num_inputs)

        def in_output_order(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, CODES_PER_WORD))[:, AWQ_POSITIONS].flatten(0, 1)[:num_outputs]

        words = stored.read("qweight", (num_inputs, _num_words(num_outputs)), torch.int32)
        zero_points = _unpack_words(stored.read("qzeros", (num_groups, _num_words(num_outputs)), torch.int32))
        scales = _read_scales(stored, "scales", (num_groups, num_outputs)).T
        groups = self._group_scales(stored, scales, in_output_order(zero_points.T))
        return StoredCodes(in_output_order(_transpose_codes(words.view(torch.uint8))), groups)


@dataclass(frozen=True)
class GPTQFormat(Int4Format):
    """GPTQ has the inputs first. It packs the codes along the inputs, and the zero points along the outputs."""

    tensor_suffixes = ("qweight", "qzeros", "scales", "g_idx")

    stores_zero_points_less_one: bool = True  # Version 1 of the format does.

    def stores(self, stored: StoredMatrix) -> bool:
        return stored.has("qweight")

    def read_codes(self, stored: StoredMatrix) -> StoredCodes:
        num_outputs, num_inputs = stored.shape
        words = stored.read("qweight", (_num_words(num_inputs), num_outputs), torch.int32)
        scales = _read_scales(stored, "scales", (self.num_groups(num_inputs), num_outputs)).T
        groups = self._group_scales(stored, scales, self._read_zero_points(stored))
        return StoredCodes(_as_bytes(words.T), groups, self._read_input_groups(stored, "g_idx"))

    def _read_zero_points(self, stored: StoredMatrix) -> Tensor | None:
        shape = (self.num_groups(stored.num_inputs), _num_words(stored.num_outputs))
        words = stored.read("qzeros", shape, torch.int32)
        if self.stores_zero_points_less_one:
            # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
            words = words + ONE_IN_EACH_CODE
        zero_points = _unpack_words(words)[:, : stored.num_outputs].T
        is_symmetric = not self.has_zero_points and bool((zero_points == DEFAULT_ZERO_POINT).all())
        return None if is_symmetric else zero_points


def gptq_biases(names: Iterable[str]) -> set[str]:
    """AutoGPTQ has stored a bias of zeros with every matrix, whether the model has one there or not."""
    return {name.removesuffix("qweight") + "bias" for name in names if name.endswith(".qweight")}


def _num_words(num_codes: int) -> int:
    return cdiv(num_codes, CODES_PER_WORD)


def _as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _unpack_words(words: Tensor) -> Tensor:
    """A byte for each code in a row of words, from the lowest bits up."""
    return unpack_codes(_as_bytes(words))


def _transpose_codes(data: Tensor) -> Tensor:
    """Transposes a matrix with two codes in a byte. Unpacking it first would take five times as long."""
    even_rows = data[0::2]
    odd_rows = data[1::2]
    even_columns = ((even_rows & 0xF) | (odd_rows << 4)).T.contiguous()
    odd_columns = ((even_rows >> 4) | (odd_rows & 0xF0)).T.contiguous()
    return torch.stack([even_columns, odd_columns], 1).flatten(0, 1)


def _read_scales(stored: StoredMatrix, suffix: str, shape: tuple[int, int]) -> Tensor:
    return stored.read(suffix, shape, torch.float16, torch.bfloat16, torch.float32)
