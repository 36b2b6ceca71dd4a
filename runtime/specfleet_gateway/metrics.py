"""The router's Prometheus metrics. Envoy's are served beside them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specfleet_gateway.routing.route_table import RouteTable
from specfleet_serving.resources.memory_budget import MemoryBudget

PREFIX = "specfleet_gateway_"
TTFT_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.8, 1.2, 2, 3, 5, 10, 30, 60)
RESUME_REASONS = ("broken", "silent", "leaving")
BREAK_REASONS = ("not_resumable", "no_pod", "too_many_failures", "gateway")


class GatewayMetrics(Collector):
    def __init__(self, route_table: RouteTable, budget: MemoryBudget) -> None:
        self._route_table = route_table
        self._budget = budget
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.requests = self._counter("requests", "Responses begun, by route and status.", ["route", "code"])
        self.retries = self._counter("retries", "Attempts abandoned, by route and reason.", ["route", "reason"])
        self.streams_resumed = self._counter(
            "streams_resumed", "Streams that went on from another pod, by route and reason.", ["route", "reason"]
        )
        self.streams_broken = self._counter(
            "streams_broken",
            "Responses that broke off after they began, by route and reason.",
            ["route", "reason"],
        )
        self.resume_pause = Histogram(
            f"{PREFIX}resume_pause_seconds",
            "From a stream's last bytes from one pod to its first from the next.",
            ["route"],
            registry=self.registry,
            buckets=TTFT_BUCKETS_SECONDS,
        )
        self.mirrored_requests = self._counter(
            "mirrored_requests", "Copies of requests for a canary, by how they compared.", ["revision", "outcome"]
        )
        self.redactions = self._counter("redactions", "Values replaced in requests.", ["kind"])
        self.time_to_first_token = Histogram(
            f"{PREFIX}time_to_first_token_seconds",
            "From forwarding a streaming request to its first token.",
            ["route"],
            registry=self.registry,
            buckets=TTFT_BUCKETS_SECONDS,
        )

    def collect(self) -> Iterator[Metric]:
        """The gauges are read from the route table and the budget at each scrape."""
        circuits = GaugeMetricFamily(f"{PREFIX}circuit_open", "1 while fallbacks come first.", labels=["revision"])
        upstreams_by_route = {fallback.route: [fallback] for fallback in self._route_table.fallbacks}
        for revision in self._route_table.revisions.values():
            circuits.add_metric([revision.name], revision.breaker.is_open)
            upstreams_by_route[revision.name] = revision.pods
        if self._route_table.mirror:
            upstreams_by_route[self._route_table.mirror.spec.revision] = [self._route_table.mirror.pod]
        yield circuits

        up = GaugeMetricFamily(f"{PREFIX}targets_up", "Pods or fallbacks that pass health checks.", labels=["route"])
        active = GaugeMetricFamily(f"{PREFIX}requests_active", "Requests in flight.", labels=["route"])
        for route, upstreams in upstreams_by_route.items():
            up.add_metric([route], sum(upstream.is_up for upstream in upstreams))
            active.add_metric([route], sum(upstream.num_active_requests for upstream in upstreams))
            self._start_stream_counters(route)
        yield up
        yield active

        yield GaugeMetricFamily(f"{PREFIX}held_bytes", "What counts against --max-held.", self._budget.used)

    def _start_stream_counters(self, route: str) -> None:
        """Prometheus sees no increase in a series that first appears at 1, and these events are rare."""
        for reason in RESUME_REASONS:
            self.streams_resumed.labels(route, reason)
        for reason in BREAK_REASONS:
            self.streams_broken.labels(route, reason)

    def _counter(self, name: str, description: str, labels: list[str]) -> Counter:
        return Counter(PREFIX + name, description, labels, registry=self.registry)
