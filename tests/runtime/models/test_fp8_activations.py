"""Which products take FP8 activations, and that the logits keep their bits with them."""

import json
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import random_heads
import tiny_model
from engine_harness import Harness, Oracle, assert_same_bits
from fp8_checkpoints import FP8_SCHEME, configure, write_fp8_copy
from ranks import sharded
from serving import Server, fetch
from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.quantization.registry import declared_formats
from specfleet_runtime.models import registry
from specfleet_runtime.sampling.params import SamplingParams
from transformers_reference import divergence, expected_for, load, read_with

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (3, 59, 100)]
SAMPLING = SamplingParams(0.8, seed=5)
MAX_TOKENS = 14
# Every product has several blocks of inputs, and most have a last block of half the width.
DENSE = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = DENSE | {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
DENSE_THEN_EXPERTS = DENSE | {
    "family": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 384,
    "mlp_only_layers": [0],
}
ALL_FP8 = {"weights": "fp8", "activations": "fp8"}
DECLARES_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def compressed_tensors(*input_schemes):
    groups = [{"weights": FP8_SCHEME, "input_activations": scheme} for scheme in input_schemes]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}


def packed_weights(folder, weight_format, activations):
    """Loads a model. For each kind of weight, returns its shape and whether it takes FP8 activations."""
    kernels = CpuKernels(1)
    pack_experts = kernels.pack_experts  # `pack_weight` calls it too.
    packed = set()

    def record(matrices, num_experts, gated, fp8_activations=False):
        def record_each():
            for matrix in matrices:
                packed.add((tuple(matrix.data.shape), fp8_activations))
                yield matrix

        return pack_experts(record_each(), num_experts, gated, fp8_activations)

    with mock.patch.object(kernels, "pack_experts", record):
        registry.load(Checkpoint(str(folder)), LoadConfig(kernels, weight_format, 16, activations=activations))
    return packed


@pytest.mark.parametrize(
    ("config", "declared"),
    [
        (DECLARES_FP8, "fp8"),
        (DECLARES_FP8 | {"activation_scheme": "static"}, "fp8"),
        ({"quant_method": "fp8"}, "bf16"),
        (compressed_tensors(FP8_SCHEME | {"dynamic": True}), "fp8"),
        (compressed_tensors(None), "bf16"),
        (compressed_tensors(None, FP8_SCHEME), "bf16"),
        (compressed_tensors({"type": "int", "num_bits": 8}), "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": None}, "bf16"),
    ],
)
def test_a_checkpoints_declaration_is_read(tiny, config, declared):
    checkpoint = Checkpoint(str(tiny))
    checkpoint.config["quantization_config"] = config
    assert declared_formats(checkpoint).activations == declared


@pytest.mark.parametrize(
    ("setting", "multiplies_fp8", "chosen"),
    [(None, True, "fp8"), (None, False, "bf16"), ("bf16", True, "bf16"), ("fp8", False, "fp8")],
)
def test_a_declaration_counts_only_without_a_setting_and_on_a_device_that_multiplies_fp8(
    tmp_path, setting, multiplies_fp8, chosen
):
    folder = write_fp8_copy(tiny_model.write(tmp_path / "model"), "fp8-blocks")
    configure(folder, quantization_config=DECLARES_FP8 | {"weight_block_size": [128, 128]})
    with mock.patch.object(CpuKernels, "multiplies_fp8", multiplies_fp8):
        assert load(folder, activations=setting).activations == chosen
        assert any(is_fp8 for _, is_fp8 in packed_weights(folder, BF16, setting)) == (chosen == "fp8")


def test_quantizing_the_weights_does_not_by_itself_round_the_activations(tiny):
    with mock.patch.object(CpuKernels, "multiplies_fp8", True):
        assert load(tiny, fp8=True).activations == "bf16"


