"""A digest of what a response says, in any API. It does not depend on how a stream was cut into events."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from specfleet_protocol.texts import TextKey
from specfleet_protocol.wire import ResponseRewriter

Token = TypeVar("Token")


class _ChoiceHasher:
    """The `CompletionEditor` for one choice. It hashes each text, and holds none."""

    def __init__(self) -> None:
        self._texts: dict[TextKey, hashlib.blake2b] = defaultdict(hashlib.blake2b)
        self._whole_strings = hashlib.blake2b()

    def edit_piece(self, key: TextKey, piece: str, is_last: bool) -> str:
        if piece:
            self._texts[key].update(piece.encode(errors="replace"))
        return ""

    def edit_whole(self, text: str) -> str:
        self._whole_strings.update(text.encode(errors="replace"))
        return text

    def move_tokens(self, key: TextKey, tokens: Iterable[tuple[int, Token]]) -> list[tuple[int, Token]]:
        return []

    def flush(self) -> dict[TextKey, str]:
        return {}

    def digests(self) -> list[bytes]:
        """Messages and Responses give an answer that is not streamed only as whole strings."""
        return sorted(text.digest() for text in self._texts.values()) or [self._whole_strings.digest()]


class AnswerDigest:
    def __init__(self, path: str, headers: Mapping[str, str]) -> None:
        """`path` is the request's, and `headers` are the response's."""
        self._choices: dict[int, _ChoiceHasher] = defaultdict(_ChoiceHasher)
        self._rewriter = ResponseRewriter(path, headers, self._choices)

    @property
    def num_buffered_bytes(self) -> int:
        return self._rewriter.num_buffered_bytes

    def feed(self, data: bytes, is_last: bool) -> None:
        self._rewriter.feed(data, is_last)

    def matches(self, other: "AnswerDigest") -> bool:
        return self._digests() == other._digests()

    def _digests(self) -> dict[int, list[bytes]]:
        return {index: choice.digests() for index, choice in self._choices.items()}
