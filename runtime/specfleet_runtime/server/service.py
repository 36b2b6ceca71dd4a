"""Takes requests to a ready engine, and its outputs back to them. Every API comes through here.

A request takes a place in the queue, is tokenised, and is submitted as one engine request for each completion. The
engine's outputs arrive in a callback on the event loop, which never waits for a client.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import NoReturn

from specfleet_api.settings import LearningMode
from specfleet_protocol.errors import RequestError, UnknownModel, quoted
from specfleet_protocol.outputs import TokenizationResult
from specfleet_protocol.request import DetokenizationRequest, GenerationRequest, TokenizationRequest
from specfleet_protocol.resume.checkpoints import cannot_continue
from specfleet_runtime.engine.messages import AbortRequest, EngineOutputs, EngineReady, RequestOutput, RuntimeConfig
from specfleet_runtime.server.fair_queue import FairQueue, QueueDemand, generation_demand, tokenizer_demand
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.input_processor import InputProcessor
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
from specfleet_runtime.server.inputs.tokenizer_info import tokenizer_info
from specfleet_runtime.server.options import ServerOptions
from specfleet_runtime.server.outputs.collector import BudgetedOutputCollector, OutputCollector
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_runtime.server.outputs.replay import Replay, SkipDeltas, request_digest
from specfleet_runtime.server.processes.engine_process import EngineProcess
from specfleet_runtime.server.processes.watchdog import CHECK_SECONDS, EngineHealth
from specfleet_runtime.server.telemetry.metrics import ServerMetrics
from specfleet_runtime.server.telemetry.recorder import Recorder
from specfleet_runtime.server.telemetry.request_record import RequestRecord
from specfleet_serving.observability.faults import internal_error
from specfleet_serving.observability.otlp import Telemetry

MAX_GRAMMAR_ERROR_LENGTH = 500
FROZEN_MESSAGE = "The engine has stopped responding."

log = logging.getLogger(__name__)


class InferenceService:
    def __init__(
        self,
        options: ServerOptions,
        engine: EngineProcess,
        ready: EngineReady,
        tokenizer: ModelTokenizer,
        chat: ChatTemplate,
        telemetry: Telemetry,
    ) -> None:
        self.names = options.names
        self.info = ready.info
        self.created = int(time.time())
        self.fingerprint = _fingerprint(ready, options.names[0], tokenizer)
        self.is_behind_gateway = False
        self.engine_health = EngineHealth.RUNNING
        self.metrics = ServerMetrics(options.names[0], ready)
        self.recorder = Recorder(options.names[0], self.metrics.registry, telemetry)
        self.token_bytes = tokenizer.token_bytes
        self.tokenizer_info = tokenizer_info(tokenizer.hf_tokenizer)
        self.max_queue = options.queue_limit(ready.info.max_num_seqs)
        self._queue = FairQueue(self.max_queue)
        self._tokenizer_queue = FairQueue(self.max_queue)  # These requests do not wait for the engine.
        self._engine = engine
        self._reports_timings = options.per_request_metrics
        self._input_processor = InputProcessor(tokenizer, chat, ready.info, options.risk_score)
        self._running: dict[
            int, tuple[CompletionState, OutputCollector]
        ] = {}  # Unfinished completions, by engine request id.
        self._waiting: set[int] = set()  # Those of them that have no token yet.
        self._num_preparing = 0  # Completions whose prompt is being tokenised, or whose grammar compiled.
        self._batch_size = 0  # This is as the engine last reported it.
        self._stop_reason: str | None = None
        self._config: RuntimeConfig | None = None
        self.may_learn_from: Callable[[bytes], bool] = lambda _: False  # It takes the digest of an API key.
        self._sheds_load = False
        engine.listen(self._on_engine_outputs)

    def configure(self, config: RuntimeConfig) -> None:
        """After the first call, only `set_learning` changes the learning mode."""
        self._sheds_load = config.sheds_load
        self._config = replace(config, learning=self._config.learning) if self._config else config
        self._engine.send(self._config)

    def set_learning(self, mode: LearningMode) -> None:
        if self._config and mode != self._config.learning:
            self._config = replace(self._config, learning=mode)
            self._engine.send(self._config)

    def running_callers(self) -> dict[int, bytes]:
        """The digest of each unfinished completion's API key, by engine request id."""
        return {request_id: each.engine_request.api_key_id for request_id, (each, _) in self._running.items()}

    async def watch_engine(self) -> NoReturn:
        """Ends the requests of a frozen engine. Restarting it is left to whoever probes /live."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            was_frozen = self.engine_health is EngineHealth.FROZEN
            self.engine_health = self._engine.watchdog.check(self.metrics.engine_has_work)
            is_frozen = self.engine_health is EngineHealth.FROZEN
            if is_frozen and not was_frozen:
                log.error("The engine has stopped responding, so its requests are ended")
                self._fail_running(FROZEN_MESSAGE, HTTPStatus.SERVICE_UNAVAILABLE)
            elif was_frozen and not is_frozen:
                log.warning("The engine responds again")

    def resolve_model(self, model: str) -> str:
        if model and model not in self.names:
            message = f"The model {quoted(model)} is not served here. Use {' or '.join(map(repr, self.names))}."
            raise UnknownModel(message, model)
        return model or self.names[0]

    async def tokenize(self, request: TokenizationRequest, caller: bytes) -> TokenizationResult:
        self.resolve_model(request.model)
        with self._hold_tokenizer_place(request, caller):
            return await self._input_processor.renderer.tokenize(request)

    async def detokenize(self, request: DetokenizationRequest, caller: bytes) -> str:
        self.resolve_model(request.model)
        with self._hold_tokenizer_place(request, caller):
            return await self._input_processor.renderer.detokenize(request)

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, caller: bytes, record: RequestRecord, skip_deltas: SkipDeltas
    ) -> AsyncIterator[OutputCollector]:
        """Leaving the block early, as when a client disconnects, cancels the request and frees its pages.

        For a continuation, `skip_deltas` is first given the deltas that the client has had from other pods.
        """
        record.model = self.resolve_model(request.model)
        record.request = request
        if request.model:
            self.metrics.record_model_name(request.model, record.arrived)

        demand = generation_demand(request)
        # Another pod has admitted a continuation. But a client could forge one, wherever it can reach the pod itself.
        goes_first = bool(request.resume.checkpoints) and self.is_behind_gateway
        with self._hold_place(self._queue, caller, demand, 0 if goes_first else self._backlog):
            with self._count_as_preparing(demand):
                completions = await self._input_processor.process(request, caller, record.arrived)
                if request.resume.checkpoints:
                    await self._replay(request, completions, skip_deltas, goes_first)
                collector = BudgetedOutputCollector(completions, request)
            async with self._run_on_engine(collector, record):
                yield collector

    async def _replay(
        self, request: GenerationRequest, completions: list[CompletionState], skip_deltas: SkipDeltas, goes_first: bool
    ) -> None:
        checkpoints = request.resume.checkpoints
        origin = checkpoints[0].origin
        if not origin or origin.request_digest != request_digest(completions, request.resume.nonce):
            raise cannot_continue("the request's prompt, seed or token limit is not as it was")
        await Replay(completions, self.info.vocab_size, skip_deltas).run(checkpoints, goes_first)
        self.metrics.continued.inc()

    @asynccontextmanager
    async def _run_on_engine(self, collector: OutputCollector, record: RequestRecord) -> AsyncIterator[None]:
        if self._stop_reason:
            raise RequestError(self._stop_reason, HTTPStatus.SERVICE_UNAVAILABLE)
        if self.engine_health is EngineHealth.FROZEN:
            self.metrics.record_failure()
            raise RequestError(FROZEN_MESSAGE, HTTPStatus.SERVICE_UNAVAILABLE)
        record.collector = collector
        record.submitted = time.monotonic()
        if self._reports_timings:
            collector.report_timings(record.submitted)
        unfinished = [completion for completion in collector.completions if not completion.finish_reason]
        for completion in unfinished:
            self._running[completion.engine_request.request_id] = completion, collector
            self._waiting.add(completion.engine_request.request_id)
            may_learn = self.may_learn_from(completion.engine_request.api_key_id)
            self._engine.send(replace(completion.engine_request, may_learn=may_learn))
        self.metrics.record_submission()
        try:
            if self._sheds_load and unfinished[0].engine_request.is_sheddable:
                await collector.started.wait()  # A stream's status line must wait, since it may have to be a 429.
            if collector.error:
                raise collector.error
            yield
        finally:
            if self._cancel(collector):
                self.metrics.cancelled.inc()

    @property
    def _backlog(self) -> int:
        """The completions that wait for their first token, or for a place in the batch after being paused."""
        return self._num_preparing + max(len(self._waiting), len(self._running) - self._batch_size)

    def _hold_place(
        self, queue: FairQueue, caller: bytes, demand: QueueDemand, waiting: int
    ) -> AbstractContextManager[None]:
        if not queue.admits(caller, demand, waiting):
            self.metrics.shed.inc()
            message = f"The queue is full: {waiting} requests are waiting. Try again shortly."
            raise RequestError(message, HTTPStatus.TOO_MANY_REQUESTS, code="queue_full")
        return queue.holding(caller, demand)

    def _hold_tokenizer_place(
        self, request: TokenizationRequest | DetokenizationRequest, caller: bytes
    ) -> AbstractContextManager[None]:
        return self._hold_place(self._tokenizer_queue, caller, tokenizer_demand(request), len(self._tokenizer_queue))

    @contextmanager
    def _count_as_preparing(self, demand: QueueDemand) -> Iterator[None]:
        self._num_preparing += demand.places
        try:
            yield
        finally:
            self._num_preparing -= demand.places

    def _on_engine_outputs(self, step: EngineOutputs) -> None:
        now = time.monotonic()
        if step.stats:
            self._batch_size = step.stats.running
        for output in step.outputs:
            if output.request_id not in self._running:
                continue  # It was cancelled while the output was on its way.
            completion, collector = self._running[output.request_id]
            try:
                self._deliver(completion, collector, output, now)
            except Exception as error:
                self._fail(collector, internal_error(error))
        self.metrics.record_step(step.stats, now, busy=bool(self._running))

    def _deliver(
        self, completion: CompletionState, collector: OutputCollector, output: RequestOutput, now: float
    ) -> None:
        if output.missed_slo_seconds:
            self._cancel(collector)
            self.metrics.record_slo_refusal(output.missed_slo_seconds)
            message = (
                f"The server is too busy to begin an answer within {output.missed_slo_seconds:g} s. Try again shortly."
            )
            collector.fail(RequestError(message, HTTPStatus.TOO_MANY_REQUESTS, code="overloaded"))
            return
        if output.error:  # The request's grammar is to blame, so this does not count as the server's failure.
            self._cancel(collector)
            collector.fail(RequestError(output.error[:MAX_GRAMMAR_ERROR_LENGTH], code="grammar_failed"))
            return

        self._waiting.discard(output.request_id)
        num_kept = completion.process_output(output)
        self.metrics.record_output(completion, output, num_kept, gap_seconds=completion.record_delivery(now))
        collector.notify(completion)
        if completion.finish_reason:
            del self._running[output.request_id]
            if not output.finish_reason:  # A stop string ended it, and the engine knows nothing of those.
                self._engine.send(AbortRequest(output.request_id))

    def fail_requests(self, reason: str, status: HTTPStatus) -> None:
        """Fails every request in flight, and any that comes later."""
        self._stop_reason = reason
        self._fail_running(reason, status)

    def _fail_running(self, reason: str, status: HTTPStatus) -> None:
        for collector in {collector for _, collector in self._running.values()}:
            self._fail(collector, RequestError(reason, status))

    def _fail(self, collector: OutputCollector, error: RequestError) -> None:
        self._cancel(collector)
        self.metrics.record_failure()
        collector.fail(error)

    def _cancel(self, collector: OutputCollector) -> bool:
        """Returns whether any completion was unfinished."""
        request_ids = [completion.engine_request.request_id for completion in collector.completions]
        unfinished = [request_id for request_id in request_ids if request_id in self._running]
        for request_id in unfinished:
            del self._running[request_id]
            self._waiting.discard(request_id)
            self._engine.send(AbortRequest(request_id))
        return bool(unfinished)


def _fingerprint(ready: EngineReady, model: str, tokenizer: ModelTokenizer) -> str:
    """Adds to the engine's fingerprint what the server's own flags change in a response."""
    parts = (ready.info.fingerprint, model, tokenizer.hf_tokenizer.chat_template)
    return hashlib.blake2s(repr(parts).encode(), digest_size=8).hexdigest()
