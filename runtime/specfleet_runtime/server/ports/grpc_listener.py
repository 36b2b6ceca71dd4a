"""`specfleet.v1.Inference`, with gRPC's health and reflection services.

grpcio sends GOAWAY in two cases only: at a connection's maximum age, which loses no call, and when the server stops,
which fails calls that are just arriving. So a pod is drained by age, and stops once calls have ceased to arrive.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from specfleet_protocol.conversion import to_detokenize, to_replies, to_request, to_status_code, to_tokenize
from specfleet_protocol.errors import RequestError
from specfleet_protocol.offload import parsed
from specfleet_protocol.requests import MAX_BODY_BYTES
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1 import inference_pb2_grpc
from specfleet_runtime.server.ports import QUIET_SECONDS
from specfleet_runtime.server.ports.grpc_port import EXCLUSIVE, GrpcPort
from specfleet_runtime.server.ports.offload import shaped
from specfleet_runtime.server.state import State

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
CONNECTION_AGE = 2  # seconds: a rollback takes this long to move a client, so it is shorter than HTTP's
OLDEST_CONNECTION = CONNECTION_AGE * 1.1  # gRPC adds up to a tenth
RETRY_AFTER = (("grpc-retry-pushback-ms", "1000"),)
OPTIONS = [
    EXCLUSIVE,
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.max_connection_age_ms", CONNECTION_AGE * 1000),  # streams that have begun may take any time
]


class GrpcListener(GrpcPort, inference_pb2_grpc.InferenceServicer):
    def __init__(self, state: State) -> None:
        self._state = state
        self._active = 0
        self._last_call = 0.0
        super().__init__(grpc.aio.server(interceptors=[state.keys] if state.keys else [], options=OPTIONS), SERVICE)
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def Generate(self, message: pb.GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        arrived = time.monotonic()
        async with self._call(context):
            service = self._state.warm()
            metadata, replies = dict(context.invocation_metadata()), partial(to_replies, spell=service.spell)
            with service.recorder.exchange(bool(message.messages), metadata, arrived) as exchange:
                request = await parsed(message.ByteSize(), lambda: to_request(message))
                caller = self._state.caller(metadata.get("authorization", ""))
                async with service.generate(request, caller, exchange) as answers:
                    async for deltas, usage in answers:
                        for reply in await shaped(replies, deltas, usage):
                            await self._write(context, reply)

    async def Tokenize(self, message: pb.TokenizeRequest, context: grpc.aio.ServicerContext) -> pb.TokenizeReply:
        async with self._call(context):
            service = self._state.warm()
            request = await parsed(message.ByteSize(), lambda: to_tokenize(message))
            return pb.TokenizeReply(**await service.tokenize(request))

    async def Detokenize(self, message: pb.DetokenizeRequest, context: grpc.aio.ServicerContext) -> pb.DetokenizeReply:
        async with self._call(context):
            service = self._state.warm()
            request = await parsed(message.ByteSize(), lambda: to_detokenize(message))
            return pb.DetokenizeReply(**await service.detokenize(request))

    @asynccontextmanager
    async def _call(self, context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
        """gRPC cancels a call's task when the client leaves or its deadline passes."""
        self._last_call = time.monotonic()
        self._active += 1
        try:
            yield
        except grpc.aio.InternalError:
            pass  # a write found that the client had left
        except Exception as fault:
            error = self._state.explain(fault)
            busy = error.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
            # `abort` would wait, and hold on to the answer, for a client that has stopped reading.
            context.set_code(to_status_code(error))
            context.set_details(error.message)
            context.set_trailing_metadata(RETRY_AFTER if busy else ())
        finally:
            self._active -= 1

    async def _write(self, context: grpc.aio.ServicerContext, reply: pb.GenerateReply) -> None:
        try:
            async with asyncio.timeout(self._state.send_timeout):
                await context.write(reply)
        except TimeoutError:
            message = f"The client read nothing for {self._state.send_timeout:g} seconds."
            raise RequestError(message, HTTPStatus.REQUEST_TIMEOUT) from None

    async def drain(self) -> None:
        deadline = time.monotonic() + OLDEST_CONNECTION
        while time.monotonic() < min(self._last_call + QUIET_SECONDS, deadline):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        # Not awaited to its end, which a client that watches health would put off for ever.
        self._stopped = asyncio.create_task(self._server.stop(grace=365 * 86400))
        while self._active:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
