"""Dense and grouped products, and the routing around the grouped ones."""

import itertools
from dataclasses import replace
from functools import partial

import torch

from gpu_cases import ROW_COUNTS, CompileCase, bf16, empty_deferred_norm, float_view, view
from specfleet_kernels.gpu.matmul import packing
from specfleet_kernels.gpu.matmul.experts import NUM_STAGES_BY_BLOCK_M, expert_linear
from specfleet_kernels.gpu.matmul.linear import linear
from specfleet_kernels.gpu.matmul.routing import combine_experts, route_to_experts
from specfleet_kernels.gpu.matmul.tiling import TILINGS
from specfleet_kernels.interface import (
    WEIGHT_SCALE_BLOCK,
    WIDTH_ALIGNMENT,
    ExpertRouting,
    GroupScales,
    UnpackedWeight,
    clamped_swiglu,
)
from specfleet_kernels.math_utils import cdiv

FP8_PRODUCTS = ("fp8 by fp8", "block-scaled fp8 by fp8")  # The others take BF16 activations.
# The type of the scales, the size of a group, and whether there are zero points. The first has a bias and a clamped
# gate too, and the last an order of its inputs.
FOUR_BIT_PRECISIONS = {
    "mxfp4": (torch.float8_e8m0fnu, 32, False),
    "nvfp4": (torch.float8_e4m3fn, 16, False),
    "int4": (torch.bfloat16, 32, False),
    "int4 with zero points": (torch.float16, 128, True),
}
PRECISIONS = ("fp8", "block-scaled fp8", "bf16", *FP8_PRODUCTS, *FOUR_BIT_PRECISIONS)
# Other cards take only the first.
QUICK_PRECISIONS = {89: ("fp8", "fp8 by fp8"), 90: ("fp8", "fp8 by fp8", "bf16", "mxfp4")}
WEIGHT_SHAPES = ((128, 192), (2048, 2048), (65536, 256))  # output features by input features


def cases(arch):
    expert_kernels = {
        "_expert_linear_kernel": len(NUM_STAGES_BY_BLOCK_M),
        "_choose_experts_kernel": 1,
        "_group_by_expert_kernel": 1,
        "_combine_kernel": 1,
    }
    for precision in PRECISIONS:
        # Two tilings also come with fewer stages, unless the weight is 4-bit, and the largest with a loop over splits.
        num_variants = 1 if precision in FOUR_BIT_PRECISIONS else 3
        has_wide_tiling = arch == 90 and precision == "fp8"
        linear_kernels = {"_linear_kernel": len(TILINGS) + num_variants + int(has_wide_tiling)}
        input_kernels = {}
        if precision in FP8_PRODUCTS:
            input_kernels = {"_quantize_activations_kernel": 1}
        elif precision == "int4 with zero points":
            input_kernels = {"_gather_columns_kernel": 1}

        slow = precision not in QUICK_PRECISIONS.get(arch, ("fp8",))
        yield CompileCase(partial(launch_linears, precision=precision), linear_kernels | input_kernels, slow)
        yield CompileCase(partial(launch_experts, precision=precision), expert_kernels | input_kernels, slow)


def packed_weight(launcher, precision, out_features, in_features, gated=False):
    if precision in FOUR_BIT_PRECISIONS:
        return packed_four_bit_weight(launcher, precision, out_features, in_features, gated)
    scales = {
        "fp8": torch.empty(out_features),
        "block-scaled fp8": torch.empty(cdiv(in_features, WEIGHT_SCALE_BLOCK), out_features),
        "bf16": None,
    }[precision.removesuffix(" by fp8")]
    data = torch.empty(out_features, in_features, dtype=torch.bfloat16 if scales is None else torch.uint8)
    return packing.pack(UnpackedWeight(data, scales), gated, data.device, launcher.arch, precision in FP8_PRODUCTS)


def packed_four_bit_weight(launcher, precision, out_features, in_features, gated):
    dtype, group_size, has_zero_points = FOUR_BIT_PRECISIONS[precision]
    shape = (out_features, cdiv(in_features, group_size))
    groups = GroupScales(
        torch.empty(shape, dtype=dtype),
        group_size,
        zero_points=torch.empty(shape, dtype=torch.uint8) if has_zero_points else None,
        output_scales=torch.empty(out_features) if precision == "nvfp4" else None,
        input_order=torch.empty(in_features, dtype=torch.int32) if has_zero_points else None,
    )
    data = torch.empty(out_features, in_features // 2, dtype=torch.uint8)
    weight = packing.pack(UnpackedWeight(data, groups), gated, data.device, launcher.arch)
    if precision == "mxfp4":
        weight = replace(weight, activation=clamped_swiglu(), bias=torch.empty(out_features))
    return weight


def launch_one_linear(launcher, num_rows, precision="fp8", out_features=2048, in_features=2048):
    weight = packed_weight(launcher, precision, out_features, in_features)
    linear(launcher, bf16(num_rows, in_features), weight, torch.empty(num_rows, out_features), add=False, norm=None)


def launch_linears(launcher, precision):
    for (out_features, in_features), gated in itertools.product(WEIGHT_SHAPES, (True, False)):
        weight = packed_weight(launcher, precision, out_features, in_features, gated)
        for num_rows in ROW_COUNTS:
            out = bf16(num_rows, out_features // 2) if gated else torch.empty(num_rows, out_features)
            norm = empty_deferred_norm(num_rows, out_features)
            linear(launcher, bf16(num_rows, in_features), weight, out, add=True, norm=norm)
            linear(launcher, empty_deferred_norm(num_rows, in_features), weight, out, add=False, norm=None)


def launch_experts(launcher, precision):
    mixtures = ((2, 1), (16, 3))
    for shape, gated, (num_experts, top_k) in itertools.product(WEIGHT_SHAPES, (True, False), mixtures):
        out_features, in_features = shape
        weight = packed_weight(launcher, precision, out_features, in_features, gated)
        weights = packing.stack([weight] * num_experts, num_experts)
        for num_rows in ROW_COUNTS[:-1]:
            routing = ExpertRouting(
                gated,
                1,
                view(num_rows, top_k),
                float_view(num_rows, top_k),
                view(num_experts),
                view(num_experts, num_rows),
            )
            route_to_experts(launcher, torch.empty(num_rows, WIDTH_ALIGNMENT), view(num_rows), routing)

            num_pairs = num_rows * top_k
            expert_outputs = torch.empty(num_pairs, out_features)
            if gated:
                x = empty_deferred_norm(num_rows, in_features)
                expert_linear(launcher, x, weights, routing, bf16(num_pairs, out_features // 2))
            else:
                expert_linear(launcher, bf16(num_pairs, in_features), weights, routing, expert_outputs)

            norm = empty_deferred_norm(num_rows, out_features) if gated else None
            combine_experts(launcher, expert_outputs, routing, torch.empty(num_rows, out_features), norm)
