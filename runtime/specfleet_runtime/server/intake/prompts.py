"""Turns a request into token ids, and token ids back into text, without holding up the event loop."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenizers import Encoding

from specfleet_api.stats import EngineInfo
from specfleet_protocol.conversation import Conversation
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, CompletionRequest, Detokenize, TokenizeChat, TokenizeText
from specfleet_runtime.server.intake.chat import ChatTemplate
from specfleet_runtime.server.intake.vocabulary import Vocabulary, check_ids
from specfleet_runtime.server.output.text import Detokenizer, Echo

INLINE_CHARACTERS = 4096  # tokenised in about a millisecond, which a trip to a thread would only add to
MESSAGE_OVERHEAD = 50  # characters that a template adds to a message, roughly
THREADS = 4  # so that one long prompt does not keep the next waiting
HUGE_CHARACTERS = 2**18  # these take turns in a thread of their own, since each may need hundreds of megabytes

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    echo: Echo | None = None


class Prompts:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, info: EngineInfo) -> None:
        self._vocabulary, self._template, self._info = vocabulary, template, info
        self._tokenizer = vocabulary.tokenizer
        self._workers = ThreadPoolExecutor(THREADS, "tokenizer")
        self._for_huge = ThreadPoolExecutor(1, "tokenizer")

    async def encode(self, request: CompletionRequest | ChatRequest) -> list[Prompt]:
        if isinstance(request, ChatRequest):
            return await self._run(_size(request), lambda: [self._prompt(request, self._template.render(request))])
        size = sum(len(prompt) + MESSAGE_OVERHEAD for prompt in request.prompt)
        return await self._run(size, lambda: [self._prompt(request, prompt) for prompt in request.prompt])

    async def tokenize(self, request: TokenizeText | TokenizeChat) -> dict[str, Any]:
        def count() -> dict[str, Any]:
            text = self._template.render(request) if isinstance(request, TokenizeChat) else request.prompt
            ids = self._encode(text, request.add_special_tokens).ids
            names = list(map(self._tokenizer.id_to_token, ids)) if request.return_token_strs else None
            return {"count": len(ids), "max_model_len": self._info.max_context, "tokens": ids, "token_strs": names}

        return await self._run(_size(request) if isinstance(request, TokenizeChat) else len(request.prompt), count)

    async def detokenize(self, request: Detokenize) -> dict[str, Any]:
        def decode() -> dict[str, Any]:
            check_ids("tokens", request.tokens, self._info.vocab_size)
            return {"prompt": self._tokenizer.decode_batch([request.tokens], skip_special_tokens=False)[0]}

        return await self._run(len(request.tokens), decode)

    async def _run(self, size: int, work: Callable[[], T]) -> T:
        if size <= INLINE_CHARACTERS:
            return work()
        workers = self._workers if size <= HUGE_CHARACTERS else self._for_huge
        return await asyncio.get_running_loop().run_in_executor(workers, work)

    def _prompt(self, request: CompletionRequest | ChatRequest, prompt: str | list[int]) -> Prompt:
        param = "messages" if isinstance(request, ChatRequest) else "prompt"
        encoding = None
        if isinstance(prompt, str):
            if request.truncate_prompt_tokens is None:
                self._refuse_hopeless(prompt, param)
            encoding = self._encode(prompt, request.add_special_tokens, offsets=request.echoes)
            ids = encoding.ids
        else:
            ids = prompt
        check_ids(param, ids, self._info.vocab_size)
        if (kept := request.truncate_prompt_tokens) == -1:
            kept = max(self._info.max_context - (request.token_limit or 1), 1)
        if kept and kept < len(ids):
            ids, encoding = ids[-kept:], None
        if not request.echoes or len(ids) >= self._info.max_context:  # admission refuses the latter
            return Prompt(tuple(ids))
        return Prompt(tuple(ids), self._decoded(ids) if encoding is None else Echo(str(prompt), _starts(encoding)))

    def _refuse_hopeless(self, text: str, param: str) -> None:
        """Counting its tokens would take long."""
        context, longest = self._info.max_context, self._vocabulary.longest_token
        if len(text) > max(context * longest, 100_000):
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the prompt has at least "
                f"{len(text) // longest} ({len(text)} characters).",
                param=param,
                code="context_length_exceeded",
            )

    def _encode(self, text: str, special: bool, offsets: bool = False) -> Encoding:
        """Unlike `encode`, the batch calls release the GIL."""
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return encode([text], add_special_tokens=special)[0]

    def _decoded(self, ids: list[int]) -> Echo:
        detokenizer = Detokenizer(self._tokenizer, skip_special=False)
        pieces = list(map(detokenizer.push, ids))
        return Echo("".join(pieces) + detokenizer.flush(), [0, *itertools.accumulate(map(len, pieces[:-1]))])


def _size(chat: Conversation) -> int:
    """In characters, roughly. Whatever is not quickly measured counts as too long for the loop."""
    unmeasured = any(
        [
            chat.tools or chat.documents,
            any(not isinstance(value, int) for value in chat.chat_template_kwargs.values()),
            any(message.model_fields_set - {"role", "content"} for message in chat.messages),
        ]
    )
    return sum(len(message.content) + MESSAGE_OVERHEAD for message in chat.messages) + unmeasured * INLINE_CHARACTERS


def _starts(encoding: Encoding) -> list[int]:
    """Some tokenizers leave a token's leading space out of its span."""
    return [min(start, end) for (_, end), (start, _) in itertools.pairwise([(0, 0), *encoding.offsets])]
