"""The endpoints for probes, Prometheus and the operator. The public port serves `/health` and `/metrics` too."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import TypeAdapter

from specfleet_api.pod import PORTS_HEADER
from specfleet_api.stats import PodStats
from specfleet_protocol.resume.wire import FINGERPRINT_HEADER
from specfleet_runtime.server.state import ServerState

_STATS = TypeAdapter(PodStats)


class Admin:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def public_routes(self) -> list[web.RouteDef]:
        return [web.get("/health", self._health), web.get("/metrics", self._metrics)]

    def routes(self) -> list[web.RouteDef]:
        return [*self.public_routes(), web.get("/live", self._live), web.get("/stats", self._stats)]

    async def _live(self, _: web.Request) -> web.Response:
        return _status_response("dead" if self._state.dead else "ok")

    async def _health(self, _: web.Request) -> web.Response:
        if self._state.stopping:
            return _status_response("stopping")
        if not (self._state.metrics or self._state.joined):
            return _status_response("loading")
        response = _status_response("ok")
        if "HTTP" in self._state.ports:
            response.headers[PORTS_HEADER] = "{HTTP} {gRPC}".format_map(self._state.ports)
        if self._state.service:
            response.headers[FINGERPRINT_HEADER] = self._state.service.fingerprint
        return response

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._state.metrics.registry) if self._state.metrics else b""
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _stats(self, _: web.Request) -> web.Response:
        if self._state.metrics is None:
            return _status_response("loading")
        return web.Response(body=_STATS.dump_json(self._state.metrics.stats()), content_type="application/json")


def _status_response(status: str) -> web.Response:
    return web.json_response({"status": status}, status=200 if status == "ok" else 503)
