"""The network between two regions, on loopback: it delays what crosses it, and can go dark or be cut."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Background:
    """An event loop in a thread, so that servers answer while their owner blocks."""

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self.open())
        return self

    def __exit__(self, *_: object) -> None:
        self.run(self._end())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def _end(self) -> None:
        await self.close()
        rest = asyncio.all_tasks() - {asyncio.current_task()}
        for task in rest:
            task.cancel()
        await asyncio.gather(*rest, return_exceptions=True)


class Link(Background):
    def __init__(self, address: str, delay: float = 0) -> None:
        self._far_port = int(address.rpartition(":")[2])
        self.delay = delay  # seconds, each way
        self.dark = False  # connections stay open, and nothing crosses
        self._severed = False
        self._ends: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0, backlog=1024)
        self.port: int = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def close(self) -> None:
        self._server.close()
        await self._sever()

    def cut(self) -> None:
        """Ends every connection, and new ones too. The port is kept, so that nothing else takes it."""
        self.run(self._sever())

    def mend(self) -> None:
        self.dark = self._severed = False

    async def _sever(self) -> None:
        self._severed = True
        for end in self._ends:
            end.transport.abort()

    async def _connect(self, reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        ends = {near}
        with suppress(OSError, asyncio.CancelledError):
            answers, far = await asyncio.open_connection("127.0.0.1", self._far_port)
            ends.add(far)
            if not self._severed:
                self._ends |= ends
                await asyncio.gather(self._carry(reader, far), self._carry(answers, near))
        self._ends -= ends
        for end in ends:
            end.transport.abort()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await in_flight.get()
                await asyncio.sleep(due - time.monotonic())
                while self.dark:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                if not data or writer.is_closing():
                    return writer.close()
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await reader.read(2**16):
                in_flight.put_nowait((time.monotonic() + self.delay, data))
        in_flight.put_nowait((time.monotonic() + self.delay, b""))
        await delivering
