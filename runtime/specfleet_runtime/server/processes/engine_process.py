"""The engine as the event loop sees it.

The loop reads and writes its end of the pipe itself and never blocks on it, so a full pipe cannot deadlock the two
processes. Threads would do too, but waking them would delay every first token.
"""

import asyncio
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection

from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_protocol import logs
from specfleet_runtime.engine.messages import Command, Ready, Report

EngineMain = Callable[[EngineSettings, Connection], None]  # what the engine's process runs

EXIT_SECONDS = 5
STACK_BYTES = 2**25  # threads of both processes compile schemas, by a recursion that takes about 4 KiB a level
LENGTH = struct.Struct("!i")  # a `Connection` writes this before each pickle

log = logging.getLogger(__name__)


class EngineProcess(asyncio.Protocol):
    def __init__(self, engine: EngineMain, settings: EngineSettings, on_report: Callable[[Report], None]) -> None:
        self._on_report = on_report
        self._commands: deque[Command] = deque()  # pickled only as the pipe takes them, since many may share a prompt
        self._writable = False
        self._received = bytearray()
        self._first: Ready | StartError | None = None
        self._spoke = asyncio.Event()
        self._ended = asyncio.Event()
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with ours, theirs:
            self._socket = socket.socket(fileno=os.dup(ours.fileno()))
            self._process = context.Process(target=_run, args=(engine, settings, theirs), name="engine")
            self._process.start()
        self._connecting = asyncio.create_task(self._connect())
        log.info("Started the engine as process %s", self._process.pid)

    async def ready(self) -> Ready:
        await self._spoke.wait()
        if isinstance(self._first, Ready):
            return self._first
        raise self._first or StartError(f"{await self.death()} while it was starting.", Exit.CRASHED)

    def send(self, command: Command) -> None:
        self._commands.append(command)
        self._write()

    async def death(self) -> str:
        """Waits for the engine to end, and says how it did."""
        await self._ended.wait()
        return f"The engine {how_it_ended(self._process.exitcode)}"

    async def close(self, at_once: bool = False) -> None:
        if at_once or not isinstance(self._first, Ready):
            self._process.kill()  # it would not look at the pipe until it had loaded
        await self._connecting
        self._pipe.abort()
        await self._ended.wait()

    def data_received(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= LENGTH.size:
            if len(self._received) < (end := LENGTH.size + LENGTH.unpack_from(self._received)[0]):
                return
            message = pickle.loads(self._received[LENGTH.size : end])
            del self._received[:end]
            if self._first:
                self._on_report(message)
            else:
                self._first = message
                self._spoke.set()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._write()

    def connection_lost(self, _: Exception | None) -> None:
        self._writable = False
        self._reaping = asyncio.create_task(self._reap())

    async def _connect(self) -> None:
        self._pipe, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)
        self._writable = True

    def _write(self) -> None:
        while self._commands and self._writable and not self._pipe.is_closing():
            pickled = pickle.dumps(self._commands.popleft())
            self._pipe.write(LENGTH.pack(len(pickled)) + pickled)

    async def _reap(self) -> None:
        await asyncio.to_thread(self._process.join, EXIT_SECONDS)
        self._process.kill()
        await asyncio.to_thread(self._process.join)
        self._spoke.set()
        self._ended.set()


def how_it_ended(code: int | None) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL, which usually means that memory ran out)"
    if code is not None and code < 0:
        return f"was killed ({signal.Signals(-code).name})"
    return f"stopped (exit code {code})"


def _run(engine: EngineMain, settings: EngineSettings, connection: Connection) -> None:
    """Runs in the child, the only process that imports torch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C reaches both processes, perhaps mid-import
    threading.stack_size(STACK_BYTES)
    logs.start()
    engine(settings, connection)
