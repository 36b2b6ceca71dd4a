"""Encodes the server's outputs as OpenAI's responses. `response_shapes` describes the results.

Bodies are plain dicts, since one is built for every step of every stream. Lists of log-probabilities are generators,
which `to_json` takes an entry at a time. As dicts, all at once, they would need five times the memory of their JSON.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import ClassVar

from pydantic_core import to_json

from specfleet_protocol.errors import RequestError
from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.outputs import (
    CompletionDelta,
    OutputToken,
    PromptReport,
    TokenBytes,
    TokenizationResult,
    ToolCallDelta,
    Usage,
)
from specfleet_protocol.request import GenerationRequest

MIN_LOGPROB = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.
DONE_EVENT = b"data: [DONE]\n\n"


class _OpenAIEncoder(ABC):
    """The `ResponseEncoder` that chat and completions share. They differ only in the shape of a choice."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, model: str, token_bytes: TokenBytes) -> None:
        self.response_id = f"{self.id_prefix}-{request.resume.random_digits('response')}"
        self._streaming = request.streaming
        self._output = request.output
        self._token_bytes = token_bytes
        created = request.resume.created
        self._head = {"id": self.response_id, "object": self.chunk_object, "created": created, "model": model}

    def encode_response(self, completions: Sequence[CompletionDelta], usage: Usage) -> bytes:
        return to_json(self._response(completions, usage))

    def encode_events(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        events = [_event(self._chunk(delta)) for delta in deltas]
        if usage:
            if self._streaming.include_usage:
                events.append(_event(self._usage_chunk(usage)))
            events.append(DONE_EVENT)
        return b"".join(events)

    def encode_error_events(self, error: RequestError) -> bytes:
        return error_events(error)

    def _response(self, completions: Sequence[CompletionDelta], usage: Usage) -> Json:
        choices = [self._choice(completion, self._response_content(completion)) for completion in completions]
        response = {**self._head, "object": self.response_object, "choices": choices, "usage": _usage(usage)}
        return response | metrics_field(usage)

    def _usage_chunk(self, usage: Usage) -> Json:
        chunk: Json = {**self._head, "choices": [], "usage": _usage(usage), **metrics_field(usage)}
        if usage.timings:  # vLLM writes no null in this chunk.
            chunk["metrics"] = {name: value for name, value in chunk["metrics"].items() if value is not None}
        return chunk

    def _chunk(self, delta: CompletionDelta) -> Json:
        chunk: Json = {**self._head, "choices": [self._choice(delta, self._chunk_content(delta))]}
        if self._streaming.include_usage:
            chunk["usage"] = _usage(delta.usage) if self._streaming.continuous_usage else None
        return chunk

    def _choice(self, delta: CompletionDelta, content: Json) -> Json:
        logprobs = None if delta.tokens is None else self._logprobs(delta.tokens)
        choice = {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if delta.token_ids is not None:
            choice["token_ids"] = delta.token_ids
        return choice

    def _prompt_fields(self, prompt: PromptReport | None) -> Json:
        """A completion has these in each choice, and a chat beside its choices."""
        # vLLM's clients read this field of a response even if they have not asked for it.
        fields: Json = {} if self._streaming.enabled else {"prompt_logprobs": None}
        if prompt is None:
            return fields
        if prompt.logprobs is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs(prompt)
        if self._output.return_token_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if prompt.text is not None:
            fields["prompt_text"] = prompt.text
        return fields

    def _prompt_logprobs(self, prompt: PromptReport) -> Iterator[dict[int, Json] | None]:
        """For each position, the prompt's own token and then the likeliest ones, by their ids."""

        def entry(token_id: int, logprob: float, rank: int) -> Json:
            text = self._token_bytes(token_id).decode(errors="replace")
            return {"logprob": _finite(logprob), "rank": rank, "decoded_token": text}

        yield None  # Nothing predicts the first token.
        for own_id, logprob in zip(prompt.token_ids[1:], prompt.logprobs or (), strict=True):
            entries = {own_id: entry(own_id, logprob.value, logprob.rank)}
            for rank, (token_id, value) in enumerate(logprob.top_logprobs, start=1):
                entries[token_id] = entry(token_id, value, rank)
            yield entries

    @abstractmethod
    def _response_content(self, completion: CompletionDelta) -> Json:
        """The fields that hold a choice's text in a response that is not streamed."""

    @abstractmethod
    def _chunk_content(self, delta: CompletionDelta) -> Json:
        """The fields that hold a choice's text in a chunk."""

    @abstractmethod
    def _logprobs(self, tokens: Sequence[OutputToken]) -> Json: ...


class CompletionEncoder(_OpenAIEncoder):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def skip_events(self, deltas: Sequence[CompletionDelta]) -> None:
        """No chunk depends on an earlier one."""

    def _response_content(self, completion: CompletionDelta) -> Json:
        return {"text": completion.text, **self._prompt_fields(completion.prompt)}

    def _chunk_content(self, delta: CompletionDelta) -> Json:
        if delta.prompt:
            return {"text": delta.text, **self._prompt_fields(delta.prompt)}
        return {"text": delta.text}

    def _logprobs(self, tokens: Sequence[OutputToken]) -> Json:
        return {
            "tokens": [self._token_text(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": (self._top_logprobs(token) for token in tokens),
            "text_offset": [token.offset for token in tokens],
        }

    def _top_logprobs(self, token: OutputToken) -> Json | None:
        if token.logprob is None:
            return None
        candidates = (*token.top_logprobs, (token.id, token.logprob))
        return {self._token_text(token_id): _finite(logprob) for token_id, logprob in candidates}

    def _token_text(self, token_id: int) -> str:
        """Parts of characters are written as OpenAI writes them, so that they stay distinct as keys."""
        if self._output.return_tokens_as_token_ids:
            return _id_as_text(token_id)
        data = self._token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatEncoder(_OpenAIEncoder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: GenerationRequest, model: str, token_bytes: TokenBytes) -> None:
        super().__init__(request, model, token_bytes)
        self._num_started = 0  # The choices that have had their first chunk, which has the role.

    def encode_events(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        """The official client needs the choices to start in order, so one that lags gets an empty first chunk."""
        ordered = []
        next_choice = self._num_started
        for delta in deltas:
            for choice in range(next_choice, delta.choice):
                ordered.append(_empty_delta(choice, delta))
            next_choice = max(next_choice, delta.choice + 1)
            ordered.append(delta)
        return super().encode_events(ordered, usage)

    def skip_events(self, deltas: Sequence[CompletionDelta]) -> None:
        self._num_started = max(self._num_started, deltas[-1].choice + 1)

    def _response(self, completions: Sequence[CompletionDelta], usage: Usage) -> Json:
        return super()._response(completions, usage) | self._prompt_fields(completions[0].prompt)

    def _chunk(self, delta: CompletionDelta) -> Json:
        if delta.prompt and delta.choice == self._num_started:
            return super()._chunk(delta) | self._prompt_fields(delta.prompt)
        return super()._chunk(delta)

    def _response_content(self, completion: CompletionDelta) -> Json:
        message: Json = {"role": "assistant", "content": completion.text}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in completion.tool_calls]
        if not completion.text and (completion.reasoning or completion.tool_calls):
            message["content"] = None
        return {"message": message}

    def _chunk_content(self, delta: CompletionDelta) -> Json:
        message: Json = {}
        if delta.choice == self._num_started:
            self._num_started += 1
            message = {"role": "assistant", "content": None if delta.tool_calls else ""}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.text:
            message["content"] = delta.text
        if delta.tool_calls:
            message["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in delta.tool_calls]
        return {"delta": message}

    def _logprobs(self, tokens: Sequence[OutputToken]) -> Json:
        names_by_id = self._output.return_tokens_as_token_ids
        return {"content": (token_logprobs(token, self._token_bytes, names_by_id) for token in tokens)}


def token_logprobs(token: OutputToken, token_bytes: TokenBytes, names_by_id: bool = False) -> Json:
    def entry(token_id: int, logprob: float | None) -> Json:
        data = token_bytes(token_id)
        name = _id_as_text(token_id) if names_by_id else data.decode(errors="replace")
        return {"token": name, "logprob": _finite(logprob), "bytes": list(data)}

    top_logprobs = [entry(token_id, logprob) for token_id, logprob in token.top_logprobs]
    return {**entry(token.id, token.logprob), "top_logprobs": top_logprobs}


def _id_as_text(token_id: int) -> str:
    return f"token_id:{token_id}"


def _empty_delta(choice: int, sibling: CompletionDelta) -> CompletionDelta:
    usage = sibling.usage._replace(completion_tokens=0)
    return CompletionDelta(
        choice, "", tool_calls=(), tokens=None, finish_reason=None, stop_reason=None, usage=usage, prompt=sibling.prompt
    )


def _event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(MIN_LOGPROB, logprob)


def _tool_call(call: ToolCallDelta) -> Json:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def metrics_field(usage: Usage) -> Json:
    """vLLM's per-request metrics, which stand beside the usage. It is empty if there are no timings."""
    timings = usage.timings
    if timings is None:
        return {}

    num_tokens = usage.completion_tokens
    generation_ms = (timings.last_token - timings.first_token) * 1000
    metrics = {
        "queue_time_ms": timings.queue * 1000,
        "time_to_first_token_ms": timings.first_token * 1000,
        "time_to_first_content_token_ms": None if timings.first_content is None else timings.first_content * 1000,
        "generation_time_ms": generation_ms,
        "mean_itl_ms": generation_ms / (num_tokens - 1) if num_tokens > 1 else None,
        "tokens_per_second": num_tokens / timings.last_token if timings.last_token else None,
    }
    return {"metrics": metrics}


def tokenize_body(result: TokenizationResult) -> Json:
    return {
        "count": len(result.token_ids),
        "max_model_len": result.max_context,
        "tokens": result.token_ids,
        "token_strs": result.token_strs,
    }


def detokenize_body(text: str) -> Json:
    return {"prompt": text}


def model_card(name: str, created: int, max_context: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "specfleet", "max_model_len": max_context}


def error_events(error: RequestError) -> bytes:
    return _event(error_body(error)) + DONE_EVENT


def error_body(error: RequestError) -> Json:
    if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        error_type = "server_error"
    elif error.status == HTTPStatus.TOO_MANY_REQUESTS:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}
