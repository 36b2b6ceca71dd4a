import pytest

from logit_checks import LogitChecks
from specfleet_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(threads=2)


class TestCpu(LogitChecks):
    pass
