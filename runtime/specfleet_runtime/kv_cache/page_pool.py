"""Allocates page numbers and counts their references. Only the engine's main thread uses it, so it has no lock."""

from collections import deque
from collections.abc import Sequence

from specfleet_runtime.kv_cache.prefix_cache import PrefixCache


class PagePool:
    """A page with no references is free. One that is in the prefix cache is reused only when no empty page is left."""

    def __init__(self, num_pages: int, prefix_cache: PrefixCache | None = None) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * num_pages
        self._empty_pages = deque(range(num_pages))
        self._prefix_cache = prefix_cache or PrefixCache()

    @property
    def num_free(self) -> int:
        return len(self._empty_pages) + self._prefix_cache.num_evictable

    def allocate(self, num_pages: int) -> list[int]:
        pages = []
        for _ in range(num_pages):
            page = self._empty_pages.popleft() if self._empty_pages else self._prefix_cache.evict()
            self.ref_counts[page] = 1
            pages.append(page)
        return pages

    def share(self, page: int) -> None:
        """Adds a reference to a page that was found in the prefix cache."""
        self.ref_counts[page] += 1
        self._prefix_cache.mark_in_use(page)

    def uncache(self, page_hash: bytes) -> None:
        """Takes the page with this hash, if there is one, out of the prefix cache. Its holders keep it."""
        page = self._prefix_cache.lookup(page_hash)
        if page is None:
            return
        self._prefix_cache.remove(page)
        if not self.ref_counts[page]:
            self._empty_pages.appendleft(page)

    def free(self, pages: Sequence[int]) -> None:
        # The end of a prefix is of no use without its start, so it is queued for eviction first.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if self._prefix_cache.contains(page):
                self._prefix_cache.mark_evictable(page)
            else:
                self._empty_pages.appendleft(page)
