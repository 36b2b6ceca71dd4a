"""The engine as the event loop sees it.

A thread for each direction does the blocking on the pipe. The reader never waits for the loop or for the writer, so
the engine can always finish a send, and a full pipe in the other direction cannot deadlock the two processes.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine.messages import Command, Ready, Report

EngineMain = Callable[[EngineSettings, Connection], None]  # what the engine's process runs

EXIT_SECONDS = 5
STACK_BYTES = 2**25  # threads of both processes compile schemas, by a recursion that takes about 4 KiB a level

log = logging.getLogger(__name__)


class EngineProcess:
    def __init__(self, engine: EngineMain, settings: EngineSettings, on_report: Callable[[Report], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_report = on_report
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._first: Ready | StartError | None = None
        self._spoke = asyncio.Event()
        self._ended = asyncio.Event()
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(engine, settings, theirs), name="engine")
        self._process.start()
        theirs.close()
        log.info("Started the engine as process %s", self._process.pid)
        for pump in (self._read, self._write):
            threading.Thread(target=pump, daemon=True).start()

    async def ready(self) -> Ready:
        await self._spoke.wait()
        if isinstance(self._first, Ready):
            return self._first
        raise self._first or StartError(f"{await self.death()} while it was starting.", Exit.CRASHED)

    def send(self, command: Command) -> None:
        self._commands.put(command)

    async def death(self) -> str:
        """Waits for the engine to end, and says how it did."""
        await self._ended.wait()
        code = self._process.exitcode
        if code == -signal.SIGKILL:
            return "The engine was killed (SIGKILL, which usually means that memory ran out)"
        if code is not None and code < 0:
            return f"The engine was killed ({signal.Signals(-code).name})"
        return f"The engine stopped (exit code {code})"

    async def close(self) -> None:
        self._commands.put(None)
        if isinstance(self._first, Ready):
            # Closing the descriptor would tell the engine nothing while the reader is blocked on it.
            with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as pipe:
                pipe.shutdown(socket.SHUT_RDWR)
        else:
            self._process.kill()  # it would not look at the pipe until it had loaded
        await self._ended.wait()

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                self._loop.call_soon_threadsafe(self._greet, self._connection.recv())
                while True:
                    self._loop.call_soon_threadsafe(self._on_report, self._connection.recv())
        finally:
            self._process.join(EXIT_SECONDS)
            self._process.kill()
            self._process.join()
            self._loop.call_soon_threadsafe(self._end)

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports the death
            for command in iter(self._commands.get, None):
                self._connection.send(command)

    def _greet(self, first: Ready | StartError) -> None:
        self._first = first
        self._spoke.set()

    def _end(self) -> None:
        self._spoke.set()
        self._ended.set()


def _run(engine: EngineMain, settings: EngineSettings, connection: Connection) -> None:
    """Runs in the child, the only process that imports torch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C reaches both processes, perhaps mid-import
    threading.stack_size(STACK_BYTES)
    engine(settings, connection)
