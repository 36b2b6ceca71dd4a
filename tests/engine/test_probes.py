"""A draft model reads only what pays, a pass at a time, and probes go on when nothing does."""

from unittest import mock

import pytest

from engine_harness import GREEDY, Harness
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import Speculate, Submit
from specfleet_runtime.models.costs import Costs
from specfleet_runtime.models.decoder import Decoder
from specfleet_runtime.runner.assemble import LIMITS


@pytest.fixture
def harness(tiny):
    return Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))], k=0)


def serve(engine, prompts, max_tokens, ceiling):
    """Returns the tokens that the draft model caught up on, in each step."""
    launch, read = Decoder.launch, []

    def count(decoder, rows):
        if decoder is not engine.runner.decoder:
            read[-1] += len(rows.tokens) - len(rows.picks)
        launch(decoder, rows)

    for id, prompt in enumerate(prompts):
        engine.obey(Submit(id, prompt, max_tokens, GREEDY))
    with mock.patch.object(Decoder, "launch", count):
        while not engine.idle:
            engine.obey(Speculate(ceiling(len(read)), 0.0))
            read.append(0)
            engine.step()
    return read


def test_at_k_0_it_follows_one_sequence_of_many_and_probes_still_tell_the_truth(harness):
    read = serve(harness.engine, [(token,) * 300 for token in range(8)], 100, lambda step: 0)
    probes = harness.engine.stats().probes
    assert sum(read) < 3 * 400 and max(read) <= 2 * LIMITS["cpu"].rows
    assert probes.matched > 0.8 * probes.count > 10


def test_when_k_rises_it_catches_up_a_pass_at_a_time_and_drafts_for_all(harness):
    read = serve(harness.engine, [(token,) * 300 for token in range(4)], 200, lambda step: 5 * (step > 60))
    assert sum(read[:60]) < 2 * 400 < sum(read) and max(read) <= 4 * LIMITS["cpu"].rows
    assert harness.accepted > 4 * 80


def test_it_reads_nothing_before_the_first_token(harness):
    read = serve(harness.engine, [(7,) * 400], 50, lambda step: 5)
    prefills = -(-400 // LIMITS["cpu"].rows)
    assert not any(read[:prefills]) and sum(read) > 300 and harness.accepted > 20


def test_a_prompt_is_not_read_for_an_answer_too_short_to_gain_from_it(harness):
    assert not any(serve(harness.engine, [(7,) * 400], 1, lambda step: 5))


def test_pages_that_it_has_filled_are_not_read_again_until_they_are_recycled(tiny):
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))], kv_cache_size=250_000)
    totals = [sum(serve(harness.engine, [(token,) * 330], 30, lambda step: 5)) for token in (7, 7, 8, 7)]
    assert totals[1] < 64 < 250 < min(totals[0], totals[2], totals[3])


def test_short_prompts_are_not_read_while_drafts_would_not_repay_it(harness):
    speculator = harness.engine.runner._speculator
    speculator._until_probe = 1000  # a probe reads a short prompt whatever it costs
    speculator._drafters[0]._costs = Costs(tuple(0.1 * rows for rows in range(LIMITS["cpu"].rows + 1)))
    read = serve(harness.engine, [(token,) * 100 for token in range(4)], 12, lambda step: 5)
    assert 100 <= sum(read) < 4 * 90
