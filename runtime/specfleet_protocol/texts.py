"""The texts of requests and of their outputs, in no API's terms. They are all that the redactor sees of an API.

A request is walked as plain JSON, with a `RequestLayout` that says what its API's fields mean. The walk needs no valid
request, and takes whatever the layout does not know for prose, so that no text can get round the redactor. It follows
the order of the prompt, so the texts of a conversation's turn begin with those of the turn before.

An output is taken apart by its API's own code, which passes each text through a `CompletionEditor`.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from pydantic_core import from_json

from specfleet_protocol.errors import RequestError
from specfleet_protocol.schema_labels import NAMELESS_KEYWORDS, VALUE_KEYWORDS, SchemaLabels
from specfleet_protocol.validation.json_text import parse_partial_object
from specfleet_protocol.validation.roles import OPENAI_ROLES

MAX_DEPTH = 128

_SCHEMA_IDENTIFIERS = {"type", "format", "required", "$ref", "$id", "$schema", "$anchor"}
# In a client's own JSON these keys say nothing of their value, and a describing key beside them does.
_GENERIC_KEYS = {"value", "val", "text", "input", "keys", *VALUE_KEYWORDS}
_DESCRIBING_KEYS = ("name", "key", "field", "label", "selector", "locator", "xpath", "element", "target", "id", "type")

T = TypeVar("T")


class RequestText(NamedTuple):
    parts: Sequence[str]  # There are several for a message whose content came in parts.
    prose: bool = True  # It is false for the API's own words: roles, ids, and the names of fields and functions.
    label: str = ""  # Its key, in JSON of the client's own design.
    descriptions: Sequence[str] = ()  # What its neighbours call it, as in {"selector": "#password", "value": ...}.
    role: str = ""  # The role of the message whose content it is.


# Returns the replacement for each part of a text.
EditText = Callable[[RequestText], Sequence[str]]
# A text of a completion: the name of a field such as "content", or the index of the tool call whose arguments it is.
TextKey = str | int


class CompletionEditor(Protocol):
    """Edits the texts of one completion as they arrive. It may hold back the end of a piece until it has seen more."""

    def edit_piece(self, key: TextKey, piece: str, is_last: bool) -> str:
        """Returns what can be sent on now. After the last piece of a text, nothing of it is held."""

    def edit_whole(self, text: str) -> str:
        """Edits a text that never comes in pieces, such as a stop string."""

    def move_tokens(self, key: TextKey, tokens: Iterable[tuple[int, T]]) -> list[tuple[int, T]]:
        """Moves tokens from their offsets in the original text to those in the edited one. Some may be held back."""

    def flush(self) -> dict[TextKey, str]:
        """Ends every text, and returns what was still held of each."""


# The editor of each completion, by its index. It makes one for an index that it has not seen.
CompletionEditors = Mapping[int, CompletionEditor]
# It takes one JSON body or event of a response, and whether that is the whole response. It edits the JSON in place,
# and returns any events that must be sent before it. It may raise one of `errors.MALFORMED`.
OutputEditor = Callable[[Any, bool], Sequence[dict[str, Any]]]


class JsonContext(Enum):
    """Who designed the JSON that is being walked."""

    API = auto()
    SCHEMA = auto()  # It is a JSON schema.
    CLIENT_DATA = auto()  # It is of the client's own design, like its metadata.
    ARGUMENTS = auto()  # It is the client's data in a tool call, which may have been cut off.


@dataclass(frozen=True)
class RequestLayout:
    """What the fields of one API's requests mean."""

    prompt_fields: Sequence[str]  # The top-level fields that make the prompt, in the order in which it has them.
    option_fields: Collection[str]  # The top-level fields that the API defines. The name of any other is a text too.
    identifier_fields: Collection[str]  # At any depth, the fields whose values are not prose.
    content_fields: Collection[str]  # At any depth, the fields that hold a message's text, whole or in parts.
    json_fields: Mapping[str, JsonContext]  # At any depth, the fields that hold other JSON, which may come as text.
    text_of_part: Callable[[Any], str | None]  # A part that is an object has this text under the key "text".
    is_numeric_option: Callable[[str, Any], bool]  # Such an option is not walked: it could not hold an edited text.
    is_speaker_name: Callable[[str, dict[str, Any]], bool]  # It takes a key and its object. Such a name is prose.
    opaque_fields: Callable[[dict[str, Any]], Iterator[str]]  # It names the fields that hold token ids or media.
    is_dropped_part: Callable[[Any], bool] = lambda part: False  # The server leaves it out of the system prompt.


