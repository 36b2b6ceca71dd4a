"""Envoy's external processing (ext_proc) protocol, and the gRPC server on which Envoy calls the router.

Envoy opens one stream for each HTTP request. Both directions are in full-duplex mode: Envoy sends each part as it
arrives, and passes on only what is written back. So a request goes nowhere until it is whole and redacted, and a
response's headers can wait for its first token.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

import grpc
from pydantic_core import to_json

from specfleet_gateway.envoy import ext_proc_pb2 as pb
from specfleet_gateway.envoy.client_headers import RETRY_KEY_HEADER
from specfleet_gateway.limits import MAX_REQUESTS
from specfleet_protocol.endpoints import error_body
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc.replies import to_http_status, to_status_code
from specfleet_protocol.http_endpoint import ERROR_HEADERS
from specfleet_protocol.limits import MAX_BODY_BYTES, body_too_large
from specfleet_protocol.request_id import REQUEST_ID_HEADER
from specfleet_protocol.wire import starts_with_server_error

SERVICE_NAME = "envoy.service.ext_proc.v3.ExternalProcessor"
OVERWRITE_IF_EXISTS_OR_ADD = 2  # a value of Envoy's HeaderAppendAction
MAX_CHUNK_BYTES = 2**16  # the most that Envoy advises for one message
STREAM_WINDOW_BYTES = 2**20
MAX_PENDING_CALLS = 2 * MAX_REQUESTS
SERVER_OPTIONS = [
    # The router limits a body's size itself, so that it can respond with a 413.
    ("grpc.max_receive_message_length", -1),
    # A fixed window bounds what Envoy can send on a stream that waits for a slow client.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", STREAM_WINDOW_BYTES),
    # By default grpcio cancels calls once 1,000 wait to be accepted. Envoy's circuit breaker is the limit here.
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
]

BodyTransform = Callable[[bytes, bool], bytes]  # It takes a chunk, and whether that is the last.


class StreamClosed(Exception):
    """Envoy closed the stream: the client left, or the connection to the upstream broke."""


@dataclass(frozen=True)
class ResponseStart:
    """A response's headers, and the body chunk or trailers that followed them, if any did."""

    headers: dict[str, str]
    first_message: pb.ProcessingRequest | None

    @cached_property
    def status(self) -> int:
        """An event stream or gRPC call that starts with an error gets the status that a plain response would have."""
        trailers = {}
        if self.first_message:
            if starts_with_server_error(self.first_message.response_body.body):
                return int(HTTPStatus.INTERNAL_SERVER_ERROR)
            trailers = _decode_headers(self.first_message.response_trailers)

        grpc_status = (self.headers | trailers).get("grpc-status", "0")
        if grpc_status == "0":
            return int(self.headers[":status"])
        return to_http_status(grpc_status)


