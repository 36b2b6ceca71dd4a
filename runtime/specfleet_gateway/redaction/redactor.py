"""Replaces the sensitive values in a request with placeholders, in whichever API it comes.

The request's texts are walked twice, in the same order. The first walk searches each for patterns, then the name
recogniser reads them all, and the second walk replaces what was found. What is forwarded is always written anew from
what was read, so no backend can find something else in it.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from specfleet_gateway.redaction.analyzed_text import AnalyzedText
from specfleet_gateway.redaction.analyzer import Analyzer
from specfleet_gateway.redaction.entities import CheckBudget, CheckBudgetExceeded
from specfleet_gateway.redaction.known_values import KnownValues
from specfleet_gateway.redaction.ner.recognizer import NameRecognizer, TextChunk, split_into_chunks
from specfleet_gateway.redaction.placeholders import PlaceholderMap
from specfleet_gateway.redaction.recognizers.api_keys import kingfisher_scanner
from specfleet_gateway.redaction.recognizers.replies import asks_for_secret
from specfleet_protocol.errors import RequestError
from specfleet_protocol.texts import RequestText
from specfleet_protocol.wire import (
    GENERATION_PATHS,
    bad_words,
    edit_request_texts,
    find_chat_template,
    find_opaque_field,
    read_request,
    write_request,
)
from specfleet_serving.auth.api_keys import authorization_of
from specfleet_serving.resources.offload import INLINE_BYTES, OffloadPool

INLINE_CHECKS = 400  # A small request that has more candidates to check goes to a thread after all.
# A person speaks as the user, or in a role of the client's own. A text outside a message has no role.
_NOT_A_PERSON = ("", "system", "developer", "assistant", "tool")


@dataclass(frozen=True, repr=False)
class RedactedRequest:
    body: bytes
    request: dict[str, Any]
    found: Counter[str]  # The number of distinct values of each type.
    # The values to put back into the response, by placeholder, both with and without its brackets.
    values: Mapping[str, str] = field(default_factory=dict)


class Redactor:
    def __init__(self, personal_data: bool, names: bool = True) -> None:
        self._analyzer = Analyzer(personal_data, personal_data and names)
        self.names = NameRecognizer() if personal_data and names else None
        self._pool = OffloadPool("redaction", INLINE_BYTES, holds_gil=False)

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(kingfisher_scanner)
        if self.names:
            await self.names.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.names:
            self.names.close()

    async def redact(self, path: str, headers: Mapping[str, str], body: bytes) -> RedactedRequest:
        """`body` is not compressed. Raises `RequestError` for a request that must not be sent on."""
        analyze = partial(_AnalyzedRequest, path, headers, body, self._analyzer, bool(self.names))
        if len(body) <= INLINE_BYTES:
            with suppress(CheckBudgetExceeded):
                return await self._redact(len(body), partial(analyze, CheckBudget(INLINE_CHECKS)))
        return await self._redact(max(len(body), INLINE_BYTES + 1), partial(analyze, CheckBudget()))

    async def _redact(self, size: int, analyze: Callable[[], "_AnalyzedRequest"]) -> RedactedRequest:
        analyzed = await self._pool.run(size, analyze)
        if self.names:
            await self.names.add_names(analyzed.name_chunks)
        return await self._pool.run(size, analyzed.redact)


class _AnalyzedRequest:
    """A request whose texts have been searched for patterns."""

    def __init__(
        self,
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        analyzer: Analyzer,
        finds_names: bool,
        budget: CheckBudget,
    ) -> None:
        self._path = path
        self._analyzer = analyzer
        self._budget = budget
        self._request = read_request(path, body)
        _check_can_redact(path, self._request)

        self._texts: list[AnalyzedText] = []
        self._previous_message = ""
        edit_request_texts(path, self._request, self._analyze)

        tenant = _digest((authorization_of(headers), self._request.get("cache_salt")))
        self.name_chunks: list[TextChunk] = split_into_chunks(self._texts, tenant) if finds_names else []

    def _analyze(self, text: RequestText) -> Sequence[str]:
        is_reply = text.role not in _NOT_A_PERSON and asks_for_secret(self._previous_message)
        self._texts.append(AnalyzedText(text, self._analyzer, self._budget, is_reply=is_reply))
        if text.role:
            self._previous_message = "".join(text.parts)
        return text.parts

    def redact(self) -> RedactedRequest:
        placeholders = PlaceholderMap()
        known_values = KnownValues(self._budget)
        texts = enumerate(self._texts)

        def redact_next(_: RequestText) -> Sequence[str]:
            index, text = next(texts)
            return text.redact(placeholders, known_values, index)

        request = edit_request_texts(self._path, self._request, redact_next)
        salt = self._request.get("cache_salt")
        if request.get("cache_salt") != salt:
            request["cache_salt"] = _digest(salt).hex()  # As placeholders, two tenants' salts would be the same.

        body = write_request(self._path, request)
        if self._path not in GENERATION_PATHS:
            return RedactedRequest(body, request, placeholders.found)
        # A model can spell a banned placeholder with other tokens. Restoring it would then write the banned value.
        for word in bad_words(request):
            placeholders.values.pop(word, None)
        values = placeholders.values | placeholders.unbracketed_values(body)
        return RedactedRequest(body, request, placeholders.found, values)


def _check_can_redact(path: str, request: dict[str, Any]) -> None:
    param = find_opaque_field(path, request)
    if param:
        message = f"{param!r} must be text: this gateway redacts prompts, and cannot read token ids or media."
        raise RequestError(message, param=param, code="cannot_redact")

    param = find_chat_template(request)
    if param:
        message = f"{param!r} must be left out: this gateway redacts prompts, and cannot tell what a template writes."
        raise RequestError(message, param=param, code="cannot_redact")


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()