@dataclass(frozen=True)
class ApiTexts:
    """Where one API has texts."""

    request_layout: RequestLayout
    make_output_editor: Callable[[CompletionEditors], OutputEditor] | None = None  # for one response in JSON


def edit_request(request: dict[str, Any], layout: RequestLayout, edit: EditText) -> dict[str, Any]:
    """Returns a copy in which each text, keys included, has the parts that `edit` returns for it."""
    return _RequestWalker(layout, edit).walk_request(request)


def edit_whole_strings(body: dict[str, Any], editor: CompletionEditor) -> None:
    """Edits every string and key of a body in place. It is for an API that repeats its texts in many places."""

    def edited(value: Any) -> Any:
        match value:
            case str():
                return editor.edit_whole(value)
            case list():
                return list(map(edited, value))
            case dict():
                return {editor.edit_whole(key): edited(member) for key, member in value.items()}
        return value

    body.update({key: edited(value) for key, value in body.items()})


class _RequestWalker:
    def __init__(self, layout: RequestLayout, edit: EditText) -> None:
        self._layout = layout
        self._edit = edit
        self._identifiers: dict[JsonContext, Collection[str]] = {
            JsonContext.API: layout.identifier_fields,
            JsonContext.SCHEMA: _SCHEMA_IDENTIFIERS,
            JsonContext.CLIENT_DATA: (),
        }
        self._schema_labels = SchemaLabels(None, _GENERIC_KEYS)  # These are of the schema that is being walked.

    def walk_request(self, request: dict[str, Any]) -> dict[str, Any]:
        prompt_fields = [name for name in self._layout.prompt_fields if name in request]
        edited: dict[str, Any] = {}
        for name in dict.fromkeys([*prompt_fields, *request]):
            value = request[name]
            if name not in self._layout.option_fields:
                edited |= self._walk_value({name: value}, "", JsonContext.API, depth=0)
            elif self._layout.is_numeric_option(name, value):
                edited[name] = value
            else:
                edited[name] = self._walk_member(name, value, JsonContext.API, depth=1)
        return edited

    def _walk_member(self, key: str, value: Any, context: JsonContext, depth: int, role: str = "") -> Any:
        if context is JsonContext.API:
            if key in self._layout.content_fields and isinstance(value, list):
                return self._walk_content_parts(value, depth, role)
            if key in self._layout.content_fields and isinstance(value, str):
                return self._edit_string(RequestText([value], role=role))
            if key in self._layout.json_fields:
                return self._walk_embedded_json(value, self._layout.json_fields[key], depth)
        return self._walk_value(value, key, context, depth)

    def _walk_embedded_json(self, value: Any, context: JsonContext, depth: int) -> Any:
        may_be_cut_off = context is JsonContext.ARGUMENTS
        if may_be_cut_off:
            context = JsonContext.CLIENT_DATA
        if not isinstance(value, str):
            return self._walk_document(value, context, depth)

        try:
            parsed = from_json(value)
        except ValueError:
            # The server would read what there is of the arguments, so each value must be seen under its label.
            parsed = parse_partial_object(value) if may_be_cut_off else None
            if parsed is None:
                return self._edit_string(RequestText([value]))
        # It is written anew even if nothing changes, since a repeated key may hide a value.
        return json.dumps(self._walk_document(parsed, context, depth), ensure_ascii=False)

    def _walk_document(self, document: Any, context: JsonContext, depth: int) -> Any:
        if context is JsonContext.SCHEMA:
            self._schema_labels = SchemaLabels(document, _GENERIC_KEYS, self._schema_labels.num_steps)
        return self._walk_value(document, "", context, depth)

    def _walk_value(self, value: Any, key: str, context: JsonContext, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RequestError(f"The body nests objects and arrays more than {MAX_DEPTH} deep.")
        label = key if context is JsonContext.CLIENT_DATA else ""
        match value:
            case str():
                return self._edit_string(RequestText([value], prose=key not in self._identifiers[context], label=label))
            case int() | float() if context is not JsonContext.SCHEMA and not isinstance(value, bool):
                # A card or phone number may be sent as a number. If it is edited, it becomes a string.
                edited = self._edit_string(RequestText([str(value)], prose=False, label=label))
                return value if edited == str(value) else edited
            case list():
                return [self._walk_value(item, key, context, depth + 1) for item in value]
            case dict():
                return self._walk_object(value, context, depth + 1, parent_key=label)
        return value

    def _walk_object(
        self, members: dict[str, Any], context: JsonContext, depth: int, parent_key: str = ""
    ) -> dict[str, Any]:
        role = members["role"] if isinstance(members.get("role"), str) else ""
        is_client_data = context is JsonContext.CLIENT_DATA
        is_schema = context is JsonContext.SCHEMA and self._schema_labels.is_schema(members)
        edited = {}
        for key, value in members.items():
            # A client's key may be a datum itself, such as a person's name, unless it looks like a variable's name.
            is_key_prose = is_client_data and not (key.isidentifier() and key[0].islower())
            edited_key = self._edit_string(RequestText([key], prose=is_key_prose))
            if is_client_data and key in _GENERIC_KEYS:
                neighbours = [*map(members.get, _DESCRIBING_KEYS), parent_key]
                descriptions = [neighbour for neighbour in neighbours if neighbour and isinstance(neighbour, str)]
                edited[edited_key] = self._walk_described_value(value, key, descriptions, depth)
            elif is_client_data and key in NAMELESS_KEYWORDS:  # The client's data may hold a schema.
                edited[edited_key] = self._walk_value(value, parent_key, context, depth)
            elif is_schema and key in VALUE_KEYWORDS:
                labels = self._schema_labels.labels_of(members)
                edited[edited_key] = self._walk_described_value(value, "", labels, depth)
            elif context is JsonContext.API and self._names_speaker(key, members):
                edited[edited_key] = self._walk_value(value, "", context, depth)
            else:
                edited[edited_key] = self._walk_member(key, value, context, depth, role)
        return edited

    def _names_speaker(self, key: str, members: dict[str, Any]) -> bool:
        """A role of the client's own may be a person's name, and a template writes it into the prompt."""
        if key == "role":
            return members[key] not in OPENAI_ROLES
        return self._layout.is_speaker_name(key, members)

    def _walk_described_value(self, value: Any, key: str, descriptions: Sequence[str], depth: int) -> Any:
        """The descriptions of a list hold for its items. Without any, the key is the label."""
        if isinstance(value, list) and depth <= MAX_DEPTH:
            return [self._walk_described_value(item, key, descriptions, depth + 1) for item in value]
        label = descriptions[0] if descriptions else key
        if type(value) not in (str, int):
            return self._walk_value(value, label, JsonContext.CLIENT_DATA, depth)

        text = RequestText([str(value)], prose=isinstance(value, str), label=label, descriptions=descriptions)
        edited = self._edit_string(text)
        return value if edited == str(value) else edited

    def _walk_content_parts(self, parts: list[Any], depth: int, role: str) -> list[Any]:
        """The text parts are edited as one text, since a value may be split between two of them."""
        texts = {}
        for index, part in enumerate(parts):
            text = self._layout.text_of_part(part)
            if text is not None:
                texts[index] = text
        edited_texts = dict(zip(texts, self._edit(RequestText(list(texts.values()), role=role)), strict=True))

        edited = []
        for index, part in enumerate(parts):
            if index not in edited_texts:
                edited.append(self._walk_value(part, "", JsonContext.API, depth + 1))
            elif isinstance(part, str):
                edited.append(edited_texts[index])
            else:
                other_members = self._walk_object(part | {"text": None}, JsonContext.API, depth + 1)
                edited.append(other_members | {"text": edited_texts[index]})
        return edited

    def _edit_string(self, text: RequestText) -> str:
        return self._edit(text)[0]
