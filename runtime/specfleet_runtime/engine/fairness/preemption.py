"""Chooses whose pages to take when the cache is full."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.engine.fairness.batch_view import BatchView
from specfleet_runtime.engine.fairness.queue import SHORT_OUTPUT_TOKENS, SHORT_PROMPT_TOKENS, ResourceShare
from specfleet_runtime.engine.request import Request

MAX_BLOCKED_STEPS = 128  # A request that waits for pages lets those who overtook it keep theirs for this long.
MIN_STEPS_AFTER_BLOCKED = MAX_BLOCKED_STEPS // 4  # Once it is admitted, short requests leave it alone for this long.
MAX_TINY_TOKENS = PAGE_SIZE  # A short request that needs room for no more may always take it from its own API key.
MAX_SHORT_TOKENS = SHORT_PROMPT_TOKENS + SHORT_OUTPUT_TOKENS + PAGE_SIZE  # No short request needs room for more.


def choose_victim_for_growth(batch: BatchView) -> Request:
    """For when running requests need more pages. The newest goes, unless another key or group holds far more."""
    holders = [holder for holder in batch.page_holders() if holder is not batch.oldest]

    holders = _narrow_to_one_share(holders, share_of=attrgetter("api_key"))
    holders = _narrow_to_one_share(holders, share_of=attrgetter("group"))
    return max(holders, key=_preemption_priority)


def choose_victims_for_admission(batch: BatchView, newcomer: Request) -> list[Request] | None:
    """Returns those who must be preempted for the newcomer to fit, which may be nobody, or None if it has to wait."""
    # It leaves room for each running request to grow once, or somebody would be preempted as soon as one of them did.
    num_spare = 0 if newcomer.page_table else len(batch.running) * batch.kv_cache.pages_per_growth
    num_missing = batch.kv_cache.num_pages_to_admit(newcomer) + num_spare - batch.kv_cache.pool.num_free
    if num_missing <= 0:
        return []

    for rule in (_over_their_share, _yielding_to_short_request, _overtakers):
        victims = _fewest_that_suffice(batch, rule(batch, newcomer), newcomer, num_missing)
        if victims:
            return victims
    return None


def is_small(batch: BatchView, request: Request) -> bool:
    return request.group.is_short and _needs_at_most(batch, request, MAX_SHORT_TOKENS)


def _needs_at_most(batch: BatchView, request: Request, num_tokens: int) -> bool:
    """Only token pages count here, since the other kinds are few in a short request, or the same in all."""
    num_token_pages = request.num_missing_pages - len(batch.kv_cache.shared_pages(request))
    return num_token_pages * PAGE_SIZE <= num_tokens


def _narrow_to_one_share(holders: list[Request], share_of: Callable[[Request], ResourceShare]) -> list[Request]:
    """Returns the holders in the key, or the group, that has to give up a request.

    That is the one with the first request in the order of preemption, unless the one with the most pages would still
    hold as many after giving up a request of its own.
    """
    default_share = share_of(max(holders, key=_preemption_priority))
    largest_share = max(map(share_of, holders), key=attrgetter("num_pages"))

    holders_in_largest = [holder for holder in holders if share_of(holder) is largest_share]
    victim_in_largest = max(holders_in_largest, key=_preemption_priority)
    if largest_share.num_pages - len(victim_in_largest.pages) >= default_share.num_pages:
        return holders_in_largest
    return [holder for holder in holders if share_of(holder) is default_share]


def _fewest_that_suffice(
    batch: BatchView, candidates: Iterable[Request], newcomer: Request, num_missing: int
) -> list[Request] | None:
    """Takes candidates in order until they free enough pages. A shared page is freed only with its last holder."""
    victims = [victim for victim in candidates if victim is not newcomer and victim.admitted_step < batch.step]
    num_spare = batch.kv_cache.pages_per_growth
    if sum(len(victim.pages) + num_spare for victim in victims) < num_missing:
        return None

    ref_counts = batch.kv_cache.pool.ref_counts
    kept_by_newcomer = set(batch.kv_cache.shared_pages(newcomer))
    released = Counter[int]()
    for num_victims, victim in enumerate(victims, 1):
        released.update(victim.pages)
        freed = [page for page in victim.pages if released[page] == ref_counts[page] and page not in kept_by_newcomer]
        num_missing -= len(freed)
        if not newcomer.page_table and victim in victim.group.running:
            num_missing -= num_spare  # The victim no longer needs room to grow.
        if num_missing <= 0:
            return victims[:num_victims]
    return None


def _over_their_share(batch: BatchView, newcomer: Request) -> Iterator[Request]:
    """Requests whose key, or whose group within the newcomer's key, would still hold as many pages without them."""
    if not newcomer.can_displace:
        return
    num_needed = batch.kv_cache.num_pages_to_admit(newcomer)
    num_lost = Counter[ResourceShare]()

    def priority(holder: Request) -> tuple[int, tuple[bool, bool, int]]:
        return holder.api_key.num_pages, _preemption_priority(holder)

    for victim in sorted(batch.page_holders(), key=priority, reverse=True):
        is_same_key = victim.api_key is newcomer.api_key
        victim_share = victim.group if is_same_key else victim.api_key
        newcomer_share = newcomer.group if is_same_key else newcomer.api_key
        num_left = victim_share.num_pages - num_lost[victim_share] - len(victim.pages)
        if victim is not batch.oldest and num_left >= newcomer_share.num_pages + num_needed:
            num_lost[victim_share] += len(victim.pages)
            yield victim


