"""Tokenising and detokenising beside transformers, over both kinds of vocabulary."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING, AutoTokenizer

import vocabularies
from specfleet_api.pod import StartError
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models.registry import FAMILIES
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
from specfleet_runtime.server.outputs.detokenizer import IncrementalDetokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)

LLAMA = {"tokenizer_class": "LlamaTokenizer"}
LAYOUTS = {
    "llama-2": ("old-style", "llama", LLAMA | {"legacy": False}),
    "legacy": ("old-style", "llama", LLAMA | {"legacy": True, "add_eos_token": True}),
    "no-prefix-space": ("old-style", "llama", LLAMA | {"add_prefix_space": False, "add_bos_token": False}),
    "mistral-old": ("old-style", "mistral", LLAMA | {"legacy": False}),
    "mistral-new": ("new-style", "mistral", LLAMA),
    "llama-3": ("byte-level", "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}),
    "misnamed": ("byte-level", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
    "smollm": ("byte-level", "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "qwen": ("byte-level", "qwen2", {"tokenizer_class": "Qwen2Tokenizer", "split_special_tokens": True}),
}
PARTS = ["the", " the", " ", "  ", "\n", "1874", "猫が", "🎉", "🎉" * 4, "鹦鹉螺壳", "e\u0301", "▁", "\ufffd", "<0x41>"]
PARTS += ["<s>", "</s>", "</s>" * 12, "<turn>", "<note>"]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=14).map("".join)


def write(folder, kind, family, options):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return vocabularies.write(folder, kind, **options)


@pytest.fixture(scope="module", params=LAYOUTS)
def loaded(request, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("tokenizer"), *LAYOUTS[request.param])
    return SimpleNamespace(
        server=ModelTokenizer("m", folder).backend,
        engine=Checkpoint(str(folder)).tokenizer,
        oracle=AutoTokenizer.from_pretrained(folder),
    )


def detokenize(tokenizer, prompt, tokens, skip_special=True):
    detokenizer = IncrementalDetokenizer(tokenizer, prompt, skip_special)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@seeded
@given(TEXTS, st.booleans())
def test_the_server_and_the_engine_give_the_ids_of_transformers(loaded, text, special):
    expected = loaded.oracle.encode(text, add_special_tokens=special)
    assert loaded.server.encode(text, add_special_tokens=special).ids == expected
    assert loaded.engine.encode(text, add_special_tokens=special).ids == expected


@seeded
@given(TEXTS, st.booleans())
@example("</s>" * 12 + " the", True)
def test_a_completion_continues_a_prompt_that_ends_at_any_token(loaded, text, skip):
    tokens = loaded.oracle.encode(text)
    whole = loaded.oracle.decode(tokens, skip_special_tokens=skip)
    shown = ""  # by the prompt, without a character that it only begins
    for cut in range(len(tokens) + 1):
        start = loaded.oracle.decode(tokens[:cut], skip_special_tokens=skip)
        start = start.rstrip("\ufffd")  # One token may hold both a whole character and the start of the next.
        if whole.startswith(start) and len(start) > len(shown):
            shown = start
        output = detokenize(loaded.server, tokens[:cut], tokens[cut:], skip)
        if "\ufffd" in text:  # transformers writes an unfinished character the same way
            assert whole.endswith(output)
        else:
            assert shown + output == whole


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_stray_bytes_spoil_no_character_beside_them(kind):
    tokenizer = vocabularies.KINDS[kind]()
    parrot = tokenizer.encode("a鹦", add_special_tokens=False).ids
    lead = parrot[-3]
    line_break = tokenizer.encode("a\n", add_special_tokens=False).ids[-1]
    assert detokenize(tokenizer, [], [*parrot, lead]) == "a鹦\ufffd"
    assert detokenize(tokenizer, parrot, [lead, line_break, *parrot[-3:]]) == "\ufffd\n鹦"
    assert detokenize(tokenizer, parrot[:-1], [line_break]) == "\n"
    assert detokenize(tokenizer, parrot[:-1], []) == ""


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() & CONFIG_MAPPING.keys()))
def test_the_class_is_the_one_that_transformers_chooses(tmp_path, family):
    names = [None, "LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast", "PreTrainedTokenizer", "Unheard"]
    cases = [("byte-level", name) for name in [*names, "Qwen2Tokenizer", "GPT2Tokenizer", "GPT2TokenizerFast"]]
    if not family.startswith("qwen"):  # there transformers may force byte-level rules on the vocabulary
        cases += [("old-style", name) for name in [*names, "CodeLlamaTokenizer", "GemmaTokenizer"]]
    if family.startswith("gemma3"):  # and there the opposite
        cases.remove(("byte-level", None))
    for kind, name in cases:
        write(tmp_path, kind, family, {"tokenizer_class": name})
        assert type(ModelTokenizer("m", tmp_path).hf_tokenizer) is type(AutoTokenizer.from_pretrained(tmp_path)), (
            kind,
            name,
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, "auto_map in tokenizer_config"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "tokenizer_class is 'ByT5Tokenizer'"),
    ],
)
def test_a_tokenizer_that_is_not_in_its_files_is_refused_and_its_code_never_runs(tmp_path, options, cause):
    write(tmp_path, "byte-level", "llama", options)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(StartError, match=cause):
        ModelTokenizer("m", tmp_path)


def test_the_server_loads_tokenizers_without_torch(tmp_path_factory):
    folders = [write(tmp_path_factory.mktemp("tokenizer"), *layout) for layout in LAYOUTS.values()]
    script = (
        "import pathlib, sys\n"
        "from specfleet_runtime.server.frontend import ModelTokenizer\n"
        "for folder in sys.argv[1:]: ModelTokenizer('m', pathlib.Path(folder))\n"
        "assert 'torch' not in sys.modules"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-Pc", script, *folders], env=env, check=True)
