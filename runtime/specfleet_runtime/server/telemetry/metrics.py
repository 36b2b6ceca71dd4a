"""What the server measures, as `/stats` for the operator and as `/metrics` for Prometheus."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from specfleet_api.stats import (
    BUCKETS_PER_DOUBLING,
    EngineStats,
    LearningStats,
    NameUse,
    PodStats,
    PoolStats,
    bucket_of,
    upper_bound,
)
from specfleet_runtime.engine.messages import EngineReady, RequestOutput
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_runtime.server.telemetry.refusals import RefusalCounter

MODEL_LABELS = ["model_name"]
LATENCY_BUCKETS_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
# Every fourth bound of the fine histogram, from 0.1 ms to 10 s.
TOKEN_BUCKETS = range(bucket_of(1e-4), bucket_of(12), BUCKETS_PER_DOUBLING // 4)

MetricReading = tuple[str, str, float]  # A name, its help text and its value.


class ServerMetrics:
    def __init__(self, model: str, ready: EngineReady) -> None:
        self.registry = CollectorRegistry()
        self._model = model
        self._stats = PodStats(uuid.uuid4().hex, ready.info, ready.stats)
        # When the engine last made progress, or None while it has no work.
        self._busy_since: float | None = None
        self._requests_by_name: defaultdict[str, int] = defaultdict(int)
        self._last_request_by_name: dict[str, float] = {}
        self.refusals: RefusalCounter | None = None  # A draft pool has none.
        self.cancelled = self._counter("specfleet_requests_cancelled", "Requests whose client left.")
        self.shed = self._counter("specfleet_requests_shed", "Requests refused because the queue was full or too slow.")
        self.continued = self._counter("specfleet_requests_continued", "Streams taken over from another pod.")
        self._prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens processed.")
        self._generated_tokens = self._counter("vllm:generation_tokens", "Tokens generated.")
        self._time_to_first_token = self._histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token."
        )
        self._latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue_time = self._histogram("vllm:request_queue_time_seconds", "Time in the engine's queue.")
        self._mean_time_per_token = self._histogram(
            "vllm:request_time_per_output_token_seconds", "Each request's mean."
        )
        finished = Counter(
            "vllm:request_success",
            "Requests answered in full.",
            [*MODEL_LABELS, "finished_reason"],
            registry=self.registry,
        )
        self._finished = {reason: finished.labels(model, reason) for reason in ("stop", "length")}
        self.registry.register(self)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(name, description, MODEL_LABELS, registry=self.registry).labels(self._model)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            name, description, MODEL_LABELS, registry=self.registry, buckets=LATENCY_BUCKETS_SECONDS
        ).labels(self._model)

    def add_refusal_counter(self, refusals: RefusalCounter) -> None:
        self.refusals = refusals
        self.registry.register(refusals)

    def record_model_name(self, name: str, arrived: float) -> None:
        """Call it only for a served name, so that clients cannot grow the table."""
        self._requests_by_name[name] += 1
        self._last_request_by_name[name] = arrived

    @property
    def engine_has_work(self) -> bool:
        return self._busy_since is not None

    def record_submission(self) -> None:
        self._busy_since = self._busy_since or time.monotonic()

    def record_step(self, engine: EngineStats | None, now: float, busy: bool) -> None:
        """Only output from the engine ends a wait, or clients that gave up on a hung engine would make it look idle."""
        engine = engine or self._stats.engine
        self._stats.engine = engine
        self._busy_since = now if busy or engine.running or engine.waiting else None

    def record_output(
        self, completion: CompletionState, output: RequestOutput, num_kept: int, gap_seconds: float | None
    ) -> None:
        """Times tokens as the engine delivers them, so that a client that reads slowly cannot breach an SLO.

        `num_kept` leaves out tokens after a stop string. `gap_seconds` is the time since the completion's previous
        output, and is None for its first.
        """
        elapsed = completion.last_delivery - completion.arrived
        if gap_seconds is None:
            self._queue_time.observe(completion.queue_seconds)
            self._prompt_tokens.inc(len(completion.engine_request.prompt))
            if not completion.is_continued:
                self._time_to_first_token.observe(elapsed)
                self._stats.time_to_first_token.observe(elapsed)
        elif num_kept:
            self._stats.time_per_token.observe(gap_seconds / len(output.tokens), num_kept)
        self._generated_tokens.inc(num_kept)
        if completion.finish_reason:
            self._stats.succeeded += 1
            self._finished["length" if completion.finish_reason == "length" else "stop"].inc()
            if not completion.is_continued:
                self._latency.observe(elapsed)
                self._stats.request_latency.observe(elapsed)
            if completion.seconds_per_token is not None:
                self._mean_time_per_token.observe(completion.seconds_per_token)

    def record_slo_refusal(self, limit_seconds: float) -> None:
        """The request counts as just over the limit, or a slow revision could meet its SLO by refusing its traffic."""
        self.shed.inc()
        self._stats.time_to_first_token.observe(upper_bound(bucket_of(limit_seconds) + 2))

    def record_failure(self) -> None:
        self._stats.failed += 1

    @property
    def engine_stats(self) -> EngineStats:
        return self._stats.engine

    def stats(self) -> PodStats:
        return replace(self._snapshot(), refusals=self.refusals.stats() if self.refusals else None)

    def _snapshot(self) -> PodStats:
        now = time.monotonic()
        names = {
            name: NameUse(count, now - self._last_request_by_name[name])
            for name, count in self._requests_by_name.items()
        }
        return replace(self._stats, longest_wait=now - (self._busy_since or now), requests_by_name=names)

    def collect(self) -> Iterator[Metric]:
        """Prometheus's client calls this at each scrape."""
        stats = self._snapshot()
        gauges = _gauges(stats)
        counters = _counters(stats)
        if stats.engine.pool:
            gauges += _pool_gauges(stats.engine.pool)
            counters += _pool_counters(stats.engine.pool)
        if stats.engine.learning:
            gauges += _learning_gauges(stats.engine.learning)
            counters += _learning_counters(stats.engine.learning)
        for family_type, readings in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, description, value in readings:
                family = family_type(name, description, labels=MODEL_LABELS)
                family.add_metric([self._model], value)
                yield family

        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens by depth.",
            labels=[*MODEL_LABELS, "position"],
        )
        for position, count in enumerate(stats.engine.accepted_by_depth):
            by_position.add_metric([self._model, str(position)], count)
        yield by_position
        yield self._time_per_token()

    def _time_per_token(self) -> Metric:
        fine = self._stats.time_per_token
        buckets: list[tuple[str, float]] = [
            (f"{upper_bound(bound):.4g}", sum(count for bucket, count in fine.counts.items() if bucket <= bound))
            for bound in TOKEN_BUCKETS
        ]
        family = HistogramMetricFamily(
            "specfleet_time_per_token_seconds",
            "The gap between deliveries, shared among their tokens.",
            labels=MODEL_LABELS,
        )
        family.add_metric([self._model], [*buckets, ("+Inf", sum(fine.counts.values()))], fine.seconds)
        return family


