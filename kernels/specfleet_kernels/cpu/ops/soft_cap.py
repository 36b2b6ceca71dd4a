"""The soft cap on logits. A task takes a run of elements."""

from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch
from specfleet_kernels.cpu.simd import LANES, F32Ptr, absolute, load, store, where
from specfleet_kernels.cpu.vector_math import exp
from specfleet_kernels.math_utils import cdiv

ELEMENTS_PER_TASK = 16384


def soft_cap(x: Tensor, cap: float) -> KernelLaunch:
    return _soft_cap_kernel.bind(grid=cdiv(x.numel(), ELEMENTS_PER_TASK), x=x, cap=float(cap), num_elements=x.numel())


@CpuKernel
def _soft_cap_kernel(task: int, scratch: F32Ptr, x: F32Ptr, cap: F32Ptr, num_elements: int) -> None:
    start = task * ELEMENTS_PER_TASK
    for i in range(start, min(start + ELEMENTS_PER_TASK, num_elements), LANES):
        values = load(x, i)
        # For t >= 0, tanh(t) is (1 - e) / (1 + e) with e = exp(-2t), which cannot overflow.
        decay = exp(absolute(values) * (-2 / cap[0]))
        magnitudes = (1.0 - decay) / (1.0 + decay) * cap[0]
        # A NaN fails both comparisons and stays, so that a broken model is still noticed.
        store(x, i, where(values > 0.0, magnitudes, where(values < 0.0, 0.0 - magnitudes, values)))
