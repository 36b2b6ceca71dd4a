from unittest import mock

import numpy as np
import pytest
import torch

from engine_harness import Harness
from learning_checks import install, prompts
from overlap_checks import serve
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.learning import memory
from specfleet_runtime.spec_decode.learning.reservoir import NO_SAMPLE
from specfleet_runtime.spec_decode.training.target import TargetWeights


@pytest.mark.parametrize("overlap", [False, True])
def test_it_holds_the_latest_tokens_in_order_with_the_states_that_chose_them(kernels, tiny, learned, overlap):
    with mock.patch.object(memory, "MAX_RESERVOIR_SAMPLES", 150):
        harness = Harness(kernels, tiny, (), async_output=overlap, learning="train")
    install(harness, learned[1])
    batch = [*prompts(5, count=5), list(range(120))]  # The last is prefilled in chunks.
    script = {0: [AddRequest(index, tuple(prompt), 40, SamplingParams()) for index, prompt in enumerate(batch)]}
    outputs, num_overlapped = serve(harness, overlap, script, k=3)
    assert harness.accepted > 3
    assert (num_overlapped > 0) == overlap

    reservoir = harness.engine.runner._speculator.reservoir
    assert (reservoir.num_arrived, reservoir.num_samples) == (240, 150)
    samples = np.arange(90, 240)
    endings = []
    for sample in np.setdiff1d(samples, reservoir.next_samples(samples)):
        endings.append(())
        while sample != NO_SAMPLE:
            endings[-1] += (int(reservoir.tokens(sample)),)
            sample = reservoir.next_samples(sample)
    assert sum(map(len, endings)) == 150
    assert len(endings) <= len(batch)
    assert all(any(output.tokens[-len(ending) :] == ending for output in outputs.values()) for ending in endings)

    target = TargetWeights(harness.engine.learner._target.checkpoint)
    logits = target.final_norm(reservoir.final_states(samples)) @ target.lm_head_rows(torch.arange(258)).T
    assert (logits.argmax(1).numpy() == reservoir.tokens(samples)).mean() > 0.95  # BF16 may turn a near tie.
