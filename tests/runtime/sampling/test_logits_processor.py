"""Penalties, bias, truncation, grammars and log-probabilities: each does its job, and the same at every K."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer, MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from engine_harness import Harness, assert_same_bits, oracle_for
from specfleet_api.settings import DrafterSettings
from specfleet_kernels import noise
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import AbortRequest, AddRequest
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling import grammar_compiler
from specfleet_runtime.sampling.params import SamplingParams
from tiny_model import END_ID

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 60, 130)]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "name": {"type": "string", "pattern": "^[a-z]{20,30}$"}},
    "required": ["kind", "name"],
    "additionalProperties": False,
}
JSON_GRAMMAR = "start: %json " + json.dumps(SCHEMA | {"x-guidance": {"whitespace_flexible": False}})
WITH_PENALTIES = SamplingParams(
    temperature=0.7,
    seed=5,
    logit_bias=((7, 1.5), (200, -100.0), (END_ID, 6.0)),
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    presence_penalty=-1.0,
    min_p=0.2,
    top_k=12,
    min_tokens=45,
    logprobs=3,
    prompt_logprobs=2,
)
WITH_GRAMMAR = replace(WITH_PENALTIES, grammar=JSON_GRAMMAR, min_tokens=0, top_p=0.9)


@pytest.fixture(scope="module")
def plain(tiny):
    """An engine with no drafters."""
    return Harness(CpuKernels(1), tiny, drafters=())


def generate_each_alone(harness, sampling, max_tokens=100):
    return [harness.generate([prompt], max_tokens, 0, sampling, stop_tokens=[END_ID])[0] for prompt in PROMPTS]


def parser_limits(**limits):
    return mock.patch.dict(grammar_compiler.PARSER_LIMITS, limits)


def reference_token(logits, prompt, output_so_far, sampling):
    """Samples with the processors of transformers, OpenAI's formula for its two penalties, and our noise."""
    input_ids = torch.tensor([prompt + output_so_far])
    scores = logits[None].clone()
    vocab_size = scores.shape[1]

    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
    if len(output_so_far) < sampling.min_tokens:
        scores[0, END_ID] = -torch.inf

    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(input_ids, scores)
    counts = input_ids[0, len(prompt) :].bincount(minlength=vocab_size)
    scores = scores - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty

    scores = scores / sampling.temperature
    scores = MinPLogitsWarper(sampling.min_p)(input_ids, scores)
    scores = TopKLogitsWarper(sampling.top_k)(input_ids, scores)

    position = input_ids.shape[1]
    gumbel_noise = noise.gumbel(torch.tensor([noise.key(sampling.seed, position)]), vocab_size)
    return (scores + gumbel_noise).argmax()


def test_each_token_is_the_one_that_the_rules_of_transformers_and_openai_give(plain):
    output = generate_each_alone(plain, WITH_PENALTIES)[1]
    for index, (token, logits) in enumerate(zip(output.tokens, output.logits, strict=True)):
        assert token == reference_token(logits, PROMPTS[1], output.tokens[:index], WITH_PENALTIES)
    assert len(output.tokens) == WITH_PENALTIES.min_tokens + 1
    assert output.finish == "stop"


def test_log_probabilities_are_the_models_own_for_output_and_prompt(plain):
    output = generate_each_alone(plain, WITH_PENALTIES)[1]
    expected = torch.stack(output.logits).log_softmax(1)
    for logprob, token, row in zip(output.logprobs, output.tokens, expected, strict=True):
        assert logprob.value == pytest.approx(float(row[token]), abs=1e-5)
        expected_top = {int(top_token): float(row[top_token]) for top_token in row.topk(3).indices}
        assert dict(logprob.top_logprobs) == pytest.approx(expected_top, abs=1e-5)

    (echo,) = plain.generate([PROMPTS[1] + output.tokens], 1, k=0, sampling=SamplingParams(prompt_logprobs=3))
    scored = echo.prompt_logprobs[len(PROMPTS[1]) - 1 :]
    assert [logprob._replace(rank=0) for logprob in scored] == output.logprobs
    ranks = [1 + int((row > row[token]).sum()) for token, row in zip(output.tokens, output.logits, strict=True)]
    assert [logprob.rank for logprob in scored] == ranks and max(ranks) > 3


