"""What the 4-bit formats share: cutting, padding and fusing codes and their groups' scales, without widening them.

A subclass only says how its checkpoints store a whole matrix. Activations stay in 16 bits for all of them, so any
scales that a checkpoint has for its activations are not needed.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from specfleet_kernels import four_bit
from specfleet_kernels.interface import WIDTH_ALIGNMENT, GroupScales, Kernels, UnpackedWeight
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.loading.padding import padded_width, slice_with_padding
from specfleet_runtime.loading.quantization import input_groups
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.input_groups import PADDING
from specfleet_runtime.loading.quantization.weight_format import MatrixSlice, StagingAllocator, WeightFormat
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS, LinearSpec, MatrixSpec

WHOLE_ROW = -1  # as a group size
MIN_INT4_GROUP_SIZE = 32


class StoredCodes(NamedTuple):
    """A whole matrix, with its outputs first."""

    data: Tensor  # uint8 [outputs, inputs / 2], with each even input's code in the low bits
    groups: GroupScales
    input_groups: Tensor | None = None  # the group of each input, unless the groups lie end to end


class ColumnLayout(NamedTuple):
    """How a rank's columns are arranged for the kernels."""

    inputs: Tensor  # the stored input in each column, or `PADDING`
    group_size: int
    stored_groups: Tensor  # the stored group whose scale each group of columns has
    input_order: Tensor | None  # as in `GroupScales`


@dataclass(frozen=True)
class FourBitFormat(WeightFormat):
    is_quantized = True
    dtype = torch.uint8
    bytes_per_weight = 0.5
    is_integer: ClassVar[bool] = False  # The kernels take integers in groups of several sizes, and in any order.

    group_size: int
    has_zero_points: bool = False
    has_act_order: bool = False  # The inputs were quantised, and so grouped, in the order of their importance.

    @abstractmethod
    def read_codes(self, stored: StoredMatrix) -> StoredCodes: ...

    @property
    def split_alignment(self) -> int:
        return math.lcm(WIDTH_ALIGNMENT, self.group_size)

    def stored_group_size(self, num_inputs: int) -> int:
        return padded_width(num_inputs) if self.group_size == WHOLE_ROW else self.group_size

    def num_groups(self, num_inputs: int) -> int:
        return cdiv(num_inputs, self.stored_group_size(num_inputs))

    def read(self, stored: StoredMatrix) -> MatrixSlice:
        spec = stored.spec
        codes = self.read_codes(stored)
        layout = self._column_layout(spec, codes.input_groups)
        if layout is None:
            return BF16.wrap(spec.slice_matrix(_dequantize(codes, stored.num_inputs)).bfloat16())

        groups = four_bit.map_groups(
            codes.groups, lambda tensor: spec.slice_axis(tensor, OUTPUT_AXIS)[:, layout.stored_groups]
        )
        groups = groups._replace(group_size=layout.group_size, input_order=layout.input_order)
        if groups.output_scales is not None:
            groups = groups._replace(output_scales=spec.slice_axis(groups.output_scales, OUTPUT_AXIS))
        data = _select_columns(spec.slice_axis(codes.data, OUTPUT_AXIS), layout.inputs, groups)
        return MatrixSlice(data, groups, current_format=self, target_format=self, width=spec.local_size(INPUT_AXIS))

    def read_rows(self, stored: StoredMatrix, rows: Tensor) -> Tensor:
        codes = self.read_codes(stored)
        groups = four_bit.map_groups(codes.groups, lambda tensor: tensor[rows])
        if groups.output_scales is not None:
            groups = groups._replace(output_scales=groups.output_scales[rows])
        return _dequantize(StoredCodes(codes.data[rows], groups, codes.input_groups), stored.num_inputs)

    def dequantize(self, matrix: MatrixSlice) -> Tensor:
        return four_bit.dequantize(matrix.data, _groups(matrix))[:, : matrix.width]

    def can_fuse(self, matrices: Sequence[MatrixSlice]) -> bool:
        def arrangement(groups: GroupScales) -> tuple[object, ...]:
            order = None if groups.input_order is None else groups.input_order.tolist()
            return groups.scales.dtype, groups.group_size, groups.zero_points is None, order

        first, *others = (arrangement(_groups(matrix)) for matrix in matrices)
        return all(other == first for other in others)

    def fuse(
        self, kernels: Kernels, matrices: Sequence[MatrixSlice], importance: Tensor | None, stage: StagingAllocator
    ) -> UnpackedWeight:
        """Each matrix keeps its own scales."""
        output_sizes = [len(matrix.data) for matrix in matrices]
        fused = stage(sum(output_sizes), matrices[0].data.shape[INPUT_AXIS], self.dtype)
        for matrix, destination in zip(matrices, fused.split(output_sizes), strict=True):
            destination.copy_(matrix.data)

        def join(tensors: list[Tensor | None]) -> Tensor | None:
            present = [tensor for tensor in tensors if tensor is not None]
            return torch.cat(present) if present else None

        parts = [_groups(matrix) for matrix in matrices]
        groups = parts[0]._replace(
            scales=torch.cat([part.scales for part in parts]),
            zero_points=join([part.zero_points for part in parts]),
            output_scales=join([part.output_scales for part in parts]),
        )
        return UnpackedWeight(fused, groups)

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        return num_outputs * self._row_bytes(num_inputs, self.stored_group_size(num_inputs))

    def product_bytes(self, linear: LinearSpec) -> int:
        spec = linear.matrices[0]
        num_outputs, _ = linear.local_shape
        layout = self._column_layout(spec, stored_groups=None)
        if layout is None:
            return BF16.product_bytes(linear)
        return num_outputs * self._row_bytes(len(layout.inputs), layout.group_size)

    def _row_bytes(self, num_columns: int, group_size: int) -> int:
        if self.is_integer:
            is_whole_row = group_size >= num_columns
            group_size = four_bit.MAX_GROUP_SIZE if is_whole_row else math.gcd(group_size, four_bit.MAX_GROUP_SIZE)
        group_bytes = (2 if self.is_integer else 1) + self.has_zero_points
        return num_columns // 2 + cdiv(num_columns, group_size) * group_bytes + torch.float32.itemsize

    def _column_layout(self, spec: MatrixSpec, stored_groups: Tensor | None) -> ColumnLayout | None:
        """None if the kernels cannot scale this slice, which then has to be widened."""
        group_size = self.stored_group_size(spec.num_inputs)
        if stored_groups is None:
            stored_groups = torch.arange(spec.num_inputs) // group_size
        inputs = input_groups.local_inputs(spec)
        column_groups = input_groups.groups_of(inputs, stored_groups)

        if not self.has_act_order:
            smaller_sizes = [size for size in (64, MIN_INT4_GROUP_SIZE) if self.is_integer and size < group_size]
            for size in (group_size, *smaller_sizes):
                run_groups = input_groups.group_of_each_run(column_groups, size)
                if run_groups is not None:
                    return ColumnLayout(inputs, size, run_groups, input_order=None)
        return self._sorted_layout(spec, inputs, column_groups) if self.is_integer else None

    def _sorted_layout(self, spec: MatrixSpec, inputs: Tensor, column_groups: Tensor) -> ColumnLayout:
        """Puts the columns of each group together. The kernels then gather their inputs in the same order."""
        num_inputs = int((inputs != PADDING).sum())
        is_cut = num_inputs < spec.num_inputs
        run_length = MIN_INT4_GROUP_SIZE if is_cut else self.stored_group_size(spec.num_inputs)
        width = input_groups.sorted_width(column_groups, run_length)
        if is_cut and self.has_act_order:
            # A rank has a part of every group. Allowing for the worst case gives all experts, and the plan, one width.
            width = num_inputs + self.num_groups(spec.num_inputs) * (run_length - 1)

        order = input_groups.sort_by_group(column_groups, run_length, max(padded_width(width), len(inputs)))
        run_groups = input_groups.group_of_each_run(input_groups.groups_of(order, column_groups), run_length)
        assert run_groups is not None
        return ColumnLayout(input_groups.groups_of(order, inputs), run_length, run_groups, order.clamp(min=0).int())


