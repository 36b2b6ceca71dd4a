"""What the router remembers of a request between its attempts, and when and where it is tried again.

Envoy does the retrying: it keeps the body, and sends each attempt to the router as a new ext_proc stream with the same
retry key. That key is random and never leaves the gateway. The request's id would not do: two clients may send the
same one, and each must get only its own body and placeholders.
"""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from opentelemetry.context import Context

from specfleet_gateway.envoy.config import MAX_ATTEMPTS, RETRY_HEADER
from specfleet_gateway.envoy.ext_proc import ResponseStart
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.proxy.outlier_detection import OutlierDetector
from specfleet_gateway.proxy.request import PreparedRequest
from specfleet_gateway.routing.access import AUTH_FAILURE_STATUSES, AccessControl
from specfleet_gateway.routing.load_balancer import LoadBalancer
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_gateway.routing.upstream import Upstream, was_relayed
from specfleet_protocol.errors import RequestError
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease, current_lease

RETRY_WAIT_SECONDS = 5  # A request is forgotten if Envoy does not bring it back within this time.


@dataclass
class RetryState:
    request: PreparedRequest
    revision_name: str | None  # The round robin chooses once for all attempts.
    trace_context: Context
    lease: MemoryLease
    tried: list[Upstream] = field(default_factory=list)
    is_attempt_unresolved: bool = False  # The router has seen no outcome of the last attempt.
    error_message: str = "The gateway has no backend to send the request to."

    @property
    def upstream(self) -> Upstream:
        """The upstream of the latest attempt."""
        return self.tried[-1]


class RetryStore:
    """Holds the state and the memory lease of each request that may be tried again, by retry key."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._states: dict[str, RetryState] = {}

    def get(self, retry_key: str) -> RetryState | None:
        return self._states.get(retry_key)

    def add(self, retry_key: str, state: RetryState) -> None:
        self._states[retry_key] = state

    def remove(self, retry_key: str) -> None:
        """Called during an attempt that no other can follow. The lease lasts until that attempt ends."""
        self._states.pop(retry_key, None)

    @contextmanager
    def attempt(self, retry_key: str, caller: Hashable) -> Iterator[MemoryLease]:
        """Envoy keeps a request's body until its response ends, so one lease lasts across all its attempts."""
        if retry_key in self._states:
            lease = self._states[retry_key].lease
        else:
            lease = MemoryLease(self._budget, caller)
            lease.on_evict = partial(self._forget, retry_key)  # This handles an eviction between two attempts.
        lease.set_waiting(False)
        current_lease.set(lease)

        try:
            yield lease
        except RequestError:
            self.remove(retry_key)
            raise
        finally:
            state = self._states.get(retry_key)
            if state:
                lease.set_waiting(True)  # The client may have left, in which case no other attempt comes.
                loop = asyncio.get_running_loop()
                loop.call_later(RETRY_WAIT_SECONDS, self._forget_unless_retried, retry_key, len(state.tried))
            else:
                lease.release()

    def _forget(self, retry_key: str) -> None:
        state = self._states.pop(retry_key, None)
        if state:
            state.lease.release()

    def _forget_unless_retried(self, retry_key: str, num_attempts: int) -> None:
        state = self._states.get(retry_key)
        if state and len(state.tried) == num_attempts:
            self._forget(retry_key)


class FailoverPolicy:
    """Chooses the upstream of each attempt, and decides from its response whether another attempt follows."""

    def __init__(
        self, route_table: RouteTable, access: AccessControl, outliers: OutlierDetector, metrics: GatewayMetrics
    ) -> None:
        self._route_table = route_table
        self._access = access
        self._outliers = outliers
        self._metrics = metrics
        self._load_balancer = LoadBalancer()

    def choose_upstream(self, state: RetryState) -> Upstream:
        # When a connection breaks, Envoy may bring the request back without showing the router any response.
        connection_broke = state.is_attempt_unresolved
        if connection_broke:
            # The request itself may have broken it, so only a health check marks the upstream as down.
            state.upstream.health_check_requested.set()
            self._abandon_attempt(state, "broken", "closed the connection, or took none")

        candidates = self._candidates(state)
        if not candidates and connection_broke and len(state.tried) == 1:
            candidates = state.tried  # The upstream may just have been closing a kept-alive connection.
        if not candidates:
            raise RequestError(state.error_message, HTTPStatus.SERVICE_UNAVAILABLE, code="no_backend")

        upstream = self._load_balancer.pick(candidates, state.request.prefixes)
        state.tried.append(upstream)
        state.is_attempt_unresolved = True
        return upstream

    def can_fail_over(self, state: RetryState) -> bool:
        return any(upstream.is_available for upstream in self._candidates(state))

    def resolve_attempt(self, state: RetryState, response: ResponseStart | None) -> str | None:
        """Records the attempt's outcome. Returns the reason to retry, or None if the client gets this response."""
        if response is None:
            return self._abandon_attempt(state, "silent", "gave no sign of life")
        if RETRY_HEADER in response.headers:
            # This is Envoy's own reply. Not every one reaches the router, so `choose_upstream` records them all.
            return "broken"

        status = response.status
        if HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR:
            self._route_table.shuffle_revisions()

        if state.upstream.is_fallback and status in AUTH_FAILURE_STATUSES:
            return self._abandon_attempt(state, "refused", "refused the gateway's key")
        if status == HTTPStatus.TOO_MANY_REQUESTS and self.can_fail_over(state):
            return self._abandon_attempt(state, "busy", f"answered {status}")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR and self.can_fail_over(state):
            return self._abandon_attempt(state, "failed", f"answered {status}")

        if not state.upstream.is_fallback:
            self._record_pod_response(state.upstream, state.request, status)
        return None

    def _candidates(self, state: RetryState) -> list[Upstream]:
        if len(state.tried) >= MAX_ATTEMPTS:
            return []
        request = state.request

        def may_use_fallback(fallback: Upstream) -> bool:
            if was_relayed(request.client_headers) or (request.is_grpc and not fallback.grpc_port):
                return False
            return self._access.may_use(fallback, request.authorization)

        return self._route_table.candidates(state.revision_name, state.tried, may_use_fallback)

    def _abandon_attempt(self, state: RetryState, reason: str, what_upstream_did: str) -> str:
        """Returns `reason`, which is a label of the retries_total metric."""
        upstream = state.upstream
        state.is_attempt_unresolved = False
        state.error_message = f"No backend could answer. The last, of {upstream.route}, {what_upstream_did}."
        self._metrics.retries.labels(upstream.route, reason).inc()
        if reason != "busy":
            self._outliers.record_failure(upstream)
        return reason

    def _record_pod_response(self, pod: Upstream, request: PreparedRequest, status: int) -> None:
        if status in AUTH_FAILURE_STATUSES:
            self._access.record_refused(request.authorization)
        elif status == HTTPStatus.OK and request.is_generation:
            self._access.record_accepted(request.authorization)
            self._outliers.record_success(pod, request)
