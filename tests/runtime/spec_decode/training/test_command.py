import dataclasses
import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, LlamaForCausalLM

import tiny_model
from engine_harness import Harness
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.training import storage, trainer
from specfleet_runtime.spec_decode.training.eagle3 import Eagle3Module, Eagle3ModuleConfig
from specfleet_runtime.spec_decode.training.medusa import MedusaModule
from specfleet_runtime.spec_decode.training.recurrent import Chains, RecurrentModule

HELD_OUT = 4
FINAL_NORM_WEIGHT = torch.linspace(4, 20, 48)  # as the `model` fixture has it


class Killed(BaseException):
    pass


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stored(data):
    return [load_file(path) for path in sorted(data.glob("0*.safetensors"))]


@pytest.fixture(scope="module")
def reference(model):
    """What transformers computes for a stored completion."""
    reference = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def run(prompt_file, choice):
        tokens = torch.cat([prompt_file["prompt.tokens"], prompt_file[f"{choice}.tokens"]])
        result = reference(tokens[None, :-1], output_hidden_states=True)
        aux_hidden_states = torch.cat([result.hidden_states[layer][0] for layer in (2, 4, 5)], 1)
        return (
            aux_hidden_states,
            result.hidden_states[-1][0],
            result.logits[0],
            reference.model.embed_tokens(tokens[1:]),
        )

    return run


def test_a_run_shows_its_progress_and_reports_by_depth(first_run):
    output, result = first_run
    assert result.exit_code == 0
    for line in (
        "left out as too long: 1",
        "left out as repeats: 1",
        "Prompts completed: 16 of 16",
        "in 24 completions",
        "Training steps: 3 of 3",
    ):
        assert line in result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[2:]] == ["Depth", "1", "2", "Tokens"]
    assert set(files(output)) == {"config.json", "medusa_lm_head.safetensors", "report.json", "training.json"}


def test_chats_are_trained_on_as_the_server_renders_them(train, model, tmp_path):
    """The model's template knows neither tools nor parts, and by itself would drop the first and garble the second."""
    tools = [{"type": "function", "function": {"name": "weather"}}]
    records = [
        {"messages": [{"role": "user", "content": "Warm?"}], "tools": tools, "tool_choice": "required"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "In parts"}]}]},
    ]
    path = tmp_path / "tuning.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    result = train("medusa", tmp_path / "heads", prompts=path, max_tokens=8)
    assert result.exit_code == 0, result.stderr
    assert "not used: tool_choice" in result.stderr

    tokenizer = AutoTokenizer.from_pretrained(model)
    with_tools, in_parts = sorted(tokenizer.decode(file["prompt.tokens"]) for file in stored(tmp_path / "heads-data"))
    assert '"name": "weather"' in with_tools
    assert in_parts == "<|start|>user\nIn parts<|end|><|start|>assistant\n"

    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}
    path.write_text("\n".join(map(json.dumps, [*records, image])))
    result = train("medusa", tmp_path / "other", prompts=path)
    assert result.exit_code == 2
    assert "tuning.jsonl, line 3: 'messages[0].content'" in result.stderr


def test_the_data_is_what_the_model_computes(data, reference):
    prompt_files = stored(data)
    assert (
        len({tuple(prompt_file["prompt.tokens"].tolist()) for prompt_file in prompt_files}) == len(prompt_files) == 16
    )
    assert ["1.tokens" in prompt_file for prompt_file in prompt_files] == [False] * HELD_OUT + [True] * 12
    for prompt_file in prompt_files[HELD_OUT:]:
        assert (
            prompt_file["0.tokens"].tolist()
            == prompt_file["0.likeliest"][:, 0].tolist()
            != prompt_file["1.tokens"].tolist()
        )
        aux_hidden_states, _, logits, _ = reference(prompt_file, 1)
        ours = torch.cat([prompt_file["prompt.features"], prompt_file["1.features"]])
        assert ((ours - aux_hidden_states).norm(dim=1) / aux_hidden_states.norm(dim=1)).max() < 0.08
        probs = logits[-len(prompt_file["1.tokens"]) :].softmax(1).gather(1, prompt_file["1.likeliest"])
        torch.testing.assert_close(prompt_file["1.chances"], probs, rtol=0.3, atol=0.002)


def first_draft_tokens(kind, folder, aux_hidden_states, states, embeddings):
    """From the stored heads, for the token after the next."""
    config = json.loads((folder / "config.json").read_text())
    if kind == "medusa":
        heads = MedusaModule(config["hidden_size"], config["vocab_size"], config["medusa_num_heads"])
        heads.load_state_dict(load_file(folder / "medusa_lm_head.safetensors"))
        return heads(states)[0].argmax(1)
    tensors = load_file(folder / "model.safetensors")
    if kind == "recurrent":
        sizes = RecurrentConfig(**{field.name: config[field.name] for field in dataclasses.fields(RecurrentConfig)})
        head = RecurrentModule.from_tensors(sizes, tensors, states.device)
        # These states have been through the final norm. The head norms its input, so only that norm's weight matters.
        return head.draft(Chains(states / FINAL_NORM_WEIGHT, [embeddings], []))[0]
    vocabulary = tensors["t2d"].nonzero()[:, 0]
    heads = Eagle3Module(
        Eagle3ModuleConfig(**{field.name: config[field.name] for field in dataclasses.fields(Eagle3ModuleConfig)}),
        vocabulary,
    )
    heads.load_state_dict(tensors)
    return vocabulary[heads(aux_hidden_states, embeddings)[0].argmax(1)]


