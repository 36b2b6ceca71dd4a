import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

import random_heads
import tiny_model
from family_harness import all_cases
from specfleet_runtime.loading.checkpoint import Checkpoint, CheckpointConfig
from specfleet_runtime.models import registry
from specfleet_runtime.spec_decode.training import evaluation
from specfleet_runtime.spec_decode.training.target import TargetWeights

TARGET = LlamaConfig(**tiny_model.CONFIG | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16})


def shapes(path):
    return {name: list(tensor.shape) for name, tensor in load_file(path).items()}


def test_medusa_is_stored_under_its_authors_names(tmp_path):
    random_heads.medusa(tmp_path, TARGET.to_dict(), num_heads=2)
    parts = {"0.linear.weight": [64, 64], "0.linear.bias": [64], "1.weight": [258, 64]}
    expected = {f"{head}.{name}": shape for head in range(2) for name, shape in parts.items()}
    assert shapes(tmp_path / "medusa_lm_head.safetensors") == expected
    config = json.loads((tmp_path / "config.json").read_text())
    assert config.items() >= {"medusa_num_heads": 2, "medusa_num_layers": 1, "specfleet_format": 1}.items()


def test_eagle3_is_stored_under_its_authors_names(tmp_path):
    random_heads.eagle3(tmp_path, TARGET.to_dict(), 100)
    layer = {f"{name}norm": [64] for name in ("hidden_", "input_layer", "post_attention_layer")}
    layer |= {
        f"self_attn.{x}_proj": shape
        for x, shape in zip("qkvo", [[64, 128], [32, 128], [32, 128], [64, 64]], strict=True)
    }
    layer |= {"mlp.gate_proj": [128, 64], "mlp.up_proj": [128, 64], "mlp.down_proj": [64, 128]}
    rest = {"fc.weight": [64, 192], "norm.weight": [64], "lm_head.weight": [100, 64], "d2t": [100], "t2d": [258]}
    assert shapes(tmp_path / "model.safetensors") == rest | {f"midlayer.{name}.weight": s for name, s in layer.items()}
    tensors = load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors["d2t"] + torch.arange(100), tensors["t2d"].nonzero()[:, 0])
    config = LlamaConfig.from_pretrained(tmp_path)
    assert (config.draft_vocab_size, config.num_hidden_layers, config.specfleet_format) == (100, 1, 1)


@torch.no_grad()
def test_unrolling_equals_drafting_each_chain_with_a_cache(tmp_path):
    eagle = random_heads.eagle3(tmp_path, TARGET.to_dict(), 100)
    config = LlamaConfig.from_pretrained(tmp_path, attn_implementation="sdpa")
    layer = eagle.midlayer
    attention = LlamaAttention(config, 0)
    rotary = LlamaRotaryEmbedding(config)
    for name, projection in layer.self_attn.named_children():
        setattr(attention, name, projection)
    aux_hidden_states, embeddings = torch.randn(9, 256, generator=torch.Generator().manual_seed(0)).split([192, 64], 1)
    unrolled = eagle(aux_hidden_states, embeddings, depth=4, first=3)
    assert list(map(len, unrolled)) == [6, 5, 4, 3]

    for start in range(3, 9):
        states = eagle.fc(aux_hidden_states[: start + 1])
        cache = DynamicCache()
        positions = torch.arange(start + 1)
        for logits in unrolled[: 9 - start]:
            x = torch.cat([layer.input_layernorm(embeddings[positions]), layer.hidden_norm(states)], 1)[None]
            states = (states + attention(x, rotary(x, positions[None]), None, cache)[0][0])[-1:]
            states = states + layer.mlp(layer.post_attention_layernorm(states))
            positions = positions[-1:] + 1
            torch.testing.assert_close(logits[start - 3], eagle.lm_head(eagle.norm(states[0])))


def test_an_fp8_output_matrix_is_read_with_its_scales(tmp_path):
    path = tiny_model.write(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tokens = torch.tensor([3, 200])
    exact = tensors["lm_head.weight"].float()
    scales = exact.abs().amax(1, keepdim=True) / 448
    stored = {"lm_head.weight": (exact / scales).to(torch.float8_e4m3fn), "lm_head.weight_scale": scales}
    save_file(tensors | stored, path)
    checkpoint = Checkpoint(str(tmp_path))
    checkpoint.config["quantization_config"] = {"quant_method": "fp8"}
    torch.testing.assert_close(TargetWeights(checkpoint).lm_head_rows(tokens), exact[tokens], rtol=0.07, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "granite4", "kimi-k2", "llama4-scout"])
def test_heads_are_built_around_any_familys_final_norm_and_lm_head(tmp_path, name):
    """Two of these store their norm's weight less one, and transformers alone cannot read the others' configs."""
    model = all_cases()[name].write(tmp_path)
    target = TargetWeights(Checkpoint(str(tmp_path)))
    states = torch.randn(3, target.config["hidden_size"], generator=torch.Generator().manual_seed(0))
    [norm] = [module for path, module in model.named_modules() if path.endswith("model.norm")]
    expected = model.get_output_embeddings()(norm(states)) / getattr(model.config, "logits_scaling", 1)
    logits = target.final_norm(states) @ target.lm_head_rows(torch.arange(target.config["vocab_size"])).T
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_a_vocabulary_size_that_a_config_leaves_to_its_default_is_known_to_drafters(tmp_path):
    sizes = {"num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | sizes))
    checkpoint = CheckpointConfig("gemma", tmp_path)
    assert registry.describe(checkpoint).vocab_size == checkpoint.config["vocab_size"] == 262208


def test_a_draft_token_counts_only_after_right_ones_and_a_step_skips_what_it_accepted():
    tokens = torch.arange(6)
    drafts = [torch.tensor([1, 2, 9, 9, 5]), torch.tensor([2, 9, 4, 9])]
    result = evaluation.measure_acceptance([(tokens, drafts)], draft_vocabulary=torch.tensor([1, 2, 4, 5, 9]))
    assert result.by_depth == pytest.approx([3 / 5, 1 / 4])
    assert result.tokens_per_step == pytest.approx(5 / 3)  # steps start at tokens 0, 3 and 4
    assert result.in_vocabulary == pytest.approx(4 / 5)
