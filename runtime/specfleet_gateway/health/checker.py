"""Active health checks. One task for each upstream asks whether it is alive and, if it is a pod, how busy it is."""

import asyncio
import errno
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp

from specfleet_api.pod import CERTIFICATE_HEADER, PORTS_HEADER, STALLED_HEADER
from specfleet_gateway.health.client import CONNECTION_ERRORS, EVENT_LOOP_STALL_SECONDS, UpstreamClient
from specfleet_gateway.health.load import load_from_metrics, load_from_stats
from specfleet_gateway.options import REMOTE_TIMEOUT_FACTOR
from specfleet_gateway.routing.access import AUTH_FAILURE_STATUSES, AccessControl
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.resume.wire import FINGERPRINT_HEADER
from specfleet_serving.process import format_address

CHECK_INTERVAL_SECONDS = 0.25
MIN_CHECK_INTERVAL_SECONDS = 0.05  # This holds however many connections break.
# After this share of --dead-after, an upstream's requests are also sent elsewhere. With the interval between checks,
# a stream leaves a frozen pod within 0.65 s.
SILENCE_SHARE = 0.4
METRICS_INTERVAL_SECONDS = 1  # /metrics costs a server more to write than /stats does.
# A fallback may be somebody else's service, so it is checked less often.
FALLBACK_CHECK_INTERVAL_SECONDS = 0.5
IDLE_FALLBACK_CHECK_INTERVAL_SECONDS = 30
KEY_RECHECK_INTERVAL_SECONDS = 2
PAUSE_BETWEEN_KEYS_SECONDS = 0.02
MAX_RESPONSE_BYTES = 2**22
UNTRUSTED = "cannot be trusted: check its certificate, and --ca-file"

_HTTP_AND_GRPC_PORTS = re.compile(r"(\d{1,5}) (\d{1,5})")
_SHA256 = re.compile("[0-9a-f]{64}")

log = logging.getLogger(__name__)


