import pytest

from norm_checks import NormChecks
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.reference import ReferenceKernels


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    return CpuKernels(2) if request.param == "cpu" else ReferenceKernels()


class TestCpu(NormChecks):
    pass
