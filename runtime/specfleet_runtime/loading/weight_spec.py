"""Describes a model's matrices, and the slice of each that a tensor rank holds, without reading any of them.

Loading, the check for unused tensors and `specfleet plan` all work from these descriptions. Names in them are relative
to a layer, so that layers which are alike have equal descriptions.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from specfleet_api import layout
from specfleet_kernels.interface import SILU, WIDTH_ALIGNMENT, GateActivation
from specfleet_runtime.loading.padding import (
    pad,
    pad_heads,
    padded_head_dim,
    padded_width,
    reorder_heads,
    slice_with_padding,
)

# A matrix is [outputs, inputs].
OUTPUT_AXIS = 0
INPUT_AXIS = 1

EXPERT_PLACEHOLDER = "{}"
# The two ways in which transformers names experts' matrices. Quantisers often turn the first into the second.
STACKED_NAME = re.compile(r"(?P<experts>.*\bexperts)\.(?P<matrix>gate_up_proj|down_proj)")
SEPARATE_NAME = re.compile(r"(?P<experts>.*\bexperts)\.\d+\.(?P<matrix>gate_proj|up_proj|down_proj)")
GATE_AND_UP = ("gate_proj", "up_proj")


@dataclass(frozen=True)
class TensorSplit:
    """Which part of each layer a tensor rank holds. The default is all of it."""

    tp_rank: int = 0
    tp_size: int = 1
    alignment: int = WIDTH_ALIGNMENT  # Features are cut at multiples of this, where there are enough of them.

    def local_features(self, num_features: int) -> range:
        return layout.shard_range(self.tp_rank, self.tp_size, num_features, self.alignment)

    def local_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads."""
        return layout.head_ranges(self.tp_rank, self.tp_size, num_heads, num_kv_heads)


def features_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


class FusedRows(NamedTuple):
    """The rows of a fused tensor that are one matrix's. The tensor repeats a group of rows, with a part for each.

    Queries, keys and values that lie end to end are one group. Gate and up rows that alternate are groups of `(1, 1)`.
    """

    sizes: tuple[int, ...]  # of the parts of a group
    part: int

    def num_fused_rows(self, num_rows: int) -> int:
        return num_rows // self.sizes[self.part] * sum(self.sizes)

    def select(self, tensor: Tensor) -> Tensor:
        groups = tensor.unflatten(0, (-1, sum(self.sizes)))
        return groups.split(list(self.sizes), 1)[self.part].flatten(0, 1)


