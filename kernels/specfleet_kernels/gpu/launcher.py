"""What every launch shares: the compiler's options, the order between kernels, and scratch memory.

From Hopper on, kernels use programmatic dependent launch (PDL), so a kernel starts while the one before it still runs.
Every kernel must therefore call `pdl_wait` and then `pdl_trigger`, or `pdl_wait_and_trigger`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_kernels.interface import ScratchMemoryError

SCRATCH_FLOATS = 2**26 + 2**21  # This holds 8,192 rows of 31,744 FP8 activations, with their scales.
NUM_COUNTERS = 2**16
NUM_SMS = 132  # streaming multiprocessors of an H100 or H200


class TritonLauncher:
    """Launches kernels in order on the current stream.

    Scratch memory is allocated once and never grows, so every captured graph keeps a valid address. It holds nothing
    from one operation to the next, except a `handover`. The counters are zero between operations.
    """

    def __init__(self, device: torch.device, arch: int) -> None:
        self.arch = arch  # the compute capability, as in sm_90
        self.scratch = torch.empty(SCRATCH_FLOATS, dtype=torch.float32, device=device)
        self.counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)
        self.allow_dependent_launch = True
        self.allows_handover = False
        self.handover: object = None  # what the last launch left in scratch memory, which only the next one may use
        self._compile_only = False

    @property
    def uses_dependent_launch(self) -> bool:
        """Whether a kernel may start while the one before it runs."""
        return self.allow_dependent_launch and self.arch >= 90

    def __call__(self, kernel: triton.KernelInterface, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.handover = None
        grid = (0,) if self._compile_only else grid
        # Left to itself, the compiler might fuse a product and a sum in one tiling and not in another.
        options.update(ARCH=self.arch, enable_fp_fusion=False, launch_pdl=self.uses_dependent_launch)
        self.run_kernel(kernel, grid, args, options)

    def run_kernel(
        self, kernel: triton.KernelInterface, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Tests override this, to compile or record a launch without a GPU."""
        kernel[grid](*args, **options)

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Lets kernels prepare the next one's input. Within this context, only launches may write to tensors."""
        self.allows_handover = True
        try:
            yield
        finally:
            self.allows_handover = False
            self.handover = None

    def require_scratch(self, num_floats: int, contents: str) -> None:
        if num_floats > len(self.scratch):
            raise ScratchMemoryError(contents)

    def compile_only(self, launch: Callable[[], None]) -> None:
        """Compiles and loads the kernels that `launch` starts, and runs none."""
        self._compile_only = True
        try:
            launch()
        finally:
            self._compile_only = False


@triton.jit
def pdl_wait_and_trigger(ARCH: tl.constexpr) -> None:
    pdl_wait(ARCH)
    pdl_trigger(ARCH)


@triton.jit
def pdl_wait(ARCH: tl.constexpr) -> None:
    """Waits for the previous kernel. Until then, a kernel may write nothing, and read none of that one's output."""
    if ARCH >= 90 and not INTERPRETED:
        cuda.gdc_wait()


@triton.jit
def pdl_trigger(ARCH: tl.constexpr) -> None:
    """Lets the next kernel start."""
    if ARCH >= 90 and not INTERPRETED:
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch_l2(start: tl.tensor, num_bytes: tl.tensor, ARCH: tl.constexpr) -> None:
    """Has one thread ask for bytes to be brought into the L2 cache. Both arguments are multiples of 16."""
    if ARCH >= 90 and not INTERPRETED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [start.to(tl.int64), num_bytes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
