"""`specfleet.v1.Inference`, with gRPC's health and reflection services.

grpcio sends GOAWAY in two cases only: at a connection's maximum age, which loses no call, and when the server stops,
which fails calls that are just arriving. So a pod is drained by age, and stops once calls have ceased to arrive.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc.replies import to_generate_replies, to_status_code, to_tokenize_reply
from specfleet_protocol.grpc.requests import (
    converted_size,
    decode_message,
    to_detokenization_request,
    to_generation_request,
    to_tokenization_request,
)
from specfleet_protocol.request import GenerationRequest
from specfleet_protocol.resume.wire import grpc_mark
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.ports import DRAIN_POLL_SECONDS, QUIET_SECONDS
from specfleet_runtime.server.ports.access import GrpcAccess, begin_grpc_response
from specfleet_runtime.server.ports.encoding import encode_outputs
from specfleet_runtime.server.ports.grpc_port import GrpcPort, port_options
from specfleet_runtime.server.ports.resuming import StreamMarker, num_checkpoint_bytes, with_resume_options
from specfleet_runtime.server.state import ServerState
from specfleet_runtime.server.telemetry.access import note_error
from specfleet_serving.observability.access_log import CANCELLED, AccessLog
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease
from specfleet_serving.resources.offload import run_parser
from specfleet_serving.transport import grpc_calls

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
CONNECTION_AGE_SECONDS = 2  # A rollback takes this long to move a client, so it is shorter than HTTP's.
MAX_CONNECTION_AGE_SECONDS = CONNECTION_AGE_SECONDS * 1.1  # gRPC adds up to a tenth at random.
ENDLESS_GRACE_SECONDS = 365 * 86400
RETRY_AFTER = (("grpc-retry-pushback-ms", "1000"),)
MAX_STREAMS_PER_CONNECTION = 2048
OPTIONS = [
    *grpc_calls.OPTIONS,
    ("grpc.max_concurrent_streams", MAX_STREAMS_PER_CONNECTION),
    ("grpc.max_connection_age_ms", CONNECTION_AGE_SECONDS * 1000),  # Streams that have begun may take any time.
]

M = TypeVar("M", bound=Message)
T = TypeVar("T")


class GrpcListener(GrpcPort):
    def __init__(self, state: ServerState, budget: MemoryBudget, access_log: AccessLog) -> None:
        self._state = state
        self._budget = budget
        self._reader = grpc_calls.GrpcMessageReader()
        self._num_active = 0
        self._last_call = 0.0
        guards = [state.keys] if state.keys else []
        interceptors = [GrpcAccess(access_log), *guards, grpc_calls.BudgetInterceptor(budget)]
        super().__init__(grpc.aio.server(interceptors=interceptors, options=port_options() + OPTIONS), SERVICE)
        methods = {"Generate": self._generate, "Tokenize": self._tokenize, "Detokenize": self._detokenize}
        handlers = {name: grpc.stream_stream_rpc_method_handler(method) for name, method in methods.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def _generate(self, _: object, context: grpc.aio.ServicerContext) -> None:
        async with self._report_errors(context, is_generation=True), self._lease(context) as lease:
            data = await self._read_message(context, lease)
            metadata = dict(context.invocation_metadata())
            # A continuation's checkpoints are a second message.
            checkpoint_data = await self._read_message(context, lease) if num_checkpoint_bytes(metadata) else b""
            arrived = time.monotonic()
            service = self._state.require_service()
            with service.recorder.track(metadata, arrived, is_chat=False) as record:

                def convert(message: pb.GenerateRequest) -> GenerationRequest:
                    record.is_chat = bool(message.messages)  # It is set first, since the conversion may fail.
                    return to_generation_request(message)

                request = await _parse(data, pb.GenerateRequest, convert, lease)
                request = await with_resume_options(
                    request, metadata, checkpoint_data, service.fingerprint, lease, is_stream=True
                )
                caller = self._caller(context)
                # No reply depends on an earlier one, so nothing has to follow the deltas that are skipped.
                async with service.generate(request, caller, record, skip_deltas=lambda _: None) as collector:
                    marker = StreamMarker(self._state, request, collector, grpc_mark)
                    await self._stream(context, collector, marker, lease)

    async def _stream(
        self, context: grpc.aio.ServicerContext, collector: OutputCollector, marker: StreamMarker, lease: MemoryLease
    ) -> None:
        encode = partial(to_generate_replies, token_bytes=self._state.require_service().token_bytes)
        async for deltas, usage in collector:
            for reply in await encode_outputs(encode, deltas, usage):
                await self._write(context, reply.SerializeToString(), lease, marker.headers)
            mark = marker.after_deltas(deltas, usage)
            if mark:
                await self._write(context, mark, lease, marker.headers)

    async def _tokenize(self, _: object, context: grpc.aio.ServicerContext) -> None:
        async with self._report_errors(context), self._lease(context) as lease:
            data = await self._read_message(context, lease)
            request = await _parse(data, pb.TokenizeRequest, to_tokenization_request, lease)
            caller = self._caller(context)
            result = await self._state.require_service().tokenize(request, caller)
            await self._write_only_reply(context, to_tokenize_reply(result), lease)

    async def _detokenize(self, _: object, context: grpc.aio.ServicerContext) -> None:
        async with self._report_errors(context), self._lease(context) as lease:
            data = await self._read_message(context, lease)
            request = await _parse(data, pb.DetokenizeRequest, to_detokenization_request, lease)
            caller = self._caller(context)
            text = await self._state.require_service().detokenize(request, caller)
            await self._write_only_reply(context, pb.DetokenizeReply(prompt=text), lease)

    async def _write_only_reply(self, context: grpc.aio.ServicerContext, reply: Message, lease: MemoryLease) -> None:
        data = reply.SerializeToString()
        lease.grow(len(data))
        await self._write(context, data, lease, headers={})

    async def _read_message(self, context: grpc.aio.ServicerContext, lease: MemoryLease) -> bytes:
        data = await self._reader.receive(context, lease)
        if data is None:
            raise RequestError("The call has no message.")
        return data

    def _lease(self, context: grpc.aio.ServicerContext) -> AbstractAsyncContextManager[MemoryLease]:
        return self._budget.request(self._caller(context), grpc_calls.CALL_BYTES)

    def _caller(self, context: grpc.aio.ServicerContext) -> bytes:
        return self._state.caller(dict(context.invocation_metadata()).get("authorization", ""))

    @asynccontextmanager
    async def _report_errors(
        self, context: grpc.aio.ServicerContext, is_generation: bool = False
    ) -> AsyncIterator[None]:
        """Counts the call as active, and turns its error into a status.

        gRPC cancels the call's task when the client leaves or its deadline passes.
        """
        self._last_call = time.monotonic()
        self._num_active += 1
        try:
            yield
        except grpc.aio.InternalError:
            note_error(CANCELLED)  # A write found that the client had left.
        except Exception as fault:
            error = self._state.record_error(fault, is_generation)
            is_retryable = error.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
            # `abort` would wait, and hold on to the answer, for a client that has stopped reading.
            context.set_code(to_status_code(error))
            context.set_details(error.message)
            if is_retryable:
                context.set_trailing_metadata((*context.trailing_metadata(), *RETRY_AFTER))
        finally:
            self._num_active -= 1

    async def _write(
        self, context: grpc.aio.ServicerContext, reply: bytes, lease: MemoryLease, headers: Mapping[str, str]
    ) -> None:
        """The `headers` go with the first reply."""
        try:
            with lease.waiting():
                async with asyncio.timeout(self._state.send_timeout):
                    await begin_grpc_response(context, headers)
                    await context.write(reply)
        except TimeoutError:
            message = f"The client read nothing for {self._state.send_timeout:g} seconds."
            raise RequestError(message, HTTPStatus.REQUEST_TIMEOUT) from None

    async def drain(self) -> None:
        deadline = time.monotonic() + MAX_CONNECTION_AGE_SECONDS
        while time.monotonic() < min(self._last_call + QUIET_SECONDS, deadline):  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        # This is not awaited, since a client that watches health would put off its end for ever.
        self._stopped = asyncio.create_task(self._server.stop(grace=ENDLESS_GRACE_SECONDS))
        while self._num_active:  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_POLL_SECONDS)


async def _parse(data: bytes, message_type: type[M], convert: Callable[[M], T], lease: MemoryLease) -> T:
    """The decoded message can be fifty times as large as `data`, so it lives only within this job."""

    def parse() -> tuple[T, int]:
        message = decode_message(message_type, data)
        return convert(message), converted_size(message, data)

    request, size = await run_parser(len(data), parse)
    lease.grow(size)
    return request
