"""How a request's tokens are sampled, and what is reported about them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

MAX_GREEDY_TEMPERATURE = 1e-5  # Dividing by a lower temperature could overflow, so those count as 0.


@dataclass(frozen=True)
class SamplingParams:
    """These apply in order: all that rules out a token, bias, penalties, temperature, `min_p`, `top_k`, `top_p`."""

    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0  # in (0, 1]
    seed: int = 0  # a signed 64-bit integer
    choice_index: int = 0  # which of a request's n completions this is. Each has its own noise.
    grammar: str | None = None  # validated, in llguidance's Lark. Once it is complete, only a stop token may follow.
    min_tokens: int = 0  # No stop token is sampled until the output is this long.
    logit_bias: tuple[tuple[int, float], ...] = ()  # token ids, and what is added to their logits
    # The server has checked that these two leave a token to sample, wherever no longer bad word has begun.
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words_token_ids: tuple[tuple[int, ...], ...] = ()  # The output never holds one of these runs of tokens.
    repetition_penalty: float = 1.0  # above 0. Unlike the next two, it counts the prompt's tokens too.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each output token, up to 20
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    logprob_token_ids: tuple[int, ...] = ()  # If there are any, an output token has these in place of the likeliest.

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= MAX_GREEDY_TEMPERATURE

    @cached_property
    def truncates(self) -> bool:
        """Whether `top_k` or `min_p` can change which token is sampled."""
        return bool(self.top_k or self.min_p) and not self.is_greedy

    @property
    def max_logit_gap(self) -> float:
        """A token passes `min_p` exactly when its logit is this close to the highest."""
        return -self.temperature * math.log(self.min_p) if self.min_p else math.inf

    @property
    def bans_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words_token_ids)

    @property
    def has_bias_or_penalty(self) -> bool:
        """A ban counts as a bias."""
        if self.logit_bias or self.allowed_token_ids or self.bad_words_token_ids:
            return True
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def needs_host_masks(self) -> bool:
        """Whether the host must see the output so far to know which tokens may come next."""
        return bool(self.grammar) or any(len(word) > 1 for word in self.bad_words_token_ids)


class Logprob(NamedTuple):
    """A token's log-probability under the model itself, before any bias, penalty, grammar or temperature."""

    value: float
    top_logprobs: tuple[tuple[int, float], ...]  # the likeliest token ids and their log-probabilities, best first
    rank: int = 0  # Only a prompt's token has one: its place among all tokens, from 1 for the likeliest.
