"""Turns prompts into token ids, and token ids back into text. Long inputs go to threads, to spare the event loop."""

import itertools
from dataclasses import dataclass

from tokenizers import Encoding

from specfleet_api.stats import EngineInfo
from specfleet_protocol.conversation import Conversation
from specfleet_protocol.errors import ContextTooLong, RequestError
from specfleet_protocol.limits import MAX_BODY_BYTES, TOKEN_ID_BYTES
from specfleet_protocol.outputs import TokenizationResult
from specfleet_protocol.request import (
    DetokenizationRequest,
    GenerationRequest,
    PromptInput,
    TokenizationRequest,
    TruncationSide,
)
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer, check_token_ids
from specfleet_runtime.server.outputs.detokenizer import IncrementalDetokenizer
from specfleet_runtime.server.outputs.output_processor import EchoedPrompt
from specfleet_serving.resources.memory_budget import current_lease
from specfleet_serving.resources.offload import HUGE_BYTES, OffloadPool

MAX_INLINE_CHARS = 4096  # These take about a millisecond to tokenise, and a trip to a thread would only add to that.
PROMPT_OVERHEAD_CHARS = 50  # Each prompt of a list costs about as much as this many characters.
COUNTING_CHUNK_CHARS = 2**15

# This limits a request's prompts together, times `n`, since the engine has a copy for each completion.
MAX_TOTAL_PROMPT_TOKENS = 2**22
# This limits a text that need not fit the context, unless the context is longer still.
MAX_TEXT_TOKENS = 2**20
# This limits a conversation, with what its template adds.
MAX_RENDERED_BYTES = MAX_BODY_BYTES + 2**18


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: tuple[int, ...]
    echo: EchoedPrompt | None = None
    text: str | None = None  # It is kept only for `return_prompt_text`.


