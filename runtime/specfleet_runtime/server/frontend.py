"""What a runtime puts in front of its engine: the inference API, which is here, or a draft pool's service."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine.messages import RuntimeConfig
from specfleet_runtime.server.annotations import AnnotatedConfig, AnnotationWatcher
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.template_override import override_chat_template, read_chat_template
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
from specfleet_runtime.server.learning.keeper import DrafterKeeper
from specfleet_runtime.server.options import ServerOptions
from specfleet_runtime.server.ports.access import HttpAccess
from specfleet_runtime.server.ports.admin import Admin
from specfleet_runtime.server.ports.cors import CorsPolicy
from specfleet_runtime.server.ports.grpc_listener import GrpcListener
from specfleet_runtime.server.ports.grpc_port import GrpcPort
from specfleet_runtime.server.ports.http_api import HttpApi
from specfleet_runtime.server.ports.http_listener import HttpListener
from specfleet_runtime.server.processes.engine_process import EngineProcess
from specfleet_runtime.server.service import InferenceService
from specfleet_runtime.server.state import ServerState
from specfleet_runtime.server.telemetry.metrics import ServerMetrics
from specfleet_runtime.server.telemetry.refusals import RefusalCounter
from specfleet_serving.observability.access_log import AccessLog
from specfleet_serving.observability.otlp import Telemetry
from specfleet_serving.process import first_completed, run_in_daemon_thread
from specfleet_serving.resources.memory_budget import MemoryBudget

Listener = HttpListener | GrpcPort

log = logging.getLogger(__name__)


class Frontend(Protocol):
    settings: EngineSettings  # The engine is started with these.
    listeners: dict[str, Listener]  # The keys are "HTTP" and "gRPC".

    async def start(self, engine: EngineProcess, folder: Path) -> ServerMetrics:
        """Is called while the engine loads, and returns once it serves. `folder` has the config and the tokenizer."""

    async def watch(self) -> None:
        """Runs for as long as it serves, or raises a `StartError`."""

    async def drain(self, linger: float) -> None:
        """Goes on taking connections for `linger` seconds, then waits for the requests in flight."""

    def fail_requests(self, reason: str, status: HTTPStatus) -> None:
        """Fails every request that is still in flight."""


FrontendFactory = Callable[[EngineSettings, ServerOptions, ServerState, AsyncExitStack], Frontend]


class ApiFrontend:
    def __init__(
        self, settings: EngineSettings, options: ServerOptions, state: ServerState, cleanup: AsyncExitStack
    ) -> None:
        self._options = options
        self._state = state
        # It is read now, so that a wrong path shows before a long download.
        self._template_source = read_chat_template(options.chat_template) if options.chat_template else None
        self._telemetry = Telemetry("specfleet-runtime", options.otlp_endpoint, options.trace_ratio)
        # Cleanup runs in reverse, so this comes last, once every request has ended.
        cleanup.push_async_callback(asyncio.to_thread, self._telemetry.close)
        self._annotations = AnnotationWatcher(options.annotations, AnnotatedConfig.from_settings(settings))
        self.settings = replace(settings, k=self._annotations.config.k)

        access_log = AccessLog(options.access_log)
        cleanup.push_async_callback(asyncio.to_thread, access_log.close)
        budget = MemoryBudget(options.max_held, "server")
        self._http = self._make_http_listener(budget, access_log)
        self._grpc = GrpcListener(state, budget, access_log)
        self.listeners: dict[str, Listener] = {"HTTP": self._http, "gRPC": self._grpc}

    def _make_http_listener(self, budget: MemoryBudget, access_log: AccessLog) -> HttpListener:
        state = self._state
        api = HttpApi(state, budget)
        routes = [*api.routes(), *Admin(state).public_routes()]
        access = HttpAccess(access_log, known_paths={route.path for route in routes})
        cors = CorsPolicy(self._options.allowed_origins)

        middlewares = [access.middleware, api.error_middleware]
        if self._options.allowed_origins:
            middlewares.append(cors.middleware)
        if state.keys:
            middlewares.append(state.keys.middleware)
        listener = HttpListener(state, routes, *middlewares, name="HTTP")
        listener.on_response_prepare(access.on_response_prepare)
        if self._options.allowed_origins:
            listener.on_response_prepare(cors.on_response_prepare)
        return listener

    async def start(self, engine: EngineProcess, folder: Path) -> ServerMetrics:
        tokenizer = await run_in_daemon_thread(lambda: ModelTokenizer(self.settings.model, folder))
        template = await run_in_daemon_thread(lambda: self._make_chat_template(tokenizer))
        service = InferenceService(self._options, engine, await engine.ready(), tokenizer, template, self._telemetry)
        service.metrics.add_refusal_counter(RefusalCounter(self._options.names, service.max_queue, self._state.keys))

        self._drafters = DrafterKeeper(engine, service, self.settings.learning)
        self._state.service = service
        self._state.drafters = self._drafters
        self._apply(self._annotations.config)
        await self._grpc.set_serving(True)
        return service.metrics

    async def watch(self) -> None:
        await first_completed(
            self._follow_annotations(), self._state.require_service().watch_engine(), self._drafters.run()
        )

    async def _follow_annotations(self) -> None:
        async for config in self._annotations.changes():
            log.info(
                "Annotations: K=%d, minimum acceptance %g, drain %s", config.k, config.min_acceptance, config.drain
            )
            self._apply(config)
        await asyncio.Future()  # There is no file to watch.

    async def drain(self, linger: float) -> None:
        await self._grpc.set_serving(False)
        await asyncio.sleep(linger)
        await asyncio.gather(self._http.drain(), self._grpc.drain())

    def fail_requests(self, reason: str, status: HTTPStatus) -> None:
        self._state.require_service().fail_requests(reason, status)

    def _make_chat_template(self, tokenizer: ModelTokenizer) -> ChatTemplate:
        if self._template_source:
            override_chat_template(tokenizer.hf_tokenizer, self._template_source)
        return ChatTemplate(tokenizer.hf_tokenizer, self._options.trust_request_chat_template)

    def _apply(self, config: AnnotatedConfig) -> None:
        self._state.draining = config.drain
        self._state.owner = config.owner
        service = self._state.require_service()
        service.is_behind_gateway = config.behind_gateway
        self._drafters.configure(config.learning_config)
        service.configure(RuntimeConfig.from_settings(config))
