import math
import random

import numpy as np
import pytest

from specfleet_runtime.spec_decode.learning.pacing import Pacer

SLICE_SECONDS = 0.05


def busy_engine(prefill_share, has_queue=False, time_per_token=math.inf):
    """Returns the steps' times, and the gaps between their tokens once the slices are added."""
    rng = random.Random(0)
    steps = []
    while len(steps) < 20_000:
        num_steps, seconds = (3, 0.09) if rng.random() < prefill_share / 3 else (1, 0.02)
        steps += [seconds * rng.uniform(0.9, 1.1) for _ in range(num_steps)]

    pacer = Pacer()
    gaps = []
    for seconds in steps:
        has_slice = pacer.allows_slice(has_queue, time_per_token)
        if has_slice:
            pacer.record_slice(SLICE_SECONDS)
        pacer.record_step(seconds)
        gaps.append(seconds + has_slice * SLICE_SECONDS)
    return np.array(steps), np.array(gaps)


@pytest.mark.parametrize("prefill_share", [0, 0.02, 0.05, 0.1, 0.3])
def test_slices_go_on_under_any_load_and_move_neither_the_p99_nor_the_mean_much(prefill_share):
    steps, gaps = busy_engine(prefill_share)
    assert np.quantile(gaps, 0.99) <= 1.05 * np.quantile(steps, 0.99)
    assert steps.sum() < gaps.sum() <= 1.05 * steps.sum()


def test_slices_hide_among_the_long_gaps_that_prefills_make():
    steps, gaps = busy_engine(prefill_share=0.1)
    assert gaps.sum() > 1.04 * steps.sum()


@pytest.mark.parametrize("pressure", [{"has_queue": True}, {"time_per_token": 0.05}])
def test_a_queue_or_a_tight_slo_leaves_one_slice_in_400_steps(pressure):
    steps, gaps = busy_engine(prefill_share=0.1, **pressure)
    assert (gaps > steps).mean() == pytest.approx(1 / 400, rel=0.05)
