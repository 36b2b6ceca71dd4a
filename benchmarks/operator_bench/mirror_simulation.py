"""How soon a slow revision is rolled back, and how often a healthy one, in whole rollouts that begin with a step of 0.

The latencies are those of `simulation`, for two pods. They go through the operator's whole analysis, blame included.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest, norm

from harness.report import conclude
from operator_bench.simulation import (
    INFO,
    LIMIT_SECONDS,
    OBJECTIVE,
    SAMPLES_PER_SECOND,
    SLO,
    STEPS_SECONDS,
    WATCH_SECONDS,
    sample_drift,
)
from specfleet_api.mirror import MirrorStats
from specfleet_api.resource import Spec
from specfleet_api.stats import BUCKETS_PER_DOUBLING, EngineStats, Latencies, PodStats, StepTime, bucket_of
from specfleet_api.status import MirroredAnswers, RolloutProgress, Status
from specfleet_operator.decide.analysis import sequential
from specfleet_operator.decide.analysis.canary import analyze
from specfleet_operator.decide.analysis.objectives import BREACH_SCORE_BESIDE_PAIRS
from specfleet_operator.decide.analysis.result import AnalysisContext, AnalysisVerdict
from specfleet_operator.decide.analysis.step_times import MAX_NOISE_SLOWDOWN
from specfleet_operator.mirror_series import MirrorSeries
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import ObservedGateway, Replica, Snapshot

MIRROR_SECONDS = 60
STABLE_HISTORY_SECONDS = 600  # The stable pod has served for this long before the rollout.
SIGMA = 0.3
BUCKET_RATIO = 2 ** (1 / BUCKETS_PER_DOUBLING)  # The operator sees a latency only to within this.
Z_OF_P99 = norm.ppf(0.99)
RECENT_SAMPLES = int(sequential.RECENT_SECONDS * SAMPLES_PER_SECOND)

SPEC = Spec.model_validate({"model": {"name": "model"}, "slo": SLO, "gateway": {"redaction": "None"}})
GATEWAY = ObservedGateway(mirror=MirrorSeries().after_reading([MirrorStats("canary", "run", started=1)], now=0))


class PairCase(NamedTuple):
    num_runs: int
    p99: float  # The canary's, relative to the limit.
    stable_p99: float = 0.8
    shared: float = 0.9  # The share of the drift's variance that comes from the requests, and so is both pods'.
    pod_spread: float = 0.03  # The standard deviation of the logarithm of a pod's own lasting speed.
    correlation_seconds: float = 5
    is_mirrored: bool = True
    slow_from: float = 0  # The canary is like stable until this many seconds into the rollout.


HEALTHY = PairCase(10000, p99=0.8)
REGRESSED = PairCase(300, p99=1.5)
SWEEP = (
    HEALTHY,
    PairCase(300, p99=0.8, is_mirrored=False),
    PairCase(2000, p99=0.8, shared=0.5),
    PairCase(1000, p99=0.8, shared=0),
    PairCase(2000, p99=0.8, pod_spread=0.08),
    PairCase(1000, p99=0.8, correlation_seconds=20),
    PairCase(300, p99=0.8, stable_p99=0.5),
    REGRESSED,
    PairCase(100, p99=1.5, is_mirrored=False),
    PairCase(50, p99=1.5, shared=0.5),
    PairCase(50, p99=1.5, shared=0),
    PairCase(50, p99=1.5, correlation_seconds=20),
    PairCase(50, p99=1.2),
    PairCase(50, p99=1.2, is_mirrored=False),
    PairCase(50, p99=3.0),
    PairCase(50, p99=1.5, slow_from=120),
    PairCase(50, p99=3.0, slow_from=120),
)


class Rollback(NamedTuple):
    seconds: float  # From the time that the canary became slow.
    met_no_user: bool


class Pod:
    """Each latency is one engine step, and one reading of the pod."""

    def __init__(self, revision: str, latencies: np.ndarray, num_before_rollout: int = 0) -> None:
        self._revision = revision
        self._latencies = latencies
        self._num_before_rollout = num_before_rollout
        self._num_read = 0
        self._counts: Counter[int] = Counter()
        self._series = StatsSeries()

    def read_until(self, index: int, since: int) -> Replica:
        """The indices count from the rollout's start. Samples before `since` reach only the pod's own counters."""
        first = self._num_before_rollout + max(since, 0)
        if first > self._num_read or self._series.latest is None:
            self._series = StatsSeries()
            self._read(first)
        while self._num_read <= self._num_before_rollout + index:
            self._read(self._num_read + 1)
        return Replica(self._revision, self._revision, ready=True, in_service=True, series=self._series)

    def _read(self, num_samples: int) -> None:
        self._counts.update(map(bucket_of, self._latencies[self._num_read : num_samples].tolist()))
        self._num_read = num_samples
        step_time = StepTime(num_samples, float(self._latencies[:num_samples].sum()))
        stats = PodStats("boot", INFO, EngineStats(step_times={"1/256": step_time}), Latencies(dict(self._counts)))
        now = (num_samples - self._num_before_rollout) / SAMPLES_PER_SECOND
        self._series = self._series.after_reading(stats, now)


class Rollout:
    def __init__(self, rng: np.random.Generator, case: PairCase) -> None:
        self._case = case
        self._mirror_samples = MIRROR_SECONDS * SAMPLES_PER_SECOND if case.is_mirrored else 0
        self._promoted_at = self._mirror_samples + STEPS_SECONDS * SAMPLES_PER_SECOND
        history = STABLE_HISTORY_SECONDS * SAMPLES_PER_SECOND
        num_samples = history + self._promoted_at + WATCH_SECONDS * SAMPLES_PER_SECOND
        shared_drift = sample_drift(rng, num_samples, case.correlation_seconds)

        def latencies_like_stable() -> np.ndarray:
            own_drift = sample_drift(rng, num_samples, case.correlation_seconds)
            drift = math.sqrt(case.shared) * shared_drift + math.sqrt(1 - case.shared) * own_drift
            log_speed = rng.normal(0, case.pod_spread)
            return LIMIT_SECONDS * case.stable_p99 * np.exp(SIGMA * (drift - Z_OF_P99) + log_speed)

        stable_latencies = latencies_like_stable()
        self._stable = Pod("stable", stable_latencies, history)
        self._stable_latencies = stable_latencies[history:]
        self._latencies = latencies_like_stable()[history:]
        self._latencies[int(case.slow_from * SAMPLES_PER_SECOND) :] *= case.p99 / case.stable_p99
        self._is_slow = self._latencies > LIMIT_SECONDS
        self._canary = Pod("canary", self._latencies)

    def run(self) -> Rollback | None:
        """The analysis is run only where it could find something, which makes thousands of rollouts affordable."""
        possible_breaches = dict(self._possible_breaches())
        index = 0
        if self._case.is_mirrored:
            last_index = self._mirror_samples - 1
            for index in sorted({*self._possible_paired_breaches(), *possible_breaches}):
                if index < last_index and self._analyze(index, since=0, is_mirrored=True) is AnalysisVerdict.BREACH:
                    return self._rollback(index, met_no_user=True)

            # A suspicion prolongs the step, as in the operator.
            index = last_index
            is_suspect = self._may_be_slower()[-1] or self._is_slow[: self._mirror_samples].any()
            while is_suspect:
                verdict = self._analyze(index, since=0, is_mirrored=True)
                if verdict is AnalysisVerdict.BREACH:
                    return self._rollback(index, met_no_user=True)
                is_suspect = verdict is not AnalysisVerdict.CLEAR
                index += 1

        for later_index, since in possible_breaches.items():
            if later_index >= index and self._analyze(later_index, since, is_mirrored=False) is AnalysisVerdict.BREACH:
                return self._rollback(later_index, met_no_user=False)
        return None

    def _rollback(self, index: int, met_no_user: bool) -> Rollback:
        return Rollback((index + 1) / SAMPLES_PER_SECOND - self._case.slow_from, met_no_user)

    def _may_be_slower(self) -> np.ndarray:
        """For each sample of the step's first minute, whether the mean ratio until then could be more than noise."""
        num_samples = self._mirror_samples
        log_ratios = np.log(self._latencies[:num_samples] / self._stable_latencies[:num_samples])
        mean_ratios = np.exp(np.cumsum(log_ratios) / np.arange(1, num_samples + 1))
        return np.asarray(mean_ratios * BUCKET_RATIO > MAX_NOISE_SLOWDOWN)

    def _possible_paired_breaches(self) -> list[int]:
        has_been_slow = np.cumsum(self._is_slow[: self._mirror_samples]) > 0
        return list(np.flatnonzero(has_been_slow & self._may_be_slower()).tolist())

    def _possible_breaches(self) -> Iterator[tuple[int, int]]:
        """Yields each slow sample that could complete a breach, with the first sample that counts towards it.

        As in `simulation`, a minute within the limit ends a spell. One too short to reach the score is left out.
        """
        most_evidence, _ = sequential.log_likelihood_ratios(OBJECTIVE.allowed_share, max(sequential.ODDS_RATIOS))
        most_per_sample = most_evidence / (SAMPLES_PER_SECOND * sequential.CORRELATION_SECONDS)
        breach_score = BREACH_SCORE_BESIDE_PAIRS if self._case.is_mirrored else sequential.BREACH_SCORE
        spell: list[int] = []
        max_score = 0.0
        for index in np.flatnonzero(self._is_slow).tolist():
            if spell and index - spell[-1] > RECENT_SAMPLES:
                spell = []
                max_score = 0.0
            spell.append(index)
            is_far_over = self._latencies[index] > sequential.FAR_OVER_RATIO * LIMIT_SECONDS
            max_score += 2 * most_per_sample if is_far_over else most_per_sample
            if max_score >= breach_score:
                yield index, spell[0] - RECENT_SAMPLES

    def _analyze(self, index: int, since: int, is_mirrored: bool) -> AnalysisVerdict:
        is_promoted = not is_mirrored and index >= self._promoted_at
        progress = RolloutProgress(
            revision="canary",
            phase="Watching" if is_promoted else "Analysing",
            step=0 if is_mirrored else 1,
            began_mirrored=self._case.is_mirrored,
            mirrored_answers=MirroredAnswers(compared=100, different=0) if self._case.is_mirrored else None,
            since=0,
            evidence_since=0,
            k=0,
        )
        last_stable_index = self._promoted_at if is_promoted else index  # It then has no more traffic.
        stable = self._stable.read_until(last_stable_index, min(since, last_stable_index))
        replicas = (stable, self._canary.read_until(index, since))
        snapshot = Snapshot(1, SPEC, "canary", Status(), replicas, gateway=GATEWAY)
        return analyze(AnalysisContext(snapshot, progress, "stable", (index + 1) / SAMPLES_PER_SECOND)).verdict


