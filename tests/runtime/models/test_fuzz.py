"""A checkpoint or a drafter's heads, damaged in any file, either load or are refused in a sentence."""

import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import random_heads
import tiny_model
from fuzzing import altered, damaged, fuzz
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.models import registry
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.drafters.registry import drafter_class

ROPES = {
    "llama": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "qwen2": {"rope_type": "yarn", "factor": 4.0},
}
EXPERTS = {"num_experts_per_tok": 2}
OPTIONS = {
    "llama": {},
    "mistral": {"sliding_window": 64},
    "qwen2": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64},
    "granitemoe": EXPERTS | {"num_local_experts": 4},
}


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def write(family, options):
        if family in ROPES:
            options = {"rope_parameters": ROPES[family] | {"rope_theta": 1e4, "original_max_position_embeddings": 128}}
        return tiny_model.write(tmp_path_factory.mktemp(family), family=family, shard_size="100KB", **options)

    return {family: write(family, options) for family, options in OPTIONS.items()}


def load(folder, kernels):
    checkpoint = Checkpoint(str(folder))
    return checkpoint, registry.load(checkpoint, LoadConfig(kernels, BF16, 16, 128))


@contextmanager
def copy_with_file(folder, name, content):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        Path(scratch, name).write_bytes(content)
        yield Path(scratch)


def damaged_versions_of(path):
    if path.suffix == ".json":
        return altered(json.loads(path.read_text())).map(json.dumps).map(str.encode)
    data = path.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    return damaged(data[:header_end]).map(lambda header: header + data[header_end:])


@fuzz(150)
@given(st.sampled_from([*OPTIONS]), st.sampled_from(["config.json"] * 6 + ["*.index.json", "*-00001-*"]), st.data())
def test_a_damaged_checkpoint_loads_or_is_refused(models, kernels, family, pattern, data):
    [path] = models[family].glob(pattern)
    with copy_with_file(models[family], path.name, data.draw(damaged_versions_of(path))) as folder:
        try:
            _, model = load(folder, kernels)
        except StartError as refusal:
            assert "cannot be loaded" in str(refusal)
            return
        assert model.vocab_size > 0
        assert model.max_model_len > 1
        assert model.layer_indices


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [("head_dim", 512, 514), ("num_local_experts", 512, 513), ("max_position_embeddings", 2**24, 2**24 + 1)],
)
def test_a_size_is_accepted_up_to_its_limit_and_no_further(models, name, inside, outside):
    checkpoint = Checkpoint(str(models["granitemoe"]))
    checkpoint.config[name] = inside
    assert registry.describe(checkpoint)
    checkpoint.config[name] = outside
    with pytest.raises(StartError, match=str(outside)):
        registry.describe(checkpoint)


@pytest.mark.parametrize("name", ["a" * 512, "~nobody-at-all/a/b"])
def test_a_name_that_can_be_no_folder_is_refused_in_a_sentence(name):
    with pytest.raises(StartError, match="neither a folder nor a hub name"):
        Checkpoint(name)


@pytest.fixture(scope="module")
def target(models, kernels):
    return TargetModel(
        *load(models["mistral"], kernels), DeviceTokenBuffer(kernels.device), BatchLimits(16, 4, 8, 4), "bf16"
    )


@pytest.fixture(scope="module")
def heads(target, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("medusa", "eagle3")}
    random_heads.medusa(folders["medusa"], target.checkpoint.config)
    random_heads.eagle3(folders["eagle3"], target.checkpoint.config, 99)
    config = folders["eagle3"] / "config.json"  # in the layout of speculators
    nested = {"transformer_layer_config": json.loads(config.read_text()), "eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
    config.write_text(json.dumps(nested))
    return folders


ODD_TENSORS = st.sampled_from(
    [
        None,
        "text",
        [1],
        torch.zeros(()),
        torch.zeros(0, 64),
        torch.zeros(99),
        torch.zeros(258, 64),
        torch.ones(64).bool(),
    ]
)


@fuzz(80)
@given(st.sampled_from(["medusa", "eagle3"]), st.booleans(), st.data())
def test_damaged_heads_load_or_are_refused(target, heads, kind, in_config, data):
    config = heads[kind] / "config.json"
    with copy_with_file(
        heads[kind], config.name, data.draw(damaged_versions_of(config)) if in_config else config.read_bytes()
    ) as folder:
        if not in_config:
            [weights] = folder.glob("*.safetensors")
            torch.save(data.draw(altered(load_file(weights), ODD_TENSORS)), folder / "pytorch_model.bin")
            weights.unlink()
        with suppress(StartError):
            assert drafter_class(kind).load(DrafterSettings(kind, str(folder)), target).hidden_state_layers