@dataclass(frozen=True)
class MatrixSpec:
    """One matrix of a checkpoint, and how a rank's slice of it is cut and padded."""

    name: str  # without a suffix such as `.weight`
    num_outputs: int
    num_inputs: int
    split_axis: int | None = None  # None if every rank holds the whole matrix
    local_range: range = range(0)  # the rank's part of `split_axis`
    head_dim: int | None = None  # If given, `split_axis` is made of heads, each of which is padded by itself.
    head_elements: tuple[int, ...] | None = None  # If given, the order of each padded head; see `RotaryConfig`.
    rows: FusedRows | None = None  # If given, the tensor holds other matrices too.
    transposed: bool = False  # A stack of experts is published as [experts, inputs, outputs].
    bias_name: str | None = None  # with its suffix; the bias is fused and stacked as the matrix is
    # `for_expert` fills these in.
    num_experts: int | None = None
    expert: int | None = None
    is_stacked: bool = False  # One tensor holds this matrix of all the experts.

    def for_expert(self, expert: int, num_experts: int) -> "MatrixSpec":
        """A name with a placeholder stands for a tensor for each expert. One without it stacks them all."""
        is_stacked = EXPERT_PLACEHOLDER not in self.name
        name = self.name.format(expert)
        return replace(self, name=name, num_experts=num_experts, expert=expert, is_stacked=is_stacked)

    def layouts(self) -> list["MatrixSpec"]:
        """The ways in which a checkpoint may store this matrix: an expert's is in a stack, or stands alone."""
        if self.expert is None:
            return [self]
        if match := STACKED_NAME.fullmatch(self.name):
            matrix = GATE_AND_UP[self.rows.part] if self.rows else match["matrix"]
            name = f"{match['experts']}.{self.expert}.{matrix}"
            return [self, replace(self, name=name, rows=None, is_stacked=False)]
        if match := SEPARATE_NAME.fullmatch(self.name):
            stacked = replace(self, name=f"{match['experts']}.down_proj", is_stacked=True)
            if match["matrix"] in GATE_AND_UP:
                rows = FusedRows((self.num_outputs, self.num_outputs), GATE_AND_UP.index(match["matrix"]))
                stacked = replace(stacked, name=f"{match['experts']}.gate_up_proj", rows=rows)
            return [self, stacked]
        return [self]

    @property
    def stored_matrix_shape(self) -> tuple[int, int]:
        """Of one expert's part of the tensor, with all the matrices that are fused in it."""
        num_outputs = self.num_outputs if self.rows is None else self.rows.num_fused_rows(self.num_outputs)
        return num_outputs, self.num_inputs

    def local_size(self, axis: int) -> int:
        """The length that `slice_axis` gives."""
        if axis != self.split_axis:
            return padded_width(self.num_outputs if axis == OUTPUT_AXIS else self.num_inputs)
        if self.head_dim is None:
            return padded_width(len(self.local_range))
        return len(self.local_range) // self.head_dim * padded_head_dim(self.head_dim)

    def slice_axis(self, tensor: Tensor, axis: int) -> Tensor:
        """Cuts and pads one axis of the stored matrix, or of a tensor that runs along that axis, such as its scales."""
        if self.rows is not None and axis == OUTPUT_AXIS:
            tensor = self.rows.select(tensor)
        if axis != self.split_axis:
            return pad(tensor, axis)

        tensor = slice_with_padding(tensor, axis, self.local_range)
        if self.head_dim is None:
            return pad(tensor, axis)
        if self.head_elements is None:
            return pad_heads(tensor, axis, self.head_dim)
        return reorder_heads(tensor, axis, self.head_dim, self.head_elements)

    def slice_matrix(self, matrix: Tensor) -> Tensor:
        local = self.slice_axis(self.slice_axis(matrix, OUTPUT_AXIS), INPUT_AXIS)
        return local if local.stride(INPUT_AXIS) == 1 else local.contiguous()


@dataclass(frozen=True)
class LinearSpec:
    """One matrix product. Its matrices share their input, and are fused into one weight with the outputs of all."""

    matrices: tuple[MatrixSpec, ...]
    gated: bool = False  # The two matrices are an MLP's gate and up projections.
    quantizable: bool = True  # If not, it stays as the checkpoint stores it.
    num_experts: int | None = None  # If given, there is a weight for each expert.
    top_k: int = 1  # the experts that each token passes through
    activation: GateActivation = SILU  # if it is gated

    @property
    def local_shape(self) -> tuple[int, int]:
        """Of a rank's fused and padded weight, for one expert."""
        num_outputs = sum(matrix.local_size(OUTPUT_AXIS) for matrix in self.matrices)
        return num_outputs, self.matrices[0].local_size(INPUT_AXIS)

    def expert_matrices(self, expert: int) -> tuple[MatrixSpec, ...]:
        assert self.num_experts is not None
        return tuple(matrix.for_expert(expert, self.num_experts) for matrix in self.matrices)

    def bias_names(self) -> list[str]:
        experts = range(self.num_experts or 1)
        names = (matrix.bias_name for matrix in self.matrices if matrix.bias_name is not None)
        return sorted({name.format(expert) for name in names for expert in experts})

    def matrix_names(self) -> set[str]:
        """Experts have their names in each of their layouts."""
        if self.num_experts is None:
            return {matrix.name for matrix in self.matrices}
        matrices = (matrix for expert in range(self.num_experts) for matrix in self.expert_matrices(expert))
        return {stored.name for matrix in matrices for stored in matrix.layouts()}
