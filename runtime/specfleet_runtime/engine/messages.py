"""What the server and the engine's process send each other, pickled over a `multiprocessing` connection."""

import math
from dataclasses import dataclass, field
from typing import Self

from specfleet_api.settings import EngineSettings, LearningMode
from specfleet_api.stats import EngineInfo, EngineStats
from specfleet_runtime.sampling.params import Logprob, SamplingParams
from specfleet_runtime.sequence import FinishReason


@dataclass(frozen=True)
class AddRequest:
    """Asks for one completion of one prompt.

    The server has checked the token ids against the vocabulary, and the prompt plus `max_tokens` against the context.
    """

    request_id: int
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: SamplingParams
    stop_tokens: frozenset[int] = frozenset()
    tenant: str = ""  # Only requests of the same tenant share cached prefixes.
    # Above 0, this is a draft pool's request. It runs this far past the committed text, and waits for `CommitTokens`.
    lookahead: int = 0
    # Whether it may be rejected under overload. Only the first completion of a client's request may be.
    is_sheddable: bool = True
    api_key_id: bytes = b""  # The engine is shared fairly between API keys, whatever cache salts they use.
    parent_id: int | None = None  # the first completion of the same client's request, unless this is the first
    priority: int = 0  # Within its own API key, the lowest is admitted and prefilled first.
    # The output that another engine has begun. It counts towards `max_tokens`, and has not reached its end.
    output_tokens: tuple[int, ...] = ()
    may_learn: bool = True  # Whether a drafter may be trained or scored on it.


@dataclass(frozen=True)
class CommitTokens:
    """Extends the text for which a draft pool's request drafts. It stays at least two tokens short of its limit."""

    request_id: int
    tokens: tuple[int, ...]
    lookahead: int


@dataclass(frozen=True)
class AbortRequest:
    """Frees a request's pages. Tokens that are already on their way may still arrive. An unknown id is ignored."""

    request_id: int


@dataclass(frozen=True)
class RuntimeConfig:
    """The settings that can change while the engine runs."""

    k: int
    min_acceptance: float
    # The two SLOs, in seconds.
    time_per_token: float = math.inf
    time_to_first_token: float = math.inf
    learning: LearningMode = "off"

    @classmethod
    def from_settings(cls, source: "EngineSettings | RuntimeConfig") -> Self:
        return cls(source.k, source.min_acceptance, source.time_per_token, source.time_to_first_token, source.learning)

    @property
    def sheds_load(self) -> bool:
        return self.time_to_first_token < math.inf


@dataclass(frozen=True)
class LearnedDrafter:
    """An engine sends this when it changes to a drafter of its own training, and installs one that it is sent."""

    weights: bytes = field(repr=False)  # in the safetensors format


EngineCommand = AddRequest | CommitTokens | AbortRequest | RuntimeConfig | LearnedDrafter


@dataclass(frozen=True)
class EngineReady:
    """Sent once the engine is warm, before any outputs. An engine that cannot start sends a `StartError` instead."""

    info: EngineInfo
    stats: EngineStats


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    tokens: tuple[int, ...]  # If a stop token ended the request, it is the last of these.
    finish_reason: FinishReason | None
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    error: str | None = None  # Why its grammar cannot go on. The request has then ended, with no `finish_reason`.

    # These three are set only in a request's first output.
    queue_seconds: float | None = None
    num_cached_tokens: int = 0  # of the prompt, which needed no prefill
    prompt_logprobs: tuple[Logprob, ...] = ()  # for each token of the prompt but the first

    # For a draft pool's request: the position at which its current draft began. A rewind changes it.
    draft_start: int = 0
    # Above 0, the request was shed, because it would have missed this limit on the time to its first token.
    missed_slo_seconds: float = 0.0

    @property
    def is_finished(self) -> bool:
        return bool(self.finish_reason or self.error or self.missed_slo_seconds)


@dataclass(frozen=True)
class EngineOutputs:
    """Sent after every step, after commands that leave the engine idle, and every second while it stays idle."""

    outputs: tuple[RequestOutput, ...]
    stats: EngineStats | None  # Steps that follow each other closely leave these out.
