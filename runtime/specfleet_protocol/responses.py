"""An answer as it grows, and OpenAI's bodies for it. Bodies are plain dicts, since one is built for every step."""

import time
import uuid
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, Request

Json = dict[str, Any]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Delta:
    """The text since the previous delta, and the token counts so far."""

    text: str
    finish: FinishReason | None
    prompt_tokens: int
    completion_tokens: int


class Responses:
    """The bodies that answer one request."""

    def __init__(self, request: Request, model: str) -> None:
        self._chat = isinstance(request, ChatRequest)
        self._options = request.stream_options
        self._opened = False
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answer: Delta) -> Json:
        if not self._chat:
            return self._body({"text": answer.text}, answer.finish) | _usage(answer)
        message = {"role": "assistant", "content": answer.text}
        return self._body({"message": message}, answer.finish) | {"object": "chat.completion"} | _usage(answer)

    def chunks(self, delta: Delta) -> list[Json]:
        content: Json = {"text": delta.text}
        if self._chat:
            content = {"delta": ({} if self._opened else {"role": "assistant"}) | {"content": delta.text}}
        self._opened = True
        chunk = self._body(content, delta.finish)
        if not self._options.include_usage:
            return [chunk]
        chunk |= _usage(delta) if self._options.continuous_usage_stats else {"usage": None}
        return [chunk, self._head | {"choices": []} | _usage(delta)] if delta.finish else [chunk]

    def _body(self, content: Json, finish: FinishReason | None) -> Json:
        return {**self._head, "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]}


def _usage(delta: Delta) -> Json:
    prompt, completion = delta.prompt_tokens, delta.completion_tokens
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}}


def model_card(name: str, created: int, max_context: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "specfleet", "max_model_len": max_context}


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    if error.status == HTTPStatus.TOO_MANY_REQUESTS:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
