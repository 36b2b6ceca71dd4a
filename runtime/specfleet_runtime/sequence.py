"""A request as the runner and the drafters know it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specfleet_runtime.sampling.params import Logprob, SamplingParams

FinishReason = Literal["stop", "length"]


class PositionShift(NamedTuple):
    """How many draft tokens a step that the host has not read yet accepts. Later positions are higher by that many."""

    placeholder: int  # for the number, in the token buffer
    limit: int  # The number is at most this.


NO_SHIFT = PositionShift(placeholder=0, limit=0)


@dataclass(eq=False)
class Sequence:
    """Compared and hashed by identity. A request that is preempted comes back as a new `Sequence`."""

    tokens: list[int]  # the prompt, then every committed token
    sampling: SamplingParams
    max_length: int = 2**31  # of `tokens`
    stop_tokens: frozenset[int] = frozenset()
    tenant: str = ""
    may_learn: bool = True  # Whether a drafter may be trained or scored on it.
    num_prompt_tokens: int = 0
    page_table: tuple[int, ...] = ()  # It has room for a whole draft tree after the last token.
    finish_reason: FinishReason | None = None
    error: str | None = None  # An error ends the sequence too.
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # gathered over the chunks of a prefill

    # While an overlapped step is built, these are placeholders for the tokens that the step before it commits. There is
    # one for the first token and one for each level of that step's tree. The last real token fills the spare places.
    pending_tokens: list[int] = field(default_factory=list)
    pending_shift: PositionShift = NO_SHIFT

    @property
    def min_length(self) -> int:
        """The length once any pending tokens are in, without their shift."""
        return len(self.tokens) + 1 if self.pending_tokens else len(self.tokens)

    @property
    def last_token(self) -> int:
        """A placeholder, if tokens are pending."""
        return self.pending_tokens[-1] if self.pending_tokens else self.tokens[-1]

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    def tokens_between(self, start: int, end: int) -> list[int]:
        """The range may reach into the pending tokens."""
        num_known = len(self.tokens)
        if end <= num_known:
            return self.tokens[start:end]
        return self.tokens[start:] + self.pending_tokens[max(start - num_known, 0) : end - num_known]

    def extend(self, tokens: list[int]) -> tuple[int, ...]:
        """Returns the tokens that were kept, since accepted draft tokens may run past a stop token or the limit."""
        self.pending_tokens = []
        self.pending_shift = NO_SHIFT

        start = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_tokens:
                self.finish_reason = "stop"
                break
            if len(self.tokens) == self.max_length:
                self.finish_reason = "length"
                break
        return tuple(self.tokens[start:])
