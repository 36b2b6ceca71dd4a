"""A real aiohttp server behind a `ConnectionAcceptor`, with its times and its limit made small."""

import asyncio
import socket
import ssl
from contextlib import suppress

import pytest
from aiohttp import web

from certificates import issue
from specfleet_serving.transport import connections
from specfleet_serving.transport.tls import TlsCertificate

REQUEST = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(params=["plain", "TLS"])
async def connect(request, tmp_path, monkeypatch):
    """Opens a connection, with or without its TLS handshake."""
    monkeypatch.setattr(connections, "MAX_ADMIN_CONNECTIONS", 32)
    server_tls = client_tls = None
    if request.param == "TLS":
        folder = issue(tmp_path / "certificate")
        server_tls = TlsCertificate(folder / "tls.crt", folder / "tls.key").context
        client_tls = ssl.create_default_context(cafile=folder / "tls.crt")

    async def answer(request):
        await asyncio.sleep(float(request.query.get("after", 0)))
        return web.Response(text="ok")

    acceptor = connections.ConnectionAcceptor("test", is_admin=True)
    app = web.Application(middlewares=[acceptor.track])
    app.router.add_get("/health", answer)
    runner = connections.app_runner(app, shutdown_seconds=0.1)
    port = await acceptor.open(runner, "127.0.0.1", 0, server_tls)
    writers = []

    async def connect(data=b"", handshake=True):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=client_tls if handshake else None)
        writers.append(writer)
        writer.write(data)
        return reader

    yield connect
    for writer in writers:
        writer.transport.abort()
    async with asyncio.timeout(60):
        while acceptor.budget.used:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    acceptor.stop()
    await runner.cleanup()


async def until_closed(reader):
    async with asyncio.timeout(60):
        with suppress(ConnectionError):
            return await reader.read()
    return b""


async def test_silent_and_idle_connections_are_closed_but_not_one_that_waits_for_its_answer(
    connect, monkeypatch, caplog
):
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 1)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
    waiting = await connect(REQUEST.replace(b"health", b"health?after=1.2"))
    silent = [await connect(handshake=False), await connect(), await connect(REQUEST[:-5])]
    assert await waiting.readuntil(b"\r\n\r\nok")
    assert [await until_closed(reader) for reader in (waiting, *silent)] == [b""] * 4
    assert caplog.text.count("closed for sending no request") == 1


async def test_at_the_limit_the_longest_idle_goes_and_a_new_request_is_answered(connect, caplog):
    busy = await connect(REQUEST + REQUEST.replace(b"health", b"health?after=600"))
    await busy.readuntil(b"\r\n\r\nok")
    silent = [await connect(handshake=False) for _ in range(60)]
    assert await (await connect(REQUEST)).readuntil(b"\r\n\r\nok")
    for reader in silent[:28]:
        await until_closed(reader)
    assert not any(reader.at_eof() or reader.exception() for reader in (busy, *silent[-20:]))
    assert caplog.text.count("at its limit of 32 connections") == 1


async def test_unfinished_headers_count_in_all(connect):
    headers = REQUEST[:-2] + b"".join(b"x%d: %s\r\n" % (number, b"x" * 8000) for number in range(50))
    readers = [await connect(headers) for _ in range(4)]
    await until_closed(readers[0])
    assert await (await connect(REQUEST)).readuntil(b"\r\n\r\nok")


@pytest.mark.parametrize(("host", "reachable"), [("::", {"::1", "127.0.0.1"}), ("0.0.0.0", {"127.0.0.1"})])
async def test_the_ipv6_wildcard_serves_both_families_on_one_port(host, reachable):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    acceptor = connections.ConnectionAcceptor("test", is_admin=True)
    runner = connections.app_runner(web.Application(middlewares=[acceptor.track]), shutdown_seconds=0.1)
    port = await acceptor.open(runner, host, 0)

    answered = set()
    for address in ("::1", "127.0.0.1"):
        with suppress(ConnectionRefusedError):
            reader, writer = await asyncio.open_connection(address, port)
            writer.write(REQUEST)
            assert await reader.readline() == b"HTTP/1.1 404 Not Found\r\n"
            writer.transport.abort()
            answered.add(address)
    acceptor.stop()
    await runner.cleanup()
    assert answered == reachable
