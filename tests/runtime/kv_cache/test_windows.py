"""A real engine frees the pages behind a sliding window, and no logit changes."""

from unittest import mock

import pytest

import tiny_model
from engine_harness import Harness, assert_same_bits, oracle_for
from overlap_checks import prompt
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.kv_cache.layout import CacheLayout
from specfleet_runtime.kv_cache.spec import FullAttentionSpec
from specfleet_runtime.sampling.params import SamplingParams

SEEDED = SamplingParams(temperature=0.8, seed=5)
PROMPTS = [list(prompt(seed, length)) for seed, length in enumerate([1500, 5, 130])]
LAYER_BYTES = FullAttentionSpec(1, 64, "fp8").page_bytes


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has one full layer, and then three with a window."""
    config = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1, "num_hidden_layers": 4}
    return tiny_model.write(tmp_path_factory.mktemp("windows"), family="qwen2", max_position_embeddings=2048, **config)


@pytest.fixture(scope="module")
def expected(kernels, model):
    """The outputs of an engine in which every layer keeps every token."""
    with mock.patch.object(CacheLayout, "choose", return_value=CacheLayout()):
        harness = Harness(kernels, model)
    assert not harness.engine.runner.graph_runner.cache.layout.is_hybrid
    return harness.generate(PROMPTS, 140, k=0, sampling=SEEDED)


def test_a_prompt_runs_in_half_the_cache_that_all_its_tokens_would_need(kernels, model, expected):
    num_pages_if_kept = 4 * 26
    harness = Harness(kernels, model, max_context=1640, kv_cache_size=num_pages_if_kept // 2 * LAYER_BYTES)
    assert_same_bits(harness.generate(PROMPTS[:1], 140, k=0, sampling=SEEDED), expected[:1])
    assert harness.engine.stats().kv_usage == 0

    with pytest.raises(StartError, match="a context of 1640 tokens needs"):
        Harness(kernels, model, max_context=1640, kv_cache_size=40 * LAYER_BYTES)


def test_accepted_branches_move_in_every_group_of_a_cache_full_of_nan(kernels, model, expected):
    harness = Harness(kernels, model, [oracle_for(PROMPTS, expected)])
    harness.engine.runner.graph_runner.cache.memory.fill_(0xFF)
    assert_same_bits(harness.generate(PROMPTS, 140, k=5, sampling=SEEDED), expected)
    assert harness.accepted > 200


def test_a_prefix_is_reused_with_its_window(kernels, model, expected):
    harness = Harness(kernels, model)
    harness.generate(PROMPTS[:1], 1, k=0, tenant="a")
    outputs = harness.generate(PROMPTS[:1], 140, k=0, sampling=SEEDED, tenant="a")
    assert outputs[0].cached == 1472
    assert_same_bits(outputs, expected[:1])


def test_a_draft_model_adds_bytes_to_token_pages_and_window_layers_use_them_too(kernels, model, expected):
    harness = Harness(kernels, model, [DrafterSettings("model", str(model))])
    cache = harness.engine.runner.graph_runner.cache
    assert cache.memory.shape[1] == 5 * LAYER_BYTES
    assert cache.layout.num_window_groups == 1
    assert_same_bits(harness.generate(PROMPTS, 140, k=3, sampling=SEEDED), expected)
    assert harness.accepted > 100


@pytest.mark.parametrize("swap_size", [0, 1 << 20])
def test_preempted_requests_keep_their_bits(kernels, model, swap_size):
    prompts = [list(prompt(seed, 40)) for seed in range(3)]
    expected = Harness(kernels, model).generate(prompts, 260, k=0, sampling=SEEDED)

    harness = Harness(
        kernels, model, [oracle_for(prompts, expected)], kv_cache_size=28 * LAYER_BYTES, swap_size=swap_size
    )
    assert_same_bits(harness.generate(prompts, 260, k=3, sampling=SEEDED), expected)
    stats = harness.engine.stats()
    assert stats.preemptions and harness.accepted
    assert bool(stats.swaps) == bool(swap_size)
