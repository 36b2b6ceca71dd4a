"""Tests of steps that start before the host has read the last step's tokens, for any back end."""

import random
from typing import NamedTuple
from unittest import mock

from engine_harness import Harness, Oracle
from specfleet_api.settings import DrafterSettings
from specfleet_runtime.engine.messages import AbortRequest, AddRequest, RuntimeConfig
from specfleet_runtime.sampling.params import SamplingParams

# The harness cannot record the logits of overlapped steps, so their log-probabilities stand in for them.
SAMPLINGS = [
    SamplingParams(logprobs=20),
    SamplingParams(temperature=0.9, top_p=0.9, seed=3, logprobs=20),
    SamplingParams(temperature=1.2, top_k=5, seed=4, logprobs=20),
]


class ServedOutput(NamedTuple):
    tokens: tuple = ()
    logprobs: tuple = ()
    finish_reason: str | None = None


def serve(harness, overlap, script, k=0):
    """`script` has commands by step. Returns the outputs by request id, and the number of overlapped steps."""
    engine = harness.engine
    engine.runner.overlap.enabled = overlap
    engine.handle(RuntimeConfig(k, 0.0, learning=harness.learning))
    token_buffer = engine.runner.token_buffer

    outputs = {}
    step = 0
    with mock.patch.object(token_buffer, "start_async_read", wraps=token_buffer.start_async_read) as start_async_read:
        while step <= max(script) or not engine.is_idle:
            for command in script.get(step, ()):
                engine.handle(command)
            for output in engine.step():
                so_far = outputs.get(output.request_id, ServedOutput())
                outputs[output.request_id] = ServedOutput(
                    so_far.tokens + output.tokens, so_far.logprobs + output.logprobs, output.finish_reason
                )
            step += 1
    assert engine.scheduler.kv_cache.pool.num_free == engine.scheduler.kv_cache.pool.num_pages
    return outputs, start_async_read.call_count


def prompt(seed, length):
    return tuple(random.Random(seed).choices(range(256), k=length))


class OverlapChecks:
    """Subclass this in a test module that has a `kernels` fixture."""

    def test_outputs_keep_their_bits_while_requests_arrive_finish_and_are_aborted(self, kernels, tiny):
        def script(stop_tokens=frozenset()):
            return {
                0: [
                    AddRequest(0, prompt(0, 50), 90, SAMPLINGS[0]),
                    AddRequest(1, prompt(1, 51), 70, SAMPLINGS[1], stop_tokens),
                    AddRequest(3, prompt(3, 9), 200, SamplingParams()),
                ],
                15: [AddRequest(2, prompt(2, 52), 50, SAMPLINGS[2])],
                30: [AbortRequest(3)],
            }

        # Request 1 is to stop late in its output, at a token that it has not had before.
        unstopped, _ = serve(Harness(kernels, tiny), overlap=False, script=script())
        tokens = unstopped[1].tokens
        stop_token = next(token for index, token in enumerate(tokens) if index > 40 and token not in tokens[:index])
        with_stop = script(frozenset([stop_token]))

        expected, num_overlapped = serve(Harness(kernels, tiny), overlap=False, script=with_stop)
        assert num_overlapped == 0
        outputs, num_overlapped = serve(Harness(kernels, tiny), overlap=True, script=with_stop)
        assert num_overlapped > 70
        assert outputs == expected
        assert [outputs[request_id].finish_reason for request_id in range(4)] == ["length", "stop", "length", None]

    def test_a_request_with_a_penalty_overlaps_with_its_drafts(self, kernels, tiny):
        sampling = SamplingParams(temperature=0.9, frequency_penalty=0.3, seed=1, logprobs=1)
        script = {0: [AddRequest(0, prompt(0, 50), 60, sampling)]}
        expected, _ = serve(Harness(kernels, tiny), overlap=False, script=script)

        harness = Harness(kernels, tiny, [DrafterSettings("model", str(tiny))], async_output=True)
        outputs, num_overlapped = serve(harness, overlap=True, script=script, k=3)
        assert outputs == expected
        assert num_overlapped >= harness.engine.stats().drafts > 10
        assert harness.accepted > 20

    def test_drafts_that_pay_end_the_overlap(self, kernels, tiny):
        script = {0: [AddRequest(0, prompt(0, 5), 60, SAMPLINGS[1])]}
        expected, _ = serve(Harness(kernels, tiny), overlap=False, script=script)

        class LateOracle(Oracle):
            def nodes_for(self, request):
                return super().nodes_for(request) if request.prefix_len > 25 else []

        oracle = LateOracle()
        oracle.texts = [[*prompt(0, 5), *expected[0].tokens]]
        harness = Harness(kernels, tiny, [oracle])
        outputs, num_overlapped = serve(harness, overlap=True, script=script, k=3)
        assert outputs == expected
        assert 20 <= num_overlapped <= 23
        assert harness.accepted > 20
