"""A runtime from start to exit: listen, load, serve, drain."""

import asyncio
import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import replace
from http import HTTPStatus
from typing import NoReturn, TypeVar

from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import EngineSettings
from specfleet_protocol import api_key
from specfleet_protocol.life import Signals, cannot_listen, exit_code, first
from specfleet_protocol.otlp import Telemetry
from specfleet_protocol.tls import Certificate
from specfleet_runtime.engine import process
from specfleet_runtime.engine.messages import Report, Speculate
from specfleet_runtime.models.hub import fetch
from specfleet_runtime.server.annotations import Annotations, Orders
from specfleet_runtime.server.intake.chat import ChatTemplate
from specfleet_runtime.server.intake.vocabulary import Vocabulary
from specfleet_runtime.server.options import ServerOptions
from specfleet_runtime.server.ports.admin import Admin
from specfleet_runtime.server.ports.grpc_listener import GrpcListener
from specfleet_runtime.server.ports.grpc_port import GrpcPort
from specfleet_runtime.server.ports.http_listener import HttpListener
from specfleet_runtime.server.ports.openai_api import OpenAIApi
from specfleet_runtime.server.processes.engine_process import STACK_BYTES, EngineMain, EngineProcess
from specfleet_runtime.server.processes.group import Group
from specfleet_runtime.server.service import Service
from specfleet_runtime.server.state import State

PARTING_SECONDS = 5  # that a later stage allows the first, beyond its time to drain
SWITCH_SECONDS = 0.0002  # the loop waits this long for the GIL after each system call while a thread is templating

log = logging.getLogger(__name__)
T = TypeVar("T")


def serve(
    settings: EngineSettings,
    options: ServerOptions,
    engine: EngineMain = process.run,
    kind: "type[Runtime] | None" = None,
) -> int:
    """Returns the exit code. A draft pool is another `kind` of runtime."""
    threading.stack_size(STACK_BYTES)
    sys.setswitchinterval(SWITCH_SECONDS)
    if options.placement and options.placement.stage:
        kind, options = _LaterStage, replace(options, port=None, grpc_port=None, tls=None)
    return exit_code(_run(kind or Runtime, settings, options, engine), options.termination_log)


async def _run(kind: "type[Runtime]", settings: EngineSettings, options: ServerOptions, engine: EngineMain) -> None:
    async with AsyncExitStack() as cleanup:
        await kind(settings, options, cleanup).run(engine)


