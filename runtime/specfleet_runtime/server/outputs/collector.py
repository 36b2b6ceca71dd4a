"""Collects the completions of one request for the handler that sends them to the client."""

import asyncio
from collections.abc import AsyncIterator

from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import TOKEN_ID_BYTES
from specfleet_protocol.outputs import CompletionDelta, Usage
from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_serving.resources.memory_budget import current_lease

# These are estimates of the memory that a request holds.
COMPLETION_BYTES = 2**13  # The fixed cost of a completion.
LISTED_TOKEN_BYTES = 128  # An entry of `logit_bias` or `stop_token_ids`.
TOKEN_TEXT_BYTES = 64  # A token's text, until the client has read it.
LOGPROB_BYTES = 256  # One log-probability, as objects and as JSON, until the client has read it.


class OutputCollector:
    """The service calls `notify` and `fail`. The handler iterates to stream, or else awaits `collect_all`."""

    def __init__(self, completions: list[CompletionState]) -> None:
        self.completions = completions  # They are in the order of the choices, so those of one prompt are adjacent.
        self.error: RequestError | None = None
        self.started = asyncio.Event()  # It is set by the first output from the engine, or by a failure.
        self._changed = asyncio.Event()
        self._finished = asyncio.Event()
        self._timed_from: float | None = None

    def report_timings(self, submitted: float) -> None:
        """Adds timings to the final usage. Several completions, or several pods, have no one set of times."""
        if len(self.completions) == 1 and not self.completions[0].is_continued:
            self._timed_from = submitted

    def notify(self, completion: CompletionState) -> None:
        """Wakes the handler after a completion has processed an output."""
        self.started.set()
        if completion.has_delta:
            self._changed.set()
        if completion.finish_reason and all(other.finish_reason for other in self.completions):
            self._finished.set()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.started.set()
        self._changed.set()
        self._finished.set()

    async def collect_all(self) -> tuple[list[CompletionDelta], Usage]:
        await self._finished.wait()
        return self._pop_deltas(), self._final_usage()

    async def __aiter__(self) -> AsyncIterator[tuple[list[CompletionDelta], Usage | None]]:
        """A client that falls behind gets fewer, longer deltas. The usage comes with the last ones."""
        while True:
            await self._changed.wait()
            if self._finished.is_set():
                yield self._pop_deltas(), self._final_usage()
                return
            yield self._pop_deltas(), None

    def usage(self) -> Usage:
        """A prompt counts once, however many completions it has."""
        usages = [completion.usage for completion in self.completions]
        first_usages = [
            completion.usage for completion in self.completions if completion.engine_request.sampling.choice_index == 0
        ]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in first_usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in first_usages),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        )

    def _final_usage(self) -> Usage:
        if self._timed_from is None:
            return self.usage()
        return self.usage()._replace(timings=self.completions[0].timings(self._timed_from))

    def _pop_deltas(self) -> list[CompletionDelta]:
        if self.error:
            raise self.error
        self._changed.clear()
        deltas = []
        for choice, completion in enumerate(self.completions):
            if completion.has_delta:
                deltas.append(completion.pop_delta(choice))
        return deltas


class BudgetedOutputCollector(OutputCollector):
    """Also counts what the completions hold against the request's lease on the server's memory budget.

    The engine never waits for a client, so a request whose unsent output outgrows the budget is ended.
    """

    def __init__(self, completions: list[CompletionState], request: GenerationRequest) -> None:
        """Raises a `RequestError` if the budget has no room to submit the completions."""
        super().__init__(completions)
        lease = current_lease.get()
        assert lease, "a port takes a lease before it reads a request"
        lease.grow(sum(_engine_request_bytes(completion.engine_request) for completion in completions))
        lease.mark_admitted()
        self._lease = lease

        output = request.output
        self._request = request
        self._bytes_per_token = TOKEN_TEXT_BYTES + _logprob_bytes(
            len(output.logprob_token_ids) or output.num_top_logprobs
        )
        if output.return_token_ids:
            self._bytes_per_token += TOKEN_ID_BYTES
        self._num_counted_tokens = {
            completion: completion.num_output_tokens for completion in completions if completion.num_output_tokens
        }
        self._unsent_bytes = 0

    def notify(self, completion: CompletionState) -> None:
        super().notify(completion)
        num_tokens = completion.num_output_tokens
        if completion in self._num_counted_tokens:
            new_bytes = (num_tokens - self._num_counted_tokens[completion]) * self._bytes_per_token
        else:
            new_bytes = num_tokens * self._bytes_per_token + _reported_prompt_bytes(self._request, completion)
        self._num_counted_tokens[completion] = num_tokens
        self._unsent_bytes += new_bytes
        self._lease.grow_or_evict(new_bytes)

    async def __aiter__(self) -> AsyncIterator[tuple[list[CompletionDelta], Usage | None]]:
        """Deltas stay counted until the handler has sent them and asks for more."""
        async for deltas, usage in super().__aiter__():
            yielded_bytes = self._unsent_bytes
            yield deltas, usage
            self._unsent_bytes -= yielded_bytes
            self._lease.grow(-yielded_bytes)


def _logprob_bytes(num_top_logprobs: int | None) -> int:
    """The two extra entries are the token's own log-probability and the record that holds them all."""
    return 0 if num_top_logprobs is None else LOGPROB_BYTES * (num_top_logprobs + 2)


def _reported_prompt_bytes(request: GenerationRequest, completion: CompletionState) -> int:
    """What a completion's first delta holds of its prompt."""
    output = request.output
    bytes_per_token = TOKEN_TEXT_BYTES * (output.echo + output.return_token_ids + output.return_prompt_text)
    if request.echoes_prompt:
        bytes_per_token += _logprob_bytes(output.num_top_logprobs)
    if completion.engine_request.sampling.prompt_logprobs is not None:
        bytes_per_token += _logprob_bytes(output.num_prompt_logprobs)
    return bytes_per_token * len(completion.engine_request.prompt)


def _engine_request_bytes(request: AddRequest) -> int:
    """The engine's process has a copy of the prompt and of the options for each completion."""
    prompt_bytes = TOKEN_ID_BYTES * (len(request.prompt) + len(request.output_tokens))
    listed_bytes = LISTED_TOKEN_BYTES * (len(request.sampling.logit_bias) + len(request.stop_tokens))
    num_filter_ids = len(request.sampling.allowed_token_ids or ()) + sum(map(len, request.sampling.bad_words_token_ids))
    grammar_bytes = len(request.sampling.grammar or "")
    return COMPLETION_BYTES + prompt_bytes + listed_bytes + TOKEN_ID_BYTES * num_filter_ids + grammar_bytes