class HealthChecker:
    def __init__(
        self,
        route_table: RouteTable,
        access: AccessControl,
        client: UpstreamClient,
        dead_after_seconds: float,
        publish_clusters: Callable[[], Awaitable[None]],
    ) -> None:
        self._route_table = route_table
        self._access = access
        self._client = client
        self._dead_after_seconds = dead_after_seconds
        self._publish_clusters = publish_clusters  # It returns once Envoy knows every upstream's ports.

    async def watch(self, upstream: Upstream) -> None:
        """Runs until the upstream has left the route table and finished its last request."""
        previous_problem: str | None = "is new"
        metrics_due_at = 0.0
        while upstream.is_listed or upstream.num_active_requests:
            problem = await self._check(upstream)
            is_healthy = problem is None

            if is_healthy and previous_problem:
                await self._publish_clusters()
                if upstream in self._route_table.pods:
                    await self._learn_whether_key_is_required(upstream)

            needs_metrics = not upstream.is_fallback and not upstream.admin_port
            if is_healthy and needs_metrics and time.monotonic() >= metrics_due_at:
                await self._read_metrics(upstream)
                metrics_due_at = time.monotonic() + METRICS_INTERVAL_SECONDS

            upstream.is_up = is_healthy
            upstream.is_untrusted = problem == UNTRUSTED
            upstream.is_checked = True
            if problem != previous_problem and upstream.is_listed:
                log.info("%s of %s %s", upstream.spec.url, upstream.route, problem or "is up")
                if previous_problem is None:
                    self._open_circuit_if_all_pods_are_down(upstream)

            previous_problem = problem
            await self._wait_for_next_check(upstream)

    async def recheck_keys(self) -> None:
        """Forgets the keys that the backends have revoked, which could otherwise use a fallback for an hour more."""
        while True:
            await asyncio.sleep(KEY_RECHECK_INTERVAL_SECONDS)
            if not self._route_table.fallbacks:
                continue
            for authorization in self._access.accepted_authorizations():
                await self._recheck_key(authorization)
                await asyncio.sleep(PAUSE_BETWEEN_KEYS_SECONDS)

    async def _check(self, upstream: Upstream) -> str | None:
        """Returns what is wrong with the upstream, in words for the log, or None if it is healthy."""
        check = asyncio.create_task(self._read_status(upstream))
        try:
            if not await self._wait_while_alive(check, upstream):
                return "gives no sign of life"
            upstream.is_silent = False
            status = check.result()
            if upstream.stalled_since is not None:
                upstream.record_silence()
                stalled_seconds = time.monotonic() - upstream.stalled_since
                if not upstream.is_up or stalled_seconds > (1 - SILENCE_SHARE) * self._dead_after_seconds:
                    return "has an engine that stands still"
            return None if status < HTTPStatus.INTERNAL_SERVER_ERROR else f"answers {status}"
        except (aiohttp.ClientSSLError, aiohttp.ServerFingerprintMismatch):
            return UNTRUSTED
        except CONNECTION_ERRORS as error:
            if getattr(error, "errno", None) in (errno.EHOSTUNREACH, errno.ENETUNREACH):
                upstream.record_silence()
                return "cannot be reached"
            return "takes no connections"  # Its requests stay, since a pod that is draining still finishes them.
        finally:
            check.cancel()

    async def _wait_while_alive(self, check: asyncio.Task[int], upstream: Upstream) -> bool:
        """Returns False if the upstream is silent for too long. Any part of any response extends the deadline."""
        timeout_seconds = self._dead_after_seconds
        if upstream.is_fallback:
            timeout_seconds *= REMOTE_TIMEOUT_FACTOR

        started_at = time.monotonic()
        while not check.done():
            # It first counts as silent, and later as dead.
            limit_seconds = timeout_seconds if upstream.is_silent else SILENCE_SHARE * timeout_seconds
            deadline = max(started_at, upstream.last_heard_at) + limit_seconds
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0 and upstream.is_silent:
                return False
            if remaining_seconds <= 0:
                upstream.record_silence()
                continue
            await asyncio.wait([check], timeout=min(remaining_seconds, SILENCE_SHARE * timeout_seconds))
            if time.monotonic() > deadline + EVENT_LOOP_STALL_SECONDS:
                # The response may have arrived during the stall, so allow a moment more to read it.
                started_at = time.monotonic() - limit_seconds + EVENT_LOOP_STALL_SECONDS
        return True

    async def _wait_for_next_check(self, upstream: Upstream) -> None:
        interval_seconds = FALLBACK_CHECK_INTERVAL_SECONDS if upstream.is_fallback else CHECK_INTERVAL_SECONDS
        await asyncio.sleep(MIN_CHECK_INTERVAL_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(interval_seconds - MIN_CHECK_INTERVAL_SECONDS):
                await upstream.health_check_requested.wait()

        # A healthy fallback is left alone for longer, unless it has a request.
        idle_until = time.monotonic() + IDLE_FALLBACK_CHECK_INTERVAL_SECONDS
        while upstream.is_fallback and upstream.is_up and time.monotonic() < idle_until:
            if upstream.num_active_requests or upstream.health_check_requested.is_set():
                break
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
        upstream.health_check_requested.clear()

    def _open_circuit_if_all_pods_are_down(self, pod: Upstream) -> None:
        revision = self._route_table.revision_with_breaker(pod)
        if revision and not any(other.is_up for other in revision.pods):
            revision.breaker.trip("none of its pods answers")

    async def _read_status(self, upstream: Upstream) -> int:
        """The admin port comes first. It stays open while a pod drains, so it shows if the pod freezes meanwhile."""
        if upstream.admin_port and await self._read_stats(upstream):
            upstream.record_engine_state(is_stalled=True)
            return HTTPStatus.OK  # The stall decides its health, and its public port may be closed.
        return await self._read_health(upstream)

    async def _read_health(self, upstream: Upstream) -> int:
        pins = upstream.pins  # If they expire meanwhile, this connection must not add to those that replace them.
        async with await self._client.request(upstream, f"{upstream.spec.url}/health") as response:
            await _read_body(response)

        upstream.fingerprint = response.headers.get(FINGERPRINT_HEADER)
        upstream.record_engine_state(is_stalled=STALLED_HEADER in response.headers)

        announced = response.headers.get(CERTIFICATE_HEADER, "")
        if pins and upstream.url.scheme == "https" and _SHA256.fullmatch(announced):
            pins.add(bytes.fromhex(announced))

        ports = _HTTP_AND_GRPC_PORTS.fullmatch(response.headers.get(PORTS_HEADER, ""))
        if ports:
            http_port, grpc_port = map(int, ports.groups())
            # Another HTTP port means that ports are mapped, and the gRPC port might then be another program's.
            if http_port == upstream.port and 0 < grpc_port < 2**16:
                upstream.advertised_grpc_port = grpc_port
        return response.status

    async def _read_stats(self, pod: Upstream) -> bool:
        """Returns whether the pod's engine has stalled."""
        assert pod.admin_port
        num_active_before = pod.num_active_requests
        async with await self._client.request(
            pod, f"http://{format_address(pod.host, pod.admin_port)}/stats"
        ) as response:
            with suppress(ValueError):
                body = await _read_body(response)
                pod.load = load_from_stats(body, max(num_active_before, pod.num_active_requests))
        return STALLED_HEADER in response.headers

    async def _read_metrics(self, pod: Upstream) -> None:
        """On any failure the last reading stays. Otherwise a pod that is too busy to respond would look idle."""
        num_active_before = pod.num_active_requests
        authorization = self._client.probe_template.authorization
        with suppress(*CONNECTION_ERRORS, ValueError):
            async with asyncio.timeout(CHECK_INTERVAL_SECONDS):  # The next health check must not wait for this.
                async with await self._client.request(pod, f"{pod.spec.url}/metrics", authorization) as response:
                    body = await _read_body(response)
            pod.load = load_from_metrics(body, max(num_active_before, pod.num_active_requests))

    async def _learn_whether_key_is_required(self, pod: Upstream) -> None:
        access = self._access
        if access.keys or access.backends_require_key or not self._route_table.fallbacks:
            return
        status = await self._list_models_status(pod)
        if status in AUTH_FAILURE_STATUSES:
            access.record_refused("")
        elif access.backends_require_key is None and status and status < HTTPStatus.INTERNAL_SERVER_ERROR:
            access.backends_require_key = False

    async def _recheck_key(self, authorization: str) -> None:
        pods = [pod for pod in self._route_table.pods if pod.is_up]
        if pods and await self._list_models_status(random.choice(pods), authorization) in AUTH_FAILURE_STATUSES:
            log.info("The backends no longer accept a key, so it may not use the fallbacks either")
            self._access.record_refused(authorization)

    async def _list_models_status(self, pod: Upstream, authorization: str = "") -> int | None:
        """Listing the models is the cheapest request that needs a key. Returns None if there is no response."""
        with suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout(self._dead_after_seconds):
                async with await self._client.request(pod, f"{pod.spec.url}/v1/models", authorization) as response:
                    return response.status
        return None


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_RESPONSE_BYTES)
    except asyncio.IncompleteReadError as end:
        return end.partial