def test_a_grammar_gives_valid_json_and_then_a_stop_token(plain, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    for output in generate_each_alone(plain, WITH_GRAMMAR):
        assert output.tokens[-1] == END_ID
        value = json.loads(tokenizer.decode(output.tokens[:-1]))
        assert value["kind"] in ("cat", "dog")
        assert 20 <= len(value["name"]) <= 30


@pytest.mark.parametrize(("pattern", "num_letters"), [("a+", 6), ("a{1,3}", 3)])
def test_min_tokens_holds_a_grammar_open_only_while_it_can_go_on(plain, pattern, num_letters):
    eager_to_stop = SamplingParams(logit_bias=((END_ID, 100.0),), min_tokens=6, grammar=f"start: /{pattern}/")
    assert len(generate_each_alone(plain, eager_to_stop)[0].tokens) == num_letters + 1


@pytest.mark.parametrize("sampling", [WITH_PENALTIES, WITH_GRAMMAR], ids=["penalties", "grammar"])
def test_a_nodes_rules_follow_its_own_ancestors_and_not_their_siblings(plain, tiny, sampling):
    expected = generate_each_alone(plain, sampling)
    harness = Harness(CpuKernels(2), tiny, [oracle_for(PROMPTS, expected)])
    assert_same_bits(harness.generate(PROMPTS, 100, k=5, sampling=sampling, stop_tokens=[END_ID]), expected)
    assert harness.engine.stats().accepted_by_depth[4] > 10


@pytest.mark.parametrize("swap_size", [0, 1 << 20], ids=["recomputed", "swapped"])
def test_mixed_rules_survive_async_output_a_changing_k_and_preemption(plain, tiny, swap_size):
    mild = SamplingParams(0.7, seed=1, frequency_penalty=0.05, min_tokens=150, logprobs=0, prompt_logprobs=0)
    samplings = [mild, replace(mild, grammar="start: /[ -~]+/"), SamplingParams(1.0, seed=2, min_tokens=150)]
    drafters = [DrafterSettings("model", str(tiny))]
    limits = BatchLimits(max_num_tokens=23, max_num_seqs=4, max_num_logits=20, max_mixed_prefill_tokens=7)
    harness = Harness(
        CpuKernels(2), tiny, drafters, limits, async_output=True, kv_cache_size=180_000, swap_size=swap_size
    )

    outputs = harness.generate(PROMPTS, 150, k=lambda step: step // 3 % 7, sampling=samplings, stop_tokens=[END_ID])
    assert_same_bits(outputs, plain.generate(PROMPTS, 150, k=0, sampling=samplings, stop_tokens=[END_ID]))
    assert harness.engine.stats().preemptions
    assert harness.accepted > 100


def test_draft_tokens_and_earlier_requests_do_not_use_up_a_lexers_limit(plain, tiny):
    many_states = "start: /[a-z]*[a-m][a-z]{20}!/"  # Nearly every token leads its lexer to a new state.
    sampling = SamplingParams(1.0, grammar=many_states, min_tokens=60, logit_bias=((0, -100.0),))
    expected = generate_each_alone(plain, sampling, max_tokens=60)

    harness = Harness(CpuKernels(1), tiny, [oracle_for(PROMPTS, expected)])
    grammars = harness.engine.runner.grammars
    with (
        parser_limits(max_lexer_states=120),
        mock.patch.object(grammars, "_compile", wraps=grammars._compile) as compile_grammar,
    ):
        assert_same_bits(harness.generate(PROMPTS, 60, k=3, sampling=sampling, stop_tokens=[END_ID]), expected)
    assert compile_grammar.call_count > len(PROMPTS)
    assert harness.accepted > 30
    assert not grammars.states


def test_a_grammar_that_passes_the_parsers_limit_ends_its_request_at_the_same_token_at_any_k(plain, tiny):
    alternatives = " | ".join(f'"x" "{number}" s?' for number in range(60))
    too_complex = SamplingParams(1.0, grammar='start: /[a-z]{12}/ "0" /[a-z]{3}/ s\ns: ' + alternatives)

    def generate(harness, k):
        with parser_limits(max_items_in_row=40):
            return harness.generate(PROMPTS[:2], 30, k, [too_complex, SamplingParams()], stop_tokens=[257])

    expected = generate(plain, k=0)
    failed, bystander = expected
    assert "The grammar cannot go on" in failed.error
    assert len(failed.tokens) > 10
    assert len(bystander.tokens) == 30

    harness = Harness(CpuKernels(1), tiny, [oracle_for(PROMPTS[:2], expected)])
    outputs = generate(harness, k=5)
    assert_same_bits(outputs, expected)
    assert outputs[0].error == failed.error
    assert harness.accepted > 20


def test_a_request_can_be_aborted_while_its_grammar_compiles(plain):
    plain.engine.handle(AddRequest(-1, (1,), 5, SamplingParams(grammar=JSON_GRAMMAR), frozenset([END_ID])))
    assert not plain.engine.is_idle
    plain.engine.handle(AbortRequest(-1))
    assert plain.engine.is_idle
