"""The endpoints for probes, Prometheus and the operator. The public port serves `/health` and `/metrics` too."""

import asyncio
import hmac
import logging
import re
from dataclasses import replace
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import TypeAdapter

from specfleet_api.pod import NOTICE_PATH, PORTS_HEADER, STALLED_HEADER
from specfleet_api.stats import PodStats
from specfleet_protocol.resume.wire import FINGERPRINT_HEADER
from specfleet_runtime.server.learning.transfer import DRAFTER_PATH
from specfleet_runtime.server.processes.watchdog import EngineHealth
from specfleet_runtime.server.state import ServerState

NOTICE_MARGIN_SECONDS = 2  # Requests end this long before the pod is killed, so that their errors reach the clients.

_STATS = TypeAdapter(PodStats)
_SECONDS = re.compile("[0-9]{1,9}")

log = logging.getLogger(__name__)


class Admin:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def public_routes(self) -> list[web.RouteDef]:
        return [web.get("/health", self._health), web.get("/metrics", self._metrics)]

    def routes(self) -> list[web.RouteDef]:
        private_routes = [web.get("/live", self._live), web.get("/stats", self._stats)]
        drafter = web.get(DRAFTER_PATH, self._drafter, allow_head=False)
        return [*self.public_routes(), *private_routes, drafter, web.post(NOTICE_PATH, self._notice)]

    async def _drafter(self, request: web.Request) -> web.StreamResponse:
        if self._state.drafters is None:
            raise web.HTTPNotFound
        return await self._state.drafters.send_to_peer(request)

    async def _notice(self, request: web.Request) -> web.Response:
        """It can only shorten the drain that follows SIGTERM."""
        owner = self._state.owner
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if not (owner and hmac.compare_digest(authorization, f"Bearer {owner}".encode())):
            return web.Response(status=HTTPStatus.FORBIDDEN, text="Only the operator gives notice.")
        seconds = request.query.get("seconds", "")
        if not _SECONDS.fullmatch(seconds):
            return web.Response(status=HTTPStatus.BAD_REQUEST, text="'seconds' must be a whole number.")

        log.info("The pod will be killed in %s s", seconds)
        asyncio.get_running_loop().call_later(int(seconds) - NOTICE_MARGIN_SECONDS, self._state.is_out_of_time.set)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _live(self, _: web.Request) -> web.Response:
        if self._state.engine_health is EngineHealth.FROZEN:
            return _status_response("frozen")
        return _status_response("dead" if self._state.dead else "ok")

    async def _health(self, _: web.Request) -> web.Response:
        status = self._readiness()
        response = _status_response(status)
        response.headers.update(self._stall_headers())
        if status != "ok":
            return response
        if "HTTP" in self._state.ports:
            response.headers[PORTS_HEADER] = "{HTTP} {gRPC}".format_map(self._state.ports)
        if self._state.service:
            response.headers[FINGERPRINT_HEADER] = self._state.service.fingerprint
        return response

    def _readiness(self) -> str:
        if self._state.engine_health is EngineHealth.FROZEN:
            return "frozen"
        if self._state.stopping:
            return "stopping"
        return "ok" if self._state.metrics or self._state.joined else "loading"

    def _stall_headers(self) -> dict[str, str]:
        return {} if self._state.engine_health is EngineHealth.RUNNING else {STALLED_HEADER: "1"}

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._state.metrics.registry) if self._state.metrics else b""
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _stats(self, _: web.Request) -> web.Response:
        if self._state.metrics is None:
            return _status_response("loading")
        sharing = self._state.drafters.sharing if self._state.drafters else None
        body = _STATS.dump_json(replace(self._state.metrics.stats(), sharing=sharing))
        return web.Response(body=body, headers=self._stall_headers(), content_type="application/json")


def _status_response(status: str) -> web.Response:
    return web.json_response({"status": status}, status=200 if status == "ok" else 503)
