"""The endpoints that the gateway serves itself: health, metrics and gRPC's reflection. None of them reaches a pod."""

from contextlib import suppress
from http import HTTPStatus
from typing import Literal

import aiohttp
import grpc
from aiohttp import web
from aiohttp.typedefs import Middleware
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json

from specfleet_api.mirror import GatewayStats
from specfleet_api.pod import PORTS_HEADER
from specfleet_api.refusals import KeyStats
from specfleet_gateway.envoy.process import EnvoyProcess
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.mirror.sender import MirrorSender
from specfleet_gateway.proxy.client import CallHandler, ClientCall
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_gateway.routing.upstream import was_relayed
from specfleet_protocol.v1 import inference_pb2
from specfleet_serving.auth.api_keys import ApiKeys
from specfleet_serving.resources.memory_budget import MemoryBudget
from specfleet_serving.transport import grpc_calls

INFERENCE_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


class LocalServices:
    def __init__(
        self, route_table: RouteTable, metrics: GatewayMetrics, envoy: EnvoyProcess, mirror: MirrorSender
    ) -> None:
        self.status: Literal["starting", "ok", "stopping"] = "starting"
        self.http_port = 0
        self._route_table = route_table
        self._metrics = metrics
        self._envoy = envoy
        self._mirror = mirror
        self._grpc_health = health.aio.HealthServicer()
        self._published_is_serving: bool | None = None

    def client_port_handlers(self) -> dict[str, CallHandler]:
        async def serve_health(call: ClientCall) -> None:
            status = self._status_for_clients(include_fallbacks=not was_relayed(call.headers))
            code, body = _health_response(status)
            # The gateway takes HTTP and gRPC on the same port.
            headers = {"content-type": "application/json", PORTS_HEADER: f"{self.http_port} {self.http_port}"}
            call.begin_response(code, headers)
            await call.end_response(body, {})

        async def serve_metrics(call: ClientCall) -> None:
            body = await self._render_metrics()
            call.begin_response(HTTPStatus.OK, {"content-type": CONTENT_TYPE_PLAIN_0_0_4})
            await call.end_response(body, {})

        return {"/health": serve_health, "/metrics": serve_metrics}

    def admin_app(self, track_connection: Middleware, keys: ApiKeys | None) -> web.Application:
        async def serve_health(request: web.Request) -> web.Response:
            code, body = _health_response("ok" if request.path == "/live" else self.status)
            return web.Response(status=code, body=body, content_type="application/json")

        async def serve_metrics(_: web.Request) -> web.Response:
            return web.Response(body=await self._render_metrics(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

        async def serve_stats(_: web.Request) -> web.Response:
            """The operator reads here what no pod sees: the keys that a gateway refuses, and how pairs compare."""
            key_stats = keys.stats() if keys else KeyStats()
            stats = GatewayStats(key_stats.accepted, key_stats.refused, self._mirror.stats())
            return web.Response(body=to_json(stats), content_type="application/json")

        app = web.Application(middlewares=[track_connection])
        app.router.add_get("/live", serve_health)
        app.router.add_get("/health", serve_health)
        app.router.add_get("/metrics", serve_metrics)
        app.router.add_get("/stats", serve_stats)
        return app

    def grpc_server(self, keys: ApiKeys | None, budget: MemoryBudget) -> grpc.aio.Server:
        authenticators = [keys] if keys else []
        interceptors = [*authenticators, grpc_calls.BudgetInterceptor(budget)]
        server = grpc.aio.server(interceptors=interceptors, options=grpc_calls.OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._grpc_health, server)
        reflection.enable_server_reflection([INFERENCE_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        return server

    async def publish_grpc_health(self) -> None:
        is_serving = self._status_for_clients(include_fallbacks=True) == "ok"
        if is_serving == self._published_is_serving:
            return
        self._published_is_serving = is_serving

        status = health_pb2.HealthCheckResponse.SERVING if is_serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for service in ("", INFERENCE_SERVICE):
            await self._grpc_health.set(service, status)

    def _status_for_clients(self, include_fallbacks: bool) -> str:
        """Unlike the kubelet, a client wants to know whether anything behind the gateway can respond."""
        if self.status == "ok" and not self._route_table.any_upstream_is_up(include_fallbacks):
            return "no backend"
        return self.status

    async def _render_metrics(self) -> bytes:
        text = generate_latest(self._metrics.registry)
        with suppress(aiohttp.ClientError):
            text += await self._envoy.metrics()
        return text


def _health_response(status: str) -> tuple[int, bytes]:
    code = HTTPStatus.OK if status == "ok" else HTTPStatus.SERVICE_UNAVAILABLE
    return code, to_json({"status": status})
