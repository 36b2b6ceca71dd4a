"""The state of the server's process, which every listener shares."""

import asyncio
from dataclasses import dataclass, field
from http import HTTPStatus

from specfleet_protocol.errors import RequestError
from specfleet_runtime.server.learning.keeper import DrafterKeeper
from specfleet_runtime.server.processes.watchdog import EngineHealth
from specfleet_runtime.server.service import InferenceService
from specfleet_runtime.server.telemetry.access import note_error
from specfleet_runtime.server.telemetry.metrics import ServerMetrics
from specfleet_serving.auth.api_keys import ApiKeys, invalid_key_error
from specfleet_serving.observability.faults import internal_error


@dataclass
class ServerState:
    keys: ApiKeys | None
    send_timeout: float
    metrics: ServerMetrics | None = None  # It is set once the engine is ready.
    service: InferenceService | None = None  # So is this, except in a draft pool, which has none.
    drafters: DrafterKeeper | None = None  # It is set with the service.
    joined: bool = False  # A later pipeline stage has no engine, and sets this once its whole group is ready.
    draining: bool = False  # An annotation sets this. The server stays healthy, but asks clients to reconnect.
    stopping: bool = False
    dead: bool = False
    owner: str = ""  # An annotation sets this. Only a caller who knows it may give notice.
    is_out_of_time: asyncio.Event = field(default_factory=asyncio.Event)  # It is set just before a notice runs out.
    ports: dict[str, int] = field(default_factory=dict)  # The ports that are bound so far, by name.

    @property
    def engine_health(self) -> EngineHealth:
        return self.service.engine_health if self.service else EngineHealth.RUNNING

    def require_service(self) -> InferenceService:
        if self.service is None:
            raise RequestError("The model is still loading.", HTTPStatus.SERVICE_UNAVAILABLE)
        return self.service

    def caller(self, authorization: str) -> bytes:
        """Returns the digest of the API key. Where no key is needed all callers are one, whatever they send."""
        if self.keys is None:
            return b""
        caller = self.keys.caller(authorization)
        if not caller:
            raise invalid_key_error()  # The key was revoked while the request's body was on its way.
        return caller

    def record_error(self, error: Exception, is_generation: bool) -> RequestError:
        """Every error that leaves a port passes through here, and is counted and noted for the access log.

        Anything but a `RequestError` is the server's own fault, and is logged.
        """
        if isinstance(error, RequestError):
            if self.metrics and self.metrics.refusals:
                self.metrics.refusals.count(error, is_generation)
        else:
            if self.metrics:
                self.metrics.record_failure()
            error = internal_error(error)
        note_error(error.label)
        return error
