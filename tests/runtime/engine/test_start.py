"""A runtime that cannot start says why in one sentence."""

import json
import shutil

import pytest
import torch

import tiny_model
from specfleet_api.pod import Exit, StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.runner.startup.backend import choose_kernels


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(model, **settings):
    with pytest.raises(StartError) as caught:
        Engine(EngineSettings(str(model), **settings), CpuKernels(1))
    assert caught.value.code == Exit.MISCONFIGURED and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ({"attention_bias": True}, "biases"),
        ({"hidden_size": "wide"}, "config.json is invalid"),
        ({"intermediate_size": 256}, "gate_proj.weight has the shape [128, 64]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "already quantised"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
    ],
)
def test_a_configuration_that_we_cannot_honour_is_named(model, change, cause):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal(model)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(model, file):
    (model / file).write_bytes((model / file).read_bytes()[:-100])
    assert f"{file} is damaged" in refusal(model)
    (model / file).unlink()
    assert file.rpartition(".")[2] in refusal(model).partition("it has no")[2]


def test_a_missing_folder_is_named():
    assert "'/no/such/folder' is neither a folder" in refusal("/no/such/folder")


def test_a_drafter_with_another_tokenizer_is_named(model, tmp_path):
    other = tiny_model.write(tmp_path / "other", reverse_vocabulary=True)
    message = refusal(model, drafters=(DrafterSettings("model", str(other)),))
    assert str(other) in message and "tokenizers differ" in message


def test_a_context_beyond_the_model_or_the_cache_is_refused_with_the_figures(model):
    assert "513 tokens is beyond the 512" in refusal(model, max_context=513)
    assert "context of 512 tokens needs 0.15 MiB" in refusal(model, max_context=512, kv_cache_size=100_000)


def test_a_cache_larger_than_memory_is_refused_with_the_figures(model):
    assert "cache of 1048576.00 GiB does not fit in" in refusal(model, kv_cache_size=1 << 50)


def test_the_default_context_shrinks_to_a_small_cache(model):
    info = Engine(EngineSettings(str(model), kv_cache_size=100_000), CpuKernels(1)).info
    assert (info.kv_tokens, info.max_context) == (320, 304)


def test_padding_in_the_vocabulary_is_not_part_of_it(tmp_path):
    model = tiny_model.write(tmp_path, vocab_size=300)
    assert Engine(EngineSettings(str(model)), CpuKernels(1)).info.vocab_size == 258


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_an_error_and_not_a_quiet_fallback():
    with pytest.raises(StartError, match="GPU was asked for"):
        choose_kernels("cuda")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_containers_limit(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert resource_limits.num_threads(tmp_path) == threads
