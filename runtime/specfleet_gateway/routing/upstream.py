"""An upstream is a server that can take a request: a pod of a revision (a backend), or a fallback."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import SplitResult, urlsplit

from specfleet_api.routes import Backend, Fallback
from specfleet_gateway.routing.pins import CertificatePins

# Every request to a fallback carries this header. A gateway gives such a request only to its own backends, so that
# two gateways that are each other's fallback cannot pass it back and forth.
RELAYED_HEADER = "x-specfleet-relayed"

_upstream_ids = itertools.count(1)


def was_relayed(headers: Mapping[str, str]) -> bool:
    return RELAYED_HEADER in headers


@dataclass(frozen=True)
class UpstreamLoad:
    """How busy a pod last said that it was."""

    num_other_requests: float = 0  # those that did not come through this gateway
    num_waiting: float = 0
    kv_usage: float = 0  # 0 to 1


@dataclass(eq=False)
class Upstream:
    route: str  # its revision's name, or fallback-N
    spec: Backend | Fallback
    api_key: str | None = None  # Only a fallback has one.
    pins: CertificatePins | None = None  # Without them, its certificate must have a trusted issuer.
    upstream_id: int = field(default_factory=lambda: next(_upstream_ids))
    is_listed: bool = True  # False once it has left the route table

    # The health checker sets these.
    is_checked: bool = False
    is_up: bool = False
    is_untrusted: bool = False  # Its certificate was refused.
    is_silent: bool = False  # Its health check is overdue and it has sent nothing else, or its engine has stalled.
    stalled_since: float | None = None
    fingerprint: str | None = None  # Pods that have the same one can continue each other's streams.
    advertised_grpc_port: int | None = None
    load: UpstreamLoad = UpstreamLoad()

    # The router sets these.
    num_active_requests: int = 0
    last_pick_number: int = 0
    last_heard_at: float = 0.0  # when it last sent part of a response
    silence_callbacks: set[Callable[[], None]] = field(default_factory=set)  # one for each request
    health_check_requested: asyncio.Event = field(default_factory=asyncio.Event)  # set when a connection breaks

    # Outlier detection counts these since the last probe. A client may be to blame, so only a probe ejects the pod.
    num_late_responses: int = 0
    num_consecutive_failures: int = 0
    needs_urgent_probe: bool = False
    ejected_until: float = 0.0

    @cached_property
    def url(self) -> SplitResult:
        return urlsplit(self.spec.url)

    @property
    def is_fallback(self) -> bool:
        return isinstance(self.spec, Fallback)

    @property
    def is_available(self) -> bool:
        return self.is_up and time.monotonic() >= self.ejected_until

    @property
    def is_responsive(self) -> bool:
        return self.is_available and not self.is_silent

    @property
    def host(self) -> str:
        return self.url.hostname or ""

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.url.scheme == "https" else 80)

    @property
    def admin_port(self) -> int | None:
        return self.spec.admin_port if isinstance(self.spec, Backend) else None

    @property
    def grpc_port(self) -> int | None:
        """A backend that names no gRPC port may take both protocols on one. That is not assumed of a fallback."""
        default_port = None if self.is_fallback else self.port
        return self.spec.grpc_port or self.advertised_grpc_port or default_port

    def cluster_name(self, *, is_grpc: bool) -> str:
        protocol = "grpc" if is_grpc else "http"
        return f"{protocol}-{self.upstream_id}"

    @contextmanager
    def track_request(self, on_silence: Callable[[], None]) -> Iterator[None]:
        self.num_active_requests += 1
        self.silence_callbacks.add(on_silence)
        try:
            yield
        finally:
            self.num_active_requests -= 1
            self.silence_callbacks.discard(on_silence)

    def record_activity(self, now: float) -> None:
        self.last_heard_at = now
        self.is_silent = False

    def record_engine_state(self, is_stalled: bool) -> None:
        if not is_stalled:
            self.stalled_since = None
        elif self.stalled_since is None:
            self.stalled_since = time.monotonic()

    def record_silence(self) -> None:
        """A frozen process or a lost host sends no TCP reset, so its requests would wait for ever."""
        self.is_silent = True
        for on_silence in list(self.silence_callbacks):
            on_silence()

    def reset_probe_triggers(self) -> None:
        self.num_late_responses = 0
        self.needs_urgent_probe = False
