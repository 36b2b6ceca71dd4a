"""Reading checkpoints: their FP8 formats, their files, and the memory that loading takes."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch

import tiny_model
from engine_harness import Harness
from fp8_checkpoints import VARIANTS, compressed_tensors_config, configure, write_fp8_copy
from specfleet_api.pod import StartError
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.reference import ReferenceKernels, dequantize_weight
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig, Shard
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS, MatrixSpec
from transformers_reference import divergence, expected_for, load, read_with

TOKENS = random.Random(0).choices(range(256), k=100)
WIDE = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 128, "initializer_range": 0.04}


def load_error_of(folder, **options):
    with pytest.raises(StartError) as caught:
        load(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_fp8_checkpoint_keeps_its_own_bytes_and_scales(tmp_path, variant):
    exact = tiny_model.write(tmp_path / "exact", **WIDE)
    stored = write_fp8_copy(exact, variant)
    torch.testing.assert_close(read_with(load(stored), TOKENS), expected_for(exact, TOKENS), rtol=0, atol=0.03)
    assert Harness(CpuKernels(1), stored, warm=False).engine.info.weights == "fp8"

    # Asking for FP8 quantises nothing a second time, and a rank's slice has the scales of its own blocks.
    name = "model.layers.1.self_attn.o_proj"
    expected = Checkpoint(str(exact)).read(f"{name}.weight")
    loader = WeightLoader(
        Checkpoint(str(stored)),
        LoadConfig(ReferenceKernels(), FP8, max_num_tokens=1, shard=Shard(tp_rank=1, tp_size=2)),
    )
    for axis in (OUTPUT_AXIS, INPUT_AXIS):
        spec = MatrixSpec(name, 256, 256, split_axis=axis, local_range=loader.split.local_features(256))
        matrix = loader.fuse(loader.read_matrices("", [spec])).unpacked
        assert matrix.data.dtype == torch.uint8
        assert torch.equal(dequantize_weight(matrix.data, matrix.scales), expected.chunk(2, axis)[1])


@pytest.mark.parametrize(
    ("config", "skipped"),
    [
        (WIDE, ["k_proj", "layers.0.mlp.up"]),
        (WIDE | {"head_dim": 96, "hidden_size": 200}, []),
        (WIDE | {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 192}, []),
    ],
    ids=["some-matrices-left-alone", "blocks-that-padding-cuts", "experts"],
)
def test_block_scales_are_right_with_unquantized_matrices_padding_and_experts(tmp_path, config, skipped):
    exact = tiny_model.write(tmp_path / "exact", **config)
    ours = read_with(load(write_fp8_copy(exact, "fp8-blocks", skipped)), TOKENS)
    assert divergence(ours, expected_for(exact, TOKENS)) < 2e-5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, "already quantised with 'hqq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "already quantised with 'e5m2'"),
        (compressed_tensors_config(type="int"), "8-bit weights of type 'int'"),
        (compressed_tensors_config() | {"transform_config": {"config_groups": {}}}, "transforms"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "[2, 2], which fits no tiling of [256, 256]"),
        ("fp8", "is invalid"),
    ],
)
def test_other_quantizations_are_refused_by_name(tmp_path, config, cause):
    stored = write_fp8_copy(tiny_model.write(tmp_path / "exact", **WIDE), "fp8-blocks")
    configure(stored, quantization_config=config)
    assert cause in load_error_of(stored)


def test_only_the_files_in_the_index_are_read_and_a_bad_one_is_named(tmp_path):
    whole = tiny_model.write(tmp_path / "whole")
    sharded = tiny_model.write(tmp_path / "sharded", shard_size="60KB")
    shards = sorted(sharded.glob("model-*.safetensors"))
    shutil.copy(tiny_model.write(tmp_path / "other", seed=1) / "model.safetensors", sharded / "model-old.safetensors")
    assert len(shards) > 3
    assert torch.equal(read_with(load(sharded), TOKENS), read_with(load(whole), TOKENS))

    os.truncate(shards[2], shards[2].stat().st_size - 1)
    assert f"{shards[2].name} is damaged or cut short" in load_error_of(sharded)
    shards[2].unlink()
    assert f"it has no {shards[2].name}" in load_error_of(sharded)
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../whole/model.safetensors"}}')
    assert "'../whole/model.safetensors', which is not beside it" in load_error_of(sharded)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    configure(tiny_model.write(tmp_path), **sizes, **experts, head_dim=128, num_hidden_layers=32, vocab_size=32000)
    real_fetch = hub.fetch

    def fetch_without_weights(name, revision, weights):
        assert not weights
        return real_fetch(name, revision, weights=False)

    monkeypatch.setattr(hub, "fetch", fetch_without_weights)
    message = load_error_of(tmp_path, get_free_bytes=lambda: 8 << 30)  # Mixtral 8x7B has 46.7e9 weights
    assert "need 87.00 GiB (43.67 with fp8 weights), and 8.00 GiB of memory is free" in message
    configure(tmp_path, num_hidden_layers=1024, hidden_size=2**16)
    with pytest.raises(StartError, match="of memory is free"):
        Harness(CpuKernels(1), tmp_path)


PRINT_PEAK_MEMORY = """
import re, sys
from pathlib import Path
from transformers_reference import load

def status_bytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

load(sys.argv[1], fp8=True)  # compiles the kernels
models = []
for fp8 in (True, False):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = status_bytes("VmRSS")
    models.append(load(sys.argv[2], fp8=fp8, max_num_tokens=16))
    print(status_bytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_no_more_than_the_final_weights_and_one_file(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    small = tiny_model.write(tmp_path / "small")
    large = tiny_model.write(tmp_path / "large", shard_size="32MB", **sizes)
    file_sizes = [file.stat().st_size for file in large.glob("*.safetensors")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-Pc", PRINT_PEAK_MEMORY, small, large], env=env)
    fp8_peak, bf16_peak = map(int, output.split())

    assert len(file_sizes) >= 5
    assert 0.9 * sum(file_sizes) < bf16_peak < sum(file_sizes) + max(file_sizes)
    assert 0.4 * sum(file_sizes) < fp8_peak < sum(file_sizes) / 2 + max(file_sizes)
