"""What an HTTP API must provide for the server to offer one of its endpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Generic, Protocol, TypeVar

from pydantic_core import to_json

from specfleet_protocol.errors import RequestError
from specfleet_protocol.outputs import CompletionDelta, TokenBytes, TokenizationResult, Usage
from specfleet_protocol.request import GenerationRequest, TokenizationRequest

ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

Json = dict[str, Any]
Request = TypeVar("Request", bound=GenerationRequest)


class ResponseEncoder(Protocol):
    """Encodes the response to one request."""

    response_id: str

    def encode_response(self, completions: Sequence[CompletionDelta], usage: Usage) -> bytes:
        """Returns the JSON body of a response that is not streamed."""

    def encode_events(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        """Returns server-sent events. `usage` comes with the last deltas, whose events end the stream."""

    def skip_events(self, deltas: Sequence[CompletionDelta]) -> None:
        """Goes on as if it had encoded these deltas, whose events another pod has sent."""

    def encode_error_events(self, error: RequestError) -> bytes:
        """Returns the events that end a stream which has failed."""


@dataclass(frozen=True)
class HttpEndpoint(Generic[Request]):
    parse_request: Callable[[Json], Request]
    # It takes the request, the served model name, and the means to spell tokens for log-probabilities.
    make_encoder: Callable[[Request, str, TokenBytes], ResponseEncoder]
    is_chat: bool = True  # Telemetry names the operation by this, even for a request that cannot be parsed.


@dataclass(frozen=True)
class TokenizationEndpoint:
    parse_request: Callable[[Json], TokenizationRequest]
    response_body: Callable[[TokenizationResult], Json]


def named_event(body: Json) -> bytes:
    """A server-sent event that is named after its body's type."""
    return b"event: " + body["type"].encode() + b"\ndata: " + to_json(body) + b"\n\n"
