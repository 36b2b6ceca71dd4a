import pytest

from kernel_checks import TREE, normal
from latent_checks import LatentLayer, run_head_linear
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.cpu.backend import CpuKernels

OPERATIONS = {"latent_rope_and_cache", "latent_attention", "head_linear"}


@pytest.mark.parametrize("faulty_operation", [None, *sorted(OPERATIONS)])
def test_the_comparison_names_the_operation_that_is_wrong(faulty_operation):
    backend = CpuKernels(1)
    if faulty_operation:
        operation = getattr(backend, faulty_operation)

        def run_and_spoil_the_output(*arguments):
            operation(*arguments)
            arguments[-1].mul_(1.1)

        setattr(backend, faulty_operation, run_and_spoil_the_output)

    kernels = ComparedKernels(backend)
    with kernels.comparing() as errors:
        layer = LatentLayer(kernels, quantized=True).with_context(9)
        layer.attend(layer.rows(len(TREE)), [9] * len(TREE), TREE)
        run_head_linear(kernels, normal(3, 6, 64), normal(6, 64, 64, seed=1))

    assert {name for name, error in errors.items() if error > 1} == {faulty_operation} - {None}
    assert faulty_operation or errors.keys() == OPERATIONS
