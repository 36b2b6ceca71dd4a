"""What a checkpoint's generation config and tokenizer files say, as a client sees it."""

import json
import shutil

import openai
import pytest
from tokenizers import Tokenizer

import tiny_model
import vocabularies
from serving import Server, fetch
from specfleet_api.pod import StartError
from specfleet_runtime.server.inputs.generation_config import GenerationConfig
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer

LINE_BREAK = 13  # <0x0A>, as in Llama 2
SUPPRESSED = 3 + ord("~")
BANNED = 3 + ord("^")
NUDGED = 3 + ord("!")


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A model with an old-style byte-fallback tokenizer, whose last two tokens only tokenizer_config.json has."""
    folder = tiny_model.write(tmp_path_factory.mktemp("pieces"), vocab_size=384, eos_token_id=2)
    vocabularies.write(folder, "old-style", tokenizer_class="LlamaTokenizer", legacy=False)
    config = {
        "do_sample": False,
        "temperature": 0.9,
        "min_new_tokens": 3,
        "stop_strings": ["\t\t"],
        "suppress_tokens": [SUPPRESSED, 10**6],
        "bad_words_ids": [[BANNED]],
        "sequence_bias": [[[NUDGED], 50.0]],
        "presence_penalty": 0.5,
    }
    (folder / "generation_config.json").write_text(json.dumps(config))
    with Server(
        tmp_path_factory.mktemp("server"), folder, "--kv-cache-size", "8Mi", "--served-model-name", "pieces"
    ) as server:
        yield server.ready()


def complete(server, prompt, max_tokens=4, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        return client.completions.create(
            model="pieces", prompt=prompt, max_tokens=max_tokens, extra_body=options
        ).choices[0]


def tokenize(server, prompt):
    return json.loads(fetch(f"{server.url}/tokenize", {"prompt": prompt, "return_token_strs": True})[1])


def test_no_space_is_put_after_a_special_token(pieces):
    assert tokenize(pieces, "the</s>\n")["token_strs"] == ["<s>", "▁the", "</s>", "<0x0A>"]


@pytest.mark.parametrize("emoji", range(1, 5))
def test_the_end_of_a_prompt_does_not_spoil_the_completion(pieces, emoji):
    assert complete(pieces, "Party " + "🎉" * emoji + "\n", 2, logit_bias={LINE_BREAK: 100}).text == "\n\n"


@pytest.mark.parametrize("choice", ["鲸鲨", "the boats came in", "~^"])
def test_a_grammar_gives_its_text_exactly(pieces, choice):
    assert complete(pieces, "词汇\uff1a鹦鹉螺壳", 30, structured_outputs={"choice": [choice]}).text == choice


def test_a_chat_keeps_the_space_that_begins_a_choice(pieces):
    request = {"messages": [{"role": "user", "content": "the"}], "structured_outputs": {"choice": [" the boats"]}}
    answer = json.loads(fetch(f"{pieces.url}/v1/chat/completions", request)[1])
    assert answer["choices"][0]["message"]["content"] == " the boats"


def test_a_token_that_only_the_tokenizer_config_has_is_read_and_written(pieces):
    note = tokenize(pieces, "<note>")["tokens"][-1]
    assert complete(pieces, "<note>", 2, logit_bias={note: 100}).text == "<note><note>"


def test_the_generation_config_gives_the_defaults(pieces):
    assert complete(pieces, "the").text == "!!!!"
    assert len({complete(pieces, "the", 12, logit_bias={NUDGED: 0}).text for _ in range(3)}) == 1
    assert len({complete(pieces, "the", 12, logit_bias={NUDGED: 0}, temperature=1).text for _ in range(3)}) > 1
    assert complete(pieces, "the", 9, logit_bias={2: 100}).text == "!!!"
    assert complete(pieces, "the", 9, logit_bias={2: 100}, min_tokens=0).text == ""
    assert complete(pieces, "the", 9, logit_bias={3 + ord("\t"): 100}).finish_reason == "stop"


def test_a_suppressed_token_is_chosen_only_where_nothing_else_may_be(pieces):
    for _ in range(5):
        assert complete(pieces, "the", 9, temperature=2, structured_outputs={"regex": "[~^#]{5}"}).text == "#####"


def read(folder, file="generation_config.json", **config):
    (folder / file).write_text(json.dumps(config))
    return GenerationConfig.load("m", folder)


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"begin_suppress_tokens": [5]},
        {"forced_bos_token_id": 0},
        {"bad_words_ids": [[5, 6]]},
        {"sequence_bias": [[[5, 6], -1.0]]},
        {"presence_penalty": 9},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, config):
    with pytest.raises(StartError, match=next(iter(config))):
        read(tmp_path, **config)


def test_keys_that_are_off_are_harmless(tmp_path):
    off = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": None, "length_penalty": 0.6}
    assert read(tmp_path, **off, frequency_penalty=0.3, do_sample=True).defaults == {"frequency_penalty": 0.3}


def test_the_models_config_stands_in_for_a_missing_one(tmp_path):
    config = read(tmp_path, "config.json", repetition_penalty=1.2, eos_token_id=[4, 5])
    assert (config.defaults, config.eos_token_ids) == ({"repetition_penalty": 1.2}, {4, 5})


def test_a_tool_call_of_gpt_oss_ends_the_turn_though_no_config_says_so(tmp_path):
    tiny_model.write_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|return|>", "<|call|>", "<|message|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": tokenizer.token_to_id("<|return|>")}))

    end_tokens = set(map(tokenizer.id_to_token, ModelTokenizer("m", tmp_path).eos_token_ids))
    assert {"<|return|>", "<|call|>"} <= end_tokens
    assert "<|message|>" not in end_tokens


def test_a_lora_folder_is_named_as_such(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    shutil.copy(model / "model.safetensors", tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartError, match="LoRA"):
        ModelTokenizer("m", tmp_path)
