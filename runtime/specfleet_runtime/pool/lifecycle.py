"""A pool from start to exit. It lives as any runtime does, but has no answers to finish before it stops."""

import asyncio
from contextlib import suppress

from specfleet_runtime.engine.messages import Report
from specfleet_runtime.pool.service import PoolService
from specfleet_runtime.server.lifecycle import Runtime
from specfleet_runtime.server.processes.engine_process import EngineMain, EngineProcess

HUNG_SECONDS = 30


class Pool(Runtime):
    _grpc: PoolService
    _silence = 0  # seconds, counted and not read from a clock, so that a pause of the whole pod is no hang

    def _grpc_port(self) -> PoolService:
        return PoolService(self._settings.model)

    async def _load(self, main: EngineMain) -> EngineProcess:
        engine = await super()._load(main)
        service = self._state.warm()
        self._grpc.start(engine, service.info, service.metrics.registry)
        return engine

    def _deliver(self, report: Report) -> None:
        self._silence = 0
        self._grpc.deliver(report)
        super()._deliver(report)

    async def _watch(self, engine: EngineProcess) -> None:
        """For a hang too: no client waits for a pool, so nobody else would notice one."""
        while self._silence < HUNG_SECONDS:
            self._silence += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(super()._watch(engine), 1)
        self._crash(f"The engine has been silent for {HUNG_SECONDS} seconds.")
