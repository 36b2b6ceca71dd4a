"""Processes the engine's outputs for one completion.

Each token passes through the detokenizer, the reasoning parser, the stop checker and the tool parser, in that order.
The last two never see the reasoning, so a stop string or a tool call that the model only thinks about has no effect.

Tokens are handled one at a time, so the result does not depend on how many of them a step accepted. It accumulates here
until the client's handler pops it as a delta, which means that the engine never waits for a client.
"""

from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter

from specfleet_protocol.outputs import CompletionDelta, FinishReason, OutputToken, PromptReport, RequestTimings, Usage
from specfleet_protocol.request import GenerationRequest
from specfleet_protocol.resume.checkpoints import Progress, SavedLogprob
from specfleet_runtime.engine.messages import AddRequest, RequestOutput
from specfleet_runtime.sampling.params import Logprob
from specfleet_runtime.server.outputs.detokenizer import IncrementalDetokenizer
from specfleet_runtime.server.outputs.harmony_parser import HarmonyParser
from specfleet_runtime.server.outputs.reasoning_parser import ReasoningParser
from specfleet_runtime.server.outputs.risk_score import RiskScore
from specfleet_runtime.server.outputs.stop_checker import StopChecker
from specfleet_runtime.server.outputs.tools.parser import ToolParser


@dataclass(frozen=True)
class EchoedPrompt:
    """The prompt that a completion begins with, when the request sets `echo`."""

    text: str
    offsets: list[int]  # Where each token begins, in characters. A chat's echo reports no tokens.
    first_token: int = 0  # The index in the prompt of the token that has the first offset.