def _gauges(stats: PodStats) -> list[MetricReading]:
    engine = stats.engine
    return [
        ("vllm:num_requests_running", "Requests in the batch.", engine.running),
        ("vllm:num_requests_waiting", "Requests in the engine's queue.", engine.waiting),
        ("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", engine.kv_usage),
        ("specfleet_k", "The ceiling on draft depth in force.", engine.k),
        ("specfleet_break_even_acceptance", "The acceptance under which drafting costs time.", engine.break_even),
        ("specfleet_kv_cache_tokens", "Tokens that the KV cache can hold.", stats.info.kv_tokens),
        ("specfleet_longest_wait_seconds", "How long the engine has had work and ended no step.", stats.longest_wait),
    ]


def _learning_gauges(learning: LearningStats) -> list[MetricReading]:
    return [
        ("specfleet_learned_drafter", "1 while a learned drafter is in use.", bool(learning.drafter)),
        ("specfleet_learning_reservoir_bytes", "The memory of the sample to learn from.", learning.reservoir_bytes),
    ]


def _learning_counters(learning: LearningStats) -> list[MetricReading]:
    return [
        ("specfleet_learning_train_seconds", "Time spent training a drafter.", learning.train_seconds),
        ("specfleet_learning_candidates", "Drafters scored beside the one in use.", learning.num_candidates),
        ("specfleet_learning_improvements", "Candidates that took over.", learning.num_improvements),
        ("specfleet_learning_reverts", "Those that gave way again.", learning.num_reverts),
    ]


def _pool_gauges(pool: PoolStats) -> list[MetricReading]:
    return [
        ("specfleet_pool_connected", "Pods of the draft pool that are connected.", pool.connected),
        (
            "specfleet_pool_refused",
            "1 while a pod of the pool refuses this model; the log says why.",
            bool(pool.refusal),
        ),
    ]


def _pool_counters(pool: PoolStats) -> list[MetricReading]:
    return [
        ("specfleet_pool_drafts_asked", "Steps of a request that could have verified a draft.", pool.asked),
        ("specfleet_pool_drafts_in_time", "Those for which the pool's draft was there.", pool.in_time),
        ("specfleet_pool_drafts_right", "The pool's drafts whose first token was right.", pool.right),
    ]


def _counters(stats: PodStats) -> list[MetricReading]:
    engine = stats.engine
    return [
        ("vllm:num_preemptions", "Requests put back in the queue for lack of pages.", engine.preemptions),
        ("specfleet_swaps", "Preemptions that kept the request's pages on the host.", engine.swaps),
        ("vllm:prefix_cache_queries", "Prompt tokens looked for in the cache.", engine.prefix_queries),
        ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", engine.prefix_hits),
        ("vllm:spec_decode_num_drafts", "Draft trees verified.", engine.drafts),
        ("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.", engine.draft_tokens),
        ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", sum(engine.accepted_by_depth)),
        ("specfleet_probes", "Sampled drafts scored, whatever K is.", engine.probes.count),
        ("specfleet_probes_matched", "Sampled drafts whose first token was right.", engine.probes.matched),
        ("specfleet_decode_seconds", "Time in steps that decoded, with drafting.", engine.decode_times.seconds),
        ("specfleet_decode_plain_seconds", "What their tokens would take at K = 0.", engine.decode_times.plain_seconds),
        ("specfleet_requests_failed", "Requests that failed through the server's own fault.", stats.failed),
    ]
