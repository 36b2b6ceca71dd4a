"""Chooses one revision's K from `allowedK`, and estimates its acceptance rate.

The evidence is the runtime's probes: drafts that it makes at sampled positions, whatever K is, and then scores against
the tokens that follow. They give the acceptance rate, and the time per token that each K would have had. They have
nothing to do with `rollout.probes`, which are synthetic requests.

    Acceptance                           K
    at least `minAcceptance`             the highest allowed
    below that, but above break-even     1
    below break-even                     0

Whatever the acceptance, K is not lowered if the deeper drafts still save time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from specfleet_api.resource import SpeculationSpec
from specfleet_api.stats import Probes
from specfleet_operator.series import StatsSeries, sum_probes

# Short windows catch a collapse quickly. Long ones decide a close call, or gather enough probes from light traffic.
WINDOW_SECONDS = (6, 12, 24, 48, 96, 192, 384, 768)
MIN_PROBES = 30

# The confidence that a change of K needs, in standard errors.
Z_TO_LOWER = 2.0
Z_TO_RAISE = 2.5
RAISE_MARGIN = 0.05  # How far above a threshold acceptance must be for K to go back up.
MIN_SAVING = 0.02  # The share of decode time that deeper drafts must save to be worth keeping.
SAVING_NOISE = 0.8  # About 2.5 standard deviations of one probe's saving.

# The acceptance rate in status follows only changes of more than this many standard errors, plus this tolerance.
Z_FOR_STATUS = 4.0
STATUS_TOLERANCE = 0.02
# An estimate from fewer probes than this is replaced as soon as there is one from this many times as many.
PRECISE_NUM_PROBES = 1000
REFINEMENT_FACTOR = 4


@dataclass(frozen=True)
class KChange:
    k: int
    explanation: str


@dataclass(frozen=True)
class AcceptanceEstimate:
    rate: float
    num_probes: int


def highest_allowed_k(speculation: SpeculationSpec, limit: int | None = None) -> int:
    """If every allowed K is above the limit, this is the lowest of them."""
    candidates = [k for k in speculation.allowed_k if limit is None or k <= limit]
    return max(candidates, default=min(speculation.allowed_k))


def probe_windows(all_series: list[StatsSeries], since: float, now: float) -> Iterator[Probes]:
    """The probes of ever longer windows that end now. None reaches back past `since`, or has too few probes."""
    if now - since < WINDOW_SECONDS[0]:
        return
    intervals = [interval for series in all_series for interval in series.traffic_since(since)]
    intervals.sort(key=lambda interval: interval.start)

    window = Probes()
    for seconds in WINDOW_SECONDS:
        added = []
        while intervals and intervals[-1].start >= now - seconds:
            added.append(intervals.pop().probes)
        if added:
            window = sum_probes([window, *added])
            if window.count >= MIN_PROBES:
                yield window


def wilson_bound(window: Probes, z: float) -> float:
    """One end of the Wilson score interval of the acceptance rate: the upper one if z is positive."""
    n = window.count
    p = min(window.matched / n, 1)
    half_width = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    return (p + z * z / (2 * n) + half_width) / (1 + z * z / n)


def relative_time_per_token(window: Probes, k: int) -> float:
    """The time per token at this K, where 1 is no speculation. A depth with no probes counts as the last with some."""
    for depth in reversed(range(min(k + 1, len(window.tokens)))):
        if window.tokens[depth] > 0 and window.cost[depth] > 0:
            return window.cost[depth] / window.tokens[depth]
    return 1.0


def _saving_above(window: Probes, k: int, allowed_k: list[int]) -> float:
    """The share of decode time that the best K above this one would save."""
    best_time = min(relative_time_per_token(window, higher_k) for higher_k in allowed_k if higher_k >= k)
    return 1 - best_time / relative_time_per_token(window, k)


def _k_for(
    window: Probes, speculation: SpeculationSpec, *, break_even: float, acceptance: float, min_saving: float
) -> int:
    if acceptance < break_even:
        k_by_acceptance = highest_allowed_k(speculation, limit=0)
    elif acceptance < speculation.min_acceptance:
        k_by_acceptance = highest_allowed_k(speculation, limit=1)
    else:
        k_by_acceptance = highest_allowed_k(speculation)

    # A fleet's average hides the requests that speculate well, so depth that saves time stays whatever the average is.
    allowed_k = sorted(speculation.allowed_k)
    return next(k for k in allowed_k if k >= k_by_acceptance and _saving_above(window, k, allowed_k) <= min_saving)


def _explain(window: Probes, speculation: SpeculationSpec, break_even: float, old_k: int, new_k: int) -> str:
    evidence = (
        f"draft acceptance is {window.matched / window.count:.0%} in {window.count} sampled drafts "
        f"(minAcceptance is {speculation.min_acceptance:.0%}, and below {break_even:.0%} drafting slows decoding)"
    )
    lower_k = min(old_k, new_k)
    saving = _saving_above(window, lower_k, speculation.allowed_k)
    drafting = "Speculation" if lower_k == 0 else f"A K above {lower_k}"
    is_measurable = round(saving, 3) > 0

    if new_k > old_k:
        effect = f" {drafting} should cut the time per token by {saving:.1%}." if is_measurable else ""
    elif is_measurable:
        effect = f" {drafting} cuts the time per token by only {saving:.1%} on this traffic."
    else:
        effect = f" {drafting} does not make this traffic any faster."
    advice = " speculation.learning may win the speed back." if new_k < old_k and not speculation.learning else ""
    return f"{evidence}.{effect} Outputs are the same at every K.{advice}"


def next_k(
    k: int, all_series: list[StatsSeries], speculation: SpeculationSpec, changed_at: float, now: float
) -> KChange | None:
    """Changes K only if even the confidence bound that least favours the change calls for it.

    K then goes as high as the evidence allows. Pods weigh the cost of each draft themselves, so a K that is too high
    loses less than one that is too low.
    """
    if k not in speculation.allowed_k:
        return KChange(highest_allowed_k(speculation, k), f"allowedK is {speculation.allowed_k}, which excludes {k}")

    break_evens = [series.latest.engine.break_even for series in all_series if series.latest]
    break_even = sum(break_evens) / max(len(break_evens), 1)
    for window in probe_windows(all_series, changed_at, now):
        # The most hopeful reading of the window gives `max_k`, and the least hopeful `min_k`. A K between them stays.
        max_k = _k_for(
            window,
            speculation,
            break_even=break_even,
            acceptance=wilson_bound(window, Z_TO_LOWER),
            min_saving=MIN_SAVING,
        )
        min_k = _k_for(
            window,
            speculation,
            break_even=break_even,
            acceptance=wilson_bound(window, -Z_TO_RAISE) - RAISE_MARGIN,
            min_saving=MIN_SAVING + SAVING_NOISE / math.sqrt(window.count),
        )
        if not min_k <= k <= max_k:
            return KChange(max_k, _explain(window, speculation, break_even, old_k=k, new_k=max_k))
        if min_k == max_k:
            break  # The recent past is conclusive, and a longer window would only add stale traffic.
    return None


def estimate_acceptance(
    reported: AcceptanceEstimate | None, all_series: list[StatsSeries], now: float
) -> AcceptanceEstimate | None:
    """The acceptance rate for status, from the longest window that agrees with all the shorter ones.

    Every change of it is a write to the API server. So a rough estimate is refined a few times, and then `reported` is
    kept for as long as it is within the noise.
    """
    lower_bound = 0.0
    upper_bound = 1.0
    estimate = None
    for window in probe_windows(all_series, 0.0, now):
        rate = window.matched / window.count
        if estimate and not lower_bound - STATUS_TOLERANCE <= rate <= upper_bound + STATUS_TOLERANCE:
            break
        lower_bound = max(lower_bound, wilson_bound(window, -Z_FOR_STATUS))
        upper_bound = min(upper_bound, wilson_bound(window, Z_FOR_STATUS))
        estimate = AcceptanceEstimate(round(rate, 2), window.count)
    if estimate is None or reported is None:
        return estimate or reported

    # The second term is at least two standard errors of the reported rate.
    margin = STATUS_TOLERANCE + 1 / math.sqrt(reported.num_probes)
    is_within_noise = lower_bound - margin <= reported.rate <= upper_bound + margin
    can_be_refined = (
        reported.num_probes < PRECISE_NUM_PROBES and estimate.num_probes >= REFINEMENT_FACTOR * reported.num_probes
    )
    return reported if is_within_noise and not can_be_refined else estimate
