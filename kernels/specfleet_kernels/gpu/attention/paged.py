"""Paged attention over prompts, plain decoding and draft trees, with one shape of tile for all three.

The grid is persistent: a few programs for each multiprocessor take the items of a `WorkList` in turn, each for one KV
head, until none is left. No program waits for another, and no result depends on which program made it. A head that is
too wide for the registers is cut into parts, which each compute all the scores and some of the output's columns.

Latent attention is the same kernel with one KV head, whose values are its keys. Its rotary keys add a BF16 product to
the scores, as a shared key offset's cosines and sines do.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.attention import softmax
from specfleet_kernels.gpu.attention.context import attend_to_split
from specfleet_kernels.gpu.attention.kv_splits import CHUNK_PAGES, MAX_KV_SPLITS, nth_used_split
from specfleet_kernels.gpu.attention.merge import finish_split, merge_if_last
from specfleet_kernels.gpu.attention.pages import BLOCK_D
from specfleet_kernels.gpu.attention.softmax import BLOCK_Q
from specfleet_kernels.gpu.attention.work_list import (
    END_PAGE,
    END_SPLIT,
    FIRST_PAGE,
    FIRST_SPLIT,
    ITEM_WORDS,
    MAX_ITEMS,
    MERGE,
    NUM_ITEMS,
    NUM_TAKEN,
    WorkList,
    WorkListShape,
    locate_queries,
    tile_queries,
)
from specfleet_kernels.gpu.launcher import NUM_SMS, TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_kernels.gpu.toolchain import HOPPER
from specfleet_kernels.interface import (
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    KVCache,
    ScratchMemoryError,
)
from specfleet_kernels.latent import LatentCache, LatentQueries

# By head_dim, the columns of output that a program's registers hold.
VALUE_DIMS = {64: 64, 128: 128, 256: 64, 512: 64}
HOPPER_VALUE_DIMS = {64: 64, 128: 128, 256: 128, 512: 128}
NUM_RESIDENT_PROGRAMS = 2 * NUM_SMS  # Two programs with the most registers fit on a multiprocessor.
# The interpreter runs programs one after another, so its first takes all the work.
MAX_PROGRAMS = 2 if INTERPRETED else NUM_RESIDENT_PROGRAMS
# How many pages are prefetched, by the most bytes that a program reads for each token. More would overflow Ada's shared
# memory, or leave room for only one program on Hopper.
PAGES_IN_FLIGHT_BY_TOKEN_BYTES = {128: 3, 256: 2, 768: 1}
# These have 99 KiB of shared memory for a program, most of which a tile of wider queries takes.
SMALL_MEMORY_ARCHITECTURES = (86, 89, 120, 121)
MAX_PREFETCHED_HEAD_DIM_IN_SMALL_MEMORY = 256
NUM_WORK_LISTS = 2  # Many models alternate between layers with a window and layers without.


class _Listed(NamedTuple):
    """A work list that an earlier layer of this pass built."""

    work_list: WorkList
    inputs: tuple[Tensor, ...]
    shape: WorkListShape


class _RotaryPart(NamedTuple):
    """The part of latent attention's queries and keys that is not in the latents."""

    queries: Tensor  # [num_tokens, num_heads, BLOCK_D]
    keys: Tensor  # [num_pages, PAGE_SIZE, BLOCK_D]