class CompletionState:
    """One completion in flight. All times are on the monotonic clock."""

    def __init__(
        self,
        request: GenerationRequest,
        engine_request: AddRequest,
        detokenizer: IncrementalDetokenizer,
        arrived: float,
        echo: EchoedPrompt | None = None,
        tool_parser: ToolParser | None = None,
        reasoning_parser: ReasoningParser | HarmonyParser | None = None,
        prompt_report: PromptReport | None = None,
    ) -> None:
        self.engine_request = engine_request
        self.num_output_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.has_delta = False
        self.risk = RiskScore()

        self.arrived = arrived
        self.queue_seconds = 0.0
        self.first_delivery: float | None = None
        self.last_delivery = arrived
        self._first_content_delivery: float | None = None

        self._request = request
        self._echo = echo
        self._detokenizer = detokenizer
        self._reasoning_parser = reasoning_parser
        self._stop_checker = StopChecker(request.sampling.stop)
        self._tool_parser = tool_parser

        self._stop_reason: str | int | None = None
        self._num_cached_tokens = 0
        self._num_reasoning_tokens = 0
        self._num_popped_tokens = 0
        self._num_decoded_chars = 0  # This many characters have gone into the stop checker,
        self._num_released_chars = 0  # and this many have come out of it.
        self._pending_text = ""
        # Tokens are reported only with their log-probabilities.
        self._pending_tokens: list[OutputToken] | None = None if request.output.num_top_logprobs is None else []
        self._pending_token_ids: list[int] | None = [] if request.output.return_token_ids else None
        self._prompt_report = prompt_report  # It goes with the first delta.

        # A checkpoint has the tokens that have come since the previous delta.
        self._unsaved_token_ids: list[int] | None = [] if request.resume.writes_checkpoints else None
        self._num_held_tokens = 0  # The first this many of `_pending_tokens` are older than that.

    @property
    def wants_tokens(self) -> bool:
        return self._request.sampling.max_tokens != 0

    @property
    def is_continued(self) -> bool:
        """Whether its request began on another pod. Its times then tell only a part of the story."""
        return bool(self._request.resume.checkpoints)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.engine_request.prompt),
            completion_tokens=self.num_output_tokens,
            cached_tokens=self._num_cached_tokens,
            reasoning_tokens=self._num_reasoning_tokens,
        )

    @property
    def seconds_per_token(self) -> float | None:
        """The mean over the tokens after the first."""
        num_generated = self.num_output_tokens - len(self.engine_request.output_tokens)
        if self.first_delivery is None or num_generated < 2:
            return None
        return (self.last_delivery - self.first_delivery) / (num_generated - 1)

    def timings(self, submitted: float) -> RequestTimings:
        """`submitted` is when it was sent to the engine, which must have delivered tokens since."""
        assert self.first_delivery is not None
        scheduled = min(submitted + self.queue_seconds, self.first_delivery)
        first_content = self._first_content_delivery if self._request.streaming.enabled else None
        return RequestTimings(
            queue=self.queue_seconds,
            first_token=self.first_delivery - scheduled,
            first_content=None if first_content is None else first_content - scheduled,
            last_token=self.last_delivery - scheduled,
        )

    def process_output(self, output: RequestOutput) -> int:
        """Returns how many of the output's tokens were kept. Those after a stop string are dropped."""
        num_before = self.num_output_tokens
        if output.queue_seconds is not None:
            self.queue_seconds = output.queue_seconds
        if num_before == 0:
            self._process_prompt(output)
        if not self.wants_tokens:
            # The engine was asked for one token only so that it would prefill the prompt.
            self._finish("length")
            return 0

        for index, token_id in enumerate(output.tokens):
            self.num_output_tokens += 1
            if self._pending_tokens is not None:
                self._pending_tokens.append(self._output_token(token_id, output.logprobs[index]))

            was_reasoning = self._is_reasoning
            self._detokenize(token_id)
            if was_reasoning or self._is_reasoning:
                self._num_reasoning_tokens = self.num_output_tokens
            if self._stop_checker.matched:
                break

        num_kept = self.num_output_tokens - num_before
        if self._pending_token_ids is not None:
            self._pending_token_ids += output.tokens[:num_kept]
            self.has_delta = True
        if self._unsaved_token_ids is not None:
            self._unsaved_token_ids += output.tokens[:num_kept]
        self.risk.add(logprob.value for logprob in output.logprobs[:num_kept])
        if self._stop_checker.matched:
            self._finish("stop")
        elif output.finish_reason:
            self._finish(output.finish_reason)
        return num_kept

    def record_delivery(self, now: float) -> float | None:
        """Notes that the engine delivered tokens. Returns the seconds since its previous delivery, if there was one."""
        previous = self.last_delivery
        self.last_delivery = now
        if self._first_content_delivery is None and self._pending_text:
            self._first_content_delivery = now
        if self.first_delivery is None:
            self.first_delivery = now
            return None
        return now - previous

    def pop_delta(self, choice: int) -> CompletionDelta:
        """Returns all that has accumulated since the previous delta."""
        new_tokens = self._pending_tokens[self._num_held_tokens :] if self._pending_tokens else []
        tokens = self._pop_tokens()
        delta = CompletionDelta(
            choice=choice,
            text=self._pending_text,
            tool_calls=self._tool_parser.pop_deltas() if self._tool_parser else (),
            tokens=tokens,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            usage=self.usage,
            reasoning=self._reasoning_parser.reasoning.pop() if self._reasoning_parser else "",
            token_ids=self._pending_token_ids,
            prompt=self._prompt_report,
            progress=self._pop_progress(choice, new_tokens),
        )
        self._pending_text = ""
        if self._pending_token_ids is not None:
            self._pending_token_ids = []
        self._prompt_report = None
        self.has_delta = False
        return delta

    def pop_replayed_delta(self, progress: Progress) -> CompletionDelta:
        """Ends a delta whose tokens came from a checkpoint, and so without their log-probabilities."""
        pending = self._pending_tokens or []
        start = len(pending) - len(progress.logprobs)
        if start < self._num_held_tokens:
            raise ValueError("more log-probabilities than tokens")
        for index, saved in enumerate(progress.logprobs, start):
            pending[index] = pending[index]._replace(logprob=saved.value, top_logprobs=saved.top_logprobs)
        self.risk = RiskScore()  # It covers only the tokens that this pod generates.
        return self.pop_delta(progress.choice)

    def _pop_progress(self, choice: int, new_tokens: list[OutputToken]) -> Progress | None:
        """Saves the log-probabilities of those of the `new_tokens` that are still to be reported."""
        if self._unsaved_token_ids is None:
            return None
        token_ids = tuple(self._unsaved_token_ids)
        self._unsaved_token_ids.clear()

        if not self._request.output.repeats_logprobs:
            new_tokens = new_tokens[max(len(new_tokens) - self._num_held_tokens, 0) :]
        logprobs = tuple(SavedLogprob(token.logprob, tuple(token.top_logprobs)) for token in new_tokens)
        is_first = len(token_ids) == self.num_output_tokens
        return Progress(choice, token_ids, self._num_cached_tokens if is_first else 0, logprobs)

    @property
    def _is_reasoning(self) -> bool:
        return self._reasoning_parser is not None and self._reasoning_parser.is_reasoning

    def _output_token(self, token_id: int, logprob: Logprob) -> OutputToken:
        alternatives = logprob.top_logprobs
        listed_ids = self._request.output.logprob_token_ids
        if listed_ids and token_id not in listed_ids:  # As in vLLM, the chosen token is always beside the listed ones.
            alternatives = ((token_id, logprob.value), *alternatives)
        return OutputToken(token_id, self._num_decoded_chars, logprob.value, alternatives)

    def _pop_tokens(self) -> list[OutputToken] | None:
        """A token is reported with the start of its text, so one that lies wholly inside a stop string never is."""
        pending = self._pending_tokens
        if pending is None:
            return None

        if self.finish_reason and not self._stop_checker.matched:
            num_ready = len(pending)
        else:
            # Reasoning tokens do not pass through the stop checker, so they are always ready.
            num_reasoning = max(self._num_reasoning_tokens - self._num_popped_tokens, 0)
            num_ready = bisect_left(pending, self._num_released_chars, lo=num_reasoning, key=attrgetter("offset"))
        self._pending_tokens = pending[num_ready:]
        self._num_held_tokens = len(self._pending_tokens)
        self._num_popped_tokens += num_ready
        return pending[:num_ready]

    def _process_prompt(self, first_output: RequestOutput) -> None:
        self._num_cached_tokens = first_output.num_cached_tokens
        # The engine gives as many alternatives as the echo or the report needs, whichever is more.
        num_top = self._request.output.num_prompt_logprobs
        if self._prompt_report and self._prompt_report.logprobs is not None:
            logprobs = first_output.prompt_logprobs
            if num_top != self.engine_request.sampling.prompt_logprobs:
                logprobs = tuple(entry._replace(top_logprobs=entry.top_logprobs[:num_top]) for entry in logprobs)
            self._prompt_report = self._prompt_report._replace(logprobs=logprobs)
        if self._echo:
            self._echo_prompt(self._echo, first_output.prompt_logprobs)

    def _echo_prompt(self, echo: EchoedPrompt, logprobs: tuple[Logprob, ...]) -> None:
        """The text passes through no stage, so it can neither stop the completion nor be taken for a call."""
        self._pending_text = echo.text
        self._num_decoded_chars = self._num_released_chars = len(echo.text)
        self.has_delta = bool(echo.text)
        if self._pending_tokens is None:
            return

        num_top = self._request.output.num_top_logprobs
        for position, offset in enumerate(echo.offsets, start=echo.first_token):
            token_id = self.engine_request.prompt[position]
            if position == 0:  # Nothing predicts the first token.
                self._pending_tokens.append(OutputToken(token_id, offset, None, ()))
            else:
                logprob = logprobs[position - 1]
                self._pending_tokens.append(
                    OutputToken(token_id, offset, logprob.value, logprob.top_logprobs[:num_top])
                )

    # The next four methods are the stages that text passes through. Each one calls the next.

    def _detokenize(self, token_id: int) -> None:
        if token_id in self.engine_request.stop_tokens:
            if token_id in self._request.sampling.stop_token_ids:
                self._stop_reason = token_id
            if self._tool_parser or not self._request.output.include_stop_str_in_output:
                return
        self._parse_reasoning(self._detokenizer.push(token_id), token_id)

    def _parse_reasoning(self, text: str, token_id: int | None) -> None:
        parser = self._reasoning_parser
        if parser:
            was_reasoning = parser.is_reasoning
            text = parser.push(text, token_id)
            if parser.reasoning.pending:
                self.has_delta = True
            if was_reasoning and not parser.is_reasoning:
                # A client that gives the end tag as a stop string wants only the reasoning. The parser has consumed
                # the tag, so the stop checker gets that stop string in place of the text.
                end_tag_stops = (stop for stop in self._request.sampling.stop if stop.strip() == parser.end_tag)
                text = next(end_tag_stops, text)
        self._check_stop(text)

    def _check_stop(self, text: str) -> None:
        self._num_decoded_chars += len(text)
        may_stop = self.num_output_tokens > self._request.sampling.min_tokens
        self._release(self._stop_checker.push(text, may_stop))

    def _release(self, text: str) -> None:
        if not text:
            return
        self._num_released_chars += len(text)
        if self._tool_parser is None:
            self._pending_text += text
            self.has_delta = True
            return

        self._pending_text += self._tool_parser.push(text)
        if self._pending_text or self._tool_parser.has_deltas:
            self.has_delta = True

    def _finish(self, finish_reason: FinishReason) -> None:
        """Flushes each stage in order. The text that one of them held back may still complete a stop string."""
        if not self._stop_checker.matched:
            self._parse_reasoning(self._detokenizer.flush(), token_id=None)
        if self._reasoning_parser and not self._stop_checker.matched:
            self._check_stop(self._reasoning_parser.flush())

        stop_string = self._stop_checker.matched
        if stop_string:
            finish_reason = "stop"
            self._stop_reason = stop_string
            if self._request.output.include_stop_str_in_output:
                self._release(stop_string)
        self._release(self._stop_checker.flush())

        if self._tool_parser:
            self._pending_text += self._tool_parser.flush()
            # A call of a function that the request named ends with "stop", as with OpenAI and vLLM.
            conversation = self._request.conversation
            model_chose_tool = conversation is not None and conversation.tool_policy.forced_name is None
            reached_eos = finish_reason == "stop" and self._stop_reason is None
            if self._tool_parser.num_calls and model_chose_tool and reached_eos:
                finish_reason = "tool_calls"

        self.finish_reason = finish_reason
        self.has_delta = True
