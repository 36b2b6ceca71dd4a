"""Parses a client's JSON, and bounds the memory that the result takes."""

import codecs
import re
from typing import Any

import pydantic_core

from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_PARTS

TEXT_EXPANSION = 4  # One emoji makes Python store a whole string at four bytes a character.
MAX_EXPANSION = 40  # No JSON takes more than this many times its size.
# The bytes that Python takes, roughly, for the object, array, member or key that each of these characters marks.
BYTES_PER_MARK = {b"{": 256, b"[": 80, b",": 48, b":": 96}

# The closing quote is optional, or a string that is never closed would be searched again from each quote in it.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parsed_size(body: bytes) -> int:
    """Estimates the memory that a body takes once parsed. Marks in strings count, since some strings hold JSON."""
    structure_bytes = sum(body.count(mark) * size for mark, size in BYTES_PER_MARK.items())
    return min(TEXT_EXPANSION * len(body) + structure_bytes, MAX_EXPANSION * len(body))


def parse_json_body(body: bytes) -> dict[str, Any]:
    try:
        return parse_json_object(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body {error}.") from None


def check_num_parts(text: str | bytes) -> None:
    if len(text) > MAX_PARTS and _has_too_many_parts(text.encode() if isinstance(text, str) else text):
        raise ValueError(f"has more than {MAX_PARTS} JSON objects and arrays")


def parse_json_object(text: str | bytes) -> dict[str, Any]:
    """Raises a `ValueError` whose message continues a sentence that begins with the name of the text."""
    check_num_parts(text)
    try:
        fields = pydantic_core.from_json(text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("must be a JSON object")
    return fields


def parse_partial_object(text: str) -> dict[str, Any] | None:
    """Reads as much as there is of an object that may have been cut off. Returns None if the text begins no object."""
    try:
        members = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None
    return members if isinstance(members, dict) else None


def _has_too_many_parts(text: bytes) -> bool:
    """An empty object is three bytes in a list, and 72 once it is parsed."""
    if _count_brackets(text) <= MAX_PARTS:
        return False  # This saves the slower search for strings.
    return _count_brackets(_STRING.sub(b"", text)) > MAX_PARTS


def _count_brackets(text: bytes) -> int:
    return text.count(b"{") + text.count(b"[")
