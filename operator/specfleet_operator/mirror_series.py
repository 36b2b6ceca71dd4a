"""Turns successive scrapes of the gateways' mirror statistics into a history of how pairs of requests ended."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from specfleet_api.mirror import MirrorStats

MAX_AGE_SECONDS = 600.0
MAX_RUNS = 256  # This bounds the memory, and keeps totals within the 64 bits of a field of status.


@dataclass(frozen=True, slots=True)
class PairInterval:
    """The pairs that ended between two scrapes, at all the gateways together."""

    start: float
    end: float
    outcomes: Counter[str]


@dataclass(frozen=True)
class MirrorSeries:
    """It lives in the operator's memory. A new leader gets the totals back from the gateways, but not the intervals."""

    intervals: tuple[PairInterval, ...] = ()  # Only those in which a pair ended, oldest first.
    latest: dict[str, MirrorStats] = field(default_factory=dict)  # By run, including those of gateways that are gone.
    read_at: float = 0.0
    silent_seconds: float = 0.0  # The longest that any gateway reported in the last scrape.

    def after_reading(self, readings: Iterable[MirrorStats], now: float) -> "MirrorSeries":
        fresh = {stats.run: stats for stats in readings}
        outcomes: Counter[str] = Counter()
        for run, stats in fresh.items():
            earlier = self.latest[run].outcomes if run in self.latest else {}
            outcomes += Counter(stats.outcomes) - Counter(earlier)

        intervals = [interval for interval in self.intervals if interval.end > now - MAX_AGE_SECONDS]
        if outcomes:
            intervals.append(PairInterval(self.read_at, now, outcomes))
        runs = list((self.latest | fresh).items())
        return MirrorSeries(
            intervals=tuple(intervals),
            latest=dict(runs[-MAX_RUNS:]),
            read_at=now,
            silent_seconds=max((stats.silent_seconds for stats in fresh.values()), default=0.0),
        )

    @property
    def num_started(self) -> int:
        return sum(stats.started for stats in self.latest.values())

    def total(self, outcome: str) -> int:
        return sum(stats.outcomes.get(outcome, 0) for stats in self.latest.values())

    def intervals_since(self, since: float) -> list[PairInterval]:
        return [interval for interval in self.intervals if interval.start >= since]
