"""Builds the tokenizer of Moonshot's Kimi models, which ship `tiktoken.model` and code in place of tokenizer.json.

That code is not run. It adds only a pattern and a block of special tokens to the file's byte-pair ranks.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

NUM_RESERVED_TOKENS = 256  # They follow the ranks, and tokenizer_config.json names those that are in use.
NAMED_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "pad_token")

_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# No token spans two matches of this.
SPLIT_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader caches files by their path, and so would miss a change to one."""
        pairs = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError(f"{Path(tiktoken_url).name} lacks some ranks or some single bytes")
        return ranks


def build_kimi_tokenizer(ranks_file: Path, tokenizer_config: dict[str, Any]) -> TokenizersBackend:
    backend = _Converter(str(ranks_file), SPLIT_PATTERN).converted()
    first_id = backend.get_vocab_size()
    declared = tokenizer_config.get("added_tokens_decoder") or {}
    if declared and min(map(int, declared)) != first_id:
        raise ValueError(f"the added tokens of tokenizer_config.json do not follow those of {ranks_file.name}")

    added = []
    for token_id in range(first_id, first_id + NUM_RESERVED_TOKENS):
        token = declared.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
        added.append(AddedToken(token["content"], special=token.get("special", False), normalized=False))
    backend.add_tokens(added)

    template_file = ranks_file.with_name("chat_template.jinja")
    template = template_file.read_text("utf-8") if template_file.is_file() else tokenizer_config.get("chat_template")
    named_tokens = {key: _content(tokenizer_config[key]) for key in NAMED_TOKEN_KEYS if tokenizer_config.get(key)}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **named_tokens)


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
