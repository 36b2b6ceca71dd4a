"""Writes added tokens, such as <think> and <tool_call>, into grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from llguidance import LLTokenizer
from tokenizers import Tokenizer


class AddedTokens:
    """llguidance lets an added token through only where a grammar names its id. No pattern of text matches it."""

    def __init__(self, tokenizer: Tokenizer, ll_tokenizer: LLTokenizer | None) -> None:
        self.ids: dict[str, int] = {}
        self.visible: set[str] = set()  # These are not special, so a completion's text shows them.
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            needs_id = ll_tokenizer.is_special_token(token_id) if ll_tokenizer else token.special
            if not needs_id:
                continue
            self.ids[token.content] = token_id
            if not token.special:
                self.visible.add(token.content)

    def found_in(self, text: str) -> set[str]:
        return {token for token in self.ids if token in text}

    def any_token(self, tokens: Iterable[str]) -> str:
        """Returns an expression for one of these tokens. It is empty if the vocabulary has none of them."""
        ids = sorted(self.ids[token] for token in tokens if token in self.ids)
        return f"<[{','.join(map(str, ids))}]>" if ids else ""

    def interleaved_with_text(self, terminal: str, tokens: Iterable[str]) -> str:
        """Returns an expression for any number of these tokens, each of which may have text before it."""
        token = self.any_token(tokens)
        return f"({terminal}? {token})*" if token else ""

    def text_expression(self, text: str, tokens: Iterable[str]) -> str:
        """Returns an expression for a fixed text, in which these tokens are written by id."""
        parts = filter(None, _split(text, tokens))
        return " ".join(self.any_token([part]) or lark_string(part) for part in parts)

    def split_before_first_token(self, text: str, tokens: Iterable[str]) -> tuple[str, str]:
        first, *others = _split(text, tokens)
        return first, "".join(others)

    def split_after_last_token(self, text: str, tokens: Iterable[str]) -> tuple[str, str]:
        *others, last = _split(text, tokens)
        return "".join(others), last


def _split(text: str, tokens: Iterable[str]) -> list[str]:
    """Returns the text before the first token, then each token and the text after it."""
    pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
    return re.split(f"({pattern})", text)


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
