"""Contexts long enough for several splits, and trees that straddle the edges between pages and splits."""

import random
from unittest import mock

import pytest
import torch

from attention_checks import AttentionVariantChecks
from kernel_checks import REFERENCE, both_precisions, ints, normal
from specfleet_kernels import fp8
from specfleet_kernels.gpu.attention import kv_splits, paged, work_list
from specfleet_kernels.gpu.attention.softmax import BLOCK_Q
from specfleet_kernels.interface import (
    KV_SCALE_BLOCK,
    PAGE_SIZE,
    AttentionMetadata,
    AttentionOptions,
    AttentionSinks,
    KVCache,
)
from specfleet_kernels.math_utils import cdiv

CHUNK_TOKENS = kv_splits.CHUNK_PAGES.value * PAGE_SIZE
ROUND_TOKENS = kv_splits.MAX_KV_SPLITS.value * CHUNK_TOKENS  # a chunk for every split


class TestVariants(AttentionVariantChecks):
    pass


class RandomContext:
    """A sequence of random keys and values in shuffled pages. Slots past its end hold NaN."""

    def __init__(self, length, quantized, heads, group, head_dim):
        pages = cdiv(length, PAGE_SIZE)
        self.table = random.Random(0).sample(range(pages), pages)
        self.shape = (heads * (group + 2), head_dim)
        self.width = heads * group * head_dim
        data = (
            normal(2, 1, pages, heads, PAGE_SIZE, head_dim)
            * normal(2, 1, pages, heads, PAGE_SIZE, 1, seed=1).mul(0.3).exp()
        )
        data[:, :, self.table[-1], :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
        if quantized:
            data, scales = fp8.quantize(data.unflatten(-1, (-1, KV_SCALE_BLOCK)))
            self.cache = KVCache(*data.flatten(-2), scales.permute(1, 2, 3, 0, 5, 4).contiguous())
        else:
            self.cache = KVCache(*data.bfloat16(), None)

    def slots(self, indices):
        return ints(REFERENCE, [self.table[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices])

    def attend(self, kernels, qkv, prefix_lens, tree_masks, starts=None, **options):
        starts = starts or [0, len(qkv)]
        tables = [[*self.table, 2**30]] * (len(starts) - 1)  # an entry past the end must never be followed
        batch = AttentionMetadata(
            *(ints(kernels, column) for column in (prefix_lens, tree_masks, [0] * len(qkv), starts, tables))
        )
        cache = KVCache(*(x if x is None else x.to(kernels.device) for x in vars(self.cache).values()))
        out = torch.full((len(qkv), self.width), torch.nan, dtype=torch.bfloat16, device=kernels.device)
        kernels.attention(
            qkv.to(kernels.device), batch, cache, 0, 2 * self.shape[1] ** -0.5, out, AttentionOptions(**options)
        )
        return out.cpu()

    def attend_as_committed(self, kernels, query, prefix_len, mask):
        """The result for one node, once its ancestors have been moved into place."""
        path = [prefix_len + bit for bit in range(31) if mask >> bit & 1]
        before = self.cache
        self.cache = KVCache(*(x if x is None else x.clone() for x in vars(before).values()))
        REFERENCE.copy_slots(self.cache, self.slots(path), self.slots(range(prefix_len, prefix_len + len(path))))
        result = self.attend(kernels, query[None], [prefix_len + len(path) - 1], [1])[0]
        self.cache = before
        return result


def num_merged_tiles(kernels):
    """How many tiles of the last call had a program for each of their splits."""
    return int(kernels.paged_attention.work_lists[0].counts[work_list.NUM_MERGES.value])


def leave_room_for_partials(kernels, monkeypatch, num_partials, context):
    """With room for at most one partial result a row, a single program takes every split."""
    head_dim = context.shape[1]
    value_dim = paged.choose_value_dim(kernels.launcher.arch, head_dim)
    num_floats = (paged.MAX_PROGRAMS * BLOCK_Q.value + num_partials * context.width // value_dim) * (value_dim + 2)
    monkeypatch.setattr(kernels.launcher, "scratch", kernels.launcher.scratch[:num_floats].fill_(torch.nan))


def random_tree(nodes, seed):
    rng = random.Random(seed)
    tree_masks = [1]
    for node in range(1, nodes):
        tree_masks.append(rng.choice(tree_masks[-3:]) | 1 << node)
    return tree_masks


@pytest.mark.parametrize(
    ("prefix_len", "nodes", "quantized", "heads", "group", "head_dim"),
    [
        (CHUNK_TOKENS - 3, 16, True, 1, 5, 64),
        (CHUNK_TOKENS - 9, 31, False, 1, 2, 64),
        (CHUNK_TOKENS + PAGE_SIZE - 2, 7, True, 2, 3, 128),
        pytest.param(CHUNK_TOKENS - 1, 7, True, 1, 3, 256, marks=pytest.mark.slow),
        pytest.param(ROUND_TOKENS - 2, 6, True, 1, 3, 64, marks=pytest.mark.slow),
    ],
)
def test_a_tree_has_the_same_bits_with_splits_in_parallel_or_in_turn_and_once_committed(
    kernels, monkeypatch, prefix_len, nodes, quantized, heads, group, head_dim
):
    context = RandomContext(prefix_len + nodes, quantized, heads, group, head_dim)
    tree_masks = random_tree(nodes, seed=nodes)[-16:]
    tree = (
        normal(len(tree_masks), *context.shape, seed=2).bfloat16().float(),
        [prefix_len] * len(tree_masks),
        tree_masks,
    )
    parallel = context.attend(kernels, *tree)
    assert num_merged_tiles(kernels) == cdiv(len(tree_masks) * group, BLOCK_Q.value)
    torch.testing.assert_close(parallel, context.attend(REFERENCE, *tree), rtol=2**-6, atol=2**-7)
    for row in (-1, -2):
        assert tree_masks[row] & (tree_masks[row] + 1), "the node must have skipped a sibling"
        assert torch.equal(
            context.attend_as_committed(kernels, tree[0][row], prefix_len, tree_masks[row]), parallel[row]
        )
    leave_room_for_partials(kernels, monkeypatch, len(tree_masks), context)
    assert torch.equal(context.attend(kernels, *tree), parallel)
    assert num_merged_tiles(kernels) == 0


@both_precisions
def test_a_query_has_the_same_bits_at_every_place_in_a_tile(kernels, quantized):
    """Sixteen rows of five heads fill one tile and start a second."""
    num_rows, group, head_dim = 16, 5, 128
    context = RandomContext(PAGE_SIZE + 9, quantized, 1, group, head_dim)
    qkv = normal(head_dim, seed=2).expand(num_rows, *context.shape).contiguous()
    heads = context.attend(kernels, qkv, [PAGE_SIZE + 8] * num_rows, [1] * num_rows).view(-1, head_dim)
    assert heads.isfinite().all()
    assert (heads == heads[0]).all()


@both_precisions
def test_a_page_gives_the_same_bits_whether_it_is_prefetched_or_gathered(kernels, quantized):
    """A span gathers its last pages from where its shortest row ends, so that depends on how a prompt is cut."""
    positions = list(range(2 * PAGE_SIZE - 3, 2 * PAGE_SIZE + 3))
    context = RandomContext(positions[-1] + 1, quantized, 1, 2, 128)
    qkv = normal(len(positions), *context.shape, seed=2)
    chunk = (qkv, positions, [1] * len(positions))
    assert torch.equal(context.attend(kernels, *chunk, starts=[0, 2, 3, 6]), context.attend(kernels, *chunk))


@pytest.mark.parametrize(("query_size", "value_size"), [(2.0**30, 2.0**30), (2.0**-30, 2.0**-30), (0.0, 1.0)])
def test_queries_and_values_far_outside_the_range_of_float16_keep_their_precision(kernels, query_size, value_size):
    context = RandomContext(PAGE_SIZE + 9, True, 1, 2, 128)
    key_scales, value_scales = context.cache.scales.unbind(3)
    key_scales /= query_size or 1.0
    value_scales *= value_size
    row = (normal(1, *context.shape, seed=2) * query_size, [PAGE_SIZE + 8], [1])
    actual, expected = (context.attend(backend, *row).float() / value_size for backend in (kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-8)


def test_a_later_tokens_huge_value_leaves_a_row_its_bits(kernels):
    """The probabilities are scaled for float16 by the values that a row sees, and not by all those in the page."""
    context = RandomContext(10, True, 1, 2, 64)
    chunk = (normal(2, *context.shape, seed=2), [8, 9], [1, 1])
    before = context.attend(kernels, *chunk)
    context.cache.scales[..., 1, :, 9] *= 1e9
    after = context.attend(kernels, *chunk)
    assert torch.equal(after[0], before[0])
    torch.testing.assert_close(after[1], context.attend(REFERENCE, *chunk)[1], rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize(
    ("length", "heads", "head_dim"), [(CHUNK_TOKENS + 3, 2, 256), (ROUND_TOKENS + 3, 1, 64)], ids=["wide", "wrapping"]
)
def test_a_window_over_two_splits_has_the_same_bits_with_them_in_parallel_or_in_turn(
    each_arch, monkeypatch, length, heads, head_dim
):
    kernels = each_arch
    window = 9
    context = RandomContext(length, True, heads, 2, head_dim)
    rows = (normal(2, *context.shape, seed=2), [length - 2, length - 1], [1, 1])
    parallel = context.attend(kernels, *rows, window=window)
    assert num_merged_tiles(kernels) == 1
    torch.testing.assert_close(parallel, context.attend(REFERENCE, *rows, window=window), rtol=2**-6, atol=2**-7)

    leave_room_for_partials(kernels, monkeypatch, 2, context)
    assert torch.equal(context.attend(kernels, *rows, window=window), parallel)
    assert num_merged_tiles(kernels) == 0


def test_sinks_gates_and_chunks_have_the_same_bits_with_splits_in_parallel_or_in_turn(kernels, monkeypatch):
    length = CHUNK_TOKENS + 3
    context = RandomContext(length, True, 2, 2, 128)
    rows = (normal(2, *context.shape, seed=2), [length - 2, length - 1], [1, 1])

    def attend(backend):
        sinks = AttentionSinks(normal(4, seed=3).to(backend.device) + 3, normal(2, 4, seed=4).to(backend.device))
        return context.attend(backend, *rows, window=100, is_chunked=True, sinks=sinks, has_gates=True)

    parallel = attend(kernels)
    assert num_merged_tiles(kernels) == 1
    torch.testing.assert_close(parallel, attend(REFERENCE), rtol=2**-6, atol=2**-8)
    assert not kernels.launcher.counters.any()
    assert kernels.paged_attention.work_lists[0].counts[work_list.NUM_TAKEN.value] == 0

    leave_room_for_partials(kernels, monkeypatch, 2, context)
    assert torch.equal(attend(kernels), parallel)
    assert num_merged_tiles(kernels) == 0


def test_a_graph_lists_its_work_once_for_each_pass_and_window_and_anew_at_each_replay(kernels, monkeypatch):
    context = RandomContext(PAGE_SIZE + 9, True, 1, 2, 64)
    cache = KVCache(*(x.to(kernels.device).expand(4, *x.shape[1:]) for x in vars(context.cache).values()))
    qkv = normal(1, *context.shape, seed=2).to(kernels.device)
    metadata = AttentionMetadata(*(ints(kernels, column) for column in ([3], [1], [0], [0, 1], [context.table])))
    layers_and_windows = [(0, None), (1, 5), (2, None), (3, 5), (0, 5)]  # The last layer starts a second pass.
    outs = qkv.new_zeros(len(layers_and_windows), 1, context.width, dtype=torch.bfloat16)
    build = mock.create_autospec(work_list.WorkList.build, side_effect=work_list.WorkList.build)
    monkeypatch.setattr(work_list.WorkList, "build", build)

    def launch():
        build.reset_mock()
        for out, (layer, window) in zip(outs, layers_and_windows, strict=True):
            kernels.attention(qkv, metadata, cache, layer, 2 * 64**-0.5, out, AttentionOptions(window))

    replay = kernels.capture(launch)
    replay()
    metadata.prefix_lens.fill_(PAGE_SIZE + 8)
    replay()
    assert build.call_count == 3
    for out, (_, window) in zip(outs, layers_and_windows, strict=True):
        assert torch.equal(out.cpu(), context.attend(kernels, qkv, [PAGE_SIZE + 8], [1], window=window))


@pytest.mark.parametrize("window", [2, PAGE_SIZE + 5])
def test_a_window_skips_the_pages_and_splits_behind_it(kernels, window):
    prefix_len = 2 * CHUNK_TOKENS - 2
    tree_masks = random_tree(6, seed=6)
    context = RandomContext(prefix_len + 6, True, 1, 2, 64)
    tree = normal(6, *context.shape, seed=2).bfloat16().float(), [prefix_len] * 6, tree_masks
    expected = context.attend(REFERENCE, *tree, window=window)
    context.cache.scales[:, context.table[: (prefix_len - window) // PAGE_SIZE]] = torch.nan
    torch.testing.assert_close(context.attend(kernels, *tree, window=window), expected, rtol=2**-6, atol=2**-7)


def test_more_rows_than_the_work_list_holds_are_refused(kernels, monkeypatch):
    context = RandomContext(2, True, 1, 1, 64)
    monkeypatch.setattr(paged, "MAX_ITEMS", 1)
    with pytest.raises(ValueError, match="the attention of 2 rows, but only that of 1"):
        context.attend(kernels, normal(2, *context.shape), [0, 1], [1, 1])


def test_ragged_spans_and_padding_leave_each_row_its_own_bits(each_arch):
    context = RandomContext(CHUNK_TOKENS + 20, True, 2, 2, 64)
    prefix_lens = [0, *range(CHUNK_TOKENS - 2, CHUNK_TOKENS + 2), 70, 71, 71, 71, 0]
    tree_masks = [1, 1, 1, 1, 1, 1, 0b1, 0b11, 0b101, 0]
    qkv = normal(len(prefix_lens), *context.shape, seed=2)
    qkv[-1] = torch.nan
    together = context.attend(each_arch, qkv, prefix_lens, tree_masks, starts=[0, 1, 5, 9, 9])
    for row in (0, 1, 4, 5, 8):
        assert torch.equal(
            context.attend(each_arch, qkv[[row]], [prefix_lens[row]], [tree_masks[row]])[0], together[row]
        ), row
