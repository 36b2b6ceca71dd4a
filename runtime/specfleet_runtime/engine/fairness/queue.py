"""The waiting requests, by API key and group, and what each key and group holds.

Nothing here scans the waiting requests, so a step costs the same however many there are.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from typing import TYPE_CHECKING

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.kv_cache.manager import KVCacheManager

if TYPE_CHECKING:
    from specfleet_runtime.engine.request import Request

SHORT_PROMPT_TOKENS = 256  # not counting those in the prefix cache
SHORT_OUTPUT_TOKENS = 64  # over all the completions of a group


class ResourceShare:
    """What a key or a group holds. Keys are compared with keys, and groups with groups, by these two counts."""

    def __init__(self) -> None:
        self.running: dict[Request, None] = {}  # in the order of admission
        self.page_ref_counts = Counter[int]()  # `KVCacheManager` keeps these up to date.

    @property
    def num_running(self) -> int:
        return len(self.running)

    @property
    def num_pages(self) -> int:
        """A page that several of its requests share counts once."""
        return len(self.page_ref_counts)


class RequestGroup(ResourceShare):
    def __init__(self, group_id: int, api_key: "KeyShare", prefill_order: int) -> None:
        super().__init__()
        self.group_id = group_id
        self.api_key = api_key
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.num_generated = 0  # tokens
        self.has_short_prompt = True  # This is judged from its first prompt, as the cache stood when that arrived.
        self.prefill_order = prefill_order  # The lowest goes first.

    @property
    def first_waiting(self) -> "Request":
        return next(iter(self.waiting))

    @property
    def is_short(self) -> bool:
        """Whether it may still turn out to be short. Nobody knows in advance how long an output will be."""
        return self.has_short_prompt and self.num_generated < SHORT_OUTPUT_TOKENS


class SortedGroups:
    """Groups, with the lowest sort key first. A group keeps its sort key while it is here, and no two are equal."""

    def __init__(self) -> None:
        self._sort_keys: dict[RequestGroup, tuple[int, ...]] = {}
        self._groups: list[RequestGroup] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __contains__(self, group: RequestGroup) -> bool:
        return group in self._sort_keys

    def add(self, group: RequestGroup, sort_key: tuple[int, ...]) -> None:
        self._sort_keys[group] = sort_key
        insort(self._groups, group, key=self._sort_keys.__getitem__)

    def discard(self, group: RequestGroup) -> None:
        if group in self._sort_keys:
            index = bisect_left(self._groups, self._sort_keys[group], key=self._sort_keys.__getitem__)
            del self._groups[index]
            del self._sort_keys[group]

    def peek(self, num_groups: int) -> list["Request"]:
        """Returns the first waiting request of each of the first groups."""
        return [group.first_waiting for group in self._groups[:num_groups]]


class KeyShare(ResourceShare):
    def __init__(self, api_key_id: bytes) -> None:
        super().__init__()
        self.api_key_id = api_key_id
        self.groups: dict[int, RequestGroup] = {}
        # A group with nothing running is in all three of these.
        self.by_arrival = SortedGroups()
        self.by_least_served = SortedGroups()  # short prompts first, then the least served, then the newest
        self.by_priority = SortedGroups()  # the lowest first, then the oldest
        self.partly_running: dict[RequestGroup, None] = {}  # groups with both running and waiting requests
        self.paused: dict[Request, None] = {}  # waiting requests that still have their pages
        self.last_admission_order = -1
        self.num_admissions = 0
        self.uses_priorities = False  # whether any of its requests has had a priority
        # `PrefillScheduler` keeps these two.
        self.virtual_token_counter = 0
        self.skipped_oldest_prefill = False


class FairShareQueue:
    """It is also told when a request starts or stops running, since the order of the waiting ones depends on that."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self.keys: dict[bytes, KeyShare] = {}
        self._kv_cache = kv_cache
        self._counter = itertools.count()

    def next_order(self) -> int:
        """Returns a number that is higher than every one before it."""
        return next(self._counter)

    def group_for(self, command: AddRequest) -> RequestGroup:
        """Creates the group and its key if they are new."""
        if command.api_key_id not in self.keys:
            self.keys[command.api_key_id] = KeyShare(command.api_key_id)
        key = self.keys[command.api_key_id]

        group_id = command.request_id if command.parent_id is None else command.parent_id
        if group_id not in key.groups:
            key.groups[group_id] = RequestGroup(group_id, key, self.next_order())
        return key.groups[group_id]

    def waiting_keys(self, max_keys: int) -> list[KeyShare]:
        """The keys with the fewest running requests come first, and equals take turns."""
        waiting = (key for key in self.keys.values() if key.by_arrival or key.partly_running)
        return heapq.nsmallest(max_keys, waiting, key=lambda key: (key.num_running, key.last_admission_order))

    def add(self, request: "Request") -> None:
        group = request.group
        if not (group.waiting or group.running):
            group.has_short_prompt = self._kv_cache.num_uncached_tokens(request) <= SHORT_PROMPT_TOKENS
        if request.command.priority:
            request.api_key.uses_priorities = True
        group.waiting[request] = None
        self._reindex(group, request.arrival_order)

    def mark_running(self, request: "Request") -> None:
        group = request.group
        key = request.api_key
        del group.waiting[request]
        key.paused.pop(request, None)
        key.last_admission_order = self.next_order()
        key.num_admissions += 1
        group.running[request] = None
        key.running[request] = None
        self._reindex(group)

    def requeue(self, request: "Request", is_paused: bool) -> None:
        """It keeps its place by arrival. At the back, a long request would wait again after every time slice."""
        group = request.group
        key = request.api_key
        del group.running[request]
        del key.running[request]
        group.waiting[request] = None
        group.waiting.move_to_end(request, last=False)
        if is_paused:
            key.paused[request] = None
        self._reindex(group, request.arrival_order)

    def clear_paused(self, request: "Request") -> None:
        """Records that a paused request has lost its pages. It goes on waiting."""
        del request.api_key.paused[request]

    def remove(self, request: "Request") -> None:
        group = request.group
        key = request.api_key
        for requests in (group.running, group.waiting, key.running, key.paused):
            requests.pop(request, None)
        self._reindex(group)

        if not (group.running or group.waiting):
            del key.groups[group.group_id]
        if not key.groups:
            del self.keys[key.api_key_id]

    def _reindex(self, group: RequestGroup, arrival_order: int | None = None) -> None:
        """Puts a group in those of its key's queues that its state calls for. By default it joins at the back."""
        key = group.api_key
        if group.waiting and group.running:
            key.partly_running[group] = None
        else:
            key.partly_running.pop(group, None)

        if group.running or not group.waiting:
            key.by_arrival.discard(group)
            key.by_least_served.discard(group)
            key.by_priority.discard(group)
            return
        if group in key.by_arrival:
            return

        if arrival_order is None:
            arrival_order = self.next_order()
        key.by_arrival.add(group, (arrival_order,))
        key.by_priority.add(group, (group.first_waiting.command.priority, arrival_order))

        num_prefill_pages = self._kv_cache.num_uncached_tokens(group.first_waiting) // PAGE_SIZE
        # Groups that have only just begun count as equally served, so the newest of them resumes first.
        num_served = min(group.num_generated, 1) if group.is_short else group.num_generated
        key.by_least_served.add(group, (not group.has_short_prompt, num_served, num_prefill_pages, -arrival_order))
