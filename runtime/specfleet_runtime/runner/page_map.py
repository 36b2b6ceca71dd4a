"""Keeps, on the device, which window pages and which recurrent state go with each token page.

A batch names only token pages, so the host's work for a step does not grow with the number of groups. At the start of a
forward pass, the device looks up each group's own page tables and slots here.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.interface import PAGE_SIZE, AttentionMetadata
from specfleet_runtime.kv_cache.layout import CacheLayout
from specfleet_runtime.kv_cache.storage import CacheStorage, LayerCache
from specfleet_runtime.runner.position_shift import PAGE_SIZE_BITS
from specfleet_runtime.runner.scheduler_output import PageUpdates, StateAttachment, StateCopy, WindowAttachment
from specfleet_runtime.runner.staging_buffer import StagingBuffer

MAX_ENTRIES_PER_SEND = 1024
COPY_BUFFER_BYTES = 32 << 20  # States are copied through a buffer of this size, or of one page if that is larger.

MapEntries = Sequence[tuple[int, int]]  # each an index in the map, and its new value


class GroupMetadata(NamedTuple):
    """A forward pass's metadata for each kind of page."""

    tokens: AttentionMetadata
    windows: Sequence[AttentionMetadata] = ()
    state: AttentionMetadata | None = None

    def for_layer(self, layer: LayerCache) -> AttentionMetadata:
        if layer.is_recurrent:
            assert self.state is not None
            return self.state
        return self.tokens if layer.window_group is None else self.windows[layer.window_group]


