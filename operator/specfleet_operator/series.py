"""Turns successive scrapes of a pod's `/stats` into a bounded history of what happened between them."""

import marshal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar

from specfleet_api.refusals import Refusals
from specfleet_api.stats import PodStats, Probes

Key = TypeVar("Key")
Number = TypeVar("Number", int, float)

# Each of these names a field of both PodStats and the SLO.
LATENCIES = ("time_per_token", "time_to_first_token", "request_latency")

MAX_AGE_SECONDS = 1800.0
MAX_INTERVALS = 40
# Only a large fleet is scraped this rarely, and its pods get a shorter history to save memory.
SPARSE_SCRAPE_SECONDS = 2.4
MAX_SPARSE_INTERVALS = 8
STALE_SECONDS = 10.0  # After this long without a scrape, a pod's statistics count as unavailable.


def _sum_columns(rows: Iterable[list[float]]) -> list[float]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0.0)]


def _subtract(new: list[float], old: list[float]) -> list[float]:
    return [after - before for after, before in zip(new, old, strict=False)]


def _sum_by_key(tables: Iterable[Mapping[Key, Number]]) -> dict[Key, Number]:
    sums: dict[Key, Number] = {}
    for table in tables:
        for key, value in table.items():
            sums[key] = sums.get(key, 0) + value
    return sums


def _increases(old: Mapping[Key, Number], new: Mapping[Key, Number]) -> dict[Key, Number]:
    increases = {}
    for key, value in new.items():
        increase = value - old.get(key, 0)
        if increase > 0:
            increases[key] = increase
    return increases


def sum_probes(parts: Sequence[Probes]) -> Probes:
    return Probes(
        count=sum(part.count for part in parts),
        matched=sum(part.matched for part in parts),
        tokens=_sum_columns(part.tokens for part in parts),
        cost=_sum_columns(part.cost for part in parts),
    )


def _probes_between(old: Probes, new: Probes) -> Probes:
    return Probes(
        count=new.count - old.count,
        matched=new.matched - old.matched,
        tokens=_subtract(new.tokens, old.tokens),
        cost=_subtract(new.cost, old.cost),
    )


@dataclass(frozen=True, slots=True)
class RefusedRequests:
    """Counts of requests that got a 4xx status. Keys and model names appear as their fingerprints."""

    by_cause: dict[str, int] = field(default_factory=dict)
    by_length: dict[int, int] = field(default_factory=dict)
    by_name: dict[str, int] = field(default_factory=dict)
    by_key: dict[str, int] = field(default_factory=dict)


NONE_REFUSED = RefusedRequests()  # Most intervals share this instance, which saves memory.


def _sum_refused(parts: Sequence[RefusedRequests]) -> RefusedRequests:
    if all(part is NONE_REFUSED for part in parts):
        return NONE_REFUSED
    return RefusedRequests(
        by_cause=_sum_by_key(part.by_cause for part in parts),
        by_length=_sum_by_key(part.by_length for part in parts),
        by_name=_sum_by_key(part.by_name for part in parts),
        by_key=_sum_by_key(part.by_key for part in parts),
    )


def _refused_between(old: Refusals | None, new: Refusals | None) -> RefusedRequests:
    if old is None or new is None or old.by_cause == new.by_cause:
        return NONE_REFUSED
    return RefusedRequests(
        by_cause=_increases(old.by_cause, new.by_cause),
        by_length=_increases(old.by_length, new.by_length),
        by_name=_increases(old.by_name, new.by_name),
        by_key=_increases(old.keys.refused, new.keys.refused) if old.keys and new.keys else {},
    )


@dataclass(frozen=True, slots=True)
class StatsInterval:
    """What one pod did between two scrapes, or the sum of several such intervals."""

    start: float
    end: float
    busy_seconds: float = 0.0  # Time with traffic.
    queued_seconds: float = 0.0  # Time with requests waiting or preempted.
    # The histograms are marshalled, because as dicts they would be most of the operator's memory.
    latencies: dict[str, bytes] = field(default_factory=dict)
    succeeded: int = 0
    failed: int = 0
    probes: Probes = field(default_factory=Probes)
    # The engine's steps and their total time, by the same keys as a StepTimeProfile.
    steps: dict[str, int] = field(default_factory=dict)
    step_seconds: dict[str, float] = field(default_factory=dict)
    refused: RefusedRequests = NONE_REFUSED
    decode_seconds: float = 0.0
    plain_seconds: float = 0.0  # What the same decoding would have taken at K = 0.

    @property
    def num_completed(self) -> int:
        """The requests that were accepted and have ended, in success or failure."""
        return self.succeeded + self.failed

    def histogram(self, latency: str) -> dict[int, int]:
        return marshal.loads(self.latencies[latency]) if latency in self.latencies else {}


def merge_intervals(parts: Sequence[StatsInterval]) -> StatsInterval:
    return StatsInterval(
        start=min((part.start for part in parts), default=0.0),
        end=max((part.end for part in parts), default=0.0),
        busy_seconds=sum(part.busy_seconds for part in parts),
        queued_seconds=sum(part.queued_seconds for part in parts),
        latencies={name: marshal.dumps(_sum_by_key(part.histogram(name) for part in parts)) for name in LATENCIES},
        succeeded=sum(part.succeeded for part in parts),
        failed=sum(part.failed for part in parts),
        probes=sum_probes([part.probes for part in parts]),
        steps=_sum_by_key(part.steps for part in parts),
        step_seconds=_sum_by_key(part.step_seconds for part in parts),
        refused=_sum_refused([part.refused for part in parts]),
        decode_seconds=sum(part.decode_seconds for part in parts),
        plain_seconds=sum(part.plain_seconds for part in parts),
    )


