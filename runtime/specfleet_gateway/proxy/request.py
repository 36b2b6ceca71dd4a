"""A client's request once it is ready to forward, and how it is rewritten for each upstream."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specfleet_api.routes import Fallback
from specfleet_gateway.envoy.config import CLUSTER_HEADER
from specfleet_gateway.routing.prefix_affinity import PrefixHashes
from specfleet_gateway.routing.upstream import RELAYED_HEADER, Upstream
from specfleet_protocol.grpc import GRPC_PREFIX
from specfleet_protocol.request_id import REQUEST_ID_HEADER
from specfleet_protocol.wire import GENERATION_PATHS, read_request, write_request
from specfleet_serving.auth.api_keys import authorization_of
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
        return self._headers_for(upstream, len(body)), body

    def _headers_for(self, upstream: Upstream, body_bytes: int) -> dict[str, str]:
        headers = {name: self.client_headers[name] for name in FORWARDED_HEADERS if name in self.client_headers}
        headers[":authority"] = upstream.url.netloc
        headers[CLUSTER_HEADER] = upstream.cluster_name(is_grpc=self.is_grpc)

        # A fallback never gets the client's key.
        if upstream.is_fallback:
            headers[RELAYED_HEADER] = "1"
            if upstream.api_key:
                headers["authorization"] = f"Bearer {upstream.api_key}"
        elif self.authorization:
            headers["authorization"] = self.authorization

        if self.is_grpc:
            headers |= {":path": self.path, "content-type": "application/grpc", "te": "trailers"}
        else:
            headers[":path"] = upstream.url.path + self.path
            if body_bytes:
                headers |= {"content-type": "application/json", "content-length": str(body_bytes)}
        return headers

    def _body_with_model(self, model: str) -> bytes:
        return write_request(self.path, read_request(self.path, self.body) | {"model": model})