class PageMap:
    """An entry that is out of date still names some page, and no kernel reads that."""

    def __init__(self, cache: CacheStorage, max_num_tokens: int, max_num_spans: int, max_table_len: int) -> None:
        assert cache.memory is not None
        device = cache.memory.device
        num_groups = self._num_groups = cache.layout.num_window_groups
        num_state_pages = self._num_state_pages = cache.layout.num_state_pages

        # A column for each page. For a token page, the first rows have its window pages, and the next has the first
        # page of its sequence's state. For that first page, the remaining rows have all the pages of the state.
        shape = (num_groups + 1 + num_state_pages, cache.num_pages)
        self._host_map = np.zeros(shape, np.int32)
        self._map = torch.zeros(shape, dtype=torch.int32, device=device)
        self._entries = StagingBuffer(device, indices=MAX_ENTRIES_PER_SEND, values=MAX_ENTRIES_PER_SEND)
        self._long_indices = torch.zeros(MAX_ENTRIES_PER_SEND, dtype=torch.int64, device=device)

        self._scratch = self._map.new_zeros(2, max_num_tokens)
        self._window_tables = self._map.new_zeros(num_groups * max_num_spans * max_table_len)
        self._window_slots = self._map.new_zeros(num_groups * max_num_tokens)
        self._moved_slots = self._map.new_zeros(2, num_groups * max_num_tokens)
        self._span_scratch = self._map.new_zeros(2, max_num_spans)
        self._state_tables = self._map.new_zeros(max_num_spans, num_state_pages)

        self._pages = cache.memory.view(torch.int64)
        pages_per_copy = min(max(COPY_BUFFER_BYTES // cache.memory.shape[1], 1), num_state_pages, MAX_ENTRIES_PER_SEND)
        self._copy_buffer = self._pages.new_zeros(pages_per_copy, self._pages.shape[1])

    def entries_for(self, updates: PageUpdates) -> MapEntries:
        num_pages = self._host_map.shape[1]
        entries = {}  # Of two for the same index, the later one counts.
        for token_page, window_pages in updates.window_attachments:
            for row, page in enumerate(window_pages):
                entries[row * num_pages + token_page] = page
        for token_pages, state_pages in updates.state_attachments:
            for token_page in token_pages:
                entries[self._num_groups * num_pages + token_page] = state_pages[0]
            for row, page in enumerate(state_pages, self._num_groups + 1):
                entries[row * num_pages + state_pages[0]] = page
        return list(entries.items())

    def write(self, entries: MapEntries) -> None:
        for start in range(0, len(entries), MAX_ENTRIES_PER_SEND):
            chunk = entries[start : start + MAX_ENTRIES_PER_SEND]
            self._host_map.put(*np.transpose(chunk))
            self._map.view(-1).index_copy_(0, *self._send(chunk))

    def copy_pages(self, copies: Sequence[StateCopy]) -> None:
        for start in range(0, len(copies), max(len(self._copy_buffer), 1)):
            chunk = copies[start : start + len(self._copy_buffer)]
            targets, sources = self._send([(target, source) for source, target in chunk])
            contents = torch.index_select(self._pages, 0, sources, out=self._copy_buffer[: len(chunk)])
            self._pages.index_copy_(0, targets, contents)

    def with_attached_pages(self, token_pages: Iterable[int]) -> Iterator[int]:
        """Every page that a pass over these token pages may touch, and perhaps some more."""
        pages = list(token_pages)
        yield from pages
        yield from self._host_map[: self._num_groups, pages].ravel().tolist()
        first_state_pages = np.unique(self._host_map[self._num_groups, pages])
        yield from self._host_map[self._num_groups + 1 :, first_state_pages].ravel().tolist()

    def group_metadata(self, tokens: AttentionMetadata) -> GroupMetadata:
        """Its tensors are filled by `translate`."""
        tables = self._by_group(self._window_tables, tokens.page_tables.numel())
        slots = self._by_group(self._window_slots, len(tokens.slot_mapping))
        windows = [
            replace(tokens, page_tables=tables[group].view_as(tokens.page_tables), slot_mapping=slots[group])
            for group in range(self._num_groups)
        ]
        state = replace(tokens, page_tables=self._state_tables[: len(tokens.page_tables)])
        return GroupMetadata(tokens, windows, state)

    def translate(self, tokens: AttentionMetadata) -> None:
        """This can be captured."""
        if self._num_groups:
            tables = self._by_group(self._window_tables, tokens.page_tables.numel())
            torch.index_select(self._map[: self._num_groups], 1, tokens.page_tables.view(-1), out=tables)
            self._translate_slots(tokens.slot_mapping, self._window_slots)

        if self._num_state_pages:
            num_spans = len(tokens.page_tables)
            first, second = self._span_scratch[:, :num_spans]
            # A span that pads the batch may start after its last row.
            rows = torch.clamp_max(tokens.query_start_loc[:-1], len(tokens.slot_mapping) - 1, out=first)
            first_slots = torch.index_select(tokens.slot_mapping, 0, rows, out=second)
            token_pages = first_slots.bitwise_right_shift_(PAGE_SIZE_BITS)
            first_state_pages = torch.index_select(self._map[self._num_groups], 0, token_pages, out=first)
            state_tables = self._map[self._num_groups + 1 :].T
            torch.index_select(state_tables, 0, first_state_pages, out=self._state_tables[:num_spans])

    def translate_moves(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The same slots in the window pages, each [num_window_groups, num_moves]."""
        source_buffer, target_buffer = self._moved_slots
        return self._translate_slots(sources, source_buffer), self._translate_slots(targets, target_buffer)

    def _translate_slots(self, slots: Tensor, buffer: Tensor) -> Tensor:
        token_pages, offsets = self._scratch[:, : len(slots)]
        torch.bitwise_right_shift(slots, PAGE_SIZE_BITS, out=token_pages)
        torch.bitwise_and(slots, PAGE_SIZE - 1, out=offsets)
        pages = torch.index_select(
            self._map[: self._num_groups], 1, token_pages, out=self._by_group(buffer, len(slots))
        )
        return pages.mul_(PAGE_SIZE).add_(offsets)

    def _by_group(self, buffer: Tensor, length: int) -> Tensor:
        return buffer[: self._num_groups * length].view(self._num_groups, length)

    def _send(self, pairs: MapEntries) -> tuple[Tensor, Tensor]:
        """Returns the first of each pair as int64, and the second as int32, on the device."""
        count = len(pairs)
        indices, values = np.transpose(pairs)
        self._entries.host["indices"][:count] = indices
        self._entries.host["values"][:count] = values
        self._entries.send()
        on_device = self._entries.device
        return self._long_indices[:count].copy_(on_device["indices"][:count]), on_device["values"][:count]


class FixedPages:
    """Deals the first pages of a cache to a few sequences, for passes that no scheduler has planned.

    Every token page gets window pages, so a pass may go back to any position. A sequence's pages are not neighbours.
    """

    def __init__(self, layout: CacheLayout, num_pages: int) -> None:
        self._num_pages = num_pages
        self._num_state_pages = layout.num_state_pages
        self._stride = 1 + layout.num_window_groups

    @property
    def max_num_slots(self) -> int:
        """Of one sequence that has the cache to itself."""
        return (self._num_pages - self._num_state_pages) // self._stride * PAGE_SIZE

    def num_pages_used(self, num_seqs: int, table_len: int) -> int:
        return num_seqs * (table_len * self._stride + self._num_state_pages)

    def max_num_seqs(self, table_len: int) -> int:
        return self._num_pages // self.num_pages_used(1, table_len)

    def deal(self, num_seqs: int, table_len: int) -> tuple[list[tuple[int, ...]], PageUpdates]:
        """Returns a page table for each sequence, and the updates that attach its other pages."""
        first_state_page = num_seqs * table_len * self._stride
        tables = []
        windows = []
        states = []
        for index in range(num_seqs):
            table = tuple(range(index * self._stride, first_state_page, num_seqs * self._stride))
            tables.append(table)
            windows += [WindowAttachment(page, tuple(range(page + 1, page + self._stride))) for page in table]
            if self._num_state_pages:
                start = first_state_page + index * self._num_state_pages
                states.append(StateAttachment(table, tuple(range(start, start + self._num_state_pages))))
        return tables, PageUpdates(tuple(windows), tuple(states))
