from kernel_checks import KernelChecks


class TestTritonKernels(KernelChecks):
    pass
