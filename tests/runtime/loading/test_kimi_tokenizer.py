import base64
import json

import pytest

from specfleet_api.pod import StartError
from specfleet_runtime.loading.tokenizer import load_tokenizer

# Each of the last four spans an edge at which Kimi's pattern splits a text, so no text gets it.
MERGES = ["lo", "low", " low", "12", "123", "'s", "w's", "1234", "wL", "a中".encode()[:2], "\n\n "]
RANKS = [bytes([byte]) for byte in range(256)] + [x if isinstance(x, bytes) else x.encode() for x in MERGES]
FIRST_ADDED_ID = len(RANKS)
TOKENIZER_CONFIG = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {
        str(FIRST_ADDED_ID): {"content": "[BOS]", "special": True},
        str(FIRST_ADDED_ID + 1): {"content": "[EOS]", "special": True},
        str(FIRST_ADDED_ID + 11): {"content": "<|tool_call_begin|>", "special": False},
    },
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
}


@pytest.fixture
def folder(tmp_path):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(RANKS)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('This must not run.')")
    return tmp_path


def test_text_is_split_by_kimis_pattern_and_merged_by_rank(folder):
    tokenizer = load_tokenizer("kimi", folder)
    text = "low low's1234wLa中\n\n x"
    chinese = [bytes([byte]) for byte in "中".encode()]
    expected = [b"low", b" low", b"'s", b"123", b"4", b"w", b"L", b"a", *chinese, b"\n", b"\n", b" ", b"x"]
    assert [RANKS[token_id] for token_id in tokenizer.encode(text)] == expected
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_added_tokens_keep_their_ids_across_gaps_and_only_special_ones_are_skipped(folder):
    tokenizer = load_tokenizer("kimi", folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "<|tool_call_begin|>[EOS]"}], tokenize=False)
    token_ids = tokenizer.encode(text)
    assert token_ids == [FIRST_ADDED_ID, FIRST_ADDED_ID + 11, tokenizer.eos_token_id]
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "<|tool_call_begin|>"
    assert len(tokenizer) == FIRST_ADDED_ID + 256


@pytest.mark.parametrize("kept", [slice(0), slice(10, None), slice(-1)], ids=["empty", "first lines lost", "truncated"])
def test_a_damaged_file_is_refused_by_name(folder, kept):
    path = folder / "tiktoken.model"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[kept]))
    with pytest.raises(StartError, match=r"tiktoken\.model"):
        load_tokenizer("kimi", folder)
