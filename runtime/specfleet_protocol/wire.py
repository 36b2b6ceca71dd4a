"""Requests and responses as a proxy meets them: a path, headers and bytes, in any API.

This is the one place that knows which API a path belongs to. A proxy passes on only the paths in `POST_PATHS`, so an
API can be reached through it only once it has said where its texts are.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic_core import from_json, to_json

from specfleet_protocol.anthropic import COUNT_TOKENS_PATH, MESSAGES_PATH
from specfleet_protocol.anthropic.texts import MESSAGES_TEXTS
from specfleet_protocol.compression import decompress
from specfleet_protocol.endpoints import GENERATION_ENDPOINTS
from specfleet_protocol.errors import MALFORMED
from specfleet_protocol.grpc import GENERATE_PATH, GRPC_PREFIX
from specfleet_protocol.grpc.framing import frame_bytes, frame_message, single_message, take_messages
from specfleet_protocol.grpc.requests import check_num_parts, decode_message
from specfleet_protocol.grpc.texts import GRPC_TEXTS, edit_reply
from specfleet_protocol.http_endpoint import named_event
from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_protocol.openai import CHAT_PATH, COMPLETIONS_PATH, DETOKENIZE_PATH, TOKENIZE_PATH
from specfleet_protocol.openai.texts import OPENAI_TEXTS, as_list
from specfleet_protocol.openai_responses import INPUT_TOKENS_PATH, RESPONSES_PATH
from specfleet_protocol.openai_responses.texts import RESPONSES_TEXTS
from specfleet_protocol.texts import ApiTexts, CompletionEditors, EditText, edit_request
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.validation.json_text import parse_json_body

_GRPC_REQUEST_TYPES: dict[str, type[Message]] = {
    GENERATE_PATH: pb.GenerateRequest,
    f"{GRPC_PREFIX}Tokenize": pb.TokenizeRequest,
    f"{GRPC_PREFIX}Detokenize": pb.DetokenizeRequest,
}
_TEXTS_BY_PATH: dict[str, ApiTexts] = {
    **dict.fromkeys([COMPLETIONS_PATH, CHAT_PATH, TOKENIZE_PATH, DETOKENIZE_PATH], OPENAI_TEXTS),
    **dict.fromkeys([RESPONSES_PATH, INPUT_TOKENS_PATH], RESPONSES_TEXTS),
    **dict.fromkeys([MESSAGES_PATH, COUNT_TOKENS_PATH], MESSAGES_TEXTS),
    **dict.fromkeys(_GRPC_REQUEST_TYPES, GRPC_TEXTS),
}
POST_PATHS = tuple(_TEXTS_BY_PATH)
GENERATION_PATHS = (*GENERATION_ENDPOINTS, GENERATE_PATH)

_GRPC_CONTENT_TYPES = ("application/grpc", "application/grpc+proto")
_EVENT_NAME = b"event:"
_EVENT_DATA = b"data:"
# The types are those of OpenAI's APIs, of vLLM, and of Anthropic's API.
_SERVER_ERROR_EVENT = re.compile(
    rb'(data: ?\{"error":|event: ?error\r?\ndata:)[^\n]*'
    rb'"type": ?"(server_error|InternalServerError|api_error|overloaded_error)"'
)
_GRAMMAR_FIELDS = ("tools", "response_format", "structured_outputs", "text", "output_config", "output_format")


def is_compressed(path: str, headers: Mapping[str, str], body: bytes) -> bool:
    if "content-encoding" in headers:
        return True
    return path in _GRPC_REQUEST_TYPES and not body.startswith(b"\0")  # A frame's first byte is its compression flag.


def decompress_request(path: str, headers: Mapping[str, str], body: bytes, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    body = decompress(body, headers.get("content-encoding", ""), max_bytes)
    if path in _GRPC_REQUEST_TYPES:
        return frame_bytes(single_message(body, headers.get("grpc-encoding", ""), max_bytes))
    return body


def read_request(path: str, body: bytes) -> dict[str, Any]:
    """Returns a request's fields as plain JSON, without validating them.

    Of a repeated key the last is kept, and protobuf's unknown fields are dropped, as the server would do.
    """
    message_type = _GRPC_REQUEST_TYPES.get(path)
    if message_type is None:
        return parse_json_body(body)
    message = decode_message(message_type, single_message(body))
    check_num_parts(message)
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def write_request(path: str, fields: dict[str, Any]) -> bytes:
    message_type = _GRPC_REQUEST_TYPES.get(path)
    if message_type is None:
        return to_json(fields)
    return frame_message(json_format.ParseDict(fields, message_type()))


def edit_request_texts(path: str, fields: dict[str, Any], edit: EditText) -> dict[str, Any]:
    """Returns a copy in which each text, keys included, has the parts that `edit` returns for it."""
    return edit_request(fields, _TEXTS_BY_PATH[path].request_layout, edit)


def find_opaque_field(path: str, fields: dict[str, Any]) -> str | None:
    """Names a field that holds a prompt in a form that cannot be read as text, such as token ids or an image."""
    return next(_TEXTS_BY_PATH[path].request_layout.opaque_fields(fields), None)


def find_chat_template(fields: dict[str, Any]) -> str | None:
    """Names the field in which a request brings a chat template of its own. vLLM takes one in either place."""
    if fields.get("chat_template") is not None:
        return "chat_template"
    variables = fields.get("chat_template_kwargs")
    if isinstance(variables, dict) and variables.get("chat_template") is not None:
        return "chat_template_kwargs.chat_template"
    return None


def prompt_parts(path: str, fields: dict[str, Any]) -> Iterator[Any]:
    """The parts of a prompt, in its order. Each message is a part, so a later turn begins with an earlier one's."""
    layout = _TEXTS_BY_PATH[path].request_layout
    for name in (*layout.prompt_fields, "prompt_token_ids"):
        value = fields.get(name)
        if name in ("messages", "input") and isinstance(value, list):
            yield from value
        elif name == "system" and isinstance(value, list):
            yield [part for part in value if not layout.is_dropped_part(part)]
        elif value:
            yield value


