"""Brings a continuation's completions to where its stream was cut.

The checkpoints' tokens pass through the same stages as when they were generated, and in the same groups. That rebuilds
whatever a stage holds back, such as half a character or the start of a stop string, and the encoder's own state.
"""

import asyncio
import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

from specfleet_protocol.errors import MALFORMED
from specfleet_protocol.outputs import CompletionDelta
from specfleet_protocol.resume.checkpoints import Checkpoint, Progress, cannot_continue
from specfleet_runtime.engine.messages import RequestOutput
from specfleet_runtime.sampling.params import Logprob
from specfleet_runtime.sequence import FinishReason
from specfleet_runtime.server.outputs.output_processor import CompletionState

TOKENS_PER_TURN = 256  # The event loop runs after this many, which take a few milliseconds.
SENT_LOGPROB = Logprob(0.0, ())  # It stands in for one that the client has had, and is never sent.
FIRST_PRIORITY = -(2**63)

SkipDeltas = Callable[[Sequence[CompletionDelta]], None]


def request_digest(completions: Sequence[CompletionState], nonce: str) -> str:
    """Two pods can read one request differently, as when a chat template writes today's date."""
    digest = hashlib.blake2s(nonce.encode(), digest_size=8)
    for completion in completions:
        request = completion.engine_request
        if request.sampling.choice_index == 0:
            digest.update(array("q", [len(request.prompt), request.max_tokens, request.sampling.seed]))
            digest.update(array("q", request.prompt))
    return digest.hexdigest()


class Replay:
    """The checkpoints come from the network, so nothing in them is trusted."""

    def __init__(self, completions: Sequence[CompletionState], vocab_size: int, skip_deltas: SkipDeltas) -> None:
        """`skip_deltas` is given each group of deltas that the client has had already."""
        self._completions = completions
        self._vocab_size = vocab_size
        self._skip_deltas = skip_deltas
        self._output_tokens: list[list[int]] = [[] for _ in completions]
        self._num_tokens_this_turn = 0

    async def run(self, checkpoints: Sequence[Checkpoint], goes_first: bool) -> None:
        """With `goes_first`, the engine takes the completions before their API key's new work, and sheds none."""
        try:
            for checkpoint in checkpoints:
                if not checkpoint.completions:
                    raise ValueError("an empty checkpoint")
                self._skip_deltas([await self._replay(progress) for progress in checkpoint.completions])
        except MALFORMED:  # The parsers expect only what a grammar would let a model write.
            raise cannot_continue("its checkpoints do not fit the request") from None
        self._update_engine_requests(goes_first)

    async def _replay(self, progress: Progress) -> CompletionDelta:
        completion = self._completions[progress.choice]
        self._check(completion, progress)
        self._output_tokens[progress.choice] += progress.token_ids

        # A request for no tokens has one output all the same, which is empty.
        for start in range(0, max(len(progress.token_ids), 1), TOKENS_PER_TURN):
            tokens = progress.token_ids[start : start + TOKENS_PER_TURN]
            if completion.finish_reason:
                raise ValueError("tokens after the end")
            completion.process_output(_engine_output(completion, tokens, progress.num_cached_tokens))
            await self._take_turns(len(tokens))

        has_all_tokens = completion.num_output_tokens == len(self._output_tokens[progress.choice])
        if not (has_all_tokens and completion.has_delta):
            raise ValueError("not the tokens of a delta")
        return completion.pop_replayed_delta(progress)

    def _check(self, completion: CompletionState, progress: Progress) -> None:
        request = completion.engine_request
        alternatives = [token for logprob in progress.logprobs for token, _ in logprob.top_logprobs]
        if max((*progress.token_ids, *alternatives), default=0) >= self._vocab_size:
            raise ValueError("a token outside the vocabulary")
        if completion.num_output_tokens + len(progress.token_ids) > request.max_tokens:
            raise ValueError("too many tokens")
        if not request.stop_tokens.isdisjoint(progress.token_ids[:-1]):
            raise ValueError("tokens after a stop token")
        if progress.num_cached_tokens > len(request.prompt):
            raise ValueError("too many cached tokens")
        if not progress.token_ids and completion.wants_tokens:
            raise ValueError("no tokens")

    async def _take_turns(self, num_tokens: int) -> None:
        self._num_tokens_this_turn += num_tokens
        if self._num_tokens_this_turn >= TOKENS_PER_TURN:
            self._num_tokens_this_turn = 0
            await asyncio.sleep(0)

    def _update_engine_requests(self, goes_first: bool) -> None:
        """The first unfinished completion now stands for the whole request."""
        parent_id = None
        for completion, tokens in zip(self._completions, self._output_tokens, strict=True):
            if completion.finish_reason:
                continue
            request = completion.engine_request
            completion.engine_request = replace(
                request,
                output_tokens=tuple(tokens),
                sampling=replace(request.sampling, prompt_logprobs=None) if tokens else request.sampling,
                parent_id=parent_id,
                is_sheddable=parent_id is None and not goes_first,
                priority=FIRST_PRIORITY if goes_first else request.priority,
            )
            if parent_id is None:
                parent_id = request.request_id
        if parent_id is None:
            raise cannot_continue("it has ended")


def _engine_output(completion: CompletionState, tokens: tuple[int, ...], num_cached_tokens: int) -> RequestOutput:
    """What the engine sent the first time, apart from the log-probabilities."""
    request = completion.engine_request
    finish_reason: FinishReason | None = None
    if tokens and tokens[-1] in request.stop_tokens:
        finish_reason = "stop"
    elif completion.num_output_tokens + len(tokens) == request.max_tokens:
        finish_reason = "length"

    has_prompt_logprobs = request.sampling.prompt_logprobs is not None and not completion.num_output_tokens
    return RequestOutput(
        request.request_id,
        tokens,
        finish_reason,
        logprobs=(SENT_LOGPROB,) * len(tokens),
        num_cached_tokens=num_cached_tokens,
        prompt_logprobs=(SENT_LOGPROB,) * (len(request.prompt) - 1) if has_prompt_logprobs else (),
    )
