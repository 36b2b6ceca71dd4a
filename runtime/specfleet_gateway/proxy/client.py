"""The client's side of one request, as the router sees it over HTTP and gRPC alike."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping

from specfleet_gateway.envoy.access_log import REQUEST_KEY_HEADER
from specfleet_protocol.errors import RequestError
from specfleet_protocol.request_id import REQUEST_ID_HEADER
from specfleet_serving.resources.memory_budget import MemoryLease


class ClientCall(ABC):
    """The bodies of a gRPC call are its messages in their frames, as they are on the wire."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers  # Their names are in lower case, and include :method and :path.
        self.has_response_begun = False

    @property
    def request_id(self) -> str:
        """A client may have chosen it, so it serves only to follow the request."""
        return self.headers[REQUEST_ID_HEADER]

    @property
    def request_key(self) -> str:
        """Envoy sets it, so no client can choose it."""
        return self.headers[REQUEST_KEY_HEADER]

    @abstractmethod
    async def read_body(self, lease: MemoryLease) -> bytes:
        """Grows `lease` to cover the body."""

    @abstractmethod
    def begin_response(self, status: int, headers: Mapping[str, str]) -> None:
        """The headers go out with the first part of the body."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Waits for as long as the client is behind with its reading."""

    @abstractmethod
    async def end_response(self, data: bytes, trailers: Mapping[str, str]) -> None:
        """`data` is the rest of the body. Only gRPC has trailers."""

    @abstractmethod
    async def refuse(self, error: RequestError) -> None:
        """Responds with an error, when no response has begun."""

    @abstractmethod
    async def break_off(self, error: RequestError, error_events: bytes | None) -> None:
        """Ends a response that has begun with an error. `error_events` say it, if the response is an event stream."""


CallHandler = Callable[[ClientCall], Awaitable[None]]
