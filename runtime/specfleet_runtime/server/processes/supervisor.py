"""Starts this machine's ranks, and watches them and the other stages. Whatever ends one process ends them all.

| Failure | Noticed by |
|---|---|
| A process exits | The server that started it |
| A worker cannot start or misses its heartbeats, or a step hangs | The driver, which tells stage 0's server |
| The driver misses its heartbeats | Stage 0's server |
| A stage's server exits or misses its heartbeats | The server at the other end of its `StageLink` |

Stage 0 hands a worker's failure to the stage that runs that worker. That stage is then the first to exit, and does so
with the worker's exit code, which is how the operator knows which pod and node to blame.
"""

import asyncio
import ipaddress
import json
import logging
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

import psutil

from specfleet_api import layout
from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.distributed.liveness import HEARTBEAT_SECONDS, Heartbeat, HeartbeatTimer, RankFailure
from specfleet_runtime.distributed.rank_info import RankInfo
from specfleet_runtime.distributed.rank_process import run_driver, run_worker
from specfleet_runtime.loading.folder import text_config
from specfleet_runtime.server.options import StagePlacement
from specfleet_runtime.server.processes.child import spawn, wait_for_exit, watch_for_exit
from specfleet_runtime.server.processes.engine_process import EngineProcess
from specfleet_runtime.server.processes.rendezvous import StageListener, join_first_stage
from specfleet_runtime.server.processes.stage_link import StageLink, StageMessage

LOOPBACK = "127.0.0.1"

StageEvent = Literal["ready", "stopping"]

log = logging.getLogger(__name__)


