"""A request's bytes as a proxy meets them, over HTTP or gRPC, read into plain fields and written back."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from pydantic_core import to_json

from specfleet_protocol.body import fields_of
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.requests import MAX_BODY_BYTES, body_too_large
from specfleet_protocol.v1 import inference_pb2 as pb

COMPLETIONS, CHAT, GRPC = "/v1/completions", "/v1/chat/completions", "/specfleet.v1.Inference/"
GENERATE = f"{GRPC}Generate"
_MESSAGES: dict[str, type[Message]] = {
    GENERATE: pb.GenerateRequest,
    f"{GRPC}Tokenize": pb.TokenizeRequest,
    f"{GRPC}Detokenize": pb.DetokenizeRequest,
}
ANSWERING_PATHS = (COMPLETIONS, CHAT, GENERATE)
POSTED_PATHS = (COMPLETIONS, CHAT, "/tokenize", "/detokenize", *_MESSAGES)
MAX_PARTS = 2**16

_FRAME_HEAD = struct.Struct(">?I")  # whether the message is compressed, and its length
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def is_compressed(path: str, headers: Mapping[str, str], body: bytes) -> bool:
    return "content-encoding" in headers or (path in _MESSAGES and not body.startswith(b"\0"))


def inflated(path: str, headers: Mapping[str, str], body: bytes) -> bytes:
    body = _decompressed(body, headers.get("content-encoding", ""))
    return frame(_only_message(body, headers.get("grpc-encoding", ""))) if path in _MESSAGES else body


def read_request(path: str, body: bytes) -> dict[str, Any]:
    """Of a repeated key the last is kept, and protobuf's unknown fields are dropped, as the server would."""
    if not (kind := _MESSAGES.get(path)):
        return fields_of(body)
    try:
        message = kind.FromString(_only_message(body))
    except DecodeError:
        raise RequestError(f"The message is not a valid {kind.__name__}.") from None
    check_parts(message)
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def check_parts(request: Message) -> None:
    """An empty part takes two bytes on the wire, and a hundred times that once it is converted."""
    count = sum(len(getattr(request, name, ())) for name in ("messages", "prompts", "tools", "documents"))
    if count > MAX_PARTS or count + sum(len(one.tool_calls) for one in getattr(request, "messages", ())) > MAX_PARTS:
        raise RequestError(f"The request has more than {MAX_PARTS} messages, prompts, tools, calls and documents.")


def _only_message(body: bytes, encoding: str = "") -> bytes:
    rest = bytearray(body)
    if (message := next(take_messages(rest, encoding), None)) is None or rest:
        raise RequestError("The body must be exactly one gRPC message.")
    return message


def write_request(path: str, fields: dict[str, Any]) -> bytes:
    if kind := _MESSAGES.get(path):
        return framed(json_format.ParseDict(fields, kind()))
    return to_json(fields)


def framed(message: Message) -> bytes:
    return frame(message.SerializeToString())


def frame(data: bytes) -> bytes:
    return _FRAME_HEAD.pack(False, len(data)) + data


def take_messages(stream: bytearray, encoding: str) -> Iterator[bytes]:
    """Removes each whole gRPC frame from the start of `stream`."""
    while len(stream) >= _FRAME_HEAD.size:
        compressed, length = _FRAME_HEAD.unpack_from(stream)
        if len(stream) < (end := _FRAME_HEAD.size + length):
            return
        message = bytes(stream[_FRAME_HEAD.size : end])
        del stream[:end]
        yield _decompressed(message, encoding or "gzip") if compressed else message


def _decompressed(data: bytes, encoding: str) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        data = _unzipped(data)
    elif encoding not in ("", "identity"):
        message = f"The encoding {quoted(encoding)} is not supported. Use gzip, deflate or none."
        raise RequestError(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    if len(data) > MAX_BODY_BYTES:
        raise body_too_large()
    return data


def _unzipped(data: bytes) -> bytes:
    """Stops one byte past the limit."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(data, MAX_BODY_BYTES + 1)
        if len(plain) > MAX_BODY_BYTES or (inflater.eof and not inflater.unused_data):
            return plain
    except zlib.error:
        pass
    raise RequestError("The body is cut short, or does not match its encoding.")