class Renderer:
    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate, info: EngineInfo) -> None:
        self._tokenizer = tokenizer.backend
        self._max_token_chars = tokenizer.max_token_chars
        self._template = template
        self._info = info
        self._max_text_tokens = max(MAX_TEXT_TOKENS, info.max_context)
        self._pool = OffloadPool("tokenizer", MAX_INLINE_CHARS, holds_gil=False)

    async def render(self, request: GenerationRequest) -> list[TokenizedPrompt]:
        num_chars = sum(map(_cost_in_chars, request.prompts))
        prompts = await self._pool.run(num_chars, lambda: self._render_prompts(request))

        lease = current_lease.get()
        if lease:
            num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
            integers_per_token = 2 if request.echoes_prompt else 1  # An echo adds each token's offset to its id.
            lease.grow(num_tokens * integers_per_token * TOKEN_ID_BYTES)
        return prompts

    async def encode_words(self, words: list[str]) -> list[list[int]]:
        """Leaves out those that the model cannot write, since a tokenizer may have more tokens than its model."""

        def encode() -> list[list[int]]:
            encoded = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(words, add_special_tokens=False)]
            return [token_ids for token_ids in encoded if token_ids and max(token_ids) < self._info.vocab_size]

        return await self._pool.run(sum(map(_cost_in_chars, words)), encode)

    async def tokenize(self, request: TokenizationRequest) -> TokenizationResult:
        def encode() -> TokenizationResult:
            text = request.prompt
            if isinstance(text, Conversation):
                text = self._template.render(text, request.field_names)
            self._check_text_length(text, request.field_names.of_prompt(request.prompt), must_fit_context=False)

            token_ids = self._encode(text, request.add_special_tokens).ids
            token_strs = None
            if request.return_token_strs:
                token_strs = [self._tokenizer.id_to_token(token_id) or "" for token_id in token_ids]
            return TokenizationResult(token_ids, token_strs, self._info.max_context)

        return await self._pool.run(_cost_in_chars(request.prompt), encode)

    async def detokenize(self, request: DetokenizationRequest) -> str:
        def decode() -> str:
            check_token_ids(request.token_ids, self._info.vocab_size, param="tokens")
            return self._tokenizer.decode_batch([request.token_ids], skip_special_tokens=False)[0]

        if len(request.token_ids) > self._max_text_tokens:
            raise RequestError(f"'tokens' may have at most {self._max_text_tokens} ids.", param="tokens")
        return await self._pool.run(len(request.token_ids), decode)

    def _render_prompts(self, request: GenerationRequest) -> list[TokenizedPrompt]:
        prompts = []
        num_tokens = 0
        for prompt_input in request.prompts:
            prompt = self._render_prompt(request, prompt_input)
            prompts.append(prompt)
            num_tokens += len(prompt.token_ids) * request.sampling.n
            if num_tokens > MAX_TOTAL_PROMPT_TOKENS:
                param = request.field_names.n
                message = f"The prompts' tokens, times {param!r}, may come to {MAX_TOTAL_PROMPT_TOKENS}."
                raise RequestError(f"{message} Send fewer, or lower {param!r}.", param=param)
        return prompts

    def _render_prompt(self, request: GenerationRequest, prompt: PromptInput) -> TokenizedPrompt:
        param = request.field_names.of_prompt(prompt)
        if isinstance(prompt, Conversation):
            prompt = self._template.render(prompt, request.field_names)

        encoding = None
        if isinstance(prompt, str):
            self._check_text_length(prompt, param, must_fit_context=request.truncate_prompt_tokens is None)
            encoding = self._encode(prompt, request.add_special_tokens, with_offsets=request.echoes_prompt)
            token_ids = encoding.ids
        else:
            token_ids = prompt
        check_token_ids(token_ids, self._info.vocab_size, param)

        num_kept = request.truncate_prompt_tokens
        if num_kept == -1:  # This keeps as many as leave room for the completion.
            num_kept = max(self._info.max_context - (request.sampling.max_tokens or 1), 1)
        text_span = slice(0, len(token_ids))
        if num_kept and num_kept < len(token_ids):
            token_ids, text_span = _truncate(token_ids, encoding, num_kept, request.truncation_side)
            encoding = None  # Its offsets are those of the whole text.

        if request.conversation:
            echo = _echo_of_last_message(request.conversation) if request.output.echo else None
            return TokenizedPrompt(tuple(token_ids), echo, str(prompt) if request.output.return_prompt_text else None)
        # The input processor is about to reject a prompt that fills the context, so that one needs no echo.
        if not request.output.echo or len(token_ids) >= self._info.max_context:
            return TokenizedPrompt(tuple(token_ids))
        if encoding is None:
            return TokenizedPrompt(tuple(token_ids), self._echo_of_token_ids(token_ids, text_span))
        return TokenizedPrompt(tuple(token_ids), EchoedPrompt(str(prompt), _token_offsets(encoding)))

    def _check_text_length(self, text: str, param: str, must_fit_context: bool) -> None:
        """Tokenising takes up to 250 bytes of memory for each byte, so a long text is first counted in chunks."""
        # A text with too many characters is not even encoded, since that would copy it.
        num_bytes = len(text) if len(text) > MAX_RENDERED_BYTES else len(text.encode(errors="replace"))
        if num_bytes > MAX_RENDERED_BYTES:
            raise RequestError(f"The chat template wrote more than {MAX_RENDERED_BYTES} bytes.", param=param)
        max_tokens = self._info.max_context if must_fit_context else self._max_text_tokens
        if num_bytes <= max(max_tokens, HUGE_BYTES):
            return

        min_tokens = 0
        for start in range(0, len(text), COUNTING_CHUNK_CHARS):
            end = start + COUNTING_CHUNK_CHARS
            chunk = self._encode(text[start:end], add_special_tokens=False)
            # A chunk's edge may split one token into as many as it has characters, so this is a lower bound.
            min_tokens += len(chunk) - self._max_token_chars
            if min_tokens <= max_tokens:
                continue
            if not must_fit_context:
                raise RequestError(f"{param!r} has more than {max_tokens} tokens, which is the limit.", param=param)

            message = (
                f"This model's maximum context length is {max_tokens} tokens, and the prompt has at least "
                f"{min_tokens} ({len(text)} characters)."
            )
            # The rest is taken to be as dense as what has been counted.
            estimated_tokens = max(min_tokens, min_tokens * len(text) // end)
            raise ContextTooLong(message, param, estimated_tokens)

    def _encode(self, text: str, add_special_tokens: bool, with_offsets: bool = False) -> Encoding:
        """Unlike the tokenizer's `encode`, its batch methods release the GIL."""
        encode_batch = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        return encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _echo_of_token_ids(self, token_ids: list[int], span: slice) -> EchoedPrompt:
        detokenizer = IncrementalDetokenizer(self._tokenizer, skip_special_tokens=False)
        pieces = list(map(detokenizer.push, token_ids[span]))
        offsets = list(itertools.accumulate(map(len, pieces), initial=0))[:-1]
        return EchoedPrompt("".join(pieces) + detokenizer.flush(), offsets, first_token=span.start)


def _truncate(
    token_ids: list[int], encoding: Encoding | None, num_kept: int, side: TruncationSide
) -> tuple[list[int], slice]:
    """Spares the tokens that the tokenizer put around a text, such as a start token, if there is room for them.

    Returns the tokens that are kept, and where the text's own are among them.
    """
    is_added = encoding.special_tokens_mask if encoding else []
    num_leading = sum(itertools.takewhile(bool, is_added))
    num_trailing = sum(is_added) - num_leading
    if num_leading + num_trailing > num_kept:
        num_leading = num_trailing = 0

    num_own = num_kept - num_leading - num_trailing
    text_end = len(token_ids) - num_trailing
    start = num_leading if side == "right" else text_end - num_own
    kept = token_ids[:num_leading] + token_ids[start : start + num_own] + token_ids[text_end:]
    return kept, slice(num_leading, num_leading + num_own)


def _echo_of_last_message(conversation: Conversation) -> EchoedPrompt | None:
    last = conversation.messages[-1]
    starts_new_message = conversation.add_generation_prompt and not conversation.continue_final_message
    if starts_new_message and last.role != "assistant":
        return None
    return EchoedPrompt(last.content, offsets=[])


def _cost_in_chars(prompt: PromptInput) -> int:
    if isinstance(prompt, Conversation):
        return prompt.rendered_size
    return len(prompt) + PROMPT_OVERHEAD_CHARS


def _token_offsets(encoding: Encoding) -> list[int]:
    """Some tokenizers leave a token's leading space out of its offsets, so it starts where the previous one ends."""
    offsets = []
    previous_end = 0
    for start, end in encoding.offsets:
        offsets.append(min(start, previous_end))
        previous_end = end
    return offsets
