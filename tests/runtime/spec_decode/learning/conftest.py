import pytest

from engine_harness import Harness
from learning_checks import learn_drafters, small_sizes
from specfleet_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(1)


@pytest.fixture(autouse=True)
def _small_sizes():
    with small_sizes():
        yield


@pytest.fixture(scope="session")
def learned(tiny):
    with small_sizes():
        return learn_drafters(Harness(CpuKernels(1), tiny, (), learning="train"), count=2)
