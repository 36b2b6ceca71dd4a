"""The bearer key that guards the HTTP and gRPC ports. Health checks need none."""

import hashlib
import hmac
import os
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc_health.v1 import health

from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError

VARIABLE = "SPECFLEET_API_KEY"
REFUSAL = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."


def _digest(key: str) -> bytes:
    """Digests are of one length, so that the comparison's time does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()


class ApiKey(grpc.aio.ServerInterceptor):
    def __init__(self, key: str) -> None:
        self._digest = _digest(key)

    def _admits(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        return scheme.lower() == "bearer" and key.isascii() and hmac.compare_digest(_digest(key.strip()), self._digest)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/health" and not self._admits(request.headers.get("Authorization", "")):
            raise RequestError(REFUSAL, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        return await handler(request)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        call: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        authorization = dict(call.invocation_metadata).get("authorization", "")
        if call.method.startswith(f"/{health.SERVICE_NAME}/") or self._admits(authorization):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # this shape fits any method, and reads no message


async def _refuse(_: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)


def from_environment() -> ApiKey | None:
    """An empty key stops the server: taking it for none would open a port that was meant to be guarded."""
    if VARIABLE not in os.environ:
        return None
    key = os.environ[VARIABLE].strip()  # a Secret made from a file often ends in a newline
    if not re.fullmatch(r"[!-~]+", key):
        raise StartError(f"{VARIABLE} must be printable ASCII with no spaces, and not empty. Unset it to need no key.")
    return ApiKey(key)
