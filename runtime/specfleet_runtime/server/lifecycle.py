"""A runtime's process from start to exit: it listens, loads, serves and drains.

In a pipeline across pods, each pod runs one stage. The first has the engine and serves clients, and the later ones have
only workers and an admin port. A runtime with no pipeline is its own first stage. Whatever is opened along the way goes
on an exit stack, and is closed in reverse order however the process ends.
"""

import asyncio
import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine import process
from specfleet_runtime.loading.hub import fetch
from specfleet_runtime.server.frontend import ApiFrontend, Frontend, FrontendFactory, Listener
from specfleet_runtime.server.options import ServerOptions
from specfleet_runtime.server.ports.admin import Admin
from specfleet_runtime.server.ports.http_listener import HttpListener
from specfleet_runtime.server.processes.child import STACK_BYTES
from specfleet_runtime.server.processes.engine_process import EngineMain, EngineProcess
from specfleet_runtime.server.processes.pod_size import check_pod_size
from specfleet_runtime.server.processes.preflight import check_gpu
from specfleet_runtime.server.processes.supervisor import RankSupervisor
from specfleet_runtime.server.state import ServerState
from specfleet_serving.auth import api_keys
from specfleet_serving.process import (
    ShutdownSignals,
    cannot_listen,
    first_completed,
    format_address,
    run_in_daemon_thread,
    run_server,
)
from specfleet_serving.transport.tls import TlsCertificate

FIRST_STAGE_GRACE_SECONDS = 5  # A later stage waits this long for the first, beyond the first's time to drain.
# While a thread renders a chat template, the event loop waits this long for the GIL after each system call.
GIL_SWITCH_SECONDS = 0.0002

log = logging.getLogger(__name__)


def serve(
    settings: EngineSettings,
    options: ServerOptions,
    engine: EngineMain = process.run,
    make_frontend: FrontendFactory = ApiFrontend,
) -> int:
    """Returns the exit code."""

    async def run() -> None:
        async with AsyncExitStack() as cleanup:
            if options.placement and options.placement.stage:
                await _LaterStage(options, cleanup).run(settings)
            else:
                stage = _FirstStage(options, cleanup)
                await stage.run(make_frontend(settings, options, stage.state, cleanup), engine)

    threading.stack_size(STACK_BYTES)
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    return run_server(run(), options.termination_log)


class _Stage:
    def __init__(self, options: ServerOptions, cleanup: AsyncExitStack) -> None:
        self._options = options
        self._cleanup = cleanup
        self.state = ServerState(api_keys.from_environment(), options.send_timeout)
        self._signals = ShutdownSignals()
        self._supervisor = RankSupervisor(options.placement, self._on_broadcast)

    async def _open_ports(self, public: dict[str, Listener], certificate: TlsCertificate | None = None) -> None:
        """Ports come first, so that probes are answered and a clash shows before a long download."""
        self._signals.listen()
        host = self._options.host
        listeners = {"admin": HttpListener(self.state, Admin(self.state).routes()), **public}
        for name, flag, port, tls in (
            ("admin", "--admin-port", self._options.admin_port, None),
            ("HTTP", "--port", self._options.port, certificate),
            ("gRPC", "--grpc-port", self._options.grpc_port, certificate),
        ):
            if name not in listeners or port is None:
                continue
            self._cleanup.push_async_callback(listeners[name].close)
            try:
                bound = await listeners[name].open(host, port, tls)
            except OSError as error:
                raise cannot_listen(host, port, name, flag, error) from None
            self.state.ports[name] = bound
            log.info("Listening%s for %s on %s", " with TLS" if tls else "", name, format_address(host, bound))
        self._cleanup.push_async_exit(self._supervisor.close)

    def _on_broadcast(self, message: str) -> None:
        """Takes a message from another stage. When one stage stops, all do."""
        if message == "stopping":
            self._signals.put_nowait(signal.SIGTERM)


