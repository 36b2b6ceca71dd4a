"""Chooses the requests to copy, and keeps the copies within bounds.

The canary gets what one stable pod, the source, gets. A random sample would have the same size, but would lose the
prefix cache hits of each conversation's later turns. While the source is idle, other pods' requests are copied, one at
a time, so that thin traffic still gives evidence.

Copies have a memory budget of their own. They therefore count against no caller, and evict no client's request.
"""

import asyncio
import math
import time
import uuid
from collections import Counter
from dataclasses import replace

from opentelemetry.trace import INVALID_SPAN, NoOpTracer

from specfleet_api.mirror import MirrorStats, PairOutcome
from specfleet_gateway.envoy.access_log import Outcome
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.mirror.pair import Pair
from specfleet_gateway.proxy.attempt import Attempt
from specfleet_gateway.proxy.egress import Egress
from specfleet_gateway.proxy.request import PreparedRequest, RequestState
from specfleet_gateway.routing.route_table import MirrorRoute, RouteTable
from specfleet_protocol.errors import RequestError
from specfleet_protocol.request_id import REQUEST_ID_HEADER, make_mirror_id
from specfleet_serving.observability.faults import internal_error
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease, current_lease

BUDGET_SHARE = 1 / 8  # Copies may hold this share of --max-held, on top of it.
IDLE_SOURCE_SECONDS = 5.0
# A canary that falls behind may have this many times the source's requests, and a few more.
MAX_BACKLOG_RATIO = 2
MAX_EXTRA_COPIES = 16
SKIPPED = "skipped"  # The metric's outcome for a request that was not copied because of these bounds.


class MirrorSender:
    def __init__(self, route_table: RouteTable, metrics: GatewayMetrics, max_held: int, min_lease_bytes: int) -> None:
        self._route_table = route_table
        self._metrics = metrics
        self._budget = MemoryBudget(int(max_held * BUDGET_SHARE), "gateway", "Copies dropped for lack of memory: %d")
        self._min_lease_bytes = min_lease_bytes
        self._tasks: dict[Pair, asyncio.Task[PairOutcome]] = {}
        self._stats: MirrorStats | None = None
        self._source_used_at = -math.inf

    def follow_routes(self) -> None:
        """Once the mirror is gone or is of another revision, its copies are abandoned and the counts start again."""
        route = self._route_table.mirror
        revision = route.spec.revision if route else None
        if revision == (self._stats.revision if self._stats else None):
            return
        self.cancel()
        self._source_used_at = -math.inf
        self._stats = MirrorStats(revision, run=uuid.uuid4().hex, outcomes=Counter()) if revision else None

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def stats(self) -> MirrorStats | None:
        if self._stats:
            self._stats.silent_seconds = max((pair.silent_seconds for pair in self._tasks), default=0.0)
        return self._stats

    def offer(self, egress: Egress, state: RequestState, original: Attempt) -> None:
        """Called for each attempt before it is sent. It does not wait, and a copy's fate never reaches the caller."""
        route = self._route_table.mirror
        if not (route and state.request.is_generation and self._is_sampled(route, original)):
            return
        lease = self._reserve(state.request)
        if lease is None:
            self._metrics.mirrored_requests.labels(route.spec.revision, SKIPPED).inc()
            return

        copy_state = RequestState(_copy_of(state.request), lease, Outcome(), NoOpTracer(), INVALID_SPAN)
        copy_state.nonce = state.nonce  # Both pods then choose the same default seed.
        copy = Attempt(egress, copy_state, route.pod)

        def hold(num_bytes: int) -> None:
            try:
                copy_state.hold(num_bytes)
            except RequestError as error:  # It must not reach the original's task, which calls this too.
                lease.evict(error.with_traceback(None))

        self._start(Pair(state.request, original, copy, hold, route.spec.hang_seconds), lease)

    def _is_sampled(self, route: MirrorRoute, original: Attempt) -> bool:
        """A canary that fails its health checks still gets copies, so that it is seen to fail them too."""
        if original.upstream.is_fallback or not route.pod.is_checked:
            return False
        if original.upstream.spec.url == route.spec.source:
            self._source_used_at = time.monotonic()
            return True
        return not self._tasks and time.monotonic() - self._source_used_at >= IDLE_SOURCE_SECONDS

    def _reserve(self, request: PreparedRequest) -> MemoryLease | None:
        num_originals = sum(pair.is_original_running for pair in self._tasks)
        if len(self._tasks) >= MAX_BACKLOG_RATIO * num_originals + MAX_EXTRA_COPIES:
            return None
        lease = MemoryLease(self._budget)
        try:
            lease.resize(max(self._min_lease_bytes, len(request.body)))
        except RequestError:
            return None
        lease.mark_admitted()
        return lease

    def _start(self, pair: Pair, lease: MemoryLease) -> None:
        stats = self._stats
        assert stats

        def finish(task: asyncio.Task[PairOutcome]) -> None:
            del self._tasks[pair]
            pair.close()
            lease.release()
            outcome = _outcome_of(task)
            stats.outcomes[outcome] += 1
            self._metrics.mirrored_requests.labels(stats.revision, outcome).inc()

        async def run() -> PairOutcome:
            current_lease.set(lease)  # The task began with the context of the client's request.
            return await pair.run()

        stats.started += 1
        task = asyncio.create_task(run())
        task.add_done_callback(finish)
        self._tasks[pair] = task

        def abandon() -> None:
            task.cancel()

        lease.on_evict = abandon


def _copy_of(request: PreparedRequest) -> PreparedRequest:
    """It has no deadline, since a cancellation would look like the canary's failure."""
    headers = {name: value for name, value in request.client_headers.items() if name != "grpc-timeout"}
    headers[REQUEST_ID_HEADER] = make_mirror_id(headers[REQUEST_ID_HEADER])
    return replace(request, client_headers=headers, placeholder_values={})


def _outcome_of(task: asyncio.Task[PairOutcome]) -> PairOutcome:
    """A pair that ran out of memory, or met a fault of the gateway's own, says nothing about the canary."""
    if task.cancelled():
        return PairOutcome.UNCOMPARED
    error = task.exception()
    if error is None:
        return task.result()
    for fault in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
        if isinstance(fault, Exception) and not isinstance(fault, RequestError):
            internal_error(fault)
    return PairOutcome.UNCOMPARED
