"""Authenticates requests to the HTTP and gRPC ports by their bearer keys. Health checks need no key."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from http import HTTPStatus
from pathlib import Path

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc_health.v1 import health

from specfleet_api.pod import StartError
from specfleet_api.refusals import KeyStats, digest_of, fingerprint
from specfleet_protocol.errors import RequestError
from specfleet_serving.auth.digest_counter import DigestCounter
from specfleet_serving.auth.key_sources import (
    API_KEY_VARIABLE,
    CHECK_USER_AGENT,
    file_variable,
    is_well_formed,
    read_keys,
    source_of,
)

INVALID_KEY_MESSAGE = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
KEY_FORMAT = "printable ASCII with no spaces, and not empty; commas or lines separate keys"
POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


def invalid_key_error() -> RequestError:
    return RequestError(INVALID_KEY_MESSAGE, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")


def authorization_of(headers: Mapping[str, str]) -> str:
    """A request's credentials, as an Authorization header. Anthropic's clients send their key in `x-api-key`."""
    if "authorization" not in headers and "x-api-key" in headers:
        return f"Bearer {headers['x-api-key']}"
    return headers.get("authorization", "")


def _key_digest(authorization: str) -> bytes:
    """Keys are looked up by digest, so that the time a lookup takes tells nothing about them."""
    scheme, _, key = authorization.partition(" ")
    return digest_of(key.strip() if scheme.lower() == "bearer" and key.isascii() else "")


class ApiKeys(grpc.aio.ServerInterceptor):
    """The keys in force, as an aiohttp middleware and a gRPC interceptor. With no key, every request is refused."""

    def __init__(self, keys: Iterable[str], file: Path | None = None) -> None:
        self._file = file
        self._keys = {digest_of(key): key for key in keys}
        self._last_used: dict[bytes, float] = {}
        self._refused = DigestCounter()
        # The keys in force may be too many for the cache that `fingerprint` has, so theirs are kept here.
        self._fingerprints: dict[bytes, str] = {}
        self.num_refusals = 0

    @property
    def authorization(self) -> str:
        """A header that is accepted now, for a gateway's own requests. It is empty if there is no key."""
        return next((f"Bearer {key}" for key in self._keys.values()), "")

    async def watch_file(self) -> None:
        """Keeps the keys equal to their file, until it is cancelled.

        A change counts once it has been read twice, so that a file caught half written locks nobody out.
        """
        applied = list(self._keys.values())
        previous = applied
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._file is None:
                continue
            listed = await asyncio.to_thread(read_keys, self._file)
            is_stable = listed == previous
            if is_stable and listed != applied:
                self._apply(listed)
                applied = listed
            previous = listed

    def _apply(self, listed: list[str]) -> None:
        """A broken file revokes the keys that it no longer lists. It adds none, since any scrap could pass for one."""
        keys = {digest_of(key): key for key in listed}
        if not listed:
            log.warning("%s is empty or cannot be read, so every request is refused.", self._file)
        elif not all(map(is_well_formed, listed)):
            keys = {digest: key for digest, key in keys.items() if digest in self._keys}
            log.warning("%s must be %s. It adds no key until it is; %d remain.", self._file, KEY_FORMAT, len(keys))
        else:
            log.info("Loaded the API keys from %s: %d in force", self._file, len(keys))
        self._keys = keys

    def caller(self, authorization: str) -> bytes:
        """The digest of the key that was sent, which tells callers apart. It is empty if the key is not one of ours."""
        digest = _key_digest(authorization)
        return digest if digest in self._keys else b""

    def authenticate(self, authorization: str, uses_model: bool) -> bool:
        """Checks a request's key and counts the outcome. Call it once for each request.

        Scrapers and gateways fetch `/metrics` and `/v1/models` all the time, so only a request that uses the model
        shows that its key has a user.
        """
        digest = _key_digest(authorization)
        is_known = digest in self._keys
        if not is_known:
            self.num_refusals += 1
        if uses_model and is_known:
            self._last_used[digest] = time.monotonic()
        elif uses_model:
            self._refused.add(digest)
        return is_known

    def stats(self) -> KeyStats:
        now = time.monotonic()
        self._fingerprints = {digest: self._fingerprints.get(digest) or fingerprint(digest) for digest in self._keys}
        self._last_used = {digest: used for digest, used in self._last_used.items() if digest in self._keys}
        idle_seconds = {digest: now - used for digest, used in self._last_used.items()}
        accepted = {name: idle_seconds.get(digest) for digest, name in self._fingerprints.items()}
        return KeyStats(accepted, self._refused.by_fingerprint())

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = authorization_of(request.headers)
        uses_model = request.method == "POST" and request.headers.get("User-Agent") != CHECK_USER_AGENT
        if request.path != "/health" and not self.authenticate(authorization, uses_model):
            raise invalid_key_error()
        return await handler(request)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler]],
        call: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler:
        authorization = dict(call.invocation_metadata).get("authorization", "")
        is_health_check = call.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health_check or self.authenticate(authorization, uses_model=True):
            return await continuation(call)
        # A handler of this kind fits any method, and reads no message.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, INVALID_KEY_MESSAGE)


def from_environment() -> ApiKeys | None:
    """An empty variable or file stops the server: taking it for none would open a port that was meant to be guarded."""
    source = source_of(API_KEY_VARIABLE)
    if source is None:
        return None
    keys = read_keys(source)
    if keys and all(map(is_well_formed, keys)):
        return ApiKeys(keys, source if isinstance(source, Path) else None)
    if isinstance(source, Path):
        # The path is not quoted, because a key is easily pasted in its place.
        raise StartError(f"The file that {file_variable(API_KEY_VARIABLE)} names must be readable, {KEY_FORMAT}.")
    raise StartError(f"{API_KEY_VARIABLE} must be {KEY_FORMAT}. Unset it to need no key.")
