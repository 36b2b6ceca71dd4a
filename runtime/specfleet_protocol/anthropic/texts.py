"""Where the Messages API has texts, for the gateway's redactor. The response may come from any such server."""

from collections.abc import Iterator
from typing import Any

from specfleet_protocol.anthropic.content import readable_text_of_part
from specfleet_protocol.anthropic.requests import MessagesRequest, is_billing_block
from specfleet_protocol.anthropic.responses import DELTA_FIELDS, block_delta
from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.openai.messages import text_of_part
from specfleet_protocol.openai.texts import as_list, is_numeric_option
from specfleet_protocol.texts import ApiTexts, CompletionEditors, JsonContext, RequestLayout, edit_whole_strings

_FIELD_BY_DELTA_TYPE = dict(DELTA_FIELDS.values())


def _is_readable(block: Any) -> bool:
    match block:
        case {"type": "tool_result"}:
            parts = as_list(block.get("content") or [])
            return all(readable_text_of_part(part) is not None for part in parts)
        case {"type": "thinking" | "redacted_thinking" | "tool_use"}:
            return True
    return readable_text_of_part(block) is not None


def _opaque_fields(request: Json) -> Iterator[str]:
    if not all(map(_is_readable, as_list(request.get("system") or []))):
        yield "system"
    for index, message in enumerate(as_list(request.get("messages"))):
        if isinstance(message, dict) and not all(map(_is_readable, as_list(message.get("content") or []))):
            yield f"messages[{index}].content"


class _OutputEditor:
    """What is held of a block's text goes out in a delta of its own, before the block's signature or its stop."""

    def __init__(self, editors: CompletionEditors) -> None:
        self._editor = editors[0]
        self._open_delta_types: dict[int, str] = {}  # by the block's index

    def __call__(self, body: Json, is_whole: bool) -> list[Json]:
        match body:
            case {"type": "content_block_delta", "delta": {"type": delta_type} as delta} if (
                delta_type in _FIELD_BY_DELTA_TYPE
            ):
                field = _FIELD_BY_DELTA_TYPE[delta_type]
                delta[field] = self._editor.edit_piece(body["index"], delta[field], is_last=False)
                self._open_delta_types[body["index"]] = delta_type
                return []
            case {"type": "content_block_stop"} | {"delta": {"type": "signature_delta"}}:
                return self._release_held_text(body["index"])
        edit_whole_strings(body, self._editor)
        return []

    def _release_held_text(self, index: int) -> list[Json]:
        held = self._editor.edit_piece(index, "", is_last=True)
        if not held:
            return []
        delta_type = self._open_delta_types[index]
        return [block_delta(index, {"type": delta_type, _FIELD_BY_DELTA_TYPE[delta_type]: held})]


MESSAGES_TEXTS = ApiTexts(
    RequestLayout(
        prompt_fields=("tools", "chat_template_kwargs", "system", "messages"),
        option_fields=set(MessagesRequest.model_fields),
        identifier_fields={"model", "role", "type", "id", "tool_use_id", "name", "cache_salt", "signature"},
        content_fields={"content", "system"},
        json_fields={
            **dict.fromkeys(["input_schema", "schema"], JsonContext.SCHEMA),
            **dict.fromkeys(["input", "input_examples", "parsed_output"], JsonContext.ARGUMENTS),
            **dict.fromkeys(["chat_template_kwargs", "metadata"], JsonContext.CLIENT_DATA),
        },
        text_of_part=text_of_part,
        is_numeric_option=is_numeric_option,
        is_speaker_name=lambda key, members: key == "name" and "role" in members,
        opaque_fields=_opaque_fields,
        is_dropped_part=is_billing_block,
    ),
    _OutputEditor,
)