class Runtime:
    def __init__(self, settings: EngineSettings, options: ServerOptions, cleanup: AsyncExitStack) -> None:
        self._settings = settings
        self._options = options
        self._cleanup = cleanup
        self._telemetry = Telemetry("specfleet-runtime", options.otlp_endpoint, options.trace_ratio)
        cleanup.push_async_callback(asyncio.to_thread, self._telemetry.close)  # last, once every request has ended
        self._state = state = State(api_key.from_environment(), options.send_timeout)
        self._certificate = Certificate(*options.tls) if options.tls else None
        flags = Orders(settings.k, settings.min_acceptance, settings.time_per_token, settings.time_to_first_token)
        self._annotations = Annotations(options.annotations, flags)
        self._signals = Signals()
        self._group = Group(options.placement, self._hear)
        api, admin = OpenAIApi(state), Admin(state)
        self._admin = HttpListener(state, admin.routes())
        guards = [state.keys.guard] if state.keys else []
        self._http = HttpListener(state, [*api.routes(), *admin.public_routes()], api.errors, *guards)
        self._grpc = self._grpc_port()

    def _grpc_port(self) -> GrpcPort:
        return GrpcListener(self._state)

    async def run(self, main: EngineMain) -> None:
        self._signals.listen()
        await self._listen()
        if self._certificate:
            self._cleanup.callback(asyncio.create_task(self._certificate.follow()).cancel)
        self._cleanup.push_async_exit(self._group.close)
        await self._work(main)

    async def _work(self, main: EngineMain) -> None:
        if isinstance(engine := await first(self._load(main), self._signals.get(), self._group.end()), EngineProcess):
            self._group.tell("ready")
            await first(self._watch(engine), self._watch_group(), self._obey(), self._serve_and_drain())

    def _hear(self, news: str) -> None:
        """From another stage. A group stops as one."""
        if news == "stopping":
            self._signals.put_nowait(signal.SIGTERM)

    async def _listen(self) -> None:
        """Ports come first, so that probes are answered and a clash shows before a long download."""
        host = self._options.host
        for listener, name, flag, port in (
            (self._admin, "admin", "--admin-port", self._options.admin_port),
            (self._http, "HTTP", "--port", self._options.port),
            (self._grpc, "gRPC", "--grpc-port", self._options.grpc_port),
        ):
            if port is None:
                continue
            self._cleanup.push_async_callback(listener.close)
            certificate = None if listener is self._admin else self._certificate
            try:
                bound = self._state.ports[name] = await listener.open(host, port, certificate)
                log.info("Listening%s for %s on %s:%d", " with TLS" if certificate else "", name, host, bound)
            except OSError as error:
                raise cannot_listen(host, port, name, flag, error) from None

    async def _load(self, main: EngineMain) -> EngineProcess:
        started, settings, orders = time.monotonic(), self._settings, self._annotations.orders
        log.info("Loading %s", settings.model)
        snapshot = await _in_background(lambda: fetch(settings.model, settings.revision, weights=False))
        # The commit is pinned, so that the weights cannot come from a later one than the tokenizer.
        settings = replace(settings, revision=snapshot.commit, k=orders.k)
        if settings.tensor_parallel * settings.pipeline_parallel > 1:
            engine = await self._group.lead(settings, snapshot.folder, self._deliver)
        else:
            engine = EngineProcess(main, settings, self._deliver)
            self._cleanup.push_async_callback(engine.close)
        vocabulary = await _in_background(lambda: Vocabulary(settings.model, snapshot.folder))
        template = await _in_background(lambda: ChatTemplate(vocabulary.templates))
        ready = await engine.ready()
        self._state.service = Service(self._options, engine, ready, vocabulary, template, self._telemetry)
        self._follow(orders)
        gc.freeze()  # a full collection over the libraries' objects would pause every stream
        await self._grpc.set_serving(True)
        info = ready.info
        log.info(
            "Ready in %.0f s on %s: %s weights, %s cache of %d tokens, context %d, K=%d",
            *(time.monotonic() - started, info.device, info.weights, info.kv_cache),
            *(info.kv_tokens, info.max_context, ready.stats.k),
        )
        return engine

    def _deliver(self, report: Report) -> None:
        if self._state.service:
            self._state.service.deliver(report)

    async def _obey(self) -> None:
        async for orders in self._annotations.changes():
            log.info(
                "Annotations: K=%d, minimum acceptance %g, drain %s", orders.k, orders.min_acceptance, orders.drain
            )
            self._follow(orders)
        await asyncio.Future()  # there is no file to watch

    def _follow(self, orders: Orders) -> None:
        self._state.draining = orders.drain
        limits = orders.time_per_token, orders.time_to_first_token
        self._state.warm().obey(Speculate(orders.k, orders.min_acceptance, *limits))

    async def _watch(self, engine: EngineProcess) -> None:
        self._crash(f"{await engine.death()}.")

    async def _watch_group(self) -> None:
        try:
            await self._group.end()
        except StartError as failure:
            self._crash(failure.message)

    def _crash(self, reason: str) -> NoReturn:
        self._state.dead = self._state.stopping = True
        self._state.warm().end(reason, HTTPStatus.INTERNAL_SERVER_ERROR)
        raise StartError(reason, Exit.CRASHED)

    async def _serve_and_drain(self) -> None:
        number = await self._signals.get()
        self._state.stopping = True
        self._group.tell("stopping")
        await self._grpc.set_serving(False)
        await self._signals.finish(number, self._drain, self._options.drain_timeout)
        self._state.warm().end("The server stopped before the answer was finished.", HTTPStatus.SERVICE_UNAVAILABLE)

    async def _drain(self, linger: float) -> None:
        await asyncio.sleep(linger)
        await asyncio.gather(self._http.drain(), self._grpc.drain())


class _LaterStage(Runtime):
    """Has no engine and no API. It works for as long as the first stage does."""

    async def _work(self, main: EngineMain) -> None:
        await first(self._take_part(), self._leave())

    def _hear(self, news: str) -> None:
        if news == "ready":
            self._state.joined = True
            log.info("Ready in a pipeline of %d stages", self._settings.pipeline_parallel)
        super()._hear(news)

    async def _take_part(self) -> None:
        await self._group.follow(self._settings)
        await self._group.end()

    async def _leave(self) -> None:
        await self._signals.get()
        self._state.stopping = True
        if self._group.joined:
            log.info("Stopping once stage 0 has finished its requests; Ctrl-C stops at once")
            self._group.tell("stopping")
            await first(asyncio.sleep(self._options.drain_timeout + PARTING_SECONDS), self._signals.interrupted())


async def _in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but the process can exit on a signal without waiting for a stalled download."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