def test_fp8_activations_with_16_bit_weights_are_refused_before_any_weight_is_read(tmp_path):
    tiny_model.write(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(StartError, match=r"set model.weights \(--weights\) to fp8"):
        Harness(CpuKernels(1), tmp_path, activations="fp8")


def test_the_layers_take_fp8_activations_but_not_the_lm_head_or_a_router_that_is_stored_in_fp8(tmp_path):
    tiny_model.write(tmp_path, **EXPERTS)
    tensors = load_file(tmp_path / "model.safetensors")
    routers = [name for name in tensors if name.endswith(".gate.weight")]
    for name in routers:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(1)
    save_file(tensors, tmp_path / "rewritten")
    (tmp_path / "rewritten").replace(tmp_path / "model.safetensors")

    packed = packed_weights(tmp_path, FP8, "fp8")

    layer_shapes = {(512, 192), (192, 256), (768, 192), (192, 384)}  # qkv, output, gate with up, and down
    assert routers
    assert {shape for shape, is_fp8 in packed if is_fp8} == layer_shapes
    assert not {shape for shape, is_fp8 in packed if not is_fp8} & layer_shapes


def test_a_matrix_that_a_checkpoint_left_in_16_bits_keeps_bf16_activations(tmp_path):
    folder = write_fp8_copy(tiny_model.write(tmp_path / "model", **DENSE), "compressed-channel", skip=["down_proj"])
    assert {((192, 384), False), ((768, 192), True)} <= packed_weights(folder, BF16, "fp8")


def test_the_logits_move_a_little(tmp_path):
    tiny_model.write(tmp_path, **DENSE)
    expected = expected_for(tmp_path, PROMPTS[-1])
    with_bf16 = divergence(read_with(load(tmp_path, fp8=True), PROMPTS[-1]), expected)
    with_fp8 = divergence(read_with(load(tmp_path, fp8=True, activations="fp8"), PROMPTS[-1]), expected)
    assert with_bf16 < with_fp8 < 3 * with_bf16


def assert_same_bits_at_every_k(harness, oracle):
    alone = [harness.generate([prompt], MAX_TOKENS, 0, SAMPLING)[0] for prompt in PROMPTS]
    oracle.texts = [prompt + output.tokens for prompt, output in zip(PROMPTS, alone, strict=True)]
    assert harness.engine.info.activations == "fp8"

    for k in (0, 1, 3, 5):
        accepted_before = harness.accepted
        assert_same_bits(harness.generate(PROMPTS, MAX_TOKENS, k, SAMPLING), alone)
        assert_same_bits(harness.generate(PROMPTS[1:2], MAX_TOKENS, k, SAMPLING), alone[1:2])
        assert k == 0 or harness.accepted - accepted_before > MAX_TOKENS


@pytest.mark.parametrize("config", [DENSE, EXPERTS], ids=["dense", "experts"])
def test_logit_bits_do_not_depend_on_k_or_on_the_batch(tmp_path, config):
    oracle = Oracle()
    harness = Harness(CpuKernels(2), tiny_model.write(tmp_path, **config), [oracle], **ALL_FP8)
    assert_same_bits_at_every_k(harness, oracle)


def test_logit_bits_do_not_depend_on_them_on_two_tensor_ranks_either(tmp_path):
    oracle = Oracle()
    with sharded(tiny_model.write(tmp_path, **DENSE_THEN_EXPERTS), 2, 1, [oracle], **ALL_FP8) as harness:
        assert_same_bits_at_every_k(harness, oracle)


@pytest.mark.parametrize("drafter_type", ["model", "eagle3"])
def test_a_drafter_with_layers_of_its_own_follows_the_target_and_is_accepted(tiny, tmp_path, drafter_type):
    folder = tiny
    if drafter_type == "eagle3":
        folder = tmp_path / "head"
        random_heads.eagle3(folder, json.loads((tiny / "config.json").read_text()), 258)
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings(drafter_type, str(folder))], **ALL_FP8)
    hot = SamplingParams(temperature=5.0, seed=4)  # The shared noise decides most tokens, so a random head drafts well.

    assert_same_bits(harness.generate(PROMPTS, MAX_TOKENS, 3, hot), harness.generate(PROMPTS, MAX_TOKENS, 0, hot))

    assert harness.accepted > MAX_TOKENS
    [drafter] = harness.engine.runner._speculator._drafters
    assert drafter._model.activations == "fp8"


@pytest.mark.slow
def test_serve_reports_its_activations_and_refuses_a_stage_with_others(tiny, tmp_path_factory):
    def serve(*flags):
        shared_flags = ("--kv-cache-size=4Mi", "--weights=fp8", "--pipeline-parallel=2")
        return Server(tmp_path_factory.mktemp("server"), tiny, *shared_flags, *flags)

    with serve("--activations=fp8", "--stage=0", "--group-port=0") as first:
        port = first.wait_for_log(r"other stages on 127.0.0.1:(\d+)\n")
        join_flags = ("--stage=1", "--leader=127.0.0.1", f"--group-port={port}")
        with serve(*join_flags, "--activations=bf16") as stranger:
            assert stranger.process.wait(120) == Exit.MISCONFIGURED
            assert "'bf16' for --activations" in stranger.termination_log.read_text()

        with serve(*join_flags, "--activations=fp8"):
            _, stats = fetch(f"{first.ready().admin}/stats")
            assert json.loads(stats)["info"]["activations"] == "fp8"
