"""What every launch shares: the compiler's options, the order between kernels, and scratch memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from specfleet_kernels.gpu.numbers import INTERPRETED

SCRATCH = 2**26  # float32 elements
COUNTERS = 2**12
# Before 3.9, waiting for Hopper's tensor cores does not synchronise groups of four warps (triton-lang/triton#11047).
WARP_GROUPS_RACE = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


def most_warps(arch: int) -> int:
    """In a program that uses tensor cores."""
    return 4 if arch == 90 and WARP_GROUPS_RACE else 8


class Launcher:
    """Starts kernels, one after the other, on the current stream.

    Scratch memory is allocated once and never grows, so every captured graph keeps a valid address. It holds nothing
    from one operation to the next, and the counters are zero between operations.
    """

    def __init__(self, device: torch.device, arch: int) -> None:
        self.arch = arch  # the compute capability, as in sm_90
        self.scratch = torch.empty(SCRATCH, dtype=torch.float32, device=device)
        self.counters = torch.zeros(COUNTERS, dtype=torch.int32, device=device)

    def __call__(self, kernel: triton.KernelInterface, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Left to itself, the compiler might fuse a product and a sum in one tiling and not in another.
        kernel[grid](*args, **options, ARCH=self.arch, enable_fp_fusion=False, launch_pdl=self.arch >= 90)


@triton.jit
def take_turn(ARCH: tl.constexpr) -> None:
    """Opens every kernel. On Hopper a kernel starts while the one before it runs, and waits here for its results."""
    if ARCH >= 90 and not INTERPRETED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
