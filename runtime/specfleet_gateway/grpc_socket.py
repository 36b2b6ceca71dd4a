"""The least of gRPC over HTTP/2 that our own Envoy needs, on a socket that only it can open.

A request crosses this socket a dozen times. grpcio passes each message through two more threads, and h2 spends as long
in Python: with either, the gateway missed its latency target. There is one method, so no header is ever decoded.
"""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from typing import cast

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS, PADDED = 4, 8
INITIAL_WINDOW_SIZE = 4  # a setting's number
PREFACE_BYTES, FRAME_BYTES, DEFAULT_WINDOW = 24, 2**14, 2**16 - 1
# A call that waits for a slow client stops its own stream, and never the connection.
STREAM_WINDOW, CONNECTION_WINDOW = 2**20, 2**30

# HPACK: `:status: 200` from the static table, and literals that are not indexed.
RESPONSE_HEADERS = b"\x88\x0f\x10\x10application/grpc"
OK, INTERNAL = b"\x00\x0bgrpc-status\x010", b"\x00\x0bgrpc-status\x0213"

_FRAME = struct.Struct(">IBI")  # 24 bits of length and 8 of type, flags, stream
_SETTING = struct.Struct(">HI")  # number, value
_MESSAGE = struct.Struct(">xI")  # Envoy never compresses


class Call:
    """One task reads and writes it, and is cancelled if Envoy resets the stream."""

    task: asyncio.Task[None]

    def __init__(self, connection: "Connection", id: int) -> None:
        self._connection, self._id = connection, id
        self.received, self.ended = bytearray(), False
        self.owed = 0  # received bytes that have not been given back to Envoy's window
        self.credit = 0  # what may be sent beyond Envoy's initial window
        self.news = asyncio.Event()

    async def read(self) -> bytearray | None:
        """None once Envoy has closed its side."""
        received, start = self.received, _MESSAGE.size
        while len(received) < start or len(received) < (end := start + _MESSAGE.unpack_from(received)[0]):
            if self.ended:
                return None
            if self.owed >= STREAM_WINDOW // 2:
                self._connection.send(WINDOW_UPDATE, 0, self._id, self.owed.to_bytes(4))
                self.owed = 0
            await self._wait()
        message = received[start:end]
        del received[:end]
        return message

    async def write(self, message: bytes) -> None:
        connection, data = self._connection, _MESSAGE.pack(len(message)) + message
        while data:
            size = min(len(data), FRAME_BYTES, connection.window, connection.initial_window + self.credit)
            if size <= 0:
                await self._wait()
                continue
            connection.send(DATA, 0, self._id, data[:size])
            connection.window -= size
            self.credit -= size
            data = data[size:]

    async def _wait(self) -> None:
        self.news.clear()
        await self.news.wait()


class Connection(asyncio.Protocol):
    def __init__(self, handle: Callable[[Call], Awaitable[bool]]) -> None:
        """`handle` returns whether the call ended well."""
        self._handle = handle
        self._calls: dict[int, Call] = {}
        self._buffer, self._skip = bytearray(), PREFACE_BYTES
        self._newest = self._owed = 0
        self.window = self.initial_window = DEFAULT_WINDOW  # Envoy's

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.send(SETTINGS, 0, 0, _SETTING.pack(INITIAL_WINDOW_SIZE, STREAM_WINDOW))
        self.send(WINDOW_UPDATE, 0, 0, CONNECTION_WINDOW.to_bytes(4))

    def connection_lost(self, error: Exception | None) -> None:
        for call in self._calls.values():
            call.task.cancel()

    def send(self, kind: int, flags: int, id: int, payload: bytes | bytearray = b"") -> None:
        """uvloop joins what is written in one turn of the loop."""
        if not self._transport.is_closing():
            self._transport.write(_FRAME.pack(len(payload) << 8 | kind, flags, id) + payload)

    def data_received(self, data: bytes) -> None:
        buffer, start = self._buffer, self._skip
        buffer += data
        while len(buffer) >= start + _FRAME.size:
            length_and_kind, flags, id = _FRAME.unpack_from(buffer, start)
            if len(buffer) < (end := start + _FRAME.size + (length_and_kind >> 8)):
                break
            kind, payload = length_and_kind & 0xFF, buffer[start + _FRAME.size : end]
            if (kind == SETTINGS and len(payload) % _SETTING.size) or (kind == DATA and flags & PADDED and not payload):
                return self._transport.abort()  # Envoy then fails the calls on it, and connects again
            if id:
                self._on_stream(kind, flags, id, payload)
            else:
                self._on_connection(kind, flags, payload)
            start = end
        self._skip = max(start - len(buffer), 0)
        del buffer[:start]

    def _on_connection(self, kind: int, flags: int, payload: bytearray) -> None:
        if kind == WINDOW_UPDATE:
            self.window += int.from_bytes(payload)
        elif kind == SETTINGS and not flags & ACK:
            self.initial_window = dict(_SETTING.iter_unpack(payload)).get(INITIAL_WINDOW_SIZE, self.initial_window)
            self.send(SETTINGS, ACK, 0)
        elif kind == PING and not flags & ACK:
            self.send(PING, ACK, 0, payload)
        for call in self._calls.values():
            call.news.set()

    def _on_stream(self, kind: int, flags: int, id: int, payload: bytearray) -> None:
        if kind == HEADERS and id > self._newest:
            self._open(id)
        elif kind == DATA:
            self._owed += len(payload)
            if self._owed >= CONNECTION_WINDOW // 2:
                self.send(WINDOW_UPDATE, 0, 0, self._owed.to_bytes(4))
                self._owed = 0
        if (call := self._calls.get(id)) is None:
            return
        if kind == DATA:
            call.received += payload[1 : len(payload) - payload[0]] if flags & PADDED else payload
            call.owed += len(payload)
        elif kind == WINDOW_UPDATE:
            call.credit += int.from_bytes(payload)
        elif kind == RST_STREAM:
            call.task.cancel()
        if kind in (DATA, HEADERS) and flags & END_STREAM:
            call.ended = True
        call.news.set()

    def _open(self, id: int) -> None:
        async def run() -> None:
            self.send(HEADERS, END_HEADERS, id, RESPONSE_HEADERS)
            self.send(HEADERS, END_HEADERS | END_STREAM, id, OK if await self._handle(call) else INTERNAL)

        call = self._calls[id] = Call(self, id)
        self._newest, call.task = id, asyncio.create_task(run())
        call.task.add_done_callback(lambda _: self._calls.pop(id))
