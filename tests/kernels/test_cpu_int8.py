"""The CPU's INT8 products and KV cache, against the definition in `specfleet_kernels.int8`."""

import pytest
import torch

from expert_checks import route
from kernel_checks import BF16, PATH, REFERENCE, TREE, AttentionLayerFixture, ints, normal, run_norm
from specfleet_kernels import int8
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import DeferredNorm, UnpackedWeight

WIDTH = 320  # The last group of inputs is half as wide as the others.
NUM_OUTPUTS = 128
# This is a thousandth of what one wrong code would change.
EXACT_CODES = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(threads=2)


def uneven_rows(num_rows, width=WIDTH):
    return normal(num_rows, width) * torch.logspace(-1, 0, num_rows)[:, None] * torch.logspace(0, -1, width)


def random_weight(seed=1, width=WIDTH):
    matrix = normal(NUM_OUTPUTS, width, seed=seed) * width**-0.5
    return UnpackedWeight(matrix.bfloat16(), normal(width, seed=seed + 10).mul(0.3).exp())


def multiply(kernels, x, unpacked, gated=False):
    num_rows = len(x.weighted if isinstance(x, DeferredNorm) else x)
    out = torch.empty(num_rows, len(unpacked.data))
    if gated:
        out = torch.empty(num_rows, len(unpacked.data) // 2, dtype=torch.bfloat16)
    kernels.linear(x, kernels.pack_int8([unpacked], 1, gated), out)
    return out


@pytest.mark.parametrize("width", [64, 128, WIDTH])
@pytest.mark.parametrize("gated", [False, True])
def test_a_product_after_a_norm_matches_the_reference(kernels, width, gated):
    x = run_norm(REFERENCE, uneven_rows(14, width))
    weight = random_weight(width=width)
    actual = multiply(kernels, x, weight, gated)
    torch.testing.assert_close(actual, multiply(REFERENCE, x, weight, gated), **(BF16 if gated else EXACT_CODES))


def test_an_outlier_costs_the_product_little_precision(kernels):
    x = normal(8, WIDTH)
    x[:, 5] = 300
    matrix, _ = random_weight()
    matrix[:, 5] = 0
    smoothing = torch.ones(WIDTH)
    smoothing[5] = 0.01
    exact = x.bfloat16().float() @ matrix.float().T

    actual = multiply(kernels, x.bfloat16(), UnpackedWeight(matrix, smoothing))

    assert (actual - exact).norm() < 0.012 * exact.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_sums_of_the_largest_codes_do_not_saturate(kernels, sign):
    """The transform turns a group with one value into equal values."""
    x = torch.zeros(1, WIDTH, dtype=torch.bfloat16)
    x[:, :: int8.GROUP_SIZE] = 1
    weight = UnpackedWeight((sign * x).repeat(NUM_OUTPUTS, 1), torch.ones(WIDTH))
    assert (int8.quantize_activations(x, weight.scales).codes == int8.MAX_CODE).all()
    assert (int8.quantize_weight(*weight).codes.abs() >= int8.MAX_CODE - 1).all()

    torch.testing.assert_close(multiply(kernels, x, weight), multiply(REFERENCE, x, weight), **EXACT_CODES)


def test_a_row_of_zeros_gives_zeros_and_a_nan_reaches_only_its_own_row(kernels):
    x = uneven_rows(4).bfloat16()
    x[0] = 0
    x[1, 3] = x[2, -1] = torch.nan
    out = multiply(kernels, x, random_weight())
    assert (out[0] == 0).all()
    assert out[1:3].isnan().all()
    assert out[3].isfinite().all()


def test_a_row_has_the_same_bits_among_any_others(kernels):
    x = uneven_rows(40).bfloat16()
    weight = random_weight()
    whole = multiply(kernels, x, weight)
    for num_rows in (*range(1, 18), 33):
        assert torch.equal(multiply(kernels, x[-num_rows:], weight), whole[-num_rows:]), num_rows


def test_each_pair_has_the_bits_of_a_plain_product_with_its_experts_weight(kernels):
    num_rows = 26
    top_k = 2
    x = run_norm(kernels, uneven_rows(num_rows))
    experts = [random_weight(seed) for seed in range(3)]
    routing = route(kernels, normal(num_rows, 64, seed=1), len(experts), top_k)
    out = torch.empty(num_rows * top_k, NUM_OUTPUTS)
    expected = torch.empty_like(out)

    kernels.expert_linear(x, kernels.pack_int8(experts, len(experts), False), routing, out)
    REFERENCE.expert_linear(x, REFERENCE.pack_int8(experts, len(experts), False), routing, expected)

    torch.testing.assert_close(out, expected, **EXACT_CODES)
    by_expert = torch.stack([multiply(kernels, x, weight) for weight in experts])
    assert torch.equal(out, by_expert[routing.topk_ids.long(), torch.arange(num_rows)[:, None]].flatten(0, 1))


def relative_error(actual, expected):
    return (actual.float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (128, None), (64, 3), (64, 70)])
def test_attention_over_an_int8_cache_matches_the_reference_and_is_closer_than_fp8(kernels, head_dim, window):
    def run(kernels, quantized):
        layer = AttentionLayerFixture(kernels, quantized, 2, 2, head_dim, window).with_full_transform()
        prompt = layer.extend(layer.rows(125))
        return torch.cat([prompt, layer.attend(layer.rows(6, seed=1), [125] * 6, TREE, padding=2)])

    actual = run(kernels, "int8")
    exact = run(kernels, False)

    assert relative_error(actual, run(REFERENCE, "int8")) < 0.01
    assert relative_error(actual, exact) < relative_error(run(kernels, True), exact) / 2


@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (128, 40)])
@pytest.mark.parametrize("length", [1, 59, 60, 61, 62, 63, 64, 125])
def test_a_path_through_a_tree_has_the_bits_of_plain_decoding_and_of_prefill(kernels, length, head_dim, window):
    tree, plain, prefill = (AttentionLayerFixture(kernels, "int8", 2, 3, head_dim, window) for _ in range(3))
    prompt = tree.rows(length)
    nodes = tree.rows(len(TREE), seed=1)
    later = tree.rows(9, seed=2)
    expected, expected_later = prefill.extend(torch.cat([prompt, nodes[PATH], later]))[length:].split([4, 9])
    plain.extend(prompt)
    tree.extend(prompt)

    assert torch.equal(torch.cat([plain.extend(nodes[[n]], length + i) for i, n in enumerate(PATH)]), expected)
    assert torch.equal(tree.attend(nodes, [length] * len(TREE), TREE)[PATH], expected)

    sources, destinations = (tree.slots(length + n for n in path) for path in (PATH[1:], [1, 2, 3]))
    kernels.copy_slots(tree.cache, ints(kernels, sources), ints(kernels, destinations))
    assert torch.equal(tree.extend(later, length + len(PATH)), expected_later)
