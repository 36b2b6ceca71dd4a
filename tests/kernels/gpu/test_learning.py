"""A drafter is learned, swapped and dropped on the Triton kernels."""

import pytest

from engine_harness import Harness
from learning_checks import (
    LearningChecks,
    check_a_captured_head_follows_its_module_after_each_swap,
    learn_drafters,
    small_sizes,
)
from specfleet_kernels.gpu.numerics import INTERPRETED


def test_a_captured_head_follows_its_module_after_each_swap(kernels, tmp_path):
    check_a_captured_head_follows_its_module_after_each_swap(kernels, tmp_path)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is too slow to make the traffic")
class TestOnGpu(LearningChecks):
    @pytest.fixture(scope="class")
    def learned(self, kernels, tiny):
        with small_sizes():
            return learn_drafters(Harness(kernels, tiny, (), learning="train"), count=2)
