"""The shapes of the bodies that `responses` builds, for the OpenAPI document. A test checks that the two agree."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from specfleet_protocol.openai.response_shapes import RequestMetrics


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    logprobs: NotRequired[list[dict[str, Any]]]


class OutputItem(TypedDict):
    id: str
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    status: Literal["completed", "incomplete"]
    content: NotRequired[list[OutputPart]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage
    metrics: NotRequired[RequestMetrics]


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
