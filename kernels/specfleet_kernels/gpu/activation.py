"""A gate's activation, which products fuse, and a kernel for an up projection that comes from elsewhere.

That kernel's grid is (rows, blocks of columns).
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import to_bfloat16
from specfleet_kernels.interface import GateActivation

BLOCK_SIZE = 256


def activate(
    launcher: TritonLauncher, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor
) -> None:
    num_rows, width = out.shape
    launcher(
        _activate_kernel,
        (num_rows, triton.cdiv(width, BLOCK_SIZE)),
        gates=gates,
        ups=ups,
        first_column=first_column,
        activation=tuple(map(float, activation)),
        out=out,
        width=width,
        ups_width=ups.shape[1],
        BLOCK_SIZE=BLOCK_SIZE,
    )


@triton.jit
def _activate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    first_column: tl.tensor,
    activation: tl.tuple,
    out: tl.tensor,
    width: tl.tensor,
    ups_width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < width
    gate = tl.load(gates + row * width + columns, mask=mask)
    up = tl.load(ups + row * ups_width + first_column + columns, mask=mask)
    tl.store(out + row * width + columns, to_bfloat16(join_halves(gate, up, activation)), mask=mask)


@triton.jit
def join_halves(gate: tl.tensor, up: tl.tensor, activation: tl.tuple) -> tl.tensor:
    """`activation` is the fields of a `GateActivation`."""
    slope, cubic, limit, up_offset, multiplier = activation
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    exponent = gate * tl.fma(gate * cubic, gate, slope)
    return gate / (1 + tl.exp(-exponent)) * (up + up_offset) * multiplier
