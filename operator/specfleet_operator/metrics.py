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
LAG_PERIOD_SECONDS = 0.25
RENDER_PAUSE_RATIO = 3  # Rendering /metrics takes at most a quarter of the event loop's time.

REGISTRY = CollectorRegistry()
LEADER = Gauge(f"{PREFIX}_leader", "1 while this replica holds the Lease.", registry=REGISTRY)
RECONCILES = Counter(f"{PREFIX}_reconciles", "Reconciles, by outcome.", ["outcome"], registry=REGISTRY)
RECONCILE_SECONDS = Histogram(f"{PREFIX}_reconcile_seconds", "How long a reconcile took.", registry=REGISTRY)
LOOP_LAG = Histogram(f"{PREFIX}_loop_lag_seconds", "How late a timer fired.", registry=REGISTRY)
SCRAPES = Counter(f"{PREFIX}_scrapes", "Scrapes of a pod's /stats.", ["outcome"], registry=REGISTRY)
API_REQUESTS = Counter(
    f"{PREFIX}_api_requests",
    "Requests to the API server, not counting watches.",
    ["method", "resource", "code"],
    registry=REGISTRY,
)

# Every outcome starts at zero. A counter that appeared with its first failure would hide that failure from `rate`.
for _outcome in ("ok", "conflict", "api_error", "error"):
    RECONCILES.labels(_outcome)
for _outcome in ("ok", "failed"):
    SCRAPES.labels(_outcome)


@dataclass
class DeploymentMetrics:
    """What one deployment's reconciler last decided."""

    status: Status = field(default_factory=Status)
    desired_replicas: int | None = None  # None until the first decision.
    events_by_reason: collections.Counter[str] = field(default_factory=collections.Counter)


def _deployment_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"{PREFIX}_{name}", description, labels=("namespace", "deployment", *labels))


def _canary_traffic_ratio(status: Status) -> float:
    if status.rollout and status.canary_revision:
        return status.rollout.traffic_percent / 100
    return 0


class DeploymentCollector(Collector):
    """Builds its series at each scrape, so that none outlives its deployment or its condition's reason."""

    def __init__(self) -> None:
        self.deployments: dict[tuple[str, str], DeploymentMetrics] = {}  # By namespace and name.

    def collect(self) -> Iterator[Metric]:
        conditions = _deployment_gauge("condition", "1 if a condition is True, 0 if it is False.", "type", "reason")
        k = _deployment_gauge("k", "The stable revision's maximum draft depth.")
        acceptance = _deployment_gauge("acceptance_rate", "The stable revision's acceptance rate, as in status.")
        speedup = _deployment_gauge("speedup", "The stable revision's decoding speed over that at K = 0.")
        hours_saved = _deployment_gauge("device_hours_saved", "The device time that speculation has saved.")
        learning = _deployment_gauge("learning", "1 while a replica learns a drafter.")
        canary = _deployment_gauge("canary_traffic_ratio", "The canary's share of the traffic.")
        replicas = _deployment_gauge("replicas", "Replicas that are desired, ready, and scraped.", "state")
        event_labels = ("namespace", "deployment", "reason")
        events = CounterMetricFamily(f"{PREFIX}_events", "Events recorded.", labels=event_labels)

        for key, deployment in self.deployments.items():
            if deployment.desired_replicas is None:
                continue
            status = deployment.status
            for condition in status.conditions:
                if condition.status != "Unknown":
                    conditions.add_metric((*key, condition.type, condition.reason), condition.status == "True")
            if status.k is not None:
                k.add_metric(key, status.k)
            if status.acceptance_rate is not None:
                acceptance.add_metric(key, status.acceptance_rate)
            if status.speedup is not None:
                speedup.add_metric(key, status.speedup)
                hours_saved.add_metric(key, status.device_hours_saved or 0)
            if status.learning:
                learning.add_metric(key, status.learning.phase == "Learning")
            canary.add_metric(key, _canary_traffic_ratio(status))
            replicas.add_metric((*key, "desired"), deployment.desired_replicas)
            replicas.add_metric((*key, "ready"), status.ready_replicas)
            replicas.add_metric((*key, "scraped"), status.scraped_replicas)
            for reason, count in deployment.events_by_reason.items():
                events.add_metric((*key, reason), count)

        num_deployments = len(self.deployments)
        yield GaugeMetricFamily(f"{PREFIX}_resources", "Deployments that this replica reconciles.", num_deployments)
        yield from (conditions, k, acceptance, speedup, hours_saved, learning, canary, replicas, events)


DEPLOYMENT_COLLECTOR = DeploymentCollector()
REGISTRY.register(DEPLOYMENT_COLLECTOR)
ProcessCollector(registry=REGISTRY)


@dataclass
class _SingleFamilyCollector(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def render() -> bytes:
    """Renders one metric family at a time, and pauses in between so that reconciles go on.

    A thread would be worse: the reconcilers would have to win the GIL back from it after every system call.
    """
    chunks = []
    for family in list(REGISTRY.collect()):
        started_at = time.monotonic()
        chunks.append(generate_latest(_SingleFamilyCollector(family)))
        await asyncio.sleep(RENDER_PAUSE_RATIO * (time.monotonic() - started_at))
    return b"".join(chunks)


async def measure_loop_lag() -> None:
    """Everything shares one event loop, so its lag is the first sign that the operator is short of CPU."""
    while True:
        due_at = time.monotonic() + LAG_PERIOD_SECONDS
        await asyncio.sleep(LAG_PERIOD_SECONDS)
        LOOP_LAG.observe(max(time.monotonic() - due_at, 0))