@pytest.mark.parametrize("kind", ["recurrent", "medusa", "eagle3"])
def test_stored_heads_draft_held_out_completions_as_well_as_reported(kind, train, model, data, reference, tmp_path):
    result = train(kind, tmp_path, data=data, epochs=8, draft_vocabulary=200, json=True)
    assert "Prompts completed" not in result.stderr
    report = json.loads(result.stdout)
    hits = []
    for prompt_file in stored(data)[:HELD_OUT]:
        aux_hidden_states, states, _, embeddings = reference(prompt_file, 0)
        completion = prompt_file["0.tokens"]
        hits += (
            first_draft_tokens(kind, tmp_path, aux_hidden_states, states, embeddings)[-len(completion) : -1]
            == completion[1:]
        ).tolist()
    assert (report["prompts"], report["positions"]) == (HELD_OUT, len(hits))
    assert report["by_depth"][0] == pytest.approx(sum(hits) / len(hits), abs=0.05)
    assert report["by_depth"][0] > 0.5
    assert report["by_depth"][1] > 0.3  # chance is 1 in 200

    prompt_files = stored(data)[:HELD_OUT]
    harness = Harness(CpuKernels(1), model, [DrafterSettings(kind, str(tmp_path))], warm=False)
    served = harness.generate(
        [prompt_file["prompt.tokens"].tolist() for prompt_file in prompt_files], 24, 2, stop_tokens=[tiny_model.END_ID]
    )
    assert [completion.tokens for completion in served] == [
        prompt_file["0.tokens"].tolist() for prompt_file in prompt_files
    ]
    assert harness.accepted > len(hits) / 4


@pytest.mark.parametrize("kind", ["recurrent", "medusa", "eagle3"])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bytes(kind, train, data, tmp_path, monkeypatch):
    train(kind, tmp_path / "whole", data=data)
    weights = "medusa_lm_head.safetensors" if kind == "medusa" else "model.safetensors"
    kill_points = ["0000007.safetensors", "checkpoint.pt", weights, "config.json", "report.json"]
    atomic_write = storage.atomic_write

    @contextmanager
    def write_or_die(path):
        with atomic_write(path) as file:
            yield file
            if [path.name] == kill_points[:1] and (path.suffix != ".pt" or path.exists()):
                file.truncate(10)
                raise Killed(kill_points.pop(0))

    monkeypatch.setattr(storage, "atomic_write", write_or_die)
    monkeypatch.setattr(trainer, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "MAX_SAVE_TIME_SHARE", float("inf"))
    while kill_points:
        with pytest.raises(Killed):
            train(kind, tmp_path / "heads")
    assert "3 of 3, resumed" in train(kind, tmp_path / "heads").stderr
    assert files(tmp_path / "heads-data") == files(data)
    assert files(tmp_path / "heads") == files(tmp_path / "whole")


def test_a_mixture_of_experts_with_tied_embeddings_is_a_teacher_too(train, tmp_path):
    config = {"num_local_experts": 4, "tie_word_embeddings": True, "logits_scaling": 4.0, "head_dim": 32}
    model = tiny_model.write(tmp_path / "model", family="granitemoe", **config)
    assert train("eagle3", tmp_path / "heads", model=model, answers=1, max_tokens=4).exit_code == 0
    heads = load_file(tmp_path / "heads/model.safetensors")
    table = load_file(model / "model.safetensors")
    assert torch.equal(heads["lm_head.weight"], table["model.embed_tokens.weight"][heads["t2d"]] / 4)


def test_a_finished_run_only_repeats_its_report(train, first_run):
    output, first = first_run
    again = train("medusa", output)
    assert again.stdout == first.stdout
    assert "Training steps" not in again.stderr


def test_other_settings_are_refused_by_name_and_change_nothing(train, first_run, data, prompts, tmp_path):
    output = first_run[0]
    before = files(first_run[0])
    fewer = tmp_path / "fewer.jsonl"
    fewer.write_text("\n".join(prompts.read_text().splitlines()[2:]))
    refusals = {
        "epochs was 1, and is now 2": train("medusa", output, epochs=2),
        "kind was medusa, and is now eagle3": train("eagle3", output),
        "prompts was": train("medusa", output, prompts=fewer),
        "model was": train("medusa", output, model=tiny_model.write(tmp_path / "other")),
        "max-tokens was 24, and is now 25": train("eagle3", tmp_path / "new", data=data, max_tokens=25),
    }
    for cause, result in refusals.items():
        assert result.exit_code == 2
        assert cause in result.stderr
    assert files(output) == before


def test_bad_input_is_refused_with_its_cause(train, model, data, tmp_path):
    broken = tmp_path / "broken.jsonl"
    broken.write_text('{"prompt": "a"}\n{"text": "b"}')
    damaged = shutil.copytree(data, tmp_path / "damaged")
    (damaged / "0000007.safetensors").write_bytes(b"?")
    output = tmp_path / "heads"
    before = files(model)
    refusals = {
        "holds other files": train("eagle3", model, data=data),
        "line 2: expected an object": train("eagle3", output, prompts=broken),
        "0 of these 17 fit in the 5 tokens": train("eagle3", output, max_prompt_tokens=5),
        "a folder each": train("eagle3", output, data=output),
        "not a number above 0": train("eagle3", output, temperature="nan"),
        "0000007.safetensors is damaged": train("eagle3", output, data=damaged),
    }
    with storage.lock_folder(output / "training.json", {}):
        refusals["Another run"] = train("eagle3", output)
    for cause, result in refusals.items():
        assert result.exit_code == 2
        assert cause in result.stderr
    assert files(model) == before

    (damaged / "0000007.safetensors").unlink()
    assert train("eagle3", output, data=damaged).exit_code == 0  # no refused run has left its settings behind
    assert files(damaged) == files(data)
