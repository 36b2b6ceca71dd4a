"""The command `specfleet plan`."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from transformers import DeepseekV3Config, Qwen3NextConfig
from typer.testing import CliRunner

from specfleet_api.codegen.crd import custom_resource_definition
from specfleet_api.resource import Spec
from specfleet_cli.main import app

EXAMPLES = Path(__file__).parents[3] / "examples/sizing"
LARGE = EXAMPLES / "moe-1.8t"
SMALL = EXAMPLES / "draft-8b"
GIB = 2**30


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def layouts(*arguments):
    """The rows of the JSON output, by their tensor ranks and pipeline stages."""
    rows = json.loads(plan(*arguments, "-ojson").stdout)["layouts"]
    return {(row["ranks"], row["stages"]): row for row in rows}


def small_config_with(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads((SMALL / "config.json").read_text()) | changes))
    return path


def test_the_choice_is_the_fewest_gpus_that_hold_the_load_in_time():
    def chosen(*flags):
        return [layout for layout, row in layouts(SMALL, *flags).items() if row["chosen"]]

    assert chosen("--gpu", "NVIDIA H100 80GB HBM3") == [(1, 1)]
    assert chosen("--gpu", "l4", "--context", 8192) == [(2, 1)]
    assert chosen("--gpu", "l4", "--context", 8192, "--weights", "fp8") == [(1, 1)]
    assert chosen("--gpu", "l4", "--context", 8192, "--gpus-per-node", 1) == [(1, 2)]
    assert chosen("--gpu", "h100", "--time-per-token", "5ms") == [(2, 1)]


def test_stages_are_added_for_as_long_as_they_could_meet_the_time():
    flags = SMALL, "--gpu=h100", "--gpus-per-node=1", "--streams=128"
    assert list(layouts(*flags)) == [(1, 1)]
    assert [stages for (_, stages), row in layouts(*flags, "--time-per-token=9ms").items() if row["chosen"]] == [3]


def test_a_cache_that_is_smaller_than_the_models_context_is_pointed_out(tmp_path):
    model = small_config_with(tmp_path, max_position_embeddings=131072)
    assert "cuts requests short" in plan(model, "--gpu=l4").stdout
    assert "cuts requests short" not in plan(model, "--gpu=h100").stdout


def test_the_rotary_table_and_page_tables_of_a_long_context_take_memory_from_the_cache(tmp_path):
    model = small_config_with(tmp_path, max_position_embeddings=10 * 2**20)  # as in Llama 4 Scout
    whole = layouts(model, "--gpu=h100")[1, 1]["kv_tokens"]
    halved = layouts(model, "--gpu=h100", "--max-context", 5 * 2**20)[1, 1]["kv_tokens"]
    bytes_per_token = 32 * 2 * 8 * (128 + 8)  # FP8 keys and values, with their scales
    rotary_bytes = 2.5 * GIB
    page_table_bytes = 3 * 640 * 4 * 5 * 2**20 // 64  # three copies of an int32 for each span and page
    assert (halved - whole) * bytes_per_token == pytest.approx(rotary_bytes + page_table_bytes, rel=0.01)


def test_a_local_draft_model_costs_cache_and_time_and_a_pooled_one_misses_steps():
    flags = SMALL, "--gpu", "h100", "--layout", "1x1", "--acceptance", 0.7
    plain = layouts(*flags)[1, 1]
    local = layouts(*flags, "--draft", SMALL)[1, 1]
    pooled = layouts(*flags, "--draft", SMALL, "--pool")[1, 1]

    assert plain | {"speculating": None} == pooled | {"speculating": None}
    assert [row["loaded"] / row["speculating"] for row in (plain, pooled)] == pytest.approx([2.94, 1.86], abs=0.03)
    assert local["kv_tokens"] < plain["kv_tokens"] / 2
    assert plain["break_even"] < 0.05 < 0.5 < local["break_even"] < 0.7

    def best_k(acceptance):
        return layouts(*flags, "--draft", SMALL, "--acceptance", acceptance)[1, 1]["k"]

    assert best_k(local["break_even"] - 0.01) == 0
    assert best_k(local["break_even"] + 0.01) > 0


def test_an_mtp_layer_is_counted_where_it_would_draft(tmp_path):
    sizes = {"num_hidden_layers": 4, "num_nextn_predict_layers": 1, "n_routed_experts": 16, "first_k_dense_replace": 1}
    DeepseekV3Config(**sizes, architectures=["DeepseekV3ForCausalLM"]).save_pretrained(tmp_path)

    def row(layout, *flags):
        [only] = layouts(tmp_path, "--gpu=h100", f"--layout={layout}", "--acceptance=0.7", *flags).values()
        return only

    without = row("2x1", "--no-mtp")
    assert 0.5 * GIB < row("2x1")["weight_bytes"] - without["weight_bytes"] < 2 * GIB
    assert row("2x1")["break_even"] > without["break_even"]
    assert row("1x2") == row("1x2", "--no-mtp")
    assert "ms/token at" in plan(tmp_path, "--gpu=h100").stdout.partition("MTP layer")[2]
    spec = json.loads(plan(tmp_path, "--gpu=h100", "--no-mtp", "-ojson").stdout)["manifest"]["spec"]
    assert spec["speculation"] == {"drafters": [{"type": "suffix"}]}

    index = {"weight_map": {"model.layers.3.input_layernorm.weight": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert row("2x1") == without


@pytest.mark.parametrize("flags", [[], ["--pool"]])
def test_a_draft_model_that_the_runtime_would_refuse_gets_no_manifest(tmp_path, flags):
    Qwen3NextConfig(num_hidden_layers=4, architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)
    result = plan(SMALL, "--gpu=h100", "--draft", tmp_path, *flags)
    assert result.exit_code == 2
    assert "it has recurrent layers" in result.stderr


def test_int8_is_refused_since_it_runs_on_no_gpu():
    result = plan(SMALL, "--gpu=h100", "--weights=int8")
    assert result.exit_code == 2
    assert "int8 runs only on CPU" in result.stderr


def test_the_batch_limits_bound_the_drafts_take_memory_from_the_cache_and_reach_the_manifest():
    flags = SMALL, "--gpu=h100", "--layout=1x1", "--streams=64", "--acceptance=0.9"
    limits = "--max-num-seqs=64", "--max-num-batched-tokens=128"
    default = layouts(*flags)[1, 1]
    limited = layouts(*flags, *limits)[1, 1]
    assert limited["k"] == 1 < default["k"]
    assert limited["kv_tokens"] > default["kv_tokens"]

    spec = json.loads(plan(*flags, *limits, "-ojson").stdout)["manifest"]["spec"]
    assert (spec["maxNumSeqs"], spec["maxNumBatchedTokens"]) == (64, 128)


def forbid_unknown_fields(schema):
    """The API server refuses fields that the schema does not name."""
    if not isinstance(schema, dict):
        return schema
    strict = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    if "properties" in schema:
        strict["additionalProperties"] = False
    return strict


@pytest.mark.parametrize(
    "flags",
    [
        [SMALL / "config.json", "--gpu=l40s"],
        [SMALL, "--gpu=h100", "--draft", SMALL, "--kv-cache=bf16", "--max-context=4096", "--replicas=3", "--name=chat"],
        [LARGE, "--gpu=h200", "--weights=fp8", "--draft", SMALL, "--pool"],
        pytest.param(["HuggingFaceTB/SmolLM2-135M-Instruct", "--gpu=l4", "--revision=main"], marks=pytest.mark.hub),
    ],
)
def test_the_manifest_is_a_valid_resource_of_the_chosen_layout(flags):
    [manifest] = yaml.safe_load_all(plan(*flags, "-oyaml").stdout)
    schema = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    jsonschema.validate(manifest["spec"], forbid_unknown_fields(schema), jsonschema.Draft4Validator)
    spec = Spec.model_validate(manifest["spec"])
    assert layouts(*flags)[spec.gpus, spec.pipeline_parallel]["chosen"]
    assert (spec.model.weights == "fp8") == ("--weights=fp8" in flags)
    assert bool(spec.speculation.pool) == ("--pool" in flags)
    assert re.fullmatch("[a-z][-a-z0-9]*", manifest["metadata"]["name"])


@pytest.mark.parametrize(
    ("config", "flags", "code", "message"),
    [
        ({}, ["--memory=8Gi", "--layout=1x1"], 1, "No layout holds 16 streams"),
        ({}, ["--time-per-token=0.1ms"], 1, "the fastest takes"),
        ({}, ["--layout=1x33"], 2, "32 layers cannot be shared"),
        ({}, ["--max-context=99999"], 2, "beyond the model's 32768"),
        ({}, ["--layout=16x1"], 2, "--gpus-per-node 16"),
        ({}, ["--streams=513"], 2, "at most 512"),
        ({}, ["--streams=65", "--max-num-seqs=64"], 2, "raise --max-num-seqs"),
        ({}, ["--name=My Model"], 2, "lower-case"),
        ({}, ["--replicas=99999"], 2, "spec.replicas"),
        ({}, ["--draft", LARGE, "--pool"], 2, "does not fit on one GPU"),
        ({"model_type": "gpt2"}, [], 2, "those supported are"),
        ({"num_hidden_layers": 0}, [], 2, "under 1"),
        ({"num_hidden_layers": 10**9}, [], 2, "more than 1024 layers"),
        ({"hidden_size": "large"}, [], 2, "config.json is invalid"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], 2, "'bitsandbytes'"),
    ],
)
def test_what_cannot_be_planned_gets_its_cause_and_no_manifest(tmp_path, config, flags, code, message):
    result = plan(small_config_with(tmp_path, **config), "--gpu=h100", *flags)
    assert result.exit_code == code
    assert "apiVersion" not in result.stdout
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flags", "in_fp8", "in_manifest"),
    [
        (["--gpu=h100"], True, None),
        (["--gpu=a100-80gb"], False, None),
        (["--gpu=h100", "--activations=bf16"], False, "bf16"),
        (["--gpu=a100-80gb", "--activations=fp8"], True, "fp8"),
    ],
)
def test_a_checkpoints_fp8_activations_are_planned_for_as_a_runtime_would_choose(tmp_path, flags, in_fp8, in_manifest):
    model = small_config_with(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    text = plan(model, *flags, "-oyaml").stdout
    [manifest] = yaml.safe_load_all(text)
    assert ("FP8 activations" in text) == in_fp8
    assert manifest["spec"]["model"].get("activations") == in_manifest


def test_fp8_activations_without_fp8_weights_are_refused():
    result = plan(SMALL, "--gpu=h100", "--activations=fp8")
    assert result.exit_code == 2
    assert "FP8 activations need FP8 weights" in result.stderr
