"""What the server produces for a request, before an API encodes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from specfleet_protocol.resume.checkpoints import Progress

TOKEN_IDS_PER_LOGPROB = 32

FinishReason = Literal["stop", "length", "tool_calls"]
# Returns the bytes of a token id. They need not be whole characters.
TokenBytes = Callable[[int], bytes]


class OutputToken(NamedTuple):
    id: int
    offset: int  # Where the token begins, in characters of the completion's text.
    logprob: float | None  # The first token of an echoed prompt has none.
    top_logprobs: Sequence[tuple[int, float]]  # Pairs of a token id and its log-probability.


@dataclass(slots=True)
class ToolCallDelta:
    """More of a tool call. Only its first delta has the id and the name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


class RequestTimings(NamedTuple):
    """The times of a request with one completion, in seconds. All but the first count from when it left the queue."""

    queue: float
    first_token: float
    first_content: float | None  # Only a stream has it, and only if there is text besides reasoning and calls.
    last_token: float


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # The prompt tokens that were found in the prefix cache.
    reasoning_tokens: int = 0  # The completion tokens that the reasoning took, with its markers.
    timings: RequestTimings | None = None  # A whole request's usage has them, if the server reports them.


class PromptLogprob(Protocol):
    """How likely the model found one token of a prompt."""

    @property
    def value(self) -> float: ...

    @property
    def top_logprobs(self) -> Sequence[tuple[int, float]]: ...

    @property
    def rank(self) -> int:
        """Its place among all tokens, from 1 for the likeliest."""


class PromptReport(NamedTuple):
    """The prompt as the model saw it. The request's `OutputOptions` say which parts the client wants."""

    token_ids: Sequence[int]
    text: str | None = None
    # There is one for each token but the first. Of a chat's completions, only the first has them.
    logprobs: Sequence[PromptLogprob] | None = None


class CompletionDelta(NamedTuple):
    """What one completion has gained since its previous delta. Without streaming, one delta holds all of it."""

    choice: int  # The index of the prompt times `n`, plus the index among that prompt's completions.
    text: str
    tool_calls: Sequence[ToolCallDelta]
    tokens: Sequence[OutputToken] | None  # It is None unless log-probabilities were asked for.
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # The request's own stop string or stop token that ended the completion.
    usage: Usage  # The usage of this completion alone, so far.
    reasoning: str = ""  # All of the reasoning comes before the text and the tool calls.
    token_ids: Sequence[int] | None = None  # If they were asked for. They include those that have no text to show.
    prompt: PromptReport | None = None  # Only a completion's first delta has it, and only if a part was asked for.
    progress: Progress | None = None  # For the checkpoint that follows it, if the stream has those.


@dataclass(frozen=True)
class TokenizationResult:
    token_ids: list[int]
    token_strs: list[str] | None
    max_context: int


def count_logprobs(deltas: Sequence[CompletionDelta]) -> int:
    """Token ids count too, by the time that they take to encode."""
    total = 0
    for delta in deltas:
        if delta.tokens:
            total += len(delta.tokens) * (1 + len(delta.tokens[-1].top_logprobs))
        if delta.prompt:
            total += len(delta.prompt.token_ids) // TOKEN_IDS_PER_LOGPROB
            if delta.prompt.logprobs:
                total += len(delta.prompt.logprobs) * (1 + len(delta.prompt.logprobs[-1].top_logprobs))
    return total
