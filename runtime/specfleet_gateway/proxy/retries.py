"""Where a request goes, and when it is tried again, until it has a response that its client should get."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import dropwhile

from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.mirror.sender import MirrorSender
from specfleet_gateway.proxy.attempt import Attempt
from specfleet_gateway.proxy.egress import Egress
from specfleet_gateway.proxy.outlier_detection import FirstTokenTimer, OutlierDetector
from specfleet_gateway.proxy.race import RETRY_PAUSE_SECONDS
from specfleet_gateway.proxy.request import RequestState
from specfleet_gateway.routing.access import AUTH_FAILURE_STATUSES, AccessControl
from specfleet_gateway.routing.load_balancer import LoadBalancer
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_gateway.routing.upstream import Upstream, was_relayed
from specfleet_protocol.errors import RequestError

MAX_ATTEMPTS = 6
# A pod that keeps falling silent may never finish a request, so after this many its hedges run to their end.
MAX_WITHDRAWN_HEDGES = 2


@dataclass
class Upstreams:
    """What all requests share in reaching an upstream."""

    route_table: RouteTable
    access: AccessControl
    outliers: OutlierDetector
    egress: Egress
    mirror: MirrorSender
    metrics: GatewayMetrics
    timeout_seconds: float  # for which a request that has lost its pod waits for another
    dead_after_seconds: float
    load_balancer: LoadBalancer = field(default_factory=LoadBalancer)


class Failover:
    """The `Contest` for the start of one request's response."""

    def __init__(self, upstreams: Upstreams, state: RequestState) -> None:
        self._upstreams = upstreams
        self._route_table = upstreams.route_table
        self._state = state
        self._request = state.request
        # The round robin chooses once for all attempts.
        self._revision_name = self._route_table.next_revision() if self._request.is_generation else None
        self._tried: list[Upstream] = []
        self._seemed_up: set[Upstream] = set()  # when they were tried
        self._retry_at: dict[Upstream, float] = {}  # for those that seemed up, and then broke the connection
        self._num_withdrawn_hedges = 0
        self._error_message = "The gateway has no backend to send the request to."

    def next_attempt(self, running: Collection[Attempt]) -> Attempt | None:
        has_attempts_left = len(self._tried) < MAX_ATTEMPTS
        candidates = self._candidates(running) if has_attempts_left else []
        if not candidates:
            # A request that has lost its upstream waits for one. A request that found none up does not.
            if running or (self._retry_at and has_attempts_left):
                return None
            raise self._no_backend()

        if running and self._tried[-1] in (attempt.upstream for attempt in running):
            self._record_failure(list(running)[-1], "silent", "gave no sign of life")
        upstream = self._upstreams.load_balancer.pick(candidates, self._request.prefixes)
        self._tried.append(upstream)
        if upstream.is_up:
            self._seemed_up.add(upstream)
        attempt = Attempt(self._upstreams.egress, self._state, upstream)
        self._upstreams.mirror.offer(self._upstreams.egress, self._state, attempt)
        return attempt

    def withdraw_hedges(self, running: Collection[Attempt]) -> list[Attempt]:
        """Once a silent upstream responds again, the attempts that were started after its own only add load."""
        if self._request.is_streaming or self._num_withdrawn_hedges >= MAX_WITHDRAWN_HEDGES:
            return []
        from_first_responsive = list(dropwhile(lambda attempt: not attempt.upstream.is_responsive, running))
        if not from_first_responsive:
            return []

        kept, *later = from_first_responsive
        kept.is_in_doubt = False
        hedges = [attempt for attempt in later if not attempt.has_response_begun]
        for hedge in hedges:
            self._tried.remove(hedge.upstream)  # It has not failed, and the request may need it again.
        self._num_withdrawn_hedges += len(hedges)
        return hedges

    async def advance(self, attempt: Attempt) -> None:
        with FirstTokenTimer(self._route_table, self._upstreams.metrics, attempt.upstream, self._request) as timer:
            await attempt.advance()
            if not attempt.is_broken:
                timer.record_response(attempt.status)

    def accepts(self, attempt: Attempt, running: Collection[Attempt]) -> bool:
        upstream = attempt.upstream
        if attempt.is_broken:
            if upstream in self._seemed_up:
                self._retry_at[upstream] = time.monotonic() + RETRY_PAUSE_SECONDS
            self._record_failure(attempt, "broken", "closed the connection, or took none")
            return False

        status = attempt.status
        if HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR:
            self._route_table.shuffle_revisions()

        if upstream.is_fallback and status in AUTH_FAILURE_STATUSES:
            self._record_failure(attempt, "refused", "refused the gateway's key")
            return False
        is_busy = status == HTTPStatus.TOO_MANY_REQUESTS
        if (is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR) and (running or self._can_fail_over(is_busy)):
            self._record_failure(attempt, "busy" if is_busy else "failed", f"answered {status}")
            return False

        if not upstream.is_fallback:
            self._record_pod_response(upstream, status)
        return True

    def timeout_error(self) -> RequestError:
        if not self._retry_at:
            self._error_message = f"No backend could answer. The last, of {self._tried[-1].route}, fell silent."
        return self._no_backend()

    def _no_backend(self) -> RequestError:
        return RequestError(self._error_message, HTTPStatus.SERVICE_UNAVAILABLE, code="no_backend")

    def _candidates(self, running: Collection[Attempt]) -> list[Upstream]:
        untried = self._untried()
        candidates = [upstream for upstream in untried if upstream.is_responsive] or self._second_chances(running)
        if not running:
            return candidates or untried  # The last resort is an upstream that seems to be down.

        # While an upstream has been silent only for a moment, the request stays within its route.
        live_routes = {attempt.upstream.route for attempt in running if attempt.upstream.is_up}
        return [upstream for upstream in candidates if not live_routes or upstream.route in live_routes]

    def _untried(self) -> list[Upstream]:
        request = self._request

        def may_use_fallback(fallback: Upstream) -> bool:
            if was_relayed(request.client_headers) or (request.is_grpc and not fallback.grpc_port):
                return False
            return self._upstreams.access.may_use(fallback, request.authorization)

        return self._route_table.candidates(self._revision_name, self._tried, may_use_fallback)

    def _second_chances(self, running: Collection[Attempt]) -> list[Upstream]:
        """An upstream that broke a connection may only have been closing it, or may have come back since."""
        busy = {attempt.upstream for attempt in running}
        now = time.monotonic()
        rested = [upstream for upstream, retry_at in self._retry_at.items() if now >= retry_at and upstream not in busy]
        return [upstream for upstream in rested if upstream.is_responsive and upstream.is_listed][:1]

    def _can_fail_over(self, is_busy: bool) -> bool:
        """After a failure, even a silent upstream is worth a try. After a 429, the client had better hear at once."""
        if len(self._tried) >= MAX_ATTEMPTS:
            return False
        return any(one.is_available or (one.is_silent and not is_busy) for one in self._candidates(running=[]))

    def _record_failure(self, attempt: Attempt, reason: str, what_upstream_did: str) -> None:
        """`reason` is a label of the retries_total metric."""
        upstream = attempt.upstream
        attempt.mark_failed(reason)
        self._error_message = f"No backend could answer. The last, of {upstream.route}, {what_upstream_did}."
        self._upstreams.metrics.retries.labels(upstream.route, reason).inc()
        if reason != "busy":
            self._upstreams.outliers.record_failure(upstream)

    def _record_pod_response(self, pod: Upstream, status: int) -> None:
        request = self._request
        if status in AUTH_FAILURE_STATUSES:
            self._upstreams.access.record_refused(request.authorization)
        elif status == HTTPStatus.OK and request.is_generation:
            self._upstreams.access.record_accepted(request.authorization)
            self._upstreams.outliers.record_success(pod, request)
