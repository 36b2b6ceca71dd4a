"""The counters of a runtime pod under made-up traffic, for testing the operator without a model."""

import pickle
import random
from dataclasses import dataclass, field

from specfleet_api.refusals import KeyStats, Refusals, digest_of, fingerprint
from specfleet_api.settings import MAX_K
from specfleet_api.stats import EngineInfo, EngineStats, NameUse, PodStats, SelfCheck, StepTime

REQUESTS_PER_SECOND = 2
STEPS_TO_FIRST_TOKEN = 5
STEPS_PER_REQUEST = 25


@dataclass
class Behaviour:
    """How a pod performs. A step takes `step_seconds` for each of its `num_seqs` sequences, and gives each a token."""

    step_seconds: float = 0.02
    num_seqs: int = 1
    acceptance: float = 0.7
    probes_per_second: float = 50
    draft_cost: float = 0.1  # For each draft token, as a share of a plain step.
    speedup: float | None = None  # The runtime of an earlier release does not measure it.
    break_even: float = 0.1
    error_share: float = 0.0
    kv_tokens: int = 8192
    waiting: int = 0
    hung: bool = False
    requested_model: str | None = None  # The model name that its requests give.
    self_check: SelfCheck | None = None
    max_context: int = 1024
    max_queue: int = 256
    keys: tuple | None = None
    names: tuple = ("chat",)
    refuses: str | None = None  # The cause for which it refuses a request that `is_sensitive`.
    reports_refusals: bool = True  # The runtime of an earlier release does not.


@dataclass
class SimulatedRequest:
    tokens: int = 100
    key: str = ""
    model: str = "chat"
    refused_as: str | None = None  # The cause for which every revision refuses it.
    is_sensitive: bool = False  # Only a pod whose behaviour has `refuses` refuses it.


def _increment(counts, key):
    counts[key] = counts.get(key, 0) + 1


@dataclass
class PodModel:
    commits: dict = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.stats = PodStats(f"boot-{self.seed}", self._engine_info(Behaviour()), EngineStats())
        self.refusals = Refusals()
        self.refused_keys = {}
        self.idle_seconds_by_key = {}
        self.remainders = {"steps": 0.0, "probes": 0.0, "requests": 0.0}

    def reading(self):
        """A copy of what `/stats` would return."""
        return pickle.loads(pickle.dumps(self.stats))

    def run(self, seconds, behaviour, traffic):
        stats = self.stats
        self._report_settings(seconds, behaviour)
        stats.engine.running = behaviour.num_seqs if traffic else 0
        stats.engine.waiting = behaviour.waiting if traffic else 0
        stats.longest_wait = stats.longest_wait + seconds if traffic and behaviour.hung else 0.0
        for use in stats.requests_by_name.values():
            use.idle += seconds

        if traffic and not behaviour.hung:
            self._serve(seconds, behaviour)
            self._probe(self._num_due("probes", behaviour.probes_per_second * seconds), behaviour)

    def handle(self, request, behaviour):
        """Counts one request. Returns the cause for which it is refused, or None if it is served."""
        cause = request.refused_as or (behaviour.refuses if request.is_sensitive else None)
        if behaviour.keys is not None and request.key not in behaviour.keys:
            cause = "api_key"
            _increment(self.refused_keys, fingerprint(digest_of(request.key)))
        elif request.model not in behaviour.names:
            cause = "unknown_model"
            _increment(self.refusals.by_name, fingerprint(digest_of(request.model)))
        elif request.tokens > behaviour.max_context:
            cause = "context_length"
            _increment(self.refusals.by_length, request.tokens)

        self.idle_seconds_by_key[request.key] = 0.0
        if cause:
            _increment(self.refusals.by_cause, cause)
        else:
            self.stats.succeeded += 1
        return cause

    def _engine_info(self, behaviour):
        return EngineInfo(
            device="cpu",
            weights="fp8",
            kv_cache="fp8",
            kv_tokens=behaviour.kv_tokens,
            max_context=behaviour.max_context,
            vocab_size=49152,
            commits=self.commits,
            self_check=behaviour.self_check,
        )

    def _num_due(self, kind, amount):
        """The whole part of the amount. The fraction is carried over to the next call."""
        whole, self.remainders[kind] = divmod(self.remainders[kind] + amount, 1)
        return int(whole)

    def _report_settings(self, seconds, behaviour):
        self.stats.info = self._engine_info(behaviour)
        self.stats.engine.break_even = behaviour.break_even
        self.idle_seconds_by_key = {key: idle + seconds for key, idle in self.idle_seconds_by_key.items()}

        self.refusals.served_names = list(behaviour.names)
        self.refusals.max_queue = behaviour.max_queue
        self.refusals.keys = None
        if behaviour.keys is not None:
            accepted = {fingerprint(digest_of(key)): self.idle_seconds_by_key.get(key) for key in behaviour.keys}
            self.refusals.keys = KeyStats(accepted, self.refused_keys)
        self.stats.refusals = self.refusals if behaviour.reports_refusals else None

    def _serve(self, seconds, behaviour):
        stats = self.stats
        if behaviour.requested_model:
            stats.requests_by_name[behaviour.requested_model] = NameUse(stats.succeeded + stats.failed + 1)

        step_seconds = behaviour.step_seconds * behaviour.num_seqs
        num_steps = self._num_due("steps", seconds / step_seconds)
        if num_steps:
            stats.time_per_token.observe(step_seconds, num_steps * behaviour.num_seqs)
            step_time = stats.engine.step_times.setdefault(f"{behaviour.num_seqs}/256", StepTime())
            step_time.count += num_steps
            step_time.seconds += num_steps * step_seconds
        if behaviour.speedup:
            stats.engine.decode_times.seconds += seconds
            stats.engine.decode_times.plain_seconds += seconds * behaviour.speedup

        for _ in range(self._num_due("requests", REQUESTS_PER_SECOND * seconds)):
            if self.random.random() < behaviour.error_share:
                stats.failed += 1
            else:
                stats.succeeded += 1
            stats.time_to_first_token.observe(STEPS_TO_FIRST_TOKEN * step_seconds)
            stats.request_latency.observe(STEPS_PER_REQUEST * step_seconds)

    def _probe(self, num_probes, behaviour):
        """Each draft token is accepted independently, until a draft's first wrong token."""
        probes = self.stats.engine.probes
        probes.count += num_probes
        num_still_right = num_probes
        num_tokens = num_probes
        for k in range(MAX_K + 1):
            probes.tokens[k] += num_tokens
            probes.cost[k] += num_probes * (1 + behaviour.draft_cost * k)
            num_still_right = sum(self.random.random() < behaviour.acceptance for _ in range(num_still_right))
            num_tokens += num_still_right
            if k == 0:
                probes.matched += num_still_right
