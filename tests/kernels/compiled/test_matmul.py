import re
from functools import partial

import pytest
import torch

from budgets import assert_within_budget
from compile_checks import (
    MAX_SHARED_KIB,
    TENSOR_MEMORY_ARCHITECTURES,
    TensorCoreChecks,
    assert_all,
    bf16_instruction,
    count_loads,
    decodes_fp8_in_hardware,
    tensor_core_instructions,
)
from gpu_cases import matmul
from gpu_compiler import assemble, record_launches
from machine_code import inner_loops
from specfleet_kernels.gpu.launcher import NUM_COUNTERS, NUM_SMS, SCRATCH_FLOATS
from specfleet_kernels.gpu.matmul.tiling import MAX_K_SPLITS

REGISTERS_PER_SM = 2**16
LLAMA_8B_SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # QKV, output, gate and up, down


def multiplies_fp8(kernel):
    return kernel.options["FP8_ACTIVATIONS"] and kernel.options["ARCH"] >= 89


def fp8_instruction(arch):
    if arch == 90:
        return "wgmma.mma_async.sync.aligned.m64k32.f32.e4m3.e4m3"
    if arch in TENSOR_MEMORY_ARCHITECTURES:
        return "tcgen05.mma.cta_group::1.kind::f8f6f4"
    return "mma.sync.aligned.m16k32.row.col.f32.e4m3.e4m3.f32"