def interval_between(old: PodStats, new: PodStats, start: float, end: float) -> StatsInterval:
    old_times = old.engine.step_times
    new_times = new.engine.step_times
    steps = _increases(
        old={key: time.count for key, time in old_times.items()},
        new={key: time.count for key, time in new_times.items()},
    )
    old_seconds = {key: time.seconds for key, time in old_times.items()}
    step_seconds = {key: new_times[key].seconds - old_seconds.get(key, 0) for key in steps}

    latencies = {name: _increases(getattr(old, name).counts, getattr(new, name).counts) for name in LATENCIES}
    succeeded = new.succeeded - old.succeeded
    failed = new.failed - old.failed
    probes = _probes_between(old.engine.probes, new.engine.probes)

    had_traffic = steps or succeeded or failed or probes.count or any(latencies.values())
    had_queue = new.engine.waiting or new.engine.preemptions > old.engine.preemptions
    return StatsInterval(
        start=start,
        end=end,
        busy_seconds=end - start if had_traffic else 0.0,
        queued_seconds=end - start if had_queue else 0.0,
        latencies={name: marshal.dumps(counts) for name, counts in latencies.items()},
        succeeded=succeeded,
        failed=failed,
        probes=probes,
        steps=steps,
        step_seconds=step_seconds,
        refused=_refused_between(old.refusals, new.refusals),
        decode_seconds=new.engine.decode_times.seconds - old.engine.decode_times.seconds,
        plain_seconds=new.engine.decode_times.plain_seconds - old.engine.decode_times.plain_seconds,
    )


def _has_counter_reset(interval: StatsInterval) -> bool:
    return min(interval.succeeded, interval.failed, interval.probes.count, interval.probes.matched) < 0


def _compact(intervals: list[StatsInterval], now: float) -> None:
    """Merges neighbours, in place, until the history is within its limit. The recent past keeps the finest detail."""
    # It takes three long intervals in a row, so that one missed scrape costs a rollout none of its evidence.
    is_sparse = all(interval.end - interval.start >= SPARSE_SCRAPE_SECONDS for interval in intervals[-3:])
    limit = MAX_SPARSE_INTERVALS if is_sparse else MAX_INTERVALS

    def merged_length_over_age(index: int) -> float:
        start = intervals[index].start
        return (intervals[index + 1].end - start) / (now - start)

    while len(intervals) > limit:
        index = min(range(len(intervals) - 1), key=merged_length_over_age)
        intervals[index : index + 2] = [merge_intervals(intervals[index : index + 2])]


@dataclass(frozen=True)
class StatsSeries:
    """One pod's history. It lives in the operator's memory, so a new leader starts with an empty one."""

    intervals: tuple[StatsInterval, ...] = ()  # Only those with traffic or refusals, oldest first.
    latest: PodStats | None = None
    read_at: float = 0.0  # When `latest` was scraped.
    first_read_at: float = 0.0
    first_tried_at: float | None = None  # When the first scrape began, whether or not it succeeded.
    last_busy_at: float | None = None  # The end of the last interval with traffic.
    reconnected_at: float = 0.0  # When it was last read again after a time in which it ran but could not be reached.

    def after_reading(self, stats: PodStats, now: float) -> "StatsSeries":
        intervals = [interval for interval in self.intervals if interval.end > now - MAX_AGE_SECONDS]
        last_busy_at = self.last_busy_at
        reconnected_at = self.reconnected_at

        # A restarted runtime counts from zero again, so its first scrape has nothing to be compared with.
        if self.latest and self.latest.boot == stats.boot:
            if now - self.read_at >= STALE_SECONDS:
                reconnected_at = now
            interval = interval_between(self.latest, stats, self.read_at, now)
            if (interval.busy_seconds or interval.refused.by_cause) and not _has_counter_reset(interval):
                intervals.append(interval)
                if interval.busy_seconds:
                    last_busy_at = now

        _compact(intervals, now)
        return StatsSeries(
            intervals=tuple(intervals),
            latest=stats,
            read_at=now,
            first_read_at=self.first_read_at if self.latest else now,
            first_tried_at=self.first_tried_at,
            last_busy_at=last_busy_at,
            reconnected_at=reconnected_at,
        )

    def intervals_since(self, since: float) -> list[StatsInterval]:
        return [interval for interval in self.intervals if interval.start >= since]

    def traffic_since(self, since: float) -> list[StatsInterval]:
        """Leaves out intervals with nothing but refusals, or any stranger could make an idle pod look used."""
        intervals = self.intervals_since(since)
        return [interval for interval in intervals if interval.busy_seconds or not interval.refused.by_cause]

    def fresh_stats(self, now: float) -> PodStats | None:
        return self.latest if now - self.read_at < STALE_SECONDS else None

    def is_unreadable(self, now: float) -> bool:
        """False until there has been time to scrape the pod, so that a new pod or a new leader raises no alarm."""
        return self.first_tried_at is not None and now - max(self.first_tried_at, self.read_at) >= STALE_SECONDS

    def idle_seconds(self, now: float) -> float:
        stats = self.fresh_stats(now)
        if stats and (stats.engine.running or stats.engine.waiting):
            return 0.0
        return now - (self.last_busy_at or self.first_tried_at or 0.0)


def total_since(all_series: Iterable[StatsSeries], since: float) -> StatsInterval:
    """The traffic of several pods, summed into one interval."""
    return merge_intervals([interval for series in all_series for interval in series.traffic_since(since)])
