"""Encodes a completion as one of Anthropic's messages, or as the events that build one up."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus

from pydantic_core import to_json

from specfleet_protocol.blocks import Block, BlockEvent, BlockSplitter
from specfleet_protocol.errors import ContextTooLong, RequestError
from specfleet_protocol.http_endpoint import Json, named_event
from specfleet_protocol.outputs import CompletionDelta, TokenBytes, TokenizationResult, Usage
from specfleet_protocol.request import GenerationRequest
from specfleet_protocol.validation.schemas import parse_partial_arguments

# Clients send a block of thinking back only if it has a signature. This one vouches for nothing, and is never checked.
SIGNATURE = "unsigned"
# For each kind of block, the type of its deltas and the field that holds their text.
DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class MessagesEncoder:
    def __init__(self, request: GenerationRequest, model: str, token_bytes: TokenBytes) -> None:
        self.response_id = f"msg_{request.resume.random_digits('response')}"
        self._head = {"id": self.response_id, "type": "message", "role": "assistant", "model": model}
        self._splitter = BlockSplitter()
        self._has_started = False

    def encode_response(self, completions: Sequence[CompletionDelta], usage: Usage) -> bytes:
        [completion] = completions
        list(self._splitter.push(completion))
        content = [_content_block(block, SIGNATURE) for block in self._splitter.blocks]
        return to_json({**self._head, "content": content, **self._ending(completion), "usage": _usage(usage)})

    def encode_events(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        """Nothing is sent before the first token, so that a gateway can still try another pod until then."""
        return b"".join(named_event(event) for delta in deltas for event in self._events(delta))

    def skip_events(self, deltas: Sequence[CompletionDelta]) -> None:
        self.encode_events(deltas, usage=None)

    def encode_error_events(self, error: RequestError) -> bytes:
        return named_event(error_body(error))

    def _events(self, delta: CompletionDelta) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(delta.usage)}
            yield {"type": "message_start", "message": self._head | empty}
        for event in self._splitter.push(delta):
            yield from _block_events(event)
        if delta.finish_reason:
            yield {"type": "message_delta", "delta": self._ending(delta), "usage": _usage(delta.usage)}
            yield {"type": "message_stop"}

    def _ending(self, last_delta: CompletionDelta) -> Json:
        if last_delta.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(last_delta.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last_delta.stop_reason}
        has_called = any(block.kind == "tool_call" for block in self._splitter.blocks)
        return {"stop_reason": "tool_use" if has_called else "end_turn", "stop_sequence": None}


def _block_events(event: BlockEvent) -> Iterator[Json]:
    block = event.block
    if event.phase == "start":
        yield {"type": "content_block_start", "index": block.index, "content_block": _content_block(block, "")}
    elif event.phase == "delta":
        delta_type, field = DELTA_FIELDS[block.kind]
        yield block_delta(block.index, {"type": delta_type, field: event.piece})
    else:
        if block.kind == "reasoning":
            yield block_delta(block.index, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}


def block_delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _content_block(block: Block, signature: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_partial_arguments(block.text)}


def _usage(usage: Usage) -> Json:
    """In this API, `input_tokens` leaves out the tokens that were found in the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def count_tokens_body(result: TokenizationResult) -> Json:
    return {"input_tokens": len(result.token_ids)}


def error_body(error: RequestError) -> Json:
    default_type = "api_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    # Agents know by these words that they should shorten their history.
    message = f"prompt is too long. {error.message}" if isinstance(error, ContextTooLong) else error.message
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, default_type), "message": message}}
