"""Turns a request into token ids with the checkpoint's own tokenizer and chat template."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import jinja2
from tokenizers import Tokenizer

from specfleet_api.pod import StartError
from specfleet_api.stats import EngineInfo
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, CompletionRequest, Message

INLINE_CHARACTERS = 1000  # tokenised in well under a millisecond, which a trip to a thread would only add to
MESSAGE_OVERHEAD = 50  # characters that a template adds to a message, roughly


class Prompts:
    def __init__(self, name: str, folder: Path) -> None:
        """Takes a second or so, most of it in importing transformers."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the engine
        # AutoTokenizer would import torch, at a cost of 180 MB. This class also never runs a checkpoint's own code.
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").is_file():
            raise StartError(f"The model {name} has no tokenizer.json.")
        try:
            self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
            self.end_tokens = _end_tokens(folder, self._templates.eos_token_id)
        except Exception as error:  # tokenizers raises nothing narrower
            reason = " ".join(str(error).split())
            raise StartError(f"The tokenizer of {name} cannot be read: {reason}") from error
        self.tokenizer: Tokenizer = self._templates.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        self._worker = ThreadPoolExecutor(1, "tokenizer")
        self._warm()

    async def encode(self, request: CompletionRequest | ChatRequest, info: EngineInfo) -> list[int]:
        prompt: str | list[Message]
        if isinstance(request, ChatRequest):
            prompt = request.messages
            size = sum(len(message.content) + MESSAGE_OVERHEAD for message in prompt)
        elif isinstance(request.prompt, str):
            prompt, size = request.prompt, len(request.prompt)
        else:
            check_ids("prompt", request.prompt, info.vocab_size)
            return request.prompt
        if size <= INLINE_CHARACTERS:
            return self._encode(prompt, info)
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._encode, prompt, info)

    def _encode(self, prompt: str | list[Message], info: EngineInfo) -> list[int]:
        plain = isinstance(prompt, str)
        text, param = (prompt, "prompt") if isinstance(prompt, str) else (self._render(prompt), "messages")
        if len(text) > max(info.max_context * self._longest_token, 100_000):  # hopeless, and slow to count
            raise RequestError(
                f"This model's maximum context length is {info.max_context} tokens, and the prompt has at least "
                f"{len(text) // self._longest_token} ({len(text)} characters).",
                param=param,
                code="context_length_exceeded",
            )
        # Unlike `encode`, the batch call releases the GIL. A template writes its own special tokens.
        ids = self.tokenizer.encode_batch_fast([text], add_special_tokens=plain)[0].ids
        check_ids(param, ids, info.vocab_size)
        return ids

    def _render(self, messages: list[Message]) -> str:
        if not self._templates.chat_template:
            raise RequestError("This model has no chat template. Send a prompt to /v1/completions.", param="messages")
        turns = [
            message.model_dump(exclude_none=True) | ({"role": "system"} if message.role == "developer" else {})
            for message in messages
        ]
        try:
            return str(self._templates.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template refused the messages: {error}", param="messages") from None

    def _warm(self) -> None:
        """Compiles the template, so that the first request does not."""
        with suppress(RequestError):
            self._render([Message(role="user", content="")])


def check_ids(param: str, ids: list[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param!r} has the token id {token}, and the model's ids run from 0 to {vocab_size - 1}.", param=param
            )


def _end_tokens(folder: Path, tokenizers_own: int | None) -> frozenset[int]:
    """Chat models often end a turn with a token that only the generation config lists."""
    listed = None
    for path in (folder / "generation_config.json", folder / "config.json"):
        if listed is None and path.is_file():
            listed = json.loads(path.read_bytes()).get("eos_token_id")
    tokens = [*listed, tokenizers_own] if isinstance(listed, list) else [listed, tokenizers_own]
    return frozenset(token for token in tokens if token is not None)
