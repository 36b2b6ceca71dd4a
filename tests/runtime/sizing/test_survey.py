"""`specfleet models` over a folder of configs."""

import json

from typer.testing import CliRunner

import tiny_model
from specfleet_cli.main import app

LLAMA = tiny_model.CONFIG | {"model_type": "llama"}


def write_configs(folder):
    files = {
        "in-a-folder/config.json": LLAMA,
        "in-a-folder/tokenizer_config.json": {},
        "org--four-bit_config.json": LLAMA,
        "org--four-bit_hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
        "org--int8_config.json": LLAMA,
        "org--int8_hf_quant_config.json": {"quantization": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}},
        "org--mamba_config.json": {"model_type": "mamba"},
    }
    (folder / "in-a-folder").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "truncated_config.json").write_text("{")


def test_each_model_is_served_or_refused_by_name_and_counted(tmp_path):
    write_configs(tmp_path)
    result = CliRunner().invoke(app, ["models", str(tmp_path)])
    plain, four_bit, int8, mamba, truncated, count = result.output.splitlines()

    assert result.exit_code == 0
    assert plain.startswith("served   in-a-folder: bf16")
    assert four_bit.startswith("served   org--four-bit: nvfp4")
    assert int8.startswith("refused  Model 'org--int8' cannot be loaded")
    assert "W8A8_SQ_PER_CHANNEL" in int8
    assert "its architecture is 'mamba'" in mamba
    assert "damaged or cut short" in truncated
    assert count == "2 of 5 can be served."


def test_json_has_the_count_and_each_models_size(tmp_path):
    write_configs(tmp_path)
    summary = json.loads(CliRunner().invoke(app, ["models", str(tmp_path), "--output", "json"]).output)
    plain, four_bit, *refused = summary["models"]

    assert (summary["served"], summary["total"]) == (2, 5)
    assert four_bit["parameters"] == plain["parameters"]
    assert four_bit["weight_bytes"] < plain["weight_bytes"]
    assert all(model["refusal"] and not model["served"] for model in refused)


def test_a_folder_without_configs_is_an_error(tmp_path):
    result = CliRunner().invoke(app, ["models", str(tmp_path)])
    assert result.exit_code == 2
    assert "holds no model's config" in result.output
