"""The server for clients' HTTP requests."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from pydantic_core import to_json

from specfleet_gateway.limits import MAX_HEADER_BYTES, MAX_HEADERS, MAX_REQUESTS
from specfleet_gateway.proxy.client import CallHandler, ClientCall
from specfleet_protocol.endpoints import error_body
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc import GRPC_PREFIX
from specfleet_protocol.http_endpoint import ERROR_HEADERS
from specfleet_protocol.limits import MAX_BODY_BYTES, body_too_large
from specfleet_serving.observability import faults
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.transport.connections import READ_BUFFER_BYTES

SHUTDOWN_SECONDS = 0.1  # Envoy has drained by then.


@asynccontextmanager
async def serve_http(socket_path: Path, handle: CallHandler) -> AsyncIterator[None]:
    async def serve(request: web.BaseRequest) -> web.StreamResponse:
        call = HttpCall(request)
        await handle(call)
        return call.response

    server = web.Server(
        serve,
        handler_cancellation=True,  # Envoy closes a request's connection when its client leaves.
        access_log=None,
        logger=faults.log,
        read_bufsize=READ_BUFFER_BYTES,
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADERS,
    )
    runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.UnixSite(runner, socket_path, backlog=MAX_REQUESTS).start()
        yield
    finally:
        await runner.cleanup()


class HttpCall(ClientCall):
    def __init__(self, request: web.BaseRequest) -> None:
        headers = {":method": request.method, ":path": request.raw_path}
        for name, value in request.headers.items():
            # A repeated header's values are joined, so that a check of the header covers all that was sent.
            key = name.lower()
            headers[key] = f"{headers[key]}, {value}" if key in headers else value
        super().__init__(headers)
        self.response = web.StreamResponse()
        self._request = request
        self._is_writing = False

    async def read_body(self, lease: MemoryLease) -> bytes:
        if self._request.raw_path.startswith(GRPC_PREFIX):
            raise RequestError("This path takes only gRPC.", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        if (self._request.content_length or 0) > MAX_BODY_BYTES:
            raise body_too_large()

        body = bytearray()
        try:
            with lease.waiting():
                async for chunk in self._request.content.iter_any():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise body_too_large()
                    lease.cover(len(body))
        except (web.RequestPayloadError, ConnectionError):
            raise RequestError("The body is cut short.") from None
        return bytes(body)

    def begin_response(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_response_begun = True
        self.response = web.StreamResponse(status=status, headers=headers)

    async def write(self, data: bytes) -> None:
        self._is_writing = True
        if not self.response.prepared:
            await self.response.prepare(self._request)
        await self.response.write(data)
        self._is_writing = False

    async def end_response(self, data: bytes, trailers: Mapping[str, str]) -> None:
        self._is_writing = True
        if not self.response.prepared:
            # Unlike a stream, this has a length, and goes out with its headers in one write.
            self.response = web.Response(status=self.response.status, headers=self.response.headers, body=data)
            data = b""
            await self.response.prepare(self._request)
        await self.response.write_eof(data)

    async def refuse(self, error: RequestError) -> None:
        self.begin_response(error.status, {"content-type": "application/json"} | ERROR_HEADERS.get(error.status, {}))
        with suppress(ConnectionError):
            await self.end_response(to_json(error_body(self.headers[":path"], error)), {})

    async def break_off(self, error: RequestError, error_events: bytes | None) -> None:
        """A write that was interrupted shows a client that is not reading, which would not get the events either."""
        if error_events and not self._is_writing:
            with suppress(ConnectionError):
                await self.end_response(error_events, {})
        elif self._request.transport:
            self._request.transport.abort()