def may_have_grammar(fields: dict[str, Any]) -> bool:
    return any(fields.get(name) for name in _GRAMMAR_FIELDS)


def bad_words(fields: dict[str, Any]) -> set[str]:
    """The words that a request forbids in its answer."""
    return {word.strip() for word in as_list(fields.get("bad_words")) if isinstance(word, str)}


def starts_with_server_error(chunk: bytes) -> bool:
    """Whether the first event of a stream says that the server has failed."""
    return bool(_SERVER_ERROR_EVENT.match(chunk))


class ResponseRewriter:
    """Passes the texts of one response through editors. The response's bytes may be cut anywhere.

    A body of an unknown content type, a compressed one, or JSON of an unexpected shape passes as it is.
    """

    def __init__(self, path: str, headers: Mapping[str, str], editors: CompletionEditors) -> None:
        """`path` is the request's, and `headers` are the response's."""
        make_output_editor = _TEXTS_BY_PATH[path].make_output_editor
        self._edit_output = make_output_editor(editors) if make_output_editor else None
        self._held_name_line = b""
        self._editors = editors
        self._buffer = bytearray()
        self._grpc_encoding = headers.get("grpc-encoding", "")
        self._content_type = ""
        if headers.get("content-encoding", "identity") == "identity":
            self._content_type = headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def num_buffered_bytes(self) -> int:
        """The size of the message, event or JSON body that is still incomplete."""
        return len(self._buffer)

    def feed(self, chunk: bytes, is_last: bool) -> bytes:
        """Returns the bytes that can be sent on now."""
        self._buffer += chunk
        if self._content_type in _GRPC_CONTENT_TYPES:
            messages = take_messages(self._buffer, self._grpc_encoding)
            return b"".join(frame_bytes(edit_reply(message, self._editors)) for message in messages)
        if self._content_type == "text/event-stream":
            end = len(self._buffer)
            if not is_last:
                # Only the new chunk can hold a line break. If it has none, `rfind` gives -1 and nothing is taken.
                end = self._buffer.rfind(b"\n", end - len(chunk)) + 1
            lines = b"".join(map(self._edit_event_line, self._take(end).splitlines(keepends=True)))
            return lines + self._held_name_line if is_last else lines
        if self._content_type == "application/json":
            if not is_last:
                return b""
            _, body = self._edit_json(self._take(len(self._buffer)), is_whole=True)
            return body
        return self._take(len(self._buffer))

    def _take(self, num_bytes: int) -> bytes:
        taken = bytes(self._buffer[:num_bytes])
        del self._buffer[:num_bytes]
        return taken

    def _edit_event_line(self, line: bytes) -> bytes:
        """An event's name waits for its data, since other events may have to go before both."""
        name_line = self._held_name_line
        self._held_name_line = b""
        if line.startswith(_EVENT_NAME):
            self._held_name_line = line
            return name_line
        if not line.startswith(_EVENT_DATA):
            return name_line + line

        data = line.removeprefix(_EVENT_DATA).strip()
        earlier_events, edited = self._edit_json(data, is_whole=False)
        return earlier_events + name_line + line.replace(data, edited, 1)

    def _edit_json(self, data: bytes, is_whole: bool) -> tuple[bytes, bytes]:
        """Returns the events that must go first, and the edited JSON."""
        if self._edit_output is None:
            return b"", data
        try:
            body = from_json(data)
            earlier_events = self._edit_output(body, is_whole)
            return b"".join(map(named_event, earlier_events)), to_json(body)
        except MALFORMED:
            return b"", data
