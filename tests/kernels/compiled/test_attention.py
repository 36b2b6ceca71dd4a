import re
from functools import partial

import pytest

import machine_code
from budgets import assert_within_budget
from compile_checks import (
    TensorCoreChecks,
    assert_all,
    bf16_instruction,
    count_loads,
    decodes_fp8_in_hardware,
    tensor_core_instructions,
)
from gpu_cases import attention
from specfleet_kernels.interface import KV_SCALE_BLOCK

MAX_SPILLED_BYTES = 96  # a few addresses and counters, which wait while a program walks its pages
MAX_SPILLED_BYTES_WITH_KEY_OFFSET = 256
MAX_SPILLED_BYTES_WITH_TENSOR_MEMORY = 1024  # There a thread holds half a row of scores, and a scale for each.


def has_key_offset(kernel):
    return "paged_cos_sin" not in kernel.options  # Only arguments that are not tensors are listed there.


def is_repeated(values):
    """Whether the prefetching loop's half is the same as the gathering loop's."""
    half = len(values) // 2
    return half > 0 and values[:half] == values[half:]


class TestAttention(TensorCoreChecks):
    cases = attention.cases
    product_kernels = ("_paged_attention_kernel",)
    kernels_that_read_early = ("_rope_and_cache_kernel",)

    def may_spill(self, kernel):
        if kernel.name not in self.product_kernels:
            return False
        if kernel.tensor_memory_columns:
            return kernel.spilled_bytes <= MAX_SPILLED_BYTES_WITH_TENSOR_MEMORY
        if has_key_offset(kernel):
            return kernel.spilled_bytes <= MAX_SPILLED_BYTES_WITH_KEY_OFFSET
        return kernel.spilled_bytes <= MAX_SPILLED_BYTES

    def test_fp8_is_multiplied_in_float16_and_the_rest_in_bfloat16(self, products, arch):
        in_bfloat16 = bf16_instruction(arch)
        in_float16 = in_bfloat16.replace("bf16", "f16")

        def expected(kernel):
            if has_key_offset(kernel):
                return {in_float16, in_bfloat16}
            return {in_float16} if kernel.fp8_arguments else {in_bfloat16}

        assert_all(products, lambda kernel: tensor_core_instructions(kernel) == expected(kernel))

    def test_prefetched_and_gathered_pages_are_multiplied_and_summed_in_the_same_order(self, products):
        """A page is prefetched in one batch and gathered in another, and the order of a sum follows its layout."""
        product = r"(?:= tt\.dot|ttng\.warp_group_dot) .*?(?:kWidth = (\d+).*)?$"
        row_sum = r"arith\.addf .*\n.*tt\.reduce\.return .*\n.*\(tensor<64x64xf32, (#\w+)>\)"
        for kernel in products:
            if not kernel.tensor_memory_columns:  # Those products have no `kWidth`, and prefetching repeats some.
                assert is_repeated(re.findall(product, kernel.ttgir, re.M)), kernel
            first_layout, *other_layouts = re.findall(row_sum, kernel.ttgir)
            assert set(other_layouts) == {first_layout}, kernel

    def test_pages_are_prefetched(self, products):
        def is_prefetched(kernel):
            if has_key_offset(kernel) and kernel.options["HEAD_DIM"] == 256:
                return True  # Ada's shared memory has no room for it.
            num_prefetched, num_direct = count_loads(kernel, "i8" if kernel.fp8_arguments else "bf16")
            num_gathered = (kernel.options["HEAD_DIM"] + kernel.options["VALUE_DIM"]) // KV_SCALE_BLOCK
            return num_prefetched > 0 and num_direct == num_gathered

        assert_all(products, is_prefetched)

    def test_fp8_pages_are_not_read_from_shared_memory_a_byte_at_a_time(self, products, arch):
        if bf16_instruction(arch).startswith("mma.sync"):
            pytest.skip("Triton decodes a page after it has laid it out for `mma.sync`, which transposes single bytes")
        quantized = [kernel for kernel in products if kernel.fp8_arguments]
        assert_all(quantized, lambda kernel: not re.search(r"ld\.shared\S*\.[bsu]8\b", kernel.ptx))

    def test_fp8_is_decoded_by_the_hardware_where_it_can_be(self, products, arch):
        quantized = [kernel for kernel in products if kernel.fp8_arguments]
        assert_all(quantized, lambda kernel: decodes_fp8_in_hardware(kernel) == (arch >= 89))


@pytest.mark.parametrize(
    ("arch", "fp8", "prefetching_budget", "gathering_budget"),
    [(90, True, (720, 3), (1145, 16)), (90, False, (445, 2), (810, 6)), (89, True, (1568, 2), (2072, 28))],
)
def test_the_loops_over_pages_stay_within_their_budgets(compiler, arch, fp8, prefetching_budget, gathering_budget):
    """A budget is the instructions and barriers for one page and 64 queries."""
    _, kernel = compiler.submit(partial(attention.launch_one_decode, fp8=fp8), arch).result()
    loops = machine_code.inner_loops(kernel.sass)
    for loop, (max_instructions, max_barriers) in zip(loops, (prefetching_budget, gathering_budget), strict=False):
        assert_within_budget("The number of instructions", loop.instructions, max_instructions)
        assert_within_budget("The number of barriers", loop.barriers, max_barriers)
    assert len(loops) >= 2
    assert kernel.spilled_bytes <= (0 if arch == 90 else 8)
