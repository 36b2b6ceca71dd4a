"""The breach test, on tables and in a seeded simulation."""

import statistics

import pytest

from operator_bench.mirror_simulation import PairCase, median_seconds, rollbacks
from operator_bench.simulation import STEPS_SECONDS, WATCH_SECONDS, LatencyCase, breach_times
from specfleet_operator.decide.analysis.sequential import SampleCounts, sequential_test


def readings(*stretches):
    """Each stretch is (seconds, samples in each half second, those over, those far over)."""
    rows = [counts for seconds, *counts in stretches for _ in range(round(2 * seconds))]
    return [SampleCounts(i / 2, (i + 1) / 2, 0.5, *counts) for i, counts in enumerate(rows)]


@pytest.mark.parametrize(
    ("tallies", "breached"),
    [
        pytest.param(readings((60, 0, 0, 0)), False, id="no traffic"),
        pytest.param(readings((600, 200, 1, 1)), False, id="half the allowed share, for long"),
        pytest.param(readings((3, 5, 5, 5)), True, id="gross, for three seconds"),
        pytest.param(readings((3, 5, 5, 0)), False, id="just over, for three seconds"),
        pytest.param(readings((8, 5, 5, 0)), True, id="just over, for eight seconds"),
        pytest.param(readings((15, 100, 4, 0)), False, id="four times the share, briefly"),
        pytest.param(readings((45, 100, 4, 0)), True, id="four times the share, for long"),
        pytest.param(readings((20, 0, 0, 0), (0.5, 900, 900, 900)), False, id="one stall that hits everyone"),
        pytest.param(readings((50, 200, 0, 0), (5, 1, 1, 1)), False, id="a long prefill among many fast tokens"),
        pytest.param(readings(*[(20, 0, 0, 0), (0.5, 1, 1, 1)] * 3), True, id="three rare requests, all slow"),
        pytest.param(readings((10, 5, 5, 5), (70, 0, 0, 0)), False, id="long ago"),
    ],
)
def test_what_counts_as_a_breach_of_a_p99(tallies, breached):
    assert sequential_test(tallies, 0.01, tallies[-1].end).is_breach == breached


def test_under_one_healthy_rollout_in_a_thousand_is_rolled_back_even_with_its_watch_window():
    assert len(breach_times(LatencyCase(2000, p99=0.6), STEPS_SECONDS + WATCH_SECONDS)) < 2


def test_over_99_percent_of_revisions_at_one_and_a_half_times_the_limit_are_caught():
    assert len(breach_times(LatencyCase(200, p99=1.5), STEPS_SECONDS + WATCH_SECONDS)) > 198


def test_a_revision_at_three_times_the_limit_is_caught_in_seconds():
    times = breach_times(LatencyCase(100, p99=3), STEPS_SECONDS)
    assert len(times) == 100
    assert statistics.median(times) <= 4


def test_pairs_catch_one_and_a_half_times_the_limit_within_15_seconds_and_before_any_user():
    case = PairCase(20, p99=1.5)
    results = rollbacks(case)
    assert sum(result.met_no_user for result in results) == 20 and median_seconds(case, results) <= 15


def test_a_step_of_0_spares_the_healthy_revisions_near_their_limit_that_are_rolled_back_without_it():
    assert len(rollbacks(PairCase(100, p99=0.8, is_mirrored=False))) >= 2
    assert rollbacks(PairCase(100, p99=0.8)) == []
