"""A client's request once it is ready to forward, and how it is rewritten for each upstream, and its state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from opentelemetry.trace import Span, SpanKind, Tracer, set_span_in_context

from specfleet_api.routes import Fallback
from specfleet_gateway.envoy.access_log import Outcome
from specfleet_gateway.envoy.config import CLUSTER_HEADER
from specfleet_gateway.routing.prefix_affinity import PrefixHashes
from specfleet_gateway.routing.upstream import RELAYED_HEADER, Upstream
from specfleet_protocol.grpc import GRPC_PREFIX
from specfleet_protocol.request_id import REQUEST_ID_HEADER
from specfleet_protocol.resume.wire import new_nonce
from specfleet_protocol.wire import GENERATION_PATHS, read_request, write_request
from specfleet_serving.auth.api_keys import authorization_of
from specfleet_serving.observability.otlp import REQUEST_ID_ATTRIBUTE
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.resources.offload import run_parser

# The client's other headers are dropped, since a key can travel under many names and the redactor reads no headers.
# Envoy itself sets x-forwarded-proto, and needs it to route.
FORWARDED_HEADERS = (
    "accept",
    "user-agent",
    "grpc-timeout",
    "anthropic-version",
    "x-forwarded-proto",
    REQUEST_ID_HEADER,
)


def is_plain_header(value: str) -> bool:
    """Only such values are passed on. Neither gRPC nor aiohttp can carry other bytes unchanged."""
    return value.isascii() and value.isprintable()


@dataclass(frozen=True, repr=False)
class PreparedRequest:
    path: str
    client_headers: Mapping[str, str]
    body: bytes = b""  # redacted, and never compressed
    model: str = ""
    is_streaming: bool = False
    is_light: bool = False  # It is small and has no grammar, so its first token is expected soon.
    prefixes: PrefixHashes = ()
    placeholder_values: Mapping[str, str] = field(default_factory=dict)  # to restore in the response

    @property
    def is_grpc(self) -> bool:
        return self.path.startswith(GRPC_PREFIX)

    @property
    def is_generation(self) -> bool:
        return self.path in GENERATION_PATHS

    @property
    def authorization(self) -> str:
        return authorization_of(self.client_headers)

    async def for_upstream(self, upstream: Upstream) -> tuple[dict[str, str], bytes]:
        """Returns the headers and the body to send."""
        body = self.body
        model_override = upstream.spec.model if isinstance(upstream.spec, Fallback) else None
        if model_override and body:
            body = await run_parser(len(body), lambda: self._body_with_model(model_override))
        return self._headers_for(upstream), body

    def _headers_for(self, upstream: Upstream) -> dict[str, str]:
        headers = {name: self.client_headers[name] for name in FORWARDED_HEADERS if name in self.client_headers}
        headers["host"] = upstream.url.netloc
        headers[CLUSTER_HEADER] = upstream.cluster_name(is_grpc=self.is_grpc)

        # A fallback never gets the client's key.
        if upstream.is_fallback:
            headers[RELAYED_HEADER] = "1"
            if upstream.api_key:
                headers["authorization"] = f"Bearer {upstream.api_key}"
        elif self.authorization:
            headers["authorization"] = self.authorization

        if self.is_grpc:
            headers["content-type"] = "application/grpc-web"
        elif self.body:
            headers["content-type"] = "application/json"
        return {name: value for name, value in headers.items() if is_plain_header(value)}

    def _body_with_model(self, model: str) -> bytes:
        return write_request(self.path, read_request(self.path, self.body) | {"model": model})


class RequestState:
    """What all the attempts of one request share."""

    def __init__(
        self, request: PreparedRequest, lease: MemoryLease, outcome: Outcome, tracer: Tracer, span: Span
    ) -> None:
        self.request = request
        self.lease = lease
        self.outcome = outcome
        self.nonce = new_nonce()  # A pod derives the default seed and the response's id from it.
        self._tracer = tracer
        self._span = span
        self._min_lease_bytes = lease.size
        self._num_held_bytes = len(request.body)

    def hold(self, num_bytes: int) -> None:
        """Counts that many more bytes of responses against the memory budget, or fewer if it is negative."""
        self._num_held_bytes += num_bytes
        size = max(self._min_lease_bytes, self._num_held_bytes)
        is_evicted = not self.lease.size
        if size != self.lease.size and not is_evicted:
            self.lease.resize(size)

    @contextmanager
    def attempt_span(self, upstream: Upstream) -> Iterator[Span]:
        """Counts an attempt. The first has the request's own span, and each later one a child of it."""
        span = self._span
        if self.outcome.attempts:
            attributes = {REQUEST_ID_ATTRIBUTE: self.request.client_headers[REQUEST_ID_HEADER]}
            span = self._tracer.start_span("route", set_span_in_context(span), SpanKind.SERVER, attributes)
        span.set_attributes(
            {
                "specfleet.route": upstream.route,
                "server.address": upstream.host,
                "server.port": upstream.port,
                "http.request.resend_count": self.outcome.attempts,
            }
        )
        self.outcome.attempts += 1
        try:
            yield span
        finally:
            if span is not self._span:
                span.end()
