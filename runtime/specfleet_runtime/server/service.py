"""Takes requests to a warm engine and its outputs back to them. HTTP and gRPC both come through `generate`."""

import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.requests import ChatRequest, CompletionRequest
from specfleet_runtime.engine.messages import Cancel, Output, Ready, Report
from specfleet_runtime.server.admission import submission
from specfleet_runtime.server.engine_process import EngineProcess
from specfleet_runtime.server.faults import internal_error
from specfleet_runtime.server.generation import Generation
from specfleet_runtime.server.metrics import Metrics
from specfleet_runtime.server.options import ServerOptions
from specfleet_runtime.server.prompts import Prompts
from specfleet_runtime.server.text import Detokenizer, StopStrings


class Service:
    def __init__(self, options: ServerOptions, engine: EngineProcess, ready: Ready, prompts: Prompts) -> None:
        self.names = options.names
        self.info = ready.info
        self.created = int(time.time())
        self.metrics = Metrics(options.names[0], ready)
        self._max_waiting = options.max_waiting
        self._engine = engine
        self._prompts = prompts
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}  # those that the engine still works on
        self._waiting: set[int] = set()  # requests with no token yet, those being tokenised included
        self._ended: str | None = None

    def resolve(self, model: str) -> str:
        if model and model not in self.names:
            message = f"The model {quoted(model)} is not served here. Use {' or '.join(map(repr, self.names))}."
            raise RequestError(message, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")
        return model or self.names[0]

    @asynccontextmanager
    async def generate(self, request: CompletionRequest | ChatRequest, arrived: float) -> AsyncIterator[Generation]:
        """Leaving the block early, as when a client disconnects, cancels the request and frees its pages."""
        self.resolve(request.model)
        if request.model:
            self.metrics.asked_for(request.model, arrived)
        if len(self._waiting) >= self._max_waiting:
            self.metrics.shed.inc()
            message = f"The queue is full: {len(self._waiting)} requests are waiting. Try again shortly."
            raise RequestError(message, HTTPStatus.TOO_MANY_REQUESTS, code="queue_full")
        self._waiting.add(id := next(self._ids))
        try:
            yield await self._submit(id, request, arrived)
        finally:
            self._waiting.discard(id)
            if self._generations.pop(id, None):
                self._engine.send(Cancel(id))
                self.metrics.cancelled.inc()

    async def _submit(self, id: int, request: CompletionRequest | ChatRequest, arrived: float) -> Generation:
        prompt = await self._prompts.encode(request, self.info)
        submit = submission(id, request, prompt, self._prompts.end_tokens, self.info)
        if self._ended:
            raise RequestError(self._ended, HTTPStatus.SERVICE_UNAVAILABLE)
        # A completion continues its prompt's text, whereas a chat's answer starts afresh.
        detokenizer = Detokenizer(self._prompts.tokenizer, () if isinstance(request, ChatRequest) else prompt)
        generation = self._generations[id] = Generation(submit, detokenizer, StopStrings(request.stop), arrived)
        self._engine.send(submit)
        self.metrics.submitted()
        return generation

    def deliver(self, report: Report) -> None:
        now = time.monotonic()
        for output in report.outputs:
            if generation := self._generations.get(output.id):
                try:
                    self._deliver(generation, output, now)
                except Exception as error:
                    self._fail(generation, internal_error(error))
        self.metrics.reported(report.stats, now, busy=bool(self._generations))

    def _deliver(self, generation: Generation, output: Output, now: float) -> None:
        self._waiting.discard(output.id)
        self.metrics.delivered(generation, output, generation.take(output), now)
        if generation.finish:
            del self._generations[output.id]
            if not output.finish:  # a stop string, of which the engine knows nothing
                self._engine.send(Cancel(output.id))

    def end(self, reason: str, status: HTTPStatus) -> None:
        """Fails every request in flight, and any that comes later."""
        self._ended = reason
        for generation in list(self._generations.values()):
            self._fail(generation, RequestError(reason, status))

    def _fail(self, generation: Generation, error: RequestError) -> None:
        del self._generations[generation.id]
        self._engine.send(Cancel(generation.id))
        self.metrics.failed()
        generation.fail(error)
