from dataclasses import replace

import pytest
import torch

from expert_checks import route
from kernel_checks import BF16, REFERENCE, empty_norm, normal, run_norm, same_norm, stored
from specfleet_kernels import fp8
from specfleet_kernels.gpu.matmul import tiling
from specfleet_kernels.gpu.matmul.activations import quantize_activations
from specfleet_kernels.interface import ScratchMemoryError

# A count for each tiling, and then one that takes two blocks of rows.
ROW_COUNTS = (1, *(entry.block_m + 1 for entry in tiling.TILINGS))


def tolerance(kernels, gated, fp8_activations):
    if fp8_activations and kernels.multiplies_fp8:  # FP8 tensor cores keep about 14 bits of a block's sum.
        return {"rtol": 2**-6, "atol": 5e-3}
    return BF16 if gated else {"rtol": 1e-4, "atol": 1e-4}


def last_rows(norm, count, device):
    weighted = norm.weighted[-count:].to(device, copy=True)
    return replace(norm, weighted=weighted, square_sums=norm.square_sums[-count:].to(device, copy=True))


@pytest.mark.parametrize(
    ("quantized", "fp8_activations", "mode", "outputs", "inputs"),
    [
        (True, False, "add", 192, 832),
        (True, False, "gated", 128, 192),
        (False, False, "store", 64, 448),
        (False, False, "gated", 128, 576),
        ("blocks", False, "gated", 128, 448),
        (True, True, "add", 192, 448),
        ("blocks", True, "gated", 128, 320),
    ],
)
def test_every_tiling_gives_the_same_bits(each_arch, monkeypatch, quantized, fp8_activations, mode, outputs, inputs):
    x = run_norm(REFERENCE, normal(ROW_COUNTS[-1], inputs))
    matrix = stored(normal(outputs, inputs, seed=1) * inputs**-0.5, quantized)
    gated = mode == "gated"

    def run(kernels, count):
        weight = kernels.pack_weight(matrix.data, matrix.scales, gated, fp8_activations)
        rows = last_rows(x, count, kernels.device)
        if gated:
            out = torch.ones(count, outputs // 2, dtype=torch.bfloat16, device=kernels.device)
            kernels.linear(rows, weight, out)
        else:
            out = torch.ones(count, outputs, device=kernels.device)
            norm = empty_norm(kernels, count, outputs)
            kernels.linear(rows, weight, out, add=mode == "add", norm=norm)
            assert same_norm(last_rows(norm, 8, kernels.device), run_norm(kernels, out[-8:]))
        return out.cpu()

    with monkeypatch.context() as patch:  # A weight this small then gets the tilings of one that fills the card.
        patch.setattr(tiling, "MIN_PROGRAMS_TO_FILL", 1)
        whole = run(each_arch, ROW_COUNTS[-1])
    expected = run(REFERENCE, ROW_COUNTS[-1])
    torch.testing.assert_close(whole, expected, **tolerance(each_arch, gated, fp8_activations))

    for count in ROW_COUNTS[:-1]:
        assert torch.equal(run(each_arch, count), whole[-count:]), count
    assert not each_arch.launcher.counters.any()


@pytest.mark.parametrize("quantized", [True, "blocks"])
def test_experts_with_fp8_activations_follow_the_reference_with_the_same_bits_in_either_block(each_arch, quantized):
    x = run_norm(REFERENCE, normal(17, 192))
    logits = normal(17, 64, seed=1)
    matrices = [stored(normal(64, 192, seed=seed) * 192**-0.5, quantized) for seed in range(2)]

    def run(kernels, count):
        weight = kernels.pack_experts(matrices, num_experts=2, gated=False, fp8_activations=True)
        routing = route(kernels, logits[-count:], experts=2, top_k=2)
        out = torch.full((2 * count, 64), torch.nan, device=kernels.device)
        kernels.expert_linear(last_rows(x, count, kernels.device), weight, routing, out)
        return out.cpu()

    whole = run(each_arch, 17)
    torch.testing.assert_close(whole, run(REFERENCE, 17), **tolerance(each_arch, gated=False, fp8_activations=True))
    assert torch.equal(run(each_arch, 3), whole[-6:])


def test_activations_are_rounded_to_the_bytes_and_scales_of_the_definition(each_arch):
    x = (normal(19, 320) * normal(19, 320, seed=1).mul(4).exp()).bfloat16()  # Many become subnormal.
    x[0] = 0
    x[1, :128] = torch.arange(321, 449)  # The scale is 1, and some lie halfway between two FP8 numbers.

    *_, data, scales = quantize_activations(
        each_arch.launcher, x.to(each_arch.device), block_m=32, num_reserved_floats=0
    )

    padded = torch.nn.functional.pad(x, (0, 64, 0, 13))
    expected_data, expected_scales = fp8.quantize_activations(padded)
    assert torch.equal(data.view(torch.uint8).cpu().transpose(0, 1).flatten(1), expected_data)
    assert torch.equal(scales.T.cpu(), expected_scales)


def test_activations_that_would_overwrite_a_products_partial_sums_are_refused(kernels):
    x = torch.zeros(16, 128, dtype=torch.bfloat16, device=kernels.device)
    with pytest.raises(ScratchMemoryError, match="16 rows of 128 FP8 activations"):
        quantize_activations(kernels.launcher, x, block_m=16, num_reserved_floats=len(kernels.launcher.scratch) - 512)


@pytest.mark.parametrize("num_rows", [2, 17])
def test_a_nan_among_fp8_activations_spoils_its_own_row_and_no_other(each_arch, num_rows):
    x = normal(num_rows, 256).bfloat16()
    x[1, 200] = torch.nan
    weight = each_arch.pack_weight(*stored(normal(64, 256), True), gated=False, fp8_activations=True)
    out = torch.zeros(num_rows, 64, device=each_arch.device)
    each_arch.linear(x.to(each_arch.device), weight, out)
    assert out[1].isnan().all()
    assert out.isnan().sum() == 64


def run_directly_and_captured(kernels, monkeypatch, launch, result):
    """Checks that both ways give the same bits, and returns how many launches each spent on rounding."""
    names = []
    run_kernel = kernels.launcher.run_kernel

    def record(kernel, grid, args, options):
        if grid != (0,):  # A capture first compiles its kernels, with empty grids.
            names.append(kernel.fn.__name__)
        run_kernel(kernel, grid, args, options)

    monkeypatch.setattr(kernels.launcher, "run_kernel", record)
    launch()
    expected = result.clone()
    num_direct = names.count("_quantize_activations_kernel")

    result.fill_(torch.nan)
    kernels.launcher.scratch[-(2**16) :] = torch.nan
    kernels.capture(launch)()
    assert torch.equal(result, expected)
    assert not kernels.launcher.counters.any()
    return num_direct, names.count("_quantize_activations_kernel") - num_direct


@pytest.mark.parametrize("num_rows", [17, 40, 130])
def test_in_a_graph_a_product_rounds_the_input_of_the_next_to_the_same_bits(kernels, monkeypatch, num_rows):
    """Neither width is a whole number of blocks."""
    device = kernels.device
    gate_up, down, last = (
        kernels.pack_weight(*stored(normal(*shape) * 0.05, True), gated, fp8_activations=True)
        for shape, gated in (((384, 320), True), ((320, 192), False), ((64, 320), False))
    )
    x = normal(num_rows, 320).bfloat16().to(device)
    inner = torch.empty(num_rows, 192, dtype=torch.bfloat16, device=device)
    residual, result = (torch.empty(num_rows, width, device=device) for width in (320, 64))
    norm = empty_norm(kernels, num_rows, 320)

    def launch():
        kernels.linear(x, gate_up, inner)
        kernels.linear(inner, down, residual, norm=norm)
        kernels.linear(norm, last, result)

    assert run_directly_and_captured(kernels, monkeypatch, launch, result) == (3, 1)


def test_in_a_graph_experts_round_the_input_of_their_second_product(kernels, monkeypatch):
    gate_up, down = (
        kernels.pack_experts([stored(normal(*shape, seed=seed) * 0.05, True) for seed in range(3)], 3, gated, True)
        for shape, gated in (((384, 128), True), ((64, 192), False))
    )
    x = last_rows(run_norm(REFERENCE, normal(32, 128)), 32, kernels.device)
    routing = route(kernels, normal(32, 64, seed=1), experts=3, top_k=2)
    inner = torch.empty(64, 192, dtype=torch.bfloat16, device=kernels.device)
    result = torch.empty(64, 64, device=kernels.device)

    def launch():
        kernels.expert_linear(x, gate_up, routing, inner)
        kernels.expert_linear(inner, down, routing, result)

    assert run_directly_and_captured(kernels, monkeypatch, launch, result) == (2, 1)


@pytest.mark.parametrize("writer", ["kernel", "torch"])
def test_rows_that_change_after_a_product_rounded_them_are_rounded_again(kernels, monkeypatch, writer):
    weight = kernels.pack_weight(*stored(normal(128, 128) * 0.1, True), gated=False, fp8_activations=True)
    x, other = (normal(17, 128, seed=seed).to(kernels.device) for seed in range(2))
    rows = x.bfloat16()
    norm = empty_norm(kernels, 17, 128)
    result = torch.empty_like(x)

    def launch():
        kernels.linear(rows, weight, result, norm=norm)
        if writer == "kernel":
            kernels.norm(other, norm)
        else:
            kernels.run_torch_op(lambda: norm.weighted.copy_(other))
        kernels.linear(norm, weight, result)

    assert run_directly_and_captured(kernels, monkeypatch, launch, result) == (2, 2)
