"""Chunked prefill: shares out the tokens that a step has left after its decodes."""

import math
from collections.abc import Collection, Iterable
from operator import attrgetter

from specfleet_runtime.engine.fairness.queue import SHORT_PROMPT_TOKENS, FairShareQueue, KeyShare
from specfleet_runtime.engine.request import Request
from specfleet_runtime.kv_cache.manager import KVCacheManager
from specfleet_runtime.runner.scheduler_output import ScheduledPrefill


class PrefillScheduler:
    """API keys are served in the order of a virtual token counter (Sheng et al., OSDI 2024)."""

    def __init__(self, kv_cache: KVCacheManager, queue: FairShareQueue) -> None:
        self._kv_cache = kv_cache
        self._queue = queue
        self._counter_floor = 0  # the mean counter of the keys that had prompts last time

    def schedule(
        self,
        running: Iterable[Request],
        swapping_in: Collection[Request],
        budget: int,
        short_budget: int,
        max_logits: int,
    ) -> tuple[ScheduledPrefill, ...]:
        """Prompts fill `budget` tokens between them, and short ones may go on up to `short_budget`."""
        candidates = self._skip_shared_prefixes(running)
        ready = [request for request in candidates if request not in swapping_in and request.num_tokens_to_prefill]

        prefills = []
        num_scheduled = 0
        num_logits_left = max_logits
        for request in self._fair_order(ready):
            is_short = request.group.is_short and request.num_tokens_to_prefill <= SHORT_PROMPT_TOKENS
            limit = short_budget if is_short else budget
            num_tokens = min(request.num_tokens_to_prefill, limit - num_scheduled)
            if request.needs_prompt_logits:
                num_tokens = min(num_tokens, num_logits_left)
            start = request.num_computed_tokens
            if num_tokens > 0:
                num_tokens = self._kv_cache.limit_chunk(request, start + num_tokens) - start
            if num_tokens <= 0 or not num_logits_left:
                continue

            prefill = self._take_chunk(request, num_tokens)
            prefills.append(prefill)
            num_scheduled += num_tokens
            num_logits_left -= prefill.num_logits
        return tuple(prefills)

    def _take_chunk(self, request: Request, num_tokens: int) -> ScheduledPrefill:
        start = request.num_computed_tokens
        end = start + num_tokens
        snapshot = self._kv_cache.snapshot_after_chunk(request, end)
        request.num_computed_tokens = end
        request.api_key.virtual_token_counter += num_tokens

        is_last_chunk = not request.num_tokens_to_prefill
        group = request.group
        if is_last_chunk and (group.waiting or group.num_running > 1):
            group.prefill_order = self._queue.next_order()  # Its next prompt goes behind those of other groups.

        num_logits = 1 if is_last_chunk else 0
        if request.needs_prompt_logits:
            num_logits = num_tokens
        return ScheduledPrefill(request.request_id, tuple(request.page_table), start, end, num_logits, snapshot)

    def _skip_shared_prefixes(self, running: Iterable[Request]) -> list[Request]:
        """Moves prefills past cached pages. Of those that need the same page next, it returns only the oldest.

        The others then find that page in the prefix cache.
        """
        requests = []
        claimed_hashes: set[bytes] = set()
        for request in running:
            if not request.is_prefilling or request.is_awaiting_commit:
                continue
            if not request.num_steps_in_flight:
                self._kv_cache.reuse_cached_pages(request)

            claims = self._kv_cache.prefill_claims(request)
            if claimed_hashes.isdisjoint(claims):
                claimed_hashes.update(claims)
                requests.append(request)
        return requests

    def _fair_order(self, requests: list[Request]) -> list[Request]:
        if not requests:
            return []
        by_key: dict[KeyShare, list[Request]] = {}
        for request in requests:
            by_key.setdefault(request.api_key, []).append(request)

        for key in by_key:
            key.virtual_token_counter = max(key.virtual_token_counter, self._counter_floor)  # Idling earns no credit.
        keys = sorted(by_key, key=attrgetter("virtual_token_counter"))
        self._counter_floor = math.ceil(sum(key.virtual_token_counter for key in keys) / len(keys))

        ordered = []
        for key in keys:
            ordered += _order_within_key(key, by_key[key], is_first_key=key is keys[0])
        return ordered


def _shortest_first_by_priority(request: Request) -> tuple[bool, int, int]:
    """No priority puts a long prompt before a short one, which would delay it hardly at all."""
    num_tokens = request.num_tokens_to_prefill
    return num_tokens > SHORT_PROMPT_TOKENS, request.command.priority, num_tokens


def _order_within_key(key: KeyShare, requests: list[Request], is_first_key: bool) -> list[Request]:
    """Alternates shortest first with oldest first, so a long prompt neither blocks short ones nor starves."""
    oldest_first = sorted(requests, key=attrgetter("group.prefill_order"))
    if key.skipped_oldest_prefill:
        ordered = oldest_first
    elif key.uses_priorities:
        ordered = sorted(oldest_first, key=_shortest_first_by_priority)
    else:
        ordered = sorted(oldest_first, key=attrgetter("num_tokens_to_prefill"))

    if is_first_key:
        key.skipped_oldest_prefill = ordered[0] is not oldest_first[0]
    return ordered
