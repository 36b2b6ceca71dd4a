"""Passive health checking: what real requests show about a pod.

Nothing here ejects a pod or opens a circuit, since a client may be to blame for what its request met. It marks the pod
as suspect, and `UpstreamProber` decides.
"""

import asyncio
import time
from http import HTTPStatus
from typing import Self

from specfleet_gateway.health.client import ProbeTemplate
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.proxy.request import PreparedRequest
from specfleet_gateway.routing.circuit_breaker import MAX_CONSECUTIVE_FAILURES
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.endpoints import GENERATION_ENDPOINTS

EARLY_PROBE_SHARE = 0.5  # of the latency limit


class OutlierDetector:
    def __init__(self, route_table: RouteTable, probe_template: ProbeTemplate) -> None:
        self._route_table = route_table
        self._probe_template = probe_template

    def record_success(self, pod: Upstream, request: PreparedRequest) -> None:
        is_chat = not request.is_grpc and GENERATION_ENDPOINTS[request.path].is_chat
        self._probe_template.update(request.authorization, request.model, is_chat)
        pod.num_consecutive_failures = 0
        revision = self._route_table.revisions.get(pod.route)
        if revision:
            revision.breaker.record_success()

    def record_failure(self, upstream: Upstream) -> None:
        revision = self._route_table.revisions.get(upstream.route)
        if upstream.is_fallback or not revision:
            return
        upstream.num_consecutive_failures += 1
        revision.breaker.record_failure()
        if upstream.num_consecutive_failures >= MAX_CONSECUTIVE_FAILURES or revision.breaker.is_failing:
            upstream.needs_urgent_probe = True


class FirstTokenTimer:
    """Times one attempt. Its first token counts as late as soon as the limit passes, since it may never come.

    A light streaming request should have its first token soon. So its pod is probed before the limit, and a pod that is
    really slow loses its traffic sooner.
    """

    def __init__(
        self, route_table: RouteTable, metrics: GatewayMetrics, upstream: Upstream, request: PreparedRequest
    ) -> None:
        self._metrics = metrics
        self._upstream = upstream
        self._revision = route_table.revision_with_breaker(upstream) if request.is_generation else None
        self._limit_seconds = route_table.latency_limit_seconds
        self._is_streaming = request.is_streaming
        self._is_expected_soon = request.is_streaming and request.is_light
        self._is_late = False
        self._started_at = time.monotonic()
        self._timers: list[asyncio.TimerHandle] = []

    def __enter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._timers.append(loop.call_later(self._limit_seconds * EARLY_PROBE_SHARE, self._request_urgent_probe))
        self._timers.append(loop.call_later(self._limit_seconds, self._on_limit_passed))
        return self

    def __exit__(self, *_: object) -> None:
        for timer in self._timers:
            timer.cancel()

    def record_response(self, status: int) -> None:
        if status != HTTPStatus.OK:
            return
        now = time.monotonic()
        if self._is_streaming:
            self._metrics.time_to_first_token.labels(self._upstream.route).observe(now - self._started_at)
        if self._revision and not self._is_late:
            self._revision.breaker.record_first_token(now, is_slow=False)

    def _request_urgent_probe(self) -> None:
        if self._revision and self._is_expected_soon:
            self._upstream.needs_urgent_probe = True

    def _on_limit_passed(self) -> None:
        self._is_late = True
        if self._revision:
            self._upstream.num_late_responses += 1
            self._request_urgent_probe()