def _pack_codes(codes: Tensor) -> Tensor:
    """A byte for each two codes of a row, from a byte for each."""
    return (codes[:, 0::2] | (codes[:, 1::2] << 4)).contiguous()


def _groups(matrix: MatrixSlice) -> GroupScales:
    assert isinstance(matrix.scales, GroupScales)
    return matrix.scales


def _select_columns(data: Tensor, inputs: Tensor, groups: GroupScales) -> Tensor:
    """The codes of these stored inputs. Padding gets the code that means zero."""
    first = int(inputs[0])
    if first % 2 == 0 and torch.equal(inputs, torch.arange(first, first + len(inputs))):
        return slice_with_padding(data, INPUT_AXIS, range(first // 2, (first + len(inputs)) // 2))

    columns = inputs.clamp(min=0)
    codes = data.gather(INPUT_AXIS, (columns // 2).expand(len(data), -1))
    codes >>= (columns % 2 * 4).to(torch.uint8)
    codes &= 0xF

    padding = (inputs == PADDING).nonzero()[:, 0]
    if groups.zero_points is not None:
        codes[:, padding] = groups.zero_points[:, padding // groups.group_size]
    else:
        codes[:, padding] = four_bit.DEFAULT_ZERO_POINT if four_bit.is_integer(groups) else 0
    return _pack_codes(codes)


def _dequantize(codes: StoredCodes, num_inputs: int) -> Tensor:
    groups = codes.groups
    if codes.input_groups is not None:
        groups = four_bit.map_groups(groups, lambda tensor: tensor[:, codes.input_groups])._replace(group_size=1)
    return four_bit.dequantize(codes.data[:, : cdiv(num_inputs, 2)], groups)[:, :num_inputs]
