"""The sequential test of whether more samples are over a limit than is allowed.

It is a CUSUM of the log-likelihood ratio. It runs against a mild, a clear and a gross alternative at once, so the worse
a breach is, the sooner it is decided.

Samples that are close in time are correlated, so evidence is weighted by time: however many samples fall within
CORRELATION_SECONDS, together they weigh as one. That would waste heavy traffic, where a small excess shows in every
interval. So a fourth CUSUM is a sign test, which asks only whether nearly all intervals are over.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

ODDS_RATIOS = (2.5, 8.0, 40.0)  # The three alternatives, as multiples of the allowed odds.
SIGN_TEST_ODDS_RATIO = 9.0  # The odds that an interval is over, against even odds at the limit.
CORRELATION_SECONDS = 2.5
FAR_OVER_RATIO = 1.25  # A sample this many times the limit weighs double.
BREACH_SCORE = 7.0
SUSPECT_SCORE = 2.0
MAX_EXCESS_SCORE = 7.0  # The score stops this far above a breach, so that it falls soon after a long one has ended.
MIN_INCIDENTS = 3  # One stall is one incident, however long it lasts and however many requests it hits.
RECENT_SECONDS = 60.0


@dataclass(frozen=True)
class SampleCounts:
    """The samples of one interval."""

    start: float
    end: float
    busy_seconds: float
    num_samples: int
    num_over: int
    num_far_over: int = 0


@dataclass(frozen=True)
class BreachEvidence:
    is_breach: bool = False
    is_suspect: bool = False  # This is also true of a breach.
    onset: float = 0.0
    # These count from the onset.
    num_samples: int = 0
    num_over: int = 0
    num_far_over: int = 0


def log_likelihood_ratios(share: float, odds_ratio: float) -> tuple[float, float]:
    """The evidence of one hit and of one miss that the odds of a hit are `odds_ratio` times those of `share`."""
    miss = -math.log(1 - share + odds_ratio * share)
    return math.log(odds_ratio) + miss, miss


def _cusum(
    intervals: Sequence[SampleCounts],
    allowed_share: float,
    odds_ratio: float,
    correlation_seconds: float,
    max_score: float,
) -> tuple[float, int]:
    """Returns the score, and the index of the interval in which it last left zero."""
    evidence_if_over, evidence_if_within = log_likelihood_ratios(allowed_share, odds_ratio)
    score = 0.0
    onset_index = 0
    previous_end = intervals[0].start
    for index, interval in enumerate(intervals):
        if score == 0:
            onset_index = index

        # A quiet spell before an interval makes it more nearly independent, up to the weight of one whole sample.
        seconds = max(interval.busy_seconds, min(interval.end - previous_end, correlation_seconds))
        weight = min(interval.num_samples, seconds / correlation_seconds)
        num_within = interval.num_samples - interval.num_over
        evidence = (interval.num_over + interval.num_far_over) * evidence_if_over + num_within * evidence_if_within
        score = min(max(score + weight * evidence / interval.num_samples, 0.0), max_score)
        previous_end = interval.end
    return score, onset_index


def _as_sign(interval: SampleCounts, allowed_share: float) -> SampleCounts:
    """For the sign test, either all of an interval's samples count as over or none does."""
    is_over = interval.num_over > allowed_share * interval.num_samples
    num_over = interval.num_samples if is_over else 0
    return SampleCounts(interval.start, interval.end, interval.busy_seconds, interval.num_samples, num_over)


def sequential_test(
    intervals: Sequence[SampleCounts],
    allowed_share: float,
    now: float,
    correlation_seconds: float = CORRELATION_SECONDS,
    breach_score: float = BREACH_SCORE,
) -> BreachEvidence:
    intervals = [interval for interval in intervals if interval.num_samples]

    # Weighting by time favours slow stretches, which hold few samples. So the unweighted share must be over too.
    recent = [interval for interval in intervals if interval.end > now - RECENT_SECONDS]
    num_recent = sum(interval.num_samples for interval in recent)
    if sum(interval.num_over for interval in recent) <= allowed_share * num_recent:
        return BreachEvidence()

    signs = [_as_sign(interval, allowed_share) for interval in intervals]
    max_score = breach_score + MAX_EXCESS_SCORE
    scores = [_cusum(signs, 0.5, SIGN_TEST_ODDS_RATIO, correlation_seconds, max_score)]
    scores += [_cusum(intervals, allowed_share, ratio, correlation_seconds, max_score) for ratio in ODDS_RATIOS]
    score, onset_index = max(scores)

    since_onset = intervals[onset_index:]
    num_incidents = sum(interval.num_over > 0 for interval in since_onset)
    return BreachEvidence(
        is_breach=score >= breach_score and num_incidents >= MIN_INCIDENTS,
        is_suspect=score >= SUSPECT_SCORE,
        onset=since_onset[0].start,
        num_samples=sum(interval.num_samples for interval in since_onset),
        num_over=sum(interval.num_over for interval in since_onset),
        num_far_over=sum(interval.num_far_over for interval in since_onset),
    )
