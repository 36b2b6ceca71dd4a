"""An HTTP port, and the life of its connections.

A server that closes a kept-alive connection races with the client's next request. So a connection is ended by saying
`Connection: close` in a response, and is cut only when it has been idle.
"""

import asyncio
import time
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from specfleet_protocol import faults
from specfleet_protocol.requests import MAX_BODY_BYTES
from specfleet_protocol.tls import Certificate
from specfleet_runtime.server.ports import LAST_WRITE_SECONDS, QUIET_SECONDS
from specfleet_runtime.server.state import State

BACKLOG = 2048
# A Service balances connections, not requests. Short lives let a new pod get its share, and an old one lose it.
MAX_CONNECTION_AGE = 10  # seconds


class HttpListener:
    def __init__(self, state: State, routes: Iterable[web.RouteDef], *middlewares: Middleware) -> None:
        self._state = state
        self._first_used: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()
        self._active = 0
        self._last_active = 0.0
        app = web.Application(middlewares=[self._track, *middlewares], client_max_size=MAX_BODY_BYTES)
        app.add_routes(routes)
        app.on_response_prepare.append(self._limit_connection)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=faults.log, shutdown_timeout=LAST_WRITE_SECONDS
        )

    async def open(self, host: str, port: int, certificate: Certificate | None) -> int:
        await self._runner.setup()
        context = certificate.context if certificate else None
        await web.TCPSite(self._runner, host, port, backlog=BACKLOG, ssl_context=context).start()
        return self._runner.addresses[0][1]

    async def drain(self) -> None:
        """Accepts no more connections, and waits for those that are open to end or fall idle."""
        for site in self._runner.sites:
            await site.stop()
        while not self._idle():  # noqa: ASYNC110 (aiohttp has no signal for a closed connection)
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        await self._runner.cleanup()

    def _idle(self) -> bool:
        if not (self._runner.server and self._runner.server.connections):
            return True
        return not self._active and time.monotonic() - self._last_active > QUIET_SECONDS

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._active += 1
        try:
            return await handler(request)
        finally:
            self._active -= 1
            self._last_active = time.monotonic()

    async def _limit_connection(self, request: web.Request, response: web.StreamResponse) -> None:
        now = time.monotonic()
        age = now - self._first_used.setdefault(request.task, now)  # a connection has one task
        if self._state.draining or self._state.stopping or age > MAX_CONNECTION_AGE:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has already chosen its headers
