"""Attention's grid and work list for batches of Llama-3.1-8B's shape. Only the kernel that builds the list runs."""

import itertools
from typing import NamedTuple

import pytest
import torch

from budgets import assert_within_budget
from kernel_checks import ints
from specfleet_kernels.gpu.attention import kv_splits, paged, work_list
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE, AttentionMetadata, AttentionOptions
from specfleet_kernels.math_utils import cdiv

NUM_KV_HEADS = 8
GROUP_SIZE = 4
HEAD_DIM = 128
PARTIAL_BYTES = NUM_KV_HEADS * GROUP_SIZE * (HEAD_DIM + 2) * 4  # of one row
MAX_NUM_PAGES = 2048
MAX_KV_SPLITS = kv_splits.MAX_KV_SPLITS.value


def decodes(num_streams, length, num_nodes=1):
    """Each span is a list of its rows' prefix lengths and masks."""
    return [[(length, 1 | 1 << node) for node in range(num_nodes)]] * num_streams


def prompt(start, num_rows):
    starts = range(start, start + num_rows, MAX_SPAN_ROWS)
    return [[(position, 1) for position in range(first, first + MAX_SPAN_ROWS)] for first in starts]


class Work(NamedTuple):
    num_programs: int
    items: list  # the words of each
    num_merged_tiles: int

    @property
    def num_empty_programs(self):
        """However the tasks are dealt, no more than this many programs need find none."""
        return max(self.num_programs - len(self.items) * NUM_KV_HEADS, 0)


def field(item, word):
    return item[word.value]


def num_item_splits(item):
    return field(item, work_list.END_SPLIT) - field(item, work_list.FIRST_SPLIT)


@pytest.fixture
def list_work(kernels, monkeypatch):
    run_kernel = kernels.launcher.run_kernel
    grids = {}

    def run_only_the_list(kernel, grid, args, options):
        grids[kernel] = grid
        if kernel is work_list._work_list_kernel:
            run_kernel(kernel, grid, args, options)

    monkeypatch.setattr(kernels.launcher, "run_kernel", run_only_the_list)
    monkeypatch.setattr(paged, "MAX_PROGRAMS", paged.NUM_RESIDENT_PROGRAMS)

    def list_work(spans, window=None):
        """The batch is padded as the engine would pad it."""
        rows = [row for span in spans for row in span]
        rows += [(0, 0)] * (kernels.padded_size(len(rows)) - len(rows))
        spans = spans + [[]] * (kernels.padded_size(len(spans)) - len(spans))
        prefix_lens, tree_masks = (ints(kernels, column) for column in zip(*rows, strict=True))
        starts = ints(kernels, [0, *itertools.accumulate(map(len, spans))])
        page_tables = starts.new_empty(len(spans), MAX_NUM_PAGES)
        max_query_len = MAX_SPAN_ROWS if max(map(len, spans)) > 1 else 1
        metadata = AttentionMetadata(prefix_lens, tree_masks, prefix_lens, starts, page_tables, max_query_len)

        cache = kernels.allocate_kv_cache(1, 1, NUM_KV_HEADS, HEAD_DIM, fp8=True)
        qkv = torch.empty(len(rows), NUM_KV_HEADS * (GROUP_SIZE + 2), HEAD_DIM, device=kernels.device)
        out = qkv.new_empty(len(rows), NUM_KV_HEADS * GROUP_SIZE * HEAD_DIM, dtype=torch.bfloat16)
        kernels.attention(qkv, metadata, cache, 0, 1.0, out, AttentionOptions(window))

        listed = kernels.paged_attention.work_lists[0]
        num_items, num_merged_tiles, _ = listed.counts.tolist()
        (num_programs,) = grids[paged._paged_attention_kernel]
        return Work(num_programs, listed.items[:num_items].tolist(), num_merged_tiles)

    return list_work


