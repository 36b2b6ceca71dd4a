"""The server's handle on the engine's process.

The event loop reads and writes its end of the pipe itself and never blocks on it, so a full pipe cannot deadlock the
two processes. Threads would achieve that too, but waking them would delay every first token.
"""

import asyncio
import logging
import multiprocessing
import os
import pickle
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.distributed.liveness import Heartbeat, RankFailure
from specfleet_runtime.engine.messages import EngineCommand, EngineOutputs, EngineReady, LearnedDrafter
from specfleet_runtime.server.processes.child import spawn, wait_for_exit
from specfleet_runtime.server.processes.command_queue import CommandQueue
from specfleet_runtime.server.processes.watchdog import EngineWatchdog
from specfleet_serving.process import first_completed

EngineMain = Callable[[EngineSettings, Connection], None]  # what the engine's process runs

EXIT_SECONDS = 5  # An engine that has not exited this long after its pipe closed is killed.
LENGTH_PREFIX = struct.Struct("!i")  # A `Connection` writes this before each pickle.

log = logging.getLogger(__name__)


class EngineProcess(asyncio.Protocol):
    """Only the driver of a sharded model sends the messages that go to `on_rank_status`."""

    def __init__(
        self,
        main: EngineMain,
        settings: EngineSettings,
        on_rank_status: Callable[[Heartbeat | RankFailure], None] = lambda _: None,
    ) -> None:
        self._on_rank_status = on_rank_status
        self.on_learned_drafter: Callable[[LearnedDrafter], None] = lambda _: None
        self._on_outputs: Callable[[EngineOutputs], None] = lambda _: None
        self._commands = CommandQueue()  # They are pickled only as the pipe takes them, since many may share a prompt.
        self._is_writable = False
        self._read_buffer = bytearray()
        self._start_result: EngineReady | StartError | None = None
        self._start_finished = asyncio.Event()
        self._exited = asyncio.Event()

        server_end, engine_end = multiprocessing.Pipe()
        with server_end, engine_end:
            self._socket = socket.socket(fileno=os.dup(server_end.fileno()))
            self._process = spawn("engine", main, settings, engine_end)
        assert self._process.pid
        is_sharded = settings.tensor_parallel * settings.pipeline_parallel > 1
        self.watchdog = EngineWatchdog(self._process.pid, waits_for_ranks=is_sharded)
        self._connecting = asyncio.create_task(self._connect())
        log.info("Started the engine as process %s", self._process.pid)

    async def ready(self) -> EngineReady:
        """Waits until the engine is warm, or raises the reason why it cannot start."""
        await self._start_finished.wait()
        if isinstance(self._start_result, EngineReady):
            return self._start_result
        if self._start_result:
            raise self._start_result
        outcome = await wait_for_exit(self._process)
        raise StartError(f"The engine {outcome} while it was starting.", Exit.CRASHED)

    def listen(self, on_outputs: Callable[[EngineOutputs], None]) -> None:
        """Outputs that arrive before this is called are dropped. They say only that the engine is idle."""
        self._on_outputs = on_outputs

    def send(self, command: EngineCommand) -> None:
        self._commands.push(command)
        self._write_commands()

    async def watch(self) -> NoReturn:
        """Raises when the engine's process has exited."""
        await self._exited.wait()
        outcome = await wait_for_exit(self._process)
        raise StartError(f"The engine {outcome}.", Exit.CRASHED)

    async def close(self, kill: bool = False) -> None:
        is_loading = not isinstance(self._start_result, EngineReady)
        if kill or is_loading:  # An engine does not look at its pipe until it has loaded.
            self._process.kill()
        await self._connecting
        self._transport.abort()
        await self._exited.wait()

    def data_received(self, data: bytes) -> None:
        self._read_buffer += data
        while len(self._read_buffer) >= LENGTH_PREFIX.size:
            (length,) = LENGTH_PREFIX.unpack_from(self._read_buffer)
            end = LENGTH_PREFIX.size + length
            if len(self._read_buffer) < end:
                return
            message = pickle.loads(self._read_buffer[LENGTH_PREFIX.size : end])
            del self._read_buffer[:end]
            self._dispatch(message)

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._write_commands()

    def connection_lost(self, _: Exception | None) -> None:
        self._is_writable = False
        self._reaping = asyncio.create_task(self._reap())

    def _dispatch(self, message: object) -> None:
        match message:
            case EngineOutputs():
                self.watchdog.record_report()
                self._on_outputs(message)
            case LearnedDrafter():
                self.on_learned_drafter(message)
            case Heartbeat() | RankFailure():
                self._on_rank_status(message)
            case EngineReady() | StartError():
                self._start_result = message
                self._start_finished.set()

    async def _connect(self) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)
        self._is_writable = True

    def _write_commands(self) -> None:
        while self._commands and self._is_writable and not self._transport.is_closing():
            pickled = pickle.dumps(self._commands.pop())
            self._transport.write(LENGTH_PREFIX.pack(len(pickled)) + pickled)

    async def _reap(self) -> None:
        await first_completed(wait_for_exit(self._process), asyncio.sleep(EXIT_SECONDS))
        self._process.kill()
        await wait_for_exit(self._process)
        self._start_finished.set()
        self._exited.set()
