"""Extends the fake model runner to window pages and recurrent states, which lie in the same pages as its tokens."""

import random
from collections import Counter

from scheduling import COSTS, LIMITS, FakeRunner
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_runtime.engine.messages import RuntimeConfig
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.kv_cache.hybrid_manager import HybridKVCacheManager
from specfleet_runtime.kv_cache.layout import CacheLayout

MAX_TOKENS_IN_FLIGHT = 3 * LIMITS.max_num_tokens
WINDOWS = CacheLayout(window=70, num_window_groups=2, max_tokens_in_flight=MAX_TOKENS_IN_FLIGHT)
STATES = CacheLayout(num_state_pages=3, max_tokens_in_flight=MAX_TOKENS_IN_FLIGHT)
BOTH = CacheLayout(window=70, num_window_groups=1, num_state_pages=2, max_tokens_in_flight=MAX_TOKENS_IN_FLIGHT)


class HybridFakeRunner(FakeRunner):
    """A window page's slots hold their group and prefix hash. A state page holds its index, and the hashes of the
    prefixes that the state can go on from, which are those of the last span. So any wrong page is noticed.
    """

    def __init__(self, rng, layout, max_drafter_lag=0):
        super().__init__(rng)
        self._layout = layout
        self._max_drafter_lag = max_drafter_lag
        self._window_pages = {}  # by token page
        self._state_pages = {}
        self._num_drafter_tokens = {}  # by request

    def _update_batch(self, scheduler_output):
        super()._update_batch(scheduler_output)
        for request_id in scheduler_output.released_ids:
            self._num_drafter_tokens.pop(request_id, None)
        updates = scheduler_output.page_updates
        self._window_pages.update(updates.window_attachments)
        for token_pages, state_pages in updates.state_attachments:
            self._state_pages.update(dict.fromkeys(token_pages, state_pages))
        self._copy(updates.state_restores)

    def _copy(self, copies):
        for source, target in copies:
            self._pages[target] = list(self._pages[source])

    def _check_and_write(self, scheduled, start, contents):
        super()._check_and_write(scheduled, start, contents)
        hashes = self.prefix_hashes[scheduled.request_id]
        for group in range(self._layout.num_window_groups):
            for position in range(max(start - self._layout.window, 0), start + len(contents)):
                index, offset = divmod(position, PAGE_SIZE)
                page = self._window_pages[scheduled.page_table[index]][group]
                slots = self._pages.setdefault(page, [None] * PAGE_SIZE)
                if position < start:
                    assert slots[offset] == (group, hashes[1 + position])
                else:
                    slots[offset] = (group, contents[position - start])

        if self._layout.num_state_pages:
            last_span = (len(contents) - 1) // MAX_SPAN_ROWS * MAX_SPAN_ROWS
            resumable = {hashes[start + last_span], *contents[last_span:]}
            for index, page in enumerate(self._state_pages[scheduled.page_table[start // PAGE_SIZE]]):
                if start:
                    stored_index, stored_hashes = self._pages[page][0]
                    assert stored_index == index and hashes[start] in stored_hashes
                self._pages[page] = [(index, resumable)] * PAGE_SIZE

    def _decode(self, decode, k):
        root_position = self._length(decode.request_id) - 1
        output = super()._decode(decode, k)
        if decode.snapshot and root_position < decode.snapshot.position <= root_position + k + 1:
            self._copy(decode.snapshot.copies)
            if decode.snapshot.position <= output.num_stored_tokens:
                output = output._replace(snapshot_position=decode.snapshot.position)

        # A drafter with a cache of its own falls behind, and then catches up all at once.
        num_drafter_tokens = self._num_drafter_tokens.setdefault(decode.request_id, root_position)
        if output.num_stored_tokens - num_drafter_tokens > self._max_drafter_lag:
            num_drafter_tokens = self._num_drafter_tokens[decode.request_id] = output.num_stored_tokens
        lag = output.num_stored_tokens - num_drafter_tokens
        return output._replace(num_stored_tokens=num_drafter_tokens, drafter_lag=lag)

    def _prefill(self, prefill):
        output = super()._prefill(prefill)
        self._num_drafter_tokens.pop(prefill.request_id, None)
        if prefill.snapshot:
            self._copy(prefill.snapshot.copies)
            return output._replace(snapshot_position=prefill.snapshot.position)
        return output


def make_hybrid_scheduler(layout, num_pages, num_host_pages=0, k=0, seed=0, max_drafter_lag=0):
    """Returns the scheduler, its fake runner and its statistics."""
    stats = EngineStats()
    kv_cache = HybridKVCacheManager(num_pages, num_host_pages, layout)
    scheduler = Scheduler(kv_cache, LIMITS, COSTS, RuntimeConfig(k, 0.25), stats)
    return scheduler, HybridFakeRunner(random.Random(seed), layout, max_drafter_lag), stats


def assert_references_are_exact(scheduler):
    """Every page is referenced once for each request that holds it, and is otherwise free."""
    requests = {*scheduler._requests.values(), *(request for step in scheduler._in_flight for request in step)}
    held = Counter(page for request in requests for page in request.pages)
    pool = scheduler.kv_cache.pool
    assert pool.ref_counts == [held[page] for page in range(pool.num_pages)]
    assert pool.num_free == pool.num_pages - len(held)
