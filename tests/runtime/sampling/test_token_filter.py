"""`allowed_token_ids` and `bad_words` rule out just what they name, and the same at every K."""

import random
from dataclasses import replace

import pytest
import torch

from engine_harness import Harness, assert_same_bits, oracle_for
from overlap_checks import serve
from specfleet_api.settings import DrafterSettings
from specfleet_kernels import noise
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling.logits_processor import DEAD_END
from specfleet_runtime.sampling.params import SamplingParams
from tiny_model import END_ID

A, B, C, D = range(64, 68)  # the tokens "a" to "d". Flipping the lowest bit, as the oracle does, gives another of them.
PROMPTS = [[*random.Random(length).choices(range(256), k=length), A] for length in (1, 60, 130)]
BANS = SamplingParams(
    temperature=2.0,
    seed=3,
    allowed_token_ids=(A, B, C, D, 9, END_ID),
    bad_words_token_ids=((9,), (A, A), (A, B), (B, C, D), (C, C, C, A)),
    min_tokens=70,
    logprobs=1,
)
WITH_GRAMMAR = replace(BANS, grammar="start: /[a-z]{80}/", min_tokens=0)


@pytest.fixture(scope="module")
def plain(tiny):
    return Harness(CpuKernels(1), tiny, drafters=())


def generate(harness, sampling, k=0):
    return harness.generate(PROMPTS, 150, k, sampling, stop_tokens=[END_ID])


def is_allowed(token, output):
    extended = (*output, token)
    if token == END_ID and len(output) < BANS.min_tokens:
        return False
    return token in BANS.allowed_token_ids and all(extended[-len(word) :] != word for word in BANS.bad_words_token_ids)


def test_each_token_is_the_best_of_those_that_complete_no_bad_word_in_the_output(plain):
    for prompt, output in zip(PROMPTS, generate(plain, BANS), strict=True):
        assert len(output.tokens) > BANS.min_tokens and output.finish == "stop"
        for index, logits in enumerate(output.logits):
            key = torch.tensor([noise.key(BANS.seed, len(prompt) + index)])
            scores = logits / BANS.temperature + noise.gumbel(key, len(logits))[0]
            candidates = [token for token in range(len(logits)) if is_allowed(token, output.tokens[:index])]
            assert output.tokens[index] == max(candidates, key=scores.__getitem__)


def test_a_bad_word_does_not_begin_in_the_prompt(plain):
    sampling = SamplingParams(logit_bias=((A, 100.0), (B, 50.0)), bad_words_token_ids=((A, A),))
    assert plain.generate([[A]], 4, 0, sampling)[0].tokens == [A, B, A, B]


@pytest.mark.parametrize("sampling", [BANS, WITH_GRAMMAR], ids=["alone", "with a grammar"])
def test_a_bad_word_follows_a_nodes_own_ancestors(plain, tiny, sampling):
    expected = generate(plain, sampling)
    for output in expected:
        assert all(is_allowed(token, output.tokens[:index]) for index, token in enumerate(output.tokens))
    harness = Harness(CpuKernels(1), tiny, [oracle_for(PROMPTS, expected)])
    assert_same_bits(generate(harness, sampling, k=5), expected)
    assert harness.engine.stats().accepted_by_depth[4] > 10


def test_bans_survive_placeholders_a_changing_k_and_preemption(plain, tiny):
    # A draft model knows nothing of bans, so it is often right only where they are few.
    few_bans = SamplingParams(
        5.0, min_tokens=150, bad_words_token_ids=tuple((a, b) for a in range(64) for b in range(9))
    )
    samplings = [replace(BANS, min_tokens=150), WITH_GRAMMAR, few_bans]
    limits = BatchLimits(max_num_tokens=23, max_num_seqs=4, max_num_logits=20, max_mixed_prefill_tokens=7)
    drafters = [DrafterSettings("model", str(tiny))]
    harness = Harness(CpuKernels(1), tiny, drafters, limits, async_output=True, kv_cache_size=180_000)
    assert_same_bits(generate(harness, samplings, k=lambda step: step // 3 % 7), generate(plain, samplings))
    assert harness.engine.stats().preemptions and harness.accepted > 10


def test_steps_overlap_unless_a_bad_word_of_several_tokens_is_running(tiny):
    allowed = SamplingParams(5.0, seed=1, allowed_token_ids=tuple(range(200)), bad_words_token_ids=((9,),))
    script = {
        0: [AddRequest(0, tuple(PROMPTS[0]), 300, allowed)],
        10: [AddRequest(1, tuple(PROMPTS[1]), 30, replace(BANS, min_tokens=0))],
    }
    expected, _ = serve(Harness(CpuKernels(1), tiny, drafters=()), overlap=False, script=script)
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))], async_output=True)
    outputs, num_overlapped = serve(harness, overlap=True, script=script, k=2)
    assert outputs == expected
    assert num_overlapped > 30 and harness.accepted > 50


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(allowed_token_ids=(A,), bad_words_token_ids=((A,) * 10,)),
        SamplingParams(allowed_token_ids=(A, END_ID), grammar='start: "aaaaaaaaab"'),
    ],
    ids=["bad word", "grammar"],
)
def test_a_dead_end_fails_at_the_same_token_at_every_k(plain, tiny, sampling):
    expected = generate(plain, sampling)
    assert [(output.tokens, output.error) for output in expected] == [([A] * 9, DEAD_END)] * len(PROMPTS)
    oracle = oracle_for(PROMPTS, expected)
    oracle.texts = [text + [A] * 5 for text in oracle.texts]
    harness = Harness(CpuKernels(1), tiny, [oracle])
    outputs = generate(harness, sampling, k=5)
    assert_same_bits(outputs, expected)
    assert {output.error for output in outputs} == {DEAD_END} and harness.accepted > 12


def test_a_dead_end_at_the_first_token_fails_only_its_own_request(plain):
    stuck = SamplingParams(allowed_token_ids=(A,), grammar='start: "b"')
    failed, other = plain.generate(PROMPTS[:2], 5, 0, [stuck, SamplingParams()])
    assert (failed.tokens, failed.error, len(other.tokens)) == ([], DEAD_END, 5)
