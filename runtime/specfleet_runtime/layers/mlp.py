"""The gated MLP, split over tensor ranks along its intermediate features."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from specfleet_kernels.interface import SILU, AttentionMetadata, DeferredNorm, GateActivation
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import (
    INPUT_AXIS,
    OUTPUT_AXIS,
    FusedRows,
    LinearSpec,
    MatrixSpec,
    TensorSplit,
)


@dataclass(frozen=True)
class MLPConfig:
    hidden_size: int
    intermediate_size: int
    # Names are within a layer. If the first two are the same, that tensor holds the gate's rows and then the up's.
    gate_name: str
    up_name: str
    down_name: str
    interleaved: bool = False  # In that one tensor, the gate's and the up's rows alternate instead.
    transposed: bool = False  # Stacked experts are published as [experts, inputs, outputs].
    activation: GateActivation = SILU
    # These names include their suffixes. A bias is fused and stacked as its matrix is.
    gate_bias_name: str | None = None
    up_bias_name: str | None = None
    down_bias_name: str | None = None

    @classmethod
    def named(cls, name: str, hidden_size: int, intermediate_size: int) -> Self:
        """An MLP whose matrices have Llama's names within the module `name`."""
        return cls(hidden_size, intermediate_size, f"{name}.gate_proj", f"{name}.up_proj", f"{name}.down_proj")

    def gate_up_proj(self, split: TensorSplit) -> LinearSpec:
        are_stored_together = self.gate_name == self.up_name
        part_size = 1 if self.interleaved else self.intermediate_size
        matrices = tuple(
            MatrixSpec(
                name,
                num_outputs=self.intermediate_size,
                num_inputs=self.hidden_size,
                split_axis=OUTPUT_AXIS,
                local_range=split.local_features(self.intermediate_size),
                rows=FusedRows((part_size, part_size), part) if are_stored_together else None,
                transposed=self.transposed,
                bias_name=(self.gate_bias_name, self.up_bias_name)[part],
            )
            for part, name in enumerate((self.gate_name, self.up_name))
        )
        return LinearSpec(matrices, gated=True, activation=self.activation)

    def down_proj(self, split: TensorSplit) -> LinearSpec:
        matrix = MatrixSpec(
            self.down_name,
            num_outputs=self.hidden_size,
            num_inputs=self.intermediate_size,
            split_axis=INPUT_AXIS,
            local_range=split.local_features(self.intermediate_size),
            transposed=self.transposed,
            bias_name=self.down_bias_name,
        )
        return LinearSpec((matrix,))

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return [self.gate_up_proj(split), self.down_proj(split)]

    def vector_names(self) -> list[str]:
        return [name for linear in self.linears(TensorSplit()) for name in linear.bias_names()]

    def unsupported_features(self) -> list[str]:
        return []

    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> "GatedMLP":
        return GatedMLP(self, loader, prefix, buffers)


class GatedMLP:
    def __init__(self, config: MLPConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> None:
        down_spec = config.down_proj(loader.split)
        self._gate_up_proj = load_linear(loader, prefix, config.gate_up_proj(loader.split))
        self._down_proj = load_linear(loader, prefix, down_spec)
        self._intermediate = buffers.get("intermediate", down_spec.local_shape[INPUT_AXIS], dtype=torch.bfloat16)

    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        add: bool = True,
    ) -> None:
        """Adds the block's result to `residual`, or stores it there if not `add`. Fills `next_norm` from that."""
        intermediate = self._intermediate[: len(residual)]
        self._gate_up_proj(hidden_states, intermediate)
        self._down_proj(intermediate, residual, add=add, norm=next_norm)
