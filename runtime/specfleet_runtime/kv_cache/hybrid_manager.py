"""The manager for a model with sliding windows or recurrent state. `layout.py` explains the kinds of page.

Window pages are allocated a little ahead of the tokens being computed, and freed behind the window. They are cached
along with their token page. A recurrent state is updated in place, so what is cached of it is a snapshot: a copy made
at the edge of a page. A cached prefix can be reused only up to an edge that has its whole window, and a snapshot.

Snapshots are large, and so are taken at three kinds of edge: the last of a prompt, the latest of an output, and the end
of a prefix that two prompts were seen to share. They use only pages that no request needs.
"""

from collections.abc import Collection, Iterable
from itertools import chain

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.kv_cache.layout import MAX_DRAFTER_LAG, CacheLayout
from specfleet_runtime.kv_cache.manager import KVCacheManager, RequestT, pair_pages
from specfleet_runtime.kv_cache.paged_request import AttachedPages, PagedRequest
from specfleet_runtime.runner.scheduler_output import (
    PageCopy,
    PageUpdates,
    StateAttachment,
    StateCopy,
    StateSnapshot,
    StepOutput,
    WindowAttachment,
)


class HybridKVCacheManager(KVCacheManager):
    def __init__(self, num_pages: int, num_host_pages: int, layout: CacheLayout) -> None:
        super().__init__(num_pages, num_host_pages)
        self.pages_per_growth = 1 + layout.num_window_groups
        self._layout = layout
        # The prefix cache knows an attached page by its token page's hash, followed by one of these.
        self._window_suffixes = [b"window %d" % index for index in range(layout.num_window_groups)]
        self._state_suffixes = [b"state %d" % index for index in range(layout.num_state_pages)]

        # The runner has yet to hear of these.
        self._window_attachments: list[WindowAttachment] = []
        self._state_attachments: list[StateAttachment] = []
        self._restoring: dict[PagedRequest, None] = {}

    def growing(self, requests: Iterable[RequestT]) -> list[RequestT]:
        return [request for request in requests if self.num_missing_pages(request)]

    def num_missing_pages(self, request: PagedRequest) -> int:
        num_window_pages = self._num_missing_windows(request) * self._layout.num_window_groups
        num_state_pages = self._layout.num_state_pages - len(request.attached.state)
        return request.num_missing_pages + num_window_pages + num_state_pages

    def num_pages_to_admit(self, request: PagedRequest) -> int:
        """It is an upper bound, since some of the cached window pages that it will share may be in use already."""
        num_pages = super().num_pages_to_admit(request)
        has_state = request.page_table or request.host_pages
        if self._layout.num_state_pages and not has_state and self._reusable_pages(request):
            num_pages += self._layout.num_state_pages  # It holds the snapshot until that is copied.
        return num_pages

    def allocate(self, request: PagedRequest) -> None:
        attached = request.attached
        old_length = len(request.page_table)
        super().allocate(request)

        for _ in range(self._num_missing_windows(request)):
            self._attach_window(request, self._allocate(request, self._layout.num_window_groups))
        if self._layout.num_state_pages:
            attached.state = attached.state or self._allocate(request, self._layout.num_state_pages)
            # The device finds a sequence's state from the page that it writes to, which is never a shared one.
            self._state_attachments.append(
                StateAttachment(tuple(request.page_table[old_length:]), tuple(attached.state))
            )

    def reuse_cached_pages(self, request: PagedRequest) -> None:
        start = request.num_computed_tokens // PAGE_SIZE
        cached_pages = self._cached_pages(request, start)
        request.attached.branch_position = (start + len(cached_pages)) * PAGE_SIZE
        end = self._last_usable_edge(request, start, start + len(cached_pages))
        if end == start:
            return

        for index, page in enumerate(cached_pages[: end - start], start):
            self._share_token_page(request, index, page)
        if self._layout.num_window_groups:
            self._share_windows(request, start, end)
        if self._layout.num_state_pages:
            self._restore_state(request, end)
        self._insert_full_pages(request)

    def prefill_claims(self, request: PagedRequest) -> list[bytes]:
        """Without a snapshot a request cannot skip cached pages, so it also waits for another that will take one."""
        if not self._layout.num_state_pages:
            return super().prefill_claims(request)
        start = request.num_inserted_pages
        end = start + len(self._cached_pages(request, start))
        claims = [request.page_hash(end)] if end < request.num_shareable_pages else []
        if end > start:
            claims.append(request.page_hash(end - 1) + self._state_suffixes[0])
        return claims

    def limit_chunk(self, request: PagedRequest, end: int) -> int:
        if self._layout.num_window_groups:
            end = min(end, request.attached.window_end * PAGE_SIZE)
        for position in self._prompt_snapshot_positions(request):
            if position < end:
                return position
        return end

    def snapshot_after_chunk(self, request: PagedRequest, end: int) -> StateSnapshot | None:
        if end not in self._prompt_snapshot_positions(request):
            return None
        return self._reserve_snapshot(request, end)

    def plan_output_snapshots(self, decoding: Iterable[PagedRequest], max_tokens_ahead: int) -> None:
        if not self._layout.num_state_pages:
            return
        for request in decoding:
            num_computed = len(request.tokens) - 1
            next_edge = (num_computed // PAGE_SIZE + 1) * PAGE_SIZE
            is_near = next_edge - num_computed <= max_tokens_ahead
            if is_near and request.next_snapshot is None and self._has_room_for_snapshot:
                request.next_snapshot = self._reserve_snapshot(request, next_edge)

    def cancel_snapshots(self, requests: Iterable[PagedRequest]) -> None:
        for request in requests:
            for position in list(request.attached.snapshots):
                self._release_snapshot(request, position)

    def apply_step(self, request: PagedRequest, step_output: StepOutput) -> None:
        super().apply_step(request, step_output)
        num_target_tokens = step_output.num_stored_tokens + step_output.drafter_lag
        if self._layout.num_window_groups:
            num_final_tokens = min(num_target_tokens, request.num_committed_tokens)
            resume_position = max(request.num_stored_tokens, num_final_tokens - MAX_DRAFTER_LAG)
            self._free_windows_before(request, self._layout.window_start(resume_position))
        if self._layout.num_state_pages:
            request.attached.min_resume_position = num_target_tokens - len(step_output.tokens)
            if step_output.snapshot_position:
                self._cache_snapshot(request, step_output.snapshot_position)
            for position in [position for position in request.attached.snapshots if position <= num_target_tokens]:
                self._release_snapshot(request, position)

    def can_resume(self, request: PagedRequest) -> bool:
        attached = request.attached
        position = request.num_stored_tokens
        has_window = not attached.windows or attached.window_start <= self._layout.window_start(position)
        return has_window and position >= attached.min_resume_position

    def swap_out(self, request: PagedRequest) -> list[PageCopy]:
        if request in self._restoring or not self.can_resume(request):
            return []
        return super().swap_out(request)

    def free(self, request: PagedRequest) -> None:
        self._release(request, request.attached.pages)
        self._restoring.pop(request, None)
        request.attached = AttachedPages()
        request.next_snapshot = None
        super().free(request)

    def take_page_updates(self) -> PageUpdates:
        restores: list[StateCopy] = []
        for request in self._restoring:
            attached = request.attached
            restores += map(StateCopy, attached.restoring_from, attached.state)
            self._release(request, attached.restoring_from)  # Whatever overwrites it is queued after the copy.
            attached.restoring_from = []
        updates = PageUpdates(tuple(self._window_attachments), tuple(self._state_attachments), tuple(restores))
        self._restoring = {}
        self._window_attachments = []
        self._state_attachments = []
        return updates

    def _swap_in(self, request: PagedRequest, num_tokens: int) -> list[PageCopy]:
        shared_pages = self._pages_shared_on_swap_in(request, num_tokens)
        for index, page in enumerate(shared_pages):
            self._share_token_page(request, index, page)
        request.num_inserted_pages = len(shared_pages)
        request.num_computed_tokens = num_tokens
        request.num_stored_tokens = num_tokens
        request.attached.window_start = self._layout.window_start(num_tokens)
        if self._layout.num_state_pages:
            request.attached.min_resume_position = num_tokens
        self.allocate(request)
        return pair_pages(self._pages_to_swap(request), request.host_pages)[len(shared_pages) :]

    def _pages_shared_on_swap_in(self, request: PagedRequest, num_tokens: int) -> list[int]:
        """A token page within the window gets window pages from the host, so it has to be the request's own."""
        end = self._layout.window_start(num_tokens)  # With no window, this counts the full pages.
        return self._cached_pages(request)[:end]

    def _pages_to_swap(self, request: PagedRequest) -> list[int]:
        attached = request.attached
        token_pages = super()._pages_to_swap(request)
        first = self._layout.window_start(request.num_stored_tokens) - attached.window_start
        end = cdiv(request.num_stored_tokens, PAGE_SIZE) - attached.window_start
        return list(chain(token_pages, *attached.windows[first:end], attached.state))

    def _reusable_pages(self, request: PagedRequest) -> list[int]:
        if request.host_pages:
            return self._pages_shared_on_swap_in(request, request.num_stored_tokens)
        cached_pages = self._cached_pages(request)
        return cached_pages[: self._last_usable_edge(request, 0, len(cached_pages))]

    def _last_usable_edge(self, request: PagedRequest, start: int, end: int) -> int:
        """The most pages, up to `end`, after which the request can go on. It has the first `start` of them itself."""
        for edge in range(end, start, -1):
            window = range(max(self._layout.window_start(edge * PAGE_SIZE), start), edge)
            if self._lookup(request, edge - 1, self._state_suffixes) is None:
                continue
            if all(self._lookup(request, index, self._window_suffixes) is not None for index in reversed(window)):
                return edge
        return start

    def _lookup(self, request: PagedRequest, index: int, suffixes: list[bytes]) -> list[int] | None:
        """The cached pages of one kind that go with a token page, or None if any is missing."""
        page_hash = request.page_hash(index)
        pages = []
        for suffix in suffixes:
            page = self.prefix_cache.lookup(page_hash + suffix)
            if page is None:
                return None
            pages.append(page)
        return pages

    def _share(self, request: PagedRequest, index: int, suffixes: list[bytes]) -> list[int]:
        pages = self._lookup(request, index, suffixes)
        assert pages is not None
        for page in pages:
            self.pool.share(page)
        self._charge(request, pages)
        return pages

    def _replace_cached(self, page_hash: bytes, suffixes: Collection[bytes], pages: Collection[int]) -> None:
        """Pages that were cached together are of use only together, so what is left of an older set has to go."""
        for suffix, page in zip(suffixes, pages, strict=True):
            self.pool.uncache(page_hash + suffix)
            self.prefix_cache.insert(page_hash + suffix, page)

    def _insert_page(self, request: PagedRequest, index: int) -> None:
        attached = request.attached
        page_hash = request.page_hash(index)
        is_complete = self._lookup(request, index, [b"", *self._window_suffixes]) is not None
        if is_complete or not attached.window_start <= index < attached.window_end:
            super()._insert_page(request, index)
            return
        # The device knows one set of window pages for each token page, so the token page is replaced along with them.
        pages = [request.page_table[index], *attached.windows[index - attached.window_start]]
        self._replace_cached(page_hash, [b"", *self._window_suffixes], pages)

    def _num_missing_windows(self, request: PagedRequest) -> int:
        """How many more of its token pages need window pages. A long prompt gets them as its prefill moves on."""
        if not self._layout.num_window_groups:
            return 0
        attached = request.attached
        num_token_pages = len(request.page_table) + request.num_missing_pages
        end = min(num_token_pages, attached.window_start + self._layout.max_window_len)
        return max(end - attached.window_end, 0)

    def _attach_window(self, request: PagedRequest, pages: list[int]) -> None:
        token_page = request.page_table[request.attached.window_end]
        request.attached.windows.append(pages)
        self._window_attachments.append(WindowAttachment(token_page, tuple(pages)))

    def _free_windows_before(self, request: PagedRequest, index: int) -> None:
        attached = request.attached
        while attached.windows and attached.window_start < index:
            self._release(request, attached.windows.pop(0))
            attached.window_start += 1
        attached.window_start = max(attached.window_start, index)

    def _share_windows(self, request: PagedRequest, start: int, end: int) -> None:
        """Moves the window on to `end`, after the token pages from `start` up to there have become cached ones."""
        attached = request.attached
        self._free_windows_before(request, self._layout.window_start(end * PAGE_SIZE))
        num_kept = max(start - attached.window_start, 0)
        own_windows = attached.windows[num_kept:]
        del attached.windows[num_kept:]

        num_replaced = end - attached.window_end
        for index in range(attached.window_end, end):
            self._attach_window(request, self._share(request, index, self._window_suffixes))
        self._release(request, list(chain(*own_windows[:num_replaced])))
        attached.windows += own_windows[num_replaced:]

    def _restore_state(self, request: PagedRequest, edge: int) -> None:
        attached = request.attached
        self._release(request, attached.restoring_from)
        attached.restoring_from = self._share(request, edge - 1, self._state_suffixes)
        attached.min_resume_position = edge * PAGE_SIZE
        self._restoring[request] = None

    @property
    def _has_room_for_snapshot(self) -> bool:
        """It must leave room for another request's state."""
        return self.pool.num_free >= 2 * self._layout.num_state_pages

    def _prompt_snapshot_positions(self, request: PagedRequest) -> list[int]:
        """Where the rest of the prefill should stop for a snapshot, in order."""
        if not (self._layout.num_state_pages and self._has_room_for_snapshot):
            return []
        positions = sorted({request.attached.branch_position, request.num_shareable_pages * PAGE_SIZE})
        return [
            position
            for position in positions
            if position > request.num_computed_tokens and position not in request.attached.snapshots
            if self._lookup(request, position // PAGE_SIZE - 1, self._state_suffixes) is None
        ]

    def _reserve_snapshot(self, request: PagedRequest, position: int) -> StateSnapshot:
        pages = self._allocate(request, self._layout.num_state_pages)
        request.attached.snapshots[position] = pages
        return StateSnapshot(position, tuple(map(StateCopy, request.attached.state, pages)))

    def _release_snapshot(self, request: PagedRequest, position: int) -> None:
        self._release(request, request.attached.snapshots.pop(position))
        if request.next_snapshot and request.next_snapshot.position == position:
            request.next_snapshot = None

    def _cache_snapshot(self, request: PagedRequest, position: int) -> None:
        attached = request.attached
        page_hash = request.page_hash(position // PAGE_SIZE - 1)
        self._replace_cached(page_hash, self._state_suffixes, attached.snapshots[position])
        if request.next_snapshot is None or request.next_snapshot.position != position:
            return

        # Only an output's latest snapshot is worth its pages. That one is of use once its token pages are cached too.
        positions = attached.output_snapshot_positions
        positions.append(position)
        while len(positions) > 1 and positions[1] <= request.num_stored_tokens:
            old_hash = request.page_hash(positions.pop(0) // PAGE_SIZE - 1)
            for suffix in self._state_suffixes:
                self.pool.uncache(old_hash + suffix)


def create_manager(num_pages: int, num_host_pages: int, layout: CacheLayout) -> KVCacheManager:
    if layout.is_hybrid:
        return HybridKVCacheManager(num_pages, num_host_pages, layout)
    return KVCacheManager(num_pages, num_host_pages)
