"""Real processes: near to one process, and with the same bits at every K."""

import json
import os
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoTokenizer

import tiny_model
from engine_harness import Harness, Oracle, assert_same_bits, oracle_for
from oracle import divergence, load, read_with
from ranks import sharded
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import PAGE
from specfleet_runtime.engine.messages import Cancel, Submit
from specfleet_runtime.sampling import Sampling
from specfleet_runtime.training import eagle3, medusa

slow = pytest.mark.skipif(not os.environ.get("SPECFLEET_SLOW_TESTS"), reason="run by make test-slow")

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 59, 140, 200)]
HOT = Sampling(temperature=5.0, seed=4)  # the noise decides most tokens, so that roundings and random heads do not
RULES = Sampling(0.7, seed=5, bias=((7, 1.5),), repetition_penalty=1.2, top_k=12, logprobs=3, prompt_logprobs=2)
SHAPE = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 4, "intermediate_size": 512}
GLOO = {"SPECFLEET_SHARED_MEMORY": "0"}  # the collectives that a GPU makes
LAYOUTS = [
    pytest.param((2, 1, None), id="tensor-2"),
    pytest.param((1, 2, None), id="pipeline-2"),
    pytest.param((2, 2, GLOO), id="tensor-2-over-gloo-pipeline-2"),
    pytest.param((8, 1, None), id="tensor-8", marks=slow),
    pytest.param((1, 4, None), id="pipeline-4", marks=slow),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"), **SHAPE)


@pytest.fixture(scope="module")
def whole(tiny):
    return Harness(CpuKernels(1), tiny, (), kv_cache="bf16").generate(PROMPTS, 40, 0, HOT)


def stacked(answers):
    return torch.cat([torch.stack(answer.logits) for answer in answers])


@pytest.mark.parametrize("layout", LAYOUTS, scope="class")
class TestEachLayout:
    @pytest.fixture(scope="class")
    def oracle(self):
        return Oracle()

    @pytest.fixture(scope="class")
    def harness(self, tiny, layout, oracle):
        """Its cache holds two or three of the requests at a time."""
        ranks, stages, environment = layout
        page = SHAPE["num_hidden_layers"] // stages * max(2 // ranks, 1) * 2 * PAGE * 64 * 2
        settings = {"kv_cache": "bf16", "kv_cache_size": 9 * page, "swap_size": 9 * page}
        with sharded(tiny, ranks, stages, [oracle], environment, **settings) as harness:
            yield harness

    def alone(self, harness, oracle, tokens, sampling):
        plain = [harness.generate([prompt], tokens, 0, sampling)[0] for prompt in PROMPTS]
        oracle.texts = oracle_for(PROMPTS, plain).texts
        return plain

    def test_logits_are_those_of_one_process(self, harness, layout, whole):
        answers = harness.generate(PROMPTS, 40, 0, HOT)
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in whole]
        torch.testing.assert_close(stacked(answers), stacked(whole), rtol=0, atol=0.02 if layout[0] > 1 else 0)

    def test_bits_do_not_depend_on_k_the_batch_a_prefix_or_a_swap(self, harness, oracle):
        plain, before = self.alone(harness, oracle, 80, HOT), (harness.accepted, harness.engine.stats().swaps)
        for k in (1, 3, 5):
            assert_same_bits(answers := harness.generate(PROMPTS, 80, k, HOT, tenant=str(k)), plain)
        assert harness.accepted - before[0] > 500 and harness.engine.stats().swaps > before[1]
        assert_same_bits(answers := harness.generate(PROMPTS[-1:], 80, 5, HOT, tenant="5"), plain[-1:])
        assert answers[0].cached == 3 * PAGE

    def test_penalties_log_probabilities_and_grammars_follow_the_drafts(self, harness, oracle):
        sampling = replace(RULES, grammar=LLMatcher.grammar_from_regex("[a-m]{99}"))
        plain, before = self.alone(harness, oracle, 20, sampling), harness.accepted
        assert_same_bits(harness.generate(PROMPTS, 20, 5, sampling), plain)
        assert harness.accepted - before > 40 and len(plain[2].prompt_logprobs) == len(PROMPTS[2]) - 1
        assert all(ord("a") - 33 <= token <= ord("m") - 33 for answer in plain for token in answer.tokens)

    def test_every_stage_has_a_batch_and_cancelling_one_in_flight_harms_nobody(self, harness, layout):
        engine, expected = harness.engine, harness.generate(PROMPTS[:1], 30, 0, HOT)[0].tokens
        for id in range(-4, 0):
            engine.obey(Submit(id, tuple(PROMPTS[0]), 30, HOT))
        tokens, flying = [], []
        while not engine.idle:
            outputs = engine.step(meanwhile=lambda: flying.append(len(engine._flying)))
            tokens += [token for output in outputs if output.id == -4 for token in output.tokens]
            if len(flying) in (9, 14, 19):
                engine.obey(Cancel(-(len(flying) // 5)))
        assert tokens == expected and engine.stats().kv_usage == 0
        assert flying[4:9] == [layout[1]] * 5


def test_all_kinds_of_drafter_work_on_a_tensor_parallel_target_as_on_a_gpu(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    medusa.write_random(tmp_path / "medusa", config)
    eagle3.write_random(tmp_path / "eagle3", config, 258)
    drafters = [DrafterSettings(kind, str(tmp_path / kind)) for kind in ("medusa", "eagle3")]
    with sharded(tiny, 2, 1, [*drafters, DrafterSettings("model", str(tiny))], weights="fp8") as harness:
        plain, harness.engine.runner.board.blind = harness.generate(PROMPTS, 40, 0, HOT), True
        speculator = harness.engine.runner._speculator
        for drafter in speculator._drafters:
            silent = [
                mock.patch.object(other, "reach", return_value=0)
                for other in speculator._drafters
                if other is not drafter
            ]
            before = harness.accepted
            with silent[0], silent[1]:
                assert_same_bits(harness.generate(PROMPTS, 40, 4, HOT), plain)
            assert harness.accepted - before > 20


def test_a_draft_model_works_on_a_pipeline_whose_fp8_has_the_bits_of_one_process(tiny):
    plain = Harness(CpuKernels(1), tiny, (), weights="fp8").generate(PROMPTS, 40, 0, HOT)
    with sharded(tiny, 1, 2, [DrafterSettings("model", str(tiny))], weights="fp8") as harness:
        assert_same_bits(harness.generate(PROMPTS, 40, 4, HOT), plain)
        assert harness.accepted > 80


def test_heads_are_refused_with_a_pipeline_before_anything_is_loaded():
    with pytest.raises(StartError, match="'eagle3' reads the target's layers"):
        Harness(CpuKernels(1), "nowhere", [DrafterSettings("eagle3", "nowhere")], pipeline_parallel=2)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "ranks", "stages", "most"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 1, 5e-4),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 2, 0, marks=slow),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2, 1, 5e-4, marks=slow),
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", 2, 1, 3e-3, marks=slow),
    ],
)
def test_real_models_stay_near_one_process_and_keep_their_bits_at_every_k(name, ranks, stages, most):
    chat = [{"role": "user", "content": "Explain how a lighthouse works, and why each one flashes in its own pattern."}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    settings, oracle = {"kv_cache": "bf16", "kv_cache_size": 64 << 20}, Oracle()
    with sharded(name, ranks, stages, [oracle], **settings) as harness:
        (plain,) = harness.generate([prompt], 24, 0)
        oracle.texts = [prompt + plain.tokens]
        for k in (1, 3, 5):
            assert_same_bits(harness.generate([prompt], 24, k), [plain])
        assert harness.accepted > 35
    ours = torch.stack(plain.logits).log_softmax(-1)
    whole = read_with(load(name), prompt + plain.tokens[:-1])[len(prompt) - 1 :]
    print(name, f"KL {divergence(ours, whole):.1e}, largest difference {(ours - whole).abs().max():.3f}")
    assert divergence(ours, whole) <= most
