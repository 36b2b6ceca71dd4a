"""What DeepSeek-V3's relatives need beyond the checks that every family gets."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from family_cases.deepseek import CASES
from four_bit_checkpoints import write_four_bit_copy
from fp8_checkpoints import configure, write_fp8_copy
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_api.pod import StartError
from specfleet_runtime.loading.checkpoint import CheckpointConfig
from specfleet_runtime.models import registry
from thread_ranks import read_sharded
from transformers_reference import expected_for, load, read_with

TOKENS = list(range(3, 250, 3))
# These make kv_a_proj 576 rows high, and put the edges of its blocks of scales, and of q_b_proj's, inside heads.
REAL_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 256, "hidden_size": 256}


def test_a_block_scaled_checkpoint_with_the_real_heads_matches_its_dequantised_weights(tmp_path):
    folder = tmp_path / "dequantised"
    CASES["deepseek-v3"].write(folder, **REAL_HEADS, initializer_range=0.04, first_k_dense_replace=2)
    quantized = write_fp8_copy(folder, "fp8-blocks")
    assert load_file(quantized / "model.safetensors")[
        "model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"
    ].shape == (5, 2)

    expected = expected_for(folder, TOKENS)
    for ours in (read_with(load(quantized, threads=1), TOKENS), read_sharded(quantized, 2, tokens=TOKENS)):
        assert (ours - expected).abs().max() < 0.05
    assert_predicted_bytes_are_exact(quantized, fp8=False, tp_size=1, pp_size=1)


@pytest.mark.parametrize("variant", ["modelopt-nvfp4", "compressed-int4"])
def test_latent_attention_in_four_bits_matches_its_dequantised_weights(tmp_path, variant):
    folder = tmp_path / "dequantised"
    CASES["deepseek-v3"].write(folder, **REAL_HEADS, initializer_range=0.04, first_k_dense_replace=2)
    quantized = write_four_bit_copy(folder, variant, only=("_proj.weight", "_proj_with_mqa.weight"))
    assert (read_sharded(quantized, 2, tokens=TOKENS) - expected_for(folder, TOKENS)).abs().max() < 0.05


def test_a_float32_router_chooses_between_experts_that_bf16_cannot_tell_apart(tmp_path):
    CASES["glm-4.5"].write(tmp_path)
    weights_file = tmp_path / "model.safetensors"
    tensors = load_file(weights_file)
    name = "model.layers.1.mlp.gate.weight"
    shared_row = tensors[name][:1]
    noise = torch.rand(tensors[name].shape, generator=torch.Generator().manual_seed(0)) - 0.5
    tensors[name] = shared_row * (1 + noise * 2**-9)
    assert torch.equal(tensors[name].bfloat16().float(), shared_row.expand_as(noise))
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"].zero_()
    save_file(tensors, weights_file, {"format": "pt"})

    errors = (read_with(load(tmp_path, threads=1), TOKENS) - expected_for(tmp_path, TOKENS)).abs().amax(1)
    assert errors.quantile(0.8) < 0.05


@pytest.fixture(scope="module")
def config_texts(tmp_path_factory):
    texts = {}
    for name in ("deepseek-v3", "minimax-m2"):
        folder = tmp_path_factory.mktemp(name)
        CASES[name].write(folder)
        texts[name] = (folder / "config.json").read_text()
    return texts


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek-v3", {"model_type": "deepseek_v32"}, "'deepseek_v32', whose sparse attention"),
        ("deepseek-v3", {"model_type": "glm_moe_dsa"}, "'glm_moe_dsa', whose sparse attention"),
        ("deepseek-v3", {"index_topk": 2048}, "sparse attention (index_topk)"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("deepseek-v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek-v3", {"kv_lora_rank": 1024}, "kv_lora_rank = 1024"),
        ("deepseek-v3", {"qk_rope_head_dim": 128, "head_dim": 128}, "qk_rope_head_dim = 128"),
        ("deepseek-v3", {"n_group": 5}, "3 of 12 experts from 2 of 5 groups"),
        ("deepseek-v3", {"n_group": 6, "topk_group": 1}, "3 of 12 experts from 1 of 6 groups"),
        ("minimax-m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type = 'per_head'"),
        ("minimax-m2", {"use_routing_bias": False}, "use_routing_bias = False"),
        ("minimax-m2", {"shared_intermediate_size": 64}, "shared_intermediate_size = 64"),
    ],
)
def test_what_the_family_lacks_is_refused_by_name_from_the_config_alone(config_texts, tmp_path, name, changes, message):
    (tmp_path / "config.json").write_text(config_texts[name])
    configure(tmp_path, **changes)
    with pytest.raises(StartError) as refusal:
        registry.describe(CheckpointConfig(name, tmp_path))
    assert message in str(refusal.value)
