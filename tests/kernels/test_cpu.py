import os
import platform
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from scipy.stats import chisquare

from attention_checks import AttentionVariantChecks
from expert_checks import ExpertChecks
from kernel_checks import KernelChecks, run_sample
from latent_checks import LatentChecks
from product_checks import ProductChecks
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.cpu.microkernel import HAS_AVX512, HAS_VNNI

AVX2 = "+avx,+avx2,+f16c,+fma"
INT8_TESTS = Path(__file__).with_name("test_cpu_int8.py")


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(threads=2)


class TestCpu(KernelChecks, AttentionVariantChecks, ExpertChecks, LatentChecks, ProductChecks):
    pass


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.3, 0.8)])
def test_samples_follow_the_distribution(kernels, temperature, top_p):
    logits = torch.linspace(2, -2, 64)
    draws = 40_000
    expected = (logits.double() / temperature).softmax(0)
    expected = expected[expected.cumsum(0) - expected < top_p]
    tokens, _ = run_sample(kernels, logits.repeat(draws, 1), temperature, top_p, 64)
    seen = tokens.flatten().bincount()
    assert len(seen) == len(expected)
    assert chisquare(seen, expected / expected.sum() * draws).pvalue > 1e-3


def test_a_capture_keeps_the_memory_that_it_uses_but_not_the_views_of_it(kernels):
    out = torch.zeros(1, 64)
    made = []

    def launch():
        table = torch.full((2, 64), 3.0, dtype=torch.bfloat16)[1:]
        made.extend([weakref.ref(table), weakref.ref(table.untyped_storage())])
        kernels.embed(table, torch.zeros(1, dtype=torch.int32), out)

    replay = kernels.capture(launch)
    assert [reference() is not None for reference in made] == [False, True]
    replay()
    assert (out == 3).all()


def assert_tests_pass_on(cpu_name, features, *tests):
    processor = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    result = subprocess.run(command, env=os.environ | processor, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other register shapes are chosen by x86 features")
def test_the_same_holds_on_a_processor_with_only_avx2():
    fp8_activation_tests = Path(__file__).with_name("test_cpu_fp8_activations.py")
    int8_test = f"{INT8_TESTS}::test_sums_of_the_largest_codes_do_not_saturate"
    assert_tests_pass_on("haswell", AVX2, f"{__file__}::TestCpu", fp8_activation_tests, int8_test)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_VNNI or not HAS_AVX512, reason="this processor cannot run every path")
@pytest.mark.parametrize(
    ("cpu_name", "features"),
    [
        ("haswell", AVX2),
        ("x86-64", "+sse2"),
        ("haswell", f"{AVX2},+avx512f,+avx512vl,+avx512vnni"),  # This compiles what AVX-VNNI does, in another encoding.
        ("skylake-avx512", f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"),
    ],
    ids=["avx2", "portable", "256-bit-vnni", "avx512-without-vnni"],
)
def test_int8_holds_with_each_kind_of_integer_product(cpu_name, features):
    assert_tests_pass_on(cpu_name, features, INT8_TESTS)
