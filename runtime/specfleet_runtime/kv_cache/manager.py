"""Decides which pages each request has: allocation, prefix reuse and swap. It deals in page numbers, not tensors.

Each full page goes into the prefix cache as soon as it is stored, whether it holds prompt or output, and later requests
of the same tenant share it. A preempted request's pages are swapped out to the host if there is room. Otherwise it
recomputes whatever has been evicted by the time that it returns.

This class serves a model whose layers all keep every token. `HybridKVCacheManager` extends it to the others.
"""

from collections.abc import Iterable
from typing import TypeVar

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.kv_cache.page_pool import PagePool
from specfleet_runtime.kv_cache.paged_request import PagedRequest
from specfleet_runtime.kv_cache.prefix_cache import PrefixCache
from specfleet_runtime.runner.scheduler_output import PageCopy, PageUpdates, StateSnapshot, StepOutput

RequestT = TypeVar("RequestT", bound=PagedRequest)


class KVCacheManager:
    def __init__(self, num_pages: int, num_host_pages: int) -> None:
        self.prefix_cache = PrefixCache()
        self.pool = PagePool(num_pages, self.prefix_cache)
        self.host_pool = PagePool(num_host_pages)
        self.pages_per_growth = 1  # A request takes this many each time that it outgrows its last page.
        self._new_pages: set[int] = set()

    def growing(self, requests: Iterable[RequestT]) -> list[RequestT]:
        """Those that need more pages before they can be scheduled again."""
        return [request for request in requests if request.num_missing_pages]

    def num_missing_pages(self, request: PagedRequest) -> int:
        return request.num_missing_pages

    def allocate(self, request: PagedRequest) -> None:
        """Gives the request the pages that it is missing. The caller has checked that enough are free."""
        num_missing = request.num_missing_pages
        if num_missing:
            pages = self._allocate(request, num_missing)
            self._new_pages.update(pages)
            request.page_table += pages

    def admit(self, request: PagedRequest) -> list[PageCopy]:
        """Gives pages to a request that joins the batch, and sets where its prefill starts.

        Returns the pages to swap in. The request keeps its host pages until `free_host_pages` is called.
        """
        if request.page_table:  # It was only paused.
            request.num_computed_tokens = request.num_stored_tokens
            self.allocate(request)
            return []

        num_swapped_tokens = request.num_stored_tokens
        request.num_computed_tokens = 0
        request.num_stored_tokens = 0
        request.num_cached_tokens = 0
        request.num_inserted_pages = 0
        if request.host_pages:
            return self._swap_in(request, num_swapped_tokens)

        self.reuse_cached_pages(request)
        self.allocate(request)
        return []

    def reuse_cached_pages(self, request: PagedRequest) -> None:
        """Skips the prefill of pages that are cached. It may free the request's own, so it must not be in flight."""
        start = request.num_computed_tokens // PAGE_SIZE
        for index, page in enumerate(self._cached_pages(request, start), start):
            self._share_token_page(request, index, page)
            self._insert_full_pages(request)

    def prefill_claims(self, request: PagedRequest) -> list[bytes]:
        """The hashes of what the request would add to the prefix cache next. One request is enough to compute each."""
        if request.num_inserted_pages < request.num_shareable_pages:
            return [request.page_hash(request.num_inserted_pages)]
        return []

    def limit_chunk(self, request: PagedRequest, end: int) -> int:
        """Where the request's next chunk of prefill may end, if the batch has room for it up to `end`."""
        return end

    def snapshot_after_chunk(self, request: PagedRequest, end: int) -> StateSnapshot | None:
        """Reserves pages for a snapshot of the recurrent state, if the next chunk ends where one is wanted."""
        return None

    def plan_output_snapshots(self, decoding: Iterable[PagedRequest], max_tokens_ahead: int) -> None:
        """Sets `next_snapshot` in requests that have a recurrent state, and may soon reach the edge of a page."""

    def cancel_snapshots(self, requests: Iterable[PagedRequest]) -> None:
        """Frees the pages that are reserved for snapshots. No step may be in flight."""

    def apply_step(self, request: PagedRequest, step_output: StepOutput) -> None:
        """Records which tokens are in place for good, and offers the full pages to later requests."""
        request.num_stored_tokens = min(step_output.num_stored_tokens, request.num_committed_tokens)
        if request.num_inserted_pages < request.num_stored_tokens // PAGE_SIZE:
            self._insert_full_pages(request)

    def can_resume(self, request: PagedRequest) -> bool:
        """Whether its pages let it go on from `num_stored_tokens`, where a drafter may have fallen behind."""
        return True

    def swap_out(self, request: PagedRequest) -> list[PageCopy]:
        """Reserves host pages for a request that is about to be freed. Returns no copies if there is no room."""
        pages = self._pages_to_swap(request)
        if len(pages) <= self.host_pool.num_free:
            request.host_pages = self.host_pool.allocate(len(pages))
        return pair_pages(pages, request.host_pages)[::-1]  # The last page is the first to be reused.

    def free(self, request: PagedRequest) -> None:
        self._release(request, request.page_table)
        request.page_table = []

    def free_host_pages(self, request: PagedRequest) -> None:
        self.host_pool.free(request.host_pages)
        request.host_pages = []

    def take_new_pages(self) -> tuple[int, ...]:
        """Returns the token pages that were allocated since the last call."""
        pages = tuple(self._new_pages)
        self._new_pages = set()
        return pages

    def take_page_updates(self) -> PageUpdates | None:
        """Returns what has happened to the other kinds of page since the last call."""
        return None

    def shared_pages(self, request: PagedRequest) -> list[int]:
        """The pages of a waiting request's prefix that are in use already, and so would cost no free page."""
        pages: list[int] = []
        if request.page_table:
            return pages
        for page in self._reusable_pages(request):
            if not self.pool.ref_counts[page]:
                break
            pages.append(page)
        return pages

    def num_pages_to_admit(self, request: PagedRequest) -> int:
        """How many free pages a waiting request would take."""
        return self.num_missing_pages(request) - len(self.shared_pages(request))

    def num_uncached_tokens(self, request: PagedRequest) -> int:
        """How many tokens a waiting request would have to prefill."""
        if request.page_table:
            return len(request.tokens) - request.num_stored_tokens
        return len(request.tokens) - len(self._reusable_pages(request)) * PAGE_SIZE

    def _swap_in(self, request: PagedRequest, num_tokens: int) -> list[PageCopy]:
        self.reuse_cached_pages(request)
        num_shared = len(request.page_table)
        self.allocate(request)

        request.num_computed_tokens = max(request.num_computed_tokens, num_tokens)
        request.num_stored_tokens = request.num_computed_tokens
        return pair_pages(request.page_table[num_shared:], request.host_pages[num_shared:])

    def _pages_to_swap(self, request: PagedRequest) -> list[int]:
        return request.page_table[: cdiv(request.num_stored_tokens, PAGE_SIZE)]

    def _reusable_pages(self, request: PagedRequest) -> list[int]:
        """The token pages that a request with none would take from the prefix cache."""
        return self._cached_pages(request)

    def _cached_pages(self, request: PagedRequest, start: int = 0) -> list[int]:
        """The request's token pages from index `start`, for as long as the prefix cache has them."""
        pages = []
        for index in range(start, request.num_shareable_pages):
            page = self.prefix_cache.lookup(request.page_hash(index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _share_token_page(self, request: PagedRequest, index: int, page: int) -> None:
        """Takes a cached page in place of computing the rest of this one."""
        self.pool.share(page)
        self._release(request, request.page_table[index : index + 1])
        self._charge(request, [page])
        request.page_table[index : index + 1] = [page]  # This appends, if the request has no such page yet.

        page_end = (index + 1) * PAGE_SIZE
        request.num_cached_tokens += page_end - request.num_computed_tokens
        request.num_computed_tokens = page_end
        request.num_stored_tokens = page_end

    def _insert_full_pages(self, request: PagedRequest) -> None:
        while request.num_inserted_pages < request.num_stored_tokens // PAGE_SIZE:
            self._insert_page(request, request.num_inserted_pages)
            request.num_inserted_pages += 1

    def _insert_page(self, request: PagedRequest, index: int) -> None:
        self.prefix_cache.insert(request.page_hash(index), request.page_table[index])

    def _allocate(self, request: PagedRequest, num_pages: int) -> list[int]:
        pages = self.pool.allocate(num_pages)
        self._charge(request, pages)
        return pages

    def _charge(self, request: PagedRequest, pages: list[int]) -> None:
        for ref_counts in request.owner_ref_counts:
            ref_counts.update(pages)

    def _release(self, request: PagedRequest, pages: list[int]) -> None:
        self.pool.free(pages)
        for ref_counts in request.owner_ref_counts:
            for page in pages:
                ref_counts[page] -= 1
                if not ref_counts[page]:
                    del ref_counts[page]


def pair_pages(pages: list[int], host_pages: list[int]) -> list[PageCopy]:
    """One copy for each host page. There may be more `pages`, since those past the stored tokens are not swapped."""
    return [PageCopy(page, host_page) for page, host_page in zip(pages, host_pages, strict=False)]
