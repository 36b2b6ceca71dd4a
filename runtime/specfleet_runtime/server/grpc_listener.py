"""`specfleet.v1.Inference`, with gRPC's health and reflection services.

grpcio sends GOAWAY in two cases only: at a connection's maximum age, which loses no call, and when the server stops,
which fails calls that are just arriving. So a pod is drained by age, and stops once calls have ceased to arrive.
"""

import asyncio
import errno
import os
import time

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from specfleet_protocol.conversion import to_reply, to_request, to_status_code
from specfleet_protocol.requests import MAX_BODY_BYTES
from specfleet_protocol.v1 import inference_pb2, inference_pb2_grpc
from specfleet_runtime.server.state import MAX_CONNECTION_AGE, QUIET_SECONDS, State

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
OLDEST_CONNECTION = MAX_CONNECTION_AGE * 1.1  # gRPC adds up to a tenth
LAST_WRITE_SECONDS = 1
OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server on the port would silently take half of the calls
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.max_connection_age_ms", MAX_CONNECTION_AGE * 1000),  # streams that have begun may take any time
]


class GrpcListener(inference_pb2_grpc.InferenceServicer):
    def __init__(self, state: State, interceptors: list[grpc.aio.ServerInterceptor]) -> None:
        self._state = state
        self._active = 0
        self._last_call = 0.0
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(interceptors=interceptors, options=OPTIONS)
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def Generate(self, message: inference_pb2.GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        """gRPC cancels this task when the client leaves or its deadline passes."""
        self._last_call = arrived = time.monotonic()
        self._active += 1
        try:
            async with self._state.warm().generate(to_request(message), arrived) as generation:
                async for delta in generation:
                    await context.write(to_reply(delta))
        except grpc.aio.InternalError:
            pass  # the write found that the client had left
        except Exception as fault:
            error = self._state.explain(fault)
            await context.abort(to_status_code(error), error.message)
        finally:
            self._active -= 1

    async def open(self, host: str, port: int) -> int:
        try:
            bound = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError as error:  # it has no errno; HTTP has bound this host already, so the port is the cause
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE)) from error
        await self.set_serving(False)
        await self._server.start()
        return bound

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def drain(self) -> None:
        deadline = time.monotonic() + OLDEST_CONNECTION
        while time.monotonic() < min(self._last_call + QUIET_SECONDS, deadline):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        # Not awaited to its end, which a client that watches health would put off for ever.
        self._stopped = asyncio.create_task(self._server.stop(grace=365 * 86400))
        while self._active:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        await self._server.stop(grace=LAST_WRITE_SECONDS)
