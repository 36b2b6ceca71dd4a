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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other register shapes are chosen by x86 features")
def test_the_same_holds_on_a_processor_with_only_avx2():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma"}
    fp8_activation_tests = Path(__file__).with_name("test_cpu_fp8_activations.py")
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestCpu", fp8_activation_tests]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
