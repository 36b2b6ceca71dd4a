"""Real processes: near to one process, and with the same bits at every K."""

import random
from dataclasses import replace

import pytest
import torch

import tiny_model
from engine_harness import Harness, Oracle, assert_same_bits, oracle_for
from ranks import GLOO, sharded
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.engine.messages import AbortRequest, AddRequest
from specfleet_runtime.sampling.params import SamplingParams

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 40, 45, 100)]
HOT = SamplingParams(temperature=5.0, seed=4)  # the noise decides most tokens, so that roundings do not
NOISE = SamplingParams(temperature=1e6, seed=4)  # and here all of them, on any processor
RULES = SamplingParams(
    0.7, seed=5, logit_bias=((7, 1.5),), repetition_penalty=1.2, top_k=12, logprobs=3, prompt_logprobs=2
)
SHAPE = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 4, "intermediate_size": 512}
LAYOUTS = [
    pytest.param((2, 1, None), id="tensor-2"),
    pytest.param((1, 2, None), id="pipeline-2"),
    pytest.param((2, 2, GLOO), id="tensor-2-over-gloo-pipeline-2", marks=pytest.mark.slow),
    pytest.param((8, 1, None), id="tensor-8", marks=pytest.mark.slow),
    pytest.param((1, 4, None), id="pipeline-4", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"), **SHAPE)


@pytest.fixture(scope="module")
def whole(tiny):
    return Harness(CpuKernels(1), tiny, (), kv_cache="bf16").generate(PROMPTS, 40, 0, NOISE)


def stacked(completions):
    return torch.cat([torch.stack(completion.logits) for completion in completions])


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def harness(tiny, layout, oracle):
    """Its cache is too small for all the requests to finish in."""
    ranks, stages, environment = layout
    page = SHAPE["num_hidden_layers"] // stages * max(2 // ranks, 1) * 2 * PAGE_SIZE * 64 * 2
    settings = {"kv_cache": "bf16", "kv_cache_size": 7 * page, "swap_size": 7 * page}
    with sharded(tiny, ranks, stages, [oracle], environment, **settings) as harness:
        yield harness


def generate_one_at_a_time(harness, oracle, tokens, sampling):
    plain = [harness.generate([prompt], tokens, 0, sampling)[0] for prompt in PROMPTS]
    oracle.texts = oracle_for(PROMPTS, plain).texts
    return plain


def test_logits_are_those_of_one_process(harness, layout, whole):
    completions = harness.generate(PROMPTS, 40, 0, NOISE)
    assert [completion.tokens for completion in completions] == [completion.tokens for completion in whole]
    torch.testing.assert_close(stacked(completions), stacked(whole), rtol=0, atol=0.02 if layout[0] > 1 else 0)


def test_bits_do_not_depend_on_k_the_batch_a_prefix_or_a_swap(harness, oracle):
    plain = generate_one_at_a_time(harness, oracle, 80, HOT)
    before = (harness.accepted, harness.engine.stats().swaps)
    for k in (1, 3, 5):
        completions = harness.generate(PROMPTS, 80, k, HOT, tenant=str(k))
        assert_same_bits(completions, plain)
    assert harness.accepted - before[0] > 500 and harness.engine.stats().swaps > before[1]
    completions = harness.generate(PROMPTS[-1:], 80, 5, HOT, tenant="5")
    assert_same_bits(completions, plain[-1:])
    assert completions[0].cached == PAGE_SIZE


def test_penalties_log_probabilities_and_grammars_follow_the_drafts(harness, oracle):
    sampling = replace(RULES, grammar="start: /[a-m]{99}/")
    plain = generate_one_at_a_time(harness, oracle, 20, sampling)
    before = harness.accepted
    assert_same_bits(harness.generate(PROMPTS, 20, 5, sampling), plain)
    assert harness.accepted - before > 40 and len(plain[2].prompt_logprobs) == len(PROMPTS[2]) - 1
    assert all(ord("a") - 33 <= token <= ord("m") - 33 for completion in plain for token in completion.tokens)


def test_bad_words_and_allowed_tokens_follow_the_drafts(harness, oracle):
    sampling = replace(HOT, allowed_token_ids=(3, 200, 257), bad_words_token_ids=((3, 3), (200, 257)))
    plain = generate_one_at_a_time(harness, oracle, 20, sampling)
    before = harness.accepted
    assert_same_bits(harness.generate(PROMPTS, 20, 5, sampling), plain)
    assert harness.accepted - before > 40
    pairs = {pair for completion in plain for pair in zip(completion.tokens, completion.tokens[1:], strict=False)}
    assert len(pairs) == 7 and pairs.isdisjoint(sampling.bad_words_token_ids)


def test_every_stage_has_a_batch_and_cancelling_one_in_flight_harms_nobody(harness, layout):
    engine = harness.engine
    expected = harness.generate(PROMPTS[:1], 30, 0, HOT)[0].tokens
    for request_id in range(-4, 0):
        engine.handle(AddRequest(request_id, tuple(PROMPTS[0]), 30, HOT))
    tokens = []
    num_in_flight = []
    while not engine.is_idle:
        outputs = engine.step(poll_commands=lambda: num_in_flight.append(engine.executor.num_in_flight))
        tokens += [token for output in outputs if output.request_id == -4 for token in output.tokens]
        if len(num_in_flight) in (9, 14, 19):
            engine.handle(AbortRequest(-(len(num_in_flight) // 5)))
    assert tokens == expected and engine.stats().kv_usage == 0
    assert num_in_flight[4:9] == [layout[1]] * 5
