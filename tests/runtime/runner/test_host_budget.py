"""The host's work in a step has to fit inside the GPU's. Time is too noisy to test, so this counts function calls."""

import sys
from unittest import mock

import pytest

import host_step
from specfleet_runtime.spec_decode import prober
from specfleet_runtime.spec_decode.drafters import tree_drafter

NUM_COUNTED_STEPS = 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return host_step.write_model(tmp_path_factory.mktemp("model"))


def count_calls(function):
    """Counts the calls of Python's functions and of built-in ones."""
    num_calls = 0

    def on_event(frame, event, argument):
        nonlocal num_calls
        num_calls += event in ("call", "c_call")

    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return num_calls


@pytest.mark.parametrize(("num_streams", "k", "max_calls_per_step"), [(256, 0, 29_000), (64, 3, 22_000)])
def test_a_step_stays_within_its_budget_of_calls(model, num_streams, k, max_calls_per_step):
    with mock.patch.object(prober, "MIN_MEAN_SPACING", 10**9):  # The spacing of probes follows from measured times.
        streams = host_step.Streams(model, num_streams, host_step.SEEDED, k)
        stats = streams.engine.stats()
        accepted_before = sum(stats.accepted_by_depth)
        num_calls = sum(count_calls(streams.step) for _ in range(NUM_COUNTED_STEPS))

    assert streams.engine.stats().running > 0.95 * num_streams
    assert sum(stats.accepted_by_depth) - accepted_before >= k / 3 * num_streams * NUM_COUNTED_STEPS
    assert num_calls / NUM_COUNTED_STEPS <= max_calls_per_step


@pytest.mark.parametrize(("host_seconds_per_level", "max_depth"), [(0.0, 3), (1.75e-3, 1), (1e-2, 0)])
def test_drafts_stop_at_the_level_at_which_the_gpu_would_wait_for_the_host(model, host_seconds_per_level, max_depth):
    with mock.patch.object(tree_drafter, "HOST_SECONDS_PER_LEVEL", host_seconds_per_level):
        streams = host_step.Streams(model, 8, host_step.GREEDY, k=3)
        for _ in range(NUM_COUNTED_STEPS):
            streams.step()
        accepted_before = list(streams.engine.stats().accepted_by_depth)
        for _ in range(NUM_COUNTED_STEPS):
            streams.step()

    accepted = zip(streams.engine.stats().accepted_by_depth, accepted_before, strict=True)
    assert sum(count > count_before for count, count_before in accepted) == max_depth
