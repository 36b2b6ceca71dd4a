"""Where OpenAI's requests and responses have texts, for the gateway's redactor.

The response may come from any OpenAI-compatible server, so this knows fields that our own server never writes.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.openai.messages import text_of_part
from specfleet_protocol.openai.requests import ChatRequest, CompletionRequest
from specfleet_protocol.texts import ApiTexts, CompletionEditor, CompletionEditors, JsonContext, RequestLayout

_ENCODED_FIELDS = ("tokens", "prompt_token_ids", "input_ids", "prompt_embeds", "kv_transfer_params")
_TOKEN_ID_LISTS = ("stop_token_ids", "allowed_token_ids", "logprob_token_ids")
_MAX_TOKEN_ID = 10**6  # No vocabulary is larger, and a longer number could be a phone's or a card's.
_LARK_TOKEN_IDS = re.compile(r"<\[[\d\s,-]+\]>")
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_CONTENT_FIELDS = ("content", "refusal")
_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs")


def is_numeric_option(name: str, value: Any) -> bool:
    """Protobuf's JSON writes some numbers as strings."""
    match name, value:
        case "seed", str():
            return value.lstrip("-").isdigit()
        case _, list() if name in _TOKEN_ID_LISTS:
            return all(isinstance(token_id, int) and abs(token_id) < _MAX_TOKEN_ID for token_id in value)
        case "logit_bias", dict():
            return all(token_id.isdigit() and _is_number(bias) for token_id, bias in value.items())
    return _is_number(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity")


def _is_speaker_name(key: str, members: Json) -> bool:
    """In a tool's message, and outside messages, `name` is a function's."""
    return key == "name" and members.get("role", "tool") != "tool"


def _opaque_fields(request: Json) -> Iterator[str]:
    for name in _ENCODED_FIELDS:
        if request.get(name):
            yield name
    match request.get("structured_outputs"):
        case {"grammar": str(grammar)} if _LARK_TOKEN_IDS.search(grammar):
            yield "structured_outputs.grammar"
    if not all(isinstance(prompt, str | None) for prompt in as_list(request.get("prompt"))):
        yield "prompt"
    if any(isinstance(prompt, dict) and prompt.get("token_ids") for prompt in as_list(request.get("prompts"))):
        yield "prompts"
    for index, message in enumerate(as_list(request.get("messages"))):
        content = message.get("content") if isinstance(message, dict) else None
        if content is not None and any(text_of_part(part) is None for part in as_list(content)):
            yield f"messages[{index}].content"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _edit_output(editors: CompletionEditors, body: Json, is_whole: bool) -> list[Json]:
    for position, choice in enumerate(body["choices"]):
        is_last = is_whole or bool(choice.get("finish_reason"))
        _edit_choice(choice, editors[choice.get("index", position)], is_last)
    return []


def _edit_choice(choice: Json, editor: CompletionEditor, is_last: bool) -> None:
    if isinstance(choice.get("text"), str):
        choice["text"] = editor.edit_piece("text", choice["text"], is_last)
        _move_text_offsets(choice, editor)
    elif isinstance(choice.get("message"), dict):
        _edit_message(choice["message"], editor, is_last)
    elif choice.get("delta") or is_last:
        choice["delta"] = choice.get("delta") or {}
        _edit_message(choice["delta"], editor, is_last)
    if isinstance(choice.get("stop_reason"), str):
        choice["stop_reason"] = editor.edit_whole(choice["stop_reason"])


def _edit_message(message: Json, editor: CompletionEditor, is_last: bool) -> None:
    _edit_reasoning(message, editor, is_last)
    for name in _CONTENT_FIELDS:
        if isinstance(message.get(name), str):
            message[name] = editor.edit_piece(name, message[name], is_last)
    for position, call in enumerate(message.get("tool_calls") or ()):
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                function["arguments"] = editor.edit_piece(call.get("index", position), arguments, is_last)
    if not is_last:
        return

    for key, held in editor.flush().items():
        if isinstance(key, str):
            message[key] = held
        else:
            earlier_calls = message.get("tool_calls") or ()
            message["tool_calls"] = [*earlier_calls, {"index": key, "function": {"arguments": held}}]


def _edit_reasoning(message: Json, editor: CompletionEditor, is_last: bool) -> None:
    """What is held of the reasoning is released when the content begins, since clients expect that order."""
    has_ended = is_last or bool(message.get("content") or message.get("tool_calls"))
    for name in _REASONING_FIELDS:
        piece = message.get(name)
        if isinstance(piece, str):
            message[name] = editor.edit_piece(name, piece, has_ended)
        elif has_ended:
            held = editor.edit_piece(name, "", is_last=True)
            if held:
                message[name] = held


def _move_text_offsets(choice: Json, editor: CompletionEditor) -> None:
    """The log-probabilities of /v1/completions are parallel lists, one of which holds offsets into the text."""
    logprobs = choice.get("logprobs") or {}
    offsets = logprobs.get("text_offset") or []
    entries = [
        {name: logprobs[name][index] for name in _LOGPROB_COLUMNS if logprobs.get(name)}
        for index in range(len(offsets))
    ]
    if not all(type(offset) is int for offset in offsets):
        raise ValueError("An offset is not an integer.")  # The editor must not hold on to it.

    moved = editor.move_tokens("text", zip(offsets, entries, strict=True))
    if moved or offsets:
        columns = {name: [entry[name] for _, entry in moved if name in entry] for name in _LOGPROB_COLUMNS}
        choice["logprobs"] = logprobs | columns | {"text_offset": [offset for offset, _ in moved]}


# gRPC's requests have the same names, so this layout serves them too. "prompts" and "tool_name" are theirs.
REQUEST_LAYOUT = RequestLayout(
    prompt_fields=("tools", "documents", "chat_template_kwargs", "messages", "prompt", "prompts"),
    option_fields={*ChatRequest.model_fields, *CompletionRequest.model_fields},
    identifier_fields={"model", "role", "type", "id", "name", "tool_call_id", "tool_choice", "tool_name", "cache_salt"},
    content_fields={"content"},
    json_fields={
        **dict.fromkeys(["parameters", "schema", "json", "guided_json"], JsonContext.SCHEMA),
        **dict.fromkeys(["arguments", "parsed_arguments", "parsed"], JsonContext.ARGUMENTS),
        **dict.fromkeys(["chat_template_kwargs", "metadata", "documents"], JsonContext.CLIENT_DATA),
    },
    text_of_part=text_of_part,
    is_numeric_option=is_numeric_option,
    is_speaker_name=_is_speaker_name,
    opaque_fields=_opaque_fields,
)
OPENAI_TEXTS = ApiTexts(REQUEST_LAYOUT, lambda editors: partial(_edit_output, editors))
