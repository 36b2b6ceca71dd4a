"""The body of a pod's `/stats`. The field names are its JSON keys, which operators of other releases read too.

Counters only grow for as long as `boot` stays the same, so a reader works on the difference between two readings.
"""

import math
from dataclasses import dataclass, field

from specfleet_api.refusals import Refusals
from specfleet_api.settings import MAX_K

BUCKETS_PER_DOUBLING = 16
FIRST_BOUND = 1e-5  # The upper bound of bucket 0, in seconds.


def bucket_of(seconds: float) -> int:
    return math.ceil(math.log2(max(seconds, FIRST_BOUND) / FIRST_BOUND) * BUCKETS_PER_DOUBLING)


def upper_bound(bucket: int) -> float:
    return FIRST_BOUND * 2 ** (bucket / BUCKETS_PER_DOUBLING)


@dataclass
class Latencies:
    """A sparse histogram whose buckets are 4.4% wide."""

    counts: dict[int, int] = field(default_factory=dict)
    seconds: float = 0.0  # The sum of all observations.

    def observe(self, seconds: float, times: int = 1) -> None:
        bucket = bucket_of(seconds)
        self.counts[bucket] = self.counts.get(bucket, 0) + times
        self.seconds += seconds * times


@dataclass
class Probes:
    """Drafts made at a sample of positions, whatever K is, and scored against the tokens committed later.

    Index k of `tokens` and `cost` says what those steps would have produced and cost with a maximum draft depth of k.
    The unit of cost is a step without drafts, so `cost[k] / tokens[k]` is the time per token relative to K = 0.
    """

    count: int = 0
    matched: int = 0  # Probes whose first draft token was right. The acceptance rate is matched / count.
    tokens: list[float] = field(default_factory=lambda: [0.0] * (MAX_K + 1))
    cost: list[float] = field(default_factory=lambda: [0.0] * (MAX_K + 1))


@dataclass
class StepTime:
    count: int = 0
    seconds: float = 0.0


@dataclass
class PoolStats:
    """How well a runtime is served by its draft pool."""

    connected: int = 0  # The number of pool pods that it is connected to.
    refusal: str = ""  # Why a pool pod will not draft for this model.
    asked: int = 0  # The steps, counted for each request, that could have verified a draft.
    in_time: int = 0  # Those for which the pool's draft had arrived.
    right: int = 0  # Those whose first draft token was then committed.


@dataclass
class DecodeTimes:
    """The steps that decoded. The speed-up from speculation is `plain_seconds / seconds`."""

    seconds: float = 0.0  # What they took, with their drafting.
    plain_seconds: float = 0.0  # What the same tokens would have taken at K = 0, in batches of the same sizes.


@dataclass(frozen=True)
class Improvement:
    """How a learned drafter compared with the one that it replaced, on traffic that it had not trained on."""

    acceptance_before: float
    acceptance_after: float
    num_tokens: int


@dataclass
class LearningStats:
    """A learned drafter is known by the SHA-256 of its weights, in hexadecimal."""

    mode: str = "off"  # A `LearningMode`.
    refusal: str = ""  # Why this engine can neither learn a drafter nor use one.
    drafter: str = ""  # The learned drafter in use, if there is one.
    improvement: Improvement | None = None  # Only for a drafter that was learned here.
    rejected: str = ""  # The last drafter that it was given and could not use.
    rejection: str = ""  # Why not.
    num_samples: int = 0  # The tokens in the reservoir.
    reservoir_bytes: int = 0
    train_seconds: float = 0.0
    num_candidates: int = 0  # The drafters that were scored beside the one in use.
    num_improvements: int = 0  # Those that took over.
    num_reverts: int = 0  # Those that gave way again.


@dataclass
class EngineStats:
    k: int = 0
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # A fraction from 0 to 1.
    swapped_pages: int = 0  # The pages that preempted requests hold in host memory.
    preemptions: int = 0
    swaps: int = 0  # The preemptions that kept the request's pages in host memory.
    prefix_queries: int = 0  # The tokens of new prompts.
    prefix_hits: int = 0  # Those that were found in the prefix cache.
    drafts: int = 0  # The draft trees that were verified.
    draft_tokens: int = 0
    accepted_by_depth: list[int] = field(default_factory=lambda: [0] * MAX_K)
    probes: Probes = field(default_factory=Probes)
    break_even: float = 0.0  # The acceptance rate below which one draft token costs more than it saves.
    # A key is "TOKENS/CONTEXT": the tokens in the forward pass and the summed lengths of its sequences, each rounded
    # up to a power of two. The times leave out drafting, whose cost is in `probes`.
    step_times: dict[str, StepTime] = field(default_factory=dict)
    pool: PoolStats | None = None
    decode_times: DecodeTimes = field(default_factory=DecodeTimes)
    learning: LearningStats | None = None  # None from a runtime that cannot learn.


@dataclass(frozen=True)
class SelfCheck:
    """The result of checking the CUDA graphs at start. A pod whose GPU cannot pass at all never becomes ready."""

    dropped: tuple[str, ...] = ()  # What had to be turned off: first "overlap", and then "dependent launch".
    failure: str = ""  # What went wrong while it was on.

    def __str__(self) -> str:
        if not self.dropped:
            return "passed"
        return f"passed only without {' and '.join(self.dropped)}; before that, {self.failure}"


@dataclass(frozen=True)
class EngineInfo:
    """What a started engine resolved its settings to."""

    device: str  # "cpu", or the GPU's name.
    weights: str  # The format of the weights, such as "bf16" or "fp8".
    kv_cache: str
    kv_tokens: int  # The KV cache's capacity.
    max_context: int
    vocab_size: int
    commits: dict[str, str]  # By hub name, for the model, its adapter and its drafters.
    tokenizer: str = ""  # A digest of its vocabulary.
    self_check: SelfCheck | None = None  # None on a CPU, and from a runtime that has no such check.
    max_num_seqs: int = 0  # In one step. It is 0 from a runtime that does not report it.
    activations: str = "bf16"  # The inputs of matrix products. A runtime that does not report them has only BF16.
    fingerprint: str = ""  # Engines that have the same one give the same bits.


@dataclass
class NameUse:
    """The requests that gave one of the served model names."""

    count: int = 0
    idle: float = 0.0  # Seconds since the last request, so that a reader needs no earlier reading.


@dataclass(frozen=True)
class DrafterSharing:
    """What the operator needs to have pods pass a learned drafter to each other."""

    public_key: str  # A drafter that is sent to this pod is encrypted to this X25519 key, in hexadecimal.
    lineage: str  # As in its `LearningConfig`.
    drafter: str  # The digest of the one that it uses and can pass on, if any.


@dataclass
class PodStats:
    boot: str  # It identifies one run of the process. The counters start again when it changes.
    info: EngineInfo
    engine: EngineStats
    time_per_token: Latencies = field(default_factory=Latencies)
    time_to_first_token: Latencies = field(default_factory=Latencies)
    request_latency: Latencies = field(default_factory=Latencies)
    succeeded: int = 0
    failed: int = 0  # The server's own faults. Cancellations and 4xx responses, including 429, do not count.
    longest_wait: float = 0.0  # The seconds for which the engine has had work and finished no step.
    requests_by_name: dict[str, NameUse] = field(default_factory=dict)  # By served model name.
    refusals: Refusals | None = None  # None from an earlier runtime, whose refusals are unknown.
    sharing: DrafterSharing | None = None  # None until the pod has followed its learning annotation.
