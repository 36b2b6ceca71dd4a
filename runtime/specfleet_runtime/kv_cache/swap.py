"""Copies the pages of preempted requests to host memory and back.

The copies run on a stream of their own, so a step waits only for the copies of pages that it uses. `KVCacheManager`
decides which pages go where.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.runner.scheduler_output import PageCopy

# Host memory is allocated in blocks of at most this size, because torch rounds each pinned one up to a power of two.
MAX_BLOCK_BYTES = 256 << 20


class SwapSpace:
    def __init__(self, caches: list[CacheStorage], num_bytes: int) -> None:
        # Each of these is [num_layers, num_pages, ...].
        self._cache_tensors = [tensor for cache in caches for tensor in cache.page_tensors]
        device = self._cache_tensors[0].device

        # A page is scattered over tensors and layers. It is gathered here, so that it crosses the bus in one transfer.
        page_parts = [tensor[:, 0] for tensor in self._cache_tensors]
        part_bytes = [part.nbytes for part in page_parts]
        page_bytes = sum(part_bytes)
        self._staging = torch.zeros(page_bytes, dtype=torch.uint8, device=device)
        self._staging_parts = [
            piece.view(part.dtype).view(part.shape)
            for piece, part in zip(self._staging.split(part_bytes), page_parts, strict=True)
        ]

        self.num_pages = num_bytes // page_bytes
        self._host_pages = _allocate_host_pages(self.num_pages, page_bytes, pin_memory=device.type == "cuda")

        self._device_module = torch.get_device_module(device)
        self._stream = self._device_module.Stream()
        self._copy_events: dict[int, Any] = {}  # by page: the event that marks the end of its latest copy

    def start(self, swap_out: tuple[PageCopy, ...], swap_in: tuple[PageCopy, ...]) -> None:
        """Queues the copies, with those to the host first."""
        if not (swap_out or swap_in):
            return

        self._stream.wait_stream(self._device_module.current_stream())
        with self._device_module.stream(self._stream):
            for page, host_page in swap_out:
                for tensor, part in zip(self._cache_tensors, self._staging_parts, strict=True):
                    part.copy_(tensor[:, page])
                self._record_copy(page)
                self._host_pages[host_page].copy_(self._staging, non_blocking=True)

            for page, host_page in swap_in:
                self._staging.copy_(self._host_pages[host_page], non_blocking=True)
                for tensor, part in zip(self._cache_tensors, self._staging_parts, strict=True):
                    tensor[:, page].copy_(part)
                self._record_copy(page)

    def wait(self, pages: Iterable[int]) -> None:
        """Makes the device's later work wait for the copies of these pages. The host does not wait."""
        if not self._copy_events:
            return
        for page in self._copy_events.keys() & pages:
            self._copy_events.pop(page).wait()
        self._copy_events = {page: event for page, event in self._copy_events.items() if not event.query()}

    def _record_copy(self, page: int) -> None:
        event = self._device_module.Event()
        event.record()
        self._copy_events[page] = event


def _allocate_host_pages(num_pages: int, page_bytes: int, pin_memory: bool) -> list[Tensor]:
    pages_per_block = max(MAX_BLOCK_BYTES // page_bytes, 1)
    pages: list[Tensor] = []
    while len(pages) < num_pages:
        num_block_pages = min(num_pages - len(pages), pages_per_block)
        block = torch.zeros(num_block_pages, page_bytes, dtype=torch.uint8, pin_memory=pin_memory)
        pages.extend(block.unbind())
    return pages