class _FirstStage(_Stage):
    """Runs the engine, and the frontend that serves it."""

    async def run(self, frontend: Frontend, engine_main: EngineMain) -> None:
        certificate = TlsCertificate(*self._options.tls) if self._options.tls else None
        await self._open_ports(frontend.listeners, certificate)
        if self.state.keys:
            self._run_until_exit(self.state.keys.watch_file())
        if certificate:
            self._run_until_exit(certificate.watch_files())

        engine = await first_completed(self._load(frontend, engine_main), self._signals.get(), self._supervisor.wait())
        if not isinstance(engine, EngineProcess):
            return  # The process was told to stop while it was loading.

        self._supervisor.broadcast("ready")
        try:
            await first_completed(
                engine.watch(), self._supervisor.wait(), frontend.watch(), self._serve_and_drain(frontend)
            )
        except StartError as failure:
            self.state.dead = True
            self.state.stopping = True
            frontend.fail_requests(failure.message, HTTPStatus.INTERNAL_SERVER_ERROR)
            raise StartError(failure.message, Exit.CRASHED) from None

    def _run_until_exit(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._cleanup.callback(task.cancel)

    async def _load(self, frontend: Frontend, engine_main: EngineMain) -> EngineProcess:
        started = time.monotonic()
        settings = frontend.settings
        await check_gpu(settings.device)
        log.info("Loading %s", settings.model)
        snapshot = await run_in_daemon_thread(lambda: fetch(settings.model, settings.revision, weights=False))
        # The commit is pinned, so that the weights cannot come from a later one than the tokenizer.
        settings = replace(settings, revision=snapshot.commit)
        await run_in_daemon_thread(partial(check_pod_size, settings, snapshot))
        if settings.adapter is not None:  # All the ranks must merge the same commit.
            log.info("Merging the adapter %s into it", settings.adapter)
            fetch_adapter = partial(fetch, settings.adapter, settings.adapter_revision, weights=False, noun="Adapter")
            settings = replace(settings, adapter_revision=(await run_in_daemon_thread(fetch_adapter)).commit)

        if settings.tensor_parallel * settings.pipeline_parallel > 1:
            engine = await self._supervisor.start_first_stage(settings, snapshot.folder)
        else:
            engine = EngineProcess(engine_main, settings)
            self._cleanup.push_async_callback(engine.close)
        self.state.metrics = await frontend.start(engine, snapshot.folder)
        gc.freeze()  # A full collection over the libraries' objects would pause every stream.

        info = self.state.metrics.stats().info
        log.info(
            "Ready in %.0f s on %s: %s weights, %s activations, %s cache of %d tokens, context %d, K=%d",
            time.monotonic() - started,
            info.device,
            info.weights,
            info.activations,
            info.kv_cache,
            info.kv_tokens,
            info.max_context,
            settings.k,
        )
        return engine

    async def _serve_and_drain(self, frontend: Frontend) -> None:
        received = await self._signals.get()
        self.state.stopping = True
        self._supervisor.broadcast("stopping")
        drain = self._signals.drain(received, frontend.drain, self._options.drain_timeout)
        await first_completed(drain, self.state.is_out_of_time.wait())
        frontend.fail_requests("The server stopped before the completion was finished.", HTTPStatus.SERVICE_UNAVAILABLE)


class _LaterStage(_Stage):
    """Runs workers for as long as the first stage needs them."""

    async def run(self, settings: EngineSettings) -> None:
        self._num_stages = settings.pipeline_parallel
        await self._open_ports({})
        await first_completed(self._run_workers(settings), self._wait_for_shutdown())

    def _on_broadcast(self, message: str) -> None:
        if message == "ready":
            self.state.joined = True
            log.info("Ready in a pipeline of %d stages", self._num_stages)
        super()._on_broadcast(message)

    async def _run_workers(self, settings: EngineSettings) -> None:
        await self._supervisor.start_later_stage(settings)
        await self._supervisor.wait()

    async def _wait_for_shutdown(self) -> None:
        await self._signals.get()
        self.state.stopping = True
        if self._supervisor.has_joined:
            log.info("Stopping once stage 0 has finished its requests; Ctrl-C stops at once")
            self._supervisor.broadcast("stopping")
            await first_completed(
                asyncio.sleep(self._options.drain_timeout + FIRST_STAGE_GRACE_SECONDS),
                self._signals.wait_for_interrupt(),
            )