@pytest.mark.parametrize(
    ("spans", "max_programs", "max_empty_programs", "max_partial_kib"),
    [
        pytest.param(decodes(128, 4000), 264, 0, 16640, id="128 plain streams"),
        pytest.param(decodes(127, 4000) + decodes(1, 4000, num_nodes=2), 264, 0, 16770, id="and one draft node"),
        pytest.param(decodes(64, 2000, num_nodes=6), 264, 0, 24960, id="64 trees"),
        pytest.param(decodes(512, 2000), 264, 0, 24960, id="512 plain streams"),
        pytest.param(prompt(0, 2048), 264, 0, 49920, id="a prompt"),
        pytest.param(decodes(1, 32000) + prompt(0, 512), 264, 0, 520, id="a long decode beside a prompt"),
        pytest.param(decodes(1, 1000), 256, 240, 32, id="one stream"),
    ],
)
def test_programs_and_partial_results_stay_within_their_budgets(
    list_work, spans, max_programs, max_empty_programs, max_partial_kib
):
    work = list_work(spans)
    assert_within_budget("The number of programs", work.num_programs, max_programs)
    assert_within_budget("The number of empty programs", work.num_empty_programs, max_empty_programs)

    # A program that takes all the splits stores a partial result after each but the last.
    num_partials = 0
    for item in work.items:
        num_span_splits = min(cdiv(field(item, work_list.END_PAGE), kv_splits.CHUNK_PAGES.value), MAX_KV_SPLITS)
        takes_all = num_item_splits(item) == num_span_splits
        num_partials += field(item, work_list.NUM_ROWS) * (num_span_splits - 1 if takes_all else 1)
    assert_within_budget("The KiB of partial results", num_partials * PARTIAL_BYTES // 1024, max_partial_kib)


@pytest.mark.parametrize("prompt_start", [0, 100_000])
@pytest.mark.parametrize("decode_is_first", [True, False])
def test_a_long_decode_is_split_across_programs_beside_any_prompt(list_work, prompt_start, decode_is_first):
    decode = decodes(1, 120_000)
    chunk = prompt(prompt_start, 512)
    work = list_work(decode + chunk if decode_is_first else chunk + decode)
    decode_items = [item for item in work.items if field(item, work_list.NUM_ROWS) == 1]
    assert [num_item_splits(item) for item in decode_items] == [1] * MAX_KV_SPLITS


def test_partial_results_never_overlap_nor_outgrow_scratch_memory(kernels, list_work, monkeypatch):
    max_partials = 2500
    num_floats = paged.MAX_PROGRAMS * work_list.BLOCK_Q.value * (HEAD_DIM + 2) + max_partials * PARTIAL_BYTES // 4
    monkeypatch.setattr(kernels.launcher, "scratch", kernels.launcher.scratch[:num_floats])
    monkeypatch.setattr(paged, "NUM_RESIDENT_PROGRAMS", 2**20)  # With so many, every span wants to be split.
    monkeypatch.setattr(kernels.launcher, "counters", kernels.launcher.counters[:1].expand(2**22))
    spans = decodes(150, 1500, num_nodes=3) + prompt(20_000, 128) + decodes(2, 9000)
    work = list_work(spans)
    assert work.num_merged_tiles == 150 + 2  # There is no room for the prompt's.

    used = []
    split_items = [item for item in work.items if field(item, work_list.MERGE) >= 0]
    for item in split_items:  # Each span is one tile, so each item has a partial result for each row.
        num_rows = field(item, work_list.NUM_ROWS)
        first = field(item, work_list.FIRST_PARTIAL) + field(item, work_list.FIRST_SPLIT) * num_rows
        used += range(first, first + num_rows)
    assert sorted(used) == list(range(len(used)))
    assert len(used) <= max_partials
    assert {field(item, work_list.SPAN) for item in work.items} == set(range(len(spans)))


def test_a_window_lists_no_split_behind_it(list_work):
    window = 4096
    work = list_work(decodes(1, 100_000), window)
    assert len(work.items) == window // (kv_splits.CHUNK_PAGES.value * PAGE_SIZE) + 1
