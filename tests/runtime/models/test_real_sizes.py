"""The families with the published models' numbers of experts, heads and positions, but with narrow layers."""

import random

import pytest

from family_harness import all_cases, reference_logprobs
from thread_ranks import read_sharded
from transformers_reference import divergence, load, read_with

CASES = all_cases()
ONE_LAYER_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {
    "deepseek-v3": {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    "kimi-k2": {"n_routed_experts": 384, "num_experts_per_tok": 8},
    "minimax-m2": {"num_local_experts": 256, "num_experts_per_tok": 8, "num_hidden_layers": 1},
    "qwen3.5-moe": ONE_LAYER_OF_EACH | {"num_experts": 512, "num_experts_per_tok": 10},
    "gpt-oss": {"num_local_experts": 128, "num_experts_per_tok": 4, "experts_per_token": 4},
    "llama4-text-maverick": {"num_local_experts": 128},
    # In a second layer, attention would spread each near tie between experts to all the later tokens.
    "gemma4-moe": {"num_experts": 128, "top_k_experts": 8, "num_hidden_layers": 1, "layer_types": ["full_attention"]},
}
# Each of these has fewer KV heads than the eight ranks.
HEADS = {
    "qwen3.5": {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 12},
    "gemma4-moe": {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
    "gemma4-e2b": {"num_attention_heads": 8},
    "minimax-m2": {"num_attention_heads": 24, "num_key_value_heads": 4},
    "gpt-oss": {"num_attention_heads": 16},
}
GPT_OSS_YARN = CASES["gpt-oss"].config["rope_parameters"] | {"factor": 32.0, "original_max_position_embeddings": 4096}
LONG_CONTEXTS = {
    "llama4-text-maverick": {"attention_chunk_size": 8192, "floor_scale": 8192, "max_position_embeddings": 16384},
    "gpt-oss": {"sliding_window": 128, "rope_parameters": GPT_OSS_YARN, "max_position_embeddings": 131072},
    "qwen3.5": {"max_position_embeddings": 16384},
}

pytestmark = pytest.mark.slow


def write(name, changes, folder, num_tokens):
    """Returns some tokens, and transformers' log-probabilities after each."""
    tokens = random.Random(0).choices(range(256), k=num_tokens)
    return tokens, reference_logprobs(CASES[name].write(folder, **changes), tokens)


def typical_error(ours, expected):
    """With many experts, near ties are common, and rounding may choose the other for some tokens."""
    return (ours - expected).abs().amax(1).quantile(0.75)


@pytest.mark.parametrize("name", EXPERTS)
def test_hundreds_of_experts_match_transformers(tmp_path, name):
    tokens, expected = write(name, EXPERTS[name], tmp_path, num_tokens=100)
    assert typical_error(read_with(load(tmp_path, threads=1), tokens), expected) < CASES[name].max_error


@pytest.mark.parametrize("name", HEADS)
def test_eight_ranks_with_copies_of_kv_heads_match_transformers(tmp_path, name):
    tokens, expected = write(name, HEADS[name], tmp_path, num_tokens=70)
    assert typical_error(read_sharded(tmp_path, 8, tokens=tokens), expected) < CASES[name].max_error
    with_fp8_cache = read_sharded(tmp_path, 8, fp8_cache=True, tokens=tokens)
    assert divergence(with_fp8_cache, expected) < CASES[name].max_fp8_divergence


@pytest.mark.parametrize("name", LONG_CONTEXTS)
def test_positions_past_8192_match_transformers(tmp_path, name):
    tokens, expected = write(name, LONG_CONTEXTS[name], tmp_path, num_tokens=8300)
    model = load(tmp_path, threads=1)
    assert typical_error(read_with(model, tokens)[8192:], expected[8192:]) < CASES[name].max_error
    with_fp8_cache = read_with(model, tokens, fp8_cache=True)
    assert divergence(with_fp8_cache[8192:], expected[8192:]) < CASES[name].max_fp8_divergence
