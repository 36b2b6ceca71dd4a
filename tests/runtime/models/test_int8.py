"""INT8 weights through the engine. `make test-slow` runs every family with them, in test_families.py."""

import json
import random

import pytest
import torch

import random_heads
import tiny_model
from engine_harness import Harness, Oracle, assert_same_bits
from fp8_checkpoints import write_fp8_copy
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.quantization.int8 import INT8, smoothing_factors
from specfleet_runtime.loading.quantization.registry import check_int8_suits
from specfleet_runtime.sampling.params import SamplingParams
from transformers_reference import divergence, expected_for, load, read_with

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (3, 59, 100)]
SAMPLING = SamplingParams(0.8, seed=5)
MAX_TOKENS = 14
# Every product has several groups of inputs, and most have a last group of half the width.
DENSE = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = DENSE | {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
ALL_INT8 = {"weights": "int8", "kv_cache": "int8"}


def test_int8_is_closer_to_transformers_than_fp8_and_takes_the_planned_bytes(tmp_path):
    tiny_model.write(tmp_path, **DENSE, tie_word_embeddings=True)
    expected = expected_for(tmp_path, PROMPTS[-1])
    with_int8 = divergence(read_with(load(tmp_path, weight_format=INT8), PROMPTS[-1]), expected)
    with_fp8 = divergence(read_with(load(tmp_path, fp8=True), PROMPTS[-1]), expected)
    assert with_int8 < with_fp8 / 2
    assert_predicted_bytes_are_exact(tmp_path, fp8=False, tp_size=1, pp_size=1, weights="int8")


def test_smoothing_shrinks_a_large_input_and_gives_padding_a_finite_factor():
    matrix = torch.ones(4, 64, dtype=torch.bfloat16)
    matrix[:, 20:] = 0
    energy = matrix[0].float()
    energy[0] = 100
    factors = smoothing_factors(matrix, energy)
    assert factors[0] / factors[1] == pytest.approx(100**-0.25, rel=0.02)
    assert (factors[20:] == 1).all()


@pytest.mark.parametrize("config", [DENSE, EXPERTS], ids=["dense", "experts"])
def test_logit_bits_do_not_depend_on_k_or_on_the_batch(tmp_path, config):
    oracle = Oracle()
    harness = Harness(CpuKernels(2), tiny_model.write(tmp_path, **config), [oracle], warm=False, **ALL_INT8)
    alone = [harness.generate([prompt], MAX_TOKENS, 0, SAMPLING)[0] for prompt in PROMPTS]
    oracle.texts = [prompt + output.tokens for prompt, output in zip(PROMPTS, alone, strict=True)]
    assert (harness.engine.info.weights, harness.engine.info.activations) == ("int8", "int8")

    for k in (0, 1, 5):
        accepted_before = harness.accepted
        assert_same_bits(harness.generate(PROMPTS, MAX_TOKENS, k, SAMPLING), alone)
        assert k == 0 or harness.accepted - accepted_before > MAX_TOKENS


@pytest.mark.parametrize("drafter_type", ["model", "eagle3"])
def test_a_drafter_follows_the_target_and_is_accepted(tiny, tmp_path, drafter_type):
    folder = tiny
    if drafter_type == "eagle3":
        folder = tmp_path / "head"
        random_heads.eagle3(folder, json.loads((tiny / "config.json").read_text()), 258)
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings(drafter_type, str(folder))], **ALL_INT8)
    hot = SamplingParams(temperature=5.0, seed=4)  # The shared noise decides most tokens, so a random head drafts well.

    assert_same_bits(harness.generate(PROMPTS, MAX_TOKENS, 3, hot), harness.generate(PROMPTS, MAX_TOKENS, 0, hot))

    assert harness.accepted > MAX_TOKENS
    [drafter] = harness.engine.runner._speculator._drafters
    assert drafter._model.weight_format_name == "int8"


def test_a_quantised_checkpoint_is_refused_by_name_before_any_weight_is_read(tmp_path):
    folder = write_fp8_copy(tiny_model.write(tmp_path / "model"), "fp8-blocks")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(StartError, match="already quantised to FP8, and INT8 needs"):
        Harness(CpuKernels(1), folder, weights="int8")


@pytest.mark.parametrize(
    ("device_type", "options", "message"),
    [
        ("cuda", ALL_INT8, "INT8 weights run only on CPU"),
        ("cuda", {"kv_cache": "int8"}, "INT8 KV cache runs only on CPU"),
        ("cpu", ALL_INT8 | {"activations": "fp8"}, "come with INT8"),
        ("cpu", ALL_INT8 | {"activations": "bf16"}, "come with INT8"),
    ],
)
def test_a_gpu_or_other_activations_are_refused(tiny, device_type, options, message):
    settings = EngineSettings(str(tiny), **options)
    with pytest.raises(StartError, match=message):
        check_int8_suits(settings, Checkpoint(str(tiny)), device_type)
