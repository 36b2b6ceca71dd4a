"""What every back end must do: agree with the reference, and give a row the same bits wherever it sits.

Subclass `KernelChecks` in a module that has a `kernels` fixture.
"""

import copy
from dataclasses import replace

import pytest
import torch

from specfleet_kernels import fp8, noise
from specfleet_kernels.interface import (
    MAX_SPAN_ROWS,
    PAGE_SIZE,
    WEIGHT_SCALE_BLOCK,
    WIDTH_ALIGNMENT,
    AttentionMetadata,
    AttentionOptions,
    DeferredNorm,
    QKVTransform,
    SamplingMetadata,
    SharedKeyOffset,
    UnpackedWeight,
)
from specfleet_kernels.reference import ReferenceKernels, dequantize_weight, read_cache

REFERENCE = ReferenceKernels()
BF16 = {"rtol": 2**-6, "atol": 2e-3}
PAGES = [5, 2, 7, 0, 3]
both_precisions = pytest.mark.parametrize("quantized", [True, False], ids=["fp8", "bf16"])
all_scalings = pytest.mark.parametrize("quantized", [True, False, "blocks"], ids=["fp8", "bf16", "fp8-block-scaled"])


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def empty_norm(kernels, rows, width):
    weighted = torch.full((rows, width), torch.nan, dtype=torch.bfloat16, device=kernels.device)
    squares = torch.full((rows, width // WIDTH_ALIGNMENT), torch.nan, device=kernels.device)
    return DeferredNorm(normal(width, seed=3).to(kernels.device), 0.01, weighted, squares)


def run_norm(kernels, x, row_indices=None):
    out = empty_norm(kernels, len(row_indices or x), x.shape[1])
    kernels.norm(x.to(kernels.device), out, row_indices and ints(kernels, row_indices))
    return out


def same_norm(left, right):
    return torch.equal(left.weighted, right.weighted) and torch.equal(left.square_sums, right.square_sums)


def stored(matrix, quantized):
    if quantized != "blocks":
        return UnpackedWeight(*fp8.quantize(matrix)) if quantized else UnpackedWeight(matrix.bfloat16(), None)
    data, scales = zip(*(fp8.quantize(block) for block in matrix.split(WEIGHT_SCALE_BLOCK, 1)), strict=True)
    return UnpackedWeight(torch.cat(data, 1), torch.stack(scales))


def run_linear(kernels, x, matrix, quantized, mode, norm=None):
    x, rows = (x, len(x.weighted)) if isinstance(x, DeferredNorm) else (x.to(kernels.device), len(x))
    weight = kernels.pack_weight(*stored(matrix, quantized), mode == "gated")
    shape, dtype = ((rows, len(matrix) // 2), torch.bfloat16) if mode == "gated" else ((rows, len(matrix)), None)
    out = torch.ones(shape, dtype=dtype, device=kernels.device)
    kernels.linear(x, weight, out, add=mode == "add", norm=norm)
    return out.cpu()


def run_sample(kernels, logits, temperature, top_p, vocab_size, choices=1, positions=None):
    rows = len(logits)
    device = kernels.device
    keys = ints(kernels, [noise.key(7, position) for position in positions or range(rows)])
    sampling = SamplingMetadata(
        torch.full((rows,), temperature, device=device), torch.full((rows,), top_p, device=device), keys
    )
    tokens = torch.zeros(rows, choices, dtype=torch.int32, device=device)
    probs = torch.zeros(rows, choices, device=device) if choices > 1 else None
    kernels.sample(logits.to(device), vocab_size, sampling, tokens, probs)
    return tokens.cpu(), probs if probs is None else probs.cpu()


class AttentionLayerFixture:
    """Layer 1 of a cache that starts full of NaN, holding one sequence in scattered pages."""

    def __init__(self, kernels, quantized, heads=2, group=3, head_dim=64, window=None):
        self.kernels = kernels
        self.shape = (heads * (group + 2), head_dim)
        self.window = window
        self.width = heads * group * head_dim
        if quantized == "int8":
            self.cache = kernels.allocate_int8_kv_cache(2, 8, heads, head_dim)
        else:
            self.cache = kernels.allocate_kv_cache(2, 8, heads, head_dim, quantized)
        for store in (self.cache.keys, self.cache.values):
            store.fill_(0x7F if quantized else torch.nan)
        if quantized:
            self.cache.scales.fill_(torch.nan)
        angles_rad = torch.arange(len(PAGES) * PAGE_SIZE)[:, None] * 1e4 ** -(torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.cat([angles_rad.cos(), angles_rad.sin()], 1).to(kernels.device)
        zeros = torch.zeros(self.shape)
        zeros = zeros.to(kernels.device)
        self.transform = QKVTransform(zeros, None, zeros + 1, angles, zeros[:heads])

    def with_full_transform(self, eps=0.1, key_bias=0.0):
        """If the cache is FP8, the keys' bias is also their shared offset."""
        device = self.kernels.device
        (kv_heads, head_dim) = self.transform.key_offsets.shape
        biases, gains, offsets = (normal(*self.shape, seed=seed).to(device) / 4 for seed in (4, 5, 6))
        biases[-2 * kv_heads : -kv_heads, ::8] += key_bias
        self.transform = QKVTransform(biases, eps, gains + 1, self.transform.cos_sin_cache, offsets[:kv_heads])
        if self.cache.scales is not None:
            pages = self.kernels.allocate_kv_cache(1, len(PAGES), 1, head_dim, False).keys[0, :, 0]
            means = (biases * (gains + 1))[-2 * kv_heads : -kv_heads].clone()
            factors = torch.full((4 * PAGE_SIZE, self.width // head_dim, head_dim), torch.nan, device=device)
            shared_offset = SharedKeyOffset(means, pages.copy_(self.transform.cos_sin_cache.view(pages.shape)), factors)
            self.transform = replace(self.transform, shared_key_offset=shared_offset)
        return self

    def rows(self, count, seed=0):
        return normal(count, *self.shape, seed=seed)

    def slots(self, indices):
        return [PAGES[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]

    def attend(self, qkv, prefix_lens, tree_masks, padding=0):
        count = len(qkv)
        slots = self.slots(
            prefix_len + mask.bit_length() - 1 for prefix_len, mask in zip(prefix_lens, tree_masks, strict=True)
        )
        starts = [*range(0, count, MAX_SPAN_ROWS), *[count] * (1 + padding)]
        columns = ([*column, *[0] * padding] for column in (prefix_lens, tree_masks, slots))
        metadata = AttentionMetadata(*(ints(self.kernels, x) for x in (*columns, starts, [PAGES] * (len(starts) - 1))))
        qkv = torch.cat([qkv, self.rows(padding)]).to(self.kernels.device)
        out = torch.zeros(len(qkv), self.width, dtype=torch.bfloat16, device=self.kernels.device)
        self.kernels.rope_and_cache(qkv, self.transform, metadata, self.cache, 1)
        options = AttentionOptions(self.window, shared_key_offset=self.transform.shared_key_offset)
        self.kernels.attention(qkv, metadata, self.cache, 1, self.shape[1] ** -0.5, out, options)
        return out[:count].cpu()

    def extend(self, qkv, start=0):
        return self.attend(qkv, range(start, start + len(qkv)), [1] * len(qkv))

    def read(self, indices):
        return torch.stack(read_cache(self.cache, 1, ints(self.kernels, self.slots(indices)))).cpu()


# Node 0 is the root; 1 and 2 are its children, 3 and 4 are 2's, and 5 is 4's.
TREE = [0b1, 0b11, 0b101, 0b1101, 0b10101, 0b110101]
PATH = [0, 2, 4, 5]


class KernelChecks:
    prompt_rows = 2 * PAGE_SIZE - 3  # a tree after them straddles two pages

    def test_embedding_widens_the_rows_of_the_tokens(self, kernels):
        table = normal(50, 192).bfloat16()
        out = torch.zeros(3, 192, device=kernels.device)
        kernels.embed(table.to(kernels.device), ints(kernels, [49, 0, 7]), out)
        assert torch.equal(out.cpu(), table[[49, 0, 7]].float())

    @pytest.mark.parametrize("is_packed", [False, True])
    def test_embedding_multiplies_in_bf16_and_gives_zeros_past_the_table(self, kernels, is_packed):
        matrix = normal(192, 1088).bfloat16()
        table = kernels.as_table(kernels.pack_weight(matrix, None, False)) if is_packed else matrix.to(kernels.device)
        out = torch.ones(6, 1088, device=kernels.device)
        kernels.embed(table, ints(kernels, [191, 0, 33, 64, 192, 5000]), out, multiplier=1088**0.5)
        assert torch.equal(out[:4].cpu(), (matrix[[191, 0, 33, 64]] * 1088**0.5).float())
        assert not out[4:].any()

    @both_precisions
    @pytest.mark.parametrize(("mode", "width"), [("store", 576), ("gated", 576), ("add", 4160)])
    def test_linear_completes_an_rms_norm(self, kernels, quantized, mode, width):
        x = normal(5, width) * torch.logspace(-2, 3, 5)[:, None]
        matrix = normal(128, width, seed=1) * (4 * width) ** -0.5
        normed = run_norm(kernels, x)
        exact = torch.nn.functional.rms_norm(x, [width], normed.weight.cpu(), normed.eps)
        expected = run_linear(REFERENCE, exact, matrix, quantized, mode)
        torch.testing.assert_close(
            run_linear(kernels, normed, matrix, quantized, mode), expected, rtol=2**-6, atol=5e-3
        )

    def test_selected_rows_of_a_norm_keep_their_bits(self, kernels):
        x = normal(5, 576)
        assert same_norm(run_norm(kernels, x, row_indices=[4, 1]), run_norm(kernels, x[[4, 1]]))

    @both_precisions
    def test_linear_fills_a_norm_with_the_bits_of_a_pass_of_its_own(self, kernels, quantized):
        x = normal(14, 320).bfloat16()
        matrix = normal(192, 320, seed=1)
        norm = empty_norm(kernels, 14, 192)
        assert same_norm(run_norm(kernels, run_linear(kernels, x, matrix, quantized, "add", norm)), norm)

    def test_a_matrix_is_rounded_with_the_scales_that_spare_its_important_inputs(self, kernels):
        matrix = (normal(64, 128) * torch.logspace(-9, 9, 64)[:, None]).bfloat16()
        importance = torch.ones(128)
        matrix[5] = 0
        importance[[3, 77]] = 300
        out = torch.zeros(64, 128, dtype=torch.uint8, device=kernels.device), torch.zeros(64, device=kernels.device)
        kernels.quantize_weight(matrix, importance.to(kernels.device), *out)
        data, scales = (x.cpu() for x in out)
        assert torch.equal(data, fp8.encode(matrix.float(), scales))
        actual, best, plain = (
            ((fp8.dequantize(*x) - matrix).square() * importance).sum(1)
            for x in ((data, scales), fp8.quantize_with_scale_search(matrix, importance), fp8.quantize(matrix))
        )
        torch.testing.assert_close(actual, best, rtol=1e-3, atol=0)
        assert (actual / plain).nanmean() < 0.6

    def test_a_checkpoints_subnormals_count_as_themselves_or_as_zero(self, kernels):
        data = torch.arange(256, dtype=torch.uint8).view(64, 4).repeat(1, 16)
        data[data & 0x7F == 0x7F] = 0  # NaN
        out = torch.zeros(64, 64, device=kernels.device)
        exact = dequantize_weight(data, torch.ones(64))
        kernels.linear(torch.eye(64).bfloat16().to(out.device), kernels.pack_weight(data, torch.ones(64), False), out)
        assert any(torch.equal(out.cpu().T, x) for x in (exact, exact * (exact.abs() >= fp8.MIN_NORMAL)))

    @all_scalings
    @pytest.mark.parametrize("mode", ["store", "add", "gated"])
    def test_linear_matches_the_reference(self, kernels, quantized, mode):
        x = normal(7, 320).bfloat16()
        matrix = normal(384, 320, seed=1) * torch.logspace(-3, -1, 384)[:, None]
        expected = run_linear(REFERENCE, x, matrix, quantized, mode)
        tolerance = BF16 if mode == "gated" else {"rtol": 1e-4, "atol": 1e-4}
        torch.testing.assert_close(run_linear(kernels, x, matrix, quantized, mode), expected, **tolerance)

    @all_scalings
    def test_linear_gives_a_row_the_same_bits_among_any_others(self, kernels, quantized):
        x = normal(70, 576).bfloat16()
        matrix = normal(128, 576, seed=1)
        whole = run_linear(kernels, x, matrix, quantized, "store")
        for count in (1, 2, 3, 4, 5, 6, 7, 12, 13, 17, 33):
            assert torch.equal(run_linear(kernels, x[-count:], matrix, quantized, "store"), whole[-count:]), count

    @both_precisions
    def test_the_cache_holds_exactly_what_the_reference_writes(self, kernels, quantized):
        """Values are not rotated, so they leave no room for a difference in rounding; keys may move by one step."""
        actual, reference = (AttentionLayerFixture(k, quantized, head_dim=128) for k in (kernels, REFERENCE))
        qkv = actual.rows(5) * torch.logspace(-6, 4, 128)
        qkv[3] = 0
        for layer in (actual, reference):
            layer.extend(qkv, start=0)
        (keys, values) = actual.read(range(5))
        (expected_keys, expected_values) = reference.read(range(5))
        assert torch.equal(values, expected_values)
        assert torch.isclose(keys, expected_keys, rtol=1e-5, atol=0).float().mean() > 0.99

    @both_precisions
    @pytest.mark.parametrize(("heads", "group", "head_dim"), [(2, 3, 64), (1, 1, 128)])
    def test_attention_matches_the_reference_on_a_prompt_then_a_tree(self, kernels, quantized, heads, group, head_dim):
        def run(kernels):
            layer = AttentionLayerFixture(kernels, quantized, heads, group, head_dim)
            prompt = layer.extend(layer.rows(self.prompt_rows))
            return torch.cat([prompt, layer.attend(layer.rows(6, seed=1), [self.prompt_rows] * 6, TREE, padding=2)])

        torch.testing.assert_close(run(kernels), run(REFERENCE), rtol=2e-2, atol=2e-2)

    @both_precisions
    @pytest.mark.parametrize("length", [1, 61, 64])
    def test_a_path_through_a_tree_has_the_bits_of_plain_decoding_and_of_prefill(self, kernels, quantized, length):
        tree, plain, prefill = (AttentionLayerFixture(kernels, quantized) for _ in range(3))
        prompt = tree.rows(length)
        nodes = tree.rows(len(TREE), seed=1)
        expected = prefill.extend(torch.cat([prompt, nodes[PATH]]))[length:]
        plain.extend(prompt)
        tree.cache = copy.deepcopy(plain.cache)
        assert torch.equal(torch.cat([plain.extend(nodes[[n]], length + i) for i, n in enumerate(PATH)]), expected)
        assert torch.equal(tree.attend(nodes, [length] * len(TREE), TREE)[PATH], expected)

        sources, destinations = (tree.slots(length + n for n in path) for path in (PATH[1:], [1, 2, 3]))
        kernels.copy_slots(tree.cache, ints(kernels, sources), ints(kernels, destinations))
        assert torch.equal(tree.read(range(length + 4)), prefill.read(range(length + 4)))

    @pytest.mark.parametrize(("quantized", "head_dim", "window"), [(True, 128, None), (True, 64, 3), (False, 64, 40)])
    def test_a_full_qkv_transform_and_a_window_match_the_reference_and_keep_a_trees_bits(
        self, kernels, quantized, head_dim, window
    ):
        actual, reference = (
            AttentionLayerFixture(k, quantized, 2, 2, head_dim, window).with_full_transform()
            for k in (kernels, REFERENCE)
        )
        length = PAGE_SIZE + 3 if window == 3 else PAGE_SIZE - 3  # past a whole page, or across its edge
        prompt = actual.rows(length)
        nodes = actual.rows(len(TREE), seed=1)
        reference.extend(prompt)
        for store, written in zip(vars(actual.cache).values(), vars(reference.cache).values(), strict=True):
            if store is not None:
                store.copy_(written)
        tree, expected = (layer.attend(nodes, [length] * len(TREE), TREE) for layer in (actual, reference))
        torch.testing.assert_close(tree, expected, rtol=2e-2, atol=2e-2)
        assert torch.equal(actual.extend(nodes[PATH], length), tree[PATH])

    def test_a_shared_key_offset_keeps_a_large_bias_out_of_the_fp8_cache(self, kernels):
        exact, actual, plain = (
            AttentionLayerFixture(k, quantized, 1, 2).with_full_transform(eps=None, key_bias=20)
            for k, quantized in ((REFERENCE, False), (kernels, True), (REFERENCE, True))
        )
        plain.transform = replace(plain.transform, shared_key_offset=None)
        expected, *results = (layer.extend(layer.rows(20)).float() for layer in (exact, actual, plain))
        with_offset, without = ((result - expected).norm() / expected.norm() for result in results)
        assert with_offset < 0.6 * without, (with_offset, without)

    @pytest.mark.parametrize(("temperature", "top_p"), [(0.0, 1.0), (0.7, 1.0), (1.0, 0.6), (1.5, 1e-6)])
    def test_sampling_matches_the_reference_and_never_picks_padding(self, kernels, temperature, top_p):
        logits = normal(24, 1024) * 2
        logits[:, 1001:] = 50
        tokens, probs = run_sample(kernels, logits, temperature, top_p, 1001, choices=3)
        expected_tokens, expected_probs = run_sample(REFERENCE, logits, temperature, top_p, 1001, choices=3)
        assert torch.equal(tokens, expected_tokens)
        torch.testing.assert_close(probs, expected_probs, rtol=1e-3, atol=1e-6)
        alone, _ = run_sample(kernels, logits[5:6], temperature, top_p, 1001, positions=[5])
        assert alone[0, 0] == tokens[5, 0]

    def test_ties_go_to_the_lowest_id(self, kernels):
        logits = torch.zeros(1, 256)
        logits[0, [200, 37, 48]] = 3
        assert run_sample(kernels, logits, 0.0, 1.0, 256, choices=3)[0].tolist() == [[37, 48, 200]]

    def test_a_capture_replays_on_new_contents(self, kernels):
        table = normal(9, 64).bfloat16().to(kernels.device)
        tokens = ints(kernels, [1, 2])
        out = torch.zeros(2, 64, device=kernels.device)
        replay = kernels.capture(lambda: kernels.embed(table, tokens, out))
        tokens.copy_(ints(kernels, [8, 3]))
        replay()
        assert torch.equal(out, table[[8, 3]].float())
