"""The measured speed-up against a real run at K = 0, on a clock that only forward passes and drafters advance."""

from types import SimpleNamespace
from unittest import mock

import pytest

from engine_harness import Harness, Oracle, assert_same_bits
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.runner import speedup, step_timer
from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode

PROMPTS = [[5, 6, 7], [8, 9]]
NUM_TOKENS = 150


class SlowOracle(Oracle):
    """It drafts a chain that is right, and takes a third of a plain step to do so."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def propose(self, requests, budget):
        self.clock.now += 0 if budget.is_probe else 0.3
        return super().propose(requests, budget)

    def nodes_for(self, request):
        tokens = [node.token for node in super().nodes_for(request)[1::2]]
        return [DraftNode(token, depth - 1 if depth else ROOT, 0.9, ()) for depth, token in enumerate(tokens)]


@pytest.fixture
def clock():
    clock = SimpleNamespace(now=1.0, perf_counter=lambda: clock.now)
    with mock.patch.object(speedup, "time", clock), mock.patch.object(step_timer, "time", clock):
        yield clock


@pytest.mark.parametrize(("steps_between_controls", "is_accurate"), [(5, True), (10**6, False)])
def test_control_steps_keep_the_speedup_true_where_the_cost_model_is_wrong(
    tiny, clock, monkeypatch, steps_between_controls, is_accurate
):
    """The harness's cost model says that draft tokens are free. Here each adds a tenth of a step."""
    monkeypatch.setattr(speedup, "STEPS_BETWEEN_CONTROLS", steps_between_controls)
    oracle = SlowOracle(clock)
    harness = Harness(CpuKernels(1), tiny, [oracle])
    graph_runner = harness.engine.runner.graph_runner
    launch = graph_runner.launch
    times = harness.engine.stats().decode_times

    def launch_slowly(batch):
        clock.now += 0.8 + 0.1 * batch.num_tokens
        launch(batch)

    def run(k):
        times.seconds = 0.0
        times.plain_seconds = 0.0
        started = clock.now
        return harness.generate(PROMPTS, NUM_TOKENS, k), clock.now - started

    monkeypatch.setattr(graph_runner, "launch", launch_slowly)
    plain, plain_seconds = run(k=0)
    assert times.plain_seconds == times.seconds == pytest.approx(plain_seconds, rel=0.02)

    oracle.texts = [prompt + output.tokens for prompt, output in zip(PROMPTS, plain, strict=True)]
    run(k=3)  # The meter gathers its first pairs.
    outputs, seconds = run(k=3)
    assert_same_bits(outputs, plain)
    assert plain_seconds / seconds > 1.5
    assert (times.plain_seconds / times.seconds == pytest.approx(plain_seconds / seconds, rel=0.05)) == is_accurate
