"""Chooses the next waiting request to admit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from specfleet_runtime.engine.fairness.batch_view import SEARCH_WINDOW, BatchView
from specfleet_runtime.engine.fairness.pausing import choose_request_to_pause
from specfleet_runtime.engine.fairness.preemption import choose_victims_for_admission, is_small
from specfleet_runtime.engine.request import Request

ADMISSIONS_PER_FAIR_TURN = 8  # One in this many of a key's admissions ignores priorities, so that nobody starves.


@dataclass(frozen=True)
class AdmissionChoice:
    request: Request
    to_preempt: list[Request]  # These give up their pages first.
    to_pause: Request | None  # This gives up its place in the batch.


def choose_admission(batch: BatchView) -> AdmissionChoice | None:
    """Also sets `blocked_step` on a request that is first in its key's queue and lacks pages."""
    # Once a candidate lacks pages, a later one may overtake it only if it is small or needs at most half as many.
    max_pages = None
    for request in _candidates(batch):
        if request.num_steps_in_flight:
            continue
        if max_pages is not None and not _may_overtake(batch, request, max_pages):
            continue

        to_pause = None
        if batch.is_full or not batch.admission.has_room_for(request):
            to_pause = choose_request_to_pause(batch, request)
            if to_pause is None:
                continue
        if batch.admission.late_requests([request]):
            continue

        to_preempt = choose_victims_for_admission(batch, request)
        if to_preempt is not None:
            if any(victim in victim.group.running for victim in to_preempt):
                to_pause = None  # The preemption frees a place in the batch too.
            return AdmissionChoice(request, to_preempt, to_pause)

        if max_pages is None:
            max_pages = batch.kv_cache.num_pages_to_admit(request) // 2
        if request.blocked_step is None and request.api_key.by_arrival.peek(1) == [request]:
            request.blocked_step = batch.step
    return None


def _may_overtake(batch: BatchView, request: Request, max_pages: int) -> bool:
    return batch.kv_cache.num_pages_to_admit(request) <= max_pages or is_small(batch, request)


def _candidates(batch: BatchView) -> Iterator[Request]:
    """A free place goes to whoever has waited longest. A place that has to be taken goes to the least served."""
    for key in batch.queue.waiting_keys(SEARCH_WINDOW):
        longest_waiting = key.by_arrival.peek(1)
        if key.partly_running:
            smallest_group = min(key.partly_running, key=attrgetter("num_running"))
            longest_waiting.append(smallest_group.first_waiting)
        least_served = key.by_least_served.peek(SEARCH_WINDOW)

        if batch.is_full:
            candidates = [*least_served, *longest_waiting]
        else:
            candidates = [*longest_waiting, *least_served, *islice(key.paused, 1)]
        if key.uses_priorities and (key.num_admissions + 1) % ADMISSIONS_PER_FAIR_TURN:
            candidates += key.by_priority.peek(SEARCH_WINDOW)
            candidates.sort(key=attrgetter("command.priority"))  # Equals keep their order.
        yield from dict.fromkeys(candidates)  # This drops duplicates and keeps the order.
