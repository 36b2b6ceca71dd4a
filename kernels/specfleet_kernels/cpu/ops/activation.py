"""A gate's activation, which products fuse, and a kernel for an up projection that comes from elsewhere."""

from functools import cache

import torch
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.simd import LANES, BF16Ptr, F32Ptr, Vec, absolute, fma, load, store, where
from specfleet_kernels.cpu.vector_math import exp
from specfleet_kernels.interface import GateActivation


def activate(gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> KernelLaunch:
    return _activate_kernel.bind(
        grid=len(out),
        gates=gates,
        ups=ups,
        first_column=first_column,
        activation=activation_tensor(activation),
        out=out,
        width=out.shape[1],
        ups_width=ups.shape[1],
    )


@cache
def activation_tensor(activation: GateActivation) -> Tensor:
    return torch.tensor(activation, dtype=torch.float32)


@CpuKernel
def _activate_kernel(
    row: int,
    scratch: F32Ptr,
    gates: F32Ptr,
    ups: F32Ptr,
    first_column: int,
    activation: F32Ptr,
    out: BF16Ptr,
    width: int,
    ups_width: int,
) -> None:
    for column in range(0, width, LANES):
        gate = load(gates, row * width + column)
        up = load(ups, row * ups_width + first_column + column)
        store(out, row * width + column, join_halves(gate, up, activation))


@jit
def join_halves(gate: Vec, up: Vec, activation: F32Ptr) -> Vec:
    """`activation` is the fields of a `GateActivation`."""
    slope = activation[0]
    cubic = activation[1]
    limit = activation[2]
    up_offset = activation[3]
    multiplier = activation[4]

    gate = where(gate > limit, limit, gate)
    up = where(up > limit, limit, where(up < -limit, -limit, up))
    decay = exp(0.0 - absolute(gate * fma(gate * cubic, gate, slope)))  # Our `exp` takes no positive arguments.
    activated = gate * where(gate > 0.0, 1.0, decay) / (decay + 1.0)
    return activated * (up + up_offset) * multiplier
