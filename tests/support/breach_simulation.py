"""How often the breach test fires on lognormal latency that drifts. Run this file for the sweep in the docs."""

import math

import numpy as np
from scipy.signal import lfilter
from scipy.stats import norm

from specfleet_api.resource import Slo
from specfleet_api.stats import EngineInfo, EngineStats, Latencies, PodStats
from specfleet_operator.decide.objectives import assess, stated
from specfleet_operator.decide.sequential import RECENT
from specfleet_operator.series import Series

LIMIT = 0.12
RATE = 2  # samples a second
STEPS = 180  # seconds: the default three steps of a minute
WATCH = 3600
(OBJECTIVE,) = stated(Slo.model_validate({"timePerToken": {"percentile": 99, "limit": f"{LIMIT}s"}}))
INFO, ENGINE = EngineInfo("cpu", "fp8", "fp8", 1, 1, 1, {}), EngineStats()


def latencies(random, seconds, p99, sigma, correlation):
    rho = math.exp(-1 / (RATE * correlation))
    shocks = random.standard_normal(seconds * RATE)
    shocks[1:] *= math.sqrt(1 - rho**2)
    return LIMIT * p99 * np.exp(sigma * (lfilter([1], [1, -rho], shocks) - norm.ppf(0.99)))


def first_breach(samples):
    """In seconds, or None. Each sample is one reading of a pod.

    Only a sample over the limit can tip the test, so it is asked at those, and long clean stretches are skipped.
    """
    series, seen, position = Series(), Latencies(), 0
    for end in np.flatnonzero(samples > LIMIT):
        if (resume := end - int(RECENT * RATE)) > position:
            series, position = Series(), resume
        for index in range(position, end + 1):
            seen = Latencies(dict(seen.counts))
            seen.observe(samples[index])
            series = series.after_reading(PodStats("boot", INFO, ENGINE, seen), (index + 1) / RATE)
        position = end + 1
        verdict = assess(OBJECTIVE, [series], 0, position / RATE)
        if verdict and verdict.finding.breached:
            return position / RATE
    return None


def simulate(runs, seconds, p99, sigma=0.3, correlation=5.0):
    """When each run was found in breach, for those that were. `p99` is relative to the limit."""
    random = np.random.default_rng(0)
    found = (first_breach(latencies(random, seconds, p99, sigma, correlation)) for _ in range(runs))
    return [time for time in found if time is not None]


if __name__ == "__main__":
    print("| P99 / limit | Sigma | Correlation | Runs | Within the steps | With the watch window | Median time |")
    print("|---|---|---|---|---|---|---|")
    for runs, *case in (
        (10000, 0.6, 0.3, 5),
        (200, 0.6, 0.5, 5),
        (1000, 0.6, 0.3, 20),
        (200, 0.8, 0.3, 5),
        (100, 1.0, 0.3, 5),
        (500, 1.5, 0.3, 5),
        (200, 1.5, 0.5, 5),
        (200, 1.5, 0.3, 20),
        (500, 3.0, 0.3, 5),
    ):
        times = simulate(runs, STEPS + WATCH, *case)
        shares = f"{sum(time <= STEPS for time in times) / runs:.2%} | {len(times) / runs:.2%}"
        median = f"{np.median(times):.1f} s" if len(times) > runs / 2 else ""
        print(f"| {case[0]} | {case[1]} | {case[2]} s | {runs} | {shares} | {median} |", flush=True)
