"""Where the Responses API has texts, for the gateway's redactor. The response may come from any such server."""

from collections.abc import Iterator

from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.openai.texts import as_list, is_numeric_option
from specfleet_protocol.openai_responses.items import ITEM_TYPES, readable_text_of_part, text_of_part
from specfleet_protocol.openai_responses.requests import ResponsesRequest
from specfleet_protocol.texts import ApiTexts, CompletionEditors, JsonContext, RequestLayout, edit_whole_strings

# These say which text a `.delta` or `.done` event belongs to.
_PLACE_FIELDS = ("item_id", "output_index", "content_index", "summary_index")


def _opaque_fields(request: Json) -> Iterator[str]:
    for index, item in enumerate(as_list(request.get("input"))):
        if not isinstance(item, dict):
            continue
        if (item.get("type") or "message") not in ITEM_TYPES:  # Others may hold screenshots, audio or files.
            yield f"input[{index}]"
        for name in ("content", "output"):
            parts = item.get(name)
            if not isinstance(parts, str | None) and any(readable_text_of_part(one) is None for one in as_list(parts)):
                yield f"input[{index}].{name}"
    if not isinstance(request.get("instructions"), str | None):
        yield "instructions"
    if any(isinstance(tool, dict) and tool.get("input_image_mask") for tool in as_list(request.get("tools"))):
        yield "tools"
    if request.get("prompt"):  # A stored prompt's variables may be files.
        yield "prompt"


class _OutputEditor:
    """A text comes in `.delta` events, and then whole in its `.done` event and in all that holds it."""

    def __init__(self, editors: CompletionEditors) -> None:
        self._editor = editors[0]
        self._num_inserted_events = 0

    def __call__(self, body: Json, is_whole: bool) -> list[Json]:
        text_type, _, phase = body.get("type", "").rpartition(".")
        place = {name: body[name] for name in _PLACE_FIELDS if name in body}
        key = f"{text_type} {place}"

        inserted: list[Json] = []
        if phase == "delta" and isinstance(body["delta"], str):
            body["delta"] = self._editor.edit_piece(key, body["delta"], is_last=False)
        else:
            edit_whole_strings(body, self._editor)
            held = self._editor.edit_piece(key, "", is_last=True) if phase == "done" else ""
            if held:
                inserted.append({"type": f"{text_type}.delta", **place, "delta": held, "logprobs": []})

        if "sequence_number" in body:
            for event in inserted:
                event["sequence_number"] = body["sequence_number"] + self._num_inserted_events
                self._num_inserted_events += 1
            body["sequence_number"] += self._num_inserted_events
        return inserted


RESPONSES_TEXTS = ApiTexts(
    RequestLayout(
        prompt_fields=("tools", "chat_template_kwargs", "instructions", "input"),
        option_fields=set(ResponsesRequest.model_fields),
        identifier_fields={
            *("model", "role", "type", "id", "call_id", "name", "namespace", "status"),
            *("tool_choice", "include", "cache_salt", "encrypted_content"),
        },
        content_fields={"content", "output", "summary"},
        json_fields={
            **dict.fromkeys(["parameters", "schema", "output_schema"], JsonContext.SCHEMA),
            **dict.fromkeys(["arguments", "parsed_arguments", "parsed"], JsonContext.ARGUMENTS),
            **dict.fromkeys(["chat_template_kwargs", "metadata", "client_metadata"], JsonContext.CLIENT_DATA),
        },
        text_of_part=text_of_part,
        is_numeric_option=is_numeric_option,
        is_speaker_name=lambda key, members: key == "name" and "role" in members,
        opaque_fields=_opaque_fields,
    ),
    _OutputEditor,
)
