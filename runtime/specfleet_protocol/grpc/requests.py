"""Converts gRPC's request messages to the server's own request types.

`inference.proto` promises that options have the names, ranges and defaults that they have over HTTP. So a message's
fields are put in their HTTP shapes and validated by the same code, which also gives the same errors.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_PARTS, TOKEN_ID_BYTES
from specfleet_protocol.openai.requests import (
    CompletionRequest,
    parse_chat_request,
    parse_completion_request,
    parse_detokenize_request,
    parse_tokenize_request,
)
from specfleet_protocol.request import DetokenizationRequest, GenerationRequest, TokenizationRequest
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.validation.json_text import parsed_size

PART_BYTES = 1024  # A converted message, tool or call takes about this much memory.

_PROMPT_FIELDS = ("prompt", "prompt_token_ids", "prompts", "messages")

M = TypeVar("M", bound=Message)


def decode_message(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise RequestError(f"The message is not a valid {message_type.__name__}.") from None


def to_generation_request(message: pb.GenerateRequest) -> GenerationRequest:
    check_num_parts(message)
    fields = _set_fields(message)
    prompt_fields = [name for name in _PROMPT_FIELDS if name in fields]
    if len(prompt_fields) != 1:
        raise RequestError(f"Set exactly one of {', '.join(map(repr, _PROMPT_FIELDS))}.")

    if "messages" not in fields:
        fields["prompt"] = fields.pop(prompt_fields[0])
        chat_options = [name for name in fields if name not in CompletionRequest.model_fields]
        if chat_options:
            raise RequestError(f"{chat_options[0]!r} goes with 'messages'.", param=chat_options[0])
        return parse_completion_request(fields)
    if "logprobs" in fields:
        fields["top_logprobs"] = fields["logprobs"]
        fields["logprobs"] = True
    if "tool_name" in fields:
        fields["tool_choice"] = {"function": {"name": fields.pop("tool_name")}}
    return parse_chat_request(fields)


def to_tokenization_request(message: pb.TokenizeRequest) -> TokenizationRequest:
    check_num_parts(message)
    return parse_tokenize_request(_set_fields(message))


def to_detokenization_request(message: pb.DetokenizeRequest) -> DetokenizationRequest:
    return parse_detokenize_request({"tokens": []} | _set_fields(message))


def check_num_parts(request: Message) -> None:
    """An empty part takes two bytes on the wire, and a hundred times that once it is converted."""
    if _count_parts(request) > MAX_PARTS:
        raise RequestError(f"The request has more than {MAX_PARTS} messages, prompts, tools, calls and documents.")


def converted_size(request: Message, data: bytes) -> int:
    """Estimates the memory that a request, which was decoded from `data`, takes once it is converted."""
    num_token_ids = len(getattr(request, "prompt_token_ids", ())) + len(getattr(request, "tokens", ()))
    num_token_ids += len(getattr(request, "allowed_token_ids", ()))
    num_token_ids += sum(len(prompt.token_ids) for prompt in getattr(request, "prompts", ()))
    return parsed_size(data) + PART_BYTES * _count_parts(request) + TOKEN_ID_BYTES * num_token_ids


def _count_parts(request: Message) -> int:
    """Stops early once the limit is passed, since a visit to each message is already costly."""
    count = sum(len(getattr(request, name, ())) for name in ("messages", "prompts", "tools", "documents"))
    if count > MAX_PARTS:
        return count
    return count + sum(len(message.tool_calls) for message in getattr(request, "messages", ()))


def _set_fields(message: Message) -> dict[str, Any]:
    """The fields that are set, in the shapes that they have over HTTP."""
    fields = {}
    for descriptor, value in message.ListFields():
        convert = _FIELD_CONVERTERS.get(descriptor.name, _to_python)
        fields[descriptor.name] = convert(value)
    return fields


def _to_python(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Message):
        return _set_fields(value)
    return list(value)


def _prompt(prompt: pb.Prompt) -> str | list[int]:
    if prompt.HasField("text") and prompt.token_ids:
        raise RequestError("Each of 'prompts' takes 'text' or 'token_ids', not both.", param="prompts")
    return prompt.text if prompt.HasField("text") else list(prompt.token_ids)


def _tool_call(call: pb.ToolCall) -> dict[str, Any]:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


_FIELD_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "logit_bias": dict,
    "prompts": lambda prompts: [_prompt(prompt) for prompt in prompts],
    # Protobuf does not list an empty string as set, and a message's content is required.
    "messages": lambda messages: [{"content": "", **_set_fields(message)} for message in messages],
    "documents": lambda documents: [_set_fields(document) for document in documents],
    "tools": lambda tools: [{"function": _set_fields(tool)} for tool in tools],
    "tool_calls": lambda calls: [_tool_call(call) for call in calls],
}
