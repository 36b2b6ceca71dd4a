"""The bearer keys that guard the HTTP and gRPC ports. Health checks need none."""

import hashlib
import hmac
import os
import re
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc_health.v1 import health

from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError
from specfleet_protocol.keys import VARIABLE, split_keys

REFUSAL = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."


def refusal() -> RequestError:
    return RequestError(REFUSAL, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests are of one length, so that the comparison's time does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()


class ApiKeys(grpc.aio.ServerInterceptor):
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = list(map(_digest, keys))

    def caller(self, authorization: str) -> bytes:
        """The digest of the key that was sent, which tells callers apart. It is empty if the key is not one of ours."""
        scheme, _, key = authorization.partition(" ")
        digest = _digest(key.strip()) if scheme.lower() == "bearer" and key.isascii() else b""
        return digest if sum(hmac.compare_digest(digest, known) for known in self._digests) else b""

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/health" and not self.caller(request.headers.get("Authorization", "")):
            raise refusal()
        return await handler(request)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        call: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        authorization = dict(call.invocation_metadata).get("authorization", "")
        if call.method.startswith(f"/{health.SERVICE_NAME}/") or self.caller(authorization):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # this shape fits any method, and reads no message


async def _refuse(_: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)


def from_environment() -> ApiKeys | None:
    """An empty variable stops the server: taking it for none would open a port that was meant to be guarded."""
    if VARIABLE not in os.environ:
        return None
    keys = split_keys(os.environ[VARIABLE])
    if not keys or not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise StartError(
            f"{VARIABLE} must be printable ASCII with no spaces, and not empty; commas or lines separate keys. "
            "Unset it to need no key."
        )
    return ApiKeys(keys)
