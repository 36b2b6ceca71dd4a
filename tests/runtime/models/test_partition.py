"""Predicted bytes and parameters, beside those of models that were really loaded."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import tiny_model
from fp8_checkpoints import write_fp8_copy
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_runtime.sizing.planned_model import PlannedModel

UNALIGNED = {
    "hidden_size": 48,
    "intermediate_size": 200,
    "head_dim": 12,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
CASES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
}


@pytest.mark.parametrize("family", CASES)
def test_every_rank_holds_exactly_the_predicted_bytes(tmp_path, family):
    folder = tiny_model.write(tmp_path, family=family, num_hidden_layers=3, **UNALIGNED, **CASES[family])
    for fp8, tp_size, pp_size in (False, 1, 1), (True, 1, 1), (False, 2, 1), (True, 3, 2):
        assert_predicted_bytes_are_exact(folder, fp8, tp_size, pp_size)


@pytest.mark.parametrize("variant", ["fp8-blocks", "compressed-channel"])
def test_the_predicted_bytes_of_an_fp8_checkpoint_include_its_scales(tmp_path, variant):
    sizes = {"hidden_size": 256, "intermediate_size": 640, "head_dim": 128, "num_key_value_heads": 2}
    folder = write_fp8_copy(tiny_model.write(tmp_path / "model", **sizes), variant)
    assert_predicted_bytes_are_exact(folder, fp8=False, tp_size=1, pp_size=1)
    assert_predicted_bytes_are_exact(folder, fp8=True, tp_size=2, pp_size=2)


@pytest.mark.parametrize("family", CASES)
def test_parameters_are_those_of_transformers_matrices(tmp_path, family):
    config = AutoConfig.for_model(family, **tiny_model.CONFIG | CASES[family])
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    total, active = PlannedModel(str(tmp_path)).architecture.count_parameters()
    assert total == sum(x.numel() for x in AutoModelForCausalLM.from_config(config).parameters() if x.dim() > 1)
    assert (active < total) == (family != "llama")