class ExtProcStream:
    """One HTTP request and its response. The methods stand in the order in which the router calls them."""

    def __init__(self, context: grpc.aio.ServicerContext) -> None:
        self.headers: dict[str, str] = {}
        self.has_response_begun = False
        self._context = context
        self._has_request_body = False
        self._last_write: asyncio.Task[None] | None = None

    @property
    def request_id(self) -> str:
        """A client may have chosen it, so it serves only to follow the request."""
        return self.headers[REQUEST_ID_HEADER]

    @property
    def retry_key(self) -> str:
        """Envoy's front listener sets it, so it is the same for every attempt, and no client can choose it."""
        return self.headers[RETRY_KEY_HEADER]

    @property
    def is_grpc(self) -> bool:
        return self.headers.get("content-type", "").startswith("application/grpc")

    async def read_headers(self) -> None:
        request_headers = (await self._read()).request_headers
        self.headers = _decode_headers(request_headers)
        self._has_request_body = not request_headers.end_of_stream

    async def read_body(self, on_growth: Callable[[int], None]) -> bytes:
        """`on_growth` is given the body's size after each chunk, and may raise to refuse it."""
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise body_too_large()

        body = bytearray()
        is_complete = not self._has_request_body
        while not is_complete:
            message = await self._read()
            if message.HasField("request_trailers"):
                raise RequestError("A request may have no trailers.")
            body += message.request_body.body
            if len(body) > MAX_BODY_BYTES:
                raise body_too_large()
            on_growth(len(body))
            is_complete = message.request_body.end_of_stream
        return bytes(body)

    async def forward_request(self, headers: Mapping[str, str], body: bytes) -> None:
        """Sends the request on with these headers, and with none of the others that it came with."""
        removed = [name for name in self.headers if name not in headers and not name.startswith(":")]
        changed = {name: value for name, value in headers.items() if self.headers.get(name) != value}
        mutation = pb.CommonResponse(header_mutation=_header_mutation(changed, removed), clear_route_cache=True)
        await self._send(pb.ProcessingResponse(request_headers=pb.HeadersOrBodyResponse(response=mutation)))
        if self._has_request_body:
            await self._send_body("request_body", body, is_last=True)

    async def read_response_start(self) -> ResponseStart:
        response_headers = (await self._read()).response_headers
        first_message = None if response_headers.end_of_stream else await self._read()
        return ResponseStart(_decode_headers(response_headers), first_message)

    async def relay_response(
        self,
        start: ResponseStart,
        extra_headers: Mapping[str, str],
        transform: BodyTransform | None,
        on_message: Callable[[], None],
    ) -> None:
        """Passes the upstream's response on to the client, to its end."""
        self.has_response_begun = True
        removed = ["content-length"] if transform else []
        mutation = pb.CommonResponse(header_mutation=_header_mutation(extra_headers, removed))
        await self._send(pb.ProcessingResponse(response_headers=pb.HeadersOrBodyResponse(response=mutation)))

        message = start.first_message
        while message is not None:
            on_message()
            if message.HasField("response_trailers"):
                await self._send(pb.ProcessingResponse(response_trailers=pb.TrailersResponse()))
                return
            chunk = message.response_body.body
            is_last = message.response_body.end_of_stream
            if transform:
                chunk = transform(chunk, is_last)
            await self._send_body("response_body", chunk, is_last)
            message = None if is_last else await self._read()

    async def send_local_reply(
        self, status: int, body: bytes, headers: Mapping[str, str], grpc_status: pb.Status | None = None
    ) -> None:
        reply = pb.ImmediateResponse(
            status=pb.Status(code=status), headers=_header_mutation(headers), body=body, grpc_status=grpc_status
        )
        await self._send(pb.ProcessingResponse(immediate_response=reply))

    async def send_error(self, error: RequestError) -> None:
        if self.is_grpc:
            grpc_status = pb.Status(code=to_status_code(error).value[0])
            await self.send_local_reply(error.status, error.message.encode(), {}, grpc_status)
        else:
            headers = {"content-type": "application/json"} | ERROR_HEADERS.get(error.status, {})
            await self.send_local_reply(
                error.status, to_json(error_body(self.headers.get(":path", ""), error)), headers
            )

    async def _read(self) -> pb.ProcessingRequest:
        message = await self._context.read()
        if not isinstance(message, pb.ProcessingRequest):
            raise StreamClosed
        return message

    async def _send(self, message: pb.ProcessingResponse) -> None:
        """An eviction from the memory budget can interrupt a write. Unless the response has begun, an error follows.

        grpcio allows one write at a time, so the interrupted write goes on in a task, and the error waits for it.
        """
        if self.has_response_begun:
            await self._context.write(message)
            return

        if self._last_write:
            await self._last_write
        self._last_write = asyncio.create_task(self._context.write(message))
        self._last_write.add_done_callback(_retrieve_error)
        await asyncio.wait([self._last_write])  # Cancelling this wait leaves the task running.
        self._last_write.result()

    async def _send_body(self, field_name: str, data: bytes, is_last: bool) -> None:
        if not data and not is_last:
            return
        # An empty last chunk is still sent, to carry the end of the stream.
        for start in range(0, len(data) or 1, MAX_CHUNK_BYTES):
            end = start + MAX_CHUNK_BYTES
            message = pb.ProcessingResponse()
            chunk = getattr(message, field_name).response.body_mutation.streamed_response
            chunk.body = data[start:end]
            chunk.end_of_stream = is_last and end >= len(data)
            await self._send(message)


StreamHandler = Callable[[ExtProcStream], Awaitable[None]]


def create_ext_proc_server(process: Callable[[ExtProcStream], Awaitable[bool]]) -> grpc.aio.Server:
    """`process` returns whether it succeeded. Each call is a task, which grpcio cancels if Envoy resets the stream."""

    async def serve(_: object, context: grpc.aio.ServicerContext) -> None:
        try:
            succeeded = await process(ExtProcStream(context))
        except grpc.aio.BaseError:  # Envoy has reset the stream, or the server has stopped.
            succeeded = False
        if not succeeded:
            context.set_code(grpc.StatusCode.INTERNAL)

    handler = grpc.stream_stream_rpc_method_handler(
        serve, pb.ProcessingRequest.FromString, pb.ProcessingResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(SERVICE_NAME, {"Process": handler})
    return grpc.aio.server(handlers=[service], options=SERVER_OPTIONS)


def _retrieve_error(write: asyncio.Task[None]) -> None:
    """A write fails if Envoy resets the stream. Nobody waits for it by then, so asyncio would log the error."""
    if not write.cancelled():
        write.exception()


def _decode_headers(message: pb.HttpHeaders) -> dict[str, str]:
    """A repeated header's values are joined, so that a check of the header covers all that was sent."""
    headers: dict[str, str] = {}
    for header in message.headers.headers:
        name = header.key
        value = header.raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _header_mutation(values: Mapping[str, str], removed: Iterable[str] = ()) -> pb.HeaderMutation:
    mutation = pb.HeaderMutation(remove_headers=removed)
    for name, value in values.items():
        header = pb.HeaderValue(key=name.lower(), raw_value=value.encode("latin-1"))
        mutation.set_headers.add(header=header, append_action=OVERWRITE_IF_EXISTS_OR_ADD)
    return mutation