class RankSupervisor:
    """Without a `placement`, every stage runs on this machine. `on_event` is called with other stages' events."""

    def __init__(self, placement: StagePlacement | None, on_event: Callable[[StageEvent], None]) -> None:
        self._placement = placement
        self._on_event = on_event
        self._links: dict[int, StageLink] = {}  # Stage 0 has a link to each later stage, and they have one to it.
        self._engine: EngineProcess | None = None
        self._driver_timer = HeartbeatTimer("Rank 0")
        self._workers: list[BaseProcess] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._outcomes: asyncio.Queue[StartError | None] = asyncio.Queue()  # None is a clean exit of stage 0.

    @property
    def has_joined(self) -> bool:
        return bool(self._links)

    async def start_first_stage(self, settings: EngineSettings, model_folder: Path) -> EngineProcess:
        """Starts the driver and this machine's workers, once any other stages have joined."""
        _check_layout(settings, model_folder)

        driver_ends: dict[int, socket.socket] = {}
        num_local_ranks = settings.tensor_parallel * settings.pipeline_parallel
        if self._placement and settings.pipeline_parallel > 1:
            num_local_ranks = settings.tensor_parallel
            stages = await StageListener(settings, self._placement).wait_for_stages()
            for stage, connections in stages.items():
                self._add_link(stage, connections.link)
                driver_ends |= connections.channels

        worker_ends: dict[int, socket.socket] = {}
        for rank in range(1, num_local_ranks):
            driver_ends[rank], worker_ends[rank] = socket.socketpair()

        self._engine = self._start_driver(settings, num_local_ranks, driver_ends)
        self._start_workers(settings, num_local_ranks, worker_ends)
        return self._engine

    async def start_later_stage(self, settings: EngineSettings) -> None:
        """Starts this stage's workers, once stage 0 says so."""
        assert self._placement
        connections, pinned = await join_first_stage(settings, self._placement)
        self._add_link(0, connections.link)
        self._start_workers(pinned, settings.tensor_parallel, connections.channels)

    def broadcast(self, event: StageEvent) -> None:
        for link in self._links.values():
            link.send(event)
        if event == "ready":
            self._finish_loading()

    async def wait(self) -> None:
        """Raises the first failure of any rank or stage. In a later stage, it returns once stage 0 has finished."""
        failure = await self._outcomes.get()
        if failure:
            raise failure

    async def close(self, _: object, error: BaseException | None, *__: object) -> None:
        """An `__aexit__`. Ranks are killed: they keep nothing worth an orderly exit, and a stopped one cannot exit."""
        for watcher in self._watchers:
            watcher.cancel()
        for link in self._links.values():
            link.send("exit", **_exit_fields(error))
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await asyncio.gather(*(link.close() for link in self._links.values()))

        for worker in self._workers:
            worker.kill()
        if self._engine:
            await self._engine.close(kill=True)
        await asyncio.gather(*(wait_for_exit(worker) for worker in self._workers))

    def _start_driver(
        self, settings: EngineSettings, num_local_ranks: int, channels: dict[int, socket.socket]
    ) -> EngineProcess:
        main = partial(run_driver, self._rank_info(0, num_local_ranks), channels)
        engine = EngineProcess(main, settings, on_rank_status=partial(self._on_rank_status, settings))
        for channel in channels.values():
            channel.close()  # The driver has its own copy.
        self._watch(self._watch_driver())
        return engine

    def _start_workers(
        self, settings: EngineSettings, num_local_ranks: int, channels: dict[int, socket.socket]
    ) -> None:
        for rank, channel in channels.items():
            with channel:
                worker = spawn(f"rank {rank}", run_worker, self._rank_info(rank, num_local_ranks), channel, settings)
            log.info("Started rank %d as process %s", rank, worker.pid)
            self._workers.append(worker)
            self._watch(self._watch_worker(rank, worker))

    def _rank_info(self, rank: int, num_local_ranks: int) -> RankInfo:
        network_interface = None
        if self._links:
            network_interface = interface_of(self._links[min(self._links)].local_address)
        return RankInfo(
            rank=rank,
            local_rank=rank % num_local_ranks,
            num_local_ranks=num_local_ranks,
            loopback_interface=interface_of(LOOPBACK),
            network_interface=network_interface,
        )

    def _add_link(self, stage: int, link: StageLink) -> None:
        self._links[stage] = link
        self._watch(self._watch_stage(stage, link))

    def _watch(self, watcher: Coroutine[Any, Any, None]) -> None:
        self._watchers.append(asyncio.create_task(watcher))

    def _finish_loading(self) -> None:
        self._driver_timer.finish_loading()
        for link in self._links.values():
            link.timer.finish_loading()

    def _on_rank_status(self, settings: EngineSettings, status: Heartbeat | RankFailure) -> None:
        self._driver_timer.reset()
        if isinstance(status, Heartbeat):
            return

        link = self._links.get(status.rank // settings.tensor_parallel)
        if link:
            link.send("rank_failed", **_exit_fields(status.error))
        else:
            self._outcomes.put_nowait(status.error)

    async def _watch_driver(self) -> None:
        """Watches only its heartbeats. Its `EngineProcess` reports its exit."""
        error = None
        while not error:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            error = self._driver_timer.tick()
        self._outcomes.put_nowait(error)

    async def _watch_worker(self, rank: int, worker: BaseProcess) -> None:
        outcome = await watch_for_exit(worker)
        self._outcomes.put_nowait(StartError(f"Rank {rank} {outcome}.", Exit.CRASHED))

    async def _watch_stage(self, stage: int, link: StageLink) -> None:
        try:
            self._outcomes.put_nowait(await self._read_until_exit(stage, link))
        except StartError as timeout:
            self._outcomes.put_nowait(timeout)

    async def _read_until_exit(self, stage: int, link: StageLink) -> StartError | None:
        while message := await link.receive():
            match message.get("type"):
                case "ready":
                    self._finish_loading()
                    self._on_event("ready")
                case "stopping":
                    self._on_event("stopping")
                case "rank_failed":
                    return _error_in(message)
                case "exit":
                    return _outcome_of_exit(stage, message)
        return StartError(f"Stage {stage} has gone.", Exit.CRASHED)


def _exit_fields(error: BaseException | None) -> StageMessage:
    if error is None:
        return {"code": 0}
    if isinstance(error, StartError):
        return {"code": error.code, "message": error.message}
    return {"code": Exit.CRASHED, "message": f"A stage crashed with {type(error).__name__}."}


def _error_in(message: StageMessage) -> StartError:
    return StartError(str(message["message"]), Exit(message["code"]))


def _outcome_of_exit(stage: int, message: StageMessage) -> StartError | None:
    """What another stage's exit means for this one."""
    if message["code"] == Exit.NODE_FAULT:
        # Only the pod on the faulty node may exit with that code, or the operator would blame every stage's node.
        return StartError(f"Stage {stage} cannot run on its node.", Exit.CRASHED)
    if message["code"] != 0:
        return _error_in(message)
    if stage != 0:
        return StartError(f"Stage {stage} was stopped.", Exit.CRASHED)
    return None


def _check_layout(settings: EngineSettings, model_folder: Path) -> None:
    """Runs before any rank starts, since a mistyped number of ranks could take all the memory."""
    try:
        config = text_config({**json.loads((model_folder / "config.json").read_bytes())})
        num_heads = int(config["num_attention_heads"])
        num_layers = int(config["num_hidden_layers"])
    except (OSError, ValueError, LookupError, TypeError):
        return  # The ranks will say what is wrong with the file.

    reason = layout.split_error(num_heads, num_layers, settings.tensor_parallel, settings.pipeline_parallel)
    if reason:
        raise StartError(f"Model {settings.model!r} cannot be loaded: {reason}.")


def interface_of(address: str) -> str:
    """Returns the name of the interface that has this address. gloo and NCCL are told where to listen by name."""
    wanted = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            return name
    raise StartError(f"No network interface has the address {address}, by which the stages met.")
