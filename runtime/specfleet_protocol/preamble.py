"""Tells the events that only open a stream from those that carry an answer, in any API.

A proxy holds the first kind back. Until one of the second comes, it can still take the request to another server.
"""

import re
from typing import Any

from pydantic_core import from_json

from specfleet_protocol.errors import MALFORMED

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_EVENT_DATA = re.compile(rb"^data:(.*)$", re.MULTILINE)
# These are of Anthropic's API, and of the Responses API.
_OPENING_TYPES = (
    "message_start",
    "content_block_start",
    "ping",
    "response.created",
    "response.in_progress",
    "response.output_item.added",
    "response.content_part.added",
)


def skip_preamble(events: bytes) -> bytes:
    """Takes whole server-sent events. Returns them from the first that carries part of the answer, or an error."""
    start = 0
    for end in _EVENT_END.finditer(events):
        if not _is_preamble(events[start : end.start()]):
            break
        start = end.end()
    return events[start:]


def _is_preamble(event: bytes) -> bool:
    data = _EVENT_DATA.search(event)
    if data is None:
        return True  # It is a comment.
    try:
        body = from_json(data[1])
        return body.get("type") in _OPENING_TYPES or all(map(_is_empty_choice, body["choices"]))
    except MALFORMED:
        return False


def _is_empty_choice(choice: dict[str, Any]) -> bool:
    fields = choice | choice.get("delta", {})
    return not any(value for name, value in fields.items() if name not in ("index", "delta", "role"))
