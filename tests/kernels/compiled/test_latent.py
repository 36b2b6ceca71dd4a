from compile_checks import TensorCoreChecks
from gpu_cases import latent


class TestLatent(TensorCoreChecks):
    """Attention itself is among the cases of test_attention.py."""

    cases = latent.cases
    product_kernels = ("_head_linear_kernel",)
