"""A pod's counters, turned into what happened between one reading and the next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import zip_longest
from operator import add

from specfleet_api.stats import PodStats

LATENCIES = ("time_per_token", "time_to_first_token", "request_latency")  # named alike in PodStats and the SLO
MAX_INTERVALS = 40
HORIZON = 1800.0  # seconds
STALE = 10.0  # seconds without a reading, after which a pod's statistics count as unavailable


def _sum(first: list[float], second: list[float], sign: int = 1) -> list[float]:
    return [a + sign * b for a, b in zip_longest(first, second, fillvalue=0.0)]


@dataclass(frozen=True)
class Interval:
    start: float
    end: float
    busy: float = 0.0  # seconds with traffic
    queued: float = 0.0  # seconds with requests waiting or preempted
    latencies: dict[str, Counter[int]] = field(default_factory=dict)
    succeeded: int = 0
    failed: int = 0
    probes: int = 0
    matched: int = 0
    probe_tokens: list[float] = field(default_factory=list)
    probe_cost: list[float] = field(default_factory=list)
    steps: Counter[str] = field(default_factory=Counter)
    step_seconds: dict[str, float] = field(default_factory=dict)

    def __add__(self, other: "Interval") -> "Interval":
        steps = self.steps + other.steps
        return Interval(
            start=min(self.start, other.start),
            end=max(self.end, other.end),
            busy=self.busy + other.busy,
            queued=self.queued + other.queued,
            latencies={name: self.histogram(name) + other.histogram(name) for name in LATENCIES},
            succeeded=self.succeeded + other.succeeded,
            failed=self.failed + other.failed,
            probes=self.probes + other.probes,
            matched=self.matched + other.matched,
            probe_tokens=_sum(self.probe_tokens, other.probe_tokens),
            probe_cost=_sum(self.probe_cost, other.probe_cost),
            steps=steps,
            step_seconds={key: self.step_seconds.get(key, 0) + other.step_seconds.get(key, 0) for key in steps},
        )

    def histogram(self, name: str) -> Counter[int]:
        return self.latencies.get(name) or Counter()


def between(old: PodStats, new: PodStats, start: float, end: float) -> Interval:
    before, after = old.engine, new.engine
    steps = Counter({key: time.count for key, time in after.step_times.items()})
    steps -= Counter({key: time.count for key, time in before.step_times.items()})
    earlier = {key: time.seconds for key, time in before.step_times.items()}
    latencies = {name: Counter(getattr(new, name).counts) - Counter(getattr(old, name).counts) for name in LATENCIES}
    succeeded, failed = new.succeeded - old.succeeded, new.failed - old.failed
    return Interval(
        start=start,
        end=end,
        busy=end - start if steps or succeeded or failed or any(latencies.values()) else 0.0,
        queued=end - start if after.waiting or after.preemptions > before.preemptions else 0.0,
        latencies=latencies,
        succeeded=succeeded,
        failed=failed,
        probes=after.probes.count - before.probes.count,
        matched=after.probes.matched - before.probes.matched,
        probe_tokens=_sum(after.probes.tokens, before.probes.tokens, -1),
        probe_cost=_sum(after.probes.cost, before.probes.cost, -1),
        steps=steps,
        step_seconds={key: after.step_times[key].seconds - earlier.get(key, 0) for key in steps},
    )


@dataclass(frozen=True)
class Series:
    """Intervals with traffic, oldest first. Older ones are merged, so a long past fits in bounded memory."""

    intervals: tuple[Interval, ...] = ()
    latest: PodStats | None = None
    read_at: float = 0.0
    first_read: float = 0.0
    first_tried: float | None = None

    def after_reading(self, stats: PodStats, now: float) -> "Series":
        intervals = [interval for interval in self.intervals if interval.end > now - HORIZON]
        if self.latest and self.latest.boot == stats.boot:
            interval = between(self.latest, stats, self.read_at, now)
            if interval.busy:
                intervals.append(interval)
        if len(intervals) > MAX_INTERVALS:
            pairs = range(len(intervals) - 1)
            i = min(pairs, key=lambda i: (intervals[i + 1].end - intervals[i].start) / (now - intervals[i].start))
            intervals[i : i + 2] = [intervals[i] + intervals[i + 1]]
        return Series(tuple(intervals), stats, now, self.first_read if self.latest else now, self.first_tried)

    def since(self, time: float) -> list[Interval]:
        return [interval for interval in self.intervals if interval.start >= time]

    def fresh(self, now: float) -> PodStats | None:
        return self.latest if now - self.read_at < STALE else None

    def unreadable(self, now: float) -> bool:
        """False until there has been time to read it, so that a new pod or a new leader raises no alarm."""
        return self.first_tried is not None and now - max(self.first_tried, self.read_at) >= STALE

    def idle_for(self, now: float) -> float:
        stats = self.fresh(now)
        if stats and (stats.engine.running or stats.engine.waiting):
            return 0.0
        return now - (self.intervals[-1].end if self.intervals else self.first_tried or 0.0)


def total(series: Iterable[Series], since: float) -> Interval:
    return reduce(add, (interval for one in series for interval in one.since(since)), Interval(since, since))
