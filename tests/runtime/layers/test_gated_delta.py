"""Gated delta layers in quantised checkpoints, and the shapes that are refused. test_families.py has the rest."""

import json
import random
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file

import tiny_model
from family_harness import all_cases
from four_bit_checkpoints import write_four_bit_copy
from fp8_checkpoints import configure, write_fp8_copy
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_api.pod import StartError
from specfleet_runtime.sizing.planned_model import PlannedModel
from thread_ranks import read_sharded
from transformers_reference import divergence, expected_for, load, read_with

TOKENS = random.Random(0).choices(range(256), k=40)
# The heads are as wide as the real ones, which is one block of an FP8 checkpoint.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.04,
}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
QUANTIZED = ("in_proj_qkv.weight", "in_proj_z.weight", "in_proj_qkvz.weight", "_proj.weight")
MAX_DIVERGENCE = 1e-4


def declare(folder, **declaration):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    configure(folder, quantization_config=config | declaration)


def write_fp8_blocks(folder):
    """As Qwen publishes them."""
    return write_fp8_copy(folder, "fp8-blocks", only=QUANTIZED)


def write_nvfp4(folder):
    return write_four_bit_copy(folder, "modelopt-nvfp4", only=QUANTIZED)


def write_nvfp4_experts(folder):
    """As NVIDIA publishes Qwen3.5."""
    stored = write_four_bit_copy(folder, "modelopt-nvfp4", skip=["_attn", "shared_expert"])
    declare(stored, ignore=["lm_head", "*.linear_attn*", "*.self_attn*", "*.mlp.shared_expert*"])
    return stored


def write_mixed_precision(folder):
    """As NVIDIA publishes Qwen3.6. The queries, keys and values share a scale, and the gates have another."""
    with_nvfp4_mlps = write_four_bit_copy(folder, "modelopt-nvfp4", skip=["_attn"])
    # This leaves the dequantised values in `folder`, and the next call chooses the same scales.
    shutil.rmtree(write_fp8_copy(folder, "fp8-tensor", skip=["mlp"], only=QUANTIZED))
    stored = write_fp8_copy(with_nvfp4_mlps, "fp8-tensor", skip=["mlp"], only=QUANTIZED)

    layers = {}
    for name in load_file(stored / "model.safetensors"):
        if name.endswith(".weight_scale"):
            scheme = {"quant_algo": "W4A16_NVFP4", "group_size": 16} if ".mlp." in name else {"quant_algo": "FP8"}
            layers[name.removesuffix(".weight_scale")] = scheme
    configure(stored, quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    return stored


@pytest.mark.parametrize(
    ("name", "changes", "quantize"),
    [
        ("qwen3.5", {}, write_fp8_blocks),
        ("qwen3.5", {}, write_mixed_precision),
        ("qwen3.5-moe", EXPERTS, write_nvfp4_experts),
        ("qwen3-next", EXPERTS, write_fp8_blocks),
        ("qwen3-next", EXPERTS, write_nvfp4),
    ],
)
def test_a_quantized_model_runs_as_its_dequantized_copy_whole_and_over_ranks(tmp_path, name, changes, quantize):
    exact = tmp_path / "exact"
    replace(all_cases()[name], publish=None).write(exact, **SIZES, **changes)  # Each expert has tensors of its own.
    stored = quantize(exact)

    expected = expected_for(exact, TOKENS)
    assert divergence(read_with(load(stored, threads=1), TOKENS), expected) < MAX_DIVERGENCE
    assert divergence(read_sharded(stored, 2, tokens=TOKENS), expected) < MAX_DIVERGENCE
    assert_predicted_bytes_are_exact(stored, fp8=False, tp_size=2, pp_size=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_key_head_dim": 256, "linear_value_head_dim": 256}, "keys of 256 elements with values of 256"),
        ({"linear_value_head_dim": 128}, "keys of 64 elements with values of 128"),
        ({"linear_num_value_heads": 3}, "3 gated delta heads with 2 for keys"),
        ({"linear_conv_kernel_dim": 2}, "a convolution over 2 tokens"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_other_shapes_and_gates_are_refused_by_name(tmp_path, changes, cause):
    case = all_cases()["qwen3-next"]
    config = tiny_model.CONFIG | case.config | changes | {"model_type": case.model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=cause):
        PlannedModel(str(tmp_path))
