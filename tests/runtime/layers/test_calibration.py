"""Calibration keeps FP8 accurate. The FP8 cache is the default, so no checkpoint may break it."""

import random
from pathlib import Path

import pytest
import torch

import accuracy
import tiny_model
from engine_harness import Harness, assert_same_bits, oracle_for
from planned_bytes import allocated_page_bytes
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.layers import linear
from specfleet_runtime.layers.attention import Attention
from specfleet_runtime.layers.lm_head import LMHead
from specfleet_runtime.loading.checkpoint import Checkpoint
from transformers_reference import divergence, expected_for, load, read_with

TOKENS = random.Random(0).choices(range(256), k=2000)
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = {"max_position_embeddings": 32768, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def bias_keys(elements, size):
    def edit(model):
        for layer in model.model.layers:
            bias = layer.self_attn.k_proj.bias
            bias[elements] = size * torch.randn_like(bias[elements]).sign()

    return edit


def enlarge_values(model):
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= 4096
        layer.self_attn.o_proj.weight /= 4096


def enlarge_some_keys(model):
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight[5::32] *= 4096
        layer.self_attn.q_norm.weight[5::32] /= 4096


HAZARDS = {
    "bias-in-slow-pairs": ("qwen2", bias_keys(slice(20, 32), 500)),
    "bias-in-fast-pairs": ("qwen2", bias_keys(slice(0, 8), 60)),
    "bias-everywhere": ("qwen2", bias_keys(slice(None), 30)),
    "values-above-448": ("llama", enlarge_values),
    "keys-above-448": ("qwen3", enlarge_some_keys),
}


def write(folder, hazard):
    family, edit = HAZARDS[hazard]
    return tiny_model.write(folder, family=family, edit=edit, **LONG)


def shared_key_offsets_in_use(model):
    return [layer.attention.has_shared_key_offset for layer in model.layers.values()]


@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_fp8_cache_stays_close_to_the_16_bit_one_to_the_end_of_a_long_context(tmp_path, monkeypatch, hazard):
    expected = expected_for(write(tmp_path, hazard), TOKENS)

    def late_divergence(model, fp8_cache):
        return divergence(read_with(model, TOKENS, fp8_cache)[-500:], expected[-500:])

    model = load(tmp_path)
    calibrated = late_divergence(model, fp8_cache=True)
    assert calibrated < late_divergence(model, fp8_cache=False) + 2e-3
    assert all(shared_key_offsets_in_use(model)) == hazard.startswith("bias")

    if hazard != "values-above-448":  # For that one, each token's own scale is enough.
        monkeypatch.setattr(Attention, "calibrate", lambda *_: None)
        assert late_divergence(load(tmp_path), fp8_cache=True) > 10 * calibrated


def test_a_model_with_a_shared_key_offset_has_the_same_bits_at_every_k(tmp_path):
    prompts = [TOKENS[:60], TOKENS[100:225]]
    plain = Harness(CpuKernels(2), write(tmp_path, "bias-everywhere"), []).generate(prompts, 12, 0)
    harness = Harness(CpuKernels(2), tmp_path, [oracle_for(prompts, plain)])
    assert_same_bits(harness.generate(prompts, 12, 5), plain)
    assert harness.engine.stats().accepted_by_depth[4] > 0
    assert harness.engine.info.kv_cache == "fp8"


@pytest.mark.parametrize("hazard", ["bias-everywhere", "keys-above-448"])
def test_calibration_depends_on_no_setting(tmp_path, hazard):
    expected = read_with(load(write(tmp_path, hazard), fp8=True), TOKENS[:20], True)
    assert torch.equal(
        read_with(load(tmp_path, True, threads=1, max_num_tokens=20, max_model_len=21), TOKENS[:20], True), expected
    )


def test_the_fp8_cache_holds_at_least_1_85_times_the_tokens(tmp_path):
    model = load(write(tmp_path, "bias-everywhere"))
    bytes_by_dtype = {}
    for dtype in ("bf16", "fp8"):
        specs = model.kv_cache_specs(dtype)
        bytes_by_dtype[dtype] = allocated_page_bytes(model.load_config.kernels, specs)
        assert bytes_by_dtype[dtype] == page_bytes(specs)
    assert bytes_by_dtype["bf16"] / bytes_by_dtype["fp8"] >= 1.85


@pytest.mark.hub
def test_calibration_reduces_the_error_on_real_weights_without_a_shared_key_offset(monkeypatch):
    tokens = Checkpoint(SMALL).tokenizer.encode(Path(accuracy.__file__).with_suffix(".txt").read_text()).ids[:400]
    expected = expected_for(SMALL, tokens)

    def cache_and_weight_errors():
        fp8_model = load(SMALL, fp8=True)
        bf16_model = load(SMALL)
        assert not any(shared_key_offsets_in_use(fp8_model) + shared_key_offsets_in_use(bf16_model))
        return divergence(read_with(bf16_model, tokens, True), expected), divergence(
            read_with(fp8_model, tokens), expected
        )

    cache_error, weight_error = cache_and_weight_errors()
    monkeypatch.setattr(Attention, "calibrate", lambda *_: None)
    monkeypatch.setattr(LMHead, "calibrate", lambda *_: None)
    monkeypatch.setattr(linear, "input_importance", lambda x, real=linear.input_importance: torch.ones_like(real(x)))
    uncalibrated_cache_error, uncalibrated_weight_error = cache_and_weight_errors()
    assert cache_error < 0.7 * uncalibrated_cache_error
    assert weight_error < 0.7 * uncalibrated_weight_error
