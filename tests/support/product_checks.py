"""What every back end must do with epilogues and 4-bit weights. Subclass `ProductChecks` beside a `kernels` fixture."""

from dataclasses import replace

import pytest
import torch

from kernel_checks import BF16, REFERENCE, normal, run_norm, stored
from specfleet_kernels import four_bit
from specfleet_kernels.interface import (
    GELU_TANH,
    SILU,
    ExpertRouting,
    GroupScales,
    UnpackedWeight,
    clamped_swiglu,
)
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.reference import dequantize_weight

WIDTH = 320  # The last group of 128 is cut short.
# The type of the scales, the size of a group, and whether there are zero points.
FOUR_BIT_FORMATS = {
    "mxfp4": (torch.float8_e8m0fnu, 32, False),
    "nvfp4": (torch.float8_e4m3fn, 16, False),
    "int4": (torch.bfloat16, 32, False),
    "int4-zero-points": (torch.float16, 128, True),
    "int4-whole-rows": (torch.float16, WIDTH, True),
    "int4-act-order": (torch.float16, 64, True),
}


def four_bit_weight(name, out_features, in_features, seed=0):
    """Random codes and scales, with results of about 1 for inputs of about 1."""
    generator = torch.Generator().manual_seed(seed)
    dtype, group_size, has_zero_points = FOUR_BIT_FORMATS[name]
    input_order = None
    if name == "int4-act-order":  # It is longer than the input, as a tensor rank's is.
        input_order = (torch.randperm(in_features + 64, generator=generator) % in_features).int()
        in_features = len(input_order)

    shape = (out_features, cdiv(in_features, group_size))
    scales = 2 ** (-3 * torch.rand(shape, generator=generator) - 1) * in_features**-0.5
    zero_points = torch.randint(17, shape, generator=generator, dtype=torch.uint8) if has_zero_points else None
    output_scales = 1 + torch.rand(out_features, generator=generator) if name == "nvfp4" else None
    data = torch.randint(256, (out_features, in_features // 2), generator=generator, dtype=torch.uint8)
    return UnpackedWeight(data, GroupScales(scales.to(dtype), group_size, zero_points, output_scales, input_order))


def random_weight(name, out_features, seed=0):
    if name in FOUR_BIT_FORMATS:
        return four_bit_weight(name, out_features, WIDTH, seed)
    return stored(normal(out_features, WIDTH, seed=seed) * WIDTH**-0.5, quantized=name == "fp8")


def normed_rows(kernels, num_rows):
    """The last rows of one fixed input."""
    norm = run_norm(REFERENCE, normal(40, WIDTH, seed=7)[-num_rows:])
    return replace(norm, **{name: value.to(kernels.device) for name, value in vars(norm).items() if name != "eps"})


def empty_result(kernels, num_rows, out_features, activation):
    if activation is None:
        return torch.full((num_rows, out_features), torch.nan, device=kernels.device)
    return torch.full((num_rows, out_features // 2), torch.nan, dtype=torch.bfloat16, device=kernels.device)


def run_dense(kernels, name, num_rows, activation):
    weight = kernels.pack_weight(*random_weight(name, 128), gated=activation is not None)
    weight = replace(weight, activation=activation or SILU, bias=normal(128, seed=5).to(kernels.device))
    out = empty_result(kernels, num_rows, 128, activation)
    kernels.linear(normed_rows(kernels, num_rows), weight, out)
    return out.cpu()


def run_experts(kernels, name, num_rows, activation, weights_on_inputs=False):
    """Every row goes to the last of four experts, and to one of the first two."""
    topk_ids = torch.tensor([[row % 3 % 2, 3] for row in range(40)], dtype=torch.int32)[-num_rows:]
    pairs = [(topk_ids.flatten() == expert).nonzero()[:, 0] for expert in range(4)]
    expert_pairs = torch.stack([torch.cat([own, torch.full((num_rows - len(own),), 2**30)]) for own in pairs])
    tensors = (topk_ids, normal(40, 2)[-num_rows:], torch.tensor([len(own) for own in pairs]).int(), expert_pairs.int())
    routing = ExpertRouting(True, 1.0, *(x.to(kernels.device) for x in tensors), weights_on_inputs=weights_on_inputs)

    weight = kernels.pack_experts((random_weight(name, 128, seed) for seed in range(4)), 4, activation is not None)
    weight = replace(weight, activation=activation or SILU, bias=normal(4, 128, seed=5).to(kernels.device))
    out = empty_result(kernels, 2 * num_rows, 128, activation)
    kernels.expert_linear(normed_rows(kernels, num_rows), weight, routing, out)
    return out.cpu()


class ProductChecks:
    row_counts = (1, 5, 6, 17)
    rounds_int4_weights = False  # to BF16, once they are scaled

    def tolerance(self, name, activation):
        if self.rounds_int4_weights and name.startswith("int4"):
            return {"rtol": 2**-6, "atol": 0.04}
        return BF16 if activation else {"rtol": 1e-4, "atol": 1e-4}

    @pytest.mark.parametrize("name", FOUR_BIT_FORMATS)
    def test_every_code_of_a_4_bit_weight_is_widened_exactly(self, kernels, name):
        weight = four_bit_weight(name, 64, 64)
        if weight.scales.input_order is not None:
            weight = UnpackedWeight(weight.data, weight.scales._replace(input_order=None))
        expected = dequantize_weight(*weight)
        out = empty_result(kernels, expected.shape[1], 64, None)
        kernels.linear(torch.eye(len(out)).bfloat16().to(kernels.device), kernels.pack_weight(*weight, False), out)
        is_rounded = self.rounds_int4_weights and four_bit.is_integer(weight.scales)
        torch.testing.assert_close(out.cpu().T, expected, rtol=2**-8 if is_rounded else 0, atol=0)

    @pytest.mark.parametrize(
        ("name", "activation"),
        [
            ("bf16", GELU_TANH),
            ("fp8", None),
            ("mxfp4", clamped_swiglu(limit=1.0)),
            ("nvfp4", SILU._replace(multiplier=0.3)),
            *((name, None) for name in FOUR_BIT_FORMATS if name.startswith("int4")),
        ],
    )
    @pytest.mark.parametrize("run", [run_dense, run_experts])
    def test_a_product_with_a_bias_matches_the_reference_at_any_row_count(self, kernels, run, name, activation):
        whole = run(kernels, name, 40, activation)
        torch.testing.assert_close(whole, run(REFERENCE, name, 40, activation), **self.tolerance(name, activation))
        for num_rows in self.row_counts:
            few = run(kernels, name, num_rows, activation)
            assert torch.equal(few, whole[-len(few) :]), num_rows

    def test_routing_weights_can_multiply_the_inputs_of_experts(self, kernels):
        actual, expected = (run_experts(each, "fp8", 3, SILU, weights_on_inputs=True) for each in (kernels, REFERENCE))
        torch.testing.assert_close(actual, expected, **BF16)
        assert not torch.allclose(actual, run_experts(kernels, "fp8", 3, SILU), **BF16)
