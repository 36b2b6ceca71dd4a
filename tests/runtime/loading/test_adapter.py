"""LoRA adapters that peft wrote, beside peft's own forward pass and merge."""

import json
import random
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from engine_harness import Harness
from family_harness import all_cases, reference_logprobs
from fp8_checkpoints import configure
from specfleet_api.pod import StartError
from specfleet_cli.main import app
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.adapter.checkpoint import open_checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.int8 import INT8
from specfleet_runtime.models import registry
from specfleet_runtime.sizing.planned_model import PlannedModel
from thread_ranks import read_sharded
from transformers_reference import divergence, read_with

TOKENS = random.Random(0).choices(range(256), k=40)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TIED = {"tie_word_embeddings": True}
# With fewer, rounding decides a near tie between two experts.
ALL_EXPERTS_CHOSEN = {"num_experts_per_tok": 6, "experts_per_token": 6}
MAX_DIVERGENCE = 2e-4

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def write_adapter(tmp_path, family="llama", model_config=None, **settings):
    """Writes a model and an adapter of it with random weights. Returns peft's model."""
    model = all_cases()[family].write(tmp_path / "model", **model_config or {})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ATTENTION} | settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05).copy_(parameter.bfloat16())
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted.eval()


def open_adapted(tmp_path):
    return open_checkpoint(str(tmp_path / "model"), None, str(tmp_path / "adapter"), None)


def load_adapted(tmp_path):
    return registry.load(open_adapted(tmp_path), LoadConfig(CpuKernels(1), BF16, 96))


def change_adapter_config(tmp_path, **changes):
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*v_proj": 20}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
    ],
    ids=["all-linear", "patterns", "dora", "tables", "modules-to-save"],
)
def test_every_tensor_is_what_pefts_merge_makes_it(tmp_path, settings):
    merged = write_adapter(tmp_path, **settings).merge_and_unload().state_dict()
    checkpoint = open_adapted(tmp_path)
    base = load_file(tmp_path / "model" / "model.safetensors")
    assert any(not torch.equal(base[name].float(), merged[name]) for name in base)
    for name in base:
        torch.testing.assert_close(checkpoint.read(name).float(), merged[name], rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "model_config", "settings"),
    [
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"bias": "lora_only"}),
        ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("qwen3-moe", {}, {"target_parameters": EXPERTS, "alpha_pattern": {"experts.down_proj": 24}}),
        ("mixtral", {}, {"target_modules": [], "target_parameters": ["experts.down_proj"], "lora_alpha": 24}),
        ("gpt-oss", ALL_EXPERTS_CHOSEN, {"target_modules": [], "target_parameters": EXPERTS}),
        ("qwen3-vl", {}, {"target_modules": "all-linear"}),
    ],
    ids=[
        "tied",
        "tied-saved",
        "kept-tied",
        "lora-kept-tied",
        "never-tied",
        "biases",
        "fused",
        "experts",
        "w2",
        "stacks",
        "wrapper",
    ],
)
def test_a_model_with_an_adapter_predicts_as_peft_does(tmp_path, family, model_config, settings):
    adapted = write_adapter(tmp_path, family, model_config, **settings)
    expected = reference_logprobs(adapted, TOKENS)
    with adapted.disable_adapter():
        assert divergence(reference_logprobs(adapted, TOKENS), expected) > 10 * MAX_DIVERGENCE
    assert divergence(read_with(load_adapted(tmp_path), TOKENS), expected) < MAX_DIVERGENCE


def test_tensor_ranks_and_the_engine_merge_the_adapter(tmp_path):
    adapted = write_adapter(tmp_path, target_modules="all-linear")
    adapter = str(tmp_path / "adapter")
    ours = read_sharded(tmp_path / "model", 2, tokens=TOKENS, adapter=adapter)
    assert divergence(ours, reference_logprobs(adapted, TOKENS)) < MAX_DIVERGENCE

    harness = Harness(CpuKernels(1), tmp_path / "model", adapter=adapter, kv_cache="bf16")
    [output] = harness.generate([TOKENS], 8, k=3)
    expected = reference_logprobs(adapted, TOKENS + output.tokens)[len(TOKENS) - 1 : -1]
    assert divergence(torch.stack(output.logits).log_softmax(-1), expected) < MAX_DIVERGENCE