class PagedAttention:
    """Launches attention, after building its work list unless an earlier layer has left the same one."""

    def __init__(self, launcher: TritonLauncher, device: torch.device) -> None:
        self._launcher = launcher
        self.work_lists = [WorkList(device) for _ in range(NUM_WORK_LISTS)]
        self._shares_work_lists = False
        self._listed: list[_Listed] = []
        self._layers_of_pass: set[tuple[int, ...]] = set()

    @contextmanager
    def sharing_work_list(self) -> Iterator[None]:
        """For the launches of one graph, in which the metadata cannot change from one layer to the next."""
        self._start_pass()
        self._shares_work_lists = True
        try:
            yield
        finally:
            self._shares_work_lists = False

    def latent(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        as_one_head = KVCache(cache.latents[:, :, None], cache.latents[:, :, None], cache.scales)
        rotary = _RotaryPart(queries.rotary, cache.rotary_keys[layer])
        self(queries.absorbed, metadata, as_one_head, layer, scale, out.flatten(1), rotary=rotary)

    def __call__(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
        rotary: _RotaryPart | None = None,
    ) -> None:
        launcher = self._launcher
        shared_key_offset = options.shared_key_offset
        num_tokens, heads_per_row, head_dim = qkv.shape
        num_heads = out.shape[1] // head_dim
        num_kv_heads = cache.keys.shape[2]
        group_size = num_heads // num_kv_heads
        value_dim = choose_value_dim(launcher.arch, head_dim)
        num_parts = num_kv_heads * head_dim // value_dim  # of all the KV heads together

        max_partials = self._max_partials(num_tokens, group_size, num_parts, value_dim)
        programs_per_head = triton.cdiv(NUM_RESIDENT_PROGRAMS, num_parts)
        # A tile that is split has over a quarter of a program's share of the pass, and each of its parts a counter.
        assert 4 * (programs_per_head * num_parts) <= len(launcher.counters)
        shape = WorkListShape(group_size, options.window, options.is_chunked, programs_per_head, max_partials)
        work_list = self._list_work(metadata, shape, cache, layer)

        token_bytes = (head_dim + value_dim) * cache.keys.element_size()
        if shared_key_offset is not None:
            token_bytes += head_dim * shared_key_offset.paged_cos_sin.element_size()
        if rotary is not None:
            token_bytes += rotary.keys.shape[-1] * rotary.keys.element_size()
        key_cache, value_cache, kv_scales = cache.layer_tensors(layer)
        launcher(
            _paged_attention_kernel,
            (min(_max_items(metadata, group_size) * num_parts, MAX_PROGRAMS),),
            counts=work_list.counts,
            items=work_list.items,
            counters=launcher.counters,
            qkv=qkv,
            prefix_lens=metadata.prefix_lens,
            tree_masks=metadata.tree_masks,
            page_tables=metadata.page_tables,
            key_cache=key_cache,
            value_cache=value_cache,
            kv_scales=kv_scales,
            page_stride=key_cache.stride(0),
            scales_page_stride=None if kv_scales is None else kv_scales.stride(0),
            paged_cos_sin=None if shared_key_offset is None else shared_key_offset.paged_cos_sin,
            query_factors=None if shared_key_offset is None else shared_key_offset.query_factors,
            rotary_queries=None if rotary is None else rotary.queries,
            rotary_keys=None if rotary is None else rotary.keys,
            rotary_page_stride=None if rotary is None else rotary.keys.stride(0),
            gates=qkv[:, -num_heads:] if options.has_gates else None,
            sink_logits=None if options.sinks is None else options.sinks.logits,
            score_shifts=None if options.sinks is None else options.sinks.score_shifts,
            partial_acc=launcher.scratch,
            partial_stats=launcher.scratch[MAX_PROGRAMS * BLOCK_Q.value * value_dim + max_partials * out.shape[1] :],
            out=out,
            window=options.window,
            scale_log2=scale * math.log2(math.e),
            heads_per_row=heads_per_row,
            num_kv_heads=num_kv_heads,
            group_size=group_size,
            max_num_pages=metadata.page_tables.shape[1],
            IS_CHUNKED=options.is_chunked,
            HEAD_DIM=head_dim,
            VALUE_DIM=value_dim,
            NUM_STAGES=_choose_num_stages(launcher.arch, head_dim, token_bytes),
            num_stages=1,
            maxnreg=255,  # Otherwise ptxas may spill, to fit another program in.
        )

    def _max_partials(self, num_tokens: int, group_size: int, num_parts: int, value_dim: int) -> int:
        """The room for split spans' results, in whole rows. Each of those adds at most one row's worth of items."""
        max_num_tokens = MAX_ITEMS // triton.cdiv(group_size, BLOCK_Q.value)
        if num_tokens > max_num_tokens:
            raise ScratchMemoryError(f"the attention of {num_tokens} rows, but only that of {max_num_tokens}")
        num_free = len(self._launcher.scratch) // (value_dim + 2) - MAX_PROGRAMS * BLOCK_Q.value
        return min(num_free // (group_size * num_parts), max_num_tokens - num_tokens)

    def _start_pass(self) -> None:
        self._listed.clear()
        self._layers_of_pass.clear()

    def _list_work(self, metadata: AttentionMetadata, shape: WorkListShape, cache: KVCache, layer: int) -> WorkList:
        # A graph may hold several passes, with new contents in the same metadata. A layer that comes again starts one.
        layer_id = (cache.keys.data_ptr(), metadata.page_tables.data_ptr(), layer)
        if not self._shares_work_lists or layer_id in self._layers_of_pass:
            self._start_pass()
        self._layers_of_pass.add(layer_id)

        inputs = (metadata.prefix_lens, metadata.tree_masks, metadata.query_start_loc)
        for listed in self._listed:
            if listed.shape == shape and all(map(operator.is_, listed.inputs, inputs)):
                return listed.work_list

        is_full = len(self._listed) == len(self.work_lists)
        work_list = self._listed.pop(0).work_list if is_full else self.work_lists[len(self._listed)]
        work_list.build(self._launcher, metadata, shape)
        self._listed.append(_Listed(work_list, inputs, shape))
        return work_list


def choose_value_dim(arch: int, head_dim: int) -> int:
    return HOPPER_VALUE_DIMS[head_dim] if arch == HOPPER else VALUE_DIMS[head_dim]


def _choose_num_stages(arch: int, head_dim: int, token_bytes: int) -> int:
    """A page's id is read before the page, so 2n + 1 stages keep n pages in flight."""
    if head_dim > MAX_PREFETCHED_HEAD_DIM_IN_SMALL_MEMORY and arch in SMALL_MEMORY_ARCHITECTURES:
        return 1
    fitting = [num_pages for max_bytes, num_pages in PAGES_IN_FLIGHT_BY_TOKEN_BYTES.items() if token_bytes <= max_bytes]
    return 2 * max(fitting, default=0) + 1


def _max_items(metadata: AttentionMetadata, group_size: int) -> int:
    """The most that the work list can hold for a batch of this size."""
    num_spans, max_num_pages = metadata.page_tables.shape
    max_span_rows = min(len(metadata.prefix_lens), metadata.max_query_len)
    max_splits = min(triton.cdiv(max_num_pages, CHUNK_PAGES.value), MAX_KV_SPLITS.value)
    return num_spans * triton.cdiv(max_span_rows * group_size, BLOCK_Q.value) * max_splits


@triton.jit(
    do_not_specialize=[
        "prefix_lens",
        "tree_masks",
        "page_tables",
        "window",
        "heads_per_row",
        "num_kv_heads",
        "group_size",
        "max_num_pages",
    ]
)
def _paged_attention_kernel(
    counts: tl.tensor,
    items: tl.tensor,
    counters: tl.tensor,  # how many of its splits are done, for each part of each tile that is merged
    qkv: tl.tensor,  # [num_tokens, heads_per_row, HEAD_DIM]
    prefix_lens: tl.tensor,
    tree_masks: tl.tensor,
    page_tables: tl.tensor,  # [num_spans, max_num_pages]
    key_cache: tl.tensor,  # [num_pages, num_kv_heads, PAGE_SIZE, HEAD_DIM]
    value_cache: tl.tensor,
    kv_scales: tl.tensor,  # None for a BF16 cache
    page_stride: tl.tensor,
    scales_page_stride: tl.tensor,
    paged_cos_sin: tl.tensor,  # None without a `SharedKeyOffset`
    query_factors: tl.tensor,
    rotary_queries: tl.tensor,  # These three are None except in latent attention.
    rotary_keys: tl.tensor,
    rotary_page_stride: tl.tensor,
    gates: tl.tensor,  # their part of `qkv`, or None
    sink_logits: tl.tensor,  # None without `AttentionSinks`
    score_shifts: tl.tensor,
    partial_acc: tl.tensor,  # [any, VALUE_DIM]
    partial_stats: tl.tensor,  # [any, 2]: the shift and the sum of exponentials
    out: tl.tensor,  # [num_tokens, num_heads, HEAD_DIM]
    window: tl.tensor,  # None for full attention
    scale_log2: tl.tensor,
    heads_per_row: tl.tensor,
    num_kv_heads: tl.tensor,
    group_size: tl.tensor,  # query heads for each KV head
    max_num_pages: tl.tensor,
    IS_CHUNKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    parts_per_head: tl.constexpr = HEAD_DIM // VALUE_DIM
    num_parts = num_kv_heads * parts_per_head
    num_heads = num_kv_heads * group_size
    scratch = (partial_acc, partial_stats)
    output = (out, gates, sink_logits, score_shifts, scale_log2, heads_per_row)

    # A task is an item for one part of one KV head. Anything hoisted out of these loops would hold registers.
    task = tl.atomic_add(counts + NUM_TAKEN, 1, sem="relaxed")
    while tl.condition(task < tl.load(counts + NUM_ITEMS) * num_parts, disable_licm=True):
        item = items + task // num_parts * ITEM_WORDS
        part = task % num_parts
        kv_head = part // parts_per_head
        part_in_head = part % parts_per_head

        row, head_in_group, query_mask = locate_queries(item, tile_queries(item), group_size)
        head = kv_head * group_size + head_in_group
        query_pointers = qkv + (row.to(tl.int64) * heads_per_row + head) * HEAD_DIM
        factor_pointers = None if query_factors is None else query_factors + (row * num_heads + head) * HEAD_DIM
        if rotary_queries is not None:
            factor_pointers = rotary_queries + (row * num_heads + head) * BLOCK_D
        factor_dim: tl.constexpr = HEAD_DIM if rotary_queries is None else BLOCK_D
        queries = softmax.load_queries(
            query_pointers, factor_pointers, query_mask, scale_log2, HEAD_DIM, factor_dim, IS_FP8=kv_scales is not None
        )

        n = tl.load(item + FIRST_SPLIT)
        while tl.condition(n < tl.load(item + END_SPLIT), disable_licm=True):
            partial = attend_to_split(
                split=nth_used_split(n, tl.load(item + FIRST_PAGE), tl.load(item + END_PAGE)),
                tile=(item, group_size, prefix_lens, tree_masks),
                queries=queries,
                cache=(
                    key_cache,
                    value_cache,
                    kv_scales,
                    paged_cos_sin,
                    page_stride,
                    scales_page_stride,
                    rotary_keys,
                    rotary_page_stride,
                ),
                location=(page_tables, max_num_pages, kv_head, part_in_head * (VALUE_DIM // BLOCK_D)),
                window=window,
                IS_CHUNKED=IS_CHUNKED,
                HEAD_DIM=HEAD_DIM,
                VALUE_DIM=VALUE_DIM,
                NUM_STAGES=NUM_STAGES,
                ARCH=ARCH,
            )
            finish_split(partial, n, (item, part, num_parts, group_size), scratch, output, HEAD_DIM)
            n += 1

        if tl.load(item + MERGE) >= 0:
            merge_if_last(counters, (item, part, num_parts, group_size), scratch, output, HEAD_DIM, VALUE_DIM)
        task = tl.atomic_add(counts + NUM_TAKEN, 1, sem="relaxed")

    # Each program ends by drawing one number too high. The last to do so leaves zero for the next launch.
    if task == tl.load(counts + NUM_ITEMS) * num_parts + tl.num_programs(0) - 1:
        tl.atomic_xchg(counts + NUM_TAKEN, 0, sem="relaxed")
