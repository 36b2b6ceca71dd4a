"""Accepts the connections of an aiohttp server, and bounds their number, their buffers and their idle time.

aiohttp's own sites take any number of connections, and show one only once its TLS handshake is over. So the sockets
are accepted here, and each is given to aiohttp through a protocol that sees it open, receive and close.
"""

import asyncio
import errno
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from specfleet_protocol.errors import RequestError
from specfleet_serving.observability import faults
from specfleet_serving.observability.logs import RateLimitedLog
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease

FIRST_REQUEST_SECONDS = 10  # A new connection has this long for its TLS handshake and its first request's headers.
IDLE_SECONDS = 75  # This is longer than load balancers keep a connection, so that they close it first.
MAX_CONNECTIONS = 4096
MAX_ADMIN_CONNECTIONS = 512
CONNECTION_BYTES = 2**15  # A port's budget has this much for each of its connections.
READ_BUFFER_BYTES = 2**16
BACKLOG = 2048
ACCEPTS_AT_ONCE = 64
ACCEPT_RETRY_SECONDS = 0.1
MAX_DESCRIPTORS = 2**20


def raise_descriptor_limit() -> int:
    """Raises this process's soft limit on open files as far as it may, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (ValueError, OSError):
        return soft
    return wanted


def bind_host(host: str) -> str | None:
    """The host to give asyncio, for which `::` is IPv6 alone. For us, as for gRPC, it is every address there is."""
    return None if host in ("", "::") else host


def app_runner(app: web.Application, shutdown_seconds: float) -> web.AppRunner:
    return web.AppRunner(
        app,
        shutdown_timeout=shutdown_seconds,
        handler_cancellation=True,
        access_log=None,
        logger=faults.log,
        read_bufsize=READ_BUFFER_BYTES,
        auto_decompress=False,  # aiohttp would inflate bodies on the event loop, and before any budget counts them.
    )


class ConnectionAcceptor:
    """Accepts the connections of one port. The application must have `track` as its first middleware."""

    def __init__(self, name: str, is_admin: bool) -> None:
        descriptors = raise_descriptor_limit()
        if is_admin:
            max_connections = MAX_ADMIN_CONNECTIONS
            limit = min(max_connections, descriptors // 16)
        else:
            max_connections = MAX_CONNECTIONS
            limit = min(max_connections, descriptors // 4)

        size = max_connections * CONNECTION_BYTES
        warning = f"The {name} port is at its limit of {limit} connections. Closed, the longest idle first: %d"
        self.budget = MemoryBudget(size, "server", warning, stall_seconds=0)
        self.connection_size = size // limit  # Thus the budget bounds their number too.
        self.silent_log = RateLimitedLog(f"Connections to the {name} port that were closed for sending no request: %d")
        self._failure_log = RateLimitedLog(f"The {name} port is out of descriptors or memory. Failed accepts: %d")
        self._sockets: list[socket.socket] = []

    async def open(self, runner: web.AppRunner, host: str, port: int, tls: ssl.SSLContext | None = None) -> int:
        """Returns the port that was bound."""
        await runner.setup()
        assert runner.server
        self._server = runner.server
        self._tls = tls
        loop = asyncio.get_running_loop()
        addresses = await loop.getaddrinfo(bind_host(host), port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for number, (family, _, _, _, address) in enumerate(dict.fromkeys(addresses), 1):
            if self._sockets:  # If the system chose the first port, the other family gets the same one.
                port = self._sockets[0].getsockname()[1]
            try:
                listener = socket.create_server((address[0], port, *address[2:]), family=family, backlog=BACKLOG)
            except OSError as error:
                # A name such as localhost may have an IPv6 address on a host that has no IPv6.
                has_another = self._sockets or number < len(addresses)
                if has_another and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            listener.setblocking(False)
            self._sockets.append(listener)
            self._watch_socket(listener)
        return self._sockets[0].getsockname()[1]

    def stop(self) -> None:
        """Accepts no more connections. Those that are open stay."""
        while self._sockets:
            listener = self._sockets.pop()
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = _connection_of(request)
        connection.begin_request()
        try:
            return await handler(request)
        finally:
            connection.end_request(sum(len(name) + len(value) for name, value in request.raw_headers))

    def _watch_socket(self, listener: socket.socket) -> None:
        if listener in self._sockets:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        # A connection gets several turns of the event loop to send its request before newer ones can push it out.
        max_connections = self.budget.size // self.connection_size
        for _ in range(min(ACCEPTS_AT_ONCE, max_connections // 16 + 1)):
            try:
                accepted, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._failure_log.count()
                loop = asyncio.get_running_loop()
                loop.remove_reader(listener.fileno())
                loop.call_later(ACCEPT_RETRY_SECONDS, self._watch_socket, listener)
                return
            try:
                _LeasedConnection(self, self._server(), accepted, self._tls)
            except RequestError:  # Every connection has a request that is being answered.
                accepted.close()


@contextmanager
def waiting_for_client(request: web.Request) -> Iterator[None]:
    """Within the block the request's connection counts as idle, should the port have to close one."""
    with _connection_of(request).lease.waiting():
        yield


def mark_consumed(request: web.Request, size: int) -> None:
    """The handler has taken this much of the body out of the connection's buffers."""
    _connection_of(request).free(size)


def _connection_of(request: web.Request) -> "_LeasedConnection":
    protocol = request.transport.get_protocol() if request.transport else None
    if not isinstance(protocol, _LeasedConnection):
        raise asyncio.CancelledError  # The connection has closed, for which aiohttp cancels the handler too.
    return protocol


class _LeasedConnection(asyncio.Protocol):
    """Passes everything on to aiohttp's protocol. Its lease covers the bytes that no handler has taken yet."""

    def __init__(
        self, acceptor: ConnectionAcceptor, http: asyncio.Protocol, accepted: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        self.lease = MemoryLease(acceptor.budget)
        self.lease.resize(acceptor.connection_size)
        self.lease.set_waiting(True)
        self.lease.on_evict = self._close
        self._acceptor = acceptor
        self._http = http
        self._socket = accepted
        self._transport: asyncio.Transport | None = None
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(FIRST_REQUEST_SECONDS, self._close_silent)
        self._opening_task = loop.create_task(self._open(tls))

    async def _open(self, tls: ssl.SSLContext | None) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self._socket, ssl=tls)
        except OSError:  # The handshake failed, or the client left.
            self._release()

    def begin_request(self) -> None:
        self._timer.cancel()
        self.lease.set_waiting(False)

    def end_request(self, header_bytes: int) -> None:
        if self.lease.size:
            self.free(header_bytes)
            self.lease.set_waiting(True)
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close)

    def free(self, size: int) -> None:
        if self.lease.size:
            self.lease.resize(max(self.lease.size - size, self._acceptor.connection_size))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        try:
            self.lease.grow(len(data))
        except RequestError:
            self._close()
        else:
            self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._release()
        if self._transport:
            self._transport = None
            self._http.connection_lost(error)

    def _close_silent(self) -> None:
        self._acceptor.silent_log.count()
        self._close()

    def _close(self) -> None:
        if self._transport:
            self._transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # This fails the handshake, which closes the socket.

    def _release(self) -> None:
        self._timer.cancel()
        self.lease.on_evict = None
        self.lease.release()
