"""The server for clients' gRPC calls. It takes any method, and passes messages on as bytes."""

from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote

import grpc

from specfleet_gateway.limits import MAX_HEADER_BYTES, MAX_REQUESTS
from specfleet_gateway.proxy.client import CallHandler, ClientCall
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc import GRPC_PREFIX
from specfleet_protocol.grpc.framing import frame_bytes, take_messages
from specfleet_protocol.grpc.replies import to_status_code
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.transport import grpc_calls

MAX_PENDING_CALLS = 2 * MAX_REQUESTS
MAX_TIMEOUT_MILLISECONDS = 10**8 - 1  # The header has eight digits at most.
SERVER_OPTIONS = [
    *grpc_calls.OPTIONS,
    # By default grpcio cancels calls once 1,000 wait to be accepted. Envoy's circuit breaker is the limit here.
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    ("grpc.max_metadata_size", 2 * MAX_HEADER_BYTES),
]
_STATUS_CODES = {str(code.value[0]): code for code in grpc.StatusCode}


def create_grpc_server(handle: CallHandler) -> grpc.aio.Server:
    return grpc.aio.server(handlers=[_AnyMethod(handle)], options=SERVER_OPTIONS)


class _AnyMethod(grpc.GenericRpcHandler):
    def __init__(self, handle: CallHandler) -> None:
        self._handle = handle
        self._reader = grpc_calls.GrpcMessageReader()

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, call.method))

    async def _serve(self, method: str, _: object, context: grpc.aio.ServicerContext) -> None:
        """grpcio cancels this task when the client leaves or its deadline passes."""
        await self._handle(GrpcCall(method, context, self._reader))


class GrpcCall(ClientCall):
    def __init__(self, method: str, context: grpc.aio.ServicerContext, reader: grpc_calls.GrpcMessageReader) -> None:
        headers = {":method": "POST", ":path": method}
        for name, value in context.invocation_metadata():
            if isinstance(value, str):
                headers[name] = f"{headers[name]}, {value}" if name in headers else value
        seconds_left = context.time_remaining()
        if seconds_left is not None:
            headers["grpc-timeout"] = f"{min(int(seconds_left * 1000) + 1, MAX_TIMEOUT_MILLISECONDS)}m"
        super().__init__(headers)
        self._context = context
        self._reader = reader
        self._unsent_headers: Mapping[str, str] = {}

    async def read_body(self, lease: MemoryLease) -> bytes:
        if not self.headers[":path"].startswith(GRPC_PREFIX):
            raise RequestError("This path does not take gRPC.")
        size_before = lease.size
        message = await self._reader.receive(self._context, lease)
        if message is None or await self._reader.receive(self._context, lease) is not None:
            raise RequestError("The body must be exactly one gRPC message.")
        body = frame_bytes(message)
        lease.resize(max(size_before, len(body)))
        return body

    def begin_response(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_response_begun = True
        self._unsent_headers = headers

    async def write(self, data: bytes) -> None:
        try:
            if self._unsent_headers:
                metadata = tuple(self._unsent_headers.items())
                self._unsent_headers = {}
                await self._context.send_initial_metadata(metadata)
            for message in take_messages(bytearray(data), encoding=""):
                await self._context.write(message)
        except grpc.aio.BaseError:
            raise ConnectionResetError from None

    async def end_response(self, data: bytes, trailers: Mapping[str, str]) -> None:
        """With no message, the headers go with the trailers. Only then may a gRPC client retry the call."""
        if data:
            await self.write(data)
        self._context.set_code(_STATUS_CODES.get(trailers.get("grpc-status", "0"), grpc.StatusCode.UNKNOWN))
        self._context.set_details(unquote(trailers.get("grpc-message", "")))
        metadata = {name: value for name, value in trailers.items() if name not in ("grpc-status", "grpc-message")}
        self._context.set_trailing_metadata(tuple({**self._unsent_headers, **metadata}.items()))

    async def refuse(self, error: RequestError) -> None:
        self._context.set_code(to_status_code(error))
        self._context.set_details(error.message)

    async def break_off(self, error: RequestError, error_events: bytes | None) -> None:
        await self.refuse(error)