class TestMatmul(TensorCoreChecks):
    cases = matmul.cases
    product_kernels = ("_linear_kernel", "_expert_linear_kernel")

    def may_spill(self, kernel):
        """A loop over the splits keeps one more accumulator. Hopper has room for it, unless there are block scales."""
        if not kernel.options.get("LOOPS_OVER_SPLITS"):
            return False
        is_block_scaled = "block_scales" not in kernel.options
        return is_block_scaled or kernel.options["ARCH"] != 90

    def test_products_take_fp8_if_their_weight_asks_and_the_card_can_and_otherwise_bf16(self, products, arch):
        def has_expected_instruction(kernel):
            expected = fp8_instruction(arch) if multiplies_fp8(kernel) else bf16_instruction(arch)
            return tensor_core_instructions(kernel) == {expected}

        assert_all(products, has_expected_instruction)

    def test_weights_are_prefetched(self, products):
        def is_prefetched(kernel):
            stored_type = "i8" if kernel.fp8_arguments else "bf16"
            if kernel.options["GROUP_SIZE"]:
                # Codes, scales and zero points are matrices of words. The experts' lists, which are not, are vectors.
                num_prefetched, _ = count_loads(kernel, "i32")
                return num_prefetched > 0 and not re.search(r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<i32>", kernel.ttgir)
            num_prefetched, num_direct = count_loads(kernel, "f8E4M3FN" if multiplies_fp8(kernel) else stored_type)
            return num_prefetched > 0 and num_direct == 0

        assert_all(products, is_prefetched)

    def test_fp8_is_decoded_only_for_a_bf16_product_and_by_the_hardware_where_it_can_be(self, products, arch):
        quantized = [kernel for kernel in products if kernel.fp8_arguments]
        assert_all(
            quantized, lambda kernel: decodes_fp8_in_hardware(kernel) == (arch >= 89 and not multiplies_fp8(kernel))
        )


@pytest.mark.parametrize(
    ("precision", "num_rows", "max_instructions", "max_barriers"),
    [
        ("fp8", 1, 236, 2),
        ("fp8", 64, 279, 3),
        ("fp8", 256, 292, 3),
        ("fp8", 2048, 292, 3),
        ("fp8 by fp8", 1, 177, 4),
        ("fp8 by fp8", 16, 260, 4),
        ("fp8 by fp8", 64, 138, 2),
        ("fp8 by fp8", 256, 182, 2),
        ("fp8 by fp8", 2048, 185, 2),
        ("mxfp4", 1, 313, 2),
        ("nvfp4", 1, 356, 2),
        ("nvfp4", 256, 412, 3),
        ("int4", 1, 284, 2),
        ("int4 with zero points", 1, 348, 2),
    ],
)
def test_hoppers_inner_loop_stays_within_its_budget(compiler, precision, num_rows, max_instructions, max_barriers):
    *_, kernel = compiler.submit(partial(matmul.launch_one_linear, num_rows=num_rows, precision=precision), 90).result()
    (loop,) = inner_loops(kernel.sass)
    assert_within_budget("The number of instructions", loop.instructions, max_instructions)
    assert_within_budget("The number of barriers", loop.barriers, max_barriers)


@pytest.mark.parametrize("precision", matmul.FP8_PRODUCTS)
@pytest.mark.parametrize("num_rows", [1, 256])
def test_blackwells_assembler_contracts_nothing_in_an_fp8_product(compiler, precision, num_rows):
    """These products ask for fused multiply-adds of two floats at once, so the assembler's own must be counted."""
    launch = partial(matmul.launch_one_linear, num_rows=num_rows, precision=precision)
    *_, kernel = compiler.submit(launch, 100).result()
    num_asked = kernel.ptx.count("fma.rn.f32x2")
    assert kernel.sass.count("FFMA2") == num_asked > 0
    assert not re.search(r"\b(?:mul|add|sub)(?:\.ftz)?\.f32", kernel.ptx)  # Without a rounding mode, they may be fused.

    if num_rows > 1:  # The count does see a contraction, once the assembler is allowed one.
        contractible = re.sub(r"\b(mul|add)\.rn\.f32", r"\1.f32", kernel.ptx)
        assert assemble(contractible, 100).count("FFMA2") > num_asked


@pytest.mark.parametrize("precision", ["fp8", "fp8 by fp8"])
def test_two_programs_of_64_rows_fit_on_one_of_hoppers_multiprocessors(compiler, precision):
    """The 8B shape has up to 224 of them, and those that had to wait for room would run alone."""
    *_, kernel = compiler.submit(partial(matmul.launch_one_linear, num_rows=64, precision=precision), 90).result()
    assert 2 * kernel.num_registers * 32 * kernel.options["num_warps"] <= REGISTERS_PER_SM
    assert 2 * kernel.shared_bytes < MAX_SHARED_KIB[90] * 1024


def record_linear(num_rows, precision, shape):
    """The product's launch comes last, after any that rounds its input."""
    out_features, in_features = shape
    sizes = {"num_rows": num_rows, "out_features": out_features, "in_features": in_features}
    with torch.device("meta"):
        return record_launches(partial(matmul.launch_one_linear, precision=precision, **sizes), 90)


def bytes_through_l2(launch):
    """Operands and partial sums, once for each program that touches them. Outputs do not depend on the tiling."""
    arguments = launch.arguments
    if launch.name == "_quantize_activations_kernel":
        return sum(arguments[name].nbytes for name in ("x", "data", "scales"))

    num_m_blocks, num_n_blocks, num_splits = launch.grid
    input_bytes = sum(arguments[name].nbytes for name in ("x", "x_scales") if arguments[name] is not None)
    partial_bytes = num_splits * arguments["out"].nbytes if num_splits > 1 else 0
    weight_bytes = sum(arguments[name].nbytes for name in ("weight", "group_scales") if arguments[name] is not None)
    return num_m_blocks * weight_bytes + num_n_blocks * input_bytes + 2 * partial_bytes


@pytest.mark.parametrize(
    ("precision", "num_rows", "programs", "max_mib"),
    [
        ("fp8", 1, (288, 256, 448, 256), 214),
        ("fp8", 32, (288, 256, 448, 256), 428),
        ("fp8", 64, (144, 128, 224, 128), 441),
        ("fp8", 128, (144, 128, 224, 128), 674),
        ("fp8", 256, (288, 256, 224, 256), 1124),
        ("fp8", 512, (192, 128, 448, 128), 2048),
        ("fp8", 2048, (768, 512, 1792, 512), 8192),
        ("fp8 by fp8", 1, (288, 256, 448, 256), 214),
        ("fp8 by fp8", 32, (288, 256, 448, 256), 330),
        ("fp8 by fp8", 64, (144, 128, 224, 128), 345),
        ("fp8 by fp8", 128, (144, 128, 224, 128), 482),
        ("fp8 by fp8", 256, (288, 256, 448, 256), 964),
        ("fp8 by fp8", 512, (192, 128, 896, 128), 1729),
        ("fp8 by fp8", 2048, (768, 512, 3584, 512), 6917),
        ("nvfp4", 1, (288, 256, 448, 256), 123),
        ("nvfp4", 256, (288, 256, 448, 256), 1166),
    ],
)
def test_a_layer_of_the_8b_shape_has_its_programs_and_its_budget_of_bytes(precision, num_rows, programs, max_mib):
    """The layer's weights are 208 MiB in FP8, and 117 MiB in NVFP4."""
    launches = [record_linear(num_rows, precision, shape) for shape in LLAMA_8B_SHAPES]
    assert tuple(product[-1].num_programs for product in launches) == programs

    num_bytes = sum(bytes_through_l2(launch) for product in launches for launch in product)
    assert_within_budget("The number of MiB through L2", num_bytes >> 20, max_mib)


@pytest.mark.parametrize("shape", [(2048, 2048), (3072, 2048), (2048, 8192), (8192, 28672), *LLAMA_8B_SHAPES])
def test_one_row_gives_work_to_every_multiprocessor_of_an_h100(shape):
    (launch,) = record_linear(1, "fp8", shape)
    assert launch.num_programs >= NUM_SMS
    assert launch.grid[2] <= MAX_K_SPLITS


@pytest.mark.parametrize("num_rows", [8, 32, 64, 128, 256, 1024, 8192])
def test_the_splits_and_the_rounded_input_of_any_weight_fit_in_scratch_memory(num_rows):
    """Rounding raises an error if its result does not fit beside the splits."""
    shapes = [(64 * num_n_tiles, 16384) for num_n_tiles in (1, 2, 3, 31, 62, 63, 126, 127, 254, 255, 383, 384, 4096)]
    for shape in (*shapes, (8192, 31744)):
        *_, launch = record_linear(num_rows, "fp8 by fp8", shape)
        num_m_blocks, num_n_blocks, num_splits = launch.grid
        if num_splits > 1:
            tile_size = launch.arguments["BLOCK_M"] * launch.arguments["BLOCK_N"]
            assert num_m_blocks * num_n_blocks <= NUM_COUNTERS // 2  # The rest count the tiles of rounded blocks.
            assert launch.num_programs * tile_size <= SCRATCH_FLOATS
