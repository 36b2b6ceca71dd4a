"""How often the SLO breach test fires on lognormal latency that drifts."""

import argparse
import math
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.stats import norm

from harness.report import conclude
from specfleet_api.resource import SloSpec
from specfleet_api.stats import EngineInfo, EngineStats, Latencies, PodStats
from specfleet_operator.decide.analysis.objectives import check_objective, slo_objectives
from specfleet_operator.decide.analysis.sequential import RECENT_SECONDS
from specfleet_operator.series import StatsSeries

LIMIT_SECONDS = 0.12
SAMPLES_PER_SECOND = 2
STEPS_SECONDS = 180  # three steps of a minute
WATCH_SECONDS = 3600
SLO = {"timePerToken": {"percentile": 99, "limit": f"{LIMIT_SECONDS}s"}}
(OBJECTIVE,) = slo_objectives(SloSpec.model_validate(SLO))
INFO = EngineInfo("cpu", "fp8", "fp8", 1, 1, 1, {})
ENGINE = EngineStats()


class LatencyCase(NamedTuple):
    num_runs: int
    p99: float  # relative to the limit
    sigma: float = 0.3  # of the latency's logarithm
    correlation_seconds: float = 5


HEALTHY = LatencyCase(20000, p99=0.6)
MARGINAL = LatencyCase(2000, p99=1.5)
SWEEP = (
    LatencyCase(1000, p99=0.5),
    HEALTHY,
    LatencyCase(1000, p99=0.6, sigma=0.2),
    LatencyCase(200, p99=0.6, sigma=0.5),
    LatencyCase(1000, p99=0.6, correlation_seconds=1),
    LatencyCase(1000, p99=0.6, correlation_seconds=20),
    LatencyCase(200, p99=0.7),
    LatencyCase(200, p99=0.8),
    LatencyCase(100, p99=1.0),
    LatencyCase(100, p99=1.25),
    MARGINAL,
    LatencyCase(200, p99=1.5, sigma=0.2),
    LatencyCase(200, p99=1.5, sigma=0.5),
    LatencyCase(200, p99=1.5, correlation_seconds=1),
    LatencyCase(200, p99=1.5, correlation_seconds=20),
    LatencyCase(500, p99=3.0),
)


def sample_drift(rng: np.random.Generator, num_samples: int, correlation_seconds: float) -> np.ndarray:
    """A stationary AR(1) process whose samples are standard normal."""
    rho = math.exp(-1 / (SAMPLES_PER_SECOND * correlation_seconds))
    shocks = rng.standard_normal(num_samples)
    shocks[1:] *= math.sqrt(1 - rho**2)
    return np.asarray(lfilter([1], [1, -rho], shocks))


def sample_latencies(rng: np.random.Generator, case: LatencyCase, seconds: int) -> np.ndarray:
    """Their logarithm drifts, and is shifted so that the latencies have the case's P99."""
    standard_normal = sample_drift(rng, seconds * SAMPLES_PER_SECOND, case.correlation_seconds)
    return LIMIT_SECONDS * case.p99 * np.exp(case.sigma * (standard_normal - norm.ppf(0.99)))


def seconds_to_breach(latencies: np.ndarray) -> float | None:
    """Each latency is one reading of a pod.

    Only a latency over the limit can trip the test, so it is run only at those. Readings too old to count are skipped.
    """
    series = StatsSeries()
    histogram = Latencies()
    num_read = 0
    for slow_index in np.flatnonzero(latencies > LIMIT_SECONDS).tolist():
        first_recent = slow_index - int(RECENT_SECONDS * SAMPLES_PER_SECOND)
        if first_recent > num_read:
            series = StatsSeries()
            num_read = first_recent
        for index in range(num_read, slow_index + 1):
            histogram = Latencies(dict(histogram.counts))
            histogram.observe(latencies[index])
            series = series.after_reading(PodStats("boot", INFO, ENGINE, histogram), (index + 1) / SAMPLES_PER_SECOND)
        num_read = slow_index + 1

        now = num_read / SAMPLES_PER_SECOND
        violation = check_objective(OBJECTIVE, [series], 0, now)
        if violation and violation.evidence.is_breach:
            return now
    return None


def breach_times(case: LatencyCase, seconds: int, seed: int = 0) -> list[float]:
    """When each run was found in breach, for those that were."""
    rng = np.random.default_rng(seed)
    times = [seconds_to_breach(sample_latencies(rng, case, seconds)) for _ in range(case.num_runs)]
    return [time for time in times if time is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the test's constants were chosen on seed 0")
    seed = parser.parse_args().seed

    print("| P99 / limit | Sigma | Correlation | Runs | Within the steps | With the watch window | Median time |")
    print("|---|---|---|---|---|---|---|")
    # The shares of each case's runs that were found in breach.
    in_steps = {}
    ever = {}
    for case in SWEEP:
        times = breach_times(case, STEPS_SECONDS + WATCH_SECONDS, seed)
        in_steps[case] = sum(time <= STEPS_SECONDS for time in times) / case.num_runs
        ever[case] = len(times) / case.num_runs
        median = f"{np.median(times):.1f} s" if ever[case] > 0.5 else ""
        print(
            f"| {case.p99} | {case.sigma} | {case.correlation_seconds} s | {case.num_runs} "
            f"| {in_steps[case]:.2%} | {ever[case]:.2%} | {median} |",
            flush=True,
        )

    conclude(
        ever[HEALTHY] < 0.001 and ever[MARGINAL] > 0.99,
        f"{1000 * ever[HEALTHY]:.2f} healthy rollouts in 1,000 rolled back; {ever[MARGINAL]:.1%} caught at 1.5x the "
        f"limit ({in_steps[MARGINAL]:.1%} before promotion); seed {seed}",
    )


if __name__ == "__main__":
    main()