def rollbacks(case: PairCase, seed: int = 0) -> list[Rollback]:
    """Those of the case's runs that were rolled back."""
    rng = np.random.default_rng(seed)
    results = [Rollout(rng, case).run() for _ in range(case.num_runs)]
    return [result for result in results if result]


def median_seconds(case: PairCase, results: list[Rollback]) -> float:
    """A run that was never rolled back counts as infinitely long."""
    num_missed = case.num_runs - len(results)
    return float(np.median([result.seconds for result in results] + [math.inf] * num_missed))


def _row(case: PairCase, results: list[Rollback]) -> str:
    defaults = PairCase._field_defaults
    variations = [f"{name} {getattr(case, name)}" for name in defaults if getattr(case, name) != defaults[name]]
    at_step_0 = sum(result.met_no_user for result in results)
    median = median_seconds(case, results)
    time = f"{median:.1f} s" if math.isfinite(median) else ""
    return f"| {case.p99} | {', '.join(variations)} | {case.num_runs} | {at_step_0} | {len(results)} | {time} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the tests' constants were chosen on seed 0")
    seed = parser.parse_args().seed

    print("| P99 / limit | Variation | Runs | Rolled back at the step of 0 | Rolled back in all | Median time |")
    print("|---|---|---|---|---|---|")
    results = {}
    for case in SWEEP:
        results[case] = rollbacks(case, seed)
        print(_row(case, results[case]), flush=True)

    num_false = len(results[HEALTHY])
    upper_bound = binomtest(num_false, HEALTHY.num_runs, alternative="less").proportion_ci().high
    median = median_seconds(REGRESSED, results[REGRESSED])
    conclude(
        upper_bound < 0.001 and median <= 15,
        f"{num_false} of {HEALTHY.num_runs} healthy rollouts rolled back (under {1000 * upper_bound:.2f} in 1,000, "
        f"with 95% confidence); 1.5x the limit caught in {median:.1f} s at the median; seed {seed}",
    )


if __name__ == "__main__":
    main()
