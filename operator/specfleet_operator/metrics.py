"""The operator's own Prometheus metrics."""

import asyncio
import collections
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specfleet_api.status import Status

PREFIX = "specfleet_operator"
LAG_PERIOD = 0.25  # seconds

REGISTRY = CollectorRegistry()
LEADER = Gauge(f"{PREFIX}_leader", "1 while this replica holds the Lease.", registry=REGISTRY)
RECONCILES = Counter(f"{PREFIX}_reconciles", "Rounds of observe, decide and act.", ["outcome"], registry=REGISTRY)
RECONCILE_SECONDS = Histogram(f"{PREFIX}_reconcile_seconds", "How long a round took.", registry=REGISTRY)
LOOP_LAG = Histogram(f"{PREFIX}_loop_lag_seconds", "How late a timer fired.", registry=REGISTRY)
SCRAPES = Counter(f"{PREFIX}_scrapes", "Readings of a pod's /stats.", ["outcome"], registry=REGISTRY)
API_REQUESTS = Counter(
    f"{PREFIX}_api_requests",
    "Requests to the API server, less watches.",
    ["method", "resource", "code"],
    registry=REGISTRY,
)

# A counter that appears with its first failure would hide that failure from `rate`.
for _outcome in ("ok", "conflict", "api_error", "error"):
    RECONCILES.labels(_outcome)
for _outcome in ("ok", "failed"):
    SCRAPES.labels(_outcome)


@dataclass
class Report:
    """What one deployment's worker last decided."""

    status: Status = field(default_factory=Status)
    desired: int | None = None
    events: collections.Counter[str] = field(default_factory=collections.Counter)


class Deployments(Collector):
    """Builds its series when asked, so that none outlives its deployment or its condition's reason."""

    def __init__(self) -> None:
        self.reports: dict[tuple[str, str], Report] = {}

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=("namespace", "deployment", *labels))

        condition = gauge("condition", "1 if a condition is True, 0 if it is False.", "type", "reason")
        k = gauge("k", "The ceiling on draft depth on the stable revision.")
        acceptance = gauge("acceptance_rate", "The stable revision's acceptance, as in status.")
        canary = gauge("canary_traffic_ratio", "The canary's share of the traffic.")
        replicas = gauge("replicas", "Pods that are desired, ready, and ready with readable statistics.", "state")
        events = CounterMetricFamily(f"{PREFIX}_events", "Events told.", labels=("namespace", "deployment", "reason"))
        for key, report in self.reports.items():
            if report.desired is None:
                continue
            status = report.status
            for each in status.conditions:
                if each.status != "Unknown":
                    condition.add_metric((*key, each.type, each.reason), each.status == "True")
            for family, value in ((k, status.k), (acceptance, status.acceptance_rate)):
                if value is not None:
                    family.add_metric(key, value)
            canary.add_metric(
                key, status.rollout.traffic_percent / 100 if status.rollout and status.canary_revision else 0
            )
            counts = {"desired": report.desired, "ready": status.ready_replicas, "scraped": status.scraped_replicas}
            for state, count in counts.items():
                replicas.add_metric((*key, state), count)
            for reason, count in report.events.items():
                events.add_metric((*key, reason), count)
        yield GaugeMetricFamily(f"{PREFIX}_resources", "Deployments that this replica reconciles.", len(self.reports))
        yield from (condition, k, acceptance, canary, replicas, events)


DEPLOYMENTS = Deployments()
REGISTRY.register(DEPLOYMENTS)
ProcessCollector(registry=REGISTRY)


@dataclass
class _Family(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def exposition() -> bytes:
    """A family at a time, with rests for the workers. In a thread, it would hold them up at every system call."""
    parts = []
    for family in list(REGISTRY.collect()):
        began = time.monotonic()
        parts.append(generate_latest(_Family(family)))
        await asyncio.sleep(3 * (time.monotonic() - began))
    return b"".join(parts)


async def measure_lag() -> None:
    """Everything shares one event loop, so its lag is the first sign of an operator short of CPU."""
    while True:
        due = time.monotonic() + LAG_PERIOD
        await asyncio.sleep(LAG_PERIOD)
        LOOP_LAG.observe(max(time.monotonic() - due, 0))