def test_only_matrices_that_a_quantized_model_leaves_in_16_bits_can_be_adapted(tmp_path):
    write_adapter(tmp_path)
    (tmp_path / "model" / "model.safetensors").unlink()
    configure(tmp_path / "model", quantization_config={"quant_algo": "NVFP4", "ignore": ["self_attn"]})
    PlannedModel(str(tmp_path / "model"), adapter=str(tmp_path / "adapter"))

    configure(tmp_path / "model", quantization_config={"quant_method": "fp8"})
    with pytest.raises(StartError, match=r"layers\.0\.self_attn\.k_proj\.weight, which the model stores quantised"):
        load_adapted(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_dora": True}, "has lora_A and lora_B for"),
        ({"rank_pattern": {"(": 2}}, "is invalid"),
        ({"r": 8}, "has rank 4, but adapter_config.json gives 8"),
    ],
)
def test_what_a_merge_would_not_honour_is_refused_by_name(tmp_path, changes, cause):
    write_adapter(tmp_path)
    change_adapter_config(tmp_path, **changes)
    with pytest.raises(StartError, match=f"Adapter .* cannot be merged: .*{cause}"):
        load_adapted(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, tensor: (name.replace("layers.1", "layers.7"), tensor), "layers.7.* does not have"),
        (lambda name, tensor: (name, tensor[:, :8].clone() if "lora_A" in name else tensor), "but the model's has"),
        (lambda name, tensor: (name, tensor / 0), "finite numbers"),
        (lambda name, tensor: (name.removeprefix("base_model."), tensor), "a name that peft gives"),
    ],
)
def test_an_adapter_of_another_model_or_a_damaged_one_is_refused(tmp_path, change, cause):
    write_adapter(tmp_path)
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(dict(change(name, tensor.clone()) for name, tensor in load_file(path).items()), path)
    with pytest.raises(StartError, match=cause):
        load_adapted(tmp_path)


def test_an_adapter_that_cannot_be_found_is_called_an_adapter(tmp_path):
    all_cases()["llama"].write(tmp_path / "model")
    with pytest.raises(StartError, match=r"^Adapter .* is neither a folder nor a hub name"):
        open_adapted(tmp_path)
    with pytest.raises(StartError, match=r"^Adapter .* is a file: give the folder"):
        open_checkpoint(str(tmp_path / "model"), None, str(tmp_path / "model" / "config.json"), None)


@pytest.mark.parametrize(
    ("changes", "settings", "tensor"),
    [
        ({"num_key_value_heads": 2}, {}, "k_proj"),
        ({"vocab_size": 300}, {"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_of_another_size_is_refused_before_the_models_weights_come(tmp_path, changes, settings, tensor):
    write_adapter(tmp_path, model_config={"num_key_value_heads": 1}, **settings)
    (tmp_path / "model" / "model.safetensors").unlink()
    configure(tmp_path / "model", **changes)
    with pytest.raises(StartError, match=f"{tensor}.weight the shape .* but the model's has"):
        load_adapted(tmp_path)


def test_an_adapter_from_the_hub_reports_its_commit_and_reaches_a_manifest_by_name(tmp_path, monkeypatch):
    write_adapter(tmp_path)
    commit = "c" * 40
    repository = tmp_path / "cache" / "models--org--lora"
    shutil.move(tmp_path / "adapter", repository / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    model = str(tmp_path / "model")
    assert open_checkpoint(model, None, "org/lora", commit).commits == {"org/lora": commit}
    flags = ["--gpu=l4", "--adapter=org/lora", f"--adapter-revision={commit}", "--output=json"]
    section = json.loads(CliRunner().invoke(app, ["plan", model, *flags]).stdout)["manifest"]["spec"]["model"]
    assert (section["adapter"], section["adapterRevision"]) == ("org/lora", commit)


def test_an_adapter_is_merged_before_the_weights_are_rounded_to_int8(tmp_path):
    expected = reference_logprobs(write_adapter(tmp_path), TOKENS)
    load_config = LoadConfig(CpuKernels(1), INT8, 96)
    adapted = read_with(registry.load(open_adapted(tmp_path), load_config), TOKENS)
    plain = read_with(registry.load(open_checkpoint(str(tmp_path / "model"), None, None, None), load_config), TOKENS)
    assert divergence(adapted, expected) < divergence(plain, expected) / 20
