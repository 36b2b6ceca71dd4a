"""Gives each request on the public ports its id and its line in the access log, before anything can refuse it."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from specfleet_protocol.grpc import GRPC_PATHS
from specfleet_protocol.grpc.replies import to_http_status
from specfleet_protocol.request_id import REQUEST_ID_HEADER, RESPONSE_ID_HEADERS, take_or_make_request_id
from specfleet_runtime.server.telemetry.access import current_access, logged
from specfleet_serving.observability.access_log import AccessEntry, AccessLog, loggable_path

_ENTRY = web.RequestKey("access_entry", AccessEntry)


class HttpAccess:
    def __init__(self, access_log: AccessLog, known_paths: Collection[str]) -> None:
        self._access_log = access_log
        self._known_paths = known_paths

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request_id = take_or_make_request_id(request.headers.get(REQUEST_ID_HEADER))
        entry = AccessEntry(request_id, request.method, loggable_path(request.path, self._known_paths))
        request[_ENTRY] = entry
        with logged(self._access_log, entry):
            response = await handler(request)
            entry.status = response.status
            return response

    async def on_response_prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        entry = request.get(_ENTRY)
        if entry is None:
            return  # aiohttp has refused the request before any middleware.
        entry.status = response.status
        response.headers.update(dict.fromkeys(RESPONSE_ID_HEADERS, entry.request_id))


class GrpcAccess(grpc.aio.ServerInterceptor):
    """It leaves health and reflection alone. The id goes in the trailers, since a refused call sends no headers."""

    def __init__(self, access_log: AccessLog) -> None:
        self._access_log = access_log

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        call: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        handler = await continuation(call)
        if call.method not in GRPC_PATHS:
            return handler
        request_id = take_or_make_request_id(dict(call.invocation_metadata).get(REQUEST_ID_HEADER))
        entry = AccessEntry(request_id, "POST", call.method)
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, handler, entry))

    async def _serve(
        self, handler: grpc.RpcMethodHandler, entry: AccessEntry, messages: object, context: grpc.aio.ServicerContext
    ) -> None:
        with logged(self._access_log, entry):
            context.set_trailing_metadata(_id_metadata(entry))
            try:
                await handler.stream_stream(messages, context)
            finally:
                if isinstance(context.code(), grpc.StatusCode):
                    entry.status = to_http_status(context.code().value[0])
                    entry.error = entry.error or str(int(entry.status))


async def begin_grpc_response(context: grpc.aio.ServicerContext, headers: Mapping[str, str]) -> None:
    """Sends the headers, once. They wait for the first reply, since a client retries no call that has had them."""
    entry = current_access.get()
    if entry.status is None:
        entry.status = HTTPStatus.OK
        await context.send_initial_metadata((*_id_metadata(entry), *headers.items()))


def _id_metadata(entry: AccessEntry) -> tuple[tuple[str, str], ...]:
    return ((REQUEST_ID_HEADER, entry.request_id),)
