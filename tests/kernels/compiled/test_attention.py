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
from specfleet_kernels.gpu.attention.paged import SMALL_MEMORY_ARCHITECTURES
from specfleet_kernels.interface import KV_SCALE_BLOCK

MAX_SPILLED_BYTES = 96  # a few addresses and counters, which wait while a program walks its pages
MAX_SPILLED_BYTES_WITH_WIDE_QUERIES = 320  # with a shared key offset's factors, or heads of 512
MAX_SPILLED_BYTES_WITH_TENSOR_MEMORY = 1024  # There a thread holds half a row of scores, and a scale for each.


def has_key_offset(kernel):
    return "paged_cos_sin" not in kernel.options  # Only arguments that are not tensors are listed there.


def is_latent(kernel):
    return "rotary_keys" not in kernel.options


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
        is_widest = kernel.options["HEAD_DIM"] == 512
        if kernel.tensor_memory_columns:
            return kernel.spilled_bytes <= MAX_SPILLED_BYTES_WITH_TENSOR_MEMORY * (2 if is_widest else 1)
        if has_key_offset(kernel) or is_widest:
            return kernel.spilled_bytes <= MAX_SPILLED_BYTES_WITH_WIDE_QUERIES
        return kernel.spilled_bytes <= MAX_SPILLED_BYTES

    def test_fp8_is_multiplied_in_float16_and_the_rest_in_bfloat16(self, products, arch):
        in_bfloat16 = bf16_instruction(arch)
        in_float16 = in_bfloat16.replace("bf16", "f16")

        def expected(kernel):
            if has_key_offset(kernel) or (is_latent(kernel) and kernel.fp8_arguments):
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

    def test_no_product_is_fused_with_a_sum_where_splits_are_merged(self, products):
        """Splits are merged in two places, and a product that was fused in only one would change a row's bits.

        Only the loops over pages ask for fused multiply-adds.
        """

        def merges_without_fusing(kernel):
            if not kernel.tensor_memory_columns:
                return machine_code.count_fused_outside_inner_loops(kernel.sass) == 0
            # Here Triton moves a loop's first turns out of it, so each compiler's output is checked in turn.
            may_be_fused = re.search(r"\b(?:mul|add|sub)(?:\.ftz)?\.f32", kernel.ptx)  # These name no rounding.
            num_asked = len(re.findall(r"\bfma\.rn\S*\.f32", kernel.ptx))
            return not may_be_fused and len(machine_code.FUSED_MULTIPLY_ADD.findall(kernel.sass)) == num_asked

        assert_all(products, merges_without_fusing)

    def test_the_last_program_acquires_the_other_splits_and_reads_them_past_its_l1_cache(self, products):
        def merges_safely(kernel):
            before, after = re.split(r"atom\.\S*acq_rel\S*", kernel.ptx)
            is_after_barrier = before.rfind("bar.sync") > before.rfind("st.global")
            return is_after_barrier and "ld.global.cg" in after

        assert_all(products, merges_safely)

    def test_pages_are_prefetched(self, products, arch):
        def is_prefetched(kernel):
            if has_key_offset(kernel) and kernel.options["HEAD_DIM"] == 256:
                return True  # Ada's shared memory has no room for it.
            if kernel.options["HEAD_DIM"] == 512 and (arch in SMALL_MEMORY_ARCHITECTURES or not kernel.fp8_arguments):
                return True  # The queries leave no room for it.
            num_prefetched, num_direct = count_loads(kernel, "i8" if kernel.fp8_arguments else "bf16")
            num_gathered = (kernel.options["HEAD_DIM"] + kernel.options["VALUE_DIM"]) // KV_SCALE_BLOCK
            if is_latent(kernel) and not kernel.fp8_arguments:  # Its queries and rotary keys are BF16 too.
                num_gathered += kernel.options["HEAD_DIM"] // KV_SCALE_BLOCK + 1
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
    [(90, True, (713, 3), (1115, 16)), (90, False, (425, 2), (769, 6)), (89, True, (1579, 2), (2066, 28))],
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
