import pytest

from overlap_checks import OverlapChecks
from specfleet_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(1)


class TestOnCpu(OverlapChecks):
    pass
