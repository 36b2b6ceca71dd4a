"""A request's logits have the same bits whatever K, the drafter, its neighbours or the state of the cache."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

import tiny_model
from engine_harness import GREEDY, Harness, assert_same_bits, oracle_for
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling.params import SamplingParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SEEDED = SamplingParams(temperature=0.8, top_p=0.9, seed=11)
QUESTIONS = [
    "Repeat this list three times: amber, birch, cedar, dune, elm, fern, gorse, heath, ivy, juniper, kelp, larch.",
    "Why is the sky blue?",
    "Add type hints to this function:\n\ndef area(width, height):\n    result = width * height\n    return result",
]
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 57, 63, 64, 130)]
FP8_NAN = 0x7F


@pytest.fixture(scope="module")
def plain(tiny):
    """Each prompt's output when it runs alone and without drafts."""
    harness = Harness(CpuKernels(1), tiny, drafters=())
    return [harness.generate([prompt], 100, k=0, sampling=SEEDED)[0] for prompt in PROMPTS]


class DeviceWaitCounter(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    WAITING = frozenset(["tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"])
    num_waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITING:
            self.num_waits += 1
        return function(*args, **kwargs or {})


@pytest.mark.hub
@pytest.mark.parametrize("drafter", [DrafterSettings("suffix"), DrafterSettings("model", SMALL)], ids=lambda d: d.type)
def test_a_real_models_outputs_are_the_same_at_every_k_alone_or_batched_greedy_or_seeded(drafter):
    tokenizer = AutoTokenizer.from_pretrained(MEDIUM)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    # The list is begun for the model, so that whether it copies does not depend on a near tie.
    prompts[0] += tokenizer.encode("amber, birch, cedar,")
    harness = Harness(CpuKernels(2), MEDIUM, [drafter], weights="fp8", kv_cache_size=64 << 20)

    for sampling in (GREEDY, SEEDED):
        expected = [harness.generate([prompt], 24, k=0, sampling=sampling)[0] for prompt in prompts]
        assert_same_bits(harness.generate(prompts, 24, k=0, sampling=sampling), expected)
        for k in (1, 3, 5):
            num_accepted_at_depth_k = harness.engine.stats().accepted_by_depth[k - 1]
            assert_same_bits(harness.generate(prompts[:1], 24, k, sampling), expected[:1])
            assert_same_bits(harness.generate(prompts, 24, k, sampling), expected)
            assert harness.engine.stats().accepted_by_depth[k - 1] > num_accepted_at_depth_k


@pytest.mark.parametrize("k", [1, 3, 5])
def test_branching_paths_across_page_edges_give_the_plain_bits_from_a_cache_full_of_nan(tiny, plain, k):
    harness = Harness(CpuKernels(2), tiny, [oracle_for(PROMPTS, plain)])
    cache = harness.engine.runner.graph_runner.cache.groups[0].tensors
    cache.keys.fill_(FP8_NAN)
    cache.values.fill_(FP8_NAN)
    cache.scales.fill_(torch.nan)

    assert_same_bits(harness.generate(PROMPTS, 100, k, SEEDED), plain)
    accepted_by_depth = harness.engine.stats().accepted_by_depth
    assert accepted_by_depth[k - 1] > 30
    assert accepted_by_depth[k] == 0


@pytest.mark.parametrize("async_output", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("swap_size", [0, 1 << 20], ids=["recomputed", "swapped"])
def test_a_changing_k_small_prefill_chunks_and_preemption_change_nothing(tiny, plain, async_output, swap_size):
    drafters = [DrafterSettings("model", str(tiny)), DrafterSettings("suffix")]
    limits = BatchLimits(
        max_num_tokens=23, max_num_seqs=4, max_num_logits=20, max_mixed_prefill_tokens=7, page_table_buckets=(1, 2)
    )
    harness = Harness(
        CpuKernels(3), tiny, drafters, limits, async_output=async_output, kv_cache_size=160_000, swap_size=swap_size
    )

    assert_same_bits(harness.generate(PROMPTS, 100, k=lambda step: step // 3 % 7, sampling=SEEDED), plain)
    assert harness.accepted > 100
    stats = harness.engine.stats()
    assert stats.preemptions > 0
    assert stats.kv_usage == 0
    assert bool(stats.swaps) == bool(swap_size)


def test_with_async_output_a_step_waits_for_the_device_once_and_still_scores_its_drafts(tiny):
    drafters = [DrafterSettings("model", str(tiny)), DrafterSettings("suffix")]
    harness = Harness(CpuKernels(1), tiny, drafters, async_output=True)
    harness.engine.handle(AddRequest(0, tuple(PROMPTS[1]), 200, SEEDED))
    for _ in range(20):
        with DeviceWaitCounter() as counter:
            harness.engine.step()
        assert counter.num_waits == 1

    assert harness.accepted > 40
    probes = harness.engine.stats().probes
    assert probes.matched > 0.8 * probes.count > 0


def test_a_draft_model_with_a_shorter_context_and_a_padded_vocabulary_changes_nothing(tiny, plain, tmp_path):
    draft_model = tiny_model.write(tmp_path, max_position_embeddings=80, vocab_size=300)
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(draft_model))])
    assert_same_bits(harness.generate(PROMPTS, 100, k=5, sampling=SEEDED), plain)
    assert harness.accepted > 0


def test_an_output_ends_exactly_at_its_limit_or_its_stop_token_inside_an_accepted_path(tiny, plain):
    harness = Harness(CpuKernels(1), tiny, [oracle_for(PROMPTS, plain)])
    prompt = PROMPTS[1]
    tokens = plain[1].tokens
    for length in range(1, 13):
        (output,) = harness.generate([prompt], length, k=5, sampling=SEEDED)
        assert output.tokens == tokens[:length]
        assert output.finish == "length"

        stop_token = tokens[length]
        (output,) = harness.generate([prompt], 50, k=5, sampling=SEEDED, stop_tokens=[stop_token])
        assert output.tokens == tokens[: tokens.index(stop_token) + 1]
        assert output.finish == "stop"
    assert harness.accepted > 50


def test_speculation_reaches_the_last_position_of_the_context(tiny):
    max_context = 128
    drafters = [DrafterSettings("model", str(tiny))]
    harness = Harness(CpuKernels(1), tiny, drafters, max_context=max_context, kv_cache_size=110_000)
    for max_tokens in range(10, 0, -1):
        prompt = PROMPTS[-1][: max_context - max_tokens]
        assert_same_bits(harness.generate([prompt], max_tokens, k=5), harness.generate([prompt], max_tokens, k=0))
    assert harness.accepted > 0
