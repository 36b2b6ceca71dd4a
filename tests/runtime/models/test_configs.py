"""Whatever a checkpoint says is honoured, or refused by name before its weights are needed."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_model
from fp8_checkpoints import compressed_tensors_config, configure, write_fp8_copy
from specfleet_api.pod import StartError
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_runtime.spec_decode.training.target import TargetWeights
from transformers_reference import expected_for, load, read_with

TOKENS = random.Random(0).choices(range(256), k=60)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
HEAD = "lm_head.weight"
EMBEDDINGS = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def rewrite_tensors(folder, add=None, drop=None):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != drop}
    save_file(tensors | (add or {}), path, {"format": "pt"})


def assert_refused_without_weights(folder, cause):
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError) as from_serve:
        load(folder)
    with pytest.raises(StartError) as from_plan:
        PlannedModel(str(folder))
    assert cause in str(from_serve.value)
    assert cause in str(from_plan.value)


def modelopt_config(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize("drop", [None, EMBEDDINGS, HEAD], ids=["both-stored", "only-the-head", "only-the-embeddings"])
def test_a_tied_config_is_loaded_as_transformers_loads_it(folder, drop):
    configure(folder, tie_word_embeddings=True)
    rewrite_tensors(folder, drop=drop)
    torch.testing.assert_close(read_with(load(folder), TOKENS), expected_for(folder, TOKENS), rtol=0, atol=0.03)

    stored = load_file(folder / "model.safetensors")
    target = TargetWeights(Checkpoint(str(folder)))
    assert torch.equal(target.lm_head_rows(torch.arange(258)), stored[EMBEDDINGS if drop == HEAD else HEAD].float())
    assert torch.equal(target.embeddings, stored[HEAD if drop == EMBEDDINGS else EMBEDDINGS])


def test_a_tied_config_in_several_files_uses_the_head_that_they_store(tiny, tmp_path):
    configure(tiny_model.write(tmp_path, shard_size="60KB"), tie_word_embeddings=True)
    assert torch.equal(read_with(load(tmp_path), TOKENS), read_with(load(tiny), TOKENS))


REFUSED = [
    ({"dual_chunk_attention_config": {"chunk_size": 128, "local_size": 8}}, "dual_chunk_attention_config"),
    ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
    ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ({"attention_chunk_size": 64}, "attention_chunk_size"),
    ({"sliding_window": 64}, "sliding_window = 64"),
    ({"is_causal": False}, "is_causal = False"),
    ({"use_qk_norm": True}, "use_qk_norm"),
    ({"attn_output_gate": True}, "attn_output_gate"),
    ({"clip_qkv": 8.0}, "clip_qkv"),
    ({"residual_multiplier": 3.0}, "residual_multiplier"),
    ({"scale_emb": 12}, "scale_emb"),
    ({"qkv_bias": True}, "qkv_bias"),
    ({"mlp_bias": True}, "mlp_bias"),
    ({"hidden_act": "gelu"}, "'gelu'"),
    ({"hidden_activation": "gelu_pytorch_tanh"}, "hidden_activation"),
    ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
    ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
    ({"rope_interleaved": True}, "rope_interleaved"),
    ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}, "mrope_section"),
    ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
    ({"rope_scaling": {"factor": 8.0}}, "factor = 8.0"),
    ({"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta"),
    (EXPERTS | {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
    (EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
    (EXPERTS | {"num_local_experts": None}, "does not give num_local_experts"),
    ({"num_hidden_layers": None}, "does not give num_hidden_layers"),
    ({"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}, "auto_map"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"architectures": ["LlamaModel"]}, "LlamaModel"),
    ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
    ({"quantization_config": {"quant_method": "mxfp8"}}, "mxfp8"),
    ({"quantization_config": compressed_tensors_config(group_size=32, scale_dtype="torch.uint8")}, "MXFP8"),
    ({"quantization_config": compressed_tensors_config() | {"format": "marlin-24"}}, "marlin-24"),
    ({"compression_config": compressed_tensors_config(type="int")}, "type 'int'"),
    ({"quantization": {"group_size": 64, "bits": 4}}, "quantization in config.json"),
]


@pytest.mark.parametrize(("changes", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_key_that_changes_the_arithmetic_is_refused_by_name(folder, changes, cause):
    configure(folder, **changes)
    assert_refused_without_weights(folder, cause)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("hf_quant_config.json", modelopt_config("W4A8_AWQ"), "W4A8_AWQ"),
        ("hf_quant_config.json", modelopt_config("MXFP8"), "ModelOpt's 'MXFP8'"),
        ("quantize_config.json", {"bits": 3}, "GPTQ in 3 bits"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling"}], "embedding or reranking model"),
        ("adapter_config.json", {"peft_type": "LORA"}, "LoRA"),
    ],
)
def test_a_file_beside_the_config_can_refuse_the_model(folder, file, content, cause):
    (folder / file).write_text(json.dumps(content))
    assert_refused_without_weights(folder, cause)


def test_harmless_keys_and_tensors_change_nothing(tiny, folder):
    notes = {"unsloth_fixed": True, "is_llama_config": True, "transformers.js_config": {"kv_cache_dtype": "float16"}}
    tools = {"_attn_implementation_autoset": True, "_flash_attn_2_enabled": True, "attention_probs_dropout_prob": 0.1}
    off = {"rope_interleaved": False, "use_qk_norm": False, "logit_scale": 1.0, "sliding_window": 512, "clip_qkv": None}
    same = {"architectures": ["LLaMAForCausalLM"], "hidden_act": "swish", "position_embedding_type": "rope"}
    configure(folder, **notes, **tools, **off, **same, num_logits_to_keep=1)
    (folder / "hf_quant_config.json").write_text(json.dumps(modelopt_config(None)))
    attention = "model.layers.0.self_attn"
    rewrite_tensors(
        folder, {f"{attention}.rotary_emb.inv_freq": torch.ones(32), f"{attention}.k_proj.k_scale": torch.ones(1)}
    )
    rewrite_tensors(folder, {"v_head.summary.weight": torch.ones(1, 64)})
    assert torch.equal(read_with(load(folder), TOKENS), read_with(load(tiny), TOKENS))
    assert not PlannedModel(str(folder)).formats.is_quantized


def test_yarns_attn_factor_multiplies_the_usual_factor(folder):
    configure(folder, rope_parameters=YARN | {"attention_factor": 0.5 * (1 + 0.1 * torch.tensor(4.0).log().item())})
    expected = expected_for(folder, TOKENS)
    configure(folder, rope_parameters=YARN | {"attn_factor": 0.5})
    torch.testing.assert_close(read_with(load(folder), TOKENS), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("in_config", [False, True])
def test_modelopts_fp8_is_loaded_and_sized_as_fp8(folder, in_config):
    stored = write_fp8_copy(folder, "fp8-tensor")
    configure(stored, quantization_config={"quant_algo": "FP8"} if in_config else None)
    if not in_config:
        (stored / "hf_quant_config.json").write_text(json.dumps(modelopt_config("FP8")))
    model = load(stored)
    torch.testing.assert_close(read_with(model, TOKENS), expected_for(folder, TOKENS), rtol=0, atol=0.03)
    assert model.weight_format_name == "fp8"
    assert PlannedModel(str(stored / "config.json")).formats.is_quantized


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.mlp.up_proj.weight_scale",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_would_stay_unread_is_refused_by_name(folder, name):
    rewrite_tensors(folder, {name: torch.ones(64)})
    with pytest.raises(StartError, match=name):
        load(folder)


def test_an_unused_tensor_in_the_index_is_refused_before_any_weights_are_needed(tmp_path):
    tiny_model.write(tmp_path, family="qwen2", shard_size="60KB")
    configure(tmp_path, model_type="llama")
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(StartError, match=r"model.layers.0.self_attn.k_proj.bias and 5 more"):
        load(tmp_path)
