"""Matrix products: a packed weight, and the kernel of its format.

Only the products of decoder layers take FP8 activations. A router's inputs stay in BF16, since rounding them would send
tokens to other experts, and so do an LM head's, whose errors go straight into the logits. INT8 is fine enough for the
LM head.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specfleet_api.settings import Activations
from specfleet_kernels.interface import (
    SILU,
    DeferredNorm,
    ExpertRouting,
    GateActivation,
    GroupScales,
    Kernels,
    UnpackedWeight,
)
from specfleet_runtime.loading.loader import FusedWeight, WeightLoader
from specfleet_runtime.loading.padding import pad
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.weight_format import MatrixSlice
from specfleet_runtime.loading.weight_spec import LinearSpec, MatrixSpec

# The first token's rounding errors count this much beside those of all the others, since every later one attends to it.
FIRST_TOKEN_IMPORTANCE = 0.3


class Linear:
    def __init__(
        self,
        kernels: Kernels,
        fused: FusedWeight,
        gated: bool = False,
        activations: Activations = "bf16",
        gate_activation: GateActivation = SILU,
        bias: Tensor | None = None,
    ) -> None:
        self._kernels = kernels
        self._format = fused.weight_format
        packed = self._format.pack(kernels, fused.unpacked, gated, activations)
        self._weight = replace(packed, activation=gate_activation, bias=bias)

    @classmethod
    def from_tensor(cls, loader: WeightLoader, matrix: Tensor) -> "Linear":
        """Pads an unquantised [outputs, inputs] matrix, and converts it to the format that the loader was asked for."""
        padded = BF16.wrap(pad(matrix).contiguous(), target_format=loader.config.weight_format)
        return cls(loader.kernels, loader.fuse([padded]))

    @classmethod
    def from_checkpoint(cls, loader: WeightLoader, name: str, num_outputs: int, num_inputs: int) -> "Linear":
        """Loads the whole of one matrix."""
        matrices = loader.read_matrices("", [MatrixSpec(name, num_outputs, num_inputs)])
        return cls(loader.kernels, loader.fuse(matrices))

    def __call__(
        self, x: Tensor | DeferredNorm, out: Tensor, add: bool = False, norm: DeferredNorm | None = None
    ) -> None:
        """See `Kernels.linear`."""
        self._format.linear(self._kernels, x, self._weight, out, add, norm)

    def as_table(self) -> Tensor | None:
        """The weight as an embedding table in the same memory, unless it is quantised."""
        return None if self._format.is_quantized else self._kernels.as_table(self._weight)


class CalibratedLinear:
    """A `Linear` that is quantised at its first call, whose input shows which of the weights matter most."""

    def __init__(
        self, loader: WeightLoader, matrices: list[MatrixSlice], spec: LinearSpec, bias: Tensor | None
    ) -> None:
        self._loader = loader
        self._matrices = matrices
        self._spec = spec
        self._bias = bias
        self._linear: Linear | None = None

    def __call__(
        self, x: Tensor | DeferredNorm, out: Tensor, add: bool = False, norm: DeferredNorm | None = None
    ) -> None:
        if self._linear is None:
            fused = self._loader.fuse(self._matrices, input_importance(x))
            self._linear = Linear(
                self._loader.kernels,
                fused,
                self._spec.gated,
                self._loader.activations,
                self._spec.activation,
                self._bias,
            )
            self._matrices = []  # This unmaps the checkpoint's tensors.
        self._linear(x, out, add, norm)


def load_linear(loader: WeightLoader, prefix: str, spec: LinearSpec) -> Linear | CalibratedLinear:
    matrices = loader.read_matrices(prefix, spec.matrices, spec.quantizable)
    bias = loader.read_product_bias(prefix, spec)
    if loader.will_calibrate and any(matrix.needs_quantizing for matrix in matrices):
        return CalibratedLinear(loader, matrices, spec, bias)
    activations = loader.activations if spec.quantizable else "bf16"
    return Linear(loader.kernels, loader.fuse(matrices), spec.gated, activations, spec.activation, bias)


def input_importance(sample: Tensor | DeferredNorm) -> Tensor:
    """The typical square of each input, over the first tokens of a sequence.

    The sums are numpy's, whose order does not depend on the number of threads.
    """
    rows = sample.weighted if isinstance(sample, DeferredNorm) else sample
    squares = np.square(rows.cpu().double().numpy())
    squares /= squares.mean(1, keepdims=True) + 1e-30

    typical = squares[1:].mean(0)
    floor = np.median(typical)  # An input that is small in the sample may not always be.
    return torch.from_numpy(typical + floor + FIRST_TOKEN_IMPORTANCE * squares[0]).float()


class ExpertLinear:
    """A weight for each expert. They are read, quantised and packed one at a time, without calibration."""

    def __init__(self, loader: WeightLoader, prefix: str, spec: LinearSpec) -> None:
        assert spec.num_experts is not None
        self._kernels = loader.kernels

        def load_expert(expert: int) -> FusedWeight:
            return loader.fuse(loader.read_matrices(prefix, spec.expert_matrices(expert), spec.quantizable))

        def all_experts(first: FusedWeight, num_experts: int) -> Iterator[UnpackedWeight]:
            yield first.unpacked
            for expert in range(1, num_experts):
                fused = load_expert(expert)
                if _quantization_of(fused) != _quantization_of(first):
                    raise loader.checkpoint.load_error(f"the experts of {prefix} are not all quantised alike")
                yield fused.unpacked

        first = load_expert(0)
        self._format = first.weight_format
        experts = all_experts(first, spec.num_experts)
        packed = self._format.pack_experts(self._kernels, experts, spec.num_experts, spec.gated, loader.activations)
        self._weight = replace(packed, activation=spec.activation, bias=loader.read_product_bias(prefix, spec))

    def __call__(self, x: Tensor | DeferredNorm, routing: ExpertRouting, out: Tensor) -> None:
        """See `Kernels.expert_linear`."""
        self._format.expert_linear(self._kernels, x, self._weight, routing, out)


def _quantization_of(fused: FusedWeight) -> list[object]:
    """What must be the same in all the experts of a product."""
    scales = fused.unpacked.scales
    parts = scales if isinstance(scales, GroupScales) else [scales]
    shapes = [(part.shape, part.dtype) if isinstance(part, Tensor) else part for part in parts]
    return [fused.weight_format.name, *shapes]
