"""Translates between one target's stream and the pool's engine."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass

from specfleet_api.settings import MAX_NUM_SEQS
from specfleet_api.stats import EngineInfo
from specfleet_protocol.pool import MAX_AHEAD, SPARE_TOKENS
from specfleet_protocol.v1 import pool_pb2 as pb
from specfleet_runtime.engine.messages import AbortRequest, AddRequest, CommitTokens, EngineCommand, RequestOutput
from specfleet_runtime.sampling.params import MAX_GREEDY_TEMPERATURE, SamplingParams

MAX_REQUESTS = 2 * MAX_NUM_SEQS  # of one target, whose batch is at most half as large
MAX_TEMPERATURE = 100
MIN_TOP_P = MAX_GREEDY_TEMPERATURE
REMOTE_ID_BITS = 64


class BadUpdateError(Exception):
    pass


@dataclass
class _OpenRequest:
    max_length: int
    length: int = 0


class TargetSession:
    """Checks a target's updates and turns them into engine commands, and turns the engine's outputs into replies.

    Each target numbers its own requests. So the engine's id for a request is the session's id, followed by the bits of
    the target's id for it, which is called the remote id here.
    """

    def __init__(self, session_id: int, info: EngineInfo) -> None:
        self.session_id = session_id
        self._info = info
        self._requests: dict[int, _OpenRequest] = {}  # by remote id
        self._unsent: dict[int, pb.Guesses] = {}  # One chain is kept for a request, however slowly the target reads.
        self._has_unsent = asyncio.Event()

    @staticmethod
    def session_id_of(output: RequestOutput) -> int:
        return output.request_id >> REMOTE_ID_BITS

    def commands(self, update: pb.PoolUpdate) -> Iterator[EngineCommand]:
        for progress in update.progress:
            yield self._command(progress)
        for remote_id in update.closed:
            if remote_id in self._requests:
                yield self._abort(remote_id)

    def abort_all(self) -> list[AbortRequest]:
        return [self._abort(remote_id) for remote_id in list(self._requests)]

    def add_output(self, output: RequestOutput) -> None:
        remote_id = output.request_id % (1 << REMOTE_ID_BITS)
        if remote_id not in self._requests:
            return
        drafts = self._unsent.get(remote_id)
        if drafts is None or drafts.basis != output.draft_start:  # After a rewind, the older chain is of no use.
            drafts = pb.Guesses(id=remote_id, basis=output.draft_start)
            self._unsent[remote_id] = drafts
        drafts.tokens.extend(output.tokens)
        drafts.confidences.extend(math.exp(min(logprob.value, 0)) for logprob in output.logprobs)
        self._has_unsent.set()

    async def next_reply(self) -> pb.PoolReply:
        await self._has_unsent.wait()
        self._has_unsent.clear()
        reply = pb.PoolReply(guesses=self._unsent.values())
        self._unsent = {}
        return reply

    def _command(self, progress: pb.Progress) -> EngineCommand:
        is_new = progress.id not in self._requests
        _require(progress.HasField("opening") == is_new, "a request is opened once, in its first message")
        _require(1 <= progress.ahead <= MAX_AHEAD, f"ahead is from 1 to {MAX_AHEAD}")

        request = _OpenRequest(progress.opening.limit) if is_new else self._requests[progress.id]
        request.length += len(progress.tokens)
        max_context = self._info.max_context
        _require(request.max_length <= max_context, f"the pool's context is {max_context} tokens")
        _require(
            0 < request.length <= request.max_length - SPARE_TOKENS,
            "a sequence is not empty, and stays short of its limit",
        )

        last_token_id = self._info.vocab_size - 1  # A draft model may lack the target's last few ids.
        tokens = tuple(min(token, last_token_id) for token in progress.tokens)
        if is_new:
            return self._open(progress, request, tokens)
        return CommitTokens(self._request_id(progress.id), tokens, progress.ahead)

    def _open(self, progress: pb.Progress, request: _OpenRequest, prompt: tuple[int, ...]) -> AddRequest:
        opening = progress.opening
        _require(len(self._requests) < MAX_REQUESTS, f"a stream carries at most {MAX_REQUESTS} requests")
        _require(0 <= opening.temperature <= MAX_TEMPERATURE, f"temperature is from 0 to {MAX_TEMPERATURE}")
        _require(MIN_TOP_P <= opening.top_p <= 1, f"top_p is from {MIN_TOP_P} to 1")
        _require(0 <= opening.min_p <= 1, "min_p is from 0 to 1")
        self._requests[progress.id] = request

        sampling = SamplingParams(
            temperature=opening.temperature,
            top_p=opening.top_p,
            top_k=opening.top_k,
            min_p=opening.min_p,
            seed=opening.seed,
            choice_index=opening.choice,
            logprobs=0,  # A token's own log-probability becomes its confidence.
        )
        return AddRequest(
            self._request_id(progress.id),
            prompt,
            max_tokens=request.max_length - request.length,
            sampling=sampling,
            tenant=opening.tenant.hex(),
            lookahead=progress.ahead,
        )

    def _abort(self, remote_id: int) -> AbortRequest:
        del self._requests[remote_id]
        self._unsent.pop(remote_id, None)
        return AbortRequest(self._request_id(remote_id))

    def _request_id(self, remote_id: int) -> int:
        return (self.session_id << REMOTE_ID_BITS) | remote_id


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise BadUpdateError(f"The update breaks a rule: {rule}.")
