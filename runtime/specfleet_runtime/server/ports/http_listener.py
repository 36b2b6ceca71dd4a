"""An HTTP port, and the life of its connections.

A server that closes a kept-alive connection races with the client's next request. So a connection is ended by saying
`Connection: close` in a response, and is cut only when it has been idle.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from specfleet_api.pod import CERTIFICATE_HEADER
from specfleet_runtime.server.ports import DRAIN_POLL_SECONDS, LAST_WRITE_SECONDS, QUIET_SECONDS
from specfleet_runtime.server.state import ServerState
from specfleet_serving.transport.connections import ConnectionAcceptor, app_runner
from specfleet_serving.transport.tls import TlsCertificate

# A Service balances connections, not requests. Short lives let a new pod get its share, and an old one lose it.
MAX_CONNECTION_AGE_SECONDS = 10

ResponseHook = Callable[[web.Request, web.StreamResponse], Awaitable[None]]


def _should_reconnect(status: int) -> bool:
    """A refusal ends its connection, so that the Service chooses a pod anew for the client's next request.

    One client's bad requests then fall evenly on a canary and the stable revision, which the operator compares. A wrong
    key is not compared in that way.
    """
    return HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.UNAUTHORIZED


class HttpListener:
    def __init__(
        self, state: ServerState, routes: Iterable[web.RouteDef], *middlewares: Middleware, name: str = "admin"
    ) -> None:
        self._state = state
        self._acceptor = ConnectionAcceptor(name, is_admin=name == "admin")
        self._first_used: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()
        self._num_active = 0
        self._last_active = 0.0
        self._certificate: TlsCertificate | None = None
        app = web.Application(middlewares=[self._acceptor.track, self._count_active, *middlewares])
        app.add_routes(routes)
        app.on_response_prepare.append(self._close_connection_if_due)
        app.on_response_prepare.append(self._announce_certificate)
        self._runner = app_runner(app, LAST_WRITE_SECONDS)

    def on_response_prepare(self, hook: ResponseHook) -> None:
        """The hook runs just before any response's headers are sent."""
        self._runner.app.on_response_prepare.append(hook)

    async def open(self, host: str, port: int, certificate: TlsCertificate | None) -> int:
        self._certificate = certificate
        return await self._acceptor.open(self._runner, host, port, certificate.context if certificate else None)

    async def drain(self) -> None:
        """Accepts no more connections, and waits for those that are open to end or fall idle."""
        self._acceptor.stop()
        while not self._is_idle():  # noqa: ASYNC110 (aiohttp has no signal for a closed connection)
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        self._acceptor.stop()
        await self._runner.cleanup()

    def _is_idle(self) -> bool:
        if not (self._runner.server and self._runner.server.connections):
            return True
        return not self._num_active and time.monotonic() - self._last_active > QUIET_SECONDS

    @web.middleware
    async def _count_active(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._num_active += 1
        try:
            return await handler(request)
        finally:
            self._num_active -= 1
            self._last_active = time.monotonic()

    async def _announce_certificate(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._certificate and request.path == "/health":
            response.headers[CERTIFICATE_HEADER] = self._certificate.newest_digest

    async def _close_connection_if_due(self, request: web.Request, response: web.StreamResponse) -> None:
        now = time.monotonic()
        age = now - self._first_used.setdefault(request.task, now)  # aiohttp has one task for each connection.
        is_leaving = self._state.draining or self._state.stopping
        if _should_reconnect(response.status) or is_leaving or age > MAX_CONNECTION_AGE_SECONDS:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has already chosen its headers.