def _yielding_to_short_request(batch: BatchView, newcomer: Request) -> Iterator[Request]:
    """A short request takes the few pages that it needs from any request that is paused or is not short."""
    if not newcomer.can_displace or not is_small(batch, newcomer) or newcomer.group.num_running:
        return

    # Within its key it must also be tiny, sure to end soon, or the only short one. Otherwise a busy client would have
    # most of its prompts prefilled twice.
    may_take_from_own_key = (
        _needs_at_most(batch, newcomer, MAX_TINY_TOKENS)
        or newcomer.command.max_tokens <= SHORT_OUTPUT_TOKENS
        or _is_only_short_request(newcomer)
    )

    def priority(holder: Request) -> tuple[bool, tuple[bool, bool, int]]:
        return holder is not batch.oldest, _preemption_priority(holder)

    for victim in sorted(batch.page_holders(), key=priority, reverse=True):
        if victim is batch.oldest and not _has_run_long_enough(batch, victim):
            continue
        if victim.api_key is newcomer.api_key:
            is_allowed = may_take_from_own_key
        else:
            is_allowed = victim.api_key.num_pages > newcomer.api_key.num_pages
        if is_allowed and (victim.is_paused or not victim.group.is_short):
            yield victim


def _is_only_short_request(request: Request) -> bool:
    """Of its key. Any other short ones that are waiting are at the front of `by_least_served`."""
    others = [*request.api_key.running, *request.api_key.by_least_served.peek(2)]
    return not any(other.group.is_short for other in others if other is not request)


def _has_run_long_enough(batch: BatchView, request: Request) -> bool:
    """A request that needs the whole cache alternates with short ones, and has to get somewhere each time."""
    if not request.has_progressed:
        return False
    return not request.was_blocked or batch.step - request.admitted_step >= MIN_STEPS_AFTER_BLOCKED


def _overtakers(batch: BatchView, newcomer: Request) -> list[Request]:
    """Paused requests and those that overtook the newcomer, once it has waited long or nothing is running."""
    if not batch.running:
        return sorted(batch.page_holders(max_paused_per_key=None), key=_preemption_priority, reverse=True)
    blocked_step = newcomer.blocked_step
    if blocked_step is None or batch.step - blocked_step < MAX_BLOCKED_STEPS:
        return []

    def has_overtaken(other: Request) -> bool:
        return other.is_paused or (other.admitted_step >= blocked_step and other.arrival_order > newcomer.arrival_order)

    victims = [holder for holder in batch.page_holders(max_paused_per_key=None) if has_overtaken(holder)]
    if not all(has_overtaken(other) for other in newcomer.api_key.running):
        # While its own key still runs earlier requests, it waits for those and takes nothing from other keys.
        victims = [victim for victim in victims if victim.api_key is newcomer.api_key]
    return sorted(victims, key=_preemption_priority, reverse=True)


def _preemption_priority(request: Request) -> tuple[bool, bool, int]:
    """The highest is preempted first: the paused, then those that are not short, and among equals the newest."""
    return request.is_paused, not request.group.is_short, request.arrival_order
